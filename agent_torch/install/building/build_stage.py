"""The source builds of one install: which lines are among them, and their part in each step."""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Iterable, Mapping, Sequence

import attrs
from packaging.version import Version

from agent_torch.environment.site import Environment
from agent_torch.facts.source_builds import project_in_repository
from agent_torch.facts.stack import in_stack
from agent_torch.install.building.build_receipts import Remembered, built_in, make_of
from agent_torch.install.building.side_installer import SideInstaller
from agent_torch.install.building.source_package import SourcePackage
from agent_torch.install.building.watch import Watch
from agent_torch.install.installer import Installer
from agent_torch.install.reconcile import is_pick
from agent_torch.install.settle import built_names, list_lines, relocated
from agent_torch.model.entry import Entry, Stage, add
from agent_torch.model.errors import InstallError
from agent_torch.model.findings import Code, Report, enumerated
from agent_torch.model.line import Line, requirement_line
from agent_torch.model.requires import Need, installed_needs, read_needs
from agent_torch.model.settings import Settings
from agent_torch.model.stand_in import StandIn
from agent_torch.model.versions import CPU, NEWEST, public_version, version_within
from agent_torch.model.wheel import Installed
from agent_torch.plan import Plan

if TYPE_CHECKING:
    from agent_torch.install.building.builder import Builder

_DEPENDENCIES = "clearml-agent-torch-builds"


@attrs.define(slots=False)
class Builds:
    """Finds the lines that need torch to build, holds them back, and installs them after it.

    environ: the task's variables.
    found: the lines that have turned out to need torch.
    """

    installer: Installer
    environment: Environment
    settings: Settings
    environ: Mapping[str, str]
    scratch: Path
    report: Report
    found: list[Line] = attrs.field(factory=list, init=False)
    _is_watching: bool = attrs.field(default=True, init=False)
    _packages: dict[Line, SourcePackage] = attrs.field(factory=dict, init=False)
    # For each line that is done: the torch that it is for, and the name that it is installed under.
    _done: dict[Line, tuple[str, str | None]] = attrs.field(factory=dict, init=False)

    def staged(self, plan: Plan) -> Plan:
        """The plan, with the lines that were found among its source builds."""
        entries = [
            attrs.evolve(entry, stage=Stage.BUILD) if _line_of(entry, Stage.LIST) in self.found else entry
            for entry in plan.entries
        ]
        listed = {line.name for line in _lines(plan, Stage.LIST)} | built_names(plan)
        # What we have built for a package of an earlier task may have to follow torch.
        needed = {need.name for need in plan.request.needs} - listed
        earlier = [each for each in built_in(self.environment) if each.name in needed and not each.url]
        pins = [requirement_line(each.name, f"=={each.version.public}") for each in earlier]
        releases = {line.name: line for line in (*pins, *self.found) if not line.url}
        unlisted = [add(line, "a package needs it") for name, line in releases.items() if name not in listed]
        entries += [attrs.evolve(entry, stage=Stage.BUILD) for entry in unlisted]
        return attrs.evolve(plan, entries=tuple(entries))

    def find_evident(self, plan: Plan) -> None:
        """Find what a folder, a known repository or an earlier install tells. Nothing else is fetched."""
        built = {package.name for package in built_in(self.environment)}
        for line in _lines(plan, Stage.LIST):
            if line in self.found or line.wheel or line.name == "torch":
                continue
            present = self.environment.installed.get(line.name or "")
            if present and not line.url and line.need.admits(present.version):
                is_build = line.name in built
            elif line in self._remembered:
                is_build = line.pin is not None or self._needs_torch(plan, line, perhaps=True)
            elif line.url and self._package(plan, line).folder:
                is_build = self._needs_torch(plan, line)
            else:
                is_build = bool(line.url and project_in_repository(line.url))
            if is_build:
                self.found.append(line)

    def attempt(
        self,
        plan: Plan,
        lines: Sequence[Line],
        install: Callable[[Sequence[Line]], object],
        failure: type[Exception],
    ) -> bool:
        """Watch ``install``, which takes ``lines`` and those that it is given. False if it must run again."""
        if not self._is_watching:
            install([])
            return True
        watch = Watch(self.scratch, hides=_replaces(plan, self.environment.installed.get("torch")))
        is_held = any(line.name == "torch" and (line.constraint or line.wheel) for line in lines)
        try:
            with watch.over(self.environment.interpreter):
                install([watch.decoy()] if is_held else [])
        except failure:
            if self.installer.is_uv and is_held and not watch.has_noticed:
                watch.replay(self._side(plan), lines)
            if not watch.has_noticed:
                raise
            if not self._find_noticed(plan, watch.sdists):
                self.report("no listed source explains why a build wanted torch; leaving it to the installer")
                self._is_watching = False
            return False
        # The agent passes over a post package that fails.
        if listed := [pin for pin in watch.sdists if pin.name in plan.request.projects]:
            present = Environment(self.environment.python).installed
            if absent := [pin for pin in listed if pin.name not in present]:
                return not self._find_noticed(plan, absent)
        return True

    def hold_back(self, plan: Plan) -> list[Line]:
        """Hide the builds from the installer, and return the lines of the stand-ins that take their place."""
        versions = {}
        for line, package in self._of(plan).items():
            name = self._done[line][1] if line in self._done else package.name
            built = self.environment.installed.get(name or "") if line in self._done else None
            # An older pip keeps an editable's metadata in its folder, where we cannot hide it.
            if name and not (built and built.inherited):
                version = built.version if built else package.version
                versions[name] = version or version_within(line.need.versions) or NEWEST
        if versions:
            self.environment.park(versions)
        hashed = plan.request.hash_locked
        return [StandIn(name, versions[name]).line(self.scratch, hashed=hashed) for name in versions]

    def stack_needs(self, plan: Plan) -> list[Need]:
        """What the builds need of the stack, as far as that is known by now."""
        needs = []
        for line, package in self._of(plan).items():
            needs.append(Need("torch", owner=f"the build of {package}"))
            if line.url and line not in self._done and package.tree:
                declared = read_needs(package.tree.requires, str(package))
                needs += [need for need in declared if need.applies_to(plan.worker, line.extras)]
        return [need for need in (*needs, *self._dependencies(plan)) if in_stack(need.name)]

    def check(self, plan: Plan) -> None:
        """Raise CompilerError for a compiler that will be missed, if the plan tells which."""
        if plan.build and plan.build.backend:
            for package in self._of(plan).values():
                self._builder(plan, package).check()

    def install(self, plan: Plan) -> bool:
        """Install each build for the torch that is there now. False if that has been done before."""
        torch, packages = self.environment.installed.get("torch"), self._of(plan)
        if torch is None and packages:
            names = enumerated(packages.values())
            raise InstallError(f"torch is needed to build {names}, and is not installed", "list torch too")
        if torch is None:
            return False
        make = make_of(torch)
        self._remove_strays(make)
        pending = [line for line in packages if line not in self._done or self._done[line][0] != make]
        for line in pending:
            self._done[line] = make, self._builder(plan, packages[line]).install()
        self._remember([line for line in pending if line in self.found])
        return bool(pending)

    def lack_dependencies(self, plan: Plan) -> bool:
        """Whether a built package needs something that is not there. A locked file lists all it installs."""
        needs, installed = self._dependencies(plan), self.environment.installed
        are_met = all(need.name in installed and need.admits(installed[need.name].version) for need in needs)
        return not (are_met or plan.request.hash_locked)

    def dependencies_line(self, plan: Plan) -> Line:
        """The line of a stand-in that depends on all that the built packages do."""
        names = [name for _, name in self._done.values()]
        direct = [need for need in self._dependencies(plan) if need.owner in names]
        return StandIn(_DEPENDENCIES, Version("0"), direct).line(self.scratch)

    def _dependencies(self, plan: Plan) -> list[Need]:
        """What the built packages need, and so on, short of what the stack needs in its turn."""
        roots = [Need(name, extras=line.extras) for line, (_, name) in self._done.items() if name]
        built = {root.name for root in roots}
        installed = self.environment.installed
        others = {name: each for name, each in installed.items() if name in built or not in_stack(name)}
        return [need for need in installed_needs(roots, others, plan.worker) if need.owner]

    def _find_noticed(self, plan: Plan, sdists: Sequence[Line]) -> bool:
        """Find the sources behind a watch's notes: those that are sure to need torch, else those that may."""
        listed = [line for line in _lines(plan, Stage.LIST) if not line.wheel and line.name != "torch"]
        noticed = [line for line in listed if line.url]
        told = {package.name for package in self._of(plan).values()}
        if sdists:
            told.update(self._name_if_any(plan, line) for line in noticed)
        by_name = {line.name: line for line in listed}
        releases = [by_name.get(pin.name, pin) for pin in sdists if pin.name not in told]
        new = [line for line in (*noticed, *releases) if self._needs_torch(plan, line)]
        new = new or [*releases, *(line for line in noticed if self._needs_torch(plan, line, perhaps=True))]
        if new:
            self.found += new
            names = enumerated(self._package(plan, line) for line in new)
            self.report(f"the build of {names} needs torch, so it comes after torch; installing the rest")
        return bool(new)

    def _needs_torch(self, plan: Plan, line: Line, *, perhaps: bool = False) -> bool:
        try:
            tree = self._package(plan, line).tree
        except InstallError as error:
            self.report(f"{error.message}\nleaving it to the installer")
            return False
        return tree is not None and (tree.may_need_torch if perhaps else tree.needs_torch)

    def _name_if_any(self, plan: Plan, line: Line) -> str | None:
        # ``_needs_torch`` reports a source that cannot be fetched.
        with contextlib.suppress(InstallError):
            return self._package(plan, line).name
        return None

    def _remove_strays(self, make: str) -> None:
        """Remove what was built for another torch. It would fail on import, also where it is optional."""
        built = built_in(self.environment)
        if strays := sorted(each.name for each in built if built[each].torch != make):
            self.report(f"removing what was built for another torch: {', '.join(strays)}")
            self.environment.park(strays)
            self.environment.restore(strays)

    def _remember(self, lines: Iterable[Line]) -> None:
        """Note the lines for later tasks, also as the pins that this task's record will have."""
        lines = [line for line in lines if not self._packages[line].folder]
        releases = [self.environment.installed.get(line.name or "") for line in lines if not line.url]
        pins = [requirement_line(each.name, f"=={each.version}") for each in releases if each]
        try:
            self._remembered.add([*lines, *pins])
        except OSError as error:
            self.report(Code.CACHE_UNUSABLE.note(f"cannot note the source builds: {error.strerror}"))

    @functools.cached_property
    def _remembered(self) -> Remembered:
        return Remembered(self.settings.cache_dir)

    def _of(self, plan: Plan) -> dict[Line, SourcePackage]:
        return {line: self._package(plan, line) for line in _lines(plan, Stage.BUILD)}

    def _package(self, plan: Plan, line: Line) -> SourcePackage:
        if line not in self._packages:
            package = SourcePackage(line, self._side(plan, line.name), self.environment.interpreter)
            # As with any installer, a release that is there and meets a range stays.
            for each in () if line.url or line.pin else built_in(self.environment):
                if each.name == line.name and not each.url and line.need.admits(each.version):
                    package = package.pinned(public_version(each.version))
            self._packages[line] = package
        return self._packages[line]

    def _side(self, plan: Plan, name: str | None = None) -> SideInstaller:
        """The installer with the list's indexes, and its constraints on one project."""
        options = [
            line
            for line in list_lines(plan)
            if (line.is_options and not line.values("--requirement", "--require-hashes"))
            or (line.constraint and name and line.name == name)
        ]
        return SideInstaller(self.installer, options, self.scratch)

    def _builder(self, plan: Plan, package: SourcePackage) -> Builder:
        # Most lists build nothing, and need not load the store.
        from agent_torch.install.building.builder import Builder
        from agent_torch.install.building.kept_wheels import KeptWheels
        from agent_torch.install.building.toolchain import Toolchain

        torch = plan.build if plan.build and plan.build.backend else self.environment.installed["torch"]
        return Builder(
            package=package,
            release=torch.version,
            toolchain=Toolchain(torch.backend or CPU, plan.worker, self.environ),
            plan=plan,
            environment=self.environment,
            installer=self._side(plan),
            kept=KeptWheels(self.settings, self.report),
            reaches_publishers=not (self.settings.offline or self.settings.extensions_url),
            report=self.report,
        )


def _replaces(plan: Plan, torch: Installed | None) -> bool:
    pick = plan.choice.torch if plan.choice else None
    return bool(pick and torch and pick.source.is_published and not is_pick(torch, pick))


def _line_of(entry: Entry, stage: Stage) -> Line | None:
    """The entry's line, if it installs something in that stage."""
    if entry.stage is not stage or not entry.applies:
        return None
    return relocated(entry.line) if entry.line and entry.line.installs else None


def _lines(plan: Plan, stage: Stage) -> list[Line]:
    return list(filter(None, (_line_of(entry, stage) for entry in plan.entries)))
