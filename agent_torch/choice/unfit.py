"""How a rule says no."""

from __future__ import annotations


class Unfit(Exception):
    """A build is ruled out. ``cause`` is one word for programs, ``reason`` a clause for people."""

    def __init__(self, cause: str, reason: str) -> None:
        super().__init__(reason)
        self.cause = cause
        self.reason = reason
