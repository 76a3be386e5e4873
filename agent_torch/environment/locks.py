"""File locks between processes. The system drops them when their holder dies, so none is ever stale.

filelock has no shared lock on Python 3.8, and empties the file that it locks, where a claim keeps its trace.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import time
from pathlib import Path
from typing import BinaryIO, Callable, Iterator

_POLL_SECONDS = 0.1

if sys.platform == "win32":
    import msvcrt

    _TAKEN = PermissionError
else:
    import fcntl

    _TAKEN = BlockingIOError


def hold(path: Path) -> int:
    """Keep ``remove_unless_held`` off a file, until the descriptor that is returned is closed."""
    descriptor = os.open(path, os.O_RDONLY)
    # Windows removes no file that is open.
    if sys.platform != "win32":
        fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor


def remove_unless_held(path: Path) -> bool:
    with contextlib.suppress(_TAKEN), contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            # NFS grants an exclusive lock only on a file that is open for writing.
            file = stack.enter_context(open(path, "r+b" if os.access(path, os.W_OK) else "rb"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        path.unlink()
        return True
    return False


@contextlib.contextmanager
def try_lock(path: Path) -> Iterator[BinaryIO | None]:
    """Take a lock for the block and yield its open file, or None if another process or thread has it.

    The file may be removed by its holder: whoever locks the removed file is told to try again.
    """
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), 0o666)
    with open(descriptor, "r+b", buffering=0) as file:
        try:
            yield file if _acquire(descriptor, path) else None
        finally:
            # Closing is not enough: a program that another thread is just starting has the file open too.
            # A lock that was handed to an installer on purpose lasts for as long as that runs.
            if sys.platform != "win32" and not os.get_inheritable(descriptor):
                fcntl.flock(descriptor, fcntl.LOCK_UN)


@contextlib.contextmanager
def lock(
    path: Path, on_wait: Callable[[], None], between_tries: Callable[[], None] = lambda: None
) -> Iterator[BinaryIO]:
    """Wait for a lock. ``on_wait`` is called once if it is taken. ``between_tries`` may raise to give up."""
    for attempt in itertools.count():
        with try_lock(path) as locked:
            if locked:
                yield locked
                return
        if not attempt:
            on_wait()
        between_tries()
        time.sleep(_POLL_SECONDS)


def _acquire(descriptor: int, path: Path) -> bool:
    """Try to lock an open file. False if it is taken, or is no longer the one at its path."""
    try:
        if sys.platform == "win32":
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except (_TAKEN, FileNotFoundError):
        return False
