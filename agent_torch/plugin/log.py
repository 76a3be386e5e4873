"""The task's log, which everyone who can see the task can read, and how our failures appear in it."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from typing import Iterator

from agent_torch.model.credentials import hide_credentials, printable, safe_output
from agent_torch.model.errors import CheckError, NoBuildError, foreseen, unexpected

PREFIX = "agent-torch: "

_OUTPUTS = (1, 2)
# A build may leave a server running that holds the pipe open for ever.
_DRAIN_SECONDS = 5

_WAY_OUT = "hint: AGENT_TORCH_ENABLED=false leaves torch to the agent"


def say(message: object) -> None:
    print(prefixed(str(message)), flush=True)


def say_aside(message: str) -> None:
    """Write to the standard error, where the output may be a command's JSON."""
    print(prefixed(message), file=sys.stderr)


def prefixed(message: str) -> str:
    return "\n".join(PREFIX + line for line in printable(hide_credentials(message)).splitlines())


@contextlib.contextmanager
def hiding_credentials() -> Iterator[None]:
    """Filter what this process and its children print. Old pips quote URLs whole, and so does the agent."""
    _flush()
    saved = [os.dup(output) for output in _OUTPUTS]
    source, sink = os.pipe()
    copier = threading.Thread(target=_copy, args=(source, os.dup(saved[0])), daemon=True)
    copier.start()
    for output in _OUTPUTS:
        os.dup2(sink, output)
    os.close(sink)
    try:
        yield
    finally:
        _flush()
        for output, original in zip(_OUTPUTS, saved):
            os.dup2(original, output)
            os.close(original)
        copier.join(_DRAIN_SECONDS)


def _copy(source: int, target: int) -> None:
    with open(source, "rb") as lines, open(target, "wb") as output:
        for line in lines:
            text = safe_output(line.decode(errors="surrogateescape"))
            output.write(text.encode(errors="surrogateescape"))
            output.flush()


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()


class TaskError(Exception):
    """The agent prints this and fails the task. ``refusal`` is its error, if other workers may differ."""

    def __init__(self, error: Exception) -> None:
        super().__init__("\n" + prefixed(f"error: {described(error)}"))
        self.error = error
        self.refusal = error if isinstance(error, (NoBuildError, CheckError)) else None


class Refusal(BaseException):
    """Carries a TaskError past a place where the agent answers any Exception by installing something else."""


@contextlib.contextmanager
def past_the_agent() -> Iterator[None]:
    """Wrap a TaskError in a Refusal."""
    try:
        yield
    except TaskError as error:
        raise Refusal(error) from None


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Fail the task for any error. Going on without a step that decides could install a wrong build."""
    try:
        yield
    except TaskError:
        raise
    except Exception as error:  # noqa: BLE001 (a bug too must fail the task, and say whose it is)
        raise TaskError(error) from None


@contextlib.contextmanager
def optional(purpose: str) -> Iterator[None]:
    """Only warn of an error, in a step that a task can run without."""
    try:
        yield
    except Exception as error:  # noqa: BLE001 (reported in full)
        say(f"warning: could not {purpose}: {described(error)}")


def described(error: Exception) -> str:
    return str(foreseen(error) or f"{unexpected(error)}\n{_WAY_OUT}")
