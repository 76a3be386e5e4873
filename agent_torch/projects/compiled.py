"""Packages that are built for one torch or one CUDA, and that we cannot choose again.

One whose suffix or wheel names its torch holds the choice to that. Any other gets a warning.
"""

from __future__ import annotations

from packaging.version import Version

from agent_torch.model.choice import Build, Cause, Source, Unfit
from agent_torch.model.entry import Entry, keep
from agent_torch.model.findings import Code
from agent_torch.model.labels import Label
from agent_torch.model.line import Line
from agent_torch.model.versions import Backend, series
from agent_torch.projects.base import Part, Project, Query, RewriteContext


class Compiled(Project):
    def check_release(self, query: Query, torch: Version) -> None:
        for line, label in query.request.prebuilt.items():
            if label.torch != series(torch):
                raise _built_for(line, label)

    def select(self, query: Query, build: Build) -> Part:
        if build.source is Source.OWN or build.backend is None:
            return Part()
        for line, label in query.request.prebuilt.items():
            if not _loads_beside(label, build.backend):
                raise _built_for(line, label)
        return Part()

    def rewrite(self, context: RewriteContext, line: Line) -> Entry:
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


def _loads_beside(label: Label, backend: Backend) -> bool:
    """A CPU build loads beside any torch, and a CUDA build beside any of its major version."""
    if label.kind == "cuda":
        return backend.kind == "cuda" and backend.toolkit[:1] == label.toolkit[:1]
    return label.kind in ("", "cpu", backend.kind)


def _built_for(line: Line, label: Label) -> Unfit:
    return Unfit(Cause.COMPANION, f"{line.name} ({line.location}) is built for {label}")
