"""Packages that are compiled against one torch: from the index if it has the build, else from PyPI.

A required companion, such as torchvision, rules out a build that it cannot follow. Any other, such as
xformers, only ranks the builds.
"""

from __future__ import annotations

import contextlib
from typing import Mapping, Sequence

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.compat.tags import best_fitting, fits
from agent_torch.facts.releases import backend_of, releases
from agent_torch.facts.stack import CHOSEN
from agent_torch.model.choice import Build, Candidate, Cap, Cause, Requirement, Source, Unfit
from agent_torch.model.findings import Code, Dropped, Finding, spelled
from agent_torch.model.requires import declared
from agent_torch.model.versions import CPU, NEWEST, Backend, has_usual_suffix, public_version, release_of
from agent_torch.model.wheel import Wheel
from agent_torch.projects.base import Lister, Part, Project, Query
from agent_torch.projects.pairing import (
    could_pair,
    goes_with,
    is_pure,
    is_series,
    known_pairs,
    mismatch,
    newest_partner,
    oldest_torch,
    torch_for,
)


class Companion(Project):
    def pages(self, query: Query) -> Sequence[str]:
        return () if self._requirement(query).own else [self.name]

    def published(self, query: Query, requirement: Requirement, pin: Version) -> Requirement:
        required, torch = self.facts.required, query.request.torch.version
        # conda numbers its builds of the family as post-releases, such as 2.5.1.post303.
        is_rebuilt = required and pin.is_postrelease and not is_pure(self.name, pin)
        if has_usual_suffix(pin) and not (pin.is_prerelease or is_rebuilt):
            return requirement
        if query.with_table(self.name).has_build(self.name, pin):
            return requirement
        version = release_of(pin) if required or pin.is_prerelease else public_version(pin)
        release = attrs.evolve(requirement, pin=version, inexact=True)
        if self.facts.loose_numbering and torch_for(self.name, version) is None:
            return release.relaxed()
        if not (torch and pin.is_prerelease):
            return release
        # Vendors pair snapshots whose releases do not go together, and a nightly torch takes no release.
        return release if could_pair(torch, release) and not query.nightly else release.relaxed()

    def check_release(self, query: Query, torch: Version) -> None:
        requirement = self._requirement(query)
        if self._holds_torch(query, requirement) and not could_pair(torch, requirement):
            raise Unfit(Cause.COMPANION, mismatch(torch, requirement))

    def select(self, query: Query, build: Build) -> Part:
        requirement = self._requirement(query)
        if requirement.own:
            return Part.left_alone(requirement)
        if build.source is Source.INSTALLED and (present := query.installed(requirement)):
            return Part.kept(present)
        if self._is_replaced(query):
            return Part.left_out(query, self.name)
        if not self._exists_here(query, requirement):
            lack = f"it has no wheel for {query.worker.os}"
            return Part.left_out(query, self.name, Dropped.of(self.name, requirement.asked, lack))
        if build.foreign:
            return self._beside_foreign(query, build, requirement)
        try:
            return (_required if self.facts.required else _optional)(query, build, requirement)
        except Unfit:
            if build.source is Source.OWN:
                return _left_to_the_installer(query, build, requirement)
            if self.facts.replaced_by and build.backend == CPU:
                return self._as_replacement(
                    query, build, attrs.evolve(requirement, name=self.facts.replaced_by)
                )
            raise

    def can_stay(self, requirement: Requirement, torch: Version) -> bool:
        is_unknown = requirement.version is not None and torch_for(self.name, requirement.version) is None
        return not (self.facts.required and is_unknown) and could_pair(torch, requirement)

    def known_releases(self) -> Mapping[Version, SpecifierSet]:
        return known_pairs(self.name)

    def _requirement(self, query: Query) -> Requirement:
        return query.request.requirements[self.name]

    def _exists_here(self, query: Query, requirement: Requirement) -> bool:
        return self.facts.exists_for(query.worker.os, requirement.specifier)

    def _is_replaced(self, query: Query) -> bool:
        """Whether only a package asks for it, and the list has the same files under another name."""
        listed = query.request.projects
        return self.facts.replaced_by in listed and self.name not in listed

    def _as_replacement(self, query: Query, build: Build, requirement: Requirement) -> Part:
        """Take the CPU build under the name that PyPI has for it."""
        note = Code.INDEX_FALLBACK.note(
            f"{query.source} has no CPU build of {self.name}; using {requirement.name}"
        )
        part = _optional_from_pypi(build.version, attrs.evolve(requirement, pin=requirement.version))
        return attrs.evolve(Part.left_out(query, self.name, note), candidates=part.candidates, caps=part.caps)

    def _holds_torch(self, query: Query, requirement: Requirement) -> bool:
        """Whether a mismatch rules a torch out. Against a pinned torch, only what pip would refuse too."""
        if self._is_replaced(query) or not self._exists_here(query, requirement):
            return False
        if not query.request.torch.pin:
            return True
        if requirement.own:
            return False
        return self.facts.required or (requirement.pin is not None and self.facts.declares_torch)

    def _beside_foreign(self, query: Query, build: Build, requirement: Requirement) -> Part:
        """No published wheel links against a vendor's or the user's build, so none is chosen."""
        if not self.facts.required:
            return _left_to_the_installer(query, build, requirement)
        if build.source is Source.INSTALLED:
            # pip would replace that torch to satisfy a published companion, unless the pin can only mean it.
            pin = query.request.torch.pin
            if pin != query.keep["torch"].version or not (pin.is_prerelease or pin.local):
                raise Unfit(Cause.COMPANION, f"{requirement.asked} is not installed beside it")
        elif not requirement.pin and build.version.is_prerelease:
            message = (
                f"no published {self.name} goes with your torch {build.version}, "
                f"so {requirement.asked} may not load\nhint: name a wheel of it from the same source as torch"
            )
            return Part.left_alone(requirement).with_findings(Code.FOREIGN_BUILD.warning(message))
        elif not requirement.pin:
            # Left open, torchaudio would become 2.11.0, which declares no torch but needs its own.
            version = newest_partner(build.version, requirement)
            return Part.pinned(self.name, version) if version else Part.left_alone(requirement)
        return Part.left_alone(requirement)


PROJECT = Companion


def _required(query: Query, build: Build, requirement: Requirement) -> Part:
    version = requirement.version or newest_partner(build.version, requirement)
    # The index has only some of the pure-Python releases, and they are the same everywhere.
    if version and is_pure(requirement.name, version) and not query.wheels(requirement.name, version):
        return Part.pinned(requirement.name, version)
    if build.source is not Source.PYPI:
        try:
            return newest_on_index(query, build, requirement)
        except Unfit:
            if version is None or not _pypi_will_do(query, build, requirement.name, version):
                raise
    return _required_from_pypi(query, build.version, requirement, version)


def _pypi_will_do(query: Query, build: Build, name: str, version: Version) -> bool:
    device_free = CHOSEN[name].device_free
    if not ((device_free and build.backend) or _is_like_pypis(query, build)):
        return False
    if query.is_ahead_of_the_pages(name, version):
        return True
    # Of an older release, a wheel that no source has was never built.
    wheels = query.wheels(name, version)
    alike = [wheel for wheel in wheels if device_free or wheel.backend in (None, build.backend)]
    return not wheels or any(fits(wheel, query.worker) for wheel in alike)


def _required_from_pypi(
    query: Query, torch: Version, requirement: Requirement, version: Version | None
) -> Part:
    if version is None or version.is_prerelease or torch.is_prerelease:
        raise absent(query, requirement)
    takes = torch_for(requirement.name, version)
    if takes is None:
        # Only a release newer than all that we know of is taken on trust.
        known = [*known_pairs(requirement.name), *query.versions(requirement.name)[:1]]
        if requirement.inexact or any(version <= each for each in known):
            raise absent(query, requirement)
    elif str(version) in CHOSEN[requirement.name].same_toolkit:
        built_for = query.pypi_backend(oldest_torch(takes))
        if built_for != query.pypi_backend(torch):
            raise Unfit(
                Cause.COMPANION, f"PyPI's {requirement.name} {version} loads only beside a {built_for} build"
            )
    return Part.pinned(requirement.name, version).with_findings(*doubts(torch, requirement.name, version))


def _optional(query: Query, build: Build, requirement: Requirement) -> Part:
    facts, torch = CHOSEN[requirement.name], build.version
    if facts.ranges_from_pypi and not requirement.pin:
        return Part()
    findings = []
    if requirement.pin and not could_pair(torch, requirement):
        findings.append(Code.CONFLICT.warning(mismatch(torch, requirement)))
    from_pypi = _optional_from_pypi(torch, requirement).with_findings(*findings)
    if build.source is Source.PYPI:
        return from_pypi
    try:
        if requirement.version is None:
            return newest_on_index(query, build, requirement)
        return Part(
            (Candidate.of(wheel_for(query, build, requirement.name, requirement.version)),), tuple(findings)
        )
    except Unfit as unfit:
        if facts.cuda_on_pypi is not None:
            return _by_what_pypi_links(query, build, requirement, from_pypi, unfit)
        # Without a GPU nothing is lost: its GPU code stays unused.
        if facts.device_free or query.kind == "cpu" or _is_like_pypis(query, build):
            return from_pypi
        message = (
            f"{unfit.reason}, so {requirement.name} comes from PyPI, whose GPU code is for another back end"
        )
        return attrs.evolve(from_pypi.with_findings(Code.FOREIGN_BUILD.warning(message)), fell_back=True)


def _by_what_pypi_links(
    query: Query, build: Build, requirement: Requirement, from_pypi: Part, unfit: Unfit
) -> Part:
    """For a project whose wheels load only beside the CUDA that they link, if they link one."""
    version = requirement.version or newest_partner(build.version, requirement)
    backend = _true_backend(query, build) or CPU
    linked = _other_cuda_on_pypi(query, requirement.name, version or NEWEST, backend)
    if linked is None:
        return from_pypi
    # The CPU build loads beside any torch.
    on_cpu, wider = (
        attrs.evolve(build, backend=CPU, flavour=""),
        query.with_table(requirement.name) if requirement.pin else query,
    )
    with contextlib.suppress(Unfit):
        part = newest_on_index(wider, on_cpu, requirement)
        message = f"{unfit.reason}, and PyPI's needs CUDA {linked}, so it gets its CPU build"
        return (
            part
            if backend == CPU
            else attrs.evolve(part, fell_back=True).with_findings(Code.LIMITED_SUPPORT.note(message))
        )
    reason = f"{unfit.reason}, and PyPI's loads only beside a CUDA {linked} build of torch"
    is_ahead = (
        version and query.source is Lister.TABLE and query.is_ahead_of_the_pages(requirement.name, version)
    )
    raise Unfit(Cause.MISSING if query.may_lack(build.version) or is_ahead else Cause.COMPANION, reason)


def _left_to_the_installer(query: Query, build: Build, requirement: Requirement) -> Part:
    backend = _true_backend(query, build) if CHOSEN[requirement.name].cuda_on_pypi else None
    linked = backend and _other_cuda_on_pypi(query, requirement.name, requirement.version or NEWEST, backend)
    if not linked:
        return Part.left_alone(requirement)
    message = (
        f"PyPI's {requirement.asked} loads only beside a CUDA {linked} build of torch, and yours is {backend}"
    )
    return Part.left_alone(requirement).with_findings(
        Code.FOREIGN_BUILD.warning(f"{message}; name a wheel of it too")
    )


def _true_backend(query: Query, build: Build) -> Backend | None:
    return build.backend or (query.finder.contents(build.wheel).backend if build.wheel else None)


def _other_cuda_on_pypi(query: Query, name: str, version: Version, backend: Backend) -> int | None:
    """The CUDA major that PyPI's wheel links, unless it is this back end's."""
    rows = CHOSEN[name].cuda_on_pypi or ()
    here = [row for row in rows if (query.worker.os, query.worker.arch) == ("linux", row["arch"])]
    linked = next((int(row["major"]) for row in here if version in SpecifierSet(row["versions"])), None)
    return None if (backend.kind, *backend.toolkit[:1]) == ("cuda", linked) else linked


def _optional_from_pypi(torch: Version, requirement: Requirement) -> Part:
    version = requirement.version or newest_partner(torch, requirement)
    if version is None:
        return Part()
    if requirement.pin or not is_series(requirement.name, version):
        return Part.pinned(requirement.name, version)
    # Facts by series name no release to pin.
    reason = f"other releases of {requirement.name} may not load with torch {torch}"
    return Part(caps=(Cap(requirement.name, SpecifierSet(f"=={version.major}.{version.minor}.*"), reason),))


def _is_like_pypis(query: Query, build: Build) -> bool:
    return (
        build.backend is not None and build.backend == query.pypi_backend(build.version) and not build.flavour
    )


def newest_on_index(query: Query, build: Build, requirement: Requirement) -> Part:
    """Choose the newest wanted release that has a wheel. Raises Unfit with the newest candidate's reason."""
    failures = []
    for version in query.versions(requirement.name):
        if requirement.allows(version) and _is_candidate(build, requirement, version):
            try:
                wheel = wheel_for(query, build, requirement.name, version)
                return Part((Candidate.of(wheel),), _check_pair(query, build.version, requirement, wheel))
            except Unfit as unfit:
                failures.append(unfit)
    raise failures[0] if failures else absent(query, requirement, build.version)


def wheel_for(query: Query, build: Build, name: str, version: Version) -> Wheel:
    """Find a release's wheel for this build and worker. Raises Unfit."""
    wheels = [wheel for wheel in query.wheels(name, version) if _serves(wheel, build)]
    if query.may_be_unlisted(build.version) and not any(fits(wheel, query.worker) for wheel in wheels):
        raise Unfit(
            Cause.MISSING, f"{query.source} lacks a {build.name} wheel of {name} {version} for this worker"
        )
    if not wheels:
        raise Unfit(Cause.COMPANION, f"{query.source} has no {build.name} build of {name} {version}")
    try:
        wheel = best_fitting(wheels, query.worker)
    except Unfit as unfit:
        raise Unfit(Cause.COMPANION, f"{name} {version}: {unfit.reason}") from None
    if not query.exists(wheel):
        raise Unfit(Cause.MISSING, f"{query.source} lacks {wheel.filename}")
    return wheel


def absent(query: Query, requirement: Requirement, torch: Version | None = None) -> Unfit:
    """``torch`` is given where the index was searched for a release that goes with it."""
    is_gap = torch is not None and query.may_lack(torch) and newest_partner(torch, requirement) is not None
    wanted = (
        f"{requirement.name} {requirement.version}"
        if requirement.version
        else f"{spelled(requirement.name, requirement.range)} that goes with it"
    )
    return Unfit(Cause.MISSING if is_gap else Cause.COMPANION, f"{query.source} has no {wanted}")


def doubts(torch: Version, name: str, version: Version) -> tuple[Finding, ...]:
    if torch_for(name, version) is not None:
        return ()
    message = f"nothing tells whether {name} {version} goes with torch {torch}; assuming that it does"
    return (Code.ASSUMED_SUPPORT.warning(message),)


def _is_candidate(build: Build, requirement: Requirement, version: Version) -> bool:
    """Whether a release is worth reading, as far as the facts tell."""
    takes, torch = torch_for(requirement.name, version), release_of(build.version)
    if requirement.pin or build.backend is None:
        return takes is None or torch in takes
    if version.is_prerelease:
        return build.version.is_devrelease and version.dev == build.version.dev
    if takes is not None:
        return goes_with(build.version, requirement, version)
    known = known_pairs(requirement.name)
    if not known:
        return True
    # A release newer than the facts can only be for a torch that is as new as theirs.
    newest = max(known)
    return version > newest and (torch in known[newest] or torch not in releases())


def _serves(wheel: Wheel, build: Build) -> bool:
    if wheel.backend:
        return (wheel.backend, wheel.flavour) == (build.backend, build.flavour)
    if wheel.is_self_built or is_pure(wheel.name, wheel.version):
        return True
    if build.backend is None or build.flavour:
        return False
    facts = CHOSEN[wheel.name]
    if facts.device_free or (facts.one_build and wheel.version in SpecifierSet(facts.one_build)):
        return True
    return backend_of(wheel, build.version) == build.backend


def _check_pair(query: Query, torch: Version, requirement: Requirement, wheel: Wheel) -> tuple[Finding, ...]:
    """Warn if nothing confirms the pair. Raises Unfit if the wheel's metadata denies it."""
    version = public_version(wheel.version)
    is_known = torch_for(requirement.name, version) is not None and not torch.is_devrelease
    if wheel.is_self_built or is_known:
        return ()
    if dependency := declared("torch", query.finder.requires(wheel) or ()):
        if not dependency.admits_release(torch):
            raise Unfit(Cause.COMPANION, f"{requirement.name} {version} needs {dependency.requirement}")
        return ()
    if torch.is_devrelease or not known_pairs(requirement.name):
        return ()
    if not requirement.pin and release_of(torch) in releases() and newest_partner(torch, requirement):
        # A known partner is further down the page.
        raise Unfit(Cause.COMPANION, f"nothing tells which torch {requirement.name} {version} needs")
    return doubts(torch, requirement.name, version)
