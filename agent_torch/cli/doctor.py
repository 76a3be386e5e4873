"""``agent-torch doctor``"""

from __future__ import annotations

import argparse
import functools
import itertools
import os
import sys
from typing import Iterator, Sequence

import attrs

from agent_torch.cli.options import add_config_option, settings_from
from agent_torch.cli.output import emit, emit_json
from agent_torch.cli.subjects import read_requirements
from agent_torch.doctor import Result, examine, import_checks, running_checks, static_checks
from agent_torch.lock.check import upload_days
from agent_torch.model.errors import DriverError
from agent_torch.model.line import Line
from agent_torch.model.settings import Settings
from agent_torch.model.worker import Worker
from agent_torch.worker import worker_for

REPORT_FORMAT = 1


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", nargs="?", help="a record, whose packages must import")
    parser.add_argument("--python", metavar="PATH", help="the interpreter to check (default: this one)")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    add_config_option(parser)


def run(args: argparse.Namespace) -> int:
    settings, python = settings_from(args), args.python or sys.executable
    worker, about_worker = _worker(settings, python)
    lines = read_requirements(args.file).for_worker(worker).flattened() if args.file else []
    findings = []
    for finding in itertools.chain([about_worker], examination(python, worker, settings, lines)):
        findings.append(finding)
        if not args.json:
            emit(result_text(finding))
    ok = all(finding.status != "failed" for finding in findings)
    if args.json:
        listed = [attrs.asdict(finding) for finding in findings]
        emit_json({"format": REPORT_FORMAT, "ok": ok, "worker": worker.to_json(), "findings": listed})
    return 0 if ok else 1


def _worker(settings: Settings, python: str) -> tuple[Worker, Result]:
    try:
        worker = worker_for(settings, python)
    except DriverError as error:
        broken = Result("worker", "failed", error.message, error.hints[0])
        return worker_for(settings, python, cpu_only=True), broken
    return worker, Result("worker", "ok", str(worker))


def examination(
    python: str, worker: Worker, settings: Settings, lines: Sequence[Line] = ()
) -> Iterator[Result]:
    """Run all checks. It is lazy, so that the quick ones show while torch is starting."""
    environment = examine(python, worker, settings, os.environ)
    yield from static_checks(environment)
    yield from running_checks(environment)
    yield from import_checks(environment, lines, functools.partial(upload_days, worker, settings))


def result_text(finding: Result) -> str:
    message = finding.message.replace("\n", f"\n{'':21}")
    fix = f"{'':21}fix: {finding.fix}\n" if finding.fix else ""
    return f"{finding.status:<8} {finding.check:<11} {message}\n{fix}"
