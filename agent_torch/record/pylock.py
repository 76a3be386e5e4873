"""``pylock.toml`` (PEP 751): a flat list of packages, each with its marker."""

from __future__ import annotations

import re
from typing import Mapping, Sequence
from urllib.parse import unquote

from agent_torch.model.line import LockedFile
from agent_torch.model.wheel import wheel_at
from agent_torch.model.worker import Worker
from agent_torch.record.lock_files import (
    THE_PROJECT,
    LockedPackage,
    LockFile,
    Selected,
    is_pypis,
    marker_holds,
)
from agent_torch.record.project_lines import checkout_url, with_subdirectory
from agent_torch.record.sections import Section


class PyLock(LockFile):
    """``known_users`` tells what needs each package, where the lock that it was exported from has that."""

    def _read(self, table: Section) -> None:
        if table.text("lock-version").partition(".")[0] != "1":
            raise table.error("lock-version", "is not 1.x, which this release reads")
        self.packages = list(map(_package, table.tables("packages")))
        defaults = table.texts("default-groups")
        groups = self.selection.groups_of([*defaults, *table.texts("dependency-groups")], defaults)
        extras = self.selection.extras_of(table.texts("extras"))
        self._chosen = {"dependency_groups": groups, "extras": extras}
        self.python = table.text("requires-python")
        self.known_users: Mapping[str, Sequence[str]] = {}
        self.platforms = table.texts("environments")
        self.project = next((package for package in self.packages if package.is_root), None)

    def select(self, worker: Worker) -> Selected:
        listed = {THE_PROJECT, *(package.name for package in self.packages)}
        users = {name: [user for user in known if user in listed] for name, known in self.known_users.items()}
        needed_by = {}
        for package in (package for package in self.packages if not package.is_root):
            if marker_holds(package.entry.text("marker"), worker, self.origin, **self._chosen):
                needed_by[package] = users.setdefault(package.name, [])
                for dependency in package.entry.tables("dependencies"):
                    users.setdefault(dependency.name, []).append(package.name)
        return needed_by


def _package(entry: Section) -> LockedPackage:
    vcs, directory, archive = (entry.table(key) for key in ("vcs", "directory", "archive"))
    files = [_file(file) for key in ("wheels", "sdist", "archive") for file in entry.tables(key)]
    source = directory.text("path")
    if vcs:
        address = vcs.first_text("url", "path")
        source = checkout_url(address, vcs.text("commit-id"), vcs.text("subdirectory"), vcs.text("type"))
    elif archive:
        source = with_subdirectory(_file(archive).place, archive.text("subdirectory"))
    return LockedPackage(
        entry=entry,
        name=entry.name,
        version=entry.text("version") or _version_of(files),
        index=entry.text("index").rstrip("/") or _folder_of(files),
        source=source,
        editable=directory.flag("editable"),
        files=files,
    )


def _file(entry: Section) -> LockedFile:
    path = entry.text("path")
    place = entry.text("url") or (path if "/" in path else f"./{path}")
    return LockedFile.of(place, entry.table("hashes").text("sha256"))


def _folder_of(files: Sequence[LockedFile]) -> str:
    """Infer the ``index``, which is optional: it is the folder of the files, unless they are PyPI's."""
    if not files or is_pypis(files[0]):
        return ""
    return files[0].place.partition("?")[0].rpartition("/")[0]


def _version_of(files: Sequence[LockedFile]) -> str:
    for file in files:
        if wheel := wheel_at(file.place):
            return str(wheel.version)
        if sdist := re.search(r"-(\d[^-/]*)\.(?:tar\.gz|zip)$", unquote(file.place)):
            return sdist[1]
    return ""
