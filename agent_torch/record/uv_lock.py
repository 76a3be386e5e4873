"""``uv.lock``: a graph of packages, whose edges have the markers."""

from __future__ import annotations

import collections
from pathlib import Path
from typing import Collection, Iterator, NamedTuple, Sequence
from urllib.parse import parse_qs

from packaging.utils import canonicalize_name

from agent_torch.model.errors import InputError
from agent_torch.model.line import LockedFile
from agent_torch.model.worker import Worker
from agent_torch.record.lock_files import (
    THE_PROJECT,
    LockedPackage,
    LockFile,
    Selected,
    Selection,
    marker_holds,
)
from agent_torch.record.project_lines import checkout_url, with_subdirectory
from agent_torch.record.sections import Section, project_beside

_FORMAT = 1
_SOURCE_KINDS = ("registry", "git", "url", "path", "directory", "editable", "virtual")


class _Edge(NamedTuple):
    """A dependency. It has a version and a source only where the lock has several of that name."""

    name: str
    version: str = ""
    source: tuple[str, str] | None = None
    extras: Sequence[str] = ()
    marker: str = ""


class UvLock(LockFile):
    def __init__(self, table: Section, folder: Path | None, selection: Selection) -> None:
        super().__init__(table, folder, selection)
        if table.number("version") != _FORMAT:
            raise table.error("version", f"is {table.number('version')}, and this release reads {_FORMAT}")
        self._entries = {_package(entry): entry for entry in table.tables("package")}
        self._manifest = table.table("manifest")
        self._settings = project_beside(folder).table("tool", "uv")
        self.packages = list(self._entries)
        self.python = table.text("requires-python")
        self.platforms = table.texts("supported-markers")
        self.side_indexes = {
            index.text("url").rstrip("/")
            for index in self._settings.tables("index")
            if not index.flag("default")
        }
        overridden = (entry.text("name") for entry in self._manifest.tables("overrides"))
        self.overruled = set(map(canonicalize_name, [*overridden, *self._manifest.texts("excludes")]))
        roots = (package for package in self.packages if package.source == ".")
        self.project = next(filter(self._is_a_package, roots), None)

    def select(self, worker: Worker) -> Selected:
        """Walk from the project, as ``uv sync`` does. The project itself is not among the result."""
        roots = self._roots()
        chosen = {name for root in roots for name in self._conflict_names(root)}
        waiting = collections.deque((THE_PROJECT, edge) for edge in self._root_edges(roots))
        needed_by: dict[LockedPackage, list[str]] = {}
        visited = set()
        while waiting:
            owner, edge = waiting.popleft()
            if not marker_holds(edge.marker, worker, self.origin, extra=chosen):
                continue
            package = self._target(edge, worker, chosen)
            needed_by.setdefault(package, []).append(owner)
            for extra in (None, *edge.extras):
                if (package, extra) not in visited:
                    visited.add((package, extra))
                    waiting.extend((package.name, child) for child in self._edges_of(package, extra))
        others = (package for package in needed_by if package.source != ".")
        return {package: needed_by[package] for package in others if self._is_a_package(package)}

    def users(self) -> dict[str, list[str]]:
        """Tell which projects need each package, on any platform and with any extra."""
        users = collections.defaultdict(list)
        for package, entry in self._entries.items():
            user = THE_PROJECT if package.source == "." else package.name
            for extra in (None, *entry.table("optional-dependencies")):
                for edge in self._edges_of(package, extra):
                    users[edge.name].append(user)
        return users

    def _roots(self) -> list[LockedPackage]:
        root = [package for package in self.packages if package.source == "."]
        members = self._manifest.texts("members")
        return root or [package for package in self.packages if package.name in members]

    def _root_edges(self, roots: Sequence[LockedPackage]) -> Iterator[_Edge]:
        for root in roots:
            entry = self._entries[root]
            extras = sorted(self.selection.extras_of(entry.table("optional-dependencies")))
            yield _Edge(root.name, root.version, _source(entry), extras)
            yield from self._group_edges(entry.table("dev-dependencies"))
        # A script, or a workspace without a project at its root, has its dependencies here.
        yield from map(_edge, self._manifest.tables("requirements"))
        yield from self._group_edges(self._manifest.table("dependency-groups"))

    def _group_edges(self, groups: Section) -> Iterator[_Edge]:
        for group in sorted(self._groups_of(groups)):
            yield from map(_edge, groups.tables(group))

    def _groups_of(self, groups: Section) -> set[str]:
        defaults = self._settings.texts("default-groups") if "default-groups" in self._settings else ["dev"]
        return self.selection.groups_of(groups, groups if defaults == ["all"] else defaults)

    def _conflict_names(self, root: LockedPackage) -> Iterator[str]:
        """How markers spell the project's chosen extras and groups, where some exclude each other."""
        entry, project = self._entries[root], f"{len(root.name)}-{root.name}"
        yield f"project-{project}"
        for extra in self.selection.extras_of(entry.table("optional-dependencies")):
            yield f"extra-{project}-{extra}"
        for group in self._groups_of(entry.table("dev-dependencies")):
            yield f"group-{project}-{group}"

    def _edges_of(self, package: LockedPackage, extra: str | None) -> Iterator[_Edge]:
        entry = self._entries[package]
        if extra:
            return map(_edge, entry.table("optional-dependencies").tables(extra))
        return map(_edge, entry.tables("dependencies"))

    def _target(self, edge: _Edge, worker: Worker, chosen: Collection[str]) -> LockedPackage:
        packages = [
            package
            for package in self.by_name[edge.name]
            if edge.version in ("", package.version)
            and edge.source in (None, _source(self._entries[package]))
        ]
        if not packages:
            raise InputError(f"{self.origin} needs {edge.name[:80]}, and does not lock it", "run `uv lock`")
        for package in packages[:-1]:
            forks = self._entries[package].texts("resolution-markers")
            if any(marker_holds(fork, worker, self.origin, extra=chosen) for fork in forks):
                return package
        return packages[-1]

    def _is_a_package(self, package: LockedPackage) -> bool:
        return "virtual" not in self._entries[package].table("source")


def _edge(entry: Section) -> _Edge:
    extras = entry.texts("extra") or entry.texts("extras")
    name = canonicalize_name(entry.text("name"))
    return _Edge(name, entry.text("version"), _source(entry), extras, entry.text("marker"))


def _source(entry: Section) -> tuple[str, str] | None:
    source = entry.table("source")
    return next(((kind, source.text(kind)) for kind in _SOURCE_KINDS if kind in source), None)


def _package(entry: Section) -> LockedPackage:
    kind, place = _source(entry) or ("registry", "")
    files = [_file(file, place) for file in (*entry.tables("wheels"), *entry.tables("sdist"))]
    if kind == "git":
        address, _, commit = place.partition("#")
        address, _, query = address.partition("?")
        place = checkout_url(address, commit, "".join(parse_qs(query).get("subdirectory", ())))
    elif kind == "url":
        place = with_subdirectory(place, entry.table("source").text("subdirectory"))
    return LockedPackage(
        name=canonicalize_name(entry.text("name")),
        version=entry.text("version"),
        index=place.rstrip("/") if kind == "registry" else "",
        source="" if kind == "registry" else place,
        editable=kind == "editable",
        files=files,
    )


def _file(entry: Section, registry: str) -> LockedFile:
    path = entry.text("path")
    local_place = f"{registry}/{path}" if path else entry.text("filename")
    return LockedFile.of(entry.text("url") or local_place, entry.text("hash"))
