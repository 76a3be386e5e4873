"""Packages beside torch that use the GPU in their own way: jax, cupy, onnxruntime, vllm and others.

Each has variants, by name, extra or version, for the back ends that it serves. They rank torch's builds, so
that the environment holds one CUDA major, and a line then becomes the variant for the build that has won.
"""

from __future__ import annotations

import functools
import re
from typing import NamedTuple, Sequence

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.facts import meets
from agent_torch.facts.releases import has_cxx11_abi
from agent_torch.facts.stack import ProjectFacts
from agent_torch.model.choice import Build, Cause, Penalty, Unfit
from agent_torch.model.entry import Entry, drop, keep, replace
from agent_torch.model.findings import Code, Dropped, Finding, enumerated, spelled
from agent_torch.model.labels import label_in
from agent_torch.model.line import Line, requirement_line
from agent_torch.model.versions import (
    dotted,
    lies_within,
    overlap,
    release_of,
    version_within,
    without_suffixes,
)
from agent_torch.projects.protocol import Part, Project, loads_beside
from agent_torch.projects.query import Query
from agent_torch.projects.rewriting import RewriteContext


class Variant(NamedTuple):
    """A row of a project's ``variants``: the name, versions and extra that serve a target, such as cuda12.

    extras: the spellings of that extra, the usual one first.
    also: a pattern for other spellings of the name.
    adds: extras to add.
    numbers: how much of a pin to keep.
    family: a line switches only among the variants that share it.
    """

    target: str
    name: str
    versions: str = ""
    extras: Sequence[str] = ()
    family: str = ""
    also: str = ""
    adds: Sequence[str] = ()
    numbers: int | None = None

    def stem_in(self, line: Line) -> str | None:
        """Tell what stands for ``{}`` in the line's name; None if the line is not for this variant."""
        if self.extras and set(self.extras).isdisjoint(line.extras):
            return None
        found = re.fullmatch(f"{self.name.format('(.+)')}|{self.also}", line.name)
        return "".join(found.groups("")) if found else None

    def admits(self, ranges: Sequence[SpecifierSet]) -> bool:
        return any(overlap(versions, SpecifierSet(self.versions)) for versions in ranges)


class _Decision(NamedTuple):
    """What becomes of a line. It may leave, for another variant or none, or stay and perhaps not work."""

    entry: Entry
    leaves: bool = False
    is_stuck: bool = False


class Framework(Project):
    def __init__(self, facts: ProjectFacts) -> None:
        super().__init__(facts)
        self._variants = [Variant(**row) for row in facts.variants]
        # A search asks about each line for every release that it tries.
        self._own_variants = functools.lru_cache(maxsize=1024)(self._variants_of)

    def check_release(self, query: Query, torch: Version) -> None:
        # Once it is installed, its own metadata has spoken.
        if any(dependency.owner == self.name for dependency in query.request.dependencies_on("torch")):
            return
        for line in self._lines(query):
            held = {} if line.url else self.facts.held_torches(line.dependency.versions)
            if not held or any(release_of(torch) in torches for torches in held.values()):
                continue
            # A release that the facts lack may be the one for a torch that no known release takes.
            is_known = any(overlap(query.request.torch.specifier, torches) for torches in held.values())
            if is_known or lies_within(line.dependency.versions, *held):
                needed = sorted({spelled("torch", torches) for torches in held.values()}, key=_numbers_in)
                raise Unfit(Cause.COMPANION, f"{line.requirement} needs {enumerated(needed, 'or')}")

    def select(self, query: Query, build: Build) -> Part:
        decisions = {line: self._decide(query, build, line) for line in self._lines(query)}
        part = Part(displaced=frozenset(line.name for line in decisions if decisions[line].leaves))
        # Only CUDA's builds differ in what they can offer it.
        if build.kind != "cuda":
            return part
        if any(decision.is_stuck for decision in decisions.values()):
            return part.as_fallback(Penalty.IDLE)
        # A package that pins torch is built against PyPI's, and has its C++ ABI.
        links_another_abi = has_cxx11_abi(build) != has_cxx11_abi(attrs.evolve(build, wheel=None))
        return part.as_fallback() if part.displaced or (self.facts.holds and links_another_abi) else part

    def rewrite(self, context: RewriteContext, line: Line) -> Entry:
        if context.build is None or not line.installs:
            return keep(line)
        if self.facts.follows and re.fullmatch(self.facts.follows, line.name):
            leaders = [leader for leader in self._lines(context.query) if leader.name in context.displaced]
            return drop(line, f"it came with {leaders[0].name}") if leaders else keep(line)
        return self._decide(context.query, context.build, line).entry

    def has_variant(self, line: Line) -> bool:
        return bool(self._own_variants(line))

    def _lines(self, query: Query) -> list[Line]:
        return [line for line in filter(self.has_variant, query.request.lines) if line.installs]

    def _variants_of(self, line: Line) -> list[Variant]:
        """Find those that the line names. One with an extra is more exact than one without."""
        # A variant such as {}-cu12 would match other packages too.
        if not self.facts.covers(line.name):
            return []
        named = [variant for variant in self._variants if variant.stem_in(line) is not None]
        return [variant for variant in named if variant.extras] or named

    def _decide(self, query: Query, build: Build, line: Line) -> _Decision:
        """Decide what becomes of a line beside a build."""
        if line.url or build.backend is None:
            return _Decision(keep(line))
        if all(variant.target == "cpu" for variant in self._own_variants(line)):
            return _Decision(keep(line))
        if not self.facts.exists_for(query.worker.os, line.dependency.versions):
            return self._dropped(query, line, f"it has no wheel for {query.worker.os}")
        # A build with a suffix is not PyPI's, so the variants say nothing of it.
        if line.suffix:
            label = label_in(line.suffix)
            loads = loads_beside(label, build, "cpu", "rocm")
            return _Decision(keep(line)) if loads else _stuck(query, line, f"it is built for {label}")
        variant = self._variant_for(query, build, line)
        if variant is None:
            return self._unserved(query, build, line)
        if limit := self._limit_on(line, variant, build):
            return _stuck(query, line, f"beside torch {build.version} {build.name}, {limit}")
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
        """List the ranges that the line can mean beside this torch and the other lines."""
        allowed = line.dependency.versions
        for other in query.request.lines:
            if other.name in self.facts.numbered_like and not line.pin:
                allowed &= without_suffixes(other.dependency.versions)
        held = self.facts.held_torches(allowed)
        return [allowed & releases for releases in held if release_of(torch) in held[releases]] or [allowed]

    def _limit_on(self, line: Line, variant: Variant, build: Build) -> str | None:
        """Say what keeps the newest release that the line allows from working beside a CUDA build."""
        if build.kind != "cuda":
            return None
        version = version_within(line.dependency.versions, SpecifierSet(variant.versions))
        rows = (row for row in self.facts.limits if meets(row, versions=version))
        cuda, torch = dotted(build.toolkit), release_of(build.version)
        return next((row["reason"] for row in rows if not meets(row, cuda=cuda, torch=torch)), None)

    def _served(self, query: Query, line: Line, variant: Variant) -> _Decision:
        """Make the line one for the variant that serves the build."""
        own, versions = self._own_variants(line), self._versions_for(line, variant)
        reason = f"its variant for {variant.target}"
        idle = _idle(query, f"{line.cited} has no variant for this worker")
        finding = idle if variant.target == "cpu" else None
        if variant in own:
            if versions == line.versions or not query.can_respell:
                return _Decision(keep(line, finding))
            capped = requirement_line(line.name, versions, extras=line.extras, marker=line.marker)
            return _Decision(replace(line, capped, reason, finding))

        name = variant.name.format(own[0].stem_in(line))
        gpu_extras = {extra for old in own for extra in (*old.extras, *old.adds)}
        # Another package has other extras.
        extras = [extra for extra in line.extras if extra not in gpu_extras] if name == line.name else []
        extras += [*variant.extras[:1], *variant.adds]
        new = requirement_line(name, versions, extras=extras, marker=line.marker)
        if not query.can_respell:
            return _stuck(query, line, f"it needs to be {new.requirement}, for which the file has no hash")
        if name != line.name and name in query.request.projects:
            return _Decision(drop(line, f"{name} takes its place", finding), leaves=True)
        return _Decision(replace(line, new, reason, finding), leaves=True)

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
        if has_one_name or not query.can_drop(line):
            return _stuck(query, line, lack)
        return self._dropped(query, line, lack)

    def _dropped(self, query: Query, line: Line, reason: str) -> _Decision:
        if self._own_variants(line)[0].family:
            # Without a plugin, such a framework computes on the CPU.
            finding = _idle(query, f"{self.name} has no plugin for this worker")
        else:
            finding = Dropped.of(line.name, line.cited, reason)
        return _Decision(drop(line, reason, finding), leaves=True)


PROJECT = Framework


def _stuck(query: Query, line: Line, reason: str) -> _Decision:
    code = Code.LIMITED_SUPPORT if query.worker.accelerator == "cpu" else Code.IDLE_ACCELERATOR
    message = f"{line.cited} stays, but may fail or use only the CPU: {reason}"
    return _Decision(keep(line, code.warning(message)), is_stuck=True)


def _idle(query: Query, lack: str) -> Finding | None:
    """Warn that a package leaves the accelerator idle, if the worker has one."""
    if query.worker.accelerator == "cpu":
        return None
    return Code.IDLE_ACCELERATOR.warning(f"{lack}, and will use the CPU")


def _numbers_in(text: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", text)))
