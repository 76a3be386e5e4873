"""Where each companion of a torch build comes from: the index if it can, else PyPI if that works."""

from __future__ import annotations

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.choice.addition import Addition, left_alone, pinned, wheel_pick
from agent_torch.choice.builds import Build
from agent_torch.choice.companion_wheels import DEVICE_FREE, absent, doubts, newest_on_index, wheel_for
from agent_torch.choice.job import Job
from agent_torch.choice.pairing import (
    could_pair,
    is_pure,
    known_pairs,
    mismatch,
    needs_its_own_toolkit,
    newest_partner,
    oldest_torch,
    torch_for,
)
from agent_torch.choice.unfit import Unfit
from agent_torch.compat.tags import fits
from agent_torch.model.names import COMPANIONS
from agent_torch.model.plan import Cap, Pick
from agent_torch.model.request import Want


def companion_for(job: Job, build: Build, torch: Version, want: Want) -> Addition:
    """Raises Unfit if the companion rules this build out."""
    if want.own:
        return left_alone(want)
    if build.source == "installed" and (present := job.installed(want)):
        return Addition((Pick(name=want.name, version=present.version, source="installed"),))
    if want.name in COMPANIONS:
        return _member(job, build, torch, want)
    return _follower(job, build, torch, want)


def holds_torch(job: Job, want: Want) -> bool:
    """Whether a mismatch rules a torch out. Against a pinned torch, only what pip would refuse too."""
    if not job.request.torch.pin:
        return True
    declares_its_torch = want.pin is not None and want.name != "torchcodec"
    return not want.own and (want.name in COMPANIONS or declares_its_torch)


def _member(job: Job, build: Build, torch: Version, want: Want) -> Addition:
    """torchvision, torchaudio or torchtext, which load only beside the build that they were made for."""
    version = _wanted_version(torch, want)
    # The index has only some of the pure-Python releases, and they are the same everywhere.
    if version and is_pure(want.name, version) and not job.wheels(want.name, version):
        return pinned(want.name, version)
    if build.source == "pypi":
        return _member_on_pypi(job, torch, want, version)
    try:
        return newest_on_index(job, build, torch, want)
    except Unfit:
        if version is None or not _pypi_stands_in(job, build, torch, want.name, version):
            raise
    return _member_on_pypi(job, torch, want, version)


def _pypi_stands_in(job: Job, build: Build, torch: Version, name: str, version: Version) -> bool:
    if not ((name in DEVICE_FREE and build.backend) or _is_like_pypis(job, build, torch)):
        return False
    if job.is_ahead_of_the_pages(name, version):
        return True
    # Of an older release, a wheel that no source has was never built.
    wheels = job.wheels(name, version)
    alike = [wheel for wheel in wheels if name in DEVICE_FREE or wheel.backend in (None, build.backend)]
    return not wheels or any(fits(wheel, job.worker) for wheel in alike)


def _member_on_pypi(job: Job, torch: Version, want: Want, version: Version | None) -> Addition:
    if version is None or version.is_prerelease or torch.is_prerelease:
        raise absent(want)
    takes = torch_for(want.name, version)
    if takes is None:
        # Only a release newer than all that we know of is taken on trust.
        if want.inexact or version <= max([*known_pairs(want.name), *job.versions(want.name)[:1]]):
            raise absent(want)
    elif needs_its_own_toolkit(want.name, version):
        built_for = job.pypi_backend(oldest_torch(takes))
        if built_for != job.pypi_backend(torch):
            raise Unfit("companion", f"PyPI's {want.name} {version} loads only beside a {built_for} build")
    return pinned(want.name, version).warned(*doubts(torch, want.name, version))


def _follower(job: Job, build: Build, torch: Version, want: Want) -> Addition:
    """xformers and the like, which never rule a build out."""
    # The index lags behind PyPI's torchdata, and has nothing to add to it.
    if want.name == "torchdata" and not want.pin:
        return Addition()
    warnings = [mismatch(torch, want)] if want.pin and not could_pair(torch, want) else []
    on_pypi = _follower_on_pypi(torch, want).warned(*warnings)
    if build.source == "pypi":
        return on_pypi
    try:
        if want.version is None:
            return newest_on_index(job, build, torch, want)
        return Addition((wheel_pick(wheel_for(job, build, torch, want.name, want.version)),), (*warnings,))
    except Unfit as unfit:
        # Without a GPU nothing is lost: their GPU code stays unused.
        if want.name in DEVICE_FREE or job.kind == "cpu" or _is_like_pypis(job, build, torch):
            return on_pypi
        warning = f"{unfit.reason}, so {want.name} comes from PyPI, whose GPU code is for another back end"
        return attrs.evolve(on_pypi.warned(warning), stranded=True)


def _follower_on_pypi(torch: Version, want: Want) -> Addition:
    version = _wanted_version(torch, want)
    if version is None:
        return Addition()
    # torchcodec's facts are by series, so they name no release to pin; and it declares no torch.
    if want.name == "torchcodec" and not want.pin:
        reason = f"other releases of {want.name} may not load with torch {torch}"
        return Addition(caps=(Cap(want.name, SpecifierSet(f"=={version.major}.{version.minor}.*"), reason),))
    return pinned(want.name, version)


def _wanted_version(torch: Version, want: Want) -> Version | None:
    """The pin, or else the newest release that is known to go with this torch."""
    return want.version or newest_partner(torch, want)


def _is_like_pypis(job: Job, build: Build, torch: Version) -> bool:
    return build.backend is not None and build.backend == job.pypi_backend(torch) and not build.flavour
