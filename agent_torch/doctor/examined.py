"""The environment under examination, and the result of one check."""

from __future__ import annotations

from typing import Literal, Mapping

import attrs

from agent_torch.environment.distributions import Distribution, distributions
from agent_torch.environment.interpreter import Interpreter, inspect_interpreter
from agent_torch.model.settings import Settings
from agent_torch.model.wheel import Installed
from agent_torch.model.worker import Worker
from agent_torch.projects.xla.variables import variables_for

Status = Literal["ok", "warning", "failed", "skipped"]


@attrs.frozen(kw_only=True)
class Examined:
    """``environ`` is what a task would get, with the XLA variables."""

    interpreter: Interpreter
    worker: Worker
    distributions: Mapping[str, Distribution]
    environ: Mapping[str, str] = attrs.field(repr=False)

    @property
    def packages(self) -> dict[str, Installed]:
        return {name: distribution.installed for name, distribution in self.distributions.items()}

    @property
    def torch(self) -> Installed:
        return self.distributions["torch"].installed

    @property
    def torch_kind(self) -> str | None:
        """cpu, cuda, rocm or xpu; None if the installed torch does not tell."""
        return self.torch.backend.kind if self.torch.backend else None

    @property
    def xla_device(self) -> str | None:
        """tpu, cuda, cpu or another vendor's name; None without torch_xla, or if nothing selects a device."""
        if "torch-xla" not in self.distributions:
            return None
        if selected := self.environ.get("PJRT_DEVICE", "").lower():
            return "cuda" if selected == "gpu" else selected
        selectors = {"XRT_TPU_CONFIG": "tpu", "GPU_NUM_DEVICES": "cuda", "XRT_DEVICE_MAP": "cpu"}
        return next((device for name, device in selectors.items() if self.environ.get(name)), None)

    def command(self, subcommand: str) -> str:
        return f"`agent-torch {subcommand} --python {self.interpreter.executable}`"


def examine(python: str, worker: Worker, environ: Mapping[str, str]) -> Examined:
    interpreter = inspect_interpreter(python, environ)
    found = distributions(interpreter)
    installed = {name: distribution.installed for name, distribution in found.items()}
    variables = variables_for(installed, worker, Settings(), environ)
    return Examined(
        interpreter=interpreter, worker=worker, distributions=found, environ={**environ, **variables}
    )


@attrs.frozen
class Result:
    """What one check has found.

    check: a stable name for programs.
    fix: every warning and failure has one.
    optional: it is about an extension's part that torch, its companions and XLA load without.
    """

    check: str
    status: Status
    message: str
    fix: str | None = None
    optional: bool = False
