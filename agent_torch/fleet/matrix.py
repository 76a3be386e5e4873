"""What each worker of a fleet would make of a record, and the newest torch that runs on them all."""

from __future__ import annotations

import functools
import re
from typing import Any, Callable, Iterable, Mapping, Sequence

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.facts.stack import NEEDING_TORCH, PROJECTS
from agent_torch.fleet.members import Fleet
from agent_torch.fleet.predictions import Prediction, images_on, predict_all
from agent_torch.fleet.profiles import WorkerProfile
from agent_torch.fleet.replays import Replay
from agent_torch.fleet.verdicts import UNKNOWN, Judgement, Verdict, takers, worst
from agent_torch.index.catalog import Catalog
from agent_torch.model.choice import Choice, Request, Requirement
from agent_torch.model.errors import NoBuildError
from agent_torch.model.findings import Level, messages, spelled
from agent_torch.model.line import Record, requirement_line
from agent_torch.model.settings import Settings
from agent_torch.model.versions import release_of
from agent_torch.plan import Plan
from agent_torch.plan.choice.choose import choose
from agent_torch.plan.pipeline import query_for
from agent_torch.projects.query import Query
from agent_torch.record.requirements import active_lines

MATRIX_FORMAT = 1
# Each release of these pins one release of torch.
_HOLDERS = {row.name: row for row in PROJECTS if row.holds}
_MACHINE = re.compile(r"\A(.* on this worker) \(.*\)$", re.MULTILINE)


@attrs.frozen
class CommonTorch:
    """A torch that runs on every worker. ``pins`` has it first, then the packages that go with it."""

    torch: str
    pins: list[str]
    warnings: list[str]


@attrs.frozen(repr=False, slots=False)
class Matrix:
    """A fleet's answers to one list. ``verdict``, ``workers``, ``queues`` and ``to_json`` are public."""

    fleet: Fleet
    predictions: Mapping[WorkerProfile, Prediction]
    find_newest: Callable[[], CommonTorch | None]

    @functools.cached_property
    def newest(self) -> CommonTorch | None:
        """The newest torch that runs on all. It is found on demand, as that takes longer than the answers."""
        return self.find_newest()

    @property
    def verdict(self) -> Verdict:
        """The worst on any worker."""
        return worst(prediction.verdict for prediction in self.predictions.values())

    @property
    def workers(self) -> dict[str, Verdict]:
        return {name: self.prediction_on(name).verdict for name in self.fleet.workers}

    @property
    def queues(self) -> dict[str, Verdict]:
        """For each queue, the worst that the task would meet among the workers that would take it."""
        return {queue: self.judgement_in(queue).verdict for queue in self.fleet.queues}

    @property
    def runs_everywhere(self) -> bool:
        return self.verdict is not Verdict.REFUSED

    def prediction_on(self, worker: str) -> Prediction:
        return self.predictions[self.fleet.workers[worker]]

    def refusers_in(self, queue: str) -> list[str]:
        names = self.fleet.queues[queue]
        return [name for name in names if self.prediction_on(name).verdict is Verdict.REFUSED]

    def takers_in(self, queue: str) -> list[Judgement]:
        judgements = {profile: self.predictions[profile].judgement for profile in self._profiles_in(queue)}
        return takers(judgements, has_strangers=queue in self.fleet.undescribed)

    def judgement_in(self, queue: str) -> Judgement:
        """The worst that the task may meet in a queue."""
        return max(self.takers_in(queue), key=_order, default=UNKNOWN)

    def best_first(self, queues: Iterable[str]) -> list[str]:
        """Sort the queues that do not refuse. Equals keep their order, but one without workers comes last."""

        def order(queue: str) -> tuple[object, ...]:
            return (*_order(self.judgement_in(queue)), not self.takers_in(queue))

        able = (queue for queue in queues if self.judgement_in(queue).verdict is not Verdict.REFUSED)
        return sorted(able, key=order)

    def is_live(self, queue: str) -> bool:
        """Whether the task would not have to wait there for a worker to be started."""
        return not any(profile.is_remembered for profile in self._profiles_in(queue))

    def to_json(self) -> Mapping[str, Any]:
        by_profile = {profile: prediction.to_json() for profile, prediction in self.predictions.items()}
        return {
            "format": MATRIX_FORMAT,
            "runs": self.runs_everywhere,
            "verdict": self.verdict.value,
            "workers": {name: by_profile[profile] for name, profile in self.fleet.workers.items()},
            "queues": {name: self._queue_json(name) for name in self.fleet.queues},
            "newest": attrs.asdict(self.newest) if self.newest else None,
        }

    def verdicts_json(self) -> Mapping[str, Any]:
        """Only the verdicts, and the causes of the refusals."""
        answers = [prediction.answer for prediction in self.predictions.values()]
        causes = {cause for answer in answers if not isinstance(answer, Plan) for cause in answer.causes}
        verdicts = {"verdict": self.verdict, "workers": self.workers, "queues": self.queues}
        return {**verdicts, "causes": sorted(causes), "error": None}

    def __repr__(self) -> str:
        places = self.queues or self.workers
        return f"<Matrix {', '.join(f'{name}: {verdict}' for name, verdict in places.items())}>"

    def _profiles_in(self, queue: str) -> list[WorkerProfile]:
        return [self.fleet.workers[name] for name in self.fleet.queues[queue]]

    def _queue_json(self, queue: str) -> Mapping[str, Any]:
        members, strangers = self.fleet.queues[queue], self.fleet.undescribed.get(queue, ())
        is_known = bool(members) and not strangers
        return {
            "runs": is_known and not self.refusers_in(queue),
            "verdict": self.judgement_in(queue).verdict.value,
            "workers": list(members),
            "undescribed": list(strangers),
        }


def _order(judgement: Judgement) -> tuple[object, ...]:
    """Order from the best to the worst, where ``beats`` leaves some pairs open."""
    return list(Verdict).index(judgement.verdict), judgement.is_blind, judgement.rank


def build_matrix(
    record: Record,
    fleet: Fleet,
    settings: Settings,
    catalog: Catalog | None = None,
    *,
    check: bool = False,
    set_up: Callable[[WorkerProfile], Replay] = Replay,
) -> Matrix:
    """Plan the list for each kind of worker once. ``set_up`` adds what a task brings beside its list."""
    catalog = catalog or Catalog(settings)
    replays = {profile: set_up(profile) for profile in fleet.profiles}
    predictions = predict_all(record, replays, settings, catalog, check=check)
    fleet = fleet.without(_not_awaited(fleet, predictions))
    predictions = {profile: predictions[profile] for profile in fleet.profiles}
    find_newest = functools.partial(_newest_on_all, predictions.values(), record, settings, catalog)
    return Matrix(fleet, predictions, find_newest)


def _not_awaited(fleet: Fleet, predictions: Mapping[WorkerProfile, Prediction]) -> set[str]:
    """Name the remembered workers that no task would wait for. It does only if all live ones refuse it."""
    needless: set[str] = set()
    for queue, names in fleet.queues.items():
        judged = {name: predictions[fleet.workers[name]].judgement for name in names}
        remembered = {name for name in names if fleet.workers[name].is_remembered}
        live = [judged[name] for name in names if name not in remembered]
        if queue in fleet.undescribed or not all(judgement.rank.is_refused for judgement in live):
            needless |= remembered
        elif live:
            needless |= {name for name in remembered if not judged[name].is_seen_to_run}
    return needless


def _newest_on_all(
    predictions: Iterable[Prediction], record: Record, settings: Settings, catalog: Catalog
) -> CommonTorch | None:
    """Find the newest torch for all: lift the pins, and bring a ceiling down until the workers agree.

    A release that runs with a warning, such as one that leaves a TPU idle, loses to an older one without.
    """
    queries = []
    for prediction in predictions:
        if request := _without_pins(record, prediction):
            replay = prediction.replay
            releases_only = attrs.evolve(replay.settings(settings), nearest=False, nightly=False, as_of="now")
            worker = images_on(replay.worker)[0] if replay.profile.uses_images else replay.worker
            queries.append(query_for(request, worker, releases_only, catalog))

    found: list[tuple[int, CommonTorch]] = []
    ceiling = ""
    while queries:
        torch = Requirement(name="torch", range=SpecifierSet(ceiling))
        try:
            choices = [choose(query.with_requirements(torch)) for query in queries]
        except NoBuildError:
            break
        versions = {choice.build.version for choice in choices if choice.build}
        if len(versions) > 1:
            ceiling = f"<={min(versions)}"
            continue
        warned = sum(bool(messages(choice.findings, Level.WARNING)) for choice in choices)
        found.append((warned, _common(min(versions), queries, choices)))
        if not warned:
            break
        ceiling = f"<{min(versions)}"
    return min(found, key=lambda pair: pair[0])[1] if found else None


def _without_pins(record: Record, prediction: Prediction) -> Request | None:
    """Make the request for any version of the list's packages. None if they need no torch on this worker."""
    worker, answer = prediction.replay.worker, prediction.answer
    lines = active_lines(record.for_worker(worker).flattened(), worker)
    names = frozenset(line.name for line in lines if line.name and line.installs)
    if isinstance(answer, Plan):
        names |= {dependency.name for dependency in answer.request.dependencies}
    companions, holders = names.intersection(NEEDING_TORCH), sorted(names.intersection(_HOLDERS))
    if not (companions or prediction.is_about_torch):
        return None
    return Request(
        requirements={name: Requirement(name=name, asked=name) for name in {"torch", *companions}},
        projects=names,
        lines=list(map(requirement_line, holders)),
    )


def _common(version: Version, queries: Sequence[Query], choices: Sequence[Choice]) -> CommonTorch:
    versions: dict[str, set[str]] = {"torch": {version.public}}
    for candidate in (candidate for choice in choices for candidate in choice.candidates):
        if candidate.version and not candidate.added and candidate.name in NEEDING_TORCH:
            versions.setdefault(candidate.name, set()).add(candidate.version.public)
    pins = [f"{name}=={min(found)}" if len(found) == 1 else name for name, found in versions.items()]
    # Of each listed package that pins torch, the releases that pin this one.
    for name in (name for name in _HOLDERS if any(name in query.request.projects for query in queries)):
        held = _HOLDERS[name].held_torches(SpecifierSet())
        pins += [spelled(name, releases) for releases in held if release_of(version) in held[releases]][-1:]
    findings = dict.fromkeys(finding for choice in choices for finding in choice.findings)
    return CommonTorch(str(version), pins, list(messages(findings, Level.WARNING)))


def without_machine(refusal: str) -> str:
    """Take the worker's description out of a refusal's first line, so that workers can share the text."""
    return _MACHINE.sub(r"\1", refusal)
