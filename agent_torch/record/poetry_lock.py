"""``poetry.lock``. From format 2.1 each package has its groups and markers; before, only the graph tells."""

from __future__ import annotations

import collections
import os
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence

from packaging.utils import canonicalize_name

from agent_torch.model.line import LockedFile
from agent_torch.model.python_choice import RecordedPython
from agent_torch.model.worker import Worker
from agent_torch.record import poetry_project
from agent_torch.record.line_syntax import parse_line
from agent_torch.record.lock_files import (
    THE_PROJECT,
    LockedPackage,
    LockFile,
    Selected,
    Selection,
    marker_holds,
)
from agent_torch.record.project_lines import checkout_url, with_subdirectory
from agent_torch.record.pyproject import PyProject
from agent_torch.record.sections import Section, project_beside


class _Edge(NamedTuple):
    """``versions`` is in Poetry's spelling; ``place`` is the registry or URL that the project names."""

    name: str
    versions: str = ""
    extras: Sequence[str] = ()
    marker: str = ""
    place: str = ""


class PoetryLock(LockFile):
    def __init__(self, table: Section, folder: Path | None, selection: Selection) -> None:
        super().__init__(table, folder, selection)
        self._table, self._metadata = table, table.table("metadata")
        if self._metadata.text("lock-version").partition(".")[0] not in ("", "1", "2"):
            raise self._metadata.error("lock-version", "is newer than 2.x, which this release reads")
        self._project = project_beside(folder)
        self._poetry = self._project.table("tool", "poetry")
        # Format 1 keeps the files apart from the packages.
        files = self._metadata.table("files")
        self._old_files = {canonicalize_name(name): files.tables(name) for name in files}
        self._entries = {self._package(entry): entry for entry in table.tables("package")}
        self.packages = list(self._entries)
        self.side_indexes = {
            source.text("url").rstrip("/")
            for source in self._poetry.tables("source")
            if source.text("priority") in ("explicit", "supplemental", "secondary")
        }
        name = canonicalize_name(self._project.table("project").text("name") or self._poetry.text("name"))
        if self._is_a_package(name):
            self.project = LockedPackage(name=name, source=".", editable=True)

    @property
    def recorded_python(self) -> RecordedPython:
        return poetry_project.python_range_in(self._metadata, "python-versions")

    def _is_a_package(self, name: str) -> bool:
        """Whether Poetry would install the project. Many have no code under their name, and are only run."""
        if not name or self.folder is None:
            return False
        if "package-mode" in self._poetry and not self._poetry.flag("package-mode"):
            return False
        module = name.replace("-", "_")
        places = (module, f"{module}.py", f"src/{module}", f"src/{module}.py")
        return "packages" in self._poetry or any(os.path.exists(self.folder / place) for place in places)

    def select(self, worker: Worker) -> Selected:
        if not all("groups" in entry for entry in self._entries.values()):
            return self._walk(worker)
        chosen = [package for package in self.packages if self._is_marked_for(package, worker)]
        users = collections.defaultdict(list)
        for package in chosen:
            for edge in self._edges_of(package, None):
                if marker_holds(edge.marker, worker, self.origin):
                    users[edge.name].append(package.name)
        return {package: users[package.name] for package in chosen}

    def _is_marked_for(self, package: LockedPackage, worker: Worker) -> bool:
        entry = self._entries[package]
        groups = entry.texts("groups")
        defaults = [group for group in groups if not poetry_project.is_optional(self._poetry, group)]
        extras = self.selection.extras_of(self._table.table("extras"))
        for group in self.selection.groups_of(groups, defaults):
            marker = (
                entry.table("markers").text(group) if entry.holds("markers", dict) else entry.text("markers")
            )
            if marker_holds(marker, worker, self.origin, extra=extras):
                return True
        return False

    def _walk(self, worker: Worker) -> Selected:
        waiting: collections.deque[tuple[str, Sequence[str], _Edge]] = collections.deque()
        waiting.extend((THE_PROJECT, (), edge) for edge in self._root_edges())
        needed_by: dict[LockedPackage, list[str]] = {}
        visited = set()
        while waiting:
            owner, extras, edge = waiting.popleft()
            if not marker_holds(edge.marker, worker, self.origin, extra=extras):
                continue
            package = self._target(edge, worker)
            if package is None:
                continue
            needed_by.setdefault(package, []).append(owner)
            for extra in (None, *edge.extras):
                if (package, extra) not in visited:
                    visited.add((package, extra))
                    children = self._edges_of(package, extra)
                    waiting.extend((package.name, edge.extras, child) for child in children)
        return needed_by

    def _root_edges(self) -> Iterator[_Edge]:
        """The project's dependencies; without its file, the packages that no other needs."""
        if self._poetry or "project" in self._project:
            for line in PyProject(self._project, self.folder, self.selection).dependencies():
                yield _Edge(line.name, line.versions, line.extras, line.marker, line.url or line.index)
            return
        needed = {edge.name for package in self.packages for edge in self._edges_of(package, None)}
        for package, entry in self._entries.items():
            if package.name not in needed and not entry.flag("optional"):
                yield _Edge(package.name)

    def _edges_of(self, package: LockedPackage, extra: str | None) -> Iterator[_Edge]:
        """What a package needs in any case, or for one extra."""
        entry = self._entries[package]
        dependencies, extras = entry.table("dependencies"), entry.table("extras")
        keys = [key for key in extras if extra and canonicalize_name(key) == canonicalize_name(extra)]
        of_extra = {parse_line(text).name for key in keys for text in extras.texts(key)}
        for spelled in dependencies:
            name = canonicalize_name(spelled)
            for spec in poetry_project.alternatives(dependencies, spelled):
                is_needed = name in of_extra if extra else not spec.flag("optional")
                if is_needed:
                    marker = poetry_project.marker_of(spec)
                    yield _Edge(name, spec.text("version"), spec.texts("extras"), marker)

    def _target(self, edge: _Edge, worker: Worker) -> LockedPackage | None:
        """Of several locked versions, the one that suits the edge and the worker best."""

        def suitability(package: LockedPackage) -> tuple[bool, ...]:
            pythons = self._entries[package].text("python-versions")
            return (
                poetry_project.allows(edge.versions, package.version, self.origin),
                edge.place in ("", package.index, package.source),
                poetry_project.allows(pythons, worker.python_version, self.origin),
                package.file_for(worker) is not None,
            )

        packages = self.by_name[edge.name]
        return max(reversed(packages), key=suitability) if len(packages) > 1 else next(iter(packages), None)

    def _package(self, entry: Section) -> LockedPackage:
        source, name = entry.table("source"), canonicalize_name(entry.text("name"))
        kind, url = source.text("type"), source.text("url")
        if kind == "git":
            commit = source.text("resolved_reference") or source.text("reference")
            url = checkout_url(url, commit, source.text("subdirectory"))
        elif kind == "url":
            url = with_subdirectory(url, source.text("subdirectory"))
        files = entry.tables("files") or self._old_files.get(name, [])
        is_registry = kind in ("", "legacy")
        return LockedPackage(
            name=name,
            version=entry.text("version"),
            index=url.rstrip("/") if is_registry else "",
            source="" if is_registry else url,
            editable=entry.flag("develop") and kind == "directory",
            files=[LockedFile.of(file.text("file"), file.text("hash")) for file in files],
        )
