"""The releases nearest to the wanted one that do run, with the companions moved along."""

from __future__ import annotations

import contextlib
from typing import Iterable, Iterator, Sequence

import attrs
from packaging.version import InvalidVersion, Version

from agent_torch.choice.facts import distance, series
from agent_torch.choice.job import Job
from agent_torch.choice.pairing import could_pair, torch_for
from agent_torch.choice.search import Loss, best_of
from agent_torch.model.names import COMPANIONS
from agent_torch.model.plan import Choice
from agent_torch.model.request import Want


def nearest_choices(job: Job, losses: Sequence[Loss]) -> list[Choice]:
    """The nearest first, then the nearest on its other side; or only the wanted torch, if that runs."""
    job = attrs.evolve(job, nightly=False, unlisted=frozenset())
    versions = [version for version in job.versions("torch") if not version.is_prerelease]
    if not versions:
        return []
    wanted = most_wanted(job, losses) or versions[0]
    if wanted in versions and (same := _first_running(job, [wanted])):
        return [same]
    # An older release may run by its PTX, but its cuDNN and cuBLAS predate the GPU: no advice to give.
    older = _first_running(job, [version for version in versions if version < wanted], native=True)
    later = [version for version in reversed(versions) if version > wanted]
    newer = _first_running(job, later, native=True) or _first_running(job, later)
    found = [choice for choice in (newer, older) if choice]
    return sorted(found, key=lambda choice: distance(choice.torch.version or wanted, wanted)[:2])


def most_wanted(job: Job, losses: Sequence[Loss]) -> Version | None:
    """The torch that a failed request was after: its pin, the newest that got furthest, or a bound."""
    want = job.request.torch
    if want.version:
        return want.version
    if tried := [loss.version for loss in losses if loss.build]:
        return max(tried)
    # Its companions have ruled out every release between them, so the first of them decides.
    ruled_out = [loss.version for loss in losses]
    paired = [each for each in ruled_out if all(could_pair(each, first) for first in job.companions[:1])]
    if ruled_out:
        return max(paired or ruled_out)
    for clause in want.range:
        with contextlib.suppress(InvalidVersion):
            return Version(clause.version.rstrip(".*"))
    return None


def _first_running(job: Job, versions: Iterable[Version], *, native: bool = False) -> Choice | None:
    choices = (
        best_of(moved, version, [], native=native)
        for version in versions
        for moved in _moved_to(job, version)
    )
    return next(filter(None, choices), None)


def _moved_to(job: Job, version: Version) -> Iterator[Job]:
    """The job for another torch: with the pins that could stay, then without those that rule builds out."""
    torch = job.request.torch
    job = job.wanting(attrs.evolve(torch.relaxed(), pin=version, inexact=version != torch.version))
    wants = [*job.companions, *filter(None, [job.request.listed("torch-xla")])]
    least_moved = job.wanting(*(want.relaxed() for want in wants if not _can_stay(version, want)))
    yield least_moved
    most_moved = least_moved.wanting(
        *(want.relaxed() for want in wants if want.name in (*COMPANIONS, "torch-xla"))
    )
    if most_moved.request != least_moved.request:
        yield most_moved


def _can_stay(torch: Version, want: Want) -> bool:
    if want.name == "torch-xla":
        return want.version is None or series(want.version) == series(torch)
    unknown = want.name in COMPANIONS and want.version and torch_for(want.name, want.version) is None
    return not unknown and could_pair(torch, want)
