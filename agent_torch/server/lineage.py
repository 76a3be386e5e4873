"""The day on which a task's list was recorded.

A reset keeps ``created`` and the list. A clone keeps the list, and is created today. Its ``parent`` is the
original only if that has no parent itself, and otherwise the original's; a sweep's trials and a pipeline's
steps have their controller. So the list's first bearer is sought among ancestors and their children.
"""

from __future__ import annotations

import contextlib
from datetime import date
from typing import Any, Mapping, NamedTuple, Sequence

from agent_torch.server.client import Client, rows_at, value_at

# What ``Dates.of_row`` reads of a task.
DATE_FIELDS = ("id", "created", "parent", "script.requirements", "script.version_num")
_GENERATIONS = 10
_SIBLINGS = 50

Row = Mapping[str, Any]


class Dated(NamedTuple):
    """A day, and for people where it came from."""

    day: date
    origin: str


class Dates:
    """Dates tasks. It asks the server once for each parent, and raises what the client does."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._tasks: dict[str, Sequence[Row]] = {}
        self._children: dict[str, Sequence[Row]] = {}

    def of_task(self, task_id: str) -> Dated | None:
        return next(map(self.of_row, self._task(task_id)), None)

    def of_row(self, row: Row) -> Dated | None:
        """Date a task of which ``DATE_FIELDS`` have been read. None if the server tells no time."""
        bearers = [row]
        for _ in range(_GENERATIONS):
            parent = _parent_of(bearers[-1])
            if not parent:
                break
            same = [other for other in self._task(parent) if _has_list_of(bearers[-1], other)]
            if not same:
                bearers += [other for other in self._children_of(parent) if _has_list_of(bearers[-1], other)]
                break
            bearers += same
        dated = [(day, bearer) for bearer in bearers if (day := created_on(bearer))]
        if not dated:
            return None
        day, first = min(dated, key=lambda pair: pair[0])
        if first is row:
            return Dated(day, "when the task was created")
        return Dated(day, f"when task {first.get('id')} was created with the same list")

    def _task(self, task_id: str) -> Sequence[Row]:
        if task_id not in self._tasks:
            self._tasks[task_id] = self._find(id=[task_id])
        return self._tasks[task_id]

    def _children_of(self, parent: str) -> Sequence[Row]:
        if parent not in self._children:
            self._children[parent] = self._find(
                parent=parent, order_by=["created"], page=0, page_size=_SIBLINGS
            )
        return self._children[parent]

    def _find(self, **query: object) -> list[Row]:
        reply = self._client.insist("tasks.get_all", only_fields=DATE_FIELDS, search_hidden=True, **query)
        return rows_at(reply, "tasks")


def _parent_of(row: Row) -> str:
    return str(value_at(row, "parent.id") or row.get("parent") or "")


def created_on(row: Row) -> date | None:
    # The server's times are in UTC.
    with contextlib.suppress(ValueError):
        return date.fromisoformat(str(row.get("created"))[:10])
    return None


def _has_list_of(task: Row, other: Row) -> bool:
    """Whether a task has the other's list, or the freeze that an agent has made of it."""
    theirs = _lists(other, "pip", "conda")
    if any(theirs):
        return theirs in (_lists(task, "pip", "conda"), _lists(task, "org_pip", "org_conda"))
    # Its list is in its repository.
    commit = value_at(other, "script.version_num")
    is_alike = bool(commit) and commit == value_at(task, "script.version_num")
    return is_alike and not any(_lists(task, "pip", "conda"))


def _lists(row: Row, *keys: str) -> list[list[str]]:
    """Read lists as their words. The SDK records text, and the agent lines."""
    sections = [value_at(row, f"script.requirements.{key}") or "" for key in keys]
    return [(" ".join(map(str, text)) if isinstance(text, list) else str(text)).split() for text in sections]
