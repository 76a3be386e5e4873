"""A refusal on its way from the task's process, through the server, to the daemon that acts on it."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from agent_torch import __version__, pipeline
from agent_torch.fleet.live import live_fleet
from agent_torch.fleet.profiles import id_of
from agent_torch.fleet.replays import kind_for
from agent_torch.index.catalog import Catalog
from agent_torch.model.credentials import hide_credentials
from agent_torch.model.errors import AgentTorchError, CheckError, NoBuildError, StrictError
from agent_torch.model.findings import abridged
from agent_torch.model.line import Document
from agent_torch.model.requires import Need
from agent_torch.model.settings import Settings
from agent_torch.plugin.log import optional, prefixed
from agent_torch.plugin.outcome import FINDINGS, tasks_of
from agent_torch.server.queues import Queues
from agent_torch.server.tasks import REFUSAL, REFUSED_BY, REFUSED_TAG, ServerTask, Tasks

# The cause of a refusal that is about one machine, and not about all of its kind.
_MACHINE = "machine"
_MAX_MESSAGE = 2000


def record_refusal(agent: Any, task_id: str, refusal: AgentTorchError, settings: Settings) -> str:
    """Leave the cause in the task, for the daemon. Returns a hint that names other queues, if any."""
    hint = ""
    unable: set[str] = set()
    is_local = isinstance(refusal, CheckError) and not isinstance(refusal, StrictError)
    causes = (*refusal.causes, _MACHINE) if is_local else refusal.causes
    if isinstance(refusal, NoBuildError) and refusal.asked:
        with optional("ask which queues could run the task"):
            hint, unable = _alternatives(tasks_of(agent), task_id, *refusal.asked, settings)
    properties = {
        "agent_torch_version": __version__,
        "agent_torch_mode": settings.mode,
        FINDINGS: " ".join(["refused", *causes]),
        "agent_torch_worker": None,
        "agent_torch_build": None,
        "agent_torch_backend": None,
        REFUSAL: f"{hide_credentials(str(refusal))[:_MAX_MESSAGE]}\n{hint}".strip(),
        **({REFUSED_BY: " ".join(sorted(unable))} if unable else {}),
    }
    with optional("record the refusal in the task"):
        # Without this, the daemon would fail a task that another worker can run.
        tasks_of(agent, is_patient=True).set_runtime(task_id, properties)
    return hint


def is_about_the_machine(task: ServerTask) -> bool:
    return _MACHINE in str(task.runtime.get(FINDINGS)).split()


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
    task = None
    with optional("read why the task has failed"):
        tasks = tasks_of(agent, session, is_patient=True)
        task = tasks.named(task_id)
    cause = task and task.runtime.get(REFUSAL)
    if not (task and cause):
        return False

    is_handed_back = False
    with optional("hand the task to another worker"):
        if not _is_running(Queues(tasks.client), task_id):
            return False
        is_handed_back = bool(hand_back and hand_back(task))
    if is_handed_back:
        news = prefixed(f"{agent.worker_id} cannot run task {task_id}, so it waits for a worker that can")
        with optional("write to the task's log"):
            agent.send_logs(task_id, [f"{news}\n"], session=session)
        return True

    # Before it fails, as a pipeline may then enqueue it again at once.
    with optional("tag the task"):
        tasks.set_runtime(task_id, {REFUSAL: None})
        tasks.client.insist("tasks.update_tags", ids=[task_id], add_tags=[REFUSED_TAG])
    with optional("record the refusal in the task"):
        tasks.client.insist(
            "tasks.failed",
            task=task_id,
            force=True,
            status_reason="refused by agent-torch",
            status_message=cause,
        )
        return True
    return False


def _is_running(queues: Queues, task_id: str) -> bool:
    """False if its owner has aborted or reset it, which the agent notices only every few seconds."""
    state = queues.state_of(task_id)
    # This is how tasks.stop asks a worker to end a task.
    return state.status == "in_progress" and "stopping" not in state.message
