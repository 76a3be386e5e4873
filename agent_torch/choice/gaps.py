"""Builds that exist and would run, but that the static table or a mirror lacks: no fault of the worker's."""

from __future__ import annotations

from typing import Sequence

import attrs
from packaging.version import Version

from agent_torch.choice.builds import published_builds, running_builds
from agent_torch.choice.search import check_release
from agent_torch.facts.releases import releases
from agent_torch.model.choice import Build, Cause, Rejection, Unfit
from agent_torch.projects.base import Query


def gaps(query: Query, rejected: Sequence[Rejection]) -> list[Rejection]:
    """What a whole source would have given a failed request: builds that run, or why they do not."""
    # These got as far as the other packages, so the source has a torch that runs.
    if any(each.build and each.cause in (Cause.COMPANION, Cause.XLA, Cause.MISSING) for each in rejected):
        return []
    reason = f"{query.source} lacks its wheel for this worker"
    found: list[Rejection] = []
    for version in sorted(filter(query.request.torch.allows, releases()), reverse=True):
        if builds := unlisted_builds(query, version, found):
            found += (Rejection(version, build, Cause.MISSING, reason) for build in builds)
            break
    # A verdict on a wheel that is there stands, unless it is about the tags of the few that are listed.
    judged = {each.build for each in rejected if each.cause not in (Cause.PYTHON, Cause.PLATFORM)}
    return [each for each in found if each.cause is Cause.MISSING or each.build not in judged]


def unlisted_builds(query: Query, version: Version, rejected: list[Rejection]) -> list[Build]:
    """The builds of a release that would run, if the source has none that does."""
    query = attrs.evolve(query, reads_kernels=False, from_table=frozenset())
    if query.nightly or not query.may_lack(version) or running_builds(query, version, []):
        return []
    try:
        check_release(query, version)
    except Unfit:
        return []
    if version > query.finder.complete_through:
        return published_builds(query, version, rejected)
    return running_builds(query.with_table("torch"), version, [])
