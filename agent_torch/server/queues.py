"""The server's queues, and the live workers that serve them."""

from __future__ import annotations

import contextlib
import datetime
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

import attrs

from agent_torch.model.errors import InputError
from agent_torch.model.findings import abridged
from agent_torch.server.client import CallRefused, Client, exactly, rows_at, value_at
from agent_torch.server.tasks import STATE_FIELDS, TaskState

# Daemons report every 30 s, also while they run a task.
LIVE_SECONDS = 120
# By default the server drops a worker after so long without a report.
LISTED_SECONDS = 600
# A worker's tag, followed by the ID of a queue from which it takes nothing for now.
RESTS_PREFIX = "agent-torch-rests:"
# The server cuts any longer answer short, without a word.
_PAGE_SIZE = 500
_MAX_PAGES = 20
_NOT_IN_THE_QUEUE = 703
_IN_THE_QUEUE = 706
_UNDER_WAY = ("queued", "in_progress")


class Queue(NamedTuple):
    id: str
    name: str
    metadata: Mapping[str, str]


class LiveWorker(NamedTuple):
    """``queues`` has the IDs of those that it takes tasks from. ``reported_at`` is by the server's clock."""

    id: str
    queues: Sequence[str]
    tags: Sequence[str]
    reported_at: float


class QueueEntry(NamedTuple):
    """A task can be edited only outside a queue, so ``added`` tells its versions apart."""

    task: str
    added: str


class QueueListing(NamedTuple):
    entries: list[QueueEntry]
    metadata: Mapping[str, str]


@attrs.frozen
class Queues:
    client: Client

    def all(self) -> list[Queue]:
        queues: list[Queue] = []
        for page in range(_MAX_PAGES):
            found = self._found(page=page, page_size=_PAGE_SIZE, order_by=["id"])
            queues += found
            if len(found) < _PAGE_SIZE:
                break
        return queues

    def named(self, name: str) -> Queue:
        for queue in self._found(name=exactly(name)):
            return queue
        names = abridged(sorted(queue.name for queue in self.all()), 12)
        raise InputError(f"{self.client} has no queue {name!r}", f"its queues are: {names or 'none'}")

    def live_workers(self, seconds: int = LIVE_SECONDS) -> list[LiveWorker]:
        rows = rows_at(self.client.insist("workers.get_all", last_seen=seconds), "workers")
        return list(map(_live_worker, rows))

    def listing(self, queue: str, limit: int | None = None) -> QueueListing:
        """The first entries of a queue, or all, and its metadata."""
        reply = self.client.insist(
            "queues.get_by_id", queue=queue, **({"max_task_entries": limit} if limit else {})
        )
        entries = [
            QueueEntry(str(value_at(row, "task.id") or row.get("task")), str(row.get("added")))
            for row in rows_at(reply, "queue.entries")[:limit]
        ]
        return QueueListing(entries, _metadata(reply.get("queue") or {}))

    def entries(self, queue: str, limit: int | None = None) -> list[QueueEntry]:
        return self.listing(queue, limit).entries

    def pop(self, queue: str, task: str, *, with_owner: bool = False) -> Mapping[str, Any]:
        """Take the head, if it still is this task. The answer is that of ``queues.get_next_task``."""
        return self.client.call("queues.get_next_task", queue=queue, task=task, get_task_info=with_owner)

    def take(self, queue: str, task: str) -> bool:
        """Take a task from anywhere. Of several workers that try, one gets it."""
        with _unless(_NOT_IN_THE_QUEUE):
            return bool(self.client.call("queues.remove_task", queue=queue, task=task).get("removed"))
        return False

    def state_of(self, task: str) -> TaskState:
        reply = self.client.insist("tasks.get_all", id=[task], only_fields=STATE_FIELDS, search_hidden=True)
        return TaskState.of(next(iter(rows_at(reply, "tasks")), None))

    def put(self, queue: str, task: str) -> bool:
        """Enqueue a task, and again while the server is busy. False if it is there already."""
        has_tried = False

        def attempt() -> bool:
            nonlocal has_tried
            # Only the answer may have been lost, and then a worker may have the task by now.
            if has_tried and (state := self.state_of(task)).queue == queue and state.status in _UNDER_WAY:
                return True
            has_tried = True
            return self.put_once(queue, task)

        return self.client.retrying(attempt)

    def put_once(self, queue: str, task: str, **status: str) -> bool:
        with _unless(_IN_THE_QUEUE):
            self.client.call("tasks.enqueue", task=task, queue=queue, **status)
            return True
        return False

    def move_to_front(self, queue: str, task: str) -> None:
        """Move a task, unless a worker has taken it already."""
        with _unless(_NOT_IN_THE_QUEUE):
            self.client.insist("queues.move_task_to_front", queue=queue, task=task)

    def move_forward(self, queue: str, task: str, places: int) -> None:
        with _unless(_NOT_IN_THE_QUEUE):
            self.client.call("queues.move_task_forward", queue=queue, task=task, count=places)

    def set_metadata(self, queue: str, key: str, value: str) -> None:
        item = {"key": key, "type": "str", "value": value}
        self.client.insist("queues.add_or_update_metadata", queue=queue, metadata=[item])

    def delete_metadata(self, queue: str, keys: Sequence[str]) -> None:
        self.client.insist("queues.delete_metadata", queue=queue, keys=keys)

    def _found(self, **query: Any) -> list[Queue]:
        reply = self.client.insist(
            "queues.get_all", only_fields=["id", "name", "metadata"], search_hidden=True, **query
        )
        return [
            Queue(str(row.get("id")), str(row.get("name")), _metadata(row))
            for row in rows_at(reply, "queues")
        ]


@contextlib.contextmanager
def _unless(code: int) -> Iterator[None]:
    try:
        yield
    except CallRefused as refusal:
        if refusal.code != code:
            raise


def _live_worker(row: Mapping[str, Any]) -> LiveWorker:
    tags = list(map(str, row.get("tags") or ()))
    queues = [str(queue.get("id")) for queue in rows_at(row, "queues")]
    served = [queue for queue in queues if RESTS_PREFIX + queue not in tags]
    return LiveWorker(str(row.get("id")), served, tags, timestamp_of(row.get("last_activity_time")))


def timestamp_of(moment: object) -> float:
    """Read one of the server's times, which are in UTC. 0 for anything else."""
    with contextlib.suppress(ValueError):
        return datetime.datetime.fromisoformat(f"{str(moment)[:19]}+00:00").timestamp()
    return 0


def _metadata(queue: Mapping[str, Any]) -> dict[str, str]:
    """Older servers give a list of items, and newer ones a mapping of them."""
    items = queue.get("metadata") or ()
    return {
        str(value_at(item, "key")): str(value_at(item, "value"))
        for item in (items.values() if isinstance(items, Mapping) else items)
    }
