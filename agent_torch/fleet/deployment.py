"""A ClearML installation as a command or a program sees it: its configuration, server, tasks and fleet."""

from __future__ import annotations

import functools
import os
from typing import Mapping, Sequence

import attrs

from agent_torch.fleet.live import SERVER, live_fleet
from agent_torch.fleet.matrix import Matrix, build_matrix
from agent_torch.fleet.members import Fleet, load_fleet
from agent_torch.fleet.replays import document_of, fleet_for
from agent_torch.fleet.verdicts import Verdict
from agent_torch.model.errors import AgentTorchError, InputError, NoBuildError
from agent_torch.model.line import Document
from agent_torch.server.client import log_in, value_at
from agent_torch.server.queues import Queues
from agent_torch.server.tasks import MAX_TASKS, ServerTask, Tasks
from agent_torch.settings.load import load_settings, read_agent_config


class Deployment:
    """``config`` is a clearml.conf; by default the agent's own. ``flags`` are settings that overrule it."""

    def __init__(self, config: str | None, flags: Mapping[str, object]) -> None:
        self._config = read_agent_config(config)
        self.settings = load_settings(flags, agent_config=self._config)

    @functools.cached_property
    def tasks(self) -> Tasks:
        return Tasks(log_in(self._config), value_at(self._config, "agent.package_manager"))

    @property
    def queues(self) -> Queues:
        return Queues(self.tasks.client)

    def fleet(self, name: str) -> Fleet:
        if name != SERVER or os.path.isfile(name):
            return load_fleet(name)
        fleet = live_fleet(self.queues)
        if not fleet.workers:
            raise InputError(
                f"no worker of {self.tasks.client} has described itself",
                "start a daemon that has agent-torch, or give --fleet a file or names such as t4,h100",
            )
        return fleet

    def queued_in(self, name: str) -> list[ServerTask]:
        entries = self.queues.entries(self.queues.named(name).id, MAX_TASKS)
        return list(self.tasks.with_ids([entry.task for entry in entries]))

    def replay(self, task: ServerTask, fleet: Fleet) -> tuple[Document, Fleet]:
        """The task's list, and the fleet as that task would meet it."""
        takes_settings = str(value_at(self._config, "agent.enable_task_env")).lower() in ("true", "1")
        document = document_of(task.demands, f"task {task.id}")
        return document, fleet_for(fleet, task.demands, task_settings=takes_settings)

    def matrix(self, task: ServerTask, fleet: Fleet, *, check: bool) -> Matrix:
        return build_matrix(*self.replay(task, fleet), self.settings, check=check)

    def enqueue(
        self, task: ServerTask, names: Sequence[str], fleet: Fleet, *, check: bool
    ) -> tuple[str, Matrix]:
        """Put the task in the first queue with the best verdict. Raises NoBuildError if all refuse."""
        if not names:
            raise InputError("no queue is named", "name them in order of preference, such as a,b")
        ids = {name: self.queues.named(name).id for name in names}
        served = {name: fleet.queues.get(name, ()) for name in names}
        workers = {worker: fleet.workers[worker] for members in served.values() for worker in members}
        matrix = self.matrix(task, attrs.evolve(fleet, workers=workers, queues=served), check=check)

        def rank(name: str) -> tuple[bool, int]:
            is_hopeless = bool(served[name]) and not any(map(matrix.runs_on, served[name]))
            return is_hopeless and name not in fleet.undescribed, list(Verdict).index(matrix.queues[name])

        best = min(names, key=rank)
        if matrix.queues[best] is Verdict.REFUSED:
            raise _no_queue(task, matrix)
        self.queues.put(ids[best], task.id)
        return best, matrix


def _no_queue(task: ServerTask, matrix: Matrix) -> NoBuildError:
    refusals = {
        queue: next(
            answer
            for name in names
            if isinstance(answer := matrix.answers[matrix.fleet.workers[name]], AgentTorchError)
        )
        for queue, names in matrix.fleet.queues.items()
    }
    reasons = [f"{queue}: {refusal.message}".replace("\n", "\n  ") for queue, refusal in refusals.items()]
    hints = dict.fromkeys(hint for refusal in refusals.values() for hint in refusal.hints)
    error = NoBuildError(
        "\n  ".join([f"task {task.id} is not enqueued, as each queue may refuse it", *reasons]), *hints
    )
    error.causes = tuple(dict.fromkeys(cause for refusal in refusals.values() for cause in refusal.causes))
    return error
