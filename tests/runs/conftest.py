import pytest

from fw_plugins import pipeline


@pytest.fixture
def without_pages(monkeypatch):
    """Drawing them takes longer than the runs of these tests."""
    monkeypatch.setattr(pipeline, "_write_report", lambda folder: None)
