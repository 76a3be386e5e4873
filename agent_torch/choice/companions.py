"""The wheel of each companion that goes with one torch build."""

from __future__ import annotations

from typing import Iterator

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.choice.builds import Build, backend_of, flavour_of, is_self_built
from agent_torch.choice.facts import base, nearest_release, releases
from agent_torch.choice.job import Job
from agent_torch.choice.pairing import (
    accepts,
    could_pair,
    declared,
    is_meant,
    is_pure,
    known_pairs,
    mismatch,
    torch_for,
)
from agent_torch.choice.tags import best_fitting, fits
from agent_torch.choice.unfit import Unfit
from agent_torch.model.names import COMPANIONS
from agent_torch.model.plan import Cap, Pick
from agent_torch.model.request import Want
from agent_torch.model.wheel import Wheel

# These have no GPU code, so a wheel that names no back end serves them all, as PyPI's does.
_DEVICE_FREE = ("torchtext", "torchdata")
_FIRST_TORCHAUDIO_PER_BACKEND = Version("0.10")


@attrs.frozen
class Addition:
    """What one part of the request adds to a choice. ``stranded``: it could not follow the build."""

    picks: tuple[Pick, ...] = ()
    warnings: tuple[str, ...] = ()
    caps: tuple[Cap, ...] = ()
    stranded: bool = False


def companion_for(job: Job, build: Build, torch: Version, want: Want) -> Addition:
    """Raises Unfit if the companion rules this build out."""
    if want.own:
        return Addition((Pick(name=want.name, version=want.pin, source="own", wheel=want.wheel),))
    present = job.keep.get(want.name) if build.source == "installed" else None
    if present and want.allows(Version(present.version.public)):
        return Addition((Pick(name=want.name, version=present.version, source="installed"),))
    if want.name in COMPANIONS:
        return _member(job, build, torch, want)
    return _follower(job, build, torch, want)


def holds_torch(job: Job, want: Want) -> bool:
    """Whether a mismatch rules a torch out. Against a pinned torch, only what pip would refuse too."""
    if not job.request.torch.pin:
        return True
    return not want.own and (want.name in COMPANIONS or (want.pin is not None and want.name != "torchcodec"))


def _member(job: Job, build: Build, torch: Version, want: Want) -> Addition:
    try:
        return _from_index(job, build, torch, want)
    except Unfit:
        version = _version_on_pypi(job, build, torch, want)
        if version is None:
            raise
    return Addition((Pick(name=want.name, version=version, source="pypi"),), _doubts(torch, want, version))


def _follower(job: Job, build: Build, torch: Version, want: Want) -> Addition:
    # The index lags behind PyPI's torchdata, and has nothing to add to it.
    if want.name == "torchdata" and not want.pin:
        return Addition()
    warnings: tuple[str, ...] = ()
    if want.pin and not could_pair(torch, want):
        warnings = (mismatch(torch, want),)
    try:
        return _from_index(job, build, torch, want, paired=bool(want.pin), warnings=warnings)
    except Unfit as unfit:
        reason = unfit.reason
    on_pypi = _follower_on_pypi(torch, want)
    # Without a GPU nothing is lost: their GPU code stays unused.
    if want.name in _DEVICE_FREE or job.kind == "cpu" or _is_pypis_backend(job, build, torch):
        return attrs.evolve(on_pypi, warnings=warnings)
    warning = f"{reason}, so {want.name} comes from PyPI, whose GPU code is for another back end"
    return attrs.evolve(on_pypi, warnings=(*warnings, warning), stranded=True)


def _follower_on_pypi(torch: Version, want: Want) -> Addition:
    version = want.version or next(iter(_known_partners(torch, want)), None)
    if version is None:
        return Addition()
    # torchcodec's facts are by series, so they name no release to pin; and it declares no torch.
    if want.name == "torchcodec" and not want.pin:
        reason = f"other releases of {want.name} may not load with torch {torch}"
        return Addition(caps=(Cap(want.name, SpecifierSet(f"=={version.major}.{version.minor}.*"), reason),))
    return Addition((Pick(name=want.name, version=version, source="pypi"),))


def _from_index(
    job: Job,
    build: Build,
    torch: Version,
    want: Want,
    *,
    paired: bool = False,
    warnings: tuple[str, ...] = (),
) -> Addition:
    failure = None
    for version in _versions(job, build, torch, want, paired):
        try:
            wheel = _wheel(job, build, torch, want.name, version)
            if not paired:
                warnings = _check_pair(job, torch, want, wheel)
        except Unfit as unfit:
            failure = failure or unfit
            continue
        return Addition((Pick(name=want.name, version=wheel.version, source="wheel", wheel=wheel),), warnings)
    missing = f"{want.name} {want.version}" if want.pin else f"{want.name}{want.range} that goes with it"
    raise failure or Unfit("companion", f"the index has no {missing}")


def _versions(job: Job, build: Build, torch: Version, want: Want, paired: bool) -> Iterator[Version]:
    """The allowed releases that the facts do not rule out, newest first."""
    if build.source == "pypi":
        return
    known = known_pairs(want.name)
    # A release that the facts lack is worth a look only if this torch is as new as theirs.
    outgrown = not known or base(torch) not in releases() or base(torch) in next(iter(known.values()))
    for version in job.versions(want.name):
        if not want.allows(version):
            continue
        takes = torch_for(want.name, version)
        if want.pin or build.backend is None:
            worth_a_look = paired or takes is None or base(torch) in takes
        elif version.is_prerelease:
            worth_a_look = torch.is_devrelease and version.dev == torch.dev
        elif takes is None:
            worth_a_look = outgrown and (not known or version > next(iter(known)))
        else:
            worth_a_look = base(torch) in takes and is_meant(torch, want, version)
        if worth_a_look:
            yield version


def _wheel(job: Job, build: Build, torch: Version, name: str, version: Version) -> Wheel:
    wheels = [wheel for wheel in job.wheels(name, version) if _serves(wheel, build, torch)]
    if not wheels:
        raise Unfit("companion", f"{name} {version} has no {build.name} build")
    try:
        wheel = best_fitting(wheels, job.worker)
    except Unfit as unfit:
        raise Unfit("companion", f"{name} {version}: {unfit.reason}") from None
    if not job.exists(wheel):
        raise Unfit("companion", f"the index has no {wheel.filename}")
    return wheel


def _serves(wheel: Wheel, build: Build, torch: Version) -> bool:
    if wheel.backend:
        return wheel.backend == build.backend and flavour_of(wheel) == build.flavour
    if is_self_built(wheel) or is_pure(wheel.name, wheel.version):
        return True
    shared = wheel.name in _DEVICE_FREE or (
        wheel.name == "torchaudio" and wheel.version < _FIRST_TORCHAUDIO_PER_BACKEND
    )
    return bool(build.backend) and not build.flavour and (shared or backend_of(wheel, torch) == build.backend)


def _check_pair(job: Job, torch: Version, want: Want, wheel: Wheel) -> tuple[str, ...]:
    """Warnings, if nothing confirms the pair. Raises Unfit if the wheel's metadata denies it."""
    version = Version(wheel.version.public)
    if is_self_built(wheel) or (torch_for(want.name, version) is not None and not torch.is_devrelease):
        return ()
    if needs := declared("torch", job.sources.requires(wheel)):
        if not accepts(needs, torch):
            raise Unfit("companion", f"{want.name} {version} needs torch{needs.specifier}")
        return ()
    if torch.is_devrelease or not known_pairs(want.name):
        return ()
    if not want.pin and base(torch) in releases() and _known_partners(torch, want):
        raise Unfit("companion", f"nothing tells which torch {want.name} {version} needs")
    return _doubts(torch, want, version)


def _doubts(torch: Version, want: Want, version: Version) -> tuple[str, ...]:
    if torch_for(want.name, version) is not None:
        return ()
    return (f"nothing tells whether {want.name} {version} goes with torch {torch}; assuming that it does",)


def _version_on_pypi(job: Job, build: Build, torch: Version, want: Want) -> Version | None:
    """The release to pin instead, if PyPI's wheel works with this build and the index cannot tell us no."""
    partners = _known_partners(torch, want)
    version = want.version or next(iter(partners), None)
    if version is None or version.is_prerelease or torch.is_prerelease:
        return None
    newest = max([*known_pairs(want.name), *job.versions(want.name)[:1]])
    if torch_for(want.name, version) is None and (want.inexact or version <= newest):
        return None
    if is_pure(want.name, version) or build.source == "pypi":
        return version
    wheels = job.wheels(want.name, version)
    if want.name in _DEVICE_FREE and build.backend:
        return version if not wheels or any(fits(wheel, job.worker) for wheel in wheels) else None
    # Where the index has the release, a wheel that it lacks was never built.
    return version if not wheels and _is_pypis_backend(job, build, torch) else None


def _known_partners(torch: Version, want: Want) -> list[Version]:
    return [
        version
        for version, takes in known_pairs(want.name).items()
        if want.allows(version) and base(torch) in takes and is_meant(torch, want, version)
    ]


def _is_pypis_backend(job: Job, build: Build, torch: Version) -> bool:
    pypi = nearest_release(torch).pypi_backend(job.worker.os, job.worker.arch)
    return build.backend is not None and build.backend == pypi and not build.flavour
