"""What an environment may keep, and what it must lose and gain to hold a lock. No I/O."""

from __future__ import annotations

from typing import Collection, Sequence
from urllib.parse import unquote

import attrs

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
    own = {name: package for name, package in installed.items() if not package.inherited}
    wheels = [package for package in lock.packages if not package.is_late]
    clashing = _clashing_flavours(lock, own)
    sound = {name: package for name, package in installed.items() if name not in clashing}
    install = [package for package in wheels if not package.kept and not is_installed(package, sound)]
    # An earlier task's package may hide the image's.
    hiding = {package.name for package in wheels if package.kept and package.kept.inherited}

    leaving = clashing | _left_by_torch(install, installed, lock.plan.worker)
    if "torch" in hiding.intersection(own):
        leaving |= _belongings_of_torch(installed, lock.plan.worker)
    leaving -= {package.name for package in lock.packages}
    return Changes(install, lock.builds, frozenset((leaving | hiding).intersection(own)))


def is_installed(package: Package, installed: Packages) -> bool:
    """Whether the environment has this very package. A folder never counts, as it may have changed."""
    present = installed.get(package.name)
    if present is None:
        return False
    if present.receipt and package.source:
        return present.receipt.source == package.source
    wheel = package.wheel
    if wheel is None or package.line.hashes:
        return False
    if present.url:
        is_by_url = bool(package.origin) and not wheel.is_local
        return is_by_url and present.is_from(wheel)
    # Another installer has brought it by name. Only the stack is too large to fetch again for a doubt.
    if not in_stack(package.name):
        return False
    return present.is_from(wheel) if package.origin else present.version == package.version


def namesakes(lock: Lock, installed: Packages) -> set[str]:
    """Name the locked projects that we have installed before, from another file than the lock's."""
    ours = {name for name, package in installed.items() if package.receipt and not package.inherited}
    others = (
        package for package in lock.packages if not package.kept and not is_installed(package, installed)
    )
    return ours.intersection(package.name for package in others)


def goes_with(package: Installed, torch: Installed) -> bool:
    """Whether a companion was built for this torch."""
    if torch.inherited:
        return package.inherited
    if package.inherited or package.name not in FAMILY:
        return False
    if package.version.local != torch.version.local and not CHOSEN[package.name].device_free:
        return False
    dependency = declared("torch", package.requires)
    return dependency is None or dependency.admits_release(torch.version)


def _left_by_torch(install: Sequence[Package], installed: Packages, worker: Worker) -> set[str]:
    """Name what is of no use once torch is replaced."""
    new = next((package for package in install if package.name == "torch"), None)
    if new is None:
        return set()
    if "torch" in installed:
        return _belongings_of_torch(installed, worker)
    if new.version is None:
        return set()
    torch = Installed(name="torch", version=new.version)
    return {name for name in FAMILY[1:] if name in installed and not goes_with(installed[name], torch)}


def _belongings_of_torch(installed: Packages, worker: Worker) -> set[str]:
    linked = {name for name, package in installed.items() if _is_linked(package)}
    return linked | _orphans(installed, worker)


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


def _orphans(installed: Packages, worker: Worker) -> set[str]:
    """Name the libraries that only the old torch needs. Two CUDA majors overwrite each other's files."""
    of_torch = {
        dependency.name for dependency in installed_dependencies([Dependency("torch")], installed, worker)
    }
    libraries = set(filter(is_torchs_library, of_torch))
    others = {name: package for name, package in installed.items() if name != "torch"}
    users = [Dependency(name) for name in others if name not in libraries]
    return libraries - {dependency.name for dependency in installed_dependencies(users, others, worker)}


def given_packages(environment: Environment, own: Collection[str], *, is_reused: bool) -> Packages:
    """Find the packages that are there on purpose. An earlier task's may be a namesake of the list's."""
    installed = environment.installed
    if not is_reused:
        return installed
    seeds = {name: installed[name] for name in _SEEDS if name in installed and not installed[name].receipt}
    return {**environment.inherited, **seeds, **{name: installed[name] for name in own if name in installed}}


def keepable(
    environment: Environment, given: Packages, lines: Sequence[Line], settings: Settings
) -> Packages:
    """Find the torch that the choice should keep if it meets the lines and runs here, with its companions."""
    inherited, torch = environment.inherited, environment.installed.get("torch")
    # Outside a virtual environment, all that is installed is the image's.
    if not environment.interpreter.is_virtual:
        return environment.installed
    if torch is None or torch.inherited:
        return inherited
    asked = [line for line in lines if line.name == "torch"]
    if "torch" in given and not given["torch"].inherited:
        may_stay = not _names_another(torch, asked, settings)
    else:
        # No index has such a build.
        is_rare = torch.version.is_prerelease or not has_usual_suffix(torch.version)
        may_stay = is_rare and any(torch.version.public in unquote(line.code) for line in asked)
    if not may_stay:
        return inherited
    installed = environment.installed
    return {
        name: package for name, package in installed.items() if package is torch or goes_with(package, torch)
    }


def _names_another(torch: Installed, asked: Sequence[Line], settings: Settings) -> bool:
    """Whether the list or the settings ask for another build than this one, or for one very file."""
    if settings.backend and settings.backend != torch.backend:
        return True
    if any(line.hashes or line.url for line in asked):
        return True
    pins = [line.pin for line in asked if line.pin]
    return any(pin != torch.version if pin.local else pin not in torch.stands_for for pin in pins)
