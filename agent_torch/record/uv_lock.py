"""``uv.lock``: a graph of packages, whose edges have the markers."""

from __future__ import annotations

import collections
from typing import Iterator, Sequence
from urllib.parse import parse_qs

from packaging.utils import canonicalize_name

from agent_torch.model.errors import InputError
from agent_torch.model.line import LockedFile
from agent_torch.model.worker import Worker
from agent_torch.record import lock_files
from agent_torch.record.lock_files import THE_PROJECT, Edge, LockedPackage, LockFile, Selected, marker_holds
from agent_torch.record.project_lines import checkout_url, with_subdirectory
from agent_torch.record.sections import Section, project_beside

_FORMAT = 1
_SOURCE_TYPES = ("registry", "git", "url", "path", "directory", "editable", "virtual")


class UvLock(LockFile):
    def _read(self, table: Section) -> None:
        if table.number("version") != _FORMAT:
            raise table.error("version", f"is {table.number('version')}, and this release reads {_FORMAT}")
        self.packages = list(map(_package, table.tables("package")))
        self._manifest = table.table("manifest")
        self._settings = project_beside(self.folder).table("tool", "uv")
        self.python = table.text("requires-python")
        self.platforms = table.texts("supported-markers")
        indexes = self._settings.tables("index")
        self.side_indexes = {index.text("url").rstrip("/") for index in indexes if not index.flag("default")}
        excluded = map(canonicalize_name, self._manifest.texts("excludes"))
        self.overruled = frozenset([*excluded, *(entry.name for entry in self._manifest.tables("overrides"))])
        roots = [package for package in self.packages if package.is_root]
        self.project = next(filter(_is_a_package, roots), None)
        members = self._manifest.texts("members")
        self._roots = roots or [package for package in self.packages if package.name in members]

    def select(self, worker: Worker) -> Selected:
        """Walk from the project, as ``uv sync`` does. The project itself is not among the result."""
        chosen = {name for root in self._roots for name in self._conflict_names(root)}

        def holds(marker: str) -> bool:
            return marker_holds(marker, worker, self.origin, extra=chosen)

        def target(edge: Edge, _: Sequence[str]) -> LockedPackage | None:
            if not holds(edge.marker):
                return None
            *forks, last = self._named_by(edge)
            return next(
                (fork for fork in forks if any(map(holds, fork.entry.texts("resolution-markers")))), last
            )

        needed_by = lock_files.walk(self._root_edges(), _edges_of, target)
        return {
            package: needed_by[package] for package in filter(_is_a_package, needed_by) if not package.is_root
        }

    def users(self) -> dict[str, list[str]]:
        """Tell which projects need each package, on any platform and with any extra."""
        users = collections.defaultdict(list)
        for package in self.packages:
            for extra in ("", *package.entry.table("optional-dependencies")):
                for edge in _edges_of(package, extra):
                    users[edge.name].append(THE_PROJECT if package.is_root else package.name)
        return users

    def _root_edges(self) -> Iterator[Edge]:
        for root in self._roots:
            yield _edge(root.entry)._replace(extras=self._extras_of(root))
            yield from self._group_edges(root.entry.table("dev-dependencies"))
        # A script, or a workspace without a project at its root, has its dependencies here.
        yield from map(_edge, self._manifest.tables("requirements"))
        yield from self._group_edges(self._manifest.table("dependency-groups"))

    def _group_edges(self, groups: Section) -> Iterator[Edge]:
        return (_edge(entry) for group in self._groups_of(groups) for entry in groups.tables(group))

    def _groups_of(self, groups: Section) -> list[str]:
        return self.selection.groups_of(groups, lock_files.uv_default_groups(self._settings, groups))

    def _extras_of(self, root: LockedPackage) -> list[str]:
        return self.selection.extras_of(root.entry.table("optional-dependencies"))

    def _conflict_names(self, root: LockedPackage) -> Iterator[str]:
        """Spell the project's chosen extras and groups as markers do, where some exclude each other."""
        project = f"{len(root.name)}-{root.name}"
        yield f"project-{project}"
        yield from (f"extra-{project}-{extra}" for extra in self._extras_of(root))
        yield from (
            f"group-{project}-{group}" for group in self._groups_of(root.entry.table("dev-dependencies"))
        )

    def _named_by(self, edge: Edge) -> list[LockedPackage]:
        """Find the packages that an edge may mean. Only among namesakes has it a version or a source."""
        releases = (package for package in self.by_name[edge.name] if edge.versions in ("", package.version))
        packages = [package for package in releases if edge.source in ("", " ".join(_source(package.entry)))]
        if not packages:
            raise InputError(f"{self.origin} needs {edge.name[:80]}, and does not lock it", "run `uv lock`")
        return packages


def _is_a_package(package: LockedPackage) -> bool:
    return "virtual" not in package.entry.table("source")


def _edges_of(package: LockedPackage, extra: str) -> Iterator[Edge]:
    if extra:
        return map(_edge, package.entry.table("optional-dependencies").tables(extra))
    return map(_edge, package.entry.tables("dependencies"))


def _edge(entry: Section) -> Edge:
    extras = [*entry.texts("extra"), *entry.texts("extras")]
    return Edge(entry.name, entry.text("version"), extras, entry.text("marker"), " ".join(_source(entry)))


def _source(entry: Section) -> tuple[str, ...]:
    """Read the type and the place of its source, if it has one."""
    source = entry.table("source")
    return next(((key, source.text(key)) for key in _SOURCE_TYPES if key in source), ())


def _package(entry: Section) -> LockedPackage:
    source_type, place = _source(entry) or ("registry", "")
    files = [_file(file, place) for file in (*entry.tables("wheels"), *entry.tables("sdist"))]
    if source_type == "git":
        address, _, commit = place.partition("#")
        address, _, query = address.partition("?")
        place = checkout_url(address, commit, "".join(parse_qs(query).get("subdirectory", ())))
    elif source_type == "url":
        place = with_subdirectory(place, entry.table("source").text("subdirectory"))
    return LockedPackage(
        entry=entry,
        name=entry.name,
        version=entry.text("version"),
        index=place.rstrip("/") if source_type == "registry" else "",
        source="" if source_type == "registry" else place,
        editable=source_type == "editable",
        files=files,
    )


def _file(entry: Section, registry: str) -> LockedFile:
    path = entry.text("path")
    local_place = f"{registry}/{path}" if path else entry.text("filename")
    return LockedFile.of(entry.text("url") or local_place, entry.text("hash"))
