"""Where a ``pyproject.toml`` takes its packages from: its indexes, and the members of its workspace."""

from __future__ import annotations

import glob
import os
import re
from pathlib import Path
from typing import Iterator, NamedTuple

from agent_torch.facts.stack import in_stack
from agent_torch.model.errors import InputError
from agent_torch.model.line import Line, Option, option_line
from agent_torch.record.project_lines import index_address
from agent_torch.record.sections import Section, project_beside


class Workspace(NamedTuple):
    """``settings`` is the ``tool.uv`` of its root. A project that is in none is its own root."""

    settings: Section
    folder: Path | None

    @classmethod
    def around(cls, project: Section, folder: Path | None) -> Workspace:
        own = cls(project.table("tool", "uv"), folder)
        if folder is None or "workspace" in own.settings:
            return own
        here = Path(os.path.abspath(folder))
        # As in uv, the nearest project above decides.
        root = next((path for path in here.parents if os.path.isfile(path / "pyproject.toml")), None)
        try:
            above = cls(project_beside(root).table("tool", "uv"), root)
            return above if here in above._folders("members") - above._folders("exclude") else own
        except InputError:
            return own

    def member(self, name: str) -> str:
        """Find the folder of one of its projects."""
        for folder in (self.folder or Path(), *sorted(self._folders("members"))):
            if project_beside(folder).table("project").name == name:
                return os.path.abspath(folder)
        raise InputError(
            f"{self.settings.origin}: no member of its workspace is {name}",
            "give the workspace's uv.lock instead",
        )

    def _folders(self, key: str) -> set[Path]:
        root = glob.escape(os.path.abspath(self.folder or ""))
        patterns = self.settings.table("workspace").texts(key)
        inside = (pattern for pattern in patterns if re.fullmatch(r"(\./)?[\w*][\w./*-]*", pattern))
        return {Path(found) for pattern in inside for found in glob.glob(os.path.join(root, pattern))}


class _Index(NamedTuple):
    """``rank`` is in Poetry's words: default, primary, supplemental or explicit. A flat one is one page."""

    name: str
    url: str
    rank: str
    is_flat: bool = False


class ProjectIndexes:
    """The indexes of uv and of Poetry, in the order in which they are searched."""

    def __init__(self, project: Section, folder: Path | None, workspace: Workspace) -> None:
        self._origin = project.origin
        self._indexes = [
            *_of_uv(project.table("tool", "uv"), folder),
            *_of_uv(workspace.settings, workspace.folder),
            *_of_poetry(project.table("tool", "poetry")),
        ]

    @property
    def first(self) -> tuple[str, ...]:
        """Those that come before PyPI."""
        return tuple(dict.fromkeys(index.url for index in self._ranked("primary") if not index.is_flat))

    @property
    def flat(self) -> tuple[str, ...]:
        return tuple(index.url for index in self._indexes if index.is_flat)

    def option_lines(self) -> Iterator[Line]:
        """Yield pip's options for those that any package may come from."""
        for index in self._ranked("default")[:1]:
            yield option_line(Option("--find-links" if index.is_flat else "--index-url", index.url))
            if index.is_flat:
                yield option_line(Option("--no-index", "", "--no-index"))
        for index in (*self._ranked("primary"), *self._ranked("supplemental")):
            yield option_line(Option("--find-links" if index.is_flat else "--extra-index-url", index.url))

    def assigned(self, package: str, name: str) -> str:
        """Find the index that a package is assigned to by name; nothing for PyPI."""
        if not name:
            return ""
        index = next((index for index in self._indexes if index.name.lower() == name.lower()), None)
        # Projects spell PyPI out to have its torch on a Mac, and Poetry knows it by this name alone.
        if name.lower() == "pypi" and (index is None or in_stack(package)):
            return ""
        if index is None:
            raise InputError(
                f"{self._origin} takes {package} from the index `{name[:80]}`, and does not declare that",
                "add it under [[tool.uv.index]] or [[tool.poetry.source]]",
            )
        return index.url

    def _ranked(self, rank: str) -> list[_Index]:
        return [index for index in self._indexes if index.rank == rank and index.url]


def _of_uv(settings: Section, folder: Path | None) -> Iterator[_Index]:
    for table in settings.tables("index"):
        rank = next((key for key in ("explicit", "default") if table.flag(key)), "primary")
        is_flat = table.text("format") == "flat"
        yield _index(table.text("name"), table.text("url"), rank, folder, is_flat=is_flat)
    for key, rank in (("extra-index-url", "primary"), ("index-url", "default"), ("find-links", "primary")):
        for url in settings.texts(key):
            yield _index("", url, rank, folder, is_flat=key == "find-links")


def _index(name: str, place: str, rank: str, folder: Path | None, *, is_flat: bool) -> _Index:
    url = index_address(place, folder)
    # A page's links are relative to its address, so its last slash counts.
    if is_flat and place.endswith("/"):
        url += "/"
    return _Index(name, url, rank, is_flat)


def _of_poetry(settings: Section) -> Iterator[_Index]:
    for table in settings.tables("source"):
        # Before Poetry 1.5, the rank was a flag.
        flagged = next((key for key in ("default", "secondary") if table.flag(key)), "primary")
        rank = (table.text("priority") or flagged).replace("secondary", "supplemental")
        yield _Index(table.text("name"), index_address(table.text("url"), None), rank)
