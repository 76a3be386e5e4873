"""One word for what a worker would make of a list."""

from __future__ import annotations

from typing import Iterable, Union

from agent_torch.fleet.members import Kind
from agent_torch.model.errors import AgentTorchError, NoBuildError
from agent_torch.model.findings import Code, Level, Word
from agent_torch.plan import Plan

Answer = Union[Plan, AgentTorchError]

_DEGRADING = (Code.IDLE_ACCELERATOR, Code.PACKAGE_DROPPED, Code.VERSION_MOVED)


class Verdict(Word):
    """From the best to the worst."""

    RUNS = "runs"
    DEGRADED = "degraded"
    UNKNOWN = "unknown"
    REFUSED = "refused"

    def __repr__(self) -> str:
        return repr(self.value)


def verdict_on(kind: Kind, answer: Answer) -> Verdict:
    if kind.doubt:
        return Verdict.UNKNOWN
    if isinstance(answer, AgentTorchError):
        return Verdict.REFUSED
    if _doubts(answer):
        return Verdict.UNKNOWN
    return Verdict.DEGRADED if _losses(answer) else Verdict.RUNS


def reasons_for(kind: Kind, answer: Answer) -> list[str]:
    """Why the verdict is not ``runs``."""
    if kind.doubt:
        return [kind.doubt]
    if isinstance(answer, AgentTorchError):
        return [answer.message]
    return _doubts(answer) or _losses(answer)


def is_about_torch(answer: Answer) -> bool:
    """Whether a build of torch was chosen, or ruled out."""
    if isinstance(answer, Plan):
        return answer.choice is not None
    return isinstance(answer, NoBuildError) and bool(answer.rejected)


def _doubts(plan: Plan) -> list[str]:
    warnings = (finding for finding in plan.findings if finding.level is Level.WARNING)
    doubts = [finding.message for finding in warnings if finding.code is Code.LINE_UNCHECKED]
    if plan.may_hide_torch:
        doubts.append("the list does not name torch, and one of its packages may need it")
    if plan.choice and plan.choice.backend is None:
        doubts.append("the list has a torch of its own, which does not tell its back end")
    return doubts


def _losses(plan: Plan) -> list[str]:
    return [finding.message for finding in plan.findings if finding.code in _DEGRADING]


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=list(Verdict).index, default=Verdict.UNKNOWN)
