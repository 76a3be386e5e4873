"""ROCm's SDK, for the builds of torch that depend on it. Only their back end's folder on the index lists it.

torch asks for the kernels of every GPU, about 6.5 GB. Those of other GPUs are *spares*: an installer demands
them, and ours gives it stand-ins.
"""

from __future__ import annotations

from typing import Sequence

import attrs
from packaging.specifiers import SpecifierSet

from agent_torch.compat.tags import best_or_none
from agent_torch.facts.devices import SDK_DEVICE, comes_with_sdk, sdk_packages
from agent_torch.facts.stack import library_kind
from agent_torch.model.choice import Build, Candidate, Cause, Source, Unfit
from agent_torch.model.requires import Dependency, declared, read_dependencies
from agent_torch.model.versions import STAND_IN_SUFFIX, dotted
from agent_torch.model.wheel import Listing, Wheel
from agent_torch.projects.base import Part, Project, Query

_EXTRAS = ("device-all", "libraries")


class RocmSdk(Project):
    def select(self, query: Query, build: Build) -> Part:
        dependency = self._need_of(query, build)
        if dependency is None:
            return Part()
        meta = _required(query, dependency, query.finder.in_folder(build, [self.name])[self.name])
        listed = [extra for line in query.request.lines if line.name == self.name for extra in line.extras]
        parts = _parts_of(query, meta, [*dependency.extras, *listed])
        # Such as rocm-sdk-devel. Any that the index lacks is dropped.
        asked = [name for name in sorted(query.request.projects) if name.startswith("rocm-sdk-")]
        listings = query.finder.in_folder(build, list(dict.fromkeys([*parts, *asked])))
        candidates, spares = [attrs.evolve(Candidate.of(meta), extras=dependency.extras)], []
        for name, listing in listings.items():
            part = parts.get(name, Dependency(name, SpecifierSet(f"=={meta.version}")))
            if _is_spare(query, name):
                wheel = _newest(query, part, listing, stand_ins=True)
                version = wheel.version if wheel else meta.version
                spares.append(Candidate(name=name, version=version, source=Source.WHEEL, wheel=wheel))
            elif name in parts or (name in asked and _newest(query, part, listing)):
                candidates.append(Candidate.of(_required(query, part, listing)))
        return Part(tuple(candidates), spares=tuple(spare for spare in spares if spare.name in parts))

    def _need_of(self, query: Query, build: Build) -> Dependency | None:
        if not (
            build.source is Source.WHEEL and build.wheel and build.backend and comes_with_sdk(build.backend)
        ):
            return None
        requires = query.finder.requires(build.wheel)
        if requires is None:
            return Dependency(self.name, SpecifierSet(f"=={dotted(build.backend.toolkit)}.*"), _EXTRAS)
        return declared(self.name, requires)


PROJECT = RocmSdk


def _parts_of(query: Query, meta: Wheel, extras: Sequence[str]) -> dict[str, Dependency]:
    """What the sdist depends on, by its own word or else by the facts; and this worker's kernels."""
    dependencies = [
        dependency
        for dependency in read_dependencies(query.finder.requires(meta) or ())
        if library_kind(dependency.name) == "rocm"
    ]
    parts = {
        dependency.name: dependency
        for dependency in dependencies
        if dependency.applies_to(query.worker, extras)
    }
    names = [] if dependencies else sdk_packages()
    if any(name.startswith(SDK_DEVICE) for name in (*parts, *names)):
        names += [SDK_DEVICE + device for device in query.worker.devices]
    return {**{name: Dependency(name, SpecifierSet(f"=={meta.version}")) for name in names}, **parts}


def _is_spare(query: Query, name: str) -> bool:
    """Where the worker's GPUs are not known, it needs them all."""
    own = [SDK_DEVICE + device for device in query.worker.devices]
    return (
        name.startswith(SDK_DEVICE) and query.worker.accelerator == "rocm" and bool(own) and name not in own
    )


def _required(query: Query, dependency: Dependency, listing: Listing) -> Wheel:
    wheel = _newest(query, dependency, listing)
    if wheel is None:
        raise Unfit(Cause.MISSING, f"it needs {dependency.requirement}, which {query.source} lacks")
    return wheel


def _newest(
    query: Query, dependency: Dependency, listing: Listing, *, stand_ins: bool = False
) -> Wheel | None:
    """``stand_ins``: whether those count that a mirror has for the targets which its fleet lacks."""
    for version in filter(dependency.admits_release, listing.versions):
        wheels = [
            each for each in listing.wheels(version) if stand_ins or each.version.local != STAND_IN_SUFFIX
        ]
        if wheel := best_or_none(wheels, query.worker):
            return wheel
    return None
