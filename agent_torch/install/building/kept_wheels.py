"""The wheels that this worker has built. They are entries of the store, and share its limit."""

from __future__ import annotations

import contextlib
import os
import shutil
import zipfile
import zlib
from pathlib import Path
from typing import Iterator

from agent_torch.downloads.store_folder import Entry, StoreFolder
from agent_torch.environment.locks import hold_until_exit, lock
from agent_torch.install.building.build_receipts import BuildKey
from agent_torch.model.findings import Code, Report
from agent_torch.model.settings import Settings


class KeptWheels:
    """Finds and keeps built wheels. A store that cannot be used costs a note, and never a build."""

    def __init__(self, settings: Settings, report: Report) -> None:
        self._store, self._report = StoreFolder(settings), report

    def may_have(self, build: str) -> bool:
        """Whether there is a wheel for some make of that torch."""
        return bool(self._wheels(f"{build}/*"))

    def find(self, key: BuildKey) -> Path | None:
        """The wheel, which then stays for as long as this process runs."""
        for wheel in self._wheels(f"{key.build}/{key.torch}"):
            if _is_sound(wheel):
                return wheel
            self._report(Code.CACHE_UNUSABLE.note(f"the kept {wheel.name} is damaged; building it again"))
            with contextlib.suppress(OSError):
                wheel.unlink()
        return None

    @contextlib.contextmanager
    def building(self, key: BuildKey, package: object) -> Iterator[None]:
        """Wait for another task that builds the same, and keep others waiting."""
        waiting = f"waiting for another task that builds {package}"
        with contextlib.ExitStack() as held:
            # ``keep`` says what is wrong with the store.
            with contextlib.suppress(OSError):
                if self._store.limit:
                    self._store.root.mkdir(parents=True, exist_ok=True)
                    held.enter_context(lock(self._entry(key).lock, lambda: self._report(waiting)))
            yield

    def keep(self, key: BuildKey, wheel: Path) -> None:
        """Copy a wheel in, while ``building``."""
        if not self._store.limit:
            return
        entry = self._entry(key)
        try:
            self._store.reserve(entry, wheel.stat().st_size)
            (entry.folder / key.torch).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(wheel, entry.partial)
            entry.partial.replace(entry.folder / key.torch / wheel.name)
        except OSError as error:
            with contextlib.suppress(OSError):
                entry.partial.unlink()
            message = f"cannot keep {wheel.name} in {self._store.root}: {error.strerror or error}"
            self._report(Code.CACHE_UNUSABLE.note(f"{message}; the next task will build it again"))
        finally:
            self._store.release(entry)

    def _entry(self, key: BuildKey) -> Entry:
        return Entry(self._store.root / key.build)

    def _wheels(self, folder: str) -> list[Path]:
        with contextlib.suppress(OSError):
            return sorted(self._store.root.glob(f"{folder}/*.whl")) if self._store.limit else []
        return []


def _is_sound(wheel: Path) -> bool:
    """Check the wheel and hold it, which counts as a use."""
    with contextlib.suppress(OSError):
        os.utime(wheel)
    try:
        hold_until_exit(wheel)
        with zipfile.ZipFile(wheel) as archive:
            return archive.testzip() is None
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error):
        return False
