"""``pylock.toml`` (PEP 751): a flat list of packages, each with its marker."""

from __future__ import annotations

from pathlib import Path
from typing import Sequence

from packaging.utils import canonicalize_name

from agent_torch.inputs.lock_files import (
    LockedFile,
    LockedPackage,
    LockFile,
    Selected,
    Selection,
    marker_holds,
)
from agent_torch.inputs.project_lines import checkout_url, torch_index_backend, with_subdirectory
from agent_torch.inputs.sections import Section
from agent_torch.model.worker import Worker


class PyLock(LockFile):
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
        self.platforms = table.texts("environments")

    def select(self, worker: Worker) -> Selected:
        needed_by: dict[LockedPackage, list[str]] = {}
        users: dict[str, list[str]] = {}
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
    files = [_file(each) for key in ("wheels", "sdist", "archive") for each in entry.tables(key)]
    source = directory.text("path")
    if vcs:
        address = vcs.text("url") or vcs.text("path")
        source = checkout_url(address, vcs.text("commit-id"), vcs.text("subdirectory"), vcs.text("type"))
    elif archive:
        source = with_subdirectory(_file(archive).place, archive.text("subdirectory"))
    return LockedPackage(
        name=canonicalize_name(entry.text("name")),
        version=entry.text("version"),
        index=entry.text("index").rstrip("/") or _torch_folder(files),
        source=source,
        editable=directory.flag("editable"),
        files=files,
    )


def _file(entry: Section) -> LockedFile:
    return LockedFile.of(entry.text("url") or entry.text("path"), entry.table("hashes").text("sha256"))


def _torch_folder(files: Sequence[LockedFile]) -> str:
    """pip writes no ``index``, but a file's folder on the PyTorch index tells it too."""
    folders = (file.place.rpartition("/")[0] for file in files)
    return next(filter(torch_index_backend, folders), "")
