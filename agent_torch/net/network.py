"""Parallel requests under one deadline, and the memory of servers that gave no answer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Callable, Iterable, TypeVar

from agent_torch.model.settings import Settings
from agent_torch.net.hosts import Hosts, origin_of
from agent_torch.net.outcomes import OFFLINE, Deadline, Failure, FailureKind
from agent_torch.net.page_cache import CacheEntry, PageCache
from agent_torch.net.parallel import in_parallel

if TYPE_CHECKING:
    from agent_torch.net.lookup_client import LookupClient

OUTAGE_SECONDS = 120
MAX_PARALLEL = 16
# As a share of the timeout.
SHORT_TRY = 0.2

T = TypeVar("T")
_Read = Callable[["LookupClient", str], T]


class Network:
    """A server's time is lost once. After that, whatever is likely to hang too gets a short try."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.hosts = Hosts(settings)
        self.cache = PageCache(settings.cache_dir)
        self._indexes = {origin_of(url) for url in settings.index_url}
        self._outages: dict[str, Failure] = {}
        self._answering: set[str] = set()
        self._late: set[str] = set()

    def fetch(
        self, urls: Iterable[str], read: _Read[T], deadline: Deadline | None = None, *, files: bool = False
    ) -> dict[str, T | Failure]:
        """Call ``read(client, url)`` for each URL, or tell why that failed, by the deadline or the timeout.

        files: the URLs are no pages. A server's files fail together, and apart from its pages.
        """
        shared, distinct = deadline or Deadline(self._settings.timeout), list(dict.fromkeys(urls))

        def outcome(url: str) -> T | Failure:
            scope = f"files {origin_of(url)}" if files else url
            return self._reason_not_to_ask(url, scope) or self._fetch(url, scope, read, shared)

        return dict(zip(distinct, in_parallel(outcome, distinct, MAX_PARALLEL)))

    def _reason_not_to_ask(self, url: str, scope: str) -> Failure | None:
        if self._settings.offline:
            return OFFLINE
        if not self.hosts.names(url):
            return Failure(FailureKind.FAULT, "the settings do not name this host")
        for key in map(self._outage_key, (origin_of(url), scope)):
            if key in self._outages:
                return self._outages[key]
            if (entry := self.cache.load(key)).fresh:
                return Failure(FailureKind.OUTAGE, f"{entry.content}, a moment ago")
        return None

    def _fetch(self, url: str, scope: str, read: _Read[T], deadline: Deadline) -> T | Failure:
        from agent_torch.net.lookup_client import LookupClient

        origin, short_try = origin_of(url), self._settings.timeout * SHORT_TRY
        if self._is_suspect(origin) and deadline.left() > short_try:
            deadline = Deadline(short_try)
        client = LookupClient(self._settings, deadline)
        # A server that had little of the time is not to blame for missing the deadline.
        had_time = deadline.left() > deadline.seconds / 2
        result = client.run(read, url)
        if not isinstance(result, Failure):
            deadline.renew()
        if not isinstance(result, Failure) or result.kind is not FailureKind.OUTAGE:
            self._answering.add(origin)
            return result
        if deadline.left() <= 0:
            self._late.add(origin)
        if had_time:
            key = self._outage_key(scope if origin in self._answering or client.answered else origin)
            self._outages[key] = result
            self.cache.store(key, CacheEntry(result.reason, OUTAGE_SECONDS))
        return result

    def _is_suspect(self, origin: str) -> bool:
        """Whether a server is likely to hang."""
        # Where no server has answered, the network is to blame. An index is worth its time even then.
        is_cut_off = bool(self._late) and not self._answering
        return origin in self._late or (is_cut_off and origin not in self._indexes)

    def _outage_key(self, where: str) -> str:
        # Whoever raises the timeout wants another try.
        return f"outage {self._settings.timeout:g} {where}"
