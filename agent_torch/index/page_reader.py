"""Pages by their URL: from memory, from a fresh cache entry, from a folder or from the network."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Mapping, NamedTuple, Sequence, Union
from urllib.parse import quote

import attrs

from agent_torch.index.bucket import XLA_BUCKET, NotAListing, read_listing
from agent_torch.index.listing import NO_HASH, Page, PageError, Rows
from agent_torch.model.files import local_path
from agent_torch.model.wheel import Origin
from agent_torch.net.network import Network
from agent_torch.net.outcomes import MAX_PAGE_BYTES, TOO_LARGE, Deadline, Failure, FailureKind, FetchError
from agent_torch.net.page_cache import CacheEntry

if TYPE_CHECKING:
    from agent_torch.net.lookup_client import LookupClient

NO_WHEEL = Failure(FailureKind.EMPTY, "the page lists no wheel")
_NOT_CACHED = CacheEntry(Failure(FailureKind.FAULT, "not in the cache"), max_age=0)
# A listing is made for each request, and says nothing of its age. This is what PyTorch's pages have.
_LISTING_MAX_AGE = 600.0
# How file servers refuse a query that they do not know.
_NO_LISTINGS = (400, 405, 501)


class Found(NamedTuple):
    """A page, and the facts of its cache entry. ``cached``: whether the server was not asked."""

    url: str
    page: Page
    max_age: float = 0
    stored_at: float = 0
    cached: bool = False

    def rows(
        self, project: str, locate: Callable[[str], str | None] = str, origin: Origin | None = None
    ) -> Rows:
        origin = origin or (Origin.CACHE if self.cached else Origin.INDEX)
        return Rows(self.page.projects.get(project, {}), locate, origin, self.page.signatures)


PageOutcome = Union[Found, Failure]
GetPages = Callable[[Sequence[str]], Mapping[str, PageOutcome]]


class PageReader:
    """Asks for each page at most once."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._outcomes: dict[str, PageOutcome] = {}
        self._entries: dict[str, CacheEntry] = {}

    def current(self, urls: Sequence[str], deadline: Deadline | None = None) -> Mapping[str, PageOutcome]:
        """Read pages that are up to date. Without a shared deadline, they get the whole timeout."""
        remote = []
        for url in (url for url in urls if url not in self._outcomes):
            if path := local_path(url):
                self._outcomes[url] = _read_local(url, path)
            elif self._entry(url).fresh:
                self._outcomes[url] = self._entry(url).content
            else:
                remote.append(url)
        self._outcomes.update(self._network.fetch(remote, self._read_remote, deadline))
        return {url: self._outcomes[url] for url in urls}

    def last_known(self, urls: Sequence[str]) -> Mapping[str, PageOutcome]:
        """Return what has been read, or else what the cache has, however old."""
        return {url: self._last_known(url) for url in urls}

    def _last_known(self, url: str) -> PageOutcome:
        outcome = self._outcomes.get(url)
        if outcome and (isinstance(outcome, Found) or local_path(url)):
            return outcome
        stored: PageOutcome = self._entry(url).content
        return stored

    def remember_missing(self, lifetimes: Mapping[str, float], witness: Found, deadline: Deadline) -> bool:
        """Cache pages as missing. False if they turn out to be faults instead.

        403 means absent only while the server gives other pages, so a cached witness is asked for again.
        """
        asked = [url for url in lifetimes if not local_path(url) and not self._entry(url).fresh]
        new = {url: outcome for url in asked if isinstance(outcome := self._outcomes[url], Failure)}
        if new and witness.cached:
            again = self._network.fetch([witness.url], self._read_remote, deadline)[witness.url]
            if isinstance(again, Failure):
                self._outcomes.update({url: Failure(FailureKind.FAULT, new[url].reason) for url in new})
                return False
            self._outcomes[witness.url] = again
        for url, failure in new.items():
            self._entries[url] = CacheEntry(failure, lifetimes[url])
            missing = {"kind": failure.kind.value, "reason": failure.reason}
            self._network.cache.store(url, CacheEntry({"missing": missing}, lifetimes[url]))
        return True

    def _entry(self, url: str) -> CacheEntry:
        """Load a page's cache entry, with an outcome for its content. A missing or unreadable one fails."""
        if url not in self._entries:
            stored = self._network.cache.load(url)
            try:
                self._entries[url] = attrs.evolve(stored, content=_stored_outcome(url, stored))
            except (AttributeError, KeyError, TypeError, ValueError):
                self._entries[url] = _NOT_CACHED
        return self._entries[url]

    def _read_remote(self, client: LookupClient, url: str) -> Found:
        try:
            if f"/{XLA_BUCKET}?prefix=" in url:
                fetched = CacheEntry(
                    read_listing(url, functools.partial(_listing_page, client)), _LISTING_MAX_AGE
                )
            else:
                fetched = _read_page(client, url, self._entry(url))
        except PageError as error:
            kind = FailureKind.EMPTY if isinstance(error, NotAListing) else FailureKind.FAULT
            raise FetchError(kind, str(error)) from None
        page: Page = fetched.content
        if not page.signatures:
            content = {"projects": page.projects, "folders": page.folders, "yanked": page.yanked}
            self._network.cache.store(url, attrs.evolve(fetched, content=content))
        return Found(url, page, fetched.max_age, fetched.stored_at)


def _read_page(client: LookupClient, url: str, old: CacheEntry) -> CacheEntry:
    """Fetch a page, or have the server confirm the old one."""
    from agent_torch.index.pages import parse_page

    reply = client.request(url, etag=old.etag)
    if reply.is_unchanged:
        max_age = reply.max_age if "Cache-Control" in reply.headers else old.max_age
        return CacheEntry(old.content.page, max_age, old.etag)
    client.is_done = True
    page = parse_page(reply.body, reply.url)
    # A sign-in page must not take the place of the last good page.
    if not (page.projects or page.folders):
        raise FetchError(FailureKind.EMPTY, NO_WHEEL.reason)
    return CacheEntry(page, reply.max_age, reply.etag)


def _read_local(url: str, path: Path) -> PageOutcome:
    try:
        return Found(url, _local_page(path))
    except (FileNotFoundError, NotADirectoryError):
        return Failure(FailureKind.ABSENT, "no such file or folder")
    except (OSError, ValueError, PageError) as error:
        return Failure(FailureKind.FAULT, getattr(error, "strerror", None) or str(error))


def _listing_page(client: LookupClient, url: str) -> bytes:
    try:
        return client.request(url).body
    except FetchError as error:
        failure, begun = error.failure, "&marker=" in url
        if begun and failure.is_absent:
            raise FetchError(FailureKind.FAULT, failure.reason) from None
        if not begun and failure.status in _NO_LISTINGS:
            raise FetchError(FailureKind.ABSENT, failure.reason) from None
        raise


def _local_page(path: Path) -> Page:
    """Read a page, a folder with an index.html, a folder of wheels, or one wheel."""
    from agent_torch.index.pages import PageBuilder, parse_page

    if (path / "index.html").is_file():
        path /= "index.html"
    if path.is_file() and path.suffix != ".whl":
        with path.open("rb") as file:
            data = file.read(MAX_PAGE_BYTES + 1)
        if len(data) > MAX_PAGE_BYTES:
            raise PageError(TOO_LARGE)
        return parse_page(data, path.as_uri())
    folder, names = (path.parent, [path.name]) if path.is_file() else (path, os.listdir(path))
    builder = PageBuilder(f"{folder.as_uri()}/")
    for name in names:
        builder.add(quote(os.fsencode(name)))
    return builder.page()


def _stored_outcome(url: str, entry: CacheEntry) -> PageOutcome:
    """Read a cache entry. One of another form raises AttributeError, KeyError, TypeError or ValueError."""
    content = entry.content
    if missing := content.get("missing"):
        return Failure(FailureKind(missing["kind"]), str(missing["reason"]))
    # A stored page may have a yanked file's URL alone.
    yanked = tuple(row if " " in row else f"{row} {NO_HASH}" for row in content.get("yanked", ()))
    page = Page(content["projects"], tuple(content["folders"]), yanked=yanked)
    rows = [rows for releases in page.projects.values() for rows in releases.values()]
    if not all(isinstance(text, str) for text in (*rows, *page.folders, *yanked)):
        raise TypeError(url)
    return Found(url, page, entry.max_age, entry.stored_at, cached=True)
