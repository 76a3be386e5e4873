from datetime import date

import pytest

import agent_torch
from agent_torch.fleet.profiles import METADATA_PREFIX, remembered
from tests.fleet.conftest import published

# It has no kernels for an RTX 5090.
OLD = "torch==2.6.0"


@pytest.fixture(autouse=True)
def workers(site):
    site.add_worker("l4-1", "l4", "mixed", "small")
    site.add_worker("rtx-1", "rtx5090", "mixed", "large")
    site.add_worker("stock", None, "legacy")
    site.queue_id("empty")


@pytest.mark.parametrize(
    ("requirements", "queues", "chosen", "said"),
    [
        ("torch==2.9.1", "large,small", "large", "verdict: runs"),
        (OLD, "large, mixed,small", "mixed", "verdict: runs"),
        (f"{OLD}+cpu", "large,small", "small", "verdict: runs"),
        (f"{OLD}+cpu", "legacy,large", "large", "degraded\n  keeping the recorded cpu build"),
        (
            OLD,
            "large,empty,legacy",
            "legacy",
            "unknown\n  it has workers without agent-torch, or without a profile: stock",
        ),
        (OLD, "large,empty", "empty", "unknown\n  no worker of that queue is known"),
        ("ultralytics", "empty,small", "small", "unknown\n  the list does not name torch"),
    ],
)
def test_the_first_queue_with_the_best_verdict_gets_the_task(site, cli, requirements, queues, chosen, said):
    task = site.add_task(requirements)
    result = cli("enqueue", task.id, "--queue", queues)
    assert (result.status, result.out, site.waiting(chosen)) == (0, f"{chosen}\n", [task.id])
    assert said in result.err


def test_under_an_unseen_image_the_queue_that_runs_the_list_comes_first(site, cli):
    site.add_worker("l4-1", "l4", "small", uses_images=True)
    site.add_worker("rtx-1", "rtx5090", "large", uses_images=True)
    task = site.add_task(OLD, container={"image": "registry.example/pytorch"})
    answer = cli("enqueue", task.id, "--queue", "large,small", "--json").json
    assert (answer["task"], answer["queue"], answer["verdict"]) == (task.id, "small", "unknown")
    assert list(answer["matrix"]["queues"]) == ["large", "small"]


def test_a_task_that_all_refuse_stays_a_draft(site, cli):
    task = site.add_task(OLD)
    result = cli("enqueue", task.id, "--queue", "large", "--json")
    assert (result.status, task.status, result.json["error"]["causes"]) == (1, "created", ["kernels"])
    assert "large: nothing" in result.err and "torch==2.7.1" in result.err and "--nearest" not in result.err


def test_queues_that_refuse_for_one_reason_are_named_together(site, cli):
    site.add_worker("rtx-2", "rtx5090", "spare")
    result = cli("enqueue", site.add_task(OLD).id, "--queue", "large,spare")
    assert "large, spare: nothing" in result.err
    assert result.err.count("asked for") == result.err.count("the nearest that runs") == 1


def test_the_hint_of_a_refusal_names_the_best_live_queues_and_works(site, cli):
    site.add_worker("cpu-1", "cpu", "a-cpu")
    item = {"key": f"{METADATA_PREFIX}1", "type": "str", "value": remembered(published("l4"), date.today())}
    site.call("queues.add_or_update_metadata", queue=site.queue_id("a-dead"), metadata=[item])
    task = site.add_task(f"{OLD}+cu124")
    hint = cli("enqueue", task.id, "--queue", "large", "--json").json["error"]["hints"][0]
    assert hint == "enqueue it with --queue mixed,small,a-cpu, where the verdict is: runs"
    assert cli("enqueue", task.id, "--queue", "a-cpu,small").out == "small\n"
    assert (
        "Queues that can: mixed, small, a-cpu, a-dead (no live worker)"
        in cli("matrix", "--task", task.id).out
    )


@pytest.mark.parametrize(("value", "status", "said"), [("30", 0, "is in large"), ("lots", 2, "such as 40")])
def test_a_tasks_needs_decide_or_are_bad_input(site, cli, value, status, said):
    need = {"section": "properties", "name": "agent_torch_gpu_memory_gb", "value": value}
    task = site.add_task("torch==2.9.1", hyperparams={"properties": {need["name"]: need}})
    result = cli("enqueue", task.id, "--queue", "small,large")
    assert result.status == status and said in result.err


def test_a_task_with_a_line_that_cannot_install_is_not_enqueued(cli, site):
    task = site.add_task("torch==2.9.1\nplian")
    result = cli("enqueue", task.id, "--queue", "large", checked=True)
    assert (result.status, task.status) == (1, "created")
    assert "plian" in result.err


def test_enqueueing_twice_leaves_one_entry(site, cli):
    task = site.add_task(OLD)
    assert [cli("enqueue", task.id, "--queue", "small").status for _ in range(2)] == [0, 0]
    assert site.waiting("small") == [task.id]


def test_a_lost_answer_of_the_server_leaves_one_entry(site, cli):
    task = site.add_task(OLD)
    with site.failing("tasks.enqueue", times=1, late=True):
        assert cli("enqueue", task.id, "--queue", "small").status == 0
    assert site.waiting("small") == [task.id]


def test_a_task_that_has_run_must_be_cloned(site, cli):
    task = site.add_task(OLD)
    site.call("tasks.started", task=task.id)
    site.call("tasks.completed", task=task.id)
    result = cli("enqueue", task.id, "--queue", "small")
    assert (result.status, task.status) == (2, "completed") and "clone it or reset it" in result.err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--queue", "small,lrge"], "its queues are: empty, large"),
        (["--queue", ","], "no queue is named"),
        (["--queue", "small", "--fleet", "t4,h100"], "does not say which queues"),
    ],
)
def test_bad_input_enqueues_nothing(site, cli, options, message):
    task = site.add_task(OLD)
    result = cli("enqueue", task.id, *options)
    assert (result.status, task.status) == (2, "created") and message in result.err


def test_a_fleet_file_stands_in_for_the_live_workers(site, cli):
    options = ("--queue", "small,empty", "--fleet", "fleet.conf")
    result = cli("enqueue", site.add_task(OLD).id, *options, fleet="queues { small: rtx5090, empty: l4 }")
    assert result.out == "empty\n"


def test_a_check_finds_the_torch_that_a_package_brings(site, cli, origin):
    origin.add("/simple/trainer-1.0-py3-none-any.whl", [OLD])
    task = site.add_task("trainer")
    assert cli("enqueue", task.id, "--queue", "large,small", checked=True).out == "small\n"


def test_python_takes_a_task_object_and_returns_the_queue(site, origin, caplog):
    task = site.add_task(OLD)
    with pytest.raises(agent_torch.NoBuildError, match="is not enqueued"):
        agent_torch.enqueue(task, "large", nearest=True)
    assert agent_torch.enqueue(task, ["large", "small"]) == "small"
    assert (site.waiting("small"), caplog.messages) == ([task.id], [])


def test_python_logs_a_verdict_that_is_less_than_runs(site, origin, caplog):
    assert agent_torch.enqueue(site.add_task(f"{OLD}+cpu").id, "large") == "large"
    assert "degraded" in caplog.text
