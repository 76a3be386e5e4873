"""An environment that is being built: what it holds, and the changes that we make without an installer."""

from __future__ import annotations

import collections
import contextlib
import os
import re
import shutil
from pathlib import Path
from typing import Collection, Iterator, Mapping, Sequence

from agent_torch.environment import parking
from agent_torch.environment.claim import Claim, claimed
from agent_torch.environment.damage import lacks_files, lacks_receipt
from agent_torch.environment.direct_urls import remove_secrets
from agent_torch.environment.distributions import (
    Distribution,
    all_distributions,
    metadata_folders,
    read_distribution,
)
from agent_torch.environment.interpreter import Interpreter, inspect_interpreter
from agent_torch.environment.links import is_edited, link_of
from agent_torch.environment.recovery import remove_debris
from agent_torch.facts.stack import in_stack
from agent_torch.model.credentials import without_secrets
from agent_torch.model.errors import InstallError, cannot_write
from agent_torch.model.findings import Report
from agent_torch.model.versions import has_usual_suffix
from agent_torch.model.wheel import Installed

Packages = Mapping[str, Installed]

# An install sets the network's variables, and that is no reason to ask the interpreter again.
_LEFT_OUT = re.compile(r"PYTHONPATH|(PIP|UV|SSL)_.*|.*_(CA_BUNDLE|PROXY|proxy)")


def interpreter_at(python: str) -> Interpreter:
    """Inspect it without PYTHONPATH, as the agent's pip runs. No installer changes what lies there."""
    environ = {name: value for name, value in os.environ.items() if not _LEFT_OUT.fullmatch(name)}
    return inspect_interpreter(python, environ)


class Environment:
    """It is read once, and again after each ``restore``.

    damaged: with ``checks_files``, the projects that are there twice, and those of the stack that lack files.
        They do not count as installed, and are parked whenever anything is, so that an installer brings them.
    """

    def __init__(self, python: str, *, checks_files: bool = False) -> None:
        self.python = python
        self._checks_files = checks_files
        self._sound: set[Installed] = set()
        self._read()

    @classmethod
    @contextlib.contextmanager
    def claimed(cls, python: str, report: Report) -> Iterator[tuple[Environment, Claim]]:
        """Wait for any other install, and clean up after one that was killed."""
        with claimed(interpreter_at(python).target, report) as claim:
            environment = cls(python, checks_files=True)
            environment.recover(claim.since if claim.was_killed else None, report)
            claim.is_whole = True
            yield environment, claim

    def _read(self) -> None:
        # An editable package may have added a folder to the path.
        self.interpreter = interpreter_at(self.python)
        self._found = list(all_distributions(self.interpreter))
        self._take_stock()

    def _take_stock(self) -> None:
        real = [each for each in reversed(self._found) if not each.is_stand_in]
        self.damaged = self._damaged(real) if self._checks_files else set()
        whole = [
            each.installed
            for each in real
            if each.installed.inherited or each.installed.name not in self.damaged
        ]
        self.installed: Packages = {package.name: package for package in whole}
        # The system's packages, even those that the environment's own hide.
        self.inherited: Packages = {package.name: package for package in whole if package.inherited}

    def _damaged(self, real: Sequence[Distribution]) -> set[str]:
        site = self.interpreter.target
        own = [each for each in real if each.folder == site and os.access(site, os.W_OK)]
        copies = collections.Counter(each.installed.name for each in own if each.info.suffix == ".dist-info")
        names = {name for name in copies if copies[name] > 1}
        # An image's torch is the image's business, and no index has a build of the user's own.
        for each in own if self.interpreter.is_virtual else ():
            package = each.installed
            if package not in self._sound and in_stack(package.name) and has_usual_suffix(package.version):
                if lacks_receipt(each.info) or lacks_files(each.info):
                    names.add(package.name)
                else:
                    self._sound.add(package)
        return names

    def recover(self, since: float | None, report: Report) -> None:
        """Remove what is half installed, and restore the rest.

        since: when an install began that has failed, if one is known to have.
        """
        with self._changing():
            removed = remove_debris(self.interpreter, since)
        if removed:
            report(f"removed what an install has left half done: {', '.join(removed)}")
        is_stale = bool(removed or since is not None or parking.parked_in(self.interpreter.path))
        if is_stale:
            self._sound.clear()
        if is_stale or any(each.is_stand_in or _has_secret(each) for each in self._found):
            self.restore()

    def remove_edited(self, report: Report) -> None:
        """Remove each package from the store whose files have changed, so that it is linked afresh."""
        edited = [
            each.info for each in self.own(self.installed) if link_of(each.info) and is_edited(each.info)
        ]
        if edited:
            report(f"removing what an earlier task has changed: {', '.join(info.stem for info in edited)}")
            with self._changing():
                others = [each.info for each in self._found if each.info not in edited]
                parking.discard(edited, others, self.interpreter.prefix)
            self._sound.clear()
            self._read()

    def own(self, names: Collection[str]) -> list[Distribution]:
        """The distributions of these projects that are the environment's to change."""
        named = [each for each in self._found if each.installed.name in names and not each.is_stand_in]
        return [each for each in named if not each.installed.inherited and os.access(each.folder, os.W_OK)]

    def park(self, names: Collection[str], *, back_up: bool = False) -> None:
        """Hide these projects from the installer until ``restore``. ``back_up`` if it may overwrite them."""
        with self._changing():
            distributions = self.own({*names, *self.damaged})
            self._found = [each for each in self._found if each not in distributions]
            for distribution in distributions:
                if back_up and (link := parking.link_in(distribution.info)):
                    raise InstallError(
                        f"{link} is a link, so the installer would write over {os.path.realpath(link)}",
                        f"remove the links of {distribution.installed.name}, and run again",
                    )
                parked = parking.park(distribution.info)
                if back_up and (parked / "RECORD").exists():
                    parking.back_up(parked)

    def place(self, files: Mapping[str, str]) -> None:
        """Install a stand-in's files. Where we may not write, an installer cannot remove anything either."""
        site = Path(self.interpreter.site_packages)
        with self._changing():
            for name, text in files.items() if os.access(site, os.W_OK) else ():
                (site / name).parent.mkdir(exist_ok=True)
                (site / name).write_text(text, encoding="utf-8")

    def remove_stand_ins(self) -> set[str]:
        """Returns their names."""
        self.interpreter = interpreter_at(self.python)
        found = list(all_distributions(self.interpreter))
        stand_ins = [each for each in found if each.is_stand_in and not each.installed.inherited]
        with self._changing():
            for stand_in in stand_ins:
                shutil.rmtree(stand_in.info)
        self._found = [each for each in found if not each.is_stand_in]
        return {each.installed.name for each in stand_ins}

    def restore(self, discarded: Collection[str] = ()) -> set[str]:
        """Tidy up after an installer, and return the names of the stand-ins that it had.

        What is parked comes back, unless it was replaced or is ``discarded``. No URL keeps a secret.
        """
        stood_in = self.remove_stand_ins()
        own = [each for each in self._found if not each.installed.inherited]
        replaced = {*discarded, *(each.installed.name for each in own)}
        parked, secretive = parking.parked_in(self.interpreter.path), list(filter(_has_secret, own))
        gone = []
        with self._changing():
            for info in parked:
                distribution = read_distribution(info)
                if distribution is None or distribution.installed.name in replaced:
                    gone.append(info)
                else:
                    parking.unpark(info)
            remaining = (info for folder in self.interpreter.path for info in metadata_folders(folder))
            parking.discard(gone, remaining, self.interpreter.prefix)
            for each in secretive:
                remove_secrets(each.info)
        if parked or secretive:
            self._read()
        else:
            self._take_stock()
        return stood_in

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise cannot_write(error, self.interpreter.site_packages) from None


def _has_secret(distribution: Distribution) -> bool:
    url = distribution.installed.url or ""
    return without_secrets(url) != url and os.access(distribution.info, os.W_OK)
