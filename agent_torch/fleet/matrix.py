"""What each worker of a fleet would make of a record."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterable, Mapping

import attrs

from agent_torch import pipeline
from agent_torch.fleet.common_torch import CommonTorch, newest_on_all
from agent_torch.fleet.images import holds_for_any_python, images_on, is_about_the_host
from agent_torch.fleet.members import Fleet, WorkerProfile
from agent_torch.fleet.nearest_python import WHY, with_nearest_python
from agent_torch.fleet.replays import with_python
from agent_torch.fleet.verdicts import UNKNOWN, Answer, Judgement, Verdict, judgement_on, takers, worst
from agent_torch.index.catalog import Catalog
from agent_torch.model.errors import AgentTorchError, CheckError, DriverError, NoBuildError
from agent_torch.model.findings import Code, Finding
from agent_torch.model.line import Record
from agent_torch.model.python_choice import ANY_PYTHON, RecordedPython
from agent_torch.model.settings import Settings
from agent_torch.model.worker import Worker
from agent_torch.plan import Plan

MATRIX_FORMAT = 1
_CHECK_SECONDS = 30


@attrs.frozen(repr=False, slots=False)
class Matrix:
    """A fleet's answers to one list. ``verdict``, ``workers``, ``queues`` and ``to_json`` are public."""

    fleet: Fleet
    answers: Mapping[WorkerProfile, Answer]
    find_newest: Callable[[], CommonTorch | None]

    @functools.cached_property
    def newest(self) -> CommonTorch | None:
        """The newest torch that runs on all. It is found on demand, as that takes longer than the answers."""
        return self.find_newest()

    @functools.cached_property
    def judgements(self) -> dict[WorkerProfile, Judgement]:
        return {kind: judgement_on(kind, answer) for kind, answer in self.answers.items()}

    @property
    def verdict(self) -> Verdict:
        """The worst on any worker."""
        return worst(judgement.verdict for judgement in self.judgements.values())

    @property
    def workers(self) -> dict[str, Verdict]:
        return {name: self.judgements[kind].verdict for name, kind in self.fleet.workers.items()}

    @property
    def queues(self) -> dict[str, Verdict]:
        """For each queue, the worst that the task would meet among the workers that would take it."""
        return {queue: self.judgement_in(queue).verdict for queue in self.fleet.queues}

    @property
    def runs_everywhere(self) -> bool:
        return self.verdict is not Verdict.REFUSED

    def runs_on(self, worker: str) -> bool:
        return self.judgements[self.fleet.workers[worker]].verdict is not Verdict.REFUSED

    def takers_in(self, queue: str) -> list[Judgement]:
        judgements = {kind: self.judgements[kind] for kind in self._kinds_in(queue)}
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
        return not any(kind.is_remembered for kind in self._kinds_in(queue))

    def to_json(self) -> Mapping[str, Any]:
        by_kind = {
            kind: _answer_json(kind, answer, self.judgements[kind]) for kind, answer in self.answers.items()
        }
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

    def _kinds_in(self, queue: str) -> list[WorkerProfile]:
        return [self.fleet.workers[name] for name in self.fleet.queues[queue]]

    def _queue_json(self, queue: str) -> Mapping[str, Any]:
        members, strangers = self.fleet.queues[queue], self.fleet.undescribed.get(queue, ())
        is_known = bool(members) and not strangers
        return {
            "runs": is_known and all(map(self.runs_on, members)),
            "verdict": self.judgement_in(queue).verdict.value,
            "workers": list(members),
            "undescribed": list(strangers),
        }


def _order(judgement: Judgement) -> tuple[object, ...]:
    """Sorts from the best to the worst, where ``beats`` leaves some pairs open."""
    return list(Verdict).index(judgement.verdict), judgement.is_blind, judgement.rank


def build_matrix(
    record: Record, fleet: Fleet, settings: Settings, catalog: Catalog | None = None, *, check: bool = False
) -> Matrix:
    """Plan the list for each kind of worker once, and fetch each page once."""
    catalog = catalog or Catalog(settings)
    fleet = fleet.with_kinds(lambda kind: with_python(kind, record.recorded_python))
    answers = {kind: answer_for(record, kind, settings, catalog) for kind in fleet.kinds}
    if check and not settings.offline:
        answers.update(_checked(answers, settings, catalog))
    fleet = _without_needless_memories(fleet, answers)
    answers = {kind: answers[kind] for kind in fleet.kinds}
    return Matrix(fleet, answers, functools.partial(newest_on_all, answers, record, settings, catalog))


def _without_needless_memories(fleet: Fleet, answers: Mapping[WorkerProfile, Answer]) -> Fleet:
    """In a queue with live workers, a task waits for a remembered kind only if they all refuse it."""
    judgements = {kind: judgement_on(kind, answer) for kind, answer in answers.items()}
    needless: set[str] = set()
    for queue, names in fleet.queues.items():
        judged = {name: judgements[fleet.workers[name]] for name in names}
        remembered = {name for name in names if fleet.workers[name].is_remembered}
        live = [judged[name] for name in names if name not in remembered]
        if queue in fleet.undescribed or not all(judgement.rank.is_refused for judgement in live):
            needless |= remembered
        elif live:
            needless |= {name for name in remembered if judged[name].is_blind or judged[name].rank.is_refused}
    return fleet.without(needless)


def answer_for(
    record: Record, kind: WorkerProfile, settings: Settings, catalog: Catalog, *, advises: bool = True
) -> Answer:
    """Plan the list for one kind of worker. Raises InputError: an unreadable line is no worker's fault.

    advises: whether a refusal names the releases that would run, which takes most of its time.
    """
    if shortfall := kind.shortfall:
        return shortfall
    own = kind.settings(settings)

    def predict(worker: Worker, *findings: Finding) -> Answer:
        try:
            plan = pipeline.predict(record, worker, own, catalog, advises=advises)
            own.enforce(findings)
        except (NoBuildError, CheckError) as refusal:
            return refusal
        return _on(kind, plan.with_findings(*findings))

    if not kind.uses_images:
        worker = with_nearest_python(record, kind.worker, kind.pythons or ANY_PYTHON, own, catalog)
        if worker == kind.worker:
            return predict(worker, *kind.findings)
        return predict(worker, RecordedPython(kind.worker.python_name).moved_to(worker.python, WHY))
    refusals: list[AgentTorchError] = []
    for image in images_on(kind.worker):
        answer = predict(image)
        if isinstance(answer, Plan) or holds_for_any_python(answer):
            return answer
        refusals.append(answer)
    return next(filter(is_about_the_host, refusals), refusals[0])


def _on(kind: WorkerProfile, plan: Plan) -> Answer:
    return DriverError(kind.broken, "mend that worker's driver") if kind.broken and plan.choice else plan


def _checked(
    answers: Mapping[WorkerProfile, Answer], settings: Settings, catalog: Catalog
) -> dict[WorkerProfile, Answer]:
    """Lock each plan. One that cannot be locked in time stays as it is, with a doubt."""
    from agent_torch.environment.uv import UvError
    from agent_torch.lock.check import Check

    checked: dict[WorkerProfile, Answer] = {}
    plans = {
        kind: answer for kind, answer in answers.items() if isinstance(answer, Plan) and not kind.blindness
    }
    with Check(catalog, _CHECK_SECONDS) as check:
        for kind, plan in plans.items():
            try:
                checked[kind] = _on(kind, check.lock(plan, kind.settings(settings)).plan)
            except (NoBuildError, CheckError) as refusal:
                checked[kind] = refusal
            except UvError as fault:
                doubt = Code.LINE_UNCHECKED.warning(f"the list could not be checked: {fault.message}")
                checked[kind] = plan.with_findings(doubt)
    return checked


def _answer_json(kind: WorkerProfile, answer: Answer, judgement: Judgement) -> Mapping[str, Any]:
    """A plan or a refusal, with the same keys for both."""
    judged = {"verdict": judgement.verdict.value, "remarks": kind.remarks}
    if isinstance(answer, Plan):
        return {"runs": True, **judged, **answer.outcome_json(), "error": None}
    return {
        "runs": False,
        **judged,
        **Plan(worker=kind.worker).outcome_json(),
        "error": answer.to_json(),
    }
