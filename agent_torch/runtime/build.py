"""Building an environment: what happens before the installer runs, and after."""

from __future__ import annotations

from pathlib import Path
from typing import Callable

import attrs

from agent_torch import pipeline
from agent_torch.model.plan import Plan
from agent_torch.model.settings import Settings
from agent_torch.model.worker import Worker
from agent_torch.runtime.installer import Installer
from agent_torch.worker.interpreter import installed_packages

Report = Callable[[str], None]


@attrs.frozen(kw_only=True)
class Build:
    """An install in progress. ``text`` is what the installer is to be given, and may hold credentials."""

    plan: Plan
    text: str = attrs.field(repr=False)


def prepare(
    text: str,
    installer: Installer,
    worker: Worker,
    settings: Settings,
    report: Report,
    *,
    origin: str = "requirements",
    base: Path | None = None,
) -> Build:
    """Rewrite the requirements and make the environment ready for them.

    The caller shows ``summary(build.plan)``, installs ``build.text``, then calls ``finish`` or ``abandon``.
    """
    keep = {name: found for name, found in installed_packages(installer.python).items() if found.inherited}
    plan = pipeline.rewrite(text, worker, settings, origin=origin, base=base, keep=keep)
    return Build(plan=plan, text=plan.text)


def finish(
    build: Build, installer: Installer, worker: Worker, settings: Settings, report: Report
) -> frozenset[str]:
    """Complete the environment after the install. Returns the names that were added for this worker alone."""
    picks = build.plan.choice.picks if build.plan.choice else ()
    return frozenset(pick.name for pick in picks if pick.added)


def abandon(build: Build, installer: Installer) -> None:
    """Clean up after a failed install."""
