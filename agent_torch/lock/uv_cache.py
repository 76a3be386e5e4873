"""The cache of the uv that resolves: pages, metadata, checkouts, and which lists have been locked."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import time
from pathlib import Path
from typing import Any, Sequence

from agent_torch.downloads.store_folder import WheelFolder
from agent_torch.environment.uv import UvError, run_uv, unconfigured_environ
from agent_torch.model.credentials import hide_credentials
from agent_torch.model.files import write_atomically
from agent_torch.model.settings import Settings

_FRESH_SECONDS = 24 * 3600
_SHARE_OF_THE_LIMIT = 0.1
_PATIENCE_SECONDS = 10


class UvCache:
    """Finds uv's cache and keeps it small. It lies in ``scratch`` where nothing may or can be kept."""

    def __init__(self, settings: Settings, scratch: Path, *, may_keep: bool = True) -> None:
        self.scratch, self.folder = scratch, scratch / "uv"
        self._limit = settings.wheel_cache_gb * 1e9 * _SHARE_OF_THE_LIMIT
        # uv runs the builds that lie there, so users do not share one.
        user = os.getuid() if hasattr(os, "getuid") else 0
        kept = Path(os.path.abspath(os.path.expanduser(settings.cache_dir)), f"uv-{user}")
        with contextlib.suppress(OSError):
            if may_keep and self._limit:
                kept.mkdir(parents=True, exist_ok=True)
                self.folder = kept if os.access(kept, os.W_OK) else self.folder

    def mark_of(self, facts: Sequence[object]) -> Path:
        """Name the file whose time tells when the question with these facts was last put to the network."""
        text = hide_credentials("\n".join(map(str, facts)))
        return self.folder / "agent-torch" / hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]

    def clean(self, names: Sequence[str] = ()) -> None:
        """Drop what it knows of these projects, or of all. That fails while another uv is using it."""
        with contextlib.suppress(UvError):
            command = ["cache", "clean", f"--cache-dir={self.folder}", *names]
            run_uv(command, unconfigured_environ(), seconds=_PATIENCE_SECONDS)

    def trim(self) -> None:
        """Empty it if it has outgrown its share of ``wheel_cache_gb``."""
        if self._limit and WheelFolder(self.folder).usage().size > self._limit:
            self.clean()


def is_fresh(mark: Path) -> bool:
    try:
        return 0 <= time.time() - mark.stat().st_mtime < _FRESH_SECONDS
    except OSError:
        return False


def renew(mark: Path, note: object = None) -> None:
    # Without it, the next install asks the network.
    with contextlib.suppress(OSError):
        mark.parent.mkdir(exist_ok=True)
        write_atomically(mark, json.dumps(note, default=str).encode())


def noted_in(mark: Path) -> Any:
    try:
        return json.loads(mark.read_bytes())
    except (OSError, ValueError):
        return None
