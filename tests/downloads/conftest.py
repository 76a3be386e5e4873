import pytest

from agent_torch.downloads import download


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(download, "_FIRST_PAUSE", 0.001)
