"""More samples, other radii or a higher effort, in the folder of a finished run."""

import shutil

import pytest
import torch

import fw_plugins
from fw_plugins.runs import resume
from fw_plugins.runs.folder import RunFolder
from models import Counter, Fragile, Then, best_margin, digits_problem, linear_problem

pytestmark = pytest.mark.usefixtures("without_pages")


def run(model, x, y, out, eps, **settings):
    settings = {"chunk_size": 16, "effort": "quick", "progress": False, **settings}
    return fw_plugins.run_evaluation(model, (x, y), out, eps, **settings)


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
    assert torch.equal(after.unbroken_radii, exact(model, x, y, after.radii))
    assert torch.equal(after.adversarial[:20], before.adversarial)
    assert sum(audit.spared for audit in after.audits) == after.robust.sum()
    assert after.baseline_counts.keys() == before.baseline_counts.keys() != set()


def test_other_radii_join_the_curve_and_each_call_gets_its_own(tmp_path):
    model, x, y = linear_problem(5, count=16)
    counter = Counter(model)
    for eps in ([0.01], [0.02], [0.005], [0.01, 0.015]):
        result = run(counter, x, y, tmp_path, eps)
        assert result.radii == tuple(eps)
        assert torch.equal(result.unbroken_radii, exact(model, x, y, eps))
        assert [stage is None for stage in result.broken_by] == result.robust.tolist()
    stored = fw_plugins.load_evaluation(tmp_path)
    assert stored.radii == (0.005, 0.01, 0.015, 0.02)
    assert torch.equal(stored.unbroken_radii, exact(model, x, y, stored.radii))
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
    after, broken = fw_plugins.load_evaluation(tmp_path), ~before.robust
    assert counter.backwards[0] == before.robust.sum() < 16
    assert torch.equal(after.adversarial[broken], before.adversarial[broken])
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


def test_a_stopped_growth_leaves_the_run_readable_and_resumes(tmp_path, monkeypatch):
    model, x, y = linear_problem(3, count=20)
    folder, radii = tmp_path / "stopped", [0.005, 0.01, 0.02]
    run(Fragile(model), x[:18], y[:18], folder, 0.01)
    first, whole = fw_plugins.load_evaluation(folder), Fragile(model)
    run(whole, x, y, shutil.copytree(folder, tmp_path / "whole"), radii)
    monkeypatch.setattr(resume, "SECONDS_BETWEEN_SAVES", 0)
    for share in (0.4, 0.5):
        fragile = Fragile(model)
        fragile.stop_at = int(share * len(whole.forwards))
        with pytest.raises(KeyboardInterrupt):
            run(fragile, x, y, folder, radii)
        assert fw_plugins.load_evaluation(folder).table() == first.table()
    again = Fragile(model)
    assert run(again, x[:18], y[:18], folder, 0.01).table() == first.table()
    assert again.backwards == []
    run(again, x, y, folder, radii)
    resumed, unbroken = map(fw_plugins.load_evaluation, (folder, tmp_path / "whole"))
    assert torch.equal(resumed.adversarial, unbroken.adversarial)
    assert (resumed.curve, resumed.passes) == (unbroken.curve, unbroken.passes)
    assert len(again.forwards) < len(whole.forwards)


def test_a_stopped_growth_lends_nothing_to_one_by_other_samples(tmp_path, monkeypatch):
    model, x, y = linear_problem(3, count=12)
    run(model, x[:4], y[:4], tmp_path, 0.02, chunk_size=4)
    with monkeypatch.context() as patch:
        saved = RunFolder.save_chunk

        def stop_after(*arguments, **options):
            saved(*arguments, **options)
            raise KeyboardInterrupt

        patch.setattr(RunFolder, "save_chunk", stop_after)
        with pytest.raises(KeyboardInterrupt):
            run(model, x[:8], y[:8], tmp_path, 0.02, chunk_size=4)
    rows = [0, 1, 2, 3, 8, 9, 10, 11]
    result = run(model, x[rows], y[rows], tmp_path, 0.02, chunk_size=4)
    assert torch.allclose(
        result.margin[result.robust], best_margin(model, x, y, 0.02)[rows][result.robust], atol=1e-4
    )
    assert torch.equal(result.unbroken_radii, exact(model, x[rows], y[rows], [0.02]))
    assert torch.equal(result.labels, y[rows])


def test_a_kill_while_a_growth_moves_into_place_loses_nothing(tmp_path, monkeypatch):
    model, x, y = linear_problem(3, count=20)
    run(model, x, y, tmp_path, 0.01)
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "settle", lambda folder, manifest: None)
        grown = run(model, x, y, tmp_path, [0.01, 0.02])
    (tmp_path / "growth/000000.safetensors").replace(tmp_path / "chunks/000000.safetensors")
    assert fw_plugins.load_evaluation(tmp_path).table() == grown.table()
    assert run(model, x, y, tmp_path, [0.01, 0.02]).passes == grown.passes
    assert not (tmp_path / "growth").exists()


def test_a_union_grows_by_samples_and_effort_but_not_by_radii(tmp_path):
    model, x, y = linear_problem(3, count=20)
    eps = {"Linf": 0.015, "L2": 0.07}
    unbroken = torch.stack([best_margin(model, x, y, eps[norm], norm) < 0 for norm in eps])
    assert not torch.equal(*unbroken)
    run(model, x[:10], y[:10], tmp_path, eps)
    for effort in ("quick", "standard"):
        assert torch.equal(run(model, x, y, tmp_path, eps, effort=effort).robust, unbroken.all(0))
    with pytest.raises(ValueError, match="union of norms can grow by samples and by effort"):
        run(model, x, y, tmp_path, eps | {"L2": 0.1}, effort="standard")


def test_comparisons_leave_the_search_and_a_stopped_growth_as_they_are(tmp_path, monkeypatch):
    network, x, y = digits_problem(12)
    # One draw for a whole batch, so that another batch size gives other clean answers.
    model = Fragile(Then(network, before=lambda x: x + 0.2 * torch.randn_like(x[:1])))
    before = run(model, x, y, tmp_path, 0.03)
    monkeypatch.setattr(resume, "SECONDS_BETWEEN_SAVES", 0)
    model.stop_at = len(model.forwards) + 200
    with pytest.raises(KeyboardInterrupt):
        run(model, x, y, tmp_path, 0.03, effort="thorough")
    (state,) = tmp_path.glob("chunks/*.state")
    model.stop_at, kept = None, state.read_bytes()

    after = run(model, x, y, tmp_path, 0.03, baselines=True, batch_size=7)
    assert torch.equal(after.correct, before.correct)
    assert not (after.robust & ~before.robust).any()
    assert after.audits == before.audits
    passes = {name: cost.passes for name, cost in after.stages.items()}
    assert min(passes.pop("FGSM"), passes.pop("PGD-20")) > 0
    assert passes == {name: cost.passes for name, cost in before.stages.items()}
    assert state.read_bytes() == kept


def test_a_folder_has_its_figure_before_the_comparisons_begin(tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    model, x, y = linear_problem(count=40)
    monkeypatch.setattr("fw_plugins.evaluation.comparisons.fgsm_examples", interrupt)
    with pytest.raises(KeyboardInterrupt):
        run(model, x, y, tmp_path, 0.03, baselines=True)
    assert torch.equal(
        fw_plugins.load_evaluation(tmp_path).unbroken_radii, exact(model, x, y, [0.03])
    )


@pytest.mark.parametrize("setting", [{"finds_distances": True}, {"max_eps": 0.001}])
def test_a_folder_takes_only_the_settings_of_evaluate(tmp_path, setting):
    with pytest.raises(TypeError, match=next(iter(setting))):
        run(*linear_problem(), tmp_path, 0.03, **setting)
