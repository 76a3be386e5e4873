"""The environment under examination, and the result of one check."""

from __future__ import annotations

from pathlib import Path
from typing import Iterable, Literal, Mapping

import attrs

from agent_torch.environment.distributions import Distribution, distributions
from agent_torch.environment.interpreter import Interpreter, inspect_interpreter
from agent_torch.facts.stack import XLA
from agent_torch.model.settings import Settings
from agent_torch.model.wheel import Installed
from agent_torch.model.worker import Worker
from agent_torch.projects.xla.variables import variables_for

Status = Literal["ok", "warning", "failed", "skipped"]

MAX_ERROR_LENGTH = 400


@attrs.frozen
class Examined:
    """``environ`` is what a task would get, with the XLA variables."""

    interpreter: Interpreter
    worker: Worker
    distributions: Mapping[str, Distribution]
    packages: Mapping[str, Installed]
    environ: Mapping[str, str] = attrs.field(repr=False)

    @property
    def torch(self) -> Installed:
        return self.packages["torch"]

    @property
    def torch_kind(self) -> str | None:
        """cpu, cuda, rocm or xpu; None if the installed torch does not tell."""
        return self.torch.backend.kind if self.torch.backend else None

    @property
    def xla_device(self) -> str | None:
        """tpu, cuda, cpu or another vendor's name; None without torch_xla, or if nothing selects a device."""
        if XLA.name not in self.packages:
            return None
        if selected := self.environ.get("PJRT_DEVICE", "").lower():
            return "cuda" if selected == "gpu" else selected
        selectors = {"XRT_TPU_CONFIG": "tpu", "GPU_NUM_DEVICES": "cuda", "XRT_DEVICE_MAP": "cpu"}
        return next((device for name, device in selectors.items() if self.environ.get(name)), None)

    @property
    def xla_hardware(self) -> str:
        """What an XLA runtime would drive."""
        return self.xla_device or self.worker.accelerator

    @property
    def install(self) -> str:
        """The command that most fixes recommend."""
        return f"`agent-torch install FILE --python {self.interpreter.executable}`"

    @property
    def xla_install(self) -> str:
        return f"`agent-torch xla install --python {self.interpreter.executable}`"

    def present(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self.packages]

    def with_version(self, name: str) -> str:
        return f"{name} {self.packages[name].version}"

    def script(self, name: str, *arguments: str) -> list[str]:
        """Make the command that runs one of our scripts in the environment."""
        return [self.interpreter.executable, str(Path(__file__).parent / "scripts" / name), *arguments]


def examine(python: str, worker: Worker, settings: Settings, environ: Mapping[str, str]) -> Examined:
    """Read the environment of a Python, as a task with these settings and variables would find it."""
    interpreter = inspect_interpreter(python, environ)
    found = distributions(interpreter)
    packages = {name: distribution.installed for name, distribution in found.items()}
    environ = {**environ, **variables_for(packages, worker, settings, environ)}
    return Examined(interpreter, worker, found, packages, environ)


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
