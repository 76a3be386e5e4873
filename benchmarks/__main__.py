"""Measures all that docs/performance.md shows, and rewrites its figures and chart. For Linux on x86_64."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import in_agent, peers, report, savings, scale
from benchmarks.chart import chart
from benchmarks.index import ROOT, Index
from benchmarks.runs import progress
from benchmarks.workload import install

PAGE = ROOT / "docs" / "performance.md"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--turns", type=int, default=9, help="runs of each command (default: 9)")
    parser.add_argument("--latency", type=float, default=50, metavar="MS", help="of the index (default: 50)")
    parser.add_argument("--no-write", action="store_true", help="only print the results")
    args = parser.parse_args()
    if args.turns < 1 or not args.latency >= 0:
        parser.error("--turns must be at least 1, and --latency at least 0")

    load = os.getloadavg()[0]
    with tempfile.TemporaryDirectory() as folder:
        progress("installing this checkout beside the agent")
        workload = install(Path(folder))
        with Index(args.latency / 1000) as index:
            compared = peers.compare(workload, index, args.turns)
            agent = in_agent.compare(workload, index, args.turns)
        with Index(0) as index:
            scaled = scale.compare(workload, index, args.turns)
        pth_seconds = in_agent.pth_seconds(workload)
        scripts = {name: _script(name) for name in ("fleet", "routing", "download")}

    blocks = {
        "targets": report.targets(compared, agent, pth_seconds, scaled),
        "machine": report.machine(load, args.turns, args.latency),
        "peers": report.peers_table(compared),
        "agent": report.agent_table(agent),
        **scripts,
    }
    try:
        blocks["savings"] = report.savings_table(savings.compare())
    except subprocess.CalledProcessError:
        progress("the package index does not tell every size, so the table of savings stays as it is")
    print("\n\n".join(blocks.values()))
    if not args.no_write:
        PAGE.write_text(report.filled(PAGE.read_text(), blocks))
        title = f"Choosing torch, torchvision and torchaudio at {args.latency:g} ms latency"
        times = {name: (cold.seconds, warm.seconds) for name, (cold, warm) in compared.items()}
        PAGE.with_suffix(".svg").write_text(chart(title, times))


def _script(name):
    """These also run by themselves, and exit with 1 where they miss their limit."""
    path = f"benchmarks/{name}.py"
    progress(path)
    done = subprocess.run([sys.executable, path], cwd=ROOT, stdout=subprocess.PIPE, text=True)
    failure = f"exit status {done.returncode}\n" if done.returncode else ""
    return report.transcript(f"python {path}", done.stdout + failure)


if __name__ == "__main__":
    main()
