"""What a fleet would make of many tasks. Those with the same demands are planned once."""

from __future__ import annotations

import collections
from typing import Any, Mapping, Sequence

import attrs

from agent_torch.fleet.deployment import Deployment
from agent_torch.fleet.matrix import MATRIX_FORMAT, Matrix
from agent_torch.fleet.matrix_text import aligned
from agent_torch.fleet.members import Fleet
from agent_torch.fleet.verdicts import Verdict
from agent_torch.model.errors import AgentTorchError, InputError
from agent_torch.model.findings import abridged
from agent_torch.server.tasks import Demands, ServerTask

_NAME_WIDTH = 40


@attrs.frozen
class Audit:
    """``answers`` has a matrix, or else the error for a list that cannot be read."""

    tasks: Sequence[ServerTask]
    answers: Mapping[Demands, Matrix | InputError]

    @property
    def runs_everywhere(self) -> bool:
        return all(isinstance(answer, Matrix) and answer.runs_everywhere for answer in self.answers.values())

    def groups(self) -> dict[Demands, list[ServerTask]]:
        groups = collections.defaultdict(list)
        for task in self.tasks:
            groups[task.demands].append(task)
        return groups

    def to_json(self) -> Mapping[str, Any]:
        groups = [
            {"tasks": [task.id for task in tasks], **_outcome_json(self.answers[demands])}
            for demands, tasks in self.groups().items()
        ]
        return {"format": MATRIX_FORMAT, "runs": self.runs_everywhere, "groups": groups}


def _outcome_json(answer: Matrix | InputError) -> Mapping[str, Any]:
    """Only the verdicts: whole matrices would take hundreds of megabytes for a large fleet."""
    if isinstance(answer, InputError):
        return {
            "verdict": Verdict.UNKNOWN,
            "workers": {},
            "queues": {},
            "causes": [],
            "error": answer.to_json(),
        }
    outcomes = [prediction.answer for prediction in answer.predictions.values()]
    refusals = [outcome for outcome in outcomes if isinstance(outcome, AgentTorchError)]
    return {
        "verdict": answer.verdict,
        "workers": answer.workers,
        "queues": answer.queues,
        "causes": sorted({cause for refusal in refusals for cause in refusal.causes}),
        "error": None,
    }


def audit(deployment: Deployment, tasks: Sequence[ServerTask], fleet: Fleet, *, check: bool) -> Audit:
    answers: dict[Demands, Matrix | InputError] = {}
    for task in (task for task in tasks if task.demands not in answers):
        try:
            answers[task.demands] = deployment.matrix(task, fleet, check=check)
        except InputError as error:
            answers[task.demands] = error
    return Audit(tasks, answers)


def audit_text(result: Audit) -> str:
    """A row for each group of alike tasks, with the queues or else the workers that have each verdict."""
    if not result.tasks:
        return "There is no task.\n"
    rows = [("TASK", "ALIKE", "NAME", "VERDICTS")]
    for demands, tasks in result.groups().items():
        name = " ".join(tasks[0].name.split())[:_NAME_WIDTH]
        rows.append((tasks[0].id, str(len(tasks)), name, _verdicts(result.answers[demands])))
    return (
        f"{aligned(rows)}\n\nTasks: {len(result.tasks)}. `agent-torch matrix --task ID` gives the reasons.\n"
    )


def _verdicts(answer: Matrix | InputError) -> str:
    if isinstance(answer, InputError):
        return f"unreadable: {answer.message.splitlines()[0]}"
    by_place = answer.queues or answer.workers
    places = {verdict: [name for name in by_place if by_place[name] is verdict] for verdict in Verdict}
    return "; ".join(f"{verdict}: {abridged(names)}" for verdict, names in places.items() if names)
