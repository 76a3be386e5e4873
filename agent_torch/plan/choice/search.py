"""The search for one torch that runs and that every project can follow: published, own or installed."""

from __future__ import annotations

from typing import Iterator, Sequence

import attrs
from packaging.version import Version

from agent_torch.compat.hardware import check_hardware, check_kind, why_unfit
from agent_torch.facts.releases import FIRST, caps_for, flaws_of, nearest_release
from agent_torch.facts.stack import COMPANIONS, XLA
from agent_torch.model.choice import Build, Candidate, Cause, Choice, Penalty, Rejection, Source, Unfit
from agent_torch.model.contents import Contents
from agent_torch.model.findings import Code, Finding, enumerated
from agent_torch.model.versions import CPU, dotted, public_version, series
from agent_torch.model.wheel import Installed
from agent_torch.model.worker import Worker
from agent_torch.plan.choice.builds import (
    allowed_versions,
    examine_on_pypi,
    pypi_build,
    running_builds,
    why_it_lost,
)
from agent_torch.projects import involved
from agent_torch.projects.protocol import Part
from agent_torch.projects.query import Query


def search(query: Query, rejected: list[Rejection], *, lenient: bool = False) -> Choice | None:
    """Find the best choice among the index's wheels. ``lenient`` admits builds that probably do not run.

    The first release wins that costs no other package anything; failing that, the one that costs least.
    """
    running: dict[Version, Choice] = {}
    passed_over: list[Rejection] = []
    outdated: list[Choice] = []
    for version in allowed_versions(query):
        choice = best_of(query, version, passed_over if running else rejected, lenient=lenient)
        if choice is None:
            continue
        # No package is worth a release that the driver has to compile for this GPU.
        if running and choice.fit.compiles:
            continue
        # Nor is the record's day worth one that predates the GPU.
        if query.settings.day and choice.fit.is_outdated:
            outdated.append(choice)
            continue
        running[version] = choice
        if not choice.penalty:
            break
        passed_over.append(_passed_over(choice, version))
    if not running:
        return outdated[0] if outdated else None
    best = min(running, key=lambda version: running[version].penalty)
    if best != next(iter(running)):
        # The newer releases explain the choice, as do the other builds of its own.
        for loser in passed_over:
            if loser.version > best or (loser.version == best and loser.build):
                rejected.append(loser)
    return running[best]


def best_of(
    query: Query, version: Version, rejected: list[Rejection], *, lenient: bool = False, native: bool = False
) -> Choice | None:
    """Find the best choice of one release. ``native`` leaves out builds that run only by their PTX."""
    try:
        check_release(query, version)
    except Unfit as unfit:
        rejected.append(Rejection(version, None, unfit.cause, unfit.reason))
        return None
    builds = running_builds(query, version, rejected, lenient=lenient)
    if native:
        builds = [build for build in builds if not build.fit.compiles]
    return _best_complete(query, builds, rejected)


def on_pypi(query: Query, version: Version, rejected: list[Rejection]) -> Choice | None:
    """Take PyPI's own build of a release, if it runs."""
    build = pypi_build(query, version)
    # PyPI's wheel is the index's of that back end, whose kernels may have been read.
    twin = Build(version=version, backend=build.backend)
    if twin in [rejection.build for rejection in rejected if rejection.cause is Cause.KERNELS]:
        return None
    try:
        check_release(query, version)
        build = examine_on_pypi(query, build)
        return _assembled(query, build, _parts_for(query, build))
    except Unfit as unfit:
        rejected.append(Rejection.of(build, unfit))
        return None


def own_torch(query: Query) -> Choice:
    """Keep the user's own torch whatever we think of it, and each companion that we cannot match to it."""
    torch = query.request.torch
    if torch.pin is None:
        companions = [requirement for requirement in query.beside_torch if requirement.name in COMPANIONS]
        return Choice(candidates=tuple(map(Candidate.own, [torch, *companions])))
    # The facts and the index's companions hold for a copy of a published build.
    is_copy = torch.backend is not None and torch.suffix == str(torch.backend)
    build = Build(
        version=public_version(torch.pin),
        backend=torch.backend,
        source=Source.OWN,
        foreign=not is_copy,
        wheel=torch.wheel,
    )
    choice = _assembled(query, build, _parts_for(query, build))
    if reason := _why_own_is_unfit(query, build):
        message = f"{torch.asked} stays, as it is your own, but {reason}"
        return choice.with_findings(Code.IDLE_ACCELERATOR.warning(message))
    return choice


def installed_torch(query: Query, rejected: list[Rejection]) -> Choice | None:
    """Keep the installed torch, if it satisfies the request and runs here."""
    present = query.installed(query.request.torch)
    if present is None:
        return None
    version, foreign = public_version(present.version), not _is_official(query, present)
    build = Build(version=version, backend=present.backend, source=Source.INSTALLED, foreign=foreign)
    try:
        _check_installed(query, build)
        if not foreign:
            check_release(query, version)
        return _assembled(query, build, _parts_for(query, build))
    except Unfit as unfit:
        rejected.append(Rejection.of(build, unfit))
        return None


def check_release(query: Query, version: Version) -> None:
    """Rule a release out by the facts alone, before any of its wheels is read. Raises Unfit."""
    for project in involved(query):
        project.check_release(query, version)


def _passed_over(choice: Choice, version: Version) -> Rejection:
    """Say why a release that runs has lost to an older one."""
    names = enumerated(choice.lacking)
    if XLA.name in choice.lacking:
        return Rejection(version, None, Cause.XLA, "it would leave the TPU idle")
    if choice.penalty is Penalty.IDLE:
        return Rejection(version, None, Cause.COMPANION, f"{names} could not use the GPU beside it")
    return Rejection(version, None, Cause.COMPANION, f"{names} would need another wheel, or a source build")


def _best_complete(query: Query, builds: Sequence[Build], rejected: list[Rejection]) -> Choice | None:
    """Take the first of the builds that cost the other packages least."""
    completed: dict[Build, list[Part]] = {}
    losers = list(builds)
    for build in builds:
        try:
            completed[build] = _parts_for(query, build)
        except Unfit as unfit:
            rejected.append(Rejection.of(build, unfit))
            losers.remove(build)
            continue
        if not any(part.fell_back for part in completed[build]):
            break
    if not completed:
        return None
    winner = min(completed, key=lambda build: _cost(*completed[build]))
    losers.remove(winner)
    for build in losers:
        reason = why_it_lost(query, build, winner)
        if reason is None:
            rows = zip(involved(query), completed.get(build, ()), completed[winner])
            names = [project.name for project, lost, won in rows if _cost(lost) > _cost(won)]
            reason = f"{winner.name} suits {enumerated(names) if names else 'the other packages'} better"
        rejected.append(Rejection(build.version, build, Cause.PREFERENCE, reason))
    return _assembled(query, winner, completed[winner])


def _cost(*parts: Part) -> tuple[int, int]:
    """Give the worst penalty among the projects that fell back, and their number."""
    penalties = [part.penalty for part in parts if part.fell_back]
    return max(penalties, default=Penalty.NONE), len(penalties)


def _parts_for(query: Query, build: Build) -> list[Part]:
    """Ask each project what it adds to this torch. Raises Unfit."""
    listed = build.wheel if build.source is Source.WHEEL else None
    if listed and not query.exists(listed):
        raise Unfit(Cause.MISSING, f"{query.lister} lacks {listed.filename}")
    return [project.select(query, build) for project in involved(query)]


def _assembled(query: Query, build: Build, parts: Sequence[Part]) -> Choice:
    """Join a torch and the projects' parts to one choice."""
    request, torch = query.request, query.request.torch
    everything = [_torchs_part(query, build), *parts]
    return Choice(
        candidates=tuple(
            attrs.evolve(candidate, added=candidate.name not in request.projects)
            for part in everything
            for candidate in part.candidates
        ),
        caps=tuple(cap for part in everything for cap in part.caps),
        findings=tuple(finding for part in everything for finding in part.findings),
        spares=tuple(spare for part in parts for spare in part.spares),
        penalty=max(part.penalty for part in everything),
        lacking=tuple(project.name for project, part in zip(involved(query), parts) if part.penalty),
        displaced=frozenset(name for part in parts for name in part.displaced),
        build=build,
        xla_device=next((part.xla_device for part in parts if part.xla_device), None),
        recorded=request.recorded or nearest_release(torch.version or build.version).pypi_backend(),
        as_pinned=torch.version == build.version and not torch.inexact,
    )


def _torchs_part(query: Query, build: Build) -> Part:
    if build.source is Source.INSTALLED:
        candidate = Candidate.installed(query.keep["torch"])
    else:
        version = build.wheel.version if build.wheel else build.version
        candidate = Candidate(name="torch", version=version, source=build.source, wheel=build.wheel)
    caps = caps_for(build.version, query.worker.os) if build.source.is_published else ()
    return Part((candidate,), tuple(_findings(build, query.worker)), caps)


def _findings(build: Build, worker: Worker) -> Iterator[Finding]:
    torch = f"torch {build.version}"
    if build.fit.assumption:
        yield Code.ASSUMED_SUPPORT.warning(f"{torch} {build.name}: {build.fit.assumption}")
    if build.fit.predates:
        yield Code.LIMITED_SUPPORT.warning(f"{torch} {build.name}: {build.fit.predates}")
    if build.source.is_published:
        for flaw in flaws_of(build.version, build.backend, worker):
            report = Code.LIMITED_SUPPORT.warning if flaw.is_certain else Code.LIMITED_SUPPORT.note
            yield report(f"{torch} {build.name} {flaw.effect}")
        if (build.kind, worker.os) == ("xpu", "linux") and series(build.version) < FIRST.xccl:
            lack = f"lacks XCCL, the collectives for several Intel GPUs, which came with {dotted(FIRST.xccl)}"
            yield Code.LIMITED_SUPPORT.note(f"{torch} {lack}")
    if build.fit.compiles:
        delay = "the driver compiles its kernels, which can take minutes"
        yield Code.LIMITED_SUPPORT.note(f"{torch} predates this GPU: {delay}")


def _why_own_is_unfit(query: Query, build: Build) -> str | None:
    """Say why the user's torch will leave the GPU idle, if its name or its files tell."""
    if query.kind == "cpu":
        return None
    wheel = build.wheel
    if not build.foreign:
        contents = query.inspector.contents(wheel) if wheel and wheel.is_local else Contents()
        return why_unfit(build.version, build.backend, query.worker, contents.kernels_for(build.backend))
    backend, kernels, *_ = query.inspector.contents(wheel) if wheel else Contents()
    if backend is None:
        return None
    # The facts know only the published builds' kernels.
    if backend.kind == query.kind and not kernels:
        return None
    return why_unfit(build.version, backend, query.worker, kernels)


def _check_installed(query: Query, build: Build) -> None:
    """Raise Unfit if the installed torch would leave the GPU idle."""
    backend, worker = build.backend or CPU, query.worker
    if query.kind == "cpu":
        return
    if query.forced:
        if backend != query.forced:
            raise Unfit(Cause.SETTING, f"the back end is set to {query.forced}")
        return
    check_kind(backend, query.kind)
    # The facts say nothing of a vendor's build.
    if not build.foreign and not check_hardware(build.version, backend, worker).guessed:
        return
    if build.foreign and backend.kind == "cuda":
        # A vendor's image may bring a newer libcuda than the one that was asked.
        worker = attrs.evolve(worker, driver_cuda=dotted(backend.toolkit))
    if kernels := query.inspector.kernels(query.keep["torch"]):
        check_hardware(build.version, backend, worker, kernels, foreign=build.foreign)


def _is_official(query: Query, present: Installed) -> bool:
    if present.version.is_prerelease:
        return False
    if present.version.local:
        return present.version.local == str(present.backend)
    return present.backend == query.pypi_backend(present.version)
