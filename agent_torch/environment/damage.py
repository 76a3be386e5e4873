"""Telling a whole distribution from one that an installer did not finish, or whose files have changed."""

from __future__ import annotations

import base64
import csv
import hashlib
import os
import re
import struct
from pathlib import Path
from typing import NamedTuple

from agent_torch.environment.distributions import text_if_any
from agent_torch.environment.interpreter import Interpreter
from agent_torch.environment.receipts import RECEIPT_FILE

PIP_AND_UV = ("pip", "uv")

_CODE = re.compile(r"\.(py|pyd|dll|dylib|so(\.\d+)*)$")
_SPARE = re.compile(r"(^|/)(tests?|include)/")
_ELF_HEADER = struct.Struct("<40xQ10xHH")


class Recorded(NamedTuple):
    """A row of a RECORD. Bytecode has neither a digest nor a size."""

    digest: str = ""
    size: str = ""


def recorded_files(info: Path, site: Path) -> dict[str, Recorded]:
    """List the files in a distribution's RECORD, by absolute path."""
    try:
        with open(info / "RECORD", encoding="utf-8", errors="surrogateescape", newline="") as record:
            rows = [row for row in csv.reader(record) if row and "\0" not in row[0]]
    except (OSError, csv.Error):
        return {}
    return {os.path.normpath(os.path.join(site, row[0])): Recorded(*row[1:3]) for row in rows}


def record_digest(data: bytes) -> str:
    """Spell a file's SHA-256 as a RECORD does."""
    return f"sha256={base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b'=').decode()}"


def installer_of(info: Path) -> str:
    return text_if_any(info / "INSTALLER").strip()


def lacks_last_files(info: Path) -> bool:
    """Whether a ``.dist-info`` lacks what an installer writes last. Some keep no RECORD, as rpm does."""
    if info.suffix != ".dist-info":
        return False
    installer = installer_of(info)
    if installer in PIP_AND_UV:
        return not _size(info / "RECORD")
    return not installer


def top_level(info: Path, site: Path) -> set[str]:
    """List the names in ``site`` that a distribution has files under."""
    start = len(os.path.join(site, ""))
    recorded = {path[start:].partition(os.sep)[0] for path in payload(info, site) if _is_within(path, site)}
    return recorded or set(text_if_any(info / "top_level.txt").split())


def _is_code(path: str, site: Path) -> bool:
    name = Path(path).relative_to(site).as_posix() if _is_within(path, site) else ""
    return bool(_CODE.search(name)) and not _SPARE.search(name)


def lacks_files(info: Path) -> bool:
    """Whether a module or a library is gone or cut short.

    What someone has meant is no damage: an edited module, a stripped library, tests removed from an image.
    """
    for path, recorded in payload(info, info.parent).items():
        # Empty files are shared, as nvidia/__init__.py is, and go with the first package that leaves.
        expected = int(recorded.size) if recorded.size.isdecimal() else 0
        if (size := _size(path)) >= expected or not _is_code(path, info.parent):
            continue
        if not size:
            return True
        if not (path.endswith(".py") or _is_whole_elf(path, size)):
            return True
    return False


def _is_whole_elf(path: str, size: int) -> bool:
    """Whether its table of sections, which comes last, is all there."""
    with open(path, "rb") as file:
        header = file.read(_ELF_HEADER.size)
    if len(header) < _ELF_HEADER.size or not header.startswith(b"\x7fELF"):
        return False
    start, entry_size, count = _ELF_HEADER.unpack(header)
    return bool(start + entry_size * count <= size)


def is_unfinished(info: Path, interpreter: Interpreter, since: float | None) -> bool:
    """Whether it is half installed or half removed. ``since`` is when a failed install began, if one has."""
    if info.suffix != ".dist-info" or info.is_symlink():
        return False
    if not lacks_last_files(info):
        # The task's installer may have begun to remove it.
        if since is None or installer_of(info) not in PIP_AND_UV:
            return False
        return _has_lost_code_since(since, info)
    if since is not None and is_newer(info, since):
        return True
    # Other tools leave those files out: the system's keep no RECORD, and PyPA's installer names none.
    if not interpreter.is_virtual:
        return False
    has_metadata = (info / "METADATA").exists() and (info / "RECORD").exists()
    return not has_metadata or lacks_files(info)


def is_edited(info: Path) -> bool:
    """Whether a file was changed or removed after we had installed the distribution."""
    installed_at = (info / RECEIPT_FILE).stat().st_mtime_ns
    for path, recorded in payload(info, info.parent).items():
        # Bytecode checks itself against its source, and empty files are shared between projects.
        if recorded.size == "0" or path.endswith(".pyc"):
            continue
        try:
            status = os.stat(path)
        except OSError:
            return True
        if status.st_mtime_ns > installed_at or recorded.size not in ("", str(status.st_size)):
            return True
    return lacks_last_files(info)


def _has_lost_code_since(time: float, info: Path) -> bool:
    """Whether a module or a library is gone from a folder that changed since then, or that pip stashed.

    Files at the top do not count: projects share names such as ``tests``, and that folder always changes.
    """
    site = info.parent
    stashes = {path.name[1:] for path in site.iterdir() if path.name[0] == "~" and is_newer(path, time)}
    for path, recorded in payload(info, site).items():
        if recorded.size in ("", "0") or os.path.lexists(path) or not _is_code(path, site):
            continue
        if Path(path).relative_to(site).parts[0][1:] in stashes:
            return True
        folder = Path(path).parent
        if folder != site and os.path.isdir(folder) and is_newer(folder, time):
            return True
    return False


def is_newer(path: str | Path, time: float) -> bool:
    # A file that uv has linked keeps the modification time that it has in the cache.
    return os.lstat(path).st_ctime >= time


def payload(info: Path, site: Path) -> dict[str, Recorded]:
    """List a distribution's files outside its metadata."""
    own = os.path.join(site, info.name, "")
    return {path: row for path, row in recorded_files(info, site).items() if not path.startswith(own)}


def _is_within(path: str, site: Path) -> bool:
    return path.startswith(os.path.join(site, ""))


def _size(path: str | Path) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return 0
