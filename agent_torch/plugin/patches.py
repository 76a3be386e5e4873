"""Puts the hooks into the agent. Every place is private to it, so each is checked first."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from agent_torch.plugin.adapter import is_hooked
from agent_torch.plugin.container_hooks import CONTAINERS
from agent_torch.plugin.daemon_hooks import ROUTING
from agent_torch.plugin.hooks import AGENTS_HINT, Call, Hook, State
from agent_torch.plugin.log import TaskError, say_aside
from agent_torch.plugin.task_hooks import INSTALL, LOCK_TOOLS, PYTHON, VENV_CACHE

# Where two groups patch one method, the later one's hook runs first.
GROUPS = (INSTALL, VENV_CACHE, LOCK_TOOLS, PYTHON, ROUTING, CONTAINERS)


def plug_in() -> None:
    """Patch each group that fits this agent, and say which do not. The others all need the install's."""
    if is_plugged_in():
        return
    state = State()
    for group in GROUPS:
        if misfit := group.misfit():
            what = "not active" if group is INSTALL else f"the hooks for {group.name} are off"
            say_aside(f"{what}, so {group.loss}: {misfit}\nhint: {AGENTS_HINT}")
            if group is INSTALL:
                return
            continue
        for point in group.points:
            if point.hook:
                _patch(point.find_owner(), point.member, point.hook, state)


def is_plugged_in() -> bool:
    from clearml_agent.commands import worker

    return is_hooked(getattr(worker, "Worker", None), "get_execution_info")


def _patch(owner: Any, member: str, hook: Hook, state: State) -> None:
    found = inspect.getattr_static(owner, member)
    original = getattr(found, "__func__", found)

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        try:
            return hook(state, Call(original, args, kwargs))
        except TaskError as error:
            # Record a refusal once, and before the agent can turn it into an error of its own.
            refusal, error.refusal = error.refusal, None
            if refusal and state.task:
                from agent_torch.plugin.refusals import record_refusal

                record_refusal(state.task, refusal)
            raise

    patched.agent_torch_hook = hook  # type: ignore[attr-defined]
    setattr(owner, member, patched if found is original else type(found)(patched))
