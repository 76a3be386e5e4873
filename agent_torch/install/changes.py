"""What an environment must lose and gain to hold a lock. No I/O."""

from __future__ import annotations

from typing import Collection, Sequence

import attrs

from agent_torch.environment.site import Packages
from agent_torch.facts.stack import CHOSEN, EXTENSIONS, FAMILY, PROJECTS, in_stack, is_torchs_library
from agent_torch.lock.result import Lock, Package
from agent_torch.model.requires import Dependency, declared, installed_dependencies
from agent_torch.model.wheel import Installed
from agent_torch.model.worker import Worker


@attrs.frozen
class Changes:
    """``remove`` names the environment's own packages that go and are not replaced.

    builds: those that are built after the others. Only that torch tells whether an installed one will do.
    """

    install: Sequence[Package] = ()
    builds: Sequence[Package] = ()
    remove: frozenset[str] = frozenset()


def diff(lock: Lock, installed: Packages) -> Changes:
    own = {name: package for name, package in installed.items() if not package.inherited}
    wheels = [package for package in lock.packages if not package.is_late]
    clashing = _clashing_flavours(lock, own)
    install = [
        package
        for package in wheels
        if not package.kept and (package.name in clashing or not is_installed(package, installed))
    ]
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
    if wheel is None or package.line.hashes or (wheel.is_local and present.url):
        return False
    if package.origin:
        return present.is_from(wheel) and bool(present.url or in_stack(package.name))
    # Another installer has brought it by name. The stack is too large to fetch again for a doubt.
    return in_stack(package.name) and present.url is None and present.version == package.version


def namesakes(lock: Lock, installed: Packages) -> set[str]:
    """Name the locked projects that we have installed before, from another file than the lock's."""
    receipts = {name: package.receipt for name, package in installed.items() if not package.inherited}
    return {
        package.name
        for package in lock.packages
        if not package.kept and receipts.get(package.name) and not is_installed(package, installed)
    }


def goes_with(package: Installed, torch: Installed) -> bool:
    """Whether a companion was built for this torch."""
    if package.inherited or torch.inherited:
        return package.inherited and torch.inherited
    if package.name not in FAMILY:
        return False
    dependency = declared("torch", package.requires)
    is_same_build = package.version.local == torch.version.local or CHOSEN[package.name].device_free
    return is_same_build and (dependency is None or dependency.admits_release(torch.version))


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
    if package.receipt and package.receipt.built_for:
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
