"""The builds of one torch release, and the order in which they are preferred."""

from __future__ import annotations

import contextlib
import functools
from typing import Iterator, Mapping, Sequence

import attrs
from packaging.tags import Tag
from packaging.version import Version

from agent_torch.compat.hardware import check_hardware, check_kind
from agent_torch.compat.tags import best_fitting, require_fit, require_system
from agent_torch.facts.releases import FIRST, backend_of, flaws_of, has_cxx11_abi, nearest_release, releases
from agent_torch.model.choice import Build, Cause, Fit, Rejection, Source, Unfit
from agent_torch.model.versions import CPU, Backend, backend_named, dotted, release_of, series
from agent_torch.model.wheel import Origin, Wheel
from agent_torch.model.worker import Worker
from agent_torch.projects.query import Query

# Where PyTorch builds for the other vendors' GPUs.
_PLATFORMS = {("rocm", "linux", "x86_64"), ("xpu", "linux", "x86_64"), ("xpu", "windows", "x86_64")}


def allowed_versions(query: Query) -> Iterator[Version]:
    """List the releases to try: pre-releases that the operator built, then the newest of the record's day."""
    torch = query.request.torch
    self_built = [version for version in query.finder.local("torch").versions if version.is_prerelease]
    yield from filter(torch.allows, self_built)
    listed = (version for version in query.versions("torch") if version not in self_built)
    allowed = filter(torch.allows, listed)
    if query.nightly or torch.pin:
        yield from allowed
    else:
        yield from query.by_preference(version for version in allowed if not version.is_prerelease)


def running_builds(
    query: Query, version: Version, rejected: list[Rejection], *, lenient: bool = False
) -> list[Build]:
    """List the index's builds of a release that run on the worker, best first. The rest go to ``rejected``.

    lenient: whether builds count that probably do not run.
    """
    running = []
    for build, wheels in _builds_of(query, version).items():
        try:
            running.append(_examined(query, build, wheels, lenient=lenient))
        except Unfit as unfit:
            rejected.append(Rejection.of(build, unfit))
    return sorted(running, key=lambda build: [rank for rank, _ in _ranks(query, build)], reverse=True)


def running_releases(query: Query) -> list[Build]:
    """List the best build of each allowed release that may run here: the index's, or else PyPI's."""
    best, query = {}, attrs.evolve(query, reads_kernels=False)
    for version in filter(query.request.torch.allows, releases()):
        with contextlib.suppress(Unfit):
            best[version] = examine_on_pypi(query, pypi_build(query, version))
    for version in allowed_versions(query):
        if builds := running_builds(query, version, [], lenient=True):
            best[version] = builds[0]
    return list(best.values())


def published_builds(query: Query, version: Version, rejected: list[Rejection]) -> list[Build]:
    """List the GPU builds of a known release that would run on the worker, by the facts alone."""
    if query.kind != "cuda" and (query.kind, query.worker.os, query.worker.arch) not in _PLATFORMS:
        return []
    running = []
    for backend in filter(None, map(backend_named, [*releases()[version].backends, "xpu"])):
        build = Build(version=version, backend=backend)
        try:
            _check_backend(query, backend)
            require_fit(_tags_on_pypi(version, query.worker), query.worker)
            # Without a row of kernels, nothing says that there is such a build for this platform.
            if backend.kind == "xpu" or not _fit(query, build, backend).guessed:
                running.append(build)
        except Unfit as unfit:
            if unfit.cause is not Cause.ACCELERATOR:
                rejected.append(Rejection.of(build, unfit))
    return running


def pypi_build(query: Query, version: Version) -> Build:
    return Build(version=version, backend=query.pypi_backend(version), source=Source.PYPI)


def examine_on_pypi(query: Query, build: Build) -> Build:
    """Give PyPI's build its fit. Raises Unfit."""
    require_fit(_tags_on_pypi(build.version, query.worker), query.worker)
    # Every build computes on the CPU, though PyPI's brings gigabytes that are of no use there.
    if query.kind == "cpu":
        return build
    if build.backend is None:
        raise Unfit(Cause.ACCELERATOR, "its back end is not known")
    _check_backend(query, build.backend)
    return attrs.evolve(build, fit=_fit(query, build, build.backend))


def why_it_lost(query: Query, loser: Build, winner: Build) -> str | None:
    """Name the first rank that tells two builds apart; None if the winner does not rank higher."""
    for (its_rank, _), (winning_rank, reason) in zip(_ranks(query, loser), _ranks(query, winner)):
        if its_rank != winning_rank:
            return f"{winner.name} {reason}" if winning_rank > its_rank else None
    return None


def _builds_of(query: Query, version: Version) -> Mapping[Build, Sequence[Wheel]]:
    """Group a release's wheels, for all platforms, by their build."""
    found: dict[tuple[Backend | None, str], list[Wheel]] = {}
    for wheel in query.wheels("torch", version):
        found.setdefault((backend_of(wheel, version), wheel.flavour), []).append(wheel)
    return {
        Build(version=version, backend=backend, flavour=flavour): found[backend, flavour]
        for backend, flavour in sorted(found, key=lambda key: (key[0] or CPU, key[1]))
    }


def _examined(query: Query, build: Build, wheels: Sequence[Wheel], *, lenient: bool) -> Build:
    """Give a build its wheel for this worker, and its fit. Raises Unfit."""
    backend = build.backend
    if backend is None:
        wheel = best_fitting(wheels, query.worker)
        return attrs.evolve(build, wheel=wheel, fit=_fit_of_self_built(query, build.version, wheel))
    _check_backend(query, backend)
    build = attrs.evolve(build, wheel=best_fitting(wheels, query.worker))
    if query.worker.os == "linux":
        # A plain linux tag says nothing of the glibc that it needs.
        require_system((2, 28) if series(build.version) >= FIRST.glibc_2_28 else (2, 5), query.worker)
    return attrs.evolve(build, fit=_fit(query, build, backend, lenient=lenient))


def _ranks(query: Query, build: Build) -> list[tuple[tuple[int, ...], str]]:
    """List all preference, strongest first: each rank (higher wins) with what can be said of its winner."""
    fit, recorded = build.fit, query.request.recorded
    has_pypis_major, has_pypis_abi = _likeness_to_pypis(query, build)
    closeness = (tuple(-part for part in build.toolkit), "is closer to the driver")
    return [
        ((build.backend is None,), "comes from find_links"),
        ((not fit.doubtful,), "is more likely to run"),
        ((not fit.predates,), "has a toolkit that knows every GPU"),
        ((build.backend == recorded, _is_pinned_flavour(query, build)), "is the recorded build"),
        ((not build.flavour,), "is an ordinary build"),
        ((fit.assumption is None,), "is known to run"),
        ((not flaws_of(build.version, build.backend, query.worker),), "has no known flaw on this worker"),
        ((has_pypis_major,), "has PyPI's CUDA major"),
        ((has_pypis_abi,), "has PyPI's C++ ABI"),
        ((not fit.limited,), "is fully supported by the driver"),
        closeness if fit.limited else (build.toolkit, "is newer"),
    ]


def _is_pinned_flavour(query: Query, build: Build) -> bool:
    """Whether it is a special build that the pin names by its suffix, such as ``+cpu.cxx11.abi``."""
    if not build.flavour or build.wheel is None:
        return False
    torch = query.request.torch
    return torch.suffix is not None and build.wheel.version == torch.pin


def _likeness_to_pypis(query: Query, build: Build) -> tuple[bool, bool]:
    """Whether it has the CUDA major, and the C++ ABI, that other packages on PyPI are built against."""
    if query.kind != "cuda" or build.version.major < 2:
        return False, False
    pypis = Build(version=build.version, backend=nearest_release(build.version).pypi_backend())
    has_its_abi = query.is_on_linux_x86 and has_cxx11_abi(build) == has_cxx11_abi(pypis)
    return build.cuda_major == pypis.cuda_major, has_its_abi


def _tags_on_pypi(version: Version, worker: Worker) -> list[Tag]:
    release = nearest_release(version)
    pythons = {abi: abi.rstrip("mut") for abi in release.abis}
    minor = worker.python_release[1]
    # A release newer than the facts may serve a Python that is newer too.
    if release_of(version) not in releases() and all(minor > int(python[3:]) for python in pythons.values()):
        pythons["cp" + worker.python_name.replace(".", "")] = f"cp3{minor}"
    return [Tag(python, abi, platform) for abi, python in pythons.items() for platform in release.platforms]


def _check_backend(query: Query, backend: Backend) -> None:
    """Raise Unfit for a back end that is not of the worker's kind, or that the settings forbid."""
    if query.forced:
        if backend != query.forced:
            raise Unfit(Cause.ACCELERATOR, f"the back end is set to {query.forced}")
        return
    check_kind(backend, query.kind)
    ceiling = query.settings.cuda_ceiling if backend.kind == "cuda" else None
    if ceiling and backend.toolkit > ceiling:
        raise Unfit(Cause.SETTING, f"CLEARML_CUDA_VERSION allows no CUDA newer than {dotted(ceiling)}")


def _fit(query: Query, build: Build, backend: Backend, *, lenient: bool = False) -> Fit:
    """Hold a build against the worker's driver and GPUs. Raises Unfit."""
    if backend == CPU:
        return Fit()
    try:
        fit = _fit_by_facts_or_wheel(query, build, backend)
    except Unfit as unfit:
        # Another release may run. Of another vendor's back end none would, so there is nothing to wait for.
        may_wait = not lenient and build.kind == query.worker.backend_kind
        if may_wait or not query.forced:
            raise
        return Fit(assumption=f"the back end is forced, but cannot run here: {unfit.reason}", doubtful=True)
    if fit.doubtful and not lenient:
        raise Unfit(Cause.UNKNOWN, fit.assumption or "")
    return fit


def _fit_by_facts_or_wheel(query: Query, build: Build, backend: Backend) -> Fit:
    check = functools.partial(check_hardware, build.version, backend, query.worker)
    wheel = build.wheel
    if wheel is None or backend.kind == "xpu":
        return check()
    # Whoever builds torch may give it a published build's name.
    may_be_own = wheel.origin is Origin.FIND_LINKS and wheel.is_local
    if may_be_own and (kernels := query.inspector.contents(wheel).kernels_for(backend)):
        return check(kernels)
    fit = check()
    if not fit.guessed or not query.reads_kernels:
        return fit
    contents = query.inspector.contents(wheel)
    if kernels := contents.kernels_for(backend):
        return check(kernels)
    unread = f"{fit.assumption}; the wheel cannot be read ({contents.trouble})"
    return attrs.evolve(fit, assumption=unread) if contents.trouble else fit


def _fit_of_self_built(query: Query, version: Version, wheel: Wheel) -> Fit:
    """Judge a wheel whose name tells nothing. It runs unless its files say otherwise."""
    if not query.must_use_the_gpu:
        return Fit()
    backend, kernels, *_ = query.inspector.contents(wheel)
    if backend is None:
        return Fit()
    check_kind(backend, query.kind)
    return check_hardware(version, backend, query.worker, kernels, foreign=True) if kernels else Fit()
