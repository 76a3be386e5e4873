"""Parts of an XLA runtime for another device or release than the choice has."""

from __future__ import annotations

import functools

from agent_torch.inputs.line import Line
from agent_torch.model.names import LIBTPU, brings_own_xla
from agent_torch.requirements.edit import Edit, Substitution, drop, keep

_CUDA_PLUGIN = "torch-xla-cuda-plugin"


class OtherXlaRuntimes(Substitution):
    def match(self, line: Line) -> bool:
        return line.name in (*LIBTPU, _CUDA_PLUGIN) and self.context.settings.xla != "off"

    def replace(self, line: Line) -> Edit:
        choice = self.context.choice
        runtime = choice.pick("torch-xla")
        if line.name == _CUDA_PLUGIN:
            if runtime is None or (choice.xla_device == "cuda" and runtime.source in ("own", "installed")):
                return keep()
            return drop(f"{runtime} has no CUDA plugin for this worker")
        if libtpu := next(filter(None, map(choice.pick, LIBTPU)), None):
            return drop(f"{libtpu} takes its place")
        on_a_tpu = choice.xla_device == "tpu" or (
            runtime is None and self.context.worker.accelerator == "tpu"
        )
        if on_a_tpu or self._has_other_user:
            return keep()
        return drop("nothing drives a TPU on this worker")

    @functools.cached_property
    def _has_other_user(self) -> bool:
        return brings_own_xla(self.context.request.projects)
