"""A uv or poetry project: its lock file decides, and we can only say whether its torch runs here."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from agent_torch.compat.hardware import objection
from agent_torch.model.errors import CheckError
from agent_torch.plugin.failures import explained, optional
from agent_torch.plugin.log import say
from agent_torch.plugin.task import Task

_TOOLS = {"PoetryAPI": "poetry", "UvAPI": "uv"}


def review(task: Task) -> None:
    manager = task.agent.package_api
    tool = _TOOLS.get(type(manager).__name__)
    # From agent 2.0, the same class also installs plain lists with uv.
    if not tool or not getattr(manager, "is_installed", True):
        return
    say(f"{tool} installed the repository's project, so nothing is rewritten")
    task.is_left_alone = True
    problem = None
    with optional("check the locked torch"):
        task.project_python = _python_of(manager)
        torch = task.installed.get("torch")
        reason = torch and objection(torch.version, torch.backend, task.machine)
        if torch and reason:
            problem = f"the locked torch {torch.version} does not fit this worker ({task.machine}): {reason}"
    if problem:
        hint = "lock a build for this worker, or use a queue whose workers fit"
        if task.settings.strict:
            with explained():
                raise CheckError(problem, hint)
        say(f"warning: {problem}\nhint: {hint}")


def _python_of(manager: Any) -> str:
    """The agent has both tools keep the environment in the project's folder."""
    project = Path(getattr(manager, "lockfile_path", None) or manager.path)
    return str(project / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))
