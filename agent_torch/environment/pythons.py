"""Finding the interpreters of this machine, and having uv fetch another."""

from __future__ import annotations

import contextlib
import glob
import hashlib
import json
import math
import os
import re
import time
from pathlib import Path
from typing import Iterator

from agent_torch.environment.programs import run
from agent_torch.environment.uv import UvError, UvTimeout, run_uv
from agent_torch.model.python_choice import release_of_python
from agent_torch.model.settings import Settings
from agent_torch.model.versions import numbers

OLDEST_PYTHON = (3, 6)

_PROBE_SECONDS = 20
_FETCH_SECONDS = 600
_RETRY_AFTER_SECONDS = 900
# An interpreter that was built without OpenSSL runs, but its pip reaches no index.
_PROBE = """
import platform, ssl, sysconfig
if platform.python_implementation() == "CPython" and not sysconfig.get_config_var("Py_GIL_DISABLED"):
    print("version", platform.python_version())
"""
_NAME = re.compile(r"python3\.\d+")
_CONDA_FOLDERS = ("miniconda3", "anaconda3", "miniforge3", "mambaforge", "micromamba", ".conda")
_OUT_OF_REACH = re.compile(r"error sending request|timed out|timeout", re.IGNORECASE)


def installed_pythons(release: str = "3.*", *, beyond_path: bool = True) -> Iterator[tuple[str, str]]:
    """Yield the version and path of each CPython that works: the PATH's, then pyenv's, uv's and conda's."""
    seen = set()
    for python in _candidates(release, beyond_path):
        # The shims of some version managers are one program, which goes by its name.
        program = (os.path.realpath(python), os.path.basename(python))
        if program not in seen and (version := _version_of(python)):
            yield version, python
        seen.add(program)


def _candidates(release: str, beyond_path: bool) -> Iterator[str]:
    for folder in filter(os.path.isabs, os.get_exec_path()):
        yield from _named_in(folder, release)
    for prefix in _prefixes() if beyond_path else ():
        if os.name != "nt":
            yield from _named_in(os.path.join(prefix, "bin"), release)
        elif os.path.isfile(python := os.path.join(prefix, "python.exe")):
            yield python


def _named_in(folder: str, release: str) -> list[str]:
    pythons = glob.glob(os.path.join(glob.escape(folder), f"python{release}"))
    return sorted(python for python in pythons if _NAME.fullmatch(os.path.basename(python)))


def _prefixes() -> Iterator[str]:
    """List the folders that may hold a Python. conda's come last, as people change and remove them."""
    home = os.path.expanduser("~")
    yield from _newest_first(os.path.join(os.environ.get("PYENV_ROOT") or f"{home}/.pyenv", "versions"))
    yield from _newest_first(_uv_folder())
    roots = [os.path.join(home, name) for name in _CONDA_FOLDERS]
    if conda := os.environ.get("CONDA_EXE"):
        roots.append(str(Path(conda).parent.parent))
    if mamba := os.environ.get("MAMBA_ROOT_PREFIX"):
        roots.append(mamba)
    for root in roots:
        yield root
        yield from _newest_first(os.path.join(root, "envs"))
    # conda lists every environment that it has made, wherever that lies.
    with contextlib.suppress(OSError, UnicodeError):
        listed = Path(home, ".conda", "environments.txt").read_text(encoding="utf-8").splitlines()
        yield from filter(os.path.isabs, listed)


def _uv_folder() -> str:
    variable = "APPDATA" if os.name == "nt" else "XDG_DATA_HOME"
    data = os.environ.get(variable) or os.path.expanduser("~/.local/share")
    return os.path.abspath(os.environ.get("UV_PYTHON_INSTALL_DIR") or os.path.join(data, "uv", "python"))


def _newest_first(parent: str) -> list[str]:
    def numbers_in(folder: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", os.path.basename(folder))[:3]]

    folders = sorted(glob.glob(os.path.join(glob.escape(parent), "*")))
    return sorted(folders, key=numbers_in, reverse=True)


def _version_of(python: str) -> str | None:
    """Ask a Python for its version. None if it fails, as pyenv's shim of one that is not selected does."""
    try:
        outcome = run([python, "-I", "-c", _PROBE], None, _PROBE_SECONDS)
    except OSError:
        return None
    found = re.search(r"^version (3\.\d+\.\d+)$", outcome.stdout, re.MULTILINE)
    return found[1] if found and numbers(found[1]) >= OLDEST_PYTHON else None


class Fetcher:
    """Has uv put a Python among its own. After a failure it does not try again for a while."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._mirror = settings.python_url or os.environ.get("UV_PYTHON_INSTALL_MIRROR", "")

    def releases(self) -> tuple[str, ...]:
        """List the releases that are worth a try, such as ``3.12``. Raises UvError."""
        is_forbidden = os.environ.get("UV_PYTHON_DOWNLOADS", "").lower() in ("never", "false", "0")
        if is_forbidden or self._settings.python == "installed":
            return ()
        if self._settings.offline or self._has_failed("host"):
            return ()
        listing = self._uv(["list", "--only-downloads", "--output-format=json"], _PROBE_SECONDS)
        releases = {
            release_of_python(row["version"])
            for row in json.loads(listing)
            if (row["implementation"], row["variant"]) == ("cpython", "default")
            if re.fullmatch(r"3\.\d+\.\d+", row["version"])
        }
        return tuple(release for release in sorted(releases, key=numbers) if not self._has_failed(release))

    def fetch(self, release: str, versions: str = "") -> None:
        """Install the newest version of a release that is in a range. Raises UvError."""
        request = f"=={release}.*,{versions}" if versions else release
        try:
            self._uv(["install", "--no-bin", "--no-registry", "--no-progress", request], _FETCH_SECONDS)
        except UvError as error:
            is_out_of_reach = isinstance(error, UvTimeout) or _OUT_OF_REACH.search(error.words)
            mark = self._mark("host" if is_out_of_reach else release)
            # Without the mark, the next task only waits for the same failure.
            with contextlib.suppress(OSError):
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()
            raise

    def _uv(self, arguments: list[str], seconds: float) -> str:
        patience = math.ceil(self._settings.timeout)
        environ = {
            "UV_HTTP_CONNECT_TIMEOUT": str(patience),
            "UV_HTTP_TIMEOUT": str(3 * patience),
            "UV_HTTP_RETRIES": "1",
            **os.environ,
            "UV_PYTHON_INSTALL_DIR": _uv_folder(),
        }
        if self._mirror:
            # Not an argument, where every user of the machine could read its password.
            environ["UV_PYTHON_INSTALL_MIRROR"] = self._mirror
        # In a project's folder, uv would take that project's settings.
        root = Path(os.path.abspath(os.sep))
        return run_uv(["python", *arguments], environ, folder=root, seconds=seconds, fetches_python=True)

    def _has_failed(self, what: str) -> bool:
        try:
            return 0 <= time.time() - self._mark(what).stat().st_mtime < _RETRY_AFTER_SECONDS
        except OSError:
            return False

    def _mark(self, what: str) -> Path:
        source = hashlib.sha256(self._mirror.encode()).hexdigest()[:16]
        return Path(self._settings.cache_dir).expanduser() / "python-failures" / f"{source}-{what}"
