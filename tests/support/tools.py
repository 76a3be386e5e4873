"""Real programs for the tests, installed once from the package registries and kept between runs."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

# Read at import: tests change HOME and the installers' variables.
REGISTRY_ENVIRON = dict(os.environ)
TOOLS = Path(os.environ.get("TEST_TOOLS_DIR") or Path.home() / ".cache" / "agent-torch-tests")
PYENV_VERSIONS = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv") / "versions"


def find_python(release):
    """The interpreter of a release such as ``3.8``. Skips the test where there is none."""
    candidates = [*PYENV_VERSIONS.glob(f"{release}.*/bin/python"), shutil.which(f"python{release}")]
    for python in filter(None, candidates):
        if subprocess.run([python, "-c", ""], capture_output=True).returncode == 0:
            return Path(python)
    pytest.skip(f"needs Python {release}")


def virtual_environment(*requirements, python=sys.executable):
    """The prefix of a virtual environment with these packages. Tests share it, so they must not change it."""

    def build(prefix):
        _run(python, "-m", "venv", prefix)
        _run(prefix / "bin" / "python", "-m", "pip", "install", *requirements)

    return built_once(("venv", os.path.realpath(python), *requirements), build)


def conda_environment(*packages):
    """The prefix of an environment with these conda-forge packages, shared like the above."""
    micromamba = shutil.which("micromamba") or pytest.skip("needs micromamba")
    return built_once(
        ("conda", *packages),
        lambda prefix: _run(micromamba, "create", "-y", "-p", prefix, "-c", "conda-forge", *packages),
    )


def downloaded_wheels(*requirements, python=sys.executable):
    """A folder with the wheels of these packages, without their dependencies."""
    return built_once(
        ("wheels", os.path.realpath(python), *requirements),
        lambda folder: _run(python, "-m", "pip", "download", "--no-deps", "-d", folder, *requirements),
    )


def built_once(key, build):
    """A folder that ``build(folder)`` has filled, in this run or an earlier one."""
    TOOLS.mkdir(parents=True, exist_ok=True)
    folder = TOOLS / f"{key[0]}-{hashlib.sha256(repr(key).encode()).hexdigest()[:10]}"
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / ".complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            build(folder)
            (folder / ".complete").touch()
    return folder


def installer_environ(index):
    """Variables under which pip and uv know the loopback index and nothing else."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("PIP_", "UV_"))}
    return {**kept, **installer_variables(index.pypi_url)}


def installer_variables(url):
    return {
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_INDEX_URL": url,
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "PIP_NO_CACHE_DIR": "1",
        "UV_NO_CONFIG": "1",
        "UV_DEFAULT_INDEX": url,
        "UV_HTTP_RETRIES": "0",
        "UV_NO_CACHE": "1",
        "UV_PYTHON_DOWNLOADS": "never",
    }


def _run(*command):
    subprocess.run([str(part) for part in command], env=REGISTRY_ENVIRON, check=True)
