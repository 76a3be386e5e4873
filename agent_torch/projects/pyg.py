"""PyG's extensions, which have a find-links page for each torch and CUDA."""

from __future__ import annotations

import re
from typing import Any
from urllib.parse import unquote

from agent_torch.model.entry import Entry, keep, replace
from agent_torch.model.findings import Code
from agent_torch.model.line import Line, Option, requirement_line
from agent_torch.model.versions import CPU
from agent_torch.projects.base import Context, Project


class PyG(Project):
    def rewrite(self, context: Context, line: Line) -> Entry:
        build = context.build
        if not (build and build.backend):
            return keep(line)
        torch, backend = build.version, build.backend if build.backend.kind == "cuda" else CPU
        new, pin = line, None if line.url else line.pin
        if pin and pin.local not in (None, f"pt{torch.major}{torch.minor}{backend}"):
            if context.request.hash_locked:
                message = f"{line.requirement} is built for another torch than {context.torch}"
                return keep(line, Code.FOREIGN_BUILD.warning(message))
            parts: dict[str, Any] = {"extras": line.extras, "marker": line.marker, "options": line.options}
            new = requirement_line(line.name or "", f"=={pin.public}", **parts)
        new = self._with_page(new, f"{torch.base_version}+{backend}")
        if new is line:
            return keep(line)
        idle = Code.IDLE_ACCELERATOR.warning(
            f"PyG has no {build.backend} builds; its extensions will use the CPU"
        )
        return replace(
            line, new, f"PyG's builds for {context.torch}", None if backend == build.backend else idle
        )

    def _with_page(self, line: Line, build: str) -> Line:
        for option in line.options:
            page = re.sub(self.facts.pattern or "", rf"\g<1>{build}\g<2>", option.value, flags=re.IGNORECASE)
            if option.name == "--find-links" and unquote(page) != unquote(option.value):
                moved = Option(option.name, page, option.text.replace(option.value, page))
                options = tuple(moved if each is option else each for each in line.options)
                line = line.with_part(option.text, moved.text, options=options)
        return line


PROJECT = PyG
