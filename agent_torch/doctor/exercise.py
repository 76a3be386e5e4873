"""Running our script in the environment, and explaining how it failed."""

from __future__ import annotations

import re
from pathlib import Path

from agent_torch.doctor.examined import Examined
from agent_torch.doctor.result import Result
from agent_torch.environment.programs import Outcome
from agent_torch.model.credentials import hide_credentials

_SCRIPT = Path(__file__).parent / "scripts" / "exercise_torch.py"
_MAX_ERROR_LENGTH = 400
# The first pattern that the error matches gives the fix.
_FIXES = (
    (r"libpython", "run {xla}, or put that library's folder on LD_LIBRARY_PATH"),
    (r"_XLAC.*undefined symbol|PJRT.*(API version|Args size)", "run {xla}, which pairs torch_xla and libtpu"),
    (r"No module named 'numpy'", "pip install numpy"),
    (
        r"no kernel image|invalid device function|NoBinaryForGpu",
        "it lacks kernels for this GPU: run {install}",
    ),
    (r"driver.* (too old|insufficient)", "upgrade the driver, or run {install} for a build that it can run"),
    (r"no NVIDIA driver|No CUDA GPUs", "see that `nvidia-smi` lists the GPU in this container or job"),
    (r"out of memory|busy|already in use", "another process holds the device; try again when it is free"),
    (r"No HIP GPUs|/dev/kfd", "give this user access to /dev/kfd and /dev/dri (the render and video groups)"),
    (r"(?i)cudnn|DNN library", "take other cuDNN copies out of LD_LIBRARY_PATH, or run {install}"),
    (r"undefined symbol|shared object|No module named|DLL load", "run {install} to repair the packages"),
    (r"NCCL", "run again with NCCL_DEBUG=INFO; in a container, raise --shm-size"),
)


def command(environment: Examined, *arguments: str) -> list[str]:
    return [environment.interpreter.executable, str(_SCRIPT), *arguments]


def failure(check: str, what: str, outcome: Outcome, environment: Examined, *arguments: str) -> Result:
    """``arguments`` repeat the run, for errors that we know no fix for."""
    error = outcome.answers.get("error")
    summary = f"failed: {' '.join(error.split())[:_MAX_ERROR_LENGTH]}" if error else outcome.failure
    fix = f"run `{' '.join(command(environment, *arguments))}` to see the whole error"
    if outcome.status is None:
        fix = "see whether another process holds the device, or the driver hangs"
    for pattern, known in _FIXES:
        if re.search(pattern, error or summary):
            xla, install = environment.command("xla install"), environment.command("install FILE")
            fix = known.format(xla=xla, install=install)
            break
    return Result(check, "failed", hide_credentials(f"{what} {summary}"), fix)
