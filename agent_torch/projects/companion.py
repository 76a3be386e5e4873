"""Packages that are compiled against one torch: from the index if it has the build, else from PyPI.

A required companion, such as torchvision, rules out a build that it cannot follow. Any other, such as
xformers, only ranks the builds.
"""

from __future__ import annotations

from typing import Mapping, Sequence

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.compat.tags import best_fitting, fitting
from agent_torch.facts.releases import backend_of, releases
from agent_torch.facts.stack import CHOSEN
from agent_torch.model.choice import Build, Cap, Cause, Requirement, Source, Unfit
from agent_torch.model.findings import Code, Finding, spelled
from agent_torch.model.requires import declared
from agent_torch.model.versions import CPU, NEWEST, Backend, has_usual_suffix, public_version, release_of
from agent_torch.model.wheel import Wheel
from agent_torch.projects import pairing
from agent_torch.projects.protocol import Part, Project
from agent_torch.projects.query import Lister, Query


class Companion(Project):
    def pages(self, query: Query) -> Sequence[str]:
        return () if query.request.requirements[self.name].own else [self.name]

    def published(self, query: Query, requirement: Requirement, pin: Version) -> Requirement:
        # conda numbers its builds of the family as post-releases, such as 2.5.1.post303.
        may_be_condas = self.facts.required and not pairing.is_pure(self.name, pin)
        version = release_of(pin) if may_be_condas or pin.is_prerelease else public_version(pin)
        if has_usual_suffix(pin) and version == public_version(pin):
            return requirement
        if query.with_table(self.name).has_build(self.name, pin):
            return requirement
        release = attrs.evolve(requirement, pin=version, inexact=True)
        if self.facts.loose_numbering and not pairing.is_known(self.name, version):
            return release.relaxed()
        torch = query.request.torch.version
        if torch is None or not pin.is_prerelease:
            return release
        # A nightly torch takes no release, and vendors pair snapshots whose releases do not go together.
        return release.relaxed() if query.nightly or not pairing.could_pair(torch, release) else release

    def check_release(self, query: Query, torch: Version) -> None:
        requirement = query.request.requirements[self.name]
        if self._holds_torch(query, requirement) and not pairing.could_pair(torch, requirement):
            raise Unfit(Cause.COMPANION, pairing.mismatch(torch, requirement))

    def select(self, query: Query, build: Build) -> Part:
        requirement = query.request.requirements[self.name]
        if requirement.own:
            return Part.left_alone(requirement)
        if present := query.installed_beside(build, requirement):
            return Part.kept(present)
        if left_out := self._left_out(query, requirement):
            return left_out
        if build.foreign:
            # No published wheel links against a vendor's or the user's build.
            choose = _required_beside_foreign if self.facts.required else _left_to_the_installer
            return choose(query, build, requirement)
        try:
            choose = _required if self.facts.required else _optional
            return choose(query, build, requirement)
        except Unfit:
            if build.source is Source.OWN:
                return _left_to_the_installer(query, build, requirement)
            if self.facts.replaced_by and build.backend == CPU:
                return _replacement(query, build, requirement, self.facts.replaced_by)
            raise

    def can_stay(self, requirement: Requirement, torch: Version) -> bool:
        if self.facts.required and requirement.version:
            return pairing.goes_with(torch, requirement, requirement.version)
        return pairing.could_pair(torch, requirement)

    def known_releases(self) -> Mapping[Version, SpecifierSet]:
        return pairing.known_pairs(self.name)

    def _left_out(self, query: Query, requirement: Requirement) -> Part | None:
        """Leave it out if the list has the same files under another name instead, or the system has none."""
        listed = query.request.projects
        if self.facts.replaced_by in listed and self.name not in listed:
            return Part.left_out(query, self.name)
        if not self.facts.exists_for(query.worker.os, requirement.specifier):
            return Part.dropped(query, requirement, f"it has no wheel for {query.worker.os}")
        return None

    def _holds_torch(self, query: Query, requirement: Requirement) -> bool:
        """Whether a mismatch rules a torch out. Against a pinned torch, only what pip would refuse too."""
        if self._left_out(query, requirement):
            return False
        if not query.request.torch.pin:
            return True
        if requirement.own:
            return False
        if self.facts.required:
            return True
        return self.facts.declares_torch and requirement.pin is not None


PROJECT = Companion


def _required(query: Query, build: Build, requirement: Requirement) -> Part:
    """Choose a companion that loads only beside its own build. Raises Unfit."""
    name, version = requirement.name, pairing.release_for(build.version, requirement)
    if version is None:
        if build.source is Source.PYPI:
            raise _absent(query, requirement)
        return _newest_on_index(query, build, requirement)
    # The index has only some of the pure-Python releases, and they are the same everywhere.
    if pairing.is_pure(name, version) and not query.wheels(name, version):
        return Part.pinned(name, version)
    if build.source is not Source.PYPI:
        try:
            return _newest_on_index(query, build, requirement)
        except Unfit:
            if not _pypi_will_do(query, build, name, version):
                raise
    _check_on_pypi(query, build.version, requirement, version)
    return Part.pinned(name, version).with_findings(*pairing.doubts(build.version, name, version))


def _required_beside_foreign(query: Query, build: Build, requirement: Requirement) -> Part:
    name, left_alone = requirement.name, Part.left_alone(requirement)
    if build.source is Source.INSTALLED:
        # pip would replace that torch to satisfy a published companion, unless no other meets the pin.
        installed = query.keep["torch"].version
        is_unpublished = installed.is_prerelease or installed.local
        if is_unpublished and query.request.torch.pin == installed:
            return left_alone
        raise Unfit(Cause.COMPANION, f"{requirement.asked} is not installed beside it")
    if requirement.pin:
        return left_alone
    if build.version.is_prerelease:
        message = (
            f"no published {name} goes with your torch {build.version}, "
            f"so {requirement.asked} may not load\nhint: name a wheel of it from the same source as torch"
        )
        return left_alone.with_findings(Code.FOREIGN_BUILD.warning(message))
    # Left open, torchaudio would become 2.11.0, which declares no torch but needs its own.
    version = pairing.newest_partner(build.version, requirement)
    return Part.pinned(name, version) if version else left_alone


def _pypi_will_do(query: Query, build: Build, name: str, version: Version) -> bool:
    """Whether PyPI has a wheel of the release that loads beside a build from the index."""
    device_free = CHOSEN[name].device_free
    loads = build.backend is not None if device_free else _is_like_pypis(query, build)
    if not loads:
        return False
    wheels = query.wheels(name, version)
    if not wheels or query.is_ahead_of_the_pages(name, version):
        return True
    # Of an older release, a wheel that no source has was never built.
    if not device_free:
        wheels = [wheel for wheel in wheels if wheel.backend in (None, build.backend)]
    return bool(fitting(wheels, query.worker))


def _check_on_pypi(query: Query, torch: Version, requirement: Requirement, version: Version) -> None:
    """Raise Unfit unless PyPI should have this release, in a build that loads beside its own torch."""
    name = requirement.name
    if version.is_prerelease or torch.is_prerelease:
        raise _absent(query, requirement)
    takes = pairing.torch_for(name, version)
    if takes is None:
        # Only a release that the user wrote, and that is newer than all that we know of, is taken on trust.
        known = [*pairing.known_pairs(name), *query.versions(name)[:1]]
        if requirement.inexact or any(version <= release for release in known):
            raise _absent(query, requirement)
    elif str(version) in CHOSEN[name].same_toolkit:
        built_for = query.pypi_backend(pairing.oldest_torch(takes))
        if built_for != query.pypi_backend(torch):
            raise Unfit(Cause.COMPANION, f"PyPI's {name} {version} loads only beside a {built_for} build")


def _optional(query: Query, build: Build, requirement: Requirement) -> Part:
    """Choose a companion for which PyPI's build may stand in."""
    name, torch, facts = requirement.name, build.version, CHOSEN[requirement.name]
    if facts.ranges_from_pypi and not requirement.pin:
        return Part()
    conflicts = []
    if requirement.pin and not pairing.could_pair(torch, requirement):
        conflicts.append(Code.CONFLICT.warning(pairing.mismatch(torch, requirement)))
    from_pypi = _optional_from_pypi(torch, requirement).with_findings(*conflicts)
    if build.source is Source.PYPI:
        return from_pypi
    try:
        if requirement.version is None:
            return _newest_on_index(query, build, requirement)
        return Part.of(_wheel_for(query, build, name, requirement.version)).with_findings(*conflicts)
    except Unfit as unfit:
        lack = unfit.reason

    if linked := _other_cuda_on_pypi(query, build, name, pairing.release_for(torch, requirement)):
        return _cpu_build(query, build, requirement, lack, linked)
    # Where the facts tell which releases link CUDA, the others load beside any build.
    if facts.cuda_on_pypi:
        return from_pypi
    # Without a GPU nothing is lost: its GPU code stays unused.
    if facts.device_free or query.kind == "cpu":
        return from_pypi
    if _is_like_pypis(query, build):
        return from_pypi
    message = f"{lack}, so {name} comes from PyPI, whose GPU code is for another back end"
    return from_pypi.with_findings(Code.FOREIGN_BUILD.warning(message)).as_fallback()


def _optional_from_pypi(torch: Version, requirement: Requirement) -> Part:
    name = requirement.name
    if requirement.version:
        return Part.pinned(name, requirement.version)
    version = pairing.newest_partner(torch, requirement)
    if version is None:
        return Part()
    if not pairing.is_series(name, version):
        return Part.pinned(name, version)
    # Facts by series name no release to pin.
    reason = f"other releases of {name} may not load with torch {torch}"
    return Part(caps=(Cap(name, SpecifierSet(f"=={version.major}.{version.minor}.*"), reason),))


def _replacement(query: Query, build: Build, requirement: Requirement, name: str) -> Part:
    """Take the CPU build under the name that PyPI has for it."""
    note = Code.INDEX_FALLBACK.note(f"{query.lister} has no CPU build of {requirement.name}; using {name}")
    part = _optional_from_pypi(build.version, attrs.evolve(requirement, name=name))
    left_out = Part.left_out(query, requirement.name).with_findings(note)
    return attrs.evolve(left_out, candidates=part.candidates, caps=part.caps)


def _cpu_build(query: Query, build: Build, requirement: Requirement, lack: str, linked: int) -> Part:
    """Take the CPU build, which loads beside any torch, as PyPI's links another CUDA. Raises Unfit."""
    widened = query.with_table(requirement.name) if requirement.pin else query
    try:
        part = _newest_on_index(widened, attrs.evolve(build, backend=CPU, flavour=""), requirement)
    except Unfit:
        cause = Cause.MISSING if _may_be_a_gap(query, build.version, requirement) else Cause.COMPANION
        raise Unfit(cause, f"{lack}, and PyPI's loads only beside a CUDA {linked} build of torch") from None
    if _true_backend(query, build) in (None, CPU):
        return part
    message = f"{lack}, and PyPI's needs CUDA {linked}, so it gets its CPU build"
    return part.with_findings(Code.LIMITED_SUPPORT.note(message)).as_fallback()


def _may_be_a_gap(query: Query, torch: Version, requirement: Requirement) -> bool:
    """Whether the wheel that was not found may exist all the same."""
    if query.may_lack(torch):
        return True
    version = pairing.release_for(torch, requirement)
    if version is None or query.lister is Lister.INDEX:
        return False
    return query.is_ahead_of_the_pages(requirement.name, version)


def _left_to_the_installer(query: Query, build: Build, requirement: Requirement) -> Part:
    """Keep the line beside the user's own torch, with a warning if PyPI's wheel links another CUDA."""
    part = Part.left_alone(requirement)
    linked = _other_cuda_on_pypi(query, build, requirement.name, requirement.version)
    backend = _true_backend(query, build) if linked else None
    if backend is None:
        return part
    message = (
        f"PyPI's {requirement.asked} loads only beside a CUDA {linked} build of torch, "
        f"and yours is {backend}; name a wheel of it too"
    )
    return part.with_findings(Code.FOREIGN_BUILD.warning(message))


def _true_backend(query: Query, build: Build) -> Backend | None:
    """Read the back end from a build's name, or else from its files."""
    if build.backend:
        return build.backend
    return query.inspector.contents(build.wheel).backend if build.wheel else None


def _other_cuda_on_pypi(query: Query, build: Build, name: str, version: Version | None) -> int | None:
    """Tell which major CUDA PyPI's wheel of a release, or of the newest, links, unless it is the build's."""
    rows = CHOSEN[name].cuda_on_pypi.get(f"{query.worker.os} {query.worker.arch}", {})
    for versions, major in rows.items():
        if (version or NEWEST) in SpecifierSet(versions):
            own = attrs.evolve(build, backend=_true_backend(query, build)).cuda_major
            return None if major == own else major
    return None


def _is_like_pypis(query: Query, build: Build) -> bool:
    if build.backend is None or build.flavour:
        return False
    return build.backend == query.pypi_backend(build.version)


def _newest_on_index(query: Query, build: Build, requirement: Requirement) -> Part:
    """Choose the newest allowed release that has a wheel. Raises Unfit with the newest candidate's reason."""
    failures = []
    for version in filter(requirement.allows, query.versions(requirement.name)):
        try:
            if pairing.is_worth_reading(build, requirement, version):
                wheel = _wheel_for(query, build, requirement.name, version)
                return Part.of(wheel).with_findings(*_check_pair(query, build.version, requirement, wheel))
        except Unfit as unfit:
            failures.append(unfit)
    if failures:
        raise failures[0]
    is_gap = query.may_lack(build.version) and pairing.newest_partner(build.version, requirement)
    raise _absent(query, requirement, Cause.MISSING if is_gap else Cause.COMPANION)


def _wheel_for(query: Query, build: Build, name: str, version: Version) -> Wheel:
    """Find a release's wheel for this build and worker. Raises Unfit."""
    wheels = [wheel for wheel in query.wheels(name, version) if _serves(wheel, build)]
    if query.may_be_unlisted(build.version) and not fitting(wheels, query.worker):
        lack = f"lacks a {build.name} wheel of {name} {version} for this worker"
        raise Unfit(Cause.MISSING, f"{query.lister} {lack}")
    if not wheels:
        raise Unfit(Cause.COMPANION, f"{query.lister} has no {build.name} build of {name} {version}")
    try:
        wheel = best_fitting(wheels, query.worker)
    except Unfit as unfit:
        raise Unfit(Cause.COMPANION, f"{name} {version}: {unfit.reason}") from None
    if not query.exists(wheel):
        raise Unfit(Cause.MISSING, f"{query.lister} lacks {wheel.filename}")
    return wheel


def _serves(wheel: Wheel, build: Build) -> bool:
    """Whether a companion's wheel was made for the build's back end."""
    facts = CHOSEN[wheel.name]
    if wheel.backend:
        return (wheel.backend, wheel.flavour) == (build.backend, build.flavour)
    if wheel.is_self_built or pairing.is_pure(wheel.name, wheel.version):
        return True
    if build.backend is None or build.flavour:
        return False
    if facts.device_free or wheel.version in SpecifierSet(facts.one_build):
        return True
    return backend_of(wheel, build.version) == build.backend


def _check_pair(query: Query, torch: Version, requirement: Requirement, wheel: Wheel) -> list[Finding]:
    """Warn if nothing confirms the pair. Raises Unfit if the wheel's metadata denies it."""
    name, version = requirement.name, public_version(wheel.version)
    if wheel.is_self_built:
        return []
    if pairing.is_known(name, version) and not torch.is_devrelease:
        return []
    if dependency := declared("torch", query.dependency_finder.requires(wheel) or ()):
        if not dependency.admits_release(torch):
            raise Unfit(Cause.COMPANION, f"{name} {version} needs {dependency.requirement}")
        return []
    if torch.is_devrelease:
        return []
    # An unknown pin has no partner. A range's is further down the page.
    if release_of(torch) in releases() and pairing.newest_partner(torch, requirement):
        raise Unfit(Cause.COMPANION, f"nothing tells which torch {name} {version} needs")
    return pairing.doubts(torch, name, version) if pairing.known_pairs(name) else []


def _absent(query: Query, requirement: Requirement, cause: Cause = Cause.COMPANION) -> Unfit:
    """Make the error for a requirement that no listed release meets."""
    if requirement.version:
        return Unfit(cause, f"{query.lister} has no {requirement.name} {requirement.version}")
    asked = spelled(requirement.name, requirement.range)
    return Unfit(cause, f"{query.lister} has no {asked} that goes with it")
