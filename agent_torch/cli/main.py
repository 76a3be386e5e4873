"""The ``agent-torch`` command. Each subcommand is a module with ``configure(parser)`` and ``run(args)``."""

from __future__ import annotations

import argparse
import gc
import importlib
import os
import signal
import sys
from typing import NoReturn, Sequence

from agent_torch import __version__
from agent_torch.cli.output import report
from agent_torch.model.credentials import hide_credentials, printable
from agent_torch.model.errors import BUG_STATUS, InputError, foreseen, unexpected

COMMANDS = {
    "resolve": "rewrite a requirements file to the wheels that run on a worker",
    "detect": "describe this machine as a worker",
    "install": "resolve, then install into an environment",
    "xla": "add the XLA runtime that fits an installed torch",
    "doctor": "check that an environment works on this machine",
    "report": "try an install on this machine, and print a report to paste into a bug",
    "status": "tell whether the plugin is active in the ClearML agent",
    "matrix": "show which workers and queues can run a requirements file or a task",
    "enqueue": "put a task in the first of several queues that can run it",
    "mirror": "download what a fleet needs into a static index",
    "table": "show or refresh the static wheel table",
}
# As shells report a program that a signal has ended.
_SIGNALLED = 128
_BROKEN_PIPE = 141
_STOPPING_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. Without ``argv``, the process is ours to set up."""
    if argv is not None:
        return _run(argv)
    # Start-up makes many objects and no garbage. Searching them, then and again at exit, is 7% of a run.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    for number in _STOPPING_SIGNALS:
        # nohup has the command ignore SIGHUP.
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _unwind)
    status = _run(sys.argv[1:])
    gc.freeze()
    return status


def _unwind(number: int, _: object) -> None:
    """Leave as on Ctrl-C, so that children stop and private files go. Further signals are ignored."""
    for other in _STOPPING_SIGNALS:
        signal.signal(other, signal.SIG_IGN)
    raise SystemExit(_SIGNALLED + number)


def _run(arguments: Sequence[str]) -> int:
    try:
        args = _parse(arguments)
        _warn_of_misspelt_variables()
        return int(args.run(args))
    except KeyboardInterrupt:
        return _SIGNALLED + signal.SIGINT
    except BrokenPipeError:
        # The reader has left, as `head` does.
        return _BROKEN_PIPE
    except Exception as error:  # noqa: BLE001 (the last resort: status 1 would mean that nothing runs here)
        known = foreseen(error)
        report(f"error: {known or unexpected(error)}")
        return known.exit_status if known else BUG_STATUS


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = build_parser(arguments[:1])
    args, unknown = parser.parse_known_args(arguments)
    if unknown:
        # The value of a misspelt flag may be a secret of any shape, so only the flag is named.
        flags = [word.partition("=")[0] for word in unknown if word.startswith("-")]
        parser.error(f"unrecognized arguments: {' '.join(flags or unknown)}")
    return args


def _warn_of_misspelt_variables() -> None:
    from agent_torch.settings.layers import check_variables

    try:
        check_variables(os.environ)
    except InputError as error:
        report(f"warning: {error}")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Exit with argparse's message, which may quote an argument, less its secrets."""
        super().error(printable(hide_credentials(message)))


def build_parser(names: Sequence[str]) -> argparse.ArgumentParser:
    """Build the parser for these commands alone: start-up is most of a run. Without any, it lists all."""
    parser = _Parser(
        prog="agent-torch",
        description="Rewrite torch requirements to the wheels that run on this worker.",
        epilog="exit status: 0 done; 1 nothing runs here, or a check failed; 2 bad input or settings; "
        "3 a download or the installer failed; 4 an unexpected error",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"agent-torch {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    named = [name for name in names if name in COMMANDS]
    for name in named or COMMANDS:
        summary = COMMANDS[name]
        description = f"{summary[0].upper()}{summary[1:]}."
        command = commands.add_parser(name, help=summary, description=description, allow_abbrev=False)
        if named:
            module = importlib.import_module(f"agent_torch.cli.{name}")
            module.configure(command)
            command.set_defaults(run=module.run)
    return parser
