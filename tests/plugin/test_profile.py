"""What a real agent's daemon publishes of itself, and whether it meets the needs of a real task."""

import json
import subprocess
import sys

import pytest

from agent_torch.fleet.profiles import read_profile
from tests.plugin.conftest import EACH_AGENT, said

pytestmark = pytest.mark.slow

PROGRAM = """\
import json, os
from unittest import mock

import attrs
from clearml_agent.commands.worker import Worker
from clearml_agent.glue.k8s import K8sIntegration

from agent_torch.fleet.profiles import profile_text
from agent_torch.plugin import daemon_start
from agent_torch.settings import load_settings
from agent_torch.worker import worker_for

agent = Worker(config_file=os.environ["CLEARML_CONFIG_FILE"])
config = agent._session.config
settings = load_settings(agent_config=config)
undescribed = attrs.evolve(settings, worker=None)
glue = object.__new__(K8sIntegration)
vars(glue).update(vars(agent), container_bash_script=glue.CONTAINER_BASH_SCRIPT)
cpu = worker_for(settings, cpu_only=True)


def published(agent=agent, settings=settings, in_containers=False, **environ):
    with mock.patch.dict(os.environ, environ):
        try:
            return profile_text(daemon_start.own_profile(agent, settings, in_containers=in_containers))
        except daemon_start.Undescribed as reason:
            return str(reason)


seen = {
    "plain": published(),
    "none": published(in_containers=True, CLEARML_AGENT_SKIP_PYTHON_ENV_INSTALL="1"),
    "script": published(in_containers=True, CLEARML_AGENT_CUSTOM_BUILD_SCRIPT="build.sh"),
    "uv": published(in_containers=True, CLEARML_AGENT_FORCE_UV="1"),
    "poetry": published(in_containers=True, CLEARML_AGENT_FORCE_POETRY="1"),
    "described glue": published(glue, AGENT_TORCH_POD_PACKAGE="plugin.whl"),
    "glue": published(glue, undescribed, AGENT_TORCH_POD_PACKAGE="plugin.whl"),
    "bare pods": published(glue),
}
with mock.patch.object(daemon_start, "machine_for", return_value=cpu):
    sibling = {"in_containers": True, "CLEARML_AGENT_DOCKER_HOST_MOUNT": "/host:/here"}
    seen["sibling"] = published(agent, undescribed, **sibling)
    seen["cpu sibling"] = published(agent, undescribed, CUDA_VISIBLE_DEVICES="none", **sibling)

print(json.dumps(seen))
"""


@pytest.mark.parametrize("version", EACH_AGENT)
def test_a_daemon_tells_only_what_it_knows(cluster, version):
    daemon = cluster.daemon(worker="t4", version=version, started=False)
    command = [daemon.prefix / "bin" / "python", "-c", PROGRAM]
    output = subprocess.check_output(command, env=daemon.environ, cwd=daemon.home, text=True)
    seen = json.loads(output.splitlines()[-1])

    plain, this_python = read_profile(seen["plain"]), "{}.{}.{}".format(*sys.version_info)
    assert (plain.worker.python, plain.pythons.fallback) == (this_python, this_python)
    assert (plain.installer, plain.worker.memory_gb, plain.uses_images) == ("pip", 16, False)
    installers = ["none", "script", "uv", "poetry"]
    assert [read_profile(seen[name]).installer for name in installers] == installers

    nodes = read_profile(seen["described glue"])
    assert (nodes.worker.devices, nodes.uses_images, nodes.pythons) == (("7.5",), True, None)
    assert "does not see its nodes" in seen["glue"]
    assert seen["bare pods"] == "pods have it only if their image does"
    assert "sees no GPU of the host's" in seen["sibling"]
    assert read_profile(seen["cpu sibling"]).worker.accelerator == "cpu"


def test_a_task_that_needs_more_is_refused_before_anything_is_built(cluster):
    daemon = cluster.daemon(worker="t4", started=False)
    need = {"section": "properties", "name": "agent_torch_gpu_memory_gb", "value": "40"}
    task = daemon.execute("plain", hyperparams={"properties": {need["name"]: need}}, expect="failed")
    assert "the task needs a GPU with 40 GB, and this worker has 16 GB" in said(task)
    assert not cluster.index.requests
