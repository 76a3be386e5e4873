import shutil
import subprocess

import pytest

from tests.support import tools
from tests.support.agent import ROOT, Cluster
from tests.support.releases import publish_releases

_LINUX = {"os": "linux", "arch": "x86_64", "glibc": "2.35", "python": "3.11"}
# Their drivers support CUDA 11.8 and 12.4. For torch 2.4 they get cu118 and cu124.
OLD_GPU = {**_LINUX, "accelerator": "cuda", "driver": "520.61.05", "devices": ["7.5"]}
NEW_GPU = {**_LINUX, "accelerator": "cuda", "driver": "550.90.07", "devices": ["8.0"]}


@pytest.fixture
def cluster(index, tmp_path):
    publish_releases(index)
    with Cluster(index, tmp_path) as cluster:
        yield cluster
    # Older agents cannot be told to skip their update check.
    assert set(cluster.server.refused) <= {"updates.clear.ml:443"}


@pytest.fixture(scope="session")
def distributions(tmp_path_factory):
    """A folder with this project's sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("project")
    shutil.copytree(
        ROOT, folder / "source", ignore=shutil.ignore_patterns(".*", "build", "dist", "*.egg-info")
    )
    build = [
        tools.virtual_environment("build") / "bin" / "python",
        "-m",
        "build",
        "--outdir",
        folder / "dist",
    ]
    subprocess.run([*build, folder / "source"], env=tools.REGISTRY_ENVIRON, check=True)
    return folder / "dist"


def said(task):
    """The plugin's lines in a task's log."""
    return "\n".join(line for line in task.log.splitlines() if line.startswith("agent-torch: "))


def pins(task):
    """The record, without what the agent installs for itself."""
    return sorted(
        line.replace("opt_", "opt-") for line in task.record if not line.lower().startswith("cython")
    )
