"""What the lock formats share: a locked package, and the requirements that a set of them becomes."""

from __future__ import annotations

import collections
import re
from pathlib import Path
from typing import Collection, Iterable, Iterator, Mapping, NamedTuple, Sequence
from urllib.parse import quote

import attrs
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from agent_torch.compat.tags import best_or_none
from agent_torch.facts.dependencies import known_wheels
from agent_torch.facts.stack import EXTENSIONS, FAMILY, in_stack
from agent_torch.inputs.project_lines import (
    named_line,
    python_mismatch,
    source_line,
    torch_index_backend,
    torch_left_out,
)
from agent_torch.inputs.sections import Section
from agent_torch.model.errors import InputError
from agent_torch.model.findings import Code, Finding, abridged
from agent_torch.model.line import Document, Line, Option, hash_options, option_line
from agent_torch.model.requires import applies
from agent_torch.model.wheel import wheel_at
from agent_torch.model.worker import Worker

_CLAUSES_ON_SETS = (
    re.compile(r"""\b(?P<variable>extra)\s*(?P<operator>[=!]=)\s*['"](?P<name>[\w.-]*)['"]"""),
    re.compile(
        r"""['"](?P<name>[\w.-]*)['"]\s*(?P<operator>in|not in)\s+(?P<variable>extras|dependency_groups)"""
    ),
)


@attrs.frozen
class Selection:
    """The extras and groups to install, beside or instead of a project's defaults."""

    extras: frozenset[str] = frozenset()
    groups: frozenset[str] = frozenset()
    without_groups: frozenset[str] = frozenset()
    all_extras: bool = False
    all_groups: bool = False
    default_groups: bool = True
    all_members: bool = False

    def extras_of(self, declared: Iterable[str]) -> set[str]:
        return {name for name in declared if self.all_extras or canonicalize_name(name) in self.extras}

    def groups_of(self, declared: Iterable[str], defaults: Iterable[str]) -> set[str]:
        wanted = {*self.groups, *(map(canonicalize_name, defaults) if self.default_groups else ())}
        return {
            name
            for name in declared
            if self.all_groups or canonicalize_name(name) in wanted
            if canonicalize_name(name) not in self.without_groups
        }


class LockedFile(NamedTuple):
    """``place`` is a URL, a path or only a name; ``sha256`` is empty where the lock has none."""

    place: str
    sha256: str = ""

    @classmethod
    def of(cls, place: str, digest: str) -> LockedFile:
        sha256 = re.fullmatch(r"(?:sha256:)?([0-9a-f]{64})", digest.lower())
        return cls(place, sha256[1] if sha256 else "")


@attrs.frozen(kw_only=True, eq=False)
class LockedPackage:
    """One release that a lock file fixes.

    index: the registry that it was found on; empty for the tool's default one.
    source: a URL or a path, for a package that comes from no registry.
    """

    name: str
    version: str = ""
    index: str = ""
    source: str = ""
    editable: bool = False
    files: Sequence[LockedFile] = ()

    def wheel_for(self, worker: Worker) -> LockedFile | None:
        wheels = {wheel: file for file in self.files if (wheel := wheel_at(file.place.partition("#")[0]))}
        best = best_or_none(list(wheels), worker)
        return wheels[best] if best else None

    def file_for(self, worker: Worker) -> LockedFile | None:
        sdists = (file for file in self.files if not file.place.partition("#")[0].endswith(".whl"))
        return self.wheel_for(worker) or next(sdists, None)


# The packages to install, each with the projects that need it.
Selected = Mapping[LockedPackage, Sequence[str]]


class LockFile:
    """A format's reader fills ``packages``, and tells which of them a worker gets.

    python: the range of Pythons that it was locked for.
    platforms: the markers of the environments that it was locked for, if not for all.
    side_indexes: registries that the project names beside its main one.
    """

    def __init__(self, table: Section, folder: Path | None, selection: Selection) -> None:
        self.origin = table.origin
        self.folder = folder
        self.selection = selection
        self.packages: Sequence[LockedPackage] = ()
        self.python = ""
        self.platforms: Sequence[str] = ()
        self.side_indexes: set[str] = set()

    def select(self, worker: Worker) -> Selected:
        raise NotImplementedError

    def python_findings(self, worker: Worker) -> Iterator[Finding]:
        return python_mismatch(self.origin, self.python, worker)

    def for_worker(self, worker: Worker) -> Document:
        selected, main = self.select(worker), self._main_index()
        packages = sorted(selected, key=lambda package: package.name)
        lines = [
            attrs.evolve(self._line(package, main, worker), via=tuple(dict.fromkeys(selected[package])))
            for package in packages
        ]
        left_out = list(torch_left_out(self.origin, [each.name for each in self.packages], lines))
        findings = [*self.python_findings(worker), *self._platform_findings(worker), *left_out]
        lines = [*self._index_options(packages, main), *self._evenly_hashed(lines, findings)]
        return Document(
            lines=tuple(attrs.evolve(line, text=line.code, location=self.origin) for line in lines),
            origin=self.origin,
            findings=tuple(findings),
            is_closed=True,
            hides_torch=bool(left_out),
        )

    def _platform_findings(self, worker: Worker) -> Iterator[Finding]:
        if self.platforms and not any(marker_holds(each, worker, self.origin) for each in self.platforms):
            locked = f"{self.origin} is locked only for {abridged(self.platforms)}"
            yield Code.CONFLICT.warning(f"{locked}, and may lack what this worker needs")

    def _main_index(self) -> str:
        """The registry that the worker's own index stands in for: that of most packages."""
        indexes = (package.index for package in self.packages if not package.source)
        counts = collections.Counter(
            index for index in indexes if not (torch_index_backend(index) or index in self.side_indexes)
        )
        return max(counts, key=counts.__getitem__, default="")

    def _line(self, package: LockedPackage, main: str, worker: Worker) -> Line:
        if package.source:
            hashes = hash_options(file.sha256 for file in package.files if file.sha256)
            return source_line(
                package.name, package.source, self.folder, editable=package.editable, options=hashes
            )

        file, version = package.file_for(worker), self._version(package)
        digests = [each.sha256 for each in package.files if each.sha256]
        if backend := torch_index_backend(package.index):
            if package.name in FAMILY and not version.local:
                version = Version(f"{version}+{backend}")
            # That index gives no hash for many of its copies of PyPI's files, and its triton has other bytes.
            digests += [wheel.sha256 for wheel in known_wheels(package.name, version) if wheel.sha256]
        elif package.index != main and file and "/" in file.place:
            return source_line(
                package.name, file.place, self.folder, options=hash_options(filter(None, [file.sha256]))
            )

        line = named_line(
            package.name, f"=={version}", self.origin, options=hash_options(dict.fromkeys(digests))
        )
        if package.files and not file:
            return attrs.evolve(line, obstacle="none of its locked files is for this worker")
        return line

    def _version(self, package: LockedPackage) -> Version:
        try:
            return Version(package.version)
        except InvalidVersion:
            message = f"{self.origin}: {package.name[:80]} has no valid version"
            raise InputError(message, "lock the project again") from None

    def _index_options(self, packages: Sequence[LockedPackage], main: str) -> Iterator[Line]:
        """Name the other registries, where the lock does not tell the addresses of their files."""
        unplaced = (each for each in packages if not any("/" in file.place for file in each.files))
        for index in dict.fromkeys(each.index for each in unplaced if not each.source):
            if index not in ("", main) and not torch_index_backend(index):
                yield option_line(Option("--extra-index-url", quote(index, safe=":/@%?=&+${}")))

    def _evenly_hashed(self, lines: list[Line], findings: list[Finding]) -> list[Line]:
        """Installers take hashes for all lines or for none. The stack's are looked up where they lack."""
        unhashed = [line.name or line.code for line in lines if not line.hashes]
        bare = [name for name in unhashed if name in EXTENSIONS or not in_stack(name)]
        if not bare:
            return lines
        if any(line.hashes for line in lines):
            cause = f"{self.origin} has no hash for {abridged(bare)}"
            findings.append(Code.LINE_UNCHECKED.note(f"{cause}, and installers take hashes for all or none"))
        return [line.without_hashes() for line in lines]


def marker_holds(marker: str, worker: Worker, origin: str, **chosen: Collection[str]) -> bool:
    """Evaluate a lock's marker. Each keyword is a variable that stands for a set, such as ``extra``."""

    def decided(clause: re.Match[str]) -> str:
        variable, operator, name = clause["variable"], clause["operator"], clause["name"]
        is_chosen = canonicalize_name(name) in map(canonicalize_name, chosen.get(variable, ()))
        return "os_name != ''" if is_chosen == (operator in ("==", "in")) else "os_name == ''"

    plain = marker
    for pattern in _CLAUSES_ON_SETS:
        plain = pattern.sub(decided, plain)
    holds = applies(plain, worker)
    if holds is None:
        raise InputError(f"{origin}: cannot read the marker `{marker[:200]}`", "lock the project again")
    return holds
