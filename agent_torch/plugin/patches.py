"""Puts the hooks into the agent. Every place is private to it, so each is checked first."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from typing import Any, Callable

from agent_torch.plugin.build_hooks import BUILD, LOCK_TOOLS, VENV_CACHE
from agent_torch.plugin.containers import CONTAINERS
from agent_torch.plugin.daemon_hooks import ROUTING
from agent_torch.plugin.hooks import Call, Group, Hook, Point, State
from agent_torch.plugin.log import TaskError, prefixed
from agent_torch.plugin.python_hooks import PYTHON

TESTED_AGENTS = "1.9, 2.0 and 3.0"
GROUPS = (BUILD, VENV_CACHE, LOCK_TOOLS, PYTHON, ROUTING, CONTAINERS)
POINTS = tuple(point for group in GROUPS for point in group.points)


def plug_in() -> None:
    """Patch each group that fits this agent, and say which do not. The others all need the build's."""
    if problems := misfits(BUILD):
        _warn(f"not active, so {BUILD.loss}", problems)
        return
    if is_plugged_in():
        return
    state = State()
    for group in GROUPS:
        if problems := misfits(group):
            state.inactive.add(group.name)
            _warn(f"the hooks for {group.name} are off, so {group.loss}", problems)
            continue
        for point in group.points:
            if point.hook:
                _patch(_owner(point), point.member, functools.partial(_run, point.hook, state))


def misfits(group: Group = BUILD) -> list[str]:
    """Tell how the installed agent differs from what a group's hooks expect."""
    return [problem for problem in map(_misfit, group.points) if problem]


def is_plugged_in() -> bool:
    members = (getattr(_owner(point), point.member) for point in BUILD.points if point.hook)
    return all(hasattr(member, "agent_torch_hook") for member in members)


def _warn(loss: str, problems: list[str]) -> None:
    message = f"{loss}: {'; '.join(problems)}\nhint: this release fits clearml-agent {TESTED_AGENTS}"
    print(prefixed(message), file=sys.stderr)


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


def _misfit(point: Point) -> str | None:
    name = f"{point.owner.rpartition('.')[2]}.{point.member}"
    try:
        member = getattr(_owner(point), point.member)
    except (ImportError, AttributeError):
        return f"this agent has no {name}"
    if not (point.hook or point.parameters):
        return None
    # A compiled agent's own calls would not go through a patch.
    if not inspect.isfunction(getattr(member, "__func__", member)):
        return f"this agent's {name} is not a Python function"
    missing = [word for word in point.parameters if word not in inspect.signature(member).parameters]
    return f"this agent's {name} has no parameter {missing[0]}" if missing else None


def _owner(point: Point) -> Any:
    """A class, or a module."""
    module, _, name = f"clearml_agent.{point.owner}".rpartition(".")
    if name.islower():
        return importlib.import_module(f"{module}.{name}")
    return getattr(importlib.import_module(module), name)


def _patch(owner: Any, member: str, hook: Callable[[Call], Any]) -> None:
    found = inspect.getattr_static(owner, member)
    original = getattr(found, "__func__", found)

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return hook(Call(original, args, kwargs))

    patched.agent_torch_hook = hook  # type: ignore[attr-defined]
    setattr(owner, member, patched if found is original else type(found)(patched))
