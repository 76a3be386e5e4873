"""What each worker of a fleet would make of a record."""

from __future__ import annotations

import functools
from typing import Any, Callable, Mapping

import attrs

from agent_torch import pipeline
from agent_torch.fleet.common_torch import Common, newest_on_all
from agent_torch.fleet.members import Fleet, Kind
from agent_torch.fleet.verdicts import Answer, Verdict, verdict_on, worst
from agent_torch.index.catalog import Catalog
from agent_torch.model.errors import CheckError, DriverError, NoBuildError
from agent_torch.model.findings import Code
from agent_torch.model.line import Record
from agent_torch.model.settings import Settings
from agent_torch.plan import Plan

MATRIX_FORMAT = 1
_CHECK_SECONDS = 30


@attrs.frozen(repr=False, slots=False)
class Matrix:
    """A fleet's answers to one list. ``verdict``, ``workers``, ``queues`` and ``to_json`` are public."""

    fleet: Fleet
    answers: Mapping[Kind, Answer]
    find_newest: Callable[[], Common | None]

    @functools.cached_property
    def newest(self) -> Common | None:
        """The newest torch that runs on all. It is found on demand, as that takes longer than the answers."""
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
    if check and not settings.offline:
        answers.update(_checked(answers, settings, catalog))
    return Matrix(fleet, answers, functools.partial(newest_on_all, answers, record, settings, catalog))


def answer_for(record: Record, kind: Kind, settings: Settings, catalog: Catalog) -> Answer:
    """Plan the list for one kind of worker. Raises InputError: an unreadable line is no worker's fault."""
    if shortfall := kind.shortfall:
        return shortfall
    own = kind.settings(settings)
    try:
        plan = pipeline.predict(record, kind.worker, own, catalog).with_findings(*kind.findings)
        own.enforce(kind.findings)
    except (NoBuildError, CheckError) as refusal:
        return refusal
    return _on(kind, plan)


def _on(kind: Kind, plan: Plan) -> Answer:
    return DriverError(kind.broken, "mend that worker's driver") if kind.broken and plan.choice else plan


def _checked(answers: Mapping[Kind, Answer], settings: Settings, catalog: Catalog) -> dict[Kind, Answer]:
    """Lock each plan. One that cannot be locked in time stays as it is, with a doubt."""
    from agent_torch.environment.uv import UvError
    from agent_torch.lock.check import Check

    checked: dict[Kind, Answer] = {}
    plans = {kind: answer for kind, answer in answers.items() if isinstance(answer, Plan)}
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


def _answer_json(kind: Kind, answer: Answer) -> Mapping[str, Any]:
    """A plan or a refusal, with the same keys for both."""
    judged = {"verdict": verdict_on(kind, answer).value, "remarks": kind.remarks}
    if isinstance(answer, Plan):
        return {"runs": True, **judged, **answer.outcome_json(), "error": None}
    return {
        "runs": False,
        **judged,
        **Plan(worker=kind.worker).outcome_json(),
        "error": answer.to_json(),
    }
