"""Paths in requirement lines."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Iterable

from agent_torch.inputs.line import Line
from agent_torch.model.paths import local_path

_NAMES_SHOWN = 4
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:")


def path_at(location: str) -> Path | None:
    """The path that a plain path or a ``file:`` URL names; None for any other URL."""
    if path := local_path(location):
        return path
    return None if _SCHEME.match(location) else Path(location.replace("\0", ""))


def is_elsewhere(location: str, base: Path | None) -> bool:
    """Whether it is a path that this machine lacks. Only pip expands a variable, so we cannot tell then."""
    path = path_at(location)
    if path is None or "${" in location:
        return False
    return not any(os.path.exists(folder / path) for folder in (Path(), base or Path()))


def paths_elsewhere(lines: Iterable[Line], base: Path | None) -> list[str]:
    """A note on the frozen paths that the installer will miss. They are not ours to mend."""
    urls = {line.name: line.url for line in lines if line.name and line.url}
    names = [name for name, url in urls.items() if local_path(url) and is_elsewhere(url, base)]
    if not names:
        return []
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return [f"these lines name paths that this machine lacks: {', '.join(names[:_NAMES_SHOWN])}{more}"]
