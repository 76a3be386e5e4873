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

from agent_torch.environment.installer import Installer
from agent_torch.environment.site import Packages, is_met
from agent_torch.environment.uv import NoSolution, UvError
from agent_torch.facts.stack import NEEDING_TORCH, in_stack, is_torchs_library
from agent_torch.lock import uv_cache
from agent_torch.lock.conda_pins import amend_conda_lines
from agent_torch.lock.culprits import dependencies_in, flaw_of, quoted
from agent_torch.lock.includes import Includes, with_constraints
from agent_torch.lock.indexes import Indexes, indexes_of
from agent_torch.lock.offers import installed_stand_in
from agent_torch.lock.planner import Planner, candidate_for, chosen_names, kept_packages, lines_to_install
from agent_torch.lock.provider import MetadataProvider, folder_at
from agent_torch.lock.reconciler import Reconciler, Solution
from agent_torch.lock.release_files import check_hashes, located
from agent_torch.lock.resolver import Resolver, SourceDown, bare
from agent_torch.lock.result import Lock, Package, is_built_for_torch
from agent_torch.model.choice import Candidate, Source
from agent_torch.model.credentials import has_secrets, without_user_info
from agent_torch.model.entry import Step
from agent_torch.model.errors import InstallError, NoBuildError
from agent_torch.model.findings import Code, Finding, abridged
from agent_torch.model.line import Line, requirement_line
from agent_torch.model.requires import Dependency, read_dependencies
from agent_torch.plan import Plan
from agent_torch.record.locations import relocated

# After that, pip takes the list: uv may be downloading whole wheels for their metadata.
_RESOLVE_SECONDS = 180
_PIPS_OWN_OPTIONS = ("--install-option", "--global-option")


class Locker:
    """Makes the ``Lock`` for an install, and decides which lines the task's installer takes over.

    Call ``lock``, and again whenever ``provider`` or ``learn_dependencies`` has learned something.

    elsewhere: why the environment is the installer's alone to change, if it is.
    """

    builds_sdists = True

    def __init__(self, planner: Planner, installer: Installer, scratch: Path, elsewhere: str | None) -> None:
        self._planner, self._installer, self._scratch = planner, installer, scratch
        includes = Includes(indexes_of(installer, ()), planner.settings)
        overrides, constraints = includes.overrides(), includes.constraints()
        limits = [line for line in overrides if line.name in NEEDING_TORCH]
        planner.revise(with_constraints(includes.completed(planner.document), [*constraints, *limits]))
        planner.probe_host(planner.plan())
        plan = planner.plan()

        # A list with hashes names all that it installs, and may have been locked with overrides.
        self.tolerates_conflicts = installer.legacy or plan.request.hash_locked
        indexes = indexes_of(installer, _options(plan)).following(plan.document)
        self._elsewhere = elsewhere or indexes.elsewhere
        is_signed = any(has_secrets(without_user_info(url)) for url in indexes.urls)
        self.cache = uv_cache.UvCache(planner.settings, scratch, may_keep=not is_signed)
        self._resolver = Resolver(indexes, [f"--python={installer.python}"], self.cache.folder, scratch)
        self.provider = MetadataProvider(planner, self._resolver, scratch, installer.respelled)
        self._reconciler = Reconciler(
            self.provider,
            self.cache,
            rules=self,
            overrides=[bare(line) for line in overrides if line not in limits],
            # The plan drops a record's limits on another build's libraries. The installer's own hold.
            constraints=[bare(line) for line in constraints if is_torchs_library(line.name)],
        )
        self._fault: UvError | None = None
        codes = [line.code for line in plan.lines]
        self._mark = self.cache.mark_of([planner.worker, indexes.urls, self.day, *codes])
        is_pinned = all(line.pin for line in plan.lines if line.installs)
        self._resolver.prefers_cache = is_pinned and uv_cache.is_fresh(self._mark)
        if indexes.cutoff:
            self._hold_torch_to_the_cutoff()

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
        """Resolve the list. Raises NoBuildError if it cannot install, or InstallError if its indexes fail."""
        self._planner.probe_host(self._plan())
        lock = self._lock()
        # The resolve may have brought to light a wheel that the list does not name.
        return self._lock() if self._planner.probe_host(lock.plan) else lock

    def _plan(self) -> Plan:
        return self._planner.plan(self._reconciler.dependencies)

    def _lock(self) -> Lock:
        plan = self._plan()
        if self._elsewhere:
            return _noted(Lock(plan=plan, unresolved=list(map(relocated, plan.lines))), self._elsewhere)
        if not (plan.candidates or lines_to_install(plan)):
            return Lock(plan=plan)
        if self._fault is None:
            if self._installer.can_take_over:
                self._resolver.deadline = time.monotonic() + _RESOLVE_SECONDS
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
        return self._left_to_the_installer(self._plan())

    def learn_dependencies(self, dependencies: Sequence[Dependency]) -> bool:
        """Note what has turned out to be needed of the stack. True if any of it is news."""
        new = [dependency for dependency in dependencies if dependency not in self._reconciler.dependencies]
        self._reconciler.dependencies += new
        return bool(new)

    def pass_over_sdists(self, name: str) -> bool:
        """Lock a wheel in the place of an sdist that only the date has brought. False for any other."""
        return self._reconciler.dated.pass_over_sdists(name)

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
        """Whether the resolver gets this line. A flawed one it does, so that the list is refused."""
        if flaw_of(line):
            return True
        if not _is_for_uv(line) or self._installer.has_own_rule_for(line):
            return False
        if self._installer.builds_itself(line) and not (line.url or candidate):
            return self._resolver.finds(bare(line), "--no-build") is not None
        return True

    def excuses(self, line: Line, failure: NoSolution) -> bool:
        """Whether pip may yet install it: it may see a file that uv does not, or tolerate a conflict."""
        is_by_name = not (line.index or line.url)
        if not (self._installer.can_take_over and is_by_name):
            return False
        if not self._resolver.finds(bare(line)):
            return self._installer_finds(line)
        present = {*self._planner.given, *NEEDING_TORCH}
        needed = [needed for needed in dependencies_in(failure) if needed.name not in present]
        return self.tolerates_conflicts and all(map(self._resolver.finds, needed))

    def _hold_torch_to_the_cutoff(self) -> None:
        """Bar the releases after the installer's cut-off."""
        newest = self._resolver.finds(requirement_line("torch"))
        if newest and newest.pin:
            limit = requirement_line("torch", f"<={newest.pin.public}")
            self._planner.constrain(attrs.evolve(limit, location=f"the last before {self.indexes.cutoff}"))

    def _resolved(self) -> Lock:
        amend_conda_lines(self._planner, self._resolver, lambda line: self.resolves(line, None))
        solution, packages = self._reconciled()
        plan, set_aside = solution.plan.with_findings(*self._resolver.findings), self._reconciler.set_aside
        if failure := solution.diagnosis.overruled:
            plan = plan.with_findings(Code.CONFLICT.note(f"the list's pins overrule this: {quoted(failure)}"))
        if self.indexes.unusual:
            return self._left_to_the_installer(plan)
        check_hashes(packages, solution.diagnosis.pins, plan)

        left = {*set_aside, *self._reconciler.unread(plan)}
        unresolved = [line for line in lines_to_install(plan) if line in left]
        if checkouts := list(filter(self._is_checkout_for_pip, packages)):
            originals = {
                self.provider.provide(line).package: line for line in solution.lines if line.is_checkout
            }
            unresolved += [originals[package] for package in checkouts]
            packages = [package for package in packages if package not in checkouts]
        return Lock(
            plan=plan.with_findings(*itertools.starmap(_left_to_pip, set_aside.items())),
            packages=packages,
            unresolved=unresolved,
            holding=_holding(plan, packages, unresolved),
            as_of=self._planner.settings.day_with_origin,
            is_dated=self._reconciler.dated.has_changed_an_answer,
        )

    def _reconciled(self) -> tuple[Solution, list[Package]]:
        """Resolve the list, and again if only a source build turns out to need torch."""
        while True:
            given, staying = self._planner.given, self._staying(self._plan())
            self._reconciler.installed = [installed_stand_in(package, given) for package in staying.values()]
            solution = self._reconciler.reconcile()
            packages = self._packages(solution)
            needed = [found for package in packages for found in self.provider.build_dependencies(package)]
            if solution.plan.choice or not self.learn_dependencies(needed):
                return solution, packages

    def _is_checkout_for_pip(self, package: Package) -> bool:
        """Whether it is an editable checkout, which only pip can leave in place."""
        if not self._installer.can_take_over or package.is_late:
            return False
        return bool(package.line.values("--editable")) and not folder_at(package.line.url)

    def _left_to_the_installer(self, plan: Plan) -> Lock:
        """Lock the chosen wheels alone. The installer adds what they need, and the whole list."""
        packages, lines = [], []
        for line, candidate in lines_to_install(plan).items():
            if candidate and candidate.source is Source.WHEEL:
                packages.append(self.provider.provide(line, candidate).package)
                line = requirement_line(
                    candidate.name, f"=={candidate.version}", extras=line.extras, options=line.hashes
                )
            lines.append(line)
        spares = [entry.line for entry in plan.entries if entry.line and entry.stage is Step.SPARE]
        if bound := [line.name for line in lines if line.index]:
            raise InstallError(f"only uv can hold {abridged(bound)} to an index, and {self._why_left}")
        if self.indexes.first:
            raise InstallError(f"only uv can put the project's index before PyPI, and {self._why_left}")
        packages += _kept(plan)
        lock = Lock(
            plan=plan,
            packages=packages,
            unresolved=[*lines, *spares],
            holding=_holding(plan, packages, lines),
        )
        return _noted(lock, self._why_left)

    @property
    def _why_left(self) -> str:
        return self._fault.message if self._fault else f"it is set to use {self.indexes.unusual}"

    def _confirm_the_indexes(self, plan: Plan, fault: UvError) -> None:
        """Raise InstallError, while nothing has changed, if the task's installer would fail as uv has."""
        if not self._installer.can_take_over:
            raise SourceDown(f"the list cannot be resolved: {fault.message}", "mend that, and run again")
        by_name = [
            line for line, candidate in lines_to_install(plan).items() if line.allowed and not candidate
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
                if in_stack(dependency.name) or is_met(dependency, self._planner.given):
                    continue
                if dependency.applies_to(plan.worker):
                    yield requirement_line(dependency.name, str(dependency.versions))

    def _installer_finds(self, line: Line) -> bool:
        prefix = Path(tempfile.mkdtemp(dir=self._scratch))
        try:
            self._installer.install_aside(
                [*_options(self._planner.plan()), bare(line)], prefix, self._scratch
            )
        except InstallError:
            return False
        return True

    def _staying(self, plan: Plan) -> Packages:
        """Find the installed packages that may meet a dependency on their name, wherever they came from."""
        given = self._planner.given
        if self.indexes.upgrades:
            return {name: package for name, package in given.items() if package.inherited}
        with_a_source = {line.name for line in plan.lines if line.url or line.index or line.hashes}
        decided = {*NEEDING_TORCH, *chosen_names(plan), *with_a_source}
        return {
            name: package
            for name, package in given.items()
            if name not in decided and not is_built_for_torch(package)
        }

    def _packages(self, solution: Solution) -> list[Package]:
        plan = solution.plan
        packages = {package.name: package for package in _kept(plan)}
        for line in (line for line in solution.lines if line.url):
            package = self.provider.provide(line, candidate_for(line, plan)).package
            packages[package.name] = package
        staying, by_name = self._staying(plan), []
        for pin in (pin for pin in solution.diagnosis.pins if pin.name not in packages):
            present = staying.get(pin.name)
            if pin.line.url:
                packages[pin.name] = self.provider.provide(self.provider.original(pin.line)).package
            elif present and present.version == pin.line.pin:
                packages[pin.name] = Package(
                    name=pin.name, version=present.version, line=pin.line, kept=present
                )
            else:
                by_name.append(pin)
        releases = located(by_name, plan, self._resolver, self.cache)
        return [*packages.values(), *map(self.provider.with_source_build, releases)]


def _is_for_uv(line: Line) -> bool:
    """Whether uv can read the line, and honour its options."""
    if line.values(*_PIPS_OWN_OPTIONS):
        return False
    return bool(line.url or (line.name and line.allowed))


def _options(plan: Plan) -> list[Line]:
    options = [relocated(line) for line in plan.lines if line.is_options]
    return [line for line in options if not line.values("--require-hashes")]


def _holding(plan: Plan, packages: Sequence[Package], unresolved: Sequence[Line]) -> list[Line]:
    """Make the lines that keep the installer from moving the stack, or what the list pins."""
    if any(line.hashes for line in unresolved):
        return _options(plan)
    stack = [package for package in packages if package.version and in_stack(package.name)]
    limits = [requirement_line(package.name, f"=={package.version}") for package in stack]
    others = [line for line in plan.lines if line.name and not in_stack(line.name)]
    limits += [line for line in others if line.versions and line.allowed]
    named = {line.name for line in unresolved if line.url}
    constraints = [bare(attrs.evolve(line, constraint=True)) for line in limits if line.name not in named]
    return [*_options(plan), *constraints]


def _left_to_pip(line: Line, failure: NoSolution) -> Finding:
    message = f"pip takes {line.requirement}: {quoted(failure)}"
    is_about_torch = any(needed.name in NEEDING_TORCH for needed in dependencies_in(failure))
    return Code.CONFLICT.warning(message) if is_about_torch else Code.LINE_UNCHECKED.note(message)


def _noted(lock: Lock, cause: str) -> Lock:
    note = Code.LINE_UNCHECKED.note(f"the task's installer takes the list: {cause}")
    return attrs.evolve(lock, plan=lock.plan.with_findings(note))


def _kept(plan: Plan) -> list[Package]:
    return [
        Package(name=kept.name, version=kept.version, line=Line(), kept=kept) for kept in kept_packages(plan)
    ]
