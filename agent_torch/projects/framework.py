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
    Backend,
    dotted,
    lies_within,
    overlap,
    release_of,
    version_within,
    without_suffixes,
)
from agent_torch.projects.base import Part, Project, Query, RewriteContext


class Variant(NamedTuple):
    """A row of a project's ``variants``. docs/architecture.md describes its keys."""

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
        found = re.fullmatch(self.name.replace("{}", "(.+)"), line.name or "")
        is_other_spelling = self.also and re.fullmatch(self.also, line.name or "")
        if not (found or is_other_spelling):
            return None
        if self.extra and not {self.extra, *self.also_extras}.intersection(line.extras):
            return None
        return "".join(found.groups()) if found else ""

    def admits(self, versions: Sequence[SpecifierSet]) -> bool:
        return any(overlap(each, SpecifierSet(self.versions)) for each in versions)


class Limit(NamedTuple):
    """A row of ``limits``: the CUDA toolkits and the torches that some releases work beside, undeclared."""

    versions: str
    reason: str
    cuda: str = ""
    torch: str = ""

    def rules_out(self, version: Version, torch: Version, toolkit: tuple[int, ...]) -> bool:
        if version not in SpecifierSet(self.versions):
            return False
        has_its_toolkit = dotted(toolkit) in SpecifierSet(self.cuda)
        return not (has_its_toolkit and release_of(torch) in SpecifierSet(self.torch))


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
        if any(
            dependency.owner == self.name and dependency.name == "torch"
            for dependency in query.request.dependencies
        ):
            return
        for line in (line for line in self._lines(query) if not line.url):
            held = self.facts.held_torches(line.dependency.versions)
            if any(release_of(torch) in each for each in held.values()):
                continue
            # A release that the facts lack may be the one for a torch that no known release takes.
            has_a_known_torch = any(overlap(query.request.torch.specifier, each) for each in held.values())
            if has_a_known_torch or (held and lies_within(line.dependency.versions, *held)):
                torches = sorted({spelled("torch", each) for each in held.values()}, key=_numbers_in)
                raise Unfit(Cause.COMPANION, f"{line.requirement} needs {enumerated(torches, 'or')}")

    def select(self, query: Query, build: Build) -> Part:
        decisions = {line: self._decide(query, build, line) for line in self._lines(query)}
        fates = {decision.fate for decision in decisions.values()}
        moving = (_Fate.SWITCHES, _Fate.DROPPED)
        part = Part(
            displaced=frozenset(line.name or "" for line in decisions if decisions[line].fate in moving)
        )
        if not (build.backend and build.backend.kind == "cuda"):
            return part
        # A package that links torch is built against PyPI's, and has its C++ ABI.
        has_other_abi = has_cxx11_abi(build) != has_cxx11_abi(attrs.evolve(build, wheel=None))
        return attrs.evolve(
            part,
            fell_back=bool(fates - {_Fate.STAYS}) or bool(self.facts.holds and has_other_abi),
            penalty=Penalty.IDLE if _Fate.STUCK in fates else Penalty.NONE,
        )

    def rewrite(self, context: RewriteContext, line: Line) -> Entry:
        if not (context.choice and context.build and line.installs):
            return keep(line)
        if self.facts.follows and re.fullmatch(self.facts.follows, line.name or ""):
            leaders = [
                each.name for each in self._lines(context.query) if each.name in context.choice.displaced
            ]
            return drop(line, f"it came with {leaders[0]}") if leaders else keep(line)
        return self._decide(context.query, context.build, line).entry

    def has_variant(self, line: Line) -> bool:
        return bool(self._own_variants(line))

    def _lines(self, query: Query) -> list[Line]:
        return [line for line in query.request.lines if line.installs and self._own_variants(line)]

    def _variants_of(self, line: Line) -> list[Variant]:
        """Those that the line names. One with an extra is more exact than one without."""
        # A variant such as {}-cu12 would match other projects too.
        if self.facts.pattern and not re.search(self.facts.pattern, f"{line.name} "):
            return []
        named = [variant for variant in self._variants if variant.stem_in(line) is not None]
        return [variant for variant in named if variant.extra] or named

    def _decide(self, query: Query, build: Build, line: Line) -> _Decision:
        own, backend = self._own_variants(line), build.backend
        if line.url or backend is None or all(variant.target == "cpu" for variant in own):
            return _Decision(_Fate.STAYS, keep(line))
        if not self.facts.exists_for(query.worker.os, line.dependency.versions):
            return self._dropped(query, line, f"it has no wheel for {query.worker.os}")

        if line.pin and line.pin.local:
            return _by_its_suffix(query, line, label_in(line.pin.local), backend)

        versions = self._versions(query, line, build.version)
        family = [each for each in self._variants if each.family == own[0].family and each.admits(versions)]
        targets = (backend.kind, "".join(map(str, (backend.kind, *backend.toolkit[:1]))))
        fitting = sorted(
            (each for each in family if each.target in targets), key=lambda each: each not in own
        )
        is_for_cuda = any(variant.target.startswith("cuda") for variant in own)
        # Beside another CUDA major it may still find libraries of its own.
        if not fitting and not (backend.kind == "cuda" and is_for_cuda):
            fitting = [each for each in family if each.target == "cpu"]
        if fitting and (limit := self._limit_on(line, fitting[0], build)):
            return _stuck(query, line, f"beside torch {build.version} {build.name}, {limit.reason}")
        if fitting:
            return self._served(query, line, own, fitting[0])

        target = f"CUDA {backend.toolkit[0]}" if backend.kind == "cuda" else backend.kind
        lack = f"this version has no variant for {target}"
        has_one_name = len({variant.name for variant in self._variants}) == 1
        # pip would miss it there, as another line's extra may ask for it. A lock file's lines have no extras.
        is_in_a_hashed_list = query.request.hash_locked and not line.file
        if backend.kind == "cuda" or has_one_name or is_in_a_hashed_list:
            return _stuck(query, line, lack)
        return self._dropped(query, line, lack)

    def _limit_on(self, line: Line, variant: Variant, build: Build) -> Limit | None:
        """What keeps the newest release that the line allows from working beside a CUDA build."""
        version = version_within(line.dependency.versions, SpecifierSet(variant.versions))
        if version is None or build.backend is None or build.backend.kind != "cuda":
            return None
        toolkit = build.backend.toolkit
        return next((each for each in self._limits if each.rules_out(version, build.version, toolkit)), None)

    def _versions(self, query: Query, line: Line, torch: Version) -> list[SpecifierSet]:
        """The ranges that the line can mean beside this torch and the other lines."""
        wanted = line.dependency.versions
        for other in query.request.lines:
            if other.name in self.facts.numbered_like and not line.pin:
                wanted &= without_suffixes(other.dependency.versions)
        held = self.facts.held_torches(wanted)
        return [wanted & releases for releases in held if release_of(torch) in held[releases]] or [wanted]

    def _served(self, query: Query, line: Line, own: Sequence[Variant], variant: Variant) -> _Decision:
        finding = None
        if variant.target == "cpu" and query.worker.accelerator != "cpu":
            finding = Code.IDLE_ACCELERATOR.warning(
                f"{line.cited} has no variant for this worker, and will use the CPU"
            )
        # A name that only this variant has needs no cap to stay this variant.
        namesakes = [each for each in self._variants if each.name == variant.name]
        may_drift = variant not in own or len(namesakes) > 1
        new = _respelled(line, own, variant, capped=may_drift and not self.facts.holds)
        if variant in own and (new.versions == line.versions or query.request.hash_locked):
            return _Decision(_Fate.STAYS, keep(line, finding))
        if query.request.hash_locked:
            return _stuck(query, line, f"it needs to be {new.requirement}, for which the file has no hash")

        fate, reason = _Fate.STAYS if variant in own else _Fate.SWITCHES, f"its variant for {variant.target}"
        if new.name != line.name and new.name in query.request.projects:
            return _Decision(fate, drop(line, f"{new.name} takes its place", finding))
        return _Decision(fate, replace(line, new, reason, finding))

    def _dropped(self, query: Query, line: Line, reason: str) -> _Decision:
        finding: Finding | None = Dropped.of(line.name or "", line.cited, reason)
        # Without a plugin, such a framework computes on the CPU.
        if self._own_variants(line)[0].family:
            idle = Code.IDLE_ACCELERATOR.warning(
                f"{self.name} has no plugin for this worker, and will use the CPU"
            )
            finding = None if query.worker.accelerator == "cpu" else idle
        return _Decision(_Fate.DROPPED, drop(line, reason, finding))


PROJECT = Framework


def _by_its_suffix(query: Query, line: Line, label: Label, backend: Backend) -> _Decision:
    """Judge a pin by its suffix. Such a build is not PyPI's, so the variants say nothing of it."""
    if label.kind == "cuda" and (backend.kind, *backend.toolkit[:1]) != ("cuda", *label.toolkit[:1]):
        return _stuck(query, line, f"it is built for {label}")
    return _Decision(_Fate.STAYS, keep(line))


def _stuck(query: Query, line: Line, reason: str) -> _Decision:
    code = Code.LIMITED_SUPPORT if query.worker.accelerator == "cpu" else Code.IDLE_ACCELERATOR
    message = f"{line.cited} stays, but may fail or use only the CPU: {reason}"
    return _Decision(_Fate.STUCK, keep(line, code.warning(message)))


def _respelled(line: Line, own: Sequence[Variant], variant: Variant, *, capped: bool) -> Line:
    """The line for a variant. A range is ``capped`` where its newest release would be another variant."""
    wanted, limit = line.dependency.versions, SpecifierSet(variant.versions)
    versions, newest = line.versions, version_within(wanted)
    passes_the_limit = newest is not None and newest not in limit
    if line.pin and variant.numbers:
        versions = f"=={dotted(line.pin.release[: variant.numbers])}.*"
    elif capped and not line.pin and passes_the_limit:
        versions = spelled("", wanted & limit)
    if variant in own:
        return requirement_line(line.name or "", versions, extras=line.extras, marker=line.marker)

    name = variant.name.format(own[0].stem_in(line))
    gpu_extras = {extra for each in own for extra in (each.extra, each.adds, *each.also_extras)}
    # Another project has other extras.
    extras = [extra for extra in line.extras if extra not in gpu_extras and name == line.name]
    extras += filter(None, [variant.extra, variant.adds])
    return requirement_line(name, versions, extras=extras, marker=line.marker)


def _numbers_in(text: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", text)))
