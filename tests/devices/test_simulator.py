"""The tests in ``accelerator`` run on CUDA where there is one. Elsewhere this file runs them."""

from pathlib import Path

import pytest
import torch

from processes import run


@pytest.mark.skipif(torch.cuda.is_available(), reason="they run on CUDA")
def test_the_device_tests_pass_on_a_simulated_accelerator():
    tests = Path(__file__).parent / "accelerator"
    done = run("-m", "pytest", "-q", "-p", "no:cacheprovider", tests, FW_PLUGINS_SIMULATOR="1")
    assert done.returncode == 0, done.stdout[-6000:]
    assert "skipped" not in done.stdout.splitlines()[-1]
