"""What a machine is: read from a description, or detected."""

from __future__ import annotations

import re
from typing import Mapping

import attrs

from agent_torch.model.errors import DriverError
from agent_torch.model.settings import Settings
from agent_torch.model.worker import Worker


def worker_for(
    settings: Settings,
    python: str | None = None,
    environ: Mapping[str, str] | None = None,
    *,
    cpu_only: bool = False,
) -> Worker:
    """Load the worker that the settings describe, or else detect this machine.

    ``python`` is the interpreter that is being installed into, so it overrules a description's.
    """
    if settings.worker:
        return _described(settings.worker, python, cpu_only)

    from agent_torch.worker.detection import detect

    try:
        return detect(python, environ, cpu_only=cpu_only)
    except DriverError as error:
        # A forced back end is obeyed whether or not it can run.
        if settings.backend is None:
            raise
        worker = detect(python, environ, cpu_only=True)
        return attrs.evolve(worker, sources={**worker.sources, "accelerator": error.message})


def agents_worker(settings: Settings, environ: Mapping[str, str], *, cpu_only: bool) -> Worker:
    """Find the worker with the devices that an agent would use. ``cpu_only`` is its ``agent.cpu_only``."""
    # The daemon passes --gpus on as variables, which detection reads, and --cpu-only as this value.
    mask = environ.get("CUDA_VISIBLE_DEVICES", "")
    # A daemon with --dynamic-gpus hands out a range such as 0-7, which CUDA would read as GPU 0.
    if span := re.fullmatch(r"(\d{1,3})-(\d{1,3})", mask):
        indexes = range(int(span[1]), int(span[2]) + 1)
        environ = {**environ, "CUDA_VISIBLE_DEVICES": ",".join(map(str, indexes))}
    worker = worker_for(settings, None, environ, cpu_only=cpu_only or mask == "none")
    if worker.accelerator == "cuda" and settings.cuda_ceiling == (0, 0):
        return worker_for(settings, None, environ, cpu_only=True)
    return worker


def _described(file_or_name: str, python: str | None, cpu_only: bool) -> Worker:
    from agent_torch.worker.description import load_worker

    worker = load_worker(file_or_name)
    if cpu_only:
        worker = attrs.evolve(
            worker,
            accelerator="cpu",
            driver=None,
            driver_cuda=None,
            devices=(),
            memory_gb=None,
            device_names={},
        )
    if python:
        from agent_torch.environment.interpreter import inspect_interpreter

        target = inspect_interpreter(python)
        worker = attrs.evolve(worker, python=target.version, free_threaded=target.free_threaded)
    return worker
