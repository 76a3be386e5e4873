"""The search for one torch that runs and that every project can follow: published, own or installed."""

from __future__ import annotations

from typing import Iterator, Mapping, Sequence

import attrs
from packaging.version import Version

from agent_torch.choice.builds import examine_on_pypi, pypi_build, running_builds, why_it_lost
from agent_torch.compat.hardware import check_hardware, check_kind, why_unfit
from agent_torch.facts.releases import FIRST, caps_for, flaws_of, nearest_release
from agent_torch.facts.stack import COMPANIONS, XLA
from agent_torch.model.choice import Build, Candidate, Cause, Choice, Penalty, Rejection, Source, Unfit
from agent_torch.model.contents import Contents
from agent_torch.model.findings import Code, Finding, enumerated
from agent_torch.model.versions import CPU, Backend, dotted, public_version, series
from agent_torch.model.wheel import Installed
from agent_torch.model.worker import Worker
from agent_torch.projects import involved
from agent_torch.projects.base import Part, Query


def search(query: Query, rejected: list[Rejection], *, lenient: bool = False) -> Choice | None:
    """Find the best choice among the index's wheels. ``lenient`` admits builds that probably do not run."""
    lacking: list[Choice] = []
    passed_over: list[Rejection] = []
    outdated = None
    for version in _allowed_versions(query):
        choice = best_of(query, version, passed_over if lacking else rejected, lenient=lenient)
        # No package is worth a release that the driver has to compile for this GPU.
        if choice is None or (lacking and choice.build and choice.build.fit.compiles):
            continue
        # Nor is the record's day worth one that predates the GPU.
        if query.settings.day and _predates_the_gpu(choice):
            outdated = outdated or choice
            continue
        lacking.append(choice)
        if not choice.penalty:
            break
        passed_over.append(_passed_over(choice, version))
    best = min(lacking, key=lambda choice: choice.penalty, default=outdated)
    if lacking and best and best.build and best is not lacking[0]:
        chosen = best.build.version
        rejected += [
            each for each in passed_over if each.version > chosen or (each.version == chosen and each.build)
        ]
    return best


def _predates_the_gpu(choice: Choice) -> bool:
    return choice.build is not None and bool(choice.build.fit.compiles or choice.build.fit.predates)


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
    return _best_complete(query, [each for each in builds if not (native and each.fit.compiles)], rejected)


def on_pypi(query: Query, version: Version, rejected: list[Rejection]) -> Choice | None:
    build = pypi_build(query, version)
    # PyPI's wheel is the index's of that back end, whose kernels may have been read.
    twin = Build(version=version, backend=build.backend)
    if any(each.build == twin and each.cause is Cause.KERNELS for each in rejected):
        return None
    try:
        check_release(query, version)
        build = examine_on_pypi(query, build)
        return assemble(query, build, parts_for(query, build))
    except Unfit as unfit:
        rejected.append(Rejection.of(build, unfit))
        return None


def check_release(query: Query, version: Version) -> None:
    """Rule a release out by the facts alone, before any of its wheels is read."""
    for project in involved(query):
        project.check_release(query, version)


def parts_for(query: Query, build: Build) -> list[Part]:
    """What each project adds to this torch. Raises Unfit."""
    if build.source is Source.WHEEL and build.wheel and not query.exists(build.wheel):
        raise Unfit(Cause.MISSING, f"{query.source} lacks {build.wheel.filename}")
    return [project.select(query, build) for project in involved(query)]


def assemble(query: Query, build: Build, parts: Sequence[Part]) -> Choice:
    request, requirement = query.request, query.request.torch
    version = build.wheel.version if build.wheel else build.version
    candidates = [Candidate(name="torch", version=version, source=build.source, wheel=build.wheel)]
    if build.source is Source.INSTALLED:
        candidates = list(Part.kept(query.keep["torch"]).candidates)
    caps = list(caps_for(build.version, query.worker.os)) if build.source.is_published else []
    findings = list(_findings(build, query.worker))
    for part in parts:
        candidates += part.candidates
        caps += part.caps
        findings += part.findings
    return Choice(
        candidates=tuple(
            attrs.evolve(candidate, added=candidate.name not in request.projects) for candidate in candidates
        ),
        spares=tuple(spare for part in parts for spare in part.spares),
        penalty=max((part.penalty for part in parts), default=Penalty.NONE),
        lacking=tuple(project.name for project, part in zip(involved(query), parts) if part.penalty),
        displaced=frozenset(name for part in parts for name in part.displaced),
        build=build,
        xla_device=next((part.xla_device for part in parts if part.xla_device), None),
        recorded=request.recorded or nearest_release(requirement.version or build.version).pypi_backend(),
        as_pinned=requirement.version == build.version and not requirement.inexact,
        caps=tuple(caps),
        findings=tuple(findings),
    )


def _allowed_versions(query: Query) -> Iterator[Version]:
    """The wanted releases: those that the operator built first, then the newest of the record's day."""
    requirement = query.request.torch
    own = query.finder.local("torch").versions
    takes_prereleases = requirement.pin is not None or query.nightly
    yield from (version for version in own if version.is_prerelease and requirement.allows(version))
    allowed = filter(requirement.allows, query.versions("torch"))
    for version in allowed if query.nightly else query.by_preference(allowed):
        if not version.is_prerelease or (takes_prereleases and version not in own):
            yield version


def _findings(build: Build, worker: Worker) -> Iterator[Finding]:
    torch = f"torch {build.version}"
    if build.fit.assumption:
        yield Code.ASSUMED_SUPPORT.warning(f"{torch} {build.name}: {build.fit.assumption}")
    if build.fit.predates:
        yield Code.LIMITED_SUPPORT.warning(f"{torch} {build.name}: {build.fit.predates}")
    for flaw in flaws_of(build.version, build.backend, worker) if build.source.is_published else ():
        report = Code.LIMITED_SUPPORT.warning if flaw.is_certain else Code.LIMITED_SUPPORT.note
        yield report(f"{torch} {build.name} {flaw.effect}")
    is_xpu = build.source.is_published and build.backend == Backend("xpu")
    if is_xpu and worker.os == "linux" and series(build.version) < FIRST.xccl:
        lack = f"lacks XCCL, the collectives for several Intel GPUs, which came with {dotted(FIRST.xccl)}"
        yield Code.LIMITED_SUPPORT.note(f"{torch} {lack}")
    if build.fit.compiles:
        delay = "the driver compiles its kernels, which can take minutes"
        yield Code.LIMITED_SUPPORT.note(f"{torch} predates this GPU: {delay}")


def _best_complete(query: Query, builds: Sequence[Build], rejected: list[Rejection]) -> Choice | None:
    """Take the first of the builds that cost the other packages least."""
    completed: dict[Build, list[Part]] = {}
    failed = set()
    for build in builds:
        try:
            completed[build] = parts_for(query, build)
        except Unfit as unfit:
            rejected.append(Rejection.of(build, unfit))
            failed.add(build)
            continue
        if not any(part.fell_back for part in completed[build]):
            break
    winner = min(completed, key=lambda build: _cost(completed[build]), default=None)
    if winner is None:
        return None
    for build in builds:
        if build is not winner and build not in failed:
            reason = why_it_lost(query, build, winner) or _better_served(query, completed, build, winner)
            rejected.append(Rejection(build.version, build, Cause.PREFERENCE, reason))
    return assemble(query, winner, completed[winner])


def _cost(parts: Sequence[Part]) -> tuple[int, int]:
    fallen = [part.penalty for part in parts if part.fell_back]
    return max(fallen, default=Penalty.NONE), len(fallen)


def _better_served(
    query: Query, completed: Mapping[Build, Sequence[Part]], loser: Build, winner: Build
) -> str:
    rows = zip(involved(query), completed.get(loser, ()), completed[winner])
    names = [project.name for project, lost, won in rows if _cost([lost]) > _cost([won])]
    return f"{winner.name} suits {enumerated(names or ['the other packages'])} better"


def _passed_over(choice: Choice, version: Version) -> Rejection:
    """Why a release that runs has lost to an older one."""
    names = enumerated(choice.lacking)
    if XLA.name in choice.lacking:
        return Rejection(version, None, Cause.XLA, "it would leave the TPU idle")
    if choice.penalty is Penalty.IDLE:
        return Rejection(version, None, Cause.COMPANION, f"{names} could not use the GPU beside it")
    return Rejection(version, None, Cause.COMPANION, f"{names} would need another wheel, or a source build")


def own_torch(query: Query) -> Choice:
    """Keep it whatever we think of it, and each companion that we cannot match to it."""
    requirement = query.request.torch
    if requirement.pin is None:
        requirements = [requirement, *(each for each in query.beside_torch if each.name in COMPANIONS)]
        return Choice(candidates=tuple(Part.left_alone(each).candidates[0] for each in requirements))
    # The facts and the index's companions hold for a copy of a published build.
    is_copy = requirement.backend is not None and requirement.pin.local == str(requirement.backend)
    version = public_version(requirement.pin)
    build = Build(
        version=version,
        backend=requirement.backend,
        source=Source.OWN,
        foreign=not is_copy,
        wheel=requirement.wheel,
    )
    choice = assemble(query, build, parts_for(query, build))
    if query.kind != "cpu" and (reason := _why_own_is_unfit(query, build)):
        message = f"{requirement.asked} stays, as it is your own, but {reason}"
        return choice.with_findings(Code.IDLE_ACCELERATOR.warning(message))
    return choice


def _why_own_is_unfit(query: Query, build: Build) -> str | None:
    if not build.foreign:
        read = query.finder.contents(build.wheel) if build.wheel and build.wheel.is_local else Contents()
        return why_unfit(build.version, build.backend, query.worker, read.kernels_for(build.backend))
    backend, kernels, *_ = query.finder.contents(build.wheel) if build.wheel else Contents()
    if backend and (kernels or backend.kind != query.kind):
        return why_unfit(build.version, backend, query.worker, kernels)
    return None


def installed_torch(query: Query, rejected: list[Rejection]) -> Choice | None:
    """Keep it, if it satisfies the request and runs here."""
    present = query.installed(query.request.torch)
    if present is None:
        return None
    version, foreign = public_version(present.version), not _is_official(query, present)
    build = Build(version=version, backend=present.backend, source=Source.INSTALLED, foreign=foreign)
    try:
        _check_installed(query, build)
        if not foreign:
            check_release(query, version)
        return assemble(query, build, parts_for(query, build))
    except Unfit as unfit:
        rejected.append(Rejection.of(build, unfit))
        return None


def _check_installed(query: Query, build: Build) -> None:
    backend = build.backend or CPU
    if query.kind == "cpu":
        return
    if query.forced and backend != query.forced:
        raise Unfit(Cause.SETTING, f"the back end is set to {query.forced}")
    check_kind(backend, query.kind)
    if query.forced:
        return
    worker = query.worker
    if build.foreign and backend.kind == "cuda":
        # A vendor's image may bring a newer libcuda than the one that was asked.
        worker = attrs.evolve(worker, driver_cuda=dotted(backend.toolkit))
    # The facts say nothing of a vendor's build.
    is_known = not (build.foreign or check_hardware(build.version, backend, worker).guessed)
    if not is_known and (kernels := query.finder.kernels(query.keep["torch"])):
        check_hardware(build.version, backend, worker, kernels, foreign=build.foreign)


def _is_official(query: Query, present: Installed) -> bool:
    if present.version.is_prerelease:
        return False
    if present.version.local:
        return present.version.local == str(present.backend)
    return present.backend == query.pypi_backend(present.version)
