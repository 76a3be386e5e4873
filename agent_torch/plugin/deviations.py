"""Taking this worker's compromises out of a task's record, so that a clone on another worker has none."""

from __future__ import annotations

from typing import Iterator, Mapping, Sequence

from agent_torch.facts.stack import COMPANIONS, EXTENSIONS, FAMILY, NEEDING_TORCH, PROJECTS, in_stack
from agent_torch.inputs.line_syntax import parse_line
from agent_torch.inputs.requirements import active_lines
from agent_torch.model.credentials import without_secrets
from agent_torch.model.line import Line, requirement_line
from agent_torch.model.requires import read_dependencies
from agent_torch.model.versions import release_of
from agent_torch.model.wheel import Installed
from agent_torch.model.worker import Worker
from agent_torch.projects import project_named


def as_asked(
    record: Sequence[str], asked: Sequence[Line], installed: Mapping[str, Installed], worker: Worker
) -> list[str]:
    """The record with the task's own lines for what was moved, left out, or given in another variant."""
    listed = {
        line.name: line for line in reversed(active_lines(asked, worker)) if line.name and line.installs
    }
    undone = {*_moved(listed, installed), *_varied(listed, installed)}
    kept = [text for text in record if parse_line(text).name not in undone]
    restored = [_portable(listed[name], installed) for name in sorted(undone.intersection(listed))]
    return [*kept, *restored]


def _moved(listed: Mapping[str, Line], installed: Mapping[str, Installed]) -> Iterator[str]:
    """Where a pin of the family has given way: all whose frozen versions go only with the new one."""
    if all(_is_met(listed[name], installed[name]) for name in FAMILY if name in listed and name in installed):
        return
    yield from NEEDING_TORCH
    yield from (
        dependency.name
        for dependency in read_dependencies(installed["torch"].requires)
        if not dependency.is_for_an_extra and not in_stack(dependency.name)
    )


def _is_met(line: Line, package: Installed) -> bool:
    """A snapshot that no index has may become its release."""
    if pin := line.pin:
        return release_of(pin) == release_of(package.version)
    return any(map(line.dependency.admits_release, package.stands_for))


def _varied(listed: Mapping[str, Line], installed: Mapping[str, Installed]) -> Iterator[str]:
    """The compiled packages that were left out, and each framework's variants but the listed ones."""
    yield from (name for name in listed if name in (*EXTENSIONS, *COMPANIONS) and name not in installed)
    for row in (row for row in PROJECTS if row.variants):
        framework = project_named(row.name)
        lines = [line for line in listed.values() if framework.has_variant(line)]
        if any(line.name not in installed or line.extras for line in lines):
            yield from (line.name for line in lines if line.name)
            yield from (
                name for name in installed if name not in listed and framework.has_variant(Line(name=name))
            )


def _portable(line: Line, installed: Mapping[str, Installed]) -> str:
    """An open range gets the version that has run, if that is within it."""
    package = installed.get(line.name or "")
    if package and line.extras and not (line.pin or line.url) and _is_met(line, package):
        return requirement_line(package.name, f"=={package.version}", extras=line.extras).code
    return line.requirement.replace(line.url, without_secrets(line.url)) if line.url else line.requirement
