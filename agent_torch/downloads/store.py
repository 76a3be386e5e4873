"""The wheels of a machine, kept for all its tasks: downloaded once, and unpacked once.

docs/installing.md has the rules. The store fails no install that could do without it.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shutil
import time
import zipfile
from pathlib import Path
from typing import Callable, Iterable, Iterator, Mapping, NamedTuple

import attrs

from agent_torch.downloads.download import Downloader, Unavailable, for_each
from agent_torch.downloads.progress import Progress, size_text
from agent_torch.downloads.store_folder import HostStore, StoreFolder, WheelFolder
from agent_torch.downloads.unpacked import PREFIX, SEAL_FILE, Unpacked, seal_of
from agent_torch.environment.interpreter import Interpreter
from agent_torch.environment.locks import hold, lock
from agent_torch.environment.trees import Tree, read_tree
from agent_torch.environment.uv import run_uv, unconfigured_environ
from agent_torch.model.errors import InstallError
from agent_torch.model.files import local_path
from agent_torch.model.findings import Code, Report
from agent_torch.model.settings import Settings
from agent_torch.model.wheel import Receipt, Wheel

_PATIENCE_SECONDS = 300
# The newest glibc that uv knows by name. Whether a wheel runs is for the container to say.
_ANY_LINUX = "manylinux_2_40"
_UNPACK = ("pip", "install", "--quiet", "--offline", "--no-index", "--no-deps", "--link-mode=hardlink")
_PLACE = re.compile(r"[0-9a-f]{32}/\w[\w.]*/\w[\w.+!-]*\.whl")


class Stored(NamedTuple):
    """A verified wheel. ``tree`` is its unpacked form, if that could be made."""

    path: Path
    sha256: str
    tree: Tree | None = None


def stored_file(wheel: Wheel, settings: Settings) -> Path | None:
    """Find a wheel in the store, without verifying it."""
    try:
        places = [StoreFolder(settings).place_of(wheel)]
    except Unavailable:
        return None
    if (host := HostStore.of(settings)) and wheel.sha256:
        places.append(host.place_of(places[0], wheel.sha256))
    return next(filter(os.path.exists, places), None) if settings.wheel_cache_gb else None


class Store(contextlib.ExitStack):
    """Hands out verified wheels and kept source builds, which are not evicted until it is closed.

    interpreter: the Python that it unpacks for. Without one, it only downloads.
    for_containers: whether the wheels are for that interpreter's version on any Linux, and not for itself.
    """

    def __init__(
        self,
        settings: Settings,
        report: Report,
        interpreter: Interpreter | None = None,
        *,
        for_containers: bool = False,
    ) -> None:
        super().__init__()
        self._for_containers = for_containers
        self._host = HostStore.of(settings) if interpreter else None
        self._settings, self._interpreter = settings, interpreter
        self._folder = StoreFolder(settings)
        self._progress = Progress(report)
        self._downloader = Downloader(settings, self._progress)
        # On the store's own file system, so that uv links what it unpacks. If we are killed, it is evicted.
        self._uv_cache = self._folder.root / os.urandom(16).hex()
        self.callback(shutil.rmtree, self._uv_cache, ignore_errors=True)

    def fetch(self, wheels: Iterable[Wheel]) -> Mapping[Wheel, Stored]:
        """Download and unpack what the store lacks. Raises InstallError for a wheel with another hash.

        One that cannot be downloaded or stored is left out, with a note: an installer may yet get it.
        """
        if not self._settings.wheel_cache_gb:
            return {}
        try:
            fetched = for_each(wheels, self._fetch)
        finally:
            self._progress.finish()
            shutil.rmtree(self._uv_cache, ignore_errors=True)
        with contextlib.suppress(OSError):
            if self._folder.evict()[0] > 0 and self._folder.trouble:
                self._note(f"the store stays over its limit: {self._folder.trouble}")
        return {wheel: stored for wheel, stored in fetched.items() if stored}

    def receipt_for(self, stored: Stored, origin: str) -> Receipt:
        return Receipt(stored.sha256, stored.path.relative_to(stored.path.parents[2]).as_posix(), origin)

    def reopen(self, receipt: Receipt) -> Tree | None:
        """Find the wheel that a distribution was installed from, if the store still has it."""
        if not _PLACE.fullmatch(receipt.wheel):
            return None
        path = self._folder.root / receipt.wheel
        if borrowed := self._borrow(path, receipt.source):
            return borrowed.tree
        with contextlib.suppress(OSError):
            if self._hold(path, receipt.source):
                return self._unpack(path)
        return None

    def has_build(self, key: str) -> bool:
        """Whether it has a package that was built under this key, for any make of torch."""
        if not (key and self._folder.limit):
            return False
        return any((self._folder.root / key).glob(f"*/{SEAL_FILE}"))

    def has_intact_build(self, key: str, make: str) -> bool:
        """Whether ``built`` would find the package, and build nothing."""
        unpacked = self._unpacked(WheelFolder(self._folder.root / key), make)
        return self.has_build(key) and unpacked.intact() is not None

    def built(self, key: str, make: str, package: object, build: Callable[[], Path]) -> Tree:
        """Find a built package, or keep the prefix that ``build`` returns, unless the key is empty.

        ``build`` is called again if that prefix cannot be kept.
        """
        if not (key and self._folder.limit):
            return read_tree(build())
        entry = WheelFolder(self._folder.root / key)
        unpacked, waiting = self._unpacked(entry, make), f"waiting for another task that builds {package}"
        try:
            self._folder.root.mkdir(parents=True, exist_ok=True)
            with lock(entry.lock, lambda: self._progress.say(waiting)):
                tree = unpacked.intact() or self._keep(unpacked, build())
                self.callback(os.close, hold(unpacked.folder / SEAL_FILE))
                return tree
        except OSError as error:
            self._note(f"cannot keep the build of {package} in {self._folder.root}: {_cause(error)}")
            return read_tree(build())

    def _keep(self, unpacked: Unpacked, prefix: Path) -> Tree:
        size = WheelFolder(prefix).usage().size
        return self._make(unpacked, size, lambda target: shutil.copytree(prefix, target))

    def _fetch(self, wheel: Wheel) -> Stored | None:
        try:
            path = self._folder.place_of(wheel)
            if borrowed := self._borrow(path, wheel.sha256):
                return borrowed
            sha256 = self._provide(wheel, path)
        except Unavailable as error:
            cause = error.message
        except OSError as error:
            cause = f"cannot use the store in {self._folder.root}: {_cause(error)}"
        else:
            return self._stored(path, sha256) if sha256 else None
        self._note(f"{cause}; the installer will fetch {wheel.name} itself")
        return None

    def _stored(self, path: Path, sha256: str) -> Stored:
        # Of a wheel that was listed without a hash, the host may have these very bytes.
        if borrowed := self._borrow(path, sha256):
            return borrowed
        self._offer(path, sha256)
        tree = self._unpack(path)
        if tree and self._host:
            # Bytecode that is compiled here would end with the container.
            tree = attrs.evolve(tree, bytecode=None)
        return Stored(path, sha256, tree)

    def _borrow(self, own: Path, sha256: str | None) -> Stored | None:
        """In a container, find a wheel in the host's store."""
        if not (self._host and sha256):
            return None
        path, sha256 = self._host.place_of(own, sha256), sha256.lower()
        try:
            if not WheelFolder.of(path).verify(path, sha256):
                return None
            descriptor = hold(path)
        except FileNotFoundError:
            return None
        except OSError as error:
            self._note(f"cannot read {own.name} in the host's store: {_cause(error)}")
            return None
        self._offer(path, sha256)
        tree = self._unpacked(WheelFolder.of(path)).intact()
        if tree and any(file.is_library for file in tree.files):
            # The environment will link to these, so the task's own process goes on holding the wheel.
            os.set_inheritable(descriptor, True)
        else:
            self.callback(os.close, descriptor)
        return Stored(path, sha256, attrs.evolve(tree, is_borrowed=True) if tree else None)

    def _offer(self, path: Path, sha256: str) -> None:
        try:
            if self._host and self._interpreter:
                self._host.offer(path, sha256, self._interpreter.version)
        except OSError as error:
            self._note(f"cannot offer {path.name} to the host's store: {_cause(error)}")

    def _provide(self, wheel: Wheel, path: Path) -> str:
        """See that the wheel is at its place, and return its hash. Empty if it may not be downloaded."""
        seen = _identity(path)
        if seen and (sha256 := self._usable_hash(wheel, path)):
            return sha256
        if not self._may_fetch(wheel):
            return ""
        with self._locked(path):
            # Another task may have brought it meanwhile.
            sha256 = "" if _identity(path) in (None, seen) else self._usable_hash(wheel, path)
            return sha256 or self._download(wheel, path)

    def _may_fetch(self, wheel: Wheel) -> bool:
        return not self._settings.offline or bool(local_path(wheel.url))

    def _usable_hash(self, wheel: Wheel, path: Path) -> str:
        """Return the stored file's hash, if it is the wheel."""
        expected = (wheel.sha256 or self._current_hash(wheel, path)).lower()
        with contextlib.suppress(FileNotFoundError):
            if not expected or self._hold(path, expected):
                return expected
            self._note(f"the stored {path.name} is damaged; downloading it again")
        return ""

    def _hold(self, path: Path, sha256: str, *, is_hashed: bool = False) -> bool:
        """Whether the file has this hash. If it has, nobody evicts it from now on."""
        if not WheelFolder.of(path).verify(path, sha256, is_hashed=is_hashed):
            return False
        self.callback(os.close, hold(path))
        return bool(path.stat())

    def _current_hash(self, wheel: Wheel, path: Path) -> str:
        """Return the hash of a wheel that was listed without one, unless its source has a newer file."""
        known = WheelFolder.of(path).downloaded()
        if known is None:
            return ""
        try:
            if self._may_fetch(wheel) and not self._downloader.is_current(wheel, known):
                return ""
        except Unavailable as error:
            self._note(f"{error.message}; the stored copy may be out of date")
        return str(known.sha256)

    def _download(self, wheel: Wheel, path: Path) -> str:
        entry = WheelFolder.of(path)

        def admit(size: int) -> None:
            if size > self._folder.limit:
                raise Unavailable(f"{wheel.filename} has {size_text(size)}, more than wheel_cache_gb allows")
            self._folder.reserve(entry, max(0, size - entry.usage().size), may_exceed=True)

        entry.folder.mkdir(exist_ok=True)
        try:
            downloaded = self._downloader.download(wheel, entry.partial, path, admit)
        except OSError:
            # The installer will need what room there is.
            entry.partial.unlink(missing_ok=True)
            raise
        finally:
            self._folder.release(entry)
        if not wheel.sha256:
            entry.note(downloaded)
        self._hold(path, downloaded.sha256, is_hashed=True)
        return downloaded.sha256

    def _unpack(self, path: Path) -> Tree | None:
        """Find the wheel's unpacked form, or make it if it is absent or changed."""
        if self._interpreter is None:
            return None
        unpacked = self._unpacked(WheelFolder.of(path))
        if tree := unpacked.intact():
            return tree
        try:
            with self._locked(path):
                # Another task may have made it meanwhile.
                return unpacked.intact() or self._unpack_afresh(unpacked, path)
        except (OSError, InstallError) as error:
            self._note(f"cannot unpack {path.name} in the store: {_cause(error)}")
            return None

    def _unpacked(self, entry: WheelFolder, make: str = "") -> Unpacked:
        assert self._interpreter
        # Windows' scripts are programs, which hold the path of their Python.
        python = hashlib.sha256(os.fsencode(self._interpreter.executable)).hexdigest()[:12]
        name = "-".join(filter(None, [PREFIX, make, python if os.name == "nt" else ""]))
        return Unpacked(entry.folder / name, self._interpreter)

    def _unpack_afresh(self, unpacked: Unpacked, path: Path) -> Tree:
        if seal_of(unpacked.folder).fingerprint:
            self._note(f"something has changed the unpacked {path.name}; unpacking it again")
        # An earlier layout's folder would take room for as long as the wheel is in use.
        for other in unpacked.folder.parent.glob("unpacked-*"):
            if not other.name.startswith(PREFIX):
                shutil.rmtree(other, ignore_errors=True)
        command = [*_UNPACK, f"--cache-dir={self._uv_cache}", f"--python={unpacked.interpreter.executable}"]
        if self._for_containers:
            command.append(f"--python-version={unpacked.interpreter.version}")
            command.append(f"--python-platform={unpacked.interpreter.machine}-{_ANY_LINUX}")
        command += [path.as_uri(), "--prefix"]
        environ = unconfigured_environ()
        return self._make(unpacked, _unpacked_size(path), lambda prefix: run_uv([*command, prefix], environ))

    def _make(self, unpacked: Unpacked, size: int, fill: Callable[[Path], object]) -> Tree:
        entry = WheelFolder(unpacked.folder.parent)
        unpacked.remove()
        try:
            self._folder.reserve(entry, size)
            return unpacked.make(fill)
        finally:
            self._folder.release(entry)

    @contextlib.contextmanager
    def _locked(self, path: Path) -> Iterator[None]:
        """Wait for another task's work on a wheel for as long as it moves."""
        entry, last_usage, since = WheelFolder.of(path), None, time.monotonic()

        def check_progress() -> None:
            nonlocal last_usage, since
            if time.monotonic() - since > _PATIENCE_SECONDS / 2:
                if (usage := entry.usage()) == last_usage:
                    raise Unavailable(f"another task's work on {path.name} has stopped moving")
                last_usage, since = usage, time.monotonic()

        self._folder.root.mkdir(parents=True, exist_ok=True)
        waiting = f"waiting for another task that is at work on {path.name}"
        with lock(entry.lock, lambda: self._progress.say(waiting), check_progress):
            yield

    def _note(self, message: str) -> None:
        self._progress.say(Code.CACHE_UNUSABLE.note(message))


def _unpacked_size(wheel: Path) -> int:
    """Add up the sizes that a wheel states. Raises InstallError for one that zipfile cannot read."""
    try:
        with zipfile.ZipFile(wheel) as archive:
            return sum(member.file_size for member in archive.infolist())
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise InstallError(str(error)) from None


def _cause(error: Exception) -> object:
    return error.message if isinstance(error, InstallError) else getattr(error, "strerror", None) or error


def _identity(path: Path) -> int | None:
    """Tell a file from the one that replaces it."""
    try:
        return path.stat().st_ino or -1
    except FileNotFoundError:
        return None
