"""Whether a CUDA build runs: the driver must accept its toolkit, and every GPU needs kernels."""

from __future__ import annotations

import functools
from typing import Mapping, Sequence

import attrs
from packaging.version import Version

from agent_torch.facts.devices import (
    CudaKernels,
    can_target,
    cuda_kernels,
    first_toolkit_for,
    has_minor_compatibility,
    toolkit_drivers,
)
from agent_torch.model.choice import Cause, Fit, Unfit
from agent_torch.model.contents import Kernels
from agent_torch.model.findings import enumerated
from agent_torch.model.versions import Backend, backend_named, distance, dotted, numbers, release_of
from agent_torch.model.worker import Worker

# Embedded chips run only code built for exactly them; from CUDA 13.2 torch lifts that for two.
_EMBEDDED = {(5, 3), (6, 2), (7, 2), (8, 7)}
_ORDINARY_FROM_13_2 = {(7, 2), (8, 7)}
_RENUMBERED: Mapping[tuple[int, ...], tuple[int, ...]] = {(10, 1): (11, 0)}


def check_cuda(version: Version, backend: Backend, worker: Worker, read: Kernels | None = None) -> Fit:
    """Judge a CUDA build. ``read`` is what the build itself says, and outranks the facts."""
    driver = check_driver(backend.toolkit, worker)
    row, known = _kernels(release_of(version), backend, f"{worker.os} {worker.arch}")
    if read:
        row, known = row._replace(sass=read.code, ptx=read.ptx), True
    lacking = [
        device
        for device in dict.fromkeys(worker.devices)
        if not _has_machine_code(row.sass, _capability(device), backend.toolkit)
    ]
    if known:
        kernels = _by_its_own_row(row, lacking, driver) if lacking else Fit()
    else:
        kernels = _by_another_row(row, lacking, driver, version, backend.toolkit)
    return attrs.evolve(
        kernels,
        assumption=driver.assumption or kernels.assumption,
        doubtful=driver.doubtful or kernels.doubtful,
        limited=driver.limited,
        predates=_predates(backend.toolkit, worker),
    )


def _predates(toolkit: tuple[int, ...], worker: Worker) -> str | None:
    first, device = max((first_toolkit_for(_capability(device)), device) for device in worker.devices)
    if toolkit >= first:
        return None
    older = f"CUDA {dotted(toolkit)} is older than compute capability {device}"
    return f"{older}, which came with CUDA {dotted(first)}; NVRTC and cuFFT may reject the GPU"


def has_embedded_gpu(worker: Worker) -> bool:
    return worker.accelerator == "cuda" and any(_capability(device) in _EMBEDDED for device in worker.devices)


def check_driver(toolkit: tuple[int, ...], worker: Worker) -> Fit:
    """Judge the worker's driver for a toolkit. Raises Unfit if it is too old."""
    toolkits = toolkit_drivers(worker.os)
    nearest = min(toolkits, key=lambda known: (abs(known[0] - toolkit[0]), abs(known[1] - toolkit[1])))
    drivers = toolkits[nearest]
    # From 11.1, a whole major shares one floor.
    cuda = dotted(toolkit[:1] if toolkit >= (11, 1) else toolkit)
    needed = f"CUDA {cuda} needs driver {drivers.floor} or newer"

    # libcuda's own answer also covers forward compatibility, WSL2 and toolkits newer than the facts.
    if worker.driver_cuda:
        supported = numbers(worker.driver_cuda)[:2]
        is_compatible = toolkit[0] == supported[0] and has_minor_compatibility(toolkit)
        if supported < toolkit and not is_compatible:
            needed = needed if nearest[0] == toolkit[0] else f"it needs CUDA {dotted(toolkit)}"
            has = f"driver {worker.driver}" if worker.driver else "a driver"
            raise Unfit(Cause.DRIVER, f"{needed}, and this worker has {has}, for CUDA {worker.driver_cuda}")
        return Fit(limited=supported < toolkit)
    if not worker.driver:
        return Fit(assumption=f"the worker's driver is unknown, and {needed}; assuming that it is")
    driver = numbers(worker.driver)
    if driver < numbers(drivers.floor):
        raise Unfit(Cause.DRIVER, f"{needed}, and this worker has {worker.driver}")
    if toolkit[0] > nearest[0]:
        unknown = f"the driver that CUDA {dotted(toolkit)} needs is unknown; assuming that this one will do"
        return Fit(assumption=unknown, doubtful=True, limited=True)
    return Fit(limited=driver < numbers(drivers.minimum) or toolkit > nearest)


def _by_its_own_row(row: CudaKernels, lacking: Sequence[str], driver: Fit) -> Fit:
    """Judge a build that is known to lack machine code for some GPUs."""
    reason = _no_kernels(lacking)
    if not _may_have_ptx(row, lacking):
        raise Unfit(Cause.KERNELS, f"{reason}, only for {enumerated(row.sass or row.ptx or ())}")
    # A driver cannot compile PTX from a toolkit newer than itself.
    if driver.limited:
        raise Unfit(Cause.KERNELS, f"{reason}, and the driver is too old to compile them from PTX")
    if row.ptx is None:
        assumption = f"it has {reason}; assuming that it has PTX, which is unknown"
        return Fit(assumption=assumption, doubtful=True, guessed=True)
    return Fit(compiles=True)


def _by_another_row(
    row: CudaKernels, lacking: Sequence[str], driver: Fit, version: Version, toolkit: tuple[int, ...]
) -> Fit:
    """Judge a build by the nearest known one. Only what holds for its whole toolkit can rule it out."""
    release = min(row.torch, key=lambda other: distance(Version(other), version))
    nearest = f"torch {release} {row.backend} on {row.platform}"
    if not lacking:
        return assumed(nearest, None)
    # PTX comes and goes between releases, so another build's is a doubtful thing to rely on.
    if _may_have_ptx(row, lacking) and not driver.limited:
        return assumed(nearest, f"at most PTX for compute capability {enumerated(lacking)}")
    reason, devices = _no_kernels(lacking), [_capability(device) for device in lacking]
    if any(_needs_its_own_code(device, toolkit) for device in devices):
        raise Unfit(Cause.KERNELS, f"{reason}, an embedded chip that needs its vendor's build")
    if not all(can_target(toolkit, device) for device in devices):
        raise Unfit(Cause.KERNELS, f"{reason}, which CUDA {dotted(toolkit)} cannot target")
    return assumed(nearest, reason)


def _no_kernels(devices: Sequence[str]) -> str:
    return f"no kernels for compute capability {enumerated(devices)}"


@functools.lru_cache(maxsize=1024)
def _kernels(version: Version, backend: Backend, platform: str) -> tuple[CudaKernels, bool]:
    """Find the row for a build, or else the nearest; and tell whether it is the build's own."""
    rows = cuda_kernels()
    for row in rows:
        if (row.backend, row.platform) == (str(backend), platform) and version in map(Version, row.torch):
            return row, True

    def unlikeness(row: CudaKernels) -> tuple[object, ...]:
        major, minor = (backend_named(row.backend) or backend).toolkit
        return (
            row.platform.split()[1] != platform.split()[1],
            abs(major - backend.toolkit[0]),
            abs(minor - backend.toolkit[1]),
            row.platform != platform,
            min(distance(Version(other), version) for other in row.torch),
        )

    return min(rows, key=unlikeness), False


def _has_machine_code(sass: Sequence[str], device: tuple[int, ...], toolkit: tuple[int, ...]) -> bool:
    if device in map(_capability, sass):
        return True
    if _needs_its_own_code(device, toolkit):
        return False
    # Code such as 9.0a uses features of that one chip.
    portable = (_capability(target) for target in sass if not target.endswith("a"))
    return any(target[0] == device[0] and target < device for target in portable)


def _may_have_ptx(row: CudaKernels, devices: Sequence[str]) -> bool:
    """Whether its PTX may serve all devices. Unknown PTX could only be that of its newest target."""
    targets = row.sass[-1:] if row.ptx is None else row.ptx
    portable = [_capability(target) for target in targets if target[-1].isdigit()]
    return any(all(target <= _capability(device) for device in devices) for target in portable)


def _needs_its_own_code(device: tuple[int, ...], toolkit: tuple[int, ...]) -> bool:
    if device in _ORDINARY_FROM_13_2:
        return toolkit < (13, 2)
    return device in _EMBEDDED


def _capability(text: str) -> tuple[int, ...]:
    capability = numbers(text.rstrip("af"))
    return _RENUMBERED.get(capability, capability)


def assumed(nearest: str, objection: str | None) -> Fit:
    """Describe the fit of a build that the facts lack, by the nearest one that they have."""
    verdict = f"has {objection}" if objection else "would run"
    assumption = f"its kernels are unknown; assuming those of {nearest}, which {verdict}"
    return Fit(assumption=assumption, doubtful=objection is not None, guessed=True)
