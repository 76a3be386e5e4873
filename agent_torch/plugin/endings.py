"""What becomes of a task whose process has refused it: a hand-back, or a failure with the cause."""

from __future__ import annotations

from typing import Any

import attrs

from agent_torch.fleet.transit import Transit
from agent_torch.plugin.daemon import Daemon
from agent_torch.plugin.log import optional, prefixed, say
from agent_torch.plugin.outcome import BRIEF_PATIENCE, tasks_of
from agent_torch.server.client import AGENTS_PATIENCE
from agent_torch.server.runtime import (
    NO_BUILD,
    OTHER_QUEUES,
    REFUSAL,
    REFUSED_TAG,
    TAKEN_BY,
    set_runtime,
    set_tags,
)


def conclude(agent: Any, task_id: str, session: Any, daemon: Daemon | None) -> bool:
    """Pass on or fail a task whose process has ended. False if we have not refused it, or cannot tell."""
    is_routed = daemon is not None and daemon.has_routed(task_id)
    tasks = tasks_of(agent, session, patience=AGENTS_PATIENCE if is_routed else BRIEF_PATIENCE)
    task = None
    with optional("read why the task has ended"):
        task = tasks.named(task_id)
    if task is None:
        return False
    if REFUSAL not in task.runtime:
        with optional("tidy the task's properties"):
            set_runtime(tasks.client, task, NO_BUILD)
        return False
    # Its owner may have aborted or reset it, which the agent notices only every few seconds.
    if task.state.status != "in_progress" or "stopping" in task.state.message:
        return False
    if daemon is None and TAKEN_BY in task.runtime:
        # With dynamic GPUs and in services mode, this agent runs between the daemon and the task.
        return True

    awaited = ""
    with optional("hand the task to another worker"):
        awaited = daemon.hand_back(task) if daemon else ""
    if awaited:
        _log(agent, task_id, session, f"{agent.worker_id} has put the task back, and it waits for {awaited}")
        return True

    cause = str(task.runtime[REFUSAL])
    if queues := task.runtime.get(OTHER_QUEUES):
        hint = f"hint: reset the task, and enqueue it where a worker can run it: {queues}"
        _log(agent, task_id, session, hint)
        cause = f"{cause}\n{hint}"
    # Before it fails, as a pipeline may then enqueue it again at once.
    with optional("tag the task"):
        client = attrs.evolve(tasks.client, patience=BRIEF_PATIENCE)
        set_runtime(client, task, NO_BUILD)
        set_tags(client, task, [REFUSED_TAG])
    with optional("record the refusal in the task"):
        Transit(tasks.client, say).fail(task, cause)
        return True
    return False


def _log(agent: Any, task_id: str, session: Any, news: str) -> None:
    with optional("write to the task's log"):
        agent.send_logs(task_id, [f"{prefixed(news)}\n"], session=session)
