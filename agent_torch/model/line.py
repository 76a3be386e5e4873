"""What an experiment asks for, as values. Each is made from the one before:

Record: a user's file in any format. It may hold other packages for each platform and Python.
Document: that record for one worker, in pip's requirements format.
Line: one line of a document, as it was written. It may be a requirement, an option or a comment.
Dependency (in ``requires``): only the project and the versions, whether a line or a package asks for them.
"""

from __future__ import annotations

import enum
import re
from pathlib import Path
from typing import Any, Iterable, Iterator, Mapping, NamedTuple, Protocol

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.model.findings import Finding
from agent_torch.model.python_choice import RecordedPython
from agent_torch.model.requires import Dependency
from agent_torch.model.versions import Backend, Versions, overlap, parse_versions
from agent_torch.model.wheel import Wheel, wheel_at
from agent_torch.model.worker import Worker

SOURCE_OPTIONS = ("--index-url", "--extra-index-url", "--find-links")

_VCS = re.compile(r"(git|hg|svn|bzr)[+:]", re.IGNORECASE)


@attrs.frozen
class Option:
    """``name`` is the long form; ``text`` is the option and its value as they were written."""

    name: str
    value: str
    text: str = attrs.Factory(lambda self: f"{self.name} {self.value}", takes_self=True)


class LockedFile(NamedTuple):
    """``place`` is a URL, a path or only a name; ``sha256`` is empty where the lock has none."""

    place: str
    sha256: str = ""

    @classmethod
    def of(cls, place: str, digest: str) -> LockedFile:
        sha256 = re.fullmatch(r"(?:sha256:)?([0-9a-f]{64})", digest.lower())
        return cls(place, sha256[1] if sha256 else "")

    @property
    def is_placed(self) -> bool:
        return "/" in self.place


class Provenance(enum.Enum):
    """Who installed a line's package on the recording machine."""

    PIP = enum.auto()
    PIP_OR_CONDA = enum.auto()  # A freeze of a conda environment does not tell.
    CONDA = enum.auto()  # It may be a library or a program, and PyPI's project of that name a stranger's.
    CONDA_PYTHON = enum.auto()  # It is known to be a Python package.


@attrs.frozen(kw_only=True, cache_hash=True)
class Line:
    """One logical line of pip's requirements format.

    code: joined, without the comment.
    text: as written, with its continuations. Empty for a line that we made, as is ``location``.
    folder: that of its file, where relative paths start.
    name: normalised; empty for a comment, options alone, or a source that does not tell it.
    versions: what follows the name and extras, if it is no URL. Not validated.
    url: a URL or a path; empty for a requirement by name.
    constraint: whether it was reached through ``-c``.
    via: what needs it, as a lock file or the ``# via`` comments of pip-compile and uv tell.
    index: the one index that may supply it, where its record binds it to one. pip's format cannot say that.
    file: the one that its lock file has for the worker.
    obstacle: why its lock file has nothing that the worker could install, if it has not.
    """

    code: str = ""
    text: str = ""
    location: str = ""
    folder: Path | None = None
    comment: str = ""
    name: str = ""
    extras: tuple[str, ...] = ()
    versions: str = ""
    url: str = ""
    marker: str = ""
    options: tuple[Option, ...] = ()
    constraint: bool = False
    via: tuple[str, ...] = ()
    index: str = ""
    file: LockedFile | None = None
    obstacle: str = ""
    provenance: Provenance = attrs.field(default=Provenance.PIP, eq=False)

    def values(self, *options: str) -> list[str]:
        return [option.value for option in self.options if option.name in options]

    @property
    def is_options(self) -> bool:
        """Whether it has options alone. On a requirement's line, pip ignores all but that one's own."""
        return self.code.startswith("-") and not self.url

    @property
    def installs(self) -> bool:
        return bool(self.code) and not (self.is_options or self.constraint)

    @property
    def is_by_name(self) -> bool:
        """Whether it has a project's name and versions that can be read, and no URL."""
        return bool(self.name and self.allowed)

    @property
    def is_readable(self) -> bool:
        """Whether it names a source, or versions that can be read."""
        return bool(self.url or self.allowed)

    @property
    def is_checkout(self) -> bool:
        return bool(self.values("--editable") or _VCS.match(self.url))

    @property
    def hashes(self) -> tuple[Option, ...]:
        return tuple(option for option in self.options if option.name == "--hash")

    @property
    def requirement(self) -> str:
        """The code without its hashes, which would drown any message."""
        return " ".join(re.sub(r"--hash[= ]\s*\S+", "", self.code).split())

    @property
    def cited(self) -> str:
        """The requirement with its place in its file, for messages."""
        return f"{self.requirement} ({self.location})" if self.location else self.requirement

    @property
    def wheel(self) -> Wheel | None:
        return wheel_at(self.url.partition("#")[0]) if self.url else None

    @property
    def allowed(self) -> Versions | None:
        """The versions that it admits; None for a URL, or where they cannot be read."""
        try:
            return None if self.url else parse_versions(self.versions)
        except ValueError:
            return None

    @property
    def pin(self) -> Version | None:
        """The one version that it admits, if it tells."""
        if wheel := self.wheel:
            return wheel.version
        allowed = self.allowed
        return allowed.pins[0] if allowed and allowed.pins else None

    @property
    def suffix(self) -> str | None:
        """What follows the ``+`` in its pin."""
        pin = self.pin
        return pin.local if pin else None

    @property
    def dependency(self) -> Dependency:
        """Its project and versions. A source, or a version that cannot be read, admits any."""
        allowed = self.allowed
        return Dependency(self.name, allowed.specifier if allowed else SpecifierSet(), self.extras)

    def conflicts_with(self, needed: SpecifierSet) -> bool:
        """Whether it rules out all that is needed."""
        if pin := self.pin:
            return not needed.contains(pin, prereleases=True)
        allowed = self.allowed
        return allowed is not None and not overlap(allowed.range, needed)

    def without_hashes(self) -> Line:
        options = tuple(option for option in self.options if option.name != "--hash")
        return attrs.evolve(self, code=self.requirement, options=options) if self.hashes else self

    def with_part(self, old: str, new: str, **fields: Any) -> Line:
        """The line with one part respelled, and the fields that hold that part."""
        return attrs.evolve(self, code=self.code.replace(old, new, 1), text="", **fields)


def requirement_line(
    name: str,
    versions: str = "",
    *,
    url: str = "",
    extras: Iterable[str] = (),
    marker: str = "",
    options: Iterable[Option] = (),
    constraint: bool = False,
) -> Line:
    extras, options = tuple(dict.fromkeys(extras)), tuple(options)
    code = f"{name}[{','.join(extras)}]" if extras else name
    code += f" @ {url}" if url else versions
    # After a URL, the space before the semicolon is part of the syntax.
    code += f" ; {marker}" if marker else ""
    code = " ".join([code, *(option.text for option in options)])
    parts = Line(name=name, versions=versions, url=url, extras=extras, marker=marker, options=options)
    return attrs.evolve(parts, code=code, constraint=constraint)


def option_line(*options: Option) -> Line:
    return Line(code=" ".join(option.text for option in options), options=options)


def hash_options(digests: Iterable[str]) -> list[Option]:
    """The options for SHA-256 digests. A URL's fragment alone would not keep pip in hash mode."""
    return [Option("--hash", f"sha256:{digest}", f"--hash=sha256:{digest}") for digest in digests]


def is_hash_locked(lines: Iterable[Line]) -> bool:
    """Whether pip would demand a hash for every package. It heeds a line whose marker is false, too."""
    return any(line.values("--require-hashes" if line.is_options else "--hash") for line in lines)


class Amendment(NamedTuple):
    """What takes the place of a line that no index can serve. ``instead`` is None if nothing does."""

    instead: Line | None
    reason: str
    finding: Finding


class Exclusion(NamedTuple):
    """Why a record is not for a worker. ``cause`` is one word, as in a refusal."""

    cause: str
    reason: str
    hint: str


class Record(Protocol):
    """What was saved of an environment, in any format. A plain list is its own record and document."""

    @property
    def origin(self) -> str:
        """The file's name, for messages."""

    @property
    def recorded_python(self) -> RecordedPython:
        """What it says of its Python."""

    def for_worker(self, worker: Worker) -> Document:
        """Give it as pip requirements. A lock file has other lines for each platform and Python."""


@attrs.frozen(kw_only=True, eq=False)
class Document:
    """The lines that a record has for one worker, and what pip's format cannot say of them.

    origin: its name, for messages.
    path: where it lies, if it is an included file. A project's constraints lie in no file of their own.
    includes: the file of each ``-r`` or ``-c`` line that was followed. A file is read once.
    recorded: the back end that it was recorded with, where its format tells that apart from the lines.
    recorded_python: the Python that it was recorded on, where its format tells.
    is_closed: whether it lists all that its packages need, as a lock file does.
    is_declared: whether a project or its lock asks for each line. A freeze has much that is never imported.
    hides_torch: whether its file has torch in a part that was left out, such as an optional extra.
    project: the one of its lines that installs the locked project itself.
    first_indexes: those of its extra indexes that come before PyPI for every package that they have.
    flat_indexes: those of its indexes that are one page of links.
    overriding: the projects whose lines hold, whatever a package asks of them.
    omitted: the projects that are not installed, whichever package asks for them.
    is_bound: whether its lines have been given the sources that only the settings and the indexes can tell.
    amendments: what becomes of the lines that a resolver has shown the indexes to lack.
    exclusion: why it is not for this worker at all, such as that it is for another Python.
    """

    lines: tuple[Line, ...] = ()
    origin: str = "requirements"
    path: Path | None = None
    includes: Mapping[Line, Document] = attrs.field(factory=dict)
    findings: tuple[Finding, ...] = ()
    recorded: Backend | None = None
    recorded_python: RecordedPython = attrs.field(factory=RecordedPython)
    is_closed: bool = False
    is_declared: bool = False
    hides_torch: bool = False
    project: Line | None = None
    first_indexes: tuple[str, ...] = ()
    flat_indexes: tuple[str, ...] = ()
    overriding: frozenset[str] = frozenset()
    omitted: frozenset[str] = frozenset()
    is_bound: bool = False
    amendments: Mapping[Line, Amendment] = attrs.field(factory=dict)
    exclusion: Exclusion | None = None

    def for_worker(self, worker: Worker) -> Document:
        return self

    def flattened(self) -> list[Line]:
        """The lines that have code, in pip's order. An included file stands in the place of its line."""
        return list(self._walk(set()))

    def _walk(self, seen: set[Document]) -> Iterator[Line]:
        seen.add(self)
        for line in self.lines:
            included = self.includes.get(line)
            if included is None and line.code:
                yield line
            elif included and included not in seen:
                yield from included._walk(seen)
