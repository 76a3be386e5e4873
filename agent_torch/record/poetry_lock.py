"""``poetry.lock``. From format 2.1 each package has its groups and markers; before, only the graph tells."""

from __future__ import annotations

import collections
import os
from typing import Iterator, Sequence

from packaging.utils import canonicalize_name

from agent_torch.model.line import LockedFile
from agent_torch.model.python_choice import RecordedPython
from agent_torch.model.worker import Worker
from agent_torch.record import poetry_project
from agent_torch.record.line_syntax import parse_line
from agent_torch.record.lock_files import Edge, LockedPackage, LockFile, Selected, marker_holds, walk
from agent_torch.record.project_lines import checkout_url, with_subdirectory
from agent_torch.record.pyproject import PyProject
from agent_torch.record.sections import Section, project_beside


class PoetryLock(LockFile):
    def _read(self, table: Section) -> None:
        metadata = table.table("metadata")
        if metadata.text("lock-version").partition(".")[0] not in ("", "1", "2"):
            raise metadata.error("lock-version", "is newer than 2.x, which this release reads")
        self._pyproject = project_beside(self.folder)
        self._poetry = self._pyproject.table("tool", "poetry")
        # Format 1 keeps the files apart from the packages.
        files = metadata.table("files")
        old_files: dict[str, list[Section]] = {canonicalize_name(name): files.tables(name) for name in files}
        self.packages = [_package(entry, old_files.get(entry.name, [])) for entry in table.tables("package")]
        self.side_indexes = {
            source.text("url").rstrip("/")
            for source in self._poetry.tables("source")
            if source.text("priority") in ("explicit", "supplemental", "secondary")
        }
        name = self._pyproject.table("project").name or self._poetry.name
        if name and self._is_a_package(name):
            self.project = LockedPackage(entry=self._poetry, name=name, source=".", editable=True)

    @property
    def recorded_python(self) -> RecordedPython:
        return poetry_project.python_range_in(self.table.table("metadata"), "python-versions")

    def _is_a_package(self, name: str) -> bool:
        """Whether Poetry would install the project. Many have no code under their name, and are only run."""
        if self.folder is None or not self._poetry.flag("package-mode", default=True):
            return False
        module = name.replace("-", "_")
        places = (module, f"{module}.py", f"src/{module}", f"src/{module}.py")
        return "packages" in self._poetry or any(os.path.exists(self.folder / place) for place in places)

    def select(self, worker: Worker) -> Selected:
        if not all("groups" in package.entry for package in self.packages):
            return walk(
                self._root_edges(), _edges_of, lambda edge, extras: self._target(edge, extras, worker)
            )
        chosen = [package for package in self.packages if self._is_marked_for(package.entry, worker)]
        users = collections.defaultdict(list)
        for package in chosen:
            for edge in _edges_of(package):
                if marker_holds(edge.marker, worker, self.origin):
                    users[edge.name].append(package.name)
        return {package: users[package.name] for package in chosen}

    def _is_marked_for(self, entry: Section, worker: Worker) -> bool:
        groups = entry.texts("groups")
        chosen = self.selection.groups_of(groups, poetry_project.default_groups(self._poetry, groups))
        extras = self.selection.extras_of(self.table.table("extras"))
        by_group = entry.holds("markers", dict)
        markers = (
            entry.table("markers").text(group) if by_group else entry.text("markers") for group in chosen
        )
        return any(marker_holds(marker, worker, self.origin, extra=extras) for marker in markers)

    def _root_edges(self) -> list[Edge]:
        """List the project's dependencies; without its file, the packages that no other needs."""
        if self._poetry or "project" in self._pyproject:
            lines = PyProject(self._pyproject, self.folder, self.selection).dependencies()
            return [
                Edge(line.name, line.versions, line.extras, line.marker, line.url or line.index)
                for line in lines
            ]
        needed = {edge.name for package in self.packages for edge in _edges_of(package)}
        tops = (package for package in self.packages if package.name not in needed)
        return [Edge(package.name) for package in tops if not package.entry.flag("optional")]

    def _target(self, edge: Edge, extras: Sequence[str], worker: Worker) -> LockedPackage | None:
        """Find the locked version that suits the edge and the worker best."""

        def suitability(package: LockedPackage) -> tuple[bool, ...]:
            pythons = package.entry.text("python-versions")
            return (
                poetry_project.allows(edge.versions, package.version, self.origin),
                edge.source in ("", package.index, package.source),
                poetry_project.allows(pythons, worker.python_version, self.origin),
                package.file_for(worker) is not None,
            )

        if not marker_holds(edge.marker, worker, self.origin, extra=extras):
            return None
        packages = self.by_name[edge.name]
        return max(reversed(packages), key=suitability) if len(packages) > 1 else next(iter(packages), None)


def _edges_of(package: LockedPackage, extra: str = "") -> Iterator[Edge]:
    """Yield what a package needs in any case, or for one extra."""
    dependencies, extras = package.entry.table("dependencies"), package.entry.table("extras")
    of_extra = {parse_line(text).name for key in extras.spellings(extra) for text in extras.texts(key)}
    for spelled in dependencies:
        name = canonicalize_name(spelled)
        for spec in poetry_project.alternatives(dependencies, spelled):
            is_needed = name in of_extra if extra else not spec.flag("optional")
            if is_needed:
                yield Edge(name, spec.text("version"), spec.texts("extras"), poetry_project.marker_of(spec))


def _package(entry: Section, old_files: Sequence[Section]) -> LockedPackage:
    source = entry.table("source")
    source_type, url = source.text("type"), source.text("url")
    if source_type == "git":
        url = checkout_url(
            url, source.first_text("resolved_reference", "reference"), source.text("subdirectory")
        )
    elif source_type == "url":
        url = with_subdirectory(url, source.text("subdirectory"))
    is_registry = source_type in ("", "legacy")
    return LockedPackage(
        entry=entry,
        name=entry.name,
        version=entry.text("version"),
        index=url.rstrip("/") if is_registry else "",
        source="" if is_registry else url,
        editable=entry.flag("develop") and source_type == "directory",
        files=[
            LockedFile.of(file.text("file"), file.text("hash")) for file in entry.tables("files") or old_files
        ],
    )
