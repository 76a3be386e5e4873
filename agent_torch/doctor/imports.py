"""The check that imports a record's packages in a process of its own, and names the fix for a failure."""

from __future__ import annotations

import re
import tempfile
import time
from datetime import date
from pathlib import Path
from typing import Callable, Collection, Iterator, Mapping, NamedTuple, Sequence

import attrs

from agent_torch.doctor.examined import Examined, Result, Status, examine
from agent_torch.doctor.modules import Modules
from agent_torch.environment.damage import installer_of
from agent_torch.environment.programs import Completed, run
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
from agent_torch.model.worker import Worker
from agent_torch.record.requirements import project_of

CODE_IN_MESSAGE = f" [{Code.IMPORT_FAILED}]"
_CHECK = "imports"
_SCRIPT = Path(__file__).parent / "scripts" / "import_modules.py"
# A first import from a slow disk can take more than a minute.
_SECONDS_FOR_ONE = 180.0
_SECONDS_FOR_ALL = 600.0
_MAX_ERROR_LENGTH = 400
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
    files: Sequence[str] = ()
    missing: str = ""


class _Trial(NamedTuple):
    """What became of the imports. ``untried`` are the projects for which no time was left."""

    failures: Sequence[FailedImport]
    untried: Sequence[str]


def import_checks(
    python: str,
    worker: Worker,
    environ: Mapping[str, str],
    lines: Sequence[Line],
    upload_days: UploadDays,
    time_limit: float = _SECONDS_FOR_ONE,
) -> Iterator[Result]:
    """Import what the lines list. Without any, import what was asked for there, and only warn."""
    environment = examine(python, worker, environ)
    lines = [line for line in lines if line.installs and applies(line.marker, worker) is not False]
    projects = [(name, line) for line in lines if (name := project_of(line))]
    listed = list(dict(projects)) or _asked_for(environment)
    # Nothing tells whether any code imports a package of a freeze.
    is_freeze = _is_freeze(listed, environment)
    yield from _absent(dict(projects), environment, is_freeze=is_freeze)

    modules = Modules(environment.distributions)
    present = [name for name in listed if name in environment.distributions and is_worth_importing(name)]
    main_modules = {name: module for name in present if (module := modules.main_of(name))}
    trial = _import_all(main_modules, environment, time_limit)
    pinned = {name for name, line in projects if line.pin or line.url}
    fixer = Fixer(environment, modules, pinned, upload_days)
    for failure in trial.failures:
        yield _result(failure, fixer, is_listed=bool(projects), is_freeze=is_freeze)
    if trial.untried:
        message = f"no time was left to import {abridged(trial.untried)}"
        yield Result(_CHECK, "warning", message, "run the doctor again, with the files in the system's cache")
    not_sound = {*trial.untried, *(failure.project for failure in trial.failures)}
    if sound := [name for name in main_modules if name not in not_sound]:
        yield Result(_CHECK, "ok", f"imported {abridged(sound)}")


def _asked_for(environment: Examined) -> list[str]:
    """List the environment's own packages that no other needs, and those that pip marks as asked for."""
    needed = _dependencies_of(environment.distributions, environment)
    own = {name: found for name, found in environment.distributions.items() if not found.installed.inherited}
    return [name for name, found in own.items() if name not in needed or _is_requested(found.info)]


def _is_requested(dist_info: Path) -> bool:
    # uv marks every package that a lock has.
    return installer_of(dist_info) == "pip" and (dist_info / "REQUESTED").exists()


def _dependencies_of(names: Collection[str], environment: Examined) -> set[str]:
    packages = [package for name, package in environment.packages.items() if name in names]
    dependencies = (dependency for package in packages for dependency in read_dependencies(package.requires))
    return {dependency.name for dependency in dependencies if dependency.applies_to(environment.worker)}


def _is_freeze(listed: Collection[str], environment: Examined) -> bool:
    needed = [name for name in _dependencies_of(listed, environment) if not is_torchs_library(name)]
    count = sum(name in listed for name in needed)
    return count >= max(_FREEZE_COUNT, _FREEZE_SHARE * len(needed))


def _absent(lines: Mapping[str, Line], environment: Examined, *, is_freeze: bool) -> Iterator[Result]:
    """Report what is listed and not installed. It only warns where an install may have left that out."""
    absent = [name for name in lines if name not in environment.distributions]
    absent = [name for name in absent if is_worth_importing(name) and not absent_row(name)]
    if not absent:
        return
    with_rules = {name for project in PROJECTS for name in project.names}
    is_needed = any(lines[name].provenance is Provenance.PIP for name in set(absent) - with_rules)
    status: Status = "failed" if is_needed and not is_freeze else "warning"
    message = f"listed, and not installed: {abridged(absent)}{CODE_IN_MESSAGE}"
    yield Result(_CHECK, status, message, f"run {environment.command('install FILE')}")


def _import_all(modules: Mapping[str, str], environment: Examined, limit: float) -> _Trial:
    """Import each project's module. One process takes them all, and another goes on after each failure."""
    waiting, failures = list(modules), []
    deadline = time.monotonic() + _SECONDS_FOR_ALL
    environ = {"MPLBACKEND": "Agg", **environment.environ}
    while waiting and time.monotonic() < deadline:
        with tempfile.TemporaryDirectory(prefix="agent-torch-imports-") as folder:
            command = [environment.interpreter.executable, str(_SCRIPT), folder, str(limit)]
            command += [modules[project] for project in waiting]
            outcome = run(command, environ, deadline - time.monotonic())
        imported = outcome.answers.get("imported", 0)
        del waiting[:imported]
        if not waiting or outcome.status is None:
            break
        has_hung = _TIME_OUT.search(outcome.stderr)
        # An earlier import may be to blame, so the next process starts with this one.
        if has_hung or not imported:
            failures.append(_failure(waiting.pop(0), outcome, limit if has_hung else None))
    return _Trial(failures, waiting)


def _failure(project: str, outcome: Completed, waited: float | None) -> FailedImport:
    answers = outcome.answers
    if "error" in answers:
        error = " ".join(answers["error"].split())
        return FailedImport(project, error, answers["files"], answers["missing"] or "")
    return FailedImport(project, f"it took more than {waited:g} s" if waited else f"it {outcome.failure}")


def _result(failure: FailedImport, fixer: Fixer, *, is_listed: bool, is_freeze: bool) -> Result:
    """Fail where the package has imported for the record's author, as far as anything tells."""
    version = fixer.environment.distributions[failure.project].installed.version
    error = excerpt(failure.error, _MAX_ERROR_LENGTH)
    message = f"{failure.project} {version} does not import: {error}{CODE_IN_MESSAGE}"
    if lacking := excuse_for(failure.error):
        return Result(
            _CHECK, "warning", message, f"it needs {lacking}; if no code imports it, nothing is lost"
        )
    fix = fixer.fix_for(failure)
    has_imported_before = fix.is_drift or not is_freeze
    return Result(_CHECK, "failed" if is_listed and has_imported_before else "warning", message, fix.text)


class Fix(NamedTuple):
    """``is_drift``: whether the cause is a package that the record leaves open, or takes for granted."""

    text: str
    is_drift: bool = False


@attrs.frozen
class Fixer:
    """Finds the dependency or the date that would mend a failed import.

    ``pinned`` are the projects whose release the record decides.
    """

    environment: Examined
    modules: Modules
    pinned: Collection[str]
    upload_days: UploadDays

    def fix_for(self, failure: FailedImport) -> Fix:
        dependencies = installed_dependencies(
            [Dependency(failure.project)], self.environment.packages, self.environment.worker
        )
        if failure.missing and not self.modules.owner_of(failure.missing):
            return self._for_a_missing_module(failure, dependencies)
        if library := _SYSTEM_LIBRARY.search(failure.error):
            return Fix(f"install {library[1]} on this machine, or list a package that does without it")
        suspects = self._suspects(failure)
        if fix := self._for_drift(failure, suspects, dependencies):
            return fix
        if suspects:
            pair = f"{self._named(failure.project)} and {self._named(suspects[0])}"
            return Fix(f"{pair} may not go together: list another release of one of them")
        return Fix(f"list another release of {failure.project}, or remove it if the code does not use it")

    def _for_a_missing_module(self, failure: FailedImport, dependencies: Sequence[Dependency]) -> Fix:
        module, importer = failure.missing.partition(".")[0], self._importer(failure)
        if python := first_python_without(module):
            return Fix(f"use a Python before {python}, or list a later release of {importer}")
        if is_optional_in_python(module):
            return Fix(f"use another Python: this one was compiled without its module {module}")
        # An install leaves out the parts of the stack that this worker's build of torch does without.
        needed = dict.fromkeys(
            dependency.name for dependency in dependencies if not in_stack(dependency.name)
        )
        absent = [name for name in needed if name not in self.environment.distributions]
        provider = provider_of(module)
        if provider and read_dependencies([provider])[0].name not in absent:
            # A freeze leaves setuptools out.
            is_granted = provider.startswith("setuptools")
            return Fix(f'list "{provider}", which {importer} imports', is_drift=is_granted)
        if absent:
            return Fix(f"install what {failure.project} needs: {abridged(absent)}", is_drift=True)
        return Fix(f"list the package that has the module {failure.missing}, which {importer} imports")

    def _suspects(self, failure: FailedImport) -> list[str]:
        """List the other projects that the error names, and then those of its traceback from the end."""
        named = [quoted or dotted for quoted, dotted in _MODULE_IN_ERROR.findall(failure.error)]
        owners = [*map(self.modules.owner_of, named), *self._traceback(failure)]
        return [name for name in dict.fromkeys(owners) if name and name != failure.project]

    def _for_drift(
        self, failure: FailedImport, suspects: Sequence[str], dependencies: Sequence[Dependency]
    ) -> Fix | None:
        """Blame an open dependency. Where the error points at none, only the dates can tell which."""
        project = failure.project
        pointed_at = [name for name in suspects if name not in self.pinned]
        candidates = pointed_at or self._open_dependencies(failure, dependencies)
        days = self._days_of(project, *candidates[:_MOST_SUSPECTS]) if candidates else {}
        day = days.get(project, date.max)
        if newer := [name for name in candidates if days.get(name, day) > day]:
            culprit = newer[0] if pointed_at else max(newer, key=days.__getitem__)
            release = self.environment.packages[culprit].version.public
            text = (
                f"{self._named(culprit)} ({days[culprit]}) is newer than {self._named(project)}: "
                f'list "{culprit}<{release}", or make a new environment with as_of {day}'
            )
            return Fix(text, is_drift=True)
        if not pointed_at:
            return None
        text = (
            f"the record leaves {self._named(pointed_at[0])} open: "
            f"list a release that suits {self._named(project)}, or start afresh with an earlier as_of"
        )
        return Fix(text, is_drift=True)

    def _open_dependencies(self, failure: FailedImport, dependencies: Sequence[Dependency]) -> list[str]:
        """List what the project and the importer need directly, and the record does not pin."""
        owners = (failure.project, self._importer(failure))
        needed = [dependency.name for dependency in dependencies if dependency.owner in owners]
        return [name for name in needed if name not in self.pinned and not in_stack(name)]

    def _days_of(self, *projects: str) -> Mapping[str, date]:
        packages = self.environment.packages
        return self.upload_days([packages[name] for name in projects if name in packages])

    def _traceback(self, failure: FailedImport) -> list[str]:
        return list(filter(None, map(self.modules.owner_of_file, reversed(failure.files))))

    def _importer(self, failure: FailedImport) -> str:
        """The project in which the traceback ends."""
        return next(iter(self._traceback(failure)), failure.project)

    def _named(self, project: str) -> str:
        return f"{project} {self.environment.distributions[project].installed.version}"
