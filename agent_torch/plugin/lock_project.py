"""A repository's uv or Poetry project. Its tool installs it, but for a locked torch that does not suit."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any, Callable, Collection, ContextManager, Iterator, Sequence

import attrs
from packaging.utils import canonicalize_name
from packaging.version import Version

from agent_torch.compat.hardware import why_unfit
from agent_torch.environment.installer import installer_for
from agent_torch.environment.interpreter import python_in_venv
from agent_torch.environment.site import Environment
from agent_torch.facts.dependencies import build_requires
from agent_torch.facts.releases import nearest_release
from agent_torch.facts.stack import PROJECTS, XLA, library_kind
from agent_torch.install.steps import Install
from agent_torch.lock.includes import with_constraints
from agent_torch.model.choice import Build, Source
from agent_torch.model.entry import Action, Entry, Step
from agent_torch.model.errors import InputError, NoBuildError
from agent_torch.model.files import read_text
from agent_torch.model.findings import Code
from agent_torch.model.line import Document, Option, Record, option_line
from agent_torch.model.requires import read_dependencies
from agent_torch.model.settings import Settings
from agent_torch.model.stand_in import StandIn
from agent_torch.model.worker import Worker
from agent_torch.plan import Plan, pipeline, summary
from agent_torch.plugin.log import explained, past_the_agent, say
from agent_torch.plugin.refusals import yield_to_a_better_worker
from agent_torch.plugin.task import Task, on_python
from agent_torch.record.bindings import with_known_sources
from agent_torch.record.formats import read_file
from agent_torch.record.lock_files import LockedPackage, LockFile, Selection
from agent_torch.record.pylock import PyLock
from agent_torch.record.requirements import request_from
from agent_torch.record.sections import parse_toml
from agent_torch.record.uv_lock import UvLock

_COMPILED = {name for row in PROJECTS if row.kind in ("extension", "framework") for name in row.names}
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


class LockTool:
    """One ``uv sync`` or ``poetry install`` that the agent is about to run.

    run: runs the tool as the agent does. With ``quietly`` it returns the output instead of showing it.
    arguments: those of that command. The agent adds the operator's from ``config_key``.
    """

    name: str
    config_key: str

    def __init__(self, run: Callable[..., Any], arguments: Sequence[str], folder: Path, task: Task) -> None:
        self._run, self._arguments, self._folder, self._task = run, arguments, folder, task
        self._lock_path = folder / f"{self.name}.lock"
        self._flags = list(map(str, task.config(f"package_manager.{self.config_key}", ())))

    @past_the_agent()
    def install(self) -> Any:
        """Run in the place of the agent's command. The tool's own failures reach the agent as they are."""
        task = self._task
        yield_to_a_better_worker(task)
        try:
            lock = self._read_lock_file()
        except (InputError, subprocess.CalledProcessError) as error:
            return self._install_unread(error)
        if not any(package.name == "torch" for package in lock.packages):
            return self._run(*self._arguments)

        python = self._create_environment(lock)
        with explained():
            worker = on_python(task.machine, python)
        try:
            # The tool locks again where its file was out of date.
            lock = self._read_lock_file()
            document = _unhashed(lock.for_worker(worker), task.settings)
        except (InputError, subprocess.CalledProcessError) as error:
            return self._install_unread(error)
        plan = _replacement(document, worker, task)
        if plan is None:
            return self._run(*self._arguments)

        yield_to_a_better_worker(task, plan)
        ours = {entry.name for entry in plan.entries if entry.name and not _is_untouched(entry)}
        with self._leaving_out(ours, lock, python, worker):
            _install_ours(plan, ours, python, task)
        task.project_python, task.asked = python, [line for line in document.flattened() if line.installs]
        return None

    def _install_unread(self, error: Exception) -> Any:
        """Let the tool install a lock that we cannot read. Its torch is judged afterwards."""
        say(Code.LINE_UNCHECKED.note(f"the project's torch is left to {self.name}: {error}"))
        return self._run(*self._arguments)

    def _read_lock_file(self) -> LockFile:
        """Read the lock file, which the tool writes first if the project has none."""
        if not self._lock_path.exists():
            self._lock()
        lock = self._selected()
        if not isinstance(lock, LockFile):
            raise InputError(f"{self._lock_path} is not a lock file")
        return lock

    def _lock(self) -> None:
        self._run("lock")

    def _selected(self) -> Record:
        """Read the part of the lock that the operator's flags select. The project itself is left out."""
        raise NotImplementedError

    def _create_environment(self, lock: LockFile) -> str:
        """Have the tool make its environment, with nothing in it. Returns its interpreter."""
        raise NotImplementedError

    def _leaving_out(
        self, ours: set[str], lock: LockFile, python: str, worker: Worker
    ) -> ContextManager[None]:
        """Install the lock's packages but for ``ours``, around a block that brings what replaces those."""
        raise NotImplementedError


class UvSync(LockTool):
    name, config_key = "uv", "uv_sync_extra_args"

    def _lock(self) -> None:
        self._run("lock", *(f"--extra-index-url={url}" for url in self._task.settings.extra_index_url))

    def _selected(self) -> Record:
        lock = read_file(self._lock_path, selection=Selection(project=False))
        selecting = _uv_selection_flags(self._flags)
        if not (selecting and isinstance(lock, UvLock)):
            return lock
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "pylock.toml")
            flags = ["--frozen", "--quiet", "--format=pylock.toml", f"--output-file={path}"]
            self._run("export", *flags, *selecting, quietly=True)
            exported = PyLock(parse_toml(read_text(path), "uv.lock"), self._folder, Selection(project=False))
        exported.known_users = lock.users()
        return exported

    def _create_environment(self, lock: LockFile) -> str:
        self._sync_without({package.name for package in lock.packages})
        return python_in_venv(self._folder / ".venv")

    @contextlib.contextmanager
    def _leaving_out(self, ours: set[str], lock: LockFile, python: str, worker: Worker) -> Iterator[None]:
        # What must be built comes last, as the project may build it against the installed torch.
        unbuilt = {package.name for package in lock.select(worker) if not package.wheel_for(worker)}
        self._sync_without(ours | unbuilt, "--no-install-project")
        yield
        self._sync_without(ours, "--inexact")
        # `uv run` would bring the locked build back before it starts the task.
        os.environ["UV_NO_SYNC"] = "1"

    def _sync_without(self, names: Collection[str], *flags: str) -> None:
        # uv takes no flag twice.
        added = [flag for flag in flags if flag not in self._flags]
        self._run(*self._arguments, *added, *(f"--no-install-package={name}" for name in sorted(names)))


class PoetryInstall(LockTool):
    name, config_key = "poetry", "poetry_install_extra_args"

    def _selected(self) -> Record:
        # Poetry exports only with a plugin.
        return read_file(self._lock_path, selection=_poetry_selection(self._flags))

    def _create_environment(self, lock: LockFile) -> str:
        output = self._run("run", "python", "-c", "import sys; print(sys.executable)", quietly=True)
        return str(output).strip().rpartition("\n")[2]

    @contextlib.contextmanager
    def _leaving_out(self, ours: set[str], lock: LockFile, python: str, worker: Worker) -> Iterator[None]:
        # Poetry has no option to leave a package out, but it passes over one that seems installed.
        environment = Environment(python)
        absent = ours.difference(environment.installed)
        try:
            for package in lock.select(worker):
                if package.name in absent:
                    _place_stand_in(package, environment.interpreter.target)
            self._run(*self._arguments)
        finally:
            Environment(python).repair(None, say)
        yield


def _uv_selection_flags(flags: Sequence[str]) -> list[str]:
    """Return those of ``uv sync``'s flags that choose packages. ``uv export`` refuses the others."""
    words, found = iter(flags), []
    for word in words:
        if word in _UV_OPTIONS:
            found += [word, next(words, "")]
        elif word in _UV_SWITCHES or word.partition("=")[0] in _UV_OPTIONS:
            found.append(word)
    return found


def _poetry_selection(flags: Sequence[str]) -> Selection:
    """Read the flags with which Poetry chooses extras and groups."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for spellings in (["--extras", "-E"], ["--with"], ["--only"], ["--without"]):
        parser.add_argument(*spellings, action="extend", nargs="*", default=[])
    found = vars(parser.parse_known_args(flags)[0])

    def names_in(*fields: str) -> frozenset[str]:
        words = " ".join(value for field in fields for value in found[field]).replace(",", " ").split()
        return frozenset(map(canonicalize_name, words))

    return Selection(
        extras=names_in("extras"),
        groups=names_in("with", "only"),
        without_groups=names_in("without").union(["dev"] if "--no-dev" in flags else []),
        all_extras="--all-extras" in flags,
        all_groups="--all-groups" in flags,
        default_groups=not found["only"],
        project=False,
    )


def _is_untouched(entry: Entry) -> bool:
    return entry.action is Action.KEPT and entry.stage is Step.LIST


def _place_stand_in(package: LockedPackage, site: Path) -> None:
    stand_in = StandIn(package.name, Version(package.version))
    stand_in.unpack(site)
    if "://" in package.source and not package.source.startswith("git+"):
        origin = json.dumps({"url": package.source, "archive_info": {}})
        (site / f"{stand_in.stem}.dist-info" / "direct_url.json").write_text(origin, encoding="utf-8")


@explained()
def _replacement(document: Document, worker: Worker, task: Task) -> Plan | None:
    """Plan what takes the locked torch's place. None if that suits, or is the best for this CPU."""
    settings = task.settings
    reason = _why_unsuitable(document, worker, settings)
    if reason is None:
        _refuse_what_cannot_work(document, worker, settings)
        return None
    say(f"the locked torch is not for this worker: {reason}")
    try:
        return pipeline.predict(document, worker, settings)
    except NoBuildError as refusal:
        any_build_serves = worker.accelerator == "cpu" and not settings.backend
        if not any_build_serves or refusal.causes == ("line",):
            raise
        task.report(Code.INDEX_FALLBACK.note(f"keeping the locked build: {refusal.message}"))
        return None


@explained()
def _install_ours(plan: Plan, ours: set[str], python: str, task: Task) -> None:
    """Install the stack beside the tool's packages, which the lock's other pins hold where they are."""
    lines = []
    for line in plan.document.flattened():
        if line.name in ours or line.is_options:
            lines.append(line)
        elif line.allowed:
            lines.append(attrs.evolve(line, constraint=True, index=""))
    document = with_constraints(
        attrs.evolve(plan.document, lines=tuple(line for line in lines if not line.constraint)),
        [line for line in lines if line.constraint],
    )
    with Install(installer_for(python), plan.worker, task.settings, say, environ=task.environ) as install:
        lock = install.lock(document, keep={})
        say("\n".join(summary(lock.plan)))
        task.findings += install.apply(lock).findings


def _unhashed(document: Document, settings: Settings) -> Document:
    """Drop the hashes, which the tool checks, and add the agent's extra indexes."""
    indexes = [option_line(Option("--extra-index-url", url)) for url in settings.extra_index_url]
    return attrs.evolve(document, lines=(*indexes, *(line.without_hashes() for line in document.lines)))


def _why_unsuitable(document: Document, worker: Worker, settings: Settings) -> str | None:
    """Tell why the locked torch must be replaced. None if it suits, or is one of the user's own."""
    request, _ = request_from(with_known_sources(document, settings).flattened(), settings)
    requirement = request.torch
    if requirement.own or requirement.version is None:
        return None
    backend = requirement.backend or nearest_release(requirement.version).pypi_backend(worker.os, worker.arch)
    if backend is None:
        return None
    if settings.backend:
        return None if backend == settings.backend else f"the back end is set to {settings.backend}"
    if backend.kind != worker.backend_kind:
        return f"it is the {backend} build"
    needs_runtime = worker.accelerator == "tpu" if settings.xla == "auto" else settings.xla == "on"
    if needs_runtime and request.projects.isdisjoint(XLA.names):
        return "it comes without an XLA runtime"
    # Poetry may lock by the metadata of another platform's wheel, as it does for torch 2.0.1.
    pypis = Build(version=requirement.version, backend=backend, source=Source.PYPI)
    libraries = set() if requirement.backend else _libraries_of(pypis, worker)
    if libraries and libraries.isdisjoint(request.projects):
        return "it is locked without the CUDA libraries that it loads"
    return why_unfit(requirement.version, backend, worker)


def _libraries_of(build: Build, worker: Worker) -> set[str]:
    requires = build_requires(build, worker)
    dependencies = read_dependencies(requires.lines if requires else ())
    names = {dependency.name for dependency in dependencies if dependency.applies_to(worker)}
    return set(filter(library_kind, names))


def _refuse_what_cannot_work(document: Document, worker: Worker, settings: Settings) -> None:
    """Refuse a compiled package that the tool would install, and that does not work on this worker."""
    if not any(line.name in _COMPILED for line in document.lines):
        return
    try:
        pipeline.predict(document, worker, attrs.evolve(settings, strict=False, fail_on=()))
    except NoBuildError as refusal:
        # The locked torch runs here, whatever our indexes have.
        if refusal.causes == ("line",):
            raise
