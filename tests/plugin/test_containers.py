"""configs/docker.conf, run by the scripts that the agent writes for docker and for Kubernetes.

No container runs. A new virtual environment of Python 3.8, as in the agent's default image, stands in for
one, and the parts of each script that would change the system are left out.
"""

import json
import os
import subprocess
import sys

import pytest

from tests.plugin.conftest import pins
from tests.support.agent import NEWEST_AGENT, ROOT
from tests.support.releases import publish_releases
from tests.support.tools import find_python

pytestmark = pytest.mark.slow

DOCKER = f"""\
#!{sys.executable}
import os, subprocess, sys
if sys.argv[1] == "run":
    words, script = sys.argv[2:-1], sys.argv[-1]
    environ = dict(os.environ)
    for option, value in zip(words, words[1:]):
        if option == "-e":
            environ.update([value.split("=", 1)])
    for option, value in zip(words, words[1:]):
        if option == "-v" and value.endswith(":" + environ["CLEARML_CONFIG_FILE"]):
            host, inside = value.split(":")
            script = script.replace(inside, host)
            environ["CLEARML_CONFIG_FILE"] = host
    sys.exit(subprocess.call(["bash", "-c", script], env=environ))
"""

POD_COMMAND = """\
import sys
from types import SimpleNamespace
from clearml_agent.glue.k8s import K8sIntegration
from clearml_agent.session import Session
glue = SimpleNamespace(
    _session=Session(only_load_config=True),
    container_bash_script=K8sIntegration.CONTAINER_BASH_SCRIPT[-3:],
    extra_bash_init_script="",
)
print(*K8sIntegration._create_bash_script_for_container(glue, sys.argv[1], None, None)[0])
"""


@pytest.fixture
def container_python(tmp_path, index):
    publish_releases(index, "cp38")
    subprocess.run([find_python("3.8"), "-m", "venv", tmp_path / "container"], check=True)
    return tmp_path / "container" / "bin" / "python"


@pytest.fixture
def example(distributions, tmp_path):
    text = (ROOT / "configs" / "docker.conf").read_text()
    return text.replace("/opt/agent-torch", str(distributions)).replace("/root/", f"{tmp_path}/")


def options_for(python):
    """The host has no plugin. The registries serve the container's own packages."""
    environ = {"LOCAL_PYTHON": str(python), "VIRTUALENV_PIP": "bundle", "VIRTUALENV_SYMLINK_APP_DATA": "0"}
    environ["PATH"] = os.pathsep.join([str(python.parent), os.environ["PATH"]])
    return {"plugin": False, "registries": True, "worker": "cpu", "environ": environ}


def docker_daemon(cluster, container_python, example, tmp_path, **options):
    docker = container_python.with_name("docker")
    docker.write_text(DOCKER)
    docker.chmod(0o755)
    mounts = ("sdk_cache", "pip_download", "vcs_cache", "venv_build", "venvs_cache")
    config = {
        "docker_init_bash_script": ["true"],
        "disable_ssh_mount": True,
        "docker_internal_mounts": {name: str(tmp_path / name) for name in mounts},
    }
    return cluster.daemon(
        config=f"{example}\nagent: {json.dumps(config)}",
        arguments=["--force-current-version", "--docker", "image"],
        **{**options_for(container_python), **options},
    )


@pytest.mark.release
def test_in_docker_mode_the_example_activates_the_plugin(cluster, container_python, example, tmp_path):
    daemon = docker_daemon(cluster, container_python, example, tmp_path)
    task = daemon.run("torch==2.4.0", binary="python", timeout=600)
    assert task.installed["torch"] == "2.4.0+cpu"
    assert "torch==2.4.0" in pins(task)


@pytest.mark.release
def test_where_the_plugin_is_required_a_failed_install_fails_the_task(cluster, container_python, tmp_path):
    example = (ROOT / "configs" / "docker-required.conf").read_text()
    example = example.replace("/opt/agent-torch", str(tmp_path / "no-wheels"))
    daemon = docker_daemon(cluster, container_python, example, tmp_path, registries=False)
    task = daemon.run("torch==2.4.0", binary="python", expect="failed")
    assert "agent-torch: error: not installed in this container" in task.log.splitlines()
    assert "Process failed, exit code 1" in task.log


@pytest.mark.release
def test_on_kubernetes_the_same_line_does(cluster, container_python, example):
    glue = cluster.daemon(config=example, started=False, **options_for(container_python))
    task = cluster.server.add_task("torch==2.4.0")
    environ = {
        **glue.environ,
        "K8S_GLUE_POD_AGENT_INSTALL_ARGS": f"=={NEWEST_AGENT}",
        "K8S_GLUE_DEF_EXEC_AGENT_ARGS": "--full-monitoring",
    }
    output = subprocess.check_output(
        [glue.prefix / "bin" / "python", "-c", POD_COMMAND, task.id], env=environ
    )
    subprocess.run(["bash", "-c", output.splitlines()[-1]], env=environ, check=True)
    assert (task.status, task.installed["torch"]) == ("completed", "2.4.0+cpu")
