import pytest

from tests.worker.environments import VirtualEnvironment


@pytest.fixture
def env(tmp_path):
    return VirtualEnvironment(tmp_path / "my env")
