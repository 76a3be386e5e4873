"""`resolve` on inputs of ten times the usual size."""

import collections

from benchmarks.runs import cold_then_warm, median, progress
from benchmarks.workload import REQUIREMENTS

USUAL_LINES = 500


def compare(workload, index, turns):
    """Name -> the medians at the usual size and at ten times that. ``index`` should have no latency."""
    links = index.read(f"{index.url}/torch/").count(b"<a ")
    pages = f"Pages, {links:,} and {10 * links:,} links for torch"
    commands = {
        size: (
            workload.resolve(_freeze(workload, size * USUAL_LINES)),
            [*workload.resolve(), "--index-url", url],
        )
        for size, url in ((1, index.url), (10, index.tenfold_url))
    }
    runs = collections.defaultdict(lambda: collections.defaultdict(list))
    for turn in range(turns):
        progress(f"scale: turn {turn + 1} of {turns}")
        for size, (long_file, long_pages) in commands.items():
            _, warm = cold_then_warm(long_file, index)
            runs[f"File, {USUAL_LINES} and {10 * USUAL_LINES:,} lines, warm"][size].append(warm)
            cold, warm = cold_then_warm(long_pages, index)
            runs[f"{pages}, cold"][size].append(cold)
            runs[f"{pages}, warm"][size].append(warm)
    return {name: tuple(map(median, by_size.values())) for name, by_size in runs.items()}


def _freeze(workload, lines):
    """Pins, of which every fifth has a marker and every tenth a comment."""
    pins = [
        f"package-{n}==1.{n}.0"
        + ' ; python_version >= "3.8"' * (n % 5 == 0)
        + "  # via other" * (n % 10 == 0)
        for n in range(lines - REQUIREMENTS.count("\n"))
    ]
    path = workload.requirements.with_name(f"freeze-{lines}.txt")
    path.write_text("\n".join([*pins, REQUIREMENTS]))
    return path
