"""The words of a refusal: what was asked, what rules it out, and what would run."""

from __future__ import annotations

import re
from typing import Sequence

from packaging.version import Version

from agent_torch.choice import xla
from agent_torch.choice.job import Job
from agent_torch.choice.search import Loss, companions
from agent_torch.choice.unfit import enumerated
from agent_torch.model.errors import NoBuildError
from agent_torch.model.plan import Choice

_EARLY_CAUSES = {"accelerator", "platform", "python", "glibc", "macos"}
_FLAVOURED = re.compile(r"\.[a-z]")
_GPU_CAUSES = {"driver", "kernels", "accelerator", "platform", "setting", "unknown"}


def refusal(job: Job, losses: Sequence[Loss], nearest: Sequence[Choice], runs_on_cpu: bool) -> NoBuildError:
    wants = [job.request.torch, *companions(job), job.request.listed("torch-xla")]
    lines = [f"nothing that the requirements allow runs on this worker ({job.worker})"]
    lines += [f"  asked for {want.asked}" for want in wants if want and want.asked]
    lines += _reasons(job, losses)
    hints = _hints(job, losses, nearest, runs_on_cpu)
    return NoBuildError("\n".join(lines), *hints, rejected=[loss.rejection for loss in losses])


def pins(choice: Choice) -> str:
    moved = [pick for pick in choice.picks if pick.version and (pick is choice.torch or not pick.added)]
    return " ".join(f"{pick.name}=={pick.version.public}" for pick in moved if pick.version)


def _reasons(job: Job, losses: Sequence[Loss]) -> list[str]:
    if not losses:
        want = job.request.torch
        return [
            f"  the index has no torch {want.version}"
            if want.pin
            else f"  the index has no torch{want.range}"
        ]
    # A release that a companion rules out says less than one whose builds were tried.
    telling = [loss for loss in losses if loss.build] or losses
    versions = sorted({loss.version for loss in telling}, reverse=True)
    # The newest, and the newest that got past its tags.
    installable = [loss.version for loss in telling if loss.cause not in _EARLY_CAUSES]
    shown = list(dict.fromkeys([versions[0], max(installable, default=versions[0])]))
    lines = [line for version in shown for line in _release_reasons(job, version, telling)]
    if len(versions) > len(shown):
        lines.append(f"  --explain shows {len(versions) - len(shown)} more")
    return lines


def _release_reasons(job: Job, version: Version, losses: Sequence[Loss]) -> list[str]:
    own = [loss for loss in losses if loss.version == version]
    # Special builds, such as cpu.cxx11.abi, fail as their ordinary ones do.
    own = sorted(
        [loss for loss in own if not _FLAVOURED.search(loss.build)] or own, key=lambda loss: loss.build
    )
    relevant = [loss for loss in own if loss.cause != "accelerator"]
    if not relevant:
        wanted = job.settings.backend or job.kind
        return [f"  torch {version} has no {wanted} build, only {enumerated(loss.build for loss in own)}"]
    builds_by_reason: dict[str, list[str]] = {}
    for loss in relevant:
        builds_by_reason.setdefault(loss.reason, []).append(loss.build)
    return [
        f"  torch {version} {', '.join(builds)}".rstrip() + f": {reason}"
        for reason, builds in builds_by_reason.items()
    ]


def _hints(job: Job, losses: Sequence[Loss], nearest: Sequence[Choice], runs_on_cpu: bool) -> list[str]:
    causes = {loss.cause for loss in losses}
    hints = []
    if nearest:
        options = enumerated((f"{pins(choice)} ({choice.backend})" for choice in nearest), "or")
        hints.append(f"the nearest that runs here is {options}; pin that, or pass --nearest (nearest: true)")
    if "driver" in causes:
        hints.append("a newer NVIDIA driver would run more builds")
    if "kernels" in causes and job.kind == "rocm":
        hints.append("if this GPU runs the code of a related target, say so with HSA_OVERRIDE_GFX_VERSION")
    if "xla" in causes and xla.xla_device(job) == "cuda":
        hints.append("to keep torch on the GPU and run XLA on the CPU, set xla_device: cpu")
    if "xla" in causes and not hints:
        hints.append(
            "remove torch_xla from the requirements, or queue the task for a worker that has a build"
        )
    if runs_on_cpu and causes & _GPU_CAUSES:
        hints.append("to run on the CPU instead, pass --backend cpu (backend: cpu)")
    return hints
