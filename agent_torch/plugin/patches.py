"""Where the plugin hooks into the agent. Every place is private to it, so each is checked first."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from typing import Any, Callable, NamedTuple

from agent_torch.plugin.hooks import Call, Hooks
from agent_torch.plugin.log import prefixed

TESTED_AGENTS = "1.9, 2.0 and 3.0"


class Point(NamedTuple):
    """A member of a class or module of the agent's, the parameters that we rely on, and any hook."""

    owner: str
    member: str
    parameters: tuple[str, ...] = ()
    hook: Callable[[Hooks, Call], Any] | None = None


_WORKER = "commands.worker.Worker"
_SESSION = "session.Session"
_REQUIREMENTS = "helper.package.requirements.RequirementsManager"
_PACKAGES = "helper.package.base.PackageManager"
_PIP = "helper.package.pip_api.system.SystemPip"
_CONDA = "helper.package.conda_api.CondaAPI"

POINTS = (
    Point(_SESSION, "print_configuration", (), Hooks.print_configuration),
    Point(_WORKER, "daemon", ("self", "docker", "kwargs"), Hooks.start_daemon),
    Point("helper.resource_monitor.ResourceMonitor", "send_report", ("self",), Hooks.send_report),
    Point("commands.worker", "get_next_task", ("queue", "get_task_info"), Hooks.next_task),
    Point(
        _WORKER,
        "handle_task_process_termination",
        ("self", "task_id", "exit_code", "session"),
        Hooks.end_task,
    ),
    Point(_WORKER, "get_execution_info", ("self", "current_task"), Hooks.begin_task),
    Point(_PACKAGES, "_generate_reqs_hash_keys", ("requirements_list",), Hooks.cache_keys),
    Point(_PACKAGES, "get_cached_venv", ("self", "destination_folder"), Hooks.restore_venv),
    Point(_WORKER, "install_requirements_for_package_api", ("cwd", "execution", "repo_info"), Hooks.install),
    Point("helper.package.uv_api.UvConfig", "run", ("self", "args", "kwargs"), Hooks.run_lock_tool),
    Point("helper.package.poetry_api.PoetryConfig", "run", ("self", "args", "kwargs"), Hooks.run_lock_tool),
    Point(_CONDA, "load_requirements", ("self", "requirements"), Hooks.load_into_conda),
    Point(_REQUIREMENTS, "replace", ("self", "requirements"), Hooks.replace),
    Point(_PIP, "install_from_file", ("self",), Hooks.install_file),
    Point(_REQUIREMENTS, "post_install", ("self",), Hooks.post_install),
    Point(_REQUIREMENTS, "replace_back", (), Hooks.replace_back),
    Point(_PACKAGES, "add_cached_venv", ("self", "source_folder"), Hooks.cache_venv),
    Point(_WORKER, "_get_job_os_envs", (), Hooks.task_variables),
    Point(_WORKER, "_get_task_os_env", ("config", "current_task")),
    Point(_PACKAGES, "_selected_manager"),
    Point(_PACKAGES, "add_extra_install_flags"),
    Point(_PACKAGES, "remove_extra_install_flags"),
    Point(_PACKAGES, "temp_file"),
    Point(_PACKAGES, "is_cached_enabled"),
    Point("helper.os.folder_cache", "shutil"),
    Point("helper.package.external_req.ExternalRequirements", "_add_vcs_credentials", ("req", "session")),
    Point(_PIP, "bin"),
    Point(_PIP, "install_flags"),
    Point("helper.package.pytorch.PytorchRequirement", "match"),
)


def plug_in() -> None:
    """Patch every point, or none."""
    problems = misfits()
    if problems:
        message = f"not active, so torch is left to the agent: {'; '.join(problems)}"
        print(prefixed(f"{message}\nhint: this release fits clearml-agent {TESTED_AGENTS}"), file=sys.stderr)
    elif not is_plugged_in():
        hooks = Hooks()
        for point in POINTS:
            if point.hook:
                _patch(_owner(point), point.member, functools.partial(hooks.run, point.hook))


def misfits() -> list[str]:
    """How the installed agent differs from what the hooks expect."""
    return [problem for problem in map(_misfit, POINTS) if problem]


def is_plugged_in() -> bool:
    members = (getattr(_owner(point), point.member) for point in POINTS if point.hook)
    return all(hasattr(member, "agent_torch_hook") for member in members)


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
