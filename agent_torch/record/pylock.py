"""``pylock.toml`` (PEP 751): a flat list of packages, each with its marker."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Mapping, Sequence
from urllib.parse import unquote

from packaging.utils import canonicalize_name

from agent_torch.model.line import LockedFile
from agent_torch.model.wheel import wheel_at
from agent_torch.model.worker import Worker
from agent_torch.record.lock_files import LockedPackage, LockFile, Selected, Selection, is_pypis, marker_holds
from agent_torch.record.project_lines import checkout_url, with_subdirectory
from agent_torch.record.sections import Section


class PyLock(LockFile):
    """``known_users`` tells what needs each package, where the lock that it was exported from has that."""

    def __init__(self, table: Section, folder: Path | None, selection: Selection) -> None:
        super().__init__(table, folder, selection)
        if table.text("lock-version").partition(".")[0] != "1":
            raise table.error("lock-version", "is not 1.x, which this release reads")
        self._entries = {_package(entry): entry for entry in table.tables("packages")}
        defaults = table.texts("default-groups")
        self._groups = selection.groups_of([*defaults, *table.texts("dependency-groups")], defaults)
        self._extras = selection.extras_of(table.texts("extras"))
        self.packages = list(self._entries)
        self.python = table.text("requires-python")
        self.known_users: Mapping[str, Sequence[str]] = {}
        self.platforms = table.texts("environments")
        self.project = next((package for package in self.packages if package.source == "."), None)

    def select(self, worker: Worker) -> Selected:
        needed_by: dict[LockedPackage, list[str]] = {}
        listed = {package.name for package in self.packages}
        users = {
            name: [user for user in known if user in listed or user.startswith("-")]
            for name, known in self.known_users.items()
        }
        for package, entry in self._entries.items():
            chosen = {"extras": self._extras, "dependency_groups": self._groups}
            if package.source == "." or not marker_holds(entry.text("marker"), worker, self.origin, **chosen):
                continue
            needed_by[package] = users.setdefault(package.name, [])
            for dependency in entry.tables("dependencies"):
                users.setdefault(canonicalize_name(dependency.text("name")), []).append(package.name)
        return needed_by


def _package(entry: Section) -> LockedPackage:
    vcs, directory, archive = (entry.table(key) for key in ("vcs", "directory", "archive"))
    files = [_file(file) for key in ("wheels", "sdist", "archive") for file in entry.tables(key)]
    source = directory.text("path")
    if vcs:
        address = vcs.text("url") or vcs.text("path")
        source = checkout_url(address, vcs.text("commit-id"), vcs.text("subdirectory"), vcs.text("type"))
    elif archive:
        source = with_subdirectory(_file(archive).place, archive.text("subdirectory"))
    return LockedPackage(
        name=canonicalize_name(entry.text("name")),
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
    """What stands for the ``index``, which is optional: the folder of the files, unless they are PyPI's."""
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
