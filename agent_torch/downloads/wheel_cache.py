"""Wheels kept on disk for all the tasks of a machine. docs/wheel-cache.md has the layout and the rules.

A wheel appears under its name only when it is whole and verified, so using one takes no lock and works
on a read-only disk. Downloading or evicting an entry takes that entry's lock.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import shutil
import time
from pathlib import Path
from typing import ContextManager, Iterable, Mapping

import attrs

from agent_torch.downloads.download import (
    Downloader,
    Receipt,
    Unavailable,
    for_each,
    plain_filename,
)
from agent_torch.downloads.progress import Progress, size_text
from agent_torch.environment.locks import hold_until_exit, lock, remove_unless_held, try_lock
from agent_torch.model.files import file_sha256, local_path, write_atomically
from agent_torch.model.findings import Code, Report
from agent_torch.model.settings import Settings
from agent_torch.model.wheel import Wheel

# The layout's version is in the folder's name, so releases with different layouts never meet.
FOLDER = "wheels-1"
GRACE_SECONDS = 600
_PATIENCE_SECONDS = 300
_KEY = re.compile(r"[0-9a-f]{32}")


def cached_wheels(wheels: Iterable[Wheel], settings: Settings, report: Report) -> Mapping[Wheel, Path]:
    """A verified file for each wheel, which stays for as long as this process runs.

    A wheel that cannot be downloaded or stored is left out, with a note: the installer may yet get it.
    One that arrives with another hash raises InstallError.
    """
    if not settings.wheel_cache_gb:
        return {}
    progress = Progress(report)
    cache = _Cache(settings, progress)
    try:
        paths = for_each(wheels, cache.provide)
    finally:
        progress.finish()
    cache.evict()
    return {wheel: path for wheel, path in paths.items() if path}


def is_cached(wheel: Wheel, settings: Settings) -> bool:
    with contextlib.suppress(Unavailable):
        return bool(settings.wheel_cache_gb) and os.path.exists(_place_of(wheel, settings)[1])
    return False


def _root_of(settings: Settings) -> Path:
    return Path(os.path.abspath(os.path.expanduser(settings.cache_dir)), FOLDER)


def _place_of(wheel: Wheel, settings: Settings) -> tuple[_Entry, Path]:
    # With a hash, the host does not matter: a mirror's copy and the origin's are one entry.
    name = Path(str(wheel.backend or "any"), plain_filename(wheel))
    key = hashlib.sha256(f"{wheel.sha256 or wheel.url} {name.as_posix()}".encode()).hexdigest()[:32]
    return _Entry(_root_of(settings) / key), _root_of(settings) / key / name


@attrs.frozen
class _Entry:
    """The folder of one wheel. Its files' times tell when it was last used."""

    folder: Path

    @property
    def lock(self) -> Path:
        return self.folder.with_suffix(".lock")

    @property
    def partial(self) -> Path:
        return self.folder / "partial"

    def receipt(self) -> Receipt | None:
        try:
            return Receipt(**json.loads((self.folder / "receipt.json").read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def keep(self, receipt: Receipt) -> None:
        write_atomically(self.folder / "receipt.json", json.dumps(attrs.asdict(receipt)).encode())

    def usage(self) -> tuple[float, int]:
        """The time of the last use, and the size."""
        files = []
        for folder, _, names in os.walk(self.folder):
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    files.append(os.lstat(os.path.join(folder, name)))
        return max((file.st_mtime for file in files), default=0), sum(file.st_size for file in files)

    def remove_if_idle(self) -> bool:
        with try_lock(self.lock) as locked:
            if not locked or abs(time.time() - self.usage()[0]) < GRACE_SECONDS:
                return False
            if not all(map(remove_unless_held, self.folder.glob("*/*.whl"))):
                return False
            # Another task may have been quicker.
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(self.folder)
            # Windows removes no open file, so the empty lock stays there.
            with contextlib.suppress(PermissionError):
                self.lock.unlink()
            return True


class _Cache:
    def __init__(self, settings: Settings, progress: Progress) -> None:
        self._settings = settings
        self._root = _root_of(settings)
        self._limit = int(settings.wheel_cache_gb * 1e9)
        self._downloader = Downloader(settings, progress)
        self._say = progress.say

    def provide(self, wheel: Wheel) -> Path | None:
        try:
            return self._provide(wheel)
        except Unavailable as error:
            cause = error.message
        except OSError as error:
            cause = f"cannot use the wheel cache in {self._root}: {error.strerror or error}"
        self._say(Code.CACHE_UNUSABLE.note(f"{cause}; the installer will fetch {wheel.name} itself"))
        return None

    def evict(self, room: int = 0) -> None:
        """Remove the entries unused for longest until ``room`` more bytes fit, or the rest is in use."""
        try:
            entries = [_Entry(self._root / name) for name in os.listdir(self._root) if _KEY.fullmatch(name)]
        except OSError:
            return  # Nothing was ever stored, and `provide` has said why.
        usage = {entry: entry.usage() for entry in entries}
        excess = sum(size for _, size in usage.values()) + room - self._limit
        failures = []
        for entry in sorted(entries, key=usage.__getitem__):
            _, size = usage[entry]
            try:
                if (excess > 0 or not size) and entry.remove_if_idle():
                    excess -= size
            except OSError as error:
                failures.append(f"{entry.folder}: {error.strerror or error}")
        if failures and excess > 0:
            self._say(
                Code.CACHE_UNUSABLE.note(f"the wheel cache stays over its limit: cannot remove {failures[0]}")
            )

    def _provide(self, wheel: Wheel) -> Path | None:
        entry, path = _place_of(wheel, self._settings)
        seen = _identity(path)
        if seen and self._is_usable(wheel, entry, path):
            return path
        if not self._may_fetch(wheel):
            return None
        with self._locked(wheel, entry):
            # Another task may have brought it meanwhile.
            if _identity(path) in (None, seen) or not self._is_usable(wheel, entry, path):
                self._download(wheel, entry, path)
                hold_until_exit(path)
        return path

    def _may_fetch(self, wheel: Wheel) -> bool:
        return not self._settings.offline or bool(local_path(wheel.url))

    def _is_usable(self, wheel: Wheel, entry: _Entry, path: Path) -> bool:
        """Whether the stored file is the wheel. If it is, nobody evicts it from now on."""
        expected = wheel.sha256 or self._current_hash(wheel, entry)
        if not expected:
            return False
        # On a read-only disk the time cannot be set, and nothing is evicted either.
        with contextlib.suppress(OSError):
            os.utime(path)
        try:
            if file_sha256(path) != expected.lower():
                self._say(
                    Code.CACHE_UNUSABLE.note(f"the cached {path.name} is damaged; downloading it again")
                )
                return False
            hold_until_exit(path)
            path.stat()
        except FileNotFoundError:
            return False
        self._say(f"using the cached {path.name}")
        return True

    def _current_hash(self, wheel: Wheel, entry: _Entry) -> str | None:
        """A wheel without a hash may be overwritten, as nightlies are, so its source is asked."""
        receipt = entry.receipt()
        if receipt and self._may_fetch(wheel):
            try:
                size, revision = self._downloader.look_at(wheel)
            except Unavailable as error:
                self._say(Code.CACHE_UNUSABLE.note(f"{error.message}; the cached copy may be out of date"))
            else:
                if not revision or revision != receipt.revision or size not in (None, receipt.size):
                    return None
        return str(receipt.sha256) if receipt else None

    def _locked(self, wheel: Wheel, entry: _Entry) -> ContextManager[object]:
        """Wait for another task's download for as long as it moves."""
        last_usage, since = None, time.monotonic()

        def check_progress() -> None:
            nonlocal last_usage, since
            if (usage := entry.usage()) != last_usage:
                last_usage, since = usage, time.monotonic()
            elif time.monotonic() - since > _PATIENCE_SECONDS:
                raise Unavailable(f"another task's download of {wheel.filename} has stopped moving")

        self._root.mkdir(parents=True, exist_ok=True)
        waiting = f"waiting for another task that is downloading {wheel.filename}"
        return lock(entry.lock, lambda: self._say(waiting), check_progress)

    def _download(self, wheel: Wheel, entry: _Entry, path: Path) -> None:
        def admit(size: int) -> None:
            if size > self._limit:
                raise Unavailable(f"{wheel.filename} has {size_text(size)}, more than wheel_cache_gb allows")
            self.evict(room=max(0, size - entry.usage()[1]))

        entry.folder.mkdir(exist_ok=True)
        try:
            receipt = self._downloader.download(wheel, entry.partial, path, admit)
        except OSError:
            # The installer will need what room there is.
            entry.partial.unlink(missing_ok=True)
            raise
        if not wheel.sha256:
            entry.keep(receipt)


def _identity(path: Path) -> int | None:
    """Tells a file from the one that replaces it."""
    try:
        return path.stat().st_ino or -1
    except FileNotFoundError:
        return None
