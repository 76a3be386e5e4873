"""Choosing the XLA runtime for a torch that is installed already, and must stay."""

from __future__ import annotations

from typing import Sequence

import attrs

from agent_torch.environment.site import Packages
from agent_torch.facts.stack import XLA, other_xla_user
from agent_torch.install.steps import Install
from agent_torch.lock.result import Lock
from agent_torch.model.choice import Rejection, Source
from agent_torch.model.errors import CheckError, NoBuildError
from agent_torch.model.line import Document, requirement_line
from agent_torch.model.settings import Settings
from agent_torch.model.versions import CPU, series
from agent_torch.model.wheel import Installed
from agent_torch.plan.choice.refusal import XLA_ON_THE_CPU
from agent_torch.projects.xla.variables import claimants


def settings_for(installed: Packages, python: str, settings: Settings) -> Settings:
    """Make the command's settings. Beside a CPU torch, XLA computes on the CPU or a TPU, never a GPU."""
    if "torch" not in installed:
        raise CheckError(
            f"torch is not installed for {python}",
            "list torch and torch_xla in a file, and give it to `agent-torch install`",
        )
    default = CPU if installed["torch"].backend == CPU else None
    return attrs.evolve(settings, xla="on", backend=settings.backend or default, nearest=False)


def lock_runtime(install: Install) -> Lock:
    """Lock the runtime that goes with the installed torch. Raises NoBuildError and CheckError."""
    if "torch" not in install.before:
        raise CheckError("the installed torch is not whole", "install it again with `agent-torch install`")
    installed, torch = install.before, install.before["torch"]
    # A torch_xla that goes with this torch is completed, not upgraded.
    xla = installed.get(XLA.name)
    pinned = [torch, xla] if xla and series(xla.version) == series(torch.version) else [torch]
    lines = [requirement_line(package.name, f"=={package.version}") for package in pinned]
    lines = [attrs.evolve(line, text=line.code, location="installed") for line in lines]
    keep = {name: package for name, package in installed.items() if not _is_chosen_again(package)}
    try:
        lock = install.lock(Document(lines=tuple(lines)), keep=keep)
    except NoBuildError as refusal:
        raise _refusal(torch, refusal.rejected) from None
    plan = lock.plan
    assert plan.choice
    if plan.choice.torch.source is not Source.INSTALLED:
        raise _refusal(torch, plan.choice.rejected)
    rival, libtpu = other_xla_user(claimants(installed)), plan.choice.candidate(*XLA.flavours)
    if rival is None or libtpu is None:
        return lock
    present = {(name, installed[name].version) for name in XLA.flavours if name in installed}
    if present - {(libtpu.name, libtpu.version)}:
        raise CheckError(
            f"torch_xla needs {libtpu}, but {rival} is installed here and may need the present one",
            f"give torch an environment of its own, or uninstall {rival}",
        )
    return lock


def _is_chosen_again(package: Installed) -> bool:
    """Whether it is a published runtime, which may be for another device, or lack its libtpu."""
    if package.version.is_prerelease or package.version.local:
        return False
    return package.name in XLA.names and not package.inherited


def _refusal(torch: Installed, rejected: Sequence[Rejection]) -> NoBuildError:
    """Tell only of the installed build: this command does not replace torch."""
    reasons = [loser.reason for loser in rejected if loser.build and loser.build.source is Source.INSTALLED]
    hints = ["to get a pair that works, give `agent-torch install` a file that lists torch and torch_xla"]
    if torch.backend and torch.backend.kind == "cuda":
        hints.append(XLA_ON_THE_CPU)
    message = "\n  ".join([f"no XLA runtime goes with the installed torch {torch.version} here", *reasons])
    return NoBuildError(message, *hints, rejected=rejected)
