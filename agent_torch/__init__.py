"""Rewrite torch requirements to the wheels that run on this worker.

``__all__`` is the whole public interface. Its names are imported on first use, to keep start-up short.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from agent_torch.api import detect, enqueue, matrix, resolve
    from agent_torch.fleet.matrix import Matrix
    from agent_torch.model.errors import AgentTorchError, CheckError, InputError, InstallError, NoBuildError
    from agent_torch.model.worker import Worker
    from agent_torch.plan import Plan

__version__ = "1.4.0"
__all__ = [
    "AgentTorchError",
    "CheckError",
    "InputError",
    "InstallError",
    "Matrix",
    "NoBuildError",
    "Plan",
    "Worker",
    "detect",
    "enqueue",
    "matrix",
    "resolve",
]

_MODULES = {
    **dict.fromkeys(["detect", "enqueue", "matrix", "resolve"], "api"),
    "Matrix": "fleet.matrix",
    "Plan": "plan",
    "Worker": "model.worker",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES.get(name, 'model.errors')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
