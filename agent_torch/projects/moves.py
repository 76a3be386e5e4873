"""The pins that must follow a torch whose release is not the recorded one."""

from __future__ import annotations

from typing import Iterable, Iterator

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.facts.dependencies import has_pure_dependencies, package_requires
from agent_torch.facts.stack import FAMILY, in_stack
from agent_torch.model.choice import Choice
from agent_torch.model.line import Line
from agent_torch.model.requires import Dependency, dependencies_from, read_dependencies
from agent_torch.model.versions import parse_versions, public_version
from agent_torch.projects.query import Query


def moves_for(query: Query, choice: Choice) -> list[Dependency]:
    """For each line that the chosen packages rule out, find the nearest versions that they allow."""
    by_name = {line.name: line for line in reversed(query.request.lines) if not line.url}
    limited = {name: line for name, line in by_name.items() if line.versions and not in_stack(name)}
    if not limited:
        return []

    def moved(dependencies: Iterable[Dependency]) -> Iterator[Dependency]:
        for dependency in dependencies:
            line = limited.get(dependency.name)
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
    for candidate in filter(None, map(choice.candidate, FAMILY)):
        if candidate.version is None or not candidate.source.is_published:
            continue
        release = public_version(candidate.version)
        known = package_requires(candidate.name, release)
        wheel = candidate.wheel
        read = query.dependency_finder.requires(wheel) if wheel and known.inferred else None
        yield from read_dependencies(known.lines if read is None else read, f"{candidate.name} {release}")


def _nearest(line: Line, dependency: Dependency) -> SpecifierSet:
    """Pin the lowest allowed release for a pin below it. Any other bound names no release to pin."""
    # The oldest release of a compiled package may lack a wheel for this Python.
    if line.pin is None or not has_pure_dependencies(str(dependency.owner).split()[0]):
        return dependency.versions
    floors = [Version(clause.version) for clause in dependency.versions if clause.operator == ">="]
    floor = max(floors, default=line.pin)
    if line.pin < floor and dependency.admits(floor):
        return SpecifierSet(f"=={floor}")
    return dependency.versions
