"""More samples, other radii or a higher effort, in the folder of a finished run."""

import shutil
from pathlib import Path

import pytest
import torch

import fw_plugins
from fw_plugins import pipeline
from fw_plugins.runs import resume
from models import Counter, Fragile, Then, best_margin, digits_problem, linear_problem


def run(model, x, y, out, eps, **settings):
    settings = {"chunk_size": 16, "effort": "quick", "progress": False, **settings}
    return fw_plugins.run_evaluation(model, (x, y), out, eps, **settings)


@pytest.fixture(autouse=True)
def without_pages(request, monkeypatch):
    """Drawing them takes longer than these runs."""
    if "command" not in request.fixturenames:
        monkeypatch.setattr(pipeline, "write_report", lambda folder: None)


def exact(model, x, y, radii):
    return sum((best_margin(model, x, y, eps) <= 0).long() for eps in radii)


def test_more_samples_leave_the_finished_ones_alone(tmp_path):
    model, x, y = linear_problem(5, count=40)
    run(model, x[:20], y[:20], tmp_path, [0.005, 0.01], baselines=True)
    before, first = fw_plugins.load_evaluation(tmp_path), tmp_path / "chunks/000000.safetensors"
    written = first.stat().st_mtime_ns
    run(model, x, y, tmp_path, [0.005, 0.01])
    after = fw_plugins.load_evaluation(tmp_path)
    assert first.stat().st_mtime_ns == written
    assert torch.equal(after.withstood, exact(model, x, y, after.radii))
    assert torch.equal(after.adversarial[:20], before.adversarial)
    assert sum(audit.spared for audit in after.audits) == after.robust.sum()
    assert after.held_against.keys() == before.held_against.keys() != set()


def test_other_radii_join_the_curve_and_each_call_gets_its_own(tmp_path):
    model, x, y = linear_problem(5, count=16)
    counter = Counter(model)
    for eps in ([0.01], [0.02], [0.005], [0.01, 0.015]):
        result = run(counter, x, y, tmp_path, eps)
        assert result.radii == tuple(eps)
        assert torch.equal(result.withstood, exact(model, x, y, eps))
        assert [stage is None for stage in result.broken_by] == result.robust.tolist()
    stored = fw_plugins.load_evaluation(tmp_path)
    assert stored.radii == (0.005, 0.01, 0.015, 0.02)
    assert torch.equal(stored.withstood, exact(model, x, y, stored.radii))
    counter.backwards.clear()
    run(counter, x, y, tmp_path, 0.01)
    assert counter.backwards == []


def test_a_higher_effort_attacks_only_what_stands_and_a_lower_one_is_refused(tmp_path):
    model, x, y = digits_problem(16)
    counter = Counter(model)
    run(counter, x, y, tmp_path, 0.12)
    before = fw_plugins.load_evaluation(tmp_path)
    counter.backwards.clear()
    run(counter, x, y, tmp_path, 0.12, effort="thorough")
    after, fell = fw_plugins.load_evaluation(tmp_path), ~before.robust
    assert counter.backwards[0] == before.robust.sum() < 16
    assert torch.equal(after.adversarial[fell], before.adversarial[fell])
    assert (before.could_fall > 0, after.could_fall) == (True, 0)
    with pytest.raises(ValueError, match="effort was thorough"):
        run(counter, x, y, tmp_path, 0.12, effort="standard")


def test_what_is_no_growth_is_refused_and_changes_nothing(tmp_path):
    inner, x, y = linear_problem(5, count=30)
    model = Then(inner)
    run(model, x[:20], y[:20], tmp_path, 0.01)
    files = {path: path.read_bytes() for path in tmp_path.rglob("*.*") if path.name != ".lock"}
    for other, rows, settings, cause in [
        (model, range(1, 30), {}, "data was"),
        (model, range(10), {}, "samples was"),
        (model, range(30), {"norm": "L2"}, "norm was"),
        (model, range(30), {"seed": 1}, "seed was"),
        (Then(inner, before=torch.sqrt), range(30), {}, "other answers"),
    ]:
        with pytest.raises(ValueError, match=cause):
            run(other, x[rows], y[rows], tmp_path, [0.01, 0.02], **settings)
    assert files == {path: path.read_bytes() for path in files}


def test_a_growth_that_is_stopped_resumes(tmp_path, monkeypatch):
    model, x, y = linear_problem(3, count=20)
    run(Fragile(model), x[:18], y[:18], tmp_path / "first", 0.01)
    radii, whole = [0.005, 0.01, 0.02], Fragile(model)
    run(whole, x, y, shutil.copytree(tmp_path / "first", tmp_path / "whole"), radii)
    monkeypatch.setattr(resume, "SECONDS_BETWEEN_SAVES", 0.05)
    fragile, folder = Fragile(model), tmp_path / "first"
    fragile.stop_at = len(whole.forwards) // 3
    for _ in range(2):
        fragile.forwards.clear()
        with pytest.raises(KeyboardInterrupt):
            run(fragile, x, y, folder, radii)
        with pytest.raises(ValueError, match="of 2 chunks"):
            fw_plugins.load_evaluation(folder)
    run(Fragile(model), x, y, folder, radii)
    resumed, unbroken = map(fw_plugins.load_evaluation, (folder, tmp_path / "whole"))
    assert torch.equal(resumed.adversarial, unbroken.adversarial)
    assert (resumed.curve, resumed.passes) == (unbroken.curve, unbroken.passes)


def test_a_folder_of_the_last_release_grows(command):
    shutil.copytree(Path(__file__).parents[1] / "stored" / "format1", ".", dirs_exist_ok=True)
    before = fw_plugins.load_evaluation("evaluation")
    flags = "evaluate --model networks:linear --weights training/best.pt --data digits --n 15"
    more = "--eps 0.02 --effort thorough --chunk-size 6 --device cpu --out evaluation"
    code, _, error = command(*flags.split(), *more.split())
    assert code == 0, error
    after = fw_plugins.load_evaluation("evaluation")
    assert (len(after), after.radii, after.could_fall) == (15, (0.02, 0.05, 0.1), 0)
    assert torch.equal(after.robust[:12], before.robust)
