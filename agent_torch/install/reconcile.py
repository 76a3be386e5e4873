"""What may stay of an environment's packages, and what must go. No I/O but a look at the user's paths.

Installers cannot be left to it: they keep a wrong build, or download the right one again.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Collection, Sequence
from urllib.parse import unquote

from agent_torch.environment.site import Environment, Packages
from agent_torch.facts.stack import CHOSEN, EXTENSIONS, FAMILY, PROJECTS, TRITONS, is_torchs_library
from agent_torch.inputs.locations import path_at
from agent_torch.model.choice import Pick, Source
from agent_torch.model.credentials import without_user_info
from agent_torch.model.line import Line
from agent_torch.model.requires import Need, declared, installed_needs
from agent_torch.model.versions import CPU, backend_named, has_usual_suffix
from agent_torch.model.wheel import Installed, Wheel, wheel_at
from agent_torch.model.worker import Worker
from agent_torch.plan import Plan


def irreplaceable(environment: Environment, lines: Sequence[Line]) -> Packages:
    """The packages that the choice should keep if it can: an image's, or a torch that no index has."""
    installed, torch = environment.installed, environment.installed.get("torch")
    # Outside a virtual environment, all that is installed is the image's.
    if not environment.interpreter.is_virtual:
        return installed
    if torch is None or torch.inherited:
        return environment.inherited
    if has_usual_suffix(torch.version) and not torch.version.is_prerelease:
        return environment.inherited
    is_named = any(torch.version.public in unquote(line.code) for line in lines if line.name == "torch")
    # A nightly, or a wheel from a URL, that the lines do not ask for is what an earlier task left.
    is_leftover = torch.version.is_devrelease or torch.url is not None
    return installed if is_named or not is_leftover else environment.inherited


def paired(installed: Packages) -> Packages:
    """The installed torch, and the companions that were built for it."""
    torch = installed.get("torch")
    if torch is None:
        return {}
    return {name: each for name, each in installed.items() if each is torch or _goes_with(each, torch)}


def _goes_with(package: Installed, torch: Installed) -> bool:
    if package.inherited or torch.inherited:
        return package.inherited and torch.inherited
    if package.name not in FAMILY:
        return False
    need = declared("torch", package.requires)
    is_same_build = package.version.local == torch.version.local or CHOSEN[package.name].device_free
    return is_same_build and (need is None or need.admits_release(torch.version))


def is_pick(package: Installed, pick: Pick) -> bool:
    """Whether this is the very build that was chosen."""
    if pick.source is Source.WHEEL and pick.wheel:
        return _is_wheel(package, pick.wheel)
    if pick.source is Source.PYPI and package.url:
        return False
    return pick.version in (None, package.version)


def is_from(package: Installed, line: Line) -> bool:
    """Whether the package came from the user's own source. An installer tells one commit from another."""
    url = line.url or ""
    if path := path_at(url):
        url = Path(os.path.abspath(path)).as_uri()
    is_wheel = ".whl" in url or ".whl" in (package.url or "")
    return package.url is not None and (is_same_url(package.url, url) or not is_wheel)


def is_same_url(one: str, other: str) -> bool:
    return _identity(one) == _identity(other)


def outdated(picks: Sequence[Pick], right: Collection[str], installed: Packages, plan: Plan) -> set[str]:
    """The environment's own packages that must go. ``right`` names the picks that are there already."""
    own = {name: package for name, package in installed.items() if not package.inherited}
    picked = {pick.name for pick in picks}
    names = picked.difference(right)
    if "torch" in installed and "torch" in names:
        names |= {name for name, package in own.items() if _is_linked(package)}.difference(right)
        if plan.choice and installed["torch"].backend != plan.choice.backend:
            names |= _orphaned_libraries(installed, plan.worker)
    elif "torch" in names and (version := picks[0].version):
        # What a torch that is gone has left.
        torch = Installed(name="torch", version=version)
        strays = {name for name, each in own.items() if name in FAMILY and not _goes_with(each, torch)}
        names |= strays.difference(right)
    for row in PROJECTS:
        present = set(own).intersection(row.flavours)
        wanted = picked.intersection(row.flavours) or _implied_flavours(picks, row.flavours)
        # They all write one folder, so removing one breaks the others.
        if present - wanted or (len(present) > 1 and picked.intersection(row.flavours)):
            names |= present
    return names.intersection(own)


def _is_wheel(package: Installed, wheel: Wheel) -> bool:
    if package.url is None:
        if package.backend and wheel.backend:
            return (package.version, package.backend) == (wheel.version, wheel.backend)
        # Without a suffix, the version does not tell a GPU build from PyPI's.
        return package.version == wheel.version and bool(wheel.version.local or wheel.backend in (None, CPU))
    if is_same_url(package.url, wheel.url):
        return True
    # Another mirror, or the wheel cache: a back end's folder holds the same files everywhere.
    source = wheel_at(package.url)
    is_twin = source is not None and (source.folder, source.filename) == (wheel.folder, wheel.filename)
    return is_twin and backend_named(wheel.folder) is not None


def _identity(url: str) -> str:
    """What tells one source from another. A file in a folder named by its hash is the same anywhere."""
    return unquote(without_user_info(url).partition("#")[0].partition("?")[0]).rpartition("/sha256-")[2]


def _is_linked(package: Installed) -> bool:
    """Whether it was built for one torch, and is of no use beside another."""
    row = CHOSEN.get(package.name)
    if row is None or package.name in row.flavours:
        return False
    return row.required or row.name in EXTENSIONS or package.version.local is not None


def _implied_flavours(picks: Sequence[Pick], flavours: Sequence[str]) -> set[str]:
    """Where none was chosen: the one that a pick brings from PyPI, and else whatever is there."""
    bringer = "torch" if flavours is TRITONS else "torch-tpu"
    is_brought = any(pick.name == bringer and pick.source.is_published for pick in picks)
    return set(flavours[:1] if is_brought else flavours)


def _orphaned_libraries(installed: Packages, worker: Worker) -> set[str]:
    """The libraries that only the old torch needs. Those of two CUDA majors overwrite each other's files."""
    of_torch = {need.name for need in installed_needs([Need("torch")], installed, worker)}
    libraries = set(filter(is_torchs_library, of_torch))
    others = {name: package for name, package in installed.items() if name != "torch"}
    users = [Need(name) for name in others if name not in libraries]
    return libraries - {need.name for need in installed_needs(users, others, worker)}
