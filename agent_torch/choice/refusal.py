"""The words of a refusal: what was asked, what rules it out, and what would run."""

from __future__ import annotations

import re
from typing import Sequence

from packaging.version import Version

from agent_torch.choice import xla
from agent_torch.choice.job import Job
from agent_torch.choice.nearest import most_wanted
from agent_torch.choice.search import Loss
from agent_torch.compat.cuda import has_embedded_gpu
from agent_torch.model.errors import NoBuildError
from agent_torch.model.plan import Choice
from agent_torch.model.wording import enumerated, spelled

XLA_ON_THE_CPU = "to keep torch on the GPU and run XLA on the CPU, set xla_device: cpu"
# A build that lost for one of these could not even be installed.
_EARLY_CAUSES = {"accelerator", "platform", "python", "glibc", "macos"}
_FLAVOURED = re.compile(r"\.[a-z]")
_GPU_CAUSES = {"driver", "kernels", "accelerator", "platform", "setting", "unknown"}


def refusal(job: Job, losses: Sequence[Loss], nearest: Sequence[Choice], runs_on_cpu: bool) -> NoBuildError:
    wants = [job.request.torch, *job.companions, job.request.listed("torch-xla")]
    lines = [f"nothing that the requirements allow runs on this worker ({job.worker})"]
    lines += [f"  asked for {want.asked}" for want in wants if want and want.asked]
    lines += [f"  {reason}" for reason in reasons_for(job, losses)]
    if others := len({loss.version for loss in losses}) - len(_telling_releases(job, losses)):
        lines.append(
            f"  --explain shows why {others} more {'release fails' if others == 1 else 'releases fail'}"
        )
    hints = _hints(job, losses, nearest, runs_on_cpu)
    return NoBuildError("\n".join(lines), *hints, rejected=[loss.rejection for loss in losses])


def pins(choice: Choice) -> str:
    moved = [pick for pick in choice.picks if pick.version and (pick is choice.torch or not pick.added)]
    return " ".join(f"{pick.name}=={pick.version.public}" for pick in moved if pick.version)


def reasons_for(job: Job, losses: Sequence[Loss]) -> list[str]:
    want = job.request.torch
    if not losses:
        return [f"the index has no {f'torch {want.version}' if want.pin else spelled('torch', want.range)}"]
    versions = _telling_releases(job, losses)
    return [reason for version in versions for reason in _release_reasons(job, version, losses)]


def _telling_releases(job: Job, losses: Sequence[Loss]) -> list[Version]:
    """The most wanted, and the newest with a build that could be installed."""
    installable = [loss.version for loss in losses if loss.build and loss.cause not in _EARLY_CAUSES]
    telling = {most_wanted(job, losses), max(installable, default=None)}
    return sorted({loss.version for loss in losses if loss.version in telling}, reverse=True)


def _release_reasons(job: Job, version: Version, losses: Sequence[Loss]) -> list[str]:
    own = sorted((loss for loss in losses if loss.version == version), key=lambda loss: loss.build)
    # Special builds, such as cpu.cxx11.abi, fail as their ordinary ones do.
    own = [loss for loss in own if not _FLAVOURED.search(loss.build)] or own
    builds_by_reason: dict[str, list[str]] = {}
    for loss in own:
        if loss.cause != "accelerator":
            builds_by_reason.setdefault(loss.reason, []).append(loss.build)
    if not builds_by_reason:
        found = enumerated(loss.build for loss in sorted(own, key=lambda loss: " " in loss.build))
        return [f"found no {job.settings.backend or job.kind} build of torch {version}, only {found}"]
    return [
        f"torch {version} {', '.join(builds)}".rstrip() + f": {reason}"
        for reason, builds in builds_by_reason.items()
    ]


def _hints(job: Job, losses: Sequence[Loss], nearest: Sequence[Choice], runs_on_cpu: bool) -> list[str]:
    causes = {loss.cause for loss in losses}
    hints = []
    if nearest:
        options = enumerated((f"{pins(choice)} ({choice.backend})" for choice in nearest), "or")
        hints.append(f"the nearest that runs here is {options}; pin that, or pass --nearest (nearest: true)")
    if has_embedded_gpu(job.worker):
        hints.append("a Jetson runs NVIDIA's own wheels: name them by URL, or put them in find_links")
    elif "driver" in causes:
        hints.append("a newer NVIDIA driver would run more builds")
    if "kernels" in causes and job.kind == "rocm":
        hints.append("if this GPU runs the code of a related target, say so with HSA_OVERRIDE_GFX_VERSION")
    if "xla" in causes and xla.xla_device(job) == "cuda":
        hints.append(XLA_ON_THE_CPU)
    if "xla" in causes and not hints:
        hints.append(
            "remove torch_xla from the requirements, or queue the task for a worker that has a build"
        )
    if runs_on_cpu and causes & _GPU_CAUSES:
        hints.append("to run on the CPU instead, pass --backend cpu (backend: cpu)")
    return hints
