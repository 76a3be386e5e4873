"""The checks that run torch, alone or as the ranks of an all-reduce, each with a time limit."""

from __future__ import annotations

import contextlib
import re
import tempfile
import time
from pathlib import Path
from typing import Iterator, Sequence

from agent_torch.doctor.examined import MAX_ERROR_LENGTH, Examined, Result
from agent_torch.environment.programs import Completed, Running, run
from agent_torch.facts.stack import XLA
from agent_torch.model.credentials import excerpt

# A first import from a slow disk can take more than a minute.
TIME_LIMIT = 300.0
_TORCH_DEVICES = {"cuda": "cuda", "rocm": "cuda", "xpu": "xpu"}
_NO_DEVICE_FIXES = {
    "cuda": "see that `nvidia-smi` lists the GPU, and that CUDA_VISIBLE_DEVICES lets it through",
    "rocm": "see that `rocminfo` lists the GPU for this user, and that HIP_VISIBLE_DEVICES lets it through",
    "xpu": "install Intel's Level Zero driver, and give this user access to /dev/dri",
    "tpu": "see that no other process holds the TPU, and that this user may open /dev/accel* or /dev/vfio/*",
    "cpu": "see that PJRT_DEVICE and CPU_NUM_DEVICES are what you mean",
}

_SCRIPT = "exercise_torch.py"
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


def running_checks(environment: Examined, time_limit: float = TIME_LIMIT) -> list[Result]:
    """Run torch on each type of device."""
    if "torch" not in environment.packages:
        return [Result("compute", "skipped", "there is no torch to run")]
    return list(_checks(environment, time_limit))


def _checks(environment: Examined, limit: float) -> Iterator[Result]:
    devices = list(_device_types(environment))
    for device in devices:
        outcome = run(environment.script(_SCRIPT, "compute", device), environment.environ, limit)
        found = outcome.answers.get("devices")
        if found is not None and device not in ("cpu", "mps"):
            yield _device_count(device, len(found), environment)
        if found == []:
            continue
        computed = _computation(device, outcome, environment)
        yield computed
        if computed.status == "ok":
            yield from _numpy(outcome, environment)
            if device == "xla":
                yield _all_reduce_in_xla(environment, limit)
            elif device in _BACKENDS:
                yield _all_reduce(device, len(outcome.answers["devices"]), environment, limit)
        elif device == "cpu":
            return
    accelerator = environment.worker.accelerator
    is_used = _TORCH_DEVICES.get(accelerator) in devices or environment.xla_device == accelerator
    if accelerator in _TORCH_DEVICES and not is_used:
        message = f"this worker's {accelerator} devices stay idle: torch is a {environment.torch_kind} build"
        yield Result("devices", "warning", message, f"run {environment.install}")


def _device_types(environment: Examined) -> Iterator[str]:
    """List torch's names for the devices to try."""
    worker = environment.worker
    yield "cpu"
    if worker.os == "macos":
        yield "mps"
    if worker.accelerator in _TORCH_DEVICES and environment.torch_kind in (worker.accelerator, None):
        yield _TORCH_DEVICES[worker.accelerator]
    if XLA.name in environment.packages:
        yield "xla"
    elif worker.accelerator == "tpu" and environment.present(XLA.need_torch):
        yield "tpu"


def _device_count(device: str, count: int, environment: Examined) -> Result:
    worker, is_xla = environment.worker, device == "xla"
    hardware = environment.xla_hardware if is_xla else worker.accelerator
    seen = f"{'torch_xla' if is_xla else 'torch'} sees {count} {hardware} device{'s' * (count != 1)}"
    # More is no fault: some chips show as two devices.
    present = len(worker.devices) if hardware == worker.accelerator else 0
    fix = _NO_DEVICE_FIXES.get(hardware, _NO_DEVICE_FIXES["cpu"])
    if not count:
        return Result("devices", "failed", seen, fix)
    if count >= present:
        return Result("devices", "ok", seen)
    if (device, hardware) == ("xla", "cuda") and environment.packages[XLA.name].version.release < (2, 3):
        fix = "before 2.3 torch_xla shows one GPU to a process: start one for each GPU, or upgrade"
    return Result("devices", "warning", f"{seen}, and the worker has {present}", fix)


def _computation(device: str, outcome: Completed, environment: Examined) -> Result:
    answers = outcome.answers
    if answers.get("wrong"):
        message = f"a matrix product or a convolution on {answers['device']} gave wrong numbers"
        fix = "unset HSA_OVERRIDE_GFX_VERSION and the like; if that does not help, suspect the device"
        return Result("compute", "failed", message, fix)
    if answers.get("finished"):
        devices = ", ".join(answers["devices"])
        return Result("compute", "ok", f"a matrix product and a convolution are right on {devices}")
    what = "importing torch"
    if "device" in answers:
        what = f"computing on {answers['device']}"
    elif "imported" in answers:
        what = "starting torch_xla" if device == "xla" else f"starting {device}"
    return _failure("compute", what, outcome, environment, "compute", device)


def _numpy(outcome: Completed, environment: Examined) -> Iterator[Result]:
    numpy, error = environment.packages.get("numpy"), outcome.answers.get("numpy_error")
    if numpy and error:
        fix = 'pip install "numpy<2"' if numpy.version.major >= 2 else "pip install --upgrade numpy"
        yield Result("numpy", "warning", f"torch cannot use numpy {numpy.version}: {error}", fix)


def _failure(check: str, what: str, outcome: Completed, environment: Examined, *arguments: str) -> Result:
    """Explain a run that has failed. ``arguments`` repeat it, for errors that we know no fix for."""
    error = outcome.answers.get("error")
    summary = f"failed: {excerpt(' '.join(error.split()), MAX_ERROR_LENGTH)}" if error else outcome.failure
    fix = f"run `{' '.join(environment.script(_SCRIPT, *arguments))}` to see the whole error"
    if outcome.status is None:
        fix = "see whether another process holds the device, or the driver hangs"
    if known := next((known for pattern, known in _FIXES if re.search(pattern, error or summary)), None):
        fix = known.format(xla=environment.xla_install, install=environment.install)
    return Result(check, "failed", f"{what} {summary}", fix)


def _all_reduce(device: str, count: int, environment: Examined, limit: float) -> Result:
    # Two processes cannot share one GPU.
    size = 2 if device == "cpu" else min(count, 2)
    backend = _BACKENDS[device]
    environ = dict(environment.environ)
    if interface := _LOOPBACK.get(environment.interpreter.platform):
        # Otherwise gloo listens on the address of the host's name, which in a container may not resolve.
        environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        # Not as_uri: torch does not decode the path.
        meeting = f"file:///{Path(folder, 'store').as_posix().lstrip('/')}"
        start = environment.script(_SCRIPT, "all-reduce", device, backend)
        commands = [[*start, str(rank), str(size), meeting] for rank in range(size)]
        ranks = [stack.enter_context(Running(command, environ)) for command in commands]
        outcomes = _outcomes(ranks, limit)

    if any(outcome.answers.get("unavailable") for outcome in outcomes):
        return Result("collectives", "skipped", f"this torch was built without {backend}")
    what = f"the {backend} all-reduce"
    # A process that failed explains more than the one that was left waiting for it.
    for outcome in sorted(outcomes, key=lambda outcome: outcome.status is None):
        if not _sums(outcome):
            alone = ("all-reduce", device, backend, "0", "1", "tcp://127.0.0.1:29500")
            return _failure("collectives", what, outcome, environment, *alone)
    among = "between two processes" if size == 2 else "in one process, as there is one device"
    return _verdict(what, among, size, [total for outcome in outcomes for total in _sums(outcome)])


def _all_reduce_in_xla(environment: Examined, limit: float) -> Result:
    # torch_xla starts a replica for each device. On the CPU they are threads, each of which compiles its own
    # program, and XLA aborts when two programs meet in an all-reduce.
    environ = {**environment.environ, **({"CPU_NUM_DEVICES": "1"} if environment.xla_device == "cpu" else {})}
    outcome = run(environment.script(_SCRIPT, "all-reduce-xla"), environ, limit)
    what, sums = "the xla all-reduce", _sums(outcome)
    has_finished = outcome.status is not None and "error" not in outcome.answers
    if not (sums and has_finished):
        return _failure("collectives", what, outcome, environment, "all-reduce-xla")
    size = max(len(sums), outcome.answers["replicas"])
    return _verdict(what, f"over {size} replicas" if size > 1 else "in one replica", size, sums)


def _outcomes(ranks: Sequence[Running], limit: float) -> list[Completed]:
    """Wait for all the processes, or for the first to fail: the others would wait for it in vain."""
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
    """Judge the sums. Rank n gives n + 1, and each must get the total."""
    expected = sum(range(size + 1))
    if all(total == expected for total in sums):
        return Result("collectives", "ok", f"{what} is right {among}")
    fix = "suspect the link between the devices; with nccl, try NCCL_P2P_DISABLE=1"
    return Result("collectives", "failed", f"{what} gave {list(sums)}, where each should be {expected}", fix)
