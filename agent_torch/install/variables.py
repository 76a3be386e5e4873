"""The environment variables that tell torch_xla which device to use."""

from __future__ import annotations

from typing import Iterable, Mapping

from agent_torch.environment.distributions import installed_packages
from agent_torch.model.backend import CPU
from agent_torch.model.names import brings_own_xla
from agent_torch.model.settings import Settings
from agent_torch.model.wheel import Installed
from agent_torch.model.worker import Worker

_DEVICE_SELECTORS = ("PJRT_DEVICE", "XRT_TPU_CONFIG", "XRT_DEVICE_MAP", "XRT_WORKERS")
# Before 2.0 the runtime was XRT, which finds its devices through a service in the same process.
_XRT = {
    "tpu": {"XRT_TPU_CONFIG": "localservice;0;localhost:51011"},
    "cuda": {},
    "cpu": {
        "XRT_DEVICE_MAP": "CPU:0;/job:localservice/replica:0/task:0/device:XLA_CPU:0",
        "XRT_WORKERS": "localservice:0;grpc://localhost:51011",
    },
}


def task_variables(
    python: str, worker: Worker, settings: Settings, environ: Mapping[str, str]
) -> dict[str, str]:
    """What to add to ``environ`` for a task in this environment; never a name that it has already."""
    return variables_for(installed_packages(python), worker, settings, environ)


def variables_for(
    installed: Mapping[str, Installed], worker: Worker, settings: Settings, environ: Mapping[str, str]
) -> dict[str, str]:
    xla = installed.get("torch-xla")
    if not xla or settings.xla == "off" or other_xla_user(installed.values()):
        return {}
    device = _device(installed, worker, settings)
    release = xla.version.release[:2]
    if release < (2, 0) or xla.version.local == "xrt":
        variables = dict(_XRT[device])
    else:
        variables = {"PJRT_DEVICE": "GPU" if device == "cuda" and release < (2, 2) else device.upper()}
    if any(name in environ and environ[name] != variables.get(name) for name in _DEVICE_SELECTORS):
        # The user has chosen another device, and the rest of ours would contradict it.
        return {}
    if device == "cuda":
        variables["GPU_NUM_DEVICES"] = str(len(worker.devices) or 1)
        if "torch-xla-cuda-plugin" in installed:
            variables["XLA_REGISTER_INSTALLED_PLUGINS"] = "1"
    return {name: value for name, value in variables.items() if name not in environ}


def other_xla_user(packages: Iterable[Installed]) -> str | None:
    """A package with its own claim on libtpu and ``PJRT_DEVICE``.

    Images ship JAX and TensorFlow whether or not a task uses them. Neuron is there only for its hardware.
    """
    for package in packages:
        if brings_own_xla([package.name]) and ("neuron" in package.name or not package.inherited):
            return package.name
    return None


def _device(installed: Mapping[str, Installed], worker: Worker, settings: Settings) -> str:
    if settings.xla_device != "auto":
        return settings.xla_device
    if worker.accelerator == "tpu":
        return "tpu"
    if worker.accelerator == "cuda" and _may_have_cuda(installed):
        return "cuda"
    return "cpu"


def _may_have_cuda(installed: Mapping[str, Installed]) -> bool:
    """A CUDA build of torch_xla has the plain one's name and version, so this goes by its company."""
    xla, torch = installed["torch-xla"], installed.get("torch")
    if "torch-xla-cuda-plugin" in installed or "/cuda/" in (xla.url or ""):
        return True
    release = xla.version.release[:2]
    return (release < (2, 6) or release == (2, 7)) and not (torch and torch.backend == CPU)
