"""The protocol of a project: what it is asked, and what it answers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Mapping, Sequence

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.facts.stack import ProjectFacts
from agent_torch.model.choice import Build, Candidate, Cap, Penalty, Requirement, Source
from agent_torch.model.entry import Entry, drop, keep
from agent_torch.model.findings import Dropped, Finding
from agent_torch.model.labels import Label
from agent_torch.model.line import Line
from agent_torch.model.versions import NEWEST, version_within
from agent_torch.model.wheel import Installed, Wheel
from agent_torch.projects.query import Query
from agent_torch.projects.rewriting import RewriteContext

if TYPE_CHECKING:
    from agent_torch.environment.interpreter import Interpreter


@attrs.frozen
class Part:
    """What one project adds to a choice. The fields are as for ``Choice``.

    fell_back: whether it could not follow the build as it was asked to, so that another build may be better.
    """

    candidates: tuple[Candidate, ...] = ()
    findings: tuple[Finding, ...] = ()
    caps: tuple[Cap, ...] = ()
    fell_back: bool = False
    penalty: Penalty = Penalty.NONE
    spares: tuple[Candidate, ...] = ()
    xla_device: str | None = None
    displaced: frozenset[str] = frozenset()

    @classmethod
    def of(cls, wheel: Wheel) -> Part:
        return cls((Candidate.of(wheel),))

    @classmethod
    def pinned(cls, name: str, version: Version) -> Part:
        """Take a release from PyPI."""
        return cls((Candidate(name=name, version=version, source=Source.PYPI),))

    @classmethod
    def kept(cls, package: Installed) -> Part:
        """Keep what is installed."""
        return cls((Candidate.installed(package),))

    @classmethod
    def left_alone(cls, requirement: Requirement) -> Part:
        """Leave the user's line to the installer."""
        return cls((Candidate.own(requirement),))

    @classmethod
    def left_out(cls, query: Query, name: str) -> Part:
        """Leave a package out. If another demands it, installers get a stand-in."""
        demanded = [dependency.versions for dependency in query.request.dependencies_on(name)]
        spare = Candidate(name=name, version=version_within(*demanded) or NEWEST, source=Source.WHEEL)
        return cls(spares=(spare,) if demanded else (), displaced=frozenset([name]))

    @classmethod
    def dropped(cls, query: Query, requirement: Requirement, obstacle: str) -> Part:
        """Leave out a package that cannot work here, with a warning."""
        warning = Dropped.of(requirement.name, requirement.asked, obstacle)
        return cls.left_out(query, requirement.name).with_findings(warning)

    def with_findings(self, *findings: Finding) -> Part:
        return attrs.evolve(self, findings=(*self.findings, *findings))

    def as_fallback(self, penalty: Penalty = Penalty.NONE) -> Part:
        """Mark it as second best."""
        return attrs.evolve(self, fell_back=True, penalty=max(self.penalty, penalty))


class Project:
    """One package, or a few that are chosen together. A subclass overrides the steps that concern it."""

    def __init__(self, facts: ProjectFacts) -> None:
        self.facts = facts
        self.name = facts.name

    def pages(self, query: Query) -> Sequence[str]:
        """Name the packages whose pages ``select`` will probably read, so that one round fetches them all."""
        return ()

    def published(self, query: Query, requirement: Requirement, pin: Version) -> Requirement:
        """Return the requirement itself, or one for the nearest release if no index has the pin."""
        return requirement

    def table_pages(self, query: Query, pin: Version) -> Sequence[str]:
        """Name the packages whose table rows must count beside the index's pages for the pin to be met."""
        return () if query.has_build(self.name, pin) else [self.name]

    def check_release(self, query: Query, torch: Version) -> None:
        """Raise Unfit if the facts alone rule out every build of this torch."""

    def select(self, query: Query, build: Build) -> Part:
        """Choose what goes with a torch build. Raises Unfit to rule the build out."""
        return Part()

    def can_stay(self, requirement: Requirement, torch: Version) -> bool:
        """Whether the requirement can hold when ``nearest`` moves to this torch."""
        return True

    def known_releases(self) -> Mapping[Version, SpecifierSet]:
        """Map each known release to the torch that it takes. An installer gets a stand-in for each."""
        return {}

    def rewrite(self, context: RewriteContext, line: Line) -> Entry:
        """Decide on a line of this project's that is for none of the choice's candidates."""
        if line.name in context.displaced:
            return drop(line, "it cannot work on this worker")
        return keep(line)

    def has_variant(self, line: Line) -> bool:
        """Whether the line names one of several variants of it, of which a worker gets its own."""
        return False

    def after_install(self, interpreter: Interpreter) -> str | None:
        """Complete an environment that has just got the package. Returns what was done, if anything."""
        return None


def loads_beside(label: Label, build: Build, *kinds: str | None) -> bool:
    """Whether a compiled package may load beside a build: by its major CUDA, or as one of ``kinds``."""
    if build.backend is None:
        return True
    if label.kind == "cuda":
        return label.toolkit[:1] == (build.cuda_major,)
    return label.kind in ("", *kinds)
