"""The pins that must follow a torch whose release is not the recorded one."""

from __future__ import annotations

from typing import Iterator

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.facts.dependencies import package_requires
from agent_torch.facts.stack import FAMILY, in_stack
from agent_torch.model.choice import Choice
from agent_torch.model.line import Line
from agent_torch.model.requires import Dependency, dependencies_from, read_dependencies
from agent_torch.model.versions import parse_versions, public_version
from agent_torch.projects.base import Query


def moves_for(query: Query, choice: Choice) -> tuple[Dependency, ...]:
    """For each line that the chosen packages rule out, the nearest versions that they allow."""
    listed = {line.name: line for line in reversed(query.request.lines) if line.name and not line.url}
    if not any(line.versions and not in_stack(name) for name, line in listed.items()):
        return ()

    def move(dependency: Dependency) -> Dependency | None:
        line = listed.get(dependency.name)
        if line is None or in_stack(dependency.name) or not line.conflicts_with(dependency.versions):
            return None
        return attrs.evolve(dependency, versions=_nearest(line, dependency))

    def further(dependency: Dependency) -> Iterator[Dependency]:
        """A release that is taken instead has needs of its own."""
        for pin in parse_versions(str(dependency.versions)).pins:
            requires = package_requires(dependency.name, pin)
            dependencies = (
                [] if requires.inferred else read_dependencies(requires.lines, f"{dependency.name} {pin}")
            )
            yield from filter(None, (move(each) for each in dependencies if each.applies_to(query.worker)))

    moves = dependencies_from(filter(None, map(move, _needs_of_family(query, choice))), further)
    return tuple({dependency.name: dependency for dependency in reversed(moves)}.values())


def _needs_of_family(query: Query, choice: Choice) -> Iterator[Dependency]:
    for candidate in choice.candidates:
        if candidate.name in FAMILY and candidate.version and candidate.source.is_published:
            release = public_version(candidate.version)
            known = package_requires(candidate.name, release)
            read = query.finder.requires(candidate.wheel) if candidate.wheel and known.inferred else None
            dependencies = read_dependencies(
                known.lines if read is None else read, f"{candidate.name} {release}"
            )
            yield from (dependency for dependency in dependencies if dependency.applies_to(query.worker))


def _nearest(line: Line, dependency: Dependency) -> SpecifierSet:
    """Pin the lowest allowed release for a pin below it. Any other bound names no release to pin."""
    floors = [Version(clause.version) for clause in dependency.versions if clause.operator == ">="]
    # Only torch's own dependencies are pure. Another's oldest release may lack a wheel for this Python.
    is_pure = (dependency.owner or "").startswith(("torch ", "sympy "))
    if not (is_pure and floors and line.pin):
        return dependency.versions
    floor = max(floors)
    return (
        SpecifierSet(f"=={floor}") if line.pin < floor and dependency.admits(floor) else dependency.versions
    )
