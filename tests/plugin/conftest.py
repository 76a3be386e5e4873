import base64
import shutil
import subprocess
from typing import NamedTuple

import pytest

from tests.support import tools
from tests.support.agent import AGENTS, NEWEST_AGENT, ROOT, Cluster
from tests.support.releases import publish_releases

_LINUX = {"os": "linux", "arch": "x86_64", "glibc": "2.35", "python": "3.11"}
# Their drivers support CUDA 11.8 and 12.4. For torch 2.4 they get cu118 and cu124.
OLD_GPU = {**_LINUX, "accelerator": "cuda", "driver": "520.61.05", "devices": ["7.5"]}
NEW_GPU = {**_LINUX, "accelerator": "cuda", "driver": "550.90.07", "devices": ["8.0"]}


def first_in_ci(first, *others):
    """Parameters of which CI runs the first. The others wait for a release."""
    rows = [other if isinstance(other, tuple) else (other,) for other in others]
    return [first, *(pytest.param(*row, marks=pytest.mark.release) for row in rows)]


EACH_AGENT = first_in_ci(NEWEST_AGENT, *AGENTS[:-1])


@pytest.fixture
def cluster(index, tmp_path):
    publish_releases(index)
    with Cluster(index, tmp_path) as cluster:
        yield cluster
    # Older agents cannot be told to skip their update check.
    assert set(cluster.server.refused) <= {"updates.clear.ml:443"}


class GitServer(NamedTuple):
    """Its address, the agent's settings with its login, and the variables that lead git there."""

    url: str
    config: str
    environ: dict


@pytest.fixture
def git(index, tmp_path):
    """A server with the test's folders. git is told to take its address, with the password, for those."""
    server = index.origin.partition("://")[2]
    rule = {
        "COUNT": "1",
        "KEY_0": f"url.file://{tmp_path}/.insteadOf",
        "VALUE_0": f"https://me:hunter2@{server}/",
    }
    environ = {f"GIT_CONFIG_{name}": value for name, value in rule.items()}
    return GitServer(f"git+https://{server}", "agent { git_user: me, git_pass: hunter2 }", environ)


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


def demand_login(index, folder):
    """Have the index refuse this folder to anyone but ``with_login``."""
    login = "Basic " + base64.b64encode(b"reader:hunter2").decode()

    def guard(handler):
        is_stranger = handler.path.startswith(folder) and handler.headers.get("Authorization") != login
        return is_stranger and handler.reply(401)

    index.intercept = guard


def with_login(url):
    return url.replace("://", "://reader:hunter2@")


def said(task):
    """The plugin's lines in a task's log."""
    return "\n".join(line for line in task.log.splitlines() if line.startswith("agent-torch: "))


def pins(task):
    """The record, without what the agent installs for itself."""
    return sorted(
        line.replace("opt_", "opt-") for line in task.record if not line.lower().startswith("cython")
    )
