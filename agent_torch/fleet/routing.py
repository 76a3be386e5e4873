"""Which task a daemon takes from a queue, and what becomes of one that its build has refused.

A task is left where it is only while a live worker of its queue may run it. The requests of a poll
are bounded, whatever the length of the queue and the size of the fleet.
"""

from __future__ import annotations

import hashlib
import time
from typing import Any, Mapping, NamedTuple

import attrs

from agent_torch.fleet.matrix import answer_for
from agent_torch.fleet.members import Kind
from agent_torch.fleet.profiles import LEAVES_PREFIX, id_of, kind_tagged
from agent_torch.fleet.replays import document_of, kind_for
from agent_torch.fleet.transit import Transit
from agent_torch.index.catalog import Catalog
from agent_torch.model.errors import AgentTorchError, unexpected
from agent_torch.model.findings import Report
from agent_torch.model.settings import Settings
from agent_torch.plan import Plan
from agent_torch.server.queues import LiveWorker, QueueEntry, Queues
from agent_torch.server.tasks import HAND_BACKS, PAGE_SIZE, REFUSAL, REFUSED_BY, Demands, ServerTask, Tasks

# Workers that come and go could otherwise pass a task round for ever.
MAX_HAND_BACKS = 10
# How often in one poll another worker may be quicker.
MAX_RACES = 3
WORKERS_SECONDS = 10
GRACE_SECONDS = 30
# An index may have gained a build since.
VERDICT_SECONDS = 600
_MAX_VERDICTS = 4096
# The server lists workers and entries only from the start, so a longer list is asked for less often.
_WORKERS_A_SECOND, _ENTRIES_A_SECOND = 20, 200


class _Left(NamedTuple):
    task: str
    since: float


@attrs.define
class _Search:
    """How far one queue has been searched for a task that runs here."""

    passed_over: set[QueueEntry] = attrs.field(factory=set)
    begun: float = attrs.field(factory=lambda: time.monotonic())
    rests_until: float = float("-inf")


class Router:
    """One daemon's view of its queues. Its methods raise AgentTorchError where the server fails."""

    def __init__(self, tasks: Tasks, worker_id: str, kind: Kind, settings: Settings, report: Report) -> None:
        self._tasks, self._queues = tasks, Queues(tasks.client)
        self._worker_id, self._settings, self._report = worker_id, settings, report
        self.transit = Transit(self._queues, report)
        self._live: list[LiveWorker] = []
        self._live_at = float("-inf")
        # The last task that was taken from behind the head, and those before it.
        self._ahead_of: dict[str, frozenset[str]] = {}
        self.become(kind)

    @property
    def left_waiting(self) -> list[str]:
        """The tasks that this worker has left for some time. Others may be counting on it in turn."""
        return [
            left.task for left in list(self._left.values()) if time.monotonic() - left.since > GRACE_SECONDS
        ]

    def become(self, kind: Kind) -> None:
        """Judge afresh, as this kind of worker."""
        self.kind = kind
        # For each queue, the task at its head that this worker cannot run.
        self._left: dict[str, _Left] = {}
        self._searches: dict[str, _Search] = {}
        self._forget_verdicts()

    def next_task(self, queue: str, *, with_owner: bool = False) -> Mapping[str, Any]:
        """Take a task, and answer as ``queues.get_next_task`` does."""
        if time.monotonic() - self._judged_since > VERDICT_SECONDS or len(self._verdicts) > _MAX_VERDICTS:
            self._forget_verdicts()
        self._ahead_of = {}
        for _ in range(MAX_RACES):
            head = self._queues.head(queue)
            task = next(self._tasks.with_ids([head]), None) if head else None
            if task and not self._runs_here(task) and self._is_for_another(task, queue):
                self._leave(task, queue)
                return self._next_behind_the_head(queue)
            self._left.pop(queue, None)
            if head is None:
                break
            with self.transit.taking(queue, head, ()):
                answer = self._queues.pop(queue, head, with_owner=with_owner)
            if answer.get("entry"):
                return answer
        return {}

    def hand_back(self, task: ServerTask, queue: str, *, is_local: bool = False) -> bool:
        """Put a refused task where another worker may run it. False if there is no such place.

        is_local: whether the fault is this machine's, so that a worker of the same kind may do better.
        """
        count = str(task.runtime.get(HAND_BACKS) or 0)
        hand_backs = int(count) if count.isdecimal() else 0
        mark = _mark_of(self._worker_id) if is_local and not self.kind.broken else id_of(self.kind)
        refused_by = " ".join(sorted({*task.refused_by, mark}))
        task = attrs.evolve(task, runtime={**task.runtime, REFUSED_BY: refused_by})
        target = self._place_for(task, queue) if hand_backs < MAX_HAND_BACKS else None
        if target is None:
            return False

        self._tasks.set_runtime(
            task.id, {REFUSAL: None, REFUSED_BY: refused_by, HAND_BACKS: str(hand_backs + 1)}
        )
        ahead = self._ahead_of.get(task.id, ()) if target == queue else None
        self.transit.give_back(target, task.id, ahead, f"{self._worker_id} cannot run it")
        return True

    def _place_for(self, task: ServerTask, queue: str) -> str | None:
        rule, _, name = self._settings.on_refusal.partition(":")
        if rule == "auto" or self.kind.broken:
            return queue if self._is_for_another(task, queue) else None
        # Once is enough: that queue's workers may send their own refusals here.
        if rule != "queue" or HAND_BACKS in task.runtime:
            return None
        target = self._queues.named(name).id
        return target if target != queue else None

    def _leave(self, task: ServerTask, queue: str) -> None:
        left = self._left.get(queue)
        if left is None or left.task != task.id:
            self._report(f"leaving task {task.id} in its queue, as it cannot run here")
            self._left[queue] = _Left(task.id, time.monotonic())

    def _next_behind_the_head(self, queue: str) -> Mapping[str, Any]:
        """Look at one more page of the queue in each poll."""
        search = self._searches.setdefault(queue, _Search())
        if time.monotonic() < search.rests_until:
            return {}
        entries = self._queues.entries(queue, len(search.passed_over) + PAGE_SIZE)
        search.passed_over.intersection_update(entries)
        page = [entry for entry in entries if entry not in search.passed_over][:PAGE_SIZE]
        tasks = self._tasks.with_ids([entry.task for entry in page])
        runnable = {task.id: task for task in tasks if self._runs_here(task)}
        search.passed_over.update(entry for entry in page if entry.task not in runnable)
        if len(page) < PAGE_SIZE and not runnable:
            search.rests_until = time.monotonic() + len(entries) // _ENTRIES_A_SECOND
            # Only from the end, or a very long queue would never be searched to there.
            if time.monotonic() - search.begun > VERDICT_SECONDS:
                del self._searches[queue]

        order = [entry.task for entry in entries]
        for task in list(runnable.values())[:MAX_RACES]:
            ahead = frozenset(order[: order.index(task.id)])
            with self.transit.taking(queue, task.id, ahead):
                is_ours = self._queues.take(queue, task.id)
            if is_ours:
                self._ahead_of = {task.id: ahead}
                return {"entry": {"task": task.id}, "task_info": task.owner}
        return {}

    def _is_for_another(self, task: ServerTask, queue: str) -> bool:
        # A driver may be mended, and its queue must not be emptied meanwhile.
        if self.kind.broken:
            return True
        age = time.monotonic() - self._live_at
        if age < max(WORKERS_SECONDS, len(self._live) / _WORKERS_A_SECOND) and self._has_taker(task, queue):
            return True
        # No task is failed on old news.
        self._live, self._live_at = self._queues.live_workers(), time.monotonic()
        return self._has_taker(task, queue)

    def _has_taker(self, task: ServerTask, queue: str) -> bool:
        """A worker without the plugin takes anything. One that has itself left the task knows best."""
        refused_by, kinds = task.refused_by, set()
        for worker in self._live:
            if queue not in worker.queues or worker.id == self._worker_id:
                continue
            if LEAVES_PREFIX + task.id not in worker.tags and _mark_of(worker.id) not in refused_by:
                kinds.add(kind_tagged(worker.tags))
        return any(kind is None or self._may_run(task, kind) for kind in kinds)

    def _runs_here(self, task: ServerTask) -> bool:
        return _mark_of(self._worker_id) not in task.refused_by and self._may_run(task, self.kind)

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
            answer = answer_for(document_of(demands, "the task"), kind, self._settings, self._catalog)
        except AgentTorchError:
            # This is no worker's fault, and the first that takes the task says why.
            return True
        except Exception as error:  # noqa: BLE001 (one task must not keep the others from being routed)
            self._report(f"warning: cannot tell where a task runs: {unexpected(error)}")
            return True
        return bool(kind.doubt) or isinstance(answer, Plan)

    def _forget_verdicts(self) -> None:
        self._verdicts: dict[tuple[Demands, Kind], bool] = {}
        self._catalog = Catalog(self._settings)
        self._judged_since = time.monotonic()


def _mark_of(worker_id: str) -> str:
    """Stands for one worker among the IDs of kinds. A worker's own ID may have spaces."""
    return "worker-" + hashlib.sha256(worker_id.encode(errors="replace")).hexdigest()[:10]
