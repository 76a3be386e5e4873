"""Running the uv that is installed with this package, and telling its failures apart."""

from __future__ import annotations

import functools
import os
import re
import subprocess
import threading
from pathlib import Path
from typing import Mapping, Sequence

from agent_torch.model.credentials import safe_output
from agent_torch.model.errors import InstallError

_QUOTED_CHARACTERS = 400
_UNMET = 1
_BUILD_FAILED = re.compile(r"build backend returned an error|from `build-system\.requires`")
_NEEDS_TORCH = re.compile(
    r"No module named .torch|torch<0|\b(py)?torch\b[^.]{0,40}(install|found|requir)", re.I
)
_FOREIGN_VARIABLE = re.compile(r"UV_(?!HTTP_)|PYTHON(?!HOME)")
# The search uses sysconfig, whose first use is not safe in threads.
_ONE_AT_A_TIME = threading.Lock()


class UvError(InstallError):
    """uv is absent, or has failed in a way that proves nothing of the list. ``words`` is all that it said."""

    words = ""


class UvTimeout(UvError):
    """uv was stopped at its time limit."""


class NoSolution(UvError):
    """The requirements cannot be met."""


class BuildFailure(UvError):
    """A source package did not build in isolation."""

    @property
    def needs_torch(self) -> bool:
        return bool(_NEEDS_TORCH.search(self.words))


@functools.lru_cache(maxsize=None)
def uv_program() -> str:
    try:
        from uv import find_uv_bin

        with _ONE_AT_A_TIME:
            return find_uv_bin()
    except (ImportError, FileNotFoundError):
        raise UvError("uv is not installed beside agent-torch", "install the package uv there") from None


@functools.lru_cache(maxsize=None)
def default_index() -> str:
    """Ask uv for PyPI's address. Nothing if it does not tell."""
    usage = run_uv(["pip", "install", "--help"], unconfigured_environ())
    found = re.search(r"by\s+default:\s+<(https://[^>\s]+)>", usage)
    return found[1] if found else ""


def unconfigured_environ() -> dict[str, str]:
    """Copy our variables, without those that set uv or its Python up for another purpose."""
    environ = {name: value for name, value in os.environ.items() if not _FOREIGN_VARIABLE.match(name)}
    return {**environ, "UV_NO_CONFIG": "1"}


def run_uv(
    arguments: Sequence[object],
    environ: Mapping[str, str],
    *,
    folder: Path | None = None,
    seconds: float | None = None,
    fetches_python: bool = False,
) -> str:
    """Run uv, and return its output. Raises UvError."""
    downloads = {} if fetches_python else {"UV_PYTHON_DOWNLOADS": "never"}
    try:
        done = subprocess.run(
            [uv_program(), *map(str, arguments)],
            env={**environ, **downloads, "NO_COLOR": "1", "UV_NO_WRAP": "1"},
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        raise UvTimeout("uv has not finished in time") from None
    except OSError as error:
        raise UvError(f"cannot run uv: {error.strerror}") from None
    if done.returncode:
        raise _failure(done.returncode, safe_output(done.stderr).strip())
    return done.stdout


def _failure(status: int, output: str) -> UvError:
    words = " ".join(output.split())
    failure: UvError
    if _BUILD_FAILED.search(words):
        failure = BuildFailure(f"uv says: {output}")
    elif not words:
        failure = UvError(f"uv ended with status {status}")
    else:
        is_unmet = status == _UNMET and "No solution found" in words
        failure = (NoSolution if is_unmet else UvError)(f"uv says: {words[:_QUOTED_CHARACTERS]}")
    failure.words = words
    return failure
