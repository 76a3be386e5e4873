"""Whether a wheel's tags fit a worker, and if not, why.

packaging lists the tags of the running machine, but has no glibc ladder for another one, and a list
could not say which part of a tag was wrong.
"""

from __future__ import annotations

import re
from typing import Iterable, Sequence

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.tags import Tag

from agent_torch.model.choice import Cause, Unfit
from agent_torch.model.findings import enumerated
from agent_torch.model.versions import dotted, numbers
from agent_torch.model.wheel import Origin, Wheel
from agent_torch.model.worker import Worker

_VERSIONED = re.compile(r"(manylinux|musllinux|macosx)_(\d+)_(\d+)_(.+)")
_INTERPRETER = re.compile(r"(cp|py)(\d)(\d{0,3})")
_LEGACY_GLIBC = {"manylinux1": (2, 5), "manylinux2010": (2, 12), "manylinux2014": (2, 17)}
_WINDOWS = {"x86_64": "win_amd64", "aarch64": "win_arm64"}
_MACOS = {"x86_64": ("x86_64", "intel", "universal2"), "aarch64": ("arm64", "universal2")}


def best_fitting(wheels: Sequence[Wheel], worker: Worker) -> Wheel:
    """The wheel that pip would prefer; of equals, the first. Raises Unfit if none fits."""
    require_fit([tag for wheel in wheels for tag in wheel.tags], worker)

    def preference(wheel: Wheel) -> tuple[object, ...]:
        closeness = max(_closeness(tag, worker) for tag in wheel.tags if _fits(tag, worker))
        return wheel.origin is Origin.FIND_LINKS, wheel.backend is not None, closeness, wheel.build

    candidates = fitting(wheels, worker)
    if not candidates:
        needed = next(wheel.requires_python for wheel in wheels if not _allows_python(wheel, worker))
        raise Unfit(Cause.PYTHON, f"it needs Python {needed}, and this worker has {worker.python}")
    return max(candidates, key=preference)


def best_or_none(wheels: Sequence[Wheel], worker: Worker) -> Wheel | None:
    return best_fitting(wheels, worker) if any(fits(wheel, worker) for wheel in wheels) else None


def fitting(wheels: Iterable[Wheel], worker: Worker) -> list[Wheel]:
    return [wheel for wheel in wheels if fits(wheel, worker)]


def fits(wheel: Wheel, worker: Worker) -> bool:
    return any(_fits(tag, worker) for tag in wheel.tags) and _allows_python(wheel, worker)


def require_fit(tags: Iterable[Tag], worker: Worker) -> None:
    here = {tag: oldest for tag in tags if (oldest := _system_needed(tag.platform, worker)) is not None}
    if not here:
        system = "linux without glibc" if worker.os == "linux" and not worker.glibc else worker.os
        raise Unfit(Cause.PLATFORM, f"no wheel for {system} {worker.arch}")
    systems = [oldest for tag, oldest in here.items() if _python_fits(tag, worker)]
    if not systems:
        raise Unfit(Cause.PYTHON, f"no wheel for Python {worker.python_name}{_pythons_served(here)}")
    require_system(min(systems), worker)


def require_system(needed: tuple[int, ...], worker: Worker, subject: str = "it") -> None:
    """Raise Unfit if the worker's glibc or macOS is older than needed."""
    if needed > _system(worker):
        cause, name = (Cause.MACOS, "macOS") if worker.os == "macos" else (Cause.GLIBC, "glibc")
        has = worker.macos or worker.glibc or "none"
        raise Unfit(cause, f"{subject} needs {name} {dotted(needed)}, and this worker has {has}")


def _fits(tag: Tag, worker: Worker) -> bool:
    if not _python_fits(tag, worker):
        return False
    needed = _system_needed(tag.platform, worker)
    return needed is not None and needed <= _system(worker)


def _allows_python(wheel: Wheel, worker: Worker) -> bool:
    try:
        return not wheel.requires_python or worker.python_version in SpecifierSet(wheel.requires_python)
    except InvalidSpecifier:
        return True  # So says pip.


def _closeness(tag: Tag, worker: Worker) -> tuple[object, ...]:
    return tag.platform != "any", tag.abi.startswith("cp"), _system_needed(tag.platform, worker)


def _system(worker: Worker) -> tuple[int, ...]:
    version = worker.macos or worker.glibc
    return (*numbers(version), 0) if version else ()


def _system_needed(platform: str, worker: Worker) -> tuple[int, ...] | None:
    """The glibc or macOS that a platform tag asks of this kind of worker; None if it is for another kind."""
    if platform == "any":
        return ()
    if worker.os == "windows":
        return () if platform == _WINDOWS.get(worker.arch) else None
    if match := _VERSIONED.fullmatch(platform):
        family, major, minor, arch = match.groups()
        if not _is_its_platform(family, arch, worker):
            return None
        return () if family == "musllinux" else (int(major), int(minor))
    family, _, arch = platform.partition("_")
    if worker.os != "linux" or arch != worker.arch:
        return None
    if family == "linux":
        return ()
    return _LEGACY_GLIBC.get(family) if worker.glibc else None


def _is_its_platform(family: str, arch: str, worker: Worker) -> bool:
    if worker.os == "macos":
        return family == "macosx" and arch in _MACOS.get(worker.arch, ())
    return arch == worker.arch and family == ("manylinux" if worker.glibc else "musllinux")


def _python_fits(tag: Tag, worker: Worker) -> bool:
    match = _INTERPRETER.fullmatch(tag.interpreter)
    major, minor = worker.python_release
    if not match or int(match[2]) != major:
        return False
    built_for = int(match[3] or 0)
    if match[1] == "py":
        return tag.abi == "none" and built_for <= minor
    # torch tags its macOS wheels cp313-none, though they need the GIL.
    if tag.abi.endswith("t") != worker.free_threaded:
        return False
    return built_for <= minor if tag.abi in ("abi3", "abi3t") else built_for == minor


def _pythons_served(tags: Iterable[Tag]) -> str:
    matches = (_INTERPRETER.fullmatch(tag.interpreter) for tag in tags)
    served = sorted({(int(match[2]), int(match[3])) for match in matches if match and match[3]})
    return f", only for {enumerated(map(dotted, served))}" if served else ""
