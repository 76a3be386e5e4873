"""Which workers there are and which queues they serve, by the server or a fleet file (docs/workers.md)."""

from __future__ import annotations

import collections
import contextlib
import difflib
import json
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, Collection, Mapping, Sequence

import attrs

from agent_torch.fleet.profiles import WorkerProfile, id_of, profile_in_tags, remembered_profiles
from agent_torch.model.errors import InputError
from agent_torch.model.files import MAX_FILE_BYTES, read_text
from agent_torch.model.python_choice import Pythons
from agent_torch.model.worker import Worker
from agent_torch.settings import values
from agent_torch.worker.description import load_worker, worker_from

if TYPE_CHECKING:
    from agent_torch.server.queues import Queues

FLEET_FORMAT = 1
SERVER = "server"
# The settings that say something about one machine, and so differ from one clearml.conf to the next.
OWN_SETTINGS = ("backend", "xla", "xla_device")

_SECTIONS = ("workers", "queues")
_PROFILE_KEYS = ("like", "pythons", *OWN_SETTINGS)
_ENTRY_KEYS = (*_PROFILE_KEYS, *attrs.fields_dict(Worker))
# A field that was detected along with another does not outlive it.
_FOLLOWS = {"driver_cuda": "driver", "free_threaded": "python"}
_EXAMPLE = 'write, for example: workers { small: t4, big { like: h100, python: "3.12" }, lab: "lab.json" }'


@attrs.frozen
class Fleet:
    """``queues`` maps a queue to the names of its workers. Both keep the order of the file.

    ``undescribed`` has, for each queue, the live workers that have not said what they are.
    """

    workers: Mapping[str, WorkerProfile]
    queues: Mapping[str, tuple[str, ...]] = attrs.field(factory=dict)
    undescribed: Mapping[str, Sequence[str]] = attrs.field(factory=dict)

    @property
    def profiles(self) -> Mapping[WorkerProfile, tuple[str, ...]]:
        """The names of the workers of each kind."""
        names: dict[WorkerProfile, list[str]] = {}
        for name, profile in self.workers.items():
            names.setdefault(profile, []).append(name)
        return {profile: tuple(alike) for profile, alike in names.items()}

    def without(self, names: Collection[str]) -> Fleet:
        workers = {name: profile for name, profile in self.workers.items() if name not in names}
        queues = {
            queue: tuple(filter(workers.__contains__, members)) for queue, members in self.queues.items()
        }
        return attrs.evolve(self, workers=workers, queues=queues)

    def serving(self, queues: Collection[str]) -> Fleet:
        """Keep only these queues, and their workers."""
        members = {queue: self.queues.get(queue, ()) for queue in queues}
        workers = {name: self.workers[name] for names in members.values() for name in names}
        undescribed = {queue: names for queue, names in self.undescribed.items() if queue in queues}
        return Fleet(workers, members, undescribed)


def means_the_server(fleet: str) -> bool:
    """Whether a fleet's name means the server's workers. A file of that name comes first."""
    return fleet == SERVER and not os.path.isfile(fleet)


def live_fleet(queues: Queues) -> Fleet:
    """Read the live workers, and what their queues remember of those that have gone."""
    live = queues.live_workers()
    workers: dict[str, WorkerProfile] = {}
    members: dict[str, list[str]] = collections.defaultdict(list)
    undescribed: dict[str, list[str]] = collections.defaultdict(list)
    by_id = {queue.id: queue for queue in sorted(queues.all(), key=lambda queue: queue.name)}
    for worker in sorted(live, key=lambda worker: worker.id):
        profile = profile_in_tags(worker.tags)
        for queue in filter(None, map(by_id.get, worker.queues)):
            if profile is None:
                undescribed[queue.name].append(worker.id)
                continue
            name = f"{worker.id}/{queue.name}" if profile.gpus_by_queue else worker.id
            workers[name] = profile.serving(queue.id)
            members[queue.name].append(name)

    for queue in by_id.values():
        present = {id_of(workers[name]) for name in members.get(queue.name, ())}
        for profile in remembered_profiles(queue.metadata):
            if id_of(profile.serving(queue.id)) not in present:
                name = f"{queue.name}/{id_of(profile)}"
                workers[name] = attrs.evolve(profile.serving(queue.id), is_remembered=True)
                members[queue.name].append(name)
    served = {name: tuple(members[name]) for name in sorted({*members, *undescribed})}
    return Fleet(workers, served, dict(undescribed))


def load_fleet(file: str) -> Fleet:
    """Read a fleet file; or else workers' names, separated by commas."""
    path = Path(os.path.expanduser(file))
    if not os.path.lexists(path) and ("," in file or re.fullmatch(r"[\w-]+", file)):
        names = [name.strip() for name in file.split(",") if name.strip()] or [file]
        return Fleet({name: WorkerProfile(load_worker(os.path.expanduser(name))) for name in names})
    sections = _sections(_read(path), path)
    reader = _Reader(path, sections["workers"])
    try:
        workers = {name: reader.named(name) for name in sections["workers"]}
        queues = {name: reader.queue(name, entry, workers) for name, entry in sections["queues"].items()}
    except RecursionError:
        raise InputError(f"{path}: too many workers are each like the next") from None
    return Fleet(workers, queues)


def _read(path: Path) -> Mapping[str, Any]:
    """Read JSON directly: programs write large fleets, and pyhocon takes seconds for 1,000 workers."""
    # A pipe can be read only once, so it goes straight to the reader that takes anything.
    if os.path.isfile(path):
        with contextlib.suppress(ValueError, RecursionError):
            document = json.loads(read_text(path), object_pairs_hook=_without_repeats)
            if isinstance(document, dict):
                return document
    from agent_torch.settings.hocon import read_hocon

    return read_hocon(path, max_megabytes=MAX_FILE_BYTES >> 20)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Make a JSON object. Raises ValueError for a repeated key, whose blocks HOCON merges."""
    block = dict(pairs)
    if len(block) < len(pairs):
        raise ValueError("a repeated key")
    return block


def _sections(document: Mapping[str, Any], path: Path) -> Mapping[str, Mapping[str, Any]]:
    """Pick the workers and the queues. Other keys may serve substitutions, unless they look like slips."""
    top = {key.lower(): value for key, value in document.items()}
    if str(top.get("format", FLEET_FORMAT)) != str(FLEET_FORMAT):
        raise InputError(
            f"{path} has format {top['format']}, and this version reads {FLEET_FORMAT}",
            "upgrade clearml-agent-torch",
        )
    _refuse_slips(top.keys() - _SECTIONS, _SECTIONS, str(path), cutoff=0.8)
    sections = {}
    for section in _SECTIONS:
        entries = top.get(section) or {}
        if isinstance(entries, list) and all(isinstance(entry, str) for entry in entries):
            entries = {entry: entry for entry in entries}
        if not isinstance(entries, Mapping):
            raise InputError(f"{path}: {section} must be a block of names", _EXAMPLE)
        sections[section] = entries
    if not any(sections.values()):
        raise InputError(f"{path} has no workers and no queues", _EXAMPLE)
    return sections


class _Reader:
    """Turns entries into profiles. An entry that many workers repeat is checked once."""

    def __init__(self, path: Path, entries: Mapping[str, Any]) -> None:
        self._path = path
        self._entries = entries
        self._known: dict[str, WorkerProfile] = {}
        self._chain: list[str] = []

    def named(self, name: str) -> WorkerProfile:
        if name in self._chain:
            raise InputError(
                f"{self._path}: {' is like '.join([*self._chain, name])}", "describe one of them"
            )
        self._chain.append(name)
        profile = self._profile(self._entries[name], self._place("worker", name))
        self._chain.pop()
        return profile

    def queue(self, name: str, entry: Any, workers: dict[str, WorkerProfile]) -> tuple[str, ...]:
        """The names of a queue's workers. Those that only the queue describes are added to ``workers``."""
        where = self._place("queue", name)
        items = entry if isinstance(entry, list) else [entry]
        if not items:
            raise InputError(f"{where} has no workers")
        members = []
        for number, item in enumerate(items, 1):
            if isinstance(item, str) and item in self._entries:
                members.append(item)
                continue
            member = name if len(items) == 1 else f"{name}/{item if isinstance(item, str) else number}"
            profile = self._profile(item, where)
            if workers.setdefault(member, profile) != profile:
                raise InputError(
                    f"{where} describes a worker, and another has its name", "rename one of them"
                )
            members.append(member)
        return tuple(dict.fromkeys(members))

    def _place(self, noun: str, name: str) -> str:
        if not name.isprintable():
            raise InputError(f"{self._path}: the name {name!a} has control characters")
        return f"{self._path}: {noun} {name}"

    def _profile(self, entry: Any, where: str) -> WorkerProfile:
        fields = {"like": entry} if isinstance(entry, str) else entry
        if not isinstance(fields, Mapping) or not fields:
            raise InputError(f"{where} needs a name, a file or a block of fields", _EXAMPLE)
        # In `t4 { like: t4 }` the name is the built-in one, which it is not in the same entry elsewhere.
        names_itself = bool(self._chain) and self._chain[-1] in fields.values()
        key = repr((fields, names_itself))
        if key not in self._known:
            self._known[key] = self._described(fields, where)
        return self._known[key]

    def _described(self, spelled: Mapping[str, Any], where: str) -> WorkerProfile:
        fields = {re.sub(r"[ -]", "_", key.lower()): value for key, value in spelled.items()}
        if len(fields) < len(spelled):
            raise InputError(f"{where} has one key in two spellings", "remove one of them")
        # These are a fleet file's own keys. The worker's reader finds slips in the others.
        _refuse_slips(fields.keys() - _ENTRY_KEYS, _PROFILE_KEYS, where, cutoff=0.7)
        if fields.keys().isdisjoint(_ENTRY_KEYS):
            raise InputError(
                f"{where}: unknown key {next(iter(fields))!r}",
                "a name with dots needs quotes",
                f"the keys are {', '.join(key for key in _ENTRY_KEYS if key != 'sources')}",
            )
        own = {key: _setting(key, fields.pop(key), where) for key in OWN_SETTINGS if key in fields}
        pythons = _pythons(fields.pop("pythons"), where) if "pythons" in fields else None
        if "like" not in fields:
            return WorkerProfile(worker_from(fields, where), frozenset(own.items()), pythons)
        base = self._like(str(fields.pop("like")), where)
        inherited = {
            key: value
            for key, value in base.worker.to_json().items()
            if key != "format" and _FOLLOWS.get(key) not in fields
        }
        worker = worker_from({**inherited, **fields}, where) if fields else base.worker
        return WorkerProfile(
            worker, frozenset({**dict(base.own_settings), **own}.items()), pythons or base.pythons
        )

    def _like(self, name: str, where: str) -> WorkerProfile:
        """Find another worker of the fleet, else a file beside the fleet's, else a built-in name."""
        if name in self._entries and self._chain[-1:] != [name]:
            return self.named(name)
        file = str(self._path.parent / os.path.expanduser(name))
        is_file = os.path.isfile(file) or re.search(r"[./\\]", name)
        try:
            return WorkerProfile(load_worker(file if is_file else name))
        except InputError as error:
            raise InputError(f"{where}: {error.message}", *error.hints) from None


def _refuse_slips(unknown: Collection[str], known: Sequence[str], where: str, *, cutoff: float) -> None:
    for key in sorted(unknown):
        for near in difflib.get_close_matches(key[:80], known, n=1, cutoff=cutoff):
            raise InputError(f"{where}: unknown key {key!r}", f"did you mean {near}?")


def _pythons(value: object, where: str) -> Pythons:
    names = value if isinstance(value, list) else [value]
    if not all(isinstance(name, str) and re.fullmatch(r"3\.\d{1,2}", name) for name in names):
        raise InputError(f"{where}: `pythons` cannot be {value!r}", 'write them in quotes: ["3.10", "3.12"]')
    return Pythons(installed=tuple(map(str, names)))


def _setting(key: str, value: object, where: str) -> object:
    try:
        return values.KEYS[key](value)
    except ValueError as error:
        raise InputError(f"{where}: `{key}` cannot be {value!r}: {error}") from None
