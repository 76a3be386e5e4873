"""The XLA runtime that goes with a torch build. No torch_xla wheel declares which torch it needs."""

from __future__ import annotations

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.choice.addition import Addition, left_alone, wheel_pick
from agent_torch.choice.builds import Build
from agent_torch.choice.facts import base, series
from agent_torch.choice.job import Job
from agent_torch.choice.libtpu import libtpu_for, successor_for
from agent_torch.choice.unfit import Unfit
from agent_torch.choice.xla_releases import first_to_know, xla_release, xla_releases
from agent_torch.choice.xla_wheels import (
    NEW_ABI_SUFFIX,
    cuda_plugin,
    published,
    published_versions,
    self_built,
)
from agent_torch.model.backend import dotted
from agent_torch.model.names import brings_own_xla
from agent_torch.model.plan import Cap, Pick
from agent_torch.model.request import Want

_TPU_EXTRAS = frozenset({"tpu", "tpuvm"})


def xla_device(job: Job) -> str:
    if job.settings.xla_device != "auto":
        return job.settings.xla_device
    if job.worker.accelerator == "tpu":
        return "tpu"
    return "cuda" if job.kind == "cuda" else "cpu"


def check_series(job: Job, torch: Version) -> None:
    """Raises Unfit if the listed torch_xla cannot link against any build of this torch."""
    want = job.request.listed("torch-xla")
    if want is None or job.settings.xla == "off":
        return
    if want.version and series(want.version) != series(torch):
        needed = dotted(series(want.version))
        raise Unfit("xla", f"torch_xla {want.version} links only against torch {needed}")
    if not (want.own or job.installed(want) or self_built(job, torch, want)):
        published_versions(torch, want)


def runtime_for(job: Job, build: Build, torch: Version) -> Addition:
    """Raises Unfit only if the runtime was asked for."""
    if job.settings.xla == "off":
        return Addition()
    if job.settings.xla == "on" or job.request.listed("torch-xla"):
        return _runtime(job, build, torch)
    if job.worker.accelerator != "tpu":
        return Addition()
    if job.request.listed("torch-tpu"):
        return successor_for(job, torch)
    return Addition() if brings_own_xla(job.request.projects) else _unasked(job, build, torch)


def _unasked(job: Job, build: Build, torch: Version) -> Addition:
    without = f"torch {torch} gets no TPU runtime and will use the CPU"
    if job.request.hash_locked:
        return Addition().warned(f"{without}: the file is locked with hashes, and does not list torch_xla")
    try:
        return _runtime(job, build, torch)
    except Unfit as unfit:
        return Addition().warned(f"{without}: {unfit.reason}")


def _runtime(job: Job, build: Build, torch: Version) -> Addition:
    want = job.request.wants.get("torch-xla") or Want(name="torch-xla", listed=False)
    device = xla_device(job)
    present = job.installed(want) if build.source == "installed" else None
    if present and series(present.version) == series(torch):
        return Addition((Pick(name=want.name, version=present.version, source="installed"),))
    if want.own:
        (pick,) = left_alone(want).picks
    elif wheel := self_built(job, torch, want):
        pick = wheel_pick(wheel)
    elif device == "tpu" and not want.listed and series(torch) > series(max(xla_releases())):
        return successor_for(job, torch)
    else:
        pick = published(job, build, torch, want, device)
    runtime = _with_its_needs(job, attrs.evolve(pick, added=not want.listed), device)
    if want.pin and want.pin.local == NEW_ABI_SUFFIX and pick.source == "pypi":
        warning = f"{want.asked} needs a torch with the C++11 ABI; using PyPI's build, which has the old one"
        return attrs.evolve(runtime.warned(warning), stranded=True)
    return runtime


def _with_its_needs(job: Job, pick: Pick, device: str) -> Addition:
    """What the device needs beside torch_xla, and what the release fails to declare."""
    without_extras = attrs.evolve(pick, broken_extras=_TPU_EXTRAS)
    if pick.version is None or pick.version.is_prerelease or base(pick.version) not in xla_releases():
        # Only its own metadata knows its libtpu.
        return Addition((pick if device == "tpu" else without_extras,))
    version = base(pick.version)
    release = xla_release(version)
    needs = Addition()
    if device == "tpu":
        needs = _for_a_tpu(job, version)
    elif device == "cuda":
        needs = _for_cuda(job, pick, version)
    extra_works = release.extra_resolves and any(
        f"{p.name}=={p.version}" == release.libtpu for p in needs.picks
    )
    caps = tuple(Cap(name, SpecifierSet(), f"torch_xla {version} imports it") for name in release.undeclared)
    return Addition((pick if extra_works else without_extras, *needs.picks), needs.warnings, caps)


def _for_a_tpu(job: Job, version: Version) -> Addition:
    unknown = [chip for chip in dict.fromkeys(job.worker.devices) if not first_to_know(chip)]
    warnings = [f"the {chip} TPU is unknown; assuming that torch_xla {version} drives it" for chip in unknown]
    return libtpu_for(job, version).warned(*warnings)


def _for_cuda(job: Job, pick: Pick, version: Version) -> Addition:
    plugin = cuda_plugin(job, pick.wheel) if pick.source == "wheel" and pick.wheel else None
    picks = (wheel_pick(plugin, added=plugin.name not in job.request.projects),) if plugin else ()
    limit = xla_release(version).cuda_limit
    return Addition(picks, (f"torch_xla {version} {limit}",) if limit else ())
