import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import processes
from fw_plugins.cli.settings import Evaluate
from models import digits_problem

EVALUATE = [
    "evaluate",
    "--model",
    "networks:digits",
    "--weights",
    "weights.pt",
    "--data",
    "data.npz",
]


@pytest.fixture
def files(command):
    model, x, y = digits_problem(40)
    torch.save(model.state_dict(), "weights.pt")
    np.savez("data.npz", x=x, y=y)
    np.savez("scaled.npz", x=x * 255, y=y)
    np.savez("small.npz", x=x[..., :4], y=y)
    np.savez("normalised.npz", x=(x - 0.25) / 0.5, y=y)
    Path("blank.yaml").write_text("fail_under:")
    Path("typo.yaml").write_text("efort: quick")
    Path("broken.yaml").write_text("eps: [")


def report(folder):
    return json.loads(Path(folder, "report.json").read_text())


@pytest.mark.usefixtures("without_pictures")
def test_the_gate_has_its_own_exit_code(command, files):
    code, printed, _ = command(*EVALUATE, "--eps", "4/255,0.08", "--out", "run")
    accuracy = report("run")["robust_accuracy"]
    assert code == 0
    assert "robust at 4/255" in printed
    for least, expected in [(accuracy, 0), (accuracy + 0.001, 3), ("99%", 3), ("1%", 0)]:
        assert (
            command(*EVALUATE, "--eps", "4/255,0.08", "--out", "run", "--fail-under", least)[0]
            == expected
        )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--eps is missing"),
        ("--eps 8", "8/255"),
        ("--eps 8/255 --data scaled.npz --bounds 0,255", "did you mean 8?"),
        ("--eps 0.1 --mean 0.3 0.3", "--bounds=-1,1"),
        ("--eps 0.1 --normalized true", "--mean and --std"),
        ("--config blank.yaml", "fail_under is blank"),
        ("--eps abc", "not a number"),
        ("--eps 0.1 --fail-under 40", "write 40%"),
        ("--eps 0.1 --efort quick", "Did you mean --effort"),
        ("--eps 0.1 --effort all", "not one of quick, standard"),
        ("--eps 0.1 --n 0", "n must be"),
        ("--eps 0.1 --data cifar1", "Did you mean cifar10"),
        ("--eps 0.1 --data scaled.npz", "range from 0 to 255"),
        ("--eps 0.1 --data small.npz", "fails on inputs of shape (1, 8, 4)"),
        ("--eps 0.1 --device gpu", "cannot be used"),
        ("--eps 0.1 --mean 0.5", "need each other"),
        ("--eps 0.1 --out weights.pt", "weights.pt"),
        ("--config typo.yaml", "unknown key 'efort'"),
        ("--config broken.yaml", "not valid YAML"),
        ("--config absent.yaml", "absent.yaml"),
        ("--config typo.yaml --config blank.yaml", "given twice"),
    ],
)
def test_a_mistake_gets_one_line(command, files, flags, message):
    code, printed, error = command(*EVALUATE, *flags.split())
    assert (code, printed) == (2, "")
    assert error.count("\n") == 1
    assert message in error


def test_a_loading_process_names_an_unreadable_image_in_one_line(command):
    for name in ("a/1.png", "b/1.png", "c/1.png"):
        Path("images", name).parent.mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(Path("images", name))
    Path("images/c/2.png").write_text("not an image")
    code, _, error = command(
        "evaluate",
        "--model",
        "networks:colours",
        "--data",
        "images",
        "--eps",
        "0.1",
        "--workers",
        1,
    )
    assert code == 2
    assert error.count("\n") == 1
    assert "2.png cannot be read" in error


def test_a_crash_is_not_passed_off_as_a_mistake(command):
    with pytest.raises(RuntimeError, match="user's own code"):
        command("evaluate", "--model", "networks:faulty", "--data", "digits", "--eps", "0.1")


def test_help_does_not_import_torch():
    done = processes.run("-X", "importtime", "-m", "fw_plugins", "train", "--help")
    assert done.returncode == 0
    assert "--low-steps" in done.stdout
    assert " torch" not in done.stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.usefixtures("without_pictures")
def test_flags_override_a_config_saved_on_windows(command, files, encoding):
    Path("run.yaml").write_text(
        "eps: [1/255, 0.05]\nseed: 3\neffort: quick\nout: läufe\n", encoding, newline="\r\n"
    )
    assert command(*EVALUATE, "--seed", "0", "--config", "run.yaml")[0] == 0
    settings = report("läufe")["settings"]
    assert (settings["eps"], settings["seed"], settings["effort"]) == ([1 / 255, 0.05], 0, "quick")


def test_a_timm_model_is_fine_tuned_and_its_checkpoint_evaluated(command):
    import timm

    for index in range(24):
        colour = ("red", "green", "blue")[index % 3]
        Path("images", colour).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (40 + index, 40), colour).save(f"images/{colour}/{index}.png")
    torch.manual_seed(0)
    torch.save(timm.create_model("test_vit", num_classes=3, img_size=32).state_dict(), "start.pt")
    source = ["--model", "timm:test_vit", "--size", "32", "--data", "images", "--eps", "2/255"]
    recipe = "--optimizer adamw --epochs 3 --batch-size 6 --steps 3 --validation 3"
    assert (
        command("train", *source, "--weights", "start.pt", *recipe.split(), "--out", "tuned")[0]
        == 0
    )
    assert (
        command(
            "evaluate", *source, "--weights", "tuned/best.pt", "--effort", "quick", "--out", "run"
        )[0]
        == 0
    )
    assert report("run")["robust_accuracy"] == 1

    code, table, _ = command("report", "tuned", "run", "--format", "latex")
    assert code == 0
    assert table.count(r"timm:test\_vit") == 2 * table.count(r"\toprule")


@pytest.mark.usefixtures("without_pictures")
def test_the_demo_shows_what_adversarial_training_gains(command, monkeypatch):
    monkeypatch.setattr("fw_plugins.cli.demo.Evaluate", partial(Evaluate, n=50, effort="quick"))
    assert command("demo", "--out", "demo")[0] == 0
    assert report("demo/robust")["robust_accuracy"] > report("demo/plain")["robust_accuracy"] + 0.3


def test_diagnose_writes_its_page(command, files):
    code, printed, _ = command(
        "diagnose", *EVALUATE[1:], "--eps", "0.05", "--queries", 40, "--out", "look"
    )
    assert code == 0
    assert "No sign of gradient masking" in printed
    assert Path("look/diagnosis.html").read_text("utf-8").count("<img") == 3


def test_declared_normalised_data_gives_the_raw_datas_figure(command, files):
    flags = [*EVALUATE, "--eps", "0.04", "--mean", "0.25", "--std", "0.5", "--effort", "quick"]
    command(*flags, "--out", "raw")
    command(*flags, "--data", "normalised.npz", "--normalized", "true", "--out", "declared")
    raw, declared = report("raw"), report("declared")
    assert raw["robust_accuracy"] == declared["robust_accuracy"] < raw["clean_accuracy"]
    assert raw["about"]["mean"] == "0.25"


def test_divergence_is_a_failure_with_advice(command):
    flags = "train --model networks:digits --data digits --n 200 --lr 1e30 --epochs 2 --out run"
    code, _, error = command(*flags.split())
    assert code == 1
    assert "Lower the learning rate" in error
