"""Tasks as the server holds them."""

from __future__ import annotations

import functools
import hashlib
import re
from datetime import date
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

import attrs

from agent_torch.model.credentials import excerpt
from agent_torch.model.errors import InputError
from agent_torch.model.gpu_needs import is_ours
from agent_torch.model.python_choice import RecordedPython
from agent_torch.server.client import Client, Row, exactly, text_at, value_at
from agent_torch.server.lineage import DATE_FIELDS, Dates, created_on
from agent_torch.settings.layers import VARIABLE_PREFIX

PAGE_SIZE = 200
MAX_TASKS = 10_000
# The SDK stores a diff of up to 500 KB, so a whole page of them may be more than a reply can hold.
_DIFFS_AT_ONCE = 50

STATE_FIELDS = ("status", "status_reason", "status_message", "status_changed", "execution.queue")

_SOURCE_FIELDS = ("script.repository", "script.branch", "script.tag", "script.working_dir")
_FIELDS = (
    *DATE_FIELDS,
    *STATE_FIELDS,
    *_SOURCE_FIELDS,
    *("name", "user", "company", "tags", "runtime", "container", "script.binary"),
    *("hyperparams.Environment", "hyperparams.properties"),
)
_TORCH_PIN = re.compile(r"^\s*torch\s*(@|==\s*\d[\w.+]*(\s|;|$))", re.MULTILINE | re.IGNORECASE)
_IN_PAGE_ADDRESS = re.compile(r"/(?:experiments|tasks)/(\w+)")


@attrs.frozen(cache_hash=True, kw_only=True)
class Demands:
    """All of a task that decides where it runs. The trials of a sweep have the same.

    pip, conda: its two lists.
    variables: its Environment parameters that are settings of ours.
    properties: its user properties that are meant for us.
    has_repository: whether it has one.
    in_repository: whether an agent would take its requirements from its repository.
    day: when its own list was recorded. Until ``dated`` has asked, it is when the task was created,
        and None for a list that pins torch, as the day then changes no verdict.
    """

    pip: str = ""
    conda: str = ""
    python: RecordedPython = attrs.field(factory=RecordedPython)
    image: str = ""
    variables: frozenset[tuple[str, str]] = frozenset()
    properties: frozenset[tuple[str, str]] = frozenset()
    has_repository: bool = False
    in_repository: bool = False
    day: date | None = None
    day_origin: str = attrs.field(default="", eq=False)


class TaskState(NamedTuple):
    """``queue`` is the ID of the last that it was put in. All are empty for a task that is gone."""

    status: str
    reason: str
    message: str
    changed: str
    queue: str

    @classmethod
    def of(cls, row: object) -> TaskState:
        return cls(*(text_at(row, field) for field in STATE_FIELDS))


@attrs.frozen(kw_only=True)
class ServerTask:
    """A task, as far as routing and verdicts need it.

    owner: the IDs of its user and company.
    source: its repository, branch, tag and folder.
    overwritten: the fields that an agent writes to before the task starts, as ``tasks.edit`` takes them.
    row: all of it that was read.
    diff_digest: tells its uncommitted changes from others. It may ask the server, and raise as that does.
    """

    id: str
    name: str
    demands: Demands
    runtime: Mapping[str, Any]
    tags: Sequence[str]
    owner: Mapping[str, Any]
    state: TaskState
    source: tuple[str, ...]
    commit: str
    overwritten: Mapping[str, Any]
    row: Row = attrs.field(repr=False)
    diff_digest: Callable[[], str] = attrs.field(eq=False, repr=False)


class _Diffs:
    """The uncommitted changes to some tasks' repositories. They are large, so they are read on demand."""

    def __init__(self, client: Client, rows: Sequence[Row]) -> None:
        self._client = client
        self._unread = [str(row.get("id")) for row in rows if value_at(row, "script.repository")]
        self._digests: dict[str, str] = {}

    def digest_of(self, task_id: str) -> str:
        if task_id in self._unread:
            start = self._unread.index(task_id) // _DIFFS_AT_ONCE * _DIFFS_AT_ONCE
            batch = slice(start, start + _DIFFS_AT_ONCE)
            for row in self._client.find("tasks", ["id", "script.diff"], once=True, id=self._unread[batch]):
                diff = text_at(row, "script.diff").encode(errors="replace")
                self._digests[str(row.get("id"))] = hashlib.sha256(diff).hexdigest()
            del self._unread[batch]
        return self._digests.get(task_id, "")


@attrs.frozen
class Tasks:
    """The server's tasks, read as an agent with these ``agent.package_manager`` keys would."""

    client: Client
    package_manager: Mapping[str, Any] = attrs.field(factory=dict)

    def named(self, reference: str) -> ServerTask:
        """The task with this ID, or at this address of the web UI."""
        in_address = _IN_PAGE_ADDRESS.search(reference)
        task_id = in_address[1] if in_address else reference.strip()
        if not re.fullmatch(r"[\w-]{1,128}", task_id, re.ASCII):
            shown = excerpt(task_id, 80)
            raise InputError(f"{shown!r} is not a task ID", "copy the ID, or the address of the task's page")
        for task in self._read(self.client.find("tasks", _FIELDS, id=[task_id])):
            return task
        raise InputError(
            f"{self.client} has no task {task_id}", "check the ID, and the workspace of the credentials"
        )

    def with_ids(self, ids: Sequence[str]) -> Iterator[ServerTask]:
        """The tasks with these IDs, but for those that are gone. It asks for ``PAGE_SIZE`` at a time."""
        for start in range(0, len(ids), PAGE_SIZE):
            page = ids[start : start + PAGE_SIZE]
            found = {
                task.id: task for task in self._read(self.client.find("tasks", _FIELDS, once=True, id=page))
            }
            yield from (found[task_id] for task_id in page if task_id in found)

    def of_project(self, name: str) -> list[ServerTask]:
        """A project's tasks that are not archived, the latest first, up to ``MAX_TASKS``."""
        projects = [row.get("id") for row in self.client.find("projects", ["id"], name=exactly(name))]
        if not projects:
            raise InputError(
                f"{self.client} has no project {name!r}", "give its whole name, such as team/vision"
            )
        query = {"project": projects, "system_tags": ["-archived"], "order_by": ["-last_update", "id"]}
        return self._read(self.client.find_all("tasks", _FIELDS, PAGE_SIZE, MAX_TASKS, **query))

    def _read(self, rows: Sequence[Row]) -> list[ServerTask]:
        diffs = _Diffs(self.client, rows)
        return [
            ServerTask(
                id=str(row.get("id")),
                name=text_at(row, "name"),
                demands=self._demands(row),
                runtime=_block_at(row, "runtime"),
                tags=row.get("tags") or (),
                state=TaskState.of(row),
                source=tuple(text_at(row, field) for field in _SOURCE_FIELDS),
                commit=text_at(row, "script.version_num"),
                overwritten=_overwritten(row),
                row=row,
                owner={key: text_at(row, f"{key}.id", key) for key in ("user", "company")},
                diff_digest=functools.partial(diffs.digest_of, str(row.get("id"))),
            )
            for row in rows
        ]

    def _demands(self, row: Row) -> Demands:
        pip, conda = self._list_in(row, "pip"), self._list_in(row, "conda")
        has_open_torch = bool(pip) and not _TORCH_PIN.search(pip)
        has_repository = bool(value_at(row, "script.repository"))
        return Demands(
            pip=pip,
            conda=conda,
            python=RecordedPython.of_binary(text_at(row, "script.binary")),
            image="".join(text_at(row, "container.image").split()[:1]),
            variables=_parameters(row, "Environment", lambda name: name.startswith(VARIABLE_PREFIX)),
            properties=_parameters(row, "properties", is_ours),
            has_repository=has_repository,
            in_repository=has_repository and not (pip or conda),
            day=created_on(row) if has_open_torch else None,
        )

    def _list_in(self, row: Row, key: str) -> str:
        if is_on(self.package_manager.get("force_repo_requirements_txt")):
            return ""
        keys = (
            [f"org_{key}", key] if is_on(self.package_manager.get("force_original_requirements")) else [key]
        )
        text = text_at(value_at(row, "script.requirements"), *keys)
        text = text.replace("\r\n", "\n").replace("\0", "").rstrip()
        return f"{text}\n" if text else ""


def is_on(switch: object) -> bool:
    """Read one of the agent's own switches."""
    return str(switch).lower() in ("true", "yes", "on", "1")


def dated(task: ServerTask, dates: Dates) -> ServerTask:
    """The task with the day of its list, for which the server may have to be asked about its parents."""
    found = None if task.demands.in_repository else dates.of_row(task.row)
    if found is None:
        return task
    return attrs.evolve(task, demands=attrs.evolve(task.demands, day=found.day, day_origin=found.origin))


def _block_at(row: Row, path: str) -> Mapping[str, Any]:
    return value_at(row, path) or {}


def _parameters(row: Row, section: str, is_wanted: Callable[[str], bool]) -> frozenset[tuple[str, str]]:
    given = _block_at(row, f"hyperparams.{section}")
    return frozenset((name, str(value_at(given[name], "value"))) for name in filter(is_wanted, given))


def _overwritten(row: Row) -> dict[str, Any]:
    commit, lists = text_at(row, "script.version_num"), _block_at(row, "script.requirements")
    return {
        "container": _block_at(row, "container"),
        "script": {"version_num": commit, "requirements": lists},
    }
