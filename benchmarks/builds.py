"""How long a real daemon takes from pulling a task to the end of its `import torch`, with a real stack.

It downloads 7 GB once, and needs 50 GB of disk and 8 GB on a second file system. For Linux on x86_64.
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
from pathlib import Path

import attrs

from agent_torch.environment.uv import uv_program, uv_version
from agent_torch.worker.description import load_worker
from benchmarks import report
from benchmarks.real_index import RealIndex
from benchmarks.runs import progress
from benchmarks.workload import AGENT, DRIVER
from tests.support import tools
from tests.support.agent import ROOT, Cluster

STACK = ("torch==2.9.1", "torchvision==0.24.1")
OTHER_STACK = ("torch==2.7.1", "torchvision==0.22.1")
RATE = 50e6
WITH_UV = "agent.package_manager { type: uv, uv_replace_pip: true }"
STOCK, STOCK_UV, OURS, OURS_UV = CONTENDERS = ("Stock", "Stock with uv", "agent-torch", "agent-torch with uv")
FRESH, CACHED, SEEN, DOCKER, NO_TORCH, DISK = (
    "Fresh, 50 MB/s for each connection",
    "The venv cache has this task",
    "It has seen this stack; the last task used another",
    "A new venv, on another file system than the caches",
    "A task without torch, in a new venv",
    "GB on disk after five tasks on one stack",
)
TARGETS = {SEEN: 5, CACHED: 2, FRESH: 2, DOCKER: 2, NO_TORCH: None, DISK: 3}
_SHORT_RUNS = 5
# getrusage would count the memory of the process that has started it.
_PEAK_MEMORY = """
import re, sys
from agent_torch.cli.main import main
assert main(sys.argv[1:]) == 0
print(int(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1]) * 1024)
"""


class Worker:
    """One contender's machine, whose caches last from task to task."""

    def __init__(self, cluster, contender):
        self._cluster, self._contender = cluster, contender
        self.home = Path(tempfile.mkdtemp(dir=cluster.folder))

    def run(self, *requirements, venvs=None):
        """The seconds of one task. Nothing is left to be written from the task before."""
        config = [f'agent.venvs_dir: "{venvs}"' if venvs else "", WITH_UV * self._contender.endswith("uv")]
        daemon = self._cluster.daemon(
            worker=_worker().to_json(),
            plugin=self._contender in (OURS, OURS_UV),
            config="\n".join([*config, "agent.cuda_version: 128"]),
            environ=_environ(self.home),
            path=[Path(uv_program()).parent] * self._contender.endswith("uv"),
        )
        if self._contender == STOCK_UV:
            # In a venv that it reuses, it loses track of the task's Python, and fails.
            self.forget(".clearml/venvs-builds")
        end = self.home / "end"
        program = "import torch\n" * (STACK[0] in requirements or OTHER_STACK[0] in requirements)
        os.sync()
        task = daemon.run("\n".join(requirements), f"{program}open({str(end)!r}, 'w').close()", timeout=1200)
        daemon.stop()
        seconds = end.stat().st_mtime - task.taken_at
        progress(f"{self._contender}: {' '.join(requirements)}: {seconds:.1f} s")
        if "[cache-unusable]" in task.log:
            raise SystemExit(f"the store was not used:\n{task.log}")
        return seconds

    def gigabytes(self):
        return int(subprocess.check_output(["du", "-s", "--block-size=1", self.home]).split()[0]) / 1e9

    def forget(self, *folders):
        for folder in folders:
            shutil.rmtree(self.home / folder, ignore_errors=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.builds", description=__doc__)
    parser.add_argument("--turns", type=int, default=3, help="of each contender (default: 3)")
    parser.add_argument("--other-fs", default="/dev/shm", metavar="DIR", help="(default: /dev/shm)")
    parser.add_argument("--only", choices=CONTENDERS, action="append", help="print these, and write nothing")
    args = parser.parse_args()
    samples = collections.defaultdict(list)
    with RealIndex() as index, tempfile.TemporaryDirectory() as folder, Cluster(index, folder) as cluster:
        index.publish(_wheels(STACK))
        index.publish(_wheels(OTHER_STACK))
        for number in range(7):
            index.add(f"/simple/small{number}-1.0-py3-none-any.whl")
        contenders = args.only or CONTENDERS
        for turn in range(args.turns):
            for state, contender, value in _turn(cluster, contenders, args.other_fs, with_disk=not turn):
                samples[state, contender].append(value)
        memory = _peak_memory(index, Path(folder))
    if args.only:
        print(*samples.items(), f"{memory / 1e6:.0f} MB", sep="\n")
        return
    block = _results(samples, memory, args.turns)
    print(block)
    page = ROOT / "docs" / "performance.md"
    page.write_text(report.filled(page.read_text(), {"builds": block}))


def _turn(cluster, contenders, other_fs, *, with_disk):
    workers = {contender: Worker(cluster, contender) for contender in contenders}
    for run in range(_SHORT_RUNS + 1):
        for contender, worker in workers.items():
            worker.forget(".clearml/venvs-builds", ".clearml/venvs-cache")
            seconds = worker.run("small0")
            if run:
                yield NO_TORCH, contender, seconds
    for contender, worker in workers.items():
        worker.forget(".clearml", ".cache")
        for state, value in _states(cluster.index, worker, other_fs, with_disk):
            yield state, contender, value
        worker.forget(".")


def _states(index, worker, other_fs, with_disk):
    index.rate = RATE
    yield FRESH, worker.run(*STACK)
    index.rate = None
    if with_disk:
        for number in range(1, 5):
            worker.run(*STACK, f"small{number}")
        yield DISK, worker.gigabytes()
    yield CACHED, worker.run(*STACK)
    worker.forget(".clearml/venvs-cache")
    worker.run(*OTHER_STACK)
    yield SEEN, worker.run(*STACK, "small5")
    with tempfile.TemporaryDirectory(dir=other_fs) as venvs:
        yield DOCKER, worker.run(*STACK, "small6", venvs=venvs)


def _results(samples, memory, turns):
    rows = []
    for state, target in TARGETS.items():
        values = {contender: statistics.median(samples[state, contender]) for contender in CONTENDERS}
        gain, loss = values[STOCK] / values[OURS], values[OURS] - values[STOCK]
        if target:
            verdict = f"{gain:.1f} times ({target})", gain >= target
        else:
            verdict = f"{loss:+.2f} s (+0.3)", loss <= 0.3
        cells = [f"{values[contender]:.1f}" for contender in CONTENDERS]
        beside_uv = f"{values[OURS_UV] / values[STOCK_UV]:.2f}"
        rows.append((state, *cells, verdict[0], "yes" if verdict[1] else "**no**", beside_uv))
    method = f"medians of {turns} turns" if turns > 1 else "one turn"
    heads = ("Seconds", *CONTENDERS, "Against stock (target)", "Met", "Ours with uv / stock with uv")
    table = report.table(heads, rows)
    return (
        f"{table}\n\nMeasured on {datetime.date.today()}: {os.cpu_count()} cores, clearml-agent {AGENT}, "
        f"{' '.join(uv_version().split()[:2])}; {method}.\n"
        f"Our own peak memory, in an `install` that fills an empty store: {memory / 1e6:.0f} MB (limit 100)."
    )


def _peak_memory(index, folder):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    options = ["--python", folder / "venv/bin/python", "--worker", "a100", "--index-url", index.url]
    environ = {**tools.installer_environ(index), "AGENT_TORCH_CACHE_DIR": str(folder / "store")}
    command = [sys.executable, "-c", _PEAK_MEMORY, "install", "-", *options]
    return int(subprocess.check_output(command, input="\n".join(STACK), text=True, env=environ))


def _worker():
    return attrs.evolve(load_worker("a100"), driver=DRIVER)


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


def _wheels(stack):
    def download(folder):
        command = [sys.executable, "-m", "pip", "download", "--no-cache-dir", "--dest", folder, *stack]
        subprocess.run(command, env=tools.REGISTRY_ENVIRON, check=True)

    return tools.built_once(("stack", sys.version_info[:2], *stack), download)


if __name__ == "__main__":
    main()
