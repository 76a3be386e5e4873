"""The daemon's side: it says what it is, takes its tasks, and passes on or fails those that were refused."""

from __future__ import annotations

import contextlib
import datetime
import math
import time
from typing import Any, Callable, Iterable, Mapping

import attrs

from agent_torch.fleet.profiles import (
    METADATA_PREFIX,
    TAG_PREFIX,
    WorkerProfile,
    id_of,
    remembered,
    retired_keys,
    tag_of,
)
from agent_torch.fleet.rivals import LEAVING_PREFIXES
from agent_torch.fleet.routing import Router
from agent_torch.fleet.transit import Transit
from agent_torch.model.errors import InstallError
from agent_torch.model.settings import Settings
from agent_torch.plugin import adapter
from agent_torch.plugin.log import described, optional, prefixed, say
from agent_torch.plugin.outcome import BRIEF_PATIENCE, tasks_of
from agent_torch.server.client import AGENTS_PATIENCE, OLDEST_API, OLDEST_SERVER, ServerBusy
from agent_torch.server.queues import RESTS_PREFIX, Queues
from agent_torch.server.runtime import (
    DEFERRED,
    FINDINGS,
    MACHINE,
    NO_BUILD,
    OTHER_QUEUES,
    REFUSAL,
    REFUSED_TAG,
    TAKEN_BY,
    set_runtime,
    set_tags,
)
from agent_torch.server.tasks import ServerTask

# A worker's Pythons change, and a broken driver may be mended.
_DETECTION_SECONDS, _BROKEN_SECONDS = 600, 60
_REMINDER_SECONDS = 300
_RESCUE_SECONDS = 60
# The others take a worker for dead after two minutes without a report.
_REPORT_SECONDS = 60
# The agent repeats a report until it arrives, so one that takes this long has met an outage.
_SLOW_REPORT_SECONDS = 10
# After so long with a server that refuses our calls, or that they never reach, the agent's own is better.
_PATIENCE_SECONDS = 120


class Daemon:
    """One daemon.

    describe: detects its profile, given ``gpus_by_queue``.
    resting: the queues from which it takes nothing for now, as in its downtime.
    """

    def __init__(self, agent: Any, settings: Settings, describe: Callable[..., WorkerProfile]) -> None:
        self._agent, self.settings, self._describe = agent, settings, describe
        self._routes = settings.mode == "apply" and _is_supported(agent)
        self._gpus_by_queue: Mapping[str, int] = {}
        self.profile = self._detect()
        self._router: Router | None = None
        self.resting: frozenset[str] = frozenset()
        self._remembered: dict[str, tuple[WorkerProfile, datetime.date]] = {}
        self._reminder_at: dict[str, float] = {}
        self._rescue_at: dict[str, float] = {}
        self._report_due = math.inf
        self._has_reached_server = False
        self._failing_since: float | None = None

        adapter.report_at_least_every(agent, _REPORT_SECONDS)
        adapter.follow_tasks_until_they_start(agent)

    def tags(self, last: Iterable[str]) -> list[str]:
        """Renew ours among those of the last status report. The agent asks from a thread of its own."""
        theirs = [tag for tag in last if not tag.startswith((TAG_PREFIX, RESTS_PREFIX, *LEAVING_PREFIXES))]
        leaving = self._router.leaving_tags if self._router else []
        resting = [RESTS_PREFIX + queue for queue in sorted(self.resting)]
        return [*theirs, tag_of(self.profile), *leaving, *resting]

    def report(self, send: Callable[[], Any]) -> Any:
        """Send a status report. If that is held up, so are the other workers', and they seem dead."""
        self._report_due = time.monotonic() + _SLOW_REPORT_SECONDS
        has_arrived = send()
        self._watch_for_outage(has_failed=has_arrived is False)
        self._report_due = math.inf
        return has_arrived

    def allot_gpus(self, gpus_by_queue: Mapping[str, int]) -> None:
        self._gpus_by_queue = gpus_by_queue
        self._set_profile(self._detect_safely())

    def next_task(self, queue: str, with_owner: bool, stock: Callable[[], Any]) -> Any:
        if time.monotonic() >= self._detection_at:
            self._set_profile(self._detect_safely())
        self._remember_in(queue)
        answer = self._routed(queue, with_owner) if self._routes else None
        return stock() if answer is None else answer

    def has_routed(self, task_id: str) -> bool:
        return self._router is not None and self._router.has_taken(task_id)

    def hand_back(self, task: ServerTask) -> str:
        """Put a refused task back. Returns what it waits for, or nothing if it must fail."""
        causes = str(task.runtime.get(FINDINGS)).split()
        if MACHINE in causes:
            # This may be the first sign of a driver that has stopped working. Nothing else counts
            # before the next poll: with dynamic GPUs, we now see only the task's.
            profile = self._detect_safely()
            self._set_profile(profile if profile.broken else self.profile)
        self._detection_at = time.monotonic()
        self._watch_for_outage()
        return self._routing().hand_back(
            task, str(task.runtime[REFUSAL]), is_local=MACHINE in causes, is_deferred=DEFERRED in causes
        )

    def _routed(self, queue: str, with_owner: bool) -> Mapping[str, Any] | None:
        """Answer a poll in the server's place. None where the agent must take the head."""
        try:
            self._watch_for_outage()
            self._rescue(queue)
            answer = self._routing().next_task(queue, with_owner=with_owner)
        except Exception as error:  # noqa: BLE001 (whatever is wrong, the daemon must go on working)
            if self._failing_since is None:
                self._failing_since = time.monotonic()
                say(f"warning: cannot tell which task to take: {described(error)}")
            self._has_reached_server |= isinstance(error, ServerBusy)
            # In an outage, the agent's own call would take whichever task is first when it ends.
            is_outage = self._has_reached_server and isinstance(error, InstallError)
            is_recent = time.monotonic() - self._failing_since < _PATIENCE_SECONDS
            return {} if is_outage or is_recent else None
        self._has_reached_server, self._failing_since = True, None
        return answer

    def _routing(self) -> Router:
        # The agent knows its worker's ID only after it has started.
        if self._router is None:
            tasks, name = tasks_of(self._agent), self._agent.worker_id
            runs_tasks = not adapter.is_glue(self._agent)
            self._router = Router(tasks, name, self.profile, self.settings, say, runs_tasks=runs_tasks)
        return self._router

    def _watch_for_outage(self, *, has_failed: bool = False) -> None:
        is_slow = time.monotonic() > self._report_due
        if self._router and (has_failed or is_slow):
            self._router.roster.note_outage()

    def _rescue(self, queue: str) -> None:
        if time.monotonic() >= self._rescue_at.get(queue, 0):
            self._rescue_at[queue] = time.monotonic() + _RESCUE_SECONDS
            # If the server fails, the poll says so.
            with optional("look for tasks that were left as drafts"), contextlib.suppress(InstallError):
                self._routing().transit.rescue(queue)

    def _remember_in(self, queue: str) -> None:
        """Tell the queue what serves it, once a day."""
        today = datetime.date.today()
        news = (self.profile, today)
        if self._remembered.get(queue) == news or time.monotonic() < self._reminder_at.get(queue, 0):
            return
        self._reminder_at[queue] = time.monotonic() + _REMINDER_SECONDS
        with optional("describe this worker to the server"):
            # Until its first report, which the agent would put off, it seems to lack the plugin.
            self._agent.monitor.send_report()
            queues = Queues(tasks_of(self._agent).client)
            if not self.profile.broken:
                queues.set_metadata(queue, METADATA_PREFIX + id_of(self.profile), remembered(*news))
            if retired := retired_keys(queues.listing(queue, 1).metadata, today):
                queues.delete_metadata(queue, retired)
            self._remembered[queue] = news
            del self._reminder_at[queue]

    def _set_profile(self, profile: WorkerProfile) -> None:
        if profile == self.profile:
            return
        if (profile.broken, profile.worker) != (self.profile.broken, self.profile.worker):
            say(f"this worker is now: {profile.broken or profile.worker}")
        self.profile = profile
        if self._router:
            self._router.become(profile)

    def _detect_safely(self) -> WorkerProfile:
        self._detection_at = time.monotonic() + _BROKEN_SECONDS
        with optional("detect this worker"):
            return self._detect()
        return self.profile

    def _detect(self) -> WorkerProfile:
        profile = self._describe(gpus_by_queue=self._gpus_by_queue.items())
        self._detection_at = time.monotonic() + (_BROKEN_SECONDS if profile.broken else _DETECTION_SECONDS)
        return profile if self._routes else attrs.evolve(profile, leaves_tasks=False)


def _is_supported(agent: Any) -> bool:
    is_supported = tasks_of(agent).client.api_version >= OLDEST_API
    if not is_supported:
        say(f"warning: this daemon takes any task, as routing needs ClearML Server {OLDEST_SERVER} or later")
    return is_supported


def conclude(agent: Any, task_id: str, session: Any, daemon: Daemon | None) -> bool:
    """Pass on or fail a task whose process has ended. False if we have not refused it, or cannot tell."""
    if adapter.is_follower(agent):
        return False
    is_routed = daemon is not None and daemon.has_routed(task_id)
    tasks = tasks_of(agent, session, patience=AGENTS_PATIENCE if is_routed else BRIEF_PATIENCE)
    task = None
    with optional("read why the task has ended"):
        task = tasks.named(task_id)
    if task is None:
        return False
    if REFUSAL not in task.runtime:
        with optional("tidy the task's properties"):
            set_runtime(tasks.client, task, NO_BUILD)
        return False
    # Its owner may have aborted or reset it, which the agent notices only every few seconds.
    if task.state.status != "in_progress" or "stopping" in task.state.message:
        return False
    if daemon is None and TAKEN_BY in task.runtime:
        # With dynamic GPUs and in services mode, this agent runs between the daemon and the task.
        return True

    def log(news: str) -> None:
        with optional("write to the task's log"):
            agent.send_logs(task_id, [f"{prefixed(news)}\n"], session=session)

    with optional("hand the task to another worker"):
        awaited = daemon.hand_back(task) if daemon else ""
        if awaited:
            log(f"{agent.worker_id} has put the task back, and it waits for {awaited}")
            return True

    cause = str(task.runtime[REFUSAL])
    if queues := task.runtime.get(OTHER_QUEUES):
        hint = f"hint: reset the task, and enqueue it where a worker can run it: {queues}"
        log(hint)
        cause = f"{cause}\n{hint}"
    # Before it fails, as a pipeline may then enqueue it again at once.
    with optional("tag the task"):
        client = attrs.evolve(tasks.client, patience=BRIEF_PATIENCE)
        set_runtime(client, task, NO_BUILD)
        set_tags(client, task, [REFUSED_TAG])
    with optional("record the refusal in the task"):
        Transit(tasks.client, say).fail(task, cause)
        return True
    return False
