"""The wheels of compiled packages: on their authors' pages, in the table of them, and on others' indexes."""

from __future__ import annotations

import functools
from typing import Callable, Mapping, NamedTuple

import attrs

from agent_torch.facts import EXTENSIONS_TABLE
from agent_torch.index.listing import MergedListing, Rows
from agent_torch.index.page_reader import Found, PageReader
from agent_torch.index.repositories import quoted_address
from agent_torch.index.table import Table
from agent_torch.model.settings import Settings
from agent_torch.model.wheel import Listing, Origin
from agent_torch.net.hosts import host_of
from agent_torch.net.outcomes import OFFLINE, Deadline, Failure

_HTTPS = "https://"


class Published(NamedTuple):
    """``outages``: a sentence for each page that could not be read."""

    listing: Listing
    outages: tuple[str, ...] = ()


class Publishers:
    """``own_table`` gives the rows that the operator's table has of a project."""

    def __init__(
        self, settings: Settings, pages: PageReader, own_table: Callable[[str], Mapping[str, str]]
    ) -> None:
        self._settings, self._pages, self._own_table = settings, pages, own_table
        self._root = quoted_address(settings.extensions_url) if settings.extensions_url else ""

    def authors(self, project: str, page: str | None) -> Published:
        """What the publisher's page lists; without an answer from it, the cache's copy or the tables."""
        outages: tuple[str, ...] = ()
        if page:
            rows, outages = self._read(project, self.located(page), "the table of known wheels")
            if rows:
                return Published(MergedListing([rows]), outages)
        tables = (self._own_table(project), self._shipped(project))
        return Published(MergedListing([Rows(rows, self.located, Origin.TABLE) for rows in tables]), outages)

    def others(self, project: str) -> Published:
        """What ``extension_indexes`` list."""
        pages = [f"{quoted_address(index)}/{project}/" for index in self._settings.extension_indexes]
        self._pages.current(pages, Deadline(self._settings.timeout))
        found = [self._read(project, page, "the other sources") for page in pages]
        # Their files lie where they say, and not where the authors' are mirrored.
        parts = [attrs.evolve(rows, locate=str) for rows, _ in found if rows]
        return Published(MergedListing(parts), tuple(outage for _, outages in found for outage in outages))

    def located(self, url: str) -> str:
        """A publisher's address, below ``extensions_url`` if that is set."""
        if not self._root or url.startswith(f"{self._root}/"):
            return url
        return f"{self._root}/{url[len(_HTTPS) :]}" if url.startswith(_HTTPS) else url

    def _read(self, project: str, url: str, instead: str) -> tuple[Rows | None, tuple[str, ...]]:
        outcome, outages = self._pages.current([url], Deadline(self._settings.timeout))[url], []
        # Publishers have no page for most builds.
        if isinstance(outcome, Failure) and not outcome.is_absent:
            failure, outcome = outcome, self._pages.last_known([url])[url]
            instead = "the expired cache" if isinstance(outcome, Found) else instead
            if failure != OFFLINE:
                place = f"{project}'s pages at {host_of(url) or url}"
                outages.append(f"cannot read {place} ({failure.reason}); using {instead}")
        if isinstance(outcome, Failure):
            return None, tuple(outages)
        origin, page = Origin.CACHE if outcome.cached else Origin.INDEX, outcome.page
        return Rows(page.projects.get(project, {}), self.located, origin, page.signatures), tuple(outages)

    @staticmethod
    @functools.lru_cache(maxsize=None)
    def _shipped(project: str) -> Mapping[str, str]:
        return Table(EXTENSIONS_TABLE).releases(project)
