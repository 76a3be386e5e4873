"""What a choice is made from."""

from __future__ import annotations

from typing import Mapping, Protocol, Sequence

import attrs
from packaging.version import Version

from agent_torch.choice.facts import base, nearest_release
from agent_torch.compat.hardware import kind_for
from agent_torch.model.backend import Backend
from agent_torch.model.names import COMPANIONS, FOLLOWERS
from agent_torch.model.request import Request, Want
from agent_torch.model.settings import Settings
from agent_torch.model.wheel import Installed, Listing, Wheel
from agent_torch.model.worker import Worker


class Sources(Protocol):
    """Where wheels come from. The pipeline provides it, so that the choice itself does no I/O."""

    def listing(self, project: str, nightly: bool) -> Listing:
        """What the index has, or whatever stands in for it, after the ``find_links`` wheels."""

    def local(self, project: str) -> Listing:
        """The ``find_links`` wheels alone."""

    def table(self, project: str) -> Listing: ...

    def exists(self, wheel: Wheel) -> bool:
        """Whether a table row that the index does not list is there all the same."""

    def requires(self, wheel: Wheel) -> Sequence[str] | None: ...

    def page_url(self, project: str, backend: Backend | None, nightly: bool) -> str: ...


@attrs.frozen(kw_only=True)
class Job:
    """One request for one worker.

    keep: installed distributions that may stay.
    nightly: whether wheels come from the nightly channel.
    unlisted: the projects for which table rows count that the index does not list.
    """

    request: Request
    worker: Worker
    settings: Settings
    sources: Sources
    keep: Mapping[str, Installed] = attrs.field(factory=dict)
    nightly: bool = False
    unlisted: frozenset[str] = frozenset()

    @property
    def kind(self) -> str:
        """The kind of back end to look for."""
        return self.settings.backend.kind if self.settings.backend else kind_for(self.worker)

    @property
    def companions(self) -> list[Want]:
        return [want for name in (*COMPANIONS, *FOLLOWERS) if (want := self.request.listed(name))]

    def wanting(self, *wants: Want) -> Job:
        return attrs.evolve(self, request=self.request.replacing(*wants))

    def installed(self, want: Want) -> Installed | None:
        """The distribution that may stay, if it satisfies the want."""
        present = self.keep.get(want.name)
        if present is None:
            return None
        # NVIDIA's containers call their 2.1.0 "2.1.0a0", and the stock agent keeps it for that pin too.
        stands_for = base(present.version) if present.version.pre else None
        allowed = want.allows(Version(present.version.public)) or (stands_for and want.allows(stands_for))
        return present if allowed else None

    def pypi_backend(self, torch: Version) -> Backend | None:
        """That of PyPI's own build for this worker; None where it is not known."""
        return nearest_release(torch).pypi_backend(self.worker.os, self.worker.arch)

    def with_table(self, *projects: str) -> Job:
        """The table has no nightlies."""
        return self if self.nightly else attrs.evolve(self, unlisted=self.unlisted.union(projects))

    def versions(self, project: str) -> Sequence[Version]:
        """Newest first."""
        listed = self.sources.listing(project, self.nightly).versions
        if project not in self.unlisted:
            return listed
        return sorted({*listed, *self.sources.table(project).versions}, reverse=True)

    def wheels(self, project: str, version: Version) -> Sequence[Wheel]:
        listed = self.sources.listing(project, self.nightly).wheels(version)
        if project not in self.unlisted:
            return listed
        urls = {wheel.url for wheel in listed}
        rows = [row for row in self.sources.table(project).wheels(version) if row.url not in urls]
        # The table has no Requires-Python, and a build's wheels share theirs.
        pythons = {wheel.version: wheel.requires_python for wheel in listed if wheel.requires_python}
        return [*listed, *(attrs.evolve(row, requires_python=pythons.get(row.version, "")) for row in rows)]

    def is_on_a_page(self, project: str, version: Version) -> bool:
        return any(wheel.origin != "table" for wheel in self.sources.listing(project, False).wheels(version))

    def is_ahead_of_the_pages(self, project: str, version: Version) -> bool:
        """Whether a release is so new that a missing wheel of it may exist all the same."""
        newest = self.sources.listing(project, False).versions[:1]
        return all(version >= each for each in newest) and not self.is_on_a_page(project, version)

    def exists(self, wheel: Wheel) -> bool:
        """Whether a wheel is listed, or else is a table row that a request finds."""
        listed = self.sources.listing(wheel.name, self.nightly).wheels(Version(wheel.version.public))
        return wheel in listed or self.sources.exists(wheel)
