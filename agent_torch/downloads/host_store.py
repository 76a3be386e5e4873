"""The host's store as a container sees it: read-only, beside an outbox for what the container has used.

A wheel's place there follows from its hash, which the host computes of its own copy. So whatever a container
puts in the outbox, it cannot change what another one gets.
"""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path
from typing import NamedTuple

from agent_torch.downloads.store_folder import place_for
from agent_torch.model.settings import Settings

# In a container's own cache_dir, these links lead to the host's folders.
STORE_LINK = "host-store"
OUTBOX_LINK = "host-outbox"
_OFFER = re.compile(r"(3\.\d{1,2}\.\d{1,3})@([0-9a-f]{64})@(\w[\w.]*)@(\w[\w.+!-]*\.whl)", re.ASCII)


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
    """The folders of the host's that a container mounts."""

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
