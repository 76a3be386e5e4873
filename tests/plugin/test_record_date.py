"""Through a real daemon: a task gets the packages of the day on which its list was recorded."""

import copy

import pytest

from tests.plugin.conftest import NEW_GPU, said

pytestmark = pytest.mark.slow


@pytest.fixture
def daemon(cluster, index):
    index.add("/simple/lib-1.0-py3-none-any.whl", ["helper"], on="2024-03-01")
    index.add("/simple/helper-1.0-py3-none-any.whl", on="2024-02-01")
    index.add("/simple/helper-2.0-py3-none-any.whl", on="2025-02-01")
    return cluster.daemon(worker=NEW_GPU, config='agent.venvs_cache.path: "~/venvs-cache"')


def old_task(daemon, requirements):
    task = daemon.cluster.server.add_task(requirements)
    daemon.cluster.server.backend.backdate(task.id, "2024-08-01")
    return task


def clone(task, server):
    """The clone's process reports where the original's does, so they run in turn."""
    other = copy.copy(task)
    other.id = server.call("tasks.clone", task=task.id)["id"]
    return other


def run(daemon, task):
    server = daemon.cluster.server
    server.call("tasks.enqueue", task=task.id, queue=server.queue_id(daemon.queue))
    return daemon.wait(task)


def test_an_old_task_and_its_clone_get_the_packages_of_their_day_and_a_new_one_todays(daemon, index):
    index.add("/simple/newer-1.0-py3-none-any.whl", on="2026-01-01")
    index.add("/private/mine-7.0-py3-none-any.whl")
    requirements = f"--extra-index-url {index.origin}/private\ntorch\nlib==1.0\nnewer==1.0\nmine"
    expected = {"torch": "2.4.0+cu124", "helper": "1.0", "newer": "1.0", "mine": "7.0"}
    original = old_task(daemon, requirements)
    copied = clone(original, daemon.cluster.server)

    assert expected.items() <= run(daemon, copied).installed.items()
    origin = f"2024-08-01 (when task {original.id} was created with the same list)"
    assert f"as of {origin}" in said(copied)
    assert copied.runtime["agent_torch_as_of"] == origin

    assert expected.items() <= run(daemon, original).installed.items()
    assert "reusing torch 2.4.0+cu124" in said(original)

    new = daemon.run(requirements)
    assert new.installed["helper"] == "2.0"
    assert not new.installed["torch"].startswith("2.4.")
    assert new.runtime["agent_torch_as_of"].startswith(str(new.field("created"))[:10])


@pytest.mark.release
def test_a_list_without_torch_is_dated_too(daemon):
    assert run(daemon, old_task(daemon, "lib==1.0")).installed["helper"] == "1.0"


@pytest.mark.release
def test_a_repositorys_list_has_the_day_of_its_commit_unless_the_task_changes_it(daemon, monkeypatch):
    monkeypatch.setenv("GIT_COMMITTER_DATE", "2024-08-01T12:00:00Z")
    task = daemon.run(repository={"requirements.txt": "lib\n"})
    assert task.installed["helper"] == "1.0"
    assert task.runtime["agent_torch_as_of"].startswith("2024-08-01 (when commit ")

    changed = daemon.cluster.server.add_task(repository={"requirements.txt": "lib\n"})
    file = "requirements.txt"
    diff = f"diff --git a/{file} b/{file}\n--- a/{file}\n+++ b/{file}\n@@ -1 +1,2 @@\n lib\n+plain\n"
    daemon.cluster.server.call("tasks.edit", task=changed.id, script={"diff": diff})
    assert run(daemon, changed).installed["helper"] == "2.0"
