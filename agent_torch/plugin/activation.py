"""Whether an agent started from this interpreter would use the plugin."""

from __future__ import annotations

import importlib.metadata
import sys

from agent_torch.plugin import patches

_HOOK_MODULE = "_agent_torch_hook"


def agent_version() -> str | None:
    try:
        return importlib.metadata.version("clearml-agent")
    except importlib.metadata.PackageNotFoundError:
        return None


def why_inactive() -> tuple[str, str] | None:
    """Why the agent would run without the plugin, and the fix. This imports the agent, as its start does."""
    if not agent_version():
        return (
            f"clearml-agent is not installed for {sys.executable}",
            "install this package with the Python that runs the agent",
        )
    if _HOOK_MODULE not in sys.modules:
        return (
            "Python did not load agent_torch.pth at start-up",
            "install this package with pip or uv; --target and PYTHONPATH skip .pth files",
        )
    misfits = patches.misfits()
    if misfits or not patches.is_plugged_in():
        reason = "; ".join(misfits) or "the import hook did not reach the agent"
        return reason, f"this release fits clearml-agent {patches.TESTED_AGENTS}"
    return None
