"""A worker's profile, and how its daemon publishes it: in a tag, and in its queues' metadata."""

from __future__ import annotations

import contextlib
import datetime
import functools
import hashlib
import json
import re
from typing import Any, Collection, Iterable, Iterator, Mapping

import attrs

from agent_torch.model.errors import InputError
from agent_torch.model.findings import Code, StrEnum
from agent_torch.model.python_choice import ANY_PYTHON, Pythons, release_of_python
from agent_torch.model.settings import Settings
from agent_torch.model.versions import dotted
from agent_torch.model.worker import Worker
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
# A profile that has not served a queue for a week no longer counts, and after a month it is deleted.
_REMEMBERED_DAYS, _RETIRED_DAYS = 7, 30


class PackageManager(StrEnum):
    """What builds a task's environment on a worker."""

    PIP = "pip"
    UV = "uv"
    POETRY = "poetry"
    CONDA = "conda"
    SCRIPT = "script"
    NONE = "none"


@attrs.frozen(cache_hash=True)
class WorkerProfile:
    """All of a worker that decides its answer to a task. Workers with equal profiles are of one kind.

    pythons: those that a task may ask for; None where they are not known, or any can be had.
    takes_task_settings: whether a task's Environment parameters count; None where the file does not tell.
    uses_images: whether it runs each task in an image; None likewise.
    leaves_tasks: whether its daemon leaves a task that it cannot run to another worker.
    ranks_tasks: whether it then also leaves one that another runs better. Earlier releases do not.
    gpus_by_queue: with dynamic GPUs, how many a task gets in each queue, by the queue's ID.
    broken: what is wrong with its driver.
    is_remembered: whether no such worker is live, and only its queue's metadata tells of it.
    """

    worker: Worker
    own_settings: frozenset[tuple[str, Any]] = frozenset()
    pythons: Pythons | None = None
    takes_task_settings: bool | None = None
    uses_images: bool | None = None
    installer: PackageManager = PackageManager.PIP
    leaves_tasks: bool = False
    ranks_tasks: bool = False
    gpus_by_queue: frozenset[tuple[str, int]] = frozenset()
    broken: str = ""
    is_remembered: bool = False

    @property
    def available_pythons(self) -> Pythons:
        return self.pythons or ANY_PYTHON

    def serving(self, queue_id: str) -> WorkerProfile:
        """The profile as a task of that queue meets it: with dynamic GPUs, it gets only the queue's share."""
        count = dict(self.gpus_by_queue).get(queue_id)
        if count is None:
            return self
        return attrs.evolve(self, worker=attrs.evolve(self.worker, devices=self.worker.devices[:count]))

    def without_settings(self, keys: Collection[str]) -> WorkerProfile:
        own = frozenset((key, value) for key, value in self.own_settings if key not in keys)
        return attrs.evolve(self, own_settings=own)

    def settings(self, shared: Settings) -> Settings:
        # The CUDA ceiling comes from this machine's variables, and says nothing of another.
        own: dict[str, Any] = {"cuda_ceiling": None, **dict(self.own_settings)}
        return attrs.evolve(shared, worker=None, **own)


def own_settings(settings: Settings) -> frozenset[tuple[str, Any]]:
    """Pick the settings that a profile holds. Defaults too, as they overrule those of whoever reads it."""
    return frozenset((key, getattr(settings, key)) for key in _READERS)


def tag_of(profile: WorkerProfile) -> str:
    return TAG_PREFIX + profile_text(profile)


def profile_text(profile: WorkerProfile) -> str:
    defaults = Settings()
    worker = attrs.evolve(profile.worker, sources={}).to_json()
    own = dict(profile.own_settings)
    later_codes = [code for code in _LATER_CODES if code in own.get("fail_on", ())]
    own["fail_on"] = tuple(code for code in own.get("fail_on", ()) if code not in _LATER_CODES)
    changed = {key: _spelled(value) for key, value in own.items() if value != getattr(defaults, key)}
    fields = {
        "worker": worker,
        "settings": changed,
        "also_fails_on": later_codes,
        **_python_keys(profile),
        "installer": "" if profile.installer is PackageManager.PIP else profile.installer,
        "gpus_by_queue": dict(profile.gpus_by_queue),
        "broken": profile.broken,
        **{key: getattr(profile, key) for key in _SWITCHES},
    }
    return json.dumps(
        {key: value for key, value in fields.items() if value}, sort_keys=True, separators=(",", ":")
    )


@functools.lru_cache(maxsize=1024)
def read_profile(text: str) -> WorkerProfile | None:
    """Parse a profile's text. None if this release cannot."""
    try:
        fields = json.loads(text)
        changed: dict[str, Any] = {
            key: _READERS[key](value) for key, value in fields.get("settings", {}).items() if key in _READERS
        }
        later_codes = [code for code in Code if code in fields.get("also_fails_on", ())]
        changed["fail_on"] = (*changed.get("fail_on", ()), *later_codes)
        switches: dict[str, Any] = {key: bool(fields.get(key)) for key in _SWITCHES}
        shares = fields.get("gpus_by_queue", {})
        return WorkerProfile(
            worker=worker_from(fields["worker"], "a worker's tag"),
            own_settings=own_settings(Settings(**changed)),
            pythons=_pythons_in(fields),
            installer=PackageManager(fields.get("installer", PackageManager.PIP)),
            broken=str(fields.get("broken", "")),
            gpus_by_queue=frozenset((queue, int(count)) for queue, count in shares.items()),
            **switches,
        )
    except (InputError, ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        return None


def profile_in_tags(tags: Iterable[str]) -> WorkerProfile | None:
    """Read the profile among a worker's tags, if there is one."""
    for tag in tags:
        if tag.startswith(TAG_PREFIX):
            return read_profile(tag[len(TAG_PREFIX) :])
    return None


@functools.lru_cache(maxsize=1024)
def id_of(profile: WorkerProfile) -> str:
    """A short name that alike workers share. It stays when one fetches a Python."""
    alike = attrs.evolve(profile, worker=attrs.evolve(profile.worker, device_names={}))
    if profile.pythons:
        fallback = profile.pythons.fallback and release_of_python(profile.pythons.fallback)
        alike = attrs.evolve(alike, pythons=Pythons(installed=_releases_of(profile), fallback=fallback))
    return hashlib.sha256(profile_text(alike).encode()).hexdigest()[:10]


def remembered(profile: WorkerProfile, today: datetime.date) -> str:
    """Make the value by which a queue's metadata remembers a profile."""
    return f"{today} {tag_of(profile)}"


def remembered_profiles(metadata: Mapping[str, str]) -> list[WorkerProfile]:
    """List the profiles that served a queue last. One that was seen a week before those has been retired."""
    seen = {}
    for _, day, tag in _dated_tags(metadata):
        profile = profile_in_tags([tag])
        if profile and not profile.broken:
            seen[profile] = day
    return [profile for profile in seen if (max(seen.values()) - seen[profile]).days < _REMEMBERED_DAYS]


def retired_keys(metadata: Mapping[str, str], today: datetime.date) -> list[str]:
    """List the keys of the profiles that have not served a queue for long."""
    return [key for key, day, _ in _dated_tags(metadata) if (today - day).days > _RETIRED_DAYS]


def _dated_tags(metadata: Mapping[str, str]) -> Iterator[tuple[str, datetime.date, str]]:
    """Yield the key, the day and the tag of each of our items."""
    for key, value in metadata.items():
        day, _, tag = value.partition(" ")
        if key.startswith(METADATA_PREFIX) and tag.startswith(TAG_PREFIX):
            with contextlib.suppress(ValueError):
                yield key, datetime.date.fromisoformat(day), tag


def _releases_of(profile: WorkerProfile) -> tuple[str, ...]:
    offered = profile.pythons.offered(profile.worker.python) if profile.pythons else ()
    return tuple(sorted(set(map(release_of_python, offered))))


def _python_keys(profile: WorkerProfile) -> dict[str, object]:
    """``pythons`` is all that earlier releases read, and ``python_supply`` has the rest."""
    releases = _releases_of(profile)
    if profile.pythons is None or profile.pythons == Pythons(installed=releases):
        return {"pythons": releases}
    return {"pythons": releases, "python_supply": attrs.asdict(profile.pythons)}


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
