"""Which release of a companion goes with which torch, as far as the facts tell."""

from __future__ import annotations

import functools
from typing import Mapping

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.facts.releases import releases
from agent_torch.facts.stack import CHOSEN
from agent_torch.model.choice import Requirement
from agent_torch.model.findings import enumerated, spelled
from agent_torch.model.versions import release_of

_ANY_TORCH = SpecifierSet()


@functools.lru_cache(maxsize=None)
def known_pairs(project: str) -> Mapping[Version, SpecifierSet]:
    """The torch that each known release takes, newest release first. x.y.0 stands for a row of x.y.*."""
    pairs = {
        Version(name.replace("*", "0")): SpecifierSet(torch) for name, torch in CHOSEN[project].pairs.items()
    }
    return {version: pairs[version] for version in sorted(pairs, reverse=True)}


def torch_for(project: str, version: Version) -> SpecifierSet | None:
    """The torch that a release takes; None where the facts do not know the release."""
    pairs = known_pairs(project)
    if is_series(project, version):
        return pairs[Version(f"{version.major}.{version.minor}")]
    if CHOSEN[project].loose_numbering and not version.is_prerelease:
        # Each of its post-releases may be for another torch.
        return pairs.get(version)
    return pairs.get(release_of(version))


def is_known(project: str, version: Version) -> bool:
    """Whether the facts tell which torch the release takes."""
    return torch_for(project, version) is not None


def is_pure(project: str, version: Version) -> bool:
    """Whether the release has no compiled code, and so takes any torch."""
    return torch_for(project, version) == _ANY_TORCH


def is_series(project: str, version: Version) -> bool:
    """Whether the facts know the release only as one of its series."""
    return f"{version.major}.{version.minor}.*" in CHOSEN[project].pairs


def oldest_torch(takes: SpecifierSet) -> Version:
    return min(Version(clause.version.rstrip(".*")) for clause in takes)


def goes_with(torch: Version, requirement: Requirement, version: Version) -> bool:
    """Whether the facts pair this release with the torch, and the requirement can mean it."""
    takes = torch_for(requirement.name, version)
    if takes is None or release_of(torch) not in takes:
        return False
    if not requirement.allows(version):
        return False
    if requirement.pin or takes != _ANY_TORCH:
        return True
    # The pure-Python releases take any torch, but are a decade old.
    compiled = _compiled(requirement.name)
    predates_the_compiled = torch < oldest_torch(compiled[min(compiled)])
    return predates_the_compiled or not any(map(requirement.allows, compiled))


def newest_partner(torch: Version, requirement: Requirement) -> Version | None:
    """Find the newest known release that goes with a torch."""
    for version in known_pairs(requirement.name):
        if goes_with(torch, requirement, version):
            return version
    return None


def release_for(torch: Version, requirement: Requirement) -> Version | None:
    """The release that a requirement means beside a torch: its pin, or else the newest partner."""
    return requirement.version or newest_partner(torch, requirement)


def could_pair(torch: Version, requirement: Requirement) -> bool:
    """Whether the facts leave any allowed release that goes with the torch."""
    if version := requirement.version:
        return goes_with(torch, requirement, version) or not is_known(requirement.name, version)
    known = known_pairs(requirement.name)
    if not any(map(requirement.allows, known)):
        return True
    # A torch that the facts lack may have a partner that they lack too.
    if release_of(torch) not in releases() and requirement.allows(max(known)):
        return True
    return newest_partner(torch, requirement) is not None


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


def _compiled(project: str) -> Mapping[Version, SpecifierSet]:
    return {version: takes for version, takes in known_pairs(project).items() if takes != _ANY_TORCH}
