"""What happens at each patched method, in the order in which the agent reaches them.

The daemon builds nothing: it starts one process for each task, so a process sees one task at most.
Whatever only a task needs is imported when one begins.
"""

from __future__ import annotations

import contextlib
import inspect
import io
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Mapping

from agent_torch.model.credentials import hide_credentials
from agent_torch.plugin.log import TaskError, explained, prefixed

if TYPE_CHECKING:
    from agent_torch.plugin.daemon import Daemon
    from agent_torch.plugin.installation import Installation
    from agent_torch.plugin.rehearsal import Rehearsal
    from agent_torch.plugin.task import Task


# The status of an agent's process whose build has failed.
_FAILED = 1


class Call:
    """An intercepted call. Its arguments are read by name, so that an agent may add more."""

    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> None:
        self._function = function
        self._bound = inspect.signature(function).bind(*args, **kwargs)
        self._bound.apply_defaults()

    def __getitem__(self, name: str) -> Any:
        return self._bound.arguments[name]

    def get(self, name: str) -> Any:
        """An argument that only some agents have."""
        return self._bound.arguments.get(name)

    def proceed(self, **changed: Any) -> Any:
        """Run the agent's own method."""
        self._bound.arguments.update(changed)
        return self._function(*self._bound.args, **self._bound.kwargs)


class Hooks:
    """``task`` is None until one begins, and stays so where the plugin is off or only reports."""

    def __init__(self) -> None:
        self.task: Task | None = None
        self.installation: Installation | None = None
        self.rehearsal: Rehearsal | None = None
        self.daemon: Daemon | None = None
        self._is_off = False

    def run(self, hook: Callable[[Hooks, Call], Any], call: Call) -> Any:
        """Run a hook. A refusal is recorded before the agent can turn it into an error of its own."""
        try:
            return hook(self, call)
        except TaskError as error:
            refusal, error.refusal = error.refusal, None
            if refusal and self.task:
                from agent_torch.plugin.refusals import record_refusal

                if hint := record_refusal(self.task.agent, self.task.id, refusal, self.task.settings):
                    error.args = (f"{error}\n{prefixed(hint)}",)
            raise

    def start_daemon(self, call: Call) -> Any:
        """The same method also stops a daemon, and tells its status."""
        options = call["kwargs"]
        if options.get("stop", False) is False and not options.get("status"):
            from agent_torch.plugin.daemon import start

            in_containers = any(each not in (False, None) for each in (call["docker"], options.get("podman")))
            self.daemon = start(call["self"], in_containers=in_containers)
            self._is_off = self.daemon is None
        return call.proceed()

    def send_report(self, call: Call) -> Any:
        """The server keeps only the tags of a worker's last report."""
        if self.daemon:
            monitor = call["self"]
            monitor._worker_tags = self.daemon.tags(monitor._worker_tags or ())
        return call.proceed()

    def next_task(self, call: Call) -> Any:
        if not self.daemon:
            return call.proceed()
        return self.daemon.next_task(call["queue"], bool(call["get_task_info"]), call.proceed)

    def end_task(self, call: Call) -> Any:
        """Runs in the daemon, which would overwrite any status that the task's process has set."""
        agent = call["self"]
        # Of a task that runs on several nodes, only the first sets the status.
        is_follower = hasattr(agent, "_get_node_rank") and agent._get_node_rank()
        if call["exit_code"] != _FAILED or is_follower or self._is_off:
            return call.proceed()
        from agent_torch.plugin.refusals import conclude

        hand_back = self.daemon.hand_back if self.daemon else None
        return None if conclude(agent, call["task_id"], call["session"], hand_back) else call.proceed()

    def print_configuration(self, call: Call) -> None:
        """The agent hides the passwords in its own URL settings, and knows none of ours."""
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            call.proceed()
        print(hide_credentials(printed.getvalue()), end="")

    def begin_task(self, call: Call) -> Any:
        from agent_torch.plugin.task import begin

        task = begin(call["self"], call["current_task"])
        if task and task.settings.mode == "report":
            from agent_torch.plugin.rehearsal import Rehearsal

            self.rehearsal = Rehearsal(task)
        else:
            self.task = task
        return call.proceed()

    def cache_keys(self, call: Call) -> Any:
        """The agent looks a venv up by the task's requirements, and stores it under its freeze too."""
        if not self.task:
            return call.proceed()
        return self.task.cache_keys(
            call["requirements_list"], lambda sections: call.proceed(requirements_list=sections)
        )

    def restore_venv(self, call: Call) -> Any:
        venv = call.proceed()
        if not (self.task and venv):
            return venv
        from agent_torch.plugin.venv_cache import complete_venv

        with explained():
            self.task.was_restored = complete_venv(Path(str(venv)), call["self"], self.task)
        return venv if self.task.was_restored else None

    def install(self, call: Call) -> Any:
        """Not reached on a cache hit, so there the next hooks have nothing to do."""
        if self.rehearsal:
            self.rehearsal.agent_installs = True
        if not self.task:
            return call.proceed()
        from agent_torch.plugin.installation import Installation

        self.installation = Installation(self.task, call["cwd"])
        try:
            working_dir = (call["execution"].working_dir or ".") if call["repo_info"] else None
            return self.installation.run(call.proceed, working_dir)
        finally:
            self.installation = None

    def run_lock_tool(self, call: Call) -> Any:
        """The agent runs uv and poetry for many things. Only a project's install concerns us."""
        arguments, options = call["args"], call["kwargs"]
        if arguments[:1] not in (("sync",), ("install",)):
            return call.proceed()
        if self.rehearsal:
            self.rehearsal.of_project(Path(options["cwd"]))
        if not (self.task and self.installation):
            return call.proceed()
        from agent_torch.plugin.lock_tools import PoetryInstall, UvSync
        from agent_torch.plugin.locked_project import install_project

        def run(*arguments: str, quietly: bool = False) -> Any:
            return call.proceed(args=arguments, kwargs={"cwd": options["cwd"]} if quietly else options)

        if arguments[0] == "sync" and (cache := self.task.config("pip_download_cache.path")):
            # The agent would name the folder that holds the project, which uv refuses.
            os.environ.setdefault("UV_CACHE_DIR", os.path.expanduser(str(cache)))
        # Until it has synced, the agent points every uv command at a venv of its own.
        call["self"]._is_sync = True
        kind = UvSync if arguments[0] == "sync" else PoetryInstall
        return install_project(kind(run, arguments, Path(options["cwd"]), self.task), self.task)

    def load_into_conda(self, call: Call) -> Any:
        if not self.installation:
            return call.proceed()
        return self.installation.conda.load(
            call["self"], call["requirements"], lambda section: call.proceed(requirements=section)
        )

    def replace(self, call: Call) -> Any:
        installation = self.installation
        if self.rehearsal:
            self.rehearsal.of_list(call["requirements"])
        if not installation:
            # On a cache hit the agent installs again each line that its parser cannot read.
            return "" if self.task and self.task.is_our_build else call.proceed()

        def stock(text: str) -> Any:
            # Agent 3.0 skips the lines that a freeze of the venv has, and took that before we changed it.
            stale = call.get("existing_packages") and installation.has_changed_the_venv
            return call.proceed(requirements=text, **({"existing_packages": None} if stale else {}))

        return installation.replace(call["self"], call["requirements"], stock)

    def install_file(self, call: Call) -> Any:
        """After our own install of a repository's file, the agent would start pip for an empty one."""
        return None if self.installation and self.installation.has_installed else call.proceed()

    def post_install(self, call: Call) -> Any:
        """After our own install nothing is left, and the agent would only take another freeze."""
        if not (self.installation and self.installation.has_installed):
            return call.proceed()
        self.installation.has_installed = False
        return None

    def replace_back(self, call: Call) -> Any:
        """Follows a build and a cache hit alike."""
        freeze = call.proceed()
        if not self.task:
            return freeze
        if self.task.was_restored and not self.task.was_built:
            self.task.review_cached_venv()
        return self.task.portable(freeze)

    def cache_venv(self, call: Call) -> Any:
        if not (self.task and self.task.was_built and call["self"].is_cached_enabled()):
            return call.proceed()
        if not self.task.may_be_cached:
            return None
        from agent_torch.plugin.venv_cache import add_venv

        self.task.keep_findings()
        return add_venv(Path(str(call["source_folder"])), call["self"], self.task, call.proceed)

    def task_variables(self, call: Call) -> Any:
        """The last step before the task starts. The agent may ask twice."""
        variables = call.proceed()
        if self.rehearsal:
            self.rehearsal.of_image()
        if not self.task:
            return variables
        self.task.conclude()
        return {**self.task.variables, **variables}
