import pytest

from tests.install.environments import Environment, installers
from tests.support.releases import publish_bare_releases


@pytest.fixture
def new_environment(tmp_path, index, monkeypatch, capfd):
    publish_bare_releases(index)
    return lambda installer: Environment(tmp_path, installer, index, monkeypatch, capfd)


@pytest.fixture(params=installers())
def env(request, new_environment):
    """An environment with each of the installers."""
    return new_environment(request.param)


@pytest.fixture
def uv_env(new_environment):
    """For behaviour that does not depend on the installer."""
    return new_environment("uv")
