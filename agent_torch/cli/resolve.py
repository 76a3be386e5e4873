"""``agent-torch resolve``."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from agent_torch import pipeline
from agent_torch.cli.explain import add_explain_option, explain, explaining_a_refusal
from agent_torch.cli.options import add_choice_options, add_lookup_options, add_worker_options, settings_from
from agent_torch.cli.output import emit, emit_json, report
from agent_torch.index.catalog import Catalog
from agent_torch.model.errors import InputError
from agent_torch.model.summary import summary
from agent_torch.model.text import MAX_FILE_BYTES, decode, read_text, write_atomically
from agent_torch.worker import worker_for


def configure(parser: argparse.ArgumentParser) -> None:
    add_requirements_arguments(parser)
    parser.add_argument(
        "-o", "--output", metavar="OUT", help="write the requirements here, not to standard output"
    )
    add_worker_options(parser)
    add_lookup_options(parser)
    add_choice_options(parser)
    add_explain_option(parser)
    parser.add_argument(
        "--steer",
        action="store_true",
        help="add lines that lead pip or uv to the right torch where only other packages ask for it",
    )
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")


def run(args: argparse.Namespace) -> int:
    settings = settings_from(args)
    text, origin, base = requirements_from(args)
    catalog = Catalog(settings)
    with explaining_a_refusal(args):
        plan = pipeline.rewrite(
            text, worker_for(settings), settings, origin=origin, base=base, catalog=catalog
        )
    if args.steer:
        from agent_torch.install.steering import steered

        plan = steered(plan, settings, catalog, base)
    explain(args, plan)
    report("\n".join(summary(plan)))
    to_file = args.output not in (None, "-")
    if to_file:
        _save(Path(args.output), plan.text)
    if args.json:
        emit_json(plan.to_json())
    elif not to_file:
        emit(plan.text)
    return 0


def add_requirements_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "file", metavar="FILE", nargs="?", help="a requirements file, or - for standard input"
    )
    source.add_argument("--task", metavar="ID", help="take the requirements of this ClearML task instead")


def requirements_from(args: argparse.Namespace) -> tuple[str, str, Path | None]:
    if args.task is None:
        return read_requirements(args.file)
    from agent_torch.server.tasks import task_requirements

    # A task's includes lie in its repository, which is not here.
    return task_requirements(args.task, args.config), f"task {args.task.strip()}", None


def read_requirements(file: str) -> tuple[str, str, Path]:
    """The text, its name for messages, and the folder that its includes start from."""
    if file == "-":
        return decode(sys.stdin.buffer.read(MAX_FILE_BYTES + 1), "standard input"), "<stdin>", Path()
    return read_text(file), file, Path(file).parent


def _save(path: Path, text: str) -> None:
    data = text.encode(errors="replace")
    try:
        if path.exists() and not path.is_file():
            # /dev/stdout or a pipe cannot be replaced.
            path.write_bytes(data)
            return
        write_atomically(Path(os.path.realpath(path)), data)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}", "choose another path for -o") from None
