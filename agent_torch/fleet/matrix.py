"""What each worker of a fleet would make of a requirements file, before the task is enqueued."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Mapping

import attrs
from packaging.version import Version

from agent_torch import pipeline
from agent_torch.fleet.members import Fleet, Kind
from agent_torch.index.catalog import Catalog
from agent_torch.inputs.reader import read_document
from agent_torch.inputs.wants import active_lines
from agent_torch.model.errors import CheckError, NoBuildError
from agent_torch.model.names import NEEDING_TORCH, brings_own_xla
from agent_torch.model.plan import Choice, Plan
from agent_torch.model.settings import Settings

MATRIX_FORMAT = 1
_PLAN_KEYS = ("backend", "xla_device", "packages", "warnings", "notes")


@attrs.frozen
class Requirements:
    """A file's text, its name for messages, and the folder that its includes start from."""

    text: str = attrs.field(repr=False)
    origin: str = "requirements"
    base: Path | None = None


@attrs.frozen
class Refusal:
    """Why a worker cannot run something. ``causes`` has one word for each kind of obstacle."""

    message: str
    hints: tuple[str, ...]
    causes: tuple[str, ...]


@attrs.frozen
class Common:
    """A torch that runs on every worker. ``pins`` has it first, then the companions that go with it."""

    version: Version
    pins: tuple[str, ...]
    warnings: tuple[str, ...]


@attrs.frozen
class Matrix:
    fleet: Fleet
    answers: Mapping[Kind, Plan | Refusal]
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


def build_matrix(requirements: Requirements, fleet: Fleet, settings: Settings) -> Matrix:
    """Each kind of worker is resolved once, and each page is fetched once."""
    catalog = Catalog(settings)
    answers = {kind: answer_for(requirements, kind, settings, catalog) for kind in fleet.kinds}
    return Matrix(fleet, answers, _newest_on_all(requirements, fleet, settings, catalog))


def answer_for(
    requirements: Requirements, kind: Kind, settings: Settings, catalog: Catalog
) -> Plan | Refusal:
    """Raises InputError: a line that cannot be read is no worker's fault."""
    text, origin, base = requirements.text, requirements.origin, requirements.base
    try:
        return pipeline.rewrite(
            text, kind.worker, kind.settings(settings), origin=origin, base=base, catalog=catalog
        )
    except NoBuildError as error:
        return Refusal(error.message, error.hints, _causes(error))
    except CheckError as error:
        return Refusal(error.message, error.hints, ("strict",))


def _causes(error: NoBuildError) -> tuple[str, ...]:
    """That the other vendors' builds do not run goes without saying, unless there are no others."""
    causes = dict.fromkeys(rejection.cause for rejection in error.rejected)
    return tuple(cause for cause in causes if cause != "accelerator" or len(causes) == 1)


def _newest_on_all(
    requirements: Requirements, fleet: Fleet, settings: Settings, catalog: Catalog
) -> Common | None:
    """With the file's pins lifted, a ceiling comes down to the oldest worker's newest until all agree.

    A release that runs with a warning, such as one that leaves a TPU idle, loses to an older one without.
    """
    lines = read_document(requirements.text, requirements.origin, requirements.base).all_lines()
    unpinned = {}
    for kind in fleet.kinds:
        names = [line.name for line in active_lines(lines, kind.worker) if line.name and not line.constraint]
        if any(name in NEEDING_TORCH for name in names):
            kept = [name for name in names if name in NEEDING_TORCH or brings_own_xla([name])]
            unpinned[kind] = [name for name in dict.fromkeys(kept) if name != "torch"]
    settings = attrs.evolve(settings, nearest=False, strict=False, nightly=False)

    found: list[tuple[int, Common]] = []
    ceiling = ""
    while unpinned:
        choices = []
        for kind, names in unpinned.items():
            answer = answer_for(Requirements("\n".join([f"torch{ceiling}", *names])), kind, settings, catalog)
            if isinstance(answer, Plan) and answer.choice:
                choices.append(answer.choice)
        if len(choices) < len(unpinned):
            break
        versions = {Version(choice.torch.version.public) for choice in choices if choice.torch.version}
        if len(versions) > 1:
            ceiling = f"<={min(versions)}"
            continue
        warned = sum(bool(choice.warnings) for choice in choices)
        found.append((warned, _common(min(versions), choices)))
        if not warned:
            break
        ceiling = f"<{min(versions)}"
    return min(found, key=lambda pair: pair[0])[1] if found else None


def _common(version: Version, choices: list[Choice]) -> Common:
    releases: dict[str, set[str]] = {}
    for pick in (pick for choice in choices for pick in choice.picks):
        if pick.version and not pick.added:
            releases.setdefault(pick.name, set()).add(pick.version.public)
    pins = tuple(f"{name}=={min(each)}" if len(each) == 1 else name for name, each in releases.items())
    warnings = dict.fromkeys(warning for choice in choices for warning in choice.warnings)
    return Common(version, pins, tuple(warnings))


def _answer_json(kind: Kind, answer: Plan | Refusal) -> Mapping[str, Any]:
    """Both answers have the same keys."""
    runs = isinstance(answer, Plan)
    plan = (answer if isinstance(answer, Plan) else Plan(worker=kind.worker, text="")).to_json()
    return {
        "runs": runs,
        "worker": plan["worker"],
        **{key: plan[key] for key in _PLAN_KEYS},
        "error": attrs.asdict(answer) if isinstance(answer, Refusal) else None,
    }
