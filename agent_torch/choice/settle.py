"""Wants that cannot be taken as they stand: another machine's own wheels, and versions that no index has."""

from __future__ import annotations

from typing import Iterator

import attrs
from packaging.version import Version

from agent_torch.choice.facts import base
from agent_torch.choice.job import Job
from agent_torch.choice.pairing import could_pair, is_pure, torch_for
from agent_torch.choice.unfit import Unfit
from agent_torch.choice.xla_wheels import NEW_ABI_SUFFIX
from agent_torch.compat.tags import require_fit
from agent_torch.model.backend import backend_named
from agent_torch.model.names import FAMILY, FOLLOWERS
from agent_torch.model.request import Want
from agent_torch.model.wheel import Wheel

_ON_THE_INDEX = (*FAMILY, *FOLLOWERS)


def settle(job: Job) -> tuple[Job, list[str]]:
    """The job with every want usable, and a warning for each that had to be read differently."""
    warnings = []
    for want in _wants(job):
        if want.own and want.wheel and (reason := _objection_to(job, want.wheel)):
            job = job.wanting(attrs.evolve(want, own=False, wheel=None))
            warnings.append(f"{want.asked} is chosen again by its version: {reason}")
        elif _is_vendors(job, want):
            job = job.wanting(attrs.evolve(want, own=True))
    if job.request.torch.own or _is_installed(job):
        return job, warnings

    job = _on_its_channel(job)
    for want in _wants(job):
        if want.pin and not want.own and not _is_published(job, want.name, want.pin):
            release = _release_for(job, want, want.pin)
            job = job.wanting(release)
            instead = f"release {release.pin}" if release.pin else "the release that goes with torch"
            warnings.append(f"no index has {want.asked}; using {instead}")
    return job.with_table(*_missing_from_pages(job)), warnings


def _wants(job: Job) -> list[Want]:
    """torch first: the others depend on how it is settled."""
    return [job.request.wants[name] for name in (*_ON_THE_INDEX, "torch-xla") if name in job.request.wants]


def _objection_to(job: Job, wheel: Wheel) -> str | None:
    """Why a wheel of the user's own cannot stay."""
    try:
        require_fit(wheel.tags, job.worker)
    except Unfit as unfit:
        return f"its tags do not fit ({unfit.reason})"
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


def _is_vendors(job: Job, want: Want) -> bool:
    """Whether the pin means a build on a vendor's own index, which the rest of the file leads to."""
    projects = job.request.projects
    if want.pin is None:
        return False
    if want.name == "torch-xla":
        return "torch-neuronx" in projects or "libneuronxla" in projects
    # Before torch had XPU builds, Intel's extension came with a torch of its own.
    intels = want.pin.local == "cxx11.abi" and "intel-extension-for-pytorch" in projects
    return want.name == "torch" and job.kind == "xpu" and intels


def _is_installed(job: Job) -> bool:
    """Whether the very torch that was recorded is here, and is for this kind of worker."""
    present, pin = job.keep.get("torch"), job.request.torch.pin
    if present is None or pin not in (present.version, Version(present.version.public)):
        return False
    return job.kind == "cpu" or present.backend is None or present.backend.kind == job.kind


def _on_its_channel(job: Job) -> Job:
    """A pinned nightly that is still listed takes the whole family to the nightly channel."""
    version = job.request.torch.version
    if not (version and version.is_devrelease) or job.sources.local("torch").wheels(version):
        return job
    nightly = attrs.evolve(job, nightly=True)
    return nightly if nightly.wheels("torch", version) else job


def _is_published(job: Job, name: str, pin: Version) -> bool:
    """A plain release counts as published, so that a mistyped one is refused rather than replaced."""
    # conda numbers its builds of the family as post-releases, such as 2.5.1.post303.
    rebuilt = pin.is_postrelease and name in FAMILY and not is_pure(name, pin)
    if _has_usual_suffix(pin) and not pin.is_prerelease and not rebuilt:
        return True
    if name == "torch-xla":
        return _is_published_xla(job, pin)
    return _is_listed(job.with_table(name), name, pin)


def _is_published_xla(job: Job, pin: Version) -> bool:
    version = Version(pin.public)
    if job.sources.local("torch-xla").wheels(version):
        return True
    if not pin.is_prerelease:
        return pin.local == NEW_ABI_SUFFIX
    # A nightly links only against a nightly torch, and a release candidate tells no torch by itself.
    has_its_torch = job.nightly if pin.is_devrelease else job.request.torch.pin is not None
    return has_its_torch and bool(job.sources.listing("torch-xla", False).wheels(version))


def _release_for(job: Job, want: Want, pin: Version) -> Want:
    keeps_its_post = want.name in FOLLOWERS and not pin.is_prerelease
    release = attrs.evolve(want, pin=want.version if keeps_its_post else base(pin), inexact=True)
    torch = job.request.torch.version
    # xformers numbers a snapshot like the release to come, which may have been withdrawn or never made.
    if want.name == "xformers" and release.version and torch_for(want.name, release.version) is None:
        return release.relaxed()
    if not (torch and pin.is_prerelease) or want.name in ("torch", "torch-xla"):
        return release
    # Vendors pair snapshots whose releases do not go together, and a nightly torch takes no release at all.
    return release if could_pair(torch, release) and not job.nightly else release.relaxed()


def _missing_from_pages(job: Job) -> Iterator[str]:
    """The projects whose pin the page lacks. Where that is torch, it lacks the companions too."""
    for want in _wants(job):
        if want.own or want.pin is None:
            continue
        if want.name == "torch-xla":
            # It needs torch's cpu.cxx11.abi build, which has left the pages but is still served.
            yield from ["torch"] if want.pin.local == NEW_ABI_SUFFIX else []
        elif not _is_listed(job, want.name, want.pin):
            yield from _ON_THE_INDEX if want.name == "torch" else [want.name]


def _is_listed(job: Job, name: str, pin: Version) -> bool:
    """Any build of the release will do, unless the pin names a special one."""
    wheels = job.wheels(name, Version(pin.public))
    return any(_has_usual_suffix(pin) or wheel.version == pin for wheel in wheels)


def _has_usual_suffix(pin: Version) -> bool:
    """None, or just a back end."""
    return pin.local is None or pin.local == str(backend_named(pin.local))
