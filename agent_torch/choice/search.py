"""The search for one torch build that runs and has all its companions."""

from __future__ import annotations

from typing import Iterator, Sequence

import attrs
from packaging.version import Version

from agent_torch.choice import xla
from agent_torch.choice.addition import Addition
from agent_torch.choice.builds import (
    Build,
    builds_of,
    examine,
    examine_on_pypi,
    is_recorded,
    pypi_build,
    ranked,
    why_it_lost,
)
from agent_torch.choice.companions import companion_for, holds_torch
from agent_torch.choice.facts import caps, nearest_release
from agent_torch.choice.job import Job
from agent_torch.choice.pairing import could_pair, mismatch
from agent_torch.choice.triton import pypi_triton, triton_for
from agent_torch.choice.unfit import Unfit
from agent_torch.compat.hardware import lacks_xccl
from agent_torch.model.names import XLA_RUNTIME
from agent_torch.model.plan import Choice, Pick, Rejection


@attrs.frozen
class Loss:
    """A build that lost; with an empty ``build``, all those of the release."""

    version: Version
    build: str
    cause: str
    reason: str

    @classmethod
    def of(cls, version: Version, build: Build | None, unfit: Unfit) -> Loss:
        return cls(version, build.name if build else "", unfit.cause, unfit.reason)

    @property
    def rejection(self) -> Rejection:
        return Rejection(f"torch {self.version} {self.build}".rstrip(), self.cause, self.reason)


def allowed_versions(job: Job) -> Iterator[Version]:
    """Those that the operator built first, then the newest first."""
    want = job.request.torch
    own = job.sources.local("torch").versions
    prereleases = want.pin is not None or job.nightly
    yield from (version for version in own if version.is_prerelease and want.allows(version))
    for version in job.versions("torch"):
        if want.allows(version) and (not version.is_prerelease or (prereleases and version not in own)):
            yield version


def search(job: Job, losses: list[Loss], *, lenient: bool = False) -> Choice | None:
    """The best choice among the index's wheels. ``lenient`` admits builds that probably do not run."""
    choices = (best_of(job, version, losses, lenient=lenient) for version in allowed_versions(job))
    return next(filter(None, choices), None)


def best_of(
    job: Job, version: Version, losses: list[Loss], *, lenient: bool = False, native: bool = False
) -> Choice | None:
    """``native`` leaves out builds whose kernels the driver would have to compile."""
    try:
        check_pairs(job, version)
    except Unfit as unfit:
        losses.append(Loss.of(version, None, unfit))
        return None
    running = []
    for build, wheels in builds_of(job, version).items():
        try:
            running.append(examine(job, build, wheels, lenient=lenient))
        except Unfit as unfit:
            losses.append(Loss.of(version, build, unfit))
    running = [build for build in running if not (native and build.fit.compiles)]
    return _best_complete(job, version, ranked(job, running), losses)


def on_pypi(job: Job, version: Version, losses: list[Loss]) -> Choice | None:
    build = pypi_build(job, version)
    try:
        check_pairs(job, version)
        return complete(job, examine_on_pypi(job, build, version), version)[0]
    except Unfit as unfit:
        losses.append(Loss.of(version, build, unfit))
        return None


def check_pairs(job: Job, version: Version) -> None:
    """Rule a release out by the facts alone, before any of its wheels is read."""
    for want in job.companions:
        if holds_torch(job, want) and not could_pair(version, want):
            raise Unfit("companion", mismatch(version, want))
    xla.check_series(job, version)


def complete(job: Job, build: Build, version: Version) -> tuple[Choice, bool]:
    """The choice that has this torch, and whether a companion could not follow it. Raises Unfit."""
    if build.source == "wheel" and build.wheel and not job.exists(build.wheel):
        raise Unfit("missing", "the index does not have it")
    parts = [companion_for(job, build, version, want) for want in job.companions]
    parts += [xla.runtime_for(job, build, version), triton_for(job, build, version)]
    return assemble(job, build, parts), any(part.stranded for part in parts)


def assemble(job: Job, build: Build, parts: Sequence[Addition]) -> Choice:
    want, version = job.request.torch, build.version
    installed = job.keep["torch"].version if build.source == "installed" else None
    torch = Pick(
        name="torch",
        version=installed or (build.wheel.version if build.wheel else version),
        source=build.source,
        wheel=build.wheel,
        added=not want.listed,
    )
    picks = (torch, *(pick for part in parts for pick in part.picks))
    # The facts describe published builds only.
    ours = version if build.source in ("wheel", "pypi") else None
    release = want.version or version
    warnings = [f"torch {version} {build.name}: {build.fit.assumption}"] if build.fit.assumption else []
    return Choice(
        picks=picks,
        backend=build.backend,
        xla_device=xla.xla_device(job) if any(pick.name in XLA_RUNTIME for pick in picks) else None,
        recorded=job.request.recorded or (nearest_release(release).pypi_backend() if release else None),
        as_pinned=want.version is not None and want.version == version and not want.inexact,
        triton=pypi_triton(build, ours) if ours else None,
        caps=(*(caps(ours, job.worker.os) if ours else ()), *(cap for part in parts for cap in part.caps)),
        warnings=(*warnings, *(warning for part in parts for warning in part.warnings)),
        notes=tuple(_notes(job, build, ours)) if ours else (),
    )


def _notes(job: Job, build: Build, version: Version) -> Iterator[str]:
    if build.backend and build.backend.kind == "xpu" and lacks_xccl(version, job.worker):
        yield f"torch {version} lacks XCCL, the collectives for several Intel GPUs, which came with 2.8"
    if build.fit.compiles:
        yield f"torch {version} predates this GPU: the driver compiles its kernels, which can take minutes"


def _best_complete(job: Job, version: Version, builds: Sequence[Build], losses: list[Loss]) -> Choice | None:
    """The first that its followers can follow; else the first. The record outranks them: it ran as it is."""
    completed: dict[Build, Choice] = {}
    failed = set()
    winner = None
    for build in builds:
        try:
            completed[build], stranded = complete(job, build, version)
        except Unfit as unfit:
            losses.append(Loss.of(version, build, unfit))
            failed.add(build)
            continue
        if not stranded or is_recorded(job, build):
            winner = build
            break
    winner = winner or next(iter(completed), None)
    if winner is None:
        return None
    for build in builds:
        if build is not winner and build not in failed:
            reason = (
                why_it_lost(job, build, winner) or f"more of the other packages have {winner.name} builds"
            )
            losses.append(Loss(version, build.name, "preference", reason))
    return completed[winner]
