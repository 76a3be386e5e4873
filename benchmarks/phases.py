"""Where the time of a `resolve` goes."""

import collections
import json
import statistics
import tempfile

from benchmarks.runs import SCRIPTS, run

PHASES = {
    "python": "Python's start and exit",
    "libraries": "Importing attrs, packaging, argparse, json and pathlib",
    "modules": "Importing agent-torch, half of it attrs making classes",
    "requests": "Importing requests",
    "waiting": "Waiting for the index",
    "work": "Reading the pages or the cache, choosing, writing",
}


def measure(workload, index, turns):
    """Phase -> its median seconds with a cold cache and with a warm one."""
    samples = collections.defaultdict(lambda: {"cold": [], "warm": []})
    for _ in range(turns):
        with tempfile.TemporaryDirectory() as home:
            for cache in ("cold", "warm"):
                whole = run(
                    [workload.python, SCRIPTS / "phases.py", cache, *workload.resolve()[1:]], index, home
                )
                seconds = json.loads(whole.output.splitlines()[-1])
                seconds["python"] = whole.seconds - sum(seconds.values())
                seconds["waiting"] = whole.rounds * index.latency
                seconds["work"] -= seconds["waiting"]
                for phase, value in seconds.items():
                    samples[phase][cache].append(value)
    return {name: tuple(map(statistics.median, samples[phase].values())) for phase, name in PHASES.items()}
