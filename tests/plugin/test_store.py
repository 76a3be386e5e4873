"""The store under a real daemon: its venv cache, its reused venv, and its containers' mounts."""

import shutil
from urllib.parse import quote

import pytest

from tests.plugin.conftest import EACH_AGENT, NEW_GPU, first_in_ci, said
from tests.support.releases import torch_downloads

pytestmark = pytest.mark.slow

TASK = "torch==2.4.0\ntorchvision\nplain"
IMPORT = "import torch, nvidia_cublas_cu12; assert torch.__version__ == '2.4.0+cu124'\n"
EDITS = {
    "in place": "open(torch.__file__, 'a').write('raise SystemExit(9)')",
    "by renaming": "import os; os.remove(torch.__file__); open(torch.__file__, 'w').write('exit(9)')",
}


def cached_packages(daemon):
    sites = (daemon.home / ".clearml" / "venvs-cache").glob("*/lib/*/site-packages")
    return {path.name.partition("-")[0] for site in sites for path in site.iterdir()}


@pytest.mark.parametrize("version", EACH_AGENT)
def test_the_venv_cache_holds_nothing_that_the_store_has_and_a_hit_links_it(cluster, index, version):
    daemon = cluster.daemon(worker=NEW_GPU, version=version)
    first = daemon.run(TASK, IMPORT)
    assert "pip" in cached_packages(daemon)
    assert not cached_packages(daemon) & {"torch", "torchvision", "triton", "nvidia_cublas_cu12", "plain"}
    daemon.run("torch==2.6.0")
    index.requests.clear()
    again = daemon.run(TASK, IMPORT)
    assert "Using Cached environment" in again.log
    assert not index.requests
    assert (again.installed, again.record) == (first.installed, first.record)


@pytest.mark.release
def test_a_link_to_lib_does_not_bring_the_stack_into_the_cache(cluster):
    daemon = cluster.daemon(worker=NEW_GPU)
    daemon.run("plain", "import os, sys; os.symlink('lib', sys.prefix + '/lib64')")
    daemon.run(TASK, IMPORT)
    assert not list((daemon.home / ".clearml" / "venvs-cache").glob("*/lib64/*/site-packages/torch"))
    assert "Using Cached environment" in daemon.run(TASK, IMPORT).log


@pytest.mark.release
def test_a_cached_venv_whose_stack_was_evicted_is_built_again(cluster, index):
    index.max_age = 0
    daemon = cluster.daemon(worker=NEW_GPU)
    first = daemon.run(TASK, IMPORT)
    shutil.rmtree(daemon.home / ".cache" / "agent-torch" / "wheels-1")
    # Another file, so that the old list of links would be of no use again.
    index.add("/simple/triton-3.0.0-py3-none-any.whl", files={"triton/new.py": ""})
    again = daemon.run(TASK, IMPORT)
    assert "the cached venv is built again: the store no longer has its wheels" in said(again)
    assert again.installed == first.installed
    assert "Using Cached environment" in daemon.run(TASK, IMPORT).log


@pytest.mark.parametrize("edit", first_in_ci(*EDITS))
def test_a_tasks_edit_reaches_no_later_task(cluster, index, edit):
    daemon = cluster.daemon(worker=NEW_GPU)
    daemon.run(TASK, IMPORT + EDITS[edit])
    in_the_same_venv = daemon.run(f"{TASK}\ntrainer", IMPORT + EDITS[edit])
    assert "changed, or with files missing: torch" in said(in_the_same_venv)
    assert "Using Cached environment" in daemon.run(TASK, IMPORT).log
    assert torch_downloads(index) == ["/whl/cu124 2.4.0+cu124"]


@pytest.mark.release
def test_a_hit_does_not_bring_back_the_wheel_that_the_list_names(cluster, index):
    (path,) = (
        path for path in index.files if path.startswith("/whl/cu124/torch-2.4") and path[-4:] == ".whl"
    )
    daemon = cluster.daemon(worker="cpu")
    built, cached = (daemon.run(index.origin + quote(path)) for _ in range(2))
    assert "Using Cached environment" in cached.log
    assert built.installed["torch"] == cached.installed["torch"] == "2.4.0+cpu"
