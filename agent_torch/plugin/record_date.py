"""The day of a task's list: when the server first had it, or when its repository's commit was made."""

from __future__ import annotations

import os
import re
from datetime import datetime, timezone
from pathlib import Path

from agent_torch.environment.programs import run
from agent_torch.plugin.log import optional, say
from agent_torch.plugin.outcome import tasks_of
from agent_torch.plugin.task import Task
from agent_torch.server.lineage import Dated, Dates
from agent_torch.server.tasks import is_on

_GIT_SECONDS = 30
_LISTS = r"(requirements|constraints).*\.(txt|in)|(pyproject|pylock.*)\.toml|\.lock|environment\.ya?ml"
_CHANGED_LIST = re.compile(rf"^\+\+\+ .*({_LISTS})\b", re.MULTILINE)


def date_own_list(task: Task) -> None:
    """Date a task that records its list. That must precede the look into the venv cache."""
    if _has_own_list(task):
        _date(task, None)


def date_repositorys_list(task: Task, root: Path | None, diff: str) -> None:
    """Date any other task, once its code is there. ``diff`` has its uncommitted changes."""
    if not _has_own_list(task):
        _date(task, None if _CHANGED_LIST.search(diff) else root)


def _has_own_list(task: Task) -> bool:
    is_recorded = any(task.sections.get(key) for key in ("pip", "conda"))
    return is_recorded and not is_on(task.config("package_manager.force_repo_requirements_txt"))


def _date(task: Task, checkout: Path | None) -> None:
    if task.settings.as_of == "auto":
        with optional("tell when the task's list was recorded"):
            if dated := _of_commit(checkout) or Dates(tasks_of(task.agent).client).of_task(task.id):
                task.settings = task.settings.dated(*dated)
    if task.settings.day:
        say(f"as of {task.settings.day_with_origin}")


def _of_commit(checkout: Path | None) -> Dated | None:
    # Without its own .git, the answer would be for a repository around it.
    if checkout is None or not (checkout / ".git").exists():
        return None
    command = ["git", "-C", str(checkout), "log", "-1", "--no-show-signature", "--format=%ct %h"]
    words = run(command, os.environ, _GIT_SECONDS).stdout.split()
    if len(words) != 2:
        return None
    day = datetime.fromtimestamp(int(words[0]), timezone.utc).date()
    return Dated(day, f"when commit {words[1]} was made")
