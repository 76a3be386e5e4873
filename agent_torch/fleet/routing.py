"""Which task a daemon takes from a queue, and what becomes of one that its build has refused.

A task is left where it is only while a live worker of its queue may run it. The requests of a poll
are bounded, whatever the length of the queue and the size of the fleet.
"""

from __future__ import annotations

import collections
import contextlib
import time
from typing import Any, Iterator, Mapping

import attrs

from agent_torch.fleet.matrix import answer_for
from agent_torch.fleet.members import Kind
from agent_torch.fleet.profiles import LEAVES_PREFIX, id_of, kind_tagged
from agent_torch.fleet.replays import document_of, kind_for
from agent_torch.index.catalog import Catalog
from agent_torch.model.errors import AgentTorchError, InputError
from agent_torch.model.findings import Report
from agent_torch.model.settings import Settings
from agent_torch.plan import Plan
from agent_torch.server.queues import LiveWorker, QueueEntry, Queues
from agent_torch.server.tasks import HAND_BACKS, PAGE_SIZE, REFUSAL, REFUSED_BY, Demands, ServerTask, Tasks

# Workers that come and go could otherwise pass a task round for ever.
MAX_HAND_BACKS = 10
_WORKERS_SECONDS = 10
_GRACE_SECONDS = 30
# An index may have gained a build since.
_VERDICT_SECONDS = 600
_MAX_VERDICTS = 4096


class Router:
    """One daemon's view of its queues. Its methods raise AgentTorchError where the server fails."""

    def __init__(self, tasks: Tasks, worker_id: str, kind: Kind, settings: Settings, report: Report) -> None:
        # For each queue, the task at its head that this worker cannot run, and since when.
        self._leaving: dict[str, tuple[str, float]] = {}
        # For each queue, a task that the server may have taken out without telling us, and when.
        self._in_doubt: dict[str, dict[str, float]] = collections.defaultdict(dict)
        self._tasks, self._queues = tasks, Queues(tasks.client)
        self._worker_id, self._settings, self._report = worker_id, settings, report
        self._live: list[LiveWorker] = []
        self._live_at = float("-inf")
        self.become(kind)

    @property
    def left_waiting(self) -> list[str]:
        """The tasks that this worker has left for some time. Others may be counting on it in turn."""
        return [
            task for task, since in list(self._leaving.values()) if time.monotonic() - since > _GRACE_SECONDS
        ]

    def become(self, kind: Kind) -> None:
        """Judge afresh, as this kind of worker."""
        self.kind = kind
        self._verdicts: dict[tuple[Demands, Kind], bool] = {}
        self._passed_over: dict[str, set[QueueEntry]] = {}
        self._judged_since = time.monotonic()

    def next_task(self, queue: str, *, with_owner: bool = False) -> Mapping[str, Any]:
        """Take a task, and answer as ``queues.get_next_task`` does."""
        if time.monotonic() - self._judged_since > _VERDICT_SECONDS or len(self._verdicts) > _MAX_VERDICTS:
            self.become(self.kind)
        self._settle_a_doubt(queue)
        head = self._queues.head(queue)
        task = next(self._tasks.with_ids([head]), None) if head else None
        if task is None or self._may_run(task, self.kind) or not self._is_for_another(task, queue):
            self._leaving.pop(queue, None)
            if head is None:
                return {}
            with self._taking(queue, head):
                return self._queues.pop(queue, head, with_owner=with_owner)

        if self._leaving.get(queue, ("",))[0] != task.id:
            self._report(f"leaving task {task.id} in its queue, as it cannot run here")
            self._leaving[queue] = task.id, time.monotonic()
        return self._next_behind_the_head(queue)

    def hand_back(self, task: ServerTask, queue: str) -> bool:
        """Put a refused task where another worker may run it. False if there is no such place."""
        count = str(task.runtime.get(HAND_BACKS) or 0)
        hand_backs = int(count) if count.isdecimal() else 0
        refused_by = " ".join(sorted({*task.refused_by, id_of(self.kind)}))
        task = attrs.evolve(task, runtime={**task.runtime, REFUSED_BY: refused_by})
        target = self._place_for(task, queue) if hand_backs < MAX_HAND_BACKS else None
        if target is None:
            return False

        self._tasks.set_runtime(
            task.id, {REFUSAL: None, REFUSED_BY: refused_by, HAND_BACKS: str(hand_backs + 1)}
        )
        why = {
            "status_reason": "handed back by agent-torch",
            "status_message": f"{self._worker_id} cannot run it",
        }
        # A task is enqueued only from a state of rest.
        self._tasks.client.insist("tasks.stopped", task=task.id, force=True, **why)
        self._queues.put(target, task.id, **why)
        if target == queue:
            self._restore_place(queue, task.id)
        return True

    def _restore_place(self, queue: str, task: str) -> None:
        try:
            self._queues.move_to_front(queue, task)
        except AgentTorchError as error:
            self._report(f"task {task} has lost its place in the queue: {error.message}")

    @contextlib.contextmanager
    def _taking(self, queue: str, task: str) -> Iterator[None]:
        self._in_doubt[queue][task] = time.monotonic()
        yield
        del self._in_doubt[queue][task]

    def _settle_a_doubt(self, queue: str) -> None:
        """Put back a task that is queued and in no queue. Any worker that took it has started it by now."""
        doubts = self._in_doubt[queue]
        for task_id in [task for task in doubts if time.monotonic() - doubts[task] > _GRACE_SECONDS][:1]:
            task = next(self._tasks.with_ids([task_id]), None)
            if task and task.waits_in == queue and self._queues.put(queue, task_id):
                self._report(f"put task {task_id} back, which a failed call had taken out of its queue")
                self._restore_place(queue, task_id)
            del doubts[task_id]

    def _place_for(self, task: ServerTask, queue: str) -> str | None:
        rule, _, name = self._settings.on_refusal.partition(":")
        if rule == "queue":
            # Once is enough: that queue's workers may send their own refusals here.
            target = self._queues.named(name).id
            return target if target != queue and HAND_BACKS not in task.runtime else None
        return queue if rule == "auto" and self._is_for_another(task, queue) else None

    def _next_behind_the_head(self, queue: str) -> Mapping[str, Any]:
        """Look at one more page of the queue in each poll."""
        passed_over = self._passed_over.setdefault(queue, set())
        entries = self._queues.entries(queue, len(passed_over) + PAGE_SIZE)
        passed_over.intersection_update(entries)
        unseen = {entry.task: entry for entry in entries if entry not in passed_over}
        page = list(unseen)[:PAGE_SIZE]
        runnable = [task for task in self._tasks.with_ids(page) if self._may_run(task, self.kind)]
        passed_over.update(unseen[task] for task in set(page).difference(task.id for task in runnable))
        for task in runnable[:1]:
            with self._taking(queue, task.id):
                if self._queues.take(queue, task.id):
                    return {"entry": {"task": task.id}, "task_info": task.owner}
        return {}

    def _is_for_another(self, task: ServerTask, queue: str) -> bool:
        # A driver may be mended, and its queue must not be emptied meanwhile.
        if self.kind.broken:
            return True
        is_recent = time.monotonic() - self._live_at < _WORKERS_SECONDS
        if is_recent and self._has_taker(task, queue):
            return True
        # No task is failed on old news.
        self._live, self._live_at = self._queues.live_workers(), time.monotonic()
        return self._has_taker(task, queue)

    def _has_taker(self, task: ServerTask, queue: str) -> bool:
        """A worker without the plugin takes anything. One that has itself left the task knows best."""
        others = (worker for worker in self._live if queue in worker.queues and worker.id != self._worker_id)
        kinds = {kind_tagged(worker.tags) for worker in others if LEAVES_PREFIX + task.id not in worker.tags}
        return any(kind is None or self._may_run(task, kind) for kind in kinds)

    def _may_run(self, task: ServerTask, kind: Kind) -> bool:
        if id_of(kind) in task.refused_by:
            return False
        if (task.demands, kind) not in self._verdicts:
            self._verdicts[task.demands, kind] = self._judge(task.demands, kind)
        return self._verdicts[task.demands, kind]

    def _judge(self, demands: Demands, kind: Kind) -> bool:
        """By the pip list alone: a conda list is left to conda, and an image is not seen from here."""
        demands = attrs.evolve(demands, conda="", image="")
        try:
            kind = kind_for(kind, demands)
            answer = answer_for(
                document_of(demands, "the task"), kind, self._settings, Catalog(self._settings)
            )
        except InputError:
            # It fails on any worker, and the first that takes it says why.
            return True
        return bool(kind.doubt) or isinstance(answer, Plan)
