"""One word for what a worker would make of a list."""

from __future__ import annotations

from typing import Iterable, Union

from agent_torch.fleet.members import Kind
from agent_torch.model.errors import AgentTorchError
from agent_torch.model.findings import Code, Word
from agent_torch.plan import Plan

Answer = Union[Plan, AgentTorchError]

_DEGRADING = (Code.IDLE_ACCELERATOR, Code.PACKAGE_DROPPED, Code.VERSION_MOVED)


class Verdict(Word):
    """From the best to the worst."""

    RUNS = "runs"
    DEGRADED = "degraded"
    UNKNOWN = "unknown"
    REFUSED = "refused"


def verdict_on(kind: Kind, answer: Answer) -> Verdict:
    if kind.doubt:
        return Verdict.UNKNOWN
    if isinstance(answer, AgentTorchError):
        return Verdict.REFUSED
    if answer.may_hide_torch:
        return Verdict.UNKNOWN
    return (
        Verdict.DEGRADED if any(finding.code in _DEGRADING for finding in answer.findings) else Verdict.RUNS
    )


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=list(Verdict).index, default=Verdict.UNKNOWN)
