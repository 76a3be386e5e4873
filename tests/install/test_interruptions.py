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
    BEFORE_ANY_CHANGE,
    CASES,
    SEED,
    Saboteur,
    flaws_in,
    imported_version,
    in_turn,
    is_running,
    publish,
)

pytestmark = pytest.mark.slow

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


@pytest.mark.parametrize(
    ("env", "step", "fault"),
    [
        *((installer, *case) for installer, case in in_turn(WITH_STORE, CASES)),
        *(
            pytest.param(installer, *case, marks=pytest.mark.release)
            for installer, case in in_turn(WITHOUT_STORE, CASES)
        ),
    ],
    indirect=["env"],
)
def test_a_fault_before_the_end_of_the_fetch_changes_nothing_and_one_more_run_mends_any(
    env, saboteur, step, fault
):
    chance = random.Random(f"{SEED} {env.installer} {step} {fault}")
    old, new = chance.sample(["2.4.0", "2.8.0"], 2)
    publish(env.index, old, "2.0")
    publish(env.index, new, "3.0")
    env.install(f"torch=={old}\nplain==2.0\n")
    before = env.snapshot()

    saboteur.lie_in_wait(step, chance, fresh=f"/torch/only_{new.replace('.', '')}.py")
    process = start(env, saboteur, f"torch=={new}\nplain==3.0\n")
    involved = saboteur.strike(fault, lambda: process.pid, lambda: process.poll() is not None)
    statuses = {"SIGKILL": [-signal.SIGKILL], "SIGTERM": [128 + signal.SIGTERM]}.get(fault, [1, 3])
    finish(process, *statuses)
    assert not any(map(is_running, involved))
    assert fault == "SIGKILL" or not env.leftovers
    if step in BEFORE_ANY_CHANGE and fault != "full disk":
        assert (imported_version(env.python), env.snapshot()) == (f"{old}+cpu", before)

    saboteur.repair()
    torch, plain = chance.choice([(new, "3.0"), (old, "2.0")])
    env.install(f"torch=={torch}\nplain=={plain}\n")
    assert (imported_version(env.python), imported_version(env.python, "plain")) == (f"{torch}+cpu", plain)
    assert flaws_in(env.site) == []
    assert not env.leftovers


def test_a_second_install_waits_for_the_first(env, saboteur):
    publish(env.index, "2.8.0", "2.0")
    saboteur.lie_in_wait("place", random.Random(SEED), fresh="/torch/part")
    first = start(env, saboteur, "torch==2.8.0\nplain==2.0\n")
    saboteur.await_arrival(lambda: first.poll() is not None)
    second = start(env, saboteur, "torch==2.8.0\n", worker="gpu")
    assert "waiting for another install" in second.stderr.readline()
    saboteur.release()
    finish(first, 0)
    finish(second, 0)
    assert env.versions == {"torch": "2.8.0+cu126", "plain": "2.0"}
    assert flaws_in(env.site) == []


@pytest.mark.parametrize("env", ["local-pip"], indirect=True)
def test_an_installer_that_outlives_a_killed_command_keeps_the_next_one_waiting(env, saboteur, monkeypatch):
    # With this flag the list is pip's.
    monkeypatch.setenv("PIP_PREFER_BINARY", "1")
    publish(env.index, "2.8.0", "2.0")
    saboteur.lie_in_wait("place", random.Random(SEED), fresh="/plain/part")
    first = start(env, saboteur, "torch==2.8.0\nplain==2.0\n")
    saboteur.await_arrival(lambda: first.poll() is not None)
    first.kill()
    finish(first, -signal.SIGKILL)
    second = start(env, saboteur, "torch==2.8.0\nplain==2.0\n")
    assert "waiting for another install" in second.stderr.readline()
    saboteur.release()
    finish(second, 0)
    assert flaws_in(env.site) == []
