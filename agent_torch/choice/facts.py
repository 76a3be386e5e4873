"""The compatibility facts that ship in ``data/facts``, each file with its sources."""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import Any, Mapping

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.model.backend import CPU, Backend, backend_named
from agent_torch.model.plan import Cap

_FOLDER = Path(__file__).parent.parent / "data" / "facts"


@functools.lru_cache(maxsize=None)
def facts(subject: str) -> Mapping[str, Any]:
    known: Mapping[str, Any] = json.loads((_FOLDER / f"{subject}.json").read_bytes())
    return known


def base(version: Version) -> Version:
    """The release that a nightly, a vendor's build or a re-upload stands for."""
    return Version(version.base_version)


def series(version: Version) -> tuple[int, int]:
    return version.major, version.minor


def distance(one: Version, other: Version) -> tuple[int, int, int]:
    """Smaller for releases that are more alike."""
    if one.major != other.major:
        # 1.13 is next to 2.0.
        older, newer = sorted((one, other))
        return newer.major - older.major, newer.minor - older.minor, -older.micro
    if one.minor != other.minor:
        return 0, abs(one.minor - other.minor), one.micro if one > other else -one.micro
    return 0, 0, abs(one.micro - other.micro)


@attrs.frozen(kw_only=True)
class Release:
    """A torch release.

    backends: the CUDA and ROCm builds that it is known to have.
    pypi_backends: of PyPI's Linux wheels, by architecture. Its other wheels are CPU builds.
    abis, platforms: the tags of PyPI's wheels.
    tritons: the range that a cuda, rocm or xpu build pins, where it is known.
    """

    version: Version
    backends: tuple[str, ...]
    pypi_backends: Mapping[str, str]
    abis: tuple[str, ...]
    platforms: tuple[str, ...]
    tritons: Mapping[str, str]

    def pypi_backend(self, os: str = "linux", arch: str = "x86_64") -> Backend | None:
        """None where it is not known."""
        if os == "linux" and arch in self.pypi_backends:
            return backend_named(self.pypi_backends[arch])
        return None if (os, arch) == ("linux", "x86_64") else CPU


@functools.lru_cache(maxsize=None)
def releases() -> Mapping[Version, Release]:
    return {
        Version(name): Release(
            version=Version(name),
            backends=tuple(row["backends"]),
            pypi_backends={arch: row["pypi"][arch] for arch in ("x86_64", "aarch64") if arch in row["pypi"]},
            abis=tuple(row["pypi"]["abis"]),
            platforms=tuple(row["pypi"]["platforms"]),
            tritons=row["triton"],
        )
        for name, row in facts("releases")["releases"].items()
    }


@functools.lru_cache(maxsize=256)
def nearest_release(version: Version) -> Release:
    known = releases()
    return known.get(base(version)) or known[min(known, key=lambda other: distance(other, version))]


def caps(version: Version, os: str) -> tuple[Cap, ...]:
    found: dict[str, Cap] = {}
    for row in facts("caps")["caps"]:
        if row.get("os", os) == os and base(version) in SpecifierSet(row["torch"]):
            reason = f"a newer {row['project']} breaks {row['breaks']} in torch {version.public}"
            found.setdefault(row["project"], Cap(row["project"], SpecifierSet(row["range"]), reason))
    return tuple(found.values())
