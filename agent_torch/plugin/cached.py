"""A venv from the agent's cache. Its key says that it fits, but not that the devices work today."""

from __future__ import annotations

from agent_torch.install import build
from agent_torch.model.names import FAMILY, XLA_RUNTIME
from agent_torch.plugin.failures import explained, optional
from agent_torch.plugin.installer import AgentInstaller
from agent_torch.plugin.log import say
from agent_torch.plugin.task import Task


def review(task: Task) -> None:
    packages = []
    with optional("read the environment"):
        packages = [task.installed[name] for name in (*FAMILY, *XLA_RUNTIME) if name in task.installed]
        if packages:
            say(f"reusing {', '.join(f'{package.name} {package.version}' for package in packages)}")
    if packages and task.settings.verify:
        with explained():
            manager = task.agent.package_api
            installer = AgentInstaller(manager.pip if task.agent.is_conda else manager)
            worker = task.worker(installer.interpreter)
            # A build of nothing changes nothing, and ends with the checks.
            nothing = build.prepare("", installer, worker, task.settings, say)
            build.finish(nothing, installer, worker, task.settings, say, task.environ)
