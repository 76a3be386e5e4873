"""What each worker of a fleet would make of a requirements file, as JSON and as a table."""

from __future__ import annotations

import textwrap
from typing import Any, Iterator, Mapping, Sequence

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch import pipeline
from agent_torch.choice.choose import choose
from agent_torch.facts.stack import NEEDING_TORCH
from agent_torch.fleet.members import Fleet, Kind
from agent_torch.index.catalog import Catalog
from agent_torch.inputs.wants import active_lines
from agent_torch.model.choice import Choice, Pick, Request, Source, Want
from agent_torch.model.errors import AgentTorchError, CheckError, NoBuildError
from agent_torch.model.findings import Level, abridged, messages
from agent_torch.model.line import Document
from agent_torch.model.settings import Settings
from agent_torch.model.worker import Worker
from agent_torch.pipeline import query_for
from agent_torch.plan import Plan

MATRIX_FORMAT = 1

_HEADINGS = ("WORKER", "MACHINE", "PYTHON", "BUILD", "PACKAGES")
_NAMES_SHOWN = 3
_SOURCES = {Source.PYPI: " (PyPI)", Source.OWN: " (yours)"}


@attrs.frozen
class Common:
    """A torch that runs on every worker. ``pins`` has it first, then the companions that go with it."""

    version: Version
    pins: tuple[str, ...]
    warnings: tuple[str, ...]


@attrs.frozen
class Matrix:
    fleet: Fleet
    answers: Mapping[Kind, Plan | AgentTorchError]
    newest: Common | None

    def runs_on(self, worker: str) -> bool:
        return isinstance(self.answers[self.fleet.workers[worker]], Plan)

    @property
    def runs_everywhere(self) -> bool:
        return all(isinstance(answer, Plan) for answer in self.answers.values())

    def to_json(self) -> Mapping[str, Any]:
        by_kind = {kind: _answer_json(kind, answer) for kind, answer in self.answers.items()}
        newest = self.newest
        return {
            "format": MATRIX_FORMAT,
            "runs": self.runs_everywhere,
            "workers": {name: by_kind[kind] for name, kind in self.fleet.workers.items()},
            "queues": {
                name: {"runs": all(map(self.runs_on, members)), "workers": members}
                for name, members in self.fleet.queues.items()
            },
            "newest": newest
            and {"torch": str(newest.version), "pins": newest.pins, "warnings": newest.warnings},
        }


def build_matrix(document: Document, fleet: Fleet, settings: Settings) -> Matrix:
    """Plan the list for each kind of worker once, and fetch each page once."""
    catalog = Catalog(settings)
    answers = {kind: answer_for(document, kind, settings, catalog) for kind in fleet.kinds}
    return Matrix(fleet, answers, _newest_on_all(document, fleet, settings, catalog))


def answer_for(
    document: Document, kind: Kind, settings: Settings, catalog: Catalog
) -> Plan | AgentTorchError:
    """Plan the list for one kind of worker. Raises InputError: an unreadable line is no worker's fault."""
    try:
        return pipeline.rewrite(document, kind.worker, kind.settings(settings), catalog)
    except (NoBuildError, CheckError) as refusal:
        return refusal


def _newest_on_all(document: Document, fleet: Fleet, settings: Settings, catalog: Catalog) -> Common | None:
    """With the file's pins lifted, bring a ceiling down to the oldest worker's newest until all agree.

    A release that runs with a warning, such as one that leaves a TPU idle, loses to an older one without.
    """
    lines, queries = document.flattened(), []
    for kind in fleet.kinds:
        names = frozenset(
            line.name for line in active_lines(lines, kind.worker) if line.name and line.installs
        )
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


def _answer_json(kind: Kind, answer: Plan | AgentTorchError) -> Mapping[str, Any]:
    """A plan or a refusal, with the same keys for both."""
    if isinstance(answer, Plan):
        return {"runs": True, **answer.outcome_json(), "error": None}
    return {"runs": False, **Plan(worker=kind.worker).outcome_json(), "error": answer.to_json()}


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


def _outcome(answer: Plan | AgentTorchError) -> tuple[str, str]:
    if isinstance(answer, AgentTorchError):
        return "-", f"CANNOT RUN: {', '.join(answer.causes[:_NAMES_SHOWN])}".rstrip(": ")
    if answer.choice is None:
        return "-", "nothing of the torch family"
    return str(answer.choice.backend or "own"), ", ".join(map(_package, answer.choice.picks))


def _package(pick: Pick) -> str:
    return (f"{pick.name} {pick.version.public}" if pick.version else pick.name) + _SOURCES.get(
        pick.source, ""
    )


def _notes(answer: Plan | AgentTorchError) -> list[str]:
    if isinstance(answer, AgentTorchError):
        return [str(answer)]
    return list(map(str, sorted(answer.findings, key=lambda finding: finding.level is Level.NOTE)))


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
    if unable := [f"{queue} ({abridged(names, _NAMES_SHOWN)})" for queue, names in failing.items() if names]:
        yield f"Queues that cannot: {', '.join(unable)}"
    if matrix.newest:
        yield f"Newest torch that runs on all: {' '.join(matrix.newest.pins)}"
        yield from (f"  warning: {warning}" for warning in matrix.newest.warnings)
    elif not all(isinstance(answer, Plan) and answer.choice is None for answer in matrix.answers.values()):
        yield "No torch on the index runs on all of them"
