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
from agent_torch.model.requires import Dependency, needs_from, read_needs
from agent_torch.model.versions import parse_versions, public_version
from agent_torch.projects.base import Query


def moves_for(query: Query, choice: Choice) -> tuple[Dependency, ...]:
    """For each line that the chosen packages rule out, the nearest versions that they allow."""
    listed = {line.name: line for line in reversed(query.request.lines) if line.name and not line.url}
    if not any(line.versions and not in_stack(name) for name, line in listed.items()):
        return ()

    def move(need: Dependency) -> Dependency | None:
        line = listed.get(need.name)
        if line is None or in_stack(need.name) or not line.conflicts_with(need.versions):
            return None
        return attrs.evolve(need, versions=_nearest(line, need))

    def further(need: Dependency) -> Iterator[Dependency]:
        """A release that is taken instead has needs of its own."""
        for pin in parse_versions(str(need.versions)).pins:
            requires = package_requires(need.name, pin)
            needs = [] if requires.inferred else read_needs(requires.lines, f"{need.name} {pin}")
            yield from filter(None, (move(each) for each in needs if each.applies_to(query.worker)))

    moves = needs_from(filter(None, map(move, _needs_of_family(query, choice))), further)
    return tuple({need.name: need for need in reversed(moves)}.values())


def _needs_of_family(query: Query, choice: Choice) -> Iterator[Dependency]:
    for pick in choice.picks:
        if pick.name in FAMILY and pick.version and pick.source.is_published:
            release = public_version(pick.version)
            known = package_requires(pick.name, release)
            read = query.finder.requires(pick.wheel) if pick.wheel and known.inferred else None
            needs = read_needs(known.lines if read is None else read, f"{pick.name} {release}")
            yield from (need for need in needs if need.applies_to(query.worker))


def _nearest(line: Line, need: Dependency) -> SpecifierSet:
    """Pin the lowest allowed release for a pin below it. Any other bound names no release to pin."""
    floors = [Version(clause.version) for clause in need.versions if clause.operator == ">="]
    # Only torch's own dependencies are pure. Another's oldest release may lack a wheel for this Python.
    is_pure = (need.owner or "").startswith(("torch ", "sympy "))
    if not (is_pure and floors and line.pin):
        return need.versions
    floor = max(floors)
    return SpecifierSet(f"=={floor}") if line.pin < floor and need.admits(floor) else need.versions
