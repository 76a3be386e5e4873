"""Building an environment: what happens before the installer runs, and after."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from pathlib import Path
from typing import Callable, Mapping, Sequence

import attrs

from agent_torch.doctor import Result, running_checks, static_checks
from agent_torch.index.catalog import Catalog
from agent_torch.install.handover import hand_over
from agent_torch.install.installer import Installer
from agent_torch.install.libpython import provide_libpython
from agent_torch.install.nightlies import with_installable_nightlies
from agent_torch.install.open_ranges import is_held_back, reopened
from agent_torch.install.placeholders import placeholders_in
from agent_torch.install.reuse import irreplaceable
from agent_torch.install.second_pass import second_pass
from agent_torch.install.steering import Steering, steer, without_steering
from agent_torch.install.target import Packages, Report, Target
from agent_torch.install.unasked import add_unasked_runtime
from agent_torch.install.variables import variables_for
from agent_torch.model.errors import CheckError
from agent_torch.model.names import XLA_RUNTIME
from agent_torch.model.plan import Plan
from agent_torch.model.settings import Settings
from agent_torch.model.worker import Worker

# Gives the plan for a text, and the installed packages that it was allowed to keep.
Chooser = Callable[[Target, str], "tuple[Plan, Packages]"]


@attrs.frozen(kw_only=True)
class Build:
    """An install in progress.

    text: what the installer is to be given. It may hold credentials.
    afterwards: what it is given by ``finish``, if anything.
    asked: the requirements that ``plan`` was made from.
    before: the packages that the installer starts with.
    """

    plan: Plan
    text: str = attrs.field(repr=False)
    afterwards: str = attrs.field(repr=False)
    asked: str = attrs.field(repr=False)
    steering: Steering
    before: Packages = attrs.field(repr=False)
    target: Target = attrs.field(repr=False)


def prepare(
    text: str,
    installer: Installer,
    worker: Worker,
    settings: Settings,
    report: Report,
    *,
    origin: str = "requirements",
    base: Path | None = None,
    choose: Chooser | None = None,
) -> Build:
    """Rewrite the requirements and make the environment ready for them.

    The caller shows ``summary(build.plan)``, installs ``build.text``, then calls ``finish`` or ``abandon``.
    A refusal comes before any change.
    """
    target = Target(
        installer=installer,
        worker=worker,
        settings=settings,
        report=report,
        catalog=Catalog(settings),
        origin=origin,
        base=base,
        scratch=Path(tempfile.mkdtemp(prefix="agent-torch-")),
    )
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(_clean_up, target)
        # A build that was killed could not remove its own.
        target.uninstall(placeholders_in(target.installed()))
        text = with_installable_nightlies(target, without_steering(text))
        plan, keep = (choose or _choose)(target, text)
        handover = hand_over(target, text, plan, keep)
        before = target.installed()
        steering = steer(target, text, handover.plan, before)
        steered = handover.text
        if steering.on_page:
            asked = target.lines(text)
            steered = target.edited(steered, lambda line: reopened(line, asked, handover.plan))
        # Of two constraints on one project, the legacy resolver takes the first.
        steered = steering.text(target.scratch, target.catalog.authorized) + steered
        on_failure.pop_all()
    return Build(
        plan=handover.plan,
        text=steered,
        afterwards=handover.afterwards,
        asked=text,
        steering=steering,
        before=before,
        target=target,
    )


def finish(
    build: Build,
    installer: Installer,
    worker: Worker,
    settings: Settings,
    report: Report,
    environ: Mapping[str, str] | None = None,
) -> str | None:
    """Complete the environment after the install. Returns the warning if an unasked runtime is missing.

    ``environ`` holds the task's variables, for the checks; by default they are this process's.
    """
    target = attrs.evolve(build.target, installer=installer, worker=worker, settings=settings, report=report)
    try:
        if build.afterwards:
            installer.install(build.afterwards)
        second = second_pass(target, build.asked, build.plan, build.steering, build.before)
        shortfall = add_unasked_runtime(target, second or build.plan)
    finally:
        _clean_up(target)
    _check(target, [build.plan, second], build.before, os.environ if environ is None else environ)
    return shortfall


def abandon(build: Build, installer: Installer) -> None:
    """Clean up after a failed install."""
    _clean_up(attrs.evolve(build.target, installer=installer))
    if build.steering.limits:
        build.target.report(f"note: {build.steering.limits}")


def _choose(target: Target, text: str) -> tuple[Plan, Packages]:
    installed, asked = target.installed(), target.lines(text)
    # Outside a virtual environment, all that is installed is the image's.
    keep = irreplaceable(installed, target.inherited, asked) if target.interpreter.is_virtual else installed
    plan = target.rewrite(text, keep)
    if is_held_back(target, asked, plan, installed):
        return target.rewrite(text, installed), installed
    return plan, keep


def _clean_up(target: Target) -> None:
    shutil.rmtree(target.scratch, ignore_errors=True)
    target.uninstall(placeholders_in(target.installed()))


def _check(
    target: Target, plans: Sequence[Plan | None], before: Packages, environ: Mapping[str, str]
) -> None:
    worker, settings, python = target.worker, target.settings, target.installer.python
    choices = [plan.choice for plan in plans if plan and plan.choice]
    runtime = [pick for choice in choices for pick in choice.picks if pick.name in XLA_RUNTIME]

    installed = target.installed()
    xla = installed.get("torch-xla")
    has_xla = any(pick.name in installed for pick in runtime) or xla not in (None, before.get("torch-xla"))
    if xla and has_xla and (done := provide_libpython(target.interpreter)):
        target.report(done)
    if "torch" not in installed or not (has_xla or settings.verify):
        return
    environ = {**variables_for(installed, worker, settings, environ), **environ}
    # A runtime that nobody asked for must not cost the task its run.
    is_needed = settings.verify or settings.xla == "on" or any(not pick.added for pick in runtime)
    _judge(target, static_checks(python, worker, environ), is_needed)
    if settings.verify:
        _judge(target, running_checks(python, worker, environ), is_needed)


def _judge(target: Target, findings: Sequence[Result], is_needed: bool) -> None:
    for finding in findings:
        if finding.status == "warning" or (finding.status == "failed" and not is_needed):
            target.warn(f"{finding.message}\nhint: {finding.fix}")
        elif finding.status == "ok" and target.settings.verify:
            target.report(f"checked: {finding.message}")
    failed = [finding for finding in findings if finding.status == "failed"]
    if failed and is_needed:
        causes = "".join(f"\n  {finding.message}" for finding in failed)
        fixes = dict.fromkeys(finding.fix for finding in failed if finding.fix)
        raise CheckError(f"the environment does not work on this worker:{causes}", *fixes)
