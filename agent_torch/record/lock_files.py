"""What the lock formats share: a locked package, and the requirements that a set of them becomes."""

from __future__ import annotations

import collections
import functools
import os
import re
from pathlib import Path
from typing import Callable, Collection, Iterable, Mapping, NamedTuple, Sequence

import attrs
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from agent_torch.compat.tags import best_or_none
from agent_torch.facts.stack import EXTENSIONS, in_stack
from agent_torch.model.errors import InputError
from agent_torch.model.findings import Code, abridged
from agent_torch.model.line import Document, Exclusion, Line, LockedFile, hash_options
from agent_torch.model.python_choice import RecordedPython
from agent_torch.model.requires import applies
from agent_torch.model.wheel import wheel_at
from agent_torch.model.worker import Worker
from agent_torch.record.project_lines import (
    index_address,
    located,
    named_line,
    python_exclusion,
    python_range,
    source_line,
    torch_left_out,
)
from agent_torch.record.sections import Section

# PyPI names a file's folder after its BLAKE2 digest, and its mirrors keep that.
_FILE_OF_PYPI = re.compile(r"/packages/[0-9a-f]{2}/[0-9a-f]{2}/[0-9a-f]{60}/")
_CLAUSES_ON_SETS = (
    re.compile(r"""\b(?P<variable>extra)\s*(?P<operator>[=!]=)\s*['"](?P<name>[\w.-]*)['"]"""),
    re.compile(
        r"""['"](?P<name>[\w.-]*)['"]\s*(?P<operator>in|not in)\s+(?P<variable>extras|dependency_groups)"""
    ),
)


@attrs.frozen
class Selection:
    """The extras and groups to install, beside or instead of a project's defaults.

    project: whether a lock's project is installed too, if it is a package.
    """

    extras: frozenset[str] = frozenset()
    groups: frozenset[str] = frozenset()
    without_groups: frozenset[str] = frozenset()
    all_extras: bool = False
    all_groups: bool = False
    default_groups: bool = True
    project: bool = True

    def extras_of(self, declared: Iterable[str]) -> list[str]:
        return sorted(name for name in declared if self.all_extras or canonicalize_name(name) in self.extras)

    def groups_of(self, declared: Iterable[str], defaults: Iterable[str]) -> list[str]:
        chosen = {*self.groups, *(map(canonicalize_name, defaults) if self.default_groups else ())}
        allowed = (name for name in declared if canonicalize_name(name) not in self.without_groups)
        return sorted(name for name in allowed if self.all_groups or canonicalize_name(name) in chosen)


@attrs.frozen(kw_only=True, eq=False)
class LockedPackage:
    """One release that a lock file fixes.

    index: the registry that it was found on; empty for the tool's default one.
    source: a URL or a path, for a package that comes from no registry.
    entry: its table in the file.
    """

    entry: Section
    name: str
    version: str = ""
    index: str = ""
    source: str = ""
    editable: bool = False
    files: Sequence[LockedFile] = ()

    @property
    def is_root(self) -> bool:
        """Whether it is the project that was locked."""
        return self.source == "."

    def wheel_for(self, worker: Worker) -> LockedFile | None:
        wheels = {wheel: file for file in self.files if (wheel := wheel_at(file.place.partition("#")[0]))}
        best = best_or_none(list(wheels), worker)
        return wheels[best] if best else None

    def file_for(self, worker: Worker) -> LockedFile | None:
        sdists = (file for file in self.files if not file.place.partition("#")[0].endswith(".whl"))
        return self.wheel_for(worker) or next(sdists, None)


class Edge(NamedTuple):
    """A dependency, in its tool's spelling. ``versions`` and ``source`` tell locked namesakes apart."""

    name: str
    versions: str = ""
    extras: Sequence[str] = ()
    marker: str = ""
    source: str = ""


# The packages to install, each with the projects that need it.
Selected = Mapping[LockedPackage, Sequence[str]]
# The user of a package that the project itself lists, as pip-compile spells it.
THE_PROJECT = "-r pyproject.toml"


class LockFile:
    """A format's reader fills ``packages`` in ``_read``, and tells which of them a worker gets.

    python: the range of Pythons that it was locked for.
    platforms: the markers of the environments that it was locked for, if not for all.
    side_indexes: registries that the project names beside its main one.
    project: the locked project itself, if its tool would install it.
    overruled: the projects that it was locked for with an override or an exclusion.
    """

    packages: Sequence[LockedPackage] = ()
    python = ""
    platforms: Sequence[str] = ()
    side_indexes: Collection[str] = ()
    project: LockedPackage | None = None
    overruled: frozenset[str] = frozenset()

    def __init__(self, table: Section, folder: Path | None, selection: Selection) -> None:
        self.table, self.origin, self.folder, self.selection = table, table.origin, folder, selection
        self._read(table)

    def _read(self, table: Section) -> None:
        raise NotImplementedError

    def select(self, worker: Worker) -> Selected:
        raise NotImplementedError

    @functools.cached_property
    def by_name(self) -> Mapping[str, Sequence[LockedPackage]]:
        """The locked releases of each project. Any other has none."""
        releases = collections.defaultdict(list)
        for package in self.packages:
            releases[package.name].append(package)
        return releases

    @property
    def recorded_python(self) -> RecordedPython:
        return python_range(self.origin, self.python, [self.python])

    def for_worker(self, worker: Worker) -> Document:
        declared = [package.name for package in self.packages]
        if exclusion := self._exclusion(worker):
            return Document(origin=self.origin, exclusion=exclusion, hides_torch="torch" in declared)
        selected, main = self.select(worker), self._main_index()
        lines = []
        for package in sorted(selected, key=lambda package: package.name):
            via = tuple(dict.fromkeys(selected[package]))
            lines.append(located(self._line(package, main, worker), self.origin, via=via))
        left_out = list(torch_left_out(self.origin, declared, lines))
        findings, project = [*left_out], None
        if self.project and self.selection.project:
            if _holds_a_project(self.folder):
                project = located(self._line(self.project, main, worker), self.origin)
            else:
                lack = f"{self.project.name} itself is left out: its code is not beside {self.origin}"
                findings.append(Code.LINE_UNCHECKED.note(lack))
        names = frozenset(package.name for package in selected)
        # What a package asks of the stack still counts, as the worker may get another torch.
        negotiable = set(filter(in_stack, names)) - self.overruled
        return Document(
            lines=(*lines, project) if project else tuple(lines),
            origin=self.origin,
            findings=tuple(findings),
            is_closed=True,
            is_declared=True,
            hides_torch=bool(left_out),
            project=project,
            overriding=names - negotiable,
            omitted=self.overruled - names,
        )

    def _exclusion(self, worker: Worker) -> Exclusion | None:
        if by_python := python_exclusion(self.origin, self.recorded_python, worker.python):
            return by_python
        if not self.platforms or any(marker_holds(marker, worker, self.origin) for marker in self.platforms):
            return None
        reason = f"{self.origin} is locked only for {abridged(self.platforms)}"
        return Exclusion("platform", reason, "lock the project for this kind of worker too")

    def _main_index(self) -> str:
        """Find the registry that may be PyPI or a proxy: of those with such a name, the most used."""
        indexes = (package.index for package in self.packages if not package.source)
        counts = collections.Counter(
            index for index in indexes if index.endswith("simple") and index not in self.side_indexes
        )
        return max(counts, key=counts.__getitem__, default="")

    def _line(self, package: LockedPackage, main: str, worker: Worker) -> Line:
        hashes = hash_options(dict.fromkeys(file.sha256 for file in package.files if file.sha256))
        if package.source:
            return source_line(
                package.name, package.source, self.folder, editable=package.editable, options=hashes
            )

        version, file = self._version(package), package.file_for(worker)
        is_public = package.index in ("", main) and _is_public(package, version)
        if file and file.is_placed:
            file = file._replace(place=source_line(package.name, file.place, self.folder).url)
        return attrs.evolve(
            named_line(package.name, f"=={version}", self.origin, options=hashes),
            index="" if is_public else index_address(package.index, self.folder),
            file=file,
            obstacle="none of its locked files is for this worker" if package.files and not file else "",
        )

    def _version(self, package: LockedPackage) -> Version:
        try:
            return Version(package.version)
        except InvalidVersion:
            message = f"{self.origin}: {package.name[:80]} has no valid version"
            raise InputError(message, "lock the project again") from None


def walk(
    roots: Iterable[Edge],
    edges_of: Callable[[LockedPackage, str], Iterable[Edge]],
    target: Callable[[Edge, Sequence[str]], LockedPackage | None],
) -> Selected:
    """Follow a lock's graph from the project's dependencies.

    edges_of: what a package needs for an extra, or with an empty one in any case.
    target: where an edge leads, given the extras that its owner was asked for with. None to skip it.
    """
    # Each edge, after the one that has led to its owner.
    waiting = collections.deque((Edge(THE_PROJECT), edge) for edge in roots)
    needed_by: dict[LockedPackage, list[str]] = {}
    visited = set()
    while waiting:
        owner, edge = waiting.popleft()
        package = target(edge, owner.extras)
        if package is None:
            continue
        needed_by.setdefault(package, []).append(owner.name)
        for extra in ("", *edge.extras):
            if (package, extra) not in visited:
                visited.add((package, extra))
                waiting.extend((edge, child) for child in edges_of(package, extra))
    return needed_by


def uv_default_groups(settings: Section, declared: Iterable[str]) -> Iterable[str]:
    """Tell which groups uv installs without being asked, by the project's ``tool.uv``."""
    defaults = settings.texts("default-groups") if "default-groups" in settings else ["dev"]
    return declared if defaults == ["all"] else defaults


def _holds_a_project(folder: Path | None) -> bool:
    """Whether there is something to build. An image's first layer often gets the two TOML files alone."""
    if folder is None or not (folder / "pyproject.toml").is_file():
        return False
    visible = [path for path in folder.iterdir() if not path.name.startswith(".")]
    sources = (path for path in filter(os.path.isdir, visible) if not os.path.exists(path / "pyvenv.cfg"))
    return any(path.suffix == ".py" for path in visible) or any(sources)


def is_pypis(file: LockedFile) -> bool:
    return _FILE_OF_PYPI.search(file.place) is not None


def _is_public(package: LockedPackage, version: Version) -> bool:
    """Whether a package of the main registry is PyPI's, so that the worker's own index may stand in."""
    if any(map(is_pypis, package.files)):
        return True
    # A proxy files packages in its own way. Its torch must still give way to the worker's build.
    if package.name in EXTENSIONS:
        return not any(file.place.endswith(".whl") for file in package.files)
    # PyPI takes no wheel with a suffix, or with this tag, which the builds for a Jetson have.
    if version.local or any(file.place.endswith("-linux_aarch64.whl") for file in package.files):
        return False
    return in_stack(package.name)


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
