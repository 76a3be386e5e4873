"""Whether an agent started from this interpreter would use the plugin."""

from __future__ import annotations

import importlib.metadata
import sys

from agent_torch.plugin import patches
from agent_torch.plugin.hooks import AGENTS_HINT
from agent_torch.plugin.task_hooks import INSTALL


def agent_version() -> str | None:
    try:
        return importlib.metadata.version("clearml-agent")
    except importlib.metadata.PackageNotFoundError:
        return None


def why_inactive() -> tuple[str, str] | None:
    """Tell why the agent would run without the plugin, and the fix. This imports the agent."""
    if not agent_version():
        return (
            f"clearml-agent is not installed for {sys.executable}",
            "install this package with the Python that runs the agent",
        )
    if "_agent_torch_hook" not in sys.modules:
        return (
            "Python did not load agent_torch.pth at start-up",
            "install this package with pip or uv; --target and PYTHONPATH skip .pth files",
        )
    if misfit := INSTALL.misfit():
        return misfit, AGENTS_HINT
    if not patches.is_plugged_in():
        return "the import hook did not reach the agent", AGENTS_HINT
    return None


def groups_off() -> list[dict[str, str]]:
    """Describe the groups of hooks that do not fit the installed agent."""
    if not agent_version():
        return []
    return [
        {"group": group.name, "loss": group.loss, "reason": misfit}
        for group in patches.GROUPS
        if (misfit := group.misfit())
    ]
