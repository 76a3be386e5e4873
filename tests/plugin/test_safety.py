"""What goes wrong is loud, spares the tasks that it need not touch, and shows no password."""

import json
import shutil

import pytest

from tests.plugin.conftest import OLD_GPU, demand_login, said, with_login
from tests.support.releases import publish_releases, serve_stock_pages, torch_downloads
from tests.support.tools import find_python

pytestmark = pytest.mark.slow

BUG = """\
try:
    import agent_torch.plan.pipeline
except ImportError:
    pass
else:
    agent_torch.plan.pipeline.plan_for = lambda *args, **kwargs: 1 / 0
"""


def test_a_bug_of_ours_fails_a_task_that_lists_torch_and_spares_the_others(cluster, index, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BUG)
    daemon = cluster.daemon(worker=OLD_GPU, environ={"PYTHONPATH": str(tmp_path)})
    failed = daemon.run("torch==2.4.0", expect="failed")
    assert "this is a bug in agent-torch" in said(failed)
    assert "ZeroDivisionError" in said(failed)
    assert torch_downloads(index) == []
    assert "warning: a torch that a package pulls in will be PyPI's own" in said(daemon.run("plain"))


@pytest.mark.release
def test_an_outage_spares_a_task_that_needs_nothing_new_and_gives_no_task_a_wrong_torch(cluster, index):
    daemon = cluster.daemon(worker=OLD_GPU, environ={"PIP_RETRIES": "0"})
    daemon.run("plain")
    shutil.rmtree(daemon.home / ".cache" / "agent-torch")
    index.intercept = lambda handler: handler.reply(503)
    assert "warning: a torch that a package pulls in" in said(daemon.run("plain>=1"))

    index.intercept = lambda handler: handler.path.startswith("/whl") and handler.reply(503)
    assert "error: " in said(daemon.run("trainer", expect="failed"))
    assert not [download for download in torch_downloads(index) if download.startswith("/simple")]


def test_a_broken_driver_fails_only_the_tasks_that_need_torch(cluster, index, tmp_path):
    smi = tmp_path / "nvidia-smi"
    smi.write_text("#!/bin/sh\necho 'Failed to initialize NVML: Driver/library version mismatch'\nexit 18\n")
    smi.chmod(0o755)
    for library in ("libcuda.so.1", "libnvidia-ml.so.1"):
        (tmp_path / library).touch()
    # A daemon would leave the task in its queue.
    agent = cluster.daemon(path=[tmp_path], environ={"LD_LIBRARY_PATH": str(tmp_path)}, started=False)
    assert "warning" in said(agent.execute("plain"))
    for text in ("torch==2.4.0", "trainer"):
        refused = agent.execute(text, expect="failed")
        assert "driver" in said(refused).lower()
        assert "driver" in refused.status_message.lower()
    assert torch_downloads(index) == []


@pytest.mark.release
def test_a_mistyped_key_fails_the_task_with_the_right_one(cluster):
    """Where no daemon has checked the settings, as in a pod."""
    agent = cluster.daemon(settings={"bakend": "cpu"}, started=False)
    task = agent.execute("torch==2.4.0", expect="failed")
    assert "did you mean backend?" in said(task)


@pytest.mark.release
def test_the_agents_own_template_and_ceiling_are_honoured(cluster):
    environ = {"CLEARML_CUDA_VERSION": "12.1"}
    task = cluster.daemon(worker="h100", settings={"index_url": None}, environ=environ).run("torch==2.4.0")
    assert task.installed["torch"] == "2.4.0+cu121"


@pytest.mark.release
def test_a_template_that_only_the_agent_understands_leaves_torch_to_it(cluster, index):
    template = f"{index.origin}/whl/cu{{}}/../cu118/"
    serve_stock_pages(index)
    config = f'agent.package_manager.extra_index_url_template: "{template}"'
    task = cluster.daemon(worker="cpu", settings={"index_url": None}, config=config).run("torch==2.4.0")
    assert "not active, so torch is left to the agent" in said(task)
    assert task.installed["torch"] == "2.4.0+cu118"


@pytest.mark.release
def test_a_mirrors_password_reaches_no_log_record_or_cache(cluster, index):
    """On Python 3.8, whose pip quotes the URL of a requirement whole."""
    publish_releases(index, "cp38")
    demand_login(index, "/whl")
    settings = {"index_url": with_login(index.url)}
    daemon = cluster.daemon(worker=OLD_GPU, settings=settings, python=find_python("3.8"))
    tasks = [
        daemon.run("torch==2.1.0\nno-such-package", expect="failed"),
        daemon.run("torch==2.4.0"),
        daemon.run("torch==2.8.0", expect="failed"),
    ]
    assert tasks[1].installed["torch"] == "2.4.0+cu118"
    for task in tasks:
        assert "hunter2" not in task.log + json.dumps(task.requirements)
    assert "hunter2" not in daemon.log
    stored = [*(daemon.home / ".cache").rglob("*"), *(daemon.home / ".clearml").rglob("*.json")]
    assert [path for path in stored if path.is_file() and b"hunter2" in path.read_bytes()] == []
