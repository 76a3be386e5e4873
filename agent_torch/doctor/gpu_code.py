"""The check that an extension has kernels for the worker's GPUs."""

from __future__ import annotations

from pathlib import Path
from typing import Iterator, Sequence

import attrs

from agent_torch.compat.elf import ElfError
from agent_torch.compat.fatbin import merged, read_kernels
from agent_torch.compat.hardware import check_hardware
from agent_torch.doctor.examined import Examined, Result, Status
from agent_torch.facts.source_builds import TARGET_VARIABLES
from agent_torch.model.choice import Cause, Unfit
from agent_torch.model.contents import Kernels
from agent_torch.model.findings import enumerated
from agent_torch.model.versions import Backend
from agent_torch.model.wheel import Installed
from agent_torch.model.worker import Worker


def check_kernels(
    package: Installed, files: Sequence[Path], status: Status, environment: Examined
) -> Iterator[Result]:
    """Judge the files together: a package may keep each GPU's kernels in a file of their own."""
    backend, worker = environment.torch.backend, environment.worker
    if not backend or backend.kind not in TARGET_VARIABLES:
        return
    if backend.kind != worker.accelerator or not worker.devices:
        return
    name = f"{package.name} {package.version}"
    try:
        kernels = merged(read_kernels(file, backend.kind) for file in files)
    except ElfError as error:
        yield Result("kernels", "skipped", f"the GPUs of {name} cannot be told: {error}", optional=True)
        return
    if any(kernels):
        yield attrs.evolve(_judge(name, kernels, status, backend, environment), optional=True)


def _judge(name: str, kernels: Kernels, status: Status, backend: Backend, environment: Examined) -> Result:
    worker = environment.worker
    devices = list(dict.fromkeys(worker.devices))
    # PTX for one chip or one family runs just where such machine code would.
    usable = kernels._replace(code=(*kernels.code, *(ptx for ptx in kernels.ptx if not ptx[-1].isdigit())))

    def unserved(machine: Worker) -> list[str]:
        alone = {device: attrs.evolve(machine, devices=(device,)) for device in devices}
        return [device for device in devices if not _runs(usable, backend, alone[device], environment.torch)]

    rebuild = f'build it again with {TARGET_VARIABLES[backend.kind]}="{";".join(devices)}"'
    if lacking := unserved(attrs.evolve(worker, driver=None, driver_cuda=None)):
        gpus = f"compute capability {enumerated(lacking)}" if backend.kind == "cuda" else enumerated(lacking)
        message = f"{name} has no kernels for {gpus}, only {_described(kernels)}"
        fix = f"if it supports this GPU, install another build or {rebuild}; otherwise uninstall it"
        return Result("kernels", status if lacking == devices else "warning", message, fix)
    # Only a warning: it takes torch's toolkit for the extension's.
    if lacking := unserved(worker):
        message = (
            f"{name} has only PTX for {enumerated(lacking)}, and the driver may be too old to compile it"
        )
        return Result("kernels", "warning", message, f"upgrade the driver, or {rebuild}")
    return Result("kernels", "ok", f"{name} has {_described(kernels)}")


def _runs(kernels: Kernels, backend: Backend, worker: Worker, torch: Installed) -> bool:
    try:
        check_hardware(torch.version, backend, worker, kernels, foreign=True)
    except Unfit as unfit:
        # A driver that is too old for torch is reported with torch.
        return unfit.cause is not Cause.KERNELS
    return True


def _described(kernels: Kernels) -> str:
    forms = {"machine code": kernels.code, "PTX": kernels.ptx}
    return ", and ".join(f"{form} for {enumerated(targets)}" for form, targets in forms.items() if targets)
