"""The results as Markdown. A page marks each block's place with ``<!-- NAME -->`` and ``<!-- end -->``."""

import datetime
import importlib.metadata
import os
import platform
import re
import sysconfig
from pathlib import Path

from benchmarks import in_agent, peers
from benchmarks.workload import AGENT


def filled(page, blocks):
    for name, text in blocks.items():
        before, start, rest = page.partition(f"<!-- {name} -->\n")
        _, end, after = rest.partition("<!-- end -->\n")
        if not end:
            raise SystemExit(f"the page has no place for the block {name}")
        page = f"{before}{start}{text}\n{end}{after}"
    return page


def publish(name, block):
    """Print a block, and write it into the page of figures if that has a place for it."""
    print(block)
    page = Path(__file__).parents[1] / "docs" / "performance.md"
    if f"<!-- {name} -->" in page.read_text():
        page.write_text(filled(page.read_text(), {name: block}))


def uv_release():
    return f"uv {importlib.metadata.version('uv')}"


def machine(load, turns, latency):
    processor = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    optimised = "with" if "--enable-optimizations" in sysconfig.get_config_var("CONFIG_ARGS") else "without"
    busy = "\n**The machine was busy, which slows the Python tools most.**" if load >= os.cpu_count() else ""
    return (
        f"Measured on {datetime.date.today()}: {processor[1] if processor else platform.machine()}, "
        f"{os.cpu_count()} cores, Linux, load average {load:.1f} at the start.\n"
        f"CPython {platform.python_version()}, built {optimised} profile-guided optimisation. "
        f"Latency {latency:g} ms; medians of {turns} turns.\n"
        f"uv {peers.UV_VERSION}, pip {peers.PIP_VERSION}, light-the-torch {peers.LTT_VERSION} "
        f"on pip {peers.LTT_PIP_VERSION}, clearml-agent {AGENT}.{busy}"
    )


def targets(compared, agent, pth_seconds, scaled):
    cold, warm = compared[peers.OURS]
    uv_cold, uv_warm = compared[peers.UV_AUTO]
    to_uv = [cold.seconds / uv_cold.seconds, warm.seconds / uv_warm.seconds]
    to_pip = compared[peers.PIP][0].seconds / cold.seconds
    added = agent[in_agent.PLUGIN]
    memory = max(cold.memory, warm.memory)
    time_growth = max(large.seconds / usual.seconds for usual, large in scaled.values())
    memory_growth = max(large.memory / usual.memory for usual, large in scaled.values())
    rows = [
        ("Cold `resolve`", "no slower than uv's auto list", f"{to_uv[0]:.2f} of its time", to_uv[0] <= 1),
        ("", "3 times as fast as pip", f"{to_pip:.1f} times", to_pip >= 3),
        ("", "one round of requests", f"{cold.requests:g} requests in {cold.rounds:g}", cold.rounds == 1),
        ("Warm `resolve`", "no slower than uv's auto list", f"{to_uv[1]:.2f} of its time", to_uv[1] <= 1),
        ("", "no request", f"{warm.requests:g}", warm.requests == 0),
        ("Added to a build of the agent's", "under 30 ms, imports aside", f"{_ms(added)} ms", added < 0.03),
        (
            "Any other Python beside the agent",
            "under 1 ms",
            f"{pth_seconds * 1000:.2f} ms",
            pth_seconds < 0.001,
        ),
        ("Peak memory", "under 60 MB", f"{_mb(memory)} MB", memory < 60e6),
        ("Ten times the input", "at most 10 times the time", f"{time_growth:.1f} times", time_growth <= 10),
        ("", "at most 10 times the memory", f"{memory_growth:.1f} times", memory_growth <= 10),
    ]
    verdicts = [(*row, "yes" if is_met else "**no**") for *row, is_met in rows]
    return table(("Measure", "Target", "Result", "Met"), verdicts, numeric=False)


def peers_table(compared):
    our_cold, our_warm = compared[peers.OURS]
    header = (
        "",
        "Cold, ms",
        "Ratio",
        "Requests (rounds)",
        "MB read",
        "Warm, ms",
        "Ratio",
        "Requests",
        "Peak MB",
    )
    rows = [
        (
            name,
            *(_ms(cold.seconds), f"{cold.seconds / our_cold.seconds:.2f}"),
            *(f"{cold.requests:g} ({cold.rounds:g})", f"{cold.size / 1e6:.1f}"),
            *(_ms(warm.seconds), f"{warm.seconds / our_warm.seconds:.2f}", f"{warm.requests:g}"),
            _mb(max(cold.memory, warm.memory)),
        )
        for name, (cold, warm) in compared.items()
    ]
    return table(header, rows)


def agent_table(agent):
    return table(("Step", "ms"), [(name, _ms(seconds)) for name, seconds in agent.items()])


def savings_table(savings):
    def row(label, sizes_of):
        sizes = [sizes_of(saving) for saving in savings.values()]
        return (label, *(f"{_mb(sum(each.values()))} ({len(each)})" for each in sizes))

    rows = [
        row("The freeze as recorded, all from PyPI", lambda saving: saving.recorded),
        row("**Never downloaded: CUDA libraries and triton**", lambda saving: saving.dropped),
        row("Replaced by `+cpu` builds: torch, torchvision", lambda saving: saving.replaced),
        row("Added: the XLA runtime", lambda saving: saving.added),
    ]
    return table(("MB (wheels)", *(f"`--worker {name}`" for name in savings)), rows)


def transcript(command, output):
    return f"```console\n$ {command}\n{output.rstrip()}\n```"


def table(header, rows, *, numeric=True):
    rule = ["---", *["---:" if numeric else "---"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def _ms(seconds):
    return f"{seconds * 1000:,.0f}"


def _mb(size):
    return f"{size / 1e6:,.0f}"
