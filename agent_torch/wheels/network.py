"""Parallel requests under one deadline, and the memory of servers that gave no answer."""

from __future__ import annotations

import collections
import functools
import threading
import time
from typing import TYPE_CHECKING, Callable, Generic, Sequence, TypeVar

import attrs

from agent_torch.model.settings import Settings
from agent_torch.wheels.hosts import Hosts, origin_of
from agent_torch.wheels.page_cache import Entry, PageCache

if TYPE_CHECKING:
    from agent_torch.wheels.lookup_client import LookupClient

OUTAGE_SECONDS = 120
MAX_PARALLEL = 16

T = TypeVar("T")


@attrs.frozen
class Failure:
    """Why there is no answer. ``reason`` is a few words without a URL.

    kind: ``absent`` (403 or 404, which may also mean blocked), ``empty`` (a page without wheels),
        ``outage`` (asking again soon would cost time, or annoy the server) or ``fault`` (anything else).
    """

    kind: str
    reason: str


OFFLINE = Failure("fault", "offline")


class FetchError(Exception):
    def __init__(self, kind: str, reason: str) -> None:
        super().__init__(kind, reason)
        self.failure = Failure(kind, reason)


class Deadline:
    """The time that one server has. It starts with the first request, so that imports do not count."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._start: float | None = None
        self._extension = 0.0

    def left(self) -> float:
        return self.seconds + self._extension - self._elapsed()

    def renew(self) -> None:
        """A server that delivers is slow and not down, so it gets its time again, up to thrice in all."""
        self._extension = min(self._elapsed(), 2 * self.seconds)

    def _elapsed(self) -> float:
        if self._start is None:
            self._start = time.monotonic()
        return time.monotonic() - self._start


class Background(Generic[T]):
    """A call in a daemon thread. concurrent.futures would wait for a hanging connection at exit."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._result: list[T] = []
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, args=(function,), daemon=True)
        self._thread.start()

    def _run(self, function: Callable[[], T]) -> None:
        try:
            self._result.append(function())
        except BaseException as error:  # noqa: BLE001 (raised again in the thread that waits)
            self._error = error

    def finished(self, timeout: float | None) -> bool:
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def result(self) -> T:
        self._thread.join()
        if self._error:
            raise self._error
        return self._result[0]


def in_parallel(functions: Sequence[Callable[[], T]]) -> list[T]:
    others = [Background(function) for function in functions[1:]]
    return [function() for function in functions[:1]] + [other.result() for other in others]


class Network:
    def __init__(self, settings: Settings, cache: PageCache) -> None:
        self._settings = settings
        self._hosts = Hosts(settings)
        self._cache = cache
        self._outages: dict[str, Failure] = {}
        self._answering: set[str] = set()

    def fetch(
        self, urls: Sequence[str], read: Callable[[LookupClient, str], T], deadline: Deadline
    ) -> dict[str, T | Failure]:
        """``read(client, url)`` for each URL, or why it failed. Returns by the deadline."""
        waiting = collections.deque(dict.fromkeys(urls))
        results: dict[str, T | Failure] = {}

        def work() -> None:
            while True:
                try:
                    url = waiting.popleft()
                except IndexError:
                    return
                results[url] = self._reason_not_to_ask(url) or self._fetch(url, read, deadline)

        in_parallel([work] * min(len(waiting), MAX_PARALLEL))
        return results

    def _reason_not_to_ask(self, url: str) -> Failure | None:
        if self._settings.offline:
            return OFFLINE
        if not self._hosts.names(url):
            return Failure("fault", "the settings do not name this host")
        for key in map(self._outage_key, (origin_of(url), url)):
            if key in self._outages:
                return self._outages[key]
            entry = self._cache.load(key)
            if entry and entry.fresh:
                return Failure("outage", f"{entry.content}, a moment ago")
        return None

    def _fetch(self, url: str, read: Callable[[LookupClient, str], T], deadline: Deadline) -> T | Failure:
        from agent_torch.wheels.lookup_client import LookupClient

        client = LookupClient(self._settings, deadline)
        # A server that had little of the time is not to blame for missing the deadline.
        had_time = deadline.left() > deadline.seconds / 2
        running = Background(functools.partial(client.run, read, url))
        while not running.finished(max(deadline.left(), 0)):
            if deadline.left() <= 0:
                result: T | Failure = client.too_slow().failure
                break
        else:
            result = running.result()
        origin = origin_of(url)
        if not isinstance(result, Failure):
            deadline.renew()
        if not isinstance(result, Failure) or result.kind != "outage":
            self._answering.add(origin)
        elif had_time:
            key = self._outage_key(url if origin in self._answering or client.answered else origin)
            self._outages[key] = result
            self._cache.store(key, Entry(result.reason, OUTAGE_SECONDS))
        return result

    def _outage_key(self, where: str) -> str:
        # Whoever raises the timeout wants another try.
        return f"outage {self._settings.timeout:g} {where}"
