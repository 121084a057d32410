"""A setting means what was written, and a report says what its figures rest on."""

from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
from torch.distributed.run import get_args_parser

from fw_plugins import InputError, LoadedModel
from fw_plugins.cli.settings import Evaluate, Train
from fw_plugins.settings.reading import flags_of, read_settings

EVALUATE = "evaluate --model networks:linear --data digits --eps 0.01 --effort quick"


def read(tmp_path, text, kind=Train):
    (tmp_path / "config.yaml").write_text(text)
    return read_settings(kind, tmp_path / "config.yaml")


@pytest.mark.parametrize(
    ("key", "written", "meant"),
    [
        ("epochs", "010", 10),
        ("epochs", "'010'", 10),
        ("n", "1e3", 1000),
        ("n", "1_000", 1000),
        ("milestones", "[010, 020]", (10, 20)),
        ("batch_growth", "010", 10),
        ("normalized", "no", False),
        ("steps", "null", None),
        *(("out", text, text) for text in ("no", "010", "1.10", "1:30", "1_0", "2025-01-01")),
    ],
)
def test_yaml_guesses_nothing(tmp_path, key, written, meant):
    assert getattr(read(tmp_path, f"{key}: {written}"), key) == meant


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("eps: 0.1\nseed: 1\neps: 0.2", "eps twice, on lines 1 and 3"),
        ("epochs: 1\nnb-epochs: 2", "epochs twice"),
        ("batch_size: 1\nbatch-size: 2", "batch_size twice"),
        ("epochs: 1:30", "epochs.*not a whole number"),
        ("n: 1.000", "not a whole number"),
        ("lr: 1:30", "not a number"),
        ("epochs: on", "not a whole number"),
        ("mean: &a [1]\nstd: [*a, *a]", "nests lists"),
        ("size: 100000", "at most 4,096"),
        ("workers: 1e5", "at most 256"),
        ("batch_size: 1e12", "too large"),
    ],
)
def test_a_doubtful_config_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


def test_every_setting_has_a_flag_that_torchrun_passes_on():
    for field in (*fields(Evaluate), *fields(Train)):
        given = ["evaluate", flags_of(field.name)[-1], "1"]
        assert get_args_parser().parse_args(["-m", "ours", *given]).training_script_args == given


def test_n_gets_past_torchrun_after_two_dashes(command):
    flags = [*EVALUATE.split(), "--n", "010"]
    passed_on = get_args_parser().parse_args(["-m", "ours", "--", *flags]).training_script_args
    assert command(*passed_on)[1].startswith("10 samples")


def published():
    import networks

    return LoadedModel(networks.linear(), published_eps=0.031)


def test_reports_say_what_differs(command, monkeypatch):
    monkeypatch.setattr("networks.published", published, raising=False)
    np.savez("other.npz", x=np.zeros((4, 1, 8, 8), np.float32), y=np.arange(4))
    runs = {"a": "", "b": "--model networks:published --mean 0.5 --std 2", "c": "--data other.npz"}
    for out, flags in runs.items():
        assert command(*f"{EVALUATE} --samples 4 --out {out} {flags}".split())[0] == 0
    page = Path("b/report.html").read_text("utf-8")
    assert all(fact in page for fact in ("Linf 0.031", "mean 0.5, std 2", "inputs are 1x8x8"))
    for form in ("markdown", "latex"):
        same, mixed = (command("report", "a", run, "--format", form)[1] for run in "bc")
        assert "different data" not in same
        assert "published: The published figure is at Linf 0.031" in same
        assert "different data" in mixed
        assert "data 2 (other.npz)" in mixed

    Path("a/run.json").write_text('{"format_version": 1}')
    code, _, error = command("report", "a")
    assert (code, "lacks 'identity'" in error) == (2, True)
