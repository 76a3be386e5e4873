"""The XLA runtime that goes with a torch build. No torch_xla wheel declares which torch it needs."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.choice.builds import Build
from agent_torch.choice.companions import Addition
from agent_torch.choice.facts import base, facts, series
from agent_torch.choice.job import Job
from agent_torch.choice.libtpu import libtpu_for, successor_for
from agent_torch.choice.tags import best_fitting, fits, require_system
from agent_torch.choice.unfit import Unfit, enumerated
from agent_torch.model.backend import dotted, numbers
from agent_torch.model.names import brings_own_xla
from agent_torch.model.plan import Cap, Pick
from agent_torch.model.request import Want
from agent_torch.model.wheel import Wheel

_TPU_EXTRAS = frozenset({"tpu", "tpuvm"})
_TPU_FOLDER = "tpuvm"


def xla_device(job: Job) -> str:
    if job.settings.xla_device != "auto":
        return job.settings.xla_device
    if job.worker.accelerator == "tpu":
        return "tpu"
    return "cuda" if job.kind == "cuda" else "cpu"


def is_asked(job: Job) -> bool:
    return job.settings.xla == "on" or (job.settings.xla == "auto" and bool(job.request.listed("torch-xla")))


def check_series(job: Job, torch: Version) -> None:
    """Raises Unfit if a pinned torch_xla cannot link against this torch."""
    want = job.request.listed("torch-xla")
    if want and want.version and is_asked(job) and series(want.version) != series(torch):
        needed = dotted(series(want.version))
        raise Unfit("xla", f"torch_xla {want.version} links only against torch {needed}")


def runtime_for(job: Job, build: Build, torch: Version) -> Addition:
    """Raises Unfit only if the runtime was asked for."""
    if is_asked(job):
        return _runtime(job, build, torch)
    if job.settings.xla == "off" or job.worker.accelerator != "tpu":
        return Addition()
    if job.request.listed("torch-tpu"):
        return successor_for(job, torch)
    if brings_own_xla(job.request.projects):
        return Addition()
    try:
        if job.request.hash_locked:
            raise Unfit("xla", "the file is locked with hashes, and does not list torch_xla")
        return _runtime(job, build, torch)
    except Unfit as unfit:
        return Addition(warnings=(f"torch {torch} gets no TPU runtime and will use the CPU: {unfit.reason}",))


def _runtime(job: Job, build: Build, torch: Version) -> Addition:
    want = job.request.wants.get("torch-xla") or Want(name="torch-xla", listed=False)
    device = xla_device(job)
    present = job.keep.get(want.name) if build.source == "installed" else None
    if present and want.allows(Version(present.version.public)) and series(present.version) == series(torch):
        return Addition((Pick(name=want.name, version=present.version, source="installed"),))
    if want.own:
        pick = Pick(name=want.name, version=want.pin, source="own", wheel=want.wheel)
    elif wheel := _self_built(job, torch, want):
        pick = _wheel_pick(wheel)
    elif device == "tpu" and not want.listed and series(torch) > series(max(_releases())):
        return successor_for(job, torch)
    else:
        pick = _published(job, build, torch, want, device)
    return _with_its_needs(job, attrs.evolve(pick, added=not want.listed), device)


def _self_built(job: Job, torch: Version, want: Want) -> Wheel | None:
    local = job.sources.local(want.name)
    for version in local.versions:
        wheels = [wheel for wheel in local.wheels(version) if fits(wheel, job.worker)]
        if wheels and want.allows(version) and series(version) == series(torch):
            return best_fitting(wheels, job.worker)
    return None


def _published(job: Job, build: Build, torch: Version, want: Want, device: str) -> Pick:
    if (job.worker.os, job.worker.arch) != ("linux", "x86_64"):
        raise Unfit("xla", "torch_xla is built only for linux x86_64")
    known = _releases()
    if want.version and want.version.is_prerelease:
        versions = [want.version]
    else:
        versions = [each for each in known if series(each) == series(torch) and want.allows(each)]
    if not versions:
        wanted = f"torch_xla {want.version}" if want.pin else f"torch_xla{want.range} for it"
        raise Unfit("xla", f"there is no {wanted}; the known releases are {min(known)} to {max(known)}")
    failures = []
    for version in sorted(versions, reverse=True):
        try:
            return _release(job, build, torch, want, version, device)
        except Unfit as unfit:
            failures.append(unfit)
    raise failures[0]


def _release(job: Job, build: Build, torch: Version, want: Want, version: Version, device: str) -> Pick:
    row, name = _row(version), f"torch_xla {version}"
    if device == "tpu":
        _check_chips(job, version)
    if device == "cuda" and not row["cuda"]:
        raise Unfit("xla", f"{name} has no CUDA build; {_cuda_releases(job)}")
    if "glibc" in row:
        require_system(numbers(row["glibc"]), job.worker, name)

    present = job.keep.get("torch") if build.source == "installed" else None
    new_abi = present.cxx11_abi if present and present.cxx11_abi is not None else build.uses_cxx11_abi(torch)
    # A suffix marks a build that only the bucket has.
    suffix = "cxx11" if new_abi and not row["cxx11_abi"] else None
    if suffix is None and want.pin and want.pin.local == "xrt":
        suffix = "xrt"
    if row["cxx11_abi"] and not new_abi:
        raise Unfit("xla", f"{name} needs a torch with the C++11 ABI")
    if device == "cuda" or suffix or version.is_prerelease or not row["pypi"]:
        return _wheel_pick(_from_bucket(job, build, version, suffix, device))
    python = dotted(job.worker.python_release)
    if python not in row["pypi"] or job.worker.free_threaded:
        raise Unfit("xla", f"{name} has no wheel for Python {python}, only for {enumerated(row['pypi'])}")
    return Pick(name=want.name, version=version, source="pypi")


def _from_bucket(job: Job, build: Build, version: Version, suffix: str | None, device: str) -> Wheel:
    name, python = f"torch_xla {version}", dotted(job.worker.python_release)
    wheels = [wheel for wheel in _bucket(job, "torch-xla", version) if wheel.version.local == suffix]
    if device != "cuda":
        wheels = [wheel for wheel in wheels if wheel.folder == _TPU_FOLDER]
    elif python not in _row(version)["cuda"] and not any(
        wheel.backend and fits(wheel, job.worker) for wheel in wheels
    ):
        pythons = enumerated(_row(version)["cuda"])
        raise Unfit("xla", f"{name} has CUDA builds only for Python {pythons}; {_cuda_releases(job)}")
    else:
        wheels = [wheel for wheel in wheels if wheel.backend and wheel.backend == build.backend]
    if not any(fits(wheel, job.worker) for wheel in wheels):
        if suffix == "cxx11":
            raise Unfit("xla", f"this torch has the C++11 ABI, and {name} has the old one")
        built_for = f"{build.backend} and " if device == "cuda" else ""
        raise Unfit("xla", f"the XLA bucket lists no {name} for {built_for}Python {python}")
    return best_fitting(wheels, job.worker)


def _with_its_needs(job: Job, pick: Pick, device: str) -> Addition:
    version = pick.version
    if version is None or version.is_prerelease or base(version) not in _releases():
        # Only its own metadata knows its libtpu.
        return Addition((pick if device == "tpu" else attrs.evolve(pick, broken_extras=_TPU_EXTRAS),))
    row = _row(version)
    picks, warnings = [], []
    extra_works = False
    if device == "tpu":
        libtpu = libtpu_for(job, base(version), row)
        picks, warnings = list(libtpu.picks), list(libtpu.warnings)
        extra_works = row.get("extra_resolves", False) and row["libtpu"] == f"libtpu=={picks[0].version}"
        warnings += [f"no torch_xla is known to recognise a {chip} TPU" for chip in _unknown_chips(job)]
    if device == "cuda":
        picks = _cuda_plugin(job, pick, base(version))
        if "cuda_limit" in row:
            warnings.append(f"torch_xla {version} {row['cuda_limit']}")
    caps = [
        Cap(name, SpecifierSet(), f"torch_xla {version} imports it") for name in row.get("undeclared", ())
    ]
    pick = attrs.evolve(pick, broken_extras=frozenset() if extra_works else _TPU_EXTRAS)
    return Addition((pick, *picks), tuple(warnings), tuple(caps))


def _cuda_plugin(job: Job, runtime: Pick, version: Version) -> list[Pick]:
    if runtime.source != "wheel" or not runtime.wheel or not runtime.wheel.backend:
        return []
    name = "torch-xla-cuda-plugin"
    wheels = [wheel for wheel in _bucket(job, name, version) if wheel.backend == runtime.wheel.backend]
    if not any(fits(wheel, job.worker) for wheel in wheels):
        return []
    return [
        attrs.evolve(_wheel_pick(best_fitting(wheels, job.worker)), added=name not in job.request.projects)
    ]


def _check_chips(job: Job, version: Version) -> None:
    for chip in job.worker.devices:
        first = facts("xla")["first_release"].get(chip)
        if first and series(version) < numbers(first):
            raise Unfit(
                "xla", f"torch_xla {version} does not know the {chip} TPU; {first} is the first that does"
            )


def _unknown_chips(job: Job) -> list[str]:
    return [chip for chip in dict.fromkeys(job.worker.devices) if chip not in facts("xla")["first_release"]]


def _cuda_releases(job: Job) -> str:
    python = dotted(job.worker.python_release)
    built = {version: row["cuda"] for version, row in _releases().items() if row["cuda"]}
    if here := [version for version, pythons in built.items() if python in pythons]:
        return f"for Python {python}, {enumerated(here)} have one"
    return (
        f"none has one for Python {python}, and the last, {max(built)}, for {enumerated(built[max(built)])}"
    )


def _bucket(job: Job, name: str, version: Version) -> Sequence[Wheel]:
    return job.sources.listing(name, False).wheels(version)


def _wheel_pick(wheel: Wheel) -> Pick:
    return Pick(name=wheel.name, version=wheel.version, source="wheel", wheel=wheel)


def _releases() -> Mapping[Version, Mapping[str, Any]]:
    return {Version(name): row for name, row in facts("xla")["releases"].items()}


def _row(version: Version) -> Mapping[str, Any]:
    """A nightly goes by its release, or else by the last one."""
    known = _releases()
    return known.get(base(version)) or known[max(known)]
