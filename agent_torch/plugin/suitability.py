"""Whether the worker that has taken a task should keep it. Each check precedes the work that it can save."""

from __future__ import annotations

from agent_torch.model.findings import Code
from agent_torch.model.gpu_needs import gpu_needs_in
from agent_torch.plan import Plan
from agent_torch.plugin.log import explained, optional
from agent_torch.plugin.outcome import tasks_of
from agent_torch.plugin.refusals import leave_to_a_better_worker
from agent_torch.plugin.task import Task


def require_its_needs(task: Task) -> None:
    """Read a task's properties, and refuse it if they ask for more than this worker has."""
    properties: frozenset[tuple[str, str]] = frozenset()
    # The agent's own record of a task has neither user nor runtime properties.
    with optional("read what the task needs"):
        record = tasks_of(task.agent).named(task.id)
        properties, task.runtime = record.demands.properties, record.runtime
    if not properties:
        return
    with explained():
        needs = gpu_needs_in(properties)
        if refusal := needs.refusal_on(task.machine):
            raise refusal
        if doubt := needs.doubt_on(task.machine):
            task.report(Code.ASSUMED_SUPPORT.note(doubt))


def yield_to_a_better_worker(task: Task, plan: Plan | None = None) -> None:
    """Hand the task back if what has been found so far degrades it here, and not on another worker."""
    is_chosen = plan is not None and plan.choice is not None
    with explained():
        leave_to_a_better_worker(task, plan, torch=None if is_chosen else task.given_torch)
