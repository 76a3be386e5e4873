"""Putting a task in the one of several queues that runs it best."""

from __future__ import annotations

from typing import Any, Iterator, Mapping, Sequence

import attrs

from agent_torch.fleet.deployment import Deployment
from agent_torch.fleet.matrix import MATRIX_FORMAT, Matrix, without_machine
from agent_torch.fleet.verdicts import UNKNOWN, Verdict
from agent_torch.model.errors import AgentTorchError, InputError, NoBuildError
from agent_torch.model.findings import abridged
from agent_torch.server.client import CallRefused

_INVALID_STATUS = 110
_MAX_SUGGESTED = 5


@attrs.frozen
class Placement:
    """Where a task has gone. ``matrix`` has the workers of all the queues that were named."""

    task: str
    queue: str
    matrix: Matrix

    @property
    def verdict(self) -> Verdict:
        return self.matrix.queues[self.queue]

    def to_json(self) -> Mapping[str, Any]:
        return {
            "format": MATRIX_FORMAT,
            "task": self.task,
            "queue": self.queue,
            "verdict": self.verdict.value,
            "matrix": self.matrix.to_json(),
        }

    def __str__(self) -> str:
        heading = f"task {self.task} is in {self.queue}, with the verdict: {self.verdict}"
        return "\n  ".join([heading, *dict.fromkeys(self._reasons())])

    def _reasons(self) -> Iterator[str]:
        fleet = self.matrix.fleet
        if strangers := fleet.undescribed.get(self.queue):
            yield f"it has workers without agent-torch, or without a profile: {abridged(strangers)}"
        elif not fleet.queues[self.queue]:
            yield "no worker of that queue is known, so the task may wait there"
        elif not self.matrix.is_live(self.queue):
            yield "it waits for a kind of worker that the queue remembers, and of which none is live"
        for judgement in self.matrix.takers_in(self.queue):
            if judgement.verdict is self.verdict and judgement is not UNKNOWN:
                yield from judgement.reasons


def enqueue(
    deployment: Deployment, task_reference: str, queues: str | Sequence[str], fleet_name: str, *, check: bool
) -> Placement:
    """Put the task in the first queue with the best verdict. Raises NoBuildError if all would refuse it."""
    given = queues.split(",") if isinstance(queues, str) else queues
    names = [name.strip() for name in given if name.strip()]
    if not names:
        raise InputError("no queue is named", "name them in order of preference, such as a,b")
    task = deployment.tasks.named(task_reference)
    ids = {name: deployment.queues.named(name).id for name in names}
    fleet = deployment.fleet(fleet_name, with_flags=False)
    if not fleet.queues:
        raise InputError(
            f"the fleet {fleet_name} does not say which queues its workers serve",
            "leave --fleet out, or give a fleet file with `queues`",
        )

    matrix = deployment.matrix(task, fleet.serving(names), check=check)
    candidates = matrix.best_first(names)
    if not candidates:
        others = fleet.serving([name for name in fleet.queues if name not in names])
        raise _no_queue(task.id, matrix, deployment.matrix(task, others, check=check))
    best = candidates[0]
    try:
        deployment.queues.put(ids[best], task.id)
    except CallRefused as refusal:
        if refusal.code != _INVALID_STATUS:
            raise
        if task.state.status == "queued":
            raise InputError(
                f"task {task.id} waits in another queue, and a server older than 1.17 does not move it",
                "dequeue it first",
            ) from None
        raise InputError(
            f"task {task.id} is running or has ended, so the server does not enqueue it",
            "clone it or reset it, and enqueue that",
        ) from None
    return Placement(task.id, best, matrix)


def _suggestions(matrix: Matrix) -> list[str]:
    """A hint with the live queues that have the best verdict, if the list is seen to run in any."""
    live = filter(matrix.is_live, matrix.fleet.queues)
    able = [queue for queue in matrix.best_first(live) if not matrix.judgement_in(queue).is_blind]
    if not able:
        return []
    verdict = matrix.judgement_in(able[0]).verdict
    best = [queue for queue in able if matrix.judgement_in(queue).verdict is verdict]
    return [f"enqueue it with --queue {','.join(best[:_MAX_SUGGESTED])}, where the verdict is: {verdict}"]


def _no_queue(task: str, matrix: Matrix, elsewhere: Matrix) -> NoBuildError:
    refusals = {queue: _refusal_in(matrix, queue) for queue in matrix.fleet.queues}
    queues_by_reason: dict[str, list[str]] = {}
    for queue, refusal in refusals.items():
        queues_by_reason.setdefault(without_machine(refusal.message), []).append(queue)
    reasons = [
        f"{', '.join(queues)}: {reason}".replace("\n", "\n  ") for reason, queues in queues_by_reason.items()
    ]
    hints = dict.fromkeys(hint for refusal in refusals.values() for hint in refusal.hints)
    heading = f"task {task} is not enqueued, as each queue has a worker that refuses it"
    causes = [cause for refusal in refusals.values() for cause in refusal.causes]
    return NoBuildError("\n  ".join([heading, *reasons]), *_suggestions(elsewhere), *hints, causes=causes)


def _refusal_in(matrix: Matrix, queue: str) -> AgentTorchError:
    answers = (matrix.prediction_on(name).answer for name in matrix.refusers_in(queue))
    return next(answer for answer in answers if isinstance(answer, AgentTorchError))
