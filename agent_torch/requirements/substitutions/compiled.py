"""Packages that are built for one torch or one CUDA, and that we cannot choose again: they get a warning."""

from __future__ import annotations

import re
from urllib.parse import unquote

from agent_torch.inputs.line import Line
from agent_torch.requirements.edit import Edit, Substitution, keep

_COMPILED = re.compile(
    r"flash-attn(-3)?|flashinfer(-python)?|cupy-(cuda|rocm).+|spconv-cu\d+|intel-extension-for-pytorch"
    r"|oneccl-bind-pt|mmcv(-full)?|apex|natten|vllm|torch-tensorrt|fbgemm-gpu|transformer-engine(-.+)?"
)
_BUILD_IN_A_VERSION = re.compile(r"\+[\w.]{0,60}?(cu\d\d|rocm\d|xpu|torch\d|pt\d\d)", re.IGNORECASE)


class CompiledElsewhere(Substitution):
    def match(self, line: Line) -> bool:
        if not line.name or line.constraint or not self._build_changed:
            return False
        source = unquote(line.url.rpartition("/")[2]) if line.url else line.versions
        return bool(_COMPILED.fullmatch(line.name) or _BUILD_IN_A_VERSION.search(source))

    def replace(self, line: Line) -> Edit:
        return keep(
            f"{line.name} ({line.location}) is built for one torch or CUDA, and may not install or load "
            f"with {self.context.torch}; check that it has such a build"
        )

    @property
    def _build_changed(self) -> bool:
        choice = self.context.choice
        moved = self.context.request.torch.pin is not None and not choice.as_pinned
        return choice.torch.source != "own" and (moved or choice.backend != choice.recorded)
