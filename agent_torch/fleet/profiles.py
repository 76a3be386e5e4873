"""What a daemon publishes of itself: in a tag while it lives, and in its queues' metadata for after."""

from __future__ import annotations

import contextlib
import datetime
import functools
import hashlib
import json
from typing import Any, Iterable, Mapping

import attrs

from agent_torch.fleet.members import Kind
from agent_torch.model.errors import InputError
from agent_torch.model.settings import Settings
from agent_torch.model.versions import dotted
from agent_torch.settings import values
from agent_torch.worker.description import worker_from

PROFILE_FORMAT = 1
TAG_PREFIX = f"agent-torch:{PROFILE_FORMAT}:"
# Followed by the ID of a task that the worker has found at the head of a queue, and cannot run.
LEAVES_PREFIX = "agent-torch-leaves:"
METADATA_PREFIX = "agent_torch_"
# The settings that bear on the choice. None of them is an address or a path, so none holds a secret.
CHOICE_SETTINGS = ("backend", "xla", "xla_device", "nearest", "mend", "strict", "fail_on")

_READERS = {
    **{key: values.KEYS[key] for key in CHOICE_SETTINGS},
    "nightly": values.boolean,
    "cuda_ceiling": values.cuda_version,
}
_SWITCHES = ("takes_task_settings", "uses_images", "leaves_tasks", "ranks_tasks")


def own_settings(settings: Settings) -> frozenset[tuple[str, Any]]:
    """All that a profile holds, the defaults too: they overrule those of whoever reads it."""
    return frozenset((key, getattr(settings, key)) for key in _READERS)


def profile_of(kind: Kind) -> str:
    defaults = Settings()
    worker = attrs.evolve(kind.worker, sources={}).to_json()
    changed = {key: _spelled(value) for key, value in kind.own_settings if value != getattr(defaults, key)}
    profile = {
        "worker": worker,
        "settings": changed,
        "pythons": kind.pythons and sorted(kind.pythons),
        "gpus_by_queue": dict(kind.gpus_by_queue),
        "broken": kind.broken,
        **{key: getattr(kind, key) for key in _SWITCHES},
    }
    return json.dumps(
        {key: value for key, value in profile.items() if value}, sort_keys=True, separators=(",", ":")
    )


@functools.lru_cache(maxsize=1024)
def kind_in(profile: str) -> Kind | None:
    """Read a profile. None for one that this release cannot read."""
    try:
        fields = json.loads(profile)
        changed: dict[str, Any] = {
            key: _READERS[key](value) for key, value in fields.get("settings", {}).items() if key in _READERS
        }
        return Kind(
            worker=worker_from(fields["worker"], "a worker's tag"),
            own_settings=own_settings(Settings(**changed)),
            pythons=frozenset(map(str, fields["pythons"])) if "pythons" in fields else None,
            broken=str(fields.get("broken", "")),
            takes_task_settings=bool(fields.get("takes_task_settings")),
            uses_images=bool(fields.get("uses_images")),
            leaves_tasks=bool(fields.get("leaves_tasks")),
            ranks_tasks=bool(fields.get("ranks_tasks")),
            gpus_by_queue=frozenset(
                (queue, int(count)) for queue, count in fields.get("gpus_by_queue", {}).items()
            ),
        )
    except (InputError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None


def kind_tagged(tags: Iterable[str]) -> Kind | None:
    return next((kind_in(tag[len(TAG_PREFIX) :]) for tag in tags if tag.startswith(TAG_PREFIX)), None)


@functools.lru_cache(maxsize=1024)
def id_of(kind: Kind) -> str:
    """A short name that alike workers share."""
    alike = attrs.evolve(kind, worker=attrs.evolve(kind.worker, device_names={}))
    return hashlib.sha256(profile_of(alike).encode()).hexdigest()[:10]


def remembered(kind: Kind, today: datetime.date) -> str:
    """The value for a queue's metadata."""
    return f"{today} {TAG_PREFIX}{profile_of(kind)}"


def kinds_remembered(metadata: Mapping[str, str]) -> list[Kind]:
    """The kinds that served a queue last. One that was seen a week before those has been retired."""
    seen = {}
    for value in (value for key, value in metadata.items() if key.startswith(METADATA_PREFIX)):
        day, _, tag = value.partition(" ")
        with contextlib.suppress(ValueError):
            if (kind := kind_tagged([tag])) and not kind.broken:
                seen[kind] = datetime.date.fromisoformat(day)
    return [kind for kind in seen if (max(seen.values()) - seen[kind]).days < 7]


def _spelled(value: object) -> object:
    if isinstance(value, tuple):
        return dotted(value) if isinstance(value[0], int) else list(map(str, value))
    return value if isinstance(value, bool) else str(value)
