"""Paths in requirement lines."""

from __future__ import annotations

import os
import re
from pathlib import Path
from urllib.parse import unquote

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:")
_FILE_URL = re.compile(r"file:(?://(?:localhost)?)?([^#?]*)", re.IGNORECASE)


def path_at(location: str) -> Path | None:
    """The path that a plain path or a ``file:`` URL names; None for any other URL."""
    if found := _FILE_URL.match(location):
        path = unquote(found[1]).replace("\0", "")
        return Path(path[1:] if os.name == "nt" and path[2:3] == ":" else path)
    return None if _SCHEME.match(location) else Path(location.replace("\0", ""))
