"""The host's side of its containers' outbox: checking what they offer, and storing it for the next."""

from __future__ import annotations

import collections
import contextlib
import os
import shutil
import stat
import tempfile
import time
from pathlib import Path
from typing import Mapping, Sequence

import attrs

from agent_torch.downloads.store import Store
from agent_torch.downloads.store_folder import UsedWheel
from agent_torch.environment.interpreter import inspect_interpreter
from agent_torch.environment.locks import lock
from agent_torch.environment.trees import Tree
from agent_torch.model.errors import InstallError
from agent_torch.model.findings import Code, Finding, Report
from agent_torch.model.settings import Settings
from agent_torch.model.versions import backend_named
from agent_torch.model.wheel import Receipt, wheel_at

_ABANDONED_SECONDS = 3600


class Intake:
    """Moves what containers offer into the store.

    ``folder`` is for our own user alone. Containers mount only the outbox inside it.
    """

    def __init__(self, settings: Settings, folder: Path, report: Report) -> None:
        self._settings, self._folder, self._report = settings, folder, report
        self.outbox = folder / "outbox"

    def has_offers(self) -> bool:
        try:
            return bool(self._offers())
        except OSError:
            # The next container's start makes the outbox again, or says why it cannot.
            return False

    def take_in(self) -> Mapping[str, Sequence[Tree]]:
        """Empty the outbox into the store. Returns the unpacked wheels by Python. Raises OSError."""
        trees = {}
        with lock(self._folder / "intake.lock", on_wait=lambda: None):
            for python, offers in self._offers().items():
                interpreter = attrs.evolve(inspect_interpreter(), version=python)
                with Store(self._settings, self._report_trouble, interpreter, for_containers=True) as store:
                    trees[python] = [tree for offer in offers if (tree := self._take(offer, store))]
        return trees

    def _offers(self) -> Mapping[str, Sequence[UsedWheel]]:
        """List the offers by Python, and clear away what killed containers have left."""
        offers = collections.defaultdict(list)
        for path in self.outbox.iterdir():
            offer = UsedWheel.named(path.name)
            # A container may remove its file at any time, or leave a folder that we may not remove.
            with contextlib.suppress(OSError):
                status = path.lstat()
                if offer and stat.S_ISREG(status.st_mode):
                    offers[offer.python].append(offer)
                elif time.time() - status.st_ctime > _ABANDONED_SECONDS:
                    _remove(path)
        return offers

    def _take(self, offer: UsedWheel, store: Store) -> Tree | None:
        # Once it is moved out of their reach, no container can swap it for a link or a pipe.
        taken = self._folder / "taken"
        taken.mkdir(exist_ok=True)
        # A folder that we could not remove must not block its name for good.
        path = Path(tempfile.mkdtemp(dir=taken), offer.filename)
        try:
            os.replace(self.outbox / offer.name, path)
            return self._store(offer, path, store)
        except (OSError, InstallError) as error:
            cause = error.message.partition("\n")[0] if isinstance(error, InstallError) else error.strerror
            self._report(Code.CACHE_UNUSABLE.note(f"a container's {offer.filename} is not kept: {cause}"))
            return None
        finally:
            shutil.rmtree(taken, ignore_errors=True)

    def _store(self, offer: UsedWheel, path: Path, store: Store) -> Tree | None:
        status = path.lstat()
        wheel = wheel_at(path.as_uri(), sha256=offer.sha256)
        if wheel is None or not stat.S_ISREG(status.st_mode):
            raise InstallError("it is no wheel")
        if not status.st_size:
            return store.reopen(Receipt(offer.sha256, offer.place.as_posix(), ""))
        wheel = attrs.evolve(wheel, backend=backend_named(offer.backend))
        stored = store.fetch([wheel]).get(wheel)
        return stored.tree if stored else None

    def _report_trouble(self, news: str | Finding) -> None:
        """Report findings alone: the progress of a copy is of no interest in the daemon's log."""
        if isinstance(news, Finding):
            self._report(news)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()
