"""Whether a torch build uses a worker's accelerator."""

from __future__ import annotations

import attrs
from packaging.version import Version

from agent_torch.compat.cuda import assumed, check_cuda, check_driver
from agent_torch.facts.devices import RocmKernels, last_rocm_for, rocm_kernels, sdk_targets, xpu_families
from agent_torch.facts.releases import nearest_release
from agent_torch.model.choice import Cause, Fit, Unfit
from agent_torch.model.contents import Kernels
from agent_torch.model.findings import enumerated
from agent_torch.model.versions import Backend, backend_named, distance, dotted
from agent_torch.model.worker import Worker

_VENDORS = {"cuda": "NVIDIA", "rocm": "AMD", "xpu": "Intel"}
# Other names for the same kernels.
_XPU_ALIASES = {"ats": "dg2", "xe": "mtl"}


def check_hardware(
    version: Version, backend: Backend, worker: Worker, read: Kernels | None = None, *, foreign: bool = False
) -> Fit:
    """Judge how well a build suits the accelerator. Raises Unfit if it is known not to run there.

    read: what the build itself says of its kernels, which outranks the facts.
    foreign: a vendor or the user has built it, perhaps with libraries of their own.
    """
    check_kind(backend, worker.backend_kind)
    if backend.kind == "cpu":
        return Fit()
    if backend.kind == "xpu":
        return _check_xpu(version, worker)
    if not worker.devices:
        fit = check_driver(backend.toolkit, worker) if backend.kind == "cuda" else Fit()
        assumption = "the worker's GPUs are unknown; assuming that it has their kernels"
        return attrs.evolve(fit, assumption=assumption)
    if backend.kind == "cuda":
        return check_cuda(version, backend, worker, read)
    ended = _why_rocm_has_ended(backend, worker)
    if ended and not foreign:
        raise Unfit(Cause.KERNELS, ended)
    fit = _check_rocm(version, backend, worker, read)
    return attrs.evolve(fit, assumption=f"{ended}; assuming that it has its own") if ended else fit


def may_run(backend: Backend, worker: Worker) -> bool:
    """Whether a back end is for this kind of worker, and its driver accepts it."""
    try:
        check_kind(backend, worker.backend_kind)
        if backend.kind == "cuda":
            check_driver(backend.toolkit, worker)
    except Unfit:
        return False
    return True


def check_kind(backend: Backend, kind: str) -> None:
    """Raise Unfit if the back end is for another kind of accelerator."""
    if backend.kind == kind:
        return
    if backend.kind == "cpu":
        raise Unfit(Cause.ACCELERATOR, f"it would not use the {_VENDORS[kind]} GPU")
    raise Unfit(Cause.ACCELERATOR, f"it is built for {_VENDORS[backend.kind]} GPUs")


def why_unfit(
    version: Version, backend: Backend | None, worker: Worker, read: Kernels | None = None
) -> str | None:
    """Say why a build that someone else chose would not use the accelerator. No back end means PyPI's."""
    backend = backend or nearest_release(version).pypi_backend(worker.os, worker.arch)
    # Every build computes on the CPU.
    if backend is None or worker.backend_kind == "cpu":
        return None
    try:
        check_hardware(version, backend, worker, read)
    except Unfit as unfit:
        return unfit.reason
    return None


def _why_rocm_has_ended(backend: Backend, worker: Worker) -> str | None:
    for device in worker.devices:
        if (last := last_rocm_for(device)) and backend.toolkit[:2] > last:
            return f"ROCm's libraries serve {device} only up to ROCm {dotted(last)}"
    return None


def _check_rocm(version: Version, backend: Backend, worker: Worker, read: Kernels | None) -> Fit:
    devices, rows = list(dict.fromkeys(worker.devices)), rocm_kernels()

    def unlikeness(row: RocmKernels) -> tuple[object, ...]:
        apart = min(distance(Version(other), version)[:2] for other in row.torch)
        newest = backend_named(row.backends[-1]) or backend
        return str(backend) not in row.backends, apart, [-part for part in newest.toolkit]

    row = min(rows, key=unlikeness)
    targets = read.code if read else row.targets
    lacking = [device for device in devices if device not in targets]
    reason = f"no kernels for {enumerated(lacking)}" if lacking else None
    is_too_old = any(backend.toolkit < _first_rocm_for(device) for device in lacking)
    is_its_own_row = unlikeness(row)[:2] == (False, (0, 0))
    if not (read or is_its_own_row):
        if is_too_old:
            raise Unfit(Cause.KERNELS, f"{reason}, which ROCm {dotted(backend.toolkit)} cannot target")
        return assumed(f"torch {row.torch[-1]} {row.backends[-1]}", reason)
    if not lacking:
        return Fit()
    ruled_out = {*sdk_targets(), *(target for other in rows for target in other.targets)} - set(row.perhaps)
    if read or ruled_out.intersection(lacking):
        raise Unfit(Cause.KERNELS, f"{reason}, only for {enumerated(targets)}")
    assumption = f"assuming that it has kernels for {enumerated(lacking)}, which is unknown"
    return Fit(assumption=assumption, doubtful=True, guessed=not is_too_old)


def _first_rocm_for(target: str) -> tuple[int, ...]:
    """The oldest ROCm that a torch has used for a target. One that the facts lack is newer than they are."""
    rows = rocm_kernels()
    having = [row for row in rows if target in (*row.targets, *row.perhaps)] or rows[-1:]
    return min(backend.toolkit for row in having for backend in map(backend_named, row.backends) if backend)


def _check_xpu(version: Version, worker: Worker) -> Fit:
    """Judge an XPU build. The driver can compile kernels for any family, so none is ruled out."""
    families = xpu_families()
    nearest = min(families, key=lambda other: distance(other, version))
    built = {_xpu_family(family) for family in families[nearest]}
    lacking = [device for device in dict.fromkeys(worker.devices) if _xpu_family(device) not in built]
    if not lacking:
        return Fit()
    reason = f"it has no precompiled kernels for {enumerated(lacking)}"
    return Fit(assumption=f"{reason}; assuming that they compile")


def _xpu_family(name: str) -> str:
    family = name.partition("-")[0]
    return _XPU_ALIASES.get(family, family)
