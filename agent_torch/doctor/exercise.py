"""Running our script in the environment, alone or as the ranks of an all-reduce, and explaining a failure."""

from __future__ import annotations

import contextlib
import re
import tempfile
import time
from pathlib import Path
from typing import Iterator, Sequence

from agent_torch.doctor.examined import Examined, Result
from agent_torch.environment.programs import Completed, Running, run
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
    (
        r"undefined symbol: \w+, version lib(cu|nv|nccl)|undefined symbol: (__nvJitLink|nccl)",
        "take older CUDA libraries out of LD_LIBRARY_PATH; if it has none, run {install}",
    ),
    (r"undefined symbol|shared object|No module named|DLL load", "run {install} to repair the packages"),
    (r"NCCL", "run again with NCCL_DEBUG=INFO; in a container, raise --shm-size"),
)

# ROCm's RCCL answers to the name nccl.
_BACKENDS = {"cpu": "gloo", "cuda": "nccl", "xpu": "xccl"}
_LOOPBACK = {"linux": "lo", "darwin": "lo0"}
_POLL_SECONDS = 0.05


def command(environment: Examined, *arguments: str) -> list[str]:
    return [environment.interpreter.executable, str(_SCRIPT), *arguments]


def failure(check: str, what: str, outcome: Completed, environment: Examined, *arguments: str) -> Result:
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


def check_all_reduce(kind: str, devices: int, environment: Examined, limit: float) -> Iterator[Result]:
    if kind == "xla":
        yield _through_xla(environment, limit)
    elif kind in _BACKENDS:
        # Two processes cannot share one GPU.
        yield _through_backend(kind, 2 if kind == "cpu" else min(devices, 2), environment, limit)


def _through_backend(kind: str, size: int, environment: Examined, limit: float) -> Result:
    backend = _BACKENDS[kind]
    environ = dict(environment.environ)
    if interface := _LOOPBACK.get(environment.interpreter.platform):
        # Otherwise gloo listens on the address of the host's name, which in a container may not resolve.
        environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        # Not as_uri: torch does not decode the path.
        meeting = f"file:///{Path(folder, 'store').as_posix().lstrip('/')}"
        arguments = [("all-reduce", kind, backend, str(rank), str(size), meeting) for rank in range(size)]
        ranks = [stack.enter_context(Running(command(environment, *it), environ)) for it in arguments]
        outcomes = _outcomes(ranks, limit)

    if any(outcome.answers.get("unavailable") for outcome in outcomes):
        return Result("collectives", "skipped", f"this torch was built without {backend}")
    what = f"the {backend} all-reduce"
    # A process that failed explains more than the one that was left waiting for it.
    for outcome in sorted(outcomes, key=lambda outcome: outcome.status is None):
        if not _sums(outcome):
            alone = ("all-reduce", kind, backend, "0", "1", "tcp://127.0.0.1:29500")
            return failure("collectives", what, outcome, environment, *alone)
    among = "between two processes" if size == 2 else "in one process, as there is one device"
    return _verdict(what, among, size, [total for outcome in outcomes for total in _sums(outcome)])


def _through_xla(environment: Examined, limit: float) -> Result:
    # torch_xla starts a replica for each device. On the CPU they are threads, each of which compiles its own
    # program, and XLA aborts when two programs meet in an all-reduce.
    environ = {**environment.environ, **({"CPU_NUM_DEVICES": "1"} if environment.xla_device == "cpu" else {})}
    outcome = run(command(environment, "all-reduce-xla"), environ, limit)
    sums = _sums(outcome)
    if not sums or outcome.status is None or "error" in outcome.answers:
        return failure("collectives", "the xla all-reduce", outcome, environment, "all-reduce-xla")
    size = max(len(sums), outcome.answers["replicas"])
    return _verdict(
        "the xla all-reduce", f"over {size} replicas" if size > 1 else "in one replica", size, sums
    )


def _outcomes(ranks: Sequence[Running], limit: float) -> list[Completed]:
    """Waits for all the processes, or for the first to fail: the others would wait for it in vain."""
    deadline = time.monotonic() + limit
    while time.monotonic() < deadline:
        statuses = [rank.status for rank in ranks]
        if None not in statuses or any(statuses):
            break
        time.sleep(_POLL_SECONDS)
    return [rank.outcome(limit) for rank in ranks]


def _sums(outcome: Completed) -> list[float]:
    return [value for key, value in outcome.answers.items() if key.startswith("sum ")]


def _verdict(what: str, among: str, size: int, sums: Sequence[float]) -> Result:
    """Rank n gives n + 1, and each must get the total."""
    expected = sum(range(size + 1))
    if all(total == expected for total in sums):
        return Result("collectives", "ok", f"{what} is right {among}")
    fix = "suspect the link between the devices; with nccl, try NCCL_P2P_DISABLE=1"
    return Result("collectives", "failed", f"{what} gave {list(sums)}, where each should be {expected}", fix)
