"""What passes between the plan and the resolver: the stack one way, and the packages' limits the other.

The resolver meets the stack as stand-ins, wheels with metadata and no files, in a temporary folder.
"""

from __future__ import annotations

from pathlib import Path
from typing import Collection, Iterable, Iterator, Mapping, Sequence

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.environment.site import Packages, is_met
from agent_torch.facts.releases import releases
from agent_torch.facts.stack import CHOSEN, FAMILY, NEEDING_TORCH, PROJECTS, in_stack, is_torchs_library
from agent_torch.lock.resolver import Pin, Problem
from agent_torch.model.choice import Requirement, Source
from agent_torch.model.entry import Action, keep
from agent_torch.model.findings import Code, Finding
from agent_torch.model.line import Line, requirement_line
from agent_torch.model.requires import Dependency, read_dependencies
from agent_torch.model.stand_in import StandIn, page_of
from agent_torch.model.versions import NEWEST, is_plain, public_version, release_of
from agent_torch.model.wheel import Installed
from agent_torch.plan import Plan
from agent_torch.projects import project_named

# uv offers our pages to isolated builds too, which need real files. So each stand-in there depends on this
# one, which only a constraint leads to; and constraints do not reach those builds.
GATE = StandIn.outranking("clearml-agent-torch-stand-ins", Version("0"))


def offered(stand_ins: Iterable[StandIn], scratch: Path) -> list[Line]:
    """Write a page of stand-ins for a resolver to choose from, and return the lines that offer it."""
    gate = f"{GATE.name}=={GATE.version}"
    gated = [attrs.evolve(stand_in, requires=(*stand_in.requires, gate)) for stand_in in stand_ins]
    return [page_of(gated, scratch), as_constraint(GATE.line(scratch))] if gated else []


def as_constraint(line: Line) -> Line:
    return requirement_line(line.name, line.versions, url=line.url, constraint=True)


def only_releases(allowed: Collection[Version], known: Iterable[Version]) -> Line:
    """Make the constraint that holds torch to some releases. Its bounds keep out the unknown ones."""
    oldest, newest = min(allowed), max(allowed)
    between = (version for version in sorted(set(known)) if oldest < version < newest)
    barred = [f"!={version}" for version in between if version not in allowed]
    return requirement_line("torch", ",".join([f">={oldest}", f"<={newest}", *barred]), constraint=True)


def installed_stand_in(package: Installed, installed: Packages, *, without: Collection[str] = ()) -> StandIn:
    """Describe a package that may stay, ``without`` its dependencies on some projects."""
    requires = []
    for dependency in read_dependencies(package.requires):
        if dependency.name in without:
            continue
        if is_met(dependency, installed) or _may_be_added(dependency, package):
            requires.append(dependency.requirement + (f" ; {dependency.marker}" if dependency.marker else ""))
    return StandIn(package.name, package.version, tuple(requires))


def _may_be_added(dependency: Dependency, owner: Installed) -> bool:
    """Whether we may install what a package lacks today. An image's or a vendor's is not ours to complete."""
    if dependency.is_for_an_extra:
        # ROCm's extras name the kernels of every GPU.
        return not is_torchs_library(dependency.name)
    return is_plain(owner.version) and not owner.inherited


def kept_stand_in(package: Installed) -> StandIn:
    """Describe a package of the stack that the choice has kept. A snapshot stands for its release."""
    stand_in = installed_stand_in(package, {}, without=NEEDING_TORCH)
    return attrs.evolve(stand_in, version=package.stands_for[-1]) if package.version.pre else stand_in


def rivals(plan: Plan, installed: Collection[str]) -> set[str]:
    """Name what is for other GPUs, and what would overwrite the worker's own flavour of a project."""
    names = {spare.name for spare in plan.spares}
    staying = set(installed if "torch" in plan.kept else ())
    for flavours in (set(row.flavours) for row in PROJECTS):
        if present := flavours & plan.chosen_names or flavours & staying:
            names |= flavours - present
    return names


def follows_torch(line: Line, plan: Plan) -> bool:
    """Whether the line is for a part of the stack that follows torch's release."""
    candidate = plan.candidate(line.name)
    if candidate is None:
        return in_stack(line.name) and not line.url
    if candidate.source is Source.OWN:
        return candidate.name == "torch" and candidate.version is not None
    return candidate.source is not Source.BUILD


def called_by(plan: Plan) -> list[Dependency]:
    """List the companions that a chosen release calls and does not declare, and that the plan lacks."""
    published = [candidate for candidate in plan.candidates if candidate.source.is_published]
    called = [
        Dependency(name, owner=caller.name)
        for caller in published
        if caller.name in CHOSEN and caller.version
        for name, versions in CHOSEN[caller.name].calls.items()
        if release_of(caller.version) in SpecifierSet(versions)
    ]
    return [dependency for dependency in called if dependency.name not in plan.chosen_names]


def note_on_called(dependency: Dependency) -> Finding:
    message = f"{dependency.name} is added, as this {dependency.owner} calls it"
    if on_system := CHOSEN[dependency.name].needs_on_system:
        message += f"; it loads only where the system has {on_system}"
    return Code.LIMITED_SUPPORT.note(message)


class ReleaseMenu:
    """Offers the resolver a stand-in for each release of the stack that could be chosen.

    torches: the versions of torch that run on the worker.
    """

    def __init__(self, plan: Plan, torches: Sequence[Version]) -> None:
        self._plan, self._torches = plan, torches
        needed = [candidate for candidate in plan.candidates if not candidate.optional]
        self._versions = {candidate.name: candidate.version for candidate in needed}

    def stack(self, setting: Problem, taken: Collection[str], scratch: Path) -> tuple[list[Line], Problem]:
        """Make the stack's requirements, and the setting that offers their stand-ins.

        taken: the projects that the list gets from a source of its own.
        """
        projects = [row.name for row in PROJECTS if row.chosen]
        names = [name for name in ("torch", *projects) if name not in taken]
        stand_ins, constraints, asked = [], [], []
        for name in names:
            if chosen := self._fixed_version(name):
                asked.append(StandIn(name, chosen, self._fixed_requires(name, chosen)).line(scratch))
                constraints.append(as_constraint(asked[-1]))
                continue
            offers, barred = self._torch_offer() if name == "torch" else self._project_offer(name)
            stand_ins += offers
            constraints += barred
            if name in self._versions:
                asked.append(requirement_line(name, str(self._range_of(name))))
        excluded = rivals(self._plan, ()).difference(names)
        return asked, setting.plus([*offered(stand_ins, scratch), *constraints], excluded=excluded)

    def _fixed_version(self, name: str) -> Version | None:
        """Find the version of a candidate in which the resolver has no say."""
        is_open = len(self._torches) > 1 if name == "torch" else _is_open(name, self._plan)
        if is_open or name not in self._versions:
            return None
        kept = self._plan.kept.get(name)
        return kept_stand_in(kept).version if kept else self._versions[name]

    def _fixed_requires(self, name: str, version: Version) -> tuple[str, ...]:
        takes = None if name == "torch" else self._declared(name).get(public_version(version))
        # The plan may hold a pair that the facts do not, and has warned of it.
        return (f"torch{takes}",) if takes and self._suits(takes) else ()

    def _torch_offer(self) -> tuple[list[StandIn], list[Line]]:
        stand_ins = [StandIn.outranking("torch", version) for version in self._torches]
        # A package may ask for the build by its suffix.
        stand_ins += [StandIn("torch", version) for version in self._torches if version.local]
        return stand_ins, [only_releases(set(map(public_version, self._torches)), releases())]

    def _project_offer(self, name: str) -> tuple[list[StandIn], list[Line]]:
        """Make a stand-in for each release that could be chosen, and a constraint against the other ones."""
        chosen = self._versions.get(name)
        stand_ins = [StandIn.outranking(name, chosen)] if chosen else []
        declared = self._declared(name)
        if not declared:
            versions = [*project_named(name).known_releases(), NEWEST]
            return [*stand_ins, *(StandIn.outranking(name, version) for version in versions)], []
        barred = []
        for version, takes in declared.items():
            if self._suits(takes):
                stand_ins.append(StandIn.outranking(name, version, (f"torch{takes}",)))
            elif chosen is None or public_version(chosen) != version:
                barred.append(f"!={version}")
        return stand_ins, [requirement_line(name, ",".join(barred), constraint=True)]

    def _declared(self, name: str) -> Mapping[Version, SpecifierSet]:
        """Find the torch that each known release declares. No such range admits a nightly or a snapshot."""
        has_snapshot = any(torch.is_prerelease for torch in self._torches)
        if has_snapshot or not CHOSEN[name].declares_torch:
            return {}
        return project_named(name).known_releases()

    def _suits(self, takes: SpecifierSet) -> bool:
        return any(torch in takes for torch in self._torches)

    def _range_of(self, name: str) -> SpecifierSet:
        """Give the list's own range, unless the plan has had to leave it."""
        listed, chosen = _requirement(name, self._plan).range, self._versions[name]
        return listed if chosen is None or listed.contains(chosen, prereleases=False) else SpecifierSet()


def dependencies_shown(pins: Sequence[Pin]) -> list[Dependency]:
    """Tell what packages need, as far as a resolver's answer does: it has names, and no ranges."""
    dependencies = []
    for pin in pins:
        users = [user for user in pin.users if not in_stack(user) or pin.name in NEEDING_TORCH]
        dependencies += [
            Dependency(pin.name, extras=pin.line.extras, owner=user) for user in sorted(users, key=in_stack)
        ]
    return dependencies


def limits_from(plan: Plan, pins: Sequence[Pin], *, exact: bool) -> Iterator[Dependency]:
    """Turn what the packages have chosen of the stack into an upper limit on torch, or into each pin."""
    names, operator = (NEEDING_TORCH, "==") if exact else (["torch"], "<=")
    open_names = [name for name in names if _is_open(name, plan)]
    for pin in (pin for pin in pins if pin.name in open_names):
        version = public_version(pin.version)
        if version != NEWEST and not version.is_prerelease:
            owner = next((user for user in pin.users if not in_stack(user)), "the list")
            yield Dependency(pin.name, SpecifierSet(f"{operator}{version}"), owner=owner)


def open_companions(plan: Plan) -> set[str]:
    """Name the packages whose release the choice has taken from several that may fit its torch."""
    names = {candidate.name for candidate in plan.candidates if candidate.source.is_published}
    names.update(caps_of(plan))
    return {name for name in names.intersection(NEEDING_TORCH).difference(FAMILY) if _is_open(name, plan)}


def _is_open(name: str, plan: Plan) -> bool:
    """Whether the list leaves a project's release to be chosen."""
    requirement = _requirement(name, plan)
    return not (requirement.pin or requirement.own)


def _requirement(name: str, plan: Plan) -> Requirement:
    return plan.request.requirements.get(name, Requirement(name=name))


def caps_of(plan: Plan) -> dict[str, str]:
    """Give the reason for each project on which we have put a limit."""
    return {cap.name: cap.reason for cap in plan.choice.caps} if plan.choice else {}


def without_caps(plan: Plan, names: Collection[str]) -> Plan:
    """Take back the limits that we have put on these projects, with a warning for each."""
    reasons = {name: reason for name, reason in caps_of(plan).items() if name in names}
    entries, warnings = [], []
    for entry in plan.entries:
        if entry.action in (Action.KEPT, Action.DROPPED) or reasons.get(entry.name) != entry.reason:
            entries.append(entry)
            continue
        if entry.original:
            entries.append(keep(entry.original))
        warnings.append(Code.CONFLICT.warning(f"{entry.reason}, but a package needs another {entry.name}"))
    return attrs.evolve(plan, entries=tuple(entries)).with_findings(*warnings) if warnings else plan
