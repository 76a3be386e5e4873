"""A package is one file."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import agent_torch
from agent_torch.environment.distributions import installed_packages
from agent_torch.facts.stack import PROJECTS
from tests.install.environments import WORKERS
from tests.support import tools
from tests.support.releases import add_package, publish_bare_releases

TORCHWARP = {
    "about": "A compiled package that the product has never heard of.",
    "sources": ["This test"],
    "kind": "companion",
    "required": True,
    "pairs": {"1.0": "==2.4.0", "2.0": "==2.8.0"},
}


@pytest.fixture
def command(tmp_path, index):
    """Runs a copy of the product that has one more file."""
    package = shutil.copytree(Path(agent_torch.__file__).parent, tmp_path / "copy" / "agent_torch")
    (package / "data" / "projects" / "torchwarp.json").write_text(json.dumps(TORCHWARP))
    publish_bare_releases(index)
    for build in ("1.0+cpu", "1.0+cu118", "2.0+cpu"):
        index.add(f"/whl/{build.partition('+')[2]}/torchwarp-{build}-py3-none-any.whl")
    index.add("/simple/torchwarp-2.0-py3-none-any.whl")

    def run(*arguments, text="", worker="cpu", status=0):
        (tmp_path / "worker.json").write_text(json.dumps(WORKERS[worker]))
        done = subprocess.run(
            [sys.executable, "-m", "agent_torch", *map(str, arguments), "--index-url", index.url],
            input=text,
            capture_output=True,
            text=True,
            cwd=package.parent,
            env={
                **tools.installer_environ(index),
                "AGENT_TORCH_WORKER": str(tmp_path / "worker.json"),
                "AGENT_TORCH_STORAGE_URL": index.storage_url,
            },
        )
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    return run


def test_a_new_compiled_package_is_chosen_together_with_torch(command):
    assert "/cu118/torchwarp-1.0%2Bcu118" in command("resolve", "-", text="torchwarp", worker="old-gpu")
    assert "/cpu/torch-2.4.0%2Bcpu" in command("resolve", "-", text="torch\ntorchwarp<2")
    # It has no build for this worker's newest torch.
    assert "/cu118/torch-2.4.0%2Bcu118" in command("resolve", "-", text="torch\ntorchwarp", worker="gpu")
    assert "torchwarp 2.0 needs torch==2.8.0" in command(
        "resolve", "-", text="torch==2.4.0\ntorchwarp==2.0", status=1
    )


def test_it_is_settled_and_installed_when_only_another_package_needs_it(command, index, tmp_path):
    add_package(index, "trainer", "torchwarp")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    python = tmp_path / "venv" / "bin" / "python"
    command("install", "-", "--python", python, text="torch==2.4.0\ntrainer", worker="old-gpu")
    assert str(installed_packages(python)["torchwarp"].version) == "1.0+cu118"
    assert not [path for path in index.downloads if path.startswith("/simple/torch")]


def test_it_reaches_the_static_table(command, tmp_path):
    command("table", "build", "-o", tmp_path / "table.txt")
    assert "cu118/torchwarp-1.0%2Bcu118" in (tmp_path / "table.txt").read_text()


def test_a_kind_is_imported_only_for_a_list_that_has_such_a_package():
    program = "import sys, agent_torch; agent_torch.resolve(sys.argv[1], worker='cpu', offline=True)"
    program += "; print(*sys.modules)"

    def kinds(text):
        loaded = subprocess.check_output([sys.executable, "-c", program, text], text=True).split()
        return {row.kind for row in PROJECTS if f"agent_torch.projects.{row.kind}" in loaded}

    assert kinds("torch==2.8.0\ntqdm") == set()
    assert kinds("torch==2.8.0\ntorchvision\ntorch_scatter") == {"companion", "extension"}
