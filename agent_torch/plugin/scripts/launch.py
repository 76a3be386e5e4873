"""Starts the agent of a container or pod with the plugin, and tells the task if that cannot be loaded.

It takes the agent's arguments, after ``--required`` if a task must not run without the plugin. The plugin
lies in a folder beside it, or else in the image. Any Python that runs an agent can run this.
"""

import atexit
import os
import runpy
import shutil
import sys
import tempfile
import types

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

REQUIRED = "--required"
OLDEST_PYTHON = (3, 8)
BUILD_PROPERTIES = ("version", "mode", "worker", "build", "backend", "as_of", "refusal")
HERE = os.path.dirname(os.path.abspath(__file__))
FOLDER = os.path.join(HERE, "plugin")
MOUNTS = "/.agent-torch"
# Where the host mounts its store and its outbox, and the names under which a store looks for them.
HOST_FOLDERS = {"host-store": f"{MOUNTS}/store", "host-outbox": f"{MOUNTS}/outbox"}


def load_plugin() -> "str | None":
    """Put the plugin into this process. Returns why that cannot be done, with the way out."""
    if sys.version_info < OLDEST_PYTHON:
        hint = "use an image with Python {}.{} or later".format(*OLDEST_PYTHON)
        return f"the image's Python is {sys.version_info.major}.{sys.version_info.minor}\nhint: {hint}"
    # The agent keeps the requests that it has been installed with, though a pod's pip brings another.
    import requests  # noqa: F401

    sys.path.insert(0, FOLDER)
    _use_our_uv()
    try:
        from agent_torch.plugin import installation, patches, task_hooks  # noqa: F401

        misfit = task_hooks.INSTALL.misfit()
    except Exception as error:  # noqa: BLE001 (whatever it is, the task runs as it would without us)
        sys.path.remove(FOLDER)
        return _why_not_imported(error)
    if misfit:
        hint = "start the daemon with --force-current-version, or upgrade clearml-agent-torch"
        return f"{misfit}\nhint: {hint}"
    patches.plug_in()
    return None


def _why_not_imported(error: Exception) -> str:
    if getattr(error, "name", None) not in ("agent_torch", "agent_torch.plugin"):
        return f"it cannot be imported: {error!r}\nhint: run `agent-torch status --check` on the host"
    if HERE == MOUNTS:
        hint = "put cache_dir where docker sees it, or set CLEARML_AGENT_DOCKER_HOST_MOUNT"
        return f"its folder is empty, so docker does not see the daemon's files\nhint: {hint}"
    return "nothing has installed it\nhint: set pod_package, and look for pip's errors in the pod's log"


def _use_our_uv() -> None:
    """uv's own module would prefer the image's uv, whatever its age."""
    program = os.path.join(FOLDER, "bin", "uv")
    if os.path.exists(program):
        module = types.ModuleType("uv")
        vars(module)["find_uv_bin"] = lambda: program
        sys.modules["uv"] = module


def use_hosts_store() -> None:
    """Give the plugin a cache folder that ends with the container, and that leads to the host's store."""
    if os.environ.get("AGENT_TORCH_CACHE_DIR") or not all(map(os.path.isdir, HOST_FOLDERS.values())):
        return
    cache = os.environ["AGENT_TORCH_CACHE_DIR"] = tempfile.mkdtemp(prefix="agent-torch-")
    atexit.register(shutil.rmtree, cache, ignore_errors=True)
    for name, folder in HOST_FOLDERS.items():
        os.symlink(folder, os.path.join(cache, name))


def report_absence(cause: str, is_required: bool) -> None:
    """Have the agent tell the task, as its build begins, that it runs without the plugin."""
    from clearml_agent.commands.worker import Worker

    level = "error" if is_required else "warning"
    headline, hint = f"{level}: not loaded in this container: {cause}".rsplit("\n", 1)
    message = f"agent-torch: {headline} [plugin-absent]\nagent-torch: {hint}"
    begin = getattr(Worker, "get_execution_info", None)
    if begin is None:
        if is_required:
            sys.exit(message)
        print(message, flush=True)
        return

    def report_and_begin(agent: "Any", current_task: "Any", *args: "Any", **kwargs: "Any") -> "Any":
        print(message, flush=True)
        try:
            _mark_task(agent._session, current_task.id)
        except Exception as error:  # noqa: BLE001 (no failure to tell the server fails the task)
            print(f"agent-torch: warning: could not record that in the task: {error!r}", flush=True)
        if is_required:
            sys.exit(1)
        return begin(agent, current_task, *args, **kwargs)

    Worker.get_execution_info = report_and_begin


def _mark_task(session: "Any", task_id: str) -> None:
    """Put the finding in the place of whatever an earlier run has recorded of its build."""
    query = {"id": [task_id], "only_fields": ["runtime"], "search_hidden": True}
    (row,) = session.send_request("tasks", "get_all", json=query).json()["data"]["tasks"]
    stale = [f"agent_torch_{name}" for name in BUILD_PROPERTIES]
    runtime = {key: value for key, value in (row.get("runtime") or {}).items() if key not in stale}
    runtime["agent_torch_findings"] = "plugin-absent"
    change = {"task": task_id, "force": True, "runtime": runtime}
    session.send_request("tasks", "edit", json=change).raise_for_status()


def main() -> None:
    options = [sys.argv.pop(1)] if sys.argv[1] == REQUIRED else []
    cause = load_plugin()
    if cause:
        report_absence(cause, is_required=bool(options))
    else:
        use_hosts_store()
    if sys.argv[1] == "build":
        # The image that is made of this container will lack the host's store.
        os.environ["UV_LINK_MODE"] = "copy"

    from clearml_agent.helper import process

    # With full monitoring, a second agent does the build.
    process.get_program_invocation = lambda: [sys.executable, "-u", os.path.abspath(__file__), *options]
    runpy.run_module("clearml_agent", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
