"""Packages that are built for one torch or one CUDA, and that we cannot choose again: they get a warning."""

from __future__ import annotations

from agent_torch.model.choice import Source
from agent_torch.model.entry import Entry, keep
from agent_torch.model.findings import Code
from agent_torch.model.line import Line
from agent_torch.projects.base import Context, Project


class Compiled(Project):
    def rewrite(self, context: Context, line: Line) -> Entry:
        choice = context.choice
        if choice is None or choice.torch.source is Source.OWN or not line.installs:
            return keep(line)
        has_moved = context.request.torch.pin is not None and not choice.as_pinned
        if not has_moved and choice.backend == choice.recorded:
            return keep(line)
        message = (
            f"{line.name} ({line.location}) is built for one torch or CUDA, and may not install or load "
            f"with {context.torch}; check that it has such a build"
        )
        return keep(line, Code.FOREIGN_BUILD.warning(message))


PROJECT = Compiled
