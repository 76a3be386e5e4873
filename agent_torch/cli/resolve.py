"""``agent-torch resolve``."""

from __future__ import annotations

import argparse
import contextlib
import os
from pathlib import Path
from typing import Iterator

from agent_torch.cli.options import (
    add_check_option,
    add_choice_options,
    add_lookup_options,
    add_worker_options,
)
from agent_torch.cli.output import emit, emit_json, report
from agent_torch.cli.subjects import Subject, add_subject_arguments
from agent_torch.index.catalog import Catalog
from agent_torch.model.choice import Choice
from agent_torch.model.credentials import has_secrets, without_added_secrets
from agent_torch.model.errors import CheckError, InputError, InstallError, NoBuildError
from agent_torch.model.files import read_text, write_atomically
from agent_torch.model.settings import Settings
from agent_torch.plan import PLAN_FORMAT, Plan, explanation, pipeline, summary
from agent_torch.record.formats import syntax_of
from agent_torch.worker import worker_for


def configure(parser: argparse.ArgumentParser) -> None:
    add_subject_arguments(parser)
    parser.add_argument(
        "-o", "--output", metavar="OUT", help="write the requirements here, not to standard output"
    )
    add_worker_options(parser)
    add_lookup_options(parser)
    add_choice_options(parser)
    add_check_option(parser)
    add_explain_option(parser)
    parser.add_argument(
        "--steer",
        action="store_true",
        help="as --check, and mark the lines that it adds, so that the next --steer replaces them",
    )
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")


def run(args: argparse.Namespace) -> int:
    subject = Subject(args)
    catalog = Catalog(subject.settings)
    try:
        record, worker, settings = subject.for_worker(worker_for(subject.settings), skip_steering=args.steer)
        with explaining_a_refusal(args):
            plan = pipeline.rewrite(record, worker, settings, catalog)
            if args.check or args.steer:
                plan = _checked(plan, settings, catalog, marks_additions=args.steer)
    except (NoBuildError, CheckError) as error:
        if args.json:
            emit_json({"format": PLAN_FORMAT, "error": error.to_json()})
        raise
    # Writing it can fail, and then no summary should promise a result.
    _ = plan.text
    explain(args, plan.choice)
    report("\n".join(summary(plan)))
    to_file = args.output not in (None, "-")
    if to_file:
        _save(Path(args.output), plan)
    if args.json:
        emit_json(plan.to_json())
    elif not to_file:
        emit(_public_text(plan), verbatim=True)
    return 0


def _checked(plan: Plan, settings: Settings, catalog: Catalog, *, marks_additions: bool) -> Plan:
    from agent_torch.environment.uv import UvError
    from agent_torch.lock.check import Check, steered

    if settings.offline:
        raise InputError(
            "--check and --steer ask the installer's indexes, so not offline", "drop one of the two"
        )
    try:
        with Check(catalog) as check:
            settled = check.lock(plan, settings).plan
    except UvError as fault:
        raise InstallError(f"the list cannot be checked: {fault.message}", "try again later") from None
    return steered(plan, settled) if marks_additions else settled


def _public_text(plan: Plan) -> str:
    """The requirements without the settings' secrets, for a stream: any may end in a terminal or a log."""
    record = "\n".join(f"{line.text} {line.code}" for line in plan.document.flattened())
    text = without_added_secrets(plan.text, record)
    if text != plan.text:
        report(
            "note: the index's credentials are left out of these requirements\n"
            "hint: write them to a private file with -o FILE, or give the installer the password in netrc"
        )
    return text


def _save(path: Path, plan: Plan) -> None:
    if _is_another_format(path):
        raise InputError(
            f"{path} is not pip requirements, so it is not overwritten", "choose another path for -o"
        )
    try:
        if path.exists() and not path.is_file():
            # /dev/stdout or a pipe cannot be replaced.
            path.write_bytes(_public_text(plan).encode(errors="replace"))
            return
        data = plan.text.encode(errors="replace")
        write_atomically(Path(os.path.realpath(path)), data, private=has_secrets(plan.text))
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}", "choose another path for -o") from None


def _is_another_format(path: Path) -> bool:
    try:
        return os.path.isfile(path) and syntax_of(read_text(path)) is not None
    except InputError:
        return False


def add_explain_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--explain", action="store_true", help="show each build that lost, and why")


@contextlib.contextmanager
def explaining_a_refusal(args: argparse.Namespace) -> Iterator[None]:
    try:
        yield
    except NoBuildError as refusal:
        explain(args, refusal)
        raise


def explain(args: argparse.Namespace, outcome: Choice | NoBuildError | None) -> None:
    rejected = outcome.rejected if outcome else ()
    if args.explain and rejected:
        report("\n".join(explanation(rejected)))
