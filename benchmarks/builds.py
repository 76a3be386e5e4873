"""How long a real daemon takes from pulling a task to the end of its imports, with real wheels.

The CUDA stack needs 4 GB of downloads, 40 GB of disk and 8 GB on a second file system. For Linux on x86_64.
With --docker it starts an engine of its own, which needs root on Debian.
"""

import argparse
import collections
import datetime
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import attrs

from agent_torch.environment.uv import uv_program
from agent_torch.worker.description import load_worker
from benchmarks import report
from benchmarks.lists import LISTS, await_bytecode, settle
from benchmarks.real_index import RealIndex
from benchmarks.runs import progress
from benchmarks.workload import AGENT, DRIVER
from tests.support import tools
from tests.support.agent import Cluster, agent_environment, default_pip, python_release
from tests.support.engine import Engine

RATE = 50e6
WITH_UV = "agent.package_manager { type: uv, uv_replace_pip: true }"
STOCK, STOCK_UV, OURS = CONTENDERS = ("Stock", "Stock with uv", "agent-torch")
FRESH, CACHED, SEEN, ELSEWHERE, DISK, NO_TORCH = STATES = (
    "Fresh, 50 MB/s for each connection",
    "The same task again",
    "Again, after the venv cache has dropped it",
    "Likewise, with the venv on another file system",
    "GB on disk after these tasks",
    "A task without torch, whose list is known",
)
_VENVS, _VENV_CACHE = ".clearml/venvs-builds", ".clearml/venvs-cache"
_SHORT_RUNS = 3


class Worker:
    """One contender's machine, whose caches last from task to task."""

    def __init__(self, cluster, contender, real_list):
        self._cluster, self._contender, self._list = cluster, contender, real_list
        self.home = Path(tempfile.mkdtemp(dir=cluster.folder))

    def run(self, lines=None, venvs=None):
        """The seconds of one task, in a new venv."""
        with_uv, has_gpu = self._contender == STOCK_UV, self._list.backend != "cpu"
        worker = load_worker(self._list.worker)
        config = [f'agent.venvs_dir: "{venvs}"' if venvs else "", WITH_UV if with_uv else ""]
        daemon = self._daemon(
            worker=(attrs.evolve(worker, driver=DRIVER) if has_gpu else worker).to_json(),
            plugin=self._contender == OURS,
            config="\n".join([*config, f"agent.cuda_version: {128 if has_gpu else 0}"]),
            environ=_environ(self.home),
            path=[Path(uv_program()).parent] if with_uv else [],
        )
        self.forget(_VENVS)
        end = self._cluster.server.folder / "end"
        program = f"{'' if lines else self._list.imports}\nopen({str(end)!r}, 'w').close()"
        settle(self.home)
        task = daemon.run("\n".join(lines or self._list.lines), program, timeout=1200)
        self._await_the_store()
        daemon.stop()
        await_bytecode()
        if "[cache-unusable]" in task.log:
            raise SystemExit(f"the store was not used:\n{task.log}")
        return end.stat().st_mtime - task.taken_at

    def _daemon(self, **options):
        return self._cluster.daemon(**options)

    def _await_the_store(self):
        """The task's own process has filled it."""

    def gigabytes(self):
        return int(subprocess.check_output(["du", "-s", "--block-size=1", self.home]).split()[0]) / 1e9

    def forget(self, *folders):
        for folder in folders:
            shutil.rmtree(self.home / folder, ignore_errors=True)


class DockerWorker(Worker):
    """Its tasks run in an image that has this Python and the agent, and no other package."""

    def __init__(self, cluster, contender, real_list, engine):
        super().__init__(cluster, contender, real_list)
        self._engine = engine

    def _daemon(self, **options):
        inside = {name: value for name, value in _environ(self.home).items() if name.startswith("PIP_")}
        return self._engine.daemon(
            self._cluster, self._engine.image(sys.executable), inside=inside, **options
        )

    def _await_the_store(self):
        """The daemon stores the container's wheels, and compiles them, while it waits for a task."""
        cache = self.home / ".cache" / "agent-torch"
        while any(cache.glob("containers-*/*/*.whl")) or any(
            not any(seal.parent.glob("*.zip")) for seal in cache.glob("wheels-1/*/*/seal.json")
        ):
            time.sleep(0.5)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.builds", description=__doc__)
    parser.add_argument("list", choices=LISTS)
    parser.add_argument("--turns", type=int, default=3, help="of each contender (default: 3)")
    parser.add_argument("--other-fs", metavar="DIR", help="also measure a venv there, as in /dev/shm")
    parser.add_argument("--only", choices=CONTENDERS, action="append", help="print these, and write nothing")
    parser.add_argument("--docker", action="store_true", help="measure containers instead")
    args = parser.parse_args()
    if args.docker:
        report.publish(f"{args.list}-docker", in_containers(LISTS[args.list], args.turns))
        return
    real_list, samples = LISTS[args.list], collections.defaultdict(list)
    with RealIndex() as index, tempfile.TemporaryDirectory() as folder, Cluster(index, folder) as cluster:
        real_list.publish(index)
        index.add("/simple/small-1.0-py3-none-any.whl")
        for _ in range(args.turns):
            for contender in args.only or CONTENDERS:
                for state, value in _turn(Worker(cluster, contender, real_list), index, args.other_fs):
                    progress(f"{contender}: {state}: {value:.1f}")
                    samples[state, contender].append(value)
    medians = {key: statistics.median(values) for key, values in samples.items()}
    if args.only:
        print(*medians.items(), sep="\n")
    else:
        report.publish(args.list, _results(medians, args.turns))


def in_containers(real_list, turns):
    """Measure the stock agent and ours in the same image, and return the table."""
    samples = collections.defaultdict(list)
    with Engine(on_disk=True) as engine, tempfile.TemporaryDirectory() as folder:
        # No registry is in reach from the engine's network.
        engine.image(sys.executable)
        for plugin in (True, False):
            agent_environment(plugin=plugin)
        tools.downloaded_wheels(f"pip=={default_pip(python_release(sys.executable))}")
        with RealIndex() as index:
            real_list.publish(index)
        with engine.network(), RealIndex() as index, Cluster(index, folder) as cluster:
            real_list.publish(index)
            for contender in (STOCK, OURS) * turns:
                worker = DockerWorker(cluster, contender, real_list, engine)
                for state, value in _builds(worker, index):
                    progress(f"{contender}: {state}: {value:.1f}")
                    samples[state, contender].append(value)
                worker.forget(".")
    rows = []
    for state in (FRESH, CACHED, SEEN):
        stock, ours = (statistics.median(samples[state, contender]) for contender in (STOCK, OURS))
        rows.append((state, f"{stock:.1f}", f"{ours:.1f}", f"{stock / ours:.1f}"))
    return _with_method(report.table(("Seconds in a container", STOCK, OURS, "Stock / ours"), rows), turns)


def _builds(worker, index):
    index.rate = RATE
    yield FRESH, worker.run()
    index.rate = None
    yield CACHED, worker.run()
    worker.forget(_VENV_CACHE)
    yield SEEN, worker.run()


def _turn(worker, index, other_fs):
    worker.run(["small==1.0"])
    for _ in range(_SHORT_RUNS):
        worker.forget(_VENV_CACHE)
        yield NO_TORCH, worker.run(["small==1.0"])
    worker.forget(".clearml", ".cache")
    yield from _builds(worker, index)
    yield DISK, worker.gigabytes()
    if other_fs:
        worker.forget(_VENV_CACHE)
        with tempfile.TemporaryDirectory(dir=other_fs) as venvs:
            yield ELSEWHERE, worker.run(venvs=venvs)
    worker.forget(".")


def _results(medians, turns):
    rows = []
    for state in (state for state in STATES if (state, OURS) in medians):
        stock, with_uv, ours = (medians[state, contender] for contender in CONTENDERS)
        gain = f"{ours - stock:+.2f} s" if state == NO_TORCH else f"{stock / ours:.1f}"
        rows.append((state, f"{stock:.1f}", f"{with_uv:.1f}", f"{ours:.1f}", gain, f"{ours / with_uv:.2f}"))
    table = report.table(("Seconds", *CONTENDERS, "Stock / ours", "Ours / stock with uv"), rows)
    return _with_method(table, turns)


def _with_method(table, turns):
    method = f"medians of {turns} turns" if turns > 1 else "one turn"
    return (
        f"{table}\n\nMeasured on {datetime.date.today()}: {os.cpu_count()} cores, clearml-agent {AGENT}, "
        f"{report.uv_release()}; {method}."
    )


def _environ(home):
    return {
        # The tests' daemons have the installers' caches off, and a home folder each.
        "HOME": str(home),
        "PIP_NO_CACHE_DIR": None,
        "UV_NO_CACHE": None,
        # pip caches the replies of a plain HTTP server only if it trusts that server.
        "PIP_TRUSTED_HOST": "127.0.0.1",
        # Without it, agent 3.0 finds uv only for the first task in a venv.
        "CLEARML_BOOTSTRAP_UV_EXEC": uv_program(),
    }


if __name__ == "__main__":
    main()
