"""Telling a whole distribution from one that an installer did not finish, or whose files have changed."""

from __future__ import annotations

import csv
import os
import re
import struct
from pathlib import Path
from typing import Iterator

from agent_torch.environment.distributions import text_if_any
from agent_torch.environment.receipts import RECEIPT_FILE

_PIP_AND_UV = ("pip", "uv")
# A module or a library, unless it is among tests or headers.
_CODE = re.compile(r"(?!(.*/)?(tests?|include)/).*\.(py|pyd|dll|dylib|so(\.\d+)*)")
_ELF_HEADER = struct.Struct("<4s36xQ10xHH")


def recorded_files(info: Path, site: Path) -> dict[str, str]:
    """Map the absolute paths in a distribution's RECORD to their sizes. That of bytecode is empty."""
    try:
        with open(info / "RECORD", encoding="utf-8", errors="surrogateescape", newline="") as record:
            rows = [row for row in csv.reader(record) if row and "\0" not in row[0]]
    except (OSError, csv.Error):
        return {}
    return {os.path.normpath(os.path.join(site, row[0])): row[2] if len(row) > 2 else "" for row in rows}


def payload(info: Path) -> dict[str, str]:
    """List a distribution's files outside its metadata, with their sizes."""
    own = os.path.join(info, "")
    return {
        path: size for path, size in recorded_files(info, info.parent).items() if not path.startswith(own)
    }


def top_level(info: Path) -> set[str]:
    """List the names in site-packages that a distribution has files under."""
    recorded = {_within(info.parent, path).partition("/")[0] for path in payload(info)} - {""}
    return recorded or set(text_if_any(info / "top_level.txt").split())


def installer_of(info: Path) -> str:
    return text_if_any(info / "INSTALLER").strip()


def lacks_last_files(info: Path) -> bool:
    """Whether a ``.dist-info`` lacks what an installer writes last. Some keep no RECORD, as rpm does."""
    if info.suffix != ".dist-info":
        return False
    installer = installer_of(info)
    return not (_size(info / "RECORD") if installer in _PIP_AND_UV else installer)


def lacks_files(info: Path) -> bool:
    """Whether a module or a library is gone or cut short.

    What someone has meant is no damage: an edited module, a stripped library, tests removed from an image.
    """
    return not all(map(_is_whole, _shrunken_code(info)))


def is_unfinished(info: Path, since: float | None, *, is_virtual: bool) -> bool:
    """Whether it is half installed or half removed. ``since`` is when a failed install began, if one has."""
    if info.suffix != ".dist-info" or info.is_symlink():
        return False
    if not lacks_last_files(info):
        return since is not None and _has_lost_code_since(since, info)
    if since is not None and is_newer(info, since):
        return True
    # Other tools leave those files out: the system's keep no RECORD, and PyPA's installer names none.
    if not is_virtual:
        return False
    has_metadata = all((info / name).exists() for name in ("METADATA", "RECORD"))
    return not has_metadata or lacks_files(info)


def is_edited(info: Path) -> bool:
    """Whether a file was changed or removed after we had installed the distribution."""
    installed_at = (info / RECEIPT_FILE).stat().st_mtime_ns
    for path, size in payload(info).items():
        # Bytecode checks itself against its source, and empty files are shared between projects.
        if size == "0" or path.endswith(".pyc"):
            continue
        try:
            status = os.stat(path)
        except OSError:
            return True
        if status.st_mtime_ns > installed_at or size not in ("", str(status.st_size)):
            return True
    return lacks_last_files(info)


def is_newer(path: Path, time: float) -> bool:
    # A file that uv has linked keeps the modification time that it has in the cache.
    return os.lstat(path).st_ctime >= time


def _has_lost_code_since(time: float, info: Path) -> bool:
    """Whether pip or uv has begun to remove it: code is gone from a folder that has changed, or is stashed.

    Files at the top do not count: projects share names such as ``tests``, and that folder always changes.
    """
    if installer_of(info) not in _PIP_AND_UV:
        return False
    site, lost = info.parent, [Path(path) for path in _shrunken_code(info) if not os.path.lexists(path)]
    stashes = {path.name[1:] for path in site.glob("~*") if is_newer(path, time)}
    if any(path.relative_to(site).parts[0][1:] in stashes for path in lost):
        return True
    folders = {path.parent for path in lost} - {site}
    return any(is_newer(folder, time) for folder in folders if os.path.isdir(folder))


def _shrunken_code(info: Path) -> Iterator[str]:
    """List the modules and libraries that are gone, or smaller than the RECORD says."""
    for path, size in payload(info).items():
        # Empty files are shared, as nvidia/__init__.py is, and go with the first package that leaves.
        expected = int(size) if size.isdecimal() else 0
        if _size(path) < expected and _CODE.fullmatch(_within(info.parent, path)):
            yield path


def _is_whole(path: str) -> bool:
    """Whether a module has any text, or a library its table of sections, which comes last."""
    size = _size(path)
    if path.endswith(".py"):
        return size > 0
    if size < _ELF_HEADER.size:
        return False
    with open(path, "rb") as file:
        magic, start, entry_size, count = _ELF_HEADER.unpack(file.read(_ELF_HEADER.size))
    return bool(magic == b"\x7fELF" and start + entry_size * count <= size)


def _within(site: Path, path: str) -> str:
    """Spell a path from ``site`` on, with slashes. Empty for one that lies outside."""
    start = os.path.join(site, "")
    return path[len(start) :].replace(os.sep, "/") if path.startswith(start) else ""


def _size(path: str | Path) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return 0
