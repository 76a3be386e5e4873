"""What workers have found out about a task by trying it. It travels in runtime properties."""

from __future__ import annotations

import hashlib
import time
from typing import Any, Hashable, Mapping

import attrs

from agent_torch.fleet.verdicts import REFUSED, Judgement, Verdict
from agent_torch.model.errors import AgentTorchError
from agent_torch.model.findings import Report
from agent_torch.server.client import text_at
from agent_torch.server.tasks import ServerTask

# The status reason of a task that we have put back. Its marks hold only while it has that reason: to
# correct a task, its owner must dequeue it.
HANDED_BACK = "handed back by agent-torch"

# Earlier releases read the first two.
_REFUSED_BY = "agent_torch_refused_by"
_HAND_BACKS = "agent_torch_hand_backs"
_RANKS = "agent_torch_ranks"
_WAITING_SINCE = "agent_torch_waiting_since"
_WORKER_PREFIX = "worker-"
_FLAWS = ("is_degraded", "lacks_gpu")

# For how long a sweep's marks hold.
COMMIT_SECONDS = 24 * 3600
# A branch may move, and an index may gain a package.
BRANCH_SECONDS = 600


@attrs.frozen(kw_only=True)
class Marks:
    """Marks by the IDs of worker profiles.

    refused_by: those that cannot run the task, and the single workers that have failed at it.
    flaws: for those that can, the fields of their ``Rank`` that speak against them.
    waiting_since: when its owner enqueued it.
    """

    refused_by: frozenset[str] = frozenset()
    flaws: Mapping[str, frozenset[str]] = attrs.field(factory=dict)
    hand_backs: int = 0
    waiting_since: str = ""

    @classmethod
    def read(cls, runtime: Mapping[str, Any]) -> Marks:
        count = text_at(runtime, _HAND_BACKS)
        words = [rank.split(":") for rank in text_at(runtime, _RANKS).split()]
        return cls(
            refused_by=frozenset(text_at(runtime, _REFUSED_BY).split()),
            flaws={profile: frozenset(flaws).intersection(_FLAWS) for profile, *flaws in words},
            hand_backs=int(count) if count.isdecimal() else 0,
            waiting_since=text_at(runtime, _WAITING_SINCE),
        )

    @property
    def properties(self) -> dict[str, str | None]:
        ranks = [":".join([profile, *sorted(flaws)]) for profile, flaws in sorted(self.flaws.items())]
        texts = {
            _REFUSED_BY: " ".join(sorted(self.refused_by)),
            _RANKS: " ".join(ranks),
            _HAND_BACKS: str(self.hand_backs) if self.hand_backs else "",
            _WAITING_SINCE: self.waiting_since,
        }
        return {key: text or None for key, text in texts.items()}

    @property
    def marked(self) -> frozenset[str]:
        return self.refused_by.union(self.flaws)

    def with_mark(self, profile_id: str, found: Judgement) -> Marks:
        """Add what has been found of a profile. Nothing that speaks against it is lost."""
        if found.rank.is_refused:
            return attrs.evolve(self, refused_by=self.refused_by | {profile_id})
        flaws = flaws_of(found) | self.flaws.get(profile_id, frozenset())
        return attrs.evolve(self, flaws={**self.flaws, profile_id: flaws})

    def of_profiles(self) -> Marks:
        """Only what holds for any task like this one."""
        profiles = frozenset(mark for mark in self.refused_by if not mark.startswith(_WORKER_PREFIX))
        return Marks(refused_by=profiles, flaws=self.flaws)

    def corrected(self, profile_id: str, guess: Judgement) -> Judgement:
        """Replace what was guessed in a profile's judgement by what is known."""
        if guess.rank.is_refused or profile_id not in self.marked:
            return guess
        if profile_id in self.refused_by:
            return REFUSED
        rank = guess.rank._replace(**{flaw: flaw in self.flaws[profile_id] for flaw in _FLAWS})
        verdict = Verdict.DEGRADED if rank.is_degraded else Verdict.RUNS
        return Judgement(verdict, ("a build has shown so",), rank)


def flaws_of(judgement: Judgement) -> frozenset[str]:
    return frozenset(flaw for flaw in _FLAWS if getattr(judgement.rank, flaw))


def mark_of(worker_id: str) -> str:
    """Name one worker among the IDs of profiles. A worker's own ID may have spaces."""
    return _WORKER_PREFIX + hashlib.sha256(worker_id.encode(errors="replace")).hexdigest()[:10]


class Sweeps:
    """Remembers marks by repository, commit, diff and demands, so that a sweep's trials are not each cloned.

    A task's diff is asked for only if it has marks, or is otherwise like one that had.
    """

    def __init__(self, report: Report) -> None:
        self._report = report
        self._is_failing = False
        # By a task's origin and its diff's digest, with the time at which they expire.
        self._known: dict[tuple[Hashable, str], tuple[Marks, float]] = {}

    def marks_for(self, task: ServerTask) -> Marks:
        if _origin_of(task) not in (origin for origin, _ in self._known):
            return Marks()
        marks, expiry = self._known.get((_origin_of(task), task.diff_digest()), (Marks(), 0))
        return marks if time.monotonic() < expiry else Marks()

    def learn(self, task: ServerTask, marks: Marks) -> None:
        now = time.monotonic()
        self._known = {sweep: known for sweep, known in self._known.items() if now < known[1]}
        lifetime = COMMIT_SECONDS if task.commit else BRANCH_SECONDS
        try:
            self._known[_origin_of(task), task.diff_digest()] = marks.of_profiles(), now + lifetime
            self._is_failing = False
        except AgentTorchError as error:
            # A hand-back must go on. The task keeps its marks, so each later poll tries again.
            if not self._is_failing:
                self._report(
                    f"warning: could not read the diff of task {task.id}, "
                    f"so other trials of its sweep may each be built here: {error.message}"
                )
            self._is_failing = True

    def forget(self, task: ServerTask) -> None:
        self._known = {sweep: known for sweep, known in self._known.items() if sweep[0] != _origin_of(task)}


def _origin_of(task: ServerTask) -> Hashable:
    """All that the trials of a sweep share, but for the diff."""
    return task.source, task.commit, task.demands
