"""Wants that cannot be taken as they stand: another machine's own wheels, and versions that no index has."""

from __future__ import annotations

from typing import Iterator

import attrs
from packaging.version import Version

from agent_torch.choice.facts import base
from agent_torch.choice.job import Job
from agent_torch.choice.pairing import could_pair
from agent_torch.choice.tags import require_fit
from agent_torch.choice.unfit import Unfit
from agent_torch.model.backend import backend_named
from agent_torch.model.names import COMPANIONS, FAMILY, FOLLOWERS
from agent_torch.model.request import Want

_SETTLED = (*FAMILY, *FOLLOWERS, "torch-xla")


def settle(job: Job) -> tuple[Job, list[str]]:
    """The job with every want usable, and a warning for each that had to be read differently."""
    warnings = []
    for want in _wants(job):
        if want.own and (reason := _objection_to_own(job, want)):
            job = _with(job, attrs.evolve(want, own=False, wheel=None))
            warnings.append(f"{want.asked} is chosen again by its version: {reason}")
    if _is_intels_own(job):
        job = _with(job, attrs.evolve(job.request.torch, own=True))
    if job.request.torch.own or _is_installed(job, job.request.torch):
        return job, warnings

    torch = job.request.torch.pin
    nightly = attrs.evolve(job, nightly=True)
    if torch and torch.is_devrelease and not job.sources.local("torch").wheels(Version(torch.public)):
        job = nightly if nightly.wheels("torch", Version(torch.public)) else job
    for want in _wants(job):
        if want.pin and not want.own and not _is_published(job, want):
            release = _release_for(job, want, want.pin)
            job = _with(job, release)
            instead = f"release {release.pin}" if release.pin else "the release that goes with torch"
            warnings.append(f"no index has {want.asked}; using {instead}")
    return job.with_table(*_unlisted_pins(job)), warnings


def _unlisted_pins(job: Job) -> Iterator[str]:
    """The projects whose pin the page lacks. Where that is torch, it lacks the companions too."""
    for want in _wants(job):
        if want.pin and want.version and not want.own and want.name != "torch-xla":
            wheels = job.wheels(want.name, want.version)
            # Builds such as cpu.cxx11.abi have left the pages, but are still served.
            if not any(_is_ordinary(want.pin) or wheel.version == want.pin for wheel in wheels):
                yield from (*FAMILY, *FOLLOWERS) if want.name == "torch" else (want.name,)


def _is_ordinary(pin: Version) -> bool:
    return pin.local is None or pin.local == str(backend_named(pin.local))


def _wants(job: Job) -> list[Want]:
    """torch first: the others depend on how it is settled."""
    return [job.request.wants[name] for name in _SETTLED if name in job.request.wants]


def _with(job: Job, want: Want) -> Job:
    return attrs.evolve(job, request=job.request.replacing(want))


def _objection_to_own(job: Job, want: Want) -> str | None:
    wheel = want.wheel
    if wheel is None:
        return None
    try:
        require_fit(wheel.tags, job.worker)
    except Unfit as unfit:
        return "it " + unfit.reason.replace("no wheel for", "is not for", 1).replace("it needs", "needs", 1)
    named = backend_named(wheel.version.local or "")
    if named and named.kind not in ("cpu", job.kind):
        return f"it is built for {named}"
    # A nightly from the XLA bucket is kept only as one of a pair, for the kind of device that it is for.
    if wheel.origin == "bucket":
        pair = [job.request.wants.get(name) for name in ("torch", "torch-xla")]
        if not all(each and each.own for each in pair):
            return "it links only against the nightly of the same build"
        if job.kind != (wheel.backend.kind if wheel.backend else "cpu"):
            return "it is built for another kind of device"
    return None


def _is_intels_own(job: Job) -> bool:
    """Before torch had XPU builds, Intel's extension came with a torch from Intel's index."""
    pin = job.request.torch.pin
    extended = "intel-extension-for-pytorch" in job.request.projects
    return job.kind == "xpu" and extended and pin is not None and pin.local == "cxx11.abi"


def _is_installed(job: Job, want: Want) -> bool:
    """Whether the very build that was recorded is here, and is for this kind of worker."""
    present = job.keep.get(want.name)
    if (
        present is None
        or want.pin is None
        or want.pin not in (present.version, Version(present.version.public))
    ):
        return False
    return job.kind == "cpu" or present.backend is None or present.backend.kind == job.kind


def _is_published(job: Job, want: Want) -> bool:
    pin, version = want.pin, want.version
    if pin is None or version is None:
        return True
    ordinary = _is_ordinary(pin)
    if ordinary and not pin.is_prerelease:
        return True
    if want.name == "torch-xla":
        torch = job.request.torch.pin
        if not pin.is_prerelease:
            return pin.local in ("cxx11", "xrt") or bool(job.sources.local(want.name).wheels(version))
        if pin.is_devrelease and not job.nightly:
            return bool(job.sources.local(want.name).wheels(version))
        return bool(torch) and bool(job.sources.listing(want.name, False).wheels(version))
    wheels = job.with_table(want.name).wheels(want.name, version)
    return any(ordinary or wheel.version == pin for wheel in wheels)


def _release_for(job: Job, want: Want, pin: Version) -> Want:
    release = attrs.evolve(want, pin=base(pin) if pin.is_prerelease else want.version, inexact=True)
    torch = job.request.torch.version
    # Vendors pair snapshots whose releases do not go together, and a nightly torch takes no release at all.
    if torch and want.name in (*COMPANIONS, *FOLLOWERS) and pin.is_prerelease:
        return release if could_pair(torch, release) and not job.nightly else release.relaxed()
    return release
