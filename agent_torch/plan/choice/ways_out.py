"""Ways onto the accelerator that take more than another pin of torch: a Python, a source, a package less."""

from __future__ import annotations

from typing import Iterator, Sequence

import attrs

from agent_torch.facts.releases import releases
from agent_torch.model.choice import Build, Cause, Choice, Rejection, Requirement
from agent_torch.model.findings import enumerated
from agent_torch.model.versions import distance
from agent_torch.plan.choice.refusal import nearest_choices, pins, target_release, unlisted_builds
from agent_torch.plan.choice.search import search
from agent_torch.projects import project_named
from agent_torch.projects.query import Query

_OLDEST_PYTHON = 7
_HOW = "set the task's Python binary, or use an image that has it"
# Another Python or release changes nothing for a build that lost for one of these.
_LASTING_CAUSES = {Cause.ACCELERATOR, Cause.PLATFORM, Cause.SETTING}


def ways_out(query: Query, rejected: Sequence[Rejection], nearest: Sequence[Choice]) -> list[str]:
    """Find hints for a refusal. ``nearest`` is what runs with this Python and all the listed packages."""
    query, causes = attrs.evolve(query, reads_kernels=False), {rejection.cause for rejection in rejected}
    if Cause.MISSING in causes or causes <= _LASTING_CAUSES:
        return []
    if causes & {Cause.PYTHON, Cause.COMPANION, Cause.XLA}:
        for other in _on_other_pythons(query):
            if choice := search(other, []):
                return [f"{_runs_here(other, choice)} with Python {other.worker.python}; {_HOW}"]
    if nearest:
        return _unlisted(query, rejected, nearest[0].build)
    return _further(query, rejected) or _unlisted(query, rejected, None)


def _runs_here(query: Query, choice: Choice) -> str:
    return f"{pins(query, choice)} ({choice.backend}) runs here"


def _unlisted(query: Query, rejected: Sequence[Rejection], nearest: Build | None) -> list[str]:
    """Name a release that the source lacks, if it is nearer than the nearest that it has."""
    target = target_release(query, rejected)
    if target is None:
        return []
    recent = [version for version in releases() if version > query.finder.complete_through]
    torch_alone = _asking_only(query, [query.request.torch.relaxed()])
    for version in sorted(recent, key=lambda version: distance(version, target)):
        if nearest and distance(version, target) >= distance(nearest.version, target):
            break
        if builds := unlisted_builds(torch_alone, version, []):
            names = enumerated((build.name for build in builds), "or")
            runs = "is nearer and would run too" if nearest else "would run"
            return [f"torch=={version} ({names}) {runs}, but {query.lister} lacks its wheel"]
    return []


def _further(query: Query, rejected: Sequence[Rejection]) -> list[str]:
    """Move torch, and change the Python too, or give up the companions that have ended, or both."""
    ended = [companion.name for companion in query.family_beside_torch if _has_ended(companion.name)]
    variants = list(_on_other_pythons(query))
    if ended:
        requirements = query.request.requirements.values()
        without = _asking_only(query, [other for other in requirements if other.name not in ended])
        variants += [without, *_on_other_pythons(without)]
    for variant in variants:
        if choices := nearest_choices(variant, rejected):
            hint = _runs_here(variant, choices[0])
            if variant.request is not query.request:
                hint += f" without {enumerated(ended)}, which has no release for it"
            if variant.worker is not query.worker:
                hint += f" with Python {variant.worker.python}; {_HOW}"
            return [hint]
    return []


def _asking_only(query: Query, requirements: Sequence[Requirement]) -> Query:
    by_name = {requirement.name: requirement for requirement in requirements}
    return attrs.evolve(query, request=attrs.evolve(query.request, requirements=by_name))


def _has_ended(name: str) -> bool:
    """Whether no compiled release of a companion takes the newest torch."""
    ranges = project_named(name).known_releases().values()
    return not any(max(releases()) in torches for torches in ranges if torches)


def _on_other_pythons(query: Query) -> Iterator[Query]:
    """Put the query to the same machine with each other Python, the nearest first."""
    worker, own = query.worker, query.worker.python_release[1]
    abis = {abi for release in releases().values() for abi in release.abis if abi.startswith("cp3")}
    minors = {int(abi[3:].rstrip("mut")) for abi in abis}
    if not worker.free_threaded:
        minors.discard(own)
    for minor in sorted(minors, key=lambda minor: (abs(minor - own), -minor)):
        if minor >= _OLDEST_PYTHON:
            yield attrs.evolve(query, worker=attrs.evolve(worker, python=f"3.{minor}", free_threaded=False))
