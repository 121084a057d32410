import csv
import errno
import json
import shutil
import signal
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from filelock import FileLock
from torch.utils.data import TensorDataset

import fw_plugins
import networks
import processes
from defences import DEFENCES, Defended
from fw_plugins.runs import resume
from models import Counter, Fragile, Then, digits_problem


def run(model, data, out, eps=0.08, **settings):
    settings = {"chunk_size": 20, "progress": False, **settings}
    return fw_plugins.run_evaluation(model, data, out, eps, **settings)


def assert_same(one, other):
    for name in ("adversarial", "unbroken_radii", "margin", "distance", "prediction"):
        assert torch.equal(getattr(one, name), getattr(other, name)), name
    assert (one.broken_by, one.passes, one.findings) == (
        other.broken_by,
        other.passes,
        other.findings,
    )


@pytest.mark.usefixtures("without_pictures")
def test_a_stored_run_equals_the_call_and_is_not_done_twice(tmp_path):
    model, x, y = digits_problem(50)
    counter = Counter(model)
    result = run(counter, (x, y), tmp_path, [0.04, 0.08])
    direct = fw_plugins.evaluate(model, (x, y), [0.04, 0.08], chunk_size=20, progress=False)
    assert_same(fw_plugins.load_evaluation(tmp_path), direct)
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["format_version"] == 3
    assert (report["clean_accuracy"], report["robust_accuracy"]) == (
        direct.clean_accuracy,
        result.robust_accuracy,
    )

    counter.backwards.clear()
    run(counter, TensorDataset(x, y), tmp_path, [0.04, 0.08], batch_size=7)
    assert counter.backwards == []


@pytest.mark.parametrize("defence", [None, "input_noise"])
@pytest.mark.usefixtures("without_pages")
def test_work_inside_a_chunk_is_kept(tmp_path, monkeypatch, defence):
    model, x, y = digits_problem(4 if defence else 12)
    model = Defended(model, DEFENCES[defence]) if defence else model
    settings = {"eps": [0.03, 0.08], "effort": "quick"}
    whole = Fragile(model)
    run(whole, (x, y), tmp_path / "whole", **settings)

    monkeypatch.setattr(resume, "SECONDS_BETWEEN_SAVES", 0)
    calls = len(whole.forwards)
    for share in (0.4, 0.95):
        fragile, folder = Fragile(model), tmp_path / str(share)
        fragile.stop_at = int(share * calls)
        with pytest.raises(KeyboardInterrupt):
            run(fragile, (x, y), folder, **settings)
        with pytest.raises(ValueError, match="0 of 1 chunks"):
            fw_plugins.write_report(folder)
        resumed = Fragile(model)
        run(resumed, (x, y), folder, **settings)
        assert_same(*map(fw_plugins.load_evaluation, (folder, tmp_path / "whole")))
        assert not list(folder.glob("*/*.state"))
    assert len(resumed.backwards) < 0.5 * len(whole.backwards)


def test_sigkill_then_two_ranks_equal_one_unbroken_process(command, tmp_path, one_thread):
    model, x, y = digits_problem(100)
    torch.save(model.state_dict(), "weights.pt")
    np.savez("data.npz", x=x, y=y)
    flags = "evaluate --model networks:digits --weights weights.pt --data data.npz --eps 0.08"
    flags = [*flags.split(), "--chunk-size", "20", "--device", "cpu", "--out"]
    assert command(*flags, "whole")[0] == 0

    killed = processes.run("-m", "fw_plugins", *flags, "broken", KILL_AT="300")
    assert killed.returncode == -signal.SIGKILL
    kept = {path: path.stat().st_mtime_ns for path in tmp_path.glob("broken/chunks/*.safetensors")}
    assert 1 <= len(kept) <= 3

    resumed = processes.run("-m", "fw_plugins", *flags, "broken", ranks=2)
    assert resumed.returncode == 0, resumed.stderr
    assert resumed.stdout.count("robust at") == 1
    assert_same(*map(fw_plugins.load_evaluation, ("broken", "whole")))
    assert kept == {path: path.stat().st_mtime_ns for path in kept}


@pytest.mark.usefixtures("without_pages")
def test_a_full_disk_loses_only_the_chunk_at_hand(tmp_path, monkeypatch):
    model, x, y = digits_problem(60)
    room = iter(range(3))  # the manifest and two chunks

    def fsync(descriptor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as full, pytest.raises(OSError, match="No space"):  # noqa: PT012
        full.setattr("os.fsync", fsync)
        run(model, (x, y), tmp_path)
    assert len(list((tmp_path / "chunks").iterdir())) == 2
    run(model, (x, y), tmp_path)
    direct = fw_plugins.evaluate(model, (x, y), 0.08, chunk_size=20, progress=False)
    assert_same(fw_plugins.load_evaluation(tmp_path), direct)


def test_a_different_run_or_a_second_process_is_refused(tmp_path):
    inner, x, y = digits_problem(20)
    model = Then(inner)
    run(model, (x, y), tmp_path)
    before = (tmp_path / "report.json").read_bytes()
    retrained = Then(digits_problem()[0])
    retrained.model[1].bias.data += 1e-3
    for other, data, eps, cause in [
        (model, (x[:19], y[:19]), 0.08, "samples was"),
        (model, (x.flip(0), y.flip(0)), 0.08, "data was"),
        (model, (x, y.roll(1)), 0.08, "data was"),
        (retrained, (x, y), 0.08, "model weights was"),
        (Counter(inner), (x, y), 0.08, "model code was"),
        (Then(inner, before=torch.sqrt), (x, y), 0.08, "other answers"),
    ]:
        with pytest.raises(ValueError, match=cause):
            run(other, data, tmp_path, eps)
    with FileLock(tmp_path / ".lock"), pytest.raises(ValueError, match="Another process"):
        run(model, (x, y), tmp_path)
    with pytest.raises(ValueError, match="other files"):
        run(model, (x, y), tmp_path / "chunks")
    assert (tmp_path / "report.json").read_bytes() == before


@pytest.mark.usefixtures("without_pages")
def test_a_chunk_from_elsewhere_is_refused(tmp_path):
    model, x, y = digits_problem(40)
    for name in ("own", "other"):
        run(model, (x, y), tmp_path / name, effort="quick")
    for source in ("other/chunks/000001", "own/chunks/000000"):
        shutil.copy(tmp_path / f"{source}.safetensors", tmp_path / "own/chunks/000001.safetensors")
        with pytest.raises(ValueError, match="belongs to another run, or to other samples"):
            run(model, (x, y), tmp_path / "own", effort="quick")


@pytest.mark.usefixtures("without_pages")
def test_a_change_that_shows_only_on_the_examples_is_another_run(tmp_path):
    inner, x, y = digits_problem(20)
    model = Then(inner, before=torch.clone)
    run(model, (x, y), tmp_path, effort="quick")
    model.before = lambda v: (v * 16).round() / 16  # the clean digits have these levels
    with pytest.raises(ValueError, match="other answers"):
        run(model, (x, y), tmp_path, effort="quick")


@pytest.mark.usefixtures("without_pages")
def test_a_finding_about_nan_survives_a_stop(tmp_path, monkeypatch):
    monkeypatch.setattr(resume, "SECONDS_BETWEEN_SAVES", 0)
    data = torch.full((4, 1, 8, 8), 0.6), torch.zeros(4, dtype=torch.long)
    whole, fragile = Fragile(networks.Cliff()), Fragile(networks.Cliff())
    expected = run(whole, data, tmp_path / "whole", effort="quick").findings
    fragile.stop_at = len(whole.forwards) - 1
    with pytest.raises(KeyboardInterrupt):
        run(fragile, data, tmp_path / "stopped", effort="quick")
    assert list(tmp_path.glob("stopped/*/*.state"))
    resumed = run(Fragile(networks.Cliff()), data, tmp_path / "stopped", effort="quick")
    assert resumed.findings == expected
    assert "NaN" in " ".join(expected)


def test_a_late_mistake_is_found_before_any_attack(tmp_path):
    model, x, y = digits_problem(60)
    counter, y[55] = Counter(model), 10
    with pytest.raises(ValueError, match="Sample 55 has the label 10"):
        run(counter, TensorDataset(x, y), tmp_path / "run")
    assert counter.backwards == []
    assert not (tmp_path / "run").exists()


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_users_text_stays_text(tmp_path):
    model, x, y = digits_problem(40)
    data = TensorDataset(x, y)
    data.classes = [
        "<script>alert(1)</script>",
        "=1+1",
        "@A1",
        "-2",
        'a,"b"\nc',
        "{{ 7*7 }}",
        *"éжε😀",
    ]
    name = r"<i>a|b_c</i> & 100% \x"
    run(model, data, tmp_path, [0.05, 0.1], about={"model": name})

    page = Page(tmp_path / "report.html")
    assert not {"script", "i", "link"} & page.tags
    assert all(text in page.text for text in [*data.classes, name])
    assert len(page.sources) == 1 + 8 * 3
    assert all(source.startswith("data:image/png") for source in page.sources)

    with (tmp_path / "samples.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["class"].removeprefix("'") for row in rows] == [data.classes[label] for label in y]
    assert not any(row["class"].startswith(tuple("=@-+")) for row in rows)

    assert r"\<i\>a\|b\_c\</i\> \& 100% \\x" in fw_plugins.compare_runs(tmp_path)
    assert r"b\_c\textless{}/i\textgreater{} \& 100\% \textbackslash{}x" in fw_plugins.compare_runs(
        tmp_path, format="latex"
    )


def test_reports_are_rebuilt_from_the_folder_alone(tmp_path):
    model, x, y = digits_problem(30)
    run(model, (x, y), tmp_path)
    reports = {
        path: path.read_bytes() for path in [*tmp_path.glob("report.*"), tmp_path / "samples.csv"]
    }
    for path in reports:
        path.unlink()
    fw_plugins.write_report(tmp_path)
    assert reports == {path: path.read_bytes() for path in reports}

    manifest = tmp_path / "run.json"
    manifest.write_text(manifest.read_text().replace('"format_version": 3', '"format_version": 4'))
    with pytest.raises(ValueError, match="Upgrade"):
        fw_plugins.write_report(tmp_path)


@pytest.mark.usefixtures("without_pages")
def test_other_noise_or_other_members_are_another_run(tmp_path):
    model, x, y = digits_problem(4)

    def noisy(scale):
        return Then(model, before=lambda v: v + scale * torch.randn_like(v))

    settings = {"eps": 0.3, "effort": "quick", "members": [fw_plugins.SFW(steps=1)]}
    for _ in range(2):
        run(noisy(0.001), (x, y), tmp_path, **settings)
    with pytest.raises(ValueError, match="other answers"):
        run(noisy(0.1), (x, y), tmp_path, **settings)
    with pytest.raises(ValueError, match="members was"):
        run(noisy(0.001), (x, y), tmp_path, **settings | {"members": [fw_plugins.SFW(steps=2)]})
