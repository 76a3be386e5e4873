"""``agent-torch matrix``."""

from __future__ import annotations

import argparse

from agent_torch.cli.options import (
    add_check_option,
    add_choice_options,
    add_fleet_option,
    add_lookup_options,
    settings_from,
)
from agent_torch.cli.output import emit, emit_json
from agent_torch.cli.resolve import add_requirements_arguments, requirements_from
from agent_torch.fleet.matrix import build_matrix, matrix_text
from agent_torch.fleet.members import load_fleet


def configure(parser: argparse.ArgumentParser) -> None:
    add_requirements_arguments(parser)
    add_fleet_option(parser)
    add_lookup_options(parser)
    add_choice_options(parser)
    add_check_option(parser)
    parser.add_argument("--json", action="store_true", help="print the matrix as JSON")


def run(args: argparse.Namespace) -> int:
    settings, fleet = settings_from(args), load_fleet(args.fleet)
    matrix = build_matrix(requirements_from(args), fleet, settings, check=args.check)
    if args.json:
        emit_json(matrix.to_json())
    else:
        emit(matrix_text(matrix))
    return 0 if matrix.runs_everywhere else 1
