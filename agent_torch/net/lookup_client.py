"""The requests for one page or file: retries, the size limit and the pace."""

from __future__ import annotations

import re
import time
from typing import Any, Callable, Generator, Iterator, Mapping, TypeVar

import attrs
import requests

from agent_torch.model.settings import Settings
from agent_torch.net.http import (
    CONTENT_RANGE,
    REQUEST_ERRORS,
    ForeignRedirect,
    Session,
    describe,
    header_number,
    is_dropped,
    is_timeout,
    retry_after,
)
from agent_torch.net.outcomes import MAX_PAGE_BYTES, TOO_LARGE, Deadline, Failure, FailureKind, FetchError
from agent_torch.net.parallel import Background

MAX_AGE = 24 * 3600
RETRY_PAUSES = (0.1, 0.4)
# This much of a page is progress, and renews the deadline. Less is a trickle.
PROGRESS_BYTES = 256 * 1024

_ACCEPTED = (
    "text/html, application/vnd.pypi.simple.v1+html, application/vnd.pypi.simple.v1+json;q=0.5, */*;q=0.1"
)
_RETRIED = (408, 429, 500, 502, 503, 504, *range(520, 525))
_LEAST_SECONDS = 0.001
_ABSENT = (403, 404, 410)

T = TypeVar("T")


@attrs.frozen
class Reply:
    """``url`` is where the redirects ended. ``is_unchanged``: whether the server says "not modified"."""

    url: str
    headers: Mapping[str, str]
    body: bytes = b""
    is_unchanged: bool = False

    @property
    def etag(self) -> str | None:
        etag = self.headers.get("ETag", "").strip()
        return etag if re.fullmatch(r"[ -~]{1,200}", etag) else None

    @property
    def max_age(self) -> float:
        """For how long the reply is fresh. A server that does not say is asked each time."""
        control = self.headers.get("Cache-Control", "").lower()
        limit = re.search(r"max-age=\"?([0-9]{1,12})", control)
        if not limit or re.search("no-store|no-cache", control):
            return 0
        return min(int(limit[1]) - (header_number(self.headers, "Age") or 0), MAX_AGE)


class LookupClient:
    """``answered`` tells whether the server has sent so much as a status line.

    is_done: set it once all has arrived. The rest is our own work, which no deadline cuts short.
    """

    def __init__(self, settings: Settings, deadline: Deadline) -> None:
        self._session = Session(settings, named_hosts_only=True)
        self._deadline = deadline
        self.answered = False
        self.is_done = False

    def run(self, read: Callable[[LookupClient, str], T], url: str) -> T | Failure:
        """Call ``read(client, url)``, and wait for it until the deadline, which it may renew meanwhile."""

        def read_and_close() -> T:
            with self._session:
                return read(self, url)

        running = Background(read_and_close)
        while not running.finished(max(self._deadline.left(), 0)) and not self.is_done:
            if self._deadline.left() <= 0:
                return self._too_slow().failure
        try:
            return running.result()
        except FetchError as error:
            return error.failure

    def _too_slow(self) -> FetchError:
        what = "the reply was still incomplete after" if self.answered else "no answer in"
        return FetchError(FailureKind.OUTAGE, f"{what} {self._deadline.seconds:g} s")

    def request(self, url: str, *, method: str = "GET", etag: str | None = None) -> Reply:
        """Make a request, and again after a fault that may pass. Raises FetchError."""
        # gzip alone: other encodings can make gigabytes of one chunk.
        headers = {"Accept": _ACCEPTED, "Accept-Encoding": "gzip"}
        if etag:
            headers["If-None-Match"] = etag
        pauses = list(RETRY_PAUSES)
        while (left := self._deadline.left()) > 0:
            asked_to_wait = 0.0
            try:
                with self._session.request(method, url, headers=headers, stream=True, timeout=left) as reply:
                    self.answered = True
                    status = reply.status_code
                    if status == 200:
                        return Reply(reply.url, reply.headers, b"".join(self._chunks(reply)))
                    if status == 304 and etag:
                        return Reply(reply.url, reply.headers, is_unchanged=True)
                    reason = f"HTTP {status}" + (", check the credentials" if status == 401 else "")
                    if status not in _RETRIED:
                        kind = FailureKind.ABSENT if status in _ABSENT else FailureKind.FAULT
                        raise FetchError(kind, reason, status)
                    asked_to_wait = retry_after(reply.headers)
            except ForeignRedirect as error:
                # pypiserver sends unknown projects to PyPI, and a sign-in service lies on a host of its own.
                raise FetchError(FailureKind.ABSENT, describe(error)) from None
            except REQUEST_ERRORS as error:
                reason = describe(error)
                if is_timeout(error):
                    continue
                if not is_dropped(error):
                    raise FetchError(FailureKind.FAULT, reason) from None
            pause = max(pauses.pop(0), asked_to_wait) if pauses else None
            if pause is None or pause >= self._deadline.left():
                raise FetchError(FailureKind.OUTAGE if asked_to_wait else FailureKind.FAULT, reason)
            time.sleep(pause)
        raise self._too_slow()

    def open_range(self, url: str, span: str) -> tuple[int, int, Generator[bytes, None, None]]:
        """Return a range's start, the file's size, and the bytes as they come. Closing those hangs up."""

        def reply_and_chunks() -> Generator[Any, None, None]:
            headers = {"Range": f"bytes={span}", "Accept-Encoding": "identity"}
            timeout = max(self._deadline.left(), _LEAST_SECONDS)
            try:
                with self._session.get(url, headers=headers, stream=True, timeout=timeout) as reply:
                    yield reply
                    yield from self._chunks(reply)
            except REQUEST_ERRORS as error:
                if is_timeout(error):
                    raise self._too_slow() from None
                raise FetchError(FailureKind.FAULT, describe(error)) from None

        chunks = reply_and_chunks()
        reply = next(chunks)
        self.answered = True
        part = CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", ""))
        status, encoding = reply.status_code, reply.headers.get("Content-Encoding", "identity")
        if status == 206 and part and encoding == "identity":
            return int(part[1]), int(part[2]), chunks
        chunks.close()
        reason = "the server sends no ranges" if status in (200, 206) else f"HTTP {status}"
        raise FetchError(FailureKind.FAULT, reason)

    def _chunks(self, reply: requests.Response) -> Iterator[bytes]:
        size = 0
        for chunk in reply.iter_content(16 * 1024):
            yield chunk
            if size % PROGRESS_BYTES + len(chunk) >= PROGRESS_BYTES:
                self._deadline.renew()
            size += len(chunk)
            if size > MAX_PAGE_BYTES:
                raise FetchError(FailureKind.FAULT, TOO_LARGE)
            if self._deadline.left() <= 0:
                raise self._too_slow()
        # urllib3 1 does not hold a body to its Content-Length.
        if reply.raw.length_remaining:
            raise requests.exceptions.ChunkedEncodingError
