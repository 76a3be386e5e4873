"""The packages that go with torch, behind one protocol.

A file in ``data/projects`` describes each package and names its kind. A kind is a module of this package
with a ``PROJECT`` class, and is imported only when a list, or the worker, brings such a package in.
"""

from __future__ import annotations

import functools
import importlib
import re
from typing import Iterator
from urllib.parse import unquote

from agent_torch.facts.stack import PROJECTS, ProjectFacts
from agent_torch.model.line import Line
from agent_torch.model.settings import Settings
from agent_torch.projects.protocol import Project
from agent_torch.projects.query import Query


@functools.lru_cache(maxsize=None)
def project_named(name: str) -> Project:
    """The project of a file in ``data/projects``."""
    facts = next(row for row in PROJECTS if row.name == name)
    kind: type[Project] = importlib.import_module(f"{__name__}.{facts.kind}").PROJECT
    return kind(facts)


def involved(query: Query) -> list[Project]:
    """The projects that have a say in a choice, in the order of their candidates."""
    listed = _frameworks_among(query.request.projects)
    if query.request.prebuilt:
        listed = listed | {"compiled"}
    rows = (row for row in PROJECTS if (_is_involved(row, query) if row.chosen else row.name in listed))
    return [project_named(row.name) for row in rows]


def projects_for(line: Line, settings: Settings) -> Iterator[Project]:
    """The projects that name the line's package, or whose pattern the line matches."""
    subject = _subject(line)
    for row in PROJECTS:
        concerns_it = line.name in row.names or _matches(row, subject, re.IGNORECASE)
        if concerns_it and _switch(row, settings) != "off":
            yield project_named(row.name)


@functools.lru_cache(maxsize=16)
def _frameworks_among(names: frozenset[str]) -> set[str]:
    subjects = "".join(f"{name} \n" for name in names)
    frameworks = (row for row in PROJECTS if row.variants)
    return {
        row.name
        for row in frameworks
        if names.intersection(row.names) or _matches(row, subjects, re.MULTILINE)
    }


def _is_involved(row: ProjectFacts, query: Query) -> bool:
    switch = _switch(row, query.settings)
    if switch != "auto":
        return switch == "on"
    if {query.kind, query.worker.accelerator}.intersection(row.added_on):
        return True
    return any(map(query.request.required, row.names))


def _switch(row: ProjectFacts, settings: Settings) -> str:
    """The setting that turns a project on or off; ``auto`` for one that has none."""
    return str(getattr(settings, row.switch)) if row.switch else "auto"


def _matches(row: ProjectFacts, subject: str, flags: re.RegexFlag) -> bool:
    return bool(re.search(row.pattern, subject, flags)) if row.pattern else False


def _subject(line: Line) -> str:
    """What patterns are searched in: the name, then the version or file name, then any find-links pages."""
    source = unquote(line.url.rpartition("/")[2]) if line.url else line.versions
    return " ".join([line.name, source, *line.values("--find-links")])
