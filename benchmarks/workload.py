"""What is measured: this checkout as a user installs it, one worker and one request."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import attrs

from agent_torch.worker.description import load_worker
from benchmarks.index import PROJECTS, ROOT
from tests.support import tools

AGENT = "3.0.3"
DRIVER = "570.86.10"
REQUIREMENTS = "".join(f"{project}\n" for project in PROJECTS)


@attrs.frozen
class Workload:
    """``prefix`` is an environment with the agent and agent-torch, and ``worker`` a description's file."""

    prefix: Path
    worker: Path
    requirements: Path

    @property
    def python(self):
        return self.prefix / "bin" / "python"

    def resolve(self, requirements=None):
        command = self.prefix / "bin" / "agent-torch"
        return [command, "resolve", requirements or self.requirements, "--worker", self.worker]


def install(folder):
    """Not editable, and with bytecode."""
    source, prefix = folder / "source", folder / "agent"
    # A build leaves files in its folder, and would pack the stale ones of an earlier build.
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))
    pip = [prefix / "bin" / "python", "-m", "pip", "install", f"clearml-agent=={AGENT}", source]
    for command in ([sys.executable, "-m", "venv", prefix], pip):
        done = subprocess.run(command, env=tools.REGISTRY_ENVIRON, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"cannot install this checkout:\n{done.stdout}{done.stderr}")

    worker = attrs.evolve(load_worker("a100"), driver=DRIVER, python="{}.{}".format(*sys.version_info))
    workload = Workload(prefix, folder / "worker.json", folder / "requirements.txt")
    workload.worker.write_text(json.dumps(worker.to_json()))
    workload.requirements.write_text(REQUIREMENTS)
    return workload
