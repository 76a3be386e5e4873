"""The protocol of a project: what it is asked, and what it answers."""

from __future__ import annotations

import functools
from datetime import date
from typing import TYPE_CHECKING, Iterable, Mapping, Protocol, Sequence

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.facts.releases import nearest_release
from agent_torch.facts.stack import PROJECTS, ProjectFacts
from agent_torch.inputs.freezes import Users
from agent_torch.model.choice import Build, Candidate, Cap, Choice, Penalty, Request, Requirement, Source
from agent_torch.model.contents import Contents, Kernels
from agent_torch.model.entry import Entry, drop, keep
from agent_torch.model.findings import Code, Finding, StrEnum
from agent_torch.model.line import Line, Option
from agent_torch.model.settings import DEFAULT_INDEX_URL, Settings
from agent_torch.model.versions import (
    NEWEST,
    Backend,
    has_usual_suffix,
    public_version,
    release_of,
    version_within,
)
from agent_torch.model.wheel import Installed, Listing, Origin, Wheel
from agent_torch.model.worker import Worker

if TYPE_CHECKING:
    from agent_torch.environment.interpreter import Interpreter


class Finder(Protocol):
    """Where wheels come from. The pipeline provides it, so that the choice itself does no I/O."""

    def expect(self, projects: Sequence[str], backends: Sequence[Backend]) -> None:
        """Name the pages that are fetched together when the first of them is needed."""

    def listing(self, project: str, nightly: bool = False) -> Listing:
        """What the index has, or whatever stands in for it, after the ``find_links`` wheels."""

    def listings(self, projects: Sequence[str], build: Build) -> Mapping[str, Listing]:
        """The pages of some of a build's dependencies, in one round."""

    def in_folder(self, build: Build, projects: Sequence[str]) -> Mapping[str, Listing]:
        """The same, for projects that only the folder of the build's back end lists."""

    def local(self, project: str) -> Listing:
        """The ``find_links`` wheels alone."""

    def table(self, project: str) -> Listing:
        """The static table's rows."""

    def by_authors(self, project: str, page: str | None) -> Listing:
        """A compiled package's wheels: those on a page of its publisher's, or else the table's."""

    def by_others(self, project: str) -> Listing:
        """Its wheels on ``extension_indexes``."""

    def is_unmirrored(self, wheel: Wheel) -> bool:
        """Whether it is a table row that ``extensions_url`` lacks."""

    def exists(self, wheel: Wheel) -> bool:
        """Whether a table row that the index does not list is there all the same."""

    def requires(self, wheel: Wheel) -> Sequence[str] | None:
        """The wheel's Requires-Dist lines, if they can be had without downloading it."""

    def contents(self, wheel: Wheel) -> Contents:
        """What a torch wheel says of itself, as far as that can be had without downloading it."""

    def kernels(self, torch: Installed) -> Kernels | None:
        """What an installed torch says of its kernels."""

    def yanked(self) -> Sequence[Wheel]:
        """The wheels that the pages have withdrawn."""

    @property
    def complete_through(self) -> Version:
        """The last torch of which the static table has every build."""

    def day_of(self, torch: Version) -> date:
        """When a release of torch came out."""

    def page_url(self, project: str, backend: Backend | None, nightly: bool) -> str:
        """The page for a find-links line."""

    def holds_private_packages(self, option: Option, lines: Sequence[Line]) -> bool:
        """Whether the mirror that an option names may supply a listed package that is not PyTorch's."""

    def findings(self, *, is_pinned: bool) -> list[Finding]:
        """What was wrong with the pages that were consulted."""

    def authorized(self, url: str) -> str:
        """The URL with the credentials that the installer needs for it."""


class Lister(StrEnum):
    """What lists torch's wheels, as reasons name it."""

    INDEX = "the index"
    TABLE = "the static table"


@attrs.frozen(kw_only=True)
class Query:
    """One request for one worker.

    forced: the back end to take, whether it can run or not.
    keep: installed distributions that may stay.
    neighbours: projects beside the request's own that the result must not disturb.
    nightly: whether wheels come from the nightly channel.
    from_table: the projects for which table rows count that the index does not list.
    takes_yanked: whether the wheels count that the index has withdrawn.
    reads_kernels: whether a build that the facts lack is worth some megabytes of its wheel.
    """

    request: Request
    worker: Worker
    settings: Settings
    finder: Finder
    forced: Backend | None = attrs.Factory(lambda self: self.settings.backend, takes_self=True)
    keep: Mapping[str, Installed] = attrs.field(factory=dict)
    neighbours: frozenset[str] = frozenset()
    nightly: bool = False
    from_table: frozenset[str] = frozenset()
    takes_yanked: bool = False
    reads_kernels: bool = True

    @property
    def kind(self) -> str:
        """The kind of back end to look for."""
        return self.forced.kind if self.forced else self.worker.backend_kind

    @property
    def beside_torch(self) -> list[Requirement]:
        """The required wants that must follow torch's release, one for each project."""
        return [
            requirement for row in PROJECTS if row.chosen and (requirement := self.request.required(row.name))
        ]

    @property
    def source(self) -> Lister:
        listing = self.finder.listing("torch", self.nightly)
        origins = {wheel.origin for version in listing.versions[:1] for wheel in listing.wheels(version)}
        return Lister.TABLE if Origin.TABLE in origins else Lister.INDEX

    def may_lack(self, torch: Version) -> bool:
        """Whether builds of a release may exist unlisted: only PyTorch's own pages have them all."""
        if self.source is Lister.INDEX:
            return DEFAULT_INDEX_URL not in self.settings.index_url
        return torch > self.finder.complete_through

    def may_be_unlisted(self, torch: Version) -> bool:
        """Whether a release is past those that the table has whole, and the source may lack its builds."""
        return torch > self.finder.complete_through and self.may_lack(torch)

    def is_later(self, torch: Version) -> bool:
        """Whether a release came out after the record's day."""
        day = self.settings.day
        return day is not None and self.finder.day_of(release_of(torch)) > day

    def by_preference(self, torches: Iterable[Version]) -> list[Version]:
        """Order releases that come newest first: back from the record's day, and then forward from it."""
        torches = list(torches)
        later = list(filter(self.is_later, torches))
        return [*(torch for torch in torches if torch not in later), *reversed(later)]

    def wanting(self, *requirements: Requirement) -> Query:
        return attrs.evolve(self, request=self.request.replacing(*requirements))

    def with_table(self, *projects: str) -> Query:
        """The query with these projects' table rows, unless it is for nightlies, which the table lacks."""
        return self if self.nightly else attrs.evolve(self, from_table=self.from_table.union(projects))

    def installed(self, requirement: Requirement) -> Installed | None:
        """The distribution that may stay, if it satisfies the want."""
        present = self.keep.get(requirement.name)
        return present if present and any(map(requirement.allows, present.stands_for)) else None

    def pypi_backend(self, torch: Version) -> Backend | None:
        """The back end of PyPI's own build for this worker; None where it is not known."""
        return nearest_release(torch).pypi_backend(self.worker.os, self.worker.arch)

    def versions(self, project: str) -> Sequence[Version]:
        """The project's releases, newest first."""
        listed = self.finder.listing(project, self.nightly).versions
        if yanked := self._yanked(project):
            listed = sorted({*listed, *(public_version(wheel.version) for wheel in yanked)}, reverse=True)
        if project not in self.from_table:
            return listed
        return sorted({*listed, *self.finder.table(project).versions}, reverse=True)

    def wheels(self, project: str, version: Version) -> Sequence[Wheel]:
        listed = self.finder.listing(project, self.nightly).wheels(version)
        if yanked := self._yanked(project):
            listed = [*listed, *(wheel for wheel in yanked if public_version(wheel.version) == version)]
        if project not in self.from_table:
            return listed
        urls = {wheel.url for wheel in listed}
        rows = [row for row in self.finder.table(project).wheels(version) if row.url not in urls]
        # The table has no Requires-Python, and a build's wheels share theirs.
        pythons = {wheel.version: wheel.requires_python for wheel in listed if wheel.requires_python}
        return [*listed, *(attrs.evolve(row, requires_python=pythons.get(row.version, "")) for row in rows)]

    def _yanked(self, project: str) -> list[Wheel]:
        return [wheel for wheel in self.finder.yanked() if wheel.name == project] if self.takes_yanked else []

    def has_build(self, project: str, pin: Version) -> bool:
        """Whether any build of the release is listed; or that very one, if the pin names a special one."""
        wheels = self.wheels(project, public_version(pin))
        return any(has_usual_suffix(pin) or wheel.version == pin for wheel in wheels)

    def is_on_a_page(self, project: str, version: Version) -> bool:
        return any(wheel.origin is not Origin.TABLE for wheel in self.finder.listing(project).wheels(version))

    def is_ahead_of_the_pages(self, project: str, version: Version) -> bool:
        """Whether a release is so new that a missing wheel of it may exist all the same."""
        newest = self.finder.listing(project).versions[:1]
        return all(version >= each for each in newest) and not self.is_on_a_page(project, version)

    def exists(self, wheel: Wheel) -> bool:
        """Whether a wheel is listed, or else is a table row that a request finds."""
        listed = self.finder.listing(wheel.name, self.nightly).wheels(public_version(wheel.version))
        return wheel in (*listed, *self._yanked(wheel.name)) or self.finder.exists(wheel)


@attrs.frozen
class Part:
    """What one project adds to a choice.

    fell_back: whether it could not follow the build as it was asked to, so that another build may be better.
    shortfall, displaced: as for a choice.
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
    def left_alone(cls, requirement: Requirement) -> Part:
        return cls(
            (
                Candidate(
                    name=requirement.name, version=requirement.pin, source=Source.OWN, wheel=requirement.wheel
                ),
            )
        )

    @classmethod
    def left_out(cls, query: Query, name: str, *findings: Finding) -> Part:
        """For a package that cannot work here. If another demands it, installers get a stand-in."""
        dependencies = [
            dependency.versions for dependency in query.request.dependencies if dependency.name == name
        ]
        spare = Candidate(name=name, version=version_within(*dependencies) or NEWEST, source=Source.WHEEL)
        return cls(findings=findings, spares=(spare,) if dependencies else (), displaced=frozenset([name]))

    @classmethod
    def pinned(cls, name: str, version: Version) -> Part:
        return cls((Candidate(name=name, version=version, source=Source.PYPI),))

    @classmethod
    def kept(cls, package: Installed) -> Part:
        return cls(
            (Candidate(name=package.name, version=package.version, source=Source.INSTALLED, kept=package),)
        )

    def with_findings(self, *findings: Finding) -> Part:
        return attrs.evolve(self, findings=(*self.findings, *findings))


class RewriteContext:
    """What a line is rewritten by: the choice, and the lines as they were before any was changed.

    choice: None where nothing is known to need torch.
    lines: those that apply on the worker, from included files too.
    requirements: the first line that installs each project.
    """

    def __init__(self, query: Query, choice: Choice | None, lines: Sequence[Line]) -> None:
        self.query = query
        self.request = query.request
        self.worker = query.worker
        self.choice = choice
        self.build = choice.build if choice else None
        self.backend = choice.backend if choice else None
        self.lines = lines
        self.requirements = {line.name: line for line in reversed(lines) if line.name and line.installs}

    @property
    def torch(self) -> str:
        """The chosen torch, for reasons."""
        if self.choice is None:
            return "this worker's torch"
        candidate = self.choice.torch
        has_suffix = candidate.version is not None and candidate.version.local is not None
        return str(candidate) if has_suffix or not self.backend else f"{candidate} ({self.backend})"

    @property
    def torch_source(self) -> Source | None:
        return self.choice.torch.source if self.choice else None

    @property
    def as_recorded(self) -> bool:
        return self.choice is not None and self.choice.as_pinned and self.backend == self.choice.recorded

    def candidate(self, *names: str) -> Candidate | None:
        return self.choice.candidate(*names) if self.choice else None

    @functools.cached_property
    def users(self) -> Users:
        displaced = self.choice.displaced if self.choice else ()
        return Users(self.requirements, gone=displaced, locked=self.request.hash_locked)

    def torch_wins(self, line: Line, user: str | None, code: Code = Code.PACKAGE_DROPPED) -> Finding | None:
        """The warning for a pin that something else needs, and that has to give way."""
        if user is None:
            return None
        advice = ", so install with --no-deps or lock again" if self.request.hash_locked else ""
        conflict = f"{line.requirement} is needed by {user}, but does not go with {self.torch}"
        return code.warning(f"{conflict}; torch wins{advice}")


class Project:
    """One package, or a few that are chosen together. A kind overrides the steps that concern it."""

    def __init__(self, facts: ProjectFacts) -> None:
        self.facts = facts
        self.name = facts.name

    def pages(self, query: Query) -> Sequence[str]:
        """The projects whose pages ``select`` will probably read, so that one round fetches them all."""
        return ()

    def is_vendors(self, query: Query, requirement: Requirement) -> bool:
        """Whether the pin means a build on a vendor's own index, which the rest of the file leads to."""
        return False

    def published(self, query: Query, requirement: Requirement, pin: Version) -> Requirement:
        """The want itself, or one for the nearest release if no index has the pinned version."""
        return requirement

    def table_pages(self, query: Query, pin: Version) -> Sequence[str]:
        """The projects whose table rows must count beside the index's pages for the pin to be met."""
        return () if query.has_build(self.name, pin) else [self.name]

    def check_release(self, query: Query, torch: Version) -> None:
        """Raise Unfit if the facts alone rule out every build of this torch."""

    def select(self, query: Query, build: Build) -> Part:
        """Choose what goes with a torch build. Raises Unfit to rule the build out."""
        return Part()

    def can_stay(self, requirement: Requirement, torch: Version) -> bool:
        """Whether the want can hold when ``nearest`` moves to this torch."""
        return True

    def known_releases(self) -> Mapping[Version, SpecifierSet]:
        """The torch that each known release takes. An installer gets a stand-in for each."""
        return {}

    def rewrite(self, context: RewriteContext, line: Line) -> Entry:
        """Decide on a line of this project's that is none of the choice's picks."""
        if context.choice and line.name in context.choice.displaced:
            return drop(line, "it cannot work on this worker")
        return keep(line)

    def has_variant(self, line: Line) -> bool:
        """Whether the line names one of several variants of it, of which a worker gets its own."""
        return False

    def after_install(self, interpreter: Interpreter) -> str | None:
        """Complete an environment that has just got the package. Returns what was done, if anything."""
        return None


class Substitution:
    """A rule for the lines that belong to no one project, such as index options."""

    def __init__(self, context: RewriteContext) -> None:
        self.context = context

    def rewrite(self, line: Line) -> Entry | None:
        """Decide on a line; None passes it on."""
        raise NotImplementedError

    def additions(self) -> Iterable[Entry]:
        """Lines for the end of the file."""
        return ()
