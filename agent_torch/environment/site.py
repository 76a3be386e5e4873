"""An environment that is being built: what it holds, and the changes that we make without an installer."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path
from typing import Collection, Iterator, Mapping

from agent_torch.environment import parking
from agent_torch.environment.distributions import (
    Distribution,
    all_distributions,
    metadata_folders,
    read_distribution,
)
from agent_torch.environment.interpreter import Interpreter, inspect_interpreter
from agent_torch.model.errors import InstallError
from agent_torch.model.wheel import Installed

Packages = Mapping[str, Installed]


def interpreter_at(python: str) -> Interpreter:
    """Inspect it without PYTHONPATH, as the agent's pip runs. No installer changes what lies there."""
    environ = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return inspect_interpreter(python, environ)


class Environment:
    """It is read once, and again after each ``restore``."""

    def __init__(self, python: str) -> None:
        self.python = python
        self._read()

    def _read(self) -> None:
        # An editable package may have added a folder to the path.
        self.interpreter = interpreter_at(self.python)
        self._found = list(all_distributions(self.interpreter))
        real = [each.installed for each in reversed(self._found) if not each.is_stand_in]
        self.installed: Packages = {package.name: package for package in real}
        # The system's packages, even those that the environment's own hide.
        self.inherited: Packages = {package.name: package for package in real if package.inherited}

    def own(self, names: Collection[str]) -> list[Distribution]:
        """The distributions of these projects that are the environment's to change."""
        named = [each for each in self._found if each.installed.name in names and not each.is_stand_in]
        return [each for each in named if not each.installed.inherited and os.access(each.folder, os.W_OK)]

    def park(self, names: Collection[str]) -> None:
        """Hide these projects from the installer until ``restore``."""
        with self._changing():
            for distribution in self.own(names):
                parking.park(distribution)

    def place(self, files: Mapping[str, str]) -> None:
        """Install a stand-in's files. Where we may not write, an installer cannot remove anything either."""
        site = Path(self.interpreter.site_packages)
        with self._changing():
            for name, text in files.items() if os.access(site, os.W_OK) else ():
                (site / name).parent.mkdir(exist_ok=True)
                (site / name).write_text(text, encoding="utf-8")

    def restore(self, discarded: Collection[str] = ()) -> set[str]:
        """Bring back what is parked and was not replaced. Remove every stand-in, and return their names."""
        self._read()
        own = [each for each in self._found if not each.installed.inherited]
        stand_ins, real = (
            [each for each in own if each.is_stand_in],
            [each for each in own if not each.is_stand_in],
        )
        parked = parking.parked_in(self.interpreter.path)
        replaced = {*discarded, *(each.installed.name for each in real)}
        gone = []
        with self._changing():
            for stand_in in stand_ins:
                shutil.rmtree(stand_in.info)
            for info in parked:
                distribution = read_distribution(info)
                if distribution is None or distribution.installed.name in replaced:
                    gone.append(info)
                else:
                    parking.unpark(info)
            remaining = (info for folder in self.interpreter.path for info in metadata_folders(folder))
            parking.discard(gone, remaining, self.interpreter.prefix)
        if stand_ins or parked:
            self._read()
        return {each.installed.name for each in stand_ins}

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            where = error.filename or self.interpreter.site_packages
            raise InstallError(
                f"cannot change {where}: {error.strerror}", "mend that, and run again"
            ) from None
