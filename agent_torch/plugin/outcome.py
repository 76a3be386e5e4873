"""What the server is told of a task: what it runs on. No failure to tell it fails the task."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

from agent_torch import __version__
from agent_torch.model.choice import Pick
from agent_torch.model.versions import Backend
from agent_torch.model.wheel import Installed
from agent_torch.plugin.log import optional
from agent_torch.server.client import Client, verification
from agent_torch.server.tasks import REFUSAL, REFUSED_TAG, Tasks
from agent_torch.settings.layers import package_manager_section

FINDINGS = "agent_torch_findings"


def tasks_of(agent: Any, session: Any = None, *, is_patient: bool = False) -> Tasks:
    """Call as the agent does, but not through its session, which retries a failing call for hours."""
    session = session or agent._session
    client = Client(
        url=str(session.host).rstrip("/"),
        headers=lambda: session.add_auth_headers({}),
        verify=verification(session.config.get("api.verify_certificate", None)),
        is_patient=is_patient,
    )
    return Tasks(client, package_manager_section({"agent": session.config.get("agent", None)}))


def publish_build(
    agent: Any,
    task_id: str,
    mode: str,
    worker: str,
    stack: Sequence[Installed | Pick],
    backend: Backend | None,
    codes: Iterable[str],
    as_of: str = "",
) -> None:
    properties = {
        "agent_torch_version": __version__,
        "agent_torch_mode": mode,
        "agent_torch_worker": worker or None,
        "agent_torch_build": ", ".join(f"{each.name} {each.version}" for each in stack) or None,
        "agent_torch_backend": str(backend) if backend else None,
        "agent_torch_as_of": as_of or None,
        FINDINGS: " ".join(dict.fromkeys(codes)) or None,
        REFUSAL: None,
    }
    with optional("record the build in the task"):
        tasks = tasks_of(agent)
        # A refused task keeps its tags when it is reset or cloned.
        if REFUSED_TAG in tasks.set_runtime(task_id, properties).tags:
            tasks.client.insist("tasks.update_tags", ids=[task_id], remove_tags=[REFUSED_TAG])
