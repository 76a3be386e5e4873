"""A real daemon builds each task's environment with real pip."""

import hashlib

import pytest

from tests.plugin.conftest import NEW_GPU, OLD_GPU, pins, said
from tests.support.agent import AGENTS
from tests.support.releases import THIS_PYTHON, publish_releases, torch_downloads
from tests.support.tools import find_python

pytestmark = pytest.mark.slow

TAG = f"{THIS_PYTHON}-{THIS_PYTHON}-linux_x86_64"
FREEZE = "Torch[opt-einsum]==2.4.0+cu121\ntorchvision==0.19.0\nnvidia-cublas-cu12==12.1.3.1\nplain  # a; b\n"
PORTABLE = ["filelock==3.0", "opt-einsum==3.3", "plain==1.0", "torch==2.4.0", "torchvision==0.19.0"]


@pytest.mark.parametrize("version", AGENTS)
def test_each_agent_builds_caches_records_and_refuses(cluster, index, version):
    daemon = cluster.daemon(worker=OLD_GPU, version=version)

    built = daemon.run(FREEZE)
    assert (built.installed["torch"], built.installed["torchvision"]) == ("2.4.0+cu118", "0.19.0+cu118")
    assert "nvidia-cublas-cu12" not in built.installed
    assert "driver 520.61.05" in said(built)
    assert "dropped nvidia-cublas-cu12" in said(built)
    assert sum("download" not in line and "unpack" not in line for line in said(built).splitlines()) < 8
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
    assert "DO NOT MATCH THE HASHES" in wrong.log
    task = daemon.run(text)
    assert task.installed["torch"] == "2.4.0+cpu"
    assert pins(task) == ["filelock==3.0", "torch==2.4.0"]


@pytest.mark.parametrize(
    "options",
    [
        {"arguments": ["--cpu-only"]},
        {"arguments": ["--services-mode"]},
        {"config": "agent.cpu_only: true"},
        {"environ": {"CLEARML_CUDA_VERSION": "0"}},
    ],
    ids=["--cpu-only", "--services-mode", "agent.cpu_only", "no CUDA allowed"],
)
def test_a_task_that_is_given_no_gpu_gets_the_cpu_build(cluster, options):
    options = {**options, "environ": {"CUDA_VERSION": "12.4", **options.get("environ", {})}}
    assert cluster.daemon(worker=NEW_GPU, **options).run("torch==2.4.0").installed["torch"] == "2.4.0+cpu"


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


@pytest.mark.parametrize(("release", "store_gb", "pip"), [("3.8", "0", "22.2.2"), ("3.9", "1", "20.1.1")])
def test_a_pip_too_old_for_a_wheel_is_upgraded_if_it_must_install_it(cluster, index, release, store_gb, pip):
    """The task's Python decides too, whatever the description says."""
    publish_releases(index, f"cp{release.replace('.', '')}", "manylinux_2_28_x86_64")
    index.add("/simple/stubborn-1.0-py3-none-any.whl", ["filelock<3"])
    cluster.publish_pip("22.2.2")
    environ = {"AGENT_TORCH_WHEEL_CACHE_GB": store_gb}
    daemon = cluster.daemon(worker=NEW_GPU, python=find_python(release), environ=environ)
    task = daemon.run("torch==2.4.0\nfilelock==3.0\nstubborn")
    assert (task.installed["torch"], task.installed["pip"]) == ("2.4.0+cu124", pip)


def test_the_users_own_wheel_stays_and_is_recorded_as_it_was_given(cluster, index):
    line = "torch @ " + index.add(f"/vendor/torch-2.4.0+acme-{TAG}.whl")
    task = cluster.daemon(worker="cpu").run(line)
    assert (task.installed["torch"], pins(task)) == ("2.4.0+acme", [line])


def test_a_priority_package_finds_the_right_torch_in_place(cluster, index):
    daemon = cluster.daemon(worker=OLD_GPU, config='agent.package_manager.priority_packages: ["trainer"]')
    assert daemon.run("trainer\ntorch==2.4.0").installed["torch"] == "2.4.0+cu118"
    assert torch_downloads(index) == ["/whl/cu118 2.4.0+cu118"]
