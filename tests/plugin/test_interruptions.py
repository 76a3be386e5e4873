"""A task whose build is interrupted spoils neither the venv that the next one reuses, nor the cache."""

import random
import shutil
import sys
from pathlib import Path

import pytest

from tests.support import tools
from tests.support.interruptions import (
    BEFORE_ANY_CHANGE,
    CASES,
    SEED,
    STEPS,
    Saboteur,
    family_of,
    flaws_in,
    imported_version,
    in_turn,
    is_running,
    publish,
)

pytestmark = pytest.mark.slow

PROGRAM = "import plain, torch; print('ran with', torch.__version__, plain.__version__)"


def daemon_with(installer, cluster, environ):
    environ = {**environ, "PIP_RETRIES": "0", "PIP_RESUME_RETRIES": "0", "UV_HTTP_RETRIES": "0"}
    if installer != "uv":
        release = {"pip 22.2 legacy": "3.11", "pip 25": "3.12"}[installer]
        python = sys.executable if sys.version.startswith(f"{release}.") else tools.find_python(release)
        return cluster.daemon(worker="cpu", environ=environ, python=python)
    uv = tools.virtual_environment("uv") / "bin" / "uv"
    (folder := cluster.folder / "programs").mkdir()
    (folder / "uv").symlink_to(uv)
    config = "agent.package_manager { type: uv, uv_replace_pip: true }"
    return cluster.daemon(worker="cpu", config=config, environ=environ, path=[folder])


def faults_at(step):
    return [fault for each, fault in CASES if each == step]


def builder_of(daemon):
    """The process that the daemon has started for a task."""
    commands = {pid: Path(f"/proc/{pid}/cmdline").read_bytes() for pid in family_of(daemon.pid)}
    return next(pid for pid, command in commands.items() if b"\0execute\0" in command)


@pytest.mark.parametrize(
    ("installer", "step", "faults"),
    [
        ("pip 22.2 legacy", "place", ["SIGKILL"]),
        *(
            pytest.param(installer, step, faults_at(step), marks=pytest.mark.release)
            for installer, step in in_turn(["uv", "pip 22.2 legacy", "pip 25"], STEPS)
        ),
    ],
)
def test_the_task_after_an_interrupted_one_runs_in_a_whole_venv(
    cluster, index, tmp_path, installer, step, faults
):
    chance = random.Random(f"{SEED} {installer} {step}")
    builds = tmp_path / "queue0" / ".clearml" / "venvs-builds"
    saboteur = Saboteur(tmp_path / "faults", builds, index)
    for path in [path for path in index.files if "/torch-" in path]:
        del index.files[path]
    store = tmp_path / "cache" / "wheels-1"
    daemon = daemon_with(installer, cluster, {**saboteur.environ, "AGENT_TORCH_CACHE_DIR": str(store.parent)})
    old, new = chance.sample(["2.4.0", "2.8.0"], 2)
    publish(index, old, "2.0")
    daemon.run(f"torch=={old}\nplain==2.0")
    (site,) = builds.glob("*/lib/*/site-packages")
    python = site.parents[2] / "bin" / "python"

    # Each list is new to the venv cache, and each torch is the next one's old torch.
    for number, fault in enumerate(faults, start=3):
        publish(index, new, f"{number}.0")
        requirements = f"torch=={new}\nplain=={number}.0"
        shutil.rmtree(store)
        saboteur.lie_in_wait(step, chance, fresh=f"/torch/only_{new.replace('.', '')}.py")
        task = daemon.submit(requirements, PROGRAM)
        involved = saboteur.strike(
            fault, lambda: builder_of(daemon), lambda task=task: task.status == "failed"
        )
        daemon.wait(task, expect=None)
        assert "bug in agent-torch" not in task.log
        assert not any(map(is_running, involved[1:])), task.log
        if step in BEFORE_ANY_CHANGE and fault != "full disk":
            assert task.status != "completed", task.log
            assert imported_version(python) == f"{old}+cpu", task.log

        saboteur.repair()
        assert f"ran with {new}+cpu {number}.0" in daemon.run(requirements, PROGRAM).log
        assert flaws_in(site) == []
        assert not list((daemon.home / "tmp").glob("agent-torch*"))
        old, new = new, old

    cached = list((daemon.home / ".clearml" / "venvs-cache").glob("*/lib/*/site-packages"))
    # The agent caches nothing that uv has built.
    assert bool(cached) == (installer != "uv")
    assert [flaw for each in cached for flaw in flaws_in(each, [])] == []
    assert not [path for each in cached for name in ("torch", "plain") for path in each.glob(f"{name}*")]


@pytest.mark.release
def test_a_task_without_requirements_does_not_get_a_half_installed_torch_cached(cluster):
    daemon = cluster.daemon(worker="cpu")
    daemon.run("torch==2.4.0")
    (site,) = (daemon.home / ".clearml" / "venvs-builds").glob("*/lib/*/site-packages")
    (site / "torch-2.4.0+cpu.dist-info" / "INSTALLER").unlink()
    (site / "torch" / "version.py").unlink()
    assert "torch" not in daemon.run("").installed
    for info in (daemon.home / ".clearml" / "venvs-cache").glob("*/lib/*/site-packages/torch-*"):
        assert (info / "INSTALLER").exists()
