"""The installer reads a copy of the requirements in another folder, where relative paths lead nowhere."""

from __future__ import annotations

import os
import re
from pathlib import Path

from agent_torch.inputs.line import Line
from agent_torch.inputs.locations import path_at

_FROM_THE_FILE = ("--requirement", "--constraint", "--find-links")
# pip splits options as a shell does, so any other path is written as a URL.
_PLAIN_PATH = re.compile(r"[\w./+-]+")


def with_absolute_paths(line: Line, base: Path | None, *, is_included: bool) -> str:
    """The line's code. An included file is read where it lies, so its options are right as they are."""
    code = line.code
    if base is None:
        return code
    if line.url:
        path = None if line.url.startswith("file:") else path_at(line.url)
        absolute = path and beside_the_file(path, base)
        is_named = "@" in code.partition(line.url)[0]
        return code.replace(line.url, _spelled(absolute, is_named), 1) if absolute else code
    for option in () if is_included else line.options:
        path = path_at(option.value) if option.name in _FROM_THE_FILE else None
        if path and not path.is_absolute() and os.path.exists(base / path):
            code = code.replace(option.text, f"{option.name} {_spelled(Path(os.path.abspath(base / path)))}")
    return code


def beside_the_file(path: Path, base: Path | None) -> Path | None:
    """Installers look for a package's path in the working folder; it may be beside the file instead."""
    if base is None or os.path.exists(path) or not os.path.exists(base / path):
        return None
    return Path(os.path.abspath(base / path))


def _spelled(path: Path, as_url: bool = False) -> str:
    return path.as_uri() if as_url or not _PLAIN_PATH.fullmatch(str(path)) else str(path)
