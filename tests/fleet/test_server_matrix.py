"""``matrix``, ``resolve`` and ``mirror`` on the server's tasks and workers."""

import datetime

import pytest

import agent_torch
from agent_torch.fleet.profiles import METADATA_PREFIX, PackageManager, remembered
from tests.fleet.conftest import published

# It has no kernels for an RTX 5090.
OLD = "torch==2.6.0"


@pytest.fixture
def mixed(site):
    site.add_worker("l4-1", "l4", "mixed", "small")
    site.add_worker("rtx-1", "rtx5090", "mixed", "large")
    return site


@pytest.fixture
def judged(cli, site):
    """The JSON for a new task."""

    def run(*options, requirements=OLD, **fields):
        return cli("matrix", "--task", site.add_task(requirements, **fields).id, "--json", *options).json

    return run


def verdicts(section):
    return {name: row["verdict"] for name, row in section.items()}


def test_the_live_workers_are_the_default_fleet_and_a_queue_runs_what_one_of_them_does(mixed, cli):
    result = cli("matrix", "requirements.txt", requirements=OLD)
    assert result == cli("matrix", "requirements.txt", "--fleet", "server")
    assert result.status == 1
    assert "Queues that can: mixed, small\nQueues that cannot: large (rtx-1)\n" in result.out


def test_a_worker_that_fails_what_it_cannot_run_spoils_its_queue(mixed, judged):
    mixed.add_worker("rtx-1", "rtx5090", "mixed", leaves_tasks=False)
    assert judged()["queues"]["mixed"]["verdict"] == "refused"


def test_a_queue_that_has_scaled_to_zero_is_remembered(site, judged):
    value = remembered(published("mi300x"), datetime.date.today())
    item = {"key": f"{METADATA_PREFIX}1", "type": "str", "value": value}
    site.call("queues.add_or_update_metadata", queue=site.queue_id("spot"), metadata=[item])
    (row,) = judged()["workers"].values()
    assert row["backend"] == "rocm6.2.4" and "no such worker is live" in row["remarks"][0]


def test_a_queue_with_a_worker_that_lacks_the_plugin_gets_no_yes(mixed, judged):
    mixed.add_worker("stock", None, "small", "legacy")
    queues = judged()["queues"]
    assert queues["legacy"] == {"runs": False, "verdict": "unknown", "workers": [], "undescribed": ["stock"]}
    assert (queues["small"]["runs"], queues["small"]["verdict"]) == (False, "unknown")


def test_a_flag_overrules_what_the_workers_publish_and_this_machines_settings_do_not(mixed, judged):
    mixed.configure("agent.package_manager.agent_torch.nearest: true")
    assert judged()["workers"]["rtx-1"]["verdict"] == "refused"
    assert judged("--nearest")["workers"]["rtx-1"]["verdict"] == "degraded"


def test_without_a_described_worker_or_a_server_the_error_names_the_other_fleets(site, cli, tmp_path):
    empty = cli("matrix", "requirements.txt", requirements=OLD)
    (tmp_path / "clearml.conf").unlink()
    for result in (empty, cli("matrix", "requirements.txt")):
        assert result.status == 2 and "names such as t4,h100" in result.err


def test_a_task_is_judged_by_the_whole_clearml_conf(site, judged, origin, monkeypatch):
    monkeypatch.delenv("AGENT_TORCH_INDEX_URL")
    site.configure(f'agent.package_manager.agent_torch {{ nearest: true, index_url: "{origin.url}" }}')
    torch = judged("--fleet", "rtx5090", "--offline")["workers"]["rtx5090"]["packages"][0]
    assert torch["url"].startswith(f"{origin.url}/cu128/torch-2.7.0")


def test_a_tasks_conda_list_is_only_for_a_worker_with_conda(site, judged):
    site.add_worker("pip", "rtx5090", "gpu")
    site.add_worker("conda", "rtx5090", "gpu", installer=PackageManager.CONDA)
    both = judged(requirements={"pip": "torch==2.9.1", "conda": "torchvision==0.21.0"})
    assert verdicts(both["workers"]) == {"pip": "runs", "conda": "unknown"}
    assert judged(requirements={"conda": "pytorch==2.6.0"})["workers"]["pip"]["verdict"] == "unknown"


def test_a_pin_that_only_conda_has_moves_on_a_worker_without_conda(site, cli, origin):
    origin.add("/simple/foo-1.2.2-py3-none-any.whl")
    origin.add("/simple/foo-1.3.0-py3-none-any.whl")
    task = site.add_task({"pip": "foo == 1.2.3", "conda": "foo ~= 1.2.3\nabsent==1.0\n(unreadable"})
    result = cli("matrix", "--task", task.id, "--fleet", "cpu", "--json", checked=True)
    (row,) = result.json["workers"].values()
    assert [finding["code"] for finding in row["findings"]] == ["version-moved"]
    assert row["verdict"] == "degraded"


@pytest.mark.parametrize(
    ("binary", "verdict"),
    [("python3.13t", "degraded"), ("python3.11t", "degraded"), ("python2.7", "degraded"), ("bash", "runs")],
)
def test_a_python_that_is_never_chosen_is_moved(site, judged, binary, verdict):
    site.add_worker("has", "l4", "gpu", pythons=["3.11", "3.13"])
    row = judged(binary=binary)["workers"]["has"]
    assert row["verdict"] == verdict
    assert any(f"is for Python {binary[6:]}, and gets 3.11" in text for text in row["warnings"]) == (
        verdict != "runs"
    )


def test_a_tasks_python_is_taken_where_the_worker_has_it(site, judged):
    site.add_worker("has", "l4", "gpu", pythons=["3.11", "3.13"])
    site.add_worker("lacks", "l4", "gpu")
    has, lacks = judged(requirements="torch==2.4.0", binary="python3.13")["workers"].values()
    assert (has["worker"]["python"], lacks["worker"]["python"]) == ("3.13", "3.11")
    assert "is for Python 3.13, and gets 3.11" in lacks["warnings"][-1]
    assert (lacks["verdict"], lacks["findings"][-1]["code"]) == ("degraded", "python-moved")


def test_a_files_python_is_taken_where_the_worker_has_it(site, cli, tmp_path):
    site.add_worker("has", "l4", "gpu", pythons=["3.11", "3.13"])
    site.add_worker("lacks", "l4", "gpu")
    (tmp_path / ".python-version").write_text("3.13\n")
    has, lacks = (
        cli("matrix", "requirements.txt", "--json", "--offline", requirements=OLD).json["workers"].values()
    )
    assert (has["worker"]["python"], has["verdict"]) == ("3.13", "runs")
    assert [finding["code"] for finding in lacks["findings"]].count("python-moved") == 1


def test_nearest_moves_the_python_where_no_torch_for_the_tasks_runs(site, judged):
    site.add_worker("rtx", "rtx5090", "gpu", pythons=["3.8", "3.11"])
    (row,) = judged("--nearest", "--offline", requirements="torch==2.4.0", binary="python3.8")[
        "workers"
    ].values()
    assert (row["verdict"], row["worker"]["python"]) == ("degraded", "3.11")


def test_a_clone_is_judged_as_of_its_originals_day(mixed, cli):
    original = mixed.add_task("torch")
    mixed.backend.backdate(original.id, "2025-02-01")
    clone = mixed.call("tasks.clone", task=original.id)["id"]
    rows = cli("matrix", "--task", clone, "--json").json["workers"]
    chosen = {name: (row["verdict"], row["packages"][0]["version"]) for name, row in rows.items()}
    assert chosen == {"l4-1": ("runs", "2.6.0+cu126"), "rtx-1": ("degraded", "2.7.1+cu128")}
    assert cli("matrix", "--task", clone, "--json", "--as-of", "now").json["verdict"] == "runs"


def test_a_fleet_file_may_list_pythons_and_an_assumed_one_is_said(judged, tmp_path):
    (tmp_path / "fleet.conf").write_text('workers { open: l4, fixed { like: l4, pythons: ["3.11"] } }')
    rows = judged("--fleet", "fleet.conf", binary="/usr/bin/python3.13")["workers"]
    assert [row["worker"]["python"] for row in rows.values()] == ["3.13", "3.11"]
    assert "assumed to have" in rows["open"]["remarks"][0]


def test_a_tasks_environment_counts_only_where_the_agent_applies_it(site, judged):
    site.add_worker("applies", "rtx5090", "gpu", takes_task_settings=True)
    site.add_worker("ignores", "rtx5090", "gpu")
    rows = judged(environ={"AGENT_TORCH_NEAREST": "true"})["workers"]
    assert verdicts(rows) == {"applies": "degraded", "ignores": "refused"}
    assert "ignores the task's AGENT_TORCH_NEAREST" in rows["ignores"]["remarks"][0]


def test_an_image_is_unknown_on_a_worker_that_uses_it_and_is_named_on_all(site, judged):
    site.add_worker("docker", "l4", "gpu", uses_images=True)
    site.add_worker("venv", "l4", "gpu")
    rows = judged(container={"image": "registry.example/pytorch:24.01"})["workers"]
    assert verdicts(rows) == {"docker": "unknown", "venv": "runs"}
    assert all("registry.example/pytorch:24.01" in row["remarks"][0] for row in rows.values())


def test_requirements_in_a_repository_are_unknown(mixed, cli):
    task = mixed.add_task(script={"repository": "https://git.example/a.git"})
    result = cli("matrix", "--task", task.id)
    assert result.status == 0 and "2 unknown" in result.out and "in its repository" in result.out
    assert "nothing of the torch family" not in result.out
    alone = cli("resolve", "--task", task.id)
    assert alone.status == 2 and "give that file instead" in alone.err


def test_the_hints_for_a_task_are_for_the_web_ui(mixed, judged):
    hints = " ".join(judged()["workers"]["rtx-1"]["error"]["hints"])
    assert "Installed Packages" in hints and "--" not in hints


@pytest.mark.parametrize(
    "address",
    [
        "https://app.example/projects/*/experiments/{}/output/execution?columns=name",
        "http://app.example:8080/projects/0123abcd/tasks/{}",
        "app.example/pipelines/0123abcd/experiments/{}",
        " {}\n",
    ],
)
def test_a_pasted_address_names_the_task(site, cli, address):
    result = cli("resolve", "--task", address.format(site.add_task(OLD).id), "--worker", "cpu")
    assert result.status == 0 and "torch-2.6.0%2Bcpu" in result.out


def test_an_audit_groups_a_projects_tasks_and_goes_on_after_a_bad_one(mixed, cli, origin):
    project = mixed.call("projects.create", name="team/vision (2)")["id"]
    alike = [mixed.add_task(each, project=project).id for each in (OLD, [OLD])]
    bad, newer = (mixed.add_task(each, project=project).id for each in ("torch==", "torch==2.9.1"))
    mixed.add_task("torch==2.7.1")
    mixed.call("tasks.edit", task=mixed.add_task(OLD, project=project).id, system_tags=["archived"])

    result = cli("matrix", "--project", "team/vision (2)", "--json")
    groups = {frozenset(group["tasks"]): group for group in result.json["groups"]}
    assert (result.status, set(groups)) == (1, set(map(frozenset, [alike, [bad], [newer]])))
    assert "cannot read" in groups[frozenset([bad])]["error"]["message"]
    assert groups[frozenset([newer])]["verdict"] == "runs"
    refused = groups[frozenset(alike)]
    assert (refused["workers"], refused["causes"]) == ({"l4-1": "runs", "rtx-1": "refused"}, ["kernels"])
    assert len(set(origin.requests)) == len(origin.requests)
    assert "runs: mixed, small; refused: large" in cli("matrix", "--project", "team/vision (2)").out


def test_an_audit_of_a_queue_leaves_its_tasks_there(mixed, cli):
    assert cli("matrix", "--queue", "small").out == "There is no task.\n"
    task = mixed.enqueue("small", "torch==2.9.1")
    result = cli("matrix", "--queue", "small", "--fleet", "l4,cpu")
    assert result.status == 0 and task.id in result.out and "runs: l4, cpu" in result.out
    assert mixed.waiting("small") == [task.id]


def test_an_audit_says_where_it_stops(mixed, cli, monkeypatch):
    monkeypatch.setattr("agent_torch.server.tasks.MAX_TASKS", 1)
    mixed.enqueue("small", OLD)
    assert "only the first 1 tasks are read" in cli("matrix", "--queue", "small").err


@pytest.mark.parametrize(("flag", "message"), [("--project", "has no project"), ("--queue", "has no queue")])
def test_an_unknown_project_or_queue_is_bad_input(mixed, cli, flag, message):
    result = cli("matrix", flag, "smal")
    assert result.status == 2 and message in result.err


def test_a_mirror_follows_tasks_projects_and_queues(mixed, cli, tmp_path):
    project = mixed.call("projects.create", name="vision")["id"]
    for requirements in ("torch==2.7.1", "torch==", "ultralytics"):
        mixed.add_task(requirements, project=project)
    mixed.enqueue("small", "torch==2.9.1")
    task = mixed.add_task("torch==2.9.1\ntorchvision")
    sources = ("--project", "vision", "--queue", "small", "--task", task.id)
    result = cli("mirror", *sources, "--fleet", "server", "--dest", "mirror")
    mirrored = {path.name.partition("+")[0] for path in (tmp_path / "mirror").rglob("*.whl")}
    assert (result.status, mirrored) == (0, {"torch-2.7.1", "torch-2.9.1", "torchvision-0.24.1"})
    assert "is passed over" in result.err and "another package brings is not mirrored" in result.err


def test_a_mirror_says_when_its_origin_comes_from_the_agents_file(site, cli, origin, monkeypatch):
    monkeypatch.delenv("AGENT_TORCH_INDEX_URL")
    site.configure(f'agent.package_manager.agent_torch.index_url: "{origin.url}"')
    options = ("--fleet", "cpu", "--dest", "mirror", "--dry-run", "--offline")
    result = cli("mirror", "--task", site.add_task(OLD).id, *options)
    assert result.status == 0 and f"copying from {origin.url}" in result.err


def test_python_gets_the_same_matrix_as_the_command(mixed, cli):
    task = mixed.add_task(OLD)
    matrix = agent_torch.matrix(task=task)
    assert matrix.to_json() == cli("matrix", "--task", task.id, "--json").json
    assert matrix.queues == {"large": "refused", "mixed": "runs", "small": "runs"}
    assert (matrix.verdict, matrix.workers) == ("refused", {"l4-1": "runs", "rtx-1": "refused"})
    assert agent_torch.matrix([OLD], nearest=True).queues["large"] == "degraded"


def test_python_reads_no_clearml_conf_unless_it_asks_the_server(site, origin):
    site.configure("not { valid")
    assert repr(agent_torch.matrix(OLD, fleet="l4,rtx5090")) == "<Matrix l4: runs, rtx5090: refused>"


@pytest.mark.parametrize("arguments", [{}, {"requirements": OLD, "task": "abc"}], ids=["neither", "both"])
def test_python_takes_requirements_or_a_task(arguments):
    with pytest.raises(agent_torch.InputError, match="either requirements or a task"):
        agent_torch.matrix(**arguments)


def test_resolve_takes_the_list_that_an_agent_has_recorded_but_not_the_section_around_it(origin):
    assert "torch-2.6.0%2Bcpu" in agent_torch.resolve([OLD, "numpy"], worker="cpu").text
    with pytest.raises(agent_torch.InputError, match="cannot be of the type dict"):
        agent_torch.resolve({"pip": OLD}, worker="cpu")
