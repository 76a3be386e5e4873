"""An environment to install into: what it holds, and what is wrong with that."""

from __future__ import annotations

import collections
import contextlib
import os
import re
from pathlib import Path
from typing import Collection, Iterator, Mapping

from agent_torch.environment.claim import Claim, claimed
from agent_torch.environment.damage import is_edited, is_unfinished, lacks_files, lacks_last_files
from agent_torch.environment.distributions import Distribution, all_distributions, metadata_folders
from agent_torch.environment.interpreter import Interpreter, inspect_interpreter
from agent_torch.environment.removal import remove_distributions, remove_stashes
from agent_torch.facts.stack import in_stack
from agent_torch.model.errors import cannot_write
from agent_torch.model.findings import Report
from agent_torch.model.requires import Dependency
from agent_torch.model.versions import has_usual_suffix
from agent_torch.model.wheel import Installed

Packages = Mapping[str, Installed]

# An install sets the network's variables, and that is no reason to ask the interpreter again.
_LEFT_OUT = re.compile(r"PYTHONPATH|(PIP|UV|SSL)_.*|.*_(CA_BUNDLE|PROXY|proxy)")


def is_met(dependency: Dependency, installed: Packages) -> bool:
    """Whether the project is installed in a version that the dependency admits."""
    return dependency.name in installed and dependency.admits(installed[dependency.name].version)


def interpreter_at(python: str) -> Interpreter:
    """Inspect it without PYTHONPATH, as the agent's pip runs. No installer changes what lies there."""
    environ = {name: value for name, value in os.environ.items() if not _LEFT_OUT.fullmatch(name)}
    return inspect_interpreter(python, environ)


class Environment:
    """The packages that one Python has. Call ``read`` after a change.

    installed: what imports, without the damaged.
    inherited: the system's packages, even those that the environment's own hide.
    damaged: the projects that ``find_damage`` has found, for as long as they are not replaced.
    """

    def __init__(self, python: str) -> None:
        self.python = python
        self.damaged: set[str] = set()
        self.has_lost_packages = False
        self.read()

    @classmethod
    @contextlib.contextmanager
    def claimed(cls, python: str, report: Report) -> Iterator[tuple[Environment, Claim]]:
        """Wait for any other install, and clean up after one that was killed."""
        with claimed(interpreter_at(python).target, report) as claim:
            environment = cls(python)
            environment.repair(claim.since if claim.was_killed else None, report)
            claim.is_whole = True
            yield environment, claim

    def read(self) -> None:
        # An editable package may have added a folder to the path.
        self.interpreter = interpreter_at(self.python)
        self._found = list(all_distributions(self.interpreter))
        self._take_stock()

    def _take_stock(self) -> None:
        packages = [found.installed for found in reversed(self._found) if not found.is_stand_in]
        whole = [package for package in packages if package.inherited or package.name not in self.damaged]
        self.installed: Packages = {package.name: package for package in whole}
        self.inherited: Packages = {package.name: package for package in whole if package.inherited}

    def own(self, names: Collection[str]) -> list[Distribution]:
        """List the distributions of these projects that are the environment's to change."""
        return [found for found in self._own if found.installed.name in names and not found.is_stand_in]

    @property
    def _own(self) -> list[Distribution]:
        sites = (self.interpreter.target, Path(self.interpreter.platform_packages))
        writable = [site for site in sites if os.access(site, os.W_OK)]
        return [found for found in self._found if found.folder in writable]

    def find_damage(self, names: Collection[str] | None = None, *, counts_edits: bool = False) -> None:
        """Find the projects that are there twice or edited, and those of the stack that lack files."""
        own = self.own(self.installed if names is None else names)
        copies = collections.Counter(
            found.installed.name for found in own if found.info.suffix == ".dist-info"
        )
        self.damaged |= {name for name, count in copies.items() if count > 1}
        self.damaged |= {found.installed.name for found in own if self._is_damaged(found, counts_edits)}
        self._take_stock()

    def _is_damaged(self, found: Distribution, counts_edits: bool) -> bool:
        package = found.installed
        if package.receipt and counts_edits:
            return is_edited(found.info)
        # An image's torch is the image's business, and no index has a build of the user's own.
        is_replaceable = self.interpreter.is_virtual and has_usual_suffix(package.version)
        if not (is_replaceable and in_stack(package.name)):
            return False
        return lacks_last_files(found.info) or lacks_files(found.info)

    def repair(self, since: float | None, report: Report) -> None:
        """Remove what is half installed. ``since`` is when an install began that has failed, if one has."""
        site = self.interpreter.target
        if not os.access(site, os.W_OK):
            return
        halves = [info for info in metadata_folders(site) if is_unfinished(info, self.interpreter, since)]
        # They keep Poetry off the stack, and outlast an install that is killed.
        stand_ins = [found.info for found in self._own if found.is_stand_in and found.info not in halves]
        with self.changing():
            remove_distributions([*halves, *stand_ins], self.interpreter.prefix)
            if since is not None:
                remove_stashes(site, since)
        if halves:
            self.has_lost_packages = True
            names = ", ".join(info.stem.replace("-", " ", 1) for info in halves)
            report(f"removed what an install has left half done: {names}")
        if halves or stand_ins or since is not None:
            self.read()

    def remove(self, names: Collection[str]) -> None:
        """Delete the environment's own distributions of these projects."""
        infos = [found.info for found in self.own(names) if found.info.suffix == ".dist-info"]
        with self.changing():
            remove_distributions(infos, self.interpreter.prefix)
        self.has_lost_packages |= bool(infos)
        self.damaged.difference_update(names)
        self._found = [found for found in self._found if found.info not in infos]
        self._take_stock()

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """Turn a failure of the disk into an error that names it."""
        try:
            yield
        except OSError as error:
            raise cannot_write(error, self.interpreter.site_packages) from None
