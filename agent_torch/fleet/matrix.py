"""What each worker of a fleet would make of a requirements file, as JSON and as a table."""

from __future__ import annotations

import collections
import functools
import textwrap
from typing import Any, Callable, Iterator, Mapping, Sequence

import attrs

from agent_torch import pipeline
from agent_torch.fleet.common_torch import Common, newest_on_all
from agent_torch.fleet.members import Fleet, Kind
from agent_torch.fleet.verdicts import Answer, Verdict, is_about_torch, verdict_on, worst
from agent_torch.index.catalog import Catalog
from agent_torch.model.choice import Pick, Source
from agent_torch.model.errors import AgentTorchError, CheckError, DriverError, NoBuildError
from agent_torch.model.findings import Level, abridged
from agent_torch.model.line import Record
from agent_torch.model.settings import Settings
from agent_torch.model.worker import Worker
from agent_torch.plan import Plan

MATRIX_FORMAT = 1

_HEADINGS = ("WORKER", "MACHINE", "PYTHON", "VERDICT", "BUILD", "PACKAGES")
_QUEUE_HEADINGS = {
    Verdict.RUNS: "Queues that can",
    Verdict.DEGRADED: "Queues that can, degraded",
    Verdict.UNKNOWN: "Queues that may",
}
_NAMES_SHOWN = 3
_SOURCES = {Source.PYPI: " (PyPI)", Source.OWN: " (yours)", Source.BUILD: " (source)"}


@attrs.frozen(repr=False, slots=False)
class Matrix:
    """A fleet's answers to one list. ``verdict``, ``workers``, ``queues`` and ``to_json`` are public."""

    fleet: Fleet
    answers: Mapping[Kind, Answer]
    find_newest: Callable[[], Common | None]

    @functools.cached_property
    def newest(self) -> Common | None:
        """It takes longer than the answers, and an audit does without."""
        return self.find_newest()

    @property
    def verdict(self) -> Verdict:
        """The worst on any worker."""
        return worst(verdict_on(kind, answer) for kind, answer in self.answers.items())

    @property
    def workers(self) -> dict[str, Verdict]:
        verdicts = {kind: verdict_on(kind, answer) for kind, answer in self.answers.items()}
        return {name: verdicts[kind] for name, kind in self.fleet.workers.items()}

    @property
    def queues(self) -> dict[str, Verdict]:
        """For each queue, the worst that the task would meet among the workers that would take it."""
        return {queue: self._verdict_in(queue) for queue in self.fleet.queues}

    @property
    def runs_everywhere(self) -> bool:
        return all(isinstance(answer, Plan) for answer in self.answers.values())

    def runs_on(self, worker: str) -> bool:
        return isinstance(self.answers[self.fleet.workers[worker]], Plan)

    def to_json(self) -> Mapping[str, Any]:
        by_kind = {kind: _answer_json(kind, answer) for kind, answer in self.answers.items()}
        newest = self.newest
        return {
            "format": MATRIX_FORMAT,
            "runs": self.runs_everywhere,
            "verdict": self.verdict.value,
            "workers": {name: by_kind[kind] for name, kind in self.fleet.workers.items()},
            "queues": {name: self._queue_json(name) for name in self.fleet.queues},
            "newest": newest
            and {"torch": str(newest.version), "pins": list(newest.pins), "warnings": list(newest.warnings)},
        }

    def __repr__(self) -> str:
        places = self.queues or self.workers
        return f"<Matrix {', '.join(f'{name}: {verdict}' for name, verdict in places.items())}>"

    def _verdict_in(self, queue: str) -> Verdict:
        kinds = {self.fleet.workers[name] for name in self.fleet.queues[queue]}
        takers = [kind for kind in kinds if isinstance(self.answers[kind], Plan) or not kind.leaves_tasks]
        verdicts = [verdict_on(kind, self.answers[kind]) for kind in takers]
        verdicts += [Verdict.UNKNOWN] * (queue in self.fleet.undescribed)
        return worst(verdicts or (verdict_on(kind, self.answers[kind]) for kind in kinds))

    def _queue_json(self, queue: str) -> Mapping[str, Any]:
        members, strangers = self.fleet.queues[queue], self.fleet.undescribed.get(queue, ())
        is_known = bool(members) and not strangers
        return {
            "runs": is_known and all(map(self.runs_on, members)),
            "verdict": self._verdict_in(queue).value,
            "workers": list(members),
            "undescribed": list(strangers),
        }


def build_matrix(
    record: Record, fleet: Fleet, settings: Settings, catalog: Catalog | None = None, *, check: bool = False
) -> Matrix:
    """Plan the list for each kind of worker once, and fetch each page once."""
    catalog = catalog or Catalog(settings)
    answers = {kind: answer_for(record, kind, settings, catalog) for kind in fleet.kinds}
    if check:
        answers.update(_checked(answers, settings, catalog))
    return Matrix(fleet, answers, functools.partial(newest_on_all, answers, record, settings, catalog))


def answer_for(record: Record, kind: Kind, settings: Settings, catalog: Catalog) -> Answer:
    """Plan the list for one kind of worker. Raises InputError: an unreadable line is no worker's fault."""
    try:
        plan = pipeline.rewrite(record, kind.worker, kind.settings(settings), catalog)
    except (NoBuildError, CheckError) as refusal:
        return refusal
    return DriverError(kind.broken, "mend that worker's driver") if kind.broken and plan.choice else plan


def _checked(answers: Mapping[Kind, Answer], settings: Settings, catalog: Catalog) -> dict[Kind, Answer]:
    from agent_torch.check.whole import WholeCheck

    checked: dict[Kind, Answer] = {}
    with WholeCheck(catalog) as check:
        for kind, answer in answers.items():
            try:
                checked[kind] = (
                    check.checked(answer, kind.settings(settings)) if isinstance(answer, Plan) else answer
                )
            except (NoBuildError, CheckError) as refusal:
                checked[kind] = refusal
    return checked


def _answer_json(kind: Kind, answer: Answer) -> Mapping[str, Any]:
    """A plan or a refusal, with the same keys for both."""
    judged = {"verdict": verdict_on(kind, answer).value, "remarks": _remarks(kind)}
    if isinstance(answer, Plan):
        return {"runs": True, **judged, **answer.outcome_json(), "error": None}
    return {
        "runs": False,
        **judged,
        **Plan(worker=kind.worker).outcome_json(),
        "error": answer.to_json(),
    }


def matrix_text(matrix: Matrix) -> str:
    """A row for each worker. What is too long for a row becomes a numbered note, which workers share."""
    notes: dict[str, int] = {}
    cells = {}
    for kind, answer in matrix.answers.items():
        marks = "".join(
            f" [{notes.setdefault(note, len(notes) + 1)}]" for note in (*_remarks(kind), *_notes(answer))
        )
        build, packages = _outcome(kind, answer)
        python = kind.worker.python + "t" * kind.worker.free_threaded
        cells[kind] = (_machine(kind.worker), python, verdict_on(kind, answer).value, build, packages + marks)
    rows = [_HEADINGS, *((name, *cells[kind]) for name, kind in matrix.fleet.workers.items())]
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
            " + ".join(worker.device_names.get(each, f"compute capability {each}") for each in devices)
        ]
    text = " ".join([*unusual, *hardware]).rstrip()
    return f"{text}, driver {worker.driver.partition('.')[0]}" if worker.driver else text


def _outcome(kind: Kind, answer: Answer) -> tuple[str, str]:
    if isinstance(answer, AgentTorchError):
        return "-", f"CANNOT RUN: {', '.join(answer.causes[:_NAMES_SHOWN])}".rstrip(": ")
    if answer.choice is None:
        return "-", "torch may be hidden" if verdict_on(
            kind, answer
        ) is Verdict.UNKNOWN else "nothing of the torch family"
    return str(answer.choice.backend or "own"), ", ".join(map(_package, answer.choice.picks))


def _package(pick: Pick) -> str:
    return (f"{pick.name} {pick.version.public}" if pick.version else pick.name) + _SOURCES.get(
        pick.source, ""
    )


def _remarks(kind: Kind) -> list[str]:
    return list(filter(None, [kind.doubt, kind.note]))


def _notes(answer: Answer) -> list[str]:
    if isinstance(answer, AgentTorchError):
        return [str(answer)]
    return list(map(str, sorted(answer.findings, key=lambda finding: finding.level is Level.NOTE)))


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
    if any(isinstance(answer, Plan) and answer.may_hide_torch for answer in matrix.answers.values()):
        yield "  hint: a package may need torch; list torch, or pass --check"
    failing = {
        queue: [name for name in members if not matrix.runs_on(name)]
        for queue, members in matrix.fleet.queues.items()
    }
    by_queue = matrix.queues
    for verdict, heading in _QUEUE_HEADINGS.items():
        if queues := [queue for queue in by_queue if by_queue[queue] is verdict]:
            yield f"{heading}: {', '.join(queues)}"
    unable = [
        queue if names == [queue] else f"{queue} ({abridged(names, _NAMES_SHOWN)})"
        for queue, names in failing.items()
        if by_queue[queue] is Verdict.REFUSED
    ]
    if unable:
        yield f"Queues that cannot: {', '.join(unable)}"
    if strangers := sorted({name for names in matrix.fleet.undescribed.values() for name in names}):
        yield f"Workers without agent-torch: {abridged(strangers)}"
    if matrix.newest:
        yield f"Newest torch that runs on all: {' '.join(matrix.newest.pins)}"
        yield from (f"  warning: {warning}" for warning in matrix.newest.warnings)
    elif any(map(is_about_torch, matrix.answers.values())):
        yield "No torch on the index runs on all of them"
