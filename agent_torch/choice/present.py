"""A torch that is not ours to choose: the user's own, or one that is installed already."""

from __future__ import annotations

from packaging.version import Version

from agent_torch.choice import xla
from agent_torch.choice.builds import Build
from agent_torch.choice.companions import Addition, companion_for
from agent_torch.choice.facts import nearest_release
from agent_torch.choice.hardware import check_hardware, check_kind, objection
from agent_torch.choice.job import Job
from agent_torch.choice.search import Loss, assemble, check_pairs, companions, complete
from agent_torch.choice.unfit import Unfit
from agent_torch.model.backend import CPU
from agent_torch.model.names import COMPANIONS
from agent_torch.model.plan import Choice, Pick
from agent_torch.model.request import Want
from agent_torch.model.wheel import Installed


def own_torch(job: Job) -> Choice:
    """It stays whatever we think of it, and so does each companion that we cannot match to it."""
    want = job.request.torch
    official = want.pin is not None and want.backend is not None and want.pin.local == str(want.backend)
    build = Build(version=want.version, backend=want.backend, source="own", wheel=want.wheel)
    version = want.version
    if version is None:
        return assemble(job, build, [_left_alone(each) for each in companions(job)])

    parts = []
    if official and job.kind != "cpu" and (reason := objection(version, want.backend, job.worker)):
        parts.append(Addition(warnings=(f"{want.asked} stays, as it is your own, but {reason}",)))
    for each in companions(job):
        try:
            parts.append(companion_for(job, build, version, each) if official else _left_alone(each))
        except Unfit:
            parts.append(_left_alone(each))
    try:
        xla.check_series(job, version)
        runtime = xla.runtime_for(job, build, version)
    except Unfit as unfit:
        runtime = Addition(warnings=(f"the XLA runtime is left as it is listed: {unfit.reason}",))
    return assemble(job, build, [*parts, runtime], xla.xla_device(job) if runtime.picks else None)


def installed_torch(job: Job, losses: list[Loss]) -> Choice | None:
    """The choice that keeps it, if it satisfies the request and runs here."""
    present = job.keep.get("torch")
    if present is None:
        return None
    version = Version(present.version.public)
    if not job.request.torch.allows(version):
        return None
    build = Build(version=version, backend=present.backend, source="installed")
    try:
        _check_installed(job, present, version)
        if _is_official(job, present):
            check_pairs(job, version)
            return complete(job, build, version)[0]
        return _around_vendor_build(job, build, version)
    except Unfit as unfit:
        losses.append(Loss(version, build.name, unfit.cause, unfit.reason))
        return None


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
    pypi = nearest_release(present.version).pypi_backend(job.worker.os, job.worker.arch)
    return present.backend == pypi


def _around_vendor_build(job: Job, build: Build, version: Version) -> Choice:
    """Published companions would not link against it, and pip would replace it to satisfy them."""
    parts = []
    for want in companions(job):
        beside = job.keep.get(want.name)
        if want.own or (beside and want.allows(Version(beside.version.public))):
            parts.append(companion_for(job, build, version, want))
        elif want.name in COMPANIONS and not _is_the_record(job):
            raise Unfit("companion", f"{want.asked} is not installed beside it")
        else:
            parts.append(_left_alone(want))
    xla.check_series(job, version)
    runtime = xla.runtime_for(job, build, version)
    return assemble(job, build, [*parts, runtime], xla.xla_device(job) if runtime.picks else None)


def _is_the_record(job: Job) -> bool:
    pin = job.request.torch.pin
    return (
        pin is not None and (pin.is_prerelease or pin.local is not None) and pin == job.keep["torch"].version
    )


def _left_alone(want: Want) -> Addition:
    return Addition((Pick(name=want.name, version=want.pin, source="own", wheel=want.wheel),))
