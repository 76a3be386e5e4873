"""In a task's process: whether this worker should keep the task, and telling the daemon if not."""

from __future__ import annotations

from typing import Iterable, Mapping

import attrs

from agent_torch.fleet.marks import Marks, flaws_of
from agent_torch.fleet.members import Fleet, live_fleet
from agent_torch.fleet.predictions import Prediction, predict_all
from agent_torch.fleet.profiles import PackageManager, WorkerProfile, id_of, profile_in_tags
from agent_torch.fleet.replays import Replay, pip_document_of, replay_of
from agent_torch.fleet.verdicts import Judgement, Rank, Verdict, degrades
from agent_torch.index.catalog import Catalog
from agent_torch.install.checks import unfit_torch
from agent_torch.model.credentials import excerpt
from agent_torch.model.errors import AgentTorchError, CheckError, NoBuildError, StrictError
from agent_torch.model.findings import Code, abridged
from agent_torch.model.gpu_needs import gpu_needs_in
from agent_torch.model.line import Document
from agent_torch.model.settings import Settings
from agent_torch.model.wheel import Installed
from agent_torch.plan import Plan
from agent_torch.plugin.adapter import is_follower
from agent_torch.plugin.log import explained, optional
from agent_torch.plugin.outcome import BRIEF_PATIENCE, run_properties, tasks_of
from agent_torch.plugin.task import Task
from agent_torch.server.client import AGENTS_PATIENCE
from agent_torch.server.lineage import Dates
from agent_torch.server.queues import Queues
from agent_torch.server.runtime import (
    DEFERRED,
    MACHINE,
    MAY_WAIT,
    OTHER_QUEUES,
    REFUSAL,
    TAKEN_BY,
    set_runtime,
    updated,
)
from agent_torch.server.tasks import Demands, ServerTask, Tasks, dated

_MAX_MESSAGE = 2000


class Deferral(CheckError):
    """A live worker of the task's queue would run it better. ``marks`` has what was found of each kind."""

    causes = (DEFERRED,)
    marks = Marks()


@attrs.frozen
class _Survey:
    """Asks what other workers would make of a task.

    document: the list that the task really has.
    torch: one that it gets from its image, or from an interpreter in which the agent installs nothing.
    """

    demands: Demands
    document: Document
    settings: Settings
    torch: Installed | None = None

    def judgements(self, profiles: Iterable[WorkerProfile], *, check: bool) -> dict[WorkerProfile, Judgement]:
        """Judge the kinds of which something can be told. With ``check`` the whole list is resolved."""
        demands = attrs.evolve(self.demands, in_repository=False)
        replays = {profile: replay_of(demands, profile) for profile in profiles}
        fitted = {profile: self._with_given_torch(replay) for profile, replay in replays.items()}
        predictions = predict_all(self.document, fitted, self.settings, Catalog(self.settings), check=check)
        judgements = {profile: self._judge(prediction) for profile, prediction in predictions.items()}
        return {
            profile: judgements[profile]
            for profile in replays
            if _is_informative(judgements[profile], replays[profile])
        }

    def _with_given_torch(self, replay: Replay) -> Replay:
        if self.torch is None and not replay.profile.uses_images:
            return replay
        return attrs.evolve(replay.with_findings(*unfit_torch(self.torch, replay.worker)), doubt="")

    def _judge(self, prediction: Prediction) -> Judgement:
        replay = prediction.replay
        if self.torch is None or replay.profile.installer is not PackageManager.NONE:
            return prediction.judgement
        # No list counts there, so the torch decides. If that worker has another, it finds that out itself.
        as_it_is = Plan(worker=replay.worker).with_findings(*replay.findings)
        return Prediction(replay.with_profile(installer=PackageManager.PIP), as_it_is).judgement


def _is_informative(judgement: Judgement, replay: Replay) -> bool:
    if judgement.is_blind:
        return False
    if judgement.rank.is_refused:
        # An image may have what no index has.
        return not replay.doubt
    # A kind without a live worker cannot try, and a task may wait for it for days.
    return not (replay.profile.is_remembered and judgement.verdict is Verdict.UNKNOWN)


@explained()
def yield_to_a_better_worker(task: Task, plan: Plan | None = None) -> None:
    """Hand a task back that would be degraded here, and not on another worker of its queue.

    plan: that of its Lock, if there is one. The findings that the task has reported count too.
    """
    if MAY_WAIT not in task.runtime or is_follower(task.agent):
        return
    findings = list(filter(degrades, task.findings))
    if not (plan or findings):
        return
    answer = (plan or Plan(worker=task.machine)).with_findings(*findings)
    own = Prediction(Replay(WorkerProfile(answer.worker)), answer).judgement
    own_id, marks = task.runtime[TAKEN_BY], Marks.read(task.runtime)
    if flaws_of(own) <= marks.flaws.get(own_id, frozenset()):
        return
    marks = marks.with_mark(own_id, own)
    if plan:
        # A later look has no list, and must not overrule this one.
        task.runtime = updated(task.runtime, marks.properties)

    torch = None if answer.choice else task.given_torch
    deferral = None
    with optional("look for a better worker"):
        tasks = _tasks_for(task)
        record = _dated_record(tasks, task)
        document = plan.document if plan else pip_document_of(record.demands, "the task")
        survey = _Survey(record.demands, document, task.settings, torch)
        deferral = _deferral(survey, _rivals(tasks, record, own_id), own, marks)
    if deferral:
        raise deferral


def _deferral(survey: _Survey, rivals: list[WorkerProfile], own: Judgement, marks: Marks) -> Deferral | None:
    # Resolving takes seconds, so it is done only for those that the plan favours.
    for check in (False, True):
        judgements = survey.judgements(rivals, check=check)
        marks = _marked(marks, judgements)
        rivals = [
            rival for rival in judgements if marks.corrected(id_of(rival), judgements[rival]).beats(own)
        ]
        if not rivals:
            return None
    loss = own.drawback.partition("\n")[0]
    deferral = Deferral(f"another worker of the queue would run this task better: {loss}")
    deferral.marks = marks
    return deferral


def _rivals(tasks: Tasks, record: ServerTask, own_id: str) -> list[WorkerProfile]:
    """List the other kinds that have a live worker in the task's queue."""
    queue = record.state.queue
    workers = [worker for worker in Queues(tasks.client).live_workers() if queue in worker.queues]
    profiles = {profile.serving(queue) for worker in workers if (profile := profile_in_tags(worker.tags))}
    return [profile for profile in profiles if id_of(profile) != own_id]


def _marked(marks: Marks, judgements: Mapping[WorkerProfile, Judgement]) -> Marks:
    for profile, judgement in judgements.items():
        marks = marks.with_mark(id_of(profile), judgement)
    return marks


def record_refusal(task: Task, refusal: AgentTorchError) -> None:
    """Leave the cause in the task, and what other workers would make of it."""
    if is_follower(task.agent):
        return
    tasks = _tasks_for(task)
    is_local = isinstance(refusal, CheckError) and not isinstance(refusal, (StrictError, Deferral))
    causes = (*refusal.causes, MACHINE) if is_local else refusal.causes
    findings = " ".join(["refused", *causes])
    properties = run_properties(mode=task.settings.mode, worker="", build="", backend="", findings=findings)
    properties[REFUSAL] = excerpt(str(refusal), _MAX_MESSAGE)
    if isinstance(refusal, Deferral):
        properties.update(refusal.marks.properties)
    elif document := _refused_list(task, refusal):
        with optional("ask which workers could run the task"):
            properties.update(_alternatives(tasks, task, document))
    with optional("record the refusal in the task"):
        set_runtime(tasks.client, tasks.named(task.id), properties)


def _refused_list(task: Task, refusal: AgentTorchError) -> Document | None:
    if isinstance(refusal, NoBuildError) and refusal.asked:
        return refusal.asked[0]
    return Document(lines=tuple(task.asked)) if "line" in refusal.causes and task.asked else None


def _alternatives(tasks: Tasks, task: Task, document: Document) -> dict[str, str | None]:
    """Mark the kinds that would refuse the task too, so that they need not try, and name other queues."""
    record, fleet = _dated_record(tasks, task), live_fleet(Queues(tasks.client))
    own_id = str(record.runtime.get(TAKEN_BY))
    others = [profile for profile in fleet.profiles if id_of(profile) != own_id]
    judgements = _Survey(record.demands, document, task.settings).judgements(others, check=True)
    marks = _marked(Marks.read(record.runtime), judgements)
    able = {
        profile: judgement.rank
        for profile, judgement in judgements.items()
        if not (profile.is_remembered or judgement.rank.is_refused or id_of(profile) in marks.refused_by)
    }
    return {**marks.properties, OTHER_QUEUES: abridged(_queues_of(able, fleet), 10) or None}


def _queues_of(ranks: Mapping[WorkerProfile, Rank], fleet: Fleet) -> list[str]:
    """Name the queues that these kinds serve, the best first. CPUs are the last resort."""
    ranked = sorted(
        (profile.worker.accelerator == "cpu", ranks[profile], queue)
        for queue, names in fleet.queues.items()
        for name in names
        if (profile := fleet.workers[name]) in ranks
    )
    has_only_cpus = all(is_cpu for is_cpu, _, _ in ranked)
    remark = " (on a CPU)" if has_only_cpus else ""
    queues: dict[str, str] = {}
    for is_cpu, rank, queue in ranked:
        if is_cpu == has_only_cpus:
            queues.setdefault(queue, queue + (" (degraded)" if rank.is_degraded else remark))
    return list(queues.values())


def _dated_record(tasks: Tasks, task: Task) -> ServerTask:
    return dated(tasks.named(task.id), Dates(tasks.client))


def _tasks_for(task: Task) -> Tasks:
    """Call the server patiently. Unless told, the daemon fails a task that another worker can run."""
    return tasks_of(task.agent, patience=AGENTS_PATIENCE if TAKEN_BY in task.runtime else BRIEF_PATIENCE)


def check_gpu_needs(task: Task) -> None:
    """Read a task's properties, and refuse it if they ask for more than this worker has."""
    properties: frozenset[tuple[str, str]] = frozenset()
    # The agent's own record of a task has neither user nor runtime properties.
    with optional("read what the task needs"):
        record = tasks_of(task.agent).named(task.id)
        properties, task.runtime = record.demands.properties, record.runtime
    if not properties:
        return
    with explained():
        needs = gpu_needs_in(properties)
        if refusal := needs.refusal_on(task.machine):
            raise refusal
        if doubt := needs.doubt_on(task.machine):
            task.report(Code.ASSUMED_SUPPORT.note(doubt))
