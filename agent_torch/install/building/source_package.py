"""A line that is built from source: getting that source, and telling it from any other."""

from __future__ import annotations

import functools
import os
import re
import tempfile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from agent_torch.environment.interpreter import Interpreter
from agent_torch.environment.programs import run
from agent_torch.facts.source_builds import Recipe, project_in_repository, recipes
from agent_torch.facts.stack import CHOSEN
from agent_torch.inputs.locations import path_at
from agent_torch.install.building.side_installer import SideInstaller
from agent_torch.install.building.source_tree import SourceTree
from agent_torch.install.building.startup import first_on_path, hook_folder
from agent_torch.model.credentials import hide_credentials, without_secrets
from agent_torch.model.errors import InstallError
from agent_torch.model.line import Line, requirement_line

_SUBDIRECTORY = re.compile(r"[#&]subdirectory=([^&]*)")
_GIT_SECONDS = 60


def subdirectory_of(line: Line) -> str:
    found = _SUBDIRECTORY.search(line.url or "")
    return unquote(found[1]) if found else ""


def folder_of(line: Line, start: Path) -> Path | None:
    """The folder on this machine that a line names, if it does."""
    path = path_at(os.path.expandvars(line.url).partition("#")[0]) if line.url else None
    if path is None or not os.path.isdir(start / path):
        return None
    return Path(os.path.abspath(start / path / subdirectory_of(line)))


class SourcePackage:
    """A line and its source. That is fetched on demand, so a pin whose wheel is kept needs no network."""

    def __init__(self, line: Line, installer: SideInstaller, interpreter: Interpreter) -> None:
        self.line = line
        self.folder = folder_of(line, installer.installer.folder)
        self._installer, self._interpreter = installer, interpreter

    def __str__(self) -> str:
        return self.line.name or hide_credentials(self.line.url or "")

    @property
    def is_editable(self) -> bool:
        return self.folder is not None and bool(self.line.values("--editable"))

    @property
    def name(self) -> str | None:
        name = self.line.name or project_in_repository(self.line.url or "")
        name = name or (self.tree.field("name") if self.tree else None)
        return canonicalize_name(name) if name else None

    @property
    def version(self) -> Version | None:
        try:
            return self.line.pin or Version((self.tree and self.tree.field("version")) or "")
        except InvalidVersion:
            return None

    @property
    def recipe(self) -> Recipe | None:
        return recipes().get(self.name or "")

    @property
    def is_pure(self) -> bool:
        """Whether the facts say that this release has no compiled code."""
        facts = CHOSEN.get(self.name or "")
        if not (facts and facts.pure and self.version):
            return False
        return self.version in SpecifierSet(facts.pure)

    @functools.cached_property
    def tree(self) -> SourceTree | None:
        """Its source; None where the installer has a wheel for it. Raises InstallError.

        The installer fetches it, checks its hash and unpacks it, and is stopped at the start of the build.
        """
        if self.folder:
            return SourceTree(self.folder)
        installer, line = self._installer, self.line
        copy, subdirectory = Path(tempfile.mkdtemp(dir=installer.scratch), "source"), subdirectory_of(line)
        start = str(installer.installer.folder.absolute())
        hooks = hook_folder(installer.scratch, "capture", str(copy), start, subdirectory)
        if line.values("--editable"):
            line = Line(code=line.url or "", url=line.url)
        # A wheel in the installer's own cache may have been built for any torch.
        with first_on_path(hooks, self._interpreter):
            failure = installer.try_aside([line], "--no-deps", "--no-build-isolation", "--no-cache-dir")
        if copy.exists():
            return SourceTree(copy / subdirectory)
        if failure is not None:
            raise InstallError(f"cannot get the source of {self}:\n{failure}")
        return None

    @functools.cached_property
    def identity(self) -> list[str]:
        """All that tells this source from another, with the line's hashes and settings."""
        line = self.line
        options = sorted(option.text for option in line.options if option.name != "--editable")
        if not line.url:
            return [f"{line.name}=={self.version}", *options]
        if self._commit:
            return [self._commit, subdirectory_of(line), *options]
        if self.tree is None:
            return [without_secrets(line.url), *options]
        # What lies beside the subdirectory of an archive may be compiled too.
        depth = 0 if self.folder else len(Path(subdirectory_of(line)).parts)
        root = SourceTree(self.tree.folder.parents[depth - 1]) if depth else self.tree
        try:
            return [root.digest(), subdirectory_of(line), *options]
        except OSError as error:
            raise InstallError(f"cannot read {error.filename}: {error.strerror}") from None

    @property
    def origin(self) -> dict[str, Any] | None:
        """Its ``direct_url.json``, as an installer that had built it would write it. None for a release."""
        if not self.line.url:
            return None
        if self.folder:
            return {"url": self.folder.as_uri(), "dir_info": {"editable": True} if self.is_editable else {}}
        url = without_secrets(self.line.url).partition("#")[0]
        where = {"subdirectory": subdirectory} if (subdirectory := subdirectory_of(self.line)) else {}
        if self._commit:
            address = re.sub(r"(://[^/]*/[^@]*)@.*", r"\1", re.sub(r"^git\+", "", url))
            return {"url": address, "vcs_info": {"vcs": "git", "commit_id": self._commit}, **where}
        if path := path_at(url):
            url = Path(os.path.abspath(self._installer.installer.folder / path)).as_uri()
        return {"url": url, "archive_info": {}, **where}

    def pinned(self, version: Version) -> SourcePackage:
        """The same package, held to one of the releases that its line admits."""
        line = self.line
        pin = requirement_line(line.name or "", f"=={version}", extras=line.extras, options=line.options)
        return SourcePackage(pin, self._installer, self._interpreter)

    @functools.cached_property
    def _commit(self) -> str | None:
        if not ((self.line.url or "").startswith(("git+", "git:")) and self.tree):
            return None
        outcome = run(["git", "-C", str(self.tree.folder), "rev-parse", "HEAD"], None, _GIT_SECONDS)
        if outcome.status != 0:
            raise InstallError(f"cannot tell the commit of {self}: git {outcome.failure}")
        return outcome.stdout.strip()
