"""Version clauses, with the spellings that older pips took read as they were meant."""

from __future__ import annotations

import re
from typing import Iterator
from urllib.parse import unquote

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.inputs.line import Line
from agent_torch.model.wheel import wheel_at

MAX_CLAUSES = 50

_CLAUSE = re.compile(r"(===?|~=|!=|<=|>=|<|>)\s*([\w.!*+%-]{1,200})[\s,]*")


@attrs.frozen
class Versions:
    """``pins`` keep their suffixes. ``range`` has none; ``suffix`` is one that it was written with."""

    pins: tuple[Version, ...] = ()
    range: SpecifierSet = attrs.field(factory=SpecifierSet)
    suffix: str = ""


def parse_versions(text: str) -> Versions:
    """Raises ValueError."""
    pins, clauses, suffix = [], [], ""
    for operator, written in _clauses(text):
        version, _, local = unquote(written).partition("+")
        if operator in ("==", "===") and "*" not in version:
            pins.append(Version(f"{version}+{local}" if local else version))
        # != with a suffix excludes one build, not the release.
        elif not (operator == "!=" and local):
            clauses.append(_modern(operator, version))
            suffix = local or suffix
    return Versions(tuple(pins), SpecifierSet(",".join(filter(None, clauses))), suffix)


def pinned_version(line: Line) -> Version | None:
    """The one version that a line admits, if it can be read."""
    if line.url:
        wheel = wheel_at(line.url.partition("#")[0])
        return wheel.version if wheel else None
    try:
        return next(iter(parse_versions(line.versions).pins), None)
    except ValueError:
        return None


def conflicts(line: Line, needed: SpecifierSet) -> bool:
    """Whether a line rules out what is needed, as far as either names a version."""
    if version := pinned_version(line):
        return not needed.contains(version, prereleases=True)
    try:
        allowed, pins = parse_versions(line.versions).range, parse_versions(str(needed)).pins
    except ValueError:
        return False
    return not all(allowed.contains(pin, prereleases=True) for pin in pins)


def _clauses(text: str) -> Iterator[tuple[str, str]]:
    text = text[1:-1].strip() if text.startswith("(") and text.endswith(")") else text
    position = 0
    for _ in range(MAX_CLAUSES):
        clause = _CLAUSE.match(text, position)
        if not clause:
            break
        position = clause.end()
        yield clause[1], clause[2]
    if position < len(text):
        raise ValueError(text)


def _modern(operator: str, version: str) -> str:
    if version == "*" and operator in ("==", ">="):
        return ""
    if not version.endswith(".*") or operator in ("==", "!="):
        return operator + version
    prefix = version[:-2]
    *leading, last = Version(prefix).release
    following = ".".join(map(str, (*leading, last + 1)))
    meant = {">=": f">={prefix}", "<": f"<{prefix}", "<=": f"<{following}", ">": f">={following}"}
    return meant.get(operator, f"=={version}")
