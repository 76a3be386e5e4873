"""The pins that must follow a torch whose release is not the recorded one."""

from __future__ import annotations

from typing import Iterable, Iterator

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.facts.dependencies import package_requires
from agent_torch.facts.stack import FAMILY, in_stack
from agent_torch.model.choice import Choice
from agent_torch.model.line import Line
from agent_torch.model.requires import Dependency, dependencies_from, read_dependencies
from agent_torch.model.versions import parse_versions, public_version
from agent_torch.projects.query import Query


def moves_for(query: Query, choice: Choice) -> list[Dependency]:
    """For each line that the chosen packages rule out, find the nearest versions that they allow."""
    by_name = (line for line in reversed(query.request.lines) if not line.url)
    listed = {line.name: line for line in by_name if line.name and not in_stack(line.name)}
    if not any(line.versions for line in listed.values()):
        return []

    def moved(dependencies: Iterable[Dependency]) -> Iterator[Dependency]:
        for dependency in dependencies:
            line = listed.get(dependency.name)
            if line is None or not dependency.applies_to(query.worker):
                continue
            if line.conflicts_with(dependency.versions):
                yield attrs.evolve(dependency, versions=_nearest(line, dependency))

    def further(move: Dependency) -> Iterator[Dependency]:
        """A release that is taken instead has dependencies of its own."""
        for pin in parse_versions(str(move.versions)).pins:
            requires = package_requires(move.name, pin)
            if not requires.inferred:
                yield from moved(read_dependencies(requires.lines, f"{move.name} {pin}"))

    moves = dependencies_from(moved(_dependencies_of_family(query, choice)), further)
    return list({move.name: move for move in reversed(moves)}.values())


def _dependencies_of_family(query: Query, choice: Choice) -> Iterator[Dependency]:
    published = [candidate for candidate in choice.candidates if candidate.source.is_published]
    for candidate in published:
        if candidate.name not in FAMILY or candidate.version is None:
            continue
        release = public_version(candidate.version)
        known = package_requires(candidate.name, release)
        read = None
        if known.inferred and candidate.wheel:
            read = query.dependency_finder.requires(candidate.wheel)
        yield from read_dependencies(known.lines if read is None else read, f"{candidate.name} {release}")


def _nearest(line: Line, dependency: Dependency) -> SpecifierSet:
    """Pin the lowest allowed release for a pin below it. Any other bound names no release to pin."""
    # Only torch's own dependencies are pure. Another's oldest release may lack a wheel for this Python.
    is_pure = str(dependency.owner).startswith(("torch ", "sympy "))
    if not is_pure or line.pin is None:
        return dependency.versions
    floors = [Version(clause.version) for clause in dependency.versions if clause.operator == ">="]
    floor = max(floors, default=line.pin)
    if line.pin < floor and dependency.admits(floor):
        return SpecifierSet(f"=={floor}")
    return dependency.versions
