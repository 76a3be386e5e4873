"""Choosing the XLA runtime for a torch that is installed already, and must stay."""

from __future__ import annotations

from typing import Sequence

import attrs

from agent_torch.choice.facts import series
from agent_torch.choice.refusal import XLA_ON_THE_CPU
from agent_torch.install.reuse import is_pick
from agent_torch.install.target import Packages, Target
from agent_torch.install.variables import other_xla_user
from agent_torch.model.backend import CPU
from agent_torch.model.errors import CheckError, NoBuildError
from agent_torch.model.names import LIBTPU, XLA_RUNTIME
from agent_torch.model.plan import Plan, Rejection
from agent_torch.model.settings import Settings
from agent_torch.model.wheel import Installed


def installed_torch(installed: Packages, python: str) -> Installed:
    if "torch" not in installed:
        raise CheckError(
            f"torch is not installed for {python}",
            "list torch and torch_xla in a file, and give it to `agent-torch install`",
        )
    return installed["torch"]


def requirements_for(torch: Installed, installed: Packages) -> str:
    """A torch_xla that goes with this torch is completed, not upgraded."""
    xla = installed.get("torch-xla")
    pairs = xla is not None and series(xla.version) == series(torch.version)
    return f"torch=={torch.version}\n" + (f"torch-xla=={xla.version}\n" if xla and pairs else "")


def settings_for(torch: Installed, settings: Settings) -> Settings:
    """Beside a CPU torch, XLA computes on the CPU or a TPU, whatever GPU the machine has."""
    backend = settings.backend or (CPU if torch.backend == CPU else None)
    return attrs.evolve(settings, xla="on", backend=backend, nearest=False)


def choose_runtime(target: Target, text: str) -> tuple[Plan, Packages]:
    installed = target.installed()
    torch = installed["torch"]
    # A published runtime is chosen again: it may be for another device, or lack its libtpu.
    keep = {
        name: package
        for name, package in installed.items()
        if name not in XLA_RUNTIME
        or package.inherited
        or package.version.is_prerelease
        or package.version.local
    }
    try:
        plan = target.rewrite(text, keep)
    except NoBuildError as refusal:
        raise _refusal(torch, refusal.rejected) from None
    choice = plan.choice
    assert choice
    if choice.torch.source != "installed":
        raise _refusal(torch, choice.rejected)
    rival = other_xla_user(installed.values())
    libtpu = next(filter(None, map(choice.pick, LIBTPU)), None)
    present = [installed[name] for name in LIBTPU if name in installed]
    if rival and libtpu and any(each.name != libtpu.name or not is_pick(each, libtpu) for each in present):
        raise CheckError(
            f"torch_xla needs {libtpu}, but {rival} is installed here and may need the present one",
            f"give torch an environment of its own, or uninstall {rival}",
        )
    return plan, keep


def _refusal(torch: Installed, rejected: Sequence[Rejection]) -> NoBuildError:
    """Other builds are of no interest: this command does not replace torch."""
    reasons = dict.fromkeys(each.reason for each in rejected if "installed" in each.build)
    hints = ["to get a pair that works, give `agent-torch install` a file that lists torch and torch_xla"]
    if torch.backend and torch.backend.kind == "cuda":
        hints.append(XLA_ON_THE_CPU)
    message = "\n  ".join([f"no XLA runtime goes with the installed torch {torch.version} here", *reasons])
    return NoBuildError(message, *hints, rejected=rejected)
