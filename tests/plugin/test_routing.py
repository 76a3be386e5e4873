"""Real daemons of different kinds share queues. A T4 runs torch 2.6.0, and an RTX 5090 has no build of it.

These tests know the server only by its API. They run against the stand-in, or against the server that
CLEARML_API_HOST, CLEARML_API_ACCESS_KEY and CLEARML_API_SECRET_KEY name, where they delete what they create.
"""

import re
import subprocess
import sys
import time
import uuid
import zipfile
from io import BytesIO

import pytest

from agent_torch import __version__
from agent_torch.fleet.members import live_fleet
from agent_torch.server.queues import Queues
from tests.plugin.conftest import EACH_AGENT, said
from tests.support.agent import Cluster, agent_environment, default_pip
from tests.support.agent_queue import FLASH, NEW_TORCH, OLD_TORCH
from tests.support.agent_server import PLUGIN, RealServer
from tests.support.pythons import OTHER_RELEASE, install_in, path_without
from tests.support.releases import THIS_PYTHON, publish_releases, torch_downloads
from tests.support.tools import find_python

pytestmark = pytest.mark.slow

DEGRADED = "agent-torch:degraded"
ENDED = ("completed", "failed", "stopped")
# For a worker whose builds a test is not about.
NO_BUILD = {"CLEARML_AGENT_SKIP_PYTHON_ENV_INSTALL": "1"}

# Each run leaves a line in the journal. A task whose ``hold`` file exists then stays running.
PROGRAM = """\
import os, time
with open({journal!r}, "a") as journal:
    print({name!r}, os.environ["TEST_WORKER"], file=journal)
while os.path.exists({hold!r}):
    time.sleep(0.1)
"""


class Site:
    """A cluster whose queues and workers have short names here, and names of their own on the server."""

    def __init__(self, cluster):
        self.cluster, self.server = cluster, cluster.server
        self._suffix = uuid.uuid4().hex[:8]
        self._journal = cluster.folder / "journal"
        self._journal.touch()
        self.daemons = {}

    def named(self, name):
        return f"{name}-{self._suffix}"

    def daemon(self, name, queue="mixed", environ=None, **options):
        """Start a daemon, described as the worker ``name`` unless the options say otherwise."""
        options = {"worker": name, "environ": {"TEST_WORKER": name, **(environ or {})}, **options}
        self.daemons[name] = self.cluster.daemon(self.named(queue), name=self.named(name), **options)
        return self.daemons[name]

    def wait_for_daemons(self):
        """Until each has found its queue empty. By then it must have told the server what it is."""
        self.until(lambda: all("No tasks in queue" in daemon.log for daemon in self.daemons.values()))

    def task(self, name, requirements=OLD_TORCH, *, queue="mixed", held=False, **options):
        hold = self.cluster.folder / f"hold-{name}"
        if held:
            hold.touch()
        program = PROGRAM.format(journal=str(self._journal), name=name, hold=str(hold))
        if queue is None:
            return self.server.add_task(requirements, program, **options)
        return self.server.enqueue(self.named(queue), requirements, program, **options)

    def sweep(self, held=None):
        return [self.task(f"trial{number}", held=number == held) for number in range(5)]

    def release(self, name):
        (self.cluster.folder / f"hold-{name}").unlink()

    @property
    def runs(self):
        """Which task's program ran on which worker, in order."""
        return [tuple(line.split()) for line in self._journal.read_text().splitlines()]

    def takers(self, task):
        """The workers that took it from a queue, in order."""
        return re.findall(rf"pulled from \w+ by worker (\w+)-{self._suffix}", task.log)

    def waiting(self, queue="mixed"):
        return self.server.waiting(self.named(queue))

    def finish(self, *tasks, expect="completed"):
        for task in tasks:
            self.until(lambda task=task: task.status in ENDED)
            assert task.status == expect, f"{task.status_message}\n{task.log}"

    def until(self, condition, timeout=180):
        deadline = time.monotonic() + timeout
        while not condition():
            assert not any(daemon.has_crashed for daemon in self.daemons.values()), self._logs()
            assert time.monotonic() < deadline, self._logs()
            time.sleep(0.2)

    def _logs(self):
        logs = {name: daemon.log.splitlines() for name, daemon in self.daemons.items()}
        news = {name: [line for line in logs[name] if not line.startswith("No tasks")] for name in logs}
        return "\n".join(line for name in news for line in [f"--- {name}", *news[name][-60:]])


@pytest.fixture
def site(index, tmp_path):
    publish_releases(index)
    with Cluster(index, tmp_path, RealServer.from_environ()) as cluster:
        yield Site(cluster)
    # Older agents cannot be told to skip their update check.
    assert set(cluster.server.refused) <= {"updates.clear.ml:443"}


def mixed_queue(site, t4_builds=False, **options):
    t4 = site.daemon("t4", environ={} if t4_builds else NO_BUILD, **options)
    rtx = site.daemon("rtx5090", **options)
    site.wait_for_daemons()
    return t4, rtx


def assert_the_sweep_ran_on(workers, site, trials):
    """Each trial once, and in order."""
    site.finish(*trials)
    assert site.runs == [(f"trial{number}", worker) for number, worker in enumerate(workers)]
    assert [site.takers(trial) for trial in trials] == [[worker] for worker in workers]


def has_left(daemon, task):
    return f"leaving task {task.id}" in daemon.log


def test_a_task_is_left_for_the_worker_that_can_run_it_and_shows_its_build(site):
    t4, rtx = mixed_queue(site, t4_builds=True)
    with t4.paused():
        task = site.task("trial0")
        site.until(lambda: has_left(rtx, task))
    assert_the_sweep_ran_on(["t4"], site, [task])
    assert task.runtime["agent_torch_build"] == f"torch {task.installed['torch']}"
    assert f"agent-torch: {__version__} is active" in t4.log


@pytest.mark.release
def test_five_trials_on_a_mixed_queue_all_complete_and_show_what_they_ran_on(site):
    mirror = site.cluster.index.url.replace("//", "//me:hunter2@")
    t4, rtx = mixed_queue(site, t4_builds=True, settings={"index_url": mirror})
    trials = site.sweep()
    assert_the_sweep_ran_on(["t4"] * 5, site, trials)
    assert any(has_left(rtx, trial) for trial in trials)

    # The first is built, and the last comes from the venv cache.
    for trial in (trials[0], trials[-1]):
        runtime = trial.runtime
        assert (runtime["agent_torch_version"], runtime["agent_torch_mode"]) == (__version__, "apply")
        assert "535.183.01" in runtime["agent_torch_worker"]
        assert runtime["agent_torch_build"] == f"torch {trial.installed['torch']}"
        assert trial.installed["torch"] == f"2.6.0+{runtime['agent_torch_backend']}"
        assert "_exec_agent_hostname" in runtime, "the agent's own properties are lost"
    assert "hunter2" not in repr(site.server.calls)

    fleet = live_fleet(Queues(site.server.client()))
    assert fleet.queues[site.named("mixed")] == (rtx.name, t4.name)
    assert [fleet.workers[each.name].worker.devices for each in (t4, rtx)] == [("7.5",), ("12.0",)]


@pytest.mark.release
def test_five_trials_complete_though_each_daemon_is_killed_half_way(site):
    t4, rtx = mixed_queue(site)
    trials = [site.task("trial0"), site.task("trial1")]
    site.finish(*trials)
    t4.stop()
    trials += [site.task(f"trial{number}") for number in (2, 3, 4)]
    site.until(lambda: has_left(rtx, trials[2]))
    rtx.stop()
    assert site.waiting() == [trial.id for trial in trials[2:]]

    site.daemon("spare", worker="t4", environ=NO_BUILD)
    assert_the_sweep_ran_on(["t4"] * 2 + ["spare"] * 3, site, trials)


@pytest.mark.release
def test_a_task_waits_until_its_queue_forgets_its_worker_and_then_fails_with_a_queue_that_can_run_it(site):
    site.daemon("other", "second", worker="t4")
    site.daemon("retired", "old", worker="t4")
    t4, rtx = mixed_queue(site, t4_builds=True)
    site.daemons["retired"].shut_down()
    t4.stop()
    task = site.task("orphan")
    site.until(lambda: has_left(rtx, task))
    # In place of two minutes without a report.
    site.server.call("workers.unregister", worker=t4.name)
    site.until(lambda: "has had but has not now" in task.status_message)
    # In place of a week without such a worker.
    queues = Queues(site.server.client())
    mixed = queues.named(site.named("mixed"))
    queues.delete_metadata(mixed.id, list(mixed.metadata))
    site.finish(task, expect="failed")

    assert (site.takers(task), site.runs) == (["rtx5090"], [])
    assert task.field("status_reason") == "refused by agent-torch"
    assert task.field("tags") == ["agent-torch:refused"]
    assert task.runtime["agent_torch_findings"].startswith("refused ")
    for text in (task.status_message, said(task)):
        assert "torch==2.6.0" in text
        assert "compute capability 12.0" in text
        assert site.named("second") in text
        assert site.named("mixed") not in text
        assert site.named("old") not in text
        # Its owner has the web UI, and no command line.
        assert "Installed Packages" in text
        assert not re.search(r" --\w", text)


@pytest.mark.release
def test_five_trials_complete_on_a_server_that_answers_500(site):
    with site.server.failing(share=0.25, user_agent=PLUGIN) as fault:
        mixed_queue(site)
        trials = site.sweep(held=3)
        site.until(lambda: len(site.runs) == 4)
    assert {"queues.get_by_id", "tasks.get_all"} <= set(fault.hits)
    site.release("trial3")
    assert_the_sweep_ran_on(["t4"] * 5, site, trials)


@pytest.mark.release
def test_five_trials_are_left_to_a_daemon_without_the_plugin(site):
    site.daemon("stock", plugin=False, environ=NO_BUILD)
    rtx = site.daemon("rtx5090")
    site.wait_for_daemons()
    trials = site.sweep()
    assert_the_sweep_ran_on(["stock"] * 5, site, trials)
    assert any(has_left(rtx, trial) for trial in trials)


@pytest.mark.parametrize("version", EACH_AGENT)
def test_a_refusal_that_only_the_build_finds_is_handed_back_to_its_place(site, version):
    t4, rtx = mixed_queue(site, version=version)
    with t4.paused():
        first = site.task("first")
        hidden = site.task("hidden", "", repository={"requirements.txt": OLD_TORCH})
        last = site.task("last")
        site.until(lambda: "has put the task back" in hidden.log)
        assert site.waiting() == [first.id, hidden.id, last.id]
        for task in (first, last):
            site.server.call("tasks.dequeue", task=task.id)

    site.finish(hidden)
    assert (site.takers(hidden), site.runs) == (["rtx5090", "t4"], [("hidden", "t4")])
    assert hidden.runtime["agent_torch_hand_backs"] == "1"
    assert "agent_torch_findings" not in hidden.runtime
    assert "agent-torch: warning" not in rtx.log


@pytest.mark.release
def test_on_refusal_may_move_a_task_to_a_queue_whose_worker_then_fails_it_at_once(site):
    """The T4 could run it, but nobody who has ``on_refusal: fail`` waits for that."""
    t4 = site.daemon("t4", "second")
    site.daemon("failing", "second", worker="rtx5090", settings={"on_refusal": "fail"})
    site.daemon("rtx5090", "first", settings={"on_refusal": f"queue:{site.named('second')}"})
    site.wait_for_daemons()
    with t4.paused():
        task = site.task("moved", queue="first")
        site.finish(task, expect="failed")
    assert site.takers(task) == ["rtx5090", "failing"]
    assert "torch==2.6.0" in task.status_message


@pytest.mark.release
def test_a_broken_driver_does_not_drain_its_queue(site, tmp_path):
    smi = tmp_path / "nvidia-smi"
    smi.write_text("#!/bin/sh\necho 'Failed to initialize NVML: Driver/library version mismatch'\nexit 18\n")
    smi.chmod(0o755)
    for library in ("libcuda.so.1", "libnvidia-ml.so.1"):
        (tmp_path / library).touch()
    site.daemon("broken", worker=None, path=[tmp_path], environ={"LD_LIBRARY_PATH": str(tmp_path)})

    listed, unlisted = site.task("listed", NEW_TORCH), site.task("unlisted", "trainer")
    site.finish(site.task("no-torch", "plain"))
    assert site.runs == [("no-torch", "broken")]
    assert site.waiting() == [listed.id, unlisted.id]
    assert (site.takers(listed), site.takers(unlisted)) == ([], ["broken"])
    assert unlisted.record == ["trainer"]


def publish_flash_attn(index):
    """Returns the settings under which a worker finds it."""
    index.add(
        f"/wheels/flash_attn-2.8.3+cu12torch2.8cxx11abiTRUE-{THIS_PYTHON}-{THIS_PYTHON}-linux_x86_64.whl"
    )
    return {"extension_indexes": [f"{index.origin}/wheels"]}


def has_declined(daemon, task):
    return has_left(daemon, task) or "has put the task back" in task.log


def run_beside(site, lesser, better, requirements, **options):
    """Run a task twice: while the better worker is busy at first, and while both are idle."""
    site.wait_for_daemons()
    with better.paused():
        waiting = site.task("waiting", requirements, **options)
        site.until(lambda: has_declined(lesser, waiting) or waiting.status in ENDED)
        site.until(lambda: waiting.status_message.startswith("waits for") or waiting.status in ENDED)
        assert waiting.status == "queued", waiting.log
        reason = waiting.status_message
    site.finish(waiting)
    second = site.task("second", requirements, **options)
    site.finish(second)
    worker = better.environ["TEST_WORKER"]
    assert site.runs == [("waiting", worker), ("second", worker)]
    assert DEGRADED not in waiting.field("tags")
    return waiting, reason


@pytest.mark.release
@pytest.mark.parametrize(
    ("lesser", "better", "requirements", "reason"),
    [
        ("t4", "h100", FLASH, "flash-attn"),
        ("rtx5090", "t4", "torch==2.6.0+cpu", "no kernels"),
        ("tpu-v6e", "t4", "torch==2.4.0", "TPU"),
    ],
)
def test_a_task_is_left_to_the_worker_that_does_not_degrade_it(site, lesser, better, requirements, reason):
    settings = publish_flash_attn(site.cluster.index)
    daemons = [site.daemon(name, settings=settings) for name in (lesser, better)]
    task, message = run_beside(site, *daemons, requirements)
    assert reason in message
    assert site.takers(task) == [better]
    assert ("flash-attn" in task.installed) == (requirements == FLASH)


def test_a_build_that_finds_itself_degraded_hands_the_task_back_and_runs_it_if_nobody_is_better(site):
    settings = publish_flash_attn(site.cluster.index)
    t4, h100 = (site.daemon(name, settings=settings) for name in ("t4", "h100"))
    site.wait_for_daemons()
    with h100.paused():
        task = site.task("hidden", "", repository={"requirements.txt": FLASH})
        site.until(lambda: "has put the task back" in task.log or task.status in ENDED)
        assert task.status == "queued", task.log
        assert re.match("waits for a worker with .*H100.*flash-attn", task.status_message)
        assert not torch_downloads(site.cluster.index)
        site.server.call("workers.unregister", worker=h100.name)
        site.finish(task)
    assert (site.takers(task), site.runs) == (["t4", "t4"], [("hidden", "t4")])
    assert task.field("tags") == [DEGRADED]
    assert "agent-torch: warning: could not" not in t4.log


@pytest.fixture
def pythons(site, tmp_path):
    """Two workers, of which only the second has the other Python."""
    site.cluster.publish_pip(default_pip(OTHER_RELEASE))
    install_in(tmp_path / "pyenv" / "versions" / OTHER_RELEASE)
    path = f"{agent_environment() / 'bin'}:{path_without(OTHER_RELEASE, tmp_path / 'path')}"
    return [
        site.daemon(name, worker="cpu", environ={"PATH": path, "PYENV_ROOT": root})
        for name, root in {"without": None, "with": str(tmp_path / "pyenv")}.items()
    ]


@pytest.mark.release
@pytest.mark.parametrize("where", ["binary", "repository"])
def test_a_task_goes_to_the_worker_that_has_its_python(site, pythons, where):
    files = {"requirements.txt": "plain", ".python-version": OTHER_RELEASE}
    options = {"binary": f"python{OTHER_RELEASE}"} if where == "binary" else {"repository": files}
    task, message = run_beside(site, *pythons, "plain" if where == "binary" else "", **options)
    assert OTHER_RELEASE in message
    assert "python-moved" not in task.runtime.get("agent_torch_findings", "")


@pytest.mark.release
def test_a_line_with_a_wheel_for_one_python_goes_to_the_worker_that_has_that(site, pythons):
    tag = f"cp{OTHER_RELEASE.replace('.', '')}"
    site.cluster.index.add(f"/simple/compiled-1.0-{tag}-{tag}-manylinux_2_17_x86_64.whl")
    task, _ = run_beside(site, *pythons, "compiled==1.0", binary=f"python{OTHER_RELEASE}")
    assert task.installed["compiled"] == "1.0"


@pytest.mark.release
def test_such_a_line_is_handed_back_where_the_task_names_no_python(site):
    site.cluster.publish_pip(default_pip(OTHER_RELEASE))
    tag = f"cp{OTHER_RELEASE.replace('.', '')}"
    site.cluster.index.add(f"/simple/compiled-1.0-{tag}-{tag}-manylinux_2_17_x86_64.whl")
    lesser = site.daemon("without", worker="cpu")
    better = site.daemon("with", worker="cpu", python_binary=find_python(OTHER_RELEASE))
    task, message = run_beside(site, lesser, better, "compiled==1.0")
    assert "compiled" in message
    assert (site.takers(task), task.installed["compiled"]) == (["without", "with"], "1.0")


@pytest.mark.release
def test_a_torch_that_is_given_goes_to_the_worker_for_which_it_has_kernels(site, tmp_path):
    image, index = tmp_path / "image", site.cluster.index
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", image], check=True)
    wheel = index.files[f"/whl/cu124/torch-2.6.0+cu124-{THIS_PYTHON}-{THIS_PYTHON}-linux_x86_64.whl"]
    zipfile.ZipFile(BytesIO(wheel)).extractall(next(image.glob("lib/*/site-packages")))
    environ = {**NO_BUILD, "CLEARML_AGENT_SKIP_PIP_VENV_INSTALL": str(image / "bin" / "python")}
    daemons = [site.daemon(name, environ=environ) for name in ("rtx5090", "t4")]
    task, message = run_beside(site, *daemons, "plain")
    assert "torch 2.6.0+cu124 does not fit" in message
    assert site.takers(task) == ["rtx5090", "t4"]


@pytest.mark.release
def test_a_line_that_no_worker_can_install_fails_on_the_first(site):
    site.daemon("t4")
    site.daemon("h100")
    site.wait_for_daemons()
    task = site.task("typo", f"{NEW_TORCH}\nno-such-package==1.0")
    site.finish(task, expect="failed")
    assert len(site.takers(task)) == 1
    assert "no-such-package" in task.status_message


@pytest.mark.release
@pytest.mark.parametrize(("mode", "version"), [("dynamic-gpus", "3.0.3"), ("services-mode", "1.9.3")])
def test_a_daemon_that_runs_several_tasks_leaves_one_and_hands_one_back(site, mode, version):
    """In services mode a worker has no GPU, so a T4 is better for this record too."""
    record, arguments = f"{OLD_TORCH}+cu124", ["--services-mode"]
    if mode == "dynamic-gpus":
        if site.server.real:
            pytest.skip("only the enterprise server has dynamic GPUs")
        site.server.backend.keep_worker_properties()
        arguments = ["--dynamic-gpus", "--gpus", "0-1", "--queue", f"{site.named('mixed')}=1"]
    # The agent finds the GPUs that its tasks use by its name, with which their workers' IDs must start.
    config = 'agent {{ worker_name: {0}, worker_id: "{0}:all" }}'.format(site.named("rtx5090"))
    rtx, t4 = site.daemon("rtx5090", arguments=arguments, version=version, config=config), site.daemon("t4")
    site.until(lambda: all("No tasks in" in daemon.log for daemon in (rtx, t4)))
    with t4.paused():
        listed = site.task("listed", record)
        hidden = site.task("hidden", "", repository={"requirements.txt": record})
        site.until(lambda: "has put the task back" in hidden.log or hidden.status in ENDED)
        assert site.waiting() == [listed.id, hidden.id], hidden.log
        site.task("held", "", held=True)
        site.finish(site.task("beside", ""))
        site.release("held")
    assert dict(site.runs) == {"held": "rtx5090", "beside": "rtx5090"}


@pytest.mark.release
def test_a_worker_in_its_downtime_does_not_count_as_live(site):
    # The agent ignores a range that starts at hour 0, so it gets a time zone in which it is noon.
    noon = {"TZ": f"UTC{time.gmtime().tm_hour - 12:+}"}
    h100 = site.daemon("h100", environ=noon, arguments=["--downtime", "01-24 SUN-SAT"])

    def queues_of_the_worker():
        workers = Queues(site.server.client()).live_workers()
        return [worker.queues for worker in workers if worker.id == h100.name and worker.tags]

    site.until(lambda: queues_of_the_worker() == [[]])
