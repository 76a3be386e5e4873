"""What a worker would make of a list, in one word and as a rank among other workers."""

from __future__ import annotations

from typing import Iterable, Mapping, NamedTuple, Sequence, Union

import attrs

from agent_torch.fleet.images import is_about_the_host
from agent_torch.fleet.members import WorkerProfile
from agent_torch.model.errors import AgentTorchError, NoBuildError
from agent_torch.model.findings import Code, Finding, Level, StrEnum
from agent_torch.model.gpu_needs import has_gpu
from agent_torch.plan import Plan

Answer = Union[Plan, AgentTorchError]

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
    """What is known to speak against a worker, the weightiest first. The lowest rank is the best.

    lacks_gpu: whether it has none, for a record that names a GPU build.
    """

    is_refused: bool = False
    may_fall_short: bool = False
    is_degraded: bool = False
    lacks_gpu: bool = False


@attrs.frozen
class Judgement:
    """A kind of worker's verdict on a task, with the reasons why it is not ``runs``.

    is_blind: whether nothing is known of how the task would run there, so that its rank says little.
    """

    verdict: Verdict
    reasons: tuple[str, ...] = ()
    rank: Rank = attrs.field(factory=Rank)
    is_blind: bool = False

    def beats(self, other: Judgement) -> bool:
        """Whether a worker with the other judgement leaves the task to a worker with this one."""
        if self.is_blind == other.is_blind:
            return self.rank < other.rank
        # Between a worker that sees the list and one that does not, only the hardware can decide.
        return self.rank[:2] < other.rank[:2]


def unknown(reason: str) -> Judgement:
    return Judgement(Verdict.UNKNOWN, (reason,), Rank(may_fall_short=True), is_blind=True)


def refused(reason: str) -> Judgement:
    return Judgement(Verdict.REFUSED, (reason,), Rank(is_refused=True))


UNKNOWN = unknown("it has not said what it is")
REFUSED = refused("it has handed the task back")


def judgement_on(kind: WorkerProfile, answer: Answer) -> Judgement:
    """Judge the answer of a kind, which ``replays.kind_for`` has fitted to the task if there is one."""
    if shortfall := kind.shortfall:
        return refused(shortfall.message)
    rank = Rank(may_fall_short=bool(kind.needs_doubt))
    if kind.blindness:
        return Judgement(Verdict.UNKNOWN, _given(kind.blindness, kind.needs_doubt), rank, is_blind=True)
    if isinstance(answer, AgentTorchError):
        if kind.uses_images and not is_about_the_host(answer):
            return Judgement(Verdict.UNKNOWN, _given(kind.image_doubt, kind.needs_doubt), rank, is_blind=True)
        return refused(answer.message)

    doubts = _given(kind.needs_doubt, kind.image_doubt, *_doubts(answer))
    losses = tuple(finding.message for finding in answer.findings if degrades(finding))
    lacks_gpu = _names_gpu_build(answer) and not has_gpu(kind.worker)
    rank = rank._replace(is_degraded=bool(losses), lacks_gpu=lacks_gpu)
    if doubts:
        return Judgement(Verdict.UNKNOWN, (*doubts, *losses), rank)
    return Judgement(Verdict.DEGRADED if losses else Verdict.RUNS, losses, rank)


def degrades(finding: Finding) -> bool:
    """Whether a finding makes a run degraded. ``date-moved`` does as a warning, which is about torch."""
    if finding.code is Code.DATE_MOVED:
        return finding.level is Level.WARNING
    return finding.code in _DEGRADING


def verdict_on(kind: WorkerProfile, answer: Answer) -> Verdict:
    return judgement_on(kind, answer).verdict


def takers(judgements: Mapping[WorkerProfile, Judgement], *, has_strangers: bool) -> list[Judgement]:
    """The judgements of those workers of one queue that would take the task, and not leave it to another.

    has_strangers: whether the queue also has workers without a profile, which take anything.
    """
    strangers = [UNKNOWN] if has_strangers else []
    rivals = [*judgements.values(), *strangers]

    def leaves(kind: WorkerProfile, own: Judgement) -> bool:
        if not kind.leaves_tasks:
            return False
        if not kind.ranks_tasks and own.verdict is not Verdict.REFUSED:
            return False
        return any(rival.beats(own) for rival in rivals)

    return [*(own for kind, own in judgements.items() if not leaves(kind, own)), *strangers]


def is_about_torch(answer: Answer) -> bool:
    """Whether a build of torch was chosen, or ruled out."""
    if isinstance(answer, Plan):
        return answer.choice is not None
    return isinstance(answer, NoBuildError) and bool(answer.rejected)


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=list(Verdict).index, default=Verdict.UNKNOWN)


def _given(*reasons: str) -> tuple[str, ...]:
    return tuple(filter(None, reasons))


def _names_gpu_build(plan: Plan) -> bool:
    recorded = plan.request.recorded
    return recorded is not None and recorded.kind != "cpu"


def _doubts(plan: Plan) -> Sequence[str]:
    warnings = (finding for finding in plan.findings if finding.level is Level.WARNING)
    doubts = [finding.message for finding in warnings if finding.code is Code.LINE_UNCHECKED]
    if plan.may_hide_torch:
        doubts.append("the list does not name torch, and one of its packages may need it")
    if plan.choice and plan.choice.backend is None:
        doubts.append("the list has a torch of its own, which does not tell its back end")
    return doubts
