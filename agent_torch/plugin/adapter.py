"""The agent's private members, for code outside the hooks. Each has a Point in the group that uses it.

``agent`` is its Worker, and ``manager`` one of its package managers. Importing this does not import it.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import types
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping

_CACHE_LOCK_SECONDS = 30
_LOCK_TOOLS = {"PoetryAPI": "poetry", "UvAPI": "uv"}


def session_of(agent: Any) -> Any:
    return agent._session


def config_of(agent: Any) -> Any:
    return session_of(agent).config


def agent_key(agent: Any, key: str, default: Any = None) -> Any:
    """Read a key of the configuration's ``agent`` section. The default also stands in for an empty value."""
    return config_of(agent).get(f"agent.{key}", None) or default


def is_hooked(owner: Any, member: str) -> bool:
    return hasattr(getattr(owner, member, None), "agent_torch_hook")


def is_glue(agent: Any) -> bool:
    """Tell whether it is the Kubernetes glue."""
    return any(base.__name__ == "K8sIntegration" for base in type(agent).__mro__)


def is_follower(agent: Any) -> bool:
    """Tell whether another node speaks for the task. Of several that run it, only the first does."""
    return bool(agent._get_node_rank()) if hasattr(agent, "_get_node_rank") else False


def host_mount() -> str:
    """Return ``ENGINE:OWN``, the two names of the folder that a daemon in a container shares, or nothing."""
    from clearml_agent.definitions import ENV_DOCKER_HOST_MOUNT

    return str(ENV_DOCKER_HOST_MOUNT.get() or "")


def installer_name(agent: Any) -> str:
    """Name what builds its tasks' environments."""
    from clearml_agent.definitions import ENV_AGENT_SKIP_PYTHON_ENV_INSTALL, ENV_CUSTOM_BUILD_SCRIPT

    if agent_key(agent, "custom_build_script") or ENV_CUSTOM_BUILD_SCRIPT.get():
        return "script"
    if ENV_AGENT_SKIP_PYTHON_ENV_INSTALL.get():
        return "none"
    if agent.poetry.enabled:
        return "poetry"
    if agent.uv.enabled:
        return "uv"
    return "conda" if agent.is_conda else "pip"


def report_at_least_every(agent: Any, seconds: int) -> None:
    agent._machine_update_interval = min(agent._machine_update_interval, seconds)


def follow_tasks_until_they_start(agent: Any) -> None:
    """Move the line of a task's log at which a daemon with dynamic GPUs or in services mode turns away.

    The agent's own line comes before the last step that can refuse the task.
    """
    agent._task_logging_pass_control_message = "Starting Task Execution:"


def task_environment(agent: Any, record: Any) -> Mapping[str, str]:
    """Return a task's Environment parameters, if the operator allows them."""
    return agent._get_task_os_env(config_of(agent), record) or {}


def selected_manager() -> Any:
    """Return the package manager that installs at this moment. Under conda, that may be its pip."""
    from clearml_agent.helper.package.base import PackageManager

    return PackageManager._selected_manager


def install_with_condas_pip(conda: Any, text: str) -> None:
    from clearml_agent.helper.package.base import PackageManager

    PackageManager._selected_manager = conda.pip
    try:
        conda.pip.load_requirements({"pip": text})
    finally:
        PackageManager._selected_manager = conda


def is_conda(manager: Any) -> bool:
    from clearml_agent.helper.package.conda_api import CondaAPI

    return isinstance(manager, CondaAPI)


def is_uv(manager: Any) -> bool:
    return type(manager).__name__ == "UvAPI"


def python_of(manager: Any) -> str:
    """Return the interpreter that it installs for. Agent 2.0's ``bin`` may be the one that runs uv."""
    uvs_python = manager.lock_config.get_venv_binary() if is_uv(manager) else None
    return str(uvs_python or manager.bin)


def point_uv_at(manager: Any, python: str) -> None:
    manager.lock_config.set_venv_binary(python)


def folder_of(manager: Any) -> Path:
    """Return where it runs: the root of the repository."""
    # Poetry's manager has no such folder, and neither has uv's in older agents.
    return Path(str(getattr(manager, "cwd", None) or ""))


def lock_tool_of(manager: Any) -> str | None:
    """Name the tool with which it has installed a project, if it has."""
    # From agent 2.0, uv's class also installs plain lists.
    return _LOCK_TOOLS.get(type(manager).__name__) if getattr(manager, "is_installed", True) else None


def project_of_tool(manager: Any) -> Path:
    return Path(getattr(manager, "lockfile_path", None) or manager.path)


def with_git_login(manager: Any, url: str) -> str:
    from clearml_agent.helper.package.external_req import ExternalRequirements
    from clearml_agent.helper.package.requirements import MarkerRequirement, Requirement

    # As an editable, its parser takes any address.
    checkout = MarkerRequirement(Requirement.parse(f"-e {url}"))
    if not checkout.vcs:
        return url
    return str(ExternalRequirements._add_vcs_credentials(checkout, manager.session))


@contextlib.contextmanager
def without_stock_torch(rewriter: Any) -> Iterator[None]:
    """Keep the agent's RequirementsManager from choosing a torch."""
    from clearml_agent.helper.package.pytorch import PytorchRequirement

    handlers = rewriter.handlers
    rewriter.handlers = [handler for handler in handlers if not isinstance(handler, PytorchRequirement)]
    try:
        yield
    finally:
        rewriter.handlers = handlers


def remove_restored_entry(manager: Any) -> None:
    """Remove from the venv cache the venv that was last taken from it."""
    lock = manager._get_cache_manager()._lock
    lock.acquire(timeout=_CACHE_LOCK_SECONDS)
    try:
        shutil.rmtree(str(manager.get_last_used_entry_cache()))
    finally:
        lock.release()


@contextlib.contextmanager
def caching_with(copytree: Callable[..., None]) -> Iterator[None]:
    """Have the venv cache copy folders with this function."""
    from clearml_agent.helper.os import folder_cache

    folder_cache.shutil = types.SimpleNamespace(**{**vars(shutil), "copytree": copytree})
    try:
        yield
    finally:
        folder_cache.shutil = shutil


def skips_venv(agent: Any) -> bool:
    return bool(agent._get_skip_pip_venv_install())


def find_python(agent: Any, request: str) -> str:
    """Return the interpreter that the agent itself finds for a version or a path, or else its own."""
    from clearml_agent.errors import CommandFailedError

    try:
        _, _, name = agent.find_python_executable_for_version(request)
    except CommandFailedError:
        return sys.executable
    return shutil.which(os.path.expanduser(str(name))) or sys.executable


@contextlib.contextmanager
def finding_python(agent: Any, version: str, release: str, interpreter: str) -> Iterator[None]:
    """Have the agent find this interpreter, whichever it looks for."""
    agent.find_python_executable_for_version = lambda *_, **__: (version, release, interpreter)
    try:
        yield
    finally:
        del agent.find_python_executable_for_version
