"""Which release of a companion goes with which torch, as far as the facts tell."""

from __future__ import annotations

import functools
from typing import Mapping

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.facts.releases import releases
from agent_torch.facts.stack import CHOSEN
from agent_torch.model.choice import Build, Requirement
from agent_torch.model.findings import Code, Finding, enumerated, spelled
from agent_torch.model.versions import release_of

_ANY_TORCH = SpecifierSet()


@functools.lru_cache(maxsize=None)
def known_pairs(name: str) -> Mapping[Version, SpecifierSet]:
    """Map each known release, newest first, to the torch that it takes. x.y.0 stands for a row of x.y.*."""
    rows = CHOSEN[name].pairs
    pairs = {Version(release.replace("*", "0")): SpecifierSet(rows[release]) for release in rows}
    return dict(sorted(pairs.items(), reverse=True))


def torch_for(name: str, version: Version) -> SpecifierSet | None:
    """Tell which torch a release takes; None where the facts do not know the release."""
    pairs = known_pairs(name)
    if is_series(name, version):
        return pairs[Version(f"{version.major}.{version.minor}")]
    if CHOSEN[name].loose_numbering and not version.is_prerelease:
        # Each of its post-releases may be for another torch.
        return pairs.get(version)
    return pairs.get(release_of(version))


def is_known(name: str, version: Version) -> bool:
    """Whether the facts tell which torch the release takes."""
    return torch_for(name, version) is not None


def is_pure(name: str, version: Version) -> bool:
    """Whether the release has no compiled code, and so takes any torch."""
    return torch_for(name, version) == _ANY_TORCH


def is_series(name: str, version: Version) -> bool:
    """Whether the facts know the release only as one of its series."""
    return f"{version.major}.{version.minor}.*" in CHOSEN[name].pairs


def oldest_torch(takes: SpecifierSet) -> Version:
    return min(Version(clause.version.rstrip(".*")) for clause in takes)


def _may_go_with(torch: Version, name: str, version: Version) -> bool:
    """Whether the facts pair this release with the torch, or do not know it."""
    takes = torch_for(name, version)
    return takes is None or release_of(torch) in takes


def goes_with(torch: Version, requirement: Requirement, version: Version) -> bool:
    """Whether the facts pair an allowed release with the torch, and the requirement can mean it."""
    takes = torch_for(requirement.name, version)
    if takes is None:
        return False
    if takes != _ANY_TORCH:
        return release_of(torch) in takes
    # The pure-Python releases take any torch, but are a decade old.
    compiled = _compiled(requirement.name)
    return torch < oldest_torch(compiled[min(compiled)]) or not any(map(requirement.allows, compiled))


def newest_partner(torch: Version, requirement: Requirement) -> Version | None:
    """Find the newest known release that goes with a torch."""
    allowed = filter(requirement.allows, known_pairs(requirement.name))
    return next((version for version in allowed if goes_with(torch, requirement, version)), None)


def release_for(torch: Version, requirement: Requirement) -> Version | None:
    """Tell which release a requirement means beside a torch: its pin, or else the newest partner."""
    return requirement.version or newest_partner(torch, requirement)


def could_pair(torch: Version, requirement: Requirement) -> bool:
    """Whether the facts leave any allowed release that goes with the torch."""
    if requirement.version:
        return _may_go_with(torch, requirement.name, requirement.version)
    known = known_pairs(requirement.name)
    if not any(map(requirement.allows, known)):
        return True
    # A torch that the facts lack may have a partner that they lack too.
    if release_of(torch) not in releases() and requirement.allows(max(known)):
        return True
    return newest_partner(torch, requirement) is not None


def is_worth_reading(build: Build, requirement: Requirement, version: Version) -> bool:
    """Whether the facts leave it open that an allowed release has a wheel for the build."""
    name, torch = requirement.name, release_of(build.version)
    if requirement.pin or build.backend is None:
        return _may_go_with(torch, name, version)
    if version.is_devrelease:
        # Nightlies go together by their day.
        return version.dev == build.version.dev
    if version.is_prerelease:
        return False
    if is_known(name, version):
        return goes_with(build.version, requirement, version)
    known = known_pairs(name)
    if not known:
        return True
    if version <= max(known):
        return False
    # A release newer than the facts can only be for a torch that is as new as theirs.
    return torch in known[max(known)] or torch not in releases()


def doubts(torch: Version, name: str, version: Version) -> list[Finding]:
    """Warn of a release that the facts do not know."""
    message = f"nothing tells whether {name} {version} goes with torch {torch}; assuming that it does"
    return [] if is_known(name, version) else [Code.ASSUMED_SUPPORT.warning(message)]


def mismatch(torch: Version, requirement: Requirement) -> str:
    """Say why a requirement does not pair with the torch, and what would."""
    name, compiled = requirement.name, _compiled(requirement.name)
    fitting = sorted(version for version, takes in compiled.items() if release_of(torch) in takes)[-3:]
    advice = f"; torch {torch} goes with {name} {enumerated(fitting, 'or')}" if fitting else ""
    takes = torch_for(name, requirement.version) if requirement.version else None
    if takes is not None:
        return f"{name} {requirement.version} needs {spelled('torch', takes)}{advice}"
    if not advice:
        is_too_new = torch > oldest_torch(compiled[min(compiled)])
        edge, version = ("newest", max(compiled)) if is_too_new else ("oldest", min(compiled))
        advice = f"; the {edge} known, {version}, needs {spelled('torch', compiled[version])}"
    return f"no {spelled(name, requirement.range)} goes with it{advice}"


def _compiled(name: str) -> Mapping[Version, SpecifierSet]:
    return {version: takes for version, takes in known_pairs(name).items() if takes != _ANY_TORCH}
