"""A torch that is not ours to choose: the user's own, or one that is installed already."""

from __future__ import annotations

from packaging.version import Version

from agent_torch.choice import xla
from agent_torch.choice.addition import Addition, left_alone, pinned
from agent_torch.choice.builds import Build
from agent_torch.choice.companions import companion_for
from agent_torch.choice.job import Job
from agent_torch.choice.pairing import newest_partner
from agent_torch.choice.search import Loss, assemble, check_pairs, complete
from agent_torch.choice.unfit import Unfit
from agent_torch.compat.hardware import check_hardware, check_kind, objection
from agent_torch.model.backend import CPU
from agent_torch.model.names import COMPANIONS
from agent_torch.model.plan import Choice
from agent_torch.model.request import Want
from agent_torch.model.wheel import Installed


def own_torch(job: Job) -> Choice:
    """It stays whatever we think of it, and so does each companion that we cannot match to it."""
    want = job.request.torch
    version = want.version
    build = Build(version=version, backend=want.backend, source="own", wheel=want.wheel)
    if version is None:
        return assemble(job, build, [left_alone(each) for each in job.companions])

    if want.pin and want.backend and want.pin.local == str(want.backend):
        # A copy of a published build, so the facts and the index's companions hold for it.
        parts = [_matched(job, build, version, each) for each in job.companions]
        if job.kind != "cpu" and (reason := objection(version, want.backend, job.worker)):
            parts.insert(0, Addition().warned(f"{want.asked} stays, as it is your own, but {reason}"))
    else:
        parts = [_held_to_its_release(version, each) for each in job.companions]
    try:
        xla.check_series(job, version)
        parts.append(xla.runtime_for(job, build, version))
    except Unfit as unfit:
        parts.append(Addition().warned(f"the XLA runtime is left as it is listed: {unfit.reason}"))
    return assemble(job, build, parts)


def installed_torch(job: Job, losses: list[Loss]) -> Choice | None:
    """The choice that keeps it, if it satisfies the request and runs here."""
    present = job.installed(job.request.torch)
    if present is None:
        return None
    version = Version(present.version.public)
    build = Build(version=version, backend=present.backend, source="installed")
    try:
        _check_installed(job, present, version)
        if _is_official(job, present):
            check_pairs(job, version)
            return complete(job, build, version)[0]
        return _around_vendor_build(job, build, version)
    except Unfit as unfit:
        losses.append(Loss.of(version, build, unfit))
        return None


def _matched(job: Job, build: Build, torch: Version, want: Want) -> Addition:
    try:
        return companion_for(job, build, torch, want)
    except Unfit:
        return left_alone(want)


def _held_to_its_release(torch: Version, want: Want) -> Addition:
    """Left open, torchaudio would become 2.11.0, which declares no torch and loads beside no older one."""
    is_open = want.name in COMPANIONS and not (want.own or want.pin or torch.is_prerelease)
    version = newest_partner(torch, want) if is_open else None
    return pinned(want.name, version) if version else left_alone(want)


def _check_installed(job: Job, present: Installed, version: Version) -> None:
    backend, forced = present.backend or CPU, job.settings.backend
    if job.kind == "cpu":
        return
    if forced and backend != forced:
        raise Unfit("setting", f"the back end is set to {forced}")
    check_kind(backend, job.kind)
    if not forced and _is_official(job, present):
        check_hardware(version, backend, job.worker)


def _is_official(job: Job, present: Installed) -> bool:
    """A vendor's build has kernels of its own, of which the facts say nothing."""
    if present.version.is_prerelease:
        return False
    if present.version.local:
        return present.version.local == str(present.backend)
    return present.backend == job.pypi_backend(present.version)


def _around_vendor_build(job: Job, build: Build, version: Version) -> Choice:
    """Published companions would not link against it, and pip would replace it to satisfy them."""
    parts = []
    for want in job.companions:
        if want.own or job.installed(want):
            parts.append(companion_for(job, build, version, want))
        elif want.name in COMPANIONS and not _is_the_record(job):
            raise Unfit("companion", f"{want.asked} is not installed beside it")
        else:
            parts.append(left_alone(want))
    xla.check_series(job, version)
    return assemble(job, build, [*parts, xla.runtime_for(job, build, version)])


def _is_the_record(job: Job) -> bool:
    """Whether the pin can only mean the installed build."""
    pin = job.request.torch.pin
    return pin == job.keep["torch"].version and (pin.is_prerelease or pin.local is not None)
