"""A plan in a few lines, for a terminal or a task's log."""

from __future__ import annotations

from typing import Iterable

from agent_torch.model.credentials import hide_credentials
from agent_torch.model.plan import Pick, Plan, Rejection

_NAMES_SHOWN = 4
_SOURCES = {"pypi": "from PyPI", "own": "your own, kept", "installed": "installed already"}


def summary(plan: Plan) -> list[str]:
    lines = [f"worker: {plan.worker}"]
    if plan.choice is None:
        lines.append("nothing of the torch family is listed")
    else:
        lines += [f"  {_described(pick)}" for pick in plan.choice.picks]
        picked = {pick.name for pick in plan.choice.picks}
        others = [change for change in plan.changes if change.name not in picked]
        dropped = [change.name or change.before or "" for change in others if change.action == "dropped"]
        if dropped:
            lines.append(f"  dropped {_some(dropped)}")
        lines += [f"  {change.after}: {change.reason}" for change in others if change.action != "dropped"]
    lines += [f"note: {note}" for note in plan.notes]
    lines += [f"warning: {warning}" for warning in plan.warnings]
    return [hide_credentials(line) for line in lines]


def explanation(rejected: Iterable[Rejection]) -> list[str]:
    return [hide_credentials(f"not {rejection.build}: {rejection.reason}") for rejection in rejected]


def _described(pick: Pick) -> str:
    details = [_SOURCES[pick.source]] if pick.source in _SOURCES else []
    if pick.source == "page":
        details.append(f"from {pick.page}")
    if pick.source == "wheel" and pick.wheel:
        if pick.wheel.backend and not pick.wheel.version.local:
            details.append(str(pick.wheel.backend))
        if pick.wheel.origin in ("table", "find-links"):
            details.append("from the static table" if pick.wheel.origin == "table" else "from find_links")
    if pick.added:
        details.append("added")
    return f"{pick} ({', '.join(details)})" if details else str(pick)


def _some(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names) if more < 2 else f"{', '.join(names[:_NAMES_SHOWN])} and {more} more"
