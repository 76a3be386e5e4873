"""A real daemon builds each task's environment with real pip."""

import hashlib

import pytest

from tests.plugin.conftest import EACH_AGENT, NEW_GPU, OLD_GPU, first_in_ci, pins, said
from tests.support.releases import THIS_PYTHON, torch_downloads

pytestmark = pytest.mark.slow

TAG = f"{THIS_PYTHON}-{THIS_PYTHON}-linux_x86_64"
FREEZE = "Torch[opt-einsum]==2.4.0+cu121\ntorchvision==0.19.0\nnvidia-cublas-cu12==12.1.3.1\nplain  # a; b\n"
PORTABLE = ["filelock==3.0", "opt-einsum==3.3", "plain==1.0", "torch==2.4.0", "torchvision==0.19.0"]


@pytest.mark.parametrize("version", EACH_AGENT)
def test_each_agent_builds_caches_records_and_refuses(cluster, index, version):
    daemon = cluster.daemon(worker=OLD_GPU, version=version)

    built = daemon.run(FREEZE)
    assert (built.installed["torch"], built.installed["torchvision"]) == ("2.4.0+cu118", "0.19.0+cu118")
    assert "nvidia-cublas-cu12" not in built.installed
    assert "driver 520.61.05" in said(built)
    assert "dropped nvidia-cublas-cu12" in said(built)
    assert sum("download" not in line and ".whl" not in line for line in said(built).splitlines()) < 8
    assert pins(built) == PORTABLE

    cached = daemon.run(FREEZE)
    assert "Using Cached environment" in cached.log
    assert "torch 2.4.0+cu118" in said(cached)
    assert pins(cached) == PORTABLE

    refused = daemon.run("torch==2.8.0\ntrainer", expect="failed")
    assert "520.61.05" in said(refused)
    assert "2.6.0" in said(refused)
    assert "Traceback" not in refused.log
    assert torch_downloads(index) == ["/whl/cu118 2.4.0+cu118"]
    assert not any("trainer" in path for path in index.downloads)


@pytest.mark.release
def test_a_repositorys_requirements_are_rewritten_with_their_includes(cluster, index):
    repository = {
        "requirements.txt": f"--index-url {index.url}/cu121\n-r deps/gpu.txt\n-r absent.txt\n",
        "deps/gpu.txt": "torch==2.4.0\n-r more.txt\n-c limits.txt\n",
        "deps/more.txt": "plain\n",
        "deps/limits.txt": "filelock<4\n",
    }
    task = cluster.daemon(worker=NEW_GPU).run(repository=repository)
    assert task.installed["torch"].startswith("2.4.0+cu12")
    assert "plain" in task.installed
    assert "skipped `-r absent.txt`" in said(task)


@pytest.mark.release
def test_a_wheel_that_does_not_match_its_hash_fails_the_task(cluster, index):
    def tamper(handler):
        if handler.path.startswith("/whl/cpu/torch-") and handler.path.endswith(".whl"):
            return handler.reply(200, index.files[f"/simple/torch-2.4.0-{TAG}.whl"])
        return False

    index.intercept = tamper
    task = cluster.daemon(worker="cpu").run("torch==2.4.0", expect="failed")
    assert "its sha256 differs" in said(task)


def test_a_hash_locked_list_installs_with_every_hash_checked(cluster, index):
    def locked(name, version, path):
        return f"{name}=={version} \\\n    --hash=sha256:{hashlib.sha256(index.files[path]).hexdigest()}\n"

    text = (
        locked("filelock", "3.0", "/simple/filelock-3.0-py3-none-any.whl")
        + locked("nvidia-cublas-cu12", "12.1.3.1", "/simple/nvidia_cublas_cu12-12.1.3.1-py3-none-any.whl")
        + locked("torch", "2.4.0", f"/simple/torch-2.4.0-{TAG}.whl")
    )
    daemon = cluster.daemon(worker="cpu")
    wrong = daemon.run(text + locked("plain", "1.0", "/simple/trainer-1.0-py3-none-any.whl"), expect="failed")
    assert "plain==1.0" in wrong.status_message
    assert "the list lacks its file's sha256" in wrong.status_message
    built, cached = daemon.run(text), daemon.run(text)
    assert "Using Cached environment" in cached.log
    for task in (built, cached):
        assert task.installed["torch"] == "2.4.0+cpu"
        assert "nvidia-cublas-cu12" not in task.installed
        assert pins(task) == ["filelock==3.0", "torch==2.4.0"]


@pytest.mark.parametrize(
    "options",
    first_in_ci(
        {"config": "agent.cpu_only: true"},
        {"arguments": ["--cpu-only"]},
        {"arguments": ["--services-mode"]},
        {"environ": {"CLEARML_CUDA_VERSION": "0"}},
    ),
    ids=["agent.cpu_only", "--cpu-only", "--services-mode", "no CUDA allowed"],
)
def test_a_task_that_is_given_no_gpu_gets_the_cpu_build(cluster, options):
    options = {**options, "environ": {"CUDA_VERSION": "12.4", **options.get("environ", {})}}
    assert cluster.daemon(worker=NEW_GPU, **options).run("torch==2.4.0").installed["torch"] == "2.4.0+cpu"


@pytest.mark.release
def test_the_gpus_that_the_daemon_was_given_decide(cluster, tmp_path):
    """CUDA 12.8 builds of torch 2.8 have no kernels for Pascal."""
    smi = tmp_path / "nvidia-smi"
    smi.write_text("#!/bin/sh\necho 'GPU-aa, 570.133.07, 6.1'\necho 'GPU-bb, 570.133.07, 9.0'\n")
    smi.chmod(0o755)
    # Empty files end the loader's search, so a real driver on this machine has no say.
    for library in ("libcuda.so.1", "libnvidia-ml.so.1"):
        (tmp_path / library).touch()
    options = {"path": [tmp_path], "environ": {"LD_LIBRARY_PATH": str(tmp_path)}}
    daemons = [cluster.daemon(arguments=["--gpus", gpu], **options) for gpu in ("0", "1")]
    assert [daemon.run("torch==2.8.0").installed["torch"] for daemon in daemons] == [
        "2.8.0+cu126",
        "2.8.0+cu128",
    ]


@pytest.mark.release
def test_the_users_own_wheel_stays_and_is_recorded_as_it_was_given(cluster, index):
    line = "torch @ " + index.add(f"/vendor/torch-2.4.0+acme-{TAG}.whl")
    task = cluster.daemon(worker="cpu").run(line)
    assert (task.installed["torch"], pins(task)) == ("2.4.0+acme", [line])


def test_a_list_that_cannot_install_is_refused_with_its_line_before_any_download(cluster, index):
    task = cluster.daemon(worker=OLD_GPU).run("torch==2.4.0\nplain==9.0", expect="failed")
    assert task.field("status_reason") == "refused by agent-torch"
    assert "plain==9.0 (requirements:2)" in task.status_message
    assert index.downloads == []


def test_a_list_without_torch_is_the_agents_and_needs_no_torch_index(cluster, index):
    index.intercept = lambda handler: handler.path.startswith("/whl") and handler.reply(503)
    index.add("/simple/numpy-2.2.0-py3-none-any.whl")
    task = cluster.daemon(worker=OLD_GPU, settings={"strict": True}).run("plain\nnumpy")
    # numpy is one of its priority packages, so it comes in a step of its own.
    assert "Successfully installed numpy-2.2.0\n" in task.log
    assert "Successfully installed plain-1.0\n" in task.log
    assert "warning" not in said(task)
    assert pins(task) == ["numpy==2.2.0", "plain==1.0"]


@pytest.mark.release
def test_a_tasks_second_list_keeps_the_first_ones_torch_and_no_earlier_tasks(cluster, index):
    daemon = cluster.daemon(worker=OLD_GPU)
    daemon.run("torch==2.1.0")

    def run(outer, inner):
        repository = {"requirements.txt": outer, "inner/requirements.txt": inner}
        return daemon.run(repository=repository, working_dir="inner")

    assert run("plain", "trainer").installed["torch"] == "2.6.0+cu118"
    assert run("torch==2.4.0", "trainer").installed["torch"] == "2.4.0+cu118"
