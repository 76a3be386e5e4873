"""What the agent's venv cache has to know beyond the requirements, the image and the Python."""

from __future__ import annotations

import hashlib
import json
import os
from typing import Iterable

import attrs

from agent_torch import __version__
from agent_torch.model.credentials import hide_credentials
from agent_torch.model.settings import Settings
from agent_torch.model.wheel import Installed
from agent_torch.model.worker import Worker

# The worker's fields count instead of its file's name. Every other setting, a future one too, is in the key.
_IRRELEVANT = (
    "worker",
    "cache_dir",
    "timeout",
    "wheel_cache_gb",
    "verify",
    "on_refusal",
    "degrade_after",
    "pod_package",
    "sources",
)


def salted(keys: Iterable[str], worker: Worker, settings: Settings, image: Iterable[Installed]) -> list[str]:
    """Keys that differ wherever the choice could. ``image`` is the torch family that a venv would inherit."""
    # Two cards of a kind get the same build as one.
    devices = tuple(sorted(set(worker.devices)))
    machine = attrs.evolve(worker, devices=devices, sources={}, device_names={}, memory_gb=None)
    facts = [
        __version__,
        machine.to_json(),
        attrs.asdict(settings, filter=lambda field, _: field.name not in _IRRELEVANT),
        [sorted(os.listdir(folder)) for folder in settings.find_links if os.path.isdir(folder)],
        sorted(f"{package.name} {package.version} {package.backend}" for package in image),
    ]
    # A new password changes no wheel.
    salt = hide_credentials(json.dumps(facts, sort_keys=True, indent=0))
    # The agent joins the keys into a folder's name, so they stay as short as its own.
    return [hashlib.sha256(f"{key} {salt}".encode()).hexdigest()[:32] for key in keys]
