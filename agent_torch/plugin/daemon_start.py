"""A daemon's start: whether the plugin is on, and whether its settings can work."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any, Sequence

from agent_torch import __version__
from agent_torch.model.errors import AgentTorchError, InputError, unexpected
from agent_torch.model.findings import abridged
from agent_torch.model.settings import Settings
from agent_torch.plugin.adapter import agent_key, config_of, is_glue
from agent_torch.plugin.container_image import outdated_default_image
from agent_torch.plugin.daemon import Daemon
from agent_torch.plugin.log import optional, prefixed, say
from agent_torch.plugin.outcome import tasks_of
from agent_torch.plugin.profile import Undescribed, own_profile
from agent_torch.server.queues import Queues
from agent_torch.settings import AgentKeyError, is_enabled, load_settings
from agent_torch.settings.layers import check_variables


def start(agent: Any, *, in_containers: bool, docker_option: Sequence[str] = ()) -> Daemon | None:
    """None where the plugin is off. A bad setting stops the daemon here, and not each of its tasks.

    Raises Undescribed.
    """
    config = config_of(agent)
    try:
        if not is_enabled(config, os.environ):
            return None
        check_variables(os.environ)
        settings = load_settings(agent_config=config)
        if in_containers:
            _check_default_image(agent, docker_option)
        describe = functools.partial(own_profile, agent, settings, in_containers=in_containers)
        daemon = Daemon(agent, settings, describe, runs_tasks=not is_glue(agent))
        _check_refusal_queue(agent, daemon.settings)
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
    say(f"{__version__} is active, in mode {daemon.settings.mode}; worker: {machine}")
    return daemon


def _check_default_image(agent: Any, docker_option: Sequence[str]) -> None:
    if absence := outdated_default_image(functools.partial(agent_key, agent), docker_option):
        say(absence.finding)
        raise Undescribed(absence.cause)


def _check_refusal_queue(agent: Any, settings: Settings) -> None:
    name = settings.on_refusal.partition("queue:")[2]
    known = [name]
    if name:
        with optional("look for the queue that on_refusal names"):
            known = sorted(queue.name for queue in Queues(tasks_of(agent).client).all())
    if name not in known:
        raise InputError(
            f"on_refusal names the queue {name!r}, which the server does not have",
            f"create it, or name one of: {abridged(known, 12)}",
        )
