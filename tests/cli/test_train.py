import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import fw_plugins
from fw_plugins.cli import training_data
from fw_plugins.cli.main import main
from fw_plugins.sources import arrays
from models import digits_problem

FLAGS = ["train", "--model", "networks:linear", "--eps", "0.02", "--epochs", "1", "--out", "run"]


@pytest.fixture
def files(command, without_pictures):
    _, x, y = digits_problem(120)
    np.savez("plain.npz", x=x[:80], y=y[:80])
    np.savez("split.npz", x_train=x[:80], y_train=y[:80], x_test=x[80:], y_test=y[80:])
    np.savez("other.npz", x=x[80:], y=y[80:])
    np.savez("narrow.npz", x=x[:, :, :4], y=y)
    return x[80:], y[80:]


@pytest.mark.parametrize("data", ["split.npz", "plain.npz --test-data other.npz"])
def test_it_ends_with_the_test_accuracies_before_and_after(data, command, files):
    assert command(*FLAGS[:-1], "plain", "--data=split.npz", "--batch-size=4", "--eps=0")[0] == 0
    Path("plain/last.pt").rename("start.pt")
    _, printed, _ = command(
        *FLAGS, "--weights", "start.pt", "--batch-size=4", "--data", *data.split()
    )
    assert "On 40 test samples, if each pixel may change by at most 0.02 (Linf):" in printed
    for name, weights in {"before": "start.pt", "after": "run/best.pt"}.items():
        model = fw_plugins.load_model("networks:linear", weights)
        found = fw_plugins.evaluate(model, files, 0.02, progress=False)
        expected = f"{name} +clean {found.clean_accuracy:.1%}, robust {found.robust_accuracy:.1%}"
        assert re.search(expected, printed)
    assert "before: " in Path("run/report.html").read_text("utf-8")


def test_a_new_network_is_evaluated_only_afterwards_on_the_samples_that_evaluate_takes(
    command, files
):
    x, y = files
    np.savez("sorted.npz", x=x[y.argsort()], y=y.sort().values)
    flags = "--data=plain.npz", "--test-data=sorted.npz", "--test-samples=18", "--batch-size=4"
    status, printed, _ = command(*FLAGS, *flags)
    assert (status, "before" in printed) == (0, False)
    assert re.search(r"Seconds: \d+ to load and check, \d+ to fit", printed)
    flags = "--weights=run/best.pt", "--data=sorted.npz", "--n=18", "--eps=0.02", "--out=again"
    assert command("evaluate", "--model=networks:linear", *flags)[0] == 0
    trained, again = (json.loads(Path(f, "report.json").read_bytes()) for f in ("run", "again"))
    before, after = (trained["comparison"][name] for name in ("before", "after"))
    for key in (
        "samples",
        "clean_accuracy",
        "robust_accuracy",
        "clean_interval",
        "robust_interval",
    ):
        assert after[key] == again[key]
    assert before is None
    page = Path("run/report.html").read_text("utf-8")
    assert "before: " not in page
    assert "18 test samples" in page


def test_the_summary_begins_by_saying_that_a_run_has_failed(command, files):
    assert command(*FLAGS[:-1], "good", "--data=split.npz", "--batch-size=4", "--eps=0")[0] == 0
    x, y = files
    np.savez("mislabelled.npz", x_train=x[1:], y_train=(y[1:] + 1) % 10, x_test=x, y_test=y)
    flags = "--weights=good/best.pt", "--data=mislabelled.npz", "--batch-size=2", "--lr=1"
    printed = command(*FLAGS, *flags)[1]
    assert re.search("^The model ended worse than it began.*^On 40 test", printed, re.S | re.M)
    assert "class order" not in printed.partition("The model ended")[2]
    assert "ended worse than it began" in Path("run/report.html").read_text("utf-8")


def test_a_table_is_matched_by_name_and_its_scale_holds_in_training(command, files):
    Path("m.py").write_text("import torch\ndef build(): return torch.nn.Linear(3, 2)")
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(90, 3)), columns=list("abc"))
    table["label"] = np.where(table["a"] > 0, "yes", "no")
    table[:50].to_csv("train.csv", index=False)
    table[50:].to_csv("abc.csv", index=False)
    table[50:].sort_index(axis=1, ascending=False).to_csv("cba.csv", index=False)

    def figures(out, other, scale):
        flags = f"--model m.py:build --data train.csv --extra-data {other} --test-data {other}"
        flags += f" --eps 0.5 --eps-ramp 0 --epochs 2 --batch-size 8 --scale {scale} --out {out}"
        code, _, error = command("train", *flags.split())
        assert code == 0, error
        after = json.loads(Path(out, "report.json").read_bytes())["comparison"]["after"]
        return after["clean_accuracy"], after["robust_accuracy"]

    clean, robust = figures("one", "abc.csv", "a=1")
    assert figures("two", "cba.csv", "1,0,0") == (clean, robust)
    assert clean > robust + 0.1
    assert "in units of each feature" in json.loads(Path("one/report.json").read_bytes())["threat"]
    assert len(torch.load("one/best.pt")["schema"]["columns"]) == 3
    with pytest.raises(AssertionError, match=r"different run: scale"):
        figures("one", "abc.csv", "b=1")


def test_splits_that_are_rows_of_one_source_count_as_test_data(command, files):
    flags = "--model=networks:digits", "--data=digits", "--n=40", "--test-samples=10", "--eps=0"
    printed = command("train", *flags, "--epochs=1", "--out=run")[1]
    assert "On 10 test samples" in printed


def test_training_data_never_passes_for_test_data(command, files):
    assert "On 8 held-out samples" in command(*FLAGS, "--data", "plain.npz")[1]
    assert "is the training data" in command(*FLAGS, "--data=plain.npz", "--test-data=plain.npz")[2]


def test_a_faulty_test_split_is_named_and_left_out(command, files):
    x, y = files
    np.savez("faulty.npz", x_train=x, y_train=y, x_test=1 - x, y_test=y + 10)
    code, printed, _ = command(*FLAGS, "--data", "faulty.npz")
    assert code == 0
    assert re.search("The test split is left out.*held-out samples", printed, re.DOTALL)


def test_each_sample_is_decoded_once_and_streaming_gives_the_same_weights(
    command, files, monkeypatch
):
    rows, read = [], arrays._Inputs.__call__
    monkeypatch.setattr(
        arrays._Inputs, "__call__", lambda self, row: rows.append(row) or read(self, row)
    )
    flags = [*FLAGS, "--data=plain.npz", "--epochs=2", "--test-samples=0", "--budget=fixed"]
    command(*flags)
    assert [rows.count(row) for row in range(1, 80)] == [1] * 79
    monkeypatch.setattr(training_data, "MOST_HELD_BYTES", 0)
    command(*flags, "--out", "streamed")
    assert rows.count(1) > 2
    held, streamed = (torch.load(f"{run}/last.pt")["model"] for run in ("run", "streamed"))
    torch.testing.assert_close(held, streamed, rtol=0, atol=0)


def test_a_recipe_sets_all_of_it(command, files):
    Path("losses.py").write_text("def squared(logits, y):\n    return (logits - y).square().sum(1)")
    keys = {"average": 0.9, "weight_perturbation": 0.01, "eps_ramp": 1, "augment": "crop"}
    keys |= {"extra_share": 0.25, "c": 5, "gain_share": 0.8, "check_every": 4}
    keys |= {"schedule": "power", "exponent": 0.75}
    more = {"objective": "losses.py:squared", "extra_data": "other.npz", "data": "plain.npz"}
    more |= {"patience": 1, "tensorboard": "run/board", "lr": 1e-9, "test_samples": 0}
    Path("recipe.yaml").write_text(json.dumps(keys | more))
    code, printed, error = command(*FLAGS, "--config", "recipe.yaml", "--epochs", 5)
    assert code == 0, error
    assert "Stopped early, after epoch 2" in printed
    identity = json.loads(Path("run/run.json").read_bytes())["identity"]
    assert identity.items() >= (keys | {"budget": "auto", "objective": "squared"}).items()
    assert any(Path("run/board").iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--extra-data narrow.npz", "vary in size"),
        ("--extra-share 0.5", "needs extra_data"),
        ("--test-data absent.npz", "absent.npz"),
        ("--objective absent.py:loss", "no file absent.py"),
        ("--exponent 0.5", "belongs to the schedule power"),
        ("--budget fixed --gain-share 0.5", "means nothing"),
        ("--patience 2 --validation 0", "validation data"),
    ],
)
def test_mistakes_are_named_before_a_folder_is_made(flags, message, command, files):
    code, _, error = command(*FLAGS, "--data", "plain.npz", *flags.split())
    assert (code, Path("run").exists()) == (2, False)
    assert message in error


@pytest.mark.parametrize(
    ("flags", "labels_of"),
    [
        ("--task regression --tolerance 3 --model m.py:value", lambda x, y: y.float()),
        (
            "--task segmentation --model m.py:mask --augment crop",
            lambda x, y: (x[:, 0] > 0.5).long(),
        ),
        ("--task similarity --task-threshold 0.9 --model networks:linear", None),
    ],
)
def test_it_trains_for_a_task(flags, labels_of, command, files):
    models = "value = lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 1))\n"
    Path("m.py").write_text(f"from torch import nn\n{models}mask = lambda: nn.Conv2d(1, 2, 1)")
    x, y = files
    np.savez("task.npz", x=x, **({} if labels_of is None else {"y": labels_of(x, y)}))
    more = "--data task.npz --eps 0.02 --epochs 1 --optimizer adamw --steps 1 --out run"
    code, printed, error = command("train", *flags.split(), *more.split())
    assert code == 0, error
    assert "On 4 held-out samples" in printed
    assert json.loads(Path("run/run.json").read_bytes())["identity"]["task"]["name"] in flags


def test_a_checkpoint_brings_the_normalisation_that_it_was_trained_with(
    tmp_path, monkeypatch, without_pages
):
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text(
        "from torch import nn\ndef build(): return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))"
    )
    flags = "--data digits --eps 0.1 --mean 0.3 --std 0.2 --epochs 1 --test-samples 0 --n 100"
    assert main(["train", "--model", "net.py:build", *flags.split(), "--out", "run"]) == 0
    path = Path("run/best.pt")
    old = torch.load(path) | {"format_version": 2}  # whose manifest alone has the flags
    del old["schema"]["preprocessing"]
    torch.save(old, "run/old.pt")
    for weights in (path, "run/old.pt"):
        normalize = fw_plugins.load_model("net.py:build", weights).normalize
        assert (normalize.mean.item(), normalize.std.item()) == pytest.approx((0.3, 0.2))
