"""The functions that programs call."""

from __future__ import annotations

import os
from pathlib import Path

from agent_torch import pipeline
from agent_torch.inputs.formats import read_file, read_record
from agent_torch.model.worker import Worker
from agent_torch.plan import Plan
from agent_torch.settings import load_settings
from agent_torch.worker import worker_for
from agent_torch.worker.description import worker_from


def resolve(
    requirements: str | os.PathLike[str],
    *,
    worker: Worker | str | os.PathLike[str] | None = None,
    **settings: object,
) -> Plan:
    """Rewrite requirements, given as text or as a ``Path``, to the wheels that run on a worker.

    ``worker`` is a ``Worker``, a description's file or a name such as ``h100``; by default, this machine.
    The other keywords are settings, such as ``offline=True``. They overrule ``AGENT_TORCH_*`` variables.
    """
    if worker is not None and not isinstance(worker, Worker):
        settings["worker"] = os.fspath(worker)
    loaded = load_settings(settings)
    # A Worker that a program built gets the checks and spellings of one that was read from a file.
    target = worker_from(worker.to_json(), "worker") if isinstance(worker, Worker) else worker_for(loaded)
    is_text = isinstance(requirements, str)
    record = read_record(str(requirements), folder=Path()) if is_text else read_file(Path(requirements))
    plan = pipeline.rewrite(record, target, loaded)
    # Writing it can fail, and that should not wait for the caller's first look.
    _ = plan.text
    return plan


def detect(python: str | os.PathLike[str] | None = None) -> Worker:
    """This machine, with that interpreter or else the running one."""
    from agent_torch.worker import detection

    return detection.detect(None if python is None else os.fspath(python))
