"""The routing protocol among several daemons, under failed calls, lost answers, outages and kills.

The daemons, their routers and their clients are real. The agent around each, the network and time are
simulated, so that one seed always gives the same run.
"""

import collections
import contextlib
import random
import uuid
from types import SimpleNamespace

import pytest

from agent_torch.fleet import routing
from agent_torch.fleet.judge import Judge
from agent_torch.model.errors import InstallError, NoBuildError
from agent_torch.model.settings import Settings
from agent_torch.plugin import daemon as daemon_module
from agent_torch.plugin.daemon import conclude
from agent_torch.plugin.refusals import record_refusal
from agent_torch.server.client import Client
from tests.support import agent_backend
from tests.support.agent_backend import ApiError, Backend
from tests.support.agent_queue import FLASH, NEW_TORCH, OLD_TORCH, TIMED_MODULES, profile_like
from tests.support.simulation import Network, Scheduler

SETTINGS = Settings(offline=True)
FAULTY_SECONDS, LAST_SECOND = 600, 6000
ENDED = ("completed", "failed")
# A task's pip list, if it is not in its repository, and the workers that run it as it was recorded.
SORTS = [
    (NEW_TORCH, {"t4", "rtx5090", "h100"}),
    (OLD_TORCH, {"t4", "h100"}),
    (FLASH, {"rtx5090", "h100"}),
    ("", {"t4"}),
    ("", {"h100"}),
    ("", set()),
    ("torch==0.4.1", set()),
]


class Agent:
    """One life of a daemon. A ``stock`` one has no plugin, and runs anything."""

    def __init__(self, world, name, like):
        self._world, self.worker_id, self.like = world, name, like
        self.is_killed, self.daemon = False, None
        self._machine_update_interval = 30
        self._session = SimpleNamespace(host="", api_version="2.34", config={}, add_auth_headers=dict)
        self.monitor = SimpleNamespace(send_report=self._report)
        world.scheduler.start(self, self._work)

    def send_logs(self, task_id, lines, session):
        pass

    def _work(self):
        world = self._world
        if self.like != "stock":
            self.daemon = daemon_module.Daemon(self, SETTINGS, lambda **_: profile_like(self.like))
        self._report()
        world.scheduler.start(self, self._monitor)
        while True:
            self._call("queues.get_all", id=[world.queue], only_fields=["id"])
            answer = self.daemon.next_task(world.queue, False, self._pop) if self.daemon else self._pop()
            if answer.get("entry"):
                self._run(answer["entry"]["task"])
            else:
                world.scheduler.sleep(5)

    def _pop(self):
        """No fault strikes it: a task that the stock agent loses is not ours to find."""
        assert self.like == "stock", "a daemon has taken a task blindly"
        answer = self._world.backend.answer("queues.get_next_task", {"queue": self._world.queue})
        self._world.observe("queues.get_next_task", {}, answer)
        return answer

    def _run(self, task):
        world = self._world
        self._call("tasks.started", task=task, force=True, status_message="pulled by agent")
        runtime = self._call("tasks.get_by_id", task=task)["task"]["runtime"]
        world.scheduler.sleep(5)
        pip, best = world.tasks[task]
        if self.like in best or self.like == "stock" or pip == FLASH:
            world.runs[task].append(self.like)
            world.scheduler.sleep(world.draws.uniform(1, 90))
            self._call("tasks.completed", task=task)
            return
        process = SimpleNamespace(agent=self, id=task, runtime=runtime, settings=SETTINGS, asked=[])
        record_refusal(process, NoBuildError("no build"))
        assert conclude(self, task, None, self.daemon), "a refusal was left to the agent"

    def _monitor(self):
        while True:
            self._world.scheduler.sleep(self._machine_update_interval)
            self._report()

    def _report(self):
        tags = self.daemon.tags([]) if self.daemon else []
        report = {"worker": self.worker_id, "queues": [self._world.queue], "tags": tags, "timestamp": 1}

        def send():
            return self._call("workers.status_report", **report)

        return self.daemon.report(send) if self.daemon else send()

    def _call(self, endpoint, **request):
        """As the agent's session does, which repeats any call that fails."""
        pause = 1
        while True:
            with contextlib.suppress(InstallError):
                try:
                    return self._world.network.call(endpoint, request)
                except ApiError as error:
                    assert error.status >= 500, f"{endpoint}: {error}"
            self._world.scheduler.sleep(pause)
            pause = min(2 * pause, 120)


class World:
    """``runs``: on which kinds each task's program ran. ``holders``: who last took each from the queue."""

    def __init__(self, seed):
        self.draws, self.scheduler, self.backend = random.Random(seed), Scheduler(), Backend()
        self.network = Network(self.backend, self.scheduler, self.draws, self.observe)
        self.agents, self.tasks, self.holders = [], {}, {}
        self.runs, self.ends = collections.defaultdict(list), collections.Counter()
        self._statuses = {}

    def start(self, *kinds):
        self.queue = self.backend.answer("queues.create", {"name": "mixed"})["id"]
        for number, like in enumerate(kinds):
            self.agents.append(Agent(self, f"{like}-{number}", like))
        self.scheduler.sleep(10)

    def add(self, pip, best):
        script = {"requirements": {"pip": pip}, "repository": "" if pip else f"file:///{sorted(best)}"}
        task = self.backend.answer("tasks.create", {"name": "test", "type": "training", "script": script})[
            "id"
        ]
        self.tasks[task] = pip, best
        self.backend.answer("tasks.enqueue", {"task": task, "queue": self.queue})
        return task

    def restart(self, agent):
        agent.is_killed = True
        self.agents[self.agents.index(agent)] = Agent(self, agent.worker_id, agent.like)

    def observe(self, endpoint, request, data):
        task = data.get("entry", {}).get("task") or request.get("task")
        if data.get("entry") or data.get("removed") or endpoint == "tasks.started":
            self.holders.setdefault(task, []).append(self.scheduler.program)
        if endpoint == "tasks.dequeue":
            self.holders[task] = []
        if endpoint.startswith("tasks.") and task:
            status = self.status(task)
            self.ends[task] += status in ENDED and status != self._statuses.get(task)
            self._statuses[task] = status

    def status(self, task):
        return self.backend.answer("tasks.get_by_id", {"task": task})["task"]["status"]

    def unfinished(self):
        """A task stays as the stock agent would leave it if the daemon that held it was killed."""
        lost = {task for task, holders in self.holders.items() if any(agent.is_killed for agent in holders)}
        return [task for task in self.tasks if self.status(task) not in ENDED and task not in lost]

    def finish(self, *, on_the_best=True):
        while self.unfinished() and self.scheduler.now < LAST_SECOND:
            self.scheduler.sleep(30)
        assert not [self.status(task) for task in self.unfinished()]
        # A second run would begin by now.
        self.scheduler.sleep(300)

        has_stock = any(agent.like == "stock" for agent in self.agents)
        for task, (_, best) in self.tasks.items():
            assert max(len(self.runs[task]), self.ends[task]) <= 1
            if self.status(task) == "failed" and (on_the_best or not has_stock):
                assert not best
            if on_the_best:
                assert set(self.runs[task]) <= {*best, "stock"}


@pytest.fixture(scope="module")
def judge():
    """One for all daemons, as judging would take most of the time."""
    return Judge(SETTINGS, pytest.fail)


@pytest.fixture
def world(request, monkeypatch, judge):
    world = World(getattr(request, "param", 0))
    for module in {*TIMED_MODULES, daemon_module, agent_backend}:
        monkeypatch.setattr(module, "time", world.scheduler)
    identities = SimpleNamespace(uuid4=lambda: uuid.UUID(int=world.draws.getrandbits(128)))
    monkeypatch.setattr(agent_backend, "uuid", identities)
    monkeypatch.setattr(Client, "_post", lambda _, *call: world.network.post(*call))
    monkeypatch.setattr(routing, "Judge", lambda *_: judge)
    yield world
    for agent in world.agents:
        agent.is_killed = True
    world.scheduler.join()


def outage(draws, agents):
    """Of the whole server, of one endpoint, or of the way to it from one daemon with the plugin."""
    start = draws.uniform(0, FAULTY_SECONDS)
    endpoint = draws.choice(["tasks.started", "tasks.enqueue", "tasks.dequeue", "workers.get_all"])
    cut_off = draws.choice([agent.worker_id for agent in agents if agent.like != "stock"])
    seconds, hits = draws.choice(
        [
            (draws.uniform(30, 900), lambda *_: True),
            (draws.uniform(30, 300), lambda called, _: called == endpoint),
            # Any longer, and the others may take it for dead.
            (draws.uniform(10, 30), lambda _, caller: caller.worker_id == cut_off),
        ]
    )
    return start, start + seconds, hits


RELEASE = [pytest.mark.slow, pytest.mark.release]
SEEDS = [pytest.param(seed, marks=RELEASE if seed >= 9 else ()) for seed in range(40)]


@pytest.mark.parametrize("world", SEEDS, indirect=True)
def test_each_task_ends_once_whatever_fails(world):
    draws, scheduler = world.draws, world.scheduler
    has_kills, has_stock = draws.random() < 0.5, draws.random() < 0.3
    world.start("t4", "rtx5090", "rtx5090", "h100", *["stock"] * has_stock)
    world.network.share = draws.choice([0.02, 0.08, 0.15])
    world.network.outages = [outage(draws, world.agents) for _ in range(3)]
    while scheduler.now < FAULTY_SECONDS:
        for _ in range(draws.choice([0, 1, 1, 3])):
            world.add(*draws.choice(SORTS))
        if has_kills and draws.random() < 0.4:
            world.restart(draws.choice(world.agents))
        scheduler.sleep(draws.uniform(1, 60))
    world.network.share = 0
    # A daemon that starts just after an outage cannot know of it, and runs a degraded task at once.
    world.finish(on_the_best=not has_kills)


@pytest.mark.parametrize("other", ["stock", "h100"])
@pytest.mark.parametrize("seconds", [35, 100, 500])
def test_a_task_that_another_worker_cannot_start_yet_is_not_taken_for_stranded(world, other, seconds):
    world.start("t4")
    now = world.scheduler.now
    world.network.outages = [
        (now, now + 10, lambda endpoint, caller: endpoint == "queues.get_next_task" and caller.like == "t4"),
        (now, now + seconds, lambda endpoint, _: endpoint == "tasks.started"),
    ]
    task = world.add(*SORTS[0])
    call = world.network.call

    def with_a_rival(endpoint, request):
        if endpoint == "queues.get_next_task" and len(world.agents) == 1:
            world.agents.append(Agent(world, other, other))
            world.scheduler.sleep(2)
        return call(endpoint, request)

    world.network.call = with_a_rival
    world.finish()
    assert world.holders[task][0].like == other
    assert len(world.runs[task]) == 1


@pytest.mark.parametrize("seconds", [70, 130, 300, 900])
@pytest.mark.parametrize("sort", [SORTS[1], SORTS[2]], ids=["refused", "degraded"])
def test_after_an_outage_a_task_still_waits_for_the_busy_worker(world, sort, seconds):
    lesser = "rtx5090" if sort[0] == OLD_TORCH else "t4"
    world.start(lesser, "h100")
    now = world.scheduler.now
    world.network.outages = [
        (now, now + seconds, lambda *_: True),
        # It is busy, and its report comes late.
        (now, now + seconds + 300, lambda called, by: by.like == "h100" and called.startswith("queues.")),
        (now, now + seconds + 20, lambda _, by: by.like == "h100"),
    ]
    task = world.add(*sort)
    world.finish()
    assert world.runs[task] == ["h100"]


def test_a_daemon_that_starts_during_a_long_outage_fails_no_task_that_a_late_worker_runs(world):
    world.start("rtx5090", "h100")
    now = world.scheduler.now
    world.network.outages = [
        (now, now + 700, lambda *_: True),
        (now, now + 800, lambda _, by: by.like == "h100"),
    ]
    task = world.add(*SORTS[4])
    world.scheduler.sleep(690)
    world.restart(world.agents[0])
    world.finish()
    assert world.runs[task] == ["h100"]


@pytest.mark.parametrize("survivor", ["itself", "another"])
def test_a_daemon_that_is_stopped_during_a_hand_back_leaves_no_draft(world, survivor):
    world.start("rtx5090", "t4")
    now = world.scheduler.now
    world.network.outages = [
        (now, now + 60, lambda endpoint, caller: endpoint == "tasks.enqueue" or caller.like == "t4")
    ]
    task = world.add(*SORTS[3])
    world.scheduler.sleep(40)
    assert world.status(task) == "created"
    if survivor == "itself":
        world.restart(world.agents[0])
    else:
        world.agents[0].is_killed = True
    world.finish()
    assert world.runs[task] == ["t4"]
