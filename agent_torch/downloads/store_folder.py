"""The store on disk: an entry for each wheel, the room that they may take, and a container's view of them.

A wheel appears under its name only when it is whole and verified, so reading one takes no lock and works
on a read-only disk. Downloading, unpacking or evicting an entry takes that entry's lock.

    KEY.lock
    KEY/cu126/torch-....whl
    KEY/partial          a download that has not finished
    KEY/receipt.json     for a wheel without a hash: what was received
    KEY/verified         the file's state when its hash was last right; its time is the last use
    KEY/unpacked-2/      its files as uv installs them, their seal, and their bytecode for each Python

KEY comes from the wheel's hash, name and back end, or without a hash from its URL. A source build has
only unpacked folders, one for each make of torch.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import json
import os
import re
import shutil
import threading
import time
from pathlib import Path
from typing import NamedTuple

import attrs

from agent_torch.downloads import unpacked
from agent_torch.downloads.download import Downloaded, plain_filename
from agent_torch.downloads.progress import size_text
from agent_torch.environment.locks import remove_unless_held, try_lock
from agent_torch.model.files import file_sha256, write_atomically
from agent_torch.model.settings import Settings
from agent_torch.model.wheel import Wheel

# The layout's version is in the folder's name, so releases with different layouts never meet.
FOLDER = "wheels-1"
GRACE_SECONDS = 600
_FREE_SHARE = 0.05
_MOST_FREE_BYTES = 5 * 10**9
_KEY = re.compile(r"[0-9a-f]{32}")
# In a container's own cache_dir, these links lead to the host's folders.
STORE_LINK = "host-store"
OUTBOX_LINK = "host-outbox"
_OFFER = re.compile(r"(3\.\d{1,2}\.\d{1,3})@([0-9a-f]{64})@(\w[\w.]*)@(\w[\w.+!-]*\.whl)", re.ASCII)


def place_for(hash_or_url: str, backend: str, filename: str) -> Path:
    """Compute a wheel's path from the store's root."""
    key = hashlib.sha256(f"{hash_or_url} {backend}/{filename}".encode()).hexdigest()[:32]
    return Path(key, backend, filename)


class Usage(NamedTuple):
    last_use: float
    size: int


@attrs.frozen
class WheelFolder:
    """The folder of one wheel. Its files' times tell when it was last used."""

    folder: Path

    @classmethod
    def of(cls, wheel: Path) -> WheelFolder:
        return cls(wheel.parents[1])

    @property
    def lock(self) -> Path:
        return self.folder.with_suffix(".lock")

    @property
    def partial(self) -> Path:
        return self.folder / "partial"

    def downloaded(self) -> Downloaded | None:
        try:
            return Downloaded(**json.loads((self.folder / "receipt.json").read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def note(self, downloaded: Downloaded) -> None:
        write_atomically(self.folder / "receipt.json", json.dumps(attrs.asdict(downloaded)).encode())

    def verify(self, wheel: Path, sha256: str, *, is_hashed: bool = False) -> bool:
        """Whether the file has this hash, which counts as a use. It is read again only after a change."""
        status, mark = wheel.stat(), self.folder / "verified"
        state = f"{sha256} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}".encode()
        with contextlib.suppress(OSError):
            is_hashed = is_hashed or mark.read_bytes() == state
        if not is_hashed and file_sha256(wheel) != sha256:
            return False
        # On a read-only disk nothing is evicted either.
        with contextlib.suppress(OSError):
            write_atomically(mark, state)
        return True

    def usage(self) -> Usage:
        times, size = [0.0], 0
        for folder, folders, names in os.walk(self.folder):
            # Its ten thousand files were added up once.
            if unpacked.SEAL_FILE in names and (sealed := unpacked.seal_of(Path(folder)).size):
                size += sealed
                folders.clear()
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    status = os.lstat(os.path.join(folder, name))
                    times.append(status.st_mtime)
                    size += status.st_size
        return Usage(max(times), size)

    def remove_if_idle(self) -> bool:
        with try_lock(self.lock) as locked:
            if not locked or abs(time.time() - self.usage().last_use) < GRACE_SECONDS:
                return False
            holdable = [*self.folder.glob("*/*.whl")] or self.folder.glob(f"*/{unpacked.SEAL_FILE}")
            if not all(map(remove_unless_held, holdable)):
                return False
            # Another task may have been quicker.
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(self.folder)
            # Windows removes no open file, so the empty lock stays there.
            with contextlib.suppress(PermissionError):
                self.lock.unlink()
            return True


class StoreFolder:
    """Keeps the store's entries within its limit.

    trouble: why the store stays over its limit, if an entry could not be removed.
    """

    def __init__(self, settings: Settings) -> None:
        self.root = Path(os.path.abspath(os.path.expanduser(settings.cache_dir)), FOLDER)
        self.limit = int(settings.wheel_cache_gb * 1e9)
        self.trouble: str | None = None
        self._promised: dict[WheelFolder, int] = {}
        self._usage: dict[WheelFolder, Usage] = {}
        self._lock = threading.Lock()

    def place_of(self, wheel: Wheel) -> Path:
        """Tell where a wheel is kept. Raises Unavailable for a name that could lead elsewhere."""
        # With a hash, the host does not matter: a mirror's copy and the origin's are one entry.
        backend = str(wheel.backend or "any")
        return self.root / place_for(wheel.sha256 or wheel.url, backend, plain_filename(wheel))

    def reserve(self, entry: WheelFolder, more: int, *, may_exceed: bool = False) -> None:
        """Make room for an entry to grow, until ``release``. Raises OSError where there is none.

        may_exceed: whether the entries that are in use may take the store over its limit.
        """
        too_large = OSError(errno.EDQUOT, f"{size_text(more)} more would exceed wheel_cache_gb")
        with self._lock:
            usage = self._measure()[entry] = entry.usage()
            # What would not fit an empty store must not empty it.
            if usage.size + more > self.limit and not may_exceed:
                raise too_large
            self._promised[entry] = usage.size + more
            excess, shortage = self.evict()
        if shortage > 0:
            raise OSError(errno.ENOSPC, f"no room on the disk for {size_text(more)} more")
        if excess > 0 and not may_exceed:
            raise too_large

    def release(self, entry: WheelFolder) -> None:
        with self._lock:
            self._promised.pop(entry, None)
            # Its folder may be newer than the measuring, even if nothing was promised.
            if self._usage:
                self._usage[entry] = entry.usage()

    def evict(self) -> tuple[int, int]:
        """Remove the entries unused for longest until the rest fits, or is in use.

        Returns by how much the store would still exceed its limit, and the disk lack its free room.
        """
        if not os.path.isdir(self.root):
            return 0, 0
        usage = self._measure()
        coming = sum(max(0, size - usage[entry].size) for entry, size in self._promised.items())
        excess = sum(used.size for used in usage.values()) + coming - self.limit
        shortage = self._shortage(coming)
        for entry in sorted(usage.keys() - self._promised.keys(), key=usage.__getitem__):
            is_cramped = excess > 0 or shortage > 0
            if usage[entry].size and not is_cramped:
                continue
            try:
                if entry.remove_if_idle():
                    # Files that an environment still links to give no room back.
                    excess, shortage = excess - usage.pop(entry).size, self._shortage(coming)
            except OSError as error:
                if excess > 0:
                    self.trouble = f"cannot remove {entry.folder}: {error.strerror or error}"
        return excess, shortage

    def _measure(self) -> dict[WheelFolder, Usage]:
        """Measure the entries, once: a store has thousands, and an install adds hundreds."""
        if not self._usage:
            entries = [WheelFolder(self.root / key) for key in filter(_KEY.fullmatch, os.listdir(self.root))]
            self._usage = {entry: entry.usage() for entry in entries}
        return self._usage

    def _shortage(self, coming: int) -> int:
        disk = shutil.disk_usage(self.root)
        return coming + min(int(disk.total * _FREE_SHARE), _MOST_FREE_BYTES) - disk.free


class UsedWheel(NamedTuple):
    """A wheel that a container has used with this Python. Its file is empty if it came from the host."""

    python: str
    sha256: str
    backend: str
    filename: str

    @classmethod
    def named(cls, name: str) -> UsedWheel | None:
        found = _OFFER.fullmatch(name)
        return cls(*found.groups()) if found else None

    @property
    def name(self) -> str:
        return "@".join(self)

    @property
    def place(self) -> Path:
        """Where a store keeps the wheel, from its root."""
        return place_for(self.sha256, self.backend, self.filename)


class HostStore(NamedTuple):
    """The host's store as a container sees it: read-only, beside an outbox for what the container has used.

    A wheel's place there follows from its hash, which the host computes of its own copy. So whatever a
    container puts in the outbox, it cannot change what another one gets.
    """

    root: Path
    outbox: Path

    @classmethod
    def of(cls, settings: Settings) -> HostStore | None:
        """Find the host's store, if this is a container that has one."""
        cache = Path(os.path.expanduser(settings.cache_dir))
        if not os.path.isdir(cache / STORE_LINK):
            return None
        return cls((cache / STORE_LINK).resolve(), (cache / OUTBOX_LINK).resolve())

    def place_of(self, own: Path, sha256: str) -> Path:
        """Where the host would keep the wheel whose place in the container's store is ``own``."""
        return self.root / place_for(sha256.lower(), own.parent.name, own.name)

    def offer(self, wheel: Path, sha256: str, python: str) -> None:
        """Tell the host of a use, and hand it the wheel unless that is its own. Raises OSError."""
        offer = UsedWheel(python, sha256, wheel.parent.name, wheel.name)
        partial = self.outbox / f".{os.urandom(8).hex()}"
        try:
            partial.touch()
            if self.root not in wheel.parents:
                shutil.copyfile(wheel, partial)
            partial.chmod(0o644)
            partial.replace(self.outbox / offer.name)
        finally:
            partial.unlink(missing_ok=True)
