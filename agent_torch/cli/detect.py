"""``agent-torch detect``"""

from __future__ import annotations

import argparse

from agent_torch.cli.output import emit, emit_json
from agent_torch.model.worker import Worker
from agent_torch.worker.detection import detect


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--python", metavar="PATH", help="the interpreter to describe (default: this one)")
    parser.add_argument("--json", action="store_true", help="print a description that --worker reads")


def run(args: argparse.Namespace) -> int:
    worker = detect(args.python)
    if args.json:
        emit_json(worker.to_json())
    else:
        emit(f"{worker}\n\n{_sources_table(worker)}")
    return 0


def _sources_table(worker: Worker) -> str:
    fields = {**worker.to_json(), "devices": ", ".join(worker.devices) or "unknown"}
    width = max(len(str(fields[name])) for name in worker.sources)
    return "".join(
        f"{name:<12} {fields[name]:<{width}}  ({source})\n" for name, source in worker.sources.items()
    )
