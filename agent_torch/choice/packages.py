"""The facts on what torch's builds depend on, and on those packages in turn."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Mapping, Sequence

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.choice.builds import flavour_of
from agent_torch.choice.facts import base, distance, facts, nearest_release, series
from agent_torch.compat.tags import fits
from agent_torch.model.backend import Backend, dotted
from agent_torch.model.plan import Pick
from agent_torch.model.wheel import Wheel, wheel_at
from agent_torch.model.worker import Worker

_WHEELS = Path(__file__).parent.parent / "data" / "facts" / "runtime_wheels.txt"
# Before these, the wheels carried their libraries inside.
_FIRST_WITH_LIBRARIES_ON_PYPI = (1, 13)
_FIRST_WITH_LIBRARIES_ON_THE_INDEX = (2, 2)
_FIRST_WITH_LIBRARIES_ON_ARM = (2, 9)
_FIRST_ROCM_IN_PACKAGES = (7, 14)
_FIRST_WITH_TRITON_ON_ARM = (2, 7)


@attrs.frozen
class Requires:
    """Requires-Dist lines."""

    lines: Sequence[str]
    inferred: bool = False


def build_requires(torch: Pick, backend: Backend | None, worker: Worker) -> Requires | None:
    """What the facts say that a build needs; None if they do not know it."""
    if torch.version is None or backend is None:
        return None
    version = Version(torch.version.public)
    on_pypi = _releases("torch").get(version)
    shared = [line for line in on_pypi or () if not line.startswith(("nvidia-", "cuda-", "triton"))]
    if not _takes_packages(version, backend, worker):
        return Requires(shared)
    if on_pypi is None or (torch.wheel and flavour_of(torch.wheel)):
        return None
    triton = [line for line in on_pypi if line.startswith("triton") and backend.kind == "cuda"]
    if backend.kind == "cuda" and worker.arch != "x86_64" and series(version) < _FIRST_WITH_LIBRARIES_ON_ARM:
        return Requires([*shared, *triton], inferred=True)
    if torch.source != "pypi" and series(version) < _FIRST_WITH_LIBRARIES_ON_THE_INDEX:
        return Requires([*shared, *triton])
    if backend == nearest_release(version).pypi_backend():
        return Requires(on_pypi)
    known = facts("runtime_builds")
    for row in known["builds"]:
        if f"{version}+{backend}" in row["builds"]:
            libraries = known["libraries"].get(row.get("libraries"), ())
            return Requires([*shared, *triton, *libraries, *row["needs"]], row.get("inferred", False))
    return None


def package_requires(name: str, version: Version) -> Requires:
    """Inferred, from the nearest known version, where the facts lack this one."""
    listed = facts("runtime_builds")["tritons"].get(f"{name}=={version}")
    if listed is not None:
        return Requires(listed)
    # The other tritons are built from the same source.
    known = _releases("triton" if "triton" in name.split("-") else name)
    if version in known:
        return Requires(known[version])
    nearest = min(known, key=lambda other: distance(other, base(version)), default=None)
    return Requires(known[nearest] if nearest else (), inferred=True)


def known_versions(name: str, worker: Worker) -> list[Version]:
    """Those that the worker's Python can have, newest first."""
    rows = facts("runtime_packages")["packages"]
    python = dotted(worker.python_release)
    pythons = {version: rows[f"{name}=={version}"].get("python", "") for version in _releases(name)}
    # Requires-Python may name a patch release, which a worker's description need not have.
    return sorted((each for each in pythons if f"{python}.99" in SpecifierSet(pythons[each])), reverse=True)


def known_wheels(name: str, version: Version, worker: Worker) -> list[Wheel]:
    """PyPI's files that fit the worker, by name and hash alone."""
    rows = _wheel_rows().get(name.replace("-", "_"), ())
    wheels = (wheel_at(filename, sha256=digest, origin="table") for filename, digest in rows)
    return [wheel for wheel in wheels if wheel and wheel.version == version and fits(wheel, worker)]


def _takes_packages(version: Version, backend: Backend, worker: Worker) -> bool:
    """Whether a build needs more than every build does. A triton from the index is a pick already."""
    if backend.kind != "cuda":
        return backend.kind == "xpu" or backend.toolkit >= _FIRST_ROCM_IN_PACKAGES
    first = _FIRST_WITH_LIBRARIES_ON_PYPI if worker.arch == "x86_64" else _FIRST_WITH_TRITON_ON_ARM
    return worker.os == "linux" and series(version) >= first


@functools.lru_cache(maxsize=256)
def _releases(name: str) -> Mapping[Version, Sequence[str]]:
    rows = facts("runtime_packages")["packages"]
    return {
        Version(pin.partition("==")[2]): rows[pin]["needs"] for pin in rows if pin.startswith(f"{name}==")
    }


@functools.lru_cache(maxsize=1)
def _wheel_rows() -> Mapping[str, Sequence[Sequence[str]]]:
    rows: dict[str, list[Sequence[str]]] = {}
    for line in _WHEELS.read_text(encoding="ascii").splitlines():
        rows.setdefault(line.partition("-")[0].lower(), []).append(line.split())
    return rows
