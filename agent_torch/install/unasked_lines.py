"""The part of a plan that is a TPU runtime which nobody asked for."""

from __future__ import annotations

import attrs

from agent_torch.inputs.line import Line
from agent_torch.install.target import Target, store
from agent_torch.model.credentials import hide_credentials
from agent_torch.model.names import XLA_BRIDGES, XLA_RUNTIME
from agent_torch.model.plan import Pick, Plan
from agent_torch.requirements.edit import Edit, drop, replace


def unasked_picks(target: Target, plan: Plan) -> list[Pick]:
    picks = plan.choice.picks if plan.choice and target.settings.xla == "auto" else ()
    added = [pick for pick in picks if pick.added and pick.name in XLA_RUNTIME]
    return added if any(pick.name in XLA_BRIDGES for pick in added) else []


def unasked_lines(target: Target, plan: Plan) -> list[Line]:
    """Their requirements, and the find-links pages that were added for them."""
    picks = unasked_picks(target, plan)
    names = {pick.name for pick in picks}
    pages = {target.catalog.authorized(pick.page) for pick in picks if pick.page}
    added = {change.after for change in plan.changes if change.action == "added"}
    return [
        line
        for line in target.lines(plan.text)
        if (line.name in names and not line.constraint)
        or (pages.intersection(line.values("--find-links")) and hide_credentials(line.code) in added)
    ]


def without_unasked(target: Target, plan: Plan) -> Plan:
    """What the task cannot do without. A package that pulls in torch_xla itself still gets the chosen one."""
    unasked = unasked_picks(target, plan)
    if not (plan.choice and unasked):
        return plan
    codes = {line.code for line in unasked_lines(target, plan)}

    def edit(line: Line) -> Edit | None:
        if line.code not in codes:
            return None
        if line.name in XLA_BRIDGES:
            return replace("-c " + store(target.scratch, f"{line.code}\n", ".txt"), "")
        return drop("it is installed afterwards")

    picks = tuple(pick for pick in plan.choice.picks if pick not in unasked)
    choice = attrs.evolve(plan.choice, picks=picks, xla_device=None)
    return attrs.evolve(plan, choice=choice, text=target.edited(plan.text, edit))
