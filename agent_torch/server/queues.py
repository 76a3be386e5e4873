"""The server's queues, and the live workers that serve them."""

from __future__ import annotations

import contextlib
import datetime
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

import attrs

from agent_torch.model.errors import InputError
from agent_torch.model.findings import abridged
from agent_torch.server.client import CallRefused, Client, Row, exactly, rows_at, text_at, value_at
from agent_torch.server.tasks import STATE_FIELDS, TaskState

# Daemons report every 30 s, also while they run a task.
LIVE_SECONDS = 120
# By default the server drops a worker after so long without a report.
LISTED_SECONDS = 600
# A worker's tag, followed by the ID of a queue from which it takes nothing for now.
RESTS_PREFIX = "agent-torch-rests:"
# The server cuts any longer answer short, without a word.
_PAGE_SIZE = 500
_MAX_QUEUES = 10_000
_FIELDS = ("id", "name", "metadata")
_NOT_IN_THE_QUEUE = 703
_IN_THE_QUEUE = 706
_UNDER_WAY = ("queued", "in_progress")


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


class Queue(NamedTuple):
    """``entries`` has only those that were asked for."""

    id: str
    name: str
    metadata: Mapping[str, str]
    entries: list[QueueEntry]


@attrs.frozen
class Queues:
    client: Client

    def all(self) -> list[Queue]:
        rows = self.client.find_all("queues", _FIELDS, _PAGE_SIZE, _MAX_QUEUES, order_by=["id"])
        return list(map(_queue, rows))

    def named(self, name: str) -> Queue:
        for row in self.client.find("queues", _FIELDS, name=exactly(name)):
            return _queue(row)
        names = abridged(sorted(queue.name for queue in self.all()), 12)
        raise InputError(f"{self.client} has no queue {name!r}", f"its queues are: {names or 'none'}")

    def live_workers(self, seconds: int = LIVE_SECONDS) -> list[LiveWorker]:
        rows = rows_at(self.client.insist("workers.get_all", last_seen=seconds), "workers")
        return list(map(_live_worker, rows))

    def listing(self, queue: str, limit: int | None = None) -> Queue:
        """Read a queue with its first entries, or all."""
        options = {"max_task_entries": limit} if limit else {}
        return _queue(self.client.insist("queues.get_by_id", queue=queue, **options).get("queue"), limit)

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
        return TaskState.of(next(iter(self.client.find("tasks", STATE_FIELDS, id=[task])), None))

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


@contextlib.contextmanager
def _unless(code: int) -> Iterator[None]:
    try:
        yield
    except CallRefused as refusal:
        if refusal.code != code:
            raise


def _live_worker(row: Row) -> LiveWorker:
    tags = list(map(str, row.get("tags") or ()))
    queues = [str(queue.get("id")) for queue in rows_at(row, "queues")]
    served = [queue for queue in queues if RESTS_PREFIX + queue not in tags]
    return LiveWorker(str(row.get("id")), served, tags, timestamp_of(row.get("last_activity_time")))


def timestamp_of(moment: object) -> float:
    """Read one of the server's times, which are in UTC. 0 for anything else."""
    with contextlib.suppress(ValueError):
        return datetime.datetime.fromisoformat(f"{str(moment)[:19]}+00:00").timestamp()
    return 0


def _queue(row: object, limit: int | None = None) -> Queue:
    # Older servers give a list of items, and newer ones a mapping of them.
    items = value_at(row, "metadata")
    metadata = items.values() if isinstance(items, Mapping) else rows_at(row, "metadata")
    entries = rows_at(row, "entries")[:limit]
    return Queue(
        id=text_at(row, "id"),
        name=text_at(row, "name"),
        metadata={text_at(item, "key"): text_at(item, "value") for item in metadata},
        entries=[QueueEntry(text_at(entry, "task.id", "task"), str(entry.get("added"))) for entry in entries],
    )
