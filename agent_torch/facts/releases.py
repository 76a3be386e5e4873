"""What is known of each release of torch, torch_xla, torch-tpu and Python."""

from __future__ import annotations

import functools
from datetime import date
from typing import Mapping, NamedTuple, Sequence

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.facts import read_facts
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
    pypi_backends: of PyPI's Linux wheels, by architecture. Its other wheels are CPU builds.
    abis, platforms: the tags of PyPI's wheels.
    tritons: the range that a cuda, rocm or xpu build pins, where it is known.
    """

    version: Version
    backends: Sequence[str]
    pypi_backends: Mapping[str, str]
    abis: Sequence[str]
    platforms: Sequence[str]
    tritons: Mapping[str, str]

    def pypi_backend(self, os: str = "linux", arch: str = "x86_64") -> Backend | None:
        """The back end of PyPI's own build; None where it is not known."""
        if os == "linux" and arch in self.pypi_backends:
            return backend_named(self.pypi_backends[arch])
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
    cuda_bindings: tuple[int, ...]
    cuda_toolkit: tuple[int, ...]


FIRST = FirstSeries(**{name: numbers(row) for name, row in read_facts("releases")["first_series"].items()})


@functools.lru_cache(maxsize=None)
def releases() -> Mapping[Version, Release]:
    known = {}
    for name, row in read_facts("releases")["releases"].items():
        version, pypi = Version(name), row["pypi"]
        backends = {arch: pypi[arch] for arch in ("x86_64", "aarch64") if arch in pypi}
        tags = pypi["abis"], pypi["platforms"]
        known[version] = Release(version, row["backends"], backends, *tags, row["triton"])
    return known


@functools.lru_cache(maxsize=256)
def nearest_release(version: Version) -> Release:
    known = releases()
    return known.get(release_of(version)) or known[min(known, key=lambda other: distance(other, version))]


def backend_of(wheel: Wheel, torch: Version) -> Backend | None:
    """The folder's or the suffix's back end, else that of the release's default build. None if self-built."""
    if wheel.backend or wheel.is_self_built:
        return wheel.backend
    on_linux = [tag.platform for tag in wheel.tags if "linux" in tag.platform]
    if not on_linux:
        return CPU
    arch = "x86_64" if on_linux[0].endswith("x86_64") else "aarch64"
    return nearest_release(torch).pypi_backend("linux", arch) or CPU


def caps_for(version: Version, os: str) -> tuple[Cap, ...]:
    """The limits that a torch release needs and does not declare."""
    found: dict[str, Cap] = {}
    for row in read_facts("caps")["caps"]:
        if row.get("os", os) == os and release_of(version) in SpecifierSet(row["torch"]):
            reason = f"a newer {row['project']} breaks {row['breaks']} in torch {version.public}"
            found.setdefault(row["project"], Cap(row["project"], SpecifierSet(row["range"]), reason))
    return tuple(found.values())


class Flaw(NamedTuple):
    """A row of ``flaws.json``: builds that install on some Linux x86_64 workers, and then fail."""

    torch: str
    effect: str
    source: str
    is_certain: bool = False
    from_glibc: str | None = None
    backend: str | None = None
    toolkits: str = ""
    capability: str | None = None

    def shows_on(self, worker: Worker) -> bool:
        if self.from_glibc and numbers(worker.glibc or "0") < numbers(self.from_glibc):
            return False
        return self.capability in (None, *worker.devices)

    def is_in(self, version: Version, backend: Backend | None) -> bool:
        if release_of(version) not in SpecifierSet(self.torch):
            return False
        if backend is None:
            return self.backend is None
        if self.backend not in (None, backend.kind):
            return False
        return not self.toolkits or dotted(backend.toolkit) in SpecifierSet(self.toolkits)


@functools.lru_cache(maxsize=1024)
def flaws_of(version: Version, backend: Backend | None, worker: Worker) -> list[Flaw]:
    if (worker.os, worker.arch) != ("linux", "x86_64"):
        return []
    flaws = (Flaw(**row) for row in read_facts("flaws")["flaws"])
    return [flaw for flaw in flaws if flaw.shows_on(worker) and flaw.is_in(version, backend)]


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
    glibc: str | None = None
    libtpu_glibc: str | None = None
    extra_resolves: bool = False
    undeclared: Sequence[str] = ()
    cuda_limit: str | None = None


class TorchTpu(NamedTuple):
    """The known release of torch-tpu, the ranges that it declares, and a libtpu within its range."""

    version: str
    torch: str
    python: str
    glibc: str
    chips: Sequence[str]
    numpy: str
    libtpu_range: str
    libtpu: str


@functools.lru_cache(maxsize=None)
def xla_releases() -> Mapping[Version, XlaRelease]:
    return {Version(name): XlaRelease(**row) for name, row in read_facts("xla")["releases"].items()}


def xla_release(version: Version) -> XlaRelease:
    """The row of a version. A nightly goes by its release, or else by the last one."""
    known = xla_releases()
    return known.get(release_of(version)) or known[max(known)]


def torch_tpu() -> TorchTpu:
    return TorchTpu(**read_facts("xla")["successor"])


def first_to_know(chip: str) -> str | None:
    """The first series that recognises a TPU generation."""
    first: str | None = read_facts("xla")["first_release"].get(chip)
    return first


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
