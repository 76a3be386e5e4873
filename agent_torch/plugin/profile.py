"""What a daemon is, as its profile tells the others."""

from __future__ import annotations

import os
from typing import Any, Mapping

import attrs

from agent_torch.environment.site import interpreter_at
from agent_torch.fleet.profiles import PackageManager, WorkerProfile, own_settings
from agent_torch.model.credentials import hide_credentials
from agent_torch.model.errors import DriverError
from agent_torch.model.python_choice import ANY_PYTHON
from agent_torch.model.settings import Settings
from agent_torch.model.worker import Worker
from agent_torch.plugin.adapter import agent_key, has_build_script, host_mount, installs_nothing, is_glue
from agent_torch.plugin.container_hooks import why_absent
from agent_torch.plugin.python_supply import Supply
from agent_torch.plugin.task import machine_for
from agent_torch.worker import worker_for

# Docker's and Podman's marks in a container.
_CONTAINER_FILES = ("/.dockerenv", "/run/.containerenv")
_DESCRIBE = "set `worker` to describe them"


class Undescribed(Exception):
    """The daemon cannot tell what its tasks would get, so it must publish nothing. The text says why."""


def own_profile(
    agent: Any, settings: Settings, *, in_containers: bool, gpus_by_queue: Mapping[str, int] | None = None
) -> WorkerProfile:
    """Detect what the daemon of this agent gives a task. Raises Undescribed."""
    uses_images = in_containers or is_glue(agent)
    if uses_images and (absence := why_absent(agent)):
        raise Undescribed(absence.cause)
    if is_glue(agent) and not settings.worker:
        raise Undescribed(f"the Kubernetes glue does not see its nodes; {_DESCRIBE}")

    machine, broken = _machine(agent, settings)
    if in_containers and not broken and _may_hide_gpus(agent, settings, machine):
        raise Undescribed(f"the daemon runs in a container, where it sees no GPU of the host's; {_DESCRIBE}")
    profile = WorkerProfile(
        worker=machine,
        own_settings=own_settings(settings),
        takes_task_settings=bool(agent_key(agent, "enable_task_env")),
        uses_images=uses_images,
        installer=_installer(agent),
        leaves_tasks=settings.leaves_tasks or (bool(broken) and settings.mode == "apply"),
        ranks_tasks=True,
        gpus_by_queue=frozenset((gpus_by_queue or {}).items()),
        broken=broken,
    )
    return profile if uses_images else _with_pythons(profile, Supply(agent, settings))


def _machine(agent: Any, settings: Settings) -> tuple[Worker, str]:
    """The worker, and what is wrong with its driver."""
    if is_glue(agent):
        # The glue's own --cpu-only and variables say nothing of the nodes.
        return worker_for(settings), ""
    try:
        return machine_for(agent, settings, os.environ), ""
    except DriverError as error:
        return worker_for(settings, cpu_only=True), hide_credentials(error.message).splitlines()[0][:200]


def _may_hide_gpus(agent: Any, settings: Settings, machine: Worker) -> bool:
    """Whether the daemon finds no GPU only because it is in a container itself."""
    wants_none = agent_key(agent, "cpu_only") or os.environ.get("CUDA_VISIBLE_DEVICES") == "none"
    if settings.worker or wants_none or machine.accelerator != "cpu":
        return False
    has_sibling_containers = bool(host_mount())
    is_in_a_pod = "KUBERNETES_SERVICE_HOST" in os.environ
    return has_sibling_containers or is_in_a_pod or any(map(os.path.exists, _CONTAINER_FILES))


def _with_pythons(profile: WorkerProfile, supply: Supply) -> WorkerProfile:
    default, pythons = interpreter_at(supply.default), supply.pythons()
    worker = attrs.evolve(profile.worker, python=default.version, free_threaded=default.free_threaded)
    return attrs.evolve(profile, worker=worker, pythons=None if pythons == ANY_PYTHON else pythons)


def _installer(agent: Any) -> PackageManager:
    if has_build_script(agent):
        return PackageManager.SCRIPT
    if installs_nothing():
        return PackageManager.NONE
    if agent.poetry.enabled:
        return PackageManager.POETRY
    if agent.uv.enabled:
        return PackageManager.UV
    return PackageManager.CONDA if agent.is_conda else PackageManager.PIP
