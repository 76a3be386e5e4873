"""The hosts that the settings name, and the credentials that belong to each."""

from __future__ import annotations

import os
from pathlib import Path
from urllib.parse import urlsplit

from agent_torch.model.credentials import user_info_in, without_user_info
from agent_torch.model.settings import PYTORCH_HOSTS, Settings

_DEFAULT_PORTS = {"http": 80, "https": 443}


class Hosts:
    def __init__(self, settings: Settings) -> None:
        named = (*settings.index_url, settings.storage_url, *settings.find_links, *settings.extra_index_url)
        urls = [url for url in (*named, *settings.extension_indexes, settings.extensions_url) if url]
        self._logins = [(address(url), login) for url in urls if (login := user_info_in(url))]
        self._names = {host_of(address(url)) for url in urls} - {""}
        if self._names.intersection(PYTORCH_HOSTS):
            self._names.update(PYTORCH_HOSTS)

    def names(self, url: str) -> bool:
        return host_of(url) in self._names

    def user_info(self, url: str) -> str:
        """Find ``user:password`` as the settings spell it, or nothing.

        Only the same scheme, host and port get it. Files need not lie below their index (devpi's do not),
        so the path only decides between several addresses on one server.
        """
        here = [(base, login) for base, login in self._logins if origin_of(base) == origin_of(url)]
        above = [(base, login) for base, login in here if f"{url}/".startswith(f"{base}/")]
        if above:
            return max(above)[1]
        return here[0][1] if here else ""

    def authorized(self, url: str) -> str:
        info = "" if user_info_in(url) else self.user_info(url)
        return url.replace("://", f"://{info}@", 1) if info else url


def address(location: str) -> str:
    """Spell a configured URL or path as a URL without credentials or a trailing slash."""
    if "://" not in location:
        return Path(os.path.abspath(os.path.expanduser(location))).as_uri()
    return without_user_info(location).rstrip("/")


def host_of(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def origin_of(url: str) -> str:
    """Spell scheme, host and port in one way; empty where the URL is malformed."""
    try:
        parts = urlsplit(url)
        return f"{parts.scheme}://{parts.hostname}:{parts.port or _DEFAULT_PORTS.get(parts.scheme)}"
    except ValueError:
        return ""
