"""What is known of each release of torch, torch_xla, torch-tpu and Python."""

from __future__ import annotations

import functools
from datetime import date
from typing import Mapping, NamedTuple, Sequence

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.facts import meets, read_facts
from agent_torch.model.choice import Build, Cap
from agent_torch.model.versions import (
    CPU,
    Backend,
    backend_named,
    distance,
    dotted,
    numbers,
    release_of,
    series,
)
from agent_torch.model.wheel import Wheel
from agent_torch.model.worker import Worker


class Release(NamedTuple):
    """A row of ``releases.json``.

    backends: the CUDA and ROCm builds that it is known to have.
    abis, platforms: the tags of PyPI's wheels.
    tritons: the range that a cuda, rocm or xpu build pins, where it is known.
    on_pypi: the back end of PyPI's wheel for some platforms, such as ``linux x86_64``.
    """

    version: Version
    backends: Sequence[str]
    abis: Sequence[str]
    platforms: Sequence[str]
    tritons: Mapping[str, str] = {}
    on_pypi: Mapping[str, str] = {}

    def pypi_backend(self, os: str = "linux", arch: str = "x86_64") -> Backend | None:
        """The back end of PyPI's own build; None where it is not known."""
        if name := self.on_pypi.get(f"{os} {arch}"):
            return backend_named(name)
        return None if (os, arch) == ("linux", "x86_64") else CPU


class FirstSeries(NamedTuple):
    """For each change in how torch is packaged, the first series that has it."""

    libraries_on_pypi: tuple[int, ...]
    triton: tuple[int, ...]
    libraries_on_the_index: tuple[int, ...]
    missing_from_flat_pages: tuple[int, ...]
    glibc_2_28: tuple[int, ...]
    cxx11_abi: tuple[int, ...]
    triton_on_arm: tuple[int, ...]
    triton_on_windows: tuple[int, ...]
    xccl: tuple[int, ...]
    preloads_hidden_libraries: tuple[int, ...]
    libraries_on_arm: tuple[int, ...]
    short_triton_names: tuple[int, ...]


FIRST = FirstSeries(**{name: numbers(row) for name, row in read_facts("releases")["first_series"].items()})


@functools.lru_cache(maxsize=None)
def releases() -> Mapping[Version, Release]:
    rows = read_facts("releases")["releases"]
    return {Version(name): Release(Version(name), **row) for name, row in rows.items()}


@functools.lru_cache(maxsize=256)
def nearest_release(version: Version) -> Release:
    known = releases()
    return known[min(known, key=lambda other: distance(other, version))]


def backend_of(wheel: Wheel, torch: Version) -> Backend | None:
    """Tell the back end that a wheel names, or else that of torch's default build. None if self-built."""
    if wheel.backend or wheel.is_self_built:
        return wheel.backend
    on_linux = [tag.platform for tag in wheel.tags if "linux" in tag.platform]
    if not on_linux:
        return CPU
    arch = "x86_64" if on_linux[0].endswith("x86_64") else "aarch64"
    return nearest_release(torch).pypi_backend("linux", arch) or CPU


def caps_for(version: Version, os: str) -> tuple[Cap, ...]:
    """List the limits that a torch release needs and does not declare."""
    found: dict[str, Cap] = {}
    for row in read_facts("caps")["caps"]:
        if row.get("os", os) == os and meets(row, torch=release_of(version)):
            reason = f"a newer {row['project']} breaks {row['breaks']} in torch {version.public}"
            found.setdefault(row["project"], Cap(row["project"], SpecifierSet(row["range"]), reason))
    return tuple(found.values())


class Flaw(NamedTuple):
    """How a build fails that installs on a worker."""

    effect: str
    is_certain: bool


@functools.lru_cache(maxsize=1024)
def flaws_of(version: Version, backend: Backend | None, worker: Worker) -> list[Flaw]:
    if (worker.os, worker.arch) != ("linux", "x86_64"):
        return []
    kind, toolkit = (backend.kind, dotted(backend.toolkit)) if backend else (None, None)
    return [
        Flaw(row["effect"], row.get("is_certain", False))
        for row in read_facts("flaws")["flaws"]
        if row.get("backend") in (None, kind)
        and row.get("capability") in (None, *worker.devices)
        and meets(row, torch=release_of(version), toolkits=toolkit, glibc=worker.glibc)
    ]


def has_cxx11_abi(build: Build) -> bool:
    """Whether a published Linux build uses the C++11 ABI."""
    if series(build.version) >= FIRST.cxx11_abi or "cxx11" in build.flavour:
        return True
    # In 2.6, the builds that had moved to manylinux_2_28 had moved to the new ABI too.
    return build.wheel is not None and "manylinux_2_28" in build.wheel.filename


class XlaRelease(NamedTuple):
    """A row of ``xla.json``.

    pypi, cuda: the Pythons that PyPI and the bucket's CUDA folders have wheels for.
    glibc: what its symbols need, which is more than its tag says.
    libtpu: its exact pin. ``libtpu_by_python`` has substitutes where that has no wheel.
    extra_resolves: whether PyPI alone satisfies its ``tpu`` extra.
    undeclared: projects that it imports without depending on them.
    """

    pypi: Sequence[str]
    cuda: Sequence[str]
    cxx11_abi: bool
    libtpu: str
    libtpu_by_python: Mapping[str, str] = {}
    glibc: str = ""
    libtpu_glibc: str = ""
    extra_resolves: bool = False
    undeclared: Sequence[str] = ()
    cuda_limit: str = ""


class TorchTpu(NamedTuple):
    """The known release of torch-tpu, the ranges that it declares, and a libtpu within its range."""

    version: str
    torch: str
    python: str
    glibc: str
    chips: Sequence[str]
    needs: Mapping[str, str]
    libtpu_range: str
    libtpu: str


@functools.lru_cache(maxsize=None)
def xla_releases() -> Mapping[Version, XlaRelease]:
    return {Version(name): XlaRelease(**row) for name, row in read_facts("xla")["releases"].items()}


def xla_release(version: Version) -> XlaRelease:
    """Find the row of a version. A nightly goes by its release, or else by the last one."""
    known = xla_releases()
    return known.get(release_of(version), known[max(known)])


def torch_tpu() -> TorchTpu:
    return TorchTpu(**read_facts("xla")["successor"])


def first_xla_for(chip: str) -> tuple[int, ...]:
    """Find the first series of torch_xla that recognises a TPU generation; empty where none is known to."""
    first = read_facts("xla")["first_release"].get(chip)
    return numbers(first) if first else ()


def granted_on(day: date) -> list[str]:
    """List the requirements that an environment of that day met without being asked."""
    rows = read_facts("granted")["granted"]
    return [row["requirement"] for row in rows if day < date.fromisoformat(row["until"])]


def python_released(worker: Worker) -> date:
    """Tell when the worker's Python came out. There is one each October (PEP 602), and 3.9 was 2020's."""
    return date(2011 + worker.python_release[1], 10, 1)


def python_supported(worker: Worker) -> date:
    """Tell when most compiled packages had wheels for the worker's Python: half a year after its release."""
    return date(python_released(worker).year + 1, 4, 1)
