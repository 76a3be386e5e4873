"""The torch_xla file that links against a torch build and drives the device."""

from __future__ import annotations

from typing import Sequence

from packaging.version import Version

from agent_torch.choice.addition import wheel_pick
from agent_torch.choice.builds import Build
from agent_torch.choice.facts import series
from agent_torch.choice.job import Job
from agent_torch.choice.unfit import Unfit
from agent_torch.choice.xla_releases import first_to_know, xla_release, xla_releases
from agent_torch.compat.tags import best_fitting, best_or_none, fits, require_system
from agent_torch.model.backend import dotted, numbers
from agent_torch.model.plan import Pick
from agent_torch.model.request import Want
from agent_torch.model.wheel import Wheel
from agent_torch.model.wording import enumerated, python_name, spelled

# Marks the bucket's builds with the C++11 ABI, of releases that PyPI has with the old one.
NEW_ABI_SUFFIX = "cxx11"
_TPU_FOLDER = "tpuvm"


def self_built(job: Job, torch: Version, want: Want) -> Wheel | None:
    local = job.sources.local(want.name)
    versions = (each for each in local.versions if want.allows(each) and series(each) == series(torch))
    return next(filter(None, (best_or_none(local.wheels(each), job.worker) for each in versions)), None)


def published_versions(torch: Version, want: Want) -> list[Version]:
    """Those that are wanted and link against this torch, newest first. Raises Unfit if there is none."""
    if want.version and want.version.is_prerelease:
        return [want.version]
    known = xla_releases()
    if versions := [each for each in known if series(each) == series(torch) and want.allows(each)]:
        return sorted(versions, reverse=True)
    if want.version:
        missing = f"there is no torch_xla {want.version}"
    else:
        missing = f"no {spelled('torch_xla', want.range)} links against torch {dotted(series(torch))}"
    raise Unfit("xla", f"{missing}; its known releases are {min(known)} to {max(known)}")


def published(job: Job, build: Build, torch: Version, want: Want, device: str) -> Pick:
    """Raises Unfit, with the newest release's reason, if none runs."""
    if (job.worker.os, job.worker.arch) != ("linux", "x86_64"):
        raise Unfit("xla", "torch_xla is built only for linux x86_64")
    failures = []
    for version in published_versions(torch, want):
        try:
            _check_worker(job, version, device)
            return _file_of(job, build, version, _abi_suffix(job, build, torch, version), device)
        except Unfit as unfit:
            failures.append(unfit)
    raise failures[0]


def cuda_plugin(job: Job, runtime: Wheel) -> Wheel | None:
    """It was built for one toolkit alone, and serves that whole major."""
    wheels = _in_bucket(job, "torch-xla-cuda-plugin", Version(runtime.version.public))
    major = runtime.backend.toolkit[:1] if runtime.backend else None
    return best_or_none(
        [each for each in wheels if each.backend and each.backend.toolkit[:1] == major], job.worker
    )


def _check_worker(job: Job, version: Version, device: str) -> None:
    release, name = xla_release(version), f"torch_xla {version}"
    for chip in job.worker.devices if device == "tpu" else ():
        if (first := first_to_know(chip)) and series(version) < numbers(first):
            raise Unfit("xla", f"{name} does not know the {chip} TPU; {first} is the first that does")
    if device == "cuda" and not release.cuda:
        raise Unfit("xla", f"{name} has no CUDA build; {_cuda_releases(job)}")
    if release.glibc:
        require_system(numbers(release.glibc), job.worker, name)


def _abi_suffix(job: Job, build: Build, torch: Version, version: Version) -> str | None:
    """The suffix of the release's build that has this torch's C++ ABI."""
    new_abi = job.keep["torch"].cxx11_abi if build.source == "installed" else None
    if new_abi is None:
        new_abi = build.uses_cxx11_abi(torch)
    if new_abi == xla_release(version).cxx11_abi:
        return None
    if new_abi:
        return NEW_ABI_SUFFIX
    raise Unfit("xla", f"torch_xla {version} needs a torch with the C++11 ABI")


def _file_of(job: Job, build: Build, version: Version, suffix: str | None, device: str) -> Pick:
    pythons, python = xla_release(version).pypi, python_name(job.worker)
    if device == "cuda":
        return wheel_pick(_cuda_wheel(job, build, version, suffix))
    if suffix or version.is_prerelease or not pythons:
        return wheel_pick(_tpu_wheel(job, version, suffix))
    if python not in pythons:
        only = f"only for {enumerated(pythons)}"
        raise Unfit("xla", f"torch_xla {version} has no wheel for Python {python}, {only}")
    return Pick(name="torch-xla", version=version, source="pypi")


def _tpu_wheel(job: Job, version: Version, suffix: str | None) -> Wheel:
    """It computes on the CPU as well."""
    wheels = [wheel for wheel in _in_bucket(job, "torch-xla", version, suffix) if wheel.folder == _TPU_FOLDER]
    if wheel := best_or_none(wheels, job.worker):
        return wheel
    if suffix:
        raise Unfit("xla", f"this torch has the C++11 ABI, and torch_xla {version} has the old one")
    raise Unfit("xla", f"the XLA bucket lists no torch_xla {version} for Python {python_name(job.worker)}")


def _cuda_wheel(job: Job, build: Build, version: Version, suffix: str | None) -> Wheel:
    name, pythons, python = f"torch_xla {version}", xla_release(version).cuda, python_name(job.worker)
    wheels = [each for each in _in_bucket(job, "torch-xla", version, suffix) if fits(each, job.worker)]
    backends = sorted({wheel.backend for wheel in wheels if wheel.backend})
    if build.backend in backends:
        return best_fitting([wheel for wheel in wheels if wheel.backend == build.backend], job.worker)
    if backends:
        raise Unfit("xla", f"{name} has CUDA builds for Python {python} only with {enumerated(backends)}")
    if python not in pythons:
        only = f"only for Python {enumerated(pythons)}"
        raise Unfit("xla", f"{name} has CUDA builds {only}; {_cuda_releases(job)}")
    abi = " with this torch's C++11 ABI" if suffix else ""
    raise Unfit("xla", f"the XLA bucket lists no CUDA build of {name} for Python {python}{abi}")


def _cuda_releases(job: Job) -> str:
    python = python_name(job.worker)
    built = {version: release.cuda for version, release in xla_releases().items() if release.cuda}
    if here := [version for version, pythons in built.items() if python in pythons]:
        return f"the releases that have one for Python {python} are {enumerated(here)}"
    last = max(built)
    return f"none has one for Python {python}, and the last, {last}, is for {enumerated(built[last])}"


def _in_bucket(job: Job, name: str, version: Version, suffix: str | None = None) -> Sequence[Wheel]:
    return [each for each in job.sources.listing(name, False).wheels(version) if each.version.local == suffix]
