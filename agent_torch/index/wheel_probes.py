"""Questions about one wheel that need no download: is it there, what does it require, what is in it?"""

from __future__ import annotations

import contextlib
import io
from pathlib import Path
from typing import TYPE_CHECKING, Mapping, Sequence

from agent_torch.model.contents import Contents, contents_from
from agent_torch.model.files import local_path
from agent_torch.model.requires import metadata_in, parse_requires, sdist_metadata
from agent_torch.model.wheel import SDIST_SUFFIX, Wheel
from agent_torch.net.network import Network
from agent_torch.net.outcomes import OFFLINE, Failure, FailureKind, FetchError
from agent_torch.net.page_cache import CacheEntry

if TYPE_CHECKING:
    from agent_torch.net.lookup_client import LookupClient

_BRIEFLY = 600
_FOR_EVER = 1e10


class WheelProbes:
    def __init__(self, network: Network) -> None:
        self._network, self._cache = network, network.cache
        self._present: dict[str, bool | None] = {}
        self._contents: dict[str, Contents] = {}
        self._requires: dict[str, tuple[str, ...] | None] = {}

    def present(self, urls: Sequence[str]) -> Mapping[str, bool | None]:
        """Tell whether each file exists. Without an answer, the server's last one stands, or else None."""
        remote = []
        for url in set(urls) - set(self._present):
            if path := local_path(url):
                self._present[url] = path.is_file()
                continue
            entry = self._cache.load(f"head {url}")
            self._present[url] = entry.content
            if not entry.fresh:
                remote.append(url)
        for url, outcome in self._network.fetch(remote, _head, files=True).items():
            if not isinstance(outcome, Failure) or outcome.is_absent:
                self._present[url] = outcome is True
                self._cache.store(f"head {url}", CacheEntry(outcome is True, _BRIEFLY))
        return self._present

    def requires(self, wheel: Wheel) -> tuple[str, ...] | None:
        if wheel.hashed_url not in self._requires:
            self._requires[wheel.hashed_url] = self._read_requires(wheel)
        return self._requires[wheel.hashed_url]

    def contents(self, wheel: Wheel) -> Contents:
        if wheel.hashed_url not in self._contents:
            self._contents[wheel.hashed_url] = self._read_contents(wheel)
        return self._contents[wheel.hashed_url]

    def _read_contents(self, wheel: Wheel) -> Contents:
        from agent_torch.index.wheel_reader import read_local, read_remote

        # With a hash, a mirror's copy and the origin's are one.
        key = f"contents {wheel.sha256 or wheel.url}"
        if (entry := self._cache.load(key)).fresh:
            with contextlib.suppress(ValueError):
                return contents_from(entry.content)
        # A line may name a wheel of the user's own by its path.
        if path := local_path(wheel.url) if "://" in wheel.url else Path(wheel.url):
            return read_local(path)
        (outcome,) = self._network.fetch([wheel.url + wheel.signature], read_remote, files=True).values()
        if outcome == OFFLINE:
            return Contents()
        contents = Contents(trouble=outcome.reason) if isinstance(outcome, Failure) else outcome
        self._cache.store(
            key, CacheEntry(contents.to_json(), _BRIEFLY if contents.trouble else _lifetime(wheel))
        )
        return contents

    def _read_requires(self, wheel: Wheel) -> tuple[str, ...] | None:
        """Read the file or the cache, or else ask the server. Without an answer, an old entry stands."""
        if path := local_path(wheel.url):
            return parse_requires(metadata_in(path))
        key = f"requires {wheel.hashed_url}"
        entry = self._cache.load(key)
        cached = None if entry.content is None else tuple(entry.content)
        is_offered = wheel.has_metadata or wheel.is_sdist
        if entry.fresh or not is_offered:
            return cached
        address, mark, query = (wheel.url + wheel.signature).partition("?")
        suffix = "" if wheel.is_sdist else ".metadata"
        url = f"{address}{suffix}{mark}{query}"
        outcome = self._network.fetch([url], _get_requires, files=True)[url]
        if not isinstance(outcome, Failure):
            self._cache.store(key, CacheEntry(outcome, _lifetime(wheel)))
            return outcome
        if outcome.is_absent and cached is None:
            self._cache.store(key, CacheEntry(None, _BRIEFLY))
        return cached


def _lifetime(wheel: Wheel) -> float:
    # Only a hash ties an answer to the file: nightlies are overwritten.
    return _FOR_EVER if wheel.sha256 else _BRIEFLY


def _head(client: LookupClient, url: str) -> bool:
    headers = client.request(url, method="HEAD").headers
    if "html" in headers.get("Content-Type", "") and headers.get("Content-Length") != "0":
        raise FetchError(FailureKind.FAULT, "a page stands in for the file")
    return True


def _get_requires(client: LookupClient, url: str) -> tuple[str, ...]:
    """Read an sdist, or a wheel's PEP 658 file."""
    body = client.request(url).body
    is_sdist = url.partition("?")[0].endswith(SDIST_SUFFIX)
    requires = parse_requires(sdist_metadata(io.BytesIO(body)) if is_sdist else body)
    if requires is None:
        raise FetchError(FailureKind.FAULT, "the reply is not a package's metadata")
    return requires
