"""The index's wheel of a companion for one torch build."""

from __future__ import annotations

from packaging.version import Version

from agent_torch.choice.addition import Addition, wheel_pick
from agent_torch.choice.builds import Build, backend_of, flavour_of, is_self_built
from agent_torch.choice.facts import base, releases
from agent_torch.choice.job import Job
from agent_torch.choice.pairing import (
    declared,
    goes_with,
    is_pure,
    known_pairs,
    newest_partner,
    torch_for,
    without_suffixes,
)
from agent_torch.choice.unfit import Unfit
from agent_torch.compat.tags import best_fitting
from agent_torch.model.request import Want
from agent_torch.model.wheel import Wheel
from agent_torch.model.wording import spelled

# These have no GPU code, so a wheel that names no back end serves them all, as PyPI's does.
DEVICE_FREE = ("torchtext", "torchdata")
_FIRST_TORCHAUDIO_PER_BACKEND = Version("0.10")


def newest_on_index(job: Job, build: Build, torch: Version, want: Want) -> Addition:
    """Raises Unfit, with the newest candidate's reason, if no wanted release has a wheel for the build."""
    failures = []
    for version in job.versions(want.name):
        if want.allows(version) and _is_candidate(build, torch, want, version):
            try:
                wheel = wheel_for(job, build, torch, want.name, version)
                return Addition((wheel_pick(wheel),), _check_pair(job, torch, want, wheel))
            except Unfit as unfit:
                failures.append(unfit)
    raise failures[0] if failures else absent(want)


def wheel_for(job: Job, build: Build, torch: Version, name: str, version: Version) -> Wheel:
    """Raises Unfit if the release has none for this build and worker."""
    wheels = [wheel for wheel in job.wheels(name, version) if _serves(wheel, build, torch)]
    if not wheels:
        raise Unfit("companion", f"the index has no {build.name} build of {name} {version}")
    try:
        wheel = best_fitting(wheels, job.worker)
    except Unfit as unfit:
        raise Unfit("companion", f"{name} {version}: {unfit.reason}") from None
    if not job.exists(wheel):
        raise Unfit("companion", f"the index has no {wheel.filename}")
    return wheel


def absent(want: Want) -> Unfit:
    if want.version:
        return Unfit("companion", f"the index has no {want.name} {want.version}")
    return Unfit("companion", f"the index has no {spelled(want.name, want.range)} that goes with it")


def doubts(torch: Version, name: str, version: Version) -> tuple[str, ...]:
    if torch_for(name, version) is not None:
        return ()
    return (f"nothing tells whether {name} {version} goes with torch {torch}; assuming that it does",)


def _is_candidate(build: Build, torch: Version, want: Want, version: Version) -> bool:
    """Whether a release is worth reading, as far as the facts tell."""
    takes = torch_for(want.name, version)
    if want.pin or build.backend is None:
        return takes is None or base(torch) in takes
    if version.is_prerelease:
        return torch.is_devrelease and version.dev == torch.dev
    if takes is not None:
        return goes_with(torch, want, version)
    known = known_pairs(want.name)
    if not known:
        return True
    # A release newer than the facts can only be for a torch that is as new as theirs.
    newest = max(known)
    return version > newest and (base(torch) in known[newest] or base(torch) not in releases())


def _serves(wheel: Wheel, build: Build, torch: Version) -> bool:
    if wheel.backend:
        return wheel.backend == build.backend and flavour_of(wheel) == build.flavour
    if is_self_built(wheel) or is_pure(wheel.name, wheel.version):
        return True
    if build.backend is None or build.flavour:
        return False
    old_torchaudio = wheel.name == "torchaudio" and wheel.version < _FIRST_TORCHAUDIO_PER_BACKEND
    return wheel.name in DEVICE_FREE or old_torchaudio or backend_of(wheel, torch) == build.backend


def _check_pair(job: Job, torch: Version, want: Want, wheel: Wheel) -> tuple[str, ...]:
    """Warnings, if nothing confirms the pair. Raises Unfit if the wheel's metadata denies it."""
    version = Version(wheel.version.public)
    if is_self_built(wheel) or (torch_for(want.name, version) is not None and not torch.is_devrelease):
        return ()
    if needs := declared("torch", job.sources.requires(wheel)):
        if torch not in without_suffixes(needs.specifier):
            raise Unfit("companion", f"{want.name} {version} needs {spelled('torch', needs.specifier)}")
        return ()
    if torch.is_devrelease or not known_pairs(want.name):
        return ()
    if not want.pin and base(torch) in releases() and newest_partner(torch, want):
        # A known partner is further down the page.
        raise Unfit("companion", f"nothing tells which torch {want.name} {version} needs")
    return doubts(torch, want.name, version)
