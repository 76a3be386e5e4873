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

from agent_torch.environment.damage import payload, recorded_files
from agent_torch.environment.distributions import metadata_folders

_FOLDER = ".agent-torch-parked"


def park(info: Path) -> None:
    """Move a distribution's metadata out of sight. Raises OSError."""
    lot = info.parent / _FOLDER
    lot.mkdir(exist_ok=True)
    info.rename(lot / info.name)


def site_of(info: Path) -> Path:
    """The folder that a distribution's files lie in, whether it is parked or not."""
    return info.parent.parent if info.parent.name == _FOLDER else info.parent


def parked_in(folders: Iterable[str]) -> list[Path]:
    return [info for folder in dict.fromkeys(folders) for info in metadata_folders(Path(folder, _FOLDER))]


def unpark(info: Path) -> None:
    info.rename(info.parent.parent / info.name)
    _remove_if_empty(info.parent)


def discard(infos: Sequence[Path], remaining: Iterable[Path], prefix: str) -> None:
    """Delete distributions, except for the files that the ``remaining`` ones list as theirs."""
    if not infos:
        return
    in_use = {path for info in remaining for path in recorded_files(info, site_of(info))}
    for info in infos:
        site = site_of(info)
        # A RECORD may name any path.
        allowed = (os.path.join(prefix, ""), os.path.join(site, ""))
        # The metadata goes last, so that a run which is killed here can be taken up again.
        files = {path for path in payload(info, site) if path.startswith(allowed)}
        folders = set(map(os.path.dirname, files))
        bytecode = [path for folder in folders for path in _bytecode_in(folder, files)]
        for path in {*files, *bytecode} - in_use:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
                os.unlink(path)
        for folder in sorted(folders, reverse=True):
            _remove_empty_folders(Path(folder, "__pycache__"), site)
        if info.is_dir():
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
