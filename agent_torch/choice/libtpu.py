"""The TPU's own library, and torch-tpu, which drives it for torch releases newer than torch_xla's last."""

from __future__ import annotations

from typing import Any, Mapping

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.choice.companions import Addition
from agent_torch.choice.facts import base, facts
from agent_torch.choice.job import Job
from agent_torch.choice.tags import best_fitting, fits, require_system
from agent_torch.choice.unfit import Unfit
from agent_torch.model.backend import dotted, numbers
from agent_torch.model.names import LIBTPU
from agent_torch.model.plan import Pick


def libtpu_for(job: Job, xla: Version, row: Mapping[str, Any]) -> Addition:
    """The exact libtpu of a torch_xla release: another one may abort the process."""
    stand_ins = row.get("libtpu_by_python", {})
    pinned = stand_ins.get(dotted(job.worker.python_release), row["libtpu"])
    recorded = [want for name in LIBTPU if (want := job.request.listed(name))]
    pinned = next(
        (pin for want in recorded if (pin := f"{want.name}=={want.version}") in stand_ins.values()), pinned
    )
    name, _, number = pinned.partition("==")
    version = Version(number)
    if "libtpu_glibc" in row:
        require_system(numbers(row["libtpu_glibc"]), job.worker, f"{name} {version}")
    # torch_xla 2.6 pins an empty libtpu-nightly beside its libtpu, to remove the older package.
    stale = [want for want in recorded if want.pin and want.pin.local != "nightly.cleanup"]
    warnings = tuple(
        f"{want.asked} does not go with torch_xla {xla}, which needs {pinned}"
        for want in stale
        if (want.name, want.version) != (name, version)
    )
    return Addition((_pick(job, name, version),), warnings)


def successor_for(job: Job, torch: Version) -> Addition:
    successor = facts("xla")["successor"]
    version = Version(successor["version"])
    want = job.request.listed("torch-tpu")
    if want and not want.allows(version):
        # A release that the facts do not know declares its own needs.
        return Addition()
    takes, pythons = SpecifierSet(successor["torch"]), SpecifierSet(successor["python"])
    if base(torch) not in takes:
        raise Unfit("xla", f"no torch_xla is that new, and torch-tpu {version} needs torch{takes}")
    if dotted(job.worker.python_release) not in pythons or (job.worker.os, job.worker.arch) != (
        "linux",
        "x86_64",
    ):
        raise Unfit("xla", f"torch-tpu {version} needs linux x86_64 and Python{pythons}")
    require_system(numbers(successor["glibc"]), job.worker, "its libtpu")
    picks = [Pick(name="torch-tpu", version=version, source="pypi", added=want is None)]
    warnings = []
    if want is None:
        warnings.append(
            f"no torch_xla goes with torch {torch}; adding its successor, torch-tpu {version}, a beta"
        )
    for name in LIBTPU:
        stale = job.request.listed(name)
        if stale and stale.version and stale.version not in SpecifierSet(successor["libtpu_range"]):
            warnings.append(
                f"{stale.asked} is too old for torch-tpu, which needs libtpu{successor['libtpu_range']}"
            )
            picks[1:] = [_pick(job, "libtpu", Version(successor["libtpu"]))]
    return Addition(tuple(picks), tuple(warnings))


def _pick(job: Job, name: str, version: Version) -> Pick:
    added = name not in job.request.projects
    if name == "libtpu":
        return Pick(name=name, version=version, source="pypi", added=added)
    # PyPI has only a stub of libtpu-nightly.
    wheels = [wheel for wheel in job.sources.listing(name, False).wheels(version) if fits(wheel, job.worker)]
    if wheels:
        wheel = best_fitting(wheels, job.worker)
        return Pick(name=name, version=wheel.version, source="wheel", wheel=wheel, added=added)
    page = job.sources.page_url(name, None, False)
    return Pick(name=name, version=version, source="page", page=page, added=added)
