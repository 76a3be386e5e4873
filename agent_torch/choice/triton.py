"""The triton that a build needs and PyPI lacks: ROCm's, XPU's, or a nightly's."""

from __future__ import annotations

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from agent_torch.choice.addition import Addition, wheel_pick
from agent_torch.choice.builds import Build
from agent_torch.choice.facts import base, releases, series
from agent_torch.choice.job import Job
from agent_torch.choice.pairing import declared, without_suffixes
from agent_torch.compat.tags import best_or_none
from agent_torch.model.names import TRITONS
from agent_torch.model.plan import Pick
from agent_torch.model.wheel import Wheel

_FIRST_WITH_TRITON = (2, 0)
_FIRST_WITH_TRITON_ON_WINDOWS = (2, 7)
_FIRST_WITH_SHORT_NAMES = (2, 10)


def triton_name(kind: str, torch: Version, os: str) -> str | None:
    """The flavour that such a build takes from the index, if it takes one."""
    on_windows = os == "windows" and kind == "xpu" and series(torch) >= _FIRST_WITH_TRITON_ON_WINDOWS
    if kind == "cpu" or series(torch) < _FIRST_WITH_TRITON or not (os == "linux" or on_windows):
        return None
    name = "triton" if series(torch) >= _FIRST_WITH_SHORT_NAMES else "pytorch-triton"
    if kind == "cuda":
        return name if torch.is_devrelease else None
    return f"{name}-{kind}"


def pypi_triton(build: Build, torch: Version) -> SpecifierSet | None:
    """What a CUDA release asks of PyPI's triton, if the facts know."""
    release = releases().get(torch)
    if release and build.backend and build.backend.kind == "cuda" and "cuda" in release.tritons:
        return SpecifierSet(release.tritons["cuda"])
    return None


def triton_for(job: Job, build: Build, torch: Version) -> Addition:
    if build.source != "wheel" or not build.backend or not build.wheel:
        return Addition()
    name = triton_name(build.backend.kind, torch, job.worker.os)
    if name is None:
        return Addition()
    release = None if torch.is_devrelease else releases().get(base(torch))
    needed = release.tritons.get(build.backend.kind) if release else None
    if needed is None and (requires := job.sources.requires(build.wheel)) is not None:
        found = [(flavour, need) for flavour in TRITONS if (need := declared(flavour, requires))]
        if not found:
            return Addition()
        name, needed = found[0][0], str(found[0][1].specifier)
    added = name not in job.request.projects
    if needed and (wheel := _wheel(job, name, SpecifierSet(needed))):
        return Addition((wheel_pick(wheel, added=added),))
    # Where the page is depends on the index's layout, which only a look at the listing reveals.
    job.versions(name)
    page = job.sources.page_url(name, build.backend, job.nightly)
    return Addition((Pick(name=name, version=_exactly(needed), source="page", page=page, added=added),))


def _wheel(job: Job, name: str, needed: SpecifierSet) -> Wheel | None:
    for attempt in (job, job.with_table(name)):
        for version in without_suffixes(needed).filter(attempt.versions(name)):
            wheels = attempt.wheels(name, version)
            wheels = [wheel for wheel in wheels if needed.contains(wheel.version, prereleases=True)]
            if (best := best_or_none(wheels, job.worker)) and attempt.exists(best):
                return best
    return None


def _exactly(needed: str | None) -> Version | None:
    try:
        return Version(needed[2:]) if needed and needed.startswith("==") else None
    except InvalidVersion:
        return None
