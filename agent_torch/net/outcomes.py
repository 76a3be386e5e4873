"""Why a request gave nothing, and the time that it had."""

from __future__ import annotations

import enum
import time

import attrs

MAX_PAGE_BYTES = 32 * 1024 * 1024
TOO_LARGE = f"the page is larger than the limit of {MAX_PAGE_BYTES >> 20} MB"


class FailureKind(str, enum.Enum):
    """The page cache stores the values."""

    ABSENT = "absent"  # 403 or 404, which may also mean blocked.
    EMPTY = "empty"  # A page without wheels.
    OUTAGE = "outage"  # Asking again soon would cost time, or annoy the server.
    FAULT = "fault"


@attrs.frozen
class Failure:
    """Why there is no answer. ``reason`` is a few words without a URL; ``status`` is HTTP's, if any came."""

    kind: FailureKind
    reason: str
    status: int | None = attrs.field(default=None, eq=False)

    @property
    def is_absent(self) -> bool:
        return self.kind is FailureKind.ABSENT


OFFLINE = Failure(FailureKind.FAULT, "offline")


class FetchError(Exception):
    def __init__(self, kind: FailureKind, reason: str, status: int | None = None) -> None:
        super().__init__(kind, reason)
        self.failure = Failure(kind, reason, status)


class Deadline:
    """The time that one server has. It starts with the first request, so that imports do not count."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._start: float | None = None
        self._extension = 0.0

    def left(self) -> float:
        return self.seconds + self._extension - self._elapsed()

    def renew(self) -> None:
        """Give a server that delivers its time again, up to thrice in all: it is slow, and not down."""
        self._extension = min(self._elapsed(), 2 * self.seconds)

    def _elapsed(self) -> float:
        if self._start is None:
            self._start = time.monotonic()
        return time.monotonic() - self._start
