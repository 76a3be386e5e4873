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
from agent_torch.lock.culprits import Resolution, dependencies_in, flaw_of, quoted
from agent_torch.lock.dating import DatedResolver
from agent_torch.lock.includes import Includes, with_constraints
from agent_torch.lock.indexes import Indexes, indexes_of
from agent_torch.lock.offers import installed_stand_in, offered
from agent_torch.lock.planner import Leeway, Planner, lines_to_install
from agent_torch.lock.provider import MetadataProvider, folder_at
from agent_torch.lock.reconciler import Reconciler, Rules
from agent_torch.lock.release_files import check_hashes, packages_for
from agent_torch.lock.resolver import Problem, Resolver, SourceDown, bare
from agent_torch.lock.result import Lock, Package, is_built_for_torch
from agent_torch.model.choice import Candidate
from agent_torch.model.credentials import is_signed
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

    def __init__(self, planner: Planner, installer: Installer, scratch: Path, elsewhere: str | None) -> None:
        self._planner, self._installer = planner, installer
        self._setting = _apply_limits(installer, planner)
        planner.probe_host(planner.plan())
        plan = planner.plan()

        indexes = indexes_of(installer, _options(plan)).following(plan.document)
        self._elsewhere = elsewhere or indexes.elsewhere
        may_keep = not any(map(is_signed, indexes.urls))
        self.cache = uv_cache.UvCache(planner.settings, scratch, may_keep=may_keep)
        self._resolver = Resolver(indexes, [f"--python={installer.python}"], self.cache)
        codes = [line.code for line in plan.lines]
        self._mark = self.cache.mark_of([planner.worker, indexes.urls, self.day, *codes])
        is_pinned = all(line.pin for line in plan.lines if line.installs)
        self._resolver.prefers_cache = is_pinned and uv_cache.is_fresh(self._mark)

        self.provider = MetadataProvider(planner, self._resolver, installer.respelled)
        self._dated = DatedResolver(planner, self._resolver)
        self._rules = _InstallRules(planner, self._resolver)
        self._dependencies: list[Dependency] = []
        self._fault: UvError | None = None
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
        return self._dated.granted

    def lock(self) -> Lock:
        """Resolve the list. Raises NoBuildError if it cannot install, or InstallError if its indexes fail."""
        self._planner.probe_host(self._plan())
        lock = self._lock()
        # The resolve may have brought to light a wheel that the list does not name.
        return self._lock() if self._planner.probe_host(lock.plan) else lock

    def learn_dependencies(self, dependencies: Sequence[Dependency]) -> bool:
        """Note what has turned out to be needed of the stack. True if any of it is news."""
        new = [dependency for dependency in dependencies if dependency not in self._dependencies]
        self._dependencies += new
        return bool(new)

    def pass_over_sdists(self, name: str) -> bool:
        """Lock a wheel in the place of an sdist that only the date has brought. False for any other."""
        return self._dated.pass_over_sdists(name)

    def remember(self) -> None:
        """Let the next install of this list do without the network."""
        if self._resolver.was_online and not (self._fault or self._resolver.findings):
            self.cache.trim()
            uv_cache.renew(self._mark)

    def forget(self) -> None:
        """Have the next install of this list ask the network, as what was cached may be to blame."""
        with contextlib.suppress(OSError):
            self._mark.unlink()

    def _hold_torch_to_the_cutoff(self) -> None:
        """Bar the releases after the installer's cut-off."""
        if newest := self._resolver.finds(requirement_line("torch")):
            limit = requirement_line("torch", f"<={newest.version.public}")
            limit = attrs.evolve(limit, location=f"the last before {self.indexes.cutoff}")
            self._planner.revise(with_constraints(self._planner.document, [limit]))

    def _plan(self) -> Plan:
        return self._planner.plan(self._dependencies)

    def _lock(self) -> Lock:
        plan = self._plan()
        if self._elsewhere:
            return Lock(plan=_noted(plan, self._elsewhere), unresolved=list(map(relocated, plan.lines)))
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

    def _resolved(self) -> Lock:
        amend_conda_lines(self._planner, self._resolver, self._rules.resolves)
        resolution, packages = self._reconciled()
        plan, set_aside = resolution.plan.with_findings(*self._resolver.findings), self._rules.set_aside
        if failure := resolution.overruled:
            plan = plan.with_findings(Code.CONFLICT.note(f"the list's pins overrule this: {quoted(failure)}"))
        if self.indexes.unusual:
            return self._left_to_the_installer(plan)
        check_hashes(packages, resolution.pins, plan)

        left = {*set_aside, *self._rules.unread(plan)}
        unresolved = [line for line in lines_to_install(plan) if line in left]
        for line in (line for line in resolution.lines if line.values("--editable")):
            package = self.provider.provide(line, plan).package
            if package in packages and self._is_for_pip(package):
                packages.remove(package)
                unresolved.append(line)
        return Lock(
            plan=plan.with_findings(*itertools.starmap(_left_to_pip, set_aside.items())),
            packages=packages,
            unresolved=unresolved,
            holding=_holding(plan, packages, unresolved),
            as_of=self._planner.settings.day_with_origin,
            is_dated=self._dated.has_changed_an_answer,
        )

    def _reconciled(self) -> tuple[Resolution, list[Package]]:
        """Resolve the list, and again if only a source build turns out to need torch."""
        while True:
            setting = self._setting_with_installed()
            reconciler = Reconciler(self.provider, self._dated, self._rules, setting, self._dependencies)
            resolution = reconciler.reconcile()
            packages = self._packages(resolution)
            builds = filter(self.provider.builds_against_torch, packages)
            needed = [Dependency("torch", owner=f"the build of {package}") for package in builds]
            if resolution.plan.choice or not self.learn_dependencies(needed):
                return resolution, packages

    def _setting_with_installed(self) -> Problem:
        """Offer the resolver the installed packages that may stay, and have it prefer them."""
        staying = self._staying(self._plan()).values()
        stand_ins = [installed_stand_in(package, self._planner.given) for package in staying]
        preferred = tuple(requirement_line(package.name, f"=={package.version}") for package in staying)
        return self._setting.plus(offered(stand_ins, self.cache.scratch))._replace(preferred=preferred)

    def _staying(self, plan: Plan) -> Packages:
        """Find the installed packages that may meet a dependency on their name, wherever they came from."""
        given = self._planner.given
        if self.indexes.upgrades:
            return {name: package for name, package in given.items() if package.inherited}
        decided = {*NEEDING_TORCH, *plan.chosen_names}
        decided.update(line.name for line in plan.lines if _has_own_source(line) or line.hashes)
        decided.update(name for name, package in given.items() if is_built_for_torch(package))
        return {name: package for name, package in given.items() if name not in decided}

    def _packages(self, resolution: Resolution) -> list[Package]:
        plan, provide = resolution.plan, self.provider.provide
        kept, staying = _kept(plan), self._staying(plan)
        by_url = [line for line in resolution.lines if line.url and line.name not in kept]
        provided = (provide(line, plan).package for line in by_url)
        packages = {**kept, **{package.name: package for package in provided}}
        # The resolver's answer has only the stand-ins of these.
        unbuilt = {line.name: line for line in reversed(self.provider.unbuilt_urls())}
        by_name = []
        for pin in (pin for pin in resolution.pins if pin.name not in packages):
            present = staying.get(pin.name)
            if pin.line.url:
                packages[pin.name] = provide(unbuilt.get(pin.name, pin.line), plan).package
            elif present and present.version == pin.version:
                packages[pin.name] = Package(name=pin.name, version=pin.version, line=pin.line, kept=present)
            else:
                by_name.append(pin)
        releases = packages_for(by_name, plan, self._resolver)
        return [*packages.values(), *map(self.provider.with_source_build, releases)]

    def _is_for_pip(self, editable: Package) -> bool:
        """Whether it is a checkout, which only pip can leave in place."""
        if editable.is_late or folder_at(editable.line.url):
            return False
        return self._installer.can_take_over

    def _left_to_the_installer(self, plan: Plan) -> Lock:
        """Lock the chosen wheels alone. The installer adds what they need, and the whole list."""
        cause = self._fault.message if self._fault else f"it is set to use {self.indexes.unusual}"
        packages, lines = [], []
        for line, candidate in lines_to_install(plan).items():
            if candidate and candidate.download:
                packages.append(self.provider.provide(line, plan).package)
                pin = f"=={candidate.version}"
                line = requirement_line(candidate.name, pin, extras=line.extras, options=line.hashes)
            lines.append(line)
        if bound := [line.name for line in lines if line.index]:
            raise InstallError(f"only uv can hold {abridged(bound)} to an index, and {cause}")
        if self.indexes.first:
            raise InstallError(f"only uv can put the project's index before PyPI, and {cause}")
        packages += _kept(plan).values()
        spares = filter(None, (entry.line for entry in plan.entries if entry.stage is Step.SPARE))
        unresolved, holding = [*lines, *spares], _holding(plan, packages, lines)
        return Lock(plan=_noted(plan, cause), packages=packages, unresolved=unresolved, holding=holding)

    def _confirm_the_indexes(self, plan: Plan, fault: UvError) -> None:
        """Raise InstallError, while nothing has changed, if the task's installer would fail as uv has."""
        if not self._installer.can_take_over:
            raise SourceDown(f"the list cannot be resolved: {fault.message}", "mend that, and run again")
        given = self._planner.given
        probe = next((line for line in self._asked_by_name(plan) if not is_met(line.dependency, given)), None)
        if probe and not self._rules.installer_finds(probe):
            message = f"the package index fails for pip and for uv: {fault.message}"
            raise SourceDown(message, "run again later")

    def _asked_by_name(self, plan: Plan) -> Iterator[Line]:
        """List what an index must supply: lines, and then what the chosen wheels need but their libraries."""
        lines = lines_to_install(plan)
        yield from (line for line, candidate in lines.items() if line.is_by_name and not candidate)
        for wheel in filter(None, (candidate.wheel for candidate in plan.candidates)):
            for dependency in read_dependencies(self._planner.requires(wheel) or ()):
                if dependency.applies_to(plan.worker) and not in_stack(dependency.name):
                    yield requirement_line(dependency.name, str(dependency.versions))


class _InstallRules(Rules):
    """Tells which lines the task's installer must take, and which it may succeed with where uv fails."""

    def __init__(self, planner: Planner, resolver: Resolver) -> None:
        self._planner, self._resolver, self._installer = planner, resolver, resolver.indexes.installer
        leeway = Leeway.of(planner.plan())
        super().__init__(tolerates_conflicts=self._installer.legacy or leeway.tolerates_conflicts)

    def resolves(self, line: Line, candidate: Candidate | None = None) -> bool:
        """Whether the resolver gets this line. A flawed one it does, so that the list is refused."""
        if flaw_of(line):
            return True
        if line.values(*_PIPS_OWN_OPTIONS) or self._installer.has_own_rule_for(line):
            return False
        if not line.is_by_name:
            return bool(line.url)
        if self._installer.builds_itself(line) and not candidate:
            return self._resolver.finds(bare(line), "--no-build") is not None
        return True

    def excuses(self, line: Line, failure: NoSolution) -> bool:
        """Whether pip may yet install it: it may see a file that uv does not, or tolerate a conflict."""
        if _has_own_source(line) or not self._installer.can_take_over:
            return False
        if not self._resolver.finds(bare(line)):
            return self.installer_finds(line)
        present = {*self._planner.given, *NEEDING_TORCH}
        needed = [needed for needed in dependencies_in(failure) if needed.name not in present]
        return self.tolerates_conflicts and all(map(self._resolver.finds, needed))

    def installer_finds(self, line: Line) -> bool:
        scratch, lines = self._resolver.scratch, [*_options(self._planner.plan()), bare(line)]
        try:
            self._installer.install_aside(lines, Path(tempfile.mkdtemp(dir=scratch)), scratch)
        except InstallError:
            return False
        return True


def _apply_limits(installer: Installer, planner: Planner) -> Problem:
    """Give the planner the whole list and the installer's limits. Returns those that are for the resolver."""
    indexes = indexes_of(installer, ())
    includes = Includes(indexes, planner.settings)
    overrides = [line for line in includes.lines_in(indexes.overrides, is_constraints=False) if line.name]
    constraints = includes.lines_in(indexes.constraints, is_constraints=True)
    on_the_stack = [line for line in overrides if line.name in NEEDING_TORCH]
    planner.revise(with_constraints(includes.completed(planner.document), [*constraints, *on_the_stack]))
    # The plan drops a record's limits on another build's libraries. The installer's own hold.
    on_libraries = [bare(line) for line in constraints if is_torchs_library(line.name)]
    others = [bare(line) for line in overrides if line not in on_the_stack]
    return Problem().plus(on_libraries, overrides=others)


def _has_own_source(line: Line) -> bool:
    return bool(line.url or line.index)


def _options(plan: Plan) -> list[Line]:
    options = [relocated(line) for line in plan.lines if line.is_options]
    return [line for line in options if not line.values("--require-hashes")]


def _holding(plan: Plan, packages: Sequence[Package], unresolved: Sequence[Line]) -> list[Line]:
    """Make the lines that keep the installer from moving the stack, or what the list pins."""
    if any(line.hashes for line in unresolved):
        return _options(plan)
    stack = [package for package in packages if package.version and in_stack(package.name)]
    limits = [requirement_line(package.name, f"=={package.version}") for package in stack]
    by_name = [line for line in plan.lines if line.is_by_name]
    limits += [line for line in by_name if line.versions and not in_stack(line.name)]
    named = {line.name for line in unresolved if line.url}
    constraints = [bare(attrs.evolve(line, constraint=True)) for line in limits if line.name not in named]
    return [*_options(plan), *constraints]


def _left_to_pip(line: Line, failure: NoSolution) -> Finding:
    message = f"pip takes {line.requirement}: {quoted(failure)}"
    is_about_torch = any(needed.name in NEEDING_TORCH for needed in dependencies_in(failure))
    return Code.CONFLICT.warning(message) if is_about_torch else Code.LINE_UNCHECKED.note(message)


def _noted(plan: Plan, cause: str) -> Plan:
    return plan.with_findings(Code.LINE_UNCHECKED.note(f"the task's installer takes the list: {cause}"))


def _kept(plan: Plan) -> dict[str, Package]:
    packages = plan.kept.items()
    return {name: Package(name=name, version=kept.version, line=Line(), kept=kept) for name, kept in packages}
