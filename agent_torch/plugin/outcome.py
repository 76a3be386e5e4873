"""What the server is told of a task: what it runs on. No failure to tell it fails the task."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

from agent_torch import __version__
from agent_torch.model.choice import Candidate
from agent_torch.model.versions import Backend, numbers
from agent_torch.model.wheel import Installed
from agent_torch.model.worker import Worker
from agent_torch.plugin import adapter
from agent_torch.plugin.log import optional
from agent_torch.server.client import Client, verification
from agent_torch.server.runtime import DEGRADED_TAG, NO_BUILD, set_runtime, set_tags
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
    return Tasks(client, package_manager_section(session.config))


def run_properties(**facts: object) -> dict[str, str | None]:
    """Spell the runtime properties that describe a run. None removes what an earlier run has left."""
    properties = {f"agent_torch_{name}": str(fact) if fact else None for name, fact in facts.items()}
    return {"agent_torch_version": __version__, **properties}


def publish_build(
    agent: Any,
    task_id: str,
    mode: str,
    codes: Iterable[str],
    worker: Worker | None = None,
    stack: Sequence[Installed | Candidate] = (),
    backend: Backend | None = None,
    as_of: str = "",
    is_degraded: bool = False,
) -> None:
    if adapter.is_follower(agent):
        return
    properties = run_properties(
        mode=mode,
        worker=worker,
        build=", ".join(f"{package.name} {package.version}" for package in stack),
        backend=backend,
        as_of=as_of,
        findings=" ".join(dict.fromkeys(codes)),
    )
    with optional("record the build in the task"):
        tasks = tasks_of(agent)
        task = tasks.named(task_id)
        set_runtime(tasks.client, task, {**NO_BUILD, **properties})
        set_tags(tasks.client, task, [DEGRADED_TAG] if is_degraded else [])
