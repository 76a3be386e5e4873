"""The builds of one torch release, and the order in which they are preferred."""

from __future__ import annotations

import contextlib
from typing import Mapping, Sequence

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
from agent_torch.projects.base import Query


def builds_of(query: Query, version: Version) -> Mapping[Build, Sequence[Wheel]]:
    """Each build of a release, with its wheels for all platforms."""
    found: dict[tuple[Backend | None, str], list[Wheel]] = {}
    for wheel in query.wheels("torch", version):
        found.setdefault((backend_of(wheel, version), wheel.flavour), []).append(wheel)
    builds = {Build(version=version, backend=key[0], flavour=key[1]): found[key] for key in found}
    return dict(sorted(builds.items(), key=lambda item: (item[0].backend or CPU, item[0].flavour)))


def examine(query: Query, build: Build, wheels: Sequence[Wheel], *, lenient: bool) -> Build:
    """Give a build its wheel for this worker, and its fit. Raises Unfit."""
    _check_wanted(query, build)
    wheel = best_fitting(wheels, query.worker)
    if query.worker.os == "linux" and build.backend:
        # A plain linux tag says nothing of the glibc that it needs.
        require_system((2, 28) if series(build.version) >= FIRST.glibc_2_28 else (2, 5), query.worker)
    build = attrs.evolve(build, wheel=wheel)
    return attrs.evolve(build, fit=_fit(query, build, lenient=lenient))


def running_builds(
    query: Query, version: Version, rejected: list[Rejection], *, lenient: bool = False
) -> list[Build]:
    """The index's builds of a release that run on the worker, best first."""
    running = []
    for build, wheels in builds_of(query, version).items():
        try:
            running.append(examine(query, build, wheels, lenient=lenient))
        except Unfit as unfit:
            rejected.append(Rejection.of(build, unfit))
    return sorted(running, key=lambda build: [rank for rank, _ in _ranks(query, build)], reverse=True)


def running_releases(query: Query) -> list[Build]:
    """The best build of each wanted release that may run here: the index's, or else PyPI's."""
    best, query = {}, attrs.evolve(query, reads_kernels=False)
    for version in filter(query.request.torch.allows, releases()):
        with contextlib.suppress(Unfit):
            best[version] = examine_on_pypi(query, pypi_build(query, version))
    for version in filter(query.request.torch.allows, query.versions("torch")):
        if not version.is_prerelease or query.finder.local("torch").wheels(version):
            for build in running_builds(query, version, [], lenient=True)[:1]:
                best[version] = build
    return list(best.values())


def published_builds(query: Query, version: Version, rejected: list[Rejection]) -> list[Build]:
    """The builds of a release that would run on the worker, by the facts alone."""
    release, worker, running = releases().get(version), query.worker, []
    systems = {"cuda": (worker.os,), "rocm": ("linux",), "xpu": ("linux", "windows")}.get(query.kind, ())
    if release is None or worker.os not in systems or (query.kind != "cuda" and worker.arch != "x86_64"):
        return []
    for backend in filter(None, map(backend_named, [*release.backends, "xpu"])):
        build = Build(version=version, backend=backend)
        try:
            _check_wanted(query, build)
            require_fit(_tags_on_pypi(version, worker), worker)
            # Without a row of kernels, nothing says that there is such a build for this platform.
            if backend.kind == "xpu" or not _fit(query, build, lenient=False).guessed:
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
    _check_wanted(query, build)
    return attrs.evolve(build, fit=_fit(query, build, lenient=False))


def why_it_lost(query: Query, loser: Build, winner: Build) -> str | None:
    """Name the first rank that tells two builds apart; None if the winner does not rank higher."""
    for (its_rank, _), (winning_rank, reason) in zip(_ranks(query, loser), _ranks(query, winner)):
        if its_rank != winning_rank:
            return f"{winner.name} {reason}" if winning_rank > its_rank else None
    return None


def is_recorded(query: Query, build: Build) -> bool:
    return build.backend is not None and build.backend == query.request.recorded


def _ranks(query: Query, build: Build) -> list[tuple[tuple[int, ...], str]]:
    """All preference, strongest first: each rank (higher wins) with what can be said of its winner."""
    toolkit = build.backend.toolkit if build.backend else ()
    pypi = nearest_release(build.version).pypi_backend()
    major_matters = query.kind == "cuda" and build.version.major >= 2
    has_pypis_major = major_matters and pypi is not None and toolkit[:1] == pypi.toolkit[:1]
    is_on_linux_x86 = (query.worker.os, query.worker.arch) == ("linux", "x86_64")
    has_pypis_abi = has_cxx11_abi(build) == has_cxx11_abi(pypi_build(query, build.version))
    is_pinned_file = build.wheel is not None and build.wheel.version == query.request.torch.pin
    closeness = (tuple(-part for part in toolkit), "is closer to the driver")
    return [
        ((build.backend is None,), "comes from find_links"),
        ((not build.fit.doubtful,), "is more likely to run"),
        ((not build.fit.predates,), "has a toolkit that knows every GPU"),
        ((is_recorded(query, build), is_pinned_file and _has_flavour_suffix(build)), "is the recorded build"),
        ((not build.flavour,), "is an ordinary build"),
        ((build.fit.assumption is None,), "is known to run"),
        ((not flaws_of(build.version, build.backend, query.worker),), "has no known flaw on this worker"),
        ((has_pypis_major,), "has PyPI's CUDA major"),
        ((major_matters and is_on_linux_x86 and has_pypis_abi,), "has PyPI's C++ ABI"),
        ((not build.fit.limited,), "is fully supported by the driver"),
        closeness if build.fit.limited else (toolkit, "is newer"),
    ]


def _has_flavour_suffix(build: Build) -> bool:
    return bool(build.flavour and build.wheel and build.wheel.version.local)


def _tags_on_pypi(version: Version, worker: Worker) -> list[Tag]:
    release = nearest_release(version)
    pythons = {abi: abi.rstrip("mut") for abi in release.abis}
    minor = worker.python_release[1]
    # A release newer than the facts may serve a Python that is newer too.
    if release_of(version) not in releases() and all(minor > int(python[3:]) for python in pythons.values()):
        pythons["cp" + worker.python_name.replace(".", "")] = f"cp3{minor}"
    return [Tag(python, abi, platform) for abi, python in pythons.items() for platform in release.platforms]


def _check_wanted(query: Query, build: Build) -> None:
    forced, ceiling = query.forced, query.settings.cuda_ceiling
    if build.backend is None:
        return
    if forced:
        if build.backend != forced:
            raise Unfit(Cause.ACCELERATOR, f"the back end is set to {forced}")
        return
    check_kind(build.backend, query.kind)
    if ceiling and build.backend.kind == "cuda" and build.backend.toolkit > ceiling:
        raise Unfit(Cause.SETTING, f"CLEARML_CUDA_VERSION allows no CUDA newer than {dotted(ceiling)}")


def _fit(query: Query, build: Build, *, lenient: bool) -> Fit:
    if build.backend is None:
        return _fit_of_self_built(query, build)
    if build.backend == CPU:
        return Fit()
    try:
        fit = _fit_by_facts_or_wheel(query, build, build.backend)
    except Unfit as unfit:
        # No other release of another vendor's back end would run either, so there is nothing to wait for.
        if not (query.forced and (lenient or build.backend.kind != query.worker.backend_kind)):
            raise
        return Fit(assumption=f"the back end is forced, but cannot run here: {unfit.reason}", doubtful=True)
    if fit.doubtful and not lenient:
        raise Unfit(Cause.UNKNOWN, fit.assumption or "")
    return fit


def _fit_by_facts_or_wheel(query: Query, build: Build, backend: Backend) -> Fit:
    wheel = build.wheel if backend.kind != "xpu" else None
    # Whoever builds torch may give it a published build's name.
    may_be_own = wheel and wheel.origin is Origin.FIND_LINKS and wheel.is_local
    if wheel and may_be_own and (kernels := query.finder.contents(wheel).kernels_for(backend)):
        return check_hardware(build.version, backend, query.worker, kernels)
    fit = check_hardware(build.version, backend, query.worker)
    if not (fit.guessed and query.reads_kernels and wheel):
        return fit
    contents = query.finder.contents(wheel)
    if kernels := contents.kernels_for(backend):
        return check_hardware(build.version, backend, query.worker, kernels)
    unread = f"{fit.assumption}; the wheel cannot be read ({contents.trouble})"
    return attrs.evolve(fit, assumption=unread) if contents.trouble else fit


def _fit_of_self_built(query: Query, build: Build) -> Fit:
    """Its name tells nothing, so it runs unless its files say otherwise."""
    if query.kind == "cpu" or query.forced or build.wheel is None:
        return Fit()
    backend, kernels, *_ = query.finder.contents(build.wheel)
    if backend:
        check_kind(backend, query.kind)
    if backend and kernels:
        return check_hardware(build.version, backend, query.worker, kernels, foreign=True)
    return Fit()
