"""When a task's list was recorded, by what the server keeps of clones."""

import json

import pytest

from agent_torch.server.lineage import Dates
from tests.support.agent_server import ApiServer

OLD, LATER = "2024-08-01", "2025-03-01"


@pytest.fixture
def server(tmp_path):
    with ApiServer(tmp_path) as server:
        yield server


def created(server, day, requirements="lib==1.0", **fields):
    task = server.add_task(requirements, **fields).id
    server.backend.backdate(task, day)
    return task


def clone(server, task, **fields):
    return server.call("tasks.clone", task=task, **fields)["id"]


def day_of(server, task):
    return str(Dates(server.client()).of_task(task).day)


def test_clones_of_clones_and_a_reset_task_keep_the_day(server):
    original = created(server, OLD)
    last = clone(server, clone(server, original))
    server.call("tasks.reset", task=original, force=True)
    assert day_of(server, original) == day_of(server, last) == OLD


def test_an_edited_list_has_its_own_day_and_passes_it_on(server):
    edited = created(server, LATER, "lib==2.0", parent=created(server, OLD))
    assert day_of(server, edited) == day_of(server, clone(server, edited)) == LATER


def test_the_freeze_that_an_agent_has_made_of_a_list_keeps_its_day(server):
    frozen = {"pip": ["helper==1.0", "lib==1.0"], "org_pip": "lib==1.0\n"}
    assert day_of(server, created(server, LATER, frozen, parent=created(server, OLD))) == OLD


def test_a_clone_keeps_its_day_once_the_original_has_run_unless_it_is_edited(server):
    def record(task, pip):
        server.call("tasks.edit", task=task, script={"requirements": {"pip": pip, "org_pip": "lib==1.0"}})

    original = created(server, OLD)
    waiting, finished, edited = (created(server, LATER, parent=original) for _ in range(3))
    record(original, ["helper==1.0", "lib==1.0"])
    record(finished, ["helper==1.1", "lib==1.0"])
    record(edited, "helper==1.0\nlib==2.0")
    assert [day_of(server, task) for task in (waiting, finished, edited)] == [OLD, OLD, LATER]


@pytest.mark.parametrize(
    ("requirements", "day"),
    [
        ("# Python 3.11\n\nmy-lib==1.0  # for the loader\n  # indented\nsix", OLD),
        ("six\r\nMy_Lib == 1.0", OLD),
        ("my-lib[gpu]==1.0\nsix", LATER),
        ("my-lib==1.0\n# six", LATER),
        ("my-lib==1.0\nsix\n-r more.txt", LATER),
    ],
)
def test_lists_are_compared_by_what_they_ask_for(server, requirements, day):
    original = created(server, OLD, "my-lib==1.0\nsix")
    assert day_of(server, created(server, LATER, requirements, parent=original)) == day


def test_a_trial_and_a_step_have_the_day_of_the_base_that_their_controller_names(server):
    base, other = clone(server, created(server, OLD)), created(server, "2023-01-01", "six")
    parameter = {"section": "General", "name": "opt/base_task_id", "value": base}
    sweep = created(server, LATER, "optuna", hyperparams={"General": {parameter["name"]: parameter}})
    steps = json.dumps({"load": {"base_task_id": other}, "train": {"base_task_id": base}}, indent=2)
    pipeline = created(server, LATER, "clearml", configuration={"Pipeline": {"value": steps}})
    for controller in (sweep, pipeline):
        assert day_of(server, clone(server, base, new_task_parent=controller)) == OLD


def test_the_trials_of_a_sweep_share_one_day_and_two_requests(server):
    controller = created(server, OLD, "optuna")
    trials = [created(server, day, parent=controller) for day in (LATER, "2025-03-02", "2025-03-03")]
    dates = Dates(server.client())
    assert {str(dates.of_task(trial).day) for trial in trials} == {LATER}
    assert len([call for call in server.calls if call.endpoint == "tasks.get_all"]) == len(trials) + 2


def test_a_parent_that_is_gone_or_a_circle_of_parents_is_no_obstacle(server):
    assert day_of(server, created(server, LATER, parent="__DELETED__0")) == LATER
    first = created(server, OLD)
    second = created(server, LATER, parent=first)
    server.call("tasks.edit", task=first, parent=second)
    assert day_of(server, second) == OLD
