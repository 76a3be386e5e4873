"""What may stay of an environment's packages, and what must go before the installer runs. No I/O.

Installers cannot be left to it: they keep a wrong build, or download the right one again.
"""

from __future__ import annotations

from typing import Collection, Mapping, Sequence
from urllib.parse import unquote

from agent_torch.inputs.line import Line
from agent_torch.install.needs import Need, needs_from
from agent_torch.model.backend import CPU, backend_named
from agent_torch.model.credentials import without_user_info
from agent_torch.model.names import COMPANIONS, FOLLOWERS, LIBTPU, TRITONS, runtime_kind
from agent_torch.model.plan import Choice, Pick
from agent_torch.model.wheel import Installed, Wheel, wheel_at
from agent_torch.model.worker import Worker

Packages = Mapping[str, Installed]

_LINKED_TO_TORCH = (*COMPANIONS, "torch-xla", "torch-xla-cuda-plugin", "torch-tpu")


def irreplaceable(installed: Packages, inherited: Packages, lines: Sequence[Line]) -> Packages:
    """The packages that the choice should keep if it can: an image's, or a torch that no index has."""
    torch = installed.get("torch")
    if torch is None or torch.inherited:
        return inherited
    version = torch.version
    if not version.is_prerelease and version.local in (None, str(backend_named(version.local or ""))):
        return inherited
    is_named = any(version.public in unquote(line.code) for line in lines if line.name == "torch")
    # A nightly, or a wheel from a URL, that the lines do not ask for is what an earlier task left.
    return installed if is_named or not (version.is_devrelease or torch.url) else inherited


def is_pick(package: Installed, pick: Pick) -> bool:
    """Whether this is the very build that was chosen."""
    if pick.source == "wheel" and pick.wheel:
        return _is_wheel(package, pick.wheel)
    if pick.source == "pypi" and package.url:
        return False
    return pick.version in (None, package.version)


def _is_wheel(package: Installed, wheel: Wheel) -> bool:
    if package.url is None:
        # Without a suffix, the version does not tell a GPU build from PyPI's.
        told = wheel.version.local or wheel.backend in (None, CPU) or package.backend == wheel.backend
        denied = package.backend and wheel.backend and package.backend != wheel.backend
        return package.version == wheel.version and bool(told) and not denied
    if is_same_url(package.url, wheel.url):
        return True
    # Another mirror, or the wheel cache: a back end's folder holds the same files everywhere.
    source = wheel_at(package.url)
    is_twin = source is not None and (source.folder, source.filename) == (wheel.folder, wheel.filename)
    return is_twin and backend_named(wheel.folder) is not None


def is_same_url(one: str, other: str) -> bool:
    return _identity(one) == _identity(other)


def _identity(url: str) -> str:
    """A file in a folder that is named by its hash is the same wherever that folder is."""
    return unquote(without_user_info(url).partition("#")[0].partition("?")[0]).rpartition("/sha256-")[2]


def outdated(choice: Choice, right: Collection[str], installed: Packages, worker: Worker) -> set[str]:
    """The environment's own packages that must go. ``right`` names the picks that are there already."""
    own = {name: package for name, package in installed.items() if not package.inherited}
    picked = {pick.name for pick in choice.picks}
    names = picked.difference(right)
    if "torch" in installed and "torch" not in right:
        built_for_it = [name for name in FOLLOWERS if name in own and own[name].version.local]
        names |= {*_LINKED_TO_TORCH, *built_for_it}.difference(right)
        if installed["torch"].backend != choice.backend:
            names |= _orphaned_runtime(installed, worker)
    for flavours in (TRITONS, LIBTPU):
        present = set(own).intersection(flavours)
        wanted = picked.intersection(flavours) or _implied_flavours(choice, flavours)
        # They all write one folder, so removing one breaks the others.
        if present - wanted or (len(present) > 1 and picked.intersection(flavours)):
            names |= present
    return names.intersection(own)


def _implied_flavours(choice: Choice, flavours: Sequence[str]) -> set[str]:
    """Where none was chosen: the one that a pick brings from PyPI, and else whatever is there."""
    if flavours is TRITONS and choice.torch.source in ("wheel", "pypi"):
        return {"triton"}
    return {"libtpu"} if flavours is LIBTPU and choice.pick("torch-tpu") else set(flavours)


def _orphaned_runtime(installed: Packages, worker: Worker) -> set[str]:
    """The libraries that only the old torch needs. Those of two CUDA majors overwrite each other's files."""
    of_torch = {need.name for need in needs_from([Need("", "torch")], installed, worker)}
    runtime = {name for name in of_torch if runtime_kind(name) or name in TRITONS}
    others = {name: package for name, package in installed.items() if name != "torch"}
    users = [Need("", name) for name in others if name not in runtime]
    return runtime - {need.name for need in needs_from(users, others, worker)}
