"""Moving a task out of a queue and back, so that it is neither lost nor run twice.

A call that fails may have been carried out all the same. So none is repeated blindly: the task's status
is read first, and whoever finds it changed by another leaves the task alone.
"""

from __future__ import annotations

import datetime
import time
import uuid
from typing import Any, Callable, Collection, Mapping

import attrs

from agent_torch.fleet.marks import HANDED_BACK
from agent_torch.model.errors import AgentTorchError, InputError, InstallError
from agent_torch.model.findings import Report
from agent_torch.server.client import AGENTS_PATIENCE, TIMEOUT, Client, exactly
from agent_torch.server.queues import QueueEntry, Queues
from agent_torch.server.tasks import ServerTask, TaskState

# A worker that has taken a task may start it for so long. After that it must claim it like any other.
START_SECONDS = 20
# By then the last such call has been carried out, or never will be.
STRANDED_SECONDS = START_SECONDS + 2 * TIMEOUT
# An agent without the plugin repeats a failing call at least every two minutes.
CLAIM_SECONDS = 150
# A hand-back takes less while the server works.
ABANDONED_SECONDS = 30

_LOOK_SECONDS = 5
_ABANDONED_DAYS = 7
# The second is the server's own, where it has undone a call that failed half way.
_ON_ITS_WAY = (HANDED_BACK, "failed enqueueing")


class NotTaken(Exception):
    """A call to take a task has failed, and the task may still be in its queue."""


class Transit:
    """Its methods return only when the task is somewhere, or the server has failed for hours."""

    def __init__(self, client: Client, report: Report) -> None:
        self._client, self._queues, self._report = client, Queues(client), report
        self._patiently = attrs.evolve(client, patience=AGENTS_PATIENCE).retrying

    def take(self, queue: str, entry: QueueEntry, remove_entry: Callable[[], bool]) -> bool:
        """Take a task and start it. False if another worker has it.

        Raises NotTaken after a failed call that has not brought it.
        """
        claim = f"taken by agent-torch, {uuid.uuid4().hex}"
        deadline = time.monotonic() + START_SECONDS

        def start() -> bool:
            return time.monotonic() < deadline and self._start(entry.task, claim)

        def look() -> bool:
            return self._claim(queue, entry, claim)

        try:
            if not remove_entry():
                return False
            if self._client.retrying(start):
                return True
        except InstallError as error:
            self._report(f"looking for task {entry.task}, as a call to take it has failed: {error.message}")
            if not self._patiently(look):
                raise NotTaken from error
            return True
        return self._patiently(look)

    def give_back(
        self, queue: str, task: ServerTask, fields: Mapping[str, Any], ahead: Collection[str] | None, why: str
    ) -> None:
        """Edit a running task and enqueue it, behind those of ``ahead`` or else at the end."""

        def rest() -> None:
            if self._is_unchanged(task):
                self._client.call("tasks.edit", task=task.id, force=True, **fields)
                # As a draft, since a pipeline gives up on an aborted task.
                status = {"status_reason": HANDED_BACK, "status_message": why}
                self._client.call("tasks.dequeue", task=task.id, new_status="created", **status)

        self._patiently(rest)
        self._patiently(lambda: self._enqueue(queue, task.id))
        if ahead is not None:
            self._restore_place(queue, task.id, ahead)

    def fail(self, task: ServerTask, why: str) -> None:
        """Fail a running task. A pipeline may enqueue it again at once."""

        def attempt() -> None:
            if self._is_unchanged(task):
                status = {"status_reason": "refused by agent-torch", "status_message": why}
                self._client.call("tasks.failed", task=task.id, force=True, **status)

        self._patiently(attempt)

    def rescue(self, queue: str) -> None:
        """Enqueue the drafts that daemons have left when they were stopped during a hand-back."""
        now = datetime.datetime.fromtimestamp(time.time(), datetime.timezone.utc)
        earliest = now - datetime.timedelta(days=_ABANDONED_DAYS)
        latest = now - datetime.timedelta(seconds=ABANDONED_SECONDS)
        query: dict[str, Any] = {
            "status": ["created"],
            "status_changed": [f">={earliest:%Y-%m-%dT%H:%M:%S}", f"<={latest:%Y-%m-%dT%H:%M:%S}"],
            "_all_": {"fields": ["status_reason"], "pattern": exactly(HANDED_BACK)},
        }
        for row in self._client.find("tasks", ["id", "execution.queue"], once=True, **query):
            task = str(row.get("id"))
            if TaskState.of(row).queue == queue and self._enqueue(queue, task):
                self._report(f"put task {task} back, which a stopped daemon had left as a draft")
                self._restore_place(queue, task, ahead=())

    def _start(self, task: str, claim: str) -> bool:
        try:
            self._client.call("tasks.started", task=task, force=True, status_reason=claim)
        except InputError as refusal:
            # The task is out of its queue, and the agent may have other rights.
            self._report(f"warning: could not start task {task}: {refusal.message}")
        return True

    def _claim(self, queue: str, entry: QueueEntry, claim: str) -> bool:
        """Find out whether a task is ours, after a call to take it has failed.

        One that is in no queue may be with a worker that cannot start it yet. So we start it, and wait.
        That worker would overwrite our claim, and of several that claim a task, the last gets it.
        """
        if self._stays_stranded(queue, entry):
            self._start(entry.task, claim)
        claimed_at = time.monotonic()
        while self._queues.state_of(entry.task).reason == claim:
            if time.monotonic() - claimed_at > CLAIM_SECONDS:
                return True
            time.sleep(_LOOK_SECONDS)
        return False

    def _stays_stranded(self, queue: str, entry: QueueEntry) -> bool:
        """Whether a task is queued and in no queue, for longer than a worker takes to start it."""
        first = self._queues.state_of(entry.task)
        # The Kubernetes glue moves a task to a queue of its own, and that changes its status.
        is_untouched = first.changed <= entry.added or first.reason == HANDED_BACK
        if first.status != "queued" or not is_untouched:
            return False
        seen_at = time.monotonic()
        while entry.task not in self._waiting(queue):
            if self._queues.state_of(entry.task).changed != first.changed:
                return False
            if time.monotonic() - seen_at > STRANDED_SECONDS:
                return True
            time.sleep(_LOOK_SECONDS)
        return False

    def _is_unchanged(self, task: ServerTask) -> bool:
        return self._queues.state_of(task.id).changed == task.state.changed

    def _enqueue(self, queue: str, task: str) -> bool:
        state = self._queues.state_of(task)
        if state.status != "created" or state.reason not in _ON_ITS_WAY:
            return False
        return self._queues.put_once(queue, task, status_reason=HANDED_BACK, status_message=state.message)

    def _restore_place(self, queue: str, task: str, ahead: Collection[str]) -> None:
        try:
            waiting = self._waiting(queue) if ahead else []
            place = max((number for number, other in enumerate(waiting, 1) if other in ahead), default=0)
            if place == 0:
                self._queues.move_to_front(queue, task)
            elif task in waiting[place + 1 :]:
                self._queues.move_forward(queue, task, waiting.index(task) - place)
        except AgentTorchError as error:
            self._report(f"warning: task {task} has lost its place in the queue: {error.message}")

    def _waiting(self, queue: str) -> list[str]:
        return [entry.task for entry in self._queues.entries(queue)]
