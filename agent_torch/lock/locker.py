"""Locking a list for an environment on this machine: every package, with its version, source and hash."""

from __future__ import annotations

import contextlib
import itertools
import tempfile
import time
from datetime import date
from pathlib import Path
from typing import Iterator, Sequence

import attrs

from agent_torch.environment.site import Packages, is_met
from agent_torch.environment.uv import NoSolution, UvError
from agent_torch.facts.stack import NEEDING_TORCH, in_stack, is_torchs_library
from agent_torch.inputs.locations import relocated
from agent_torch.installer import Installer
from agent_torch.lock import uv_cache
from agent_torch.lock.conda_pins import amend_conda_lines
from agent_torch.lock.culprits import dependencies_in, flaw_of, quoted
from agent_torch.lock.includes import Includes, with_constraints
from agent_torch.lock.indexes import Indexes, indexes_of
from agent_torch.lock.offers import installed_stand_in
from agent_torch.lock.planner import Planner
from agent_torch.lock.release_files import check_hashes, located
from agent_torch.lock.resolver import Resolver, SourceDown
from agent_torch.lock.result import Lock, Package
from agent_torch.lock.solver import Solution, Solver
from agent_torch.lock.sources import Sources, bare, folder_at
from agent_torch.model.choice import Candidate, Source
from agent_torch.model.credentials import has_secrets, without_user_info
from agent_torch.model.entry import Step
from agent_torch.model.errors import InstallError, NoBuildError
from agent_torch.model.findings import Code, Finding, abridged
from agent_torch.model.line import Line, requirement_line
from agent_torch.model.requires import Dependency, read_dependencies
from agent_torch.model.stand_in import StandIn
from agent_torch.plan import Plan

# After that, pip takes the list: uv may be downloading whole wheels for their metadata.
_RESOLVE_SECONDS = 180
_PIPS_OWN_OPTIONS = ("--install-option", "--global-option")


class Locker:
    """Call ``lock``, and again whenever ``sources`` or ``learn_dependencies`` has learned something.

    elsewhere: why the environment is the installer's alone to change, if it is.
    """

    builds = True

    def __init__(self, planner: Planner, installer: Installer, scratch: Path, elsewhere: str | None) -> None:
        self._planner, self._installer, self._scratch = planner, installer, scratch
        includes = Includes(indexes_of(installer, ()), planner.settings)
        overrides, constraints = includes.overrides(), includes.constraints()
        limits = [line for line in overrides if line.name in NEEDING_TORCH]
        planner.document = with_constraints(includes.completed(planner.document), [*constraints, *limits])

        # A list with hashes names all that it installs, and may have been locked with overrides.
        self.tolerates_conflicts = installer.legacy or planner.plan().request.hash_locked
        indexes = indexes_of(installer, self._options(planner.plan())).following(planner.plan().document)
        self._elsewhere = elsewhere or indexes.elsewhere
        is_signed = any(has_secrets(without_user_info(url)) for url in indexes.urls)
        self.cache = uv_cache.UvCache(planner.settings, scratch, may_keep=not is_signed)
        self._resolver = Resolver(indexes, [f"--python={installer.python}"], self.cache.folder, scratch)
        self.sources = Sources(planner, self._resolver, scratch, installer.respelled)
        self._solver = Solver(
            planner=planner,
            resolver=self._resolver,
            sources=self.sources,
            rules=self,
            scratch=scratch,
            overrides=[bare(line) for line in overrides if line not in limits],
            # The plan drops a record's limits on another build's libraries. The installer's own hold.
            constraints=[bare(line) for line in constraints if is_torchs_library(line.name or "")],
        )
        self._fault: UvError | None = None
        self._mark = self.cache.mark_of(
            [planner.worker, indexes.urls, self.day, *(line.code for line in planner.plan().lines)]
        )
        self._prepare()

    @property
    def indexes(self) -> Indexes:
        return self._resolver.indexes

    @property
    def day(self) -> date | None:
        return self._planner.settings.day

    @property
    def granted(self) -> list[Line]:
        return self._planner.granted

    def lock(self) -> Lock:
        """Raises NoBuildError for a list that cannot install, and InstallError if its indexes fail."""
        plan = self._planner.plan(self._solver.dependencies)
        if self._elsewhere:
            return _noted(Lock(plan=plan, unresolved=list(map(relocated, plan.lines))), self._elsewhere)
        if not (plan.candidates or self._solver.entries(plan)):
            return Lock(plan=plan)
        if self._fault is None:
            self._resolver.deadline = None if self._installer.uv else time.monotonic() + _RESOLVE_SECONDS
            try:
                return self._resolved()
            except SourceDown:
                raise
            except UvError as fault:
                self._confirm_the_indexes(plan, fault)
                self._fault = fault
            except NoBuildError:
                if not self.indexes.unusual:
                    raise
        return self._left_to_the_installer(self._planner.plan(self._solver.dependencies))

    def learn_dependencies(self, dependencies: Sequence[Dependency]) -> bool:
        """Note what has turned out to be needed of the stack. True if any of it is news."""
        new = [dependency for dependency in dependencies if dependency not in self._solver.dependencies]
        self._solver.dependencies += new
        return bool(new)

    def remember(self) -> None:
        """Let the next install of this list do without the network."""
        if self._resolver.was_online and not (self._fault or self._resolver.findings):
            self.cache.trim()
            uv_cache.renew(self._mark)

    def forget(self) -> None:
        """Have the next install of this list ask the network, as what was cached may be to blame."""
        with contextlib.suppress(OSError):
            self._mark.unlink()

    def resolves(self, line: Line, candidate: Candidate | None) -> bool:
        if flaw_of(line):
            return True
        is_readable = bool(line.url or (line.name and line.allowed))
        if not is_readable or line.values(*_PIPS_OWN_OPTIONS) or self._installer.has_own_rule_for(line):
            return False
        if self._installer.builds_itself(line) and not (line.url or candidate):
            return self._resolver.finds(bare(line), "--no-build") is not None
        return True

    def excuses(self, line: Line, failure: NoSolution) -> bool:
        """pip may see a file that uv does not, and its legacy resolver takes a package's own conflicts."""
        if self._installer.uv or line.index or line.url:
            return False
        if not self._resolver.finds(bare(line)):
            return self._installer_finds(line)
        given = self._planner.given
        needed = [
            needed for needed in dependencies_in(failure) if needed.name not in (*given, *NEEDING_TORCH)
        ]
        return self.tolerates_conflicts and all(map(self._resolver.finds, needed))

    def _prepare(self) -> None:
        lines = self._planner.plan().lines
        is_pinned = all(line.pin for line in lines if line.installs)
        self._resolver.prefers_cache = is_pinned and uv_cache.is_fresh(self._mark)
        if self.indexes.cutoff and (newest := self._resolver.finds(requirement_line("torch"))) and newest.pin:
            limit = requirement_line("torch", f"<={newest.pin.public}")
            self._planner.constrain(attrs.evolve(limit, location=f"the last before {self.indexes.cutoff}"))

    def _resolved(self) -> Lock:
        solver = self._solver
        amend_conda_lines(self._planner, self._resolver, lambda line: self.resolves(line, None))
        while True:
            solver.installed = self._installed_stand_ins()
            solution = solver.solve()
            packages = self._packages(solution)
            torch_needs = [
                dependency for package in packages for dependency in self.sources.torch_need(package)
            ]
            if solution.plan.choice or not self.learn_dependencies(torch_needs):
                break
        plan = solution.plan.with_findings(*self._resolver.findings)
        if failure := solution.outcome.overruled:
            plan = plan.with_findings(Code.CONFLICT.note(f"the list's pins overrule this: {quoted(failure)}"))
        if self.indexes.unusual:
            return self._left_to_the_installer(plan)
        check_hashes(packages, solution.outcome.pins, plan)

        entries = solver.entries(plan)
        unresolved = [
            line
            for line, candidate in entries
            if line in solver.set_aside or not self.resolves(line, candidate)
        ]
        # Only pip can leave a checkout in place.
        checkouts = [package for package in packages if self._is_editable_checkout(package)]
        originals = {
            self.sources.provide(line).package: line
            for line in solution.lines
            if checkouts and line.is_checkout
        }
        unresolved += [originals[package] for package in checkouts]
        packages = [package for package in packages if package not in checkouts]
        return Lock(
            plan=plan.with_findings(*(_left_to_pip(*each) for each in solver.set_aside.items())),
            packages=packages,
            unresolved=unresolved,
            holding=self._holding(plan, packages, unresolved),
            as_of=self._planner.settings.day_with_origin,
            is_dated=solver.dating.has_changed_an_answer,
        )

    def _is_editable_checkout(self, package: Package) -> bool:
        line = package.line
        return bool(line.values("--editable")) and not (
            self._installer.uv or package.is_late or folder_at(line.url or "")
        )

    def _left_to_the_installer(self, plan: Plan) -> Lock:
        """Lock the chosen wheels alone. The installer adds what they need, and the whole list."""
        packages, lines = [], []
        for line, candidate in self._solver.entries(plan):
            if candidate and candidate.source is Source.WHEEL:
                packages.append(self.sources.provide(line, candidate).package)
                line = requirement_line(
                    candidate.name, f"=={candidate.version}", extras=line.extras, options=line.hashes
                )
            lines.append(line)
        spares = [entry.line for entry in plan.entries if entry.line and entry.stage is Step.SPARE]
        if bound := [line.name or "" for line in lines if line.index]:
            raise InstallError(f"only uv can hold {abridged(bound)} to an index, and {self._why_left}")
        if self.indexes.first:
            raise InstallError(f"only uv can put the project's index before PyPI, and {self._why_left}")
        packages += _kept_candidates(plan)
        lock = Lock(
            plan=plan,
            packages=packages,
            unresolved=[*lines, *spares],
            holding=self._holding(plan, packages, lines),
        )
        return _noted(lock, self._why_left)

    @property
    def _why_left(self) -> str:
        return self._fault.message if self._fault else f"it is set to use {self.indexes.unusual}"

    def _confirm_the_indexes(self, plan: Plan, fault: UvError) -> None:
        """Raise InstallError, while nothing has changed, if the task's installer would fail as uv has."""
        if self._installer.uv:
            raise SourceDown(f"the list cannot be resolved: {fault.message}", "mend that, and run again")
        by_name = [
            line
            for line, candidate in self._solver.entries(plan)
            if line.allowed and not (line.url or candidate)
        ]
        lacking = [line for line in by_name if not is_met(line.dependency, self._planner.given)]
        probe = next(itertools.chain(lacking, self._needed_by_the_stack(plan)), None)
        if probe and not self._installer_finds(probe):
            raise SourceDown(
                f"the package index fails for pip and for uv: {fault.message}", "run again later"
            )

    def _needed_by_the_stack(self, plan: Plan) -> Iterator[Line]:
        """List what the chosen wheels need and the environment lacks, without their large libraries."""
        for wheel in filter(None, (candidate.wheel for candidate in plan.candidates)):
            for dependency in read_dependencies(self._planner.requires(wheel) or ()):
                is_lacking = dependency.applies_to(plan.worker) and not is_met(
                    dependency, self._planner.given
                )
                if is_lacking and not in_stack(dependency.name):
                    yield requirement_line(dependency.name, str(dependency.versions))

    def _installer_finds(self, line: Line) -> bool:
        prefix = Path(tempfile.mkdtemp(dir=self._scratch))
        try:
            self._installer.install_aside(
                [*self._options(self._planner.plan()), bare(line)], prefix, self._scratch
            )
        except InstallError:
            return False
        return True

    def _options(self, plan: Plan) -> list[Line]:
        options = [relocated(line) for line in plan.lines if line.is_options]
        return [line for line in options if not line.values("--require-hashes")]

    def _holding(self, plan: Plan, packages: Sequence[Package], unresolved: Sequence[Line]) -> list[Line]:
        """Make the lines that keep the installer from moving the stack, or what the list pins."""
        if any(line.hashes for line in unresolved):
            return self._options(plan)
        stack = [package for package in packages if package.version and in_stack(package.name)]
        limits = [requirement_line(package.name, f"=={package.version}") for package in stack]
        limits += [
            line
            for line in plan.lines
            if line.name and line.versions and line.allowed and not in_stack(line.name)
        ]
        named = {line.name for line in unresolved if line.url}
        constraints = [bare(attrs.evolve(line, constraint=True)) for line in limits if line.name not in named]
        return [*self._options(plan), *constraints]

    def _staying(self, plan: Plan) -> Packages:
        """Find the installed packages that may meet a need for their name, wherever they came from."""
        if self.indexes.upgrades:
            return {name: package for name, package in self._planner.given.items() if package.inherited}
        exact = {line.name for line in plan.lines if line.url or line.index or line.hashes}
        picked = {candidate.name for candidate in plan.candidates}
        staying = {}
        for name, package in self._planner.given.items():
            is_built = package.receipt is not None and bool(package.receipt.built_for)
            if not (is_built or name in NEEDING_TORCH or name in picked or name in exact):
                staying[name] = package
        return staying

    def _installed_stand_ins(self) -> list[StandIn]:
        staying = self._staying(self._planner.plan(self._solver.dependencies))
        return [installed_stand_in(package, self._planner.given) for package in staying.values()]

    def _packages(self, solution: Solution) -> list[Package]:
        plan = solution.plan
        packages = {package.name: package for package in _kept_candidates(plan)}
        for line in (line for line in solution.lines if line.url):
            candidate = plan.choice.candidate(line.name or "") if plan.choice else None
            package = self.sources.provide(line, candidate).package
            packages[package.name] = package
        staying, by_name = self._staying(plan), []
        for pin in (pin for pin in solution.outcome.pins if pin.name not in packages):
            present = staying.get(pin.name)
            if pin.line.url:
                packages[pin.name] = self.sources.provide(self.sources.original(pin.line)).package
            elif present and present.version == pin.line.pin:
                packages[pin.name] = Package(
                    name=pin.name, version=present.version, line=pin.line, kept=present
                )
            else:
                by_name.append(pin)
        releases = located(by_name, plan, self._resolver, self.cache)
        return [*packages.values(), *map(self.sources.with_builds, releases)]


def _left_to_pip(line: Line, failure: NoSolution) -> Finding:
    message = f"pip takes {line.requirement}: {quoted(failure)}"
    is_about_torch = any(needed.name in NEEDING_TORCH for needed in dependencies_in(failure))
    return Code.CONFLICT.warning(message) if is_about_torch else Code.LINE_UNCHECKED.note(message)


def _noted(lock: Lock, cause: str) -> Lock:
    note = Code.LINE_UNCHECKED.note(f"the task's installer takes the list: {cause}")
    return attrs.evolve(lock, plan=lock.plan.with_findings(note))


def _kept_candidates(plan: Plan) -> list[Package]:
    kept = [
        candidate.kept
        for candidate in plan.candidates
        if candidate.kept and candidate.source is Source.INSTALLED
    ]
    return [Package(name=each.name, version=each.version, line=Line(), kept=each) for each in kept]
