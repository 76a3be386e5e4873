"""Every private place of the agent's is checked, and a change in one costs only its group of hooks."""

import ast
import json
import re
import shutil
import subprocess

import pytest

from agent_torch.plugin.hooks import Call
from agent_torch.plugin.patches import GROUPS
from tests.plugin.conftest import EACH_AGENT, OLD_GPU, said
from tests.support.agent import ROOT, agent_environment
from tests.support.releases import serve_stock_pages

MODULES = sorted((ROOT / "agent_torch" / "plugin").glob("*.py"))
ADAPTER = re.compile(r"adapter|patches|.*hooks")
DESCRIBE = """\
import os
from clearml_agent.commands.worker import Worker
from agent_torch.plugin.daemon_start import own_profile
from agent_torch.settings import load_settings

agent = Worker(config_file=os.environ["CLEARML_CONFIG_FILE"])
own_profile(agent, load_settings(agent_config=agent._session.config), in_containers=True)
"""


def private_members(module):
    """Name what a module takes from the private side of objects other than its own."""
    return {
        node.attr
        for node in ast.walk(ast.parse(module.read_text(encoding="utf-8")))
        if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr)
        if not (isinstance(node.value, ast.Name) and node.value.id == "self")
    }


def test_only_the_adapter_imports_the_agent_or_uses_its_private_members():
    outside = [module for module in MODULES if not ADAPTER.fullmatch(module.stem)]
    imports = re.compile(r"^ *(from|import) clearml_agent", re.MULTILINE)
    assert [module.name for module in outside if imports.search(module.read_text(encoding="utf-8"))] == []
    assert {module.name: used for module in outside if (used := private_members(module))} == {}


def test_each_private_member_that_we_use_has_a_point():
    checked = {point.member for group in GROUPS for point in group.points}
    assert set().union(*map(private_members, MODULES)) - checked == set()


def test_a_changed_argument_that_an_older_agent_lacks_is_ignored():
    call = Call(lambda requirements, **options: (requirements, options), ["torch"], {})
    assert call.proceed(requirements="six", existing_packages=None) == ("six", {})


@pytest.fixture
def renamed(tmp_path):
    """Copies the real agent with one name changed throughout. Returns the variables that select the copy."""

    def rename(name):
        package = next(agent_environment().glob("lib/*/site-packages/clearml_agent"))
        copy = shutil.copytree(package, tmp_path / "other" / package.name)
        for module in copy.rglob("*.py"):
            if name.encode() in (source := module.read_bytes()):
                module.write_bytes(re.sub(rf"\b{name}\b".encode(), f"{name}_renamed".encode(), source))
        return {"PYTHONPATH": str(copy.parent)}

    return rename


def status(daemon, *options):
    command = [daemon.prefix / "bin" / "agent-torch", "status", *options]
    return subprocess.run(command, env=daemon.environ, capture_output=True, text=True).stdout


def published_tags(daemon):
    (worker,) = daemon.cluster.server.call("workers.get_all")["workers"]
    return [tag for tag in worker.get("tags") or () if tag.startswith("agent-torch")]


@pytest.mark.slow
@pytest.mark.parametrize("version", EACH_AGENT)
def test_every_group_fits_the_tested_agents(cluster, version):
    facts = json.loads(status(cluster.daemon(version=version, started=False), "--json"))
    assert (facts["active"], facts["hooks_off"]) == (True, [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("member", "group"),
    [
        ("PackageManager._get_cache_manager", "venv cache"),
        pytest.param("UvConfig._is_sync", "lock tools", marks=pytest.mark.release),
        pytest.param("Worker._setup_package_api", "python", marks=pytest.mark.release),
        pytest.param("ResourceMonitor.send_report", "routing", marks=pytest.mark.release),
        pytest.param("Worker._get_docker_config_cmd", "containers", marks=pytest.mark.release),
    ],
)
def test_one_changed_member_switches_off_only_its_group_and_that_is_said(cluster, renamed, member, group):
    daemon = cluster.daemon(worker=OLD_GPU, environ=renamed(member.partition(".")[2]))
    task = daemon.run("torch==2.4.0")
    assert task.installed["torch"] == "2.4.0+cu118"
    assert bool(published_tags(daemon)) is (group != "routing")
    assert any(daemon.home.glob(".clearml/venvs-cache/*/pyvenv.cfg")) is (group != "venv cache")

    warning = re.compile(r"the hooks for (.*) are off, so .*: this agent has no (\S+)")
    for output in (daemon.log, said(task), status(daemon)):
        assert set(warning.findall(output)) == {(group, member)}, output
    facts = json.loads(status(daemon, "--check", "--json"))
    assert (facts["active"], [off["group"] for off in facts["hooks_off"]]) == (True, [group])
    assert {check["check"]: check["ok"] for check in facts["checks"]}["containers"] is (group != "containers")


@pytest.mark.slow
@pytest.mark.release
def test_a_daemon_whose_containers_would_run_the_stock_agent_publishes_nothing(cluster, renamed):
    daemon = cluster.daemon(worker=OLD_GPU, environ=renamed("_get_docker_config_cmd"), started=False)
    daemon.start_python("-c", DESCRIBE)
    assert daemon.exit_status() == 1
    assert "Undescribed: this agent has no Worker._get_docker_config_cmd" in daemon.log


@pytest.mark.slow
@pytest.mark.release
def test_an_agent_that_the_install_does_not_fit_is_not_patched_and_that_is_said(cluster, index, renamed):
    serve_stock_pages(index)
    daemon = cluster.daemon(worker=OLD_GPU, environ=renamed("_get_job_os_envs"))
    task = daemon.run("torch==2.4.0")
    cause = "this agent has no Worker._get_job_os_envs"
    assert f"not active, so torch is left to the agent: {cause}" in said(task)
    assert f"is not active: {cause}" in status(daemon)
    assert task.installed["torch"] == "2.4.0+cu124"
    assert published_tags(daemon) == []
