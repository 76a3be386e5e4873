"""A ClearML installation as a command or a program sees it: its configuration, server, tasks and fleet."""

from __future__ import annotations

import functools
from typing import Mapping

import attrs

from agent_torch.fleet.matrix import Matrix, build_matrix
from agent_torch.fleet.members import Fleet, live_fleet, load_fleet, means_the_server
from agent_torch.fleet.profiles import WorkerProfile
from agent_torch.fleet.replays import Replay, pip_document_of, replay_of
from agent_torch.index.catalog import Catalog
from agent_torch.model.errors import InputError
from agent_torch.server.client import log_in, value_at
from agent_torch.server.lineage import Dates
from agent_torch.server.queues import Queues
from agent_torch.server.tasks import MAX_TASKS, ServerTask, Tasks, dated, is_on
from agent_torch.settings.load import load_settings, read_agent_config

_OTHER_FLEETS = "give --fleet a file, or names such as t4,h100"


class Deployment:
    """``config`` is a clearml.conf; by default the agent's own. ``flags`` are settings that overrule it."""

    def __init__(self, config: str | None, flags: Mapping[str, object]) -> None:
        self._config = read_agent_config(config)
        self.settings = load_settings(flags, agent_config=self._config)
        self._flagged = {key for key, value in flags.items() if value is not None}

    @functools.cached_property
    def tasks(self) -> Tasks:
        return Tasks(log_in(self._config), value_at(self._config, "agent.package_manager"))

    @property
    def queues(self) -> Queues:
        return Queues(self.tasks.client)

    def fleet(self, name: str, *, with_flags: bool = True) -> Fleet:
        """Read a fleet. ``with_flags``, the flags overrule the settings that live workers have published."""
        if not means_the_server(name):
            return load_fleet(name)
        try:
            fleet = live_fleet(self.queues)
        except InputError as error:
            raise InputError(error.message, *error.hints, f"or {_OTHER_FLEETS}") from None
        if not fleet.workers:
            raise InputError(
                f"no worker of {self.tasks.client} has described itself",
                f"start a daemon that has agent-torch, or {_OTHER_FLEETS}",
            )
        overruled = self._flagged if with_flags else set()
        workers = {worker: profile.without_settings(overruled) for worker, profile in fleet.workers.items()}
        return attrs.evolve(fleet, workers=workers)

    def queued_in(self, name: str) -> list[ServerTask]:
        """The tasks that wait in a queue, from its head, up to ``MAX_TASKS``."""
        entries = self.queues.entries(self.queues.named(name).id, MAX_TASKS)
        return list(self.tasks.with_ids([entry.task for entry in entries]))

    def dated(self, task: ServerTask) -> ServerTask:
        return dated(task, self._dates)

    def replay(self, task: ServerTask, profile: WorkerProfile) -> Replay:
        """Set a worker up for a task, as of the day of the task's list."""
        takes_settings = is_on(value_at(self._config, "agent.enable_task_env"))
        return replay_of(self.dated(task).demands, profile, task_settings=takes_settings)

    def matrix(self, task: ServerTask, fleet: Fleet, *, check: bool) -> Matrix:
        """Plan a task for the fleet. The hints say how to change the task, as no flag reaches a worker."""
        settings = attrs.evolve(self.settings, for_web_ui=True)
        # Only conda installs a conda list, and then the verdict is unknown.
        document = pip_document_of(task.demands, f"task {task.id}")
        set_up = functools.partial(self.replay, task)
        return build_matrix(document, fleet, settings, self._catalog, check=check, set_up=set_up)

    @functools.cached_property
    def _catalog(self) -> Catalog:
        return Catalog(self.settings)

    @functools.cached_property
    def _dates(self) -> Dates:
        return Dates(self.tasks.client)
