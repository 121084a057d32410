"""What earlier releases stored opens whole, resumes, and is never taken for today's search."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import fw_plugins
import stored_runs
from fw_plugins.runs.folder import RunFolder
from models import best_margin, linear_problem

STORED = Path(__file__).parents[1] / "stored"
FINISHED = sorted(path.parent for path in STORED.glob("0.*/*/report.json"))
RELEASES = ["0.1.0", "0.2.0", "0.3.0", "0.4.0"]
FIGURES = ["clean_accuracy", "robust_accuracy", "passes", "norm", "eps", "settings", "versions"]
LATER_FIGURES = ["threat", "could_fall", "stages", "metrics", "autoattack"]

pytestmark = pytest.mark.filterwarnings("ignore:The run in")


@pytest.fixture
def release(request, tmp_path):
    """A copy of a release's folders, with the model and the data that they were made from."""
    shutil.copytree(STORED / request.param, tmp_path, dirs_exist_ok=True)
    model = fw_plugins.load_model("networks:linear", tmp_path / "training/best.pt")
    return model, lambda count: fw_plugins.load_data("digits", model, n=count)


def read(path):
    return json.loads(path.read_text("utf-8"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.*") if path.name != ".lock"}


def assert_holds(new, old):
    """A later release may add entries, and round otherwise."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert_holds(new[key], value)
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_holds(*pair)
    else:
        assert new == (pytest.approx(old, abs=1e-6) if isinstance(old, float) else old)


def assert_examples_stay(before, after):
    was_broken = before.broken.nonzero()[:, 0]
    assert len(was_broken) > 0
    assert after.broken[was_broken].all()
    assert torch.allclose(after.adversarial[was_broken], before.adversarial[was_broken])


def exact(model, data, eps):
    """A linear model's worst input is a corner of the box, cut off at the bounds."""
    x, y = (torch.stack([torch.as_tensor(v) for v in part]) for part in zip(*data, strict=True))
    slopes = model.network[1].weight[None] - model.network[1].weight[y][:, None]
    corners = (x.flatten(1)[:, None] + eps * slopes.sign()).clamp(0, 1)
    margins = [best_margin(model.network, corners[:, k], y, 0) for k in range(10)]
    return torch.stack(margins).amax(0) < 0


@pytest.mark.parametrize("stored", FINISHED, ids=lambda path: f"{path.parent.name} {path.name}")
def test_a_folder_opens_with_the_figures_that_it_had(stored, tmp_path, without_pictures):
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    then, now = json.loads((stored / "report.json").read_text()), fw_plugins.write_report(tmp_path)
    assert (tmp_path / "run.json").read_bytes() == (stored / "run.json").read_bytes()
    if then["kind"] == "training":
        assert now["best_epoch"] == then["best_epoch"]
        for old, new in zip(then["epochs"], now["epochs"], strict=True):
            assert old.items() <= new.items()
        assert_holds(now.get("comparison"), then.get("comparison"))
        return
    if stored.parent.name != fw_plugins.__version__:
        assert f"Release {stored.parent.name} " in (tmp_path / "report.html").read_text("utf-8")
    result = fw_plugins.load_evaluation(tmp_path)
    assert len(result.adversarial) == then["samples"]
    assert stored.name == "table" or result.adversarial.shape[1:] == (1, 8, 8)
    if stored.name == "targets":
        assert result.counted.tolist() == (result.labels != 0).tolist()
        if stored.parent.name == "0.2.0":  # which counted the samples of class 0 as robust
            return
    if stored.parent.name in RELEASES[2:]:
        for key in LATER_FIGURES:
            assert_holds(now[key], then[key])
    if stored.match("0.3.0/table"):  # whose columns are no part of the settings any more
        then["settings"]["other settings"] = None
    assert [now[key] for key in FIGURES] == [then[key] for key in FIGURES]
    assert now["classes"] == then["classes"]
    assert now["baselines"] == then.get("baselines", {})
    for old, new in zip(then["curve"], now["curve"], strict=True):
        assert new["robust_accuracy"] == old["robust_accuracy"]
        assert new["interval"] == pytest.approx(old["interval"], abs=1e-6)


@pytest.mark.parametrize("version", RELEASES[1:])
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("top_k", "at most 0.1 (Linf), and the attacker must push the label out of the top 2"),
        ("targets", "must reach class 0"),
        ("union", "at most 0.05 (Linf), or else the change may have a Euclidean length"),
        ("saved", "in units of each feature's scale"),
    ],
)
def test_an_old_threat_is_said_in_plain_words(version, name, words):
    assert words in fw_plugins.load_evaluation(STORED / version / name).threat


@pytest.mark.parametrize("version", ["0.2.0", "0.3.0"])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("evaluation", {"eps": 0.1}),
        ("top_k", {"eps": 0.1, "top_k": 2}),
        ("targets", {"eps": 0.1, "targets": 0}),
        ("union", {"eps": {"Linf": 0.05, "L2": 0.4}}),
    ],
)
def test_an_old_threat_is_compared_with_the_same_one_of_today(version, name, settings):
    model, x, y = linear_problem(3, count=4)
    today = fw_plugins.evaluate(model, (x, y), **settings, effort="quick", progress=False)
    stored = fw_plugins.load_evaluation(STORED / version / name)
    assert stored.record.threat.key == today.record.threat.key
    assert stored.record.threat.is_plain_ball == (name == "evaluation")
    scaled = fw_plugins.load_evaluation(STORED / version / "saved").record.threat
    assert scaled.scale_mark
    assert scaled.key != today.record.threat.key


@pytest.mark.parametrize("release", RELEASES, indirect=True)
def test_an_old_unbroken_is_searched_again_and_its_examples_stay(release, tmp_path, without_pages):
    model, data = release
    folder = tmp_path / "evaluation"
    # The second chunk now claims what a weaker search would: that nothing correct can be broken.
    path = folder / "chunks/000001.safetensors"
    with safe_open(path, "pt") as file:
        facts, names = file.metadata(), file.keys()
        tensors = {name: file.get_tensor(name).clone() for name in names}
    withstood = tensors.get("withstood", tensors.get("unbroken_radii"))
    withstood[withstood >= 0] = 2
    save_file(tensors, path, facts)
    if search := read(folder / "run.json").get("search"):  # which may be this very build's
        for file, content in contents(folder).items():
            file.write_bytes(content.replace(search["code"].encode(), b"0" * 16))
    before = fw_plugins.load_evaluation(folder)
    assert before.robust.sum() > exact(model, data(12), 0.1).sum()

    with pytest.warns(UserWarning, match="another (release|build)"):
        fw_plugins.run_evaluation(model, data(15), folder, 0.02, chunk_size=6, progress=False)
    after = fw_plugins.load_evaluation(folder)
    assert after.radii == (0.02, 0.05, 0.1)
    for eps in after.radii:
        assert torch.equal(after.robust_at(eps), exact(model, data(15), eps))
    assert (after.distance[:12] <= before.distance)[before.broken].all()
    assert after.remarks == []
    assert json.loads((folder / "run.json").read_text())["format_version"] == 3


@pytest.mark.parametrize("release", ["0.2.0", "0.3.0"], indirect=True)
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("top_k", {"eps": 0.1, "top_k": 2}),
        ("union", {"eps": {"Linf": 0.05, "L2": 0.4}}),
        ("targets", {"eps": 0.1, "targets": 0}),
        ("distances", {"eps": 0.9, "norm": "L2", "effort": "quick"}),
    ],
)
def test_an_old_folder_of_another_threat_resumes(release, tmp_path, without_pages, name, settings):
    model, data = release
    before = fw_plugins.load_evaluation(tmp_path / name)
    fw_plugins.run_evaluation(model, data(6), tmp_path / name, progress=False, **settings)
    after = fw_plugins.load_evaluation(tmp_path / name)
    assert torch.equal(after.robust, before.robust)
    assert (after.curve, after.threat) == (before.curve, before.threat)


@pytest.mark.parametrize("release", RELEASES, indirect=True)
def test_an_old_evaluation_resumes_by_its_command(release, tmp_path, command, without_pages):
    model, data = release
    before = fw_plugins.load_evaluation("evaluation")
    flags = "--model networks:linear --weights training/best.pt --data digits --chunk-size 6"
    flags += " --n 15 --eps 0.05,1/10 --out evaluation"
    assert command("evaluate", *flags.split())[0] == 0
    after = fw_plugins.load_evaluation("evaluation")
    for eps in (0.05, 0.1):
        assert torch.equal(after.robust_at(eps), exact(model, data(15), eps))
    assert (after.distance[:12] <= before.distance)[before.broken].all()
    assert after.baselines.keys() == before.baselines.keys()


@pytest.mark.parametrize("release", ["0.3.0"], indirect=True)
def test_an_old_evaluation_refuses_another_run(release, tmp_path):
    model, _ = release
    other = fw_plugins.load_model("networks:linear", tmp_path / "fit/best.pt")
    (x, y), folder = stored_runs.digits(model, 12), tmp_path / "evaluation"
    before = contents(folder)
    for asked, data, settings, cause in [
        (other, (x, y), {}, "model weights was"),
        (model, (x.flip(3), y), {}, "data was"),
        (model, (x, y), {"seed": 1}, "seed was"),
        (model, (x, y), {"norm": "L2"}, "norm was"),
        (model, (x, y), {"top_k": 2}, "different run"),
    ]:
        with pytest.raises(fw_plugins.InputError, match=cause):
            fw_plugins.run_evaluation(asked, data, folder, [0.05, 0.1], chunk_size=6, **settings)
    assert contents(folder) == before


@pytest.mark.parametrize("release", ["0.3.0"], indirect=True)
def test_an_old_growth_that_was_stopped_goes_on(release, tmp_path, without_pages):
    model, data = release
    folder = tmp_path / "growth"
    before = fw_plugins.load_evaluation(folder)
    assert (len(before), before.radii) == (12, (0.1,))
    assert (folder / "growth/000000.safetensors").exists()
    fw_plugins.run_evaluation(model, data(15), folder, [0.1, 0.15], chunk_size=6, progress=False)
    after = fw_plugins.load_evaluation(folder)
    for eps in (0.1, 0.15):
        assert torch.equal(after.robust_at(eps), exact(model, data(15), eps))
    assert (after.distance[:12] <= before.distance)[before.broken].all()
    assert not (folder / "growth").exists()


@pytest.mark.parametrize("release", ["0.3.0"], indirect=True)
def test_an_old_run_with_autoattack_and_a_member_resumes(release, tmp_path, without_pages):
    model, data = release
    folder = tmp_path / "autoattack"

    def run(steps):
        settings = {"autoattack": 2, "members": [fw_plugins.SFW(eps=0.15, steps=steps)]}
        fw_plugins.run_evaluation(model, data(8), folder, 0.15, progress=False, **settings)
        return fw_plugins.load_evaluation(folder)

    before = fw_plugins.load_evaluation(folder)
    with pytest.raises(fw_plugins.InputError, match="members was"):
        run(steps=4)
    after = run(steps=3)
    assert torch.equal(after.robust, exact(model, data(8), 0.15))
    assert after.autoattack.robust.tolist() == before.autoattack.robust.tolist() == [False, False]
    assert_examples_stay(before, after)


@pytest.mark.parametrize("release", ["0.3.0"], indirect=True)
def test_an_old_table_resumes_under_its_own_constraints(release, tmp_path, without_pages):
    pipeline, data, settings = stored_runs.loans(8)
    folder, before = tmp_path / "table", fw_plugins.load_evaluation(tmp_path / "table")
    changed = before.changed_rows()
    assert changed.index.tolist() == [1, 5]
    assert (pipeline.predict(changed) != data[1][[1, 5]]).all()

    looser = settings | {"constraints": fw_plugins.Constraints(category_changes=1)}
    with pytest.raises(fw_plugins.InputError, match="different run"):
        fw_plugins.run_evaluation(pipeline, data, folder, 1, progress=False, **looser)
    fw_plugins.run_evaluation(pipeline, data, folder, 1, progress=False, **settings)
    after = fw_plugins.load_evaluation(folder)
    assert after.threat == before.threat
    assert after.proved.tolist() == before.proved.tolist() == before.robust.tolist()
    assert after.changed_rows().equals(changed)


@pytest.mark.parametrize("release", ["0.3.0"], indirect=True)
def test_an_old_run_of_another_task_resumes(release, tmp_path, without_pages):
    model, _ = release
    (x, y), settings = stored_runs.multi_label(model, 8)
    folder, before = tmp_path / "multi_label", fw_plugins.load_evaluation(tmp_path / "multi_label")
    with pytest.raises(fw_plugins.InputError, match="different run"):
        fw_plugins.run_evaluation(model, (x, y), folder, 0.02, task=fw_plugins.tasks.MultiLabel(1))
    fw_plugins.run_evaluation(model, (x, y), folder, 0.02, progress=False, **settings)
    after = fw_plugins.load_evaluation(folder)
    layer, signs = model.network[1], 1 - 2 * y
    corners = (x.flatten(1)[:, None] + 0.02 * signs[..., None] * layer.weight.sign()).clamp(0, 1)
    holds = signs * ((corners * layer.weight).sum(2) + layer.bias - 1.5) < 0
    assert torch.equal(after.robust, holds.all(1))
    assert after.metrics["robust_label_accuracy"] == pytest.approx(holds.float().mean(0).tolist())
    assert_examples_stay(before, after)


@pytest.mark.parametrize("release", ["0.2.0", "0.3.0"], indirect=True)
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


@pytest.mark.parametrize("release", RELEASES, indirect=True)
def test_an_old_checkpoint_opens(release, tmp_path):
    last = RunFolder(tmp_path / "training").load_checkpoint("last.pt")
    assert (last["format_version"], len(last["history"])) == (3, 2)


def train(command, flags):
    return command(*f"{stored_runs.TRAIN} --epochs 3 --out training {flags}".split())


@pytest.mark.parametrize(
    ("version", "flags"),
    [
        *((version, stored_runs.TRAIN_FLAGS[version]) for version in RELEASES),
        ("0.1.0", "--test-samples 0"),  # with no budget named, the folder keeps its own
    ],
)
@pytest.mark.usefixtures("without_pictures")
def test_an_old_training_goes_on_by_its_command(version, flags, tmp_path, command):
    folder = shutil.copytree(STORED / version / "training", tmp_path / "training")
    stored = read(folder / "history.json")["epochs"]
    code, _, error = train(command, flags)
    assert code == 0, error
    *kept, added = read(folder / "history.json")["epochs"]
    assert_holds(kept, stored)  # with their seconds, which no second run would repeat
    # From the starting weights, the loss would be that of the first epoch again.
    assert (added["epoch"], added["loss"]) == (3, pytest.approx(1.05, abs=0.1))
    last = torch.load(folder / "last.pt")
    assert last["format_version"] == 3
    # Releases before 0.3.0 stored no share, and always trained at the full radius.
    shares = [epoch.get("eps_share", 1) for epoch in stored]
    assert [epoch["eps_share"] for epoch in last["history"]] == [*shares, 1]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--eps 0.1", "eps was"),
        ("--lr 0.05", "optimizer settings was"),
        ("--average 0.9", "average was"),
        ("--batch-size 10", "batch_size was"),
        ("--weights training/best.pt", "model weights was"),
        ("--n 220", "samples was"),
        ("--data mirrored.npz", "data was"),
    ],
)
def test_an_old_training_refuses_another_command(flags, cause, tmp_path, command):
    folder = shutil.copytree(STORED / "0.3.0/training", tmp_path / "training")
    x, y = stored_runs.digits(fw_plugins.load_model("networks:linear"), 200)
    np.savez("mirrored.npz", x=x.flip(3), y=y)
    before = contents(folder)
    code, _, error = train(command, f"{stored_runs.TRAIN_FLAGS['0.3.0']} {flags}")
    assert code != 0
    assert cause in error
    assert contents(folder) == before


@pytest.mark.parametrize("release", ["0.3.0"], indirect=True)
def test_an_old_fit_goes_on_with_its_weights_and_its_schedule(release, tmp_path):
    folder, (model, _) = tmp_path / "fit", release
    stored = read(folder / "history.json")["epochs"]
    stored_runs.fit(model, folder, 3)
    *kept, added = read(folder / "history.json")["epochs"]
    assert_holds(kept, stored)
    assert (added["epoch"], added["learning_rate"]) == (3, pytest.approx(0.025))
    assert added["loss"] < stored[1]["loss"] < stored[0]["loss"]


@pytest.mark.parametrize("release", ["0.3.0"], indirect=True)
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"gamma": 0.1}, "gamma was"),
        ({"training": slice(1, 41)}, "training data"),
        ({"validation": slice(41, 53)}, "validation data"),
    ],
)
def test_an_old_fit_refuses_another_call(release, tmp_path, change, cause):
    before = contents(tmp_path / "fit")
    with pytest.raises(fw_plugins.InputError, match=cause):
        stored_runs.fit(release[0], tmp_path / "fit", 3, **change)
    assert contents(tmp_path / "fit") == before
