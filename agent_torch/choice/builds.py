"""The builds of one torch release, and the order in which they are preferred."""

from __future__ import annotations

import re
from typing import Mapping, Sequence

import attrs
from packaging.tags import Tag
from packaging.version import Version

from agent_torch.choice.facts import base, nearest_release, releases, series
from agent_torch.choice.fit import Fit
from agent_torch.choice.job import Job
from agent_torch.choice.unfit import Unfit
from agent_torch.compat.hardware import check_hardware, check_kind, kind_for
from agent_torch.compat.tags import best_fitting, require_fit, require_system
from agent_torch.model.backend import CPU, Backend, backend_named, dotted
from agent_torch.model.wheel import Wheel
from agent_torch.model.worker import Worker

_FIRST_ON_GLIBC_2_28 = (2, 7)
_FIRST_WITH_CXX11_ABI = (2, 7)


@attrs.frozen(kw_only=True)
class Build:
    """A torch that could be the one.

    version: without a suffix. None where the user's own line does not tell it.
    backend: None for a build of the user's or the operator's own that does not tell it.
    source: as in ``Pick``.
    flavour: what follows the back end in a special folder's name, such as ``cxx11.abi``.
    """

    version: Version | None
    backend: Backend | None
    source: str = "wheel"
    flavour: str = ""
    wheel: Wheel | None = None
    fit: Fit = attrs.field(factory=Fit)

    @property
    def name(self) -> str:
        if self.source == "pypi":
            return f"PyPI's {self.backend or 'own'} build"
        kind = ".".join(filter(None, [str(self.backend or "self-built"), self.flavour]))
        return f"installed {kind}" if self.source == "installed" else kind

    def uses_cxx11_abi(self, version: Version) -> bool:
        # In 2.6, the builds that had moved to manylinux_2_28 had moved to the new ABI too.
        moved = self.wheel is not None and "manylinux_2_28" in self.wheel.filename
        return series(version) >= _FIRST_WITH_CXX11_ABI or "cxx11" in self.flavour or moved


def builds_of(job: Job, version: Version) -> Mapping[Build, Sequence[Wheel]]:
    """Each build of a release, with its wheels for all platforms."""
    found: dict[tuple[Backend | None, str], list[Wheel]] = {}
    for wheel in job.wheels("torch", version):
        found.setdefault((backend_of(wheel, version), flavour_of(wheel)), []).append(wheel)
    builds = {Build(version=version, backend=key[0], flavour=key[1]): found[key] for key in found}
    return dict(sorted(builds.items(), key=lambda item: (item[0].backend or CPU, item[0].flavour)))


def backend_of(wheel: Wheel, torch: Version) -> Backend | None:
    """The folder's or the suffix's back end, else that of the release's default build. None if self-built."""
    if wheel.backend or is_self_built(wheel):
        return wheel.backend
    on_linux = [tag.platform for tag in wheel.tags if "linux" in tag.platform]
    if not on_linux:
        return CPU
    arch = "x86_64" if on_linux[0].endswith("x86_64") else "aarch64"
    return nearest_release(torch).pypi_backend("linux", arch) or CPU


def is_self_built(wheel: Wheel) -> bool:
    if wheel.origin != "find-links" or wheel.backend:
        return False
    unaudited = any(tag.platform.startswith("linux_") for tag in wheel.tags)
    return bool(wheel.version.local) or wheel.version.is_prerelease or unaudited


def flavour_of(wheel: Wheel) -> str:
    for name in (wheel.version.local or "", wheel.folder.lower()):
        if backend_named(name) and (rest := re.sub(r"^[a-z]+(\d+(\.\d+)*)?[._-]?", "", name)):
            return re.sub(r"[_-]", ".", rest)
    return ""


def examine(job: Job, build: Build, wheels: Sequence[Wheel], *, lenient: bool) -> Build:
    """The build with its wheel for this worker and its fit. Raises Unfit."""
    _check_wanted(job, build)
    wheel = best_fitting(wheels, job.worker)
    if job.worker.os == "linux" and build.backend and build.version:
        # A plain linux tag says nothing of the glibc that it needs.
        require_system((2, 28) if series(build.version) >= _FIRST_ON_GLIBC_2_28 else (2, 5), job.worker)
    return attrs.evolve(build, wheel=wheel, fit=_fit(job, build, lenient=lenient))


def pypi_build(job: Job, version: Version) -> Build:
    return Build(version=version, backend=job.pypi_backend(version), source="pypi")


def examine_on_pypi(job: Job, build: Build, version: Version) -> Build:
    """PyPI's build with its fit. Raises Unfit."""
    require_fit(_tags_on_pypi(version, job.worker), job.worker)
    # Every build computes on the CPU, though PyPI's brings gigabytes that are of no use there.
    if job.kind == "cpu":
        return build
    if build.backend is None:
        raise Unfit("accelerator", "its back end is not known")
    _check_wanted(job, build)
    return attrs.evolve(build, fit=_fit(job, build, lenient=False))


def ranked(job: Job, builds: Sequence[Build]) -> list[Build]:
    """Best first."""
    return sorted(builds, key=lambda build: [rank for rank, _ in _ranks(job, build)], reverse=True)


def why_it_lost(job: Job, loser: Build, winner: Build) -> str | None:
    """None if the winner does not rank higher."""
    for (its_rank, _), (winning_rank, reason) in zip(_ranks(job, loser), _ranks(job, winner)):
        if its_rank != winning_rank:
            return f"{winner.name} {reason}" if winning_rank > its_rank else None
    return None


def is_recorded(job: Job, build: Build) -> bool:
    return build.backend is not None and build.backend == job.request.recorded


def _ranks(job: Job, build: Build) -> list[tuple[tuple[int, ...], str]]:
    """All preference, strongest first: each rank (higher wins) with what can be said of its winner."""
    toolkit = build.backend.toolkit if build.backend else ()
    pypi = nearest_release(build.version).pypi_backend() if build.version else None
    major_matters = job.kind == "cuda" and build.version is not None and build.version.major >= 2
    has_pypis_major = major_matters and pypi is not None and toolkit[:1] == pypi.toolkit[:1]
    pin = job.request.torch.pin
    pinned_flavour = bool(build.flavour and build.wheel and pin and pin.local and build.wheel.version == pin)
    return [
        ((build.backend is None,), "comes from find_links"),
        ((not build.fit.doubtful,), "is more likely to run"),
        ((is_recorded(job, build), pinned_flavour), "is the recorded build"),
        ((not build.flavour,), "is an ordinary build"),
        ((build.fit.assumption is None,), "is known to run"),
        ((has_pypis_major,), "has PyPI's CUDA major"),
        ((not build.fit.limited,), "is fully supported by the driver"),
        (tuple(-part for part in toolkit), "is closer to the driver")
        if build.fit.limited
        else (toolkit, "is newer"),
    ]


def _tags_on_pypi(version: Version, worker: Worker) -> list[Tag]:
    release = nearest_release(version)
    pythons = {abi: abi.rstrip("mut") for abi in release.abis}
    minor = worker.python_release[1]
    # A release newer than the facts may serve a Python that is newer too.
    if base(version) not in releases() and all(minor > int(python[3:]) for python in pythons.values()):
        pythons[f"cp3{minor}" + "t" * worker.free_threaded] = f"cp3{minor}"
    return [Tag(python, abi, platform) for abi, python in pythons.items() for platform in release.platforms]


def _check_wanted(job: Job, build: Build) -> None:
    forced, ceiling = job.settings.backend, job.settings.cuda_ceiling
    if build.backend is None:
        return
    if forced:
        if build.backend != forced:
            raise Unfit("accelerator", f"the back end is set to {forced}")
        return
    check_kind(build.backend, job.kind)
    if ceiling and build.backend.kind == "cuda" and build.backend.toolkit > ceiling:
        raise Unfit("setting", f"CLEARML_CUDA_VERSION allows no CUDA newer than {dotted(ceiling)}")


def _fit(job: Job, build: Build, *, lenient: bool) -> Fit:
    if build.backend is None or build.version is None or build.backend == CPU:
        return Fit()
    try:
        fit = check_hardware(build.version, build.backend, job.worker)
    except Unfit as unfit:
        # No other release of another vendor's back end would run either, so there is nothing to wait for.
        if not (job.settings.backend and (lenient or build.backend.kind != kind_for(job.worker))):
            raise
        return Fit(assumption=f"the back end is forced, but cannot run here: {unfit.reason}", doubtful=True)
    if fit.doubtful and not lenient:
        raise Unfit("unknown", fit.assumption or "")
    return fit
