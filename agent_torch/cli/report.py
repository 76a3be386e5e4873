"""``agent-torch report``: detect, install and check in a scratch environment, and tell what happened."""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Iterator, Sequence, TextIO

import attrs

from agent_torch import __version__
from agent_torch.cli.anonymous import anonymous
from agent_torch.cli.doctor import examination, result_text
from agent_torch.cli.options import add_lookup_options, settings_from
from agent_torch.cli.output import emit, report
from agent_torch.doctor import Result
from agent_torch.environment import programs
from agent_torch.environment.installer import installer_for
from agent_torch.environment.interpreter import python_in_venv
from agent_torch.install.steps import Install
from agent_torch.model.errors import BUG_STATUS, CheckError, InputError, InstallError, foreseen, unexpected
from agent_torch.model.findings import Level
from agent_torch.model.line import Document
from agent_torch.model.settings import Settings
from agent_torch.model.worker import Worker
from agent_torch.net.trust import pip_settings
from agent_torch.plan import Plan
from agent_torch.record.formats import read_document
from agent_torch.worker import worker_for

_VENV_SECONDS = 300.0
_LINES_QUOTED = 12


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "requirements",
        metavar="REQUIREMENT",
        nargs="*",
        default=["torch"],
        help="what to install, such as torch==2.8.0 torchvision (default: torch)",
    )
    parser.add_argument("--python", metavar="PATH", help="the interpreter to try it with (default: this one)")
    add_lookup_options(parser)


def run(args: argparse.Namespace) -> int:
    document, settings = _document(args.requirements), settings_from(args)
    # The doctor runs anyway, and a warning is part of the report.
    trial = _Trial(attrs.evolve(settings, verify=False, strict=False, fail_on=()))
    status = trial.run(document, args.python or sys.executable)

    pip = pip_settings(os.environ, sys.prefix).values()
    known = list(map(str, (*attrs.astuple(settings), *pip, *os.environ.values())))
    asked = f"asked for: {' '.join(args.requirements)}\n"
    changed = f"settings:  {', '.join(settings.sources) or 'the defaults'}\n"
    body = anonymous("".join([asked, changed, *map(result_text, trial.results)]), known)
    report("\nThis is the report. Read it before you paste it anywhere.\n")
    emit(f"agent-torch {__version__} report: {'failed' if status else 'ok'}\n{body}")
    return status


def _document(requirements: Sequence[str]) -> Document:
    for word in requirements:
        if word.endswith((".txt", ".toml", ".lock", ".yml", ".yaml")):
            raise InputError(f"{word} is a file, not a requirement", "name packages, such as torch==2.8.0")
    return read_document("\n".join(requirements), "arguments")


class _Trial:
    """The steps. Each adds to ``results``, and the first that fails is the last."""

    def __init__(self, settings: Settings) -> None:
        self.results: list[Result] = []
        self._settings = settings
        self._step = "worker"
        self._log = _Tee(sys.stderr)

    def run(self, document: Document, python: str) -> int:
        """Take the steps, and return the exit status."""
        try:
            worker = self._detect(python)
            with self._environment(python) as scratch_python:
                self._install(document, worker, scratch_python)
                self._step = "doctor"
                report("checking it")
                self.results.extend(examination(scratch_python, worker, self._settings))
        except Exception as error:  # noqa: BLE001 (a bug of ours is what the report is for)
            known = foreseen(error)
            quoted = self._log.last_lines() if isinstance(known, InstallError) else []
            message = "\n".join([*quoted, str(known or unexpected(error))])
            self.results.append(Result(self._step, "failed", message))
            return known.exit_status if known else BUG_STATUS
        return CheckError.exit_status if any(result.status == "failed" for result in self.results) else 0

    def _detect(self, python: str) -> Worker:
        worker = worker_for(self._settings, python)
        source = worker.sources.get("accelerator")
        how = "described, not detected" if self._settings.worker else f"accelerator: {source}"
        self.results.append(Result("worker", "ok", f"{worker}\n{how}"))
        return worker

    @contextlib.contextmanager
    def _environment(self, python: str) -> Iterator[str]:
        """Make a scratch venv: beside the store, for links, and not in a /tmp that may be memory."""
        self._step, cache = "venv", self._settings.cache_dir
        try:
            os.makedirs(cache, exist_ok=True)
            folder = Path(tempfile.mkdtemp(prefix="report-", dir=cache))
        except OSError as error:
            raise InputError(f"cannot write in {cache}: {error.strerror}", "set cache_dir") from None
        try:
            self._create(python, folder)
            yield python_in_venv(folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _create(self, python: str, folder: Path) -> None:
        command = [python, "-m", "venv", "--clear", str(folder)]
        # pip comes first, as its configuration may name the only index that this machine reaches.
        if programs.run(command, None, _VENV_SECONDS).status == 0:
            return
        outcome = programs.run([*command, "--without-pip"], None, _VENV_SECONDS)
        if outcome.status != 0:
            raise InstallError(f"`{python} -m venv` {outcome.failure}", "name another with --python")
        self.results.append(Result("venv", "ok", "this Python cannot give a venv its pip, so uv installs"))

    def _install(self, document: Document, worker: Worker, python: str) -> None:
        self._step, installer = "choice", installer_for(python)
        with Install(installer, worker, self._settings, report) as install:
            lock = install.lock(document)
            self._add_plan(lock.plan, Plan(worker=worker))
            self._step = "install"
            with contextlib.redirect_stderr(self._log):
                self._add_plan(install.apply(lock), lock.plan)
        self.results.append(Result("install", "ok", f"with {installer.name}'s settings"))

    def _add_plan(self, plan: Plan, earlier: Plan) -> None:
        if plan.choice and _stack(plan) != _stack(earlier):
            self.results.append(Result("choice", "ok", f"{plan.choice.backend or 'own'}: {_stack(plan)}"))
            report(f"installing {_stack(plan)} into a scratch environment")
        for finding in plan.findings:
            if finding not in earlier.findings:
                message = f"{finding.message} [{finding.code}]"
                self.results.append(
                    Result(self._step, "warning" if finding.level is Level.WARNING else "ok", message)
                )


def _stack(plan: Plan) -> str:
    return ", ".join(map(str, plan.candidates))


class _Tee(io.StringIO):
    """Passes text on, and keeps it."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self._stream = stream

    def write(self, text: str) -> int:
        super().write(text)
        return self._stream.write(text)

    def flush(self) -> None:
        self._stream.flush()

    def last_lines(self) -> list[str]:
        lines = [line.rstrip() for line in self.getvalue().splitlines() if line.strip()]
        return [f"| {line}" for line in lines[-_LINES_QUOTED:]]
