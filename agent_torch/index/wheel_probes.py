"""Questions about one wheel that need no download: is it there, what does it require, what is in it?"""

from __future__ import annotations

import contextlib
import io
from pathlib import Path
from typing import TYPE_CHECKING, Sequence

from agent_torch.model.contents import Contents, contents_from
from agent_torch.model.files import local_path
from agent_torch.model.requires import metadata_in, parse_requires, sdist_metadata
from agent_torch.model.wheel import SDIST_SUFFIX, Wheel
from agent_torch.net.network import Network
from agent_torch.net.outcomes import OFFLINE, Deadline, Failure, FailureKind, FetchError
from agent_torch.net.page_cache import CacheEntry, PageCache

if TYPE_CHECKING:
    from agent_torch.net.lookup_client import LookupClient

_BRIEFLY = 600
_FOR_EVER = 1e10


class WheelProbes:
    def __init__(self, network: Network, cache: PageCache, timeout: float) -> None:
        self._network = network
        self._cache = cache
        self._timeout = timeout
        self._present: dict[str, bool | None] = {}
        self._contents: dict[str, Contents] = {}
        self._requires: dict[str, tuple[str, ...] | None] = {}

    def present(self, urls: Sequence[str]) -> set[str]:
        """Find those that exist. Where the server gives no answer, its last one stands."""
        remote = []
        for url in set(urls) - set(self._present):
            if path := local_path(url):
                self._present[url] = path.is_file()
                continue
            entry = self._cache.load(f"head {url}")
            self._present[url] = bool(entry.content) if entry else None
            if entry is None or not entry.fresh:
                remote.append(url)
        for url, outcome in self._network.fetch(remote, _head, Deadline(self._timeout), files=True).items():
            if not isinstance(outcome, Failure) or outcome.is_absent:
                self._present[url] = outcome is True
                self._cache.store(f"head {url}", CacheEntry(outcome is True, _BRIEFLY))
        return {url for url in urls if self._present[url]}

    def is_absent(self, url: str) -> bool:
        self.present([url])
        return self._present[url] is False

    def requires(self, wheel: Wheel) -> tuple[str, ...] | None:
        if wheel.hashed_url not in self._requires:
            path = local_path(wheel.url)
            self._requires[wheel.hashed_url] = (
                parse_requires(metadata_in(path)) if path else self._remote_requires(wheel)
            )
        return self._requires[wheel.hashed_url]

    def contents(self, wheel: Wheel) -> Contents:
        if wheel.hashed_url not in self._contents:
            self._contents[wheel.hashed_url] = self._read_contents(wheel)
        return self._contents[wheel.hashed_url]

    def _read_contents(self, wheel: Wheel) -> Contents:
        from agent_torch.index.wheel_reader import read_local, read_remote

        # With a hash, a mirror's copy and the origin's are one.
        key = f"contents {wheel.sha256 or wheel.url}"
        if (entry := self._cache.load(key)) and entry.fresh:
            with contextlib.suppress(ValueError):
                return contents_from(entry.content)
        # A line may name a wheel of the user's own by its path.
        if path := local_path(wheel.url) if "://" in wheel.url else Path(wheel.url):
            return read_local(path)
        url = wheel.url + wheel.signature
        outcome = self._network.fetch([url], read_remote, Deadline(self._timeout), files=True)[url]
        if outcome == OFFLINE:
            return Contents()
        contents = Contents(trouble=outcome.reason) if isinstance(outcome, Failure) else outcome
        is_lasting = wheel.sha256 and not contents.trouble
        self._cache.store(key, CacheEntry(contents.to_json(), _FOR_EVER if is_lasting else _BRIEFLY))
        return contents

    def _remote_requires(self, wheel: Wheel) -> tuple[str, ...] | None:
        """Read the cache, or else ask for the metadata. Without an answer, an expired entry stands."""
        key = f"requires {wheel.hashed_url}"
        entry = self._cache.load(key)
        cached = None if entry is None or entry.content is None else tuple(entry.content)
        if entry and entry.fresh:
            return cached
        if not (wheel.has_metadata or wheel.is_sdist):
            return cached
        path, mark, query = (wheel.url + wheel.signature).partition("?")
        suffix = "" if wheel.is_sdist else ".metadata"
        url = f"{path}{suffix}{mark}{query}"
        outcome = self._network.fetch([url], _read_requires, Deadline(self._timeout), files=True)[url]
        if not isinstance(outcome, Failure):
            # Only a hash ties the answer to the file: nightlies are overwritten.
            self._cache.store(key, CacheEntry(outcome, _FOR_EVER if wheel.sha256 else _BRIEFLY))
            return outcome
        if outcome.is_absent and cached is None:
            self._cache.store(key, CacheEntry(None, _BRIEFLY))
        return cached


def _head(client: LookupClient, url: str) -> bool:
    headers = client.request(url, method="HEAD").headers
    if "html" in headers.get("Content-Type", "") and headers.get("Content-Length") != "0":
        raise FetchError(FailureKind.FAULT, "a page stands in for the file")
    return True


def _read_requires(client: LookupClient, url: str) -> tuple[str, ...]:
    """Read an sdist, or a wheel's PEP 658 file."""
    body = client.request(url).body or b""
    is_sdist = url.partition("?")[0].endswith(SDIST_SUFFIX)
    requires = parse_requires(sdist_metadata(io.BytesIO(body)) if is_sdist else body)
    if requires is None:
        raise FetchError(FailureKind.FAULT, "the reply is not a package's metadata")
    return requires
