import pytest
import torch

if torch.cuda.is_available():
    DEVICE, simulated = torch.device("cuda", 0), None
else:
    import simulator as simulated

    DEVICE = simulated.DEVICE


@pytest.fixture
def device():
    return DEVICE


@pytest.fixture(params=["host", "device"])
def home(request):
    """Where the data lies."""
    return DEVICE if request.param == "device" else torch.device("cpu")


@pytest.fixture
def simulator():
    """For what only a simulator can count or break."""
    if simulated is None:
        pytest.skip("this needs the simulator")
    simulated.counts.clear()
    return simulated


@pytest.fixture(autouse=True)
def _without_tf32():
    """So that a GPU's answers can be held to a CPU's."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
