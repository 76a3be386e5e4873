"""Which release of a companion goes with which torch: by the facts, else by its metadata."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Mapping, Sequence

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from agent_torch.choice.facts import base, facts, releases
from agent_torch.choice.unfit import enumerated
from agent_torch.model.request import Want

if TYPE_CHECKING:
    from packaging.requirements import Requirement


@functools.lru_cache(maxsize=None)
def known_pairs(project: str) -> Mapping[Version, SpecifierSet]:
    """The torch that each known release takes, newest release first. An empty range takes any."""
    rows = facts("pairings")["projects"].get(project, {})
    pairs = {Version(name.replace("*", "0")): SpecifierSet(torch) for name, torch in rows.items()}
    return dict(sorted(pairs.items(), reverse=True, key=lambda pair: pair[0]))


def torch_for(project: str, version: Version) -> SpecifierSet | None:
    """None where the facts do not know the release."""
    pairs = known_pairs(project)
    # xformers re-releases for a newer torch under a post-release number.
    same = version if project == "xformers" and not version.is_prerelease else base(version)
    if same not in pairs and f"{version.major}.{version.minor}.*" in facts("pairings")["projects"].get(
        project, {}
    ):
        same = Version(f"{version.major}.{version.minor}")
    return pairs.get(same)


def is_pure(project: str, version: Version) -> bool:
    return torch_for(project, version) == SpecifierSet()


def could_pair(torch: Version, want: Want) -> bool:
    """False only where the facts rule out everything that is wanted."""
    if want.version:
        takes = torch_for(want.name, want.version)
        return takes is None or base(torch) in takes
    allowed = {version: takes for version, takes in known_pairs(want.name).items() if want.allows(version)}
    newest = next(iter(known_pairs(want.name)), None)
    if not allowed or (newest in allowed and base(torch) not in releases()):
        return True
    return any(base(torch) in takes for version, takes in allowed.items() if is_meant(torch, want, version))


def is_meant(torch: Version, want: Want, version: Version) -> bool:
    """Whether a range means this release. The pure-Python ones take any torch, but are a decade old."""
    if want.pin or not is_pure(want.name, version):
        return True
    compiled = [(release, takes) for release, takes in known_pairs(want.name).items() if len(takes)]
    first_torch = min(Version(clause.version.rstrip(".*")) for clause in compiled[-1][1])
    return torch < first_torch or not any(want.allows(release) for release, _ in compiled)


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


def accepts(requirement: Requirement, torch: Version) -> bool:
    """Suffixes aside: back ends are matched by folder."""
    clauses = ",".join(str(clause).partition("+")[0] for clause in requirement.specifier)
    return SpecifierSet(clauses).contains(torch, prereleases=True)


def mismatch(torch: Version, want: Want) -> str:
    """Why a want does not pair, and what would."""
    pairs = known_pairs(want.name)
    partners = [version for version, takes in pairs.items() if len(takes) and base(torch) in takes]
    takes = torch_for(want.name, want.version) if want.version else None
    if takes is not None:
        reason = f"{want.name} {want.version} needs torch{takes}"
    else:
        reason = f"no {want.name}{want.range} goes with it"
    if partners:
        return f"{reason}; torch {torch} goes with {want.name} {enumerated(partners[2::-1], 'or')}"
    last, last_takes = next(iter(pairs.items()))
    return reason if takes is not None else f"{reason}; the newest known, {last}, needs torch{last_takes}"
