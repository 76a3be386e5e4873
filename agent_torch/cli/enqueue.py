"""``agent-torch enqueue``."""

from __future__ import annotations

import argparse

from agent_torch.cli.options import add_check_option, add_fleet_option, add_lookup_options, setting_flags
from agent_torch.cli.output import emit, emit_json, report
from agent_torch.fleet.deployment import Deployment
from agent_torch.fleet.matrix import MATRIX_FORMAT
from agent_torch.fleet.members import SERVER
from agent_torch.fleet.placement import enqueue
from agent_torch.model.errors import NoBuildError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("task", metavar="TASK", help="a task's ID, or the address of its page")
    parser.add_argument("--queue", metavar="A,B", required=True, help="the queues, in order of preference")
    add_fleet_option(parser, default=SERVER)
    add_lookup_options(parser)
    add_check_option(parser, default=True)
    parser.add_argument("--json", action="store_true", help="print the queue and the matrix as JSON")


def run(args: argparse.Namespace) -> int:
    deployment = Deployment(args.config, setting_flags(args))
    try:
        placement = enqueue(deployment, args.task, args.queue, args.fleet, check=args.check)
    except NoBuildError as error:
        if args.json:
            emit_json({"format": MATRIX_FORMAT, "error": error.to_json()})
        raise
    report(placement)
    if args.json:
        emit_json(placement.to_json())
    else:
        emit(f"{placement.queue}\n")
    return 0
