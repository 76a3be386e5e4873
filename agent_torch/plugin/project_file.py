"""A repository that has a project or lock file and no requirements, for which the agent installs nothing."""

from __future__ import annotations

from pathlib import Path

from agent_torch.environment.site import Environment
from agent_torch.inputs.formats import read_file
from agent_torch.inputs.locations import LOCK_FILES
from agent_torch.inputs.python_pin import nearest_file
from agent_torch.model.errors import InputError, not_for_this_worker
from agent_torch.model.findings import Code
from agent_torch.model.line import Document
from agent_torch.model.wheel import Installed
from agent_torch.plugin.agent_installer import may_name_torch
from agent_torch.plugin.log import say
from agent_torch.plugin.task import Task

# What the agent adds by itself to a task that lists nothing.
_AGENTS_OWN = ("clearml", "nbconvert", "ipython")


def requirements_of_project(task: Task, root: Path, working_dir: str) -> Document | None:
    """Read the project's requirements, if they name torch and the task itself lists nothing."""
    if any(line.installs and line.name not in _AGENTS_OWN for line in task.asked):
        return None
    path = project_file_in(root, working_dir)
    if path is None:
        return None
    environment = Environment(task.python)
    torch = environment.installed.get("torch")
    if torch and (torch.inherited or not environment.interpreter.is_virtual):
        say(f"the agent does not install {path.name}, so the task runs on the system's torch {torch.version}")
        return None

    try:
        document = read_file(path).for_worker(task.worker(environment.interpreter))
    except InputError as error:
        _warn_of_leftover(task, torch, str(error))
        return None
    if document.exclusion and (document.hides_torch or document.exclusion.cause == "python"):
        raise not_for_this_worker(document.exclusion)
    if not may_name_torch(document.flattened()):
        _warn_of_leftover(task, torch, f"the agent does not install {path.name}, which names no torch")
        return None
    say(f"the task lists no requirements, so it gets those of {path.name}")
    return document


def _warn_of_leftover(task: Task, torch: Installed | None, cause: str) -> None:
    if torch:
        message = f"the venv has an earlier task's torch {torch.version}: {cause}"
        task.report(Code.LINE_UNCHECKED.warning(message))


def project_file_in(root: Path, working_dir: str = ".") -> Path | None:
    """The nearest above the task's folder, and there a lock file before its project."""
    return nearest_file(root, working_dir, (*LOCK_FILES, "pyproject.toml"))
