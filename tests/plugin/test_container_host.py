"""What the host prepares for its containers, without an engine."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from agent_torch.cli.main import main
from agent_torch.downloads.store_folder import OUTBOX_LINK, STORE_LINK
from agent_torch.plugin import container_host
from agent_torch.plugin.container_host import ContainerHost
from agent_torch.plugin.scripts import launch
from agent_torch.settings import load_settings
from tests.support.agent import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="containers are Linux's")


def host_with(block, host_mount=""):
    config = {"agent": {"package_manager": {"agent_torch": block}}}
    host = ContainerHost(load_settings(agent_config=config), host_mount)
    host.prepare()
    return host, host.block_for(config)


def volumes(host, tmp_path):
    """Map each path in the container to its source and mode."""
    rows = (volume.split(":") for volume in host.mounts(tmp_path / "agent.cfg")[1::2])
    return {target: (Path(source), *mode) for source, target, *mode in rows}


def test_all_that_a_container_is_given_runs_on_the_oldest_python():
    assert container_host.too_new() == []


def test_the_launcher_the_host_and_the_package_agree_on_the_oldest_python():
    assert launch.OLDEST_PYTHON == container_host.OLDEST_PYTHON
    assert "python_requires = >={}.{}\n".format(*launch.OLDEST_PYTHON) in (ROOT / "setup.cfg").read_text()


def test_the_launcher_and_the_host_agree_on_the_mounts():
    assert str(container_host.MOUNTS) == launch.MOUNTS


def test_the_launcher_and_the_store_agree_on_the_links():
    assert set(launch.HOST_FOLDERS) == {STORE_LINK, OUTBOX_LINK}


def test_the_bundle_is_made_once_for_any_user_and_needs_only_requests(tmp_path):
    # Once it is imported, it passes for its own version module.
    importlib.import_module("furl")
    old = os.umask(0o077)
    try:
        bundle = container_host.bundle_in(tmp_path)
    finally:
        os.umask(old)
    assert {path.stat().st_mode & 0o777 for path in (bundle, *bundle.rglob("*"))} == {0o755}
    made = (bundle / "bin" / "uv").stat().st_ino
    assert (container_host.bundle_in(tmp_path) / "bin" / "uv").stat().st_ino == made
    program = "import attrs, charset_normalizer, furl, packaging.tags, tomli, agent_torch.record.formats"
    subprocess.run([sys.executable, "-S", "-B", "-c", program], cwd=bundle, check=True)


def test_a_carried_module_counts_and_not_its_metadata(monkeypatch):
    monkeypatch.setitem(container_host.CARRIED, "without-metadata", ("six",))
    assert container_host.too_new() == []


def test_status_fails_where_the_host_lacks_what_containers_need(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("agent_torch.cli.readiness.readiness", lambda *_, **__: [])
    monkeypatch.setitem(container_host.CARRIED, "removed", ("removed",))
    assert main(["status", "--check"]) == 1
    output = capsys.readouterr().out
    assert "FAILED  containers removed is not installed on the host [plugin-absent]" in output


def test_the_hosts_files_and_variables_reach_the_container_which_writes_only_the_outbox(
    tmp_path, monkeypatch
):
    for name in ("wheels.txt", "wheels.facts.json"):
        (tmp_path / name).write_text(name)
    (tmp_path / "mirror").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AGENT_TORCH_NEAREST", "true")
    secret = "https://me:hunter2@example.invalid/whl"
    block = {
        "table": "wheels.txt",
        "index-url": ["mirror", secret],
        "find_links": ["/in/image"],
        "worker": "t4",
    }
    host, inside = host_with({**block, "nearest": False})
    table, mirror = Path(inside.pop("table")), f"/.agent-torch/host{tmp_path}/mirror"
    assert inside == {
        "index_url": [f"file://{mirror}", secret],
        "find_links": ["/in/image"],
        "worker": "t4",
        "nearest": "true",
    }
    mounts = volumes(host, tmp_path)
    assert mounts[mirror] == (tmp_path / "mirror", "ro")
    copy = mounts["/.agent-torch/files"][0] / table.relative_to("/.agent-torch/files")
    assert (copy.read_text(), copy.with_suffix(".facts.json").read_text()) == (
        "wheels.txt",
        "wheels.facts.json",
    )
    assert [target for target, (_, *mode) in mounts.items() if not mode] == ["/.agent-torch/outbox"]
    assert mounts["/.agent-torch/outbox"][0].parent.stat().st_mode & 0o077 == 0


def test_a_daemon_in_a_container_keeps_all_in_the_folder_that_the_engine_knows(tmp_path, capsys):
    shared = tmp_path / "shared"
    (shared / "wheels").mkdir(parents=True)
    host, inside = host_with({"find_links": [str(shared / "wheels"), str(tmp_path)]}, f"/node:{shared}")
    assert {source.parts[1] for source, *_ in volumes(host, tmp_path).values()} == {"node"}
    assert inside["find_links"] == [f"/.agent-torch/host{shared}/wheels", str(tmp_path)]
    assert f"docker cannot mount {tmp_path}," in capsys.readouterr().out
