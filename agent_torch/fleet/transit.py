"""Tasks on their way into or out of a queue. A call that fails may have been carried out all the same.

No such call is repeated blindly: a task that another worker has taken meanwhile would run twice.
"""

from __future__ import annotations

import contextlib
import time
from typing import Collection, Iterator

import attrs

from agent_torch.model.errors import AgentTorchError, InstallError
from agent_torch.model.findings import Report
from agent_torch.server.client import CallRefused
from agent_torch.server.queues import Queues

# A worker marks a task as started right after it has taken it.
STRANDED_SECONDS = 30
_HANDED_BACK = "handed back by agent-torch"


@attrs.define
class _Move:
    """ahead: the tasks that were before it in the queue. None where it has no place to keep.

    message: for its status, if we are handing it back.
    missing_since: when it was first seen to be queued, and in no queue.
    """

    task: str
    queue: str
    ahead: Collection[str] | None
    message: str = ""
    missing_since: float | None = None


class Transit:
    def __init__(self, queues: Queues, report: Report) -> None:
        self._queues, self._report = queues, report
        self._moves: list[_Move] = []

    @contextlib.contextmanager
    def taking(self, queue: str, task: str, ahead: Collection[str]) -> Iterator[None]:
        """Surround a call that takes a task. If it fails, ``settle`` looks for that task."""
        try:
            yield
        except InstallError:
            self._moves.append(_Move(task, queue, ahead))
            raise

    def give_back(self, queue: str, task: str, ahead: Collection[str] | None, message: str) -> None:
        """Enqueue a task that we have started. If this raises, no other worker has it."""
        self._queues.put_to_rest(task, status_reason=_HANDED_BACK, status_message=message)
        move = _Move(task, queue, ahead, message)
        try:
            self._put(move)
        except InstallError as error:
            self._report(f"task {task} may not be in its queue yet, and is followed up: {error.message}")
            self._moves.append(move)

    def settle(self) -> bool:
        """Follow up one failed call. False while any task's whereabouts are unknown."""
        if self._moves:
            try:
                if not self._has_arrived(self._moves[0]):
                    return False
            except CallRefused as refusal:
                self._report(f"warning: cannot put task {self._moves[0].task} back: {refusal.message}")
            del self._moves[0]
        return not self._moves

    def _has_arrived(self, move: _Move) -> bool:
        state = self._queues.state_of(move.task)
        is_resting = state.status == "created" or (state.status, state.reason) == ("stopped", _HANDED_BACK)
        if move.message and is_resting:
            self._put(move)
            return True
        if (state.status, state.queue) != ("queued", move.queue):
            return True
        if move.task in self._waiting(move.queue):
            if move.message:
                self._restore_place(move)
            return True

        if move.missing_since is None:
            move.missing_since = time.monotonic()
        if time.monotonic() - move.missing_since < STRANDED_SECONDS:
            return False
        self._put(move)
        self._report(f"put task {move.task} back, which a failed call had taken out of its queue")
        return True

    def _put(self, move: _Move) -> None:
        move.missing_since = None
        self._queues.put_once(move.queue, move.task, status_reason=_HANDED_BACK, status_message=move.message)
        self._restore_place(move)

    def _restore_place(self, move: _Move) -> None:
        if move.ahead is None:
            return
        try:
            waiting = self._waiting(move.queue) if move.ahead else []
            place = max((number for number, task in enumerate(waiting, 1) if task in move.ahead), default=0)
            if place == 0:
                self._queues.move_to_front(move.queue, move.task)
            elif move.task in waiting[place + 1 :]:
                self._queues.move_forward(move.queue, move.task, waiting.index(move.task) - place)
        except AgentTorchError as error:
            self._report(f"warning: task {move.task} has lost its place in the queue: {error.message}")

    def _waiting(self, queue: str) -> list[str]:
        return [entry.task for entry in self._queues.entries(queue)]
