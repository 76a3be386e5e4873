"""PyG's extensions, which have a find-links page for each torch and CUDA."""

from __future__ import annotations

import re

from agent_torch.inputs.line import Line
from agent_torch.model.backend import CPU
from agent_torch.model.versions import pinned_version
from agent_torch.requirements.edit import Edit, Substitution, keep, replace, requirement

_PAGE = re.compile(r"((?:data\.pyg\.org|pytorch-geometric\.com)/whl/torch-)[\w.%+]+(\.html)", re.IGNORECASE)
_EXTENSIONS = ("pyg-lib", "torch-scatter", "torch-sparse", "torch-cluster", "torch-spline-conv")


class PyG(Substitution):
    def match(self, line: Line) -> bool:
        if self.context.choice.torch.version is None or self.context.backend is None:
            return False
        return self._has_suffix(line) or any(map(_PAGE.search, line.values("--find-links")))

    def replace(self, line: Line) -> Edit:
        context, code, warning = self.context, line.code, None
        torch, backend = context.choice.torch.version, context.backend
        assert torch and backend
        build = backend if backend.kind == "cuda" else CPU
        version = pinned_version(line)
        if version and version.local and version.local != f"pt{torch.major}{torch.minor}{build}":
            if context.request.hash_locked:
                return keep(f"{line.requirement} is built for another torch than {context.torch}")
            options = "".join(f" {option.text}" for option in line.options)
            code = requirement(line.name or "", line.extras, f"=={version.public}", line.marker) + options
        code = _PAGE.sub(rf"\g<1>{torch.base_version}+{build}\g<2>", code)
        if code.replace("%2B", "+") == line.code.replace("%2B", "+"):
            return keep()
        if build != backend:
            warning = f"PyG has no {backend} builds; its extensions will use the CPU"
        return replace(code, f"PyG's builds for {context.torch}", warning)

    def _has_suffix(self, line: Line) -> bool:
        return line.name in _EXTENSIONS and not line.url and "+" in line.versions
