"""The hooks that bring the plugin into a task's container or pod."""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import Any, NamedTuple

from agent_torch.plugin.hooks import Group

# How every start-up script of the agent's ends.
_AGENT = "-m clearml_agent "


class Absence(NamedTuple):
    """Why containers run without the plugin, and the way out."""

    cause: str
    hint: str


def why_absent(agent: Any) -> Absence | None:
    """Tell why the containers of this daemon or glue will not load the plugin. None if they will."""
    return compiled_bootstrap(agent._session.config.get("agent.bootstrap.use_bootstrap", None))


def compiled_bootstrap(use_bootstrap: object) -> Absence | None:
    """Find a bootstrap that starts a compiled agent. Its other script starts Python, and takes the plugin."""
    spec = importlib.util.find_spec("clearml_agent_bootstrap") if use_bootstrap else None
    if spec is None or spec.origin is None:
        return None
    script = Path(spec.origin).parent / "data" / "bootstrap.sh"
    if script.is_file() and _AGENT.encode() in script.read_bytes():
        return None
    return Absence(
        "clearml-agent-bootstrap starts a compiled agent, which loads no plugin",
        "set agent.bootstrap.use_bootstrap: false, or uninstall clearml-agent-bootstrap",
    )


CONTAINERS = Group("containers", "containers run the stock agent", ())
