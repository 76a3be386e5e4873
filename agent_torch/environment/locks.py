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

    def _acquire(descriptor: int) -> bool:
        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        except PermissionError:
            return False
        return True

    def _share(descriptor: int) -> None:
        """Windows removes no file that is open."""

    def _release(descriptor: int) -> None:
        """Closing the file does that."""

    def remove_unless_held(path: Path) -> bool:
        try:
            path.unlink()
        except PermissionError:
            return False
        return True

else:
    import fcntl

    def _acquire(descriptor: int) -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _share(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_SH)

    def _release(descriptor: int) -> None:
        """Closing is not enough: a program that another thread is just starting has the file open too."""
        fcntl.flock(descriptor, fcntl.LOCK_UN)

    def remove_unless_held(path: Path) -> bool:
        # NFS grants an exclusive lock only on a file that is open for writing.
        with open(path, "r+b" if os.access(path, os.W_OK) else "rb") as file:
            free = _acquire(file.fileno())
            if free:
                path.unlink()
            return free


def hold(path: Path) -> int:
    """Keep ``remove_unless_held`` off a file, until the descriptor that is returned is closed."""
    descriptor = os.open(path, os.O_RDONLY)
    _share(descriptor)
    return descriptor


@contextlib.contextmanager
def try_lock(path: Path) -> Iterator[BinaryIO | None]:
    """Take a lock for the block and yield its open file, or None if another process or thread has it.

    The file may be removed by its holder: whoever locks the removed file is told to try again.
    """
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), 0o666)
    with open(descriptor, "r+b", buffering=0) as file:
        try:
            yield file if _acquire(descriptor) and _is_at(descriptor, path) else None
        finally:
            # One that was handed to an installer on purpose lasts for as long as that runs.
            if not os.get_inheritable(descriptor):
                _release(descriptor)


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


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
