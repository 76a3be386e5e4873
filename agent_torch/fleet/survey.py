"""What the other workers would make of a list that one worker's build has found."""

from __future__ import annotations

from typing import Iterable, Mapping

import attrs

from agent_torch.fleet.matrix import build_matrix
from agent_torch.fleet.members import Fleet, WorkerProfile
from agent_torch.fleet.profiles import id_of
from agent_torch.fleet.replays import kind_for
from agent_torch.fleet.verdicts import UNKNOWN, Judgement, Verdict
from agent_torch.install.checks import unfit_torch
from agent_torch.model.line import Document
from agent_torch.model.settings import Settings
from agent_torch.model.wheel import Installed
from agent_torch.server.tasks import Demands


@attrs.frozen
class Survey:
    """``document`` is the list that the task really has, and ``torch`` any that it gets from its image."""

    demands: Demands
    document: Document
    settings: Settings
    torch: Installed | None = None

    def judgements(self, kinds: Iterable[WorkerProfile], *, check: bool) -> dict[WorkerProfile, Judgement]:
        """Judge the kinds of which something can be told. With ``check`` the whole list is resolved."""
        demands = attrs.evolve(self.demands, in_repository=False)
        met = {kind: kind_for(kind, demands) for kind in kinds}
        fleet = Fleet({str(number): self._fitted(met[kind]) for number, kind in enumerate(met)})
        matrix = build_matrix(self.document, fleet, self.settings, check=check)

        judgements = {}
        for name, kind in zip(fleet.workers, met):
            judgement = matrix.judgements[matrix.fleet.workers[name]]
            # An image may have what no index has.
            is_doubtful = judgement.is_blind or (met[kind].doubt and judgement.rank.is_refused)
            # A kind without a live worker cannot try, and a task may wait for it for days.
            is_unproven = kind.is_remembered and judgement.verdict is Verdict.UNKNOWN
            if not is_doubtful and not is_unproven:
                judgements[kind] = judgement
        return judgements

    def _fitted(self, kind: WorkerProfile) -> WorkerProfile:
        if self.torch is None and not kind.uses_images:
            return kind
        return attrs.evolve(kind, doubt="", findings=(*kind.findings, *unfit_torch(self.torch, kind.worker)))


def able_queues(
    fleet: Fleet, judgements: Mapping[WorkerProfile, Judgement], refused_by: frozenset[str]
) -> list[str]:
    """The queues whose live workers would run a task, the best first. CPUs are the last resort."""
    ranked = []
    for queue, names in fleet.queues.items():
        live = [fleet.workers[name] for name in names if not fleet.workers[name].is_remembered]
        for kind in live:
            judgement = judgements.get(kind, UNKNOWN)
            if not (judgement.is_blind or judgement.rank.is_refused or id_of(kind) in refused_by):
                ranked.append((kind.worker.accelerator == "cpu", judgement.rank, queue))
    ranked.sort()
    queues: dict[str, str] = {}
    for is_cpu, rank, queue in ranked:
        remark = " (degraded)" if rank.is_degraded else " (on a CPU)" if is_cpu else ""
        if is_cpu == ranked[0][0]:
            queues.setdefault(queue, queue + remark)
    return list(queues.values())
