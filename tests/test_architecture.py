"""The rules of docs/architecture.md that no type checker or linter holds."""

import ast
import graphlib
import re
from pathlib import Path

import pytest
import torch

import fw_plugins
from fw_plugins.core.regions import REGIONS, Region
from models import linear_problem

ROOT = Path(__file__).parents[1]
SOURCES = {
    ".".join(path.relative_to(base).with_suffix("").parts).removesuffix(".__init__"): path
    for base, package in ((ROOT, "fw_plugins"), (ROOT / "integrations", "fw_integrations"))
    for path in (base / package).rglob("*.py")
}
TREES = {name: ast.parse(path.read_text(encoding="utf-8")) for name, path in SOURCES.items()}
POLICY = ["policy", "stage", "targets", "schedule", "audit", "evidence"]


def imports_of(name):
    """All of them: also those inside functions, and those that only a type checker reads."""
    for node in ast.walk(TREES[name]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in SOURCES else node.module


def strings_in(node):
    return {n.value for n in ast.walk(node) if isinstance(n, ast.Constant) and type(n.value) is str}


def test_no_files_import_each_other_in_a_circle():
    graph = {name: set(imports_of(name)) & set(SOURCES) for name in SOURCES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)


def test_the_package_never_imports_its_own_root():
    assert [
        n for n in SOURCES if n.startswith("fw_plugins") and "fw_plugins" in imports_of(n)
    ] == []


def test_no_norms_name_is_compared_outside_the_regions():
    comparisons = [
        f"{name}:{node.lineno}"
        for name, tree in TREES.items()
        if not name.startswith("fw_plugins.core.regions")
        for node in ast.walk(tree)
        if isinstance(node, ast.Compare | ast.MatchValue) and strings_in(node) & set(REGIONS)
    ]
    assert comparisons == []


def test_the_policy_names_no_method_and_no_search():
    made = [
        node
        for tree in TREES.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "Method"
    ]
    methods = set().union(
        *(strings_in(part.value) for call in made for part in call.keywords if part.arg == "name"),
        *(strings_in(call.args[0]) for call in made if call.args),
    )
    assert len(methods) >= 5
    for name in (f"fw_plugins.evaluation.ensemble.{name}" for name in POLICY):
        assert not strings_in(TREES[name]) & methods, name


@pytest.fixture
def ellipsoid():
    """The region that docs/architecture.md shows a newcomer how to write."""
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    (code,) = (c for c in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "(Region)" in c)
    scope = {}
    exec(code.partition("\n\n\nprint")[0], scope)
    return scope["Ellipsoid"]


def test_a_new_region_in_one_file_is_evaluated_exactly(ellipsoid):
    assert issubclass(ellipsoid, Region)
    model, x, y = linear_problem(shape=(6,), count=60)
    weight, axes = model[1].weight.detach(), ellipsoid.axes(x)
    exact = model(x).detach().diff().abs()[:, 0] / ((weight[0] - weight[1]) * axes).norm()
    result = fw_plugins.evaluate(model, (x, y), 0.05, "ellipsoid", progress=False)
    assert 10 < result.robust.sum() < 50
    assert torch.equal(result.robust, exact > 0.05)
    assert (((result.adversarial - x) / axes).norm(dim=1) <= 0.05 * 1.0001).all()
