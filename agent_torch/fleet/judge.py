"""How a daemon judges the tasks of its queues, for its own kind of worker and for the others."""

from __future__ import annotations

import functools
import re
import time
from collections import OrderedDict
from typing import NamedTuple

import attrs
from packaging.utils import canonicalize_name

from agent_torch.facts.stack import NEEDING_TORCH, PROJECTS, in_stack, other_xla_user
from agent_torch.fleet.predictions import Answer, Prediction, answer_for
from agent_torch.fleet.profiles import WorkerProfile
from agent_torch.fleet.replays import pip_document_of, replay_of
from agent_torch.fleet.verdicts import Judgement, unknown
from agent_torch.index.catalog import Catalog
from agent_torch.model.errors import AgentTorchError, unexpected
from agent_torch.model.findings import Code, Level, Report
from agent_torch.model.line import Document, requirement_line
from agent_torch.model.settings import Settings
from agent_torch.plan import Plan
from agent_torch.projects import projects_for
from agent_torch.record.freezes import may_use_torchs_libraries
from agent_torch.record.requirements import MISNAMED_TORCH
from agent_torch.server.tasks import Demands

# After so long, an index may be back, or a mirror may have got the file that it lacked.
INDEX_SECONDS = 600
# Any other judgement changes only with a new release.
_RELEASE_SECONDS = 24 * 3600
_MAX_JUDGEMENTS = 50_000

_PLAIN_PIN = re.compile(r"([A-Za-z0-9](?:[\w.-]*[A-Za-z0-9])?) ?== ?\d+(?:\.\d+)*(?:\.post\d+)?", re.ASCII)
_INDENTED_COMMENT = re.compile(r"\s+#")
_TIES_LINES = re.compile(r"\\|--hash|--require-hashes")
# torch_xla's runtime has a range for numpy.
_READ_BY_THE_CHOICE = {MISNAMED_TORCH, "numpy", *NEEDING_TORCH}.union(
    *([*row.also_read, *row.numbered_like, row.replaced_by or ""] for row in PROJECTS)
)
# It keeps open that one of the lines that are gone may need torch.
_IN_THEIR_PLACE = "other-packages==1"


class _Known(NamedTuple):
    judgement: Judgement
    expires: float


class Judge:
    """Judges as ``matrix --no-check`` does, and remembers."""

    def __init__(self, settings: Settings, report: Report) -> None:
        self._settings, self._report = settings, report
        # The one that was used last comes last.
        self._known: OrderedDict[tuple[Demands, WorkerProfile], _Known] = OrderedDict()
        self._renew_catalog()

    def judgement(self, demands: Demands, profile: WorkerProfile) -> Judgement:
        if not _heeds_every_line(profile, demands):
            demands = attrs.evolve(demands, pip=deciding_lines(demands.pip))
        key, now = (demands, profile), time.monotonic()
        known = self._known.pop(key, None)
        if known is None or known.expires < now:
            judgement, lifetime = self._judge(demands, profile)
            known = _Known(judgement, now + lifetime)
        self._known[key] = known
        if len(self._known) > _MAX_JUDGEMENTS:
            self._known.popitem(last=False)
        return known.judgement

    def _judge(self, demands: Demands, profile: WorkerProfile) -> tuple[Judgement, int]:
        """Judge afresh, and tell for how many seconds that holds."""
        if time.monotonic() > self._catalog_expires:
            self._renew_catalog()
        try:
            replay = replay_of(demands, profile)
            answer: Answer = Plan(worker=replay.worker)
            if not replay.blindness:
                answer = answer_for(
                    _document_of(demands), replay, self._settings, self._catalog, advises=False
                )
        except AgentTorchError as error:
            # This is no worker's fault, and the first that takes the task says why.
            return unknown(error.message), INDEX_SECONDS
        except Exception as error:  # noqa: BLE001 (one task must not keep the others from being routed)
            self._report(f"warning: cannot tell where a task runs: {unexpected(error)}")
            return unknown("agent-torch has failed to judge it"), _RELEASE_SECONDS
        lifetime = INDEX_SECONDS if _may_change_with_the_index(answer) else _RELEASE_SECONDS
        return Prediction(replay, answer).judgement, lifetime

    def _renew_catalog(self) -> None:
        self._catalog = Catalog(self._settings)
        self._catalog_expires = time.monotonic() + INDEX_SECONDS


@functools.lru_cache(maxsize=256)
def deciding_lines(requirements: str) -> str:
    """Cut a list down to the lines that bear on its verdict. Of a freeze, that is about a tenth."""
    if _TIES_LINES.search(requirements):
        return requirements
    deciding: list[str] = []
    has_others = is_kept = False
    for line in requirements.splitlines():
        pin = _PLAIN_PIN.fullmatch(line)
        if pin and not _is_known(pin[1]):
            has_others, is_kept = True, False
        # An indented comment tells what needs the line above it.
        elif not _INDENTED_COMMENT.match(line):
            is_kept = bool(line.partition("#")[0].strip())
        if is_kept:
            deciding.append(line)
    return "\n".join([*deciding, _IN_THEIR_PLACE] if has_others else deciding)


@functools.lru_cache(maxsize=16_384)
def _is_known(spelled: str) -> bool:
    """Whether any of our facts is about this project."""
    name = canonicalize_name(spelled)
    if in_stack(name) or name in _READ_BY_THE_CHOICE or may_use_torchs_libraries(name):
        return True
    has_project = any(projects_for(requirement_line(name), Settings()))
    return has_project or name.endswith("-tpu") or bool(other_xla_user([name]))


def _heeds_every_line(profile: WorkerProfile, demands: Demands) -> bool:
    """Whether a mere warning may be a refusal."""
    own = dict(profile.own_settings)
    return bool(own.get("strict") or own.get("fail_on") or demands.variables)


@functools.lru_cache(maxsize=8)
def _document_of(demands: Demands) -> Document:
    """Read the pip list, without line numbers: they are not those of the task's own list."""
    document = pip_document_of(demands, "the task")
    lines = tuple(attrs.evolve(line, location=document.origin) for line in document.lines)
    return document if document.includes else attrs.evolve(document, lines=lines)


def _may_change_with_the_index(answer: Answer) -> bool:
    if not isinstance(answer, Plan):
        return "missing" in answer.causes or not answer.causes
    warnings = (finding for finding in answer.findings if finding.level is Level.WARNING)
    return any(finding.code is Code.INDEX_FALLBACK for finding in warnings)
