"""Puts the hooks into the agent. Every place is private to it, so each is checked first."""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable

from agent_torch.plugin.adapter import is_hooked
from agent_torch.plugin.cache_hooks import VENV_CACHE
from agent_torch.plugin.container_hooks import CONTAINERS
from agent_torch.plugin.daemon_hooks import ROUTING
from agent_torch.plugin.hooks import AGENTS_HINT, Call, Hook, State
from agent_torch.plugin.install_hooks import INSTALL
from agent_torch.plugin.lock_hooks import LOCK_TOOLS
from agent_torch.plugin.log import TaskError, say_aside
from agent_torch.plugin.python_hooks import PYTHON

# Where two groups patch one method, the later one's hook runs first.
GROUPS = (INSTALL, VENV_CACHE, LOCK_TOOLS, PYTHON, ROUTING, CONTAINERS)


def plug_in() -> None:
    """Patch each group that fits this agent, and say which do not. The others all need the install's."""
    if is_plugged_in():
        return
    state = State()
    for group in GROUPS:
        misfit = group.misfit()
        if misfit and group is INSTALL:
            _warn(f"not active, so {group.loss}: {misfit}")
            return
        if misfit:
            state.inactive.add(group.name)
            _warn(f"the hooks for {group.name} are off, so {group.loss}: {misfit}")
            continue
        for point in group.points:
            if point.hook:
                _patch(point.find_owner(), point.member, functools.partial(_run, point.hook, state))


def is_plugged_in() -> bool:
    from clearml_agent.commands import worker

    return is_hooked(getattr(worker, "Worker", None), "get_execution_info")


def _warn(message: str) -> None:
    say_aside(f"{message}\nhint: {AGENTS_HINT}")


def _run(hook: Hook, state: State, call: Call) -> Any:
    """Run a hook. A refusal is recorded before the agent can turn it into an error of its own."""
    try:
        return hook(state, call)
    except TaskError as error:
        refusal, error.refusal = error.refusal, None
        if refusal and state.task:
            from agent_torch.plugin.refusals import record_refusal

            record_refusal(state.task, refusal)
        raise


def _patch(owner: Any, member: str, hook: Callable[[Call], Any]) -> None:
    found = inspect.getattr_static(owner, member)
    original = getattr(found, "__func__", found)

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return hook(Call(original, args, kwargs))

    patched.agent_torch_hook = hook  # type: ignore[attr-defined]
    setattr(owner, member, patched if found is original else type(found)(patched))
