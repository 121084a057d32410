import json
import re
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import fw_plugins
from fw_plugins.cli import train, training_data
from fw_plugins.data import arrays, folders
from fw_plugins.settings.commands import Train
from models import digits_problem

FLAGS = ["train", "--model", "networks:linear", "--eps", "0.02", "--epochs", "1", "--out", "run"]


@pytest.fixture
def files(command, monkeypatch):
    monkeypatch.setattr(train, "write_report", lambda out: None)  # which takes a second
    _, x, y = digits_problem(120)
    np.savez("plain.npz", x=x[:80], y=y[:80])
    np.savez("split.npz", x_train=x[:80], y_train=y[:80], x_test=x[80:], y_test=y[80:])
    np.savez("other.npz", x=x[80:], y=y[80:])
    np.savez("narrow.npz", x=x[:, :, :4], y=y)
    return x[80:], y[80:]


@pytest.mark.parametrize("data", ["split.npz", "plain.npz --test-data other.npz"])
def test_it_ends_with_the_test_accuracies_before_and_after(data, command, files):
    torch.save(fw_plugins.load_model("networks:linear").network.state_dict(), "start.pt")
    _, printed, _ = command(
        *FLAGS, "--weights", "start.pt", "--batch-size=4", "--data", *data.split()
    )
    assert "On 40 test samples" in printed
    for name, weights in {"before": "start.pt", "after": "run/best.pt"}.items():
        model = fw_plugins.load_model("networks:linear", weights)
        found = fw_plugins.evaluate(model, files, 0.02, progress=False)
        expected = f"{name} +clean {found.clean_accuracy:.1%}, robust {found.robust_accuracy:.1%}"
        assert re.search(expected, printed)


def test_splits_that_are_rows_of_one_source_count_as_test_data(command, files):
    flags = "--model=networks:digits", "--data=digits", "--n=40", "--test-samples=10", "--eps=0"
    printed = command("train", *flags, "--epochs=1", "--out=run")[1]
    assert "On 10 test samples" in printed


def test_training_data_never_passes_for_test_data(command, files):
    assert "On 8 held-out samples" in command(*FLAGS, "--data", "plain.npz")[1]
    assert "is the training data" in command(*FLAGS, "--data=plain.npz", "--test-data=plain.npz")[2]


def test_a_faulty_test_split_is_named_and_left_out(command, files):
    x, y = files
    np.savez("faulty.npz", x_train=x, y_train=y, x_test=x, y_test=y + 10)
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


def test_a_folder_is_listed_once_though_it_sizes_the_head(command, monkeypatch):
    for place in ("train/a", "train/b", "test/a", "test/b"):
        Path("images", place).mkdir(parents=True)
        Image.new("RGB", (32, 32), len(place)).save(f"images/{place}/0.png")
    torch.save(timm.create_model("test_vit", num_classes=2, img_size=32).state_dict(), "start.pt")
    listed, tree = [], folders._tree
    monkeypatch.setattr(folders, "_tree", lambda root: listed.append(root.name) or tree(root))
    _, data = training_data.model_and_data(
        Train(model="timm:test_vit", size=32, data="images", weights="start.pt")
    )
    assert listed == ["images", "train", "test"]
    assert len(data.test) == 2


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
