"""Results go to stdout as UTF-8, whatever the locale; everything else goes to stderr."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from typing import IO, Any

from agent_torch.model.credentials import hide_credentials, printable
from agent_torch.model.errors import InputError


def emit(text: str, *, verbatim: bool = False) -> None:
    """Print a result. ``verbatim`` is for the user's own text, which a file or a pipe gets as it is."""
    data = (text if verbatim and not sys.stdout.isatty() else printable(text)).encode(errors="replace")
    try:
        sys.stdout.flush()
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    except OSError as error:
        _silence(sys.stdout)
        if isinstance(error, BrokenPipeError):
            raise
        raise InputError(f"cannot write to standard output: {error.strerror}", "send it elsewhere") from None


def emit_json(value: Any) -> None:
    emit(json.dumps(value, indent=2).replace("\x7f", "\\u007f") + "\n")


def report(message: object) -> None:
    try:
        print(printable(hide_credentials(str(message))), file=sys.stderr, flush=True)
    except OSError:
        # A log that is full or closed must not stop an install halfway.
        _silence(sys.stderr)


def _silence(stream: IO[str]) -> None:
    """Python would complain again when it flushes the stream at exit."""
    with contextlib.suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
