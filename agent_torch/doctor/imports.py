"""The check that imports a record's packages in a process of its own, and names the fix for a failure."""

from __future__ import annotations

import re
import tempfile
import time
from datetime import date
from pathlib import Path
from typing import Callable, Collection, Iterator, Mapping, NamedTuple, Sequence

import attrs

from agent_torch.doctor.examined import MAX_ERROR_LENGTH, Examined, Result, Status
from agent_torch.doctor.modules import Modules
from agent_torch.environment.damage import installer_of
from agent_torch.environment.programs import run
from agent_torch.facts.import_errors import (
    excuse_for,
    first_python_without,
    is_optional_in_python,
    is_worth_importing,
    provider_of,
)
from agent_torch.facts.mending import absent_row
from agent_torch.facts.stack import PROJECTS, in_stack, is_torchs_library
from agent_torch.model.credentials import excerpt
from agent_torch.model.findings import Code, abridged
from agent_torch.model.line import Line, Provenance
from agent_torch.model.requires import Dependency, applies, installed_dependencies, read_dependencies
from agent_torch.model.wheel import Installed
from agent_torch.record.requirements import project_of

_CODE_IN_MESSAGE = f" [{Code.IMPORT_FAILED}]"
_CHECK = "imports"
# A first import from a slow disk can take more than a minute.
_SECONDS_FOR_ONE = 180.0
_SECONDS_FOR_ALL = 600.0
# How faulthandler reports it.
_TIME_OUT = re.compile(r"Timeout \([\d:.]+\)!")
# A list is a freeze if it has this many of its packages' dependencies, and this share of them.
_FREEZE_COUNT, _FREEZE_SHARE = 10, 0.9

# Tells when each package reached its index, as far as that is known.
UploadDays = Callable[[Sequence[Installed]], Mapping[str, date]]

_MOST_SUSPECTS = 16
# An error names a module in quotes, or as the start of a dotted name.
_MODULE_IN_ERROR = re.compile(r"['\"`]([A-Za-z_][\w.]*)['\"`]|\b([A-Za-z_]\w*(?:\.\w+)+)")
_SYSTEM_LIBRARY = re.compile(r"(lib[\w.+-]+): cannot open shared object")


class FailedImport(NamedTuple):
    """``files`` are the traceback's, the innermost last. ``missing`` is the module that was not found."""

    project: str
    error: str
    files: Sequence[str]
    missing: str | None


class Fix(NamedTuple):
    """``is_drift``: whether the cause is a package that the record leaves open, or takes for granted."""

    text: str
    is_drift: bool = False


def import_checks(
    environment: Examined,
    lines: Sequence[Line],
    upload_days: UploadDays,
    time_limit: float = _SECONDS_FOR_ONE,
) -> Iterator[Result]:
    """Import what the lines list. Without any, import what was asked for there, and only warn."""
    lines = [
        line for line in lines if line.installs and applies(line.marker, environment.worker) is not False
    ]
    projects = [(name, line) for line in lines if (name := project_of(line))]
    listed = list(dict(projects)) or _asked_for(environment)
    # A package fails if it has imported for the record's author. In a freeze, only drift shows that.
    drift_status: Status = "failed" if projects else "warning"
    status = "warning" if _is_freeze(listed, environment) else drift_status
    yield from _absent(dict(projects), environment, status)

    modules = Modules(environment.distributions)
    present = filter(is_worth_importing, environment.present(listed))
    main_modules = {name: module for name in present if (module := modules.main_of(name))}
    failures, untried = _import_all(main_modules, environment, time_limit)
    pinned = {name for name, line in projects if line.pin or line.url}
    for failure in failures:
        error = excerpt(failure.error, MAX_ERROR_LENGTH)
        message = f"{environment.with_version(failure.project)} does not import: {error}{_CODE_IN_MESSAGE}"
        if lacking := excuse_for(failure.error):
            advice = f"it needs {lacking}; if no code imports it, nothing is lost"
            yield Result(_CHECK, "warning", message, advice)
            continue
        fix = _Diagnosis(failure, environment, modules, pinned, upload_days).fix()
        yield Result(_CHECK, drift_status if fix.is_drift else status, message, fix.text)
    if untried:
        message = f"no time was left to import {abridged(untried)}"
        yield Result(_CHECK, "warning", message, "run the doctor again, with the files in the system's cache")
    not_sound = {*untried, *(failure.project for failure in failures)}
    if sound := [name for name in main_modules if name not in not_sound]:
        yield Result(_CHECK, "ok", f"imported {abridged(sound)}")


def _asked_for(environment: Examined) -> list[str]:
    """List the environment's own packages that no other needs, and those that pip marks as asked for."""
    needed = _dependencies_of(environment.packages, environment)
    own = {name: found for name, found in environment.distributions.items() if not found.installed.inherited}
    return [name for name, found in own.items() if name not in needed or _is_requested(found.info)]


def _is_requested(dist_info: Path) -> bool:
    # uv marks every package that a lock has.
    return installer_of(dist_info) == "pip" and (dist_info / "REQUESTED").exists()


def _dependencies_of(names: Collection[str], environment: Examined) -> set[str]:
    requires = (line for name in environment.present(names) for line in environment.packages[name].requires)
    dependencies = read_dependencies(requires)
    return {dependency.name for dependency in dependencies if dependency.applies_to(environment.worker)}


def _is_freeze(listed: Collection[str], environment: Examined) -> bool:
    needed = [name for name in _dependencies_of(listed, environment) if not is_torchs_library(name)]
    count = sum(name in listed for name in needed)
    return count >= max(_FREEZE_COUNT, _FREEZE_SHARE * len(needed))


def _absent(lines: Mapping[str, Line], environment: Examined, status: Status) -> Iterator[Result]:
    """Report what is listed and not installed. It only warns where an install may have left that out."""
    absent = [name for name in lines if name not in environment.distributions]
    absent = [name for name in absent if is_worth_importing(name) and not absent_row(name)]
    if not absent:
        return
    with_rules = {name for project in PROJECTS for name in project.names}
    is_needed = any(lines[name].provenance is Provenance.PIP for name in set(absent) - with_rules)
    message = f"listed, and not installed: {abridged(absent)}{_CODE_IN_MESSAGE}"
    yield Result(_CHECK, status if is_needed else "warning", message, f"run {environment.install}")


def _import_all(
    modules: Mapping[str, str], environment: Examined, limit: float
) -> tuple[list[FailedImport], list[str]]:
    """Import each project's module. Return the failures, and the projects for which no time was left.

    One process takes them all, and another goes on after each failure.
    """
    waiting, failures = list(modules), []
    deadline = time.monotonic() + _SECONDS_FOR_ALL
    environ = {"MPLBACKEND": "Agg", **environment.environ}
    while waiting and time.monotonic() < deadline:
        with tempfile.TemporaryDirectory(prefix="agent-torch-imports-") as folder:
            command = environment.script("import_modules.py", folder, str(limit))
            outcome = run(command + [modules[name] for name in waiting], environ, deadline - time.monotonic())
        answers = outcome.answers
        del waiting[: answers.get("imported", 0)]
        if not waiting or outcome.status is None:
            break
        has_hung = _TIME_OUT.search(outcome.stderr)
        # An earlier import may be to blame, so the next process starts with this one.
        if "imported" in answers and not has_hung:
            continue
        ending = f"it took more than {limit:g} s" if has_hung else f"it {outcome.failure}"
        error = " ".join(answers["error"].split()) if "error" in answers else ending
        failures.append(FailedImport(waiting.pop(0), error, answers.get("files", ()), answers.get("missing")))
    return failures, waiting


@attrs.frozen
class _Diagnosis:
    """Finds the dependency or the date that would mend a failed import.

    ``pinned`` are the projects whose release the record decides.
    """

    failure: FailedImport
    environment: Examined
    modules: Modules
    pinned: Collection[str]
    upload_days: UploadDays

    def fix(self) -> Fix:
        project, error, _, missing = self.failure
        if missing and not self.modules.owner_of(missing):
            return self._for_a_missing_module(missing)
        if library := _SYSTEM_LIBRARY.search(error):
            return Fix(f"install {library[1]} on this machine, or list a package that does without it")
        named = [quoted or dotted for quoted, dotted in _MODULE_IN_ERROR.findall(error)]
        owners = dict.fromkeys([*map(self.modules.owner_of, named), *self._traceback])
        suspects = [name for name in owners if name and name != project]
        left_open = [name for name in suspects if name not in self.pinned]
        if fix := self._for_a_newer_dependency(left_open):
            return fix
        title = self.environment.with_version
        if left_open:
            advice = f"list a release that suits {title(project)}, or start afresh with an earlier as_of"
            return Fix(f"the record leaves {title(left_open[0])} open: {advice}", is_drift=True)
        if suspects:
            pair = f"{title(project)} and {title(suspects[0])}"
            return Fix(f"{pair} may not go together: list another release of one of them")
        return Fix(f"list another release of {project}, or remove it if the code does not use it")

    def _for_a_missing_module(self, missing: str) -> Fix:
        module, importer = missing.partition(".")[0], self._importer
        if python := first_python_without(module):
            return Fix(f"use a Python before {python}, or list a later release of {importer}")
        if is_optional_in_python(module):
            return Fix(f"use another Python: this one was compiled without its module {module}")
        needed = dict.fromkeys(dependency.name for dependency in self._dependencies)
        absent = [name for name in needed if name not in self.environment.packages]
        provider = provider_of(module)
        if provider and read_dependencies([provider])[0].name not in absent:
            # A freeze leaves setuptools out.
            is_granted = provider.startswith("setuptools")
            return Fix(f'list "{provider}", which {importer} imports', is_drift=is_granted)
        if absent:
            return Fix(f"install what {self.failure.project} needs: {abridged(absent)}", is_drift=True)
        return Fix(f"list the package that has the module {missing}, which {importer} imports")

    def _for_a_newer_dependency(self, suspects: Sequence[str]) -> Fix | None:
        """Blame the first suspect that is newer than the project. Without suspects, only dates can tell."""
        project, importer = self.failure.project, self._importer
        packages, title = self.environment.packages, self.environment.with_version
        direct = (needed.name for needed in self._dependencies if needed.owner in (project, importer))
        candidates = suspects or [name for name in direct if name not in self.pinned]
        if not candidates:
            return None
        dated = self.environment.present([project, *candidates[:_MOST_SUSPECTS]])
        days = self.upload_days([packages[name] for name in dated])
        day = days.get(project, date.max)
        newer = [name for name in candidates if days.get(name, day) > day]
        if not newer:
            return None
        culprit = newer[0] if suspects else max(newer, key=days.__getitem__)
        cause = f"{title(culprit)} ({days[culprit]}) is newer than {title(project)}"
        cap = f"{culprit}<{packages[culprit].version.public}"
        return Fix(f'{cause}: list "{cap}", or make a new environment with as_of {day}', is_drift=True)

    @property
    def _dependencies(self) -> list[Dependency]:
        """All that the project needs outside the stack, of which an install may have left parts out."""
        root, environment = Dependency(self.failure.project), self.environment
        dependencies = installed_dependencies([root], environment.packages, environment.worker)
        return [dependency for dependency in dependencies if not in_stack(dependency.name)]

    @property
    def _traceback(self) -> list[str]:
        """The projects of the traceback, from its end."""
        return list(filter(None, map(self.modules.owner_of_file, reversed(self.failure.files))))

    @property
    def _importer(self) -> str:
        return next(iter(self._traceback), self.failure.project)
