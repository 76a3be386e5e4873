"""Torch that only another package asks for."""

import sys

import pytest

from tests.plugin.conftest import OLD_GPU, first_in_ci, pins, said
from tests.support.releases import publish_releases, torch_downloads
from tests.support.tools import find_python

pytestmark = pytest.mark.slow

# A project whose build needs nothing from an index.
BACKEND = """\
import shutil
def build_wheel(folder, *args, **kwargs):
    shutil.copy("trainer-1.0-py3-none-any.whl", folder)
    return "trainer-1.0-py3-none-any.whl"
"""
PROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'


@pytest.mark.parametrize("release", ["3.8", "3.11", "3.12"], ids=["pip 20.1", "pip 22.2 legacy", "pip 25"])
@pytest.mark.release
def test_unlisted_torch_is_the_newest_that_runs_under_each_default_pip(cluster, index, release):
    publish_releases(index, f"cp{release.replace('.', '')}")
    python = sys.executable if sys.version.startswith(f"{release}.") else find_python(release)
    daemon = cluster.daemon(worker=OLD_GPU, python=python)
    assert "torch" not in daemon.run("plain").installed
    task = daemon.run("trainer")
    assert task.installed["torch"] == "2.6.0+cu118"
    assert torch_downloads(index) == ["/whl/cu118 2.6.0+cu118"]
    assert pins(task) == ["filelock==3.0", "plain==1.0", "torch==2.6.0", "trainer==1.0"]


@pytest.mark.release
def test_a_folder_that_needs_torch_gets_the_workers_build(cluster, index):
    repository = {
        "requirements.txt": "plain\n./package\n",
        "package/pyproject.toml": PROJECT,
        "package/backend.py": BACKEND,
        "package/trainer-1.0-py3-none-any.whl": index.files["/simple/trainer-1.0-py3-none-any.whl"],
    }
    task = cluster.daemon(worker=OLD_GPU).run(repository=repository)
    assert (task.installed["trainer"], task.installed["torch"]) == ("1.0", "2.6.0+cu118")
    assert torch_downloads(index) == ["/whl/cu118 2.6.0+cu118"]


@pytest.mark.release
def test_an_unlisted_companion_follows_the_listed_torch(cluster, index):
    index.add("/simple/detector-1.0-py3-none-any.whl", ["torchvision"])
    task = cluster.daemon(worker=OLD_GPU).run("detector\ntorch==2.4.0")
    assert (task.installed["torch"], task.installed["torchvision"]) == ("2.4.0+cu118", "0.19.0+cu118")


@pytest.mark.release
def test_a_package_whose_torch_cannot_run_here_fails_the_task(cluster, index):
    index.add("/simple/eager-1.0-py3-none-any.whl", ["torch>=2.8"])
    daemon = cluster.daemon(worker=OLD_GPU)
    assert "eager" in said(daemon.run("eager", expect="failed"))
    assert "torch" not in daemon.run("plain").installed
    assert torch_downloads(index) == []


@pytest.mark.parametrize("release", first_in_ci("3.11", "3.12"), ids=["pip 22.2 legacy", "pip 25"])
def test_pins_hold_and_packages_settle_torch_from_one_task_to_the_next(cluster, index, release):
    """Agent 3.0 builds each task in the venv of the last, and skips the lines that it finds installed."""
    tag = f"cp{release.replace('.', '')}"
    publish_releases(index, tag)
    index.add(f"/whl/cu118/torch-2.6.0+cu118-{tag}-{tag}-linux_x86_64.whl", ["sympy==1.13.1"])
    for version in ("1.12", "1.13.1"):
        index.add(f"/simple/sympy-{version}-py3-none-any.whl")
    index.add("/simple/server-1.0-py3-none-any.whl", ["torch==2.1.0", "torchvision"])
    python = sys.executable if sys.version.startswith(f"{release}.") else find_python(release)
    daemon = cluster.daemon(worker=OLD_GPU, python=python, settings={"strict": True})

    first = daemon.run("sympy==1.12\ntrainer")
    assert "sympy==1.12" in pins(first)
    assert first.installed["torch"] == ("2.6.0+cu118" if release == "3.11" else "2.4.0+cu118")

    second = daemon.run("torch\nsympy==1.12\nserver")
    expected = {"sympy": "1.12", "torch": "2.1.0+cu118", "torchvision": "0.16.0+cu118"}
    assert second.installed.items() >= expected.items()
    assert len(torch_downloads(index)) == 2
