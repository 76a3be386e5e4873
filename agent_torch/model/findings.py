"""What we tell people: warnings and notes, and the lists and ranges in their sentences.

Programs go by a finding's code, and never by its message.
"""

from __future__ import annotations

import enum
from typing import Callable, Iterable, Sequence

import attrs
from packaging.specifiers import SpecifierSet

from agent_torch.model.credentials import hide_credentials


class StrEnum(str, enum.Enum):
    """A member is its value in messages and in JSON, on every Python."""

    def __str__(self) -> str:
        return str(self.value)


def enumerated(items: Iterable[object], conjunction: str = "and") -> str:
    *others, last = map(str, items)
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def abridged(names: Sequence[str], shown: int = 4) -> str:
    """The first few names, and how many more there are."""
    more = len(names) - shown
    return ", ".join(names) if more < 2 else f"{', '.join(names[:shown])} and {more} more"


def spelled(name: str, versions: SpecifierSet) -> str:
    """A requirement with its lower bound first, where packaging would put it last."""
    return name + ",".join(sorted(map(str, versions), reverse=True))


class Code(StrEnum):
    """docs/reference.md describes each."""

    ASSUMED_SUPPORT = "assumed-support"
    CACHE_UNUSABLE = "cache-unusable"
    CHECK_FAILED = "check-failed"
    CONFLICT = "conflict"
    DATE_MOVED = "date-moved"
    FOREIGN_BUILD = "foreign-build"
    IDLE_ACCELERATOR = "idle-accelerator"
    IMPORT_FAILED = "import-failed"
    INDEX_FALLBACK = "index-fallback"
    LIMITED_SUPPORT = "limited-support"
    LINE_MENDED = "line-mended"
    LINE_UNCHECKED = "line-unchecked"
    PACKAGE_DROPPED = "package-dropped"
    PIN_NOT_KEPT = "pin-not-kept"
    PLUGIN_ABSENT = "plugin-absent"
    PYTHON_MOVED = "python-moved"
    RUNTIME_SKIPPED = "runtime-skipped"
    SOURCE_BUILD = "source-build"
    VERSION_MOVED = "version-moved"

    def warning(self, message: str) -> Finding:
        return Finding(self, Level.WARNING, message)

    def note(self, message: str) -> Finding:
        return Finding(self, Level.NOTE, message)


class Level(StrEnum):
    WARNING = "warning"  # The result differs from the record, or is uncertain.
    NOTE = "note"  # Worth knowing, but no reason to fail under `strict`.


@attrs.frozen
class Finding:
    code: Code
    level: Level
    message: str = attrs.field(converter=hide_credentials)

    def to_json(self) -> dict[str, str]:
        return {"code": self.code.value, "level": self.level.value, "message": self.message}

    def __str__(self) -> str:
        first, newline, rest = self.message.partition("\n")
        return f"{self.level}: {first} [{self.code}]{newline}{rest}"


@attrs.frozen
class Dropped(Finding):
    """The warning for a package that cannot work on the worker."""

    name: str
    obstacle: str

    @classmethod
    def of(cls, name: str, cited: str, obstacle: str) -> Dropped:
        return cls(Code.PACKAGE_DROPPED, Level.WARNING, f"{cited} is left out: {obstacle}", name, obstacle)


# Shows a line of progress, or a finding, to whoever is watching.
Report = Callable[["str | Finding"], None]


def messages(findings: Iterable[Finding], level: Level) -> tuple[str, ...]:
    return tuple(finding.message for finding in findings if finding.level is level)
