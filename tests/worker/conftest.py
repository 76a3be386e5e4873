import pytest

from tests.worker.machine import Machine, compile_driver_stubs


@pytest.fixture(scope="session")
def driver_stubs(tmp_path_factory):
    return compile_driver_stubs(tmp_path_factory.mktemp("stubs"))


@pytest.fixture
def machine(tmp_path, driver_stubs):
    return Machine(tmp_path, driver_stubs)
