"""A daemon's start: whether its settings can work, and what it is, as its profile tells the others."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any, Iterable, Sequence

import attrs

from agent_torch import __version__
from agent_torch.fleet.profiles import PackageManager, WorkerProfile, own_settings
from agent_torch.model.credentials import hide_credentials
from agent_torch.model.errors import AgentTorchError, DriverError, InputError, unexpected
from agent_torch.model.findings import abridged
from agent_torch.model.python_choice import ANY_PYTHON
from agent_torch.model.settings import Settings
from agent_torch.model.worker import Worker
from agent_torch.plugin.adapter import agent_key, config_of, host_mount, installer_name, is_glue
from agent_torch.plugin.container_hooks import why_absent
from agent_torch.plugin.container_image import outdated_default_image
from agent_torch.plugin.daemon import Daemon
from agent_torch.plugin.log import optional, prefixed, say
from agent_torch.plugin.outcome import tasks_of
from agent_torch.plugin.python_of_task import PythonSupply
from agent_torch.plugin.task import machine_for, on_python
from agent_torch.server.queues import Queues
from agent_torch.settings import AgentKeyError, is_enabled, load_settings
from agent_torch.settings.layers import check_variables
from agent_torch.worker import worker_for

# Docker's and Podman's marks in a container.
_CONTAINER_FILES = ("/.dockerenv", "/run/.containerenv")
_DESCRIBE = "set `worker` to describe them"


class Undescribed(Exception):
    """The daemon cannot tell what its tasks would get, so it must publish nothing. The text says why."""


def start(agent: Any, in_containers: bool, docker_option: Sequence[str] = ()) -> Daemon | None:
    """Set a daemon up, unless the plugin is off. Raises Undescribed.

    A bad setting stops the daemon here, and not each of its tasks.
    """
    config = config_of(agent)
    try:
        if not is_enabled(config, os.environ):
            return None
        check_variables(os.environ)
        settings = load_settings(agent_config=config)
        read_key = functools.partial(agent_key, agent)
        if in_containers and (absence := outdated_default_image(read_key, docker_option)):
            say(absence.finding)
            raise Undescribed(absence.cause)
        describe = functools.partial(own_profile, agent, settings, in_containers=in_containers)
        daemon = Daemon(agent, settings, describe)
        _check_refusal_queue(agent, settings)
    except Undescribed:
        raise
    except AgentKeyError as error:
        say(f"warning: not active, so torch is left to the agent: {error}")
        return None
    except AgentTorchError as error:
        sys.exit(prefixed(f"error: {error}"))
    except Exception as error:  # noqa: BLE001 (a bug of ours must not keep the daemon from working)
        say(f"warning: this daemon takes tasks as the stock agent does: {unexpected(error)}")
        return None
    machine = daemon.profile.broken or daemon.profile.worker
    say(f"{__version__} is active, in mode {settings.mode}; worker: {machine}")
    return daemon


def _check_refusal_queue(agent: Any, settings: Settings) -> None:
    name = settings.on_refusal.partition("queue:")[2]
    if not name:
        return
    known = [name]
    with optional("look for the queue that on_refusal names"):
        known = sorted(queue.name for queue in Queues(tasks_of(agent).client).all())
    if name not in known:
        raise InputError(
            f"on_refusal names the queue {name!r}, which the server does not have",
            f"create it, or name one of: {abridged(known, 12)}",
        )


def own_profile(
    agent: Any, settings: Settings, *, in_containers: bool, gpus_by_queue: Iterable[tuple[str, int]] = ()
) -> WorkerProfile:
    """Detect what the daemon of this agent gives a task. Raises Undescribed."""
    uses_images = in_containers or is_glue(agent)
    if uses_images and (absence := why_absent(agent)):
        raise Undescribed(absence.cause)
    machine, broken = _machine(agent, settings, in_containers)
    profile = WorkerProfile(
        worker=machine,
        own_settings=own_settings(settings),
        takes_task_settings=bool(agent_key(agent, "enable_task_env")),
        uses_images=uses_images,
        installer=PackageManager(installer_name(agent)),
        leaves_tasks=settings.leaves_tasks or (bool(broken) and settings.mode == "apply"),
        ranks_tasks=True,
        gpus_by_queue=frozenset(gpus_by_queue),
        broken=broken,
    )
    if uses_images:
        return profile
    supply = PythonSupply(agent, settings)
    worker, pythons = on_python(machine, supply.default), supply.pythons()
    return attrs.evolve(profile, worker=worker, pythons=None if pythons == ANY_PYTHON else pythons)


def _machine(agent: Any, settings: Settings, in_containers: bool) -> tuple[Worker, str]:
    """Return the worker, and what is wrong with its driver."""
    if is_glue(agent):
        if not settings.worker:
            raise Undescribed(f"the Kubernetes glue does not see its nodes; {_DESCRIBE}")
        # The glue's own --cpu-only and variables say nothing of the nodes.
        return worker_for(settings), ""
    try:
        machine = machine_for(agent, settings, os.environ)
    except DriverError as error:
        return worker_for(settings, cpu_only=True), hide_credentials(error.message).splitlines()[0][:200]
    if in_containers and _may_hide_gpus(agent, settings, machine):
        raise Undescribed(f"the daemon runs in a container, where it sees no GPU of the host's; {_DESCRIBE}")
    return machine, ""


def _may_hide_gpus(agent: Any, settings: Settings, machine: Worker) -> bool:
    """Tell whether the daemon finds no GPU only because it is in a container or a pod itself."""
    if settings.worker or machine.accelerator != "cpu":
        return False
    if agent_key(agent, "cpu_only") or os.environ.get("CUDA_VISIBLE_DEVICES") == "none":
        return False
    if host_mount():
        # Its tasks run in sibling containers.
        return True
    return "KUBERNETES_SERVICE_HOST" in os.environ or any(map(os.path.exists, _CONTAINER_FILES))
