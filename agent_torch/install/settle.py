"""The first pass: the task's own installer installs the list, with stand-ins in the place of the stack.

A stand-in is a wheel with metadata and no files. The installer picks packages that suit a torch which runs
here, and what those need then settles the stack's releases.
"""

from __future__ import annotations

import os
import re
import tempfile
from pathlib import Path
from typing import Collection, Iterable, Mapping, Sequence
from urllib.parse import unquote

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.environment.site import Packages
from agent_torch.facts.releases import releases
from agent_torch.facts.stack import CHOSEN, NEEDING_TORCH, PROJECTS, in_stack, library_kind
from agent_torch.inputs.locations import path_at, with_absolute_options, with_absolute_source
from agent_torch.model.choice import Source
from agent_torch.model.credentials import without_user_info
from agent_torch.model.entry import Entry, Stage
from agent_torch.model.findings import abridged
from agent_torch.model.line import Line, Option, option_line, requirement_line
from agent_torch.model.requires import Need, installed_needs
from agent_torch.model.stand_in import StandIn
from agent_torch.model.versions import NEWEST, STAND_IN_SUFFIX, public_version
from agent_torch.model.wheel import Installed
from agent_torch.plan import Plan
from agent_torch.projects import project_named

# Installers offer our page to isolated builds too, which need the real torch. So each stand-in there depends
# on this one, which only a constraint leads to; and constraints do not reach those builds.
_GATE = Need("clearml-agent-torch-stand-ins", SpecifierSet(f"==0+{STAND_IN_SUFFIX}"))


def page_of(stand_ins: Iterable[StandIn], scratch: Path) -> list[Line]:
    """Write a folder of stand-ins for a resolver to choose from, and return the lines that offer it."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    for stand_in in stand_ins:
        attrs.evolve(stand_in, needs=(*stand_in.needs, _GATE)).write(folder)
    gate = StandIn.outranking(_GATE.name, Version("0")).line(scratch, constraint=True)
    return [option_line(Option("--find-links", folder.as_uri())), gate]


def only_releases(allowed: Collection[Version], known: Iterable[Version]) -> Line:
    """The constraint that holds torch to some releases. Its bounds keep out the unknown ones."""
    oldest, newest = min(allowed), max(allowed)
    barred = [
        f"!={version}"
        for version in sorted(set(known))
        if oldest < version < newest and version not in allowed
    ]
    return requirement_line("torch", ",".join([f">={oldest}", f"<={newest}", *barred]), constraint=True)


class FirstPass:
    """The lines of that pass.

    torches: the versions of torch to choose from, newest first.
    torch_needs: what torch depends on, if its version is fixed.
    legacy: whether the resolver lets a constraint replace a package's own specifier. It cannot choose,
        so it gets one stand-in for each project.
    """

    def __init__(
        self, plan: Plan, torches: Sequence[Version], torch_needs: Sequence[Need], *, legacy: bool
    ) -> None:
        self._plan = plan
        self._torches = torches
        self._torch_needs = torch_needs
        self._chooses = not (legacy or plan.request.hash_locked)
        self._listed = list_lines(plan)
        # Such as a checkout of torchvision, which has no version until it is built.
        unversioned = {line.name for line in self._listed if line.installs} | built_names(plan)
        projects = [row.name for row in PROJECTS if row.chosen]
        self._offered = [name for name in ("torch", *projects) if name not in unversioned]
        self._stack = self._stack_versions()

    @property
    def names(self) -> set[str]:
        """The projects that get a stand-in."""
        return {*self._offered, *self._stack}

    def lines(self, scratch: Path, installed: Packages, listed: Sequence[Line] | None = None) -> list[Line]:
        """The stand-ins' lines, and then the list's, or ``listed`` in their place."""
        listed = self._listed if listed is None else listed
        locked = self._plan.request.hash_locked
        fixed = {
            name: version for name, version in self._stack.items() if version and not self._is_open(name)
        }
        lines = [self._stand_in(name, fixed[name]).line(scratch, hashed=locked) for name in fixed]
        # A locked file lists all that it installs, and uv takes no unpinned constraint beside hashes.
        if locked:
            return [*lines, *listed]
        open_names = [name for name in self._offered if name not in fixed]
        if self._chooses:
            lines += self._offers(open_names, scratch)
        else:
            lines += [StandIn(name, NEWEST).line(scratch, constraint=True) for name in open_names]
        # A library that another package shares with torch is then downloaded once.
        for need in self._torch_needs:
            if library_kind(need.name) and need.name not in installed and need.name not in self._stack:
                lines.append(requirement_line(need.name, str(need.versions), constraint=True))
        return [*lines, *listed]

    def _stack_versions(self) -> dict[str, Version | None]:
        """What the plan installs or keeps of the stack, and in which version if it tells."""
        lines = [entry.line for entry in self._plan.entries if entry.stage is Stage.STACK and entry.line]
        versions = {line.name: line.pin for line in lines if line.name and line.installs}
        picks = [
            pick for pick in self._plan.picks if pick.name in versions or pick.source is Source.INSTALLED
        ]
        return {**versions, **{pick.name: pick.version or versions.get(pick.name) for pick in picks}}

    def _is_open(self, name: str) -> bool:
        """Whether the resolver has a say in the version of a project that the plan has."""
        if not (self._chooses and name in self._offered):
            return False
        if name == "torch":
            return len(self._torches) > 1
        want = self._plan.request.wants.get(name)
        return want is not None and not (want.pin or want.own)

    def _stand_in(self, name: str, version: Version) -> StandIn:
        if name == "torch":
            return StandIn(name, version, [need for need in self._torch_needs if not in_stack(need.name)])
        takes = self._declared(name).get(public_version(version)) if name in self._offered else None
        # The plan may hold a pair that the facts do not, and has warned of it.
        return StandIn(name, version, [Need("torch", takes)] if takes and self._suits(takes) else [])

    def _offers(self, names: Sequence[str], scratch: Path) -> list[Line]:
        stand_ins, lines = [], []
        for name in names:
            offered, barred = self._torch_offer() if name == "torch" else self._project_offer(name)
            stand_ins += offered
            lines += barred
            if name in self._stack:
                lines.append(requirement_line(name, str(self._range_of(name))))
        return [*page_of(stand_ins, scratch), *lines]

    def _torch_offer(self) -> tuple[list[StandIn], list[Line]]:
        stand_ins = [StandIn.outranking("torch", version) for version in self._torches]
        # A package may ask for the build by its suffix.
        stand_ins += [StandIn("torch", version) for version in self._torches if version.local]
        return stand_ins, [only_releases(set(map(public_version, self._torches)), releases())]

    def _project_offer(self, name: str) -> tuple[list[StandIn], list[Line]]:
        """A stand-in for each release that could be chosen, and a constraint against the other known ones."""
        chosen = self._stack.get(name)
        stand_ins = [StandIn.outranking(name, chosen)] if chosen else []
        declared = self._declared(name)
        if not declared:
            versions = [*project_named(name).known_releases(), NEWEST]
            return [*stand_ins, *(StandIn.outranking(name, version) for version in versions)], []
        barred = []
        for version, takes in declared.items():
            if self._suits(takes):
                stand_ins.append(StandIn.outranking(name, version, [Need("torch", takes)]))
            elif not (chosen and public_version(chosen) == version):
                barred.append(f"!={version}")
        return stand_ins, [requirement_line(name, ",".join(barred), constraint=True)]

    def _declared(self, name: str) -> Mapping[Version, SpecifierSet]:
        """The torch that each known release declares. No such range admits a nightly or a snapshot."""
        if not CHOSEN[name].declares_torch or any(torch.is_prerelease for torch in self._torches):
            return {}
        return project_named(name).known_releases()

    def _suits(self, takes: SpecifierSet) -> bool:
        return any(torch in takes for torch in self._torches)

    def _range_of(self, name: str) -> SpecifierSet:
        """The list's own range, unless the plan has had to leave it."""
        want, chosen = self._plan.request.wants.get(name), self._stack[name]
        if want is None or (chosen and not want.range.contains(chosen, prereleases=False)):
            return SpecifierSet()
        return want.range


def list_lines(plan: Plan) -> list[Line]:
    """The lines outside the stack, as they must read in a file of their own."""
    lines = (entry.line for entry in plan.entries if entry.stage is Stage.LIST)
    return [relocated(line) for line in lines if line]


def built_names(plan: Plan) -> set[str]:
    """The projects that are built from source after the stack, as far as their lines tell."""
    entries = [entry for entry in plan.entries if entry.stage is Stage.BUILD]
    return set(filter(None, (entry.pick.name if entry.pick else entry.name for entry in entries)))


def relocated(line: Line) -> Line:
    return with_absolute_source(with_absolute_options(line))


def listed_needs(plan: Plan, installed: Packages) -> list[Need]:
    """What the user's lines outside the stack ask for."""
    entries = (each for each in plan.entries if each.original and each.applies and each.stage is Stage.LIST)
    needs = []
    for line in (entry.line for entry in entries if entry.line and entry.line.installs):
        names = [line.name] if line.name else [package.name for package in installed_from(line, installed)]
        needs += [attrs.evolve(line.need, name=name) for name in names]
    return needs


def installed_from(line: Line, installed: Packages) -> list[Installed]:
    """The packages that a line without a name has brought, told by the last part of their source."""
    url = line.url or ""
    path = path_at(url)
    places = [os.path.abspath(start / path) for start in (Path(), line.folder or Path())] if path else [url]
    stems = set(map(_stem, places))
    return [
        each for each in installed.values() if each.url and not each.inherited and _stem(each.url) in stems
    ]


def needs_after(plan: Plan, before: Packages, installed: Packages, stood_in: Collection[str]) -> list[Need]:
    """What the list's packages need, now that they are installed. What the stack needs is not among it.

    stood_in: the projects whose stand-ins the installer had at the end.
    """
    others = {name: package for name, package in installed.items() if not in_stack(name)}
    changed = [Need(name) for name, package in others.items() if package != before.get(name)]
    needs = []
    for need in installed_needs([*listed_needs(plan, installed), *changed], others, plan.worker):
        if in_stack(need.name):
            # What is needed and absent was left out on purpose, as with --no-deps.
            counts = need.name in stood_in or need.name in installed
        else:
            counts = need.name in installed and need.admits(installed[need.name].version)
        if counts and not (in_stack(need.name) and need.owner is None):
            needs.append(need)
    # A package may have pulled one in by metadata that we cannot read.
    explained = {*before, *(need.name for need in needs), *(entry.name for entry in plan.entries)}
    unexplained = [name for name in NEEDING_TORCH if name in stood_in and name not in explained]
    return [*needs, *(Need(name, owner="a package") for name in unexplained if not plan.choice)]


def is_the_users(entry: Entry) -> bool:
    """Whether it is a line of the user's, outside the stack, that may install something."""
    if not (entry.original and entry.line) or entry.stage is not Stage.LIST:
        return False
    return entry.line.installs or bool(entry.line.values("--requirement"))


def reasons_among(needs: Sequence[Need]) -> str:
    """The needs that limit a version, and the first for each project that has no such."""
    needs = [need for need in needs if need.name in NEEDING_TORCH]
    first = {need.name: need for need in reversed(needs)}
    limiting = [need for need in needs if need.versions]
    others = [need for name, need in first.items() if all(each.name != name for each in limiting)]
    return abridged(list(map(str, [*limiting, *others]))) or "with the other packages in"


def _stem(source: str) -> str:
    """The name of a repository, a folder or an archive, without a revision."""
    address = unquote(re.split(r"[#?]", without_user_info(source))[0])
    address = re.sub(r"^(\w+\+.*)@[^@:]*$", r"\1", address)
    return re.sub(r"\.git$", "", re.split(r"[/\\]", address.rstrip("/"))[-1])
