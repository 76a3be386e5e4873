"""What an environment may keep, and what it must lose and gain to hold a lock. No I/O."""

from __future__ import annotations

from typing import Collection, Iterable, Sequence
from urllib.parse import unquote

import attrs
from packaging.version import Version

from agent_torch.environment.site import Environment, Packages
from agent_torch.facts.stack import CHOSEN, EXTENSIONS, FAMILY, PROJECTS, in_stack, is_torchs_library
from agent_torch.lock.result import Lock, Package, is_built_for_torch
from agent_torch.model.line import Line
from agent_torch.model.requires import Dependency, declared, installed_dependencies
from agent_torch.model.settings import Settings
from agent_torch.model.versions import has_usual_suffix
from agent_torch.model.wheel import Installed
from agent_torch.model.worker import Worker

# What the agent puts into every venv.
_SEEDS = ("pip", "setuptools", "wheel", "cython")


@attrs.frozen
class Changes:
    """The difference between a lock and an environment.

    builds: the source builds that follow the wheels. Only that torch tells whether an installed one will do.
    remove: the environment's own packages that go and are not replaced.
    """

    install: Sequence[Package] = ()
    builds: Sequence[Package] = ()
    remove: frozenset[str] = frozenset()


def diff(lock: Lock, installed: Packages) -> Changes:
    """Compare a lock with what is installed."""
    own = own_packages(installed)
    wheels = [package for package in lock.packages if not package.is_late]
    clashing = _clashing_flavours(lock, own)
    sound = {name: package for name, package in installed.items() if name not in clashing}
    install = [package for package in wheels if not _is_installed(package, sound)]
    # An earlier task's package may hide the image's.
    hiding = {package.name for package in wheels if package.kept and package.kept.inherited}.intersection(own)

    leaving, coming = clashing, {package.name: package.version for package in install}
    if "torch" in installed and "torch" in (*coming, *hiding):
        leaving |= _belongings_of_torch(installed, lock.plan.worker)
    elif version := coming.get("torch"):
        leaving |= set(FAMILY) - _companions_of(version, own)
    leaving -= {package.name for package in lock.packages}
    return Changes(install, lock.builds, frozenset(leaving.intersection(own) | hiding))


def own_packages(installed: Packages) -> Packages:
    """Leave out the packages that the environment inherits."""
    return {name: package for name, package in installed.items() if not package.inherited}


def namesakes(lock: Lock, installed: Packages) -> set[str]:
    """Name the locked projects that we have installed before, from another file than the lock's."""
    ours = {name for name, package in own_packages(installed).items() if package.receipt}
    return ours & {package.name for package in lock.packages if not _is_installed(package, installed)}


def _is_installed(package: Package, installed: Packages) -> bool:
    """Whether the environment has this very package. A folder never counts, as it may have changed."""
    present, wheel = installed.get(package.name), package.wheel
    if package.kept:
        return True
    if present is None:
        return False
    if present.receipt and package.source:
        return present.receipt.source == package.source
    if wheel is None or package.line.hashes:
        return False
    if present.url:
        is_by_url = bool(package.origin) and not wheel.is_local
        return is_by_url and present.is_from(wheel)
    # Another installer has brought it by name. Only the stack is too large to fetch again for a doubt.
    if not in_stack(package.name):
        return False
    return present.is_from(wheel) if package.origin else present.version == package.version


def _companions_of(torch: Version, packages: Packages) -> set[str]:
    """Name the companions that were built for this torch."""
    return {name for name in set(FAMILY[1:]).intersection(packages) if _goes_with(packages[name], torch)}


def _goes_with(companion: Installed, torch: Version) -> bool:
    if companion.version.local != torch.local and not CHOSEN[companion.name].device_free:
        return False
    dependency = declared("torch", companion.requires)
    return dependency is None or dependency.admits_release(torch)


def _belongings_of_torch(installed: Packages, worker: Worker) -> set[str]:
    """Name what was built for the old torch, and the libraries that only it needs.

    Two CUDA majors would overwrite each other's files.
    """

    def needed_by(names: Iterable[str], packages: Packages) -> set[str]:
        return {needed.name for needed in installed_dependencies(map(Dependency, names), packages, worker)}

    libraries = set(filter(is_torchs_library, needed_by(["torch"], installed)))
    others = {name: package for name, package in installed.items() if name != "torch"}
    orphans = libraries - needed_by(others.keys() - libraries, others)
    return orphans | {name for name, package in installed.items() if _is_linked(package)}


def _clashing_flavours(lock: Lock, own: Collection[str]) -> set[str]:
    """Name the installed projects that write the same folder as a locked one. They go together."""
    locked = {package.name for package in lock.packages}
    clashing: set[str] = set()
    for row in PROJECTS:
        present, wanted = set(own).intersection(row.flavours), locked.intersection(row.flavours)
        if wanted and present - wanted:
            clashing |= present
    return clashing


def _is_linked(package: Installed) -> bool:
    """Whether it was built for one torch."""
    if is_built_for_torch(package):
        return True
    row = CHOSEN.get(package.name)
    if row is None or package.name in row.flavours:
        return False
    return row.required or row.name in EXTENSIONS or package.version.local is not None


def given_packages(environment: Environment, own: Collection[str], *, is_reused: bool) -> Packages:
    """Find the packages that are there on purpose. An earlier task's may be a namesake of the list's."""
    installed = environment.installed
    if not is_reused:
        return installed
    seeds = {name for name, package in installed.items() if not package.receipt}.intersection(_SEEDS)
    given = seeds.union(own).intersection(installed)
    return {**environment.inherited, **{name: installed[name] for name in sorted(given)}}


def keepable(
    environment: Environment, given: Packages, lines: Sequence[Line], settings: Settings
) -> Packages:
    """Find the torch that the choice should keep if it meets the lines and runs here, with its companions."""
    # Outside a virtual environment, all that is installed is the image's.
    if not environment.interpreter.is_virtual:
        return environment.installed
    own = own_packages(environment.installed)
    if "torch" not in own:
        return environment.inherited
    torch, asked = own["torch"], [line for line in lines if line.name == "torch"]
    if "torch" in own_packages(given):
        may_stay = not _names_another(torch, asked, settings)
    else:
        # No index has such a build.
        is_rare = torch.version.is_prerelease or not has_usual_suffix(torch.version)
        may_stay = is_rare and any(torch.version.public in unquote(line.code) for line in asked)
    if not may_stay:
        return environment.inherited
    return {name: own[name] for name in sorted({"torch", *_companions_of(torch.version, own)})}


def _names_another(torch: Installed, asked: Sequence[Line], settings: Settings) -> bool:
    """Whether the list or the settings ask for another build than this one, or for one very file."""
    if settings.backend and settings.backend != torch.backend:
        return True
    if any(line.hashes or line.url for line in asked):
        return True
    pins = [line.pin for line in asked if line.pin]
    return any(pin != torch.version if pin.local else pin not in torch.stands_for for pin in pins)
