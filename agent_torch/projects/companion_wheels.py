"""Finding a companion's wheel for one build of torch on the index."""

from __future__ import annotations

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.compat.tags import best_fitting, fits
from agent_torch.facts.releases import backend_of, releases
from agent_torch.facts.stack import CHOSEN
from agent_torch.model.choice import Build, Cause, Requirement, Unfit
from agent_torch.model.findings import Code, Finding, spelled
from agent_torch.model.requires import declared
from agent_torch.model.versions import public_version, release_of
from agent_torch.model.wheel import Wheel
from agent_torch.projects.pairing import goes_with, is_known, is_pure, known_pairs, newest_partner, torch_for
from agent_torch.projects.protocol import Part
from agent_torch.projects.query import Query


def newest_on_index(query: Query, build: Build, requirement: Requirement) -> Part:
    """Choose the newest allowed release that has a wheel. Raises Unfit with the newest candidate's reason."""
    failures = []
    for version in filter(requirement.allows, query.versions(requirement.name)):
        if not _is_worth_reading(build, requirement, version):
            continue
        try:
            wheel = wheel_for(query, build, requirement.name, version)
            return Part.of(wheel).with_findings(*_check_pair(query, build.version, requirement, wheel))
        except Unfit as unfit:
            failures.append(unfit)
    if failures:
        raise failures[0]
    is_gap = query.may_lack(build.version) and newest_partner(build.version, requirement)
    raise absent(query, requirement, Cause.MISSING if is_gap else Cause.COMPANION)


def wheel_for(query: Query, build: Build, name: str, version: Version) -> Wheel:
    """Find a release's wheel for this build and worker. Raises Unfit."""
    wheels = [wheel for wheel in query.wheels(name, version) if _serves(wheel, build)]
    if query.may_be_unlisted(build.version) and not any(fits(wheel, query.worker) for wheel in wheels):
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


def absent(query: Query, requirement: Requirement, cause: Cause = Cause.COMPANION) -> Unfit:
    """The error for a requirement that no listed release meets."""
    if requirement.version:
        return Unfit(cause, f"{query.lister} has no {requirement.name} {requirement.version}")
    asked = spelled(requirement.name, requirement.range)
    return Unfit(cause, f"{query.lister} has no {asked} that goes with it")


def doubts(torch: Version, name: str, version: Version) -> list[Finding]:
    """Warn of a release that the facts do not know."""
    if is_known(name, version):
        return []
    message = f"nothing tells whether {name} {version} goes with torch {torch}; assuming that it does"
    return [Code.ASSUMED_SUPPORT.warning(message)]


def _is_worth_reading(build: Build, requirement: Requirement, version: Version) -> bool:
    """Whether a release may go with the build, as far as the facts tell."""
    takes, torch = torch_for(requirement.name, version), release_of(build.version)
    if requirement.pin or build.backend is None:
        return takes is None or torch in takes
    if version.is_prerelease:
        # Nightlies go together by their day.
        return build.version.is_devrelease and version.dev == build.version.dev
    if takes is not None:
        return goes_with(build.version, requirement, version)
    known = known_pairs(requirement.name)
    if not known:
        return True
    newest = max(known)
    if version <= newest:
        return False
    # A release newer than the facts can only be for a torch that is as new as theirs.
    return torch in known[newest] or torch not in releases()


def _serves(wheel: Wheel, build: Build) -> bool:
    """Whether a companion's wheel was made for the build's back end."""
    if wheel.backend:
        return (wheel.backend, wheel.flavour) == (build.backend, build.flavour)
    if wheel.is_self_built or is_pure(wheel.name, wheel.version):
        return True
    if build.backend is None or build.flavour:
        return False
    facts = CHOSEN[wheel.name]
    if facts.device_free:
        return True
    if facts.one_build and wheel.version in SpecifierSet(facts.one_build):
        return True
    return backend_of(wheel, build.version) == build.backend


def _check_pair(query: Query, torch: Version, requirement: Requirement, wheel: Wheel) -> list[Finding]:
    """Warn if nothing confirms the pair. Raises Unfit if the wheel's metadata denies it."""
    name, version = requirement.name, public_version(wheel.version)
    if wheel.is_self_built:
        return []
    if is_known(name, version) and not torch.is_devrelease:
        return []
    if dependency := declared("torch", query.dependency_finder.requires(wheel) or ()):
        if not dependency.admits_release(torch):
            raise Unfit(Cause.COMPANION, f"{name} {version} needs {dependency.requirement}")
        return []
    if torch.is_devrelease or not known_pairs(name):
        return []
    has_a_known_partner = release_of(torch) in releases() and newest_partner(torch, requirement)
    if has_a_known_partner and not requirement.pin:
        # That partner is further down the page.
        raise Unfit(Cause.COMPANION, f"nothing tells which torch {name} {version} needs")
    return doubts(torch, name, version)
