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
    if is_series(project, version):
        return known_pairs(project)[Version(f"{version.major}.{version.minor}")]
    posts_differ = CHOSEN[project].loose_numbering and not version.is_prerelease
    return known_pairs(project).get(version if posts_differ else release_of(version))


def is_pure(project: str, version: Version) -> bool:
    return torch_for(project, version) == _ANY_TORCH


def oldest_torch(takes: SpecifierSet) -> Version:
    return min(Version(clause.version.rstrip(".*")) for clause in takes)


def is_series(project: str, version: Version) -> bool:
    """Whether the facts know the release only as one of its series."""
    return f"{version.major}.{version.minor}.*" in CHOSEN[project].pairs


def goes_with(torch: Version, requirement: Requirement, version: Version) -> bool:
    """Whether the facts pair this release with the torch, and the want can mean it."""
    takes = torch_for(requirement.name, version)
    if takes is None or release_of(torch) not in takes or not requirement.allows(version):
        return False
    if requirement.pin or takes != _ANY_TORCH:
        return True
    # The pure-Python releases take any torch, but are a decade old.
    compiled = _compiled(requirement.name)
    return torch < oldest_torch(compiled[min(compiled)]) or not any(map(requirement.allows, compiled))


def newest_partner(torch: Version, requirement: Requirement) -> Version | None:
    """The newest known release that goes with a torch."""
    return next(
        (version for version in known_pairs(requirement.name) if goes_with(torch, requirement, version)), None
    )


def could_pair(torch: Version, requirement: Requirement) -> bool:
    """Whether the facts leave any wanted release that goes with the torch."""
    if requirement.version:
        return torch_for(requirement.name, requirement.version) is None or goes_with(
            torch, requirement, requirement.version
        )
    known = known_pairs(requirement.name)
    if not any(map(requirement.allows, known)):
        return True
    # A torch that the facts lack may have a partner that they lack too.
    return (release_of(torch) not in releases() and requirement.allows(max(known))) or bool(
        newest_partner(torch, requirement)
    )


def mismatch(torch: Version, requirement: Requirement) -> str:
    """Why a want does not pair, and what would."""
    compiled = _compiled(requirement.name)
    fitting = sorted(version for version, takes in compiled.items() if release_of(torch) in takes)[-3:]
    advice = f"; torch {torch} goes with {requirement.name} {enumerated(fitting, 'or')}" if fitting else ""
    if requirement.version and (takes := torch_for(requirement.name, requirement.version)) is not None:
        return f"{requirement.name} {requirement.version} needs {spelled('torch', takes)}{advice}"
    edge, version = ("oldest", min(compiled))
    if torch > oldest_torch(compiled[version]):
        edge, version = ("newest", max(compiled))
    advice = advice or f"; the {edge} known, {version}, needs {spelled('torch', compiled[version])}"
    return f"no {spelled(requirement.name, requirement.range)} goes with it{advice}"


def _compiled(project: str) -> Mapping[Version, SpecifierSet]:
    return {version: takes for version, takes in known_pairs(project).items() if takes != _ANY_TORCH}
