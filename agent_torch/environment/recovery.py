"""Removing what an installer has left half done. All of it can be run again after another interruption."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import Iterable, Sequence

from packaging.utils import canonicalize_name

from agent_torch.environment import parking
from agent_torch.environment.damage import (
    PIP_AND_UV,
    installer_of,
    is_newer,
    lacks_files,
    lacks_receipt,
    overwritten_since,
    removed_since,
    top_level,
)
from agent_torch.environment.distributions import metadata_folders, read_distribution
from agent_torch.environment.interpreter import Interpreter
from agent_torch.facts.stack import CHOSEN, FAMILY, XLA, in_stack


def remove_debris(interpreter: Interpreter, since: float | None) -> list[str]:
    """Delete the half-installed distributions, and return their names. Raises OSError.

    since: when an install began that has failed, if one is known to have.
    """
    sites = dict.fromkeys([interpreter.target, *map(parking.site_of, parking.parked_in(interpreter.path))])
    removed = [
        info for site in sites if os.access(site, os.W_OK) for info in _clean(site, interpreter, since)
    ]
    return sorted({info.stem.replace("-", " ", 1) for info in removed})


def _clean(site: Path, interpreter: Interpreter, since: float | None) -> list[Path]:
    present, parked = metadata_folders(site), parking.parked_in([str(site)])
    broken = [info for info in present if _is_unfinished(info, interpreter, since)]
    whole = [info for info in present if info not in broken]
    # pip renames what it uninstalls, in any order. Metadata that went first still lists the rest.
    stashed = [info for info in site.glob("~*.dist-info") if since is not None and is_newer(info, since)]
    parking.discard([*broken, *stashed], [*whole, *parked], interpreter.prefix)

    lost = _beyond_recall(parked, whole, site)
    whole += [info for info in parked if info not in lost]
    parking.discard(lost, whole, interpreter.prefix)
    _remove_ownerless_folders(site, [*broken, *lost], whole, since)
    return [*broken, *lost]


def _beyond_recall(parked: Sequence[Path], whole: Sequence[Path], site: Path) -> list[Path]:
    """Roll the parked distributions back, and return those for which it is too late."""
    replaced = set(map(_project_of, _real(whole) if parked else ())).intersection(map(_project_of, parked))
    if "torch" in replaced:
        # They were built for the old one.
        replaced |= {*FAMILY, XLA.name}
    lost = []
    for info in parked:
        parked_at = info.lstat().st_ctime
        if _project_of(info) in replaced:
            lost.append(info)
            continue
        intact = parking.roll_back(info, [*whole, *(other for other in parked if other not in (info, *lost))])
        if removed_since(parked_at, info, site) or overwritten_since(parked_at, info, site, intact):
            lost.append(info)
    return lost


def _is_unfinished(info: Path, interpreter: Interpreter, since: float | None) -> bool:
    if info.suffix != ".dist-info" or info.is_symlink():
        return False
    distribution = read_distribution(info)
    if distribution and distribution.is_stand_in:
        return False
    if not lacks_receipt(info):
        # An uninstall may have begun.
        return (
            since is not None and installer_of(info) in PIP_AND_UV and removed_since(since, info, info.parent)
        )
    if since is not None and is_newer(info, since):
        return True
    # Other tools install without receipts: the system's keep no RECORD, and PyPA's installer names none.
    if interpreter.is_virtual:
        return distribution is None or not (info / "RECORD").exists() or lacks_files(info)
    return in_stack(_project_of(info)) and lacks_files(info)


def _remove_ownerless_folders(
    site: Path, broken: Sequence[Path], whole: Sequence[Path], since: float | None
) -> None:
    """What no RECORD lists: the start of a wheel whose metadata comes last, and pip's ``~`` stashes."""
    if not broken and since is None:
        return
    owned = {
        _folder_of(name) for info in _real(whole) for name in (_project_of(info), *top_level(info, site))
    }
    lost = {_folder_of(_project_of(info)) for info in broken}
    for path in list(site.iterdir()):
        name = _folder_of(path.name)
        is_debris = path.name.startswith("~") or (name in ("torch", *CHOSEN) and name not in owned)
        is_recent = is_debris and (name in lost or (since is not None and is_newer(path, since)))
        if is_recent and path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)


def _real(infos: Iterable[Path]) -> list[Path]:
    return [each.info for each in map(read_distribution, infos) if each and not each.is_stand_in]


def _project_of(info: Path) -> str:
    return canonicalize_name(info.stem.partition("-")[0])


def _folder_of(project: str) -> str:
    """All flavours of a project write the folder that the first is named after."""
    name = canonicalize_name(project)
    row = CHOSEN.get(name)
    return row.flavours[0] if row and name in row.flavours else name
