"""The hooks of a task's process: its install, the venv cache, uv's and Poetry's projects, and its Python.

Whatever only a task needs is imported when one begins.
"""

from __future__ import annotations

import contextlib
import io
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agent_torch.model.credentials import hide_credentials
from agent_torch.plugin.adapter import config_of
from agent_torch.plugin.hooks import (
    WORKER,
    Call,
    Group,
    Point,
    State,
    attributes,
    with_installation,
    with_python,
    with_task,
)

if TYPE_CHECKING:
    from agent_torch.plugin.installation import Installation
    from agent_torch.plugin.python_of_task import TaskPython
    from agent_torch.plugin.task import Task


def print_configuration(state: State, call: Call) -> None:
    """Hide the passwords in our URL settings. The agent hides only those in its own."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        call.proceed()
    print(hide_credentials(printed.getvalue()), end="")


def begin_task(state: State, call: Call) -> Any:
    from agent_torch.plugin.refusals import check_gpu_needs
    from agent_torch.plugin.task import DryRun, begin

    task = begin(call["self"], call["current_task"])
    if task is None:
        state.task = None
    elif task.settings.mode == "report":
        state.dry_run = DryRun(task)
    else:
        state.task = task
        check_gpu_needs(task)
        if VENV_CACHE.misfit():
            # Under the agent's own key, our venv would reach workers that it does not fit.
            config_of(task.agent).put("agent.venvs_cache.path", None)
    return call.proceed()


def install(state: State, call: Call) -> Any:
    """Enclose the install of all of a task's lists. The agent does not come here on a cache hit."""
    if state.dry_run:
        state.dry_run.agent_installs = True
    if not state.task:
        return call.proceed()
    from agent_torch.plugin.installation import Installation

    folder, working_dir = Path(call["cwd"] or "."), _working_dir(call)
    state.task.date_repositorys_list(folder if working_dir and call["cwd"] else None)
    state.installation = Installation(state.task, folder)
    try:
        return state.installation.run(call.proceed, working_dir)
    finally:
        state.installation = None


def _working_dir(call: Call) -> str | None:
    """Return the task's folder in its repository, if it has one."""
    return (call["execution"].working_dir or ".") if call["repo_info"] else None


@with_installation
def load_into_conda(installation: Installation, call: Call) -> Any:
    return installation.conda.load(
        call["self"], call["requirements"], lambda section: call.proceed(requirements=section)
    )


@with_installation
def load_globally(installation: Installation, call: Call) -> Any:
    """Install the list of ``build --docker``, which the agent hands to the system's pip as it is."""
    agent = installation.task.agent
    if call["self"] is not agent.global_package_api:
        return call.proceed()
    rewriter = agent.package_api.requirements_manager
    rest = installation.replace(rewriter, call["requirements"].get("pip"), lambda text: text)
    # That pip has no step for post packages, which would reset this.
    installation.has_installed = False
    return call.proceed(requirements={"pip": rest})


def replace(state: State, call: Call) -> Any:
    """Install a list in the place of the agent's rewrite of it."""
    installation = state.installation
    if state.dry_run:
        state.dry_run.of_list(call["requirements"])
    if not installation:
        # On a cache hit the agent installs again each line that its parser cannot read.
        return "" if state.task and state.task.is_our_install else call.proceed()

    def stock(text: str) -> Any:
        # Agent 3.0 skips the lines that a freeze of the venv has, and took that before we changed it.
        if installation.has_changed_the_venv:
            return call.proceed(requirements=text, existing_packages=None)
        return call.proceed(requirements=text)

    return installation.replace(call["self"], call["requirements"], stock)


@with_installation
def install_file(installation: Installation, call: Call) -> Any:
    """Spare the agent a start of pip for the empty file that is left after our own install."""
    return None if installation.has_installed else call.proceed()


@with_installation
def post_install(installation: Installation, call: Call) -> Any:
    """Spare the agent another freeze, as nothing is left after our own install."""
    if not installation.has_installed:
        return call.proceed()
    installation.has_installed = False
    return None


@with_task
def replace_back(task: Task, call: Call) -> Any:
    """Make the freeze portable. The agent takes one after an install and after a cache hit."""
    from agent_torch.plugin.install_record import portable_freeze

    freeze = call.proceed()
    if task.was_restored:
        from agent_torch.plugin.cache_venvs import review_venv

        review_venv(task)
    task.freeze = portable_freeze(task, freeze)
    return task.freeze


def task_variables(state: State, call: Call) -> Any:
    """Judge the finished environment, and add its variables. The agent may ask twice."""
    variables = call.proceed()
    if state.dry_run:
        state.dry_run.of_image()
    if not state.task:
        return variables
    from agent_torch.plugin.refusals import yield_to_a_better_worker

    state.task.conclude(yield_to_a_better_worker)
    return {**state.task.variables, **variables}


@with_task
def cache_keys(task: Task, call: Call) -> Any:
    """Salt the keys. The agent looks a venv up by the task's lists, and stores it under its freeze too."""
    from agent_torch.plugin.cache_venvs import keys_for

    return keys_for(task, call["requirements_list"], lambda lists: call.proceed(requirements_list=lists))


@with_task
def restore_venv(task: Task, call: Call) -> Any:
    if venv := call.proceed():
        from agent_torch.plugin.cache_venvs import complete_venv

        task.was_restored = complete_venv(Path(str(venv)), call["self"], task)
    return venv if task.was_restored else None


@with_task
def cache_venv(task: Task, call: Call) -> Any:
    if not (task.was_installed and call["self"].is_cached_enabled()):
        return call.proceed()
    from agent_torch.plugin.cache_venvs import add_venv

    venv = Path(str(call["source_folder"])).absolute()
    return add_venv(venv, call["self"], task, call.proceed) if task.may_be_cached else None


def run_lock_tool(state: State, call: Call) -> Any:
    """Take over ``uv sync`` and ``poetry install``. The agent runs both tools for other things too."""
    arguments, options = call["args"], call["kwargs"]
    if arguments[:1] not in (("sync",), ("install",)):
        return call.proceed()
    folder = Path(options["cwd"])
    if state.dry_run:
        state.dry_run.of_project(folder)
    if not state.installation:
        return call.proceed()
    from agent_torch.plugin.lock_project import PoetryInstall, UvSync

    def run(*arguments: str, quietly: bool = False) -> Any:
        return call.proceed(args=arguments, kwargs={"cwd": options["cwd"]} if quietly else options)

    task = state.installation.task
    if arguments[0] == "install":
        return PoetryInstall(run, arguments, folder, task).install()
    if cache := task.config("pip_download_cache.path"):
        # The agent would name the folder that holds the project, which uv refuses.
        os.environ.setdefault("UV_CACHE_DIR", os.path.expanduser(str(cache)))
    # Until it has synced, the agent points every uv command at a venv of its own.
    call["self"]._is_sync = True
    return UvSync(run, arguments, folder, task).install()


def make_venv(state: State, call: Call) -> Any:
    """Choose the venv's Python. The agent makes or restores that before it has the task's repository."""
    if not state.task or call["self"].is_conda:
        return call.proceed()
    from agent_torch.plugin.python_of_task import TaskPython

    python = state.python = TaskPython(state.task, call["requested_python_version"])
    interpreter = None if call["standalone_mode"] else python.choose()
    if interpreter:
        with python.handed_to_the_agent(interpreter) as release:
            result = call.proceed(requested_python_version=release)
    else:
        result = call.proceed()
    awaits_repository = getattr(call["execution_info"], "repository", None)
    if state.task.was_restored or not awaits_repository:
        python.report_move()
    return result


@with_python
def set_up_installer(python: TaskPython, call: Call) -> Any:
    """Renew a stale venv. Agent 3.0 reuses the last task's, whose Python may be another, or be gone."""
    from agent_torch.plugin.python_of_task import is_stale

    if call["first_time"] or call["standalone_mode"]:
        return call.proceed()
    return call.proceed(first_time=is_stale(Path(str(call["venv_dir"])), call["executable_name"]))


@with_python
def enter_repository(python: TaskPython, call: Call) -> Any:
    if working_dir := _working_dir(call):
        python.enter_repository(Path(str(call["cwd"])), working_dir)
    return call.proceed()


@with_python
def run_uv(python: TaskPython, call: Call) -> Any:
    if call["args"][:1] != ("sync",):
        return call.proceed()
    return python.give_to_uv(Path(call["kwargs"]["cwd"]), call.proceed)


@with_python
def run_poetry(python: TaskPython, call: Call) -> Any:
    arguments, options = call["args"], call["kwargs"]
    if arguments[:1] != ("install",):
        return call.proceed()
    if interpreter := python.for_project(Path(options["cwd"]), "poetry"):
        call.proceed(args=("env", "use", interpreter))
    return call.proceed(args=arguments, kwargs=options)


@with_python
def python_path(python: TaskPython, call: Call) -> Any:
    """Keep the task's standard library off PYTHONPATH, where it breaks a tool on another Python."""
    return call.proceed(is_conda_env=True) if python.is_a_projects else call.proceed()


def report_python(state: State, call: Call) -> Any:
    """Judge a Python that conda, a lock tool or a build script has chosen, or the agent has not changed."""
    if state.task and not state.python:
        from agent_torch.plugin.python_of_task import TaskPython

        state.python = TaskPython(state.task, call["self"]._get_task_python_version(call["current_task"]))
    if state.python:
        state.python.report_move()
    return call.proceed()


_MANAGER = "helper.package.base.PackageManager"
_REQUIREMENTS = "helper.package.requirements.RequirementsManager"
_PIP = "helper.package.pip_api.system.SystemPip"
_VENV_PIP = "helper.package.pip_api.venv.VirtualenvPip"
_CONDA = "helper.package.conda_api.CondaAPI"
_UV = "helper.package.uv_api.UvAPI"
_UV_CONFIG = "helper.package.uv_api.UvConfig"
_POETRY_CONFIG = "helper.package.poetry_api.PoetryConfig"

_REPOSITORY = ("cwd", "execution", "repo_info")
_VENV = ("self", "requested_python_version", "standalone_mode", "execution_info")
_INSTALLER = ("executable_name", "venv_dir", "standalone_mode", "first_time")

INSTALL = Group(
    "install",
    "torch is left to the agent",
    (
        Point("session.Session", "print_configuration", (), print_configuration),
        Point(WORKER, "get_execution_info", ("self", "current_task"), begin_task),
        Point(WORKER, "install_requirements_for_package_api", _REPOSITORY, install),
        Point(_CONDA, "load_requirements", ("self", "requirements"), load_into_conda),
        Point(_PIP, "load_requirements", ("self", "requirements"), load_globally),
        Point(_REQUIREMENTS, "replace", ("self", "requirements"), replace),
        Point(_PIP, "install_from_file", ("self",), install_file),
        Point(_REQUIREMENTS, "post_install", ("self", "package_manager"), post_install),
        Point(_REQUIREMENTS, "replace_back", (), replace_back),
        Point(WORKER, "_get_job_os_envs", (), task_variables),
        Point(WORKER, "_get_task_os_env", ("config", "current_task")),
        *attributes(WORKER, "_session", "package_api", "global_package_api"),
        *attributes("session.Session", "config", "host", "api_version", "add_auth_headers"),
        *attributes(_MANAGER, "_selected_manager", "cwd", "temp_file", "load_requirements"),
        *attributes(_MANAGER, "add_extra_install_flags", "remove_extra_install_flags"),
        *attributes(_PIP, "bin", "session", "install_flags"),
        Point(_VENV_PIP, "requirements_manager"),
        *attributes(_CONDA, "pip", "env_read_only"),
        *attributes(_UV, "lock_config", "is_installed", since=2),
        *attributes(_UV_CONFIG, "get_venv_binary", "set_venv_binary", since=2),
        Point(_REQUIREMENTS, "handlers"),
        *attributes("helper.package.requirements", "Requirement", "MarkerRequirement"),
        Point("helper.package.external_req.ExternalRequirements", "_add_vcs_credentials", ("req", "session")),
        Point("helper.package.pytorch", "PytorchRequirement"),
    ),
)

VENV_CACHE = Group(
    "venv cache",
    "no venv is cached",
    (
        Point(_MANAGER, "_generate_reqs_hash_keys", ("requirements_list",), cache_keys),
        Point(_MANAGER, "get_cached_venv", ("self", "destination_folder"), restore_venv),
        Point(_MANAGER, "add_cached_venv", ("self", "source_folder"), cache_venv),
        *attributes(_MANAGER, "is_cached_enabled", "get_cache_folder"),
        *attributes(_MANAGER, "_get_cache_manager", "get_last_used_entry_cache"),
        Point("helper.os.folder_cache.FolderCache", "_lock"),
        Point("helper.os.folder_cache", "shutil"),
        Point(_VENV_PIP, "python"),
        Point(WORKER, "is_conda"),
    ),
)

LOCK_TOOLS = Group(
    "lock tools",
    "uv's and Poetry's projects get the torch that they lock",
    (
        Point(_UV_CONFIG, "run", ("self", "args", "kwargs"), run_lock_tool),
        Point(_POETRY_CONFIG, "run", ("self", "args", "kwargs"), run_lock_tool),
        Point(_UV_CONFIG, "_is_sync", since=2),
        Point(_UV, "lockfile_path", since=2),
        Point("helper.package.poetry_api.PoetryAPI", "path"),
    ),
)

PYTHON = Group(
    "python",
    "the agent chooses each task's Python",
    (
        Point(WORKER, "install_virtualenv", _VENV, make_venv),
        Point(WORKER, "_setup_package_api", _INSTALLER, set_up_installer),
        Point(WORKER, "install_requirements_for_package_api", _REPOSITORY, enter_repository),
        Point(_UV_CONFIG, "run", ("args", "kwargs"), run_uv),
        Point(_POETRY_CONFIG, "run", ("args", "kwargs"), run_poetry),
        Point("commands.worker", "get_python_path", ("is_conda_env",), python_path),
        Point(WORKER, "_get_job_os_envs", ("self", "current_task"), report_python),
        Point(WORKER, "find_python_executable_for_version", ("config_version",)),
        *attributes(WORKER, "_get_task_python_version", "_get_skip_pip_venv_install"),
        *attributes(WORKER, "is_conda", "uv", "poetry"),
        *attributes(_VENV_PIP, "create", "path", "python"),
        Point("errors", "CommandFailedError"),
        Point(_UV_CONFIG, "enabled"),
        Point(_POETRY_CONFIG, "enabled"),
    ),
)
