"""What each worker of a fleet would make of a requirements file, as JSON and as a table."""

from __future__ import annotations

import collections
import textwrap
from typing import Any, Iterator, Mapping, Sequence

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch import pipeline
from agent_torch.choice.choose import choose
from agent_torch.facts.stack import NEEDING_TORCH
from agent_torch.fleet.members import Fleet, Kind
from agent_torch.fleet.verdicts import Answer, Verdict, verdict_on, worst
from agent_torch.index.catalog import Catalog
from agent_torch.inputs.wants import active_lines
from agent_torch.model.choice import Choice, Pick, Request, Source, Want
from agent_torch.model.errors import AgentTorchError, CheckError, DriverError, NoBuildError
from agent_torch.model.findings import Level, abridged, messages
from agent_torch.model.line import Record
from agent_torch.model.settings import Settings
from agent_torch.model.worker import Worker
from agent_torch.pipeline import query_for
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


@attrs.frozen
class Common:
    """A torch that runs on every worker. ``pins`` has it first, then the companions that go with it."""

    version: Version
    pins: tuple[str, ...]
    warnings: tuple[str, ...]


@attrs.frozen
class Matrix:
    fleet: Fleet
    answers: Mapping[Kind, Answer]
    newest: Common | None

    def runs_on(self, worker: str) -> bool:
        return isinstance(self.answers[self.fleet.workers[worker]], Plan)

    @property
    def verdict(self) -> Verdict:
        """The worst on any worker."""
        return worst(verdict_on(kind, answer) for kind, answer in self.answers.items())

    @property
    def queues(self) -> dict[str, Verdict]:
        """For each queue, the worst that the task would meet among the workers that would take it."""
        return {queue: self._verdict_in(queue) for queue in self.fleet.queues}

    def _verdict_in(self, queue: str) -> Verdict:
        kinds = {self.fleet.workers[name] for name in self.fleet.queues[queue]}
        takers = [kind for kind in kinds if isinstance(self.answers[kind], Plan) or not kind.leaves_tasks]
        verdicts = [verdict_on(kind, self.answers[kind]) for kind in takers]
        verdicts += [Verdict.UNKNOWN] * (queue in self.fleet.undescribed)
        return worst(verdicts or (verdict_on(kind, self.answers[kind]) for kind in kinds))

    @property
    def runs_everywhere(self) -> bool:
        return all(isinstance(answer, Plan) for answer in self.answers.values())

    def to_json(self) -> Mapping[str, Any]:
        by_kind = {kind: _answer_json(kind, answer) for kind, answer in self.answers.items()}
        newest = self.newest
        return {
            "format": MATRIX_FORMAT,
            "runs": self.runs_everywhere,
            "verdict": self.verdict,
            "workers": {name: by_kind[kind] for name, kind in self.fleet.workers.items()},
            "queues": {
                name: {
                    "runs": all(map(self.runs_on, members)),
                    "verdict": self._verdict_in(name),
                    "workers": members,
                }
                for name, members in self.fleet.queues.items()
            },
            "newest": newest
            and {"torch": str(newest.version), "pins": newest.pins, "warnings": newest.warnings},
        }


def build_matrix(record: Record, fleet: Fleet, settings: Settings, *, check: bool = False) -> Matrix:
    """Plan the list for each kind of worker once, and fetch each page once."""
    catalog = Catalog(settings)
    answers = {kind: answer_for(record, kind, settings, catalog) for kind in fleet.kinds}
    if check:
        answers.update(_checked(answers, settings, catalog))
    return Matrix(fleet, answers, _newest_on_all(answers, record, settings, catalog))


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


def _newest_on_all(
    answers: Mapping[Kind, Answer], record: Record, settings: Settings, catalog: Catalog
) -> Common | None:
    """With the file's pins lifted, bring a ceiling down to the oldest worker's newest until all agree.

    A release that runs with a warning, such as one that leaves a TPU idle, loses to an older one without.
    """
    queries = []
    for kind, answer in answers.items():
        lines = active_lines(record.for_worker(kind.worker).flattened(), kind.worker)
        names = frozenset(line.name for line in lines if line.name and line.installs)
        if isinstance(answer, Plan):
            names |= {need.name for need in answer.request.needs}
        if wanted := names.intersection(NEEDING_TORCH):
            request = Request(wants={name: Want(name=name) for name in {"torch", *wanted}}, projects=names)
            releases_only = attrs.evolve(kind.settings(settings), nearest=False, nightly=False)
            queries.append(query_for(request, kind.worker, releases_only, catalog))
    found: list[tuple[int, Common]] = []
    ceiling = ""
    while queries:
        try:
            choices = [
                choose(query.wanting(Want(name="torch", range=SpecifierSet(ceiling)))) for query in queries
            ]
        except NoBuildError:
            break
        versions = {choice.build.version for choice in choices if choice.build}
        if len(versions) > 1:
            ceiling = f"<={min(versions)}"
            continue
        warned = sum(bool(messages(choice.findings, Level.WARNING)) for choice in choices)
        found.append((warned, _common(min(versions), choices)))
        if not warned:
            break
        ceiling = f"<{min(versions)}"
    return min(found, key=lambda pair: pair[0])[1] if found else None


def _common(version: Version, choices: list[Choice]) -> Common:
    versions: dict[str, set[str]] = {"torch": {version.public}}
    for pick in (pick for choice in choices for pick in choice.picks):
        if pick.version and not pick.added and pick.name in NEEDING_TORCH:
            versions.setdefault(pick.name, set()).add(pick.version.public)
    pins = tuple(f"{name}=={min(each)}" if len(each) == 1 else name for name, each in versions.items())
    findings = dict.fromkeys(finding for choice in choices for finding in choice.findings)
    return Common(version, pins, messages(findings, Level.WARNING))


def _answer_json(kind: Kind, answer: Answer) -> Mapping[str, Any]:
    """A plan or a refusal, with the same keys for both."""
    judged = {"verdict": verdict_on(kind, answer), "remarks": _remarks(kind)}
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
        build, packages = _outcome(answer)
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


def _outcome(answer: Answer) -> tuple[str, str]:
    if isinstance(answer, AgentTorchError):
        return "-", f"CANNOT RUN: {', '.join(answer.causes[:_NAMES_SHOWN])}".rstrip(": ")
    if answer.choice is None:
        return "-", "torch may be hidden" if answer.may_hide_torch else "nothing of the torch family"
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
    workers = matrix.fleet.workers
    verdicts = {kind: verdict_on(kind, answer) for kind, answer in matrix.answers.items()}
    counts = collections.Counter(map(verdicts.get, workers.values()))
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
    elif not all(isinstance(answer, Plan) and answer.choice is None for answer in matrix.answers.values()):
        yield "No torch on the index runs on all of them"
