"""Baselines, transfer, images and saving, against torchattacks and closed forms."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torchattacks
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

import fw_plugins
from fw_plugins.data.dataset import Chunk
from fw_plugins.evaluation.ensemble.outside import pgd_examples
from fw_plugins.evaluation.run import probed
from fw_plugins.evaluation.settings import EvaluationSettings
from fw_plugins.problem.goals import Misclassify
from fw_plugins.problem.verifier import Problem
from fw_plugins.runs.folder import RunFolder
from models import Counter, Then, best_margin, count_correct, distance, linear_problem

QUICK = {"effort": "quick", "progress": False}


@pytest.mark.parametrize(
    ("norm", "eps", "one_step", "twenty"),
    [
        ("Linf", 0.02, torchattacks.FGSM, torchattacks.PGD),
        ("L2", 0.12, None, torchattacks.PGDL2),
    ],
)
def test_baselines_are_those_of_torchattacks(norm, eps, one_step, twenty):
    model, x, y = linear_problem(4, count=60)
    result = fw_plugins.evaluate(model, (x, y), [eps / 2, eps], norm, baselines=True, **QUICK)
    for radius in result.radii:
        fgsm = one_step(model, radius) if one_step else twenty(model, radius, radius, 1, False)
        assert result.baselines["FGSM"][radius] == count_correct(model, fgsm(x, y), y) / 60
        unbroken = count_correct(model, twenty(model, radius, radius / 4, 20)(x, y), y)
        assert result.baselines["PGD-20"][radius] == pytest.approx(unbroken / 60, abs=1.1 / 60)
        assert 0 < result.curve[radius] <= min(c[radius] for c in result.baselines.values()) < 1


def test_pgd_in_l1_stays_inside_and_gains():
    (module, x, y), norm, eps = linear_problem(), "L1", 0.2
    settings, samples = EvaluationSettings.of(norm=norm, eps=eps), torch.arange(len(x))
    with probed(settings, module, Chunk(0, 0, x, None)) as engine:
        problem = Problem(settings.threat.around(x, x.device), Misclassify(y, 2))
        examples = pgd_examples(samples, engine.model, problem, samples)
    assert (distance(examples, x, norm) <= eps * 1.0001).all()
    assert (best_margin(module, examples, y, 0) > best_margin(module, x, y, 0)).all()


@pytest.mark.usefixtures("without_pages")
def test_baselines_join_a_finished_folder_and_lower_a_figure_that_was_too_high(tmp_path):
    model, x, y = linear_problem(count=20)
    counter, radii = Counter(model), [0.02, 0.04]
    fw_plugins.run_evaluation(counter, (x, y), tmp_path, radii, **QUICK)
    # The folder of an ensemble that missed every example.
    missed = fw_plugins.evaluate(model, (x, y), [0, 1e-9], **QUICK)
    vars(missed)["radii"] = tuple(radii)
    RunFolder(tmp_path).save_chunk(RunFolder(tmp_path).manifest(), 0, missed)
    assert fw_plugins.load_evaluation(tmp_path).robust_accuracy == 1

    fw_plugins.run_evaluation(counter, (x, y), tmp_path, radii, baselines=True, **QUICK)
    found = fw_plugins.load_evaluation(tmp_path)
    exact = {eps: int((best_margin(model, x, y, eps) < 0).sum()) / 20 for eps in radii}
    assert found.curve == found.baselines["FGSM"] == exact
    assert count_correct(model, found.adversarial, y) == found.robust.sum() < 20
    assert found.stages["FGSM"].broken == found.broken_by.count("FGSM") == (~found.robust).sum()
    counter.backwards.clear()
    fw_plugins.run_evaluation(counter, (x, y), tmp_path, radii, baselines=True, **QUICK)
    assert counter.backwards == []


def test_a_saved_result_opens_as_a_run_does(tmp_path):
    model, x, y = linear_problem(3)
    names = ["<b>cat</b>", "=dog", "émeu"]
    batches = iter(DataLoader(TensorDataset(x, y), 5))
    result = fw_plugins.evaluate(model, batches, 0.02, class_names=names, chunk_size=12, **QUICK)
    frame = pd.DataFrame(result.table())
    assert frame["class"].tolist() == [names[label] for label in y]
    assert (frame.status == "robust").tolist() == (best_margin(model, x, y, 0.02) < 0).tolist()
    assert f"0.02 (Linf), {(~result.robust).sum()} of 24 images can be" in result._repr_html_()

    for _ in range(2):
        result.save(tmp_path / "saved")
    loaded = fw_plugins.load_evaluation(tmp_path / "saved")
    assert (loaded.table(), loaded.passes) == (result.table(), result.passes)
    assert torch.equal(loaded.adversarial, result.adversarial)
    assert all(torch.equal(clean, x[row]) for row, clean, _ in loaded.source.shown)
    assert "&lt;b&gt;cat" in (tmp_path / "saved/report.html").read_text("utf-8")

    stored = fw_plugins.run_evaluation(
        model, (x, y), tmp_path / "run", 0.02, class_names=names, **QUICK
    )
    assert stored.table()["class"] == frame["class"].tolist()
    assert "different data" not in fw_plugins.compare_runs(tmp_path / "saved", tmp_path / "run")
    with pytest.raises(fw_plugins.InputError, match="other files"):
        result.save(tmp_path / "run")
    with pytest.raises(fw_plugins.InputError, match="no examples"):
        stored.save(tmp_path / "copy")


@pytest.mark.parametrize("names", ["abc", ["a", "b"], {"a": 0}, {3: "d"}])
def test_wrong_class_names_are_refused_before_the_attack(names):
    model, x, y = linear_problem(3)
    counter = Counter(model)
    with pytest.raises(fw_plugins.InputError, match="class_names"):
        fw_plugins.evaluate(counter, (x, y), 0.02, class_names=names, **QUICK)
    assert counter.backwards == []


def test_transfer_counts_the_other_models_answers(tmp_path):
    model, x, y = linear_problem(3, count=40)
    other = linear_problem(3)[0]
    other[1].weight.data += 0.7 * linear_problem(3, seed=1)[0][1].weight.data
    other[1].bias.data = -0.5 * other[1].weight.data.sum(1)
    result = fw_plugins.run_evaluation(model, (x, y), tmp_path, 0.03, chunk_size=24, **QUICK)
    right = other(fw_plugins.load_evaluation(tmp_path).adversarial).argmax(1) == y
    correct = other(x).argmax(1) == y
    found = fw_plugins.transfer(tmp_path, other, (x, y))
    assert (found.accuracy, found.clean_accuracy) == (
        int(right.sum()) / 40,
        int(correct.sum()) / 40,
    )
    assert found.success_rate == (~right)[correct & ~result.robust].double().mean()
    assert fw_plugins.transfer(tmp_path, model).accuracy == result.robust_accuracy
    with pytest.raises(fw_plugins.InputError, match="same classes"):
        fw_plugins.transfer(tmp_path, linear_problem(4)[0])
    with pytest.raises(fw_plugins.InputError, match="not that of the run"):
        fw_plugins.transfer(tmp_path, other, (x + 0.01, y))


@pytest.mark.parametrize(("norm", "eps", "std"), [("Linf", 0.02, 0.25), ("L2", 0.1, 1)])
def test_png_files_fool_the_model_within_eps(tmp_path, norm, eps, std):
    plain, x, y = linear_problem(3)
    model, data = Then(plain, before=lambda v: v * std), (x / std, y)
    settings = {"normalization": (0, std), "class_names": ["../a", "=b", "c/d"], **QUICK}
    result = fw_plugins.evaluate(model, data, [eps / 2, eps], norm, **settings)
    done = fw_plugins.export_images(result, model, data, tmp_path)
    assert sorted([*done.files, *done.lost]) == (~result.robust).nonzero()[:, 0].tolist()
    assert len(done.files) > 2 * len(done.lost)
    with (tmp_path / "examples.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert {row["file"] for row in rows} == {path.name for path in tmp_path.glob("*.png")}
    for row in rows:
        image = torch.tensor(np.array(Image.open(tmp_path / row["file"]))).permute(2, 0, 1) / 255
        index = int(row["index"])
        assert plain(image[None]).argmax() != y[index]
        assert distance(image[None], x[index][None], norm) <= float(row["eps"]) * 1.0001
    with pytest.raises(fw_plugins.InputError, match="other files"):
        fw_plugins.export_images(result, model, data, tmp_path)


def test_the_command_adds_baselines_and_images_and_transfers(command):
    model, x, y = linear_problem(10, (1, 8, 8))
    torch.save(model.state_dict(), "weights.pt")
    np.savez("data.npz", x=x, y=y)
    source = ["evaluate", "--model", "networks:linear", "--weights", "weights.pt"]
    flags = [*source, *["--data", "data.npz", "--eps", "2/100", "--effort", "quick"]]
    assert command(*flags, "--out", "run")[0] == 0
    code, printed, _ = command(*flags, "--baselines", "--png", "--out", "run")
    assert (code, "PGD-20 at 2/100" in printed, "robust at 2/100" in printed) == (0, True, True)
    assert "<h1>If each pixel may change by at most 2/100 (Linf), " in Path(
        "run/report.html"
    ).read_text("utf-8")
    assert list(Path("run/examples").glob("*.png"))
    assert "success rate               100.00%" in command(*source, "--transfer", "run")[1]
    assert "--out is missing" in command(*flags, "--png")[2]
    assert "--eps has no effect" in command(*flags, "--transfer", "run")[2]
