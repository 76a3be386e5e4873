import subprocess
import sys
from pathlib import Path

import attrs
import pytest

from agent_torch.environment.interpreter import inspect_interpreter
from agent_torch.model.errors import InstallError
from agent_torch.projects.xla.libpython import START_UP_FILE, empty_library, provide_libpython

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="torch_xla exists only for Linux")

# No machine has this one, so it stands for the library that a static Python lacks.
ABSENT = "libpython3.99.so.1.0"


@pytest.fixture
def interpreter(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    return attrs.evolve(inspect_interpreter(str(tmp_path / "venv/bin/python")), version="3.99.0")


def loads(python):
    command = [python, "-c", f"import ctypes; ctypes.CDLL({ABSENT!r})"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "Error processing" not in result.stderr
    return result.returncode == 0


def test_the_interpreters_own_library_is_loaded_at_start_up(interpreter, tmp_path):
    library = tmp_path / "jörg's lib" / ABSENT
    library.parent.mkdir()
    library.write_bytes(empty_library(ABSENT, Path(sys.executable)))
    assert not loads(interpreter.executable)

    assert str(library) in provide_libpython(attrs.evolve(interpreter, libdir=str(library.parent)))
    assert loads(interpreter.executable)

    library.unlink()
    assert not loads(interpreter.executable)


def test_a_python_without_the_library_gets_a_stand_in_that_moves_with_the_environment(interpreter, tmp_path):
    provide_libpython(interpreter)
    (tmp_path / "venv").rename(tmp_path / "moved")
    assert loads(tmp_path / "moved/bin/python")


def test_a_second_run_changes_nothing(interpreter):
    provide_libpython(interpreter)
    start_up = Path(interpreter.site_packages, START_UP_FILE)
    written = start_up.stat().st_ino
    assert provide_libpython(interpreter) is None
    assert start_up.stat().st_ino == written


def test_an_environment_that_cannot_be_changed_gets_the_other_fix(interpreter, tmp_path):
    with pytest.raises(InstallError, match="LD_LIBRARY_PATH"):
        provide_libpython(attrs.evolve(interpreter, site_packages=str(tmp_path / "absent")))
