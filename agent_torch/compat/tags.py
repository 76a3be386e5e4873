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

_INTERPRETER = re.compile(r"(cp|py)(\d)(\d{0,3})")
# Each system's platform tags. The groups are the oldest glibc or macOS that a wheel takes.
_PLATFORMS = {
    "linux": r"(?:linux|manylinux_(\d+)_(\d+))",
    "linux without glibc": r"(?:linux|musllinux_\d+_\d+)",
    "macos": r"macosx_(\d+)_(\d+)",
    "windows": "win",
}
_ARCHITECTURES = {
    ("macos", "x86_64"): "x86_64|intel|universal2",
    ("macos", "aarch64"): "arm64|universal2",
    ("windows", "x86_64"): "amd64",
    ("windows", "aarch64"): "arm64",
}
# PEP 600
_ALIASES = {
    "manylinux1": "manylinux_2_5",
    "manylinux2010": "manylinux_2_12",
    "manylinux2014": "manylinux_2_17",
}


def best_fitting(wheels: Sequence[Wheel], worker: Worker) -> Wheel:
    """As ``best_or_none``, but raises Unfit if none fits."""
    if best := best_or_none(wheels, worker):
        return best
    require_fit([tag for wheel in wheels for tag in wheel.tags], worker)
    needed = next(wheel.requires_python for wheel in wheels if not _allows_python(wheel, worker))
    raise Unfit(Cause.PYTHON, f"it needs Python {needed}, and this worker has {worker.python}")


def best_or_none(wheels: Iterable[Wheel], worker: Worker) -> Wheel | None:
    """Choose the wheel that pip would prefer; of equals, the first."""

    def preference(wheel: Wheel) -> tuple[object, ...]:
        closeness = max(_closeness(tag, worker) for tag in wheel.tags if _fits(tag, worker))
        return wheel.origin is Origin.FIND_LINKS, wheel.backend is not None, closeness, wheel.build

    return max(fitting(wheels, worker), key=preference, default=None)


def fitting(wheels: Iterable[Wheel], worker: Worker) -> list[Wheel]:
    return [wheel for wheel in wheels if fits(wheel, worker)]


def fits(wheel: Wheel, worker: Worker) -> bool:
    return any(_fits(tag, worker) for tag in wheel.tags) and _allows_python(wheel, worker)


def require_fit(tags: Iterable[Tag], worker: Worker) -> None:
    """Raise Unfit, with the part that is wrong, unless one of the tags fits."""
    here = {tag: oldest for tag in tags if (oldest := _system_needed(tag.platform, worker)) is not None}
    if not here:
        raise Unfit(Cause.PLATFORM, f"no wheel for {_system_name(worker)} {worker.arch}")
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


def _system_name(worker: Worker) -> str:
    return "linux without glibc" if worker.os == "linux" and not worker.glibc else worker.os


def _system_needed(platform: str, worker: Worker) -> tuple[int, ...] | None:
    """Tell which glibc or macOS a platform tag asks of the worker; None if it is for another platform."""
    if platform == "any":
        return ()
    family, _, rest = platform.partition("_")
    architectures = _ARCHITECTURES.get((worker.os, worker.arch), worker.arch)
    pattern = f"{_PLATFORMS[_system_name(worker)]}_(?:{architectures})"
    match = re.fullmatch(pattern, f"{_ALIASES.get(family, family)}_{rest}")
    return tuple(int(number) for number in match.groups() if number) if match else None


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
