"""The day on which a task's list was recorded.

A reset keeps ``created`` and the list. A clone keeps the list, and is created today. Its ``parent`` is the
original only if that has no parent itself, and otherwise the original's; a sweep's trials and a pipeline's
steps have their controller. So the list's first bearer is sought among ancestors, the tasks that a controller
names as its bases, and the ancestors' children.
"""

from __future__ import annotations

import contextlib
import functools
import re
from datetime import date
from typing import Any, Hashable, Mapping, NamedTuple, Sequence

from agent_torch.record.line_syntax import parse_line
from agent_torch.server.client import Client, rows_at, value_at

# What ``Dates.of_row`` reads of a task.
DATE_FIELDS = ("id", "created", "parent", "script.requirements", "script.version_num")
# Where the SDK's optimizer and its pipelines keep the IDs of the tasks that they clone.
_CONTROLLER_FIELDS = ("hyperparams.General", "configuration.Pipeline")
_BASE_OF_A_STEP = re.compile(r'"base_task_id":\s*"(\w+)"')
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
        self._bases: dict[str, Sequence[Row]] = {}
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
            last = bearers[-1]
            same = _sharing_a_list(last, self._task(parent)) or _sharing_a_list(last, self._bases_of(parent))
            if not same:
                bearers += _sharing_a_list(last, self._children_of(parent))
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
            self._tasks[task_id] = self._find(*_CONTROLLER_FIELDS, id=[task_id])
        return self._tasks[task_id]

    def _bases_of(self, parent: str) -> Sequence[Row]:
        if parent not in self._bases:
            ids = sorted({base for row in self._task(parent) for base in _base_ids(row)})
            self._bases[parent] = self._find(id=ids[:_SIBLINGS]) if ids else []
        return self._bases[parent]

    def _children_of(self, parent: str) -> Sequence[Row]:
        if parent not in self._children:
            self._children[parent] = self._find(
                parent=parent, order_by=["created"], page=0, page_size=_SIBLINGS
            )
        return self._children[parent]

    def _find(self, *more_fields: str, **query: object) -> list[Row]:
        fields = (*DATE_FIELDS, *more_fields)
        reply = self._client.insist("tasks.get_all", only_fields=fields, search_hidden=True, **query)
        return rows_at(reply, "tasks")


def _parent_of(row: Row) -> str:
    return str(value_at(row, "parent.id") or row.get("parent") or "")


def created_on(row: Row) -> date | None:
    # The server's times are in UTC.
    with contextlib.suppress(ValueError):
        return date.fromisoformat(str(row.get("created"))[:10])
    return None


def _base_ids(controller: Row) -> list[str]:
    if of_a_sweep := value_at(controller, "hyperparams.General.opt/base_task_id.value"):
        return [str(of_a_sweep)]
    return _BASE_OF_A_STEP.findall(str(value_at(controller, "configuration.Pipeline.value")))


def _sharing_a_list(task: Row, others: Sequence[Row]) -> list[Row]:
    """Find those that have the task's list, or had it until an agent put its freeze in that place."""
    own = _lists_of(task, with_original=_has_a_freeze(task))
    return [other for other in others if own & _lists_of(other, with_original=True)]


def _has_a_freeze(row: Row) -> bool:
    """An agent records lines, and the SDK and an edit text. An edit leaves the original list behind."""
    return any(isinstance(value_at(row, f"script.requirements.{key}"), list) for key in ("pip", "conda"))


def _lists_of(row: Row, *, with_original: bool) -> set[Hashable]:
    """Read a task's lists so that they can be compared. Its commit stands for one in its repository."""
    current = _parsed(row, "pip", "conda")
    original = _parsed(row, "org_pip", "org_conda") if with_original else None
    return set(filter(None, [current or str(value_at(row, "script.version_num") or ""), original]))


def _parsed(row: Row, *keys: str) -> Hashable:
    """None if all of these sections are empty."""
    sections = [value_at(row, f"script.requirements.{key}") or "" for key in keys]
    texts = ["\n".join(map(str, text)) if isinstance(text, list) else str(text) for text in sections]
    lists = tuple(map(_requirements_in, texts))
    return lists if any(lists) else None


@functools.lru_cache(maxsize=64)
def _requirements_in(text: str) -> frozenset[str]:
    """Spell each line in one way, whatever its blanks, its comment and the spelling of its name."""
    spellings = set()
    for line in map(parse_line, text.splitlines()):
        parts = [line.name, str(sorted(line.extras)), line.versions, line.marker]
        spelled = "|".join(parts) if line.name and not line.url else line.code
        spellings.add("".join(spelled.split()))
    return frozenset(spellings - {""})
