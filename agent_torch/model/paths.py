"""``file:`` URLs."""

from __future__ import annotations

import os
import re
from pathlib import Path
from urllib.parse import unquote

# Another host stays in the path, which makes it a Windows share.
_FILE_URL = re.compile(r"file:(?://(?:localhost)?(?=/))?([^#?]*)", re.IGNORECASE)


def local_path(url: str) -> Path | None:
    """The path that a ``file:`` URL names; None for any other URL."""
    found = _FILE_URL.match(url)
    if not found:
        return None
    path = unquote(found[1], errors="surrogateescape").replace("\0", "")
    return Path(path[1:] if os.name == "nt" and path[2:3] == ":" else path)
