"""The ``agent-torch`` command. Each subcommand is a module with ``configure(parser)`` and ``run(args)``."""

from __future__ import annotations

import argparse
import gc
import importlib
import os
import sys
from typing import Sequence

from agent_torch import __version__
from agent_torch.cli.output import report
from agent_torch.model.errors import AgentTorchError

COMMANDS = {
    "resolve": "rewrite a requirements file to the wheels that run on a worker",
    "detect": "describe this machine as a worker",
    "install": "resolve, then install into an environment",
    "xla": "add the XLA runtime that fits an installed torch",
    "doctor": "check that an environment works on this machine",
    "status": "tell whether the plugin is active in the ClearML agent",
    "matrix": "show which workers of a fleet can replay a requirements file",
    "mirror": "download what a fleet needs into a static index",
    "table": "show or refresh the static wheel table",
}
_INTERRUPTED = 130
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def main(argv: Sequence[str] | None = None) -> int:
    """Without ``argv``, the process is ours."""
    if argv is not None:
        return _run(argv)
    # Start-up makes many objects and no garbage. Searching them, then and again at exit, is 7% of a run.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    status = _run(sys.argv[1:])
    gc.freeze()
    return status


def _run(arguments: Sequence[str]) -> int:
    args = build_parser(arguments[:1]).parse_args(arguments)
    try:
        return int(args.run(args))
    except AgentTorchError as error:
        report(f"error: {error}")
        return error.exit_status
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def build_parser(wanted: Sequence[str]) -> argparse.ArgumentParser:
    """Only the wanted commands are imported: start-up is most of a run."""
    parser = argparse.ArgumentParser(
        prog="agent-torch",
        description="Rewrite torch requirements to the wheels that run on this worker.",
        epilog="exit status: 0 done; 1 nothing runs here, or a check failed; 2 bad input or settings; "
        "3 a download or the installer failed",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"agent-torch {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        command = commands.add_parser(name, help=summary, description=description, allow_abbrev=False)
        if name in wanted:
            module = importlib.import_module(f"agent_torch.cli.{name}")
            module.configure(command)
            command.set_defaults(run=module.run)
    return parser
