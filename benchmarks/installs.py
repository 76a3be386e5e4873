"""How long `install` and uv take from a new venv to the end of a real experiment's imports."""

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

from agent_torch.environment.uv import uv_program
from benchmarks import report
from benchmarks.lists import LISTS, await_bytecode, settle
from benchmarks.real_index import RealIndex
from benchmarks.runs import progress
from tests.support import tools

UV, OURS = CONTENDERS = ("uv", "agent-torch")
FIRST, AGAIN = "The first time", "Again"
TARGETS = {FIRST: 1.5, AGAIN: 1.0}
EXPERIMENT = LISTS["experiment"]
# getrusage would count the memory of the process that has started it.
_INSTALL = """
import re, sys
from agent_torch.cli.main import main
assert main(sys.argv[1:]) == 0
print(int(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1]) * 1024)
"""


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.installs", description=__doc__)
    parser.add_argument("--turns", type=int, default=3, help="of each contender (default: 3)")
    parser.add_argument("--only", choices=CONTENDERS, action="append", help="print these, and write nothing")
    args = parser.parse_args()
    samples = collections.defaultdict(list)
    with RealIndex() as index:
        EXPERIMENT.publish(index)
        for _ in range(args.turns):
            for contender in args.only or CONTENDERS:
                for key, value in _turn(contender, index):
                    samples[key].append(value)
    medians = {key: statistics.median(values) for key, values in samples.items()}
    if args.only:
        print(*medians.items(), sep="\n")
    else:
        report.publish("installs", _results(medians, args.turns))


def _turn(contender, index):
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        (home / "requirements.txt").write_text("\n".join(EXPERIMENT.lines))
        for state in (FIRST, AGAIN):
            installed, imported, output = _run(contender, home, index)
            progress(f"{contender}, {state.lower()}: {installed:.1f} s, and {imported:.1f} s of imports")
            yield (state, contender), installed + imported
            if (state, contender) == (FIRST, OURS):
                yield "memory", int(output)
                yield "bytecode", await_bytecode()


def _run(contender, home, index):
    """The seconds of an install and of the imports after it, and the install's output."""
    venv = home / "venv"
    shutil.rmtree(venv, ignore_errors=True)
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    python = venv / "bin" / "python"
    ours = ["install", "requirements.txt", "--worker", EXPERIMENT.worker, "--index-url", index.url]
    command = {
        UV: [uv_program(), "pip", "install", "-r", "requirements.txt", "--python", python],
        OURS: [sys.executable, "-c", _INSTALL, *ours, "--python", python],
    }[contender]
    environ = {**tools.installer_environ(index), "HOME": str(home)}
    for name in ("UV_NO_CACHE", "XDG_CACHE_HOME", "PYTHONDONTWRITEBYTECODE"):
        environ.pop(name, None)
    settle(home)
    began = time.monotonic()
    done = subprocess.run(command, cwd=home, env=environ, capture_output=True, text=True)
    if done.returncode or "[cache-unusable]" in done.stderr:
        raise SystemExit(f"{contender} has failed:\n{done.stderr}")
    installed = time.monotonic()
    subprocess.run([python, "-c", EXPERIMENT.imports], env=environ, check=True)
    return installed - began, time.monotonic() - installed, done.stdout


def _results(medians, turns):
    rows = []
    for state, target in TARGETS.items():
        cells = [f"{medians[state, each]:.1f}" for each in CONTENDERS]
        ratio = medians[state, OURS] / medians[state, UV]
        rows.append((state, *cells, f"{ratio:.2f} ({target})", "yes" if ratio <= target else "**no**"))
    table = report.table(("Seconds", *CONTENDERS, "Ours / uv (target)", "Met"), rows)
    return (
        f"{table}\n\nMeasured on {datetime.date.today()}: {os.cpu_count()} cores, {report.uv_release()}; "
        f"medians of {turns} turns.\n"
        f"Our own peak memory is {medians['memory'] / 1e6:.0f} MB (limit 100). "
        f"The store has its bytecode {medians['bytecode']:.0f} s after the first imports."
    )


if __name__ == "__main__":
    main()
