"""Ways onto the accelerator that take more than another pin of torch: a Python, a source, a package less."""

from __future__ import annotations

from typing import Iterator, Sequence

import attrs

from agent_torch.choice.gaps import unlisted_builds
from agent_torch.choice.refusal import most_wanted, nearest_choices, pins
from agent_torch.choice.search import search
from agent_torch.facts.releases import releases
from agent_torch.facts.stack import FAMILY
from agent_torch.model.choice import Build, Cause, Choice, Rejection
from agent_torch.model.findings import enumerated
from agent_torch.model.versions import distance
from agent_torch.projects import project_named
from agent_torch.projects.base import Query

_OLDEST_PYTHON = 7
_HOW = "set the task's Python binary, or use an image that has it"
# Another Python or release changes nothing for a build that lost for one of these.
_LASTING_CAUSES = {Cause.ACCELERATOR, Cause.PLATFORM, Cause.SETTING}


def ways_out(query: Query, rejected: Sequence[Rejection], nearest: Sequence[Choice]) -> list[str]:
    """Hints for a refusal. ``nearest`` is what runs with this Python and all the listed packages."""
    query, causes = attrs.evolve(query, reads_kernels=False), {each.cause for each in rejected}
    if Cause.MISSING in causes or causes <= _LASTING_CAUSES:
        return []
    if causes & {Cause.PYTHON, Cause.COMPANION, Cause.XLA}:
        for other in _on_other_pythons(query):
            if choice := search(other, []):
                runs = f"{pins(other, choice)} ({choice.backend}) runs here with Python {other.worker.python}"
                return [f"{runs}; {_HOW}"]
    if nearest:
        return _unlisted(query, rejected, nearest[0].build)
    return _further(query, rejected) or _unlisted(query, rejected, None)


def _unlisted(query: Query, rejected: Sequence[Rejection], nearest: Build | None) -> list[str]:
    """Name a release that the source lacks, if it is nearer than the nearest that it has."""
    wanted = most_wanted(query, rejected)
    if wanted is None:
        return []
    recent = [version for version in releases() if version > query.finder.complete_through]
    alone = attrs.evolve(
        query, request=attrs.evolve(query.request, requirements={"torch": query.request.torch.relaxed()})
    )
    for version in sorted(recent, key=lambda each: distance(each, wanted)):
        if nearest and distance(version, wanted) >= distance(nearest.version, wanted):
            break
        if builds := unlisted_builds(alone, version, []):
            names = enumerated((build.name for build in builds), "or")
            runs = "is nearer and would run too" if nearest else "would run"
            return [f"torch=={version} ({names}) {runs}, but {query.source} lacks its wheel"]
    return []


def _further(query: Query, rejected: Sequence[Rejection]) -> list[str]:
    """Move torch, and change the Python too, or give up the companions that have ended, or both."""
    ended = [
        requirement.name
        for requirement in query.beside_torch
        if requirement.name in FAMILY and _has_ended(requirement.name)
    ]
    requirements = {
        name: requirement for name, requirement in query.request.requirements.items() if name not in ended
    }
    without = attrs.evolve(query, request=attrs.evolve(query.request, requirements=requirements))
    variants = [*_on_other_pythons(query), *([without, *_on_other_pythons(without)] if ended else [])]
    for variant in variants:
        for choice in nearest_choices(variant, rejected)[:1]:
            hint = f"{pins(variant, choice)} ({choice.backend}) runs here"
            if variant.request is without.request:
                hint += f" without {enumerated(ended)}, which has no release for it"
            if variant.worker is not query.worker:
                hint += f" with Python {variant.worker.python}; {_HOW}"
            return [hint]
    return []


def _has_ended(name: str) -> bool:
    ranges = project_named(name).known_releases().values()
    return not any(len(takes) and max(releases()) in takes for takes in ranges)


def _on_other_pythons(query: Query) -> Iterator[Query]:
    """The nearest first."""
    worker = query.worker
    own = worker.python_release[1]
    minors = {
        int(abi[3:].rstrip("mut")) for each in releases().values() for abi in each.abis if abi[:3] == "cp3"
    }
    for minor in sorted(minors, key=lambda each: (abs(each - own), -each)):
        if minor >= _OLDEST_PYTHON and (minor != own or worker.free_threaded):
            yield attrs.evolve(query, worker=attrs.evolve(worker, python=f"3.{minor}", free_threaded=False))
