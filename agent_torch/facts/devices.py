"""Which drivers a toolkit needs, which kernels a build has, and which chip an id stands for."""

from __future__ import annotations

import functools
from typing import Mapping, NamedTuple, Sequence

from packaging.version import Version

from agent_torch.facts import read_facts
from agent_torch.model.versions import Backend, dotted, numbers

SDK_DEVICE = "rocm-sdk-device-"


class Drivers(NamedTuple):
    """The NVIDIA driver that supports all of a toolkit, and the oldest that runs its machine code."""

    minimum: str
    floor: str


class CudaKernels(NamedTuple):
    """The compute capabilities for which some builds have machine code, and PTX if that is known."""

    torch: Sequence[str]
    backend: str
    platform: str
    sass: Sequence[str]
    ptx: Sequence[str] | None
    evidence: str


class RocmKernels(NamedTuple):
    """The gfx targets of some builds. Those in ``perhaps`` came with an unknown release of the group."""

    torch: Sequence[str]
    backends: Sequence[str]
    targets: Sequence[str]
    perhaps: Sequence[str] = ()


class DeviceIds(NamedTuple):
    """The contents of ``device_ids.json``, which describes each part."""

    intel_cards: Mapping[str, str]
    intel_integrated: Mapping[str, str]
    amd_display_only: Sequence[str]
    amd_integrated: Sequence[str]
    tpu_generations: Mapping[str, str]
    jetson_chips: Mapping[str, str]
    memory_sizes: Sequence[int]


@functools.lru_cache(maxsize=None)
def toolkit_drivers(os: str) -> Mapping[tuple[int, ...], Drivers]:
    system = "windows" if os == "windows" else "linux"
    return {numbers(name): Drivers(**row[system]) for name, row in read_facts("drivers")["toolkits"].items()}


def has_minor_compatibility(toolkit: tuple[int, ...]) -> bool:
    """Whether its code runs on a driver for an older toolkit of the same major."""
    return bool(toolkit[0] >= read_facts("drivers")["first_major_with_minor_compatibility"])


@functools.lru_cache(maxsize=None)
def cuda_kernels() -> Sequence[CudaKernels]:
    return [CudaKernels(**row) for row in read_facts("kernels")["builds"]]


def first_toolkit_for(capability: tuple[int, ...]) -> tuple[int, ...]:
    """Find the first CUDA whose compiler and libraries know a GPU. Empty where we do not know."""
    first = read_facts("kernels")["first_toolkit"].get(dotted(capability))
    return numbers(first) if first else ()


def can_target(toolkit: tuple[int, ...], capability: tuple[int, ...]) -> bool:
    """Whether a CUDA toolkit can compile code that a GPU runs."""
    rows = read_facts("kernels")["lowest_target"]
    lowest = max((numbers(rows[major]) for major in rows if int(major) <= toolkit[0]), default=())
    return first_toolkit_for((capability[0], 0)) <= toolkit and lowest <= capability


def rocm_kernels() -> Sequence[RocmKernels]:
    return [RocmKernels(**row) for row in read_facts("rocm")["builds"]]


def last_rocm_for(target: str) -> tuple[int, ...] | None:
    """Find the last ROCm whose libraries serve a gfx target, if it has been dropped."""
    last = read_facts("rocm")["last_toolkit"].get(target)
    return numbers(last) if last else None


def comes_with_sdk(backend: Backend) -> bool:
    """Whether its builds of torch depend on ROCm as packages."""
    return backend.kind == "rocm" and backend.toolkit >= numbers(read_facts("rocm")["first_in_packages"])


def sdk_targets() -> Sequence[str]:
    """List the gfx targets that have a package each. torch has kernels for some of them."""
    targets: Sequence[str] = read_facts("rocm")["device_packages"]
    return targets


def sdk_packages() -> list[str]:
    """List the packages that torch's ``rocm[device-all,libraries]`` stands for."""
    return [*read_facts("rocm")["sdk_packages"], *(f"{SDK_DEVICE}{target}" for target in sdk_targets())]


def xpu_families() -> Mapping[Version, Sequence[str]]:
    """Map each torch series to the Intel families for which it has precompiled kernels."""
    return {Version(name): families for name, families in read_facts("xpu")["families"].items()}


def device_ids() -> DeviceIds:
    return DeviceIds(**read_facts("device_ids")["ids"])
