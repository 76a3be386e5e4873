"""Routers against the stand-in server, or the one that CLEARML_API_HOST names. No daemon runs."""

import attrs
import pytest

from agent_torch.fleet import marks, rivals, routing, scan, transit
from agent_torch.model.errors import InstallError
from agent_torch.model.python_choice import Pythons
from agent_torch.model.settings import Settings
from agent_torch.server import queues
from agent_torch.server.queues import Queues
from agent_torch.server.tasks import Tasks
from tests.support import agent_backend
from tests.support.agent_queue import (
    FLASH,
    NEW_TORCH,
    OLD_TORCH,
    TIMED_MODULES,
    Clock,
    SharedQueue,
    profile_like,
)
from tests.support.agent_server import ApiServer, RealServer

BROKEN = profile_like("cpu", broken="the NVIDIA driver does not work")


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = Clock()
    for module in TIMED_MODULES:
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
    queue.join("t4", profile_like("t4"))
    return queue.router("rtx5090")


def requests_of(server, action):
    server.calls.clear()
    action()
    return [call.endpoint for call in server.calls]


def needing(**needs):
    rows = [{"section": "properties", "name": f"agent_torch_{key}", "value": needs[key]} for key in needs]
    return {"properties": {row["name"]: row for row in rows}}


class TestTaking:
    def test_a_task_is_left_untouched_for_a_worker_that_can_run_it(self, queue, rtx):
        task = queue.add()
        assert [queue.poll(rtx), queue.poll(rtx)] == [None, None]
        assert queue.holds(task)
        assert not task.runtime
        (news,) = queue.news
        assert news.startswith(f"leaving task {task.id} in its queue, where it waits for a worker with ")
        assert queue.poll(queue.router("t4")) == task.id

    def test_tasks_behind_it_are_taken_in_order(self, queue, rtx):
        tasks = [queue.add(each) for each in (OLD_TORCH, NEW_TORCH, OLD_TORCH, "six")]
        assert [queue.poll(rtx) for _ in range(3)] == [tasks[1].id, tasks[3].id, None]
        assert queue.holds(tasks[0], tasks[2])

    @pytest.mark.parametrize("other", [profile_like("rtx5090"), BROKEN], ids=["alike", "broken"])
    def test_a_task_that_no_other_can_run_is_taken_to_be_refused(self, queue, other):
        queue.join("other", other)
        task = queue.add()
        assert queue.poll(queue.router("rtx5090")) == task.id

    def test_a_worker_of_another_queue_does_not_count(self, server, queue):
        SharedQueue(server).join("t4", profile_like("t4"))
        task = queue.add()
        assert queue.poll(queue.router("rtx5090")) == task.id

    @pytest.mark.parametrize("tags", [[], ["agent-torch:2:{}"], ["agent-torch:1:garbage"]])
    def test_a_worker_that_is_not_understood_may_run_anything(self, queue, tags):
        queue.join("stranger", tags=tags)
        queue.add()
        assert queue.poll(queue.router("rtx5090")) is None

    def test_another_workers_settings_count(self, queue):
        queue.join("lenient", profile_like("rtx5090", Settings(nearest=True)))
        queue.add()
        assert queue.poll(queue.router("rtx5090")) is None

    def test_the_tasks_own_settings_count_where_the_worker_allows_them(self, queue):
        closed, task = queue.router("rtx5090"), queue.add(environ={"AGENT_TORCH_NEAREST": "true"})
        allowing = queue.router("open", profile_like("rtx5090", takes_task_settings=True))
        assert [queue.poll(closed), queue.poll(allowing)] == [None, task.id]

    def test_a_task_is_left_to_a_worker_that_has_its_python(self, queue):
        old = queue.router("old", profile_like("t4", pythons=Pythons(installed=("3.8", "3.11"))))
        new = queue.router("new", profile_like("t4", pythons=Pythons(installed=("3.11",))))
        task = queue.add("torch==1.12.1", binary="python3.8")
        assert [queue.poll(new), queue.poll(old)] == [None, task.id]

    def test_no_task_waits_for_a_worker_that_has_signed_off(self, queue, rtx, clock):
        task = queue.add()
        assert queue.poll(rtx) is None
        queue.leave("t4")
        clock.sleep(rivals.WORKERS_SECONDS)
        assert queue.poll(rtx) == task.id

    def test_a_worker_whose_report_is_overdue_holds_up_only_the_tasks_that_would_fail(
        self, server, queue, clock, monkeypatch
    ):
        if server.real:
            pytest.skip("the server's clock is its own")
        monkeypatch.setattr(agent_backend, "time", clock)
        queue.join("t4", profile_like("t4"))
        clock.sleep(queues.LIVE_SECONDS + 2)
        rtx, refused, degraded = queue.router("rtx5090"), queue.add(), queue.add(f"{OLD_TORCH}+cpu")
        assert [queue.poll(rtx), queue.poll(rtx)] == [degraded.id, None]
        clock.sleep(queues.LISTED_SECONDS)
        assert queue.poll(rtx) == refused.id

    def test_no_task_is_taken_to_be_refused_just_after_a_worker_has_come(self, queue):
        rtx, first = queue.router("rtx5090"), queue.add()
        assert queue.poll(rtx) == first.id
        queue.join("t4", profile_like("t4"))
        queue.add()
        assert queue.poll(rtx) is None

    @pytest.mark.parametrize(("name", "requirements"), [("rtx5090", OLD_TORCH), ("t4", FLASH)])
    def test_two_workers_do_not_leave_a_task_to_each_other_for_ever(self, queue, clock, name, requirements):
        """Their mirrors may differ, so that each is wrong about the other."""
        queue.join("h100", profile_like("h100"))
        router, task = queue.router(name), queue.add(requirements)
        assert (queue.poll(router), router.leaving_tags) == (None, [])
        clock.sleep(routing.GRACE_SECONDS + 1)
        (tag,) = router.leaving_tags
        assert task.id not in tag, "the server would keep a key for each task"
        queue.join("h100", profile_like("h100"), [tag])
        assert (queue.poll(router), router.leaving_tags) == (task.id, [])

    def test_a_workers_word_does_not_hold_for_a_task_that_was_corrected(self, server, queue, rtx, clock):
        queue.join("h100", profile_like("h100"))
        t4, task = queue.router("t4"), queue.add(FLASH)
        assert queue.poll(t4) is None
        clock.sleep(routing.GRACE_SECONDS + 1)
        queue.join("t4", t4.profile, [tag.replace("degrades", "leaves") for tag in t4.leaving_tags])
        queue.leave("h100")
        server.call("tasks.dequeue", task=task.id)
        server.call("tasks.edit", task=task.id, script={"requirements": {"pip": OLD_TORCH}})
        server.call("tasks.enqueue", task=task.id, queue=queue.id)
        assert queue.poll(rtx) is None

    def test_a_busy_worker_does_not_say_what_it_leaves(self, queue, clock):
        queue.join("t4", profile_like("t4"))
        rtx, _ = queue.router("rtx5090"), queue.add()
        assert queue.poll(rtx) is None
        clock.sleep(routing.GRACE_SECONDS + 1)
        other = queue.add(NEW_TORCH)
        assert (queue.poll(rtx), rtx.leaving_tags) == (other.id, [])
        assert (queue.poll(rtx), len(rtx.leaving_tags)) == (None, 1)

    def test_an_earlier_releases_word_that_it_leaves_a_task_counts(self, queue, rtx):
        task = queue.add()
        queue.join("t4", profile_like("t4"), [f"agent-torch-leaves:{task.id}"])
        assert queue.poll(rtx) == task.id

    def test_a_list_that_cannot_be_read_is_taken_by_the_first_worker(self, queue, rtx):
        task = queue.add("torch==2.6.0\ntorch===>")
        assert queue.poll(rtx) == task.id

    def test_a_broken_driver_leaves_torch_tasks_even_where_it_is_alone(self, queue):
        first, second = queue.add(NEW_TORCH), queue.add("six")
        broken = queue.router("broken", BROKEN)
        assert [queue.poll(broken), queue.poll(broken)] == [second.id, None]
        broken.become(profile_like("t4"))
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


def test_the_kubernetes_glue_gets_its_task_as_it_was_queued(queue):
    """It passes the task on, and nobody would hand it back."""
    glue = routing.Router(
        Tasks(queue.server.client()), "glue", profile_like("t4"), queue.settings, print, runs_tasks=False
    )
    task = queue.add()
    assert (queue.poll(glue), task.status, task.runtime or {}) == (task.id, "queued", {})


class TestRanking:
    @pytest.mark.parametrize(
        ("lesser", "better", "requirements"),
        [
            ("t4", "h100", FLASH),
            ("rtx5090", "t4", "torch==2.6.0+cpu"),
            ("tpu-v6e", "t4", "torch==2.4.0"),
            ("cpu", "t4", "torch==2.6.0+cu124"),
        ],
    )
    def test_a_task_waits_for_a_better_worker_only_while_that_lives(
        self, queue, clock, lesser, better, requirements
    ):
        router, best = queue.router(lesser), queue.router(better)
        first, second = queue.add(requirements), queue.add(requirements)
        assert [queue.poll(router), queue.poll(best)] == [None, first.id]
        queue.remember(best.profile)
        queue.leave(better)
        clock.sleep(rivals.WORKERS_SECONDS)
        assert queue.poll(router) == second.id

    def test_a_degraded_task_does_not_wait_for_a_worker_that_has_not_said_what_it_is(self, queue):
        queue.join("stock")
        task = queue.add(FLASH)
        assert queue.poll(queue.router("t4")) == task.id

    def test_after_degrade_after_a_lesser_worker_takes_what_it_can_run(self, queue, clock):
        queue.join("h100", profile_like("h100"))
        router = queue.router("t4", degrade_after=5)
        refused, degraded = queue.add(NEW_TORCH, hyperparams=needing(capability="9.0")), queue.add(FLASH)
        clock.sleep(4 * 60)
        assert queue.poll(router) is None
        clock.sleep(61)
        assert [queue.poll(router), queue.poll(router)] == [degraded.id, None]
        assert queue.holds(refused)
        assert "agent_torch_may_wait" not in degraded.runtime

    def test_each_waiting_task_says_for_which_worker_and_why_in_one_request(self, server, queue):
        queue.join("h100", profile_like("h100"))
        t4, tasks = queue.router("t4"), [queue.add(FLASH) for _ in range(3)]
        assert requests_of(server, lambda: queue.poll(t4)).count("tasks.update_batch") == 1
        for task in tasks:
            assert task.status_message.startswith(f"waits for a worker with {profile_like('h100').worker}; ")
            assert f"on {queue.named('t4')}: flash-attn==2.8.3" in task.status_message
        assert queue.holds(*tasks)
        for router in (t4, queue.router("twin", profile_like("t4"))):
            assert "tasks.update_batch" not in requests_of(server, lambda router=router: queue.poll(router))

    def test_tasks_that_were_passed_over_are_looked_at_again_when_the_fleet_changes(self, queue, rtx, clock):
        queue.join("h100", profile_like("h100"))
        t4, head, behind = queue.router("t4"), queue.add(FLASH), queue.add(FLASH)
        assert queue.poll(t4) is None
        for name in ("h100", "rtx5090"):
            queue.leave(name)
        queue.join("stock")
        clock.sleep(rivals.WORKERS_SECONDS)
        assert [queue.poll(t4), queue.poll(t4)] == [head.id, behind.id]


class TestElasticFleets:
    def test_a_task_waits_for_a_kind_that_its_queue_remembers(self, queue):
        queue.remember(profile_like("t4"))
        rtx, task = queue.router("rtx5090"), queue.add()
        assert queue.poll(rtx) is None
        assert "which this queue has had but has not now" in task.status_message
        assert queue.poll(queue.router("t4")) == task.id

    def test_it_does_not_wait_for_what_a_live_worker_was_before_its_settings_changed(self, queue):
        queue.remember(profile_like("rtx5090", Settings(nearest=True)))
        rtx, task = queue.router("rtx5090"), queue.add()
        assert queue.poll(rtx) == task.id

    def test_it_does_not_wait_for_one_that_is_not_known_to_run_it(self, queue, clock):
        queue.remember(profile_like("t4"))
        rtx, task = queue.router("rtx5090"), queue.add_hidden()
        clock.sleep(rivals.RECOVERY_SECONDS)
        assert (queue.poll(rtx), queue.refuse(rtx, task)) == (task.id, False)

    def test_a_daemon_that_has_just_started_gives_that_one_the_time_to_report(self, queue, clock):
        queue.remember(profile_like("t4"))
        rtx, task = queue.router("rtx5090"), queue.add_hidden()
        assert (queue.poll(rtx), queue.refuse(rtx, task)) == (task.id, True)
        assert queue.poll(rtx) is None
        clock.sleep(rivals.RECOVERY_SECONDS)
        assert (queue.poll(rtx), queue.refuse(rtx, task)) == (task.id, False)

    def test_with_dynamic_gpus_a_worker_counts_with_the_queues_share(self, queue):
        large = attrs.evolve(profile_like("h100").worker, devices=("9.0",) * 8)
        queue.join("whole", attrs.evolve(profile_like("h100"), worker=large))
        shared = attrs.evolve(profile_like("h100"), worker=large, gpus_by_queue=frozenset({(queue.id, 2)}))
        router = queue.router("shared", shared)
        tasks = [queue.add(NEW_TORCH, hyperparams=needing(gpus=count)) for count in "42"]
        assert [queue.poll(router), queue.poll(router)] == [tasks[1].id, None]


class TestRequests:
    def test_an_empty_queue_takes_one_request_and_a_runnable_head_five(self, server, queue, rtx):
        assert requests_of(server, lambda: queue.poll(rtx)) == ["queues.get_by_id"]
        queue.add(NEW_TORCH)
        assert len(requests_of(server, lambda: queue.poll(rtx))) == 5

    def test_a_long_queue_is_searched_to_its_end_with_at_most_six_a_poll(
        self, server, queue, rtx, monkeypatch, clock
    ):
        """Even where the search outlasts the verdicts, and every list is another."""
        monkeypatch.setattr(scan, "PAGE_SIZE", 4)
        monkeypatch.setattr(scan, "FIRST_PAGE_SIZE", 4)
        for number in range(10):
            queue.join(f"worker{number}", profile_like("t4"))
            queue.add(f"{OLD_TORCH}\nsix==1.{number}")
        last, taken = queue.add(NEW_TORCH), []
        for _ in range(4):
            clock.sleep(scan.SCAN_SECONDS + 1)
            assert len(requests_of(server, lambda: taken.append(queue.poll(rtx)))) <= 6
        assert taken == [None] * 3 + [last.id]

    def test_of_the_tasks_that_were_passed_over_only_the_head_is_read_again(self, server, queue, rtx):
        head, *_ = [queue.add() for _ in range(3)]
        queue.poll(rtx)
        assert requests_of(server, lambda: queue.poll(rtx)) == ["queues.get_by_id", "tasks.get_all"]
        assert server.calls[-1].request["id"] == [head.id]

    def test_a_long_queue_with_nothing_to_take_is_listed_less_often(self, queue, rtx, monkeypatch, clock):
        monkeypatch.setattr(scan, "_ENTRIES_A_SECOND", 1)
        for _ in range(3):
            queue.add()
        assert [queue.poll(rtx), queue.poll(rtx)] == [None, None]
        task = queue.add(NEW_TORCH)
        assert queue.poll(rtx) is None
        clock.sleep(3)
        assert queue.poll(rtx) == task.id


class TestHandingBack:
    def test_tasks_keep_their_order_and_none_is_taken_twice_by_one_kind(self, queue, rtx):
        trials, last = [queue.add_hidden() for _ in range(3)], queue.add()
        for trial in trials:
            assert queue.poll(rtx) == trial.id
            assert queue.refuse(rtx, trial)
            assert queue.holds(*trials, last)
        assert queue.poll(rtx) is None
        assert queue.poll(queue.router("twin", profile_like("rtx5090"))) is None
        assert queue.poll(queue.router("t4")) == trials[0].id

    @pytest.mark.parametrize(
        ("commit", "seconds"), [("a" * 40, marks.COMMIT_SECONDS), ("", marks.BRANCH_SECONDS)]
    )
    def test_one_trial_answers_for_its_sweep(self, queue, rtx, clock, commit, seconds):
        trials = [queue.add_hidden("sweep", version_num=commit, diff="") for _ in range(3)]
        assert (queue.poll(rtx), queue.refuse(rtx, trials[0])) == (trials[0].id, True)
        assert [queue.poll(rtx), queue.poll(queue.router("twin", profile_like("rtx5090")))] == [None, None]
        other = queue.add_hidden("sweep", version_num="b" * 40)
        assert queue.poll(rtx) == other.id
        assert queue.poll(queue.router("t4")) == trials[0].id
        clock.sleep(seconds)
        assert queue.poll(rtx) == trials[1].id

    def test_a_task_with_another_diff_is_not_of_the_sweep(self, server, queue, rtx):
        trials = [queue.add_hidden("sweep", version_num="a" * 40, diff="+lr = 1") for _ in range(8)]
        mended = queue.add_hidden("sweep", version_num="a" * 40, diff="+torch==2.8.0")
        assert (queue.poll(rtx), queue.refuse(rtx, trials[0])) == (trials[0].id, True)
        before = len(server.calls)
        assert queue.poll(rtx) == mended.id
        assert sum("script.diff" in str(call) for call in server.calls[before:]) == 1

    def test_a_task_that_its_owner_has_enqueued_again_loses_its_marks(self, server, queue, rtx):
        task = queue.add_hidden()
        assert (queue.poll(rtx), queue.refuse(rtx, task), queue.poll(rtx)) == (task.id, True, None)
        server.call("tasks.dequeue", task=task.id)
        server.call("tasks.edit", task=task.id, script={"diff": "a better pin"})
        server.call("tasks.enqueue", task=task.id, queue=queue.id)
        assert queue.poll(rtx) == task.id
        assert not {"agent_torch_refused_by", "agent_torch_hand_backs"} & set(task.runtime)

    @pytest.mark.parametrize("container", [{}, {"image": "own:1", "arguments": "--ipc=host"}])
    def test_it_is_restored_as_it_was_taken(self, server, queue, rtx, container):
        task = queue.add("six", container=container)
        queue.poll(rtx)
        agents = {"image": "rocm/dev", "arguments": "--device=/dev/kfd", "setup_shell_script": ""}
        script = {"version_num": "a" * 40, "requirements": {"pip": ["six==1.0"], "org_pip": "six"}}
        server.call("tasks.edit", task=task.id, force=True, container=agents, script=script)
        assert queue.refuse(rtx, task)
        assert (task.field("container") or {}) == container
        assert (task.field("script")["version_num"], task.requirements) == ("", {"pip": "six"})
        assert task.field("script")["entry_point"] == "main.py"

    def test_a_hand_back_does_not_restart_the_time_of_degrade_after(self, queue, clock):
        queue.join("h100", profile_like("h100"))
        rtx, task = queue.router("rtx5090"), queue.add(FLASH)
        (entry,) = Queues(queue.server.client()).entries(queue.id)
        assert (queue.poll(rtx), queue.refuse(rtx, task)) == (task.id, True)
        assert task.runtime["agent_torch_waiting_since"] == entry.added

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
        sick, twin = queue.router("sick", profile_like("t4")), queue.router("twin", profile_like("t4"))
        task = queue.add()
        assert (queue.poll(sick), queue.refuse(sick, task, is_local=True)) == (task.id, True)
        assert queue.poll(sick) is None
        assert (queue.poll(twin), queue.refuse(twin, task, is_local=True)) == (task.id, False)

    def test_workers_that_keep_coming_do_not_pass_a_task_round_for_ever(self, queue):
        queue.join("stock")
        task, outcomes = queue.add("six"), []
        for number in range(routing.MAX_HAND_BACKS + 1):
            router = queue.router(f"new{number}", profile_like("t4"))
            assert queue.poll(router) == task.id
            outcomes.append(queue.refuse(router, task, is_local=True))
        assert outcomes == [True] * routing.MAX_HAND_BACKS + [False]

    def test_on_refusal_fail_hands_nothing_back(self, queue):
        queue.join("t4", profile_like("t4"))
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
        router.become(profile_like("t4"))
        assert queue.poll(router) == task.id


class TestFailingServer:
    """tests/plugin/test_protocol.py has several daemons, and faults that meet."""

    @pytest.mark.parametrize("ahead", [0, 1])
    def test_a_task_whose_taking_was_not_answered_is_claimed(self, server, queue, rtx, clock, ahead):
        waiting = [queue.add() for _ in range(ahead)]
        task, following, begun = queue.add(NEW_TORCH), queue.add(NEW_TORCH), clock.now
        with server.failing("queues.remove_task" if ahead else "queues.get_next_task", late=True):
            assert queue.poll(rtx) == task.id
        assert clock.now - begun > transit.STRANDED_SECONDS + transit.CLAIM_SECONDS
        assert queue.holds(*waiting, following)

    def test_a_call_that_was_not_carried_out_costs_one_poll(self, server, queue, rtx, clock):
        task, begun = queue.add(NEW_TORCH), clock.now
        with server.failing("queues.get_next_task"):
            assert queue.poll(rtx) is None
        assert (queue.poll(rtx), clock.now) == (task.id, begun)

    def test_a_task_that_the_kubernetes_glue_has_passed_on_is_not_claimed(
        self, server, queue, rtx, monkeypatch
    ):
        task = queue.add(NEW_TORCH)

        def too_late(*_):
            server.call("queues.get_next_task", queue=queue.id)
            server.call("tasks.enqueue", task=task.id, queue=SharedQueue(server).id)
            raise InstallError("cannot reach the server")

        monkeypatch.setattr(Queues, "pop", too_late)
        assert (queue.poll(rtx), task.status) == (None, "queued")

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

    def test_a_diff_that_cannot_be_read_is_reported_once_and_stops_no_hand_back(
        self, queue, rtx, monkeypatch
    ):
        def fail(*_):
            raise InstallError("cannot reach the server")

        task = queue.add_hidden("sweep", diff="")
        with monkeypatch.context() as patch:
            patch.setattr("agent_torch.server.tasks._Diffs.digest_of", fail)
            assert (queue.poll(rtx), queue.refuse(rtx, task), queue.poll(rtx)) == (task.id, True, None)
        (warning,) = [news for news in queue.news if news.startswith("warning")]
        assert f"the diff of task {task.id}" in warning and warning.endswith("cannot reach the server")
        queue.add_hidden("sweep", diff="")
        assert queue.poll(rtx) is None

    def test_only_a_draft_that_a_daemon_has_abandoned_is_rescued(self, server, queue, rtx, clock):
        other = SharedQueue(server)
        owners, elsewhere, abandoned, waiting = queue.add(), other.add(), queue.add(), queue.add()
        server.call("tasks.dequeue", task=owners.id)
        for task in (abandoned, elsewhere):
            server.call("tasks.dequeue", task=task.id, status_reason=transit.HANDED_BACK)
        rtx.transit.rescue(queue.id)
        assert queue.holds(waiting)
        clock.sleep(transit.ABANDONED_SECONDS + 2)
        rtx.transit.rescue(queue.id)
        assert queue.holds(abandoned, waiting)

    def test_a_second_entry_of_a_task_that_has_started_is_dropped(self, server, queue, rtx):
        task, t4 = queue.add_hidden(), queue.router("t4")
        assert (queue.poll(rtx), queue.refuse(rtx, task)) == (task.id, True)
        server.call("tasks.started", task=task.id)
        assert [queue.poll(t4), queue.poll(t4)] == [None, None]
        assert queue.holds()

    @pytest.mark.parametrize("late", [False, True])
    def test_enqueueing_is_repeated_only_if_it_was_not_carried_out(self, server, queue, late):
        task = server.add_task()
        with server.failing("tasks.enqueue", times=1, late=late):
            assert Queues(server.client()).put(queue.id, task.id)
        assert queue.holds(task)
        assert [call.endpoint for call in server.calls].count("tasks.enqueue") == 2 - late
