"""The newest torch that runs on every worker of a fleet, with the pins that go with it."""

from __future__ import annotations

from typing import Iterator, Mapping, Sequence

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.choice.choose import choose
from agent_torch.facts.stack import NEEDING_TORCH, PROJECTS
from agent_torch.fleet.images import images_on
from agent_torch.fleet.members import WorkerProfile
from agent_torch.fleet.verdicts import Answer, is_about_torch
from agent_torch.index.catalog import Catalog
from agent_torch.inputs.requirements import active_lines
from agent_torch.model.choice import Choice, Request, Requirement
from agent_torch.model.errors import NoBuildError
from agent_torch.model.findings import Level, messages, spelled
from agent_torch.model.line import Record, requirement_line
from agent_torch.model.settings import Settings
from agent_torch.model.versions import release_of
from agent_torch.pipeline import query_for
from agent_torch.plan import Plan
from agent_torch.projects.base import Query

# Each release of these pins one release of torch.
_HOLDERS = {row.name: row for row in PROJECTS if row.holds}


@attrs.frozen
class CommonTorch:
    """A torch that runs on every worker. ``pins`` has it first, then the packages that go with it."""

    version: Version
    pins: tuple[str, ...]
    warnings: tuple[str, ...]


def newest_on_all(
    answers: Mapping[WorkerProfile, Answer], record: Record, settings: Settings, catalog: Catalog
) -> CommonTorch | None:
    """With the file's pins lifted, bring a ceiling down to the oldest worker's newest until all agree.

    A release that runs with a warning, such as one that leaves a TPU idle, loses to an older one without.
    """
    queries = []
    for kind, answer in answers.items():
        if request := _without_pins(record, kind, answer):
            releases_only = attrs.evolve(kind.settings(settings), nearest=False, nightly=False)
            worker = images_on(kind.worker)[0] if kind.uses_images else kind.worker
            queries.append(query_for(request, worker, releases_only, catalog))

    found: list[tuple[int, CommonTorch]] = []
    ceiling = ""
    while queries:
        torch = Requirement(name="torch", range=SpecifierSet(ceiling))
        try:
            choices = [choose(query.wanting(torch)) for query in queries]
        except NoBuildError:
            break
        versions = {choice.build.version for choice in choices if choice.build}
        if len(versions) > 1:
            ceiling = f"<={min(versions)}"
            continue
        warned = sum(bool(messages(choice.findings, Level.WARNING)) for choice in choices)
        found.append((warned, _common(min(versions), queries, choices)))
        if not warned:
            break
        ceiling = f"<{min(versions)}"
    return min(found, key=lambda pair: pair[0])[1] if found else None


def _without_pins(record: Record, kind: WorkerProfile, answer: Answer) -> Request | None:
    """The request for any version of the list's packages. None if they need no torch on this worker."""
    lines = active_lines(record.for_worker(kind.worker).flattened(), kind.worker)
    names = frozenset(line.name for line in lines if line.name and line.installs)
    if isinstance(answer, Plan):
        names |= {dependency.name for dependency in answer.request.dependencies}
    wanted, holders = names.intersection(NEEDING_TORCH), sorted(names.intersection(_HOLDERS))
    if not (wanted or is_about_torch(answer)):
        return None
    return Request(
        requirements={name: Requirement(name=name, asked=name) for name in {"torch", *wanted}},
        projects=names,
        lines=list(map(requirement_line, holders)),
    )


def _common(version: Version, queries: Sequence[Query], choices: Sequence[Choice]) -> CommonTorch:
    versions: dict[str, set[str]] = {"torch": {version.public}}
    for candidate in (candidate for choice in choices for candidate in choice.candidates):
        if candidate.version and not candidate.added and candidate.name in NEEDING_TORCH:
            versions.setdefault(candidate.name, set()).add(candidate.version.public)
    pins = [f"{name}=={min(each)}" if len(each) == 1 else name for name, each in versions.items()]
    findings = dict.fromkeys(finding for choice in choices for finding in choice.findings)
    return CommonTorch(version, (*pins, *_holders_of(version, queries)), messages(findings, Level.WARNING))


def _holders_of(torch: Version, queries: Sequence[Query]) -> Iterator[str]:
    """For each listed package that pins torch, its releases that pin this one."""
    for name, facts in _HOLDERS.items():
        if any(name in query.request.projects for query in queries):
            held = facts.held_torches(SpecifierSet())
            ranges = [releases for releases in held if release_of(torch) in held[releases]]
            yield from (spelled(name, releases) for releases in ranges[-1:])
