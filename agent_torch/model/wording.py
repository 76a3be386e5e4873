"""Lists, ranges and Pythons as a sentence has them."""

from __future__ import annotations

from typing import Iterable

from packaging.specifiers import SpecifierSet

from agent_torch.model.backend import dotted
from agent_torch.model.worker import Worker


def enumerated(items: Iterable[object], conjunction: str = "and") -> str:
    *others, last = map(str, items)
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def spelled(name: str, versions: SpecifierSet) -> str:
    """The lower bound first, where packaging would put it last."""
    return name + ",".join(sorted(map(str, versions), reverse=True))


def python_name(worker: Worker) -> str:
    """Such as ``3.11``, or ``3.13t`` without the GIL."""
    return dotted(worker.python_release) + "t" * worker.free_threaded
