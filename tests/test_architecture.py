"""The rules of docs/architecture.md that no type checker or linter holds."""

import ast
import graphlib
import re
import subprocess
import sys
from collections import Counter
from importlib import import_module
from pathlib import Path

import pytest
import torch

import fw_plugins
from fw_plugins.core.regions import REGIONS, Region
from fw_plugins.evaluation.ensemble.surrogates import ENTRIES, PLAIN
from models import linear_problem

ROOT = Path(__file__).parents[1]
SOURCES = {
    ".".join(path.relative_to(base).with_suffix("").parts).removesuffix(".__init__"): path
    for base, package in ((ROOT, "fw_plugins"), (ROOT / "integrations", "fw_integrations"))
    for path in (base / package).rglob("*.py")
}
TREES = {name: ast.parse(path.read_text(encoding="utf-8")) for name, path in SOURCES.items()}
POLICY = ["policy", "stage", "targets", "schedule", "reach", "audit", "evidence", "estimates"]

ROOMS = ["tables", "bpda", "sources", "runs", "reports", "checks", "training"]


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


PLAINEST = """
import sys, torch, fw_plugins
torch.manual_seed(0)
layers = torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(288, 10)
model, x = torch.nn.Sequential(*layers), torch.rand(24, 3, 8, 8)
result = fw_plugins.evaluate(model, (x, model(x).argmax(1)), 0.005)
assert result.robust.any() and result.broken.any() and str(result)
print(*sys.modules)
"""


def test_the_plainest_evaluation_enters_no_room_that_it_does_not_need():
    done = subprocess.run([sys.executable, "-c", PLAINEST], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    modules = done.stdout.split()
    entered = {name.split(".")[1] for name in modules if name.startswith("fw_plugins.")}
    assert "evaluation" in entered
    assert not entered & {"tables", "sources", "runs", "reports", "checks", "training"}
    assert not {"fw_plugins.bpda.guide", "scipy.stats", "torch._dynamo"} & set(modules)


@pytest.mark.parametrize("room", ROOMS)
def test_each_name_at_a_door_leads_to_its_definition(room):
    """A file of the same name would take the place of a lazy name, once it is imported."""
    door = import_module(f"fw_plugins.{room}")
    assert door.__all__
    for name in door.__all__:
        assert f"fw_plugins.{room}.{name}" not in SOURCES
        assert getattr(door, name).__module__.startswith(f"fw_plugins.{room}.")


def test_no_two_classes_share_a_name():
    counts = Counter(
        node.name
        for name, tree in TREES.items()
        for node in tree.body
        if name.startswith("fw_plugins") and isinstance(node, ast.ClassDef) and node.name[0] != "_"
    )
    # These public names are fixed, and each has two namespaces.
    assert {name for name, count in counts.items() if count > 1} == {"SFW", "Halving"}


def test_no_norms_name_is_compared_outside_the_regions():
    comparisons = [
        f"{name}:{node.lineno}"
        for name, tree in TREES.items()
        if not name.startswith("fw_plugins.core.regions")
        for node in ast.walk(tree)
        if isinstance(node, ast.Compare | ast.MatchValue) and strings_in(node) & set(REGIONS)
    ]
    assert comparisons == []


def test_the_policy_names_no_method_no_norm_and_no_class():
    made = [
        node
        for tree in TREES.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "MarginMethod"
    ]
    methods = set().union(
        *(strings_in(part.value) for call in made for part in call.keywords if part.arg == "name"),
        *(strings_in(call.args[0]) for call in made if call.args),
    )
    assert methods >= {"untargeted", "polish", "reversal", "differences", "square"}
    named = (
        methods
        | {"coordinates", "rays"}
        | {entry.name for entry in (PLAIN, *ENTRIES)}
        | set(REGIONS)
    )
    for name in POLICY:
        tree = TREES[f"fw_plugins.evaluation.ensemble.{name}"]
        assert not strings_in(tree) & named, name
        attributes = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        assert not attributes & {"labels", "classes", "norm"}, name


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
