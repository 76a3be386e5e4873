"""What servers have said, kept on disk for many processes at once.

An entry is one file that is replaced as a whole, so nobody needs a lock. It is a line with a checksum,
then JSON; one that is damaged, or of another format, counts as missing.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import time
import zlib
from pathlib import Path
from typing import Any

import attrs

from agent_torch.model.credentials import hide_credentials
from agent_torch.model.files import write_atomically

CACHE_FORMAT = 1
_ABANDONED_AFTER = 3600


@attrs.frozen
class CacheEntry:
    content: Any
    max_age: float
    etag: str | None = None
    stored_at: float = attrs.field(factory=lambda: time.time())

    @property
    def fresh(self) -> bool:
        # An entry from the future was written under a wrong clock, and would stay fresh for too long.
        return 0 <= time.time() - self.stored_at < self.max_age


NO_ENTRY = CacheEntry(None, max_age=0)


class PageCache:
    """``trouble`` says why something could not be stored, if that has happened."""

    def __init__(self, cache_dir: str) -> None:
        self._folder = Path(os.path.expanduser(cache_dir), "pages")
        self._swept = False
        self.trouble: str | None = None

    def load(self, key: str) -> CacheEntry:
        """Read an entry, however old. One that is missing has no content, and is never fresh."""
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
            header, _, body = self._path(key).read_bytes().partition(b"\n")
            if header == _header(key, body):
                row = json.loads(body)
                return CacheEntry(row["content"], float(row["max_age"]), row["etag"], float(row["stored_at"]))
        return NO_ENTRY

    def store(self, key: str, entry: CacheEntry) -> None:
        body = json.dumps(attrs.asdict(entry, recurse=False)).encode()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._sweep()
            write_atomically(self._path(key), _header(key, body) + b"\n" + body)
        except OSError as error:
            self.trouble = f"cannot write the page cache in {self._folder}: {error.strerror or error}"

    def _path(self, key: str) -> Path:
        # The query of a bucket's listing is our own.
        shown = key if re.fullmatch(r"[^?@]+\?prefix=[^&]*", key) else hide_credentials(key)
        readable = re.sub(r"[^A-Za-z0-9.]+", "-", shown)[-100:].strip("-.")
        return self._folder / f"{readable}-{zlib.crc32(_bytes(key)):08x}"

    def _sweep(self) -> None:
        """Remove what killed writers have left."""
        if not self._swept:
            self._swept = True
            for path in self._folder.glob(".*.tmp"):
                with contextlib.suppress(OSError):
                    if time.time() - path.stat().st_mtime > _ABANDONED_AFTER:
                        path.unlink()


def _header(key: str, body: bytes) -> bytes:
    checksum = zlib.crc32(body, zlib.adler32(_bytes(key)))
    return json.dumps({"format": CACHE_FORMAT, "crc32": checksum}).encode()


def _bytes(key: str) -> bytes:
    return key.encode(errors="backslashreplace")
