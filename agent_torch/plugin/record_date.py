"""The day of a task's list: when the server first had it, or when its repository's commit was made."""

from __future__ import annotations

import os
import re
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from agent_torch.environment.programs import run
from agent_torch.model.settings import Settings
from agent_torch.plugin.log import optional
from agent_torch.plugin.outcome import tasks_of
from agent_torch.server.dates import Dates

_GIT_SECONDS = 30
_LISTS = r"(requirements|constraints).*\.(txt|in)|(pyproject|pylock.*)\.toml|\.lock|environment\.ya?ml"
_CHANGED_LIST = re.compile(rf"^\+\+\+ .*({_LISTS})\b", re.MULTILINE)


def as_of_the_task(settings: Settings, agent: Any, task_id: str) -> Settings:
    """Date settings that say ``auto`` by the server's records."""
    if settings.as_of != "auto":
        return settings
    with optional("tell when the task's list was recorded"):
        if dated := Dates(tasks_of(agent).client).of_task(task_id):
            return settings.dated(*dated)
    return settings


def as_of_the_commit(settings: Settings, repository: Path, diff: str) -> Settings:
    """Date settings by a checkout's commit, unless the task's uncommitted changes touch a list."""
    if _CHANGED_LIST.search(diff) or not (repository / ".git").exists():
        return settings
    with optional("read the date of the commit"):
        command = ["git", "-C", str(repository), "log", "-1", "--no-show-signature", "--format=%ct %h"]
        seconds, commit = run(command, os.environ, _GIT_SECONDS).stdout.split()
        day = datetime.fromtimestamp(int(seconds), timezone.utc).date()
        return settings.dated(day, f"when commit {commit} was made")
    return settings
