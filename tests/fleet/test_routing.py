"""Routers against the stand-in server, or the one that CLEARML_API_HOST names. No daemon runs."""

import pytest

from agent_torch.fleet import routing, transit
from agent_torch.fleet.profiles import LEAVES_PREFIX
from agent_torch.model.errors import InstallError
from agent_torch.model.settings import Settings
from agent_torch.server import client, queues
from agent_torch.server.queues import Queues
from tests.support.agent_queue import NEW_TORCH, OLD_TORCH, Clock, SharedQueue, kind_of
from tests.support.agent_server import ApiServer, RealServer

BROKEN = kind_of("cpu", broken="the NVIDIA driver does not work")


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = Clock()
    for module in (routing, transit, client):
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture
def server(tmp_path):
    with ApiServer(tmp_path, RealServer.from_environ()) as server:
        yield server


@pytest.fixture
def queue(server):
    return SharedQueue(server)


@pytest.fixture
def rtx(queue):
    """An RTX 5090 beside a busy T4."""
    queue.join("t4", kind_of("t4"))
    return queue.router("rtx5090")


def requests_of(server, action):
    server.calls.clear()
    action()
    return [call.endpoint for call in server.calls]


class TestTaking:
    def test_a_task_is_left_untouched_for_a_worker_that_can_run_it(self, queue, rtx):
        task = queue.add()
        assert [queue.poll(rtx), queue.poll(rtx)] == [None, None]
        assert queue.holds(task)
        assert not task.runtime
        assert queue.news == [f"leaving task {task.id} in its queue, as it cannot run here"]
        assert queue.poll(queue.router("t4")) == task.id

    def test_tasks_behind_it_are_taken_in_order(self, queue, rtx):
        tasks = [queue.add(each) for each in (OLD_TORCH, NEW_TORCH, OLD_TORCH, "six")]
        assert [queue.poll(rtx) for _ in range(3)] == [tasks[1].id, tasks[3].id, None]
        assert queue.holds(tasks[0], tasks[2])

    @pytest.mark.parametrize("other", [kind_of("rtx5090"), BROKEN], ids=["alike", "broken"])
    def test_a_task_that_no_other_can_run_is_taken_to_be_refused(self, queue, other):
        queue.join("other", other)
        task = queue.add()
        assert queue.poll(queue.router("rtx5090")) == task.id

    def test_a_worker_of_another_queue_does_not_count(self, server, queue):
        SharedQueue(server).join("t4", kind_of("t4"))
        task = queue.add()
        assert queue.poll(queue.router("rtx5090")) == task.id

    @pytest.mark.parametrize("tags", [[], ["agent-torch:2:{}"], ["agent-torch:1:garbage"]])
    def test_a_worker_that_is_not_understood_may_run_anything(self, queue, tags):
        queue.join("stranger", tags=tags)
        queue.add()
        assert queue.poll(queue.router("rtx5090")) is None

    def test_another_workers_settings_count(self, queue):
        queue.join("lenient", kind_of("rtx5090", Settings(nearest=True)))
        queue.add()
        assert queue.poll(queue.router("rtx5090")) is None

    def test_the_tasks_own_settings_count_where_the_worker_allows_them(self, queue, rtx):
        task = queue.add(environ={"AGENT_TORCH_NEAREST": "true"})
        assert queue.poll(rtx) is None
        assert queue.poll(queue.router("open", kind_of("rtx5090", takes_task_settings=True))) == task.id

    def test_a_task_is_left_to_a_worker_that_has_its_python(self, queue):
        old = queue.router("old", kind_of("t4", pythons=frozenset({"3.8", "3.11"})))
        new = queue.router("new", kind_of("t4", pythons=frozenset({"3.11"})))
        task = queue.add("torch==1.12.1", binary="python3.8")
        assert [queue.poll(new), queue.poll(old)] == [None, task.id]

    def test_no_task_waits_for_a_worker_that_has_signed_off(self, queue, rtx, clock):
        task = queue.add()
        assert queue.poll(rtx) is None
        queue.leave("t4")
        clock.sleep(routing.WORKERS_SECONDS)
        assert queue.poll(rtx) == task.id

    def test_only_workers_that_have_reported_lately_are_asked_for(self, server, queue, rtx):
        queue.add()
        queue.poll(rtx)
        asked = [call.request for call in server.calls if call.endpoint == "workers.get_all"]
        assert asked == [{"last_seen": queues.LIVE_SECONDS}]

    def test_no_task_is_taken_to_be_refused_just_after_a_worker_has_come(self, queue):
        rtx, first = queue.router("rtx5090"), queue.add()
        assert queue.poll(rtx) == first.id
        queue.join("t4", kind_of("t4"))
        queue.add()
        assert queue.poll(rtx) is None

    def test_two_workers_do_not_leave_a_task_to_each_other_for_ever(self, queue, rtx, clock):
        """Their mirrors may differ, so that each is wrong about the other."""
        task = queue.add()
        assert (queue.poll(rtx), rtx.left_waiting) == (None, [])
        clock.sleep(routing.GRACE_SECONDS + 1)
        assert rtx.left_waiting == [task.id]
        queue.join("t4", kind_of("t4"), [LEAVES_PREFIX + task.id])
        assert (queue.poll(rtx), rtx.left_waiting) == (task.id, [])

    def test_a_list_that_cannot_be_read_is_taken_by_the_first_worker(self, queue, rtx):
        task = queue.add("torch==2.6.0\ntorch===>")
        assert queue.poll(rtx) == task.id

    def test_a_bug_in_judging_is_reported_and_stops_no_poll(self, queue, rtx, monkeypatch):
        monkeypatch.setattr(routing, "answer_for", lambda *_: 1 / 0)
        task = queue.add()
        assert queue.poll(rtx) == task.id
        assert "ZeroDivisionError" in queue.news[0]

    def test_a_broken_driver_leaves_torch_tasks_even_where_it_is_alone(self, queue):
        first, second = queue.add(NEW_TORCH), queue.add("six")
        broken = queue.router("broken", BROKEN)
        assert [queue.poll(broken), queue.poll(broken)] == [second.id, None]
        broken.become(kind_of("t4"))
        assert queue.poll(broken) == first.id

    @pytest.mark.parametrize(("step", "ahead"), [("pop", 0), ("take", 1)])
    def test_the_loser_of_a_race_gets_the_next_task_in_the_same_poll(
        self, server, queue, rtx, monkeypatch, step, ahead
    ):
        waiting = [queue.add() for _ in range(ahead)]
        contested, following = queue.add(NEW_TORCH), queue.add(NEW_TORCH)
        original = getattr(Queues, step)

        def too_late(self, queue_id, task, **options):
            if task == contested.id:
                server.call("queues.remove_task", queue=queue_id, task=task)
            return original(self, queue_id, task, **options)

        monkeypatch.setattr(Queues, step, too_late)
        assert queue.poll(rtx) == following.id
        assert queue.holds(*waiting)

    def test_the_owner_is_named_for_a_daemon_that_runs_tasks_as_their_owners(self, queue, rtx):
        for requirements in (NEW_TORCH, OLD_TORCH, NEW_TORCH):
            queue.add(requirements)
        head, behind = (rtx.next_task(queue.id, with_owner=True)["task_info"] for _ in range(2))
        assert head == behind
        assert all(isinstance(head[key], str) for key in ("user", "company"))


class TestRequests:
    def test_an_empty_queue_takes_one_request_and_a_runnable_head_three(self, server, queue, rtx):
        assert requests_of(server, lambda: queue.poll(rtx)) == ["queues.peek_task"]
        queue.add(NEW_TORCH)
        assert len(requests_of(server, lambda: queue.poll(rtx))) == 3

    def test_a_long_queue_is_searched_to_its_end_with_at_most_six_a_poll(
        self, server, queue, rtx, monkeypatch, clock
    ):
        """Even where the search outlasts the verdicts, and every list is another."""
        monkeypatch.setattr(routing, "PAGE_SIZE", 4)
        for number in range(20):
            queue.join(f"worker{number}", kind_of("t4"))
            queue.add(f"{OLD_TORCH}\nsix==1.{number}")
        last, taken = queue.add(NEW_TORCH), []
        for _ in range(6):
            clock.sleep(routing.VERDICT_SECONDS + 1)
            assert len(requests_of(server, lambda: taken.append(queue.poll(rtx)))) <= 6
        assert taken == [None] * 5 + [last.id]

    def test_tasks_that_were_passed_over_are_not_read_again(self, server, queue, rtx):
        for _ in range(3):
            queue.add()
        queue.poll(rtx)
        again = requests_of(server, lambda: queue.poll(rtx))
        assert again == ["queues.peek_task", "tasks.get_all", "queues.get_by_id"]

    def test_a_long_queue_with_nothing_to_take_is_listed_less_often(
        self, server, queue, rtx, monkeypatch, clock
    ):
        monkeypatch.setattr(routing, "_ENTRIES_A_SECOND", 1)
        for _ in range(3):
            queue.add()
        queue.poll(rtx)
        task = queue.add(NEW_TORCH)
        assert "queues.get_by_id" not in requests_of(server, lambda: queue.poll(rtx))
        clock.sleep(3)
        assert queue.poll(rtx) == task.id


class TestHandingBack:
    def test_a_sweep_keeps_its_order_and_no_trial_is_taken_twice_by_one_kind(self, queue, rtx):
        trials, last = [queue.add_hidden() for _ in range(3)], queue.add()
        for trial in trials:
            assert queue.poll(rtx) == trial.id
            assert queue.refuse(rtx, trial)
            assert queue.holds(*trials, last)
        assert queue.poll(rtx) is None
        assert queue.poll(queue.router("twin", kind_of("rtx5090"))) is None
        assert queue.poll(queue.router("t4")) == trials[0].id

    def test_it_is_never_aborted_on_the_way_which_would_end_its_pipeline(self, server, queue, rtx):
        task = queue.add_hidden()
        queue.poll(rtx)
        assert "tasks.stopped" not in requests_of(server, lambda: queue.refuse(rtx, task))
        server.call("tasks.dequeue", task=task.id)
        assert task.status == "created"

    def test_the_last_kind_to_refuse_a_task_keeps_it(self, queue, rtx):
        task, t4 = queue.add_hidden(), queue.router("t4")
        assert (queue.poll(rtx), queue.refuse(rtx, task)) == (task.id, True)
        assert (queue.poll(t4), queue.refuse(t4, task)) == (task.id, False)
        assert task.status == "in_progress"

    def test_a_fault_of_one_machine_leaves_the_task_to_its_twin(self, queue):
        sick, twin = queue.router("sick", kind_of("t4")), queue.router("twin", kind_of("t4"))
        task = queue.add()
        assert (queue.poll(sick), queue.refuse(sick, task, is_local=True)) == (task.id, True)
        assert queue.poll(sick) is None
        assert (queue.poll(twin), queue.refuse(twin, task, is_local=True)) == (task.id, False)

    def test_workers_that_keep_coming_do_not_pass_a_task_round_for_ever(self, queue):
        queue.join("stock")
        task, outcomes = queue.add("six"), []
        for number in range(routing.MAX_HAND_BACKS + 1):
            router = queue.router(f"new{number}", kind_of("t4"))
            assert queue.poll(router) == task.id
            outcomes.append(queue.refuse(router, task, is_local=True))
        assert outcomes == [True] * routing.MAX_HAND_BACKS + [False]

    def test_on_refusal_fail_hands_nothing_back(self, queue):
        queue.join("t4", kind_of("t4"))
        rtx, task = queue.router("rtx5090", on_refusal="fail"), queue.add_hidden()
        assert (queue.poll(rtx), queue.refuse(rtx, task)) == (task.id, False)

    def test_on_refusal_moves_a_task_once_to_the_end_of_the_named_queue(self, server, queue):
        other = SharedQueue(server)
        here = queue.router("rtx5090", on_refusal=f"queue:{other.name}")
        there = other.router("h100", on_refusal=f"queue:{queue.name}")
        earlier, task = other.add(), queue.add_hidden()
        assert (queue.poll(here), queue.refuse(here, task)) == (task.id, True)
        assert other.holds(earlier, task)
        assert [other.poll(there), other.poll(there)] == [earlier.id, task.id]
        assert not other.refuse(there, task)

    @pytest.mark.parametrize("on_refusal", ["auto", "fail", "queue:elsewhere"])
    def test_a_driver_that_has_just_broken_loses_no_task(self, queue, on_refusal):
        router, task = queue.router("t4", on_refusal=on_refusal), queue.add()
        queue.poll(router)
        router.become(BROKEN)
        assert queue.refuse(router, task, is_local=True)
        assert queue.poll(router) is None
        router.become(kind_of("t4"))
        assert queue.poll(router) == task.id


class TestFailingServer:
    @pytest.mark.parametrize("ahead", [0, 1])
    def test_a_task_whose_taking_was_not_answered_is_put_back_in_its_place(
        self, server, queue, rtx, clock, ahead
    ):
        waiting = [queue.add() for _ in range(ahead)]
        task, following = queue.add(NEW_TORCH), queue.add(NEW_TORCH)
        endpoint = "queues.remove_task" if ahead else "queues.get_next_task"
        with server.failing(endpoint, late=True), pytest.raises(InstallError):
            queue.poll(rtx)
        assert queue.poll(rtx) is None
        assert queue.holds(*waiting, following)
        clock.sleep(transit.STRANDED_SECONDS)
        assert rtx.transit.settle()
        assert queue.holds(*waiting, task, following)

    def test_a_call_that_was_not_carried_out_costs_one_poll(self, server, queue, rtx):
        task = queue.add(NEW_TORCH)
        with server.failing("queues.get_next_task"), pytest.raises(InstallError):
            queue.poll(rtx)
        assert queue.poll(rtx) == task.id

    def test_a_task_that_another_worker_is_just_taking_is_not_put_back(self, server, queue, rtx, clock):
        task = queue.add(NEW_TORCH)
        with server.failing("queues.get_next_task"), pytest.raises(InstallError):
            queue.poll(rtx)
        clock.sleep(10 * transit.STRANDED_SECONDS)
        server.call("queues.get_next_task", queue=queue.id)
        assert queue.poll(rtx) is None
        server.call("tasks.started", task=task.id, force=True)
        clock.sleep(transit.STRANDED_SECONDS)
        assert rtx.transit.settle()
        assert queue.holds()

    @pytest.mark.parametrize("late", [False, True])
    @pytest.mark.parametrize(
        "endpoint",
        ["workers.get_all", "tasks.edit", "tasks.dequeue", "tasks.enqueue", "queues.move_task_to_front"],
    )
    def test_a_hand_back_outlasts_a_failure_of_any_of_its_calls(self, server, queue, rtx, endpoint, late):
        task, following = queue.add_hidden(), queue.add()
        queue.poll(rtx)
        with server.failing(endpoint, times=1, late=late) as fault:
            assert queue.refuse(rtx, task)
        assert fault.hits
        assert queue.poll(rtx) is None
        assert queue.holds(task, following)

    @pytest.mark.parametrize("steps", [[], ["tasks.started"], ["tasks.started", "tasks.failed"]])
    def test_a_task_that_was_taken_after_an_unanswered_hand_back_is_not_enqueued_again(
        self, server, queue, rtx, steps
    ):
        task = queue.add_hidden()
        queue.poll(rtx)
        with server.failing("tasks.enqueue", late=True) as fault:
            assert queue.refuse(rtx, task)
            server.call("queues.get_next_task", queue=queue.id)
            for step in steps:
                server.call(step, task=task.id)
            assert queue.poll(rtx) is None
        assert len(fault.hits) == 1
        assert queue.holds()

    def test_a_queue_that_is_deleted_meanwhile_holds_up_no_other(self, server, queue):
        other = SharedQueue(server)
        rtx, task = queue.router("rtx5090", on_refusal=f"queue:{other.name}"), queue.add_hidden()
        queue.poll(rtx)
        with server.failing("tasks.enqueue"):
            queue.refuse(rtx, task)
        server.call("queues.delete", queue=other.id)
        assert rtx.transit.settle()
        assert f"cannot put task {task.id} back" in queue.news[-1]

    @pytest.mark.parametrize("late", [False, True])
    def test_enqueueing_is_repeated_only_if_it_was_not_carried_out(self, server, queue, late):
        task = server.add_task()
        with server.failing("tasks.enqueue", times=1, late=late):
            assert Queues(server.client()).put(queue.id, task.id)
        assert queue.holds(task)
        assert [call.endpoint for call in server.calls].count("tasks.enqueue") == 2 - late
