"""The releases nearest to the wanted one that do run, with the companions moved along."""

from __future__ import annotations

from typing import Iterable, Sequence

import attrs
from packaging.version import InvalidVersion, Version

from agent_torch.choice.facts import distance, series
from agent_torch.choice.job import Job
from agent_torch.choice.pairing import could_pair, torch_for
from agent_torch.choice.search import Loss, best_of, companions
from agent_torch.model.names import COMPANIONS
from agent_torch.model.plan import Choice
from agent_torch.model.request import Want


def nearest_choices(job: Job, losses: Sequence[Loss]) -> list[Choice]:
    """The nearest first, then the nearest on its other side; or only the wanted torch, if that runs."""
    job = attrs.evolve(job, nightly=False, unlisted=frozenset())
    versions = [version for version in job.versions("torch") if not version.is_prerelease]
    anchor = _anchor(job, losses) or next(iter(versions), None)
    if anchor is None:
        return []
    if anchor in versions and (same := _first_running(job, [anchor])):
        return [same]
    older = _first_running(job, [version for version in versions if version < anchor])
    newer = _first_running(job, [version for version in reversed(versions) if version > anchor])
    found = [choice for choice in (newer, older) if choice]
    return sorted(found, key=lambda choice: distance(choice.torch.version or anchor, anchor)[:2])


def _anchor(job: Job, losses: Sequence[Loss]) -> Version | None:
    """The torch that was most wanted."""
    want = job.request.torch
    tried = [loss.version for loss in losses if loss.build] or [loss.version for loss in losses]
    if want.version or tried:
        return want.version or tried[0]
    for clause in want.range:
        try:
            return Version(clause.version.rstrip(".*"))
        except InvalidVersion:
            continue
    return None


def _first_running(job: Job, versions: Iterable[Version]) -> Choice | None:
    for version in versions:
        torch = attrs.evolve(
            job.request.torch.relaxed(), pin=version, inexact=version != job.request.torch.version
        )
        wants = [*companions(job), *filter(None, [job.request.listed("torch-xla")])]
        least_moved = [want if _can_stay(version, want) else want.relaxed() for want in wants]
        all_moved = [
            want.relaxed() if want.name in (*COMPANIONS, "torch-xla") else kept
            for want, kept in zip(wants, least_moved)
        ]
        for moved in (least_moved, all_moved) if least_moved != all_moved else (least_moved,):
            if choice := best_of(
                attrs.evolve(job, request=job.request.replacing(torch, *moved)), version, []
            ):
                return choice
    return None


def _can_stay(torch: Version, want: Want) -> bool:
    if want.name == "torch-xla":
        return want.version is None or series(want.version) == series(torch)
    unknown = want.name in COMPANIONS and want.version and torch_for(want.name, want.version) is None
    return not unknown and could_pair(torch, want)
