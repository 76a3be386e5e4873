"""Removing distributions, whole or half installed. All of it can be run again after an interruption."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from pathlib import Path
from typing import Collection, Iterable, Iterator, Sequence

from packaging.utils import canonicalize_name

from agent_torch.environment.damage import is_newer, payload, recorded_files, top_level
from agent_torch.environment.distributions import metadata_folders
from agent_torch.facts.stack import CHOSEN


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
    for path in payload(info):
        with contextlib.suppress(OSError):
            status = os.lstat(path)
            size += status.st_size if status.st_nlink == 1 else 0
    return size


def remove_stashes(site: Path, since: float) -> None:
    """Delete the folders such as ``~orch``, in which a pip that was killed had set files aside."""
    for path in site.glob("~*"):
        if stat.S_ISDIR(path.lstat().st_mode) and is_newer(path, since):
            shutil.rmtree(path)


def linked_folder(info: Path) -> Path | None:
    """Find a folder of the distribution that is a symbolic link, as into a place that others share."""
    folders = [info, *(info.parent / name for name in top_level(info))]
    return next((folder for folder in folders if folder.is_symlink() and folder.is_dir()), None)


def _remove_files(info: Path, in_use: Collection[str], prefix: str) -> None:
    site = info.parent
    # A RECORD may name any path, and a link may lead anywhere.
    allowed = tuple(os.path.join(os.path.realpath(top), "") for top in (prefix, site))
    recorded = payload(info)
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
    is_shared = any(folder.name in top_level(other) for other in remaining)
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
