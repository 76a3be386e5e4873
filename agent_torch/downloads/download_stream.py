"""One attempt at reading a large file, or the rest of it, from a server or a folder."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path
from typing import Any, Callable, Iterator

import attrs
import requests

from agent_torch.model.files import local_path
from agent_torch.net.http import (
    CONTENT_RANGE,
    REQUEST_ERRORS,
    RefusedRedirect,
    Session,
    describe,
    header_number,
    retry_after,
)

_CHUNK_BYTES = 1 << 20
_SLOWEST_BYTES_A_SECOND = 1000
# A caching proxy may fetch much of a wheel before it sends the first byte.
_SILENCE_IN_TIMEOUTS = 6


class StreamFailed(Exception):
    """The source's fault, in a few words without a URL. It is no OSError, so that those are the disk's.

    lasting: whether another attempt would end alike.
    pause: the seconds that the server asks us to wait.
    """

    def __init__(self, reason: str, *, lasting: bool = False, pause: float = 0) -> None:
        super().__init__(reason)
        self.lasting = lasting
        self.pause = pause


@attrs.frozen(kw_only=True)
class Stream:
    """The bytes of a file from ``start`` on, which is 0 where the source cannot resume.

    size: of the whole file, if the source tells it.
    revision: changes whenever the file does; empty if the source gives no such mark.
    """

    start: int
    size: int | None
    revision: str
    chunks: Iterator[bytes]


@contextlib.contextmanager
def open_stream(
    session: Session, url: str, timeout: float, *, start: int = 0, method: str = "GET", patient: bool = True
) -> Iterator[Stream]:
    """Start reading a URL. ``patient`` allows for a mirror that fetches the file itself before it answers."""
    silence = timeout * _SILENCE_IN_TIMEOUTS if patient else timeout
    with contextlib.ExitStack() as stack:

        def ask(headers: dict[str, str]) -> requests.Response:
            reply = session.request(method, url, headers=headers, stream=True, timeout=(timeout, silence))
            return stack.enter_context(reply)

        with _as_failure():
            path = local_path(url)
            stream = _from_folder(stack, path, start) if path else _from_server(ask, start, silence)
        yield stream


def _from_folder(stack: contextlib.ExitStack, path: Path, start: int) -> Stream:
    if not path.is_file():
        raise StreamFailed("no such file", lasting=True)
    file = stack.enter_context(path.open("rb"))
    status = os.fstat(file.fileno())
    start = file.seek(start if start <= status.st_size else 0)
    return Stream(
        start=start,
        size=status.st_size,
        revision=f"{status.st_mtime_ns}-{status.st_size}",
        chunks=_chunks(file.read, status.st_size - start),
    )


def _from_server(ask: Callable[[dict[str, str]], requests.Response], start: int, silence: float) -> Stream:
    # Offsets and hashes count the bytes of the file, not of a compressed copy.
    reply = ask({"Accept-Encoding": "identity", **({"Range": f"bytes={start}-"} if start else {})})
    part = CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", ""))
    size: int | None
    if reply.status_code == 200:
        start, size = 0, header_number(reply.headers, "Content-Length")
    elif reply.status_code == 206 and part and int(part[1]) == start:
        size = int(part[2])
    elif reply.status_code in (206, 416) and start:
        reply.close()
        return _from_server(ask, 0, silence)
    else:
        passing = reply.status_code in (408, 429) or reply.status_code >= 500
        raise StreamFailed(f"HTTP {reply.status_code}", lasting=not passing, pause=retry_after(reply.headers))
    # read1 returns what has come, so that a trickle is noticed and a cut loses nothing. Before urllib3 2.2,
    # only the http.client response underneath has it.
    raw: Any = reply.raw
    read = raw.read1 if hasattr(raw, "read1") else raw._fp.read1
    return Stream(
        start=start,
        size=size,
        revision=reply.headers.get("ETag") or reply.headers.get("Last-Modified", ""),
        chunks=_unless_trickling(_chunks(read, None if size is None else size - start), silence),
    )


def _chunks(read: Callable[[int], bytes], expected: int | None) -> Iterator[bytes]:
    received = 0
    with _as_failure():
        while chunk := read(_CHUNK_BYTES):
            received += len(chunk)
            yield chunk
    if expected is not None and received < expected:
        raise StreamFailed("the reply was cut short")


def _unless_trickling(chunks: Iterator[bytes], period: float) -> Iterator[bytes]:
    since, received = time.monotonic(), 0
    for chunk in chunks:
        yield chunk
        received += len(chunk)
        if time.monotonic() - since > period:
            if received < period * _SLOWEST_BYTES_A_SECOND:
                raise StreamFailed("slower than 1 kB a second", lasting=True)
            since, received = time.monotonic(), 0


@contextlib.contextmanager
def _as_failure() -> Iterator[None]:
    try:
        yield
    except REQUEST_ERRORS as error:
        lasting = isinstance(error, (RefusedRedirect, requests.TooManyRedirects, PermissionError, ValueError))
        raise StreamFailed(describe(error), lasting=lasting) from None
