"""Whether a torch build uses a worker's accelerator."""

from __future__ import annotations

import attrs
from packaging.version import Version

from agent_torch.compat.cuda import assumed, check_cuda, check_driver
from agent_torch.facts.devices import RocmKernels, rocm_kernels, xpu_families
from agent_torch.facts.releases import nearest_release
from agent_torch.model.choice import Cause, Fit, Unfit
from agent_torch.model.findings import enumerated
from agent_torch.model.versions import Backend, backend_named, distance, series
from agent_torch.model.worker import Worker

_VENDORS = {"cuda": "NVIDIA", "rocm": "AMD", "xpu": "Intel"}
# Other names for the same kernels.
_XPU_ALIASES = {"ats": "dg2", "xe": "mtl"}


def check_hardware(version: Version, backend: Backend, worker: Worker) -> Fit:
    """Judge how well a build suits the accelerator. Raises Unfit if it is known not to run there."""
    check_kind(backend, worker.backend_kind)
    if backend.kind in ("cuda", "rocm") and not worker.devices:
        fit = check_driver(backend.toolkit, worker) if backend.kind == "cuda" else Fit()
        return attrs.evolve(
            fit, assumption="the worker's GPUs are unknown; assuming that it has their kernels"
        )
    if backend.kind == "cuda":
        return check_cuda(version, backend, worker)
    if backend.kind == "rocm":
        return _check_rocm(version, backend, worker)
    if backend.kind == "xpu":
        return _check_xpu(version, worker)
    return Fit()


def may_run(backend: Backend, worker: Worker) -> bool:
    """Whether a back end is for this kind of worker, and its driver accepts it."""
    try:
        check_kind(backend, worker.backend_kind)
        if backend.kind == "cuda":
            check_driver(backend.toolkit, worker)
    except Unfit:
        return False
    return True


def check_kind(backend: Backend, wanted: str) -> None:
    if backend.kind == wanted:
        return
    if backend.kind == "cpu":
        raise Unfit(Cause.ACCELERATOR, f"it would not use the {_VENDORS[wanted]} GPU")
    raise Unfit(Cause.ACCELERATOR, f"it is built for {_VENDORS[backend.kind]} GPUs")


def why_unfit(version: Version, backend: Backend | None, worker: Worker) -> str | None:
    """Why a build that someone else chose would not use the accelerator. None stands for PyPI's build."""
    backend = backend or nearest_release(version).pypi_backend(worker.os, worker.arch)
    # Every build computes on the CPU.
    if backend is None or worker.backend_kind == "cpu":
        return None
    try:
        check_hardware(version, backend, worker)
    except Unfit as unfit:
        return unfit.reason
    return None


def _check_rocm(version: Version, backend: Backend, worker: Worker) -> Fit:
    rows = rocm_kernels()

    def unlikeness(row: RocmKernels) -> tuple[object, ...]:
        apart = min(distance(Version(other), version)[:2] for other in row.torch)
        newest = backend_named(row.backends[-1]) or backend
        return str(backend) not in row.backends, apart, [-part for part in newest.toolkit]

    row = min(rows, key=unlikeness)
    known = unlikeness(row)[:2] == (False, (0, 0))
    lacking = [device for device in dict.fromkeys(worker.devices) if device not in row.targets]
    reason = f"no kernels for {enumerated(lacking)}" if lacking else None
    if not known:
        return assumed(f"torch {row.torch[-1]} {row.backends[-1]}", reason)
    if not lacking:
        return Fit()
    ruled_out = {target for other in rows for target in other.targets} - set(row.perhaps)
    if ruled_out.intersection(lacking):
        raise Unfit(Cause.KERNELS, f"{reason}, only for {enumerated(row.targets)}")
    return Fit(
        assumption=f"assuming that it has kernels for {enumerated(lacking)}, which is unknown", doubtful=True
    )


def _check_xpu(version: Version, worker: Worker) -> Fit:
    """Judge an XPU build. The driver can compile kernels for any family, so none is ruled out."""
    families = xpu_families()
    nearest = min(families, key=lambda other: distance(other, version))
    built = {_xpu_family(family) for family in families[nearest]}
    lacking = [device for device in dict.fromkeys(worker.devices) if _xpu_family(device) not in built]
    if lacking:
        return Fit(
            assumption=f"it has no precompiled kernels for {enumerated(lacking)}; assuming that they compile"
        )
    if series(nearest) != series(version):
        return assumed(f"torch {nearest}", None)
    return Fit()


def _xpu_family(name: str) -> str:
    family = name.partition("-")[0]
    return _XPU_ALIASES.get(family, family)
