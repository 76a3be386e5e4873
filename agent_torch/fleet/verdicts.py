"""What a worker would make of a list, in one word and as a rank among other workers."""

from __future__ import annotations

from typing import Iterable, Mapping, NamedTuple

import attrs

from agent_torch.fleet.profiles import WorkerProfile
from agent_torch.model.findings import Code, Finding, Level, StrEnum

_DEGRADING = (Code.IDLE_ACCELERATOR, Code.PACKAGE_DROPPED, Code.VERSION_MOVED, Code.PYTHON_MOVED)


class Verdict(StrEnum):
    """From the best to the worst."""

    RUNS = "runs"
    DEGRADED = "degraded"
    UNKNOWN = "unknown"
    REFUSED = "refused"

    def __repr__(self) -> str:
        return repr(self.value)


class Rank(NamedTuple):
    """What is known to speak against a worker, the weightiest first. ``Rank()`` is the best.

    A new field needs a reason in ``Judgement.drawback``, and a place in ``marks`` if a build can reveal it.

    may_fall_short: whether it is not known to meet the task's needs.
    lacks_gpu: whether it has none, for a record that names a GPU build.
    """

    is_refused: bool = False
    may_fall_short: bool = False
    is_degraded: bool = False
    lacks_gpu: bool = False


@attrs.frozen
class Judgement:
    """A verdict on a task, with the reasons why it is not ``runs``, the weightiest first.

    is_blind: whether nothing is known of how the task would run there, so that its rank says little.
    """

    verdict: Verdict
    reasons: tuple[str, ...] = ()
    rank: Rank = attrs.field(factory=Rank)
    is_blind: bool = False

    @property
    def drawback(self) -> str:
        """Why another worker may run the task better."""
        if self.rank._replace(lacks_gpu=False) == Rank():
            return "this worker has no GPU"
        return self.reasons[0]

    @property
    def is_seen_to_run(self) -> bool:
        return not (self.is_blind or self.rank.is_refused)

    def beats(self, other: Judgement) -> bool:
        """Whether a worker with the other judgement leaves the task to a worker with this one."""
        if self.is_blind == other.is_blind:
            return self.rank < other.rank
        # Between a worker that sees the list and one that does not, only these can decide.
        ours, theirs = self.rank, other.rank
        return (ours.is_refused, ours.may_fall_short) < (theirs.is_refused, theirs.may_fall_short)


def unknown(reason: str) -> Judgement:
    return Judgement(Verdict.UNKNOWN, (reason,), Rank(may_fall_short=True), is_blind=True)


def refused(reason: str) -> Judgement:
    return Judgement(Verdict.REFUSED, (reason,), Rank(is_refused=True))


UNKNOWN = unknown("it has not said what it is")
REFUSED = refused("it has handed the task back")


def degrades(finding: Finding) -> bool:
    """Whether a finding makes a run degraded. ``date-moved`` does as a warning, which is about torch."""
    if finding.code is Code.DATE_MOVED:
        return finding.level is Level.WARNING
    return finding.code in _DEGRADING


def takers(judgements: Mapping[WorkerProfile, Judgement], *, has_strangers: bool) -> list[Judgement]:
    """The judgements of those workers of one queue that would take the task, and not leave it to another.

    has_strangers: whether the queue also has workers without a profile, which take anything.
    """
    strangers = [UNKNOWN] if has_strangers else []
    rivals = [*judgements.values(), *strangers]

    def leaves(profile: WorkerProfile, own: Judgement) -> bool:
        if not (profile.ranks_tasks or own.rank.is_refused):
            return False
        return profile.leaves_tasks and any(rival.beats(own) for rival in rivals)

    return [*(own for profile, own in judgements.items() if not leaves(profile, own)), *strangers]


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=list(Verdict).index, default=Verdict.UNKNOWN)
