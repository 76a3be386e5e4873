"""``agent-torch matrix``: a table of what each worker makes of one list, or the verdicts on many tasks."""

from __future__ import annotations

import argparse
import collections
import textwrap
from typing import Any, Iterator, Mapping, Sequence

from agent_torch.cli.options import add_check_option, add_choice_options, add_fleet_option, add_lookup_options
from agent_torch.cli.output import emit, emit_json
from agent_torch.cli.subjects import Subject, add_subject_arguments, read_requirements
from agent_torch.fleet.matrix import MATRIX_FORMAT, Matrix, build_matrix, without_machine
from agent_torch.fleet.members import SERVER, Fleet, means_the_server
from agent_torch.fleet.predictions import Prediction
from agent_torch.fleet.verdicts import Verdict
from agent_torch.model.choice import Candidate, Source
from agent_torch.model.errors import AgentTorchError, InputError
from agent_torch.model.findings import Level, abridged
from agent_torch.model.worker import Worker
from agent_torch.plan import Plan

_HEADINGS = ("WORKER", "MACHINE", "PYTHON", "VERDICT", "BUILD", "PACKAGES")
_QUEUE_HEADINGS = {
    Verdict.RUNS: "Queues that can",
    Verdict.DEGRADED: "Queues that can, degraded",
    Verdict.UNKNOWN: "Queues that may",
}
_NAMES_SHOWN = 3
_NAME_WIDTH = 40
_NO_VERDICTS: Mapping[str, Any] = {"verdict": Verdict.UNKNOWN, "workers": {}, "queues": {}, "causes": []}
_SOURCES = {Source.PYPI: " (PyPI)", Source.OWN: " (yours)", Source.BUILD: " (source)"}


def configure(parser: argparse.ArgumentParser) -> None:
    add_subject_arguments(parser, many_tasks=True)
    add_fleet_option(parser, default=SERVER)
    add_lookup_options(parser)
    add_choice_options(parser)
    add_check_option(parser, default=True)
    parser.add_argument("--json", action="store_true", help="print the matrix as JSON")


def run(args: argparse.Namespace) -> int:
    subject = Subject(args, has_live_fleet=means_the_server(args.fleet))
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
        emit(_matrix_text(matrix))
    return 0 if matrix.runs_everywhere else 1


def _audit(subject: Subject, fleet: Fleet, args: argparse.Namespace) -> int:
    """Judge one task of each group with the same demands."""
    tasks, by_demands = subject.tasks(), collections.defaultdict(list)
    for task in tasks:
        by_demands[task.demands].append(task)
    groups, rows = [], [("TASK", "ALIKE", "NAME", "VERDICTS")]
    for alike in by_demands.values():
        # Only the verdicts are kept: whole matrices would take hundreds of megabytes for a large fleet.
        try:
            verdicts = subject.deployment.matrix(alike[0], fleet, check=args.check).verdicts_json()
        except InputError as error:
            verdicts = {**_NO_VERDICTS, "error": error.to_json()}
        groups.append({"tasks": [task.id for task in alike], **verdicts})
        name = " ".join(alike[0].name.split())[:_NAME_WIDTH]
        rows.append((alike[0].id, str(len(alike)), name, _verdicts_text(verdicts)))

    runs = not any(group["error"] or group["verdict"] is Verdict.REFUSED for group in groups)
    if args.json:
        emit_json({"format": MATRIX_FORMAT, "runs": runs, "groups": groups})
    elif tasks:
        emit(f"{_aligned(rows)}\n\nTasks: {len(tasks)}. `agent-torch matrix --task ID` gives the reasons.\n")
    else:
        emit("There is no task.\n")
    return 0 if runs else 1


def _verdicts_text(verdicts: Mapping[str, Any]) -> str:
    """Name the queues, or else the workers, that have each verdict."""
    if verdicts["error"]:
        return f"unreadable: {verdicts['error']['message'].splitlines()[0]}"
    by_name = verdicts["queues"] or verdicts["workers"]
    groups = {verdict: [name for name in by_name if by_name[name] is verdict] for verdict in Verdict}
    return "; ".join(f"{verdict}: {abridged(names)}" for verdict, names in groups.items() if names)


def _matrix_text(matrix: Matrix) -> str:
    """Make a row for each worker. What is too long for a row becomes a numbered note, which workers share."""
    notes: dict[str, int] = {}
    cells = {}
    for profile, prediction in matrix.predictions.items():
        build, packages = _outcome(prediction)
        packages += "".join(f" [{notes.setdefault(note, len(notes) + 1)}]" for note in _notes(prediction))
        cells[profile] = (_machine(profile.worker), _python(prediction), prediction.verdict, build, packages)
    rows = [_HEADINGS, *((name, *cells[profile]) for name, profile in matrix.fleet.workers.items())]
    paragraphs = [
        _aligned(rows),
        "\n".join(f"[{number}] {textwrap.indent(note, '    ').lstrip()}" for note, number in notes.items()),
        "\n".join(_conclusion(matrix)),
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _machine(worker: Worker) -> str:
    words = [part for part in (worker.os, worker.arch) if part not in ("linux", "x86_64")]
    devices = dict.fromkeys(worker.devices)
    if worker.accelerator == "cuda" and devices:
        names = (worker.device_names.get(device, f"compute capability {device}") for device in devices)
        words.append(" + ".join(names))
    else:
        words += [worker.accelerator, "+".join(devices)]
    text = " ".join(words).rstrip()
    return f"{text}, driver {worker.driver.partition('.')[0]}" if worker.driver else text


def _python(prediction: Prediction) -> str:
    if prediction.replay.profile.uses_images:
        return "image"
    worker = prediction.answer.worker if isinstance(prediction.answer, Plan) else prediction.replay.worker
    return f"{worker.python}t" if worker.free_threaded else worker.python


def _outcome(prediction: Prediction) -> tuple[str, str]:
    answer, is_unknown = prediction.answer, prediction.verdict is Verdict.UNKNOWN
    if isinstance(answer, AgentTorchError):
        if is_unknown:
            return "-", "not as listed"
        return "-", f"CANNOT RUN: {', '.join(answer.causes[:_NAMES_SHOWN])}".rstrip(": ")
    if answer.choice is None:
        return "-", "torch may be hidden" if is_unknown else "nothing of the torch family"
    return str(answer.choice.backend or "own"), ", ".join(map(_package, answer.choice.candidates))


def _package(candidate: Candidate) -> str:
    name = f"{candidate.name} {candidate.version.public}" if candidate.version else candidate.name
    return name + _SOURCES.get(candidate.source, "")


def _notes(prediction: Prediction) -> list[str]:
    remarks, answer = prediction.replay.remarks, prediction.answer
    if isinstance(answer, AgentTorchError):
        return [*remarks, without_machine(str(answer))]
    warnings_first = sorted(answer.findings, key=lambda finding: finding.level is Level.NOTE)
    return [*remarks, *map(str, warnings_first)]


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _conclusion(matrix: Matrix) -> Iterator[str]:
    counts = collections.Counter(matrix.workers.values())
    able = counts[Verdict.RUNS] + counts[Verdict.DEGRADED]
    doubts = {"of them degraded": counts[Verdict.DEGRADED], "unknown": counts[Verdict.UNKNOWN]}
    remarks = "".join(f"; {count} {doubt}" for doubt, count in doubts.items() if count)
    yield f"Workers that can run it: {able} of {len(matrix.fleet.workers)}{remarks}"
    answers = [prediction.answer for prediction in matrix.predictions.values()]
    if any(answer.may_hide_torch for answer in answers if isinstance(answer, Plan)):
        yield "  hint: a package may need torch; list torch, or pass --check"
    by_queue = matrix.queues
    best_first = sorted(matrix.best_first(by_queue), key=lambda queue: not matrix.is_live(queue))
    for verdict, heading in _QUEUE_HEADINGS.items():
        if queues := [queue for queue in best_first if by_queue[queue] is verdict]:
            names = (queue if matrix.is_live(queue) else f"{queue} (no live worker)" for queue in queues)
            yield f"{heading}: {', '.join(names)}"
    refusers = {queue: matrix.refusers_in(queue) for queue in by_queue if by_queue[queue] is Verdict.REFUSED}
    unable = [
        queue if names == [queue] else f"{queue} ({abridged(names, _NAMES_SHOWN)})"
        for queue, names in refusers.items()
    ]
    if unable:
        yield f"Queues that cannot: {', '.join(unable)}"
    if strangers := sorted({name for names in matrix.fleet.undescribed.values() for name in names}):
        yield f"Workers without agent-torch, or without a profile: {abridged(strangers)}"
    if matrix.newest:
        yield f"Newest torch that runs on all: {' '.join(matrix.newest.pins)}"
        yield from (f"  warning: {warning}" for warning in matrix.newest.warnings)
    elif any(prediction.is_about_torch for prediction in matrix.predictions.values()):
        yield "No torch on the index runs on all of them"
