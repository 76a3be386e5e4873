"""Packages that are compiled against one torch: from the index if it has the build, else from PyPI.

A required companion, such as torchvision, rules out a build that it cannot follow. Any other, such as
xformers, only ranks the builds.
"""

from __future__ import annotations

from typing import Mapping, Sequence

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.compat.tags import fits
from agent_torch.facts.stack import CHOSEN
from agent_torch.model.choice import Build, Cap, Cause, Requirement, Source, Unfit
from agent_torch.model.findings import Code
from agent_torch.model.versions import CPU, NEWEST, Backend, has_usual_suffix, public_version, release_of
from agent_torch.projects.companion_wheels import absent, doubts, newest_on_index, wheel_for
from agent_torch.projects.pairing import (
    could_pair,
    goes_with,
    is_known,
    is_pure,
    is_series,
    known_pairs,
    mismatch,
    newest_partner,
    oldest_torch,
    release_for,
    torch_for,
)
from agent_torch.projects.protocol import Part, Project
from agent_torch.projects.query import Lister, Query


class Companion(Project):
    def pages(self, query: Query) -> Sequence[str]:
        return () if query.request.requirements[self.name].own else [self.name]

    def published(self, query: Query, requirement: Requirement, pin: Version) -> Requirement:
        if self._looks_published(pin) or query.with_table(self.name).has_build(self.name, pin):
            return requirement
        version = release_of(pin) if self.facts.required or pin.is_prerelease else public_version(pin)
        release = attrs.evolve(requirement, pin=version, inexact=True)
        if self.facts.loose_numbering and not is_known(self.name, version):
            return release.relaxed()
        torch = query.request.torch.version
        if torch is None or not pin.is_prerelease:
            return release
        # A nightly torch takes no release, and vendors pair snapshots whose releases do not go together.
        if query.nightly or not could_pair(torch, release):
            return release.relaxed()
        return release

    def check_release(self, query: Query, torch: Version) -> None:
        requirement = query.request.requirements[self.name]
        if self._holds_torch(query, requirement) and not could_pair(torch, requirement):
            raise Unfit(Cause.COMPANION, mismatch(torch, requirement))

    def select(self, query: Query, build: Build) -> Part:
        requirement = query.request.requirements[self.name]
        if requirement.own:
            return Part.left_alone(requirement)
        if present := query.installed_beside(build, requirement):
            return Part.kept(present)
        if self._is_replaced(query):
            return Part.left_out(query, self.name)
        if not self._exists_here(query, requirement):
            return Part.dropped(query, requirement, f"it has no wheel for {query.worker.os}")
        if build.foreign:
            return self._beside_foreign(query, build, requirement)
        try:
            if self.facts.required:
                return _required(query, build, requirement)
            return _optional(query, build, requirement)
        except Unfit:
            if build.source is Source.OWN:
                return _left_to_the_installer(query, build, requirement)
            if self.facts.replaced_by and build.backend == CPU:
                return _replacement(query, build, requirement, self.facts.replaced_by)
            raise

    def can_stay(self, requirement: Requirement, torch: Version) -> bool:
        if self.facts.required and requirement.version:
            return goes_with(torch, requirement, requirement.version)
        return could_pair(torch, requirement)

    def known_releases(self) -> Mapping[Version, SpecifierSet]:
        return known_pairs(self.name)

    def _looks_published(self, pin: Version) -> bool:
        if pin.is_prerelease or not has_usual_suffix(pin):
            return False
        # conda numbers its builds of the family as post-releases, such as 2.5.1.post303.
        if self.facts.required and pin.is_postrelease:
            return is_pure(self.name, pin)
        return True

    def _exists_here(self, query: Query, requirement: Requirement) -> bool:
        return self.facts.exists_for(query.worker.os, requirement.specifier)

    def _is_replaced(self, query: Query) -> bool:
        """Whether only a package asks for it, and the list has the same files under another name."""
        listed = query.request.projects
        return self.facts.replaced_by in listed and self.name not in listed

    def _holds_torch(self, query: Query, requirement: Requirement) -> bool:
        """Whether a mismatch rules a torch out. Against a pinned torch, only what pip would refuse too."""
        if self._is_replaced(query) or not self._exists_here(query, requirement):
            return False
        if not query.request.torch.pin:
            return True
        if requirement.own:
            return False
        if self.facts.required:
            return True
        return self.facts.declares_torch and requirement.pin is not None

    def _beside_foreign(self, query: Query, build: Build, requirement: Requirement) -> Part:
        """Choose no wheel, as no published one links against a vendor's or the user's build."""
        if not self.facts.required:
            return _left_to_the_installer(query, build, requirement)
        left_alone = Part.left_alone(requirement)
        if build.source is Source.INSTALLED:
            # Otherwise pip would replace that torch to satisfy a published companion.
            if _only_the_installed_meets_the_pin(query):
                return left_alone
            raise Unfit(Cause.COMPANION, f"{requirement.asked} is not installed beside it")
        if requirement.pin:
            return left_alone
        if build.version.is_prerelease:
            message = (
                f"no published {self.name} goes with your torch {build.version}, "
                f"so {requirement.asked} may not load\nhint: name a wheel of it from the same source as torch"
            )
            return left_alone.with_findings(Code.FOREIGN_BUILD.warning(message))
        # Left open, torchaudio would become 2.11.0, which declares no torch but needs its own.
        version = newest_partner(build.version, requirement)
        return Part.pinned(self.name, version) if version else left_alone


PROJECT = Companion


def _only_the_installed_meets_the_pin(query: Query) -> bool:
    installed = query.keep["torch"].version
    if query.request.torch.pin != installed:
        return False
    return installed.is_prerelease or installed.local is not None


def _required(query: Query, build: Build, requirement: Requirement) -> Part:
    """Choose a companion that loads only beside its own build. Raises Unfit."""
    name, version = requirement.name, release_for(build.version, requirement)
    if version is None:
        if build.source is Source.PYPI:
            raise absent(query, requirement)
        return newest_on_index(query, build, requirement)
    # The index has only some of the pure-Python releases, and they are the same everywhere.
    if is_pure(name, version) and not query.wheels(name, version):
        return Part.pinned(name, version)
    if build.source is not Source.PYPI:
        try:
            return newest_on_index(query, build, requirement)
        except Unfit:
            if not _pypi_will_do(query, build, name, version):
                raise
    _check_on_pypi(query, build.version, requirement, version)
    return Part.pinned(name, version).with_findings(*doubts(build.version, name, version))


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
    return any(fits(wheel, query.worker) for wheel in wheels)


def _check_on_pypi(query: Query, torch: Version, requirement: Requirement, version: Version) -> None:
    """Raise Unfit unless PyPI should have this release, in a build that loads beside its own torch."""
    name = requirement.name
    if version.is_prerelease or torch.is_prerelease:
        raise absent(query, requirement)
    takes = torch_for(name, version)
    if takes is None:
        # Only a release newer than all that we know of is taken on trust.
        known = [*known_pairs(name), *query.versions(name)[:1]]
        if requirement.inexact or any(version <= release for release in known):
            raise absent(query, requirement)
    elif str(version) in CHOSEN[name].same_toolkit:
        built_for = query.pypi_backend(oldest_torch(takes))
        if built_for != query.pypi_backend(torch):
            raise Unfit(Cause.COMPANION, f"PyPI's {name} {version} loads only beside a {built_for} build")


def _optional(query: Query, build: Build, requirement: Requirement) -> Part:
    """Choose a companion for which PyPI's build may stand in."""
    name, torch = requirement.name, build.version
    if CHOSEN[name].ranges_from_pypi and not requirement.pin:
        return Part()
    conflicts = []
    if requirement.pin and not could_pair(torch, requirement):
        conflicts.append(Code.CONFLICT.warning(mismatch(torch, requirement)))
    from_pypi = _optional_from_pypi(torch, requirement).with_findings(*conflicts)
    if build.source is Source.PYPI:
        return from_pypi
    try:
        if requirement.version is None:
            return newest_on_index(query, build, requirement)
        return Part.of(wheel_for(query, build, name, requirement.version)).with_findings(*conflicts)
    except Unfit as unfit:
        lack = unfit.reason

    if CHOSEN[name].cuda_on_pypi is not None:
        linked = _other_cuda_on_pypi(query, build, name, release_for(torch, requirement))
        return _cpu_build(query, build, requirement, lack, linked) if linked else from_pypi
    # Without a GPU nothing is lost: its GPU code stays unused.
    uses_no_gpu = CHOSEN[name].device_free or query.kind == "cpu"
    if uses_no_gpu or _is_like_pypis(query, build):
        return from_pypi
    message = f"{lack}, so {name} comes from PyPI, whose GPU code is for another back end"
    return from_pypi.with_findings(Code.FOREIGN_BUILD.warning(message)).as_fallback()


def _optional_from_pypi(torch: Version, requirement: Requirement) -> Part:
    name, version = requirement.name, release_for(torch, requirement)
    if version is None:
        return Part()
    if requirement.pin or not is_series(name, version):
        return Part.pinned(name, version)
    # Facts by series name no release to pin.
    reason = f"other releases of {name} may not load with torch {torch}"
    return Part(caps=(Cap(name, SpecifierSet(f"=={version.major}.{version.minor}.*"), reason),))


def _replacement(query: Query, build: Build, requirement: Requirement, name: str) -> Part:
    """Take the CPU build under the name that PyPI has for it."""
    note = Code.INDEX_FALLBACK.note(f"{query.lister} has no CPU build of {requirement.name}; using {name}")
    part = _optional_from_pypi(build.version, attrs.evolve(requirement, name=name, pin=requirement.version))
    left_out = Part.left_out(query, requirement.name).with_findings(note)
    return attrs.evolve(left_out, candidates=part.candidates, caps=part.caps)


def _cpu_build(query: Query, build: Build, requirement: Requirement, lack: str, linked: int) -> Part:
    """Take the CPU build, which loads beside any torch, as PyPI's links another CUDA. Raises Unfit."""
    widened = query.with_table(requirement.name) if requirement.pin else query
    try:
        part = newest_on_index(widened, attrs.evolve(build, backend=CPU, flavour=""), requirement)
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
    version = release_for(torch, requirement)
    if version is None or query.lister is Lister.INDEX:
        return False
    return query.is_ahead_of_the_pages(requirement.name, version)


def _left_to_the_installer(query: Query, build: Build, requirement: Requirement) -> Part:
    """Keep the line beside the user's own torch, with a warning if PyPI's wheel links another CUDA."""
    part = Part.left_alone(requirement)
    backend = _true_backend(query, build) if CHOSEN[requirement.name].cuda_on_pypi else None
    if backend is None:
        return part
    linked = _other_cuda_on_pypi(query, build, requirement.name, requirement.version)
    if linked is None:
        return part
    message = (
        f"PyPI's {requirement.asked} loads only beside a CUDA {linked} build of torch, "
        f"and yours is {backend}; name a wheel of it too"
    )
    return part.with_findings(Code.FOREIGN_BUILD.warning(message))


def _true_backend(query: Query, build: Build) -> Backend | None:
    """The back end that a build's name tells, or else its files."""
    if build.backend is None and build.wheel:
        return query.inspector.contents(build.wheel).backend
    return build.backend


def _other_cuda_on_pypi(query: Query, build: Build, name: str, version: Version | None) -> int | None:
    """The CUDA major that PyPI's wheel of a release, or of the newest, links; unless it is the build's."""
    if query.worker.os != "linux":
        return None
    for row in CHOSEN[name].cuda_on_pypi or ():
        if row["arch"] == query.worker.arch and (version or NEWEST) in SpecifierSet(row["versions"]):
            own = attrs.evolve(build, backend=_true_backend(query, build)).cuda_major
            return None if int(row["major"]) == own else int(row["major"])
    return None


def _is_like_pypis(query: Query, build: Build) -> bool:
    if build.backend is None or build.flavour:
        return False
    return build.backend == query.pypi_backend(build.version)
