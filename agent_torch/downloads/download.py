"""Downloading wheels: several at once, resumed where they stopped, and verified before anyone sees them."""

from __future__ import annotations

import collections
import errno
import os
import re
import shutil
import time
import zipfile
import zlib
from pathlib import Path
from typing import BinaryIO, Callable, Iterable, TypeVar

import attrs

from agent_torch.downloads.download_stream import Stream, StreamFailed, open_stream
from agent_torch.downloads.progress import Progress, size_text
from agent_torch.model.credentials import hide_credentials
from agent_torch.model.errors import InstallError
from agent_torch.model.files import file_sha256
from agent_torch.model.requires import sdist_metadata
from agent_torch.model.settings import PYTORCH_HOSTS, Settings
from agent_torch.model.wheel import Origin, Wheel
from agent_torch.net.hosts import host_of
from agent_torch.net.http import Session
from agent_torch.net.parallel import in_parallel

MAX_WHEEL_BYTES = 32 * 10**9
_AT_ONCE = 8
_FAILURES_IN_A_ROW = 3
_MAX_ATTEMPTS = 100
_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 30
_PLAIN_FILENAME = re.compile(r"[A-Za-z0-9][\w.+!-]*\.(whl|tar\.gz)", re.ASCII)
_HASH_ORIGINS = {
    Origin.INDEX: "the index page",
    Origin.CACHE: "the cached index page",
    Origin.TABLE: "the static table",
    Origin.FIND_LINKS: "the find-links page",
}

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Unavailable(InstallError):
    """The wheel was not to be had. Any other InstallError means that it came, and is wrong."""


@attrs.frozen
class Downloaded:
    """What a download brought. ``revision`` is the source's mark, by which a newer file is told apart."""

    sha256: str
    size: int
    revision: str


@attrs.define
class _Partial:
    """The start of a file on disk. Beside it lies the revision that it is the start of."""

    path: Path
    is_resumed: bool = False

    @property
    def size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    @property
    def revision(self) -> str:
        return self._revision_file.read_text("latin-1") if self._revision_file.exists() else ""

    @property
    def _revision_file(self) -> Path:
        return self.path.with_name(f"{self.path.name}.revision")

    def is_continued_by(self, stream: Stream) -> bool:
        if not stream.start:
            return True
        return bool(stream.revision) and stream.revision == self.revision

    def open_for(self, stream: Stream) -> BinaryIO:
        missing = (stream.size or 0) - self.size
        if missing > shutil.disk_usage(self.path.parent).free:
            raise OSError(errno.ENOSPC, f"no room on the disk for {size_text(missing)} more")
        self.is_resumed = bool(stream.start)
        if not self.is_resumed:
            self.discard()
            self._revision_file.write_text(stream.revision, "latin-1")
        return open(self.path, "ab")

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)
        self._revision_file.unlink(missing_ok=True)


@attrs.frozen
class Downloader:
    """Downloads a wheel from any of its hosts, and resumes where one breaks off."""

    _settings: Settings
    _progress: Progress

    def download(
        self, wheel: Wheel, partial: Path, target: Path, admit: Callable[[int], None] = lambda size: None
    ) -> Downloaded:
        """Complete ``partial``, verify it and rename it to ``target``. The caller keeps others off both.

        ``admit`` is told the file's size before any of it is written, and may raise to stop that.
        Raises InstallError, or OSError where our own disk fails.
        """
        part, has_restarted = _Partial(partial), False
        while True:
            url = self._complete(wheel, part, admit)
            downloaded = Downloaded(file_sha256(partial), part.size, part.revision)
            fault = _fault_in(wheel, hide_credentials(url), partial, downloaded)
            if not fault:
                break
            error = InstallError(fault, _hint(partial))
            part.discard()
            if has_restarted or not part.is_resumed:
                raise error
            # The pieces may be to blame: a crash can leave junk at the end of one.
            self._progress.say(f"the resumed download of {wheel.filename} is damaged; starting it again")
            has_restarted = True
        target.parent.mkdir(parents=True, exist_ok=True)
        os.replace(partial, target)
        part.discard()
        return downloaded

    def look_at(self, wheel: Wheel, *, patient: bool = True) -> tuple[int | None, str]:
        """Ask for the wheel's size and revision, without downloading it. Raises Unavailable."""
        failures, timeout = {}, self._settings.timeout
        with Session(self._settings) as session:
            for url in self._sources(wheel):
                # Some servers, and signed links, refuse HEAD. A GET that is never read tells the same.
                for method in ("HEAD", "GET"):
                    try:
                        with open_stream(session, url, timeout, method=method, patient=patient) as stream:
                            return stream.size, stream.revision
                    except StreamFailed as failure:
                        failures[url] = failure
                        if not failure.lasting:
                            break
        raise _unavailable(failures)

    def is_current(self, wheel: Wheel, known: Downloaded) -> bool:
        """Whether the source shows that it still has the file that was downloaded. Raises Unavailable."""
        size, revision = self.look_at(wheel)
        return bool(revision) and revision == known.revision and size in (None, known.size)

    def _complete(self, wheel: Wheel, part: _Partial, admit: Callable[[int], None]) -> str:
        """Take turns among the sources for as long as the file grows. Returns the one that finished it."""
        sources = collections.deque(self._sources(wheel))
        failures: dict[str, StreamFailed] = {}
        fruitless = dict.fromkeys(sources, 0)
        furthest = part.size
        for _ in range(_MAX_ATTEMPTS):
            url = sources.popleft()
            try:
                self._attempt(wheel, url, part, admit)
                return url
            except StreamFailed as failure:
                failures[url] = failure
            fruitless[url] = 0 if part.size > furthest else fruitless[url] + 1
            furthest = max(furthest, part.size)
            if not failures[url].lasting and fruitless[url] < _FAILURES_IN_A_ROW:
                sources.append(url)
            if not sources:
                break
            if sources[0] in failures:
                pause = max(failures[sources[0]].pause, _FIRST_PAUSE * fruitless[sources[0]])
                time.sleep(min(pause, _LONGEST_PAUSE))
            else:
                self._progress.say(f"{host_of(url)} failed ({failures[url]}); trying {host_of(sources[0])}")
        raise _unavailable(failures)

    def _attempt(self, wheel: Wheel, url: str, part: _Partial, admit: Callable[[int], None]) -> None:
        timeout = self._settings.timeout
        with Session(self._settings) as session:
            with open_stream(session, url, timeout, start=part.size) as stream:
                # A hash would show pieces of two files.
                if wheel.sha256 or part.is_continued_by(stream):
                    self._receive(wheel, stream, part, admit)
                    return
            with open_stream(session, url, timeout) as stream:
                self._receive(wheel, stream, part, admit)

    def _receive(self, wheel: Wheel, stream: Stream, part: _Partial, admit: Callable[[int], None]) -> None:
        if stream.size is not None:
            _check_size(stream.size)
            admit(stream.size)
        if wheel.url not in self._progress:
            self._progress.say(_announcement(wheel, stream))
        self._progress.begin(wheel.url, stream.start, stream.size)
        with part.open_for(stream) as file:
            for chunk in stream.chunks:
                file.write(chunk)
                self._progress.advance(wheel.url, len(chunk))
                _check_size(file.tell())
            file.flush()
            os.fsync(file.fileno())

    def _sources(self, wheel: Wheel) -> list[str]:
        """List the wheel's URLs. PyTorch's two hosts serve the same files, and have failed apart."""
        url, host = wheel.url + wheel.signature, host_of(wheel.url)
        if not {host, *map(host_of, self._settings.index_url)}.issubset(PYTORCH_HOSTS):
            return [url]
        return [url, *(wheel.url.replace(host, other, 1) for other in PYTORCH_HOSTS if other != host)]


def for_each(items: Iterable[_Item], job: Callable[[_Item], _Result]) -> dict[_Item, _Result]:
    """Run a download for each item, a few at a time."""
    distinct = list(dict.fromkeys(items))
    return dict(zip(distinct, in_parallel(job, distinct, _AT_ONCE)))


def plain_filename(wheel: Wheel) -> str:
    """Return the wheel's file name, if it cannot lead out of a folder: a page may encode a slash in it."""
    if not _PLAIN_FILENAME.fullmatch(wheel.filename):
        raise Unavailable(f"refusing to store a wheel named {wheel.filename!a}")
    return wheel.filename


def _fault_in(wheel: Wheel, url: str, path: Path, downloaded: Downloaded) -> str:
    """Tell what is wrong with a file, if anything is."""
    if not wheel.sha256:
        return "" if _is_sound(wheel, path) else f"{url} is not a sound wheel"
    if downloaded.sha256 == wheel.sha256.lower():
        return ""
    return (
        f"{wheel.filename} is not the file that was chosen: its sha256 differs\n"
        f"  expected {wheel.sha256}, from {_HASH_ORIGINS.get(wheel.origin, wheel.origin)}\n"
        f"  received {downloaded.sha256}, {downloaded.size} bytes from {url}"
    )


def _is_sound(wheel: Wheel, path: Path) -> bool:
    """Test the archive's own checksums, which without a hash are all there is to go by."""
    with open(path, "rb") as file:
        if wheel.is_sdist:
            return sdist_metadata(file) is not None
        try:
            return zipfile.ZipFile(file).testzip() is None
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError):
            return False


def _hint(path: Path) -> str:
    with open(path, "rb") as file:
        if file.read(2) not in (b"PK", b"\x1f\x8b"):
            return "what came is no archive at all: a proxy or a sign-in page may be in the way"
    return (
        "the file was replaced or damaged: compare the mirror with its origin, and refresh the page or table"
    )


def _check_size(size: int) -> None:
    if size > MAX_WHEEL_BYTES:
        raise StreamFailed(f"larger than the limit of {size_text(MAX_WHEEL_BYTES)}", lasting=True)


def _announcement(wheel: Wheel, stream: Stream) -> str:
    size = f" ({size_text(stream.size)})" if stream.size else ""
    if stream.start:
        return f"resuming {wheel.filename}{size} at {size_text(stream.start)}"
    return f"downloading {wheel.filename}{size}"


def _unavailable(failures: dict[str, StreamFailed]) -> Unavailable:
    causes = "; ".join(f"{hide_credentials(url)}: {failure}" for url, failure in failures.items())
    return Unavailable(f"cannot download {causes}")


def why_unavailable(wheel: Wheel, settings: Settings) -> str | None:
    """Ask for a wheel without downloading it, and without waiting for a slow mirror."""
    try:
        Downloader(settings, Progress(lambda message: None)).look_at(wheel, patient=False)
    except Unavailable as error:
        return error.message
    return None
