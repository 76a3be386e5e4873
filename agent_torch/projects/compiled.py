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
from agent_torch.model.versions import series
from agent_torch.projects.protocol import Part, Project, loads_beside
from agent_torch.projects.query import Query
from agent_torch.projects.rewriting import RewriteContext


class Compiled(Project):
    def check_release(self, query: Query, torch: Version) -> None:
        for line, label in query.request.prebuilt.items():
            if label.torch != series(torch):
                raise _built_for(line, label)

    def select(self, query: Query, build: Build) -> Part:
        if build.source is Source.OWN:
            return Part()
        for line, label in query.request.prebuilt.items():
            if not loads_beside(label, build, "cpu", build.kind):
                raise _built_for(line, label)
        return Part()

    def rewrite(self, context: RewriteContext, line: Line) -> Entry:
        if not line.installs or not _differs_from_the_record(context):
            return keep(line)
        message = (
            f"{line.name} ({line.location}) is built for one torch or CUDA, and may not install or load "
            f"with {context.torch}; check that it has such a build"
        )
        return keep(line, Code.FOREIGN_BUILD.warning(message))


PROJECT = Compiled


def _differs_from_the_record(context: RewriteContext) -> bool:
    """Whether we have chosen another back end than the recorded one, or another release than the pinned."""
    choice = context.choice
    if choice is None or choice.torch.source is Source.OWN:
        return False
    return not context.as_recorded if context.request.torch.pin else choice.backend != choice.recorded


def _built_for(line: Line, label: Label) -> Unfit:
    return Unfit(Cause.COMPANION, f"{line.name} ({line.location}) is built for {label}")
