"""The catalog as one choice sees it. Each finder remembers what it was asked, to report on just that."""

from __future__ import annotations

import functools
from datetime import date
from typing import TYPE_CHECKING, Sequence

from packaging.version import Version

from agent_torch.facts import EXTENSIONS_TABLE
from agent_torch.index.catalog import Catalog, Lookup
from agent_torch.index.listing import MergedListing, Rows
from agent_torch.index.page_reader import Found
from agent_torch.index.repositories import quoted_address
from agent_torch.model.contents import Contents, Kernels
from agent_torch.model.findings import Code, Finding
from agent_torch.model.settings import Settings
from agent_torch.model.versions import Backend
from agent_torch.model.wheel import Installed, Listing, Origin, Wheel
from agent_torch.net.hosts import host_of
from agent_torch.net.outcomes import OFFLINE, Failure

if TYPE_CHECKING:
    from agent_torch.index.table import Table

MAX_WHEELS_READ = 6


class IndexFinder:
    """Fetches the expected pages in one round, when the first of them is needed."""

    def __init__(self, catalog: Catalog, settings: Settings) -> None:
        self._catalog = catalog
        self._projects: Sequence[str] = ("torch",)
        self._backends: Sequence[Backend] = ()
        self._consulted: dict[tuple[str, bool], Lookup] = {}
        self._confirmed: dict[Wheel, bool] = {}
        self._has_remote_links = any(link.startswith(("http:", "https:")) for link in settings.find_links)
        self.table = catalog.table
        self.yanked = catalog.yanked

    def expect(self, projects: Sequence[str], backends: Sequence[Backend]) -> None:
        self._projects, self._backends = projects, backends

    def listing(self, project: str, nightly: bool = False) -> Listing:
        if (project, nightly) not in self._consulted:
            # torch always comes along: beside its page, a 403 means absent and not blocked.
            projects = self._projects if project in self._projects else ("torch", project)
            lookup = self._catalog.lookup(projects, backends=self._backends, nightly=nightly)
            self._consulted[project, nightly] = lookup
        return self._consulted[project, nightly].listings[project]

    def local(self, project: str) -> Listing:
        if self._has_remote_links:
            # In the same round as the index, so that a dead network is waited for once.
            self._catalog.lookup(self._projects, backends=self._backends)
        return self._catalog.local(project)

    def exists(self, wheel: Wheel) -> bool:
        if wheel not in self._confirmed:
            self._confirmed[wheel] = wheel in self._catalog.confirm([wheel])
        return self._confirmed[wheel]

    def page_url(self, project: str, backend: Backend | None, nightly: bool) -> str:
        # Where the page is depends on the index's layout, which only a look-up reveals.
        self.listing(project, nightly)
        return self._catalog.page_url(project, backend, nightly)

    @property
    def complete_through(self) -> Version:
        return self._catalog.facts.complete_through

    def day_of(self, torch: Version) -> date:
        return self._catalog.facts.day_of(torch)

    def findings(self, *, is_pinned: bool) -> list[Finding]:
        """Tell what was wrong with the pages that were consulted."""
        warnings: list[str | None] = []
        notes: list[Finding] = []
        for (project, _), lookup in self._consulted.items():
            warnings.append(lookup.warnings.get(project))
            # A page that ends early is no concern for a pin.
            if project == "torch" and not is_pinned:
                warnings.append(lookup.range_warnings.get(project))
            notes += lookup.notes
        return [*(Code.INDEX_FALLBACK.warning(text) for text in warnings if text), *notes]


class PublisherFinder:
    """Finds the wheels of compiled packages: on their authors' pages, in tables, and on others' indexes."""

    def __init__(self, catalog: Catalog, settings: Settings) -> None:
        self._catalog, self._settings = catalog, settings
        self._mirror = quoted_address(settings.extensions_url) if settings.extensions_url else ""
        self._outages: list[str] = []

    def by_authors(self, project: str, page: str | None) -> Listing:
        """List what the publisher's page has; without an answer from it, the cache's copy or the tables."""
        if page and (found := self._read(project, self._located(page), "the table of known wheels")):
            return MergedListing([found.rows(project, self._located)])
        own = [self._catalog.static_table] if self._settings.table else []
        tables = (table.releases(project) for table in (*own, _extensions_table()))
        return MergedListing([Rows(releases, self._located, Origin.TABLE) for releases in tables])

    def by_others(self, project: str) -> Listing:
        """List what ``extension_indexes`` have. Their files are not mirrored with the authors'."""
        urls = [f"{quoted_address(index)}/{project}/" for index in self._settings.extension_indexes]
        # In one round, so that silent servers are waited for once.
        self._catalog.pages.current(urls)
        pages = (self._read(project, url, "the other sources") for url in urls)
        return MergedListing([found.rows(project) for found in pages if found])

    def is_unmirrored(self, wheel: Wheel) -> bool:
        # Only a mirror is asked: the publishers' own hosts answer with a redirect to another.
        if not self._mirror:
            return False
        return wheel.origin is Origin.TABLE and self._catalog.lacks(wheel)

    def findings(self) -> list[Finding]:
        """Tell which sites could not be read."""
        return [Code.INDEX_FALLBACK.warning(outage) for outage in dict.fromkeys(self._outages)]

    def _located(self, url: str) -> str:
        """Move a publisher's address below ``extensions_url``, if that is set."""
        if not self._mirror or url.startswith(f"{self._mirror}/"):
            return url
        return url.replace("https://", f"{self._mirror}/", 1) if url.startswith("https://") else url

    def _read(self, project: str, url: str, instead: str) -> Found | None:
        outcome = self._catalog.pages.current([url])[url]
        # Publishers have no page for most builds.
        if isinstance(outcome, Failure) and not outcome.is_absent:
            failure, outcome = outcome, self._catalog.pages.last_known([url])[url]
            instead = "the expired cache" if isinstance(outcome, Found) else instead
            if failure != OFFLINE:
                place = f"{project}'s pages at {host_of(url) or url}"
                self._outages.append(f"cannot read {place} ({failure.reason}); using {instead}")
        return outcome if isinstance(outcome, Found) else None


@functools.lru_cache(maxsize=None)
def _extensions_table() -> Table:
    from agent_torch.index.table import Table

    return Table(EXTENSIONS_TABLE)


class LimitedInspector:
    """Reads only a few remote wheels, as each costs megabytes."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._read: set[Wheel] = set()

    def contents(self, wheel: Wheel) -> Contents:
        is_free = wheel.is_local or self._catalog.facts.of(wheel) != Contents()
        if not is_free:
            if len(self._read | {wheel}) > MAX_WHEELS_READ:
                return Contents(trouble=f"one choice reads no more than {MAX_WHEELS_READ} wheels")
            self._read.add(wheel)
        return self._catalog.contents(wheel)

    def kernels(self, torch: Installed) -> Kernels | None:
        from agent_torch.environment.distributions import kernels_of

        return kernels_of(torch)
