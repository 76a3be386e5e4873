"""What others leave to a task: an image's torch, a cached venv, the last task's venv, a record."""

import json
import subprocess
import sys
import zipfile
from io import BytesIO

import pytest

from tests.plugin.conftest import NEW_GPU, OLD_GPU, pins, said
from tests.support.agent import default_pip, python_release
from tests.support.releases import THIS_PYTHON, serve_stock_pages, torch_downloads, torch_files
from tests.support.wheels import build_wheel

pytestmark = pytest.mark.slow

TAG = f"{THIS_PYTHON}-{THIS_PYTHON}-linux_x86_64"


@pytest.mark.release
def test_a_record_replays_on_another_kind_of_worker_and_back(cluster):
    gpu, cpu = cluster.daemon(worker=NEW_GPU), cluster.daemon(worker="cpu")
    first = gpu.run("torch==2.4.0\ntorchvision")
    second = cpu.run(first.requirements)
    third = cluster.daemon(worker=NEW_GPU).run(second.requirements)
    assert [task.installed["torch"] for task in (first, second, third)] == [
        "2.4.0+cu124",
        "2.4.0+cpu",
        "2.4.0+cu124",
    ]
    assert "triton" not in second.installed
    assert (
        pins(first) == pins(second) == pins(third) == ["filelock==3.0", "torch==2.4.0", "torchvision==0.19.0"]
    )


@pytest.mark.release
def test_workers_that_share_a_venv_cache_get_only_what_fits_them(cluster, tmp_path):
    shared = {"CLEARML_AGENT_VENV_CACHE_PATH": str(tmp_path / "venvs")}
    stock = cluster.daemon(environ={**shared, "CLEARML_AGENT_PACKAGE_PYTORCH_RESOLVE": "none"})
    tasks = [stock.run("torch==2.4.0")]
    twin = {**OLD_GPU, "devices": ["7.5", "7.5"]}
    # The one with another store must fill it once, and spoils nothing for the others.
    for worker, store in ((OLD_GPU, "a"), (NEW_GPU, "a"), (twin, "a"), (twin, "b"), (OLD_GPU, "a")):
        environ = {**shared, "AGENT_TORCH_CACHE_DIR": str(tmp_path / store)}
        tasks.append(cluster.daemon(worker=worker, environ=environ).run("torch==2.4.0"))
    assert [(task.installed["torch"], "Using Cached environment" in task.log) for task in tasks] == [
        ("2.4.0", False),
        ("2.4.0+cu118", False),
        ("2.4.0+cu124", False),
        ("2.4.0+cu118", True),
        ("2.4.0+cu118", False),
        ("2.4.0+cu118", True),
    ]


@pytest.mark.release
def test_the_previous_tasks_build_is_replaced_if_wrong_and_kept_if_right(cluster, index):
    """A task's own variable decides the back end. Agent 3.0 builds each task in the venv of the last."""
    daemon = cluster.daemon(worker=NEW_GPU, config="agent.enable_task_env: true")
    serve_stock_pages(index)
    stock = daemon.run("torch==2.4.0", environ={"AGENT_TORCH_ENABLED": "false"})
    assert said(stock) == ""
    assert "PyTorch: Adding index" in stock.log
    forced = daemon.run("torch==2.4.0", environ={"AGENT_TORCH_BACKEND": "cu118"})
    usual = daemon.run("torch==2.4.0")
    again = daemon.run("torch==2.4.0\nplain")
    assert [task.installed["torch"] for task in (forced, usual, again)] == [
        "2.4.0+cu118",
        "2.4.0+cu124",
        "2.4.0+cu124",
    ]
    assert torch_downloads(index)[-2:] == ["/whl/cu118 2.4.0+cu118", "/whl/cu124 2.4.0+cu124"]


@pytest.mark.release
def test_a_torch_that_an_earlier_task_left_is_not_cached_as_our_choice(cluster):
    daemon = cluster.daemon(worker=NEW_GPU, config="agent.enable_task_env: true")
    daemon.run("torch==2.4.0", environ={"AGENT_TORCH_BACKEND": "cpu"})
    unrelated = daemon.run("plain")
    assert pins(unrelated) == ["filelock==3.0", "plain==1.0", "torch==2.4.0"]
    assert daemon.run(unrelated.record).installed["torch"] == "2.4.0+cu124"
    assert "Using Cached environment" in daemon.run("plain").log


@pytest.fixture
def image(tmp_path):
    """The options of a daemon whose tasks inherit these wheels, as they would an image's packages."""

    def with_wheels(*wheels):
        environ = {"PYTHONUSERBASE": str(tmp_path / "image")}
        site = subprocess.run([sys.executable, "-m", "site", "--user-site"], env=environ, capture_output=True)
        for wheel in wheels:
            zipfile.ZipFile(BytesIO(wheel)).extractall(site.stdout.decode().strip())
        return {"environ": environ, "config": "agent.package_manager.system_site_packages: true"}

    return with_wheels


def test_an_images_torch_that_fits_is_kept_with_its_companions(cluster, index, image):
    options = image(
        build_wheel(f"torch-2.1.0a0+32f93b1-{TAG}.whl", files=torch_files("2.1.0a0", "cu121")),
        build_wheel(f"torchvision-0.16.0a0-{TAG}.whl", ["torch"]),
    )
    task = cluster.daemon(worker=NEW_GPU, **options).run("torch==2.1.0a0+32f93b1\ntorchvision\ntrainer")
    assert (task.installed["torch"], task.installed["torchvision"]) == ("2.1.0a0+32f93b1", "0.16.0a0")
    assert not any("/torch" in path for path in index.downloads)
    assert {"torch==2.1.0a0+32f93b1", "torchvision==0.16.0a0"} <= set(task.record)


@pytest.mark.release
def test_a_conda_images_record_differs_from_the_stock_one_only_in_its_torch_pins(cluster, index, image):
    def from_conda(stem, files=()):
        origin = {"url": f"file:///no/such/conda-bld/{stem}/work", "dir_info": {}}
        files = {**dict(files), f"{stem}.dist-info/direct_url.json": json.dumps(origin)}
        return build_wheel(f"{stem}-{TAG}.whl", files=files)

    serve_stock_pages(index)
    options = image(from_conda("torch-2.4.0", torch_files("2.4.0", "cu121")), from_conda("filelock-3.0"))
    stock = cluster.daemon(settings={"enabled": False}, **options).run("torch\nfilelock")
    frozen = "torch @ file:///no/such/conda-bld/torch-2.4.0/work"
    assert {frozen, "filelock @ file:///no/such/conda-bld/filelock-3.0/work"} <= set(stock.record)

    ours = cluster.daemon(worker=NEW_GPU, **options).run(
        [line for line in stock.record if " @ file:" in line]
    )
    assert set(ours.record) - set(stock.record) == {"torch==2.4.0"}
    assert frozen not in ours.record
    assert not torch_downloads(index)


@pytest.mark.release
def test_an_images_torch_that_cannot_run_here_is_not_kept(cluster, image):
    options = image(build_wheel(f"torch-2.4.0-{TAG}.whl", files=torch_files("2.4.0", "cu121")))
    task = cluster.daemon(worker=OLD_GPU, **options).run(
        "torch==2.4.0", "import torch; print(torch.__version__)"
    )
    assert task.installed["torch"] == "2.4.0+cu118"


def test_a_shared_interpreter_keeps_a_working_torch_that_meets_the_lines(cluster, index, tmp_path):
    python = tmp_path / "shared" / "bin" / "python"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", python.parents[1]], check=True)
    (pip,) = cluster.publish_pip(default_pip(python_release(python))).glob("*.whl")
    files = {**torch_files("2.4.0", "cu121"), "torch-2.4.0+cu121.dist-info/INSTALLER": "pip"}
    torch = build_wheel(f"torch-2.4.0+cu121-{TAG}.whl", files=files)
    for wheel in (pip, BytesIO(torch)):
        zipfile.ZipFile(wheel).extractall(next(python.parents[1].glob("lib/*/site-packages")))
    daemon = cluster.daemon(worker=NEW_GPU, environ={"CLEARML_AGENT_SKIP_PIP_VENV_INSTALL": str(python)})

    for text in ("torch==2.4.0", "torch\ntorchvision\ntrainer"):
        task = daemon.run(text)
        assert (task.python, task.installed["torch"]) == (str(python), "2.4.0+cu121")
    assert (task.installed["torchvision"], task.installed["trainer"]) == ("0.19.0+cu121", "1.0")
    assert torch_downloads(index) == []
    assert daemon.run("torch==2.6.0").installed["torch"] == "2.6.0+cu124"
