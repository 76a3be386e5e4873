"""The hooks that install a task's lists, in the order in which the agent reaches them.

Whatever only a task needs is imported when one begins.
"""

from __future__ import annotations

import contextlib
import io
from pathlib import Path
from typing import Any

from agent_torch.model.credentials import hide_credentials
from agent_torch.plugin.adapter import config_of
from agent_torch.plugin.cache_hooks import VENV_CACHE
from agent_torch.plugin.hooks import PACKAGE_MANAGER, UV_CONFIG, WORKER, Call, Group, Point, State, attributes

_REQUIREMENTS = "helper.package.requirements.RequirementsManager"
_PIP = "helper.package.pip_api.system.SystemPip"
_CONDA = "helper.package.conda_api.CondaAPI"
_UV = "helper.package.uv_api.UvAPI"


def print_configuration(state: State, call: Call) -> None:
    """Hide the passwords in our URL settings. The agent hides only those in its own."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        call.proceed()
    print(hide_credentials(printed.getvalue()), end="")


def begin_task(state: State, call: Call) -> Any:
    from agent_torch.plugin.refusals import require_its_needs
    from agent_torch.plugin.task import begin

    task = begin(call["self"], call["current_task"])
    if task is None:
        state.task = None
    elif task.settings.mode == "report":
        from agent_torch.plugin.install_rehearsal import Rehearsal

        state.rehearsal = Rehearsal(task)
    else:
        state.task = task
        require_its_needs(task)
        if VENV_CACHE.name in state.inactive:
            # Under the agent's own key, our venv would reach workers that it does not fit.
            config_of(task.agent).put("agent.venvs_cache.path", None)
    return call.proceed()


def install(state: State, call: Call) -> Any:
    """Enclose the install of all of a task's lists. The agent does not come here on a cache hit."""
    if state.rehearsal:
        state.rehearsal.agent_installs = True
    if not state.task:
        return call.proceed()
    from agent_torch.plugin.installation import Installation

    has_repository = bool(call["repo_info"])
    state.task.date_repositorys_list(Path(call["cwd"]) if has_repository and call["cwd"] else None)
    working_dir = (call["execution"].working_dir or ".") if has_repository else None
    state.installation = Installation(state.task, call["cwd"])
    try:
        return state.installation.run(call.proceed, working_dir)
    finally:
        state.installation = None


def load_into_conda(state: State, call: Call) -> Any:
    if not state.installation:
        return call.proceed()
    return state.installation.conda.load(
        call["self"], call["requirements"], lambda section: call.proceed(requirements=section)
    )


def load_globally(state: State, call: Call) -> Any:
    """Install the list of ``build --docker``, which the agent hands to the system's pip as it is."""
    task, installation = state.task, state.installation
    if not (task and installation) or call["self"] is not task.agent.global_package_api:
        return call.proceed()
    rewriter = task.agent.package_api.requirements_manager
    rest = installation.replace(rewriter, call["requirements"].get("pip") or "", lambda text: text)
    # That pip has no step for post packages, which would reset this.
    installation.has_installed = False
    return call.proceed(requirements={"pip": rest})


def replace(state: State, call: Call) -> Any:
    """Install a list in the place of the agent's rewrite of it."""
    installation = state.installation
    if state.rehearsal:
        state.rehearsal.of_list(call["requirements"])
    if not installation:
        # On a cache hit the agent installs again each line that its parser cannot read.
        return "" if state.task and state.task.is_our_install else call.proceed()

    def stock(text: str) -> Any:
        # Agent 3.0 skips the lines that a freeze of the venv has, and took that before we changed it.
        if call.get("existing_packages") and installation.has_changed_the_venv:
            return call.proceed(requirements=text, existing_packages=None)
        return call.proceed(requirements=text)

    return installation.replace(call["self"], call["requirements"], stock)


def install_file(state: State, call: Call) -> Any:
    """Spare the agent a start of pip for the empty file that is left after our own install."""
    if state.installation and state.installation.has_installed:
        return None
    return call.proceed()


def post_install(state: State, call: Call) -> Any:
    """Spare the agent another freeze, as nothing is left after our own install."""
    if not (state.installation and state.installation.has_installed):
        return call.proceed()
    state.installation.has_installed = False
    return None


def replace_back(state: State, call: Call) -> Any:
    """Make the freeze portable. The agent takes one after an install and after a cache hit."""
    freeze, task = call.proceed(), state.task
    if not task:
        return freeze
    from agent_torch.plugin.install_record import portable_freeze

    if task.was_restored and not task.was_built:
        from agent_torch.plugin.cache_venvs import review_venv
        from agent_torch.plugin.refusals import yield_to_a_better_worker

        review_venv(task)
        yield_to_a_better_worker(task)
    task.freeze = portable_freeze(task, freeze)
    return task.freeze


def task_variables(state: State, call: Call) -> Any:
    """Judge the finished environment, and add its variables. The agent may ask twice."""
    variables = call.proceed()
    if state.rehearsal:
        state.rehearsal.of_image()
    if not state.task:
        return variables
    from agent_torch.plugin.refusals import yield_to_a_better_worker

    state.task.conclude(yield_to_a_better_worker)
    return {**state.task.variables, **variables}


INSTALL = Group(
    "install",
    "torch is left to the agent",
    (
        Point("session.Session", "print_configuration", (), print_configuration),
        Point(WORKER, "get_execution_info", ("self", "current_task"), begin_task),
        Point(WORKER, "install_requirements_for_package_api", ("cwd", "execution", "repo_info"), install),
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
        *attributes(PACKAGE_MANAGER, "_selected_manager", "cwd", "temp_file", "load_requirements"),
        *attributes(PACKAGE_MANAGER, "add_extra_install_flags", "remove_extra_install_flags"),
        *attributes(_PIP, "bin", "session", "install_flags"),
        Point("helper.package.pip_api.venv.VirtualenvPip", "requirements_manager"),
        *attributes(_CONDA, "pip", "env_read_only"),
        *attributes(_UV, "lock_config", "is_installed", since=2),
        *attributes(UV_CONFIG, "get_venv_binary", "set_venv_binary", since=2),
        Point(_REQUIREMENTS, "handlers"),
        *attributes("helper.package.requirements", "Requirement", "MarkerRequirement"),
        Point("helper.package.external_req.ExternalRequirements", "_add_vcs_credentials", ("req", "session")),
        Point("helper.package.pytorch", "PytorchRequirement"),
    ),
)
