"""Running a program that may be absent, crash or hang."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from typing import IO, Any, Mapping, Sequence

import attrs

from agent_torch.model.credentials import excerpt
from agent_torch.model.errors import InputError

# Start-up files and native libraries print too, so our scripts mark the lines that are answers.
_ANSWER = "agent-torch-answer:"
_MAX_OUTPUT_BYTES = 4 * 1024 * 1024
_POLL_SECONDS = 0.001


@attrs.frozen
class Completed:
    """What a program wrote. ``status`` is None if it was stopped at its time limit."""

    status: int | None
    stdout: str
    stderr: str
    limit: float

    @property
    def answers(self) -> dict[str, Any]:
        """What one of our scripts reported before it ended, later answers over earlier ones."""
        merged: dict[str, Any] = {}
        for line in self.stdout.splitlines():
            # A line is cut short if the script was stopped while writing it.
            with contextlib.suppress(ValueError):
                merged.update(json.loads(line.partition(_ANSWER)[2]))
        return merged

    @property
    def failure(self) -> str:
        """How it ended, as a predicate: ``crashed (Segmentation fault)``."""
        if self.status is None:
            return f"gave no answer within {self.limit:g} s"
        ending = f"ended with status {self.status}"
        if self.status < 0:
            ending = f"crashed ({signal.strsignal(-self.status)})"
        lines = self.stderr.strip().splitlines()
        return f"{ending}: {excerpt(lines[-1].strip(), 300)}" if lines else ending


class Running:
    """A started program, which is stopped on leaving the ``with`` block. Raises OSError if it cannot start.

    Its output goes to files: a pipe would hold us for as long as any child of the program lives.
    """

    def __init__(self, command: Sequence[str], environ: Mapping[str, str] | None) -> None:
        with contextlib.ExitStack() as files:
            self._stdout = files.enter_context(_temporary_file())
            self._stderr = files.enter_context(_temporary_file())
            self._process = subprocess.Popen(
                command,
                env=environ,
                stdin=subprocess.DEVNULL,
                stdout=self._stdout,
                stderr=self._stderr,
                start_new_session=True,
            )
            self._files = files.pop_all()

    def __enter__(self) -> Running:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        self._files.close()

    @property
    def status(self) -> int | None:
        return self._process.poll()

    def outcome(self, limit: float) -> Completed:
        """Stop the program if it is still running, and read what it wrote."""
        status = self.status
        self._stop()
        return Completed(status, _tail(self._stdout), _tail(self._stderr), limit)

    def wait(self, seconds: float) -> None:
        # Popen.wait doubles its pauses, so a program that takes 16 ms would seem to take 31.
        deadline = time.monotonic() + seconds
        while self.status is None and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def _stop(self) -> None:
        if self.status is not None:
            return
        if sys.platform == "win32":
            self._process.kill()
        else:
            # Its children too: they would keep a device busy.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        # A process that is stuck in a GPU driver outlives even this signal.
        self.wait(1)


def run(command: Sequence[str], environ: Mapping[str, str] | None, limit: float) -> Completed:
    """Run a program for at most ``limit`` seconds. Raises OSError if it cannot start."""
    with Running(command, environ) as program:
        program.wait(limit)
        return program.outcome(limit)


def _temporary_file() -> IO[bytes]:
    """Open one in memory where the system can, so that a full or read-only disk stops no probe."""
    with contextlib.suppress(AttributeError, OSError):
        return open(os.memfd_create("output"), "w+b")
    try:
        return tempfile.TemporaryFile()
    except OSError as error:
        raise no_temporary_folder(error) from None


def no_temporary_folder(error: OSError) -> InputError:
    return InputError(f"cannot write a temporary file: {error.strerror}", "set TMPDIR to a folder with room")


def _tail(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, 2) - _MAX_OUTPUT_BYTES))
    return file.read().decode(errors="replace")
