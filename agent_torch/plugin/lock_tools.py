"""uv and Poetry as the agent runs them, and how each is kept from installing a locked package."""

from __future__ import annotations

import argparse
import json
import os
import tempfile
from pathlib import Path
from typing import Any, Callable, Collection, Protocol, Sequence

from packaging.utils import canonicalize_name
from packaging.version import Version

from agent_torch.environment.site import Environment
from agent_torch.model.errors import InputError
from agent_torch.model.files import read_text
from agent_torch.model.line import Record
from agent_torch.model.stand_in import StandIn
from agent_torch.model.worker import Worker
from agent_torch.plugin.log import say
from agent_torch.plugin.task import Task, python_in_venv
from agent_torch.record.formats import read_file
from agent_torch.record.lock_files import LockedPackage, LockFile, Selection
from agent_torch.record.pylock import PyLock
from agent_torch.record.sections import parse_toml
from agent_torch.record.uv_lock import UvLock

_UV_OPTIONS = ("--package", "--extra", "--no-extra", "--group", "--no-group", "--only-group")
_UV_SWITCHES = (
    "--all-packages",
    "--all-extras",
    "--all-groups",
    "--no-default-groups",
    "--dev",
    "--no-dev",
    "--only-dev",
)


class Run(Protocol):
    def __call__(self, *arguments: str, quietly: bool = False) -> Any:
        """Run the tool as the agent does. ``quietly`` returns its output instead of showing it."""


class LockTool:
    """One ``uv sync`` or ``poetry install`` that the agent is about to run.

    arguments: those of that command. The agent adds the operator's from ``config_key``.
    """

    name: str
    lock_name: str
    config_key: str

    def __init__(self, run: Run, arguments: Sequence[str], folder: Path, task: Task) -> None:
        self._run, self._arguments, self._folder, self._task = run, arguments, folder, task
        self._flags = list(map(str, task.config(f"package_manager.{self.config_key}") or ()))

    def read_lock_file(self) -> LockFile:
        """Read the lock file, which the tool writes first if the project has none."""
        if not (self._folder / self.lock_name).exists():
            self._lock()
        lock = self._selected()
        if not isinstance(lock, LockFile):
            raise InputError(f"{self._folder / self.lock_name} is not a lock file")
        return lock

    def install(self) -> Any:
        """Run the agent's own command."""
        return self._run(*self._arguments)

    def create_environment(self, lock: LockFile) -> str:
        """Have the tool make its environment, with nothing in it. Returns its interpreter."""
        raise NotImplementedError

    def install_around(
        self,
        python: str,
        worker: Worker,
        packages: Collection[LockedPackage],
        ours: set[str],
        install: Callable[[], None],
    ) -> None:
        """Install the lock's packages but for ``ours``, and have ``install`` bring what replaces those."""
        raise NotImplementedError

    def _lock(self) -> None:
        self._run("lock")

    def _selected(self) -> Record:
        """Read the part of the lock that the operator's flags select. The project itself is left out."""
        raise NotImplementedError


class UvSync(LockTool):
    name, lock_name, config_key = "uv", "uv.lock", "uv_sync_extra_args"

    def create_environment(self, lock: LockFile) -> str:
        self._sync_without({package.name for package in lock.packages})
        return python_in_venv(self._folder / ".venv")

    def install_around(
        self,
        python: str,
        worker: Worker,
        packages: Collection[LockedPackage],
        ours: set[str],
        install: Callable[[], None],
    ) -> None:
        # What must be built comes last, as the project may build it against the installed torch.
        unbuilt = {package.name for package in packages if not package.wheel_for(worker)}
        self._sync_without(ours | unbuilt, "--no-install-project")
        install()
        self._sync_without(ours, "--inexact")
        # `uv run` would bring the locked build back before it starts the task.
        os.environ["UV_NO_SYNC"] = "1"

    def _lock(self) -> None:
        self._run("lock", *(f"--extra-index-url={url}" for url in self._task.settings.extra_index_url))

    def _selected(self) -> Record:
        lock = read_file(self._folder / self.lock_name, selection=Selection(project=False))
        flags = uv_selection_flags(self._flags)
        if not (flags and isinstance(lock, UvLock)):
            return lock
        exported = self._exported(flags)
        exported.known_users = lock.users()
        return exported

    def _exported(self, selecting: Sequence[str]) -> PyLock:
        """Ask uv what its flags select."""
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "pylock.toml")
            flags = ["--frozen", "--quiet", "--format=pylock.toml", f"--output-file={path}"]
            self._run("export", *flags, *selecting, quietly=True)
            return PyLock(parse_toml(read_text(path), self.lock_name), self._folder, Selection(project=False))

    def _sync_without(self, names: Collection[str], *flags: str) -> None:
        # uv takes no flag twice.
        added = [flag for flag in flags if flag not in self._flags]
        self._run(*self._arguments, *added, *(f"--no-install-package={name}" for name in sorted(names)))


class PoetryInstall(LockTool):
    name, lock_name, config_key = "poetry", "poetry.lock", "poetry_install_extra_args"

    def create_environment(self, lock: LockFile) -> str:
        output = self._run("run", "python", "-c", "import sys; print(sys.executable)", quietly=True)
        return str(output).strip().rpartition("\n")[2]

    def install_around(
        self,
        python: str,
        worker: Worker,
        packages: Collection[LockedPackage],
        ours: set[str],
        install: Callable[[], None],
    ) -> None:
        # Poetry has no option to leave a package out, but it passes over one that seems installed.
        environment = Environment(python)
        absent = ours.difference(environment.installed)
        try:
            for package in (package for package in packages if package.name in absent):
                _place_stand_in(package, environment.interpreter.target)
            self.install()
        finally:
            Environment(python).repair(None, say)
        install()

    def _selected(self) -> Record:
        # Poetry exports only with a plugin.
        return read_file(self._folder / self.lock_name, selection=selection_from(self._flags))


def uv_selection_flags(flags: Sequence[str]) -> list[str]:
    """Return those of ``uv sync``'s flags that choose packages. ``uv export`` refuses the others."""
    words, found = iter(flags), []
    for word in words:
        if word in _UV_SWITCHES or word.startswith(tuple(f"{option}=" for option in _UV_OPTIONS)):
            found.append(word)
        elif word in _UV_OPTIONS:
            found += [word, next(words, "")]
    return found


def selection_from(flags: Sequence[str]) -> Selection:
    """Read the flags with which Poetry chooses extras and groups."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    lists = {
        "extras": ["--extras", "-E"],
        "groups": ["--with"],
        "only": ["--only"],
        "without": ["--without"],
    }
    for field, names in lists.items():
        parser.add_argument(*names, dest=field, action="extend", nargs="*", default=[])
    found = vars(parser.parse_known_args(flags)[0])

    def names_in(*fields: str) -> frozenset[str]:
        words = " ".join(value for field in fields for value in found[field]).replace(",", " ").split()
        return frozenset(map(canonicalize_name, words))

    return Selection(
        extras=names_in("extras"),
        groups=names_in("groups", "only"),
        without_groups=names_in("without").union(["dev"] * ("--no-dev" in flags)),
        all_extras="--all-extras" in flags,
        all_groups="--all-groups" in flags,
        default_groups=not found["only"],
        project=False,
    )


def _place_stand_in(package: LockedPackage, site: Path) -> None:
    stand_in = StandIn(package.name, Version(package.version))
    stand_in.unpack(site)
    if "://" in package.source and not package.source.startswith("git+"):
        origin = json.dumps({"url": package.source, "archive_info": {}})
        (site / f"{stand_in.stem}.dist-info" / "direct_url.json").write_text(origin, encoding="utf-8")
