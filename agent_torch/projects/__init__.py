"""The packages that go with torch, behind one protocol.

Here a *project* is what one file of ``data/projects`` describes: a package, or a few that go together. The
file names the module whose ``PROJECT`` class has its rules. That module is imported only when a list, or the
worker, brings such a package in. A *kind* is always that of a back end: cpu, cuda, rocm or xpu.
"""

from __future__ import annotations

import functools
import importlib
from typing import Iterator
from urllib.parse import unquote

from agent_torch.facts.stack import PROJECTS, ProjectFacts
from agent_torch.model.line import Line
from agent_torch.model.settings import Settings
from agent_torch.projects.protocol import Project
from agent_torch.projects.query import Query


@functools.lru_cache(maxsize=None)
def project_named(name: str) -> Project:
    """Load the project of a file in ``data/projects``."""
    facts = next(row for row in PROJECTS if row.name == name)
    project: Project = importlib.import_module(f"{__name__}.{facts.kind}").PROJECT(facts)
    return project


def involved(query: Query) -> list[Project]:
    """List the projects that have a say in a choice, in the order of their candidates."""
    return [project_named(row.name) for row in PROJECTS if _is_involved(row, query)]


def projects_for(line: Line, settings: Settings) -> Iterator[Project]:
    """Find the projects that cover a line: by its name, its version or file name, or its find-links pages."""
    source = unquote(line.url.rpartition("/")[2]) if line.url else line.versions
    source = " ".join([source, *line.values("--find-links")])
    rows = (row for row in PROJECTS if row.covers(line.name, source))
    return (project_named(row.name) for row in rows if _switch(row, settings) != "off")


def _is_involved(row: ProjectFacts, query: Query) -> bool:
    if row.variants:
        return row.name in _frameworks_among(query.request.projects)
    if not row.chosen:
        return bool(query.request.prebuilt)
    switch = _switch(row, query.settings)
    if switch != "auto":
        return switch == "on"
    if {query.kind, query.worker.accelerator}.intersection(row.added_on):
        return True
    return any(map(query.request.required, row.names))


@functools.lru_cache(maxsize=16)
def _frameworks_among(names: frozenset[str]) -> set[str]:
    frameworks = (row for row in PROJECTS if row.variants)
    return {row.name for row in frameworks if any(map(row.covers, names))}


def _switch(row: ProjectFacts, settings: Settings) -> str:
    """Read the setting that turns a project on or off; ``auto`` for one that has none."""
    return str(getattr(settings, row.switch)) if row.switch else "auto"
