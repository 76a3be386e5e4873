"""The lines that conda installed and the indexes lack: each moves to the nearest release, or is left out.

Only the indexes' pages are read, so no package's code runs and the list is not resolved for it.
"""

from __future__ import annotations

import functools
import re
from typing import Callable, Iterator, Mapping, NamedTuple, Sequence

import attrs
from packaging.version import Version

from agent_torch.environment.site import is_met
from agent_torch.environment.uv import NoSolution
from agent_torch.facts.stack import CHOSEN, in_stack
from agent_torch.lock.nearest import Neighbours, neighbours, shared_numbers
from agent_torch.lock.planner import Planner
from agent_torch.lock.resolver import WITHOUT_DEPENDENCIES, Resolver, bare, names_in
from agent_torch.model.findings import Code
from agent_torch.model.line import Amendment, Line, Provenance, requirement_line
from agent_torch.model.versions import parse_versions
from agent_torch.net.parallel import in_parallel
from agent_torch.plan import Plan
from agent_torch.record.freezes import with_provenance

_AT_ONCE = 8
_CONDAS = (Provenance.CONDA, Provenance.CONDA_PYTHON)
_REFUSED = re.compile(r"\b(401 Unauthorized|403 Forbidden)\b")
_NO_PAGE = "was not found in the package registry"
# The search for a name that no index has passes them all.
_ON_NO_INDEX = "agent-torch-no-such-project"


class _Lack(NamedTuple):
    """A line that the indexes cannot serve.

    instead: the release that takes its place.
    namesake: one that is too far from it for that.
    """

    line: Line
    instead: Version | None = None
    namesake: Version | None = None


def amend_conda_lines(planner: Planner, resolver: Resolver, is_decidable: Callable[[Line], bool]) -> None:
    """Have the planner move or drop what only conda has. Raises UvError.

    is_decidable: whether the resolver asks every source that may have a line's package.
    """
    if not planner.settings.mend or planner.document.amendments:
        return
    document = with_provenance(planner.document)
    if document is not planner.document:
        planner.revise(document)
    originals = {line: original for line, original in _condas_lines(planner.plan()) if is_decidable(line)}
    lines = [line for line in originals if not is_met(line.dependency, planner.given)]
    if lacks := _lacks(lines, resolver):
        planner.revise(attrs.evolve(document, amendments=dict(_amendments(lacks, originals))))


def _condas_lines(plan: Plan) -> Iterator[tuple[Line, Line]]:
    """List the plan's lines that conda installed and any index may supply, each with its original."""
    for entry in plan.entries:
        line, original = entry.line, entry.original
        if line is None or original is None:
            continue
        if entry.candidate or not entry.applies:
            continue
        if original.provenance in _CONDAS and _is_asked_by_name(line):
            yield line, original


def _is_asked_by_name(line: Line) -> bool:
    # The choice has rules of its own for what follows torch.
    if in_stack(line.name) or line.name in CHOSEN:
        return False
    if line.index or line.hashes:
        return False
    return line.installs and line.is_by_name


def _lacks(lines: Sequence[Line], resolver: Resolver) -> list[_Lack]:
    """Find what the indexes lack. Nothing is found while one of them is down, or refuses the login."""
    if not _failure(lines, resolver):
        return []
    if _is_impaired(resolver) or _is_refused(_ON_NO_INDEX, resolver):
        return []
    shares = [lines[start::_AT_ONCE] for start in range(_AT_ONCE)]
    found = in_parallel(functools.partial(_lacks_among, resolver=resolver), shares, _AT_ONCE)
    lacks = sorted((lack for share in found for lack in share), key=lambda lack: lines.index(lack.line))
    return [] if _is_impaired(resolver) else lacks


def _lacks_among(lines: Sequence[Line], resolver: Resolver) -> list[_Lack]:
    """Find what the indexes lack of a share. uv stops at the first line that fails, so ask again."""
    lines, lacks = list(lines), []
    while failure := _failure(lines, resolver):
        suspect = next((line for line in lines if line.name in names_in(failure)), lines[0])
        lines.remove(suspect)
        alone = _failure([suspect], resolver)
        if alone and not _is_refused(suspect.name, resolver):
            lacks.append(_Lack(suspect) if _NO_PAGE in alone else _with_its_neighbours(suspect, resolver))
    return lacks


def _failure(lines: Sequence[Line], resolver: Resolver) -> str:
    """Give uv's words on why it cannot find all the lines, or nothing if it can."""
    try:
        if lines:
            resolver.resolve(WITHOUT_DEPENDENCIES.plus(map(bare, lines)))
    except NoSolution as failure:
        return failure.words
    return ""


def _is_impaired(resolver: Resolver) -> bool:
    return resolver.has_lost_a_source or resolver.is_offline


def _is_refused(name: str, resolver: Resolver) -> bool:
    """Whether an index withholds a project's page. Under pip's strategy, uv passes over that in silence."""
    failure = _failure([requirement_line(name)], resolver.with_switch("--index-strategy", "first-index"))
    return _REFUSED.search(failure) is not None


def _with_its_neighbours(line: Line, resolver: Resolver) -> _Lack:
    """Find the release to move to. conda's needed no compiler, so a wheel comes first."""
    version = _first_version_in(line)
    if version is None:
        return _Lack(line)
    for flags in (["--no-build"], []):
        around = neighbours(line, version, resolver, *flags)
        if is_the_same_project(around, line.provenance):
            return _Lack(line, instead=around.nearest)
    return _Lack(line, namesake=around.nearest)


def _first_version_in(line: Line) -> Version | None:
    named = (parse_versions(f"=={clause.version.rstrip('.*')}").pins for clause in line.dependency.versions)
    return min((version for pins in named for version in pins), default=None)


def is_the_same_project(around: Neighbours, provenance: Provenance) -> bool:
    """Tell by its numbering whether the indexes' project is conda's, and not a stranger's of that name."""
    if around.nearest is None:
        return False
    shared = shared_numbers(around.nearest, around.version)
    is_spanned = around.below is not None and around.above is not None
    if provenance is not Provenance.CONDA_PYTHON:
        return shared >= (2 if is_spanned else 3)
    # Every young project has a 0.x, so that number tells nothing.
    return is_spanned or shared >= (1 if around.version.major else 2)


def _amendments(lacks: Sequence[_Lack], originals: Mapping[Line, Line]) -> Iterator[tuple[Line, Amendment]]:
    """Say what becomes of each line. One warning names all that moved, and one all that are left out."""
    moves = [f"{lack.line.requirement} to {lack.instead}" for lack in lacks if lack.instead]
    moved = Code.VERSION_MOVED.warning(
        f"moved to the nearest release, as the index lacks conda's for this worker: {', '.join(moves)}"
    )
    dropped = Code.PACKAGE_DROPPED.warning(
        "left out, as the index lacks these packages of conda's for this worker: "
        + ", ".join(_described(lack) for lack in lacks if not lack.instead)
        + "\nhint: if the code needs one, list a release of it for pip, with the index that has it"
    )
    for lack in lacks:
        line, original = lack.line, originals[lack.line]
        if lack.instead is None:
            yield original, Amendment(None, "only conda has it", dropped)
            continue
        new = requirement_line(line.name, f"=={lack.instead}", extras=line.extras, marker=line.marker)
        new = attrs.evolve(new, location=original.location, provenance=original.provenance)
        yield original, Amendment(new, "only conda has the recorded release", moved)


def _described(lack: _Lack) -> str:
    if lack.namesake:
        return f"{lack.line.requirement} (the index's {lack.namesake} may be another project)"
    return lack.line.requirement
