"""Installing a TPU runtime that nobody asked for. It comes last and alone, so that it may fail."""

from __future__ import annotations

from typing import Sequence

import attrs
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from agent_torch.install.handover import hand_over, with_indexes
from agent_torch.install.needs import Need, is_met, listed_needs, needs_from
from agent_torch.install.placeholders import standing_in_for
from agent_torch.install.target import Packages, Target, store
from agent_torch.install.unasked_lines import unasked_lines, unasked_picks
from agent_torch.model.errors import InstallError
from agent_torch.model.names import FAMILY, XLA_BRIDGES, brings_own_xla
from agent_torch.model.plan import Pick, Plan


def add_unasked_runtime(target: Target, plan: Plan) -> str | None:
    """Returns the warning, which has been reported, if the runtime could not be installed."""
    picks = unasked_picks(target, plan)
    if not picks:
        return None
    needs = _needs(target, plan)
    if rival := next((need for need in needs if brings_own_xla([need.name])), None):
        target.report(f"note: {rival}, which has its own XLA runtime, so none is added")
        return None
    try:
        _install(target, plan, picks, needs)
    except InstallError as error:
        needed = {need.name for need in needs}
        if needed.intersection(XLA_BRIDGES):
            raise
        # An earlier task may have left the other half.
        own = {name for name, package in target.installed().items() if not package.inherited}
        target.uninstall(own.intersection(pick.name for pick in picks) - needed)
        warning = (
            f"torch gets no TPU runtime and will use the CPU: {' and '.join(map(str, picks))} "
            f"could not be installed: {error.message}"
        )
        target.warn(f"{warning}\nhint: set xla: off to stop trying, or xla: on to make this an error")
        return warning
    return None


def _install(target: Target, plan: Plan, picks: Sequence[Pick], needs: Sequence[Need]) -> None:
    assert plan.choice
    torch = attrs.evolve(plan.choice.torch, source="installed")
    text = with_indexes(target, plan, [line.code for line in unasked_lines(target, plan) if line.name])
    runtime = attrs.evolve(plan, text=text, choice=attrs.evolve(plan.choice, picks=(torch, *picks)))
    target = attrs.evolve(target, settings=attrs.evolve(target.settings, xla="on"))
    handover = hand_over(target, text, runtime, target.installed())
    constraints = "".join(
        f"{line.code}\n" for line in target.lines(plan.text) if line.constraint and line.name
    )
    limits = store(target.scratch, constraints + _limits(target, needs, target.installed()), ".txt")
    target.installer.install(f"-c {limits}\n{handover.text}")


def _needs(target: Target, plan: Plan) -> list[Need]:
    """What the rest of the list, and whatever it has pulled in, ask of installed packages."""
    installed, runtime = target.installed(), {line.code for line in unasked_lines(target, plan)}
    roots = listed_needs([line for line in target.lines(plan.text) if line.code not in runtime], installed)
    return [need for need in (*roots, *needs_from(roots, installed, target.worker)) if need.name in installed]


def _limits(target: Target, needs: Sequence[Need], installed: Packages) -> str:
    """Constraints that keep the runtime's dependencies from displacing the versions that the task needs."""
    ranges: dict[str, SpecifierSet] = {}
    for need in needs:
        if need.name not in FAMILY and is_met(need, installed[need.name].version):
            try:
                ranges[need.name] = ranges.get(need.name, SpecifierSet()) & need.versions
            except InvalidSpecifier:
                ranges[need.name] = SpecifierSet(f"=={installed[need.name].version}")
    limits = [f"{name}{versions}" for name, versions in ranges.items() if versions]
    torch = installed.get("torch")
    if torch and target.is_unseen(torch):
        limits.append(standing_in_for(torch, target.scratch))
    elif torch:
        limits.append(f"torch=={torch.version}")
    return "".join(f"{limit}\n" for limit in limits)
