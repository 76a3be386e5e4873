"""The task's log, which is this process's output. Everyone who can see the task can read it."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from typing import Iterator

from agent_torch.model.credentials import hide_credentials

PREFIX = "agent-torch: "

_OUTPUTS = (1, 2)
# A build may leave a server running that holds the pipe open for ever.
_DRAIN_SECONDS = 5


def say(message: str) -> None:
    print(prefixed(message), flush=True)


def prefixed(message: str) -> str:
    return "\n".join(PREFIX + line for line in hide_credentials(message).splitlines())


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
            text = hide_credentials(line.decode(errors="surrogateescape"))
            output.write(text.encode(errors="surrogateescape"))
            output.flush()


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
