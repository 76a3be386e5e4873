"""A task's runtime properties and tags, in which workers tell people and each other what became of it."""

from __future__ import annotations

from typing import Any, Collection, Mapping

from agent_torch.server.client import Client
from agent_torch.server.tasks import ServerTask

FINDINGS = "agent_torch_findings"
# Among the findings of a refusal: a fault of one machine, and a task that would run here, but less well.
MACHINE, DEFERRED = "machine", "deferred"
# From a daemon to the task's process: its kind, and whether the task may wait for a better worker.
TAKEN_BY = "agent_torch_taken_by"
MAY_WAIT = "agent_torch_may_wait"
# From the task's process to the daemon: the cause of a refusal, and the queues that could run the task.
REFUSAL = "agent_torch_refusal"
OTHER_QUEUES = "agent_torch_other_queues"
# Removes all that holds only during one build.
NO_BUILD: Mapping[str, None] = dict.fromkeys([TAKEN_BY, MAY_WAIT, REFUSAL, OTHER_QUEUES])

REFUSED_TAG = "agent-torch:refused"
DEGRADED_TAG = "agent-torch:degraded"

_FIRST_API_WITH_EDIT_RUNTIME = (2, 34)


def updated(runtime: Mapping[str, Any], properties: Mapping[str, str | None]) -> dict[str, Any]:
    return {key: value for key, value in {**runtime, **properties}.items() if value is not None}


def set_runtime(client: Client, task: ServerTask, properties: Mapping[str, str | None]) -> None:
    """Set properties of a task that has just been read, or remove those that are None."""
    runtime = updated(task.runtime, properties)
    if runtime == task.runtime:
        return
    if client.api_version < _FIRST_API_WITH_EDIT_RUNTIME:
        # This would undo another writer's change since the task was read.
        client.insist("tasks.edit", task=task.id, force=True, runtime=runtime)
        return
    removed = [key for key, value in properties.items() if value is None]
    client.insist(
        "tasks.edit_runtime", task=task.id, force=True, add_or_update=updated({}, properties), remove=removed
    )


def set_tags(client: Client, task: ServerTask, tags: Collection[str]) -> None:
    """Give a task these of our tags, and no others. It keeps them when it is reset or cloned."""
    present = {REFUSED_TAG, DEGRADED_TAG}.intersection(task.tags)
    added, removed = sorted(set(tags) - present), sorted(present.difference(tags))
    if added or removed:
        client.insist("tasks.update_tags", ids=[task.id], add_tags=added, remove_tags=removed)
