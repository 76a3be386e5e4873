"""The limits that pass between a plan and a resolver: what its packages allow, and what we cap."""

from __future__ import annotations

from typing import Collection, Iterator, Sequence

import attrs
from packaging.specifiers import SpecifierSet

from agent_torch.facts.stack import NEEDING_TORCH, in_stack
from agent_torch.lock.resolver import Pin
from agent_torch.model.entry import Action, keep
from agent_torch.model.findings import Code
from agent_torch.model.requires import Dependency
from agent_torch.model.versions import NEWEST, public_version
from agent_torch.plan import Plan


def limits_from(plan: Plan, pins: Sequence[Pin], *, exact: bool) -> Iterator[Dependency]:
    """Turn what the packages have chosen of the stack into needs: an upper limit on torch, or each pin."""
    for pin in pins:
        version = pin.line.pin and public_version(pin.line.pin)
        requirement = plan.request.requirements.get(pin.name)
        is_open = pin.name in NEEDING_TORCH and not (requirement and (requirement.pin or requirement.own))
        if not (version and is_open) or version == NEWEST or version.is_prerelease:
            continue
        owner = next((user for user in pin.users if not in_stack(user)), "the list")
        if exact or pin.name == "torch":
            yield Dependency(pin.name, SpecifierSet(f"{'==' if exact else '<='}{version}"), owner=owner)


def without_caps(plan: Plan, names: Collection[str | None] | None) -> Plan:
    """Take back the limits that we have put on these projects, or on all, with a warning for each."""
    caps = {
        cap.name: cap
        for cap in (plan.choice.caps if plan.choice else ())
        if names is None or cap.name in names
    }
    capped = [entry for entry in plan.entries if entry.name in caps and entry.action is not Action.KEPT]
    capped = [entry for entry in capped if entry.line and entry.reason == caps[entry.name or ""].reason]
    if not capped:
        return plan
    entries = [
        keep(entry.original) if entry in capped and entry.original else entry
        for entry in plan.entries
        if entry.original or entry not in capped
    ]
    warnings = [
        Code.CONFLICT.warning(f"{entry.reason}, but a package needs another {entry.name}") for entry in capped
    ]
    return attrs.evolve(plan, entries=tuple(entries)).with_findings(*warnings)
