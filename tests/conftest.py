import pytest
import torch
from hypothesis import settings

from reference import SHARED

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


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
def command(capsys, tmp_path, monkeypatch):
    """Runs fw-plugins in a folder of its own, and returns its exit code and what it printed."""
    from fw_plugins.cli.main import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        code = main([str(argument) for argument in arguments])
        return code, *capsys.readouterr()

    return run
