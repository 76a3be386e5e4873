"""This machine, as a worker."""

from __future__ import annotations

import os
from typing import Mapping

import attrs

from agent_torch.environment.interpreter import Interpreter, inspect_interpreter
from agent_torch.model.errors import CheckError, DriverError
from agent_torch.model.worker import Worker
from agent_torch.worker import amd, intel, nvidia, spellings, tpu
from agent_torch.worker.host import Absent, Accelerator, Host

_PROBES = (nvidia.probe, amd.probe, intel.probe, tpu.probe)
_WAY_OUT = "to use the CPU instead, pass --backend cpu, or start the agent with --cpu-only"


def detect(
    python: str | None = None, environ: Mapping[str, str] | None = None, *, cpu_only: bool = False
) -> Worker:
    """Describe this machine as a process with ``environ`` sees it. Raises CheckError for a broken driver.

    ``python`` is by default the running interpreter.
    """
    worker = without_accelerator(inspect_interpreter(python, environ))
    if cpu_only:
        found: Accelerator | Absent = Absent("only the CPU was asked for")
    elif worker.os == "macos":
        found = Absent("the one macOS build serves Apple's GPU too")
    else:
        found = find_accelerator(Host(os=worker.os, environ=os.environ if environ is None else environ))
    if isinstance(found, Absent):
        reason = found.reason or "none was found"
        return attrs.evolve(worker, sources={**worker.sources, "accelerator": reason})
    return attrs.evolve(
        worker,
        accelerator=found.kind,
        driver=found.driver,
        driver_cuda=found.driver_cuda,
        devices=found.devices,
        memory_gb=found.memory_gb,
        device_names=found.device_names,
        sources={**worker.sources, **found.sources},
    )


def without_accelerator(interpreter: Interpreter) -> Worker:
    system, arch = spellings.SYSTEM.usual(interpreter.platform), spellings.ARCH.usual(interpreter.machine)
    if not system or not arch or interpreter.implementation != "cpython":
        raise CheckError(
            f"torch has no wheels for {interpreter.executable}, which is {interpreter.implementation} "
            f"on {interpreter.platform} {interpreter.machine}",
            "use a 64-bit CPython on Linux, Windows or macOS (x86_64 or aarch64), or pass --worker",
        )
    worker = Worker(
        os=system,
        arch=arch,
        python=interpreter.version,
        free_threaded=interpreter.free_threaded,
        glibc=spellings.GLIBC.usual(interpreter.glibc),
        macos=spellings.MACOS.usual(interpreter.macos),
    )
    told = [name for name in ("os", "arch", "python", "glibc", "macos") if getattr(worker, name)]
    return attrs.evolve(worker, sources=dict.fromkeys(told, interpreter.executable))


def find_accelerator(host: Host) -> Accelerator | Absent:
    """Find the first card that works. Failing that, raise for a broken card, or take an integrated GPU."""
    broken: list[DriverError] = []
    integrated: list[Accelerator] = []
    reasons: list[str] = []
    for probe in _PROBES:
        try:
            found = probe(host)
        except DriverError as error:
            broken.append(error)
            continue
        if isinstance(found, Absent):
            reasons.append(found.reason)
        elif found.integrated:
            integrated.append(found)
        else:
            source = "; ".join([found.source, *(error.message for error in broken)])
            return attrs.evolve(found, other_sources={**found.other_sources, "accelerator": source})
    if broken:
        raise DriverError(broken[0].message, *broken[0].hints, _WAY_OUT)
    return integrated[0] if integrated else Absent("; ".join(filter(None, reasons)))
