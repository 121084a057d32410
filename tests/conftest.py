import gc
from contextlib import suppress

import pytest
import torch

import fw_plugins
from fw_plugins.core.regions import REGIONS
from reference import SHARED

with suppress(ImportError):  # tests/devices runs on machines that have only torch and pytest
    from hypothesis import settings

    settings.register_profile(
        "quick", max_examples=25, derandomize=True, deadline=None, database=None
    )
    settings.load_profile("quick")


def pytest_collection_finish():
    """The imported libraries hold millions of objects, which no garbage collection need visit."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA GPU")


@pytest.fixture(autouse=True)
def _only_our_regions():
    """A region that a test or the manual defines enters itself for good."""
    ours = dict(REGIONS)
    yield
    for name in REGIONS.keys() - ours.keys():
        del REGIONS[name]


@pytest.fixture
def shared():
    if not (SHARED / "zoo.py").exists():
        pytest.skip("the reference models are absent")
    return SHARED


@pytest.fixture
def one_thread():
    """As in a launched process, so that sums are taken in the same order."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def without_pages(monkeypatch):
    """Runs write no reports, since drawing them takes longer than the runs of these tests."""
    monkeypatch.setattr("fw_plugins.write_report", fw_plugins.write_report)
    monkeypatch.setattr("fw_plugins.reports.write_report", lambda folder: None)


@pytest.fixture
def without_pictures(monkeypatch):
    """Runs write their reports, but without the plots of a curve and of a training's epochs."""
    for picture in ("curves", "training"):
        monkeypatch.setattr(f"fw_plugins.reports.pictures.{picture}", lambda run: "")


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs fw-plugins in a folder of its own, and returns its exit code and what it printed."""
    from fw_plugins.cli.main import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        code = main([str(argument) for argument in arguments])
        return code, *capsys.readouterr()

    return run
