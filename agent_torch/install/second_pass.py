"""After the install: putting right a torch, or a companion, that other packages have pulled in."""

from __future__ import annotations

from typing import Sequence

import attrs

from agent_torch.inputs.line import Line
from agent_torch.install.handover import Handover, hand_over
from agent_torch.install.needs import Need, can_agree, is_met, listed_needs, needs_from, needs_of
from agent_torch.install.placeholders import placeholders_in
from agent_torch.install.steering import Steering
from agent_torch.install.target import Packages, Target
from agent_torch.model.errors import NoBuildError
from agent_torch.model.names import COMPANIONS, FAMILY, brings_own_xla
from agent_torch.model.plan import Pick, Plan
from agent_torch.model.summary import summary
from agent_torch.model.wheel import Installed


def second_pass(target: Target, asked: str, plan: Plan, steering: Steering, before: Packages) -> Plan | None:
    """The plan that was installed on top of the first, if there was anything to decide.

    ``asked`` is the text that ``plan`` was made from, and ``before`` what the environment held then.
    """
    installed = target.installed()
    lines = target.lines(plan.text)
    # What is needed and absent was left out on purpose, as with --no-deps.
    needs = [need for need in _needs(target, lines, before, installed) if need.name in installed]
    if held := placeholders_in(installed):
        needs += [Need("a package", name) for name in held if all(need.name != name for need in needs)]
        target.uninstall(held)
        installed = target.installed()

    picks = {pick.name: pick for pick in plan.choice.picks} if plan.choice else {}
    if plan.hash_locked or (picks and picks["torch"].source == "own"):
        return None
    unlisted = [need for need in needs if need.name in FAMILY and need.name not in picks]
    displaced = [name for name in FAMILY if name in picks and not _holds(installed.get(name), picks[name])]
    if not displaced and all(_is_settled(target, need, picks, steering, installed) for need in unlisted):
        return None

    # The companions' own pins of torch are the choice's business, and may be those of a wrong build.
    demands = [need for need in needs if need.name in FAMILY and need.user not in FAMILY]
    demands = _agreeing(
        target, [need for need in demands if need.name not in picks or need.name in displaced]
    )
    added = [need.line for need in demands]
    keep = _keepable(target, installed)
    torch = installed.get("torch")
    if torch and torch != before.get("torch") and _is_offered(torch, steering):
        # Our own choice, so it gets what a listed one does, such as its caps.
        added.append(f"torch=={torch.version}")
        keep = {}
    if (
        brings_own_xla(need.name for need in needs)
        and target.settings.xla == "auto"
        and "torch-xla" not in picks
    ):
        target = attrs.evolve(target, settings=attrs.evolve(target.settings, xla="off"))

    reasons = "; ".join(map(str, _shortened(demands))) or f"the installer has replaced {', '.join(displaced)}"
    text = "\n".join([asked, "", *dict.fromkeys(added), ""])
    try:
        second = target.rewrite(text, keep)
    except NoBuildError as refusal:
        raise NoBuildError(
            f"{reasons}\n{refusal.message}", *refusal.hints, rejected=refusal.rejected
        ) from None
    target.report("\n".join([f"{reasons}:", *summary(second)[1:]]))
    handover = hand_over(target, text, second, keep)
    if handover.plan is not second:
        target.report("\n".join(["instead:", *summary(handover.plan)[1:]]))
    for remainder in filter(None, [_remainder(target, handover, lines, needs), handover.afterwards]):
        target.installer.install(remainder)
    return handover.plan


def _needs(target: Target, lines: Sequence[Line], before: Packages, installed: Packages) -> list[Need]:
    """What this list needs, leaving out what earlier ones have left in the environment."""
    changed = [Need("", name) for name, package in installed.items() if package != before.get(name)]
    return needs_from([*listed_needs(lines, installed), *changed], installed, target.worker)


def _holds(package: Installed | None, pick: Pick) -> bool:
    """Whether the pick survived the install. An old wheel's metadata may lack the suffix in its name."""
    if pick.source == "own" or pick.version is None:
        return True
    if package is None:
        return False
    return package.version == pick.version or bool(
        package.url and package.version.public == pick.version.public
    )


def _is_settled(
    target: Target, need: Need, picks: dict[str, Pick], steering: Steering, installed: Packages
) -> bool:
    """Whether an unlisted companion is the right one for the listed torch."""
    package = installed.get(need.name)
    if not picks or package is None:
        return False
    return _is_offered(package, steering) or _goes_with_torch(target, package, installed)


def _is_offered(package: Installed, steering: Steering) -> bool:
    for pick in steering.picks:
        if (pick.name, pick.version) == (package.name, package.version):
            # PyPI's build of a release may have the same version as ours.
            return (
                not pick.wheel
                or bool(package.version.local or package.url)
                or package.backend == pick.wheel.backend
            )
    return False


def _keepable(target: Target, installed: Packages) -> Packages:
    return {
        name: package
        for name, package in installed.items()
        if name not in COMPANIONS or _goes_with_torch(target, package, installed)
    }


def _goes_with_torch(target: Target, companion: Installed, installed: Packages) -> bool:
    torch = installed.get("torch")
    if torch is None:
        return False
    if companion.inherited:
        return torch.inherited
    pins = [need for need in needs_of(companion, target.worker) if need.name == "torch"]
    same_build = companion.version.local == torch.version.local or companion.name == "torchtext"
    return same_build and all(is_met(need, torch.version) for need in pins)


def _agreeing(target: Target, demands: Sequence[Need]) -> list[Need]:
    """Of demands that exclude each other, the legacy resolver would have followed the first."""
    agreed: list[Need] = []
    for need in demands:
        earlier = [each for each in agreed if each.name == need.name]
        if can_agree([*earlier, need]):
            agreed.append(need)
        else:
            target.warn(f"{need}, but {' and '.join(str(each) for each in earlier if each.versions)}")
    return agreed


def _shortened(demands: Sequence[Need]) -> list[Need]:
    """Those that limit a version, and the first for a project that has no such."""
    limiting = [need for need in demands if need.versions]
    first = {need.name: need for need in reversed(demands)}
    return limiting + [need for name, need in first.items() if all(each.name != name for each in limiting)]


def _remainder(target: Target, handover: Handover, first: Sequence[Line], needs: Sequence[Need]) -> str:
    """The lines that the first pass has not installed, with the options; empty if they are all met."""
    choice = handover.plan.choice
    installed = target.installed()
    done = {line.code for line in first}
    options, requirements, unmet = [], [], bool(handover.missing)
    for line in target.lines(handover.text):
        pick = choice.pick(line.name) if choice and line.name else None
        if not (line.name or line.url):
            if not line.constraint and not line.values("--requirement"):
                options.append(line.code)
        elif line.constraint or (pick and pick.source == "own"):
            continue
        elif pick:
            requirements.append(line.code)
        elif line.name and not line.url and line.code not in done:
            cap = Need("torch", line.name, (), line.versions)
            rivals = [need for need in needs if need.name == cap.name and not can_agree([need, cap])]
            if rivals:
                target.warn(f"{cap}, but {rivals[0]}")
                continue
            requirements.append(line.code)
            unmet |= cap.name not in installed or not is_met(cap, installed[cap.name].version)
    return "\n".join([*options, *requirements, ""]) if unmet else ""
