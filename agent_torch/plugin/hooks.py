"""Hooks, which get an intercepted call of the agent's, and the places in the agent that they rely on."""

from __future__ import annotations

import importlib
import inspect
from typing import TYPE_CHECKING, Any, Callable, Mapping, NamedTuple, Sequence, TypeVar

if TYPE_CHECKING:
    from agent_torch.plugin.daemon import Daemon
    from agent_torch.plugin.installation import Installation
    from agent_torch.plugin.python_of_task import TaskPython
    from agent_torch.plugin.task import DryRun, Task

WORKER = "commands.worker.Worker"
AGENTS_HINT = "this release fits clearml-agent 1.9, 2.0 and 3.0"


class Call:
    """An intercepted call. Its arguments are read by name, so that an agent may add more."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._function = function
        self._bound = inspect.signature(function).bind(*args, **kwargs)
        self._bound.apply_defaults()

    def __getitem__(self, name: str) -> Any:
        return self._bound.arguments[name]

    def proceed(self, **changed: Any) -> Any:
        """Run the agent's own method. A changed argument that this agent lacks is ignored."""
        self._bound.arguments.update(changed)
        return self._function(*self._bound.args, **self._bound.kwargs)


def starts_daemon(call: Call) -> bool:
    """Tell whether a call of ``Worker.daemon`` starts one. It also stops a daemon, and tells its status."""
    return call["kwargs"].get("stop", False) is False and not call["kwargs"].get("status")


def uses_containers(call: Call) -> bool:
    return any(option not in (False, None) for option in (call["docker"], call["kwargs"].get("podman")))


class State:
    """What the hooks of one process share. The daemon starts a process for each task.

    task: None until one begins, and still None where the plugin is off or only reports.
    """

    task: Task | None = None
    python: TaskPython | None = None
    installation: Installation | None = None
    dry_run: DryRun | None = None
    daemon: Daemon | None = None
    is_daemon_off = False


Hook = Callable[[State, Call], Any]
_Part = TypeVar("_Part")


def _needing(part_of: Callable[[State], _Part | None]) -> Callable[[Callable[[_Part, Call], Any]], Hook]:
    """Make a decorator that gives a hook one part of the state, and skips the hook while there is none."""

    def decorate(hook: Callable[[_Part, Call], Any]) -> Hook:
        return lambda state, call: hook(part, call) if (part := part_of(state)) else call.proceed()

    return decorate


with_task = _needing(lambda state: state.task)
with_python = _needing(lambda state: state.python)
with_installation = _needing(lambda state: state.installation)
with_daemon = _needing(lambda state: state.daemon)


class Point(NamedTuple):
    """A member of a class or module of the agent's, the parameters that we rely on, and any hook.

    member: may also be an attribute that the class's ``__init__`` sets.
    since: the major release of the agent that brought it. We do without it in older ones.
    """

    owner: str
    member: str
    parameters: tuple[str, ...] = ()
    hook: Hook | None = None
    since: int = 0

    def find_owner(self) -> Any:
        """Import the class or the module."""
        module, _, name = f"clearml_agent.{self.owner}".rpartition(".")
        if name.islower():
            return importlib.import_module(f"{module}.{name}")
        return getattr(importlib.import_module(module), name)

    def misfit(self) -> str | None:
        """Tell how the installed agent differs here, if it does."""
        name = f"{self.owner.rpartition('.')[2]}.{self.member}"
        try:
            if _agents_major() < self.since:
                return None
            owner = self.find_owner()
            if not (self.hook or self.parameters):
                return None if _has_attribute(owner, self.member) else f"this agent has no {name}"
            member = getattr(owner, self.member)
        except (ImportError, AttributeError):
            return f"this agent has no {name}"
        # A compiled agent's own calls would not go through a patch.
        if not inspect.isfunction(getattr(member, "__func__", member)):
            return f"this agent's {name} is not a Python function"
        missing = [word for word in self.parameters if word not in inspect.signature(member).parameters]
        return f"this agent's {name} has no parameter {missing[0]}" if missing else None


def attributes(owner: str, *members: str, since: int = 0) -> list[Point]:
    """List points that only have to exist."""
    return [Point(owner, member, since=since) for member in members]


class Group(NamedTuple):
    """Points that are patched together or not at all. ``loss`` says what happens without them."""

    name: str
    loss: str
    points: tuple[Point, ...]

    def misfit(self) -> str:
        """Tell how the installed agent differs from what the hooks expect. Empty if it fits."""
        return "; ".join(filter(None, (point.misfit() for point in self.points)))


def _agents_major() -> int:
    from clearml_agent.version import __version__

    return int(__version__.partition(".")[0])


def _has_attribute(owner: Any, attribute: str) -> bool:
    """Tell whether it has an attribute, or its ``__init__`` or a base's names one. No instance exists yet."""
    methods = filter(
        inspect.isfunction, (vars(base).get("__init__") for base in getattr(owner, "__mro__", ()))
    )
    return hasattr(owner, attribute) or any(attribute in method.__code__.co_names for method in methods)
