"""Hiding a distribution from the installer, while its files stay where they are.

A parked torch still imports, and no installer removes it. Afterwards its metadata goes back, or it is
discarded: what the new packages have not overwritten of its files is deleted.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
from pathlib import Path
from typing import Collection, Iterable, Iterator, Sequence

from agent_torch.environment.damage import is_newer, payload, recorded_files, top_level
from agent_torch.environment.distributions import metadata_folders

_FOLDER = ".agent-torch-parked"
_BACKUP = "backup"


def park(info: Path) -> Path:
    """Move a distribution's metadata out of sight, and return where it is now. Raises OSError."""
    lot = info.parent / _FOLDER
    lot.mkdir(exist_ok=True)
    if info.is_symlink():
        # A relative link would lead nowhere from there.
        (lot / info.name).symlink_to(info.resolve())
        info.unlink()
        return lot / info.name
    return info.rename(lot / info.name)


def link_in(info: Path) -> Path | None:
    """One of a distribution's folders that is a symbolic link, as into a store that others share."""
    folders = [info, *(info.parent / name for name in top_level(info, info.parent))]
    return next((folder for folder in folders if folder.is_symlink() and folder.is_dir()), None)


def site_of(info: Path) -> Path:
    """The folder that a distribution's files lie in, whether it is parked or not."""
    return info.parent.parent if info.parent.name == _FOLDER else info.parent


def parked_in(folders: Iterable[str]) -> list[Path]:
    return [info for folder in dict.fromkeys(folders) for info in metadata_folders(Path(folder, _FOLDER))]


def back_up(parked: Path) -> None:
    """Keep a second link to each of its files. Installers replace a file, and do not write into it."""
    (parked / _BACKUP).mkdir(exist_ok=True)
    for number, path in enumerate(payload(parked, site_of(parked))):
        try:
            os.link(path, parked / _BACKUP / str(number))
        except OSError as error:
            # Without links there is no way back from the swap, but a full disk would fail it for certain.
            if error.errno == errno.ENOSPC:
                raise
    # Linking counts as a change, and changes are dated against this folder.
    os.utime(parked)


def roll_back(parked: Path, others: Iterable[Path]) -> set[str]:
    """Undo an installer's writes to it, except to the files of ``others``. Returns the intact files."""
    intact: set[str] = set()
    if not (parked / _BACKUP).is_dir():
        return intact
    site, parked_at = site_of(parked), parked.stat().st_ctime
    files, theirs = payload(parked, site), _files_of(others)
    for number, path in enumerate(files):
        backup = parked / _BACKUP / str(number)
        # An installer that has to copy may write into the file after all.
        if path in theirs or not backup.exists() or backup.stat().st_mtime >= parked_at:
            continue
        if not (os.path.exists(path) and backup.samefile(path)):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            backup.replace(path)
        intact.add(path)
    packages = [os.path.dirname(path) for path in files if path.endswith("__init__.py")]
    for package in (Path(each) for each in packages if os.path.dirname(each) == str(site)):
        for new in [each for each in package.rglob("*") if each.is_file() and is_newer(each, parked_at)]:
            if str(new) not in files and str(new) not in theirs:
                new.unlink()
                _remove_empty_folders(new.parent, site)
    return intact


def unpark(info: Path) -> None:
    shutil.rmtree(info / _BACKUP, ignore_errors=True)
    info.rename(site_of(info) / info.name)
    _remove_if_empty(info.parent)


def _files_of(infos: Iterable[Path]) -> set[str]:
    return {path for info in infos for path in recorded_files(info, site_of(info))}


def discard(infos: Sequence[Path], remaining: Iterable[Path], prefix: str) -> None:
    """Delete distributions, except for the files that the ``remaining`` ones list as theirs."""
    if not infos:
        return
    in_use = _files_of(remaining)
    for info in infos:
        site = site_of(info)
        # A RECORD may name any path, and a link may lead anywhere.
        allowed = tuple(os.path.join(os.path.realpath(top), "") for top in (prefix, site))
        recorded = payload(info, site)
        folders = set(map(os.path.dirname, recorded))
        folders = {each for each in folders if os.path.join(os.path.realpath(each), "").startswith(allowed)}
        files = {path for path in recorded if os.path.dirname(path) in folders}
        bytecode = [path for folder in folders for path in _bytecode_in(folder, files)]
        for path in {*files, *bytecode} - in_use:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
                os.unlink(path)
        for folder in sorted(folders, reverse=True):
            _remove_empty_folders(Path(folder, "__pycache__"), site)
        # The metadata goes last, so that a run which is killed here can be taken up again.
        if info.is_dir() and not info.is_symlink():
            shutil.rmtree(info)
        else:
            info.unlink()
        _remove_if_empty(site / _FOLDER)


def _bytecode_in(folder: str, sources: Collection[str]) -> Iterator[str]:
    """What Python has compiled from the sources. uv records none of it."""
    cache = os.path.join(folder, "__pycache__")
    for name in os.listdir(cache) if os.path.isdir(cache) else ():
        if os.path.join(folder, f"{name.partition('.')[0]}.py") in sources:
            yield os.path.join(cache, name)


def _remove_empty_folders(folder: Path, site: Path) -> None:
    """Remove it and its parents below ``site``. An empty one would import as a namespace package."""
    while site in folder.parents and _remove_if_empty(folder):
        folder = folder.parent


def _remove_if_empty(folder: Path) -> bool:
    """Whether it is gone."""
    try:
        folder.rmdir()
    except OSError as error:
        return error.errno == errno.ENOENT
    return True
