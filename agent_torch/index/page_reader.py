"""Pages by their URL: from memory, from a fresh cache entry, from a folder or from the network."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Mapping, NamedTuple, Sequence, Union
from urllib.parse import quote

from agent_torch.index.bucket import XLA_BUCKET, NotAListing, read_listing
from agent_torch.index.listing import NO_HASH, Page, PageError
from agent_torch.model.files import local_path
from agent_torch.model.settings import Settings
from agent_torch.net.network import Network
from agent_torch.net.outcomes import MAX_PAGE_BYTES, TOO_LARGE, Deadline, Failure, FailureKind, FetchError
from agent_torch.net.page_cache import CacheEntry, PageCache

if TYPE_CHECKING:
    from agent_torch.net.lookup_client import LookupClient

NO_WHEEL = Failure(FailureKind.EMPTY, "the page lists no wheel")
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


PageOutcome = Union[Found, Failure]
GetPages = Callable[[Sequence[str]], Mapping[str, PageOutcome]]


class PageReader:
    """Asks for each page at most once."""

    def __init__(self, network: Network, cache: PageCache) -> None:
        self._network = network
        self._cache = cache
        self._outcomes: dict[str, PageOutcome] = {}
        self._entries: dict[str, CacheEntry | None] = {}

    @classmethod
    def for_settings(cls, settings: Settings) -> PageReader:
        cache = PageCache(settings.cache_dir)
        return cls(Network(settings, cache), cache)

    def current(self, urls: Sequence[str], deadline: Deadline) -> Mapping[str, PageOutcome]:
        remote = []
        for url in urls:
            if url in self._outcomes:
                continue
            if path := local_path(url):
                self._outcomes[url] = _read_local(url, path)
            elif (entry := self._entry(url)) and entry.fresh:
                self._outcomes[url] = _outcome(url, entry)
            else:
                remote.append(url)
        self._outcomes.update(self._network.fetch(remote, self._read_remote, deadline))
        return {url: self._outcomes[url] for url in urls}

    def last_known(self, urls: Sequence[str]) -> Mapping[str, PageOutcome]:
        """Return what has been read, or else what the cache has, however old."""
        return {url: self._last_known(url) for url in urls}

    def _last_known(self, url: str) -> PageOutcome:
        outcome, entry = self._outcomes.get(url), self._entry(url)
        if isinstance(outcome, Found):
            return outcome
        if outcome and local_path(url):
            return outcome
        return _outcome(url, entry) if entry else Failure(FailureKind.FAULT, "not in the cache")

    def remember_missing(self, lifetimes: Mapping[str, float], witness: Found, deadline: Deadline) -> bool:
        """Cache pages as missing. False if they turn out to be faults instead.

        403 means absent only while the server gives other pages, so a cached witness is asked for again.
        """
        asked = {url: self._outcomes[url] for url in lifetimes if self._was_asked_for(url)}
        new = {url: outcome for url, outcome in asked.items() if isinstance(outcome, Failure)}
        if new and witness.cached:
            again = self._network.fetch([witness.url], self._read_remote, deadline)[witness.url]
            if isinstance(again, Failure):
                self._outcomes.update(
                    {url: Failure(FailureKind.FAULT, old.reason) for url, old in new.items()}
                )
                return False
            self._outcomes[witness.url] = again
        for url, failure in new.items():
            missing = {"kind": failure.kind.value, "reason": failure.reason}
            self._entries[url] = entry = CacheEntry({"missing": missing}, lifetimes[url])
            self._cache.store(url, entry)
        return True

    def _was_asked_for(self, url: str) -> bool:
        """Whether its outcome is a server's, and not that of a folder or of the cache."""
        if local_path(url):
            return False
        entry = self._entries[url]
        return entry is None or not entry.fresh

    def _entry(self, url: str) -> CacheEntry | None:
        if url not in self._entries:
            entry = self._cache.load(url)
            self._entries[url] = entry if entry and _is_readable(entry.content) else None
        return self._entries[url]

    def _read_remote(self, client: LookupClient, url: str) -> Found:
        from agent_torch.index.pages import parse_page

        old = self._entries[url]
        is_listing = f"/{XLA_BUCKET}?prefix=" in url
        try:
            if is_listing:
                page = read_listing(url, functools.partial(_listing_page, client))
                max_age, etag = _LISTING_MAX_AGE, None
            else:
                reply = client.request(url, etag=old.etag if old else None)
                max_age, etag = reply.max_age, reply.etag
                if old and reply.body is None:
                    page, etag = _page(old), old.etag
                    max_age = max_age if "Cache-Control" in reply.headers else old.max_age
                else:
                    client.is_done = True
                    page = parse_page(reply.body or b"", reply.url)
        except PageError as error:
            kind = FailureKind.EMPTY if isinstance(error, NotAListing) else FailureKind.FAULT
            raise FetchError(kind, str(error)) from None
        content = {"projects": page.projects, "folders": page.folders, "yanked": page.yanked}
        entry = CacheEntry(content, max_age, etag)
        if not (page.projects or page.folders or is_listing):
            # A sign-in page must not take the place of the last good page.
            raise FetchError(FailureKind.EMPTY, NO_WHEEL.reason)
        if not page.signatures:
            self._cache.store(url, entry)
        return Found(url, page, max_age, entry.stored_at)


def _read_local(url: str, path: Path) -> PageOutcome:
    try:
        return Found(url, _local_page(path))
    except (FileNotFoundError, NotADirectoryError):
        return Failure(FailureKind.ABSENT, "no such file or folder")
    except (OSError, ValueError, PageError) as error:
        return Failure(FailureKind.FAULT, getattr(error, "strerror", None) or str(error))


def _listing_page(client: LookupClient, url: str) -> bytes:
    try:
        return client.request(url).body or b""
    except FetchError as error:
        failure, begun = error.failure, "&marker=" in url
        if begun and failure.is_absent:
            raise FetchError(FailureKind.FAULT, failure.reason) from None
        if not begun and failure.status in _NO_LISTINGS:
            raise FetchError(FailureKind.ABSENT, failure.reason) from None
        raise


def _local_page(path: Path) -> Page:
    """A page, a folder with an index.html, a folder of wheels, or one wheel."""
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


def _page(entry: CacheEntry) -> Page:
    content = entry.content
    # A stored page may have a yanked file's URL alone.
    yanked = tuple(row if " " in row else f"{row} {NO_HASH}" for row in content.get("yanked", ()))
    return Page(content["projects"], tuple(content["folders"]), yanked=yanked)


def _is_readable(content: Any) -> bool:
    """Whether a cache entry has the form that this release knows."""
    try:
        if missing := content.get("missing"):
            return missing["kind"] in list(FailureKind) and isinstance(missing["reason"], str)
        rows = [rows for releases in content["projects"].values() for rows in releases.values()]
        return all(isinstance(text, str) for text in (*rows, *content["folders"], *content.get("yanked", ())))
    except (AttributeError, KeyError, TypeError):
        return False


def _outcome(url: str, entry: CacheEntry) -> PageOutcome:
    if missing := entry.content.get("missing"):
        return Failure(FailureKind(missing["kind"]), missing["reason"])
    return Found(url, _page(entry), entry.max_age, entry.stored_at, cached=True)
