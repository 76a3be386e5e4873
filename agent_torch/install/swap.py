"""The second pass: the real stack takes the place of the stand-ins, and of any older stack."""

from __future__ import annotations

from pathlib import Path
from typing import Collection, Mapping, Sequence

from packaging.specifiers import SpecifierSet

from agent_torch.environment.site import Environment, Packages
from agent_torch.facts.stack import CHOSEN, NEEDING_TORCH, in_stack, is_torchs_library
from agent_torch.inputs.locations import path_at
from agent_torch.install.installer import Installer
from agent_torch.install.reconcile import is_from, is_pick, is_same_url, outdated
from agent_torch.install.settle import built_names, installed_from, list_lines, relocated
from agent_torch.model.choice import Pick, Source
from agent_torch.model.entry import Stage
from agent_torch.model.line import Line, requirement_line
from agent_torch.model.requires import Need, applies, installed_needs, read_needs
from agent_torch.model.stand_in import StandIn
from agent_torch.model.versions import NEWEST, is_plain, overlap, version_within
from agent_torch.model.wheel import Installed, Wheel
from agent_torch.plan import Plan


class Swap:
    """What one stage of a plan still has to do in an environment, and the lines that do it.

    missing: the picks that the environment lacks.
    outdated: the names of the packages that must go.
    linked: what comes from the store, and not from the installer.
    """

    def __init__(self, plan: Plan, stage: Stage, environment: Environment, installer: Installer) -> None:
        self._plan, self._installer = plan, installer
        self._installed, self._inherited = environment.installed, environment.inherited
        entries = [entry for entry in plan.entries if entry.stage in (Stage.STACK, stage)]
        self._lines = [(relocated(entry.line), entry.pick) for entry in entries if entry.line]
        built = [entry.pick for entry in plan.entries if entry.stage is Stage.BUILD]
        picks = [pick for pick in plan.picks if pick not in built]
        self._picks = [pick for pick in picks if stage is Stage.OPTIONAL or not pick.optional]
        self._sources = {line.name: relocated(line) for line in plan.lines if line.url and line.installs}
        self._cached: Mapping[Wheel, Path] = {}
        self.linked: Packages = {}
        self._survey()

    def use(self, cached: Mapping[Wheel, Path], linkable: Packages) -> None:
        """Take these wheels from this machine's files, and link what is needed of the ``linkable``."""
        self._cached = cached
        self._survey()
        needs, missing = self._needs(linkable), {pick.name for pick in self.missing}
        libraries = {need.name for need in needs if self._is_by_name(need)}
        # Where needs contradict each other, each installer has its own way out.
        libraries -= {need.name for need in needs if not self._is_met(need, self._after(linkable))}
        self.linked = {name: package for name, package in linkable.items() if name in missing | libraries}

    def lacking(self, coming: Packages) -> list[Need]:
        """What the installer's indexes must supply of the stack beside these: one need for each project."""
        packages, needs = self._after(coming), self._needs(coming)
        # A torch that is only expected has yet to be found.
        unmet = [need for need in needs if need.name == "torch" or not self._is_met(need, packages)]
        lacking = []
        for name in dict.fromkeys(need.name for need in unmet if self._is_by_name(need)):
            same = [need for need in needs if need.name == name]
            if overlap(*(need.versions for need in same)) and not any(need.url for need in same):
                lacking.append(Need(name, SpecifierSet(",".join(str(need.versions) for need in same))))
        return lacking

    def allows(self, name: str, sha256: str) -> bool:
        """Whether the list's hashes, if it has any, admit this file."""
        hashes = [option.value for line, _ in self._lines if line.name == name for option in line.hashes]
        return not self._plan.request.hash_locked or f"sha256:{sha256}" in map(str.lower, hashes)

    @property
    def unlinked(self) -> list[Pick]:
        """The missing picks that are left to the installer."""
        return [pick for pick in self.missing if pick.name not in self.linked]

    @property
    def present(self) -> list[Pick]:
        """The chosen builds that are there already."""
        return [
            pick for pick in self._picks if pick.name in self._right and pick.source is not Source.INSTALLED
        ]

    @property
    def options(self) -> list[Line]:
        return [line for line, _ in self._lines if line.is_options]

    @property
    def kept(self) -> list[str]:
        return [pick.name for pick in self._picks if pick.source is Source.INSTALLED]

    def needs_installer(self, rest: Sequence[Line]) -> bool:
        """Whether the installer has anything to do, for the stack or for the rest of the list."""
        if self.unlinked or any(self._may_change(*pair) for pair in self._lines):
            return True
        needs = [*self._needs(self.linked), *(line.need for line in rest if line.installs)]
        packages = self._after(self.linked)
        return not all(self._is_met(need, packages) for need in needs)

    @property
    def loses_extras(self) -> bool:
        """Whether a line becomes a bare URL, which has no extras. A lock lists what they would bring."""
        bare = [line for line, pick in self._lines if pick in self.unlinked and self._needs_bare_url(line)]
        return any(line.extras for line in bare) and not self._plan.request.hash_locked

    @property
    def stand_ins(self) -> list[StandIn]:
        """Those that last through this pass, for packages that the installer must leave as they are."""
        return [
            *map(self._holding, self.kept),
            *self._of_linked(),
            *self._other_flavours(),
            *self._of_spares(),
        ]

    def lines(self, scratch: Path) -> list[Line]:
        hashed, stand_ins = self._plan.request.hash_locked, self.stand_ins
        held = {stand_in.name for stand_in in stand_ins}
        lines = [stand_in.line(scratch, hashed=hashed) for stand_in in stand_ins]
        return [*lines, *(self._line(line, pick) for line, pick in self._lines if line.name not in held)]

    def _survey(self) -> None:
        self._right = set(filter(None, map(self._name_if_right, self._picks)))
        self.outdated = outdated(self._picks, self._right, self._installed, self._plan)
        spares = {pick.name: pick.version for pick in self._plan.spares if pick.name in self._installed}
        self.outdated |= {name for name in spares if self._installed[name].version != spares[name]}
        self._right -= self.outdated
        in_this_pass = {pick.name for _, pick in self._lines if pick}
        self.missing = [
            pick for pick in self._picks if pick.name in in_this_pass - self._right - {*self.kept}
        ]

    def _name_if_right(self, pick: Pick) -> str | None:
        package = self._installed.get(pick.name)
        if package is None:
            return None
        if pick.source is Source.INSTALLED:
            # An earlier task's package may hide the image's.
            is_right = package == pick.kept
        elif pick.source is Source.OWN:
            is_right = pick.name not in self._sources or is_from(package, self._sources[pick.name])
        elif package.inherited and self._installer.is_uv:
            is_right = False
        else:
            path = pick.wheel and self._cached.get(pick.wheel)
            is_right = is_pick(package, pick) or bool(path and is_same_url(package.url or "", path.as_uri()))
        return pick.name if is_right else None

    def _after(self, coming: Packages) -> Packages:
        """What the environment holds once the outdated packages have made way for these."""
        staying = {name: package for name, package in self._installed.items() if name not in self.outdated}
        # A missing pick that is there is the system's, and will be hidden.
        for pick in self.missing:
            staying.pop(pick.name, None)
        return {**staying, **coming}

    def _needs(self, coming: Packages) -> list[Need]:
        """All that the stack needs then, of its own projects and of others."""
        roots = [need for need in self._plan.request.needs if in_stack(need.name)]
        roots = [need for need in roots if need.name not in built_names(self._plan)]
        roots += [line.need for line, _ in self._lines if line.installs]
        replaceable = {
            name: package for name, package in self._after(coming).items() if name not in self.kept
        }
        return [*installed_needs(roots, replaceable, self._plan.worker), *self._needs_of_kept()]

    def _is_by_name(self, need: Need) -> bool:
        """Whether an installer would look this project of the stack up in its indexes."""
        pick = next((pick for pick in self._picks if pick.name == need.name), None)
        if pick:
            return pick in self.missing and pick.source in (Source.PYPI, Source.PAGE)
        return is_torchs_library(need.name) and need.name not in self._sources

    def _of_linked(self) -> list[StandIn]:
        needs = [need for need in self._needs(self.linked) if need.name not in (*self.linked, *NEEDING_TORCH)]
        return [
            StandIn(name, package.version, [need for need in needs if need.owner == name])
            for name, package in self.linked.items()
        ]

    def _is_met(self, need: Need, packages: Packages) -> bool:
        if self._is_covered(need):
            return True
        package = packages.get(need.name)
        return package is not None and any(map(need.admits_release, package.stands_for))

    def _is_covered(self, need: Need) -> bool:
        """Whether what is needed is for other GPUs, or would overwrite the worker's own flavour of it."""
        if any(pick.name == need.name for pick in self._plan.spares):
            return True
        row = CHOSEN.get(need.name)
        if row is None or need.name not in row.flavours:
            return False
        present = [pick.name for pick in self._picks if pick.name in row.flavours]
        if "torch" in self.kept and not present:
            present = [name for name in row.flavours if name in self._installed]
        return bool(present) and need.name not in present

    def _of_spares(self) -> list[StandIn]:
        absent = [pick for pick in self._plan.spares if pick.name not in self._after({})]
        return [StandIn(pick.name, pick.version) for pick in absent if pick.version]

    def _other_flavours(self) -> list[StandIn]:
        needs = [need for need in self._plan.request.needs if need.name in CHOSEN and self._is_covered(need)]
        stand_ins = []
        for name in dict.fromkeys(need.name for need in needs):
            version = version_within(*(need.versions for need in needs if need.name == name))
            stand_ins.append(StandIn(name, version or NEWEST))
        return stand_ins

    def _holding(self, name: str) -> StandIn:
        """A stand-in for a package that stays, so that no installer can replace it or fail to see it."""
        package = self._kept_package(name)
        needs = [need for need in self._plan.request.needs if need.name == name]
        versions = [package.version, *package.stands_for]
        version = next(
            (each for each in versions if all(need.admits(each) for need in needs)), package.version
        )
        return StandIn(name, version, self._needs_of_kept(name))

    def _needs_of_kept(self, *names: str) -> list[Need]:
        """What the kept packages' extras bring, and what an earlier task's published torch needs besides."""
        needs = []
        for name in names or self.kept:
            package, worker = self._kept_package(name), self._plan.worker
            extras = [extra for line, _ in self._lines if line.name == name for extra in line.extras]
            extras += [
                extra for need in self._plan.request.needs if need.name == name for extra in need.extras
            ]
            is_complete = package.inherited or not is_plain(package.version)
            for need in read_needs(package.requires, name):
                is_wanted = need.applies_to(worker, extras) and need.name not in NEEDING_TORCH
                if is_wanted and not (is_complete and need.applies_to(worker)):
                    needs.append(need)
        return needs

    def _kept_package(self, name: str) -> Installed:
        return next(pick.kept for pick in self._picks if pick.name == name and pick.kept)

    def _line(self, line: Line, pick: Pick | None) -> Line:
        if not (pick and line.url and line.installs):
            return line
        if pick.name in self._right and not self._may_change(line, pick):
            # pip would download the file again. A pin also brings back any dependency that is missing.
            return pin_of(self._installed[pick.name], line)
        url = line.url
        if pick.wheel and pick.wheel in self._cached:
            url = self._cached[pick.wheel].as_uri() + (
                f"#sha256={pick.wheel.sha256}" if pick.wheel.sha256 else ""
            )
        if self._needs_bare_url(line):
            code = " ".join([url, *(option.text for option in line.hashes)])
            return Line(code=code, name=pick.name, url=url, options=line.hashes)
        if url == line.url:
            return line
        return requirement_line(pick.name, url=url, extras=line.extras, options=line.hashes)

    def _needs_bare_url(self, line: Line) -> bool:
        """Whether the legacy resolver would keep the system's package, as it does for any URL with a name."""
        return self._installer.legacy and line.name in self._inherited and "://" in (line.url or "")

    def _may_change(self, line: Line, pick: Pick | None) -> bool:
        """Whether the line names a file of the user's on this machine, which may have been built again."""
        is_own = pick is not None and pick.source is Source.OWN
        return is_own and bool(line.url and path_at(line.url)) and "/sha256-" not in (line.url or "")


def holding_lines(plan: Plan, given: Collection[Line], before: Packages, installed: Packages) -> list[Line]:
    """The rest of the list for a later pass, so that what the stack depends on cannot displace it.

    given: the lines of the first pass. Nothing of those is fetched or built again, and one that the agent
    has skipped, or has kept for later, stays out.
    """
    lines = []
    for line in list_lines(plan):
        if line not in given or not line.installs:
            lines.append(line)
        elif not line.name:
            lines += [pin_of(package, line) for package in installed_from(line, installed)]
        elif line.name in installed and applies(line.marker, plan.worker):
            versions = [each[line.name].version for each in (installed, before) if line.name in each]
            if line.url:
                lines.append(pin_of(installed[line.name], line))
            elif any(map(line.need.admits, versions)):
                lines.append(line)
    return lines


def limiting_constraints(needs: Sequence[Need], lines: Sequence[Line]) -> list[Line]:
    """Constraints for all that the list's packages need, which the legacy resolver would overlook."""
    named = {line.name for line in lines}
    ranges: dict[str, SpecifierSet] = {}
    for need in needs:
        if need.versions and need.name not in named and not in_stack(need.name):
            ranges[need.name] = ranges.get(need.name, SpecifierSet()) & need.versions
    return [requirement_line(name, str(versions), constraint=True) for name, versions in ranges.items()]


def pin_of(package: Installed, line: Line) -> Line:
    return requirement_line(package.name, f"=={package.version}", extras=line.extras, options=line.hashes)
