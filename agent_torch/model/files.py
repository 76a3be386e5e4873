"""Files: text as people save it, writes that are whole or absent, and ``file:`` URLs."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import stat
import sys
from pathlib import Path
from urllib.parse import unquote

from agent_torch.model.errors import InputError

MAX_FILE_BYTES = 16 * 1024 * 1024

# What matters in these files is ASCII, so any legacy encoding reads well enough as a Western one.
# Mac Roman takes every byte. So does Latin-1, but it reads one of them as a line break.
_CODE_PAGES = ("cp1252", "mac_roman")

# Another host stays in the path, which makes it a Windows share.
_FILE_URL = re.compile(r"file:(?://(?:localhost)?(?=/))?([^#?]*)", re.IGNORECASE)


def read_text(path: str | Path) -> str:
    """A user's file, in whatever encoding it has, with ``\\n`` line ends."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    return decode(data, str(path))


def decode(data: bytes, name: str) -> str:
    """Turn a file's bytes into text with ``\\n`` line ends. Raises InputError if they are none."""
    from charset_normalizer import from_bytes

    if len(data) > MAX_FILE_BYTES:
        raise InputError(
            f"{name} is larger than the limit of {MAX_FILE_BYTES >> 20} MB", "is it the right file?"
        )
    encodings = [json.detect_encoding(data).replace("-sig", ""), *_CODE_PAGES]
    # With a sample of one character, the first that fits wins. Statistics of prose would misjudge a list.
    reading = from_bytes(
        data, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=encodings, preemptive_behaviour=False
    ).best()
    if reading is None or "\0" in (text := str(reading)):
        raise InputError(f"{name} is not a text file", "save it as UTF-8")
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")


def store_text(folder: Path, text: str, suffix: str) -> str:
    """Save text in a file that is named by its hash, so that runs can share it. Returns its URL."""
    import hashlib

    data = text.encode(errors="replace")
    path = folder / f"{hashlib.sha256(data).hexdigest()[:32]}{suffix}"
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(path, data)
    return path.as_uri()


def write_atomically(path: Path, data: bytes, *, private: bool = False) -> None:
    """Readers see the old file or the new one, never a part. Raises OSError.

    A file that is replaced keeps its mode and, where we may set them, its owners. A ``private`` file is a new
    one, for our own user's eyes only.
    """
    temporary = path.with_name(f".{path.name}.{os.urandom(6).hex()}.tmp")
    try:
        old = None if private else path.stat()
    except FileNotFoundError:
        old = None
    mode = 0o600 if old or private else 0o666
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
        if old:
            _take_over(temporary, old)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def _take_over(path: Path, old: os.stat_result) -> None:
    if sys.platform != "win32":
        # Only root gives a file away, but any member of a group may keep it in that group.
        with contextlib.suppress(OSError):
            os.chown(path, old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
    # Some shares have one mode for all files.
    with contextlib.suppress(PermissionError):
        path.chmod(stat.S_IMODE(old.st_mode))


def local_path(url: str) -> Path | None:
    """The path that a ``file:`` URL names; None for any other URL."""
    found = _FILE_URL.match(url)
    if not found:
        return None
    path = unquote(found[1], errors="surrogateescape").replace("\0", "")
    return Path(path[1:] if os.name == "nt" and path[2:3] == ":" else path)


def file_sha256(path: str | Path) -> str:
    import hashlib

    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()
