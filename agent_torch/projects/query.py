"""The question that a choice answers, and the finders through which it learns which wheels exist."""

from __future__ import annotations

from datetime import date
from typing import Iterable, Mapping, Protocol, Sequence

import attrs
from packaging.version import Version

from agent_torch.facts.releases import nearest_release
from agent_torch.facts.stack import FAMILY, PROJECTS
from agent_torch.model.choice import Build, Request, Requirement, Source
from agent_torch.model.contents import Contents, Kernels
from agent_torch.model.findings import StrEnum
from agent_torch.model.line import Line
from agent_torch.model.settings import DEFAULT_INDEX_URL, Settings
from agent_torch.model.versions import Backend, has_usual_suffix, public_version, release_of
from agent_torch.model.wheel import Installed, Listing, Origin, Wheel
from agent_torch.model.worker import Worker


class WheelFinder(Protocol):
    """Lists the wheels of torch and of what is published with it."""

    def expect(self, names: Sequence[str], backends: Sequence[Backend]) -> None:
        """Name the pages that are fetched together when the first of them is needed."""

    def listing(self, name: str, nightly: bool = False) -> Listing:
        """What the index has, or whatever stands in for it, after the ``find_links`` wheels."""

    def local(self, name: str) -> Listing:
        """The ``find_links`` wheels alone."""

    def table(self, name: str) -> Listing:
        """The static table's rows."""

    def yanked(self) -> Sequence[Wheel]:
        """The wheels that the pages have withdrawn."""

    def exists(self, wheel: Wheel) -> bool:
        """Whether a table row that the index does not list is there all the same."""

    def page_url(self, name: str, backend: Backend | None, nightly: bool) -> str:
        """The page for a find-links line."""

    @property
    def complete_through(self) -> Version:
        """The last torch of which the static table has every build."""

    def day_of(self, torch: Version) -> date:
        """When a release of torch came out."""


class DependencyFinder(Protocol):
    """Tells what a wheel depends on, and lists the wheels of a build's dependencies."""

    def requires(self, wheel: Wheel) -> Sequence[str] | None:
        """The wheel's Requires-Dist lines, if they can be had without downloading it."""

    def listings_for(self, build: Build, names: Sequence[str]) -> Mapping[str, Listing]:
        """The pages of some of a build's dependencies, in one round."""

    def in_folder(self, build: Build, names: Sequence[str]) -> Mapping[str, Listing]:
        """The same, for packages that only the folder of the build's back end lists."""


class ExtensionFinder(Protocol):
    """Lists the wheels of extensions, which lie on other sites than PyTorch's."""

    def by_authors(self, name: str, page: str | None) -> Listing:
        """The wheels on a page of its publisher's, or else the table's."""

    def by_others(self, name: str) -> Listing:
        """The wheels on ``extension_indexes``."""

    def is_unmirrored(self, wheel: Wheel) -> bool:
        """Whether it is a table row that ``extensions_url`` lacks."""


class Inspector(Protocol):
    """Reads what a torch says of its own back end and kernels."""

    def contents(self, wheel: Wheel) -> Contents:
        """Read a wheel, as far as that can be done without downloading it."""

    def kernels(self, torch: Installed) -> Kernels | None:
        """Read an installed torch."""


class Lister(StrEnum):
    """Who lists torch's wheels for a query."""

    INDEX = "the index"
    TABLE = "the static table"


@attrs.frozen(kw_only=True)
class Query:
    """A request, put to the finders for one worker. The choice varies it until it has an answer.

    All I/O is the finders', so that the rules do none.

    forced: the back end to take, whether it can run or not.
    keep: installed distributions that may stay.
    neighbours: packages beside the request's own that the result must not disturb.
    nightly: whether wheels come from the nightly channel.
    from_table: the packages for which table rows count that the index does not list.
    takes_yanked: whether the wheels count that the index has withdrawn.
    reads_kernels: whether a build that the facts lack is worth some megabytes of its wheel.
    """

    request: Request
    worker: Worker
    settings: Settings
    finder: WheelFinder
    dependency_finder: DependencyFinder
    extension_finder: ExtensionFinder
    inspector: Inspector
    forced: Backend | None = attrs.Factory(lambda self: self.settings.backend, takes_self=True)
    keep: Mapping[str, Installed] = attrs.field(factory=dict)
    neighbours: frozenset[str] = frozenset()
    nightly: bool = False
    from_table: frozenset[str] = frozenset()
    takes_yanked: bool = False
    reads_kernels: bool = True

    def with_requirements(self, *requirements: Requirement) -> Query:
        """The query with these requirements in the place of their namesakes."""
        return attrs.evolve(self, request=self.request.replacing(*requirements))

    def with_table(self, *names: str) -> Query:
        """The query with these packages' table rows, unless it is for nightlies, which the table lacks."""
        return self if self.nightly else attrs.evolve(self, from_table=self.from_table.union(names))

    @property
    def kind(self) -> str:
        """The kind of back end to look for."""
        return self.forced.kind if self.forced else self.worker.backend_kind

    @property
    def must_use_the_gpu(self) -> bool:
        """Whether the worker has a GPU, and no setting overrules what runs on it."""
        return self.kind != "cpu" and not self.forced

    @property
    def is_on_linux_x86(self) -> bool:
        return (self.worker.os, self.worker.arch) == ("linux", "x86_64")

    @property
    def can_respell(self) -> bool:
        """Whether a line may be made to ask for something else, which the list's hashes would not cover."""
        return not self.request.hash_locked

    def can_name(self, wheel: Wheel) -> bool:
        """Whether a line may be pointed at a wheel. In a list with hashes it needs the wheel's."""
        return self.can_respell or bool(wheel.sha256)

    def can_drop(self, line: Line) -> bool:
        """Whether a line may go. An extra may need its hash, but a lock file's lines have no extras."""
        return self.can_respell or bool(line.file)

    @property
    def beside_torch(self) -> list[Requirement]:
        """The requirements that must follow torch's release, one for each project."""
        requirements = (self.request.required(row.name) for row in PROJECTS if row.chosen)
        return list(filter(None, requirements))

    @property
    def family_beside_torch(self) -> list[Requirement]:
        """Those of them that load only beside the build that they were made for."""
        return [requirement for requirement in self.beside_torch if requirement.name in FAMILY]

    def installed(self, requirement: Requirement) -> Installed | None:
        """The distribution that may stay, if it satisfies the requirement."""
        present = self.keep.get(requirement.name)
        if present is None:
            return None
        return present if any(map(requirement.allows, present.stands_for)) else None

    def installed_beside(self, build: Build, requirement: Requirement) -> Installed | None:
        """The same for a package that was compiled against torch: it stays only if torch does."""
        return self.installed(requirement) if build.source is Source.INSTALLED else None

    def pypi_backend(self, torch: Version) -> Backend | None:
        """The back end of PyPI's own build for this worker; None where it is not known."""
        return nearest_release(torch).pypi_backend(self.worker.os, self.worker.arch)

    def is_later(self, torch: Version) -> bool:
        """Whether a release came out after the record's day."""
        day = self.settings.day
        return day is not None and self.finder.day_of(release_of(torch)) > day

    def by_preference(self, torches: Iterable[Version]) -> list[Version]:
        """Order releases that come newest first: back from the record's day, and then forward from it."""
        torches = list(torches)
        later = list(filter(self.is_later, torches))
        return [*(torch for torch in torches if torch not in later), *reversed(later)]

    @property
    def lister(self) -> Lister:
        listing = self.finder.listing("torch", self.nightly)
        origins = {wheel.origin for version in listing.versions[:1] for wheel in listing.wheels(version)}
        return Lister.TABLE if Origin.TABLE in origins else Lister.INDEX

    def may_lack(self, torch: Version) -> bool:
        """Whether builds of a release may exist unlisted: only PyTorch's own pages have them all."""
        if self.lister is Lister.INDEX:
            return DEFAULT_INDEX_URL not in self.settings.index_url
        return torch > self.finder.complete_through

    def may_be_unlisted(self, torch: Version) -> bool:
        """Whether a release is past those that the table has whole, and the lister may lack its builds."""
        return torch > self.finder.complete_through and self.may_lack(torch)

    def versions(self, name: str) -> Sequence[Version]:
        """List a package's releases, newest first."""
        listed = self.finder.listing(name, self.nightly).versions
        unlisted = [public_version(wheel.version) for wheel in self._yanked(name)]
        if name in self.from_table:
            unlisted += self.finder.table(name).versions
        return sorted({*listed, *unlisted}, reverse=True) if unlisted else listed

    def wheels(self, name: str, version: Version) -> Sequence[Wheel]:
        """List the wheels of one release, for all back ends and platforms."""
        listed = self.finder.listing(name, self.nightly).wheels(version)
        if yanked := self._yanked(name):
            listed = [*listed, *(wheel for wheel in yanked if public_version(wheel.version) == version)]
        if name not in self.from_table:
            return listed
        urls = {wheel.url for wheel in listed}
        rows = [row for row in self.finder.table(name).wheels(version) if row.url not in urls]
        # The table has no Requires-Python, and a build's wheels share theirs.
        pythons = {wheel.version: wheel.requires_python for wheel in listed if wheel.requires_python}
        return [*listed, *(attrs.evolve(row, requires_python=pythons.get(row.version, "")) for row in rows)]

    def has_build(self, name: str, pin: Version) -> bool:
        """Whether any build of the release is listed; or that very one, if the pin names a special one."""
        wheels = self.wheels(name, public_version(pin))
        if has_usual_suffix(pin):
            return bool(wheels)
        return any(wheel.version == pin for wheel in wheels)

    def is_on_a_page(self, name: str, version: Version) -> bool:
        return any(wheel.origin is not Origin.TABLE for wheel in self.finder.listing(name).wheels(version))

    def is_ahead_of_the_pages(self, name: str, version: Version) -> bool:
        """Whether a release is so new that a missing wheel of it may exist all the same."""
        if any(version < listed for listed in self.finder.listing(name).versions):
            return False
        return not self.is_on_a_page(name, version)

    def exists(self, wheel: Wheel) -> bool:
        """Whether a wheel is listed, or else is a table row that a request finds."""
        listed = self.finder.listing(wheel.name, self.nightly).wheels(public_version(wheel.version))
        return wheel in (*listed, *self._yanked(wheel.name)) or self.finder.exists(wheel)

    def _yanked(self, name: str) -> list[Wheel]:
        return [wheel for wheel in self.finder.yanked() if wheel.name == name] if self.takes_yanked else []
