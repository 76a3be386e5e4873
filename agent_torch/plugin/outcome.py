"""What the server is told of a task: what it runs on. No failure to tell it fails the task."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

from agent_torch import __version__
from agent_torch.model.choice import Candidate
from agent_torch.model.versions import Backend, numbers
from agent_torch.model.wheel import Installed
from agent_torch.plugin import adapter
from agent_torch.plugin.log import optional
from agent_torch.server.client import Client, verification
from agent_torch.server.runtime import DEGRADED_TAG, FINDINGS, NO_BUILD, set_runtime, set_tags
from agent_torch.server.tasks import Tasks
from agent_torch.settings.layers import package_manager_section

# In seconds, where no daemon has shown that our calls reach the server.
BRIEF_PATIENCE = 60


def tasks_of(agent: Any, session: Any = None, *, patience: float = 0) -> Tasks:
    """Call as the agent does, but not through its session, which repeats any failing call for hours."""
    session = session or adapter.session_of(agent)
    client = Client(
        url=str(session.host).rstrip("/"),
        headers=lambda: session.add_auth_headers({}),
        verify=verification(session.config.get("api.verify_certificate", None)),
        api_version=numbers(str(session.api_version)),
        patience=patience,
    )
    return Tasks(client, package_manager_section({"agent": session.config.get("agent", None)}))


def is_follower(agent: Any) -> bool:
    """Tell whether another node speaks for the task. Of several, only the first does."""
    return bool(adapter.node_rank(agent))


def publish_build(
    agent: Any,
    task_id: str,
    mode: str,
    worker: str,
    stack: Sequence[Installed | Candidate],
    backend: Backend | None,
    codes: Iterable[str],
    as_of: str = "",
    *,
    is_degraded: bool = False,
) -> None:
    if is_follower(agent):
        return
    texts = {
        "agent_torch_version": __version__,
        "agent_torch_mode": mode,
        "agent_torch_worker": worker,
        "agent_torch_build": ", ".join(f"{package.name} {package.version}" for package in stack),
        "agent_torch_backend": str(backend) if backend else "",
        "agent_torch_as_of": as_of,
        FINDINGS: " ".join(dict.fromkeys(codes)),
    }
    # None removes what an earlier run has left.
    properties = {**NO_BUILD, **{name: text or None for name, text in texts.items()}}
    with optional("record the build in the task"):
        tasks = tasks_of(agent)
        task = tasks.named(task_id)
        set_runtime(tasks.client, task, properties)
        set_tags(tasks.client, task, [DEGRADED_TAG] if is_degraded and mode == "apply" else [])
