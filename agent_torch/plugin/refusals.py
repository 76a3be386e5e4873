"""A refusal on its way from the task's process, through the server, to the daemon that acts on it."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from agent_torch import __version__, pipeline
from agent_torch.fleet.live import live_fleet
from agent_torch.fleet.profiles import id_of
from agent_torch.fleet.replays import kind_for
from agent_torch.index.catalog import Catalog
from agent_torch.model.credentials import hide_credentials
from agent_torch.model.errors import AgentTorchError, CheckError, NoBuildError
from agent_torch.model.findings import abridged
from agent_torch.model.line import Document
from agent_torch.model.requires import Need
from agent_torch.model.settings import Settings
from agent_torch.plugin.log import optional, prefixed, say
from agent_torch.plugin.outcome import tasks_of
from agent_torch.server.queues import Queues
from agent_torch.server.tasks import REFUSAL, REFUSED_BY, REFUSED_TAG, ServerTask, Tasks

_MAX_MESSAGE = 2000


def record_refusal(agent: Any, task_id: str, refusal: AgentTorchError, settings: Settings) -> str:
    """Leave the cause in the task, for the daemon. Returns a hint that names other queues, if any."""
    tasks, hint = tasks_of(agent), ""
    unable: set[str] = set()
    if isinstance(refusal, NoBuildError) and refusal.asked:
        with optional("ask which queues could run the task"):
            hint, unable = _alternatives(tasks, task_id, *refusal.asked, settings)
    properties = {
        "agent_torch_version": __version__,
        "agent_torch_findings": " ".join(["refused", *refusal.causes]),
        "agent_torch_build": None,
        "agent_torch_backend": None,
        REFUSAL: hide_credentials(f"{str(refusal)[:_MAX_MESSAGE]}\n{hint}".strip()),
        **({REFUSED_BY: " ".join(sorted(unable))} if unable else {}),
    }
    with optional("record the refusal in the task"):
        tasks.set_runtime(task_id, properties)
    return hint


def _alternatives(
    tasks: Tasks, task_id: str, document: Document, needs: Sequence[Need], settings: Settings
) -> tuple[str, set[str]]:
    """The hint, and the IDs of the kinds that would refuse the task too."""
    task, fleet, catalog = tasks.named(task_id), live_fleet(Queues(tasks.client)), Catalog(settings)
    able: set[str] = set()
    unable = task.refused_by
    for kind, names in fleet.kinds.items():
        met = kind_for(kind, task.demands)
        own = met.settings(settings)
        try:
            own.enforce(pipeline.plan_for(document, met.worker, own, catalog, needs=needs).findings)
        except (NoBuildError, CheckError):
            unable.add(id_of(kind))
        if not kind.broken and id_of(kind) not in unable:
            able.update(names)
    queues = [queue for queue, names in fleet.queues.items() if able.intersection(names)]
    hint = f"hint: reset the task, and enqueue it where a worker can run it: {abridged(queues, 10)}"
    return hint if queues else "", unable


def conclude(agent: Any, task_id: str, session: Any, hand_back: Callable[[ServerTask], bool] | None) -> bool:
    """Pass on or fail a task whose process has failed. False if we have not refused it, or cannot tell."""
    tasks, task = tasks_of(agent, session), None
    with optional("read why the task has failed"):
        task = tasks.named(task_id)
    cause = task and task.runtime.get(REFUSAL)
    if not (task and cause):
        return False

    with optional("hand the task to another worker"):
        if hand_back and hand_back(task):
            news = prefixed(f"{agent.worker_id} cannot run this task, so it waits for a worker that can")
            say(f"handed task {task_id} back")
            agent.send_logs(task_id, [news], session=session)
            return True
    with optional("record the refusal in the task"):
        tasks.client.insist(
            "tasks.failed",
            task=task_id,
            force=True,
            status_reason="refused by agent-torch",
            status_message=cause,
        )
        with optional("tag the task"):
            tasks.set_runtime(task_id, {REFUSAL: None})
            tasks.client.insist("tasks.update_tags", ids=[task_id], add_tags=[REFUSED_TAG])
        return True
    return False
