import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.index import Index
from tests.support.tools import installer_variables

# Nothing listens there.
NO_INDEX = "http://127.0.0.1:1/simple"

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
    """No test sees the user's settings, cache or index, and torch_xla never asks the metadata server."""
    for name in list(os.environ):
        if name.startswith(("AGENT_TORCH_", "CLEARML_", "TRAINS_", "PIP_", "UV_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AGENT_TORCH_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("TPU_SKIP_MDS_QUERY", "1")
    for name, value in installer_variables(NO_INDEX).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def index(isolated, monkeypatch):
    with Index() as server:
        for name, value in installer_variables(server.pypi_url).items():
            monkeypatch.setenv(name, value)
        yield server
