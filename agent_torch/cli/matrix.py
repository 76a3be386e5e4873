"""``agent-torch matrix``."""

from __future__ import annotations

import argparse

from agent_torch.cli.options import (
    add_check_option,
    add_choice_options,
    add_fleet_option,
    add_lookup_options,
)
from agent_torch.cli.output import emit, emit_json
from agent_torch.cli.subjects import Subject, add_subject_arguments, read_requirements
from agent_torch.fleet.matrix import build_matrix
from agent_torch.fleet.matrix_text import matrix_text
from agent_torch.fleet.members import SERVER, Fleet


def configure(parser: argparse.ArgumentParser) -> None:
    add_subject_arguments(parser, many_tasks=True)
    add_fleet_option(parser, default=SERVER)
    add_lookup_options(parser)
    add_choice_options(parser)
    add_check_option(parser, default=True)
    parser.add_argument("--json", action="store_true", help="print the matrix as JSON")


def run(args: argparse.Namespace) -> int:
    subject = Subject(args)
    fleet = subject.fleet()
    if subject.has_many_tasks:
        return _audit(subject, fleet, args)
    if subject.has_tasks:
        matrix = subject.deployment.matrix(subject.tasks()[0], fleet, check=args.check)
    else:
        matrix = build_matrix(read_requirements(args.file), fleet, subject.settings, check=args.check)
    if args.json:
        emit_json(matrix.to_json())
    else:
        emit(matrix_text(matrix))
    return 0 if matrix.runs_everywhere else 1


def _audit(subject: Subject, fleet: Fleet, args: argparse.Namespace) -> int:
    from agent_torch.fleet.audit import audit, audit_text

    result = audit(subject.deployment, subject.tasks(), fleet, check=args.check)
    if args.json:
        emit_json(result.to_json())
    else:
        emit(audit_text(result))
    return 0 if result.runs_everywhere else 1
