"""What a real agent's task shows of its build, and what makes a roll-out safe."""

import subprocess
import sys
import zipfile
from io import BytesIO

import pytest

from tests.plugin.conftest import pins, said
from tests.support.releases import THIS_PYTHON, serve_stock_pages, torch_downloads

pytestmark = pytest.mark.slow

CACHE_HIT = "Using Cached environment"


@pytest.mark.release
def test_nearest_keeps_the_recorded_version_and_a_cache_hit_repeats_its_warning(cluster):
    daemon = cluster.daemon(worker="rtx5090", settings={"nearest": True})
    first = daemon.run("torch==2.6.0")
    clone = daemon.run(first.requirements)
    assert CACHE_HIT in clone.log
    for task in (first, clone):
        assert task.installed["torch"] == "2.8.0+cu128"
        assert "torch==2.6.0" in pins(task)
        assert "[version-moved]" in said(task)
        assert "worker: " in said(task)
        assert "version-moved" in task.runtime["agent_torch_findings"].split()
        assert task.runtime["agent_torch_build"] == "torch 2.8.0+cu128"


@pytest.mark.release
def test_in_report_mode_the_agent_builds_and_the_task_tells_what_would_be_done(cluster, index):
    serve_stock_pages(index)
    daemon = cluster.daemon(worker="rtx5090", settings={"mode": "report"})
    refusable = daemon.run("torch==2.6.0")
    assert refusable.installed["torch"].startswith("2.6.0")
    assert "this task would be refused" in said(refusable)
    assert refusable.runtime["agent_torch_findings"].startswith("refused ")

    first = daemon.run("torch==2.8.0")
    # Its owner has edited the list, and the server keeps the first one too.
    clone = daemon.run({**first.requirements, "org_pip": "torch==2.6.0"})
    assert CACHE_HIT in clone.log
    for task in (first, clone):
        assert task.installed["torch"] != "2.8.0+cu128"
        assert "would be refused" not in said(task)
        assert task.runtime["agent_torch_mode"] == "report"
        assert task.runtime["agent_torch_build"] == "torch 2.8.0+cu128"
    assert not any("cu128" in download for download in torch_downloads(index))


def test_an_images_torch_is_judged_where_the_agent_installs_nothing(cluster, index, tmp_path):
    image = tmp_path / "image"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", image], check=True)
    wheel = index.files[f"/whl/cu124/torch-2.6.0+cu124-{THIS_PYTHON}-{THIS_PYTHON}-linux_x86_64.whl"]
    zipfile.ZipFile(BytesIO(wheel)).extractall(next(image.glob("lib/*/site-packages")))
    environ = {
        "CLEARML_AGENT_SKIP_PYTHON_ENV_INSTALL": "1",
        "CLEARML_AGENT_SKIP_PIP_VENV_INSTALL": str(image / "bin" / "python"),
    }
    daemon = cluster.daemon(worker="rtx5090", environ=environ, config="agent.enable_task_env: true")

    warned = daemon.run("plain")
    assert "warning: torch 2.6.0+cu124 does not fit this worker" in said(warned)
    assert warned.runtime["agent_torch_findings"] == "idle-accelerator"
    assert warned.runtime["agent_torch_build"] == "torch 2.6.0+cu124"

    strict = {"AGENT_TORCH_STRICT": "true"}
    refused = daemon.run("plain", environ=strict, expect="failed")
    assert "does not fit this worker" in refused.status_message
    assert "Starting Task Execution" not in refused.log

    reported = daemon.run("plain", environ={**strict, "AGENT_TORCH_MODE": "report"})
    assert "this task would be refused" in said(reported)

    # The stand-in torch cannot compute.
    unverified = daemon.run("plain", environ={"AGENT_TORCH_VERIFY": "true"}, expect="failed")
    assert unverified.field("status_reason") == "refused by agent-torch"


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        ({"settings": {"wheel_cache": 40}}, "wheel_cache_gb"),
        ({"environ": {"AGENT_TORCH_NEAREAST": "true"}}, "AGENT_TORCH_NEAREST"),
        ({"worker": "missing.json"}, "missing.json"),
    ],
)
def test_a_bad_setting_stops_the_daemon_before_it_takes_a_task(cluster, options, hint):
    daemon = cluster.daemon(**options)
    task = daemon.submit("plain")
    assert daemon.exit_status() == 1
    assert "agent-torch: error: " in daemon.log
    assert hint in daemon.log
    assert "Traceback" not in daemon.log
    assert task.status == "queued"
