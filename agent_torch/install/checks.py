"""Checks on the result of an install."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Iterator, Mapping, Sequence

import attrs

from agent_torch.compat.hardware import why_unfit
from agent_torch.environment.distributions import kernels_of
from agent_torch.environment.site import Environment, Packages
from agent_torch.facts.stack import in_stack
from agent_torch.model.errors import CheckError
from agent_torch.model.findings import Code, Finding, Report, abridged
from agent_torch.model.line import Line
from agent_torch.model.requires import Dependency, installed_dependencies
from agent_torch.model.settings import Settings
from agent_torch.model.versions import public_version
from agent_torch.model.wheel import Installed
from agent_torch.model.worker import Worker
from agent_torch.plan import Plan

if TYPE_CHECKING:
    from agent_torch.doctor.examined import Examined, Result


class ImportsError(CheckError):
    """A package of the record does not import."""

    causes = (Code.IMPORT_FAILED.value,)


def misfit_of(torch: Installed, worker: Worker) -> str:
    """Tell why an installed torch does not fit a worker. Empty if it does."""
    reason = why_unfit(torch.version, torch.backend, worker, kernels_of(torch))
    return f"torch {torch.version} does not fit this worker ({worker}): {reason}" if reason else ""


def unfit_torch(torch: Installed | None, worker: Worker) -> Iterator[Finding]:
    """Warn of a torch that no list has named, and that a task may import all the same."""
    if torch and (misfit := misfit_of(torch, worker)):
        hint = "list torch among the requirements, to get a build for this worker"
        yield Code.IDLE_ACCELERATOR.warning(f"the installed {misfit}\nhint: {hint}")


def broken_pins(plan: Plan, installed: Packages) -> Iterator[Finding]:
    """Warn of each pin outside the stack that is installed in another version."""
    by_name = [line for line in plan.lines if line.installs and not line.url]
    for line in by_name:
        package, pin = installed.get(line.name), line.pin
        if package is None or pin is None:
            continue
        if in_stack(package.name) or pin in (package.version, public_version(package.version)):
            continue
        dependencies = installed_dependencies(map(Dependency, installed), installed, plan.worker)
        named = [dependency for dependency in dependencies if dependency.name == package.name]
        rivals = [str(dependency) for dependency in named if line.conflicts_with(dependency.versions)]
        reason = abridged(rivals) or "a later install, or a setting of the installer's, has overruled it"
        yield Code.PIN_NOT_KEPT.warning(f"{line.cited} is installed as {package.version}: {reason}")


@attrs.frozen(slots=False)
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

        if "torch" not in self.environment.installed:
            return
        results = static_checks(self._examined)
        error = CheckError if must_pass else None
        if computes:
            self._judge(results, Code.CHECK_FAILED, error)
            self._judge(running_checks(self._examined), Code.CHECK_FAILED, error)
        else:
            faults = [result for result in results if result.status != "ok"]
            self._judge([result for result in faults if not result.optional], Code.CHECK_FAILED, error)

    def check_imports(self, lines: Sequence[Line]) -> None:
        """Import what the lines list. Raises CheckError for what a task may not do without."""
        from agent_torch.doctor.imports import import_checks
        from agent_torch.lock.check import upload_days

        # What the install has left out, it has reported.
        lines = [line for line in lines if line.name in self.environment.installed]
        days = functools.partial(upload_days, self.worker, self.settings)
        results = import_checks(self._examined, lines, days)
        self._judge(list(results), Code.IMPORT_FAILED, ImportsError)

    @functools.cached_property
    def _examined(self) -> Examined:
        from agent_torch.doctor import examine

        return examine(self.environment.python, self.worker, self.settings, self.environ)

    def _judge(self, results: Sequence[Result], code: Code, error: type[CheckError] | None) -> None:
        """Report the results, and raise ``error`` for the failures. Without one, they are warnings too."""
        warned_of = ["warning"] if error else ["warning", "failed"]
        for result in results:
            if result.status in warned_of:
                # The finding names its code itself.
                self.report(code.warning(f"{result.message.replace(f' [{code}]', '')}\nhint: {result.fix}"))
            elif result.status == "ok":
                self.report(f"checked: {result.message}")
        if error is None:
            return
        if failed := [result for result in results if result.status == "failed"]:
            causes = "".join(f"\n  {result.message}" for result in failed)
            fixes = dict.fromkeys(result.fix for result in failed if result.fix)
            raise error(f"the environment does not work on this worker:{causes}", *fixes)
