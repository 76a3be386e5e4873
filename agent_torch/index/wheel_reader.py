"""Reading what a torch wheel says of itself: from a file, or with five range requests and no download."""

from __future__ import annotations

import contextlib
import io
import re
import zipfile
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Generator, Iterator

from agent_torch.model.contents import KERNEL_FILES, VERSION_FILE, Contents, kernels_in, parse_backend
from agent_torch.model.requires import parse_requires
from agent_torch.net.outcomes import FailureKind, FetchError

if TYPE_CHECKING:
    from agent_torch.net.lookup_client import LookupClient

MAX_READ_BYTES = 32 << 20
MAX_DIRECTORY_BYTES = 8 << 20
MAX_INFLATED_BYTES = 128 << 20
_MAX_TEXT_BYTES = 1 << 20
_MAX_REQUESTS = 8
_CHUNK_BYTES = 1 << 18
# The end record, its longest comment, and zip64's two records before it.
_TAIL_BYTES = 22 + 0xFFFF + 76
# A member's local header may have other extra fields than the directory tells.
_HEADER_ALLOWANCE = 2048
_METADATA = re.compile(r"[^/]+\.dist-info/METADATA")
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OverflowError, OSError)

# From a range, as its header spells it: the range's start, the size of the file, and the range's bytes.
OpenRange = Callable[[str], "tuple[int, int, Generator[bytes, None, None]]"]


def read_remote(client: LookupClient, url: str) -> Contents:
    return read_ranges(lambda span: client.open_range(url, span))


def read_local(path: Path) -> Contents:
    def open_range(span: str) -> tuple[int, int, Generator[bytes, None, None]]:
        size, (first, last) = path.stat().st_size, span.split("-")
        start = int(first) if first else max(0, size - int(last))
        return start, size, _blocks(path, start)

    try:
        return read_ranges(open_range)
    except FetchError as error:
        return Contents(trouble=error.failure.reason)


def read_ranges(open_range: OpenRange) -> Contents:
    """Read the back end, the kernels and the dependencies. Raises FetchError."""
    try:
        with _RangeFile(open_range) as file, zipfile.ZipFile(file) as archive:
            members = {member.filename: member for member in archive.infolist()}

            def chunks(name: str | None, limit: int) -> Iterator[bytes]:
                if name in members:
                    yield from _inflated(archive, file, members[name], limit)

            backend = parse_backend(b"".join(chunks(VERSION_FILE, _MAX_TEXT_BYTES)).decode(errors="replace"))
            metadata = next(filter(_METADATA.fullmatch, members), None)
            requires = parse_requires(b"".join(chunks(metadata, _MAX_TEXT_BYTES)))
            library = next((name for name in KERNEL_FILES if name in members), None)
            return Contents(backend, kernels_in(chunks(library, MAX_INFLATED_BYTES), backend), requires)
    except _ZIP_ERRORS:
        raise FetchError(FailureKind.FAULT, "it is no sound wheel") from None


def _inflated(
    archive: zipfile.ZipFile, file: _RangeFile, member: zipfile.ZipInfo, limit: int
) -> Iterator[bytes]:
    # zipfile bounds the output of no other method.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise zipfile.BadZipFile
    file.read_ahead_to = member.header_offset + _HEADER_ALLOWANCE + member.compress_size
    with archive.open(member) as content:
        for _ in range(limit // _CHUNK_BYTES):
            if not (chunk := content.read(_CHUNK_BYTES)):
                return
            yield chunk


def _blocks(path: Path, start: int) -> Generator[bytes, None, None]:
    with open(path, "rb") as file:
        file.seek(start)
        yield from iter(lambda: file.read(1 << 16), b"")


class _RangeFile(io.RawIOBase):
    """A file of which only what is read gets fetched. Reads that follow one another share a request.

    read_ahead_to: how far the next request should reach.
    """

    def __init__(self, open_range: OpenRange) -> None:
        self._open_range = open_range
        self._stream = contextlib.ExitStack()
        self._requests = self._received = self._position = self._stream_end = self.read_ahead_to = 0
        self._request(f"-{_TAIL_BYTES}")
        self._tail_at = self._stream_at
        self._tail = self._take(min(self._size - self._tail_at, _TAIL_BYTES))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("before the start of the file")
        self._position = position
        return position

    def read(self, size: int = -1) -> Any:
        start = self._position
        end = self._size if size < 0 else min(start + size, self._size)
        if end - start > MAX_DIRECTORY_BYTES:
            raise FetchError(FailureKind.FAULT, f"its directory is over {MAX_DIRECTORY_BYTES >> 20} MB")
        if end <= start:
            return b""
        self._position = end
        if start >= self._tail_at:
            return self._tail[start - self._tail_at : end - self._tail_at]
        if not (start == self._stream_at and end <= self._stream_end):
            self._request(f"{start}-{max(end, self.read_ahead_to) - 1}")
            self._stream_end = max(end, self.read_ahead_to)
        if self._stream_at != start:
            raise FetchError(FailureKind.FAULT, "the server sent another range")
        return self._take(end - start)

    def close(self) -> None:
        self._stream.close()
        super().close()

    def _request(self, span: str) -> None:
        self._stream.close()
        self._requests += 1
        if self._requests > _MAX_REQUESTS:
            raise FetchError(FailureKind.FAULT, f"it takes more than {_MAX_REQUESTS} requests")
        self._stream_at, self._size, self._chunks = self._open_range(span)
        self._stream.callback(self._chunks.close)
        self._stream_end, self._buffer = self._size, bytearray()

    def _take(self, count: int) -> bytes:
        while len(self._buffer) < count:
            chunk = next(self._chunks, b"")
            self._received += len(chunk)
            if not chunk:
                raise FetchError(FailureKind.FAULT, "the reply was cut short")
            if self._received > MAX_READ_BYTES:
                raise FetchError(FailureKind.FAULT, f"it takes more than {MAX_READ_BYTES >> 20} MB")
            self._buffer += chunk
        data = bytes(self._buffer[:count])
        del self._buffer[:count]
        self._stream_at += count
        return data
