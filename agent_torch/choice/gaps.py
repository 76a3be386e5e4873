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

_TAG_CAUSES = (Cause.PYTHON, Cause.PLATFORM)


def gaps(query: Query, rejected: Sequence[Rejection]) -> list[Rejection]:
    """Tell what a whole source would have given a failed request: builds that run, or why they do not."""
    # Then the source has a torch that runs.
    if any(rejection.would_run for rejection in rejected if rejection.build):
        return []
    unfit: list[Rejection] = []
    missing: list[Build] = []
    for version in sorted(filter(query.request.torch.allows, releases()), reverse=True):
        if missing := unlisted_builds(query, version, unfit):
            break
    # A verdict on a wheel that is there stands, unless it is about the tags of the few that are listed.
    judged = {rejection.build for rejection in rejected if rejection.cause not in _TAG_CAUSES}
    reason = f"{query.lister} lacks its wheel for this worker"
    return [
        *(rejection for rejection in unfit if rejection.build not in judged),
        *(Rejection(build.version, build, Cause.MISSING, reason) for build in missing),
    ]


def unlisted_builds(query: Query, version: Version, rejected: list[Rejection]) -> list[Build]:
    """List the builds of a release that would run, if the source has none that does."""
    query = attrs.evolve(query, reads_kernels=False, from_table=frozenset())
    if query.nightly or not query.may_lack(version):
        return []
    if running_builds(query, version, []):
        return []
    try:
        check_release(query, version)
    except Unfit:
        return []
    if version > query.finder.complete_through:
        return published_builds(query, version, rejected)
    return running_builds(query.with_table("torch"), version, [])
