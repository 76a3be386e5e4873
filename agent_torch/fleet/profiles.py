"""What a daemon publishes of itself: in a tag while it lives, and in its queues' metadata for after."""

from __future__ import annotations

import contextlib
import datetime
import functools
import hashlib
import json
import re
from typing import Any, Iterable, Mapping

import attrs

from agent_torch.fleet.members import PackageManager, WorkerProfile
from agent_torch.model.errors import InputError
from agent_torch.model.findings import Code
from agent_torch.model.python_choice import Pythons, release_of_python
from agent_torch.model.settings import Settings
from agent_torch.model.versions import dotted
from agent_torch.settings import values
from agent_torch.worker.description import worker_from

PROFILE_FORMAT = 1
TAG_PREFIX = f"agent-torch:{PROFILE_FORMAT}:"
METADATA_PREFIX = "agent_torch_"
# The settings that bear on the choice. None of them is an address or a path, so none holds a secret.
CHOICE_SETTINGS = ("backend", "xla", "xla_device", "nearest", "mend", "strict", "fail_on", "as_of")

_READERS = {
    **{key: values.KEYS[key] for key in CHOICE_SETTINGS},
    "nightly": values.boolean,
    "cuda_ceiling": values.cuda_version,
}
# The first release cannot read a profile whose `fail_on` has one of these, so they have their own key.
_LATER_CODES = (Code.DATE_MOVED, Code.IMPORT_FAILED, Code.PLUGIN_ABSENT, Code.PYTHON_MOVED)
_SWITCHES = ("takes_task_settings", "uses_images", "leaves_tasks", "ranks_tasks")


def own_settings(settings: Settings) -> frozenset[tuple[str, Any]]:
    """All that a profile holds, the defaults too: they overrule those of whoever reads it."""
    return frozenset((key, getattr(settings, key)) for key in _READERS)


def profile_of(kind: WorkerProfile) -> str:
    defaults = Settings()
    worker = attrs.evolve(kind.worker, sources={}).to_json()
    own = dict(kind.own_settings)
    later_codes = [code for code in _LATER_CODES if code in own.get("fail_on", ())]
    own["fail_on"] = tuple(code for code in own.get("fail_on", ()) if code not in _LATER_CODES)
    changed = {key: _spelled(value) for key, value in own.items() if value != getattr(defaults, key)}
    profile = {
        "worker": worker,
        "settings": changed,
        "also_fails_on": later_codes,
        **_python_keys(kind),
        "installer": "" if kind.installer is PackageManager.PIP else kind.installer,
        "gpus_by_queue": dict(kind.gpus_by_queue),
        "broken": kind.broken,
        **{key: getattr(kind, key) for key in _SWITCHES},
    }
    return json.dumps(
        {key: value for key, value in profile.items() if value}, sort_keys=True, separators=(",", ":")
    )


@functools.lru_cache(maxsize=1024)
def kind_in(profile: str) -> WorkerProfile | None:
    """Read a profile. None for one that this release cannot read."""
    try:
        fields = json.loads(profile)
        changed: dict[str, Any] = {
            key: _READERS[key](value) for key, value in fields.get("settings", {}).items() if key in _READERS
        }
        later_codes = [code for code in Code if code in fields.get("also_fails_on", ())]
        changed["fail_on"] = (*changed.get("fail_on", ()), *later_codes)
        return WorkerProfile(
            worker=worker_from(fields["worker"], "a worker's tag"),
            own_settings=own_settings(Settings(**changed)),
            pythons=_pythons_in(fields),
            installer=PackageManager(fields.get("installer", PackageManager.PIP)),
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


def kind_tagged(tags: Iterable[str]) -> WorkerProfile | None:
    return next((kind_in(tag[len(TAG_PREFIX) :]) for tag in tags if tag.startswith(TAG_PREFIX)), None)


@functools.lru_cache(maxsize=1024)
def id_of(kind: WorkerProfile) -> str:
    """A short name that alike workers share. It stays when one fetches a Python."""
    alike = attrs.evolve(kind, worker=attrs.evolve(kind.worker, device_names={}))
    if kind.pythons:
        fallback = kind.pythons.fallback and release_of_python(kind.pythons.fallback)
        alike = attrs.evolve(alike, pythons=Pythons(installed=_releases_of(kind), fallback=fallback))
    return hashlib.sha256(profile_of(alike).encode()).hexdigest()[:10]


def remembered(kind: WorkerProfile, today: datetime.date) -> str:
    """The value for a queue's metadata."""
    return f"{today} {TAG_PREFIX}{profile_of(kind)}"


def kinds_remembered(metadata: Mapping[str, str]) -> list[WorkerProfile]:
    """The kinds that served a queue last. One that was seen a week before those has been retired."""
    seen = {}
    for value in (value for key, value in metadata.items() if key.startswith(METADATA_PREFIX)):
        day, _, tag = value.partition(" ")
        with contextlib.suppress(ValueError):
            if (kind := kind_tagged([tag])) and not kind.broken:
                seen[kind] = datetime.date.fromisoformat(day)
    return [kind for kind in seen if (max(seen.values()) - seen[kind]).days < 7]


def _releases_of(kind: WorkerProfile) -> tuple[str, ...]:
    offered = kind.pythons.offered(kind.worker.python) if kind.pythons else ()
    return tuple(sorted(set(map(release_of_python, offered))))


def _python_keys(kind: WorkerProfile) -> dict[str, object]:
    """``pythons`` is all that earlier releases read, and ``python_supply`` has the rest."""
    releases = _releases_of(kind)
    if kind.pythons is None or kind.pythons == Pythons(installed=releases):
        return {"pythons": releases}
    return {"pythons": releases, "python_supply": attrs.asdict(kind.pythons)}


def _pythons_in(fields: Mapping[str, Any]) -> Pythons | None:
    if "pythons" not in fields:
        return None
    supply = fields.get("python_supply", {"installed": fields["pythons"]})
    pythons = Pythons(
        installed=tuple(supply.get("installed", ())),
        fetchable=tuple(supply.get("fetchable", ())),
        fallback=supply.get("fallback", ""),
    )
    if not all(
        re.fullmatch(r"\d(\.\d{1,3}){1,2}", name) for name in pythons.offered(pythons.fallback or "3.0")
    ):
        raise ValueError("not a Python's version")
    return pythons


def _spelled(value: object) -> object:
    if isinstance(value, tuple):
        return dotted(value) if isinstance(value[0], int) else list(map(str, value))
    return value if isinstance(value, bool) else str(value)
