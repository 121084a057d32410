import pytest
from hypothesis import settings

from reference import SHARED

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture
def shared():
    if not (SHARED / "zoo.py").exists():
        pytest.skip("the reference models are absent")
    return SHARED
