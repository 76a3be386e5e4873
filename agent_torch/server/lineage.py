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
from typing import Any, Hashable, NamedTuple, Sequence

from agent_torch.record.line_syntax import parse_line
from agent_torch.server.client import Client, Row, text_at, value_at

# What ``Dates.of_row`` reads of a task.
DATE_FIELDS = ("id", "created", "parent", "script.requirements", "script.version_num")
# Where the SDK's optimizer and its pipelines keep the IDs of the tasks that they clone.
_CONTROLLER_FIELDS = ("hyperparams.General", "configuration.Pipeline")
_BASE_OF_A_STEP = re.compile(r'"base_task_id":\s*"(\w+)"')
_GENERATIONS = 10
_SIBLINGS = 50


class Dated(NamedTuple):
    """A day, and for people where it came from."""

    day: date
    origin: str


class Dates:
    """Dates tasks. It asks the server once for each parent, and raises what the client does."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._answers: dict[str, list[Row]] = {}

    def of_task(self, task_id: str) -> Dated | None:
        return next(map(self.of_row, self._task(task_id)), None)

    def of_row(self, row: Row) -> Dated | None:
        """Date a task of which ``DATE_FIELDS`` have been read. None if the server tells no time."""
        bearers = [row]
        for _ in range(_GENERATIONS):
            last = bearers[-1]
            parent = text_at(last, "parent.id", "parent")
            if not parent:
                break
            same = _sharing_a_list(last, self._task(parent)) or _sharing_a_list(last, self._bases_of(parent))
            if not same:
                children = self._find(parent=parent, order_by=["created"], page=0, page_size=_SIBLINGS)
                bearers += _sharing_a_list(last, children)
                break
            bearers += same
        dated = [(day, bearer) for bearer in bearers if (day := created_on(bearer))]
        if not dated:
            return None
        day, first = min(dated, key=lambda pair: pair[0])
        if first is row:
            return Dated(day, "when the task was created")
        return Dated(day, f"when task {first.get('id')} was created with the same list")

    def _task(self, task_id: str) -> list[Row]:
        return self._find(*_CONTROLLER_FIELDS, id=[task_id])

    def _bases_of(self, parent: str) -> list[Row]:
        ids = sorted({base for row in self._task(parent) for base in _base_ids(row)})
        return self._find(id=ids[:_SIBLINGS]) if ids else []

    def _find(self, *more_fields: str, **query: Any) -> list[Row]:
        key = repr((more_fields, query))
        if key not in self._answers:
            self._answers[key] = self._client.find("tasks", (*DATE_FIELDS, *more_fields), **query)
        return self._answers[key]


def created_on(row: Row) -> date | None:
    # The server's times are in UTC.
    with contextlib.suppress(ValueError):
        return date.fromisoformat(str(row.get("created"))[:10])
    return None


def _base_ids(controller: Row) -> list[str]:
    if of_a_sweep := text_at(controller, "hyperparams.General.opt/base_task_id.value"):
        return [of_a_sweep]
    return _BASE_OF_A_STEP.findall(text_at(controller, "configuration.Pipeline.value"))


def _sharing_a_list(task: Row, others: Sequence[Row]) -> list[Row]:
    """Find those that have the task's list, or had it until an agent put its freeze in that place."""
    # An agent records lines, and the SDK and an edit text. An edit leaves the original list behind.
    is_frozen = any(
        isinstance(value_at(task, f"script.requirements.{key}"), list) for key in ("pip", "conda")
    )
    own = _lists_of(task, with_original=is_frozen)
    return [other for other in others if own & _lists_of(other, with_original=True)]


def _lists_of(row: Row, *, with_original: bool) -> set[Hashable]:
    """Read a task's lists so that they can be compared. Its commit stands for one in its repository."""
    current = _parsed(row, "pip", "conda")
    original = _parsed(row, "org_pip", "org_conda") if with_original else None
    return set(filter(None, [current or text_at(row, "script.version_num"), original]))


def _parsed(row: Row, *keys: str) -> Hashable:
    """None if all of these sections are empty."""
    lists = tuple(_requirements_in(text_at(row, f"script.requirements.{key}")) for key in keys)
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
