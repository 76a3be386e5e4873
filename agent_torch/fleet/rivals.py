"""The other workers of a queue, and which of them a task should wait for."""

from __future__ import annotations

import functools
import hashlib
import time
from typing import Callable, Mapping

import attrs

from agent_torch.fleet.marks import Marks, mark_of
from agent_torch.fleet.profiles import WorkerProfile, id_of, profile_in_tags, remembered_profiles
from agent_torch.fleet.verdicts import UNKNOWN, Judgement
from agent_torch.server.queues import LISTED_SECONDS, LIVE_SECONDS, LiveWorker, QueueEntry, Queues

# A worker's tags, followed by a hash of the entry that it has left at the head of a queue.
_REFUSES_PREFIX = "agent-torch-leaves:"
_DEGRADES_PREFIX = "agent-torch-degrades:"
LEAVING_PREFIXES = (_REFUSES_PREFIX, _DEGRADES_PREFIX)
# The server keeps a key for each tag that it has ever seen.
_HASH_LENGTH = 3

WORKERS_SECONDS = 10
# The server lists all workers at once, so a longer list is asked for less often.
_WORKERS_A_SECOND = 20
# After an outage an agent may wait for two minutes before it reports again.
RECOVERY_SECONDS = 150


def leaving_tag(head: QueueEntry, own: Judgement) -> str:
    """Tell the others, who may judge this worker by another index, not to count on it."""
    return (_REFUSES_PREFIX if own.rank.is_refused else _DEGRADES_PREFIX) + _hash_of(head)


@attrs.frozen(slots=False)
class Rivals:
    """A queue's workers but for one.

    live: by their profile, which is None for those that have not said what they are.
    absent: the profiles that the queue remembers, and that have no live worker.
    silent: the IDs of the workers whose reports are overdue. No task is failed while they may be back.
    """

    live: Mapping[WorkerProfile | None, list[LiveWorker]]
    absent: frozenset[WorkerProfile]
    silent: frozenset[str]

    @functools.cached_property
    def make_up(self) -> object:
        """Compares equal for as long as the same kinds of worker are there."""
        ids = {profile: {worker.id for worker in workers} for profile, workers in self.live.items()}
        return {profile: ids[profile] <= self.silent for profile in ids}, self.absent

    def awaited(
        self,
        head: QueueEntry | None,
        marks: Marks,
        own: Judgement,
        judge: Callable[[WorkerProfile], Judgement],
    ) -> str:
        """Describe the best worker that would run a task better than one with ``own``. Empty if none.

        head: the task's entry, if it is the first of its queue.
        """
        leaving = _leaving_tags(head, own) if head else set()

        def would_take(worker: LiveWorker) -> bool:
            if worker.id in self.silent and not own.rank.is_refused:
                return False
            return mark_of(worker.id) not in marks.refused_by and leaving.isdisjoint(worker.tags)

        live = {profile: judge(profile) if profile else UNKNOWN for profile in self.live}
        better = [profile for profile in live if live[profile].beats(own)]
        if able := {profile: live[profile] for profile in better if any(map(would_take, self.live[profile]))}:
            return _best_of(able)
        if not own.rank.is_refused:
            return ""
        # None of these may ever come to try, so after a build only what that has found counts.
        known = [profile for profile in self.absent if not marks.marked or id_of(profile) in marks.marked]
        able = {profile: theirs for profile in known if (theirs := judge(profile)).is_seen_to_run}
        return f"{_best_of(able)}, which this queue has had but has not now" if able else ""


class Roster:
    """The live workers but for this one. They are read at most once in a poll."""

    def __init__(self, queues: Queues, own_id: str) -> None:
        self._queues, self._own_id = queues, own_id
        self._workers: list[LiveWorker] = []
        self._silent: frozenset[str] = frozenset()
        self._rivals: dict[str, Rivals] = {}
        self._read_at = self._outage_at = float("-inf")
        self._is_fresh = False
        self._begun = time.monotonic()

    @property
    def is_new(self) -> bool:
        """Whether this daemon has only just begun to poll, and so may have missed an outage."""
        return time.monotonic() - self._begun < RECOVERY_SECONDS

    @property
    def may_be_incomplete(self) -> bool:
        """Whether a worker may seem dead only because the server has missed its reports."""
        return time.monotonic() - self._outage_at < RECOVERY_SECONDS

    def note_outage(self) -> None:
        self._outage_at = time.monotonic()

    def begin_poll(self) -> None:
        self._is_fresh = False

    def rivals(
        self, queue: str, metadata: Mapping[str, str], own: WorkerProfile, *, fresh: bool = False
    ) -> Rivals:
        lifetime = max(WORKERS_SECONDS, len(self._workers) / _WORKERS_A_SECOND)
        is_due = fresh or time.monotonic() - self._read_at >= lifetime
        if is_due and not self._is_fresh:
            self._read()
        if queue not in self._rivals:
            self._rivals[queue] = self._rivals_in(queue, metadata, own)
        return self._rivals[queue]

    def _rivals_in(self, queue: str, metadata: Mapping[str, str], own: WorkerProfile) -> Rivals:
        live: dict[WorkerProfile | None, list[LiveWorker]] = {}
        for worker in self._workers:
            if queue in worker.queues:
                live.setdefault(profile_in_tags(worker.tags), []).append(worker)
        # The same machine with other settings is a worker's former self, which will not come back.
        machines = {profile.worker for profile in (own, *live) if profile}
        absent = (profile for profile in remembered_profiles(metadata) if profile.worker not in machines)
        return Rivals(
            {profile.serving(queue) if profile else None: alike for profile, alike in live.items()},
            frozenset(profile.serving(queue) for profile in absent),
            self._silent,
        )

    def _read(self) -> None:
        workers = self._queues.live_workers(LISTED_SECONDS)
        overdue = max((worker.reported_at for worker in workers), default=0) - LIVE_SECONDS
        self._silent = frozenset(worker.id for worker in workers if worker.reported_at < overdue)
        self._workers = [worker for worker in workers if worker.id != self._own_id]
        self._rivals, self._read_at, self._is_fresh = {}, time.monotonic(), True


def _leaving_tags(head: QueueEntry, own: Judgement) -> set[str]:
    """The tags of a worker that has left a task, and so knows that it is no better than one with ``own``."""
    prefixes = [_REFUSES_PREFIX] if own.rank.is_refused else LEAVING_PREFIXES
    # A daemon of an earlier release gives the task's ID.
    return {prefix + name for prefix in prefixes for name in (_hash_of(head), head.task)}


def _hash_of(entry: QueueEntry) -> str:
    """Name an entry. A task that is enqueued again gets another name, as it may have been corrected."""
    return hashlib.sha256(f"{entry.task} {entry.added}".encode()).hexdigest()[:_HASH_LENGTH]


def _best_of(judgements: Mapping[WorkerProfile | None, Judgement]) -> str:
    """Describe the best of some profiles. Every worker that leaves a task should name the same."""
    _, description = min(
        (theirs.rank, f"a worker with {profile.worker}" if profile else "a worker without agent-torch")
        for profile, theirs in judgements.items()
    )
    return description
