"""Versions, ranges, and the back ends that their suffixes name.

The spellings that older pips took are read as they were meant.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from typing import Iterator, Sequence
from urllib.parse import unquote

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

# A name may go on after the back end: cu121_full, cpu-cxx11-abi, rocm7.2.1.lw.gitff65f5bc.
_NAME = re.compile(r"(?:(cpu|xpu)|cu(\d{1,2})(\d)|rocm(\d{1,2}(?:\.\d{1,2}){1,2}))(?![a-z\d])")

MAX_CLAUSES = 50
# Newer than any release.
NEWEST = Version("9999")
# A number sorts after every back end's name, so an installer prefers a stand-in to any build of its release.
STAND_IN_SUFFIX = "0.standin"

_CLAUSE = re.compile(r"(===?|~=|!=|<=|>=|<|>)\s*([\w.!*+%-]{1,200})[\s,]*")


@attrs.frozen(order=True)
class Backend:
    """``kind`` is cpu, cuda, rocm or xpu. ``toolkit`` orders numerically, which PEP 440 suffixes do not."""

    kind: str
    toolkit: tuple[int, ...] = ()

    def __str__(self) -> str:
        if self.kind == "cuda":
            return "cu" + "".join(map(str, self.toolkit))
        return self.kind + ".".join(map(str, self.toolkit))


CPU = Backend("cpu")


@functools.lru_cache(maxsize=256)
def backend_named(text: str) -> Backend | None:
    """The back end that a folder name or a version suffix starts with, if any."""
    match = _NAME.match(text.lower())
    if not match:
        return None
    plain, cuda_major, cuda_minor, rocm = match.groups()
    if plain:
        return Backend(plain)
    if rocm:
        return Backend("rocm", numbers(rocm))
    return Backend("cuda", (int(cuda_major), int(cuda_minor)))


def numbers(dotted: str) -> tuple[int, ...]:
    """A driver, toolkit or glibc version in comparable form."""
    return tuple(int(part) for part in dotted.split("."))


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


@attrs.frozen
class Versions:
    """``pins`` keep their suffixes. ``range`` has none; ``suffix`` is one that it was written with."""

    pins: tuple[Version, ...] = ()
    range: SpecifierSet = attrs.field(factory=SpecifierSet)
    suffix: str = ""

    @property
    def specifier(self) -> SpecifierSet:
        """The range together with the pins."""
        return self.range & ",".join(f"=={pin}" for pin in self.pins)


@functools.lru_cache(maxsize=4096)
def parse_versions(text: str) -> Versions:
    """Read what follows a requirement's name. Raises ValueError."""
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


def public_version(version: Version) -> Version:
    """The version without its suffix."""
    return Version(version.public) if version.local else version


def release_of(version: Version) -> Version:
    """The release that a nightly, a vendor's build or a re-upload stands for."""
    return Version(version.base_version)


def series(version: Version) -> tuple[int, int]:
    return version.major, version.minor


def distance(one: Version, other: Version) -> tuple[int, int, int]:
    """A measure that is smaller for releases that are more alike."""
    if one.major != other.major:
        # 1.13 is next to 2.0.
        older, newer = sorted((one, other))
        return newer.major - older.major, newer.minor - older.minor, -older.micro
    if one.minor != other.minor:
        return 0, abs(one.minor - other.minor), one.micro if one > other else -one.micro
    return 0, 0, abs(one.micro - other.micro)


def without_suffixes(versions: SpecifierSet) -> SpecifierSet:
    return SpecifierSet(",".join(str(clause).partition("+")[0] for clause in versions), prereleases=True)


def overlap(*ranges: SpecifierSet) -> bool:
    """Whether some release lies in all of the ranges."""
    return version_within(*ranges) is not None


def version_within(*ranges: SpecifierSet) -> Version | None:
    """Any one release that lies in all of the ranges."""
    return max(_samples(ranges, within=ranges), default=None)


def lies_within(inner: SpecifierSet, *outers: SpecifierSet) -> bool:
    """Whether each release of the first range is in one of the others."""
    allowed = [without_suffixes(outer) for outer in outers]
    samples = _samples([inner, *outers], within=[inner])
    return all(any(version in outer for outer in allowed) for version in samples)


def _samples(ranges: Sequence[SpecifierSet], within: Sequence[SpecifierSet]) -> Iterator[Version]:
    """Versions at and next to every bound: enough to tell how the ranges overlap."""
    candidates = [Version("0"), NEWEST]
    for clause in itertools.chain(*ranges):
        with contextlib.suppress(InvalidVersion):
            bound = public_version(Version(clause.version.rstrip(".*")))
            following = Version(f"{bound.major}.{bound.minor + 1}")
            candidates += [bound, Version(f"{bound.base_version}.0.0.1"), following]
    allowed = [without_suffixes(versions) for versions in within]
    return (version for version in candidates if all(version in versions for versions in allowed))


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


def has_usual_suffix(version: Version) -> bool:
    """Whether it has none, or one that just names a back end."""
    return version.local is None or version.local == str(backend_named(version.local))


def is_plain(version: Version) -> bool:
    """Whether it is spelled like a published release."""
    return has_usual_suffix(version) and not (version.is_prerelease or version.is_postrelease)
