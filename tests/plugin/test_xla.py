"""The XLA runtime and the checks, on tiny wheels. tests/install has the same with real ones."""

from pathlib import Path

import pytest

from tests.doctor import small_torch
from tests.plugin.conftest import pins, said
from tests.support.releases import THIS_PYTHON, publish_xla, torch_files

pytestmark = pytest.mark.slow


def test_a_tpu_task_gets_the_runtime_and_its_variables_and_records_neither(cluster, index):
    publish_xla(index)
    daemon = cluster.daemon(worker="tpu-v5e", config="agent.enable_task_env: true")

    built, cached = daemon.run("torch==2.8.0"), daemon.run("torch==2.8.0")
    assert "Using Cached environment" in cached.log
    for task in (built, cached):
        assert {"torch-xla", "libtpu", "absl-py"} <= set(task.installed)
        assert task.environ["PJRT_DEVICE"] == "TPU"
        assert pins(task) == ["filelock==3.0", "torch==2.8.0"]

    own = daemon.run("torch==2.8.0", environ={"PJRT_DEVICE": "CPU"})
    assert own.environ["PJRT_DEVICE"] == "CPU"
    assert "PJRT_DEVICE" not in said(own)


@pytest.mark.release
def test_a_task_is_refused_until_the_index_has_its_tpus_runtime(cluster, index):
    daemon = cluster.daemon(worker="tpu-v5e")
    text = "torch==2.8.0"
    assert "set xla: off" in daemon.run(text, expect="failed").status_message
    assert index.downloads == []

    publish_xla(index)
    assert daemon.run(text).environ["PJRT_DEVICE"] == "TPU"


@pytest.mark.release
def test_verify_computes_before_the_task_starts_and_on_cache_hits_too(cluster, index):
    files = {**torch_files("2.4.0", "cpu"), "torch/__init__.py": Path(small_torch.__file__).read_text()}
    index.add(f"/whl/cpu/torch-2.4.0+cpu-{THIS_PYTHON}-{THIS_PYTHON}-linux_x86_64.whl", files=files)
    config = "agent.enable_task_env: true"
    daemon = cluster.daemon(worker="cpu", settings={"verify": True}, config=config)
    assert "checked: " in said(daemon.run("torch==2.4.0"))
    broken = daemon.run("torch==2.4.0", environ={"SMALL_FAULT": "import"}, expect="failed")
    assert "Using Cached environment" in broken.log
    assert "libcudnn.so.9" in said(broken)
