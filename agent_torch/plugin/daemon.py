"""The daemon's side: it says what it is, picks its tasks, and passes on those that its builds refuse."""

from __future__ import annotations

import contextlib
import datetime
import os
import shutil
import sys
import time
from typing import Any, Callable, Iterable, Mapping

import attrs

from agent_torch import __version__
from agent_torch.environment.site import interpreter_at
from agent_torch.fleet.members import Kind
from agent_torch.fleet.profiles import (
    LEAVES_PREFIX,
    METADATA_PREFIX,
    TAG_PREFIX,
    id_of,
    own_settings,
    profile_of,
    remembered,
)
from agent_torch.fleet.routing import Router
from agent_torch.model.credentials import hide_credentials
from agent_torch.model.errors import AgentTorchError, DriverError, InputError, unexpected
from agent_torch.model.findings import abridged
from agent_torch.model.settings import Settings
from agent_torch.model.versions import dotted, numbers
from agent_torch.plugin.log import described, optional, prefixed, say
from agent_torch.plugin.outcome import tasks_of
from agent_torch.plugin.refusals import is_about_the_machine
from agent_torch.plugin.task import machine_for
from agent_torch.server.client import ServerBusy, value_at
from agent_torch.server.queues import Queues
from agent_torch.server.tasks import ServerTask
from agent_torch.settings import AgentKeyError, is_enabled, load_settings
from agent_torch.settings.layers import check_variables
from agent_torch.worker import worker_for

_PYTHON_MINORS = range(7, 20)
_DETECTION_SECONDS = 60
_REMINDER_SECONDS = 300
# After so long with a server that fails our calls, the agent's own call is the better bet.
_PATIENCE_SECONDS = 120


def start(agent: Any, *, in_containers: bool) -> Daemon | None:
    """None where the plugin is off. A bad setting stops the daemon here, and not each of its tasks."""
    config = agent._session.config
    try:
        if not is_enabled(config, os.environ):
            return None
        check_variables(os.environ)
        daemon = Daemon(agent, load_settings(agent_config=config), in_containers)
        _check_refusal_queue(agent, daemon.settings)
    except AgentKeyError as error:
        say(f"warning: not active, so torch is left to the agent: {error}")
        return None
    except AgentTorchError as error:
        sys.exit(prefixed(f"error: {error}"))
    except Exception as error:  # noqa: BLE001 (a bug of ours must not keep the daemon from working)
        say(f"warning: this daemon takes tasks as the stock agent does: {unexpected(error)}")
        return None
    machine = daemon.kind.broken or daemon.kind.worker
    say(f"{__version__} is active, in mode {daemon.settings.mode}; worker: {machine}")
    return daemon


def _check_refusal_queue(agent: Any, settings: Settings) -> None:
    name = settings.on_refusal.partition("queue:")[2]
    known = [name]
    if name:
        with optional("look for the queue that on_refusal names"):
            known = sorted(queue.name for queue in Queues(tasks_of(agent).client).all())
    if name not in known:
        raise InputError(
            f"on_refusal names the queue {name!r}, which the server does not have",
            f"create it, or name one of: {abridged(known, 12)}",
        )


class Daemon:
    def __init__(self, agent: Any, settings: Settings, in_containers: bool) -> None:
        self.settings = settings
        self._agent, self._in_containers = agent, in_containers
        self._pythons = self._find_pythons()
        self.kind = self._detect()
        self._router: Router | None = None
        self._remembered: dict[str, tuple[Kind, datetime.date]] = {}
        self._reminder_at: dict[str, float] = {}
        self._queue_of: dict[str, str] = {}
        self._has_reached_server = False
        self._failing_since: float | None = None

    def tags(self, last: Iterable[str]) -> list[str]:
        """Those of the last status report, with ours renewed. The agent asks from a thread of its own."""
        theirs = [tag for tag in last if not tag.startswith((TAG_PREFIX, LEAVES_PREFIX))]
        leaving = self._router.left_waiting if self._router else []
        return [*theirs, TAG_PREFIX + profile_of(self.kind), *(LEAVES_PREFIX + task for task in leaving)]

    def next_task(self, queue: str, with_owner: bool, stock: Callable[[], Any]) -> Any:
        if self.kind.broken and time.monotonic() - self._detected_at > _DETECTION_SECONDS:
            self._detect_again()
        self._remember_in(queue)
        answer = self._routed(queue, with_owner)
        answer = stock() if answer is None else answer
        if task := value_at(answer, "entry.task"):
            self._queue_of = {task: queue}
        return answer

    def hand_back(self, task: ServerTask) -> bool:
        # The refusal may be the first sign of a driver that has stopped working.
        self._detect_again()
        queue = self._queue_of.get(task.id)
        if queue is None or not self._routing().hand_back(task, queue, is_local=is_about_the_machine(task)):
            return False
        # The agent's own call would take the same task again at once.
        self._has_reached_server, self._failing_since = True, None
        return True

    def _routed(self, queue: str, with_owner: bool) -> Mapping[str, Any] | None:
        """None where the agent must take the head. A build that refuses it can still hand it back."""
        try:
            router = self._routing()
            # Running another task would leave the one in transit out of its queue for that long.
            if not router.transit.settle():
                return {}
            if not self.kind.leaves_tasks:
                return None
            answer = router.next_task(queue, with_owner=with_owner)
        except Exception as error:  # noqa: BLE001 (whatever is wrong, the daemon must go on working)
            if self._failing_since is None:
                self._failing_since = time.monotonic()
                say(f"warning: cannot tell which task to take: {described(error)}")
            may_pass = self._has_reached_server or isinstance(error, ServerBusy)
            return {} if may_pass and time.monotonic() - self._failing_since < _PATIENCE_SECONDS else None
        self._has_reached_server, self._failing_since = True, None
        return answer

    def _routing(self) -> Router:
        # The agent settles its worker's ID only after it has started.
        if self._router is None:
            tasks = tasks_of(self._agent, is_patient=True)
            self._router = Router(tasks, self._agent.worker_id, self.kind, self.settings, say)
        return self._router

    def _remember_in(self, queue: str) -> None:
        """Tell the queue what serves it, once a day."""
        news = (self.kind, datetime.date.today())
        if self._remembered.get(queue) == news or time.monotonic() < self._reminder_at.get(queue, 0):
            return
        self._reminder_at[queue] = time.monotonic() + _REMINDER_SECONDS
        with optional("describe this worker to the server"):
            # Until its first report, which the agent would put off, it seems to lack the plugin.
            self._agent.monitor.send_report()
            if not self.kind.broken:
                queues = Queues(tasks_of(self._agent).client)
                queues.set_metadata(queue, METADATA_PREFIX + id_of(self.kind), remembered(*news))
            self._remembered[queue] = news
            del self._reminder_at[queue]

    def _detect_again(self) -> None:
        with optional("detect this worker"):
            kind = self._detect()
            if kind != self.kind:
                say(f"this worker is now: {kind.broken or kind.worker}")
                self.kind = kind
                self._routing().become(kind)

    def _detect(self) -> Kind:
        self._detected_at, broken = time.monotonic(), ""
        try:
            machine = machine_for(self._agent, self.settings, os.environ)
        except DriverError as error:
            machine = worker_for(self.settings, cpu_only=True)
            broken = hide_credentials(error.message).splitlines()[0][:200]
        python = interpreter_at(self._default_python())
        return Kind(
            worker=attrs.evolve(machine, python=python.version, free_threaded=python.free_threaded),
            own_settings=own_settings(self.settings),
            pythons=self._pythons,
            takes_task_settings=bool(self._config("enable_task_env")),
            uses_images=self._in_containers,
            leaves_tasks=self.settings.leaves_tasks or (bool(broken) and self.settings.mode == "apply"),
            broken=broken,
        )

    def _default_python(self) -> str:
        named = None if self._in_containers else self._config("python_binary")
        return (named and shutil.which(os.path.expanduser(str(named)))) or sys.executable

    def _find_pythons(self) -> frozenset[str] | None:
        """None where an image or uv supplies whichever a task asks for."""
        if self._in_containers or self._config("package_manager.type") in ("uv", "conda"):
            return None
        found = {dotted(numbers(interpreter_at(self._default_python()).version)[:2])}
        for minor in () if self._config("ignore_requested_python_version") else _PYTHON_MINORS:
            # pyenv has a shim for every Python, which fails unless that one is selected.
            with contextlib.suppress(InputError):
                if (python := shutil.which(f"python3.{minor}")) and interpreter_at(python):
                    found.add(f"3.{minor}")
        return frozenset(found)

    def _config(self, key: str) -> Any:
        return self._agent._session.config.get(f"agent.{key}", None)
