"""Which task a daemon takes from a queue, and what becomes of one that its build has refused.

A task is left where it is only while another worker of its queue would run it better. The requests of a
poll are bounded, whatever the length of the queue and the size of the fleet.
"""

from __future__ import annotations

import contextlib
import functools
import time
from typing import Any, Mapping, NamedTuple, Sequence

import attrs

from agent_torch.fleet.judge import Judge
from agent_torch.fleet.marks import HANDED_BACK, Marks, Sweeps, flaws_of, mark_of
from agent_torch.fleet.profiles import WorkerProfile, id_of
from agent_torch.fleet.rivals import Roster, leaving_tag
from agent_torch.fleet.scan import NEVER, Scan
from agent_torch.fleet.transit import NotTaken, Transit
from agent_torch.fleet.verdicts import REFUSED, Judgement, Rank
from agent_torch.model.credentials import excerpt
from agent_torch.model.errors import AgentTorchError
from agent_torch.model.findings import Report
from agent_torch.model.settings import Settings
from agent_torch.server.client import AGENTS_PATIENCE
from agent_torch.server.queues import Queue, QueueEntry, Queues, timestamp_of
from agent_torch.server.runtime import MAY_WAIT, NO_BUILD, TAKEN_BY, set_runtime, updated
from agent_torch.server.tasks import ServerTask, Tasks

# Workers that come and go could otherwise pass a task round for ever.
MAX_HAND_BACKS = 10
# How often in one poll another worker may be quicker.
MAX_RACES = 3
GRACE_SECONDS = 30

_REPORTS = "the workers to report again"


@attrs.frozen(kw_only=True)
class _Queued:
    """A task as a poll has found it."""

    task: ServerTask
    queue: str
    entry: QueueEntry
    listing: Queue

    @property
    def marks(self) -> Marks:
        """Its own, unless its owner has enqueued it since, and may have corrected it."""
        return Marks.read(self.task.runtime if self.task.state.reason == HANDED_BACK else {})

    @property
    def is_head(self) -> bool:
        return self.entry == self.listing.entries[0]

    @property
    def ahead(self) -> set[str]:
        entries = self.listing.entries
        return {entry.task for entry in entries[: entries.index(self.entry)]}

    @property
    def waiting_since(self) -> str:
        return self.marks.waiting_since or self.entry.added

    @property
    def is_duplicate(self) -> bool:
        """Whether it has started elsewhere. Two daemons that put one task back may both succeed."""
        has_started = self.task.state.status in ("in_progress", "completed", "failed")
        return has_started and Marks.read(self.task.runtime).hand_backs > 0


class _Wait(NamedTuple):
    """Why a worker leaves an entry: the one that would do better, and its own judgement."""

    entry: QueueEntry
    awaited: str
    own: Judgement
    since: float


class Router:
    """One daemon's view of its queues. A poll raises AgentTorchError where the server fails.

    runs_tasks: false for a daemon that passes its tasks on, and so neither starts nor ends them.
    """

    def __init__(
        self,
        tasks: Tasks,
        worker_id: str,
        profile: WorkerProfile,
        settings: Settings,
        report: Report,
        *,
        runs_tasks: bool = True,
    ) -> None:
        self._tasks, self._queues = tasks, Queues(tasks.client)
        self._patient = attrs.evolve(tasks.client, patience=AGENTS_PATIENCE)
        self._worker_id, self._settings, self._report = worker_id, settings, report
        self._runs_tasks = runs_tasks
        self.transit = Transit(tasks.client, report)
        self.roster = Roster(self._queues, worker_id)
        self._judge = Judge(settings, report)
        self._sweeps = Sweeps(report)
        self._taken: _Queued | None = None
        self.become(profile)

    @property
    def leaving_tags(self) -> list[str]:
        """For the tasks that this worker has left for some time. Others may be counting on it in turn."""
        # A busy worker does not see what becomes of them.
        if self._taken:
            return []
        overdue = (
            left for left in list(self._left.values()) if time.monotonic() - left.since > GRACE_SECONDS
        )
        return [leaving_tag(left.entry, left.own) for left in overdue]

    def become(self, profile: WorkerProfile) -> None:
        """Judge afresh, as this kind of worker."""
        self.profile = profile
        # For each queue, the task that this worker has left at its head.
        self._left: dict[str, _Wait] = {}
        self._scans: dict[str, Scan] = {}

    def next_task(self, queue: str, *, with_owner: bool = False) -> Mapping[str, Any]:
        """Take a task, and answer as ``queues.get_next_task`` does."""
        self._taken = None
        self.roster.begin_poll()
        scan = self._scans.setdefault(queue, Scan(self._queues, queue))
        listing, page = scan.next_page()
        if not page:
            self._left.pop(queue, None)
            return {}
        tasks = {task.id: task for task in self._tasks.with_ids([entry.task for entry in page])}
        if page[0].task not in tasks:
            # The agent may be able to read it as its owner.
            return self._queues.pop(queue, page[0].task, with_owner=with_owner)

        candidates = []
        for entry in page:
            if entry.task in tasks:
                candidates.append(_Queued(task=tasks[entry.task], queue=queue, entry=entry, listing=listing))
            else:
                scan.pass_over(entry)
        # No later task may overtake one that is still in the queue.
        with contextlib.suppress(NotTaken):
            self._taken = self._take_first(candidates, scan)
        if self._taken is None:
            return {}
        return {"entry": {"task": self._taken.task.id}, "task_info": self._taken.task.owner}

    def has_taken(self, task_id: str) -> bool:
        """Whether the last poll took this task."""
        return self._taken is not None and self._taken.task.id == task_id

    def hand_back(self, task: ServerTask, cause: str, *, is_local: bool, is_deferred: bool) -> str:
        """Put back the task that the last poll took. Returns what it waits for, or nothing if it must fail.

        is_local: whether the fault is this machine's, so that a worker of the same kind may do better.
        is_deferred: whether it could run here, and has only found a better worker.
        """
        taken, marks = self._taken, Marks.read(task.runtime)
        if taken is None or taken.task.id != task.id or marks.hand_backs >= MAX_HAND_BACKS:
            return ""
        if not is_deferred:
            is_one_machine = is_local and not self.profile.broken
            mark = mark_of(self._worker_id) if is_one_machine else id_of(self.profile.serving(taken.queue))
            marks = marks.with_mark(mark, REFUSED)
        self._sweeps.learn(taken.task, marks)

        queue, awaited = self._patient.retrying(lambda: self._place_for(taken, marks))
        if not awaited and not is_deferred:
            return ""
        awaited = awaited or "a better worker"
        marks = attrs.evolve(marks, hand_backs=marks.hand_backs + 1, waiting_since=taken.waiting_since)
        fields = {"runtime": updated(task.runtime, {**NO_BUILD, **marks.properties})}
        for name, value in taken.task.overwritten.items():
            if task.overwritten[name] != value:
                fields[name] = value
        ahead = taken.ahead if queue == taken.queue else None
        self.transit.give_back(queue, task, fields, ahead, self._message(awaited, cause))
        return awaited

    def _place_for(self, taken: _Queued, marks: Marks) -> tuple[str, str]:
        """The queue for a task that is handed back, and what it would wait for there."""
        name = self._settings.on_refusal.partition("queue:")[2]
        if self.profile.leaves_tasks:
            self.roster.begin_poll()
            return taken.queue, self._awaited(taken, marks, self._own_judgement(taken, marks), fresh=True)
        # Once is enough: that queue's workers may send their own refusals here.
        if not name or marks.hand_backs:
            return taken.queue, ""
        target = self._queues.named(name).id
        return target, f"a worker of the queue {name}" if target != taken.queue else ""

    def _take_first(self, candidates: Sequence[_Queued], scan: Scan) -> _Queued | None:
        """Take the first task that no other worker runs better. If there is none, say why the tasks wait."""
        races, messages = 0, {}
        for queued in candidates:
            if queued.is_duplicate:
                self._drop(queued, scan)
                continue
            wait = self._wait_of(queued, scan)
            is_news = self._note_head(queued, wait) if queued.is_head else True
            if wait is None:
                if self._take(queued):
                    return queued
                races += 1
                if races == MAX_RACES:
                    break
                continue
            scan.pass_over(queued.entry, NEVER if wait.own.rank.is_refused else self._patience(queued))
            if is_news and not queued.task.state.message.startswith(f"waits for {wait.awaited};"):
                messages[queued.task.id] = self._message(wait.awaited, wait.own.drawback)
        self._show(messages)
        return None

    def _wait_of(self, queued: _Queued, scan: Scan) -> _Wait | None:
        """Tell why this worker leaves a task. None if it should take it, if only to refuse it."""
        if not self.profile.leaves_tasks:
            return None
        marks = self._all_marks(queued)
        own = self._own_judgement(queued, marks)
        if own.rank == Rank():
            return None
        if not own.rank.is_refused and self._patience(queued) <= 0:
            return None
        # No task is failed or degraded on old news.
        awaited = self._awaited(queued, marks, own) or self._awaited(queued, marks, own, fresh=True)
        rivals = self.roster.rivals(queued.queue, queued.listing.metadata, self.profile)
        may_be_late = rivals.absent if self.roster.is_new else frozenset()
        scan.assume((rivals.make_up, self.roster.may_be_incomplete, may_be_late))
        return _Wait(queued.entry, awaited, own, time.monotonic()) if awaited else None

    def _awaited(self, queued: _Queued, marks: Marks, own: Judgement, *, fresh: bool = False) -> str:
        rivals = self.roster.rivals(queued.queue, queued.listing.metadata, self.profile, fresh=fresh)
        judge = functools.partial(self._judgement, queued, marks)
        if awaited := rivals.awaited(queued.entry if queued.is_head else None, marks, own, judge):
            return awaited
        # A driver may be mended, and its queue must not be emptied meanwhile.
        if self.profile.broken and own.rank.is_refused:
            return "a worker whose driver works"
        if self.roster.may_be_incomplete:
            return _REPORTS
        # After a long outage the server lists no worker until it has reported again.
        may_fail_too_early = own.rank.is_refused and self.roster.is_new
        if may_fail_too_early and any(judge(profile).beats(own) for profile in rivals.absent):
            return _REPORTS
        return ""

    def _all_marks(self, queued: _Queued) -> Marks:
        """A task's own marks, or else those of its sweep."""
        task, marks = queued.task, queued.marks
        if marks.marked:
            self._sweeps.learn(task, marks)
            return marks
        if Marks.read(task.runtime).marked:
            self._sweeps.forget(task)
        return self._sweeps.marks_for(task)

    def _own_judgement(self, queued: _Queued, marks: Marks) -> Judgement:
        if mark_of(self._worker_id) in marks.refused_by:
            return REFUSED
        return self._judgement(queued, marks, self.profile.serving(queued.queue))

    def _judgement(self, queued: _Queued, marks: Marks, profile: WorkerProfile) -> Judgement:
        guess = self._judge.judgement(queued.task.demands, profile)
        return marks.corrected(id_of(profile), guess)

    def _patience(self, queued: _Queued) -> float:
        """For how many more seconds a task that could run here waits for a better worker."""
        if self._settings.degrade_after is None:
            return NEVER
        return timestamp_of(queued.waiting_since) + 60 * self._settings.degrade_after - time.time()

    def _take(self, queued: _Queued) -> bool:
        def remove_entry() -> bool:
            if queued.is_head:
                return bool(self._queues.pop(queued.queue, queued.task.id).get("entry"))
            return self._queues.take(queued.queue, queued.task.id)

        if not self._runs_tasks:
            return remove_entry()
        news = self._news_for_the_build(queued)
        if not self.transit.take(queued.queue, queued.entry, remove_entry):
            return False
        try:
            set_runtime(self._patient, queued.task, news)
        except AgentTorchError as error:
            self._report(f"warning: could not tell task {queued.task.id} who has taken it: {error.message}")
        return True

    def _news_for_the_build(self, taken: _Queued) -> dict[str, str | None]:
        """The runtime properties that tell a task's process who waits for its outcome, and what is known."""
        marks, profile_id = taken.marks, id_of(self.profile.serving(taken.queue))
        own = self._own_judgement(taken, self._all_marks(taken)) if self.profile.leaves_tasks else REFUSED
        if flaws_of(own):
            # The poll has weighed these already.
            marks = marks.with_mark(profile_id, own)
        may_wait = (
            self.profile.leaves_tasks and marks.hand_backs < MAX_HAND_BACKS and self._patience(taken) > 0
        )
        return {**NO_BUILD, **marks.properties, TAKEN_BY: profile_id, MAY_WAIT: "true" if may_wait else None}

    def _drop(self, duplicate: _Queued, scan: Scan) -> None:
        """Remove an entry that has outlasted a poll. Mostly another worker has just taken it."""
        if scan.has_passed_over(duplicate.entry):
            self._queues.take(duplicate.queue, duplicate.task.id)
        scan.pass_over(duplicate.entry)

    def _note_head(self, head: _Queued, wait: _Wait | None) -> bool:
        """Remember why the head of a queue is left. True if that is new."""
        last = self._left.get(head.queue)
        if wait is None:
            self._left.pop(head.queue, None)
            return False
        if last and last.entry == head.entry:
            self._left[head.queue] = wait._replace(since=last.since)
            if last.awaited == wait.awaited:
                return False
        else:
            self._left[head.queue] = wait
        self._report(f"leaving task {head.task.id} in its queue, where it waits for {wait.awaited}")
        return True

    def _message(self, awaited: str, reason: str) -> str:
        """A waiting task's status message. An agent would end a running task with ``stopping`` in it."""
        reason = excerpt(" ".join(reason.partition("\nhint:")[0].split()), 500)
        return f"waits for {awaited}; on {self._worker_id}: {reason}".replace("stopping", "Stopping")

    def _show(self, messages: Mapping[str, str]) -> None:
        if not messages:
            return
        changes = [{"task": task, "status_message": message} for task, message in messages.items()]
        try:
            self._tasks.client.call_batch("tasks.update_batch", changes)
        except AgentTorchError as error:
            self._report(f"warning: could not say in the tasks why they wait: {error.message}")
