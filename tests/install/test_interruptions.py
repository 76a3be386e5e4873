"""An install that is interrupted at any step loses nothing that the next one cannot bring back."""

import json
import os
import random
import signal
import subprocess
import sys

import pytest

from tests.install.environments import WITH_STORE, WITHOUT_STORE, WORKERS
from tests.support.interruptions import (
    BEFORE_THE_SWAP,
    CASES,
    SEED,
    Saboteur,
    flaws_in,
    imported_version,
    in_turn,
    is_running,
    publish,
)

PASSWORD = "hunter2"


@pytest.fixture
def saboteur(env, index, tmp_path):
    return Saboteur(tmp_path / "faults", tmp_path / "venv", index)


def start(env, saboteur, text, worker="cpu"):
    """The command as a process of its own, with a mirror that has a password."""
    (env.folder / f"{worker}.json").write_text(json.dumps(WORKERS[worker]))
    (env.folder / f"{worker}.txt").write_text(text)
    options = ["--python", env.python, "--worker", env.folder / f"{worker}.json"]
    mirror = env.index.url.replace("://", f"://bob:{PASSWORD}@")
    retries = {"PIP_RETRIES": "0", "PIP_RESUME_RETRIES": "0", "UV_HTTP_RETRIES": "0"}
    return subprocess.Popen(
        [sys.executable, "-m", "agent_torch", "install", env.folder / f"{worker}.txt", *options],
        env={
            **os.environ,
            **saboteur.environ,
            **retries,
            "AGENT_TORCH_INDEX_URL": mirror,
            "TMPDIR": str(env.folder / "tmp"),
        },
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, *statuses):
    log = process.communicate()[1]
    assert process.returncode in statuses, log
    assert PASSWORD not in log
    return log


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "step", "fault"),
    [
        (installer, *case)
        for group in (WITH_STORE, WITHOUT_STORE)
        for installer, case in in_turn(group, CASES)
    ],
    indirect=["env"],
)
def test_the_old_torch_outlives_a_fault_before_the_swap_and_one_more_run_mends_any(
    env, saboteur, step, fault
):
    chance = random.Random(f"{SEED} {env.installer} {step} {fault}")
    old, new = chance.sample(["2.4.0", "2.8.0"], 2)
    publish(env.index, old, "2.0")
    publish(env.index, new, "3.0")
    env.install(f"torch=={old}\nplain==2.0\n")

    saboteur.lie_in_wait(step, chance, stale=f"/torch/only_{old.replace('.', '')}.py")
    process = start(env, saboteur, f"torch=={new}\nplain==3.0\n")
    involved = saboteur.strike(fault, lambda: process.pid, lambda: process.poll() is not None)
    statuses = {"SIGKILL": [-signal.SIGKILL], "SIGTERM": [128 + signal.SIGTERM]}.get(fault, [1, 3])
    # Deleting needs no room.
    finish(process, *([0] if (step, fault) == ("finish", "full disk") else statuses))
    assert not any(map(is_running, involved))
    assert fault == "SIGKILL" or not env.leftovers
    # Only SIGKILL leaves no time to take a swap back.
    if step in BEFORE_THE_SWAP or (step == "swap" and fault != "SIGKILL"):
        assert imported_version(env.python) == f"{old}+cpu"

    saboteur.repair()
    torch, plain = chance.choice([(new, "3.0"), (old, "2.0")])
    env.install(f"torch=={torch}\nplain=={plain}\n")
    assert (imported_version(env.python), imported_version(env.python, "plain")) == (f"{torch}+cpu", plain)
    assert flaws_in(env.site) == []
    assert not env.leftovers


def test_after_a_kill_in_the_swap_the_next_run_has_the_old_torch_back(env, saboteur):
    publish(env.index, "2.4.0", "2.0")
    publish(env.index, "2.8.0", "3.0")
    env.install("torch==2.4.0\nplain==2.0\n")
    edited = {path: f"{path.read_text()}# edited\n" for path in (env.site / "torch").glob("*.py")}
    for path, text in edited.items():
        path.write_text(text)
    saboteur.lie_in_wait("swap", random.Random(SEED))
    process = start(env, saboteur, "torch==2.8.0\nplain==2.0\n")
    saboteur.strike("SIGKILL", lambda: process.pid, lambda: process.poll() is not None)
    finish(process, -signal.SIGKILL)
    assert "installed already: torch 2.4.0+cpu" in env.install("torch==2.4.0\nplain==2.0\n")
    assert {path: path.read_text() for path in (env.site / "torch").glob("*.py")} == edited


def test_a_second_install_waits_for_the_first(env, saboteur):
    publish(env.index, "2.8.0", "2.0")
    saboteur.lie_in_wait("swap", random.Random(SEED))
    first = start(env, saboteur, "torch==2.8.0\nplain==2.0\n")
    saboteur.await_arrival(lambda: first.poll() is not None)
    second = start(env, saboteur, "torch==2.8.0\n", worker="gpu")
    assert "waiting for another install" in second.stderr.readline()
    saboteur.release()
    finish(first, 0)
    finish(second, 0)
    assert env.versions == {"torch": "2.8.0+cu126", "plain": "2.0"}
    assert flaws_in(env.site) == []


def test_an_installer_that_outlives_a_killed_command_keeps_the_next_one_waiting(env, saboteur):
    publish(env.index, "2.8.0", "2.0")
    saboteur.lie_in_wait("swap", random.Random(SEED))
    first = start(env, saboteur, "torch==2.8.0\nplain==2.0\n")
    saboteur.await_arrival(lambda: first.poll() is not None)
    first.kill()
    finish(first, -signal.SIGKILL)
    second = start(env, saboteur, "torch==2.8.0\nplain==2.0\n")
    assert "waiting for another install" in second.stderr.readline()
    saboteur.release()
    finish(second, 0)
    assert flaws_in(env.site) == []
