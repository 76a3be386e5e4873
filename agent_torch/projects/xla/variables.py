"""Which device XLA computes on, and the environment variables that tell torch_xla so."""

from __future__ import annotations

from typing import Mapping

from agent_torch.facts.releases import xla_releases
from agent_torch.facts.stack import XLA, other_xla_user
from agent_torch.model.settings import Settings
from agent_torch.model.versions import CPU, distance, series
from agent_torch.model.wheel import Installed
from agent_torch.model.worker import Worker

CUDA_PLUGIN = "torch-xla-cuda-plugin"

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


def device_for(settings: Settings, worker: Worker, *, has_cuda: bool) -> str:
    """Choose tpu, cuda or cpu."""
    if settings.xla_device != "auto":
        return settings.xla_device
    if worker.accelerator == "tpu":
        return "tpu"
    return "cuda" if has_cuda else "cpu"


def variables_for(
    installed: Mapping[str, Installed], worker: Worker, settings: Settings, environ: Mapping[str, str]
) -> dict[str, str]:
    """Tell what to add to ``environ`` for a task in this environment; never a name that it has already."""
    if XLA.name not in installed or settings.xla == "off":
        return {}
    if other_xla_user(claimants(installed)):
        return {}
    device = device_for(settings, worker, has_cuda=_may_use_cuda(installed, worker))
    variables = _selectors(installed[XLA.name], device)
    if any(environ[name] != variables.get(name) for name in _DEVICE_SELECTORS if name in environ):
        # The user has chosen another device, and the rest of ours would contradict it.
        return {}
    if device == "cuda":
        variables["GPU_NUM_DEVICES"] = str(max(len(worker.devices), 1))
        if CUDA_PLUGIN in installed:
            variables["XLA_REGISTER_INSTALLED_PLUGINS"] = "1"
    return {name: value for name, value in variables.items() if name not in environ}


def _selectors(xla: Installed, device: str) -> dict[str, str]:
    """Give the variables that tell this torch_xla its device."""
    release = series(xla.version)
    if release < (2, 0) or xla.version.local == "xrt":
        return dict(_XRT[device])
    if device == "cuda" and release < (2, 2):
        return {"PJRT_DEVICE": "GPU"}
    return {"PJRT_DEVICE": device.upper()}


def claimants(installed: Mapping[str, Installed]) -> list[str]:
    """List the installed packages whose claim on the device counts, if they have one.

    Images ship JAX and TensorFlow whether or not a task uses them. Neuron is there only for its hardware.
    """
    return [name for name, package in installed.items() if "neuron" in name or not package.inherited]


def _may_use_cuda(installed: Mapping[str, Installed], worker: Worker) -> bool:
    """Guess by its company whether torch_xla is a CUDA build, which has the plain one's name and version."""
    xla, torch, known = installed[XLA.name], installed.get("torch"), xla_releases()
    if worker.accelerator != "cuda":
        return False
    if CUDA_PLUGIN in installed or "/cuda/" in xla.url:
        return True
    if torch and torch.backend == CPU:
        return False
    return bool(known[min(known, key=lambda release: distance(release, xla.version))].cuda)
