import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.index import Index

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path_factory):
    """No test sees the user's settings or cache, and torch_xla never asks the metadata server."""
    for name in list(os.environ):
        if name.startswith(("AGENT_TORCH_", "CLEARML_", "TRAINS_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AGENT_TORCH_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("TPU_SKIP_MDS_QUERY", "1")


@pytest.fixture
def index():
    with Index() as server:
        yield server
