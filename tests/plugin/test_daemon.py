"""The daemon's decisions, with a stand-in for the agent around them."""

import contextlib
import datetime
import json
from types import SimpleNamespace

import attrs
import pytest
from packaging.version import Version
from pyhocon import ConfigFactory

from agent_torch.fleet import rivals
from agent_torch.fleet.members import live_fleet
from agent_torch.fleet.profiles import PackageManager, profile_in_tags, remembered
from agent_torch.model.errors import DriverError, NoBuildError
from agent_torch.model.findings import Code
from agent_torch.model.settings import Settings
from agent_torch.model.versions import backend_named
from agent_torch.model.wheel import Installed
from agent_torch.plan.pipeline import predict
from agent_torch.plugin import daemon as daemon_module
from agent_torch.plugin import daemon_start
from agent_torch.plugin.daemon import conclude
from agent_torch.plugin.log import TaskError
from agent_torch.plugin.outcome import publish_build
from agent_torch.plugin.refusals import Deferral, record_refusal, yield_to_a_better_worker
from agent_torch.record.requirements_txt import read_requirements_txt
from agent_torch.server import client
from agent_torch.server.queues import Queues
from tests.support.agent_queue import FLASH, OLD_TORCH, TIMED_MODULES, Clock, SharedQueue, profile_like
from tests.support.agent_server import ApiServer, RealServer

# What differs while the driver is broken.
DRIVER = {}
STOCK = {"entry": {"task": "the agent's own call"}}


def leave_to_a_better_worker(process, plan=None):
    """Raise the error itself, and not its wrapper for the agent."""
    try:
        yield_to_a_better_worker(process, plan)
    except TaskError as failure:
        raise failure.error from None


class Worker:
    """A started daemon, and as much of an agent as it uses."""

    def __init__(self, queue, name, api_version="2.34", **settings):
        self._queue = queue
        block = {"worker": name, "offline": True, **settings}
        headers = queue.server.client().headers
        self._session = SimpleNamespace(
            host=queue.server.url,
            api_version=api_version,
            config=ConfigFactory.parse_string(
                json.dumps({"agent": {"package_manager": {"agent_torch": block}}})
            ),
            add_auth_headers=lambda _: headers(),
        )
        self.worker_id, self._machine_update_interval = queue.named(name), 300
        self.monitor = SimpleNamespace(send_report=lambda: queue.join(name, tags=self.daemon.tags([])))
        self.daemon = daemon_start.start(self, in_containers=False)

    def send_logs(self, task_id, lines, session):
        self._queue.server.consoles[task_id] += lines

    def poll(self):
        return self.daemon.next_task(self._queue.id, False, lambda: STOCK)

    def take(self, task):
        """What the task's process knows."""
        assert self.poll()["entry"]["task"] == task.id
        daemon = self.daemon
        known = {"settings": daemon.settings, "machine": daemon.profile.worker, "findings": [], "asked": []}
        return SimpleNamespace(agent=self, id=task.id, runtime=task.runtime, given_torch=None, **known)

    def take_and_refuse(self, task, refusal=None):
        record_refusal(self.take(task), refusal or NoBuildError("no build"))

    def build(self, task, requirements):
        """Take a task, and find this list in its repository. False if the process ends with a refusal."""
        process = self.take(task)
        try:
            plan = predict(read_requirements_txt(requirements, "a list"), process.machine, process.settings)
            leave_to_a_better_worker(process, plan)
        except (NoBuildError, Deferral) as refusal:
            record_refusal(process, refusal)
            assert self.conclude(task)
            return False
        return True

    def conclude(self, task):
        return conclude(self, task.id, None, self.daemon)


@pytest.fixture(autouse=True)
def described(monkeypatch):
    """Detection needs a real agent."""
    monkeypatch.setattr(
        daemon_start,
        "own_profile",
        lambda _, settings, **__: profile_like(settings.worker, settings, **DRIVER),
    )


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = Clock()
    for module in (daemon_module, *TIMED_MODULES):
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture
def queue(tmp_path):
    with ApiServer(tmp_path, RealServer.from_environ()) as server:
        yield SharedQueue(server)


@pytest.fixture
def rtx(queue):
    queue.join("t4", profile_like("t4"))
    return Worker(queue, "rtx5090")


def break_the_driver(monkeypatch):
    monkeypatch.setitem(DRIVER, "broken", "the driver does not work")
    monkeypatch.setitem(DRIVER, "leaves_tasks", True)


def test_the_operators_tags_stay_and_ours_are_renewed(rtx):
    tags = rtx.daemon.tags(["agent-torch-canary", "agent-torch-leaves:old", *rtx.daemon.tags([])])
    assert len(tags) == 2
    assert (tags[0], profile_in_tags(tags)) == ("agent-torch-canary", rtx.daemon.profile)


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
    assert attrs.evolve(fleet.workers[remembered], is_remembered=False) == worker.daemon.profile


def test_a_queue_forgets_the_kinds_that_have_long_gone_and_nothing_else(queue):
    queues, day = Queues(queue.server.client()), datetime.date.today() - datetime.timedelta(days=40)
    for key, value in {
        "agent_torch_old": remembered(profile_like("v100"), day),
        "owner": "2001 a team",
    }.items():
        queues.set_metadata(queue.id, key, value)
    Worker(queue, "t4").poll()
    metadata = queues.named(queue.name).metadata
    assert (len(metadata), metadata["owner"], "agent_torch_old" in metadata) == (2, "2001 a team", False)


def test_in_report_mode_a_daemon_polls_as_the_agent_does(queue):
    assert Worker(queue, "rtx5090", mode="report").poll() == STOCK


def test_on_too_old_a_server_a_daemon_says_so_and_promises_nothing(queue, capsys):
    worker = Worker(queue, "rtx5090", api_version="2.26")
    assert (worker.poll(), worker.daemon.profile.leaves_tasks) == (STOCK, False)
    assert "routing needs ClearML Server 1.13 or later" in capsys.readouterr().out


def test_a_daemon_reports_often_enough_to_count_as_live(rtx):
    assert rtx._machine_update_interval == 60


def test_a_worker_in_its_downtime_is_waited_for_only_by_tasks_that_nothing_else_runs(queue):
    h100 = Worker(queue, "h100")
    h100.daemon.resting = frozenset({queue.id})
    h100.poll()
    refused, degraded = queue.add(OLD_TORCH), queue.add("torch==2.6.0+cpu")
    assert Worker(queue, "rtx5090").poll()["entry"]["task"] == degraded.id
    assert queue.holds(refused)


def test_a_misspelt_queue_in_on_refusal_stops_the_daemon_and_a_failing_server_does_not(queue):
    with pytest.raises(SystemExit, match="on_refusal names the queue 'nowhere'"):
        Worker(queue, "t4", on_refusal="queue:nowhere")
    with queue.server.failing("queues.get_all"):
        assert Worker(queue, "t4", on_refusal="queue:nowhere").daemon


def test_while_the_server_fails_no_task_is_taken_blindly(queue, rtx, clock, capsys):
    with queue.server.failing("queues.get_by_id"):
        assert [rtx.poll(), rtx.poll()] == [{}, {}]
        clock.sleep(3600)
        assert rtx.poll() == {}
    assert capsys.readouterr().out.count("cannot tell which task to take") == 1


def test_a_server_that_refuses_our_calls_is_left_to_the_agent_after_two_minutes(rtx, monkeypatch, clock):
    rtx.poll()
    monkeypatch.setattr(client.Client, "_post", lambda *_: (403, None))
    assert rtx.poll() == {}
    clock.sleep(121)
    assert rtx.poll() == STOCK


def test_no_task_is_failed_or_degraded_just_after_a_report_was_held_up(queue, clock):
    worker = Worker(queue, "t4")
    worker.poll()
    task = queue.add(FLASH)
    worker.daemon.report(lambda: clock.sleep(60))
    assert worker.poll() == {}
    clock.sleep(rivals.RECOVERY_SECONDS)
    assert worker.poll()["entry"]["task"] == task.id


@pytest.mark.parametrize(("has_worked", "answer"), [(True, {}), (False, STOCK)])
def test_a_server_that_cannot_be_reached_is_long_waited_for_only_if_it_once_was(
    rtx, monkeypatch, clock, has_worked, answer
):
    def fail(*_):
        raise client.InstallError("cannot reach the server")

    if has_worked:
        rtx.poll()
    monkeypatch.setattr(client.Client, "_post", fail)
    assert rtx.poll() == {}
    clock.sleep(121)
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
    assert worker.poll()["entry"]["task"] == task.id


def test_a_driver_that_breaks_under_a_daemon_costs_no_task(queue, monkeypatch):
    worker, tasks = Worker(queue, "t4"), [queue.add("torch"), queue.add("torch")]
    worker.take_and_refuse(tasks[0], DriverError("the driver does not work"))
    break_the_driver(monkeypatch)
    assert worker.conclude(tasks[0])
    assert worker.poll() == {}
    assert queue.holds(*tasks)


def test_a_driver_that_fails_only_in_the_task_rules_out_no_twin(queue):
    worker, task = Worker(queue, "t4"), queue.add("torch")
    queue.join("twin", worker.daemon.profile)
    worker.take_and_refuse(task, DriverError("the driver does not work"))
    assert worker.conclude(task)
    assert queue.holds(task)


def test_minutes_of_failures_do_not_fail_a_task_that_another_can_run(queue, rtx):
    task = queue.add_hidden()
    with queue.server.failing("tasks.edit_runtime", times=20):
        rtx.take_and_refuse(task)
    with queue.server.failing(times=20):
        assert rtx.conclude(task)
    assert queue.holds(task)
    assert "has put the task back, and it waits for a worker with" in task.log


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


class TestOnceTheListIsKnown:
    def test_a_degraded_task_goes_to_the_better_worker_and_is_not_taken_again(self, queue):
        h100, t4, task = Worker(queue, "h100"), Worker(queue, "t4"), queue.add_hidden()
        h100.monitor.send_report()
        assert not t4.build(task, FLASH)
        assert queue.holds(task)
        assert task.status_message.startswith(f"waits for a worker with {h100.daemon.profile.worker}; ")
        assert "flash-attn" in task.status_message
        assert "reset" not in task.status_message + task.log
        assert t4.poll() == {}
        assert h100.build(task, FLASH)

    def test_if_that_worker_goes_it_runs_degraded(self, queue, clock):
        queue.join("h100", profile_like("h100"))
        t4, task = Worker(queue, "t4"), queue.add_hidden()
        assert not t4.build(task, FLASH)
        queue.leave("h100")
        clock.sleep(rivals.WORKERS_SECONDS)
        assert t4.build(task, FLASH)

    @pytest.mark.parametrize("other", ["v100", "t4"])
    def test_it_runs_at_once_where_no_worker_is_better(self, queue, other):
        queue.join("other", profile_like(other))
        queue.remember(profile_like("h100"))
        assert Worker(queue, "t4").build(queue.add_hidden(), FLASH)

    def test_what_was_weighed_with_the_list_is_not_weighed_again_without_it(self, queue):
        queue.join("v100", profile_like("v100"))
        process = Worker(queue, "t4").take(queue.add_hidden())
        plan = predict(read_requirements_txt(FLASH, "a list"), process.machine, process.settings)
        leave_to_a_better_worker(process, plan)
        process.findings += plan.findings
        leave_to_a_better_worker(process)

    def test_with_on_refusal_fail_it_waits_for_nobody(self, queue):
        queue.join("h100", profile_like("h100"))
        assert Worker(queue, "t4", on_refusal="fail").build(queue.add_hidden(), FLASH)

    def test_a_finding_without_a_list_counts(self, queue):
        queue.join("h100", profile_like("h100"))
        process = Worker(queue, "t4").take(queue.add_hidden())
        leave_to_a_better_worker(process)
        process.findings.append(Code.PYTHON_MOVED.warning("it runs on 3.11"))
        with pytest.raises(Deferral, match="it runs on 3"):
            leave_to_a_better_worker(process)

    @pytest.mark.parametrize(("other", "is_better"), [("t4", True), ("b200", False)])
    def test_a_worker_that_installs_nothing_is_judged_by_the_given_torch(self, queue, other, is_better):
        queue.join("other", profile_like(other, installer=PackageManager.NONE))
        process = Worker(queue, "rtx5090").take(queue.add("plain"))
        process.findings.append(Code.IDLE_ACCELERATOR.warning("it has no kernels"))
        torch = Installed(name="torch", version=Version("2.6.0+cu124"), backend=backend_named("cu124"))
        process.given_torch = torch
        with pytest.raises(Deferral) if is_better else contextlib.nullcontext():
            leave_to_a_better_worker(process)

    def test_what_no_worker_can_run_fails_at_once(self, queue):
        queue.join("h100", profile_like("h100"))
        queue.remember(profile_like("a100"))
        task = queue.add_hidden()
        assert not Worker(queue, "t4").build(task, "torch==0.4.1")
        assert task.status == "failed"

    def test_a_task_waits_for_a_remembered_kind_that_is_found_to_run_it(self, queue):
        queue.remember(profile_like("t4"))
        rtx, task = Worker(queue, "rtx5090"), queue.add_hidden()
        assert not rtx.build(task, OLD_TORCH)
        assert rtx.poll() == {}
        assert queue.holds(task)

    @pytest.mark.parametrize("is_declared", [False, True])
    def test_a_refused_project_is_not_told_to_edit_a_list_that_it_overrules(self, is_declared):
        document = attrs.evolve(read_requirements_txt(OLD_TORCH, "a file"), is_declared=is_declared)
        with pytest.raises(NoBuildError) as refusal:
            predict(document, profile_like("rtx5090").worker, Settings(offline=True, for_web_ui=True))
        assert ("Installed Packages" in str(refusal.value)) != is_declared
        assert ("renew any lock" in str(refusal.value)) == is_declared

    def test_the_queues_that_are_suggested_are_live_and_the_best_first(self, queue):
        names = {}
        for like in ("cpu", "v100", "h100", "a100", "b200"):
            other = SharedQueue(queue.server)
            names[like] = other.name
            other.remember(profile_like(like))
            if like != "a100":
                other.join(like, profile_like(like))
        task = queue.add_hidden()
        assert not Worker(queue, "rtx5090").build(task, f"{OLD_TORCH}\nflash-attn==2.7.4.post1")
        hint = f"enqueue it where a worker can run it: {names['h100']}, {names['v100']} (degraded)"
        assert task.status_message.endswith(hint)
        assert hint in task.log


class TestWhatARunShows:
    @pytest.mark.parametrize("api_version", ["2.33", "2.34"])
    def test_the_tag_follows_the_findings(self, queue, api_version):
        worker = Worker(queue, "t4", api_version)
        task = queue.add(tags=["mine", "agent-torch:refused"], runtime={"theirs": "kept"})
        worker.take(task)
        publish_build(worker, task.id, "apply", ["package-dropped"], is_degraded=True)
        assert sorted(task.field("tags")) == ["agent-torch:degraded", "mine"]
        publish_build(worker, task.id, "apply", ["line-mended"])
        assert task.field("tags") == ["mine"]
        assert task.runtime["theirs"] == "kept"
        assert "agent_torch_taken_by" not in task.runtime
        writes = {call.endpoint for call in queue.server.calls if call.endpoint.startswith("tasks.edit")}
        assert writes == {"tasks.edit_runtime" if api_version == "2.34" else "tasks.edit"}

    def test_of_several_nodes_only_the_first_writes(self, queue):
        worker, task = Worker(queue, "t4"), queue.add()
        worker._get_node_rank = lambda: 1
        publish_build(worker, task.id, "apply", ["package-dropped"])
        assert not task.runtime


@pytest.mark.parametrize("padding", [0, 1980])
def test_a_refusal_publishes_no_password_even_where_it_is_cut_short(queue, padding):
    worker, task = Worker(queue, "rtx5090"), queue.add_hidden()
    worker.take_and_refuse(task, NoBuildError(f"{'.' * padding} https://me:hunter2-long@mirror.example/whl"))
    worker.conclude(task)
    assert task.status == "failed"
    assert "hunter" not in json.dumps([call.request for call in queue.server.calls])
