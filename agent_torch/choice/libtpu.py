"""The TPU's own library, and torch-tpu, which drives it for torch releases newer than torch_xla's last."""

from __future__ import annotations

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.choice.addition import Addition, wheel_pick
from agent_torch.choice.facts import base, facts
from agent_torch.choice.job import Job
from agent_torch.choice.unfit import Unfit
from agent_torch.choice.xla_releases import xla_release
from agent_torch.compat.tags import best_or_none, require_system
from agent_torch.model.backend import dotted, numbers
from agent_torch.model.names import LIBTPU
from agent_torch.model.plan import Pick
from agent_torch.model.request import Want
from agent_torch.model.wording import spelled


def libtpu_for(job: Job, xla: Version) -> Addition:
    """The exact libtpu of a torch_xla release: another one may abort the process."""
    release, listed = xla_release(xla), _listed_libtpus(job)
    stand_ins = release.libtpu_by_python
    recorded = [pin for want in listed if (pin := f"{want.name}=={want.version}") in stand_ins.values()]
    needed = recorded[0] if recorded else stand_ins.get(dotted(job.worker.python_release), release.libtpu)
    name, _, number = needed.partition("==")
    version = Version(number)
    if release.libtpu_glibc:
        require_system(numbers(release.libtpu_glibc), job.worker, f"{name} {version}")
    stale = [want for want in listed if not want.allows(version) or (want.pin and want.name != name)]
    warnings = (f"{want.asked} does not go with torch_xla {xla}, which needs {needed}" for want in stale)
    return Addition((_pick(job, name, version),), tuple(warnings))


def successor_for(job: Job, torch: Version) -> Addition:
    """Raises Unfit outside the range that torch-tpu declares."""
    successor = facts("xla")["successor"]
    version = Version(successor["version"])
    want = job.request.listed("torch-tpu")
    if want and not want.allows(version):
        # A release that the facts do not know declares its own needs.
        return Addition()
    name = f"torch-tpu {version}"
    takes, pythons, libtpus = (SpecifierSet(successor[key]) for key in ("torch", "python", "libtpu_range"))
    if base(torch) not in takes:
        subject = name if want else f"no torch_xla is that new, and its successor, {name},"
        raise Unfit("xla", f"{subject} needs {spelled('torch', takes)}")
    on_its_platform = (job.worker.os, job.worker.arch) == ("linux", "x86_64")
    if not on_its_platform or dotted(job.worker.python_release) not in pythons:
        raise Unfit("xla", f"{name} needs linux x86_64 and {spelled('Python', pythons)}")
    require_system(numbers(successor["glibc"]), job.worker, "its libtpu")

    picks = [Pick(name="torch-tpu", version=version, source="pypi", added=want is None)]
    warnings = [] if want else [f"no torch_xla goes with torch {torch}; adding its successor, {name}, a beta"]
    if stale := [each for each in _listed_libtpus(job) if each.version and each.version not in libtpus]:
        warnings += [f"{each.asked} is too old for torch-tpu, which needs libtpu{libtpus}" for each in stale]
        picks.append(_pick(job, "libtpu", Version(successor["libtpu"])))
    return Addition(tuple(picks), tuple(warnings))


def _listed_libtpus(job: Job) -> list[Want]:
    """Without the empty libtpu-nightly that torch_xla 2.6 pins in order to remove the real one."""
    listed = filter(None, map(job.request.listed, LIBTPU))
    return [want for want in listed if not (want.pin and want.pin.local == "nightly.cleanup")]


def _pick(job: Job, name: str, version: Version) -> Pick:
    added = name not in job.request.projects
    if name == "libtpu":
        return Pick(name=name, version=version, source="pypi", added=added)
    # PyPI has only a stub of libtpu-nightly.
    if wheel := best_or_none(job.sources.listing(name, False).wheels(version), job.worker):
        return wheel_pick(wheel, added=added)
    page = job.sources.page_url(name, None, False)
    return Pick(name=name, version=version, source="page", page=page, added=added)
