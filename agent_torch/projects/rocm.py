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
from agent_torch.projects.protocol import Part, Project
from agent_torch.projects.query import Query

_EXTRAS = ("device-all", "libraries")


class RocmSdk(Project):
    def select(self, query: Query, build: Build) -> Part:
        dependency = self._dependency_of(query, build)
        if dependency is None:
            return Part()
        finder = query.dependency_finder
        sdk = _required(query, dependency, finder.in_folder(build, [self.name])[self.name])
        extras = [extra for line in query.request.lines if line.name == self.name for extra in line.extras]
        parts = _parts_of(query, sdk, [*dependency.extras, *extras])
        listed = [
            name for name in sorted(query.request.projects - set(parts)) if name.startswith("rocm-sdk-")
        ]
        listings = finder.in_folder(build, [*parts, *listed])
        candidates, spares = [attrs.evolve(Candidate.of(sdk), extras=dependency.extras)], []
        for name, part in parts.items():
            if _is_spare(query, name):
                spares.append(_spare(query, part, listings[name], sdk))
            else:
                candidates.append(Candidate.of(_required(query, part, listings[name])))
        # Such as rocm-sdk-devel. Any that the index lacks is dropped.
        further = [name for name in listed if not _is_spare(query, name)]
        wheels = (_newest(query, _part_of(sdk, name), listings[name]) for name in further)
        return Part((*candidates, *map(Candidate.of, filter(None, wheels))), spares=tuple(spares))

    def _dependency_of(self, query: Query, build: Build) -> Dependency | None:
        """Tell what a build from the index asks of the SDK, if anything."""
        if build.source is not Source.WHEEL or build.wheel is None:
            return None
        if build.backend is None or not comes_with_sdk(build.backend):
            return None
        requires = query.dependency_finder.requires(build.wheel)
        if requires is None:
            return Dependency(self.name, SpecifierSet(f"=={dotted(build.toolkit)}.*"), _EXTRAS)
        return declared(self.name, requires)


PROJECT = RocmSdk


def _parts_of(query: Query, sdk: Wheel, extras: Sequence[str]) -> dict[str, Dependency]:
    """List what the sdist depends on, by its own word or else by the facts; and this worker's kernels."""
    dependencies = read_dependencies(query.dependency_finder.requires(sdk) or ())
    dependencies = [part for part in dependencies if library_kind(part.name) == "rocm"]
    parts = {part.name: part for part in dependencies if part.applies_to(query.worker, extras)}
    names = [] if dependencies else sdk_packages()
    if any(name.startswith(SDK_DEVICE) for name in (*parts, *names)):
        names += _own_kernels(query)
    return {**{name: _part_of(sdk, name) for name in names}, **parts}


def _part_of(sdk: Wheel, name: str) -> Dependency:
    return Dependency(name, SpecifierSet(f"=={sdk.version}"))


def _own_kernels(query: Query) -> list[str]:
    return [SDK_DEVICE + device for device in query.worker.devices]


def _is_spare(query: Query, name: str) -> bool:
    """Whether a package has the kernels of another GPU. A worker whose GPUs are not known needs them all."""
    if query.worker.accelerator != "rocm" or not query.worker.devices:
        return False
    return name.startswith(SDK_DEVICE) and name not in _own_kernels(query)


def _spare(query: Query, part: Dependency, listing: Listing, sdk: Wheel) -> Candidate:
    wheel = _newest(query, part, listing, stand_ins=True)
    return Candidate(name=part.name, version=(wheel or sdk).version, source=Source.WHEEL, wheel=wheel)


def _required(query: Query, dependency: Dependency, listing: Listing) -> Wheel:
    wheel = _newest(query, dependency, listing)
    if wheel is None:
        raise Unfit(Cause.MISSING, f"it needs {dependency.requirement}, which {query.lister} lacks")
    return wheel


def _newest(
    query: Query, dependency: Dependency, listing: Listing, *, stand_ins: bool = False
) -> Wheel | None:
    """Find the newest wheel that fits. A mirror has ``stand_ins`` for the targets that its fleet lacks."""
    for version in filter(dependency.admits_release, listing.versions):
        wheels = listing.wheels(version)
        if not stand_ins:
            wheels = [wheel for wheel in wheels if wheel.version.local != STAND_IN_SUFFIX]
        if best := best_or_none(wheels, query.worker):
            return best
    return None
