"""What releases 0.1.0 and 0.2.0 stored opens whole, and is never taken for today's search."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import fw_plugins
from fw_plugins.runs.folder import RunFolder
from models import best_margin

STORED = Path(__file__).parents[1] / "stored"
FINISHED = sorted(path.parent for path in STORED.glob("0.*/*/report.json"))
FIGURES = ["clean_accuracy", "robust_accuracy", "passes", "norm", "eps", "settings", "versions"]

pytestmark = pytest.mark.filterwarnings("ignore:The run in")


@pytest.fixture
def release(request, tmp_path):
    """A copy of a release's folders, with the model and the data that they were made from."""
    shutil.copytree(STORED / request.param, tmp_path, dirs_exist_ok=True)
    model = fw_plugins.load_model("networks:linear", tmp_path / "training/best.pt")
    return model, lambda count: fw_plugins.load_data("digits", model, n=count)


def exact(model, data, eps):
    """A linear model's worst input is a corner of the box, cut off at the bounds."""
    x, y = (torch.stack([torch.as_tensor(v) for v in part]) for part in zip(*data, strict=True))
    slopes = model.network[1].weight[None] - model.network[1].weight[y][:, None]
    corners = (x.flatten(1)[:, None] + eps * slopes.sign()).clamp(0, 1)
    margins = [best_margin(model.network, corners[:, k], y, 0) for k in range(10)]
    return torch.stack(margins).amax(0) < 0


@pytest.mark.parametrize("stored", FINISHED, ids=lambda path: f"{path.parent.name} {path.name}")
def test_a_folder_opens_with_the_figures_that_it_had(stored, tmp_path, monkeypatch):
    for picture in ("curves", "training"):
        monkeypatch.setattr(f"fw_plugins.reports.pictures.{picture}", lambda run: "")
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    then, now = json.loads((stored / "report.json").read_text()), fw_plugins.write_report(tmp_path)
    assert (tmp_path / "run.json").read_bytes() == (stored / "run.json").read_bytes()
    if then["kind"] == "training":
        assert now["best_epoch"] == then["best_epoch"]
        for old, new in zip(then["epochs"], now["epochs"], strict=True):
            assert old.items() <= new.items()
        return
    assert f"Release {stored.parent.name} " in (tmp_path / "report.html").read_text("utf-8")
    result = fw_plugins.load_evaluation(tmp_path)
    assert result.adversarial.shape == (then["samples"], 1, 8, 8)
    if stored.name == "targets":  # whose samples of class 0 were counted as robust
        assert result.counted.tolist() == (result.labels != 0).tolist()
        return
    assert [now[key] for key in FIGURES] == [then[key] for key in FIGURES]
    assert now["classes"] == then["classes"]
    assert now["baselines"] == then.get("baselines", {})
    for old, new in zip(then["curve"], now["curve"], strict=True):
        assert new["robust_accuracy"] == old["robust_accuracy"]
        assert new["interval"] == pytest.approx(old["interval"], abs=1e-6)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("top_k", "at most 0.1 (Linf), and the attacker must push the label out of the top 2"),
        ("targets", "must reach class 0"),
        ("union", "at most 0.05 (Linf), or else the change may have a Euclidean length"),
        ("saved", "in units of each feature's scale"),
    ],
)
def test_an_old_threat_is_said_in_plain_words(name, words):
    assert words in fw_plugins.load_evaluation(STORED / "0.2.0" / name).threat


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"], indirect=True)
def test_an_old_unbroken_is_searched_again_and_its_examples_stay(release, tmp_path, without_pages):
    model, data = release
    folder = tmp_path / "evaluation"
    # The second chunk now claims what a weaker search would: that nothing correct can be broken.
    path = folder / "chunks/000001.safetensors"
    with safe_open(path, "pt") as file:
        facts, names = file.metadata(), file.keys()
        tensors = {name: file.get_tensor(name).clone() for name in names}
    tensors["withstood"][tensors["withstood"] >= 0] = 2
    save_file(tensors, path, facts)
    before = fw_plugins.load_evaluation(folder)
    assert before.robust.sum() > exact(model, data(12), 0.1).sum()

    with pytest.warns(UserWarning, match="another release"):
        fw_plugins.run_evaluation(model, data(15), folder, 0.02, chunk_size=6, progress=False)
    after = fw_plugins.load_evaluation(folder)
    assert after.radii == (0.02, 0.05, 0.1)
    for eps in after.radii:
        assert torch.equal(after.robust_at(eps), exact(model, data(15), eps))
    assert (after.distance[:12] <= before.distance)[before.broken].all()
    assert after.remarks == []
    assert json.loads((folder / "run.json").read_text())["format_version"] == 2


@pytest.mark.parametrize("release", ["0.2.0"], indirect=True)
@pytest.mark.parametrize(
    ("name", "settings"),
    [("top_k", {"eps": 0.1, "top_k": 2}), ("union", {"eps": {"Linf": 0.05, "L2": 0.4}})],
)
def test_an_old_folder_of_another_threat_resumes(release, tmp_path, without_pages, name, settings):
    model, data = release
    before = fw_plugins.load_evaluation(tmp_path / name)
    settings = {"effort": "quick", "progress": False, **settings}
    after = fw_plugins.run_evaluation(model, data(6), tmp_path / name, **settings)
    assert torch.equal(after.robust, before.robust)
    assert after.threat == before.threat


@pytest.mark.parametrize("release", ["0.2.0"], indirect=True)
def test_an_old_interrupted_run_keeps_the_examples_in_flight(release, tmp_path, without_pages):
    model, data = release
    folder = RunFolder(tmp_path / "interrupted")
    so_far = folder.load_state(folder.manifest(), 1).result
    assert so_far.broken.any()
    fw_plugins.run_evaluation(model, data(12), folder.path, 0.1, chunk_size=6, progress=False)
    after = fw_plugins.load_evaluation(folder.path)
    assert torch.equal(after.robust, exact(model, data(12), 0.1))
    assert torch.allclose(after.adversarial[6:][so_far.broken], so_far.adversarial[so_far.broken])
    assert sorted(path.name for path in folder.path.iterdir()) == [".lock", "chunks", "run.json"]


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"], indirect=True)
def test_an_old_checkpoint_opens(release, tmp_path):
    last = RunFolder(tmp_path / "training").load_checkpoint("last.pt")
    assert (last["format_version"], len(last["history"])) == (2, 2)
