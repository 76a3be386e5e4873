"""``agent-torch mirror``."""

from __future__ import annotations

import argparse
import functools
import os
import textwrap
from pathlib import Path
from typing import Collection, Iterator, Sequence

from agent_torch.cli.options import add_choice_options, add_fleet_option, add_lookup_options
from agent_torch.cli.output import emit, report
from agent_torch.cli.subjects import FILE_HELP, Subject, add_task_options, read_requirements
from agent_torch.downloads.progress import size_text
from agent_torch.fleet.members import Fleet, means_the_server
from agent_torch.fleet.mirror import Case, Mirror, NeededWheel, cases_of
from agent_torch.fleet.mirror_folder import EXTENSION_HOSTS, INDEX, STORAGE
from agent_torch.fleet.replays import document_of
from agent_torch.model.errors import InputError, InstallError
from agent_torch.record.requirements import active_lines
from agent_torch.settings.layers import SECTION


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", metavar="FILE", nargs="*", help=FILE_HELP)
    add_task_options(parser, many=True)
    add_fleet_option(parser)
    parser.add_argument(
        "--dest", metavar="DIR", required=True, help="the mirror's folder, new or from before"
    )
    parser.add_argument("--dry-run", action="store_true", help="only list the wheels and their size")
    add_lookup_options(parser)
    add_choice_options(parser)


def run(args: argparse.Namespace) -> int:
    subject = Subject(args, has_live_fleet=means_the_server(args.fleet))
    if not (args.files or subject.has_tasks):
        raise InputError("there is nothing to mirror", "name files, --task, --project or --queue")
    settings, fleet = subject.settings, subject.fleet()
    cases = [case for file in dict.fromkeys(args.files) for case in cases_of(read_requirements(file), fleet)]
    cases += _of_tasks(subject, fleet)
    root = Path(os.path.abspath(os.path.expanduser(args.dest)))
    is_a_file = os.path.exists(root) and not os.path.isdir(root)
    if not args.dest or "://" in args.dest or is_a_file:
        raise InputError(f"--dest {args.dest!r} is not a folder")
    if settings.offline and not args.dry_run:
        raise InputError(
            "a mirror cannot be filled offline", "drop --offline, or set AGENT_TORCH_OFFLINE=false"
        )
    source = settings.sources.get("index_url", "")
    if source.startswith(SECTION) and not args.config:
        # The agent's clearml.conf may name the very mirror that is to be filled.
        report(f"note: copying from {' '.join(settings.index_url)}, which {source} names")
        report("hint: if that is this mirror, give its origin with --index-url")

    mirror = Mirror(cases, settings, root)
    try:
        wheels = mirror.estimate() if args.dry_run else mirror.fill(report)
        lines = list(_lines(mirror, wheels, root, args.dry_run))
    except OSError as error:
        raise InstallError(
            f"cannot keep a mirror in {root}: {error.strerror or error}", "check --dest"
        ) from None
    emit("".join(f"{line}\n" for line in lines))
    for warning in mirror.warnings:
        report(warning)
    for problem in mirror.problems:
        report(f"error: {problem}")
    return 1 if mirror.problems else 0


def _of_tasks(subject: Subject, fleet: Fleet) -> Iterator[Case]:
    """The cases of each group of alike tasks. One bad list among many stops nothing."""
    for task in {task.demands: task for task in subject.tasks()}.values():
        try:
            document = document_of(task.demands, f"task {task.id}")
            cases = cases_of(document, fleet, functools.partial(subject.deployment.replay, task))
            for case in cases:
                active_lines(document.flattened(), case.replay.worker)
        except InputError as error:
            report(f"warning: task {task.id} is passed over: {error.message}")
            continue
        if task.demands.in_repository:
            report(f"warning: task {task.id} has its requirements in its repository; name that file too")
        yield from cases


def _lines(mirror: Mirror, wheels: Sequence[NeededWheel], root: Path, dry_run: bool) -> Iterator[str]:
    for wheel in wheels:
        size = "?" if wheel.size is None else size_text(wheel.size)
        yield f"{'have' if wheel.present else 'new':<4} {size:>7}  {wheel.path}"
    new = [wheel for wheel in wheels if not wheel.present]
    yield f"Needed: {_amount(wheels)}. {'To download' if dry_run else 'Downloaded'}: {_amount(new)}."
    yield ""
    yield "Workers still need your PyPI mirror, for:"
    yield "  - the other lines of the requirements"
    limit = ", as far as the index tells" if dry_run else ""
    yield from _item(f"what these wheels require{limit}", mirror.dependencies)
    yield from _item("what agent-torch pins there", mirror.pins)
    if mirror.own:
        yield "They also need their own way to:"
        yield from _item("wheels from find_links, and lines with a source of their own", mirror.own)
    if not dry_run:
        yield ""
        yield f"Serve {root} at some URL, or share it, and set on the workers:"
        yield f'  agent.package_manager.agent_torch.index_url: "URL/{INDEX}"'
        yield f'  agent.package_manager.agent_torch.storage_url: "URL/{STORAGE}"'
        yield f'  agent.package_manager.agent_torch.extensions_url: "URL/{EXTENSION_HOSTS}"'


def _amount(wheels: Sequence[NeededWheel]) -> str:
    size = size_text(sum(wheel.size or 0 for wheel in wheels))
    unknown = sum(wheel.size is None for wheel in wheels)
    count = f"{len(wheels)} wheel{'s' * (len(wheels) != 1)}"
    return f"{count}, {size}" + f" without the {unknown} of unknown size" * bool(unknown)


def _item(what: str, names: Collection[str]) -> list[str]:
    text = f"  - {what}: {', '.join(sorted(names))}" if names else ""
    return textwrap.wrap(text, 100, subsequent_indent="    ", break_on_hyphens=False, break_long_words=False)
