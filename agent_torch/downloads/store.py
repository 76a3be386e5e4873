"""The stack's wheels, kept for all the tasks of a machine: downloaded once, unpacked once, and linked.

docs/installing.md has the rules. The store fails no build that the installer could do alone.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
import zipfile
from pathlib import Path
from typing import BinaryIO, Iterable, Iterator, Mapping, NamedTuple

from agent_torch.downloads.download import Downloader, Unavailable, for_each
from agent_torch.downloads.progress import Progress, size_text
from agent_torch.downloads.store_folder import Entry, StoreFolder
from agent_torch.downloads.unpacked import Unpacked
from agent_torch.environment.interpreter import Interpreter
from agent_torch.environment.links import Link, record_link
from agent_torch.environment.locks import hold_until_exit, lock
from agent_torch.environment.uv import UvError
from agent_torch.model.errors import InstallError
from agent_torch.model.files import local_path
from agent_torch.model.findings import Code, Report, abridged
from agent_torch.model.settings import Settings
from agent_torch.model.wheel import Installed, Wheel

_PATIENCE_SECONDS = 300
_STALE_SECONDS = 24 * 3600
_UNPACKING_ERRORS = (OSError, Unavailable, UvError, zipfile.BadZipFile)
_PLACE = re.compile(r"[0-9a-f]{32}/\w[\w.]*/\w[\w.+!-]*\.whl")


class Stored(NamedTuple):
    """A verified wheel, which stays for as long as this process runs.

    package: what it installs, if it is unpacked and ready to be linked.
    """

    path: Path
    sha256: str
    package: Installed | None = None


class CannotLink(InstallError):
    """The environment may hold a part of the wheel."""


def is_stored(wheel: Wheel, settings: Settings) -> bool:
    with contextlib.suppress(Unavailable):
        return bool(settings.wheel_cache_gb) and os.path.exists(StoreFolder(settings).place_of(wheel))
    return False


class Store:
    """``interpreter`` is that of the environment to link into. Without one, nothing is unpacked."""

    def __init__(self, settings: Settings, report: Report, interpreter: Interpreter | None = None) -> None:
        self._settings, self._report, self._interpreter = settings, report, interpreter
        self._folder = StoreFolder(settings)
        self._progress = Progress(report)

    def fetch(self, wheels: Iterable[Wheel]) -> Mapping[Wheel, Stored]:
        """Download and unpack what the store lacks. Raises InstallError for a wheel with another hash.

        One that cannot be downloaded or stored is left out, with a note: the installer may yet get it.
        """
        if not self._settings.wheel_cache_gb:
            return {}
        self._progress = Progress(self._report)
        try:
            fetched = for_each(wheels, self._fetch)
        finally:
            self._progress.finish()
        with contextlib.suppress(OSError):
            if self._folder.evict()[0] > 0 and self._folder.trouble:
                self._note(f"the store stays over its limit: {self._folder.trouble}")
        return {wheel: stored for wheel, stored in fetched.items() if stored}

    def link_to(self, stored: Stored, origin: str | None) -> Link:
        return Link(stored.path.relative_to(self._folder.root).as_posix(), stored.sha256, origin)

    def reopen(self, links: Iterable[Link]) -> bool:
        """Whether the store still has all of these wheels. If it has, they stay."""

        def is_ready(link: Link) -> bool:
            path = self._folder.root / link.wheel
            try:
                return bool(_PLACE.fullmatch(link.wheel) and self._hold(path, link.sha256))
            except OSError:
                return False

        return all(map(is_ready, links))

    def link(self, links: Iterable[Link]) -> None:
        """Install stored wheels into the environment. Raises CannotLink."""
        started, names = time.monotonic(), []
        for link in links:
            path = self._folder.root / link.wheel
            try:
                # It was intact when it was fetched, but an installer may have run for minutes since.
                with self._locked(path) as locked:
                    info, bytecode = self._intact(path, locked).link()
                record_link(info, link, bytecode)
            except _UNPACKING_ERRORS as error:
                raise CannotLink(f"cannot link {path.name} from the store: {_cause(error)}") from None
            names.append(path.name.partition("-")[0])
        if names:
            self._report(f"installed {abridged(names)} from the store in {time.monotonic() - started:.1f} s")

    def _fetch(self, wheel: Wheel) -> Stored | None:
        try:
            path = self._folder.place_of(wheel)
            sha256 = self._provide(wheel, path)
        except Unavailable as error:
            cause = error.message
        except OSError as error:
            cause = f"cannot use the store in {self._folder.root}: {_cause(error)}"
        else:
            return Stored(path, sha256, self._unpack(path)) if sha256 else None
        self._note(f"{cause}; the installer will fetch {wheel.name} itself")
        return None

    def _provide(self, wheel: Wheel, path: Path) -> str | None:
        """See that the wheel is at its place, and return its hash."""
        seen = _identity(path)
        if seen and (sha256 := self._usable_hash(wheel, path)):
            return sha256
        if not self._may_fetch(wheel):
            return None
        with self._locked(path):
            # Another task may have brought it meanwhile.
            sha256 = None if _identity(path) in (None, seen) else self._usable_hash(wheel, path)
            return sha256 or self._download(wheel, path)

    def _may_fetch(self, wheel: Wheel) -> bool:
        return not self._settings.offline or bool(local_path(wheel.url))

    def _usable_hash(self, wheel: Wheel, path: Path) -> str | None:
        """The stored file's hash, if it is the wheel."""
        expected = (wheel.sha256 or self._current_hash(wheel, Entry.of(path)) or "").lower()
        try:
            if expected and not self._hold(path, expected):
                self._note(f"the stored {path.name} is damaged; downloading it again")
                return None
        except FileNotFoundError:
            return None
        return expected or None

    def _hold(self, path: Path, sha256: str) -> bool:
        """Whether the file has this hash. If it has, nobody evicts it from now on."""
        if not Entry.of(path).verify(path, sha256):
            return False
        hold_until_exit(path)
        return bool(path.stat())

    def _current_hash(self, wheel: Wheel, entry: Entry) -> str | None:
        """A wheel without a hash may be overwritten, as nightlies are, so its source is asked."""
        receipt = entry.receipt()
        if receipt and self._may_fetch(wheel):
            try:
                size, revision = Downloader(self._settings, self._progress).look_at(wheel)
            except Unavailable as error:
                self._note(f"{error.message}; the stored copy may be out of date")
            else:
                if not revision or revision != receipt.revision or size not in (None, receipt.size):
                    return None
        return str(receipt.sha256) if receipt else None

    def _download(self, wheel: Wheel, path: Path) -> str:
        entry = Entry.of(path)

        def admit(size: int) -> None:
            if size > self._folder.limit:
                raise Unavailable(f"{wheel.filename} has {size_text(size)}, more than wheel_cache_gb allows")
            self._folder.reserve(entry, max(0, size - entry.usage().size), may_exceed=True)

        entry.folder.mkdir(exist_ok=True)
        try:
            receipt = Downloader(self._settings, self._progress).download(wheel, entry.partial, path, admit)
        except OSError:
            # The installer will need what room there is.
            entry.partial.unlink(missing_ok=True)
            raise
        finally:
            self._folder.release(entry)
        if not wheel.sha256:
            entry.keep(receipt)
        entry.verify(path, receipt.sha256, is_hashed=True)
        hold_until_exit(path)
        return receipt.sha256

    def _unpack(self, path: Path) -> Installed | None:
        if self._interpreter is None:
            return None
        try:
            with self._locked(path) as locked:
                return self._intact(path, locked).package
        except _UNPACKING_ERRORS as error:
            self._note(f"cannot unpack {path.name} in the store: {_cause(error)}; the installer will do it")
            return None

    def _intact(self, path: Path, locked: BinaryIO) -> Unpacked:
        """The wheel's unpacked form, made now if it is absent or changed."""
        assert self._interpreter
        unpacked = Unpacked(path, self._interpreter)
        unpacked.remove_others(unused_for=_STALE_SECONDS)
        is_intact = unpacked.is_intact()
        if is_intact and unpacked.has_this_python:
            return unpacked
        try:
            if not is_intact:
                self._make_room(unpacked, path)
            unpacked.make(locked)
        except (OSError, UvError):
            unpacked.remove()
            raise
        finally:
            self._folder.release(Entry.of(path))
        return unpacked

    def _make_room(self, unpacked: Unpacked, path: Path) -> None:
        if unpacked.is_sealed:
            self._note(f"a task has changed the unpacked {path.name}; unpacking it again")
        unpacked.remove()
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        try:
            self._folder.reserve(Entry.of(path), size)
        except OSError:
            unpacked.remove_others(unused_for=0)
            self._folder.reserve(Entry.of(path), size)
        self._progress.say(f"unpacking {path.name} ({size_text(size)})")

    @contextlib.contextmanager
    def _locked(self, path: Path) -> Iterator[BinaryIO]:
        """Wait for another task's work on a wheel for as long as it moves."""
        entry, last_usage, since = Entry.of(path), None, time.monotonic()

        def check_progress() -> None:
            nonlocal last_usage, since
            if time.monotonic() - since > _PATIENCE_SECONDS / 2:
                if (usage := entry.usage()) == last_usage:
                    raise Unavailable(f"another task's work on {path.name} has stopped moving")
                last_usage, since = usage, time.monotonic()

        self._folder.root.mkdir(parents=True, exist_ok=True)
        waiting = f"waiting for another task that is at work on {path.name}"
        with lock(entry.lock, lambda: self._progress.say(waiting), check_progress) as locked:
            yield locked

    def _note(self, message: str) -> None:
        self._progress.say(Code.CACHE_UNUSABLE.note(message))


def _cause(error: Exception) -> object:
    return error.message if isinstance(error, InstallError) else getattr(error, "strerror", None) or error


def _identity(path: Path) -> int | None:
    """Tells a file from the one that replaces it."""
    try:
        return path.stat().st_ino or -1
    except FileNotFoundError:
        return None
