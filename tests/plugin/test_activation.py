"""The .pth, its hook and the status command."""

import json
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

from agent_torch.cli.main import main
from agent_torch.plugin import activation
from tests.plugin.conftest import EACH_AGENT
from tests.support.agent import ROOT, agent_environment

START_UP = """\
import os, site, sys
# Reading any .pth loads what these do.
open(os.devnull).close(), open(os.devnull, encoding="utf-8-sig").close(), __import__("locale")
before = set(sys.modules), len(sys.meta_path)
site.addsitedir(sys.argv[1])
site.addsitedir(sys.argv[1])
"""


@pytest.fixture
def run_with_hook(tmp_path):
    """Run a program in a Python that has nothing but our two start-up files, and what the test adds."""
    for name in ("agent_torch.pth", "_agent_torch_hook.py"):
        shutil.copy(ROOT / name, tmp_path)

    def run(program):
        command = [sys.executable, "-I", "-S", "-c", START_UP + program, tmp_path]
        return subprocess.run(command, capture_output=True, text=True, check=True)

    return run


def test_start_up_arms_one_hook_and_imports_nothing_else(run_with_hook):
    program = "print(*set(sys.modules) - before[0], len(sys.meta_path) - before[1])"
    assert run_with_hook(program).stdout == "_agent_torch_hook 1\n"


def test_the_agent_runs_on_when_the_plugin_cannot_be_imported(run_with_hook, tmp_path):
    (tmp_path / "clearml_agent" / "commands").mkdir(parents=True)
    (tmp_path / "clearml_agent" / "commands" / "worker.py").write_text("print('loaded')")
    outcome = run_with_hook("import clearml_agent.commands.worker")
    assert outcome.stdout == "loaded\n"
    assert outcome.stderr.startswith("agent-torch: not active, because it cannot be imported")


def test_status_without_an_agent_says_so_and_still_shows_the_settings(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(activation, "agent_version", lambda: None)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AGENT_TORCH_INDEX_URL", "https://me:hunter2@mirror.test")
    (tmp_path / "clearml.conf").write_text("agent.package_manager.agent_torch.backend: cu126")
    assert main(["status"]) == 1
    output = capsys.readouterr().out
    assert "is not active: clearml-agent is not installed" in output
    rows = [" ".join(line.split()) for line in output.splitlines()]
    assert "backend cu126 (from agent.package_manager.agent_torch.backend)" in rows
    assert "degrade_after never" in rows
    assert "index_url https://****@mirror.test (from AGENT_TORCH_INDEX_URL)" in rows


@pytest.mark.slow
@pytest.mark.parametrize("version", EACH_AGENT)
def test_status_beside_a_real_agent(version, tmp_path):
    def ask(**variables):
        command = [agent_environment(version) / "bin" / "agent-torch", "status", "--json"]
        outcome = subprocess.run(command, env={"HOME": str(tmp_path), **variables}, capture_output=True)
        return outcome.returncode, json.loads(outcome.stdout)

    code, facts = ask()
    assert (code, facts["format"], facts["active"], facts["agent"]) == (0, 1, True, version)
    code, facts = ask(CLEARML_AGENT_PACKAGE_PYTORCH_RESOLVE="none")
    assert (code, facts["reason"]) == (1, "it is switched off by CLEARML_AGENT_PACKAGE_PYTORCH_RESOLVE")


@pytest.mark.slow
def test_the_wheel_that_is_built_from_the_sdist_has_the_pth_at_its_top(distributions):
    with tarfile.open(next(distributions.glob("*.tar.gz"))) as sdist:
        assert any(name.endswith("/configs/pod-template.yaml") for name in sdist.getnames())
    with zipfile.ZipFile(next(distributions.glob("*.whl"))) as wheel:
        top = {name.split("/")[0] for name in wheel.namelist() if ".dist-info" not in name}
    assert top == {"agent_torch", "agent_torch.pth", "_agent_torch_hook.py"}
