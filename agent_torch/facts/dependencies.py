"""What torch's builds depend on, and what those packages need in turn."""

from __future__ import annotations

import functools
import re
from typing import Mapping, NamedTuple, Sequence

from packaging.version import Version

from agent_torch.facts import DATA, meets, read_facts
from agent_torch.facts.releases import FIRST, nearest_release
from agent_torch.facts.stack import TRITONS, library_kind
from agent_torch.model.choice import Build, Source
from agent_torch.model.versions import Backend, distance, release_of, series
from agent_torch.model.wheel import Origin, Wheel, wheel_at
from agent_torch.model.worker import Worker


class RequiresDist(NamedTuple):
    """All the Requires-Dist lines of one wheel, unparsed. ``read_dependencies`` makes each a ``Dependency``.

    inferred: whether they were put together from neighbouring builds, and not read from that wheel.
    """

    lines: Sequence[str]
    inferred: bool = False


def build_requires(build: Build, worker: Worker) -> RequiresDist | None:
    """Tell what a build needs; None if the facts do not know it."""
    version, backend = build.version, build.backend
    if backend is None:
        return None
    on_pypi = _requires_by_version("torch").get(version)
    names = {line: re.split(r"[^\w.-]", line)[0] for line in on_pypi or ()}
    tritons = [line for line in names if names[line] in TRITONS]
    for_cuda = [*tritons, *(line for line in names if library_kind(names[line]) == "cuda")]
    shared = [line for line in names if line not in for_cuda]
    if not _takes_packages(version, backend, worker):
        return RequiresDist(shared)
    if on_pypi is None or build.flavour:
        return None
    if backend.kind == "cuda":
        shared += tritons
        if worker.arch != "x86_64" and series(version) < FIRST.libraries_on_arm:
            return RequiresDist(shared, inferred=True)
    if build.source is not Source.PYPI and series(version) < FIRST.libraries_on_the_index:
        return RequiresDist(shared)
    if backend == nearest_release(version).pypi_backend():
        return RequiresDist(on_pypi)
    known = read_facts("runtime_builds")
    for row in known["builds"]:
        if f"{version}+{backend}" in row["builds"]:
            libraries = known["libraries"].get(row.get("libraries"), ())
            return RequiresDist([*shared, *libraries, *row["needs"]], row.get("inferred", False))
    return None


def package_requires(name: str, version: Version) -> RequiresDist:
    """Tell what a package needs; inferred from the nearest known version where the facts lack this one."""
    listed = read_facts("runtime_builds")["tritons"].get(f"{name}=={version}")
    if listed is not None:
        return RequiresDist(listed)
    # The other tritons are built from the same source.
    known = _requires_by_version("triton" if name in TRITONS else name)
    if version in known:
        return RequiresDist(known[version])
    nearest = min(known, key=lambda other: distance(other, release_of(version)), default=None)
    return RequiresDist(known[nearest] if nearest else (), inferred=True)


@functools.lru_cache(maxsize=1024)
def known_versions(name: str, worker: Worker) -> Sequence[Version]:
    """List the known versions of a package that the worker's Python can have, newest first."""
    rows = read_facts("runtime_packages")["packages"]
    versions = sorted(_requires_by_version(name), reverse=True)
    return [
        version for version in versions if meets(rows[f"{name}=={version}"], python=worker.python_version)
    ]


def known_wheels(name: str, version: Version) -> list[Wheel]:
    """List PyPI's files, by name and hash alone."""
    rows = _wheel_rows().get(name.replace("-", "_"), ())
    wheels = (wheel_at(filename, sha256=digest, origin=Origin.TABLE) for filename, digest in rows)
    return [wheel for wheel in wheels if wheel and wheel.version == version]


def is_copied_from_pypi(name: str) -> bool:
    """Whether PyTorch's index is known to hold a copy of this project of PyPI's."""
    return name in read_facts("releases")["copied_from_pypi"]


def has_pure_dependencies(name: str) -> bool:
    """Whether all that a package depends on outside the stack has wheels for any Python."""
    return name in read_facts("releases")["with_pure_dependencies"]


def _takes_packages(version: Version, backend: Backend, worker: Worker) -> bool:
    """Whether a build needs more than every build does. ROCm and the index's tritons are chosen apart."""
    if backend.kind != "cuda":
        return backend.kind == "xpu"
    first = FIRST.libraries_on_pypi if worker.arch == "x86_64" else FIRST.triton_on_arm
    return worker.os == "linux" and series(version) >= first


@functools.lru_cache(maxsize=256)
def _requires_by_version(name: str) -> Mapping[Version, Sequence[str]]:
    rows = read_facts("runtime_packages")["packages"]
    pins = (pin for pin in rows if pin.startswith(f"{name}=="))
    return {Version(pin.partition("==")[2]): rows[pin]["needs"] for pin in pins}


@functools.lru_cache(maxsize=1)
def _wheel_rows() -> Mapping[str, Sequence[Sequence[str]]]:
    rows: dict[str, list[Sequence[str]]] = {}
    for line in (DATA / "facts" / "runtime_wheels.txt").read_text(encoding="ascii").splitlines():
        rows.setdefault(line.partition("-")[0].lower(), []).append(line.split())
    return rows
