"""`agent-torch matrix` on 1,000 workers, against 10 of the same kinds and against one.

    python benchmarks/fleet.py

Each run is a whole process with an empty cache. A loopback index serves the rows of the static table.
The fleet is JSON, with all the fields of every worker, which is the most work for the reader. Exits with 1 if
1,000 workers take 3 times as long as 10, or need more requests than the smallest fleet of their kinds.
"""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import unquote

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from agent_torch.facts.stack import FAMILY, TRITONS
from agent_torch.index.catalog import Catalog
from agent_torch.model.settings import Settings
from agent_torch.worker.description import load_worker
from tests.support.index import Index

KINDS = ("l4", "cpu", "t4", "v100", "a100", "h100", "b200", "gh200", "graviton", "mi300x")
REQUIREMENTS = "numpy\ntorch==2.9.1\ntorchvision==0.24.1\ntorchaudio==2.9.1\n"
RUNS = 7
LIMIT = 3


def serve_the_table(index, folder):
    catalog = Catalog(Settings(index_url=(index.url,), offline=True, cache_dir=str(folder)))
    pages = {}
    for project in (*FAMILY, *TRITONS):
        listing = catalog.table(project)
        wheels = [wheel for version in listing.versions for wheel in listing.wheels(version)]
        links = "".join(f'<a href="{wheel.hashed_url}">{wheel.filename}</a><br/>\n' for wheel in wheels)
        pages[f"/whl/{project}/"] = f"<html><body>\n{links}</body></html>\n".encode()
    index.page = lambda path: pages.get(unquote(path))


def fleet_text(kinds, size):
    numbered = zip(range(size), itertools.cycle(kinds))
    return json.dumps({"workers": {f"{kind}-{n}": load_worker(kind).to_json() for n, kind in numbered}})


def run(index, fleet, options):
    """Seconds and requests."""
    index.requests.clear()
    with tempfile.TemporaryDirectory() as cache:
        environ = {name: value for name, value in os.environ.items() if not name.startswith("AGENT_TORCH_")}
        environ.update(AGENT_TORCH_CACHE_DIR=cache, AGENT_TORCH_STORAGE_URL=index.storage_url)
        command = [sys.executable, "-m", "agent_torch", "matrix", "-", "--fleet", fleet, *options]
        command += ["--strict", "--no-check"]
        started = time.perf_counter()
        subprocess.run(
            [*command, "--index-url", index.url],
            input=REQUIREMENTS.encode(),
            env=environ,
            stdout=subprocess.DEVNULL,
            check=True,
        )
        return time.perf_counter() - started, len(index.requests)


def compare(index, folder, kinds, options=()):
    """The smallest fleet of these kinds and one of 1,000 take turns. Returns whether the limits hold."""
    sizes = (len(kinds), 1000)
    for size in sizes:
        (folder / f"{size}.conf").write_text(fleet_text(kinds, size))
    rounds = [[run(index, folder / f"{size}.conf", options) for size in sizes] for _ in range(RUNS)]
    seconds = [statistics.median(seconds for seconds, _ in runs) for runs in zip(*rounds)]
    requests = [max(requests for _, requests in runs) for runs in zip(*rounds)]
    for size, time_taken, count in zip(sizes, seconds, requests):
        output = "JSON" if options else "table"
        ratio = time_taken / seconds[0]
        print(f"{size:>7} {len(kinds):>5} {output:>6} {time_taken:>7.2f} {ratio:>5.2f} {count:>8}")
    return seconds[1] < LIMIT * seconds[0] and requests[1] <= requests[0]


def main():
    print(f"median of {RUNS} runs\nworkers kinds output seconds ratio requests")
    with Index() as index, tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        serve_the_table(index, folder)
        results = [
            compare(index, folder, KINDS[:1]),
            compare(index, folder, KINDS),
            compare(index, folder, KINDS, ["--json"]),
        ]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
