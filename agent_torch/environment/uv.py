"""Running the uv that is installed with this package."""

from __future__ import annotations

import functools
import os
import subprocess
import threading
from typing import BinaryIO, Mapping, Sequence

from agent_torch.model.credentials import safe_output
from agent_torch.model.errors import InstallError

_QUOTED_CHARACTERS = 400
_UNMET = 1
# The search uses sysconfig, whose first use is not safe in threads.
_ONE_AT_A_TIME = threading.Lock()


class UvError(InstallError):
    """uv is absent, or has failed. The message has its own words."""


class NoSolution(UvError):
    """uv has ended with the status for requirements that cannot be met. ``words`` is all that it said."""

    words = ""


@functools.lru_cache(maxsize=None)
def uv_program() -> str:
    try:
        from uv import find_uv_bin

        with _ONE_AT_A_TIME:
            return find_uv_bin()
    except (ImportError, FileNotFoundError):
        raise UvError("uv is not installed beside agent-torch", "install the package uv there") from None


@functools.lru_cache(maxsize=None)
def uv_version() -> str:
    return run_uv(["--version"], unconfigured_environ()).strip()


def unconfigured_environ() -> dict[str, str]:
    """Our variables, without those that set uv or its Python up for another purpose."""
    foreign = [name for name in os.environ if name.startswith(("UV_", "PYTHON")) and name != "PYTHONHOME"]
    environ = {name: value for name, value in os.environ.items() if name not in foreign}
    return {**environ, "UV_NO_CONFIG": "1"}


def run_uv(arguments: Sequence[object], environ: Mapping[str, str], *, lock: BinaryIO | None = None) -> str:
    """Run uv, and return its output. It shares ``lock``, or else any claim, in case it outlives us."""
    shared = [lock.fileno()] if lock and os.name != "nt" else []
    try:
        done = subprocess.run(
            [uv_program(), *map(str, arguments)],
            env={**environ, "UV_PYTHON_DOWNLOADS": "never", "NO_COLOR": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            pass_fds=shared,
            close_fds=lock is not None,
        )
    except OSError as error:
        raise UvError(f"cannot run uv: {error.strerror}") from None
    if done.returncode:
        words = " ".join(safe_output(done.stderr).split())
        message = (
            f"uv says: {words[:_QUOTED_CHARACTERS]}" if words else f"uv ended with status {done.returncode}"
        )
        if done.returncode != _UNMET:
            raise UvError(message)
        failure = NoSolution(message)
        failure.words = words
        raise failure
    return done.stdout
