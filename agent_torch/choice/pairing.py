"""Which release of a companion goes with which torch: by the facts, else by its metadata."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Mapping, Sequence

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from agent_torch.choice.facts import base, facts, releases
from agent_torch.model.request import Want
from agent_torch.model.wording import enumerated, spelled

if TYPE_CHECKING:
    from packaging.requirements import Requirement

_ANY_TORCH = SpecifierSet()


@functools.lru_cache(maxsize=None)
def known_pairs(project: str) -> Mapping[Version, SpecifierSet]:
    """The torch that each known release takes, newest release first. x.y.0 stands for a row of x.y.*."""
    pairs = {Version(name.replace("*", "0")): SpecifierSet(torch) for name, torch in _rows(project).items()}
    return {version: pairs[version] for version in sorted(pairs, reverse=True)}


def torch_for(project: str, version: Version) -> SpecifierSet | None:
    """None where the facts do not know the release."""
    series = f"{version.major}.{version.minor}"
    if f"{series}.*" in _rows(project):
        return known_pairs(project)[Version(series)]
    # xformers re-releases for a newer torch under a post-release number.
    posts_differ = project == "xformers" and not version.is_prerelease
    return known_pairs(project).get(version if posts_differ else base(version))


def is_pure(project: str, version: Version) -> bool:
    return torch_for(project, version) == _ANY_TORCH


def oldest_torch(takes: SpecifierSet) -> Version:
    return min(Version(clause.version.rstrip(".*")) for clause in takes)


def needs_its_own_toolkit(project: str, version: Version) -> bool:
    """Whether it refuses to load beside a torch of another CUDA minor version."""
    return str(version) in facts("pairings")["same_toolkit"].get(project, ())


def goes_with(torch: Version, want: Want, version: Version) -> bool:
    """Whether the facts pair this release with the torch, and the want can mean it."""
    takes = torch_for(want.name, version)
    if takes is None or base(torch) not in takes or not want.allows(version):
        return False
    if want.pin or takes != _ANY_TORCH:
        return True
    # The pure-Python releases take any torch, but are a decade old.
    compiled = _compiled(want.name)
    return torch < oldest_torch(compiled[min(compiled)]) or not any(map(want.allows, compiled))


def newest_partner(torch: Version, want: Want) -> Version | None:
    """The newest known release that goes with a torch."""
    return next((version for version in known_pairs(want.name) if goes_with(torch, want, version)), None)


def could_pair(torch: Version, want: Want) -> bool:
    """False only where the facts rule out everything that is wanted."""
    if want.version:
        return torch_for(want.name, want.version) is None or goes_with(torch, want, want.version)
    known = known_pairs(want.name)
    if not any(map(want.allows, known)):
        return True
    # A torch that the facts lack may have a partner that they lack too.
    return (base(torch) not in releases() and want.allows(max(known))) or bool(newest_partner(torch, want))


def mismatch(torch: Version, want: Want) -> str:
    """Why a want does not pair, and what would."""
    compiled = _compiled(want.name)
    fitting = sorted(version for version, takes in compiled.items() if base(torch) in takes)[-3:]
    advice = f"; torch {torch} goes with {want.name} {enumerated(fitting, 'or')}" if fitting else ""
    if want.version and (takes := torch_for(want.name, want.version)) is not None:
        return f"{want.name} {want.version} needs {spelled('torch', takes)}{advice}"
    edge, version = ("oldest", min(compiled))
    if torch > oldest_torch(compiled[version]):
        edge, version = ("newest", max(compiled))
    advice = advice or f"; the {edge} known, {version}, needs {spelled('torch', compiled[version])}"
    return f"no {spelled(want.name, want.range)} goes with it{advice}"


def declared(project: str, requires: Sequence[str] | None) -> Requirement | None:
    """What Requires-Dist lines ask of a project, extras aside."""
    # Most runs get by on the facts, and this parser is slow to load.
    from packaging.requirements import InvalidRequirement, Requirement

    for line in requires or ():
        try:
            requirement = Requirement(line)
        except InvalidRequirement:
            continue
        if canonicalize_name(requirement.name) == project and "extra" not in str(requirement.marker):
            return requirement
    return None


def without_suffixes(versions: SpecifierSet) -> SpecifierSet:
    return SpecifierSet(",".join(str(clause).partition("+")[0] for clause in versions), prereleases=True)


def _rows(project: str) -> Mapping[str, str]:
    rows: Mapping[str, str] = facts("pairings")["projects"].get(project, {})
    return rows


def _compiled(project: str) -> Mapping[Version, SpecifierSet]:
    return {version: takes for version, takes in known_pairs(project).items() if takes != _ANY_TORCH}
