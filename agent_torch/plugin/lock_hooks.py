"""The hook of a project's install by uv or Poetry."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from agent_torch.plugin.hooks import POETRY_CONFIG, UV_CONFIG, Call, Group, Point, State


def run_lock_tool(state: State, call: Call) -> Any:
    """Take over ``uv sync`` and ``poetry install``. The agent runs both tools for other things too."""
    arguments, options, task = call["args"], call["kwargs"], state.task
    if arguments[:1] not in (("sync",), ("install",)):
        return call.proceed()
    if state.rehearsal:
        state.rehearsal.of_project(Path(options["cwd"]))
    if not (task and state.installation):
        return call.proceed()
    from agent_torch.plugin.lock_project import install_project
    from agent_torch.plugin.lock_tools import PoetryInstall, UvSync

    def run(*arguments: str, quietly: bool = False) -> Any:
        return call.proceed(args=arguments, kwargs={"cwd": options["cwd"]} if quietly else options)

    if arguments[0] == "install":
        return install_project(PoetryInstall(run, arguments, Path(options["cwd"]), task), task)
    if cache := task.config("pip_download_cache.path"):
        # The agent would name the folder that holds the project, which uv refuses.
        os.environ.setdefault("UV_CACHE_DIR", os.path.expanduser(str(cache)))
    # Until it has synced, the agent points every uv command at a venv of its own.
    call["self"]._is_sync = True
    return install_project(UvSync(run, arguments, Path(options["cwd"]), task), task)


LOCK_TOOLS = Group(
    "lock tools",
    "uv's and Poetry's projects get the torch that they lock",
    (
        Point(UV_CONFIG, "run", ("self", "args", "kwargs"), run_lock_tool),
        Point(POETRY_CONFIG, "run", ("self", "args", "kwargs"), run_lock_tool),
        Point(UV_CONFIG, "_is_sync", since=2),
        Point("helper.package.uv_api.UvAPI", "lockfile_path", since=2),
        Point("helper.package.poetry_api.PoetryAPI", "path"),
    ),
)
