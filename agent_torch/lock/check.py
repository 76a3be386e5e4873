"""Locking a list for another machine, to tell whether it would install there, and dating installed packages.

Only metadata is read: no package's code runs, and no host is asked that only the record names.
"""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
import time
from datetime import date
from pathlib import Path
from typing import Iterator, Sequence

import attrs

from agent_torch.environment.installer import Installer, pip_flags
from agent_torch.environment.uv import NoSolution, UvError
from agent_torch.index.catalog import Catalog
from agent_torch.lock.conda_pins import amend_conda_lines
from agent_torch.lock.culprits import Resolution, dependencies_in, flaw_of, involves_conda, quoted
from agent_torch.lock.dating import DatedResolver
from agent_torch.lock.indexes import Indexes, indexes_of
from agent_torch.lock.planner import Planner
from agent_torch.lock.provider import MetadataProvider
from agent_torch.lock.reconciler import Reconciler, Rules
from agent_torch.lock.release_files import Upload, files_of
from agent_torch.lock.resolver import Problem, Resolver, bare
from agent_torch.lock.result import Lock, Package
from agent_torch.lock.uv_cache import UvCache
from agent_torch.model.choice import Candidate, Source
from agent_torch.model.credentials import without_user_info
from agent_torch.model.entry import Action
from agent_torch.model.findings import Code, Finding
from agent_torch.model.line import Line, Option, option_line, requirement_line
from agent_torch.model.settings import Settings
from agent_torch.model.versions import numbers
from agent_torch.model.wheel import Installed
from agent_torch.model.worker import Worker
from agent_torch.net.parallel import in_parallel
from agent_torch.net.trust import sharing_trust
from agent_torch.plan import Plan
from agent_torch.record.locations import (
    hashes_of_wheel,
    is_elsewhere,
    on_index,
    path_at,
    relocated,
    source_options,
)
from agent_torch.record.requirements_txt import STEERING_MARK

# uv names these, and every one from 2.31 to 2.40.
_OLD_GLIBCS = (17, 28)
_NEWEST_GLIBC = 40
# From this Python on, the pip that the agent installs by default refuses a conflict.
_FIRST_STRICT_PYTHON = (3, 12)
_DATING_SECONDS = 20
_AT_ONCE = 8


class Check(contextlib.ExitStack):
    """Locks plans for their workers, each within ``seconds``. After one fault, the others fail at once."""

    def __init__(self, catalog: Catalog, seconds: float | None = None) -> None:
        super().__init__()
        self._catalog, self._seconds = catalog, seconds
        self._fault: UvError | None = None

    def __enter__(self) -> Check:
        self._scratch = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="agent-torch-check-")))
        self.enter_context(sharing_trust(sys.prefix, self._scratch, pip_flags(sys.prefix)))
        return self

    def lock(self, plan: Plan, settings: Settings) -> Lock:
        """Raises NoBuildError for lines that cannot install, and UvError if the indexes fail or are slow."""
        if plan.worker.free_threaded:
            note = Code.LINE_UNCHECKED.note("not checked: the worker's Python is free-threaded")
            return Lock(plan=plan.with_findings(note))
        if self._fault:
            raise self._fault
        try:
            lock = _lock(plan, settings, self._catalog, self.resolver(plan, settings))
        except UvError as fault:
            self._fault = fault
            raise
        settings.enforce(lock.plan.findings)
        return lock

    def resolver(self, plan: Plan, settings: Settings) -> Resolver:
        """Make a resolver for the plan's worker, which asks only the sources that a verdict may."""
        worker = plan.worker
        flags = [
            f"--python={sys.executable}",
            f"--python-version={worker.python_version}",
            f"--python-platform={_platform(worker)}",
        ]
        variables = {}
        if worker.macos:
            variables["MACOSX_DEPLOYMENT_TARGET"] = ".".join(f"{worker.macos}.0".split(".")[:2])
        resolver = Resolver(self._indexes(plan, settings), flags, UvCache(settings, self._scratch), variables)
        if self._seconds:
            resolver.deadline = time.monotonic() + self._seconds
        return resolver

    def _indexes(self, plan: Plan, settings: Settings) -> Indexes:
        """Take pip's sources and the agent's. Where those name no main index, uv's settings count too."""
        flags = [*pip_flags(sys.prefix), *(f"--extra-index-url={url}" for url in settings.extra_index_url)]
        pages = [Option("--find-links", candidate.page) for candidate in plan.candidates if candidate.page]
        listed = [option for line in plan.lines if line.is_options for option in relocated(line).options]
        options = [option_line(option) for option in (*pages, *filter(_is_harmless, listed))]
        # In a project's folder, uv would take the indexes that the project names.
        pip = Installer(python=sys.executable, configured=flags, folder=self._scratch)
        indexes = indexes_of(pip, options).following(plan.document)
        if indexes.main or "--no-index" in indexes.switches:
            return indexes
        return attrs.evolve(indexes, as_pip=False)


class _VerdictRules(Rules):
    """The rules of a verdict. The worker's installer is not known, so a conflict is only a warning.

    elsewhere: the lines that were excused as a source that is not asked may have them.
    """

    def __init__(self, plan: Plan, settings: Settings, resolver: Resolver) -> None:
        super().__init__(tolerates_conflicts=True)
        self._settings, self._resolver = settings, resolver
        self._sources = [option.value for option in source_options(plan.lines)]
        self.elsewhere: list[Line] = []

    def resolves(self, line: Line, candidate: Candidate | None = None) -> bool:
        # An install looks for a file with its hash.
        is_foreign_wheel = hashes_of_wheel(line) and is_elsewhere(line)
        if self._settings.mend and is_foreign_wheel:
            return False
        if flaw_of(line) or (candidate and candidate.download):
            return True
        if line.index and not self._is_asked(line.index):
            return False
        return line.allowed is not None and "${" not in line.code

    def excuses(self, line: Line, failure: NoSolution) -> bool:
        if self._may_be_elsewhere(line):
            self.elsewhere.append(line)
            return True
        if line.url:
            return False
        # Its own dependencies conflict, and all of them exist.
        return all(map(self._resolver.finds, [bare(line), *dependencies_in(failure)]))

    def has_no_other_source(self, line: Line) -> bool:
        return self.resolves(line) and not self._may_be_elsewhere(line)

    def _is_asked(self, url: str) -> bool:
        return _plain(url) in map(_plain, self._resolver.indexes.urls) or _is_here(url)

    def _may_be_elsewhere(self, line: Line) -> bool:
        """Whether a source that only the file names may have it."""
        others = [url for url in self._sources if not self._is_asked(url)]
        # PyTorch's index counts only for a build with a suffix.
        return any(line.suffix or not on_index(url, self._settings) for url in others)


def _lock(listed: Plan, settings: Settings, catalog: Catalog, resolver: Resolver) -> Lock:
    planner = Planner(document=listed.document, worker=listed.worker, settings=settings, catalog=catalog)
    provider, dated = MetadataProvider(planner, resolver), DatedResolver(planner, resolver)
    rules = _VerdictRules(listed, settings, resolver)
    amend_conda_lines(planner, resolver, rules.has_no_other_source)
    resolution = Reconciler(provider, dated, rules, Problem(flags=("--no-build",))).reconcile()

    plan = resolution.plan
    unread = [*rules.unread(plan), *(line for line in plan.lines if line.values("--requirement"))]
    unchecked = {
        "their own sources are not asked": [
            *(line.name or line.requirement for line in unread),
            *(line.requirement for line in rules.elsewhere),
        ],
        "they have only an sdist for this worker": sorted(resolution.sdists),
        "they are built from source": [
            candidate.name for candidate in plan.candidates if candidate.source is Source.BUILD
        ],
    }
    notes = [
        Code.LINE_UNCHECKED.note(f"not checked, as {cause}: {', '.join(names)}")
        for cause, names in unchecked.items()
        if names
    ]
    plan = attrs.evolve(plan, is_resolved=not notes)
    plan = plan.with_findings(*notes, *resolver.findings, *_conflicts(resolution, rules))
    packages = [Package(name=pin.name, version=pin.line.pin, line=pin.line) for pin in resolution.pins]
    return Lock(plan=plan, packages=packages, unresolved=[*unread, *rules.set_aside])


def _conflicts(resolution: Resolution, rules: _VerdictRules) -> Iterator[Finding]:
    failures = [failure for line, failure in rules.set_aside.items() if line not in rules.elsewhere]
    if resolution.overruled:
        failures.append(resolution.overruled)
    for failure in failures:
        yield Code.CONFLICT.warning(
            f"uv and pip's current resolver refuse this list. uv says: {quoted(failure)}"
        )
    # An install keeps conda's pins with any installer.
    is_strict = resolution.plan.worker.python_release >= _FIRST_STRICT_PYTHON
    if is_strict and not all(involves_conda(failure, resolution.lines) for failure in failures):
        message = "on this Python the list installs only if the agent is set to use pip's legacy resolver"
        yield Code.LINE_UNCHECKED.warning(message)


def steered(listed: Plan, locked: Plan) -> Plan:
    """Mark the lines that only the list's packages have called for, and that hold for one worker."""
    named = {entry.name for entry in listed.entries}
    entries = list(locked.entries)
    for position, entry in enumerate(entries):
        is_new = entry.action is Action.ADDED and entry.name not in named
        if entry.line and is_new:
            entries[position] = attrs.evolve(entry, line=attrs.evolve(entry.line, comment=STEERING_MARK))
    return attrs.evolve(locked, entries=tuple(entries))


def _plain(url: str) -> str:
    return without_user_info(url).rstrip("/")


def _is_harmless(option: Option) -> bool:
    """Whether an option of the record's leads to no other host."""
    if option.name == "--find-links":
        return _is_here(option.value)
    return option.name == "--pre"


def _is_here(place: str) -> bool:
    path = path_at(place)
    if path is None:
        return False
    return path.is_absolute() and os.path.isdir(path)


def _platform(worker: Worker) -> str:
    if worker.os != "linux":
        return f"{worker.arch}-{'apple-darwin' if worker.os == 'macos' else 'pc-windows-msvc'}"
    if not worker.glibc:
        return f"{worker.arch}-unknown-linux-musl"
    minor = min((*numbers(worker.glibc), 0)[1], _NEWEST_GLIBC)
    if minor < 31:
        minor = max((known for known in _OLD_GLIBCS if known <= minor), default=_OLD_GLIBCS[0])
    return f"{worker.arch}-manylinux_2_{minor}"


def upload_days(worker: Worker, settings: Settings, packages: Sequence[Installed]) -> dict[str, date]:
    """Ask the indexes that a verdict would. A package that none has, or dates, is left out."""
    if settings.offline:
        return {}
    packages = [package for package in packages if not (package.url or package.version.local)]
    with Check(Catalog(settings), _DATING_SECONDS) as check:
        resolver = check.resolver(Plan(worker=worker), settings)

        def upload_of(package: Installed) -> Upload | None:
            try:
                rows = resolver.locate([requirement_line(package.name, f"=={package.version}")])
            except UvError:
                # The fix then names no date.
                return None
            return Upload.of([file for row in rows for file in files_of(row)])

        uploads = in_parallel(upload_of, packages, _AT_ONCE)
    return {package.name: upload.day for package, upload in zip(packages, uploads) if upload}
