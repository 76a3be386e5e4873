"""The check that imports a record's packages, in a process of its own and with a time limit."""

from __future__ import annotations

import tempfile
import time
from pathlib import Path
from typing import Collection, Iterator, Mapping, NamedTuple, Sequence

from agent_torch.doctor.examined import Examined, Result, Status, examine
from agent_torch.doctor.import_fixes import FailedImport, Fixer, UploadDays
from agent_torch.doctor.modules import Modules
from agent_torch.environment.damage import installer_of
from agent_torch.environment.programs import Completed, run
from agent_torch.facts.import_errors import excuse_for
from agent_torch.facts.mending import absent_row
from agent_torch.facts.stack import PROJECTS, XLA, is_torchs_library, library_kind
from agent_torch.model.credentials import excerpt
from agent_torch.model.findings import Code, abridged
from agent_torch.model.line import Line, Provenance
from agent_torch.model.requires import applies, read_dependencies
from agent_torch.model.worker import Worker

CODE_IN_MESSAGE = f" [{Code.IMPORT_FAILED}]"
_CHECK = "imports"
_SCRIPT = Path(__file__).parent / "scripts" / "import_modules.py"
# A first import from a slow disk can take more than a minute.
_SECONDS_FOR_ONE = 180.0
_SECONDS_FOR_ALL = 600.0
_MAX_ERROR_LENGTH = 400
# The other checks import torch and XLA, each with the device that it claims. The rest are installers.
_LEFT_OUT = ("torch", "torch-tpu", *XLA.names, "pip", "setuptools", "wheel")
# A list is a freeze if it has this many of its packages' dependencies, and this share of them.
_FREEZE_COUNT, _FREEZE_SHARE = 10, 0.9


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
    lines = [line for line in lines if line.name and line.installs]
    lines = [line for line in lines if applies(line.marker, worker) is not False]
    listed = list(dict.fromkeys(line.name or "" for line in lines)) or _asked_for(environment)
    # Nothing tells whether any code imports a package of a freeze.
    is_freeze = _is_freeze(listed, environment)
    yield from _absent(lines, environment, is_freeze=is_freeze)

    modules = Modules(environment.distributions)
    present = [name for name in listed if name in environment.distributions and _is_imported(name)]
    main_modules = {name: module for name in present if (module := modules.main_of(name))}
    trial = _import_all(main_modules, environment, time_limit)
    fixer = Fixer(
        environment, modules, {line.name or "" for line in lines if line.pin or line.url}, upload_days
    )
    for failure in trial.failures:
        yield _result(failure, fixer, is_listed=bool(lines), is_freeze=is_freeze)
    if trial.untried:
        message = f"no time was left to import {abridged(trial.untried)}"
        yield Result(_CHECK, "warning", message, "run the doctor again, with the files in the system's cache")
    not_sound = {*trial.untried, *(failure.project for failure in trial.failures)}
    if sound := [name for name in main_modules if name not in not_sound]:
        yield Result(_CHECK, "ok", f"imported {abridged(sound)}")


def _asked_for(environment: Examined) -> list[str]:
    """List the environment's own packages that no other needs, and those that pip marks as asked for."""
    needed = _dependencies_of(environment.distributions, environment)
    asked = []
    for name, distribution in environment.distributions.items():
        # uv marks every package that a lock has.
        is_marked = installer_of(distribution.info) == "pip" and (distribution.info / "REQUESTED").exists()
        if not distribution.installed.inherited and (is_marked or name not in needed):
            asked.append(name)
    return asked


def _dependencies_of(names: Collection[str], environment: Examined) -> set[str]:
    packages = [package for name, package in environment.packages.items() if name in names]
    dependencies = (dependency for package in packages for dependency in read_dependencies(package.requires))
    return {dependency.name for dependency in dependencies if dependency.applies_to(environment.worker)}


def _is_freeze(listed: Collection[str], environment: Examined) -> bool:
    needed = [name for name in _dependencies_of(listed, environment) if not is_torchs_library(name)]
    count = sum(name in listed for name in needed)
    return count >= max(_FREEZE_COUNT, _FREEZE_SHARE * len(needed))


def _is_imported(name: str) -> bool:
    return name not in _LEFT_OUT and not is_torchs_library(name)


def _absent(lines: Sequence[Line], environment: Examined, *, is_freeze: bool) -> Iterator[Result]:
    """Report what is listed and not installed. It only warns where an install may have left that out."""
    lines = [line for line in lines if line.name not in environment.distributions]
    lines = [line for line in lines if _is_imported(line.name or "") and not absent_row(line.name or "")]
    lines = [line for line in lines if not library_kind(line.name)]
    if not lines:
        return
    with_rules = {name for project in PROJECTS for name in project.names}
    is_needed = any(line.provenance is Provenance.PIP and line.name not in with_rules for line in lines)
    status: Status = "failed" if is_needed and not is_freeze else "warning"
    message = f"listed, and not installed: {abridged([line.name or '' for line in lines])}{CODE_IN_MESSAGE}"
    yield Result(_CHECK, status, message, f"run {environment.command('install FILE')}")


def _import_all(modules: Mapping[str, str], environment: Examined, limit: float) -> _Trial:
    """Import each project's module. One process takes them all, and another goes on after each failure."""
    waiting, failures = list(modules), []
    deadline = time.monotonic() + _SECONDS_FOR_ALL
    environ = {"MPLBACKEND": "Agg", **environment.environ}
    while waiting and time.monotonic() < deadline:
        with tempfile.TemporaryDirectory(prefix="agent-torch-imports-") as folder:
            command = [environment.interpreter.executable, str(_SCRIPT), folder, str(limit)]
            outcome = run(
                [*command, *map(modules.__getitem__, waiting)], environ, deadline - time.monotonic()
            )
        imported = outcome.answers.get("imported", 0)
        del waiting[:imported]
        if not waiting or outcome.status is None:
            break
        has_hung = "Timeout (" in outcome.stderr
        # An earlier import may be to blame, so the next process starts with this one.
        if has_hung or not imported:
            failures.append(_failure(waiting.pop(0), outcome, limit if has_hung else None))
    return _Trial(failures, waiting)


def _failure(project: str, outcome: Completed, waited: float | None) -> FailedImport:
    answers = outcome.answers
    if "error" in answers:
        return FailedImport(project, " ".join(answers["error"].split()), answers["files"], answers["missing"])
    return FailedImport(project, f"it took more than {waited:g} s" if waited else f"it {outcome.failure}")


def _result(failure: FailedImport, fixer: Fixer, *, is_listed: bool, is_freeze: bool) -> Result:
    """Fail where the package has imported for the record's author, as far as anything tells."""
    version = fixer.environment.distributions[failure.project].installed.version
    error = excerpt(failure.error, _MAX_ERROR_LENGTH)
    message = f"{failure.project} {version} does not import: {error}{CODE_IN_MESSAGE}"
    if dependency := excuse_for(failure.error):
        return Result(
            _CHECK, "warning", message, f"it needs {dependency}; if no code imports it, nothing is lost"
        )
    fix = fixer.fix_for(failure)
    has_failed = is_listed and (fix.is_drift or not is_freeze)
    return Result(_CHECK, "failed" if has_failed else "warning", message, fix.text)
