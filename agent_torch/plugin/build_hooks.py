"""The hooks of a task's process, in the order in which the agent reaches them.

Whatever only a task needs is imported when one begins.
"""

from __future__ import annotations

import contextlib
import io
import os
from pathlib import Path
from typing import Any

from agent_torch.model.credentials import hide_credentials
from agent_torch.plugin.hooks import WORKER, Call, Group, Point, State
from agent_torch.plugin.log import explained

_REQUIREMENTS = "helper.package.requirements.RequirementsManager"
_PACKAGES = "helper.package.base.PackageManager"
_PIP = "helper.package.pip_api.system.SystemPip"


def print_configuration(state: State, call: Call) -> None:
    """The agent hides the passwords in its own URL settings, and knows none of ours."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        call.proceed()
    print(hide_credentials(printed.getvalue()), end="")


def begin_task(state: State, call: Call) -> Any:
    from agent_torch.plugin.record_date import date_own_list
    from agent_torch.plugin.suitability import require_its_needs
    from agent_torch.plugin.task import begin

    task = begin(call["self"], call["current_task"])
    if task:
        date_own_list(task)
    if task and task.settings.mode == "report":
        from agent_torch.plugin.rehearsal import Rehearsal

        state.rehearsal = Rehearsal(task)
    else:
        state.task = task
    if state.task:
        require_its_needs(state.task)
    if state.task and VENV_CACHE.name in state.inactive:
        # Under the agent's own key, our build would reach workers that it does not fit.
        call["self"]._session.config.put("agent.venvs_cache.path", None)
    return call.proceed()


def cache_keys(state: State, call: Call) -> Any:
    """The agent looks a venv up by the task's requirements, and stores it under its freeze too."""
    if not state.task:
        return call.proceed()
    return state.task.cache_keys(
        call["requirements_list"], lambda sections: call.proceed(requirements_list=sections)
    )


def restore_venv(state: State, call: Call) -> Any:
    venv = call.proceed()
    if not (state.task and venv):
        return venv
    from agent_torch.plugin.venv_cache import complete_venv

    with explained():
        state.task.was_restored = complete_venv(Path(str(venv)), call["self"], state.task)
    return venv if state.task.was_restored else None


def install(state: State, call: Call) -> Any:
    """Not reached on a cache hit, so there the next hooks have nothing to do."""
    if state.rehearsal:
        state.rehearsal.agent_installs = True
    if not state.task:
        return call.proceed()
    from agent_torch.plugin.installation import Installation
    from agent_torch.plugin.record_date import date_repositorys_list

    root = Path(call["cwd"]) if call["repo_info"] and call["cwd"] else None
    date_repositorys_list(state.task, root, state.task.diff)
    state.installation = Installation(state.task, call["cwd"])
    try:
        working_dir = (call["execution"].working_dir or ".") if call["repo_info"] else None
        return state.installation.run(call.proceed, working_dir)
    finally:
        state.installation = None


def run_lock_tool(state: State, call: Call) -> Any:
    """The agent runs uv and poetry for many things. Only a project's install concerns us."""
    arguments, options = call["args"], call["kwargs"]
    if arguments[:1] not in (("sync",), ("install",)):
        return call.proceed()
    if state.rehearsal:
        state.rehearsal.of_project(Path(options["cwd"]))
    if not (state.task and state.installation):
        return call.proceed()
    from agent_torch.plugin.lock_tools import PoetryInstall, UvSync
    from agent_torch.plugin.locked_project import install_project

    def run(*arguments: str, quietly: bool = False) -> Any:
        return call.proceed(args=arguments, kwargs={"cwd": options["cwd"]} if quietly else options)

    if arguments[0] == "sync" and (cache := state.task.config("pip_download_cache.path")):
        # The agent would name the folder that holds the project, which uv refuses.
        os.environ.setdefault("UV_CACHE_DIR", os.path.expanduser(str(cache)))
    # Until it has synced, the agent points every uv command at a venv of its own.
    call["self"]._is_sync = True
    kind = UvSync if arguments[0] == "sync" else PoetryInstall
    return install_project(kind(run, arguments, Path(options["cwd"]), state.task), state.task)


def load_into_conda(state: State, call: Call) -> Any:
    if not state.installation:
        return call.proceed()
    return state.installation.conda.load(
        call["self"], call["requirements"], lambda section: call.proceed(requirements=section)
    )


def replace(state: State, call: Call) -> Any:
    installation = state.installation
    if state.rehearsal:
        state.rehearsal.of_list(call["requirements"])
    if not installation:
        # On a cache hit the agent installs again each line that its parser cannot read.
        return "" if state.task and state.task.is_our_build else call.proceed()

    def stock(text: str) -> Any:
        # Agent 3.0 skips the lines that a freeze of the venv has, and took that before we changed it.
        stale = call.get("existing_packages") and installation.has_changed_the_venv
        return call.proceed(requirements=text, **({"existing_packages": None} if stale else {}))

    return installation.replace(call["self"], call["requirements"], stock)


def install_file(state: State, call: Call) -> Any:
    """After our own install of a repository's file, the agent would start pip for an empty one."""
    return None if state.installation and state.installation.has_installed else call.proceed()


def post_install(state: State, call: Call) -> Any:
    """After our own install nothing is left, and the agent would only take another freeze."""
    if not (state.installation and state.installation.has_installed):
        return call.proceed()
    state.installation.has_installed = False
    return None


def replace_back(state: State, call: Call) -> Any:
    """Follows a build and a cache hit alike."""
    freeze = call.proceed()
    if not state.task:
        return freeze
    if state.task.was_restored and not state.task.was_built:
        from agent_torch.plugin.suitability import yield_to_a_better_worker

        state.task.review_cached_venv()
        yield_to_a_better_worker(state.task)
    return state.task.portable(freeze)


def cache_venv(state: State, call: Call) -> Any:
    if not (state.task and state.task.was_built and call["self"].is_cached_enabled()):
        return call.proceed()
    if not state.task.may_be_cached:
        return None
    from agent_torch.plugin.venv_cache import add_venv

    state.task.keep_findings()
    return add_venv(Path(str(call["source_folder"])), call["self"], state.task, call.proceed)


def task_variables(state: State, call: Call) -> Any:
    """The last step before the task starts. The agent may ask twice."""
    variables = call.proceed()
    if state.rehearsal:
        state.rehearsal.of_image()
    if not state.task:
        return variables
    from agent_torch.plugin.suitability import yield_to_a_better_worker

    state.task.conclude(yield_to_a_better_worker)
    return {**state.task.variables, **variables}


BUILD = Group(
    "build",
    "torch is left to the agent",
    (
        Point("session.Session", "print_configuration", (), print_configuration),
        Point(WORKER, "get_execution_info", ("self", "current_task"), begin_task),
        Point(WORKER, "install_requirements_for_package_api", ("cwd", "execution", "repo_info"), install),
        Point(
            "helper.package.conda_api.CondaAPI",
            "load_requirements",
            ("self", "requirements"),
            load_into_conda,
        ),
        Point(_REQUIREMENTS, "replace", ("self", "requirements"), replace),
        Point(_PIP, "install_from_file", ("self",), install_file),
        Point(_REQUIREMENTS, "post_install", ("self",), post_install),
        Point(_REQUIREMENTS, "replace_back", (), replace_back),
        Point(WORKER, "_get_job_os_envs", (), task_variables),
        Point(WORKER, "_get_task_os_env", ("config", "current_task")),
        Point(_PACKAGES, "_selected_manager"),
        Point(_PACKAGES, "add_extra_install_flags"),
        Point(_PACKAGES, "remove_extra_install_flags"),
        Point(_PACKAGES, "temp_file"),
        Point("helper.package.external_req.ExternalRequirements", "_add_vcs_credentials", ("req", "session")),
        Point(_PIP, "bin"),
        Point(_PIP, "install_flags"),
        Point("helper.package.pytorch.PytorchRequirement", "match"),
    ),
)
VENV_CACHE = Group(
    "venv cache",
    "no venv is cached",
    (
        Point(_PACKAGES, "_generate_reqs_hash_keys", ("requirements_list",), cache_keys),
        Point(_PACKAGES, "get_cached_venv", ("self", "destination_folder"), restore_venv),
        Point(_PACKAGES, "add_cached_venv", ("self", "source_folder"), cache_venv),
        Point(_PACKAGES, "is_cached_enabled"),
        Point("helper.os.folder_cache", "shutil"),
    ),
)
LOCK_TOOLS = Group(
    "lock tools",
    "uv's and Poetry's projects get the torch that they lock",
    (
        Point("helper.package.uv_api.UvConfig", "run", ("self", "args", "kwargs"), run_lock_tool),
        Point("helper.package.poetry_api.PoetryConfig", "run", ("self", "args", "kwargs"), run_lock_tool),
    ),
)
