"""Checks on the result of an install."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Iterator, Mapping, Sequence

import attrs

from agent_torch.compat.hardware import why_unfit
from agent_torch.environment.distributions import kernels_of
from agent_torch.environment.site import Environment, Packages
from agent_torch.facts.stack import CHOSEN, in_stack
from agent_torch.model.errors import CheckError
from agent_torch.model.findings import Code, Finding, Report, abridged
from agent_torch.model.line import Line
from agent_torch.model.requires import Dependency, installed_dependencies
from agent_torch.model.settings import Settings
from agent_torch.model.versions import public_version
from agent_torch.model.wheel import Installed
from agent_torch.model.worker import Worker
from agent_torch.plan import Plan
from agent_torch.projects.xla.variables import variables_for

if TYPE_CHECKING:
    from agent_torch.doctor.examined import Result


class ImportsError(CheckError):
    """A package of the record does not import."""

    causes = (Code.IMPORT_FAILED.value,)


def touched(plan: Plan, before: Packages, installed: Packages) -> list[str]:
    """List the installed projects that the plan has chosen, or that the install has changed."""
    chosen = {candidate.name for candidate in plan.candidates}
    names = [name for name in CHOSEN if name in installed]
    names = [name for name in names if name in chosen or installed[name] != before.get(name)]
    return list(dict.fromkeys(CHOSEN[name].name for name in names))


def unfit_torch(torch: Installed | None, worker: Worker) -> Iterator[Finding]:
    """Warn of a torch that no list has named, and that a task may import all the same."""
    if torch is None:
        return
    if reason := why_unfit(torch.version, torch.backend, worker, kernels_of(torch)):
        yield Code.IDLE_ACCELERATOR.warning(
            f"the installed torch {torch.version} does not fit this worker ({worker}): {reason}\n"
            "hint: list torch among the requirements, to get a build for this worker"
        )


def broken_pins(plan: Plan, installed: Packages) -> Iterator[Finding]:
    """Warn of each pin outside the stack that is installed in another version."""
    by_name = [line for line in plan.lines if line.installs and not line.url]
    for line in by_name:
        package, pin = installed.get(line.dependency.name), line.pin
        if package is None or pin is None:
            continue
        if in_stack(package.name) or pin in (package.version, public_version(package.version)):
            continue
        dependencies = installed_dependencies(map(Dependency, installed), installed, plan.worker)
        rivals = [
            str(dependency)
            for dependency in dependencies
            if dependency.name == package.name and not dependency.admits(pin)
        ]
        reason = abridged(rivals) or "a later install, or a setting of the installer's, has overruled it"
        message = f"{line.cited} is installed as {package.version}: {reason}"
        yield Code.PIN_NOT_KEPT.warning(message)


@attrs.frozen
class Checker:
    """Runs the doctor's checks, for a task with these variables."""

    environment: Environment
    worker: Worker
    settings: Settings
    environ: Mapping[str, str]
    report: Report

    def check(self, *, must_pass: bool, computes: bool) -> None:
        """Check the files, and run torch too if ``computes``. Raises CheckError only if ``must_pass``."""
        from agent_torch.doctor import running_checks, static_checks

        installed, python = self.environment.installed, self.environment.python
        if "torch" not in installed:
            return
        environ = {**variables_for(installed, self.worker, self.settings, self.environ), **self.environ}
        results = static_checks(python, self.worker, environ)
        self._judge([result for result in results if computes or not result.optional], must_pass, computes)
        if computes:
            self._judge(running_checks(python, self.worker, environ), must_pass, computes)

    def check_imports(self, lines: Sequence[Line]) -> None:
        """Import what the lines list. Raises CheckError for what a task may not do without."""
        from agent_torch.doctor.imports import CODE_IN_MESSAGE, import_checks
        from agent_torch.lock.check import upload_days

        # What the install has left out, it has reported.
        lines = [line for line in lines if line.name in self.environment.installed]
        days = functools.partial(upload_days, self.worker, self.settings)
        results = list(import_checks(self.environment.python, self.worker, self.environ, lines, days))
        for result in results:
            if result.status == "warning":
                message = result.message.replace(CODE_IN_MESSAGE, "")
                self.report(Code.IMPORT_FAILED.warning(f"{message}\nhint: {result.fix}"))
            elif result.status == "ok":
                self.report(f"checked: {result.message}")
        _raise_for_failures(results, ImportsError)

    def _judge(self, results: Sequence[Result], must_pass: bool, is_verbose: bool) -> None:
        warned_of = ["warning"] if must_pass else ["warning", "failed"]
        for result in results:
            if result.status in warned_of:
                self.report(Code.CHECK_FAILED.warning(f"{result.message}\nhint: {result.fix}"))
            elif result.status == "ok" and is_verbose:
                self.report(f"checked: {result.message}")
        if must_pass:
            _raise_for_failures(results, CheckError)


def _raise_for_failures(results: Sequence[Result], error: type[CheckError]) -> None:
    if failed := [result for result in results if result.status == "failed"]:
        causes = "".join(f"\n  {result.message}" for result in failed)
        fixes = dict.fromkeys(result.fix for result in failed if result.fix)
        raise error(f"the environment does not work on this worker:{causes}", *fixes)
