"""Packages beside torch that use the GPU in their own way: jax, cupy, onnxruntime, vllm and others.

Each has variants, by name, extra or version, for the back ends that it serves. They rank torch's builds, so
that the environment holds one CUDA major, and a line then becomes the variant for the build that has won.
"""

from __future__ import annotations

import enum
import functools
import re
from typing import NamedTuple, Sequence

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.facts.releases import has_cxx11_abi
from agent_torch.facts.stack import ProjectFacts
from agent_torch.model.choice import Build, Cause, Penalty, Unfit
from agent_torch.model.entry import Entry, drop, keep, replace
from agent_torch.model.findings import Code, Dropped, Finding, enumerated, spelled
from agent_torch.model.labels import Label, label_in
from agent_torch.model.line import Line, requirement_line
from agent_torch.model.versions import (
    dotted,
    lies_within,
    overlap,
    release_of,
    version_within,
    without_suffixes,
)
from agent_torch.projects.protocol import Part, Project
from agent_torch.projects.query import Query
from agent_torch.projects.rewriting import RewriteContext


class Variant(NamedTuple):
    """A row of a project's ``variants``: the name, versions and extra that serve a target, such as cuda12.

    also, also_extras: other spellings of the name and the extra.
    adds: an extra to add.
    numbers: how much of a pin to keep.
    family: a line switches only among the variants that share it.
    """

    target: str
    name: str
    versions: str = ""
    extra: str | None = None
    family: str = ""
    also: str | None = None
    also_extras: Sequence[str] = ()
    adds: str | None = None
    numbers: int | None = None

    def stem_in(self, line: Line) -> str | None:
        """What stands for ``{}`` in the line's name; None if the line is not for this variant."""
        if self.extra and {self.extra, *self.also_extras}.isdisjoint(line.extras):
            return None
        name = line.name
        if found := re.fullmatch(self.name.replace("{}", "(.+)"), name):
            return "".join(found.groups())
        return "" if self.also and re.fullmatch(self.also, name) else None

    def admits(self, ranges: Sequence[SpecifierSet]) -> bool:
        return any(overlap(versions, SpecifierSet(self.versions)) for versions in ranges)


class Limit(NamedTuple):
    """A row of ``limits``: the CUDA toolkits and the torches that some releases work beside, undeclared."""

    versions: str
    reason: str
    cuda: str = ""
    torch: str = ""

    def rules_out(self, version: Version, build: Build) -> bool:
        if version not in SpecifierSet(self.versions):
            return False
        if dotted(build.toolkit) not in SpecifierSet(self.cuda):
            return True
        return release_of(build.version) not in SpecifierSet(self.torch)


class _Fate(enum.Enum):
    STAYS = enum.auto()
    SWITCHES = enum.auto()
    STUCK = enum.auto()  # It stays, and does not work as it was meant to.
    DROPPED = enum.auto()


class _Decision(NamedTuple):
    fate: _Fate
    entry: Entry


class Framework(Project):
    def __init__(self, facts: ProjectFacts) -> None:
        super().__init__(facts)
        self._variants = [Variant(**row) for row in facts.variants]
        self._limits = [Limit(**row) for row in facts.limits]
        # A search asks about each line for every release that it tries.
        self._own_variants = functools.lru_cache(maxsize=1024)(self._variants_of)

    def check_release(self, query: Query, torch: Version) -> None:
        # Once it is installed, its own metadata has spoken.
        if any(dependency.owner == self.name for dependency in query.request.dependencies_on("torch")):
            return
        for line in self._lines(query):
            if not line.url:
                self._check_held_torch(query, line, torch)

    def select(self, query: Query, build: Build) -> Part:
        fates = {line: self._decide(query, build, line).fate for line in self._lines(query)}
        leaving = [line for line, fate in fates.items() if fate in (_Fate.SWITCHES, _Fate.DROPPED)]
        part = Part(displaced=frozenset(line.dependency.name for line in leaving))
        # Only CUDA's builds differ in what they can offer it.
        if build.kind != "cuda":
            return part
        if _Fate.STUCK in fates.values():
            return part.as_fallback(Penalty.IDLE)
        if leaving or self._links_another_abi(build):
            return part.as_fallback()
        return part

    def rewrite(self, context: RewriteContext, line: Line) -> Entry:
        if context.build is None or not line.installs:
            return keep(line)
        if self.facts.follows and re.fullmatch(self.facts.follows, line.dependency.name):
            leaders = [leader for leader in self._lines(context.query) if leader.name in context.displaced]
            return drop(line, f"it came with {leaders[0].name}") if leaders else keep(line)
        return self._decide(context.query, context.build, line).entry

    def has_variant(self, line: Line) -> bool:
        return bool(self._own_variants(line))

    def _lines(self, query: Query) -> list[Line]:
        return [line for line in query.request.lines if line.installs and self.has_variant(line)]

    def _variants_of(self, line: Line) -> list[Variant]:
        """Find those that the line names. One with an extra is more exact than one without."""
        # A variant such as {}-cu12 would match other projects too.
        if self.facts.pattern and not re.search(self.facts.pattern, f"{line.name} "):
            return []
        named = [variant for variant in self._variants if variant.stem_in(line) is not None]
        return [variant for variant in named if variant.extra] or named

    def _check_held_torch(self, query: Query, line: Line, torch: Version) -> None:
        """Raise Unfit if every release that the line allows pins another torch."""
        held = self.facts.held_torches(line.dependency.versions)
        if not held or any(release_of(torch) in torches for torches in held.values()):
            return
        # A release that the facts lack may be the one for a torch that no known release takes.
        has_a_known_torch = any(overlap(query.request.torch.specifier, torches) for torches in held.values())
        if has_a_known_torch or lies_within(line.dependency.versions, *held):
            needed = sorted({spelled("torch", torches) for torches in held.values()}, key=_numbers_in)
            raise Unfit(Cause.COMPANION, f"{line.requirement} needs {enumerated(needed, 'or')}")

    def _links_another_abi(self, build: Build) -> bool:
        """A package that links torch is built against PyPI's, and has its C++ ABI."""
        if not self.facts.holds:
            return False
        return has_cxx11_abi(build) != has_cxx11_abi(attrs.evolve(build, wheel=None))

    def _decide(self, query: Query, build: Build, line: Line) -> _Decision:
        """Decide what becomes of a line beside a build."""
        is_for_a_gpu = any(variant.target != "cpu" for variant in self._own_variants(line))
        if line.url or build.backend is None or not is_for_a_gpu:
            return _stays(line)
        if not self.facts.exists_for(query.worker.os, line.dependency.versions):
            return self._dropped(query, line, f"it has no wheel for {query.worker.os}")
        if line.pin and line.pin.local:
            return _by_its_suffix(query, build, line, label_in(line.pin.local))
        variant = self._variant_for(query, build, line)
        if variant is None:
            return self._unserved(query, build, line)
        if limit := self._limit_on(line, variant, build):
            return _stuck(query, line, f"beside torch {build.version} {build.name}, {limit.reason}")
        return self._served(query, line, variant)

    def _variant_for(self, query: Query, build: Build, line: Line) -> Variant | None:
        """Choose the line's own variant if that serves the build, else another that does, else the CPU's."""
        own, ranges = self._own_variants(line), self._ranges(query, line, build.version)
        family = [variant for variant in self._variants if variant.family == own[0].family]
        family = [variant for variant in family if variant.admits(ranges)]
        targets = (build.kind, f"{build.kind}{dotted(build.toolkit[:1])}")
        if fitting := [variant for variant in family if variant.target in targets]:
            return min(fitting, key=lambda variant: variant not in own)
        # Beside another CUDA major it may still find libraries of its own.
        if build.kind == "cuda" and any(variant.target.startswith("cuda") for variant in own):
            return None
        return next((variant for variant in family if variant.target == "cpu"), None)

    def _ranges(self, query: Query, line: Line, torch: Version) -> list[SpecifierSet]:
        """The ranges that the line can mean beside this torch and the other lines."""
        allowed = line.dependency.versions
        for other in query.request.lines:
            if other.name in self.facts.numbered_like and not line.pin:
                allowed &= without_suffixes(other.dependency.versions)
        held = self.facts.held_torches(allowed)
        return [allowed & releases for releases in held if release_of(torch) in held[releases]] or [allowed]

    def _limit_on(self, line: Line, variant: Variant, build: Build) -> Limit | None:
        """What keeps the newest release that the line allows from working beside a CUDA build."""
        version = version_within(line.dependency.versions, SpecifierSet(variant.versions))
        if version is None or build.kind != "cuda":
            return None
        return next((limit for limit in self._limits if limit.rules_out(version, build)), None)

    def _served(self, query: Query, line: Line, variant: Variant) -> _Decision:
        """Make the line one for the variant that serves the build."""
        own, finding = self._own_variants(line), None
        if variant.target == "cpu":
            finding = _idle(query, f"{line.cited} has no variant for this worker")
        versions = self._versions_for(line, variant)
        is_own = variant in own
        new = _respelled(line, versions, own, variant)
        if query.request.hash_locked:
            unhashed = f"it needs to be {new.requirement}, for which the file has no hash"
            return _stays(line, finding) if is_own else _stuck(query, line, unhashed)

        switched = replace(line, new, f"its variant for {variant.target}", finding)
        if is_own:
            return _stays(line, finding) if versions == line.versions else _Decision(_Fate.STAYS, switched)
        if new.name != line.name and new.name in query.request.projects:
            return _Decision(_Fate.SWITCHES, drop(line, f"{new.name} takes its place", finding))
        return _Decision(_Fate.SWITCHES, switched)

    def _versions_for(self, line: Line, variant: Variant) -> str:
        """Spell the line's versions for a variant, with a cap where the newest would be another variant."""
        if line.pin:
            return f"=={dotted(line.pin.release[: variant.numbers])}.*" if variant.numbers else line.versions
        # Its torch limits it already.
        if self.facts.holds:
            return line.versions
        # A name that only this variant has needs no cap to stay this variant.
        namesakes = [other for other in self._variants if other.name == variant.name]
        if variant in self._own_variants(line) and len(namesakes) == 1:
            return line.versions
        allowed, limit = line.dependency.versions, SpecifierSet(variant.versions)
        newest = version_within(allowed)
        return line.versions if newest is None or newest in limit else spelled("", allowed & limit)

    def _unserved(self, query: Query, build: Build, line: Line) -> _Decision:
        """Drop a line that has no variant for the build, unless it may still be of use."""
        if build.kind == "cuda":
            return _stuck(query, line, f"this version has no variant for CUDA {build.cuda_major}")
        lack = f"this version has no variant for {build.kind}"
        has_one_name = len({variant.name for variant in self._variants}) == 1
        # pip would miss it there, as another line's extra may ask for it. A lock file's lines have no extras.
        is_in_a_hashed_list = query.request.hash_locked and not line.file
        if has_one_name or is_in_a_hashed_list:
            return _stuck(query, line, lack)
        return self._dropped(query, line, lack)

    def _dropped(self, query: Query, line: Line, reason: str) -> _Decision:
        if self._own_variants(line)[0].family:
            # Without a plugin, such a framework computes on the CPU.
            finding = _idle(query, f"{self.name} has no plugin for this worker")
        else:
            finding = Dropped.of(line.dependency.name, line.cited, reason)
        return _Decision(_Fate.DROPPED, drop(line, reason, finding))


PROJECT = Framework


def _by_its_suffix(query: Query, build: Build, line: Line, label: Label) -> _Decision:
    """Judge a pin by its suffix. Such a build is not PyPI's, so the variants say nothing of it."""
    if label.kind == "cuda" and label.toolkit[:1] != (build.cuda_major,):
        return _stuck(query, line, f"it is built for {label}")
    return _stays(line)


def _stays(line: Line, finding: Finding | None = None) -> _Decision:
    return _Decision(_Fate.STAYS, keep(line, finding))


def _stuck(query: Query, line: Line, reason: str) -> _Decision:
    code = Code.LIMITED_SUPPORT if query.worker.accelerator == "cpu" else Code.IDLE_ACCELERATOR
    message = f"{line.cited} stays, but may fail or use only the CPU: {reason}"
    return _Decision(_Fate.STUCK, keep(line, code.warning(message)))


def _idle(query: Query, lack: str) -> Finding | None:
    """Warn that a package leaves the accelerator idle, if the worker has one."""
    if query.worker.accelerator == "cpu":
        return None
    return Code.IDLE_ACCELERATOR.warning(f"{lack}, and will use the CPU")


def _respelled(line: Line, versions: str, own: Sequence[Variant], variant: Variant) -> Line:
    """Write the line for a variant. ``own`` are those that it names now."""
    if variant in own:
        return requirement_line(line.dependency.name, versions, extras=line.extras, marker=line.marker)
    name = variant.name.format(own[0].stem_in(line))
    gpu_extras = {extra for old in own for extra in (old.extra, old.adds, *old.also_extras)}
    # Another project has other extras.
    extras = [extra for extra in line.extras if extra not in gpu_extras] if name == line.name else []
    extras += filter(None, [variant.extra, variant.adds])
    return requirement_line(name, versions, extras=extras, marker=line.marker)


def _numbers_in(text: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", text)))
