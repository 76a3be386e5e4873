"""A matrix as a table for a terminal."""

from __future__ import annotations

import textwrap
from typing import Iterator, Sequence

from agent_torch.fleet.matrix import Matrix, Refusal
from agent_torch.model.plan import Pick, Plan
from agent_torch.model.worker import Worker

_HEADINGS = ("WORKER", "MACHINE", "PYTHON", "BUILD", "PACKAGES")
_NAMES_SHOWN = 3
_SOURCES = {"pypi": " (PyPI)", "own": " (yours)"}


def matrix_text(matrix: Matrix) -> str:
    """A row for each worker. What is too long for a row becomes a numbered note, which workers share."""
    notes: dict[str, int] = {}
    cells = {}
    for kind, answer in matrix.answers.items():
        marks = "".join(f" [{notes.setdefault(note, len(notes) + 1)}]" for note in _notes(answer))
        build, packages = _outcome(answer)
        python = kind.worker.python + "t" * kind.worker.free_threaded
        cells[kind] = (_machine(kind.worker), python, build, packages + marks)
    rows = [_HEADINGS, *((name, *cells[kind]) for name, kind in matrix.fleet.workers.items())]
    paragraphs = [
        _aligned(rows),
        "\n".join(f"[{number}] {textwrap.indent(note, '    ').lstrip()}" for note, number in notes.items()),
        "\n".join(_verdict(matrix)),
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def some(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names) if more < 2 else f"{', '.join(names[:_NAMES_SHOWN])} and {more} more"


def refusal_text(refusal: Refusal) -> str:
    return "\n".join([refusal.message, *(f"hint: {hint}" for hint in refusal.hints)])


def _machine(worker: Worker) -> str:
    unusual = [part for part in (worker.os, worker.arch) if part not in ("linux", "x86_64")]
    text = " ".join([*unusual, worker.accelerator, "+".join(dict.fromkeys(worker.devices))]).rstrip()
    return f"{text}, driver {worker.driver.partition('.')[0]}" if worker.driver else text


def _outcome(answer: Plan | Refusal) -> tuple[str, str]:
    if isinstance(answer, Refusal):
        return "-", f"CANNOT RUN: {', '.join(answer.causes[:_NAMES_SHOWN])}".rstrip(": ")
    if answer.choice is None:
        return "-", "nothing of the torch family"
    return str(answer.choice.backend or "own"), ", ".join(map(_package, answer.choice.picks))


def _package(pick: Pick) -> str:
    return (f"{pick.name} {pick.version.public}" if pick.version else pick.name) + _SOURCES.get(
        pick.source, ""
    )


def _notes(answer: Plan | Refusal) -> list[str]:
    if isinstance(answer, Refusal):
        return [refusal_text(answer)]
    return [*(f"warning: {text}" for text in answer.warnings), *(f"note: {text}" for text in answer.notes)]


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _verdict(matrix: Matrix) -> Iterator[str]:
    workers = matrix.fleet.workers
    yield f"Workers that can run it: {sum(map(matrix.runs_on, workers))} of {len(workers)}"
    failing = {
        queue: [name for name in members if not matrix.runs_on(name)]
        for queue, members in matrix.fleet.queues.items()
    }
    if able := [queue for queue, names in failing.items() if not names]:
        yield f"Queues that can: {', '.join(able)}"
    if unable := [f"{queue} ({some(names)})" for queue, names in failing.items() if names]:
        yield f"Queues that cannot: {', '.join(unable)}"
    if matrix.newest:
        yield f"Newest torch that runs on all: {' '.join(matrix.newest.pins)}"
        yield from (f"  warning: {warning}" for warning in matrix.newest.warnings)
    elif not all(isinstance(answer, Plan) and answer.choice is None for answer in matrix.answers.values()):
        yield "No torch on the index runs on all of them"
