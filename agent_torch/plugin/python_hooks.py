"""The hooks that give a task its record's Python."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from agent_torch.plugin.hooks import POETRY_CONFIG, UV_CONFIG, WORKER, Call, Group, Point, State, attributes
from agent_torch.plugin.log import Refusal, TaskError, explained


def make_venv(state: State, call: Call) -> Any:
    """Choose the venv's Python. The agent makes or restores that before it has the task's repository."""
    if not state.task or call["self"].is_conda:
        return call.proceed()
    from agent_torch.plugin.python_of_task import TaskPython

    python = state.python = TaskPython(state.task, call["requested_python_version"])
    with explained():
        interpreter = None if call["standalone_mode"] else python.choose()
    if interpreter:
        with python.handed_to_the_agent(interpreter) as release:
            result = call.proceed(requested_python_version=release)
    else:
        result = call.proceed()
    execution = call["execution_info"]
    awaits_repository = execution is not None and execution.repository
    if state.task.was_restored or not awaits_repository:
        python.report_move()
    return result


def set_up_installer(state: State, call: Call) -> Any:
    """Renew a stale venv. Agent 3.0 reuses the last task's, whose Python may be another, or be gone."""
    may_reuse = not (call["first_time"] or call["standalone_mode"])
    if not (state.python and may_reuse):
        return call.proceed()
    from agent_torch.plugin.python_of_task import is_stale

    return call.proceed(first_time=is_stale(Path(str(call["venv_dir"])), call["executable_name"]))


def install(state: State, call: Call) -> Any:
    if state.python and call["repo_info"]:
        state.python.enter_repository(Path(str(call["cwd"])), call["execution"].working_dir or ".")
    return call.proceed()


def run_uv(state: State, call: Call) -> Any:
    if call["args"][:1] != ("sync",):
        return call.proceed()
    from agent_torch.plugin.python_of_task import given_to_uv

    folder = Path(call["kwargs"]["cwd"])
    with given_to_uv(_for_project(state, folder, "uv"), folder):
        return call.proceed()


def run_poetry(state: State, call: Call) -> Any:
    arguments, options = call["args"], call["kwargs"]
    if arguments[:1] != ("install",):
        return call.proceed()
    if interpreter := _for_project(state, Path(options["cwd"]), "poetry"):
        call.proceed(args=("env", "use", interpreter))
    return call.proceed(args=arguments, kwargs=options)


def python_path(state: State, call: Call) -> Any:
    """Keep the task's standard library off PYTHONPATH, where it breaks a tool on another Python."""
    if state.python and state.python.is_a_projects:
        return call.proceed(is_conda_env=True)
    return call.proceed()


def start_task(state: State, call: Call) -> Any:
    """Judge a Python that conda, a lock tool or a build script has chosen, or the agent has not changed."""
    if state.task and not state.python:
        from agent_torch.plugin.python_of_task import TaskPython

        state.python = TaskPython(state.task, call["self"]._get_task_python_version(call["current_task"]))
    if state.python:
        state.python.report_move()
    return call.proceed()


def _for_project(state: State, folder: Path, tool: str) -> str | None:
    try:
        return state.python.for_project(folder, tool) if state.python else None
    except TaskError as error:
        raise Refusal(error) from None


_VENV = ("self", "requested_python_version", "standalone_mode", "execution_info")
_INSTALLER = ("executable_name", "venv_dir", "standalone_mode", "first_time")

PYTHON = Group(
    "python",
    "the agent chooses each task's Python",
    (
        Point(WORKER, "install_virtualenv", _VENV, make_venv),
        Point(WORKER, "_setup_package_api", _INSTALLER, set_up_installer),
        Point(WORKER, "install_requirements_for_package_api", ("cwd", "execution", "repo_info"), install),
        Point(UV_CONFIG, "run", ("args", "kwargs"), run_uv),
        Point(POETRY_CONFIG, "run", ("args", "kwargs"), run_poetry),
        Point("commands.worker", "get_python_path", ("is_conda_env",), python_path),
        Point(WORKER, "_get_job_os_envs", ("self", "current_task"), start_task),
        Point(WORKER, "find_python_executable_for_version", ("config_version",)),
        *attributes(WORKER, "_get_task_python_version", "_get_skip_pip_venv_install"),
        *attributes(WORKER, "is_conda", "uv", "poetry"),
        *attributes("helper.package.pip_api.venv.VirtualenvPip", "create", "path", "python"),
        Point("errors", "CommandFailedError"),
        Point(UV_CONFIG, "enabled"),
        Point(POETRY_CONFIG, "enabled"),
    ),
)
