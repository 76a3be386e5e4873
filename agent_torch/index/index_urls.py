"""Where an index's files lie, and how links to the original hosts move onto a mirror."""

from __future__ import annotations

import re
from urllib.parse import quote, urlsplit

import attrs

from agent_torch.model.backend import backend_named
from agent_torch.model.settings import DEFAULT_STORAGE_URL, PYTORCH_HOSTS
from agent_torch.net.hosts import address

_ON_PYTORCH = re.compile(rf"https?://(?:{'|'.join(map(re.escape, PYTORCH_HOSTS))})/whl/")


@attrs.frozen
class Index:
    """One ``index_url``, without credentials.

    root: what stands for PyTorch's ``/whl``.
    channel: nightly or test, if ``url`` names one.
    folder: the back end's folder, if ``url`` names one.
    """

    url: str
    root: str
    channel: str | None = None
    folder: str | None = None

    @property
    def is_page(self) -> bool:
        return self.url.endswith((".html", ".htm")) or "?" in self.url

    def nightly(self) -> Index:
        if self.channel == "nightly":
            return self
        url = "/".join(filter(None, (self.root, "nightly", self.folder)))
        return Index(url, self.root, "nightly", self.folder)

    def covers(self, folder: str | None) -> bool:
        """Whether this index would list the files of a back end's folder."""
        return self.folder in (None, folder)

    def rebased(self, url: str) -> str:
        """A link on one of this index's pages, as it works from here."""
        if original := _ON_PYTORCH.match(url):
            return f"{self.root}/{url[original.end() :]}"
        # PyTorch's links are relative to the root of its server, which breaks a copy under a path.
        server = "/".join(self.root.split("/")[:3])
        copied = self.root.endswith("/whl") or self.root.startswith("file:")
        if copied and url.startswith(f"{server}/whl/") and not url.startswith(f"{self.root}/"):
            return self.root + url[len(f"{server}/whl") :]
        return url


def index_at(location: str) -> Index:
    url = quoted_address(location)
    root = url.partition("?")[0].rstrip("/")
    if root.endswith((".html", ".htm")):
        root = root.rpartition("/")[0]
    folder = channel = None
    if backend_named(_last_folder(root)):
        root, _, folder = root.rpartition("/")
    if _last_folder(root) == "nightly" or root.endswith("/whl/test"):
        root, _, channel = root.rpartition("/")
    return Index(url, root, channel, folder)


def quoted_address(location: str) -> str:
    """A configured URL or path, fit to start the URLs in a requirements file."""
    return quote(address(location), "/%+:@=&,?[]", errors="surrogateescape")


def rebased_on_storage(url: str, storage: str) -> str:
    below = url[len(DEFAULT_STORAGE_URL) :]
    return storage + below if url.startswith(f"{DEFAULT_STORAGE_URL}/") else url


def _last_folder(url: str) -> str:
    return urlsplit(url).path.rpartition("/")[2]
