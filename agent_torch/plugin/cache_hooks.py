"""The hooks of the agent's cache of venvs."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from agent_torch.plugin.hooks import PACKAGE_MANAGER, WORKER, Call, Group, Point, State, attributes
from agent_torch.plugin.log import explained


def cache_keys(state: State, call: Call) -> Any:
    """Salt the keys. The agent looks a venv up by the task's lists, and stores it under its freeze too."""
    if not state.task:
        return call.proceed()
    from agent_torch.plugin.cache_venvs import keys_for

    return keys_for(
        state.task, call["requirements_list"], lambda sections: call.proceed(requirements_list=sections)
    )


def restore_venv(state: State, call: Call) -> Any:
    venv = call.proceed()
    if not (state.task and venv):
        return venv
    from agent_torch.plugin.cache_venvs import complete_venv

    with explained():
        state.task.was_restored = complete_venv(Path(str(venv)), call["self"], state.task)
    return venv if state.task.was_restored else None


def cache_venv(state: State, call: Call) -> Any:
    task, manager = state.task, call["self"]
    if not (task and task.was_built and manager.is_cached_enabled()):
        return call.proceed()
    if not task.may_be_cached:
        return None
    from agent_torch.plugin.cache_venvs import add_venv

    return add_venv(Path(str(call["source_folder"])), manager, task, call.proceed)


VENV_CACHE = Group(
    "venv cache",
    "no venv is cached",
    (
        Point(PACKAGE_MANAGER, "_generate_reqs_hash_keys", ("requirements_list",), cache_keys),
        Point(PACKAGE_MANAGER, "get_cached_venv", ("self", "destination_folder"), restore_venv),
        Point(PACKAGE_MANAGER, "add_cached_venv", ("self", "source_folder"), cache_venv),
        *attributes(PACKAGE_MANAGER, "is_cached_enabled", "get_cache_folder"),
        *attributes(PACKAGE_MANAGER, "_get_cache_manager", "get_last_used_entry_cache"),
        Point("helper.os.folder_cache.FolderCache", "_lock"),
        Point("helper.os.folder_cache", "shutil"),
        Point("helper.package.pip_api.venv.VirtualenvPip", "python"),
        Point(WORKER, "is_conda"),
    ),
)
