"""The daemon's decisions, with a stand-in for the agent around them."""

import json
import sys
from types import SimpleNamespace

import attrs
import pytest
from pyhocon import ConfigFactory

from agent_torch.fleet import routing, transit
from agent_torch.fleet.live import live_fleet
from agent_torch.fleet.profiles import LEAVES_PREFIX, kind_tagged
from agent_torch.model.errors import DriverError, NoBuildError
from agent_torch.plugin import daemon as daemon_module
from agent_torch.plugin.refusals import conclude, record_refusal
from agent_torch.server import client
from agent_torch.server.queues import Queues
from tests.support.agent_queue import Clock, SharedQueue, kind_of
from tests.support.agent_server import ApiServer, RealServer

STOCK = {"entry": {"task": "the agent's own call"}}


class Worker:
    """A started daemon, and as much of an agent as it uses."""

    def __init__(self, queue, name, **settings):
        self._queue = queue
        block = {"worker": name, "offline": True, **settings}
        config = {"python_binary": sys.executable, "ignore_requested_python_version": True}
        config = json.dumps({"agent": {**config, "package_manager": {"agent_torch": block}}})
        headers = queue.server.client().headers
        self._session = SimpleNamespace(
            host=queue.server.url,
            config=ConfigFactory.parse_string(config),
            add_auth_headers=lambda _: headers(),
        )
        self.worker_id = queue.named(name)
        self.monitor = SimpleNamespace(send_report=lambda: queue.join(name, tags=self.daemon.tags([])))
        self.daemon = daemon_module.start(self, in_containers=False)

    def send_logs(self, task_id, lines, session):
        self._queue.server.consoles[task_id] += lines

    def poll(self):
        return self.daemon.next_task(self._queue.id, False, lambda: STOCK)

    def take_and_refuse(self, task, refusal=None):
        assert self.poll()["entry"]["task"] == task.id
        self._queue.server.call("tasks.started", task=task.id, force=True)
        record_refusal(self, task.id, refusal or NoBuildError("no build"), self.daemon.settings)

    def conclude(self, task):
        return conclude(self, task.id, None, self.daemon.hand_back)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = Clock()
    for module in (daemon_module, routing, transit, client):
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture
def queue(tmp_path):
    with ApiServer(tmp_path, RealServer.from_environ()) as server:
        yield SharedQueue(server)


@pytest.fixture
def rtx(queue):
    queue.join("t4", kind_of("t4"))
    return Worker(queue, "rtx5090")


def break_the_driver(monkeypatch):
    def fail(*_):
        raise DriverError("the driver does not work")

    monkeypatch.setattr(daemon_module, "machine_for", fail)


def test_the_operators_tags_stay_and_ours_are_renewed(rtx):
    tags = rtx.daemon.tags(["agent-torch-canary", LEAVES_PREFIX + "old", *rtx.daemon.tags([])])
    assert len(tags) == 2
    assert (tags[0], kind_tagged(tags)) == ("agent-torch-canary", rtx.daemon.kind)


def test_a_queue_that_could_not_be_told_of_its_worker_is_told_later(queue, clock):
    worker = Worker(queue, "t4")
    with queue.server.failing("queues.add_or_update_metadata") as fault:
        worker.poll()
        tries = len(fault.hits)
        worker.poll()
    assert len(fault.hits) == tries
    clock.sleep(600)
    worker.poll()
    queue.leave("t4")
    fleet = live_fleet(Queues(queue.server.client()))
    (remembered,) = fleet.queues[queue.name]
    assert attrs.evolve(fleet.workers[remembered], note="") == worker.daemon.kind


@pytest.mark.parametrize("settings", [{"mode": "report"}, {"on_refusal": "fail"}])
def test_a_daemon_that_leaves_no_task_polls_as_the_agent_does(queue, settings):
    assert Worker(queue, "rtx5090", **settings).poll() == STOCK


def test_a_misspelt_queue_in_on_refusal_stops_the_daemon_and_a_failing_server_does_not(queue):
    with pytest.raises(SystemExit, match="on_refusal names the queue 'nowhere'"):
        Worker(queue, "t4", on_refusal="queue:nowhere")
    with queue.server.failing("queues.get_all"):
        assert Worker(queue, "t4", on_refusal="queue:nowhere").daemon


def test_while_the_server_fails_no_task_is_taken_blindly_for_two_minutes(queue, rtx, clock, capsys):
    with queue.server.failing("queues.peek_task"):
        assert [rtx.poll(), rtx.poll()] == [{}, {}]
        clock.sleep(121)
        assert rtx.poll() == STOCK
    assert rtx.poll() == {}
    assert capsys.readouterr().out.count("cannot tell which task to take") == 1


@pytest.mark.parametrize(("has_worked", "answer"), [(True, {}), (False, STOCK)])
def test_a_server_that_cannot_be_reached_is_waited_for_only_if_it_once_was(
    rtx, monkeypatch, has_worked, answer
):
    def fail(*_):
        raise client.InstallError("cannot reach the server")

    if has_worked:
        rtx.poll()
    monkeypatch.setattr(client.Client, "_post", fail)
    assert rtx.poll() == answer


def test_a_broken_driver_keeps_its_queue_whatever_on_refusal_says_until_it_is_mended(
    queue, monkeypatch, clock
):
    task = queue.add("torch")
    with monkeypatch.context() as patch:
        break_the_driver(patch)
        worker = Worker(queue, "t4", on_refusal="fail")
        assert worker.poll() == {}
        assert queue.holds(task)
    clock.sleep(61)
    assert worker.poll() == STOCK


def test_a_driver_that_breaks_under_a_daemon_costs_no_task(queue, monkeypatch):
    worker, tasks = Worker(queue, "t4"), [queue.add("torch"), queue.add("torch")]
    worker.take_and_refuse(tasks[0], DriverError("the driver does not work"))
    break_the_driver(monkeypatch)
    assert worker.conclude(tasks[0])
    assert worker.poll() == {}
    assert queue.holds(*tasks)


def test_a_driver_that_fails_only_in_the_task_rules_out_no_twin(queue):
    worker, task = Worker(queue, "t4"), queue.add("torch")
    queue.join("twin", worker.daemon.kind)
    worker.take_and_refuse(task, DriverError("the driver does not work"))
    assert worker.conclude(task)
    assert queue.holds(task)


def test_half_a_minute_of_failures_does_not_fail_a_task_that_another_can_run(queue, rtx):
    task = queue.add_hidden()
    with queue.server.failing("tasks.edit", times=7):
        rtx.take_and_refuse(task)
    with queue.server.failing(times=7):
        assert rtx.conclude(task)
    assert queue.holds(task)
    assert "waits for a worker that can" in task.log


@pytest.mark.parametrize(
    ("endpoint", "message"), [("tasks.stopped", ""), ("tasks.started", "stopping"), ("tasks.dequeue", "")]
)
def test_a_task_that_its_owner_has_ended_is_not_handed_back(queue, rtx, endpoint, message):
    task = queue.add_hidden()
    rtx.take_and_refuse(task)
    queue.server.call(endpoint, task=task.id, status_message=message)
    assert not rtx.conclude(task)
    assert queue.holds()


def test_a_programs_own_failure_is_left_to_the_agent_even_after_an_earlier_refusal(queue):
    worker, task = Worker(queue, "rtx5090"), queue.add_hidden()
    worker.take_and_refuse(task)
    assert worker.conclude(task)
    assert (task.status, task.status_message) == ("failed", "no build")
    assert task.field("tags") == ["agent-torch:refused"]
    queue.server.call("tasks.started", task=task.id, force=True)
    assert not worker.conclude(task)


@pytest.mark.parametrize("padding", [0, 1980])
def test_a_refusal_publishes_no_password_even_where_it_is_cut_short(queue, padding):
    worker, task = Worker(queue, "rtx5090"), queue.add_hidden()
    worker.take_and_refuse(task, NoBuildError(f"{'.' * padding} https://me:hunter2-long@mirror.example/whl"))
    worker.conclude(task)
    assert task.status == "failed"
    assert "hunter" not in json.dumps([call.request for call in queue.server.calls])
