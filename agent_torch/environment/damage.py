"""Telling a whole distribution from a half-installed or changed one by its RECORD, and removing any of them.

A removal can be run again after an interruption.
"""

from __future__ import annotations

import contextlib
import csv
import os
import re
import shutil
import struct
from pathlib import Path
from typing import Collection, Iterable, Iterator, Sequence

from packaging.utils import canonicalize_name

from agent_torch.environment.distributions import metadata_folders, text_if_any
from agent_torch.environment.interpreter import Interpreter
from agent_torch.environment.receipts import RECEIPT_FILE
from agent_torch.facts.stack import CHOSEN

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


def installer_of(info: Path) -> str:
    return text_if_any(info / "INSTALLER").strip()


def lacks_last_files(info: Path) -> bool:
    """Whether a ``.dist-info`` lacks what an installer writes last. Some keep no RECORD, as rpm does."""
    if info.suffix != ".dist-info":
        return False
    installer = installer_of(info)
    if installer in _PIP_AND_UV:
        return not _size(info / "RECORD")
    return not installer


def lacks_files(info: Path) -> bool:
    """Whether a module or a library is gone or cut short.

    What someone has meant is no damage: an edited module, a stripped library, tests removed from an image.
    """
    return not all(map(_is_whole, _shrunken_code(info)))


def is_unfinished(info: Path, interpreter: Interpreter, since: float | None) -> bool:
    """Whether it is half installed or half removed. ``since`` is when a failed install began, if one has."""
    if info.suffix != ".dist-info" or info.is_symlink():
        return False
    if not lacks_last_files(info):
        return since is not None and _has_lost_code_since(since, info)
    if since is not None and _is_newer(info, since):
        return True
    # Other tools leave those files out: the system's keep no RECORD, and PyPA's installer names none.
    if not interpreter.is_virtual:
        return False
    has_metadata = all((info / name).exists() for name in ("METADATA", "RECORD"))
    return not has_metadata or lacks_files(info)


def is_edited(info: Path) -> bool:
    """Whether a file was changed or removed after we had installed the distribution."""
    installed_at = (info / RECEIPT_FILE).stat().st_mtime_ns
    for path, size in _payload(info).items():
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


def remove_distributions(infos: Sequence[Path], prefix: str) -> None:
    """Delete distributions, except for the files that another one lists too. Raises OSError."""
    if not infos:
        return
    sites = {info.parent for info in infos}
    remaining = [info for site in sites for info in metadata_folders(site) if info not in infos]
    in_use = {path for info in remaining for path in recorded_files(info, info.parent)}
    for info in infos:
        # From here on it counts as half installed. Its RECORD goes last, and tells what is left.
        (info / "INSTALLER").unlink(missing_ok=True)
        _remove_files(info, in_use, prefix)
        if not (info / "RECORD").exists():
            _remove_unrecorded(info, remaining)
        shutil.rmtree(info)


def room_freed_by(info: Path) -> int:
    """Count the bytes that a distribution shares with no other folder."""
    size = 0
    for path in _payload(info):
        with contextlib.suppress(OSError):
            status = os.lstat(path)
            size += status.st_size if status.st_nlink == 1 else 0
    return size


def remove_stashes(site: Path, since: float) -> None:
    """Delete the folders such as ``~orch``, in which a pip that was killed had set files aside."""
    for path in site.glob("~*"):
        if _is_newer(path, since) and path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)


def linked_folder(info: Path) -> Path | None:
    """Find a folder of the distribution that is a symbolic link, as into a place that others share."""
    folders = [info, *(info.parent / name for name in _top_level(info))]
    return next((folder for folder in folders if folder.is_symlink() and folder.is_dir()), None)


def _has_lost_code_since(time: float, info: Path) -> bool:
    """Whether pip or uv has begun to remove it: code is gone from a folder that has changed, or is stashed.

    Files at the top do not count: projects share names such as ``tests``, and that folder always changes.
    """
    if installer_of(info) not in _PIP_AND_UV:
        return False
    site, lost = info.parent, [Path(path) for path in _shrunken_code(info) if not os.path.lexists(path)]
    stashes = {path.name[1:] for path in site.glob("~*") if _is_newer(path, time)}
    if any(path.relative_to(site).parts[0][1:] in stashes for path in lost):
        return True
    folders = {path.parent for path in lost} - {site}
    return any(_is_newer(folder, time) for folder in folders if os.path.isdir(folder))


def _shrunken_code(info: Path) -> Iterator[str]:
    """List the modules and libraries that are gone, or smaller than the RECORD says."""
    for path, size in _payload(info).items():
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


def _remove_files(info: Path, in_use: Collection[str], prefix: str) -> None:
    site = info.parent
    # A RECORD may name any path, and a link may lead anywhere.
    allowed = tuple(os.path.join(os.path.realpath(top), "") for top in (prefix, site))
    recorded = _payload(info)
    folders = set(map(os.path.dirname, recorded))
    folders = {folder for folder in folders if os.path.join(os.path.realpath(folder), "").startswith(allowed)}
    files = {path for path in recorded if os.path.dirname(path) in folders}
    files.update([path for folder in folders for path in _bytecode_in(folder, files)])
    for path in files.difference(in_use):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            os.unlink(path)
    for folder in sorted(folders, reverse=True):
        _remove_empty_folders(Path(folder, "__pycache__"), site)


def _remove_unrecorded(info: Path, remaining: Iterable[Path]) -> None:
    """Delete the folder of a project of the stack that has no RECORD, unless another project uses it."""
    name = canonicalize_name(info.stem.partition("-")[0])
    folder = info.parent / name.replace("-", "_")
    is_shared = any(folder.name in _top_level(other) for other in remaining)
    if name in ("torch", *CHOSEN) and not is_shared:
        # It follows no link.
        shutil.rmtree(folder, ignore_errors=True)


def _bytecode_in(folder: str, sources: Collection[str]) -> Iterator[str]:
    """List what Python has compiled from the sources on import, which no RECORD has."""
    cache = os.path.join(folder, "__pycache__")
    for name in os.listdir(cache) if os.path.isdir(cache) else ():
        if os.path.join(folder, f"{name.partition('.')[0]}.py") in sources:
            yield os.path.join(cache, name)


def _remove_empty_folders(folder: Path, site: Path) -> None:
    """Remove it and its parents below ``site``. An empty one would import as a namespace package."""
    while site in folder.parents:
        try:
            folder.rmdir()
        except FileNotFoundError:
            pass
        except OSError:
            return
        folder = folder.parent


def _payload(info: Path) -> dict[str, str]:
    """List a distribution's files outside its metadata, with their sizes."""
    own, files = os.path.join(info, ""), recorded_files(info, info.parent)
    return {path: size for path, size in files.items() if not path.startswith(own)}


def _top_level(info: Path) -> set[str]:
    """List the names in site-packages that a distribution has files under."""
    recorded = {_within(info.parent, path).partition("/")[0] for path in _payload(info)} - {""}
    return recorded or set(text_if_any(info / "top_level.txt").split())


def _is_newer(path: Path, time: float) -> bool:
    # A file that uv has linked keeps the modification time that it has in the cache.
    return os.lstat(path).st_ctime >= time


def _within(site: Path, path: str) -> str:
    """Spell a path from ``site`` on, with slashes. Empty for one that lies outside."""
    start = os.path.join(site, "")
    return path[len(start) :].replace(os.sep, "/") if path.startswith(start) else ""


def _size(path: str | Path) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return 0
