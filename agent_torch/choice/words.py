"""Lists and ranges as a sentence has them."""

from __future__ import annotations

from typing import Iterable

from packaging.specifiers import SpecifierSet


def enumerated(items: Iterable[object], conjunction: str = "and") -> str:
    *others, last = map(str, items)
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def spelled(name: str, versions: SpecifierSet) -> str:
    """The lower bound first, where packaging would put it last."""
    return name + ",".join(sorted(map(str, versions), reverse=True))
