"""A matrix as a table for people, with its notes and its conclusion."""

from __future__ import annotations

import collections
import re
import textwrap
from typing import Iterator, Sequence

from agent_torch.fleet.matrix import Matrix
from agent_torch.fleet.predictions import Prediction
from agent_torch.fleet.verdicts import Verdict
from agent_torch.model.choice import Candidate, Source
from agent_torch.model.errors import AgentTorchError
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
_MACHINE = re.compile(r"\A(.* on this worker) \(.*\)$", re.MULTILINE)
_SOURCES = {Source.PYPI: " (PyPI)", Source.OWN: " (yours)", Source.BUILD: " (source)"}


def matrix_text(matrix: Matrix) -> str:
    """A row for each worker. What is too long for a row becomes a numbered note, which workers share."""
    notes: dict[str, int] = {}
    cells = {}
    for profile, prediction in matrix.predictions.items():
        numbers = [notes.setdefault(note, len(notes) + 1) for note in _notes(prediction)]
        build, packages = _outcome(prediction)
        packages += "".join(f" [{number}]" for number in numbers)
        cells[profile] = (
            _machine(profile.worker),
            _python(prediction),
            prediction.verdict.value,
            build,
            packages,
        )
    rows = [_HEADINGS, *((name, *cells[profile]) for name, profile in matrix.fleet.workers.items())]
    paragraphs = [
        aligned(rows),
        "\n".join(f"[{number}] {textwrap.indent(note, '    ').lstrip()}" for note, number in notes.items()),
        "\n".join(_conclusion(matrix)),
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _machine(worker: Worker) -> str:
    unusual = [part for part in (worker.os, worker.arch) if part not in ("linux", "x86_64")]
    devices = list(dict.fromkeys(worker.devices))
    hardware = [worker.accelerator, "+".join(devices)]
    if worker.accelerator == "cuda" and devices:
        hardware = [
            " + ".join(worker.device_names.get(device, f"compute capability {device}") for device in devices)
        ]
    text = " ".join([*unusual, *hardware]).rstrip()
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


def without_machine(refusal: str) -> str:
    """Take the worker's description out of a refusal's first line, so that workers can share the text."""
    return _MACHINE.sub(r"\1", refusal)


def aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _conclusion(matrix: Matrix) -> Iterator[str]:
    workers = matrix.workers
    counts = collections.Counter(workers.values())
    able = counts[Verdict.RUNS] + counts[Verdict.DEGRADED]
    doubts = [f"{counts[Verdict.DEGRADED]} of them degraded"] * bool(counts[Verdict.DEGRADED])
    doubts += [f"{counts[Verdict.UNKNOWN]} unknown"] * bool(counts[Verdict.UNKNOWN])
    yield "; ".join([f"Workers that can run it: {able} of {len(workers)}", *doubts])
    answers = [prediction.answer for prediction in matrix.predictions.values()]
    if any(answer.may_hide_torch for answer in answers if isinstance(answer, Plan)):
        yield "  hint: a package may need torch; list torch, or pass --check"
    failing = {
        queue: [name for name in members if not matrix.runs_on(name)]
        for queue, members in matrix.fleet.queues.items()
    }
    by_queue = matrix.queues
    best_first = sorted(matrix.best_first(by_queue), key=lambda queue: not matrix.is_live(queue))
    for verdict, heading in _QUEUE_HEADINGS.items():
        if queues := [queue for queue in best_first if by_queue[queue] is verdict]:
            names = (queue if matrix.is_live(queue) else f"{queue} (no live worker)" for queue in queues)
            yield f"{heading}: {', '.join(names)}"
    unable = [
        queue if names == [queue] else f"{queue} ({abridged(names, _NAMES_SHOWN)})"
        for queue, names in failing.items()
        if by_queue[queue] is Verdict.REFUSED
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
