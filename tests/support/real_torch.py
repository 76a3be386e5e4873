"""Environments with a real torch, for the slow suite: conda-forge's CPU build, and torch_xla from PyPI."""

import subprocess
import sys

import pytest

from tests.support.tools import REGISTRY_ENVIRON, built_once, conda_environment, downloaded_wheels

TORCH = "2.9.1"
# The release of which a CPU wheel is looked for, and a numpy that goes with it.
CPU_WHEEL, NUMPY = "2.13.0", "2.2.6"
TORCH_XLA = "2.9.0"
MISMATCHED_TORCH_XLA = "2.8.1"
# Without the second, torch_xla asks the cloud's metadata server whether this is a TPU.
XLA_ON_CPU = {"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1"}


def torch_python():
    """A Python with torch alone. Tests share it and the others below, so they must not change them.

    It is 3.12 because conda links Python statically, and torch_xla then needs a libpython that the loader
    cannot find. With 3.11 the system's own copy may be loaded by accident, which hides that failure.
    """
    return (
        conda_environment("python=3.12", f"pytorch={TORCH}=cpu_generic*", "numpy", "pip") / "bin" / "python"
    )


def inheriting_python(prefix):
    """The Python of a new virtual environment, which sees that torch and its pip and may be changed."""
    command = [torch_python(), "-m", "venv", "--system-site-packages", "--without-pip", prefix]
    subprocess.run(command, check=True)
    return prefix / "bin" / "python"


def cpu_wheels():
    """A folder with torch's CPU wheel, numpy, and all that they need. Skips where pip finds no such wheel."""

    def download(folder):
        _pip(sys.executable, "download", "-d", folder, f"torch=={CPU_WHEEL}+cpu", f"numpy=={NUMPY}")

    try:
        return built_once(("cpu-wheels", CPU_WHEEL, NUMPY, sys.version), download)
    except subprocess.CalledProcessError:
        pytest.skip(f"needs torch {CPU_WHEEL}+cpu where pip looks; PIP_FIND_LINKS may name its folder")


def xla_wheels():
    """A folder with the matching torch_xla and all that it depends on."""

    def download(folder):
        _pip(torch_python(), "download", "-d", folder, f"torch_xla=={TORCH_XLA}")

    return built_once(("xla-wheels", TORCH, TORCH_XLA), download)


def xla_python(libpython=True):
    """A Python with a matching pair. Without ``libpython``, importing torch_xla fails for lack of it."""

    def build(prefix):
        _pip(inheriting_python(prefix), "install", "--no-index", "-f", xla_wheels(), "torch_xla")
        if libpython:
            _preload_libpython(prefix)

    return built_once(("xla", TORCH, TORCH_XLA, libpython), build) / "bin" / "python"


def mismatched_python():
    """A Python whose torch_xla was built for another torch. Nothing else is wrong with it."""

    def build(prefix):
        wheels = downloaded_wheels(f"torch_xla=={MISMATCHED_TORCH_XLA}", python=torch_python())
        links = ["-f", wheels, "-f", xla_wheels()]
        _pip(inheriting_python(prefix), "install", *links, f"torch_xla=={MISMATCHED_TORCH_XLA}")
        _preload_libpython(prefix)

    return built_once(("xla-mismatched", TORCH, MISMATCHED_TORCH_XLA), build) / "bin" / "python"


def _preload_libpython(prefix):
    library = torch_python().parent.parent / "lib" / "libpython3.12.so.1.0"
    start_up = prefix / "lib" / "python3.12" / "site-packages" / "libpython.pth"
    start_up.write_text(f"import ctypes; ctypes.CDLL({str(library)!r})\n")


def _pip(python, *arguments):
    subprocess.run([python, "-m", "pip", *map(str, arguments)], env=REGISTRY_ENVIRON, check=True)
