"""Reporting the progress of a set of downloads in a few plain lines."""

from __future__ import annotations

import threading
import time
from typing import Callable

from agent_torch.model.findings import Finding, Report

_SECONDS_BETWEEN_LINES = 30


def size_text(size: float) -> str:
    if size >= 999.5e6:
        return f"{size / 1e9:.1f} GB"
    return f"{size / 1e6:.0f} MB" if size >= 999.5e3 else f"{size / 1e3:.0f} kB"


class Progress:
    """Adds up what the downloading threads receive. ``say`` keeps their messages from mixing."""

    def __init__(self, report: Report, clock: Callable[[], float] = time.monotonic) -> None:
        self._report = report
        self._clock = clock
        self._lock = threading.Lock()
        self._files: dict[str, tuple[int, int | None]] = {}
        self._received = 0
        self._started = self._shown = clock()
        self._lines = 0

    def __contains__(self, key: str) -> bool:
        return key in self._files

    def say(self, message: str | Finding) -> None:
        with self._lock:
            self._report(message)

    def begin(self, key: str, done: int, total: int | None) -> None:
        """Note that a file's transfer starts, or starts again, with ``done`` bytes on disk."""
        with self._lock:
            if not self._files:
                self._started = self._shown = self._clock()
            self._files[key] = (done, total)

    def advance(self, key: str, count: int) -> None:
        with self._lock:
            done, total = self._files[key]
            self._files[key] = (done + count, total)
            self._received += count
            # The lines come further and further apart, so that a slow download has few of them too.
            if self._clock() - self._shown >= _SECONDS_BETWEEN_LINES << self._lines:
                self._shown = self._clock()
                self._show()

    def finish(self) -> None:
        """Sum up what has been received. Another set of downloads may follow."""
        with self._lock:
            if self._received:
                seconds = self._clock() - self._started
                self._report(f"downloaded {size_text(self._received)} in {seconds:.0f} s")
            self._files, self._received, self._lines = {}, 0, 0

    def _show(self) -> None:
        done = sum(done for done, _ in self._files.values())
        total = max(1, sum(total or done for done, total in self._files.values()))
        speed = self._received / (self._shown - self._started)
        self._lines += 1
        self._report(f"downloading: {100 * done // total}% of {size_text(total)}, {size_text(speed)}/s")
