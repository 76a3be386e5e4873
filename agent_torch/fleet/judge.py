"""How a daemon judges the tasks of its queues, for its own kind of worker and for the others."""

from __future__ import annotations

import time

from agent_torch.fleet.matrix import answer_for
from agent_torch.fleet.members import Kind
from agent_torch.fleet.replays import document_of, kind_for
from agent_torch.fleet.verdicts import Judgement, judgement_on, unknown
from agent_torch.index.catalog import Catalog
from agent_torch.model.errors import AgentTorchError, unexpected
from agent_torch.model.findings import Report
from agent_torch.model.settings import Settings
from agent_torch.server.tasks import Demands

# An index may have gained a build since.
VERDICT_SECONDS = 600
_MAX_JUDGEMENTS = 4096


class Judge:
    """Judges as ``matrix --no-check`` does, and remembers."""

    def __init__(self, settings: Settings, report: Report) -> None:
        self._settings, self._report = settings, report
        self._forget()

    def judgement(self, demands: Demands, kind: Kind) -> Judgement:
        if time.monotonic() - self._since > VERDICT_SECONDS or len(self._known) > _MAX_JUDGEMENTS:
            self._forget()
        if (demands, kind) not in self._known:
            self._known[demands, kind] = self._judge(demands, kind)
        return self._known[demands, kind]

    def _judge(self, demands: Demands, kind: Kind) -> Judgement:
        try:
            kind = kind_for(kind, demands)
            answer = answer_for(document_of(demands, "the task"), kind, self._settings, self._catalog)
        except AgentTorchError as error:
            # This is no worker's fault, and the first that takes the task says why.
            return unknown(error.message)
        except Exception as error:  # noqa: BLE001 (one task must not keep the others from being routed)
            self._report(f"warning: cannot tell where a task runs: {unexpected(error)}")
            return unknown("agent-torch has failed to judge it")
        return judgement_on(kind, answer)

    def _forget(self) -> None:
        self._known: dict[tuple[Demands, Kind], Judgement] = {}
        self._catalog = Catalog(self._settings)
        self._since = time.monotonic()
