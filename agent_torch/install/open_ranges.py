"""A torch that is listed without a pin, which another package may need to be older than the newest.

A resolver that backtracks would fail on our URL, or take an old release of that package. So it gets the
user's ranges back, and is steered.
"""

from __future__ import annotations

from typing import Sequence

from agent_torch.inputs.line import Line
from agent_torch.install.needs import Need, is_met, needs_from
from agent_torch.install.steering_picks import STEERED_COMPANIONS
from agent_torch.install.target import Packages, Target
from agent_torch.model.names import TRITONS
from agent_torch.model.plan import Plan
from agent_torch.model.versions import parse_versions, pinned_version
from agent_torch.requirements.edit import Edit, drop, replace, requirement

_OPEN = ("torch", *STEERED_COMPANIONS)


def is_open(target: Target, asked: Sequence[Line], plan: Plan) -> bool:
    """Whether a page of builds can stand in for the plan's URLs."""
    if plan.choice is None or plan.hash_locked or target.installer.legacy or target.settings.wheel_cache_gb:
        return False
    for pick in plan.choice.picks:
        if pick.name in TRITONS and pick.added:
            continue
        # Only its suffix makes an installer prefer our wheel to PyPI's.
        version = pick.version if pick.name in _OPEN and pick.source == "wheel" else None
        if version is None or version.is_prerelease or not version.local:
            return False
    return not any(line.url or pinned_version(line) for line in asked if line.name in _OPEN)


def is_held_back(target: Target, asked: Sequence[Line], plan: Plan, installed: Packages) -> bool:
    """Whether an earlier run settled on what is installed, because a package cannot take the plan's picks."""
    if plan.choice is None or "torch" not in installed or not is_open(target, asked, plan):
        return False
    roots = [Need("", line.name, line.extras) for line in asked if line.name and line.name not in _OPEN]
    needs = [need for need in needs_from(roots, installed, target.worker) if need.user not in _OPEN]
    return any(
        not is_met(need, pick.version) and is_met(need, installed[pick.name].version)
        for pick in plan.choice.picks
        if pick.version and pick.name in installed
        for need in needs
        if need.name == pick.name
    )


def reopened(line: Line, asked: Sequence[Line], plan: Plan) -> Edit | None:
    """The edit that gives a pick's line its range back."""
    pick = plan.choice.pick(line.name) if plan.choice and line.name else None
    if pick is None or line.constraint:
        return None
    if pick.added:
        return drop("the installer finds it on the page")
    ranges = [str(parse_versions(each.versions).range) for each in asked if each.name == pick.name]
    return replace(requirement(pick.name, line.extras, ",".join(filter(None, ranges))), "")
