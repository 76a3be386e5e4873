"""What a hook is: a function that gets the process's state and an intercepted call of the agent's."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any, Callable, Mapping, NamedTuple

if TYPE_CHECKING:
    from agent_torch.plugin.daemon import Daemon
    from agent_torch.plugin.installation import Installation
    from agent_torch.plugin.python_of_task import TaskPython
    from agent_torch.plugin.rehearsal import Rehearsal
    from agent_torch.plugin.task import Task

WORKER = "commands.worker.Worker"


class Call:
    """An intercepted call. Its arguments are read by name, so that an agent may add more."""

    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> None:
        self._function = function
        self._bound = inspect.signature(function).bind(*args, **kwargs)
        self._bound.apply_defaults()

    def __getitem__(self, name: str) -> Any:
        return self._bound.arguments[name]

    def get(self, name: str) -> Any:
        """An argument that only some agents have."""
        return self._bound.arguments.get(name)

    def proceed(self, **changed: Any) -> Any:
        """Run the agent's own method."""
        self._bound.arguments.update(changed)
        return self._function(*self._bound.args, **self._bound.kwargs)


class State:
    """What the hooks of one process share. The daemon starts a process for each task.

    task: None until one begins, and still None where the plugin is off or only reports.
    inactive: the names of the groups that do not fit this agent.
    """

    def __init__(self) -> None:
        self.task: Task | None = None
        self.python: TaskPython | None = None
        self.installation: Installation | None = None
        self.rehearsal: Rehearsal | None = None
        self.daemon: Daemon | None = None
        self.is_daemon_off = False
        self.inactive: set[str] = set()


Hook = Callable[[State, Call], Any]


class Point(NamedTuple):
    """A member of a class or module of the agent's, the parameters that we rely on, and any hook."""

    owner: str
    member: str
    parameters: tuple[str, ...] = ()
    hook: Hook | None = None


class Group(NamedTuple):
    """Points that are patched together or not at all. ``loss`` says what happens without them."""

    name: str
    loss: str
    points: tuple[Point, ...]
