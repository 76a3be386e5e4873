"""The checks that run torch, each in processes of its own and with a time limit."""

from __future__ import annotations

from typing import Iterator, Mapping

from agent_torch.doctor import exercise
from agent_torch.doctor.examined import Examined, Result, examine
from agent_torch.environment.programs import Completed, run
from agent_torch.model.worker import Worker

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


def running_checks(
    python: str, worker: Worker, environ: Mapping[str, str], time_limit: float = TIME_LIMIT
) -> list[Result]:
    """``environ`` is the task's; the XLA variables that it lacks are added."""
    environment = examine(python, worker, environ)
    if "torch" not in environment.distributions:
        return [Result("compute", "skipped", "there is no torch to run")]
    return list(_checks(environment, time_limit))


def _checks(environment: Examined, limit: float) -> Iterator[Result]:
    for kind in _device_kinds(environment):
        outcome = run(exercise.command(environment, "compute", kind), environment.environ, limit)
        devices = outcome.answers.get("devices")
        if kind == "mps" and devices == []:
            continue
        if devices is not None and kind not in ("cpu", "mps"):
            yield _device_count(kind, len(devices), environment)
            if not devices:
                continue
        computed = _computation(kind, outcome, environment)
        yield computed
        if computed.status == "ok":
            yield from _numpy(outcome, environment)
            yield from exercise.check_all_reduce(kind, len(devices or ()), environment, limit)
        elif kind == "cpu":
            return
    accelerator = environment.worker.accelerator
    if accelerator in _TORCH_DEVICES and not _uses_gpu(environment) and environment.xla_device != accelerator:
        message = f"this worker's {accelerator} devices stay idle: torch is a {environment.torch_kind} build"
        yield Result("devices", "warning", message, f"run {environment.command('install FILE')}")


def _device_kinds(environment: Examined) -> Iterator[str]:
    """torch's names for the devices to try."""
    worker = environment.worker
    yield "cpu"
    if worker.os == "macos":
        yield "mps"
    if _uses_gpu(environment):
        yield _TORCH_DEVICES[worker.accelerator]
    if "torch-xla" in environment.distributions:
        yield "xla"
    elif "torch-tpu" in environment.distributions and worker.accelerator == "tpu":
        yield "tpu"


def _uses_gpu(environment: Examined) -> bool:
    accelerator = environment.worker.accelerator
    return accelerator in _TORCH_DEVICES and environment.torch_kind in (accelerator, None)


def _device_count(kind: str, count: int, environment: Examined) -> Result:
    worker = environment.worker
    hardware = (environment.xla_device if kind == "xla" else None) or worker.accelerator
    seen = f"{'torch_xla' if kind == 'xla' else 'torch'} sees {count} {hardware} device{'s' * (count != 1)}"
    # More is no fault: some chips show as two devices.
    present = len(worker.devices) if hardware == worker.accelerator else 0
    fix = _NO_DEVICE_FIXES.get(hardware, _NO_DEVICE_FIXES["cpu"])
    if not count:
        return Result("devices", "failed", seen, fix)
    if count >= present:
        return Result("devices", "ok", seen)
    if kind == "xla" and hardware == "cuda" and environment.packages["torch-xla"].version.release < (2, 3):
        fix = "before 2.3 torch_xla shows one GPU to a process: start one for each GPU, or upgrade"
    return Result("devices", "warning", f"{seen}, and the worker has {present}", fix)


def _computation(kind: str, outcome: Completed, environment: Examined) -> Result:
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
        what = "starting torch_xla" if kind == "xla" else f"starting {kind}"
    return exercise.failure("compute", what, outcome, environment, "compute", kind)


def _numpy(outcome: Completed, environment: Examined) -> Iterator[Result]:
    numpy, error = environment.packages.get("numpy"), outcome.answers.get("numpy_error")
    if numpy and error:
        fix = 'pip install "numpy<2"' if numpy.version.major >= 2 else "pip install --upgrade numpy"
        yield Result("numpy", "warning", f"torch cannot use numpy {numpy.version}: {error}", fix)
