"""Which drivers a toolkit needs, which kernels a build has, and which chip an id stands for."""

from __future__ import annotations

import functools
import json
from typing import Mapping, NamedTuple, Sequence

from packaging.version import Version

from agent_torch.facts import DATA, read_facts
from agent_torch.model.versions import numbers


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
    """Intel's families and the TPU generations by PCI id, and AMD's gfx targets that are no cards."""

    intel_cards: Mapping[str, str]
    intel_integrated: Mapping[str, str]
    amd_display_only: Sequence[str]
    amd_integrated: Sequence[str]
    tpu_generations: Mapping[str, str]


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


def can_target(toolkit: tuple[int, ...], capability: tuple[int, ...]) -> bool:
    """Whether a CUDA toolkit can compile for a GPU at all."""
    known, generation = read_facts("kernels"), str(capability[0])
    first = numbers(known["first_toolkit"].get(generation, "0"))
    return first <= toolkit and bool(toolkit[0] <= known["last_toolkit_major"].get(generation, toolkit[0]))


def rocm_kernels() -> Sequence[RocmKernels]:
    return [RocmKernels(**row) for row in read_facts("rocm")["builds"]]


def rocm_comes_in_packages(toolkit: tuple[int, ...]) -> bool:
    return toolkit >= numbers(read_facts("rocm")["first_in_packages"])


def xpu_families() -> Mapping[Version, Sequence[str]]:
    """The Intel families for which each torch series has precompiled kernels."""
    return {Version(name): families for name, families in read_facts("xpu")["families"].items()}


@functools.lru_cache(maxsize=None)
def device_ids() -> DeviceIds:
    ids = json.loads((DATA / "device_ids.json").read_bytes())
    intel, amd = ids["intel"], ids["amd"]
    tpus = ids["tpu"]["generations"]
    return DeviceIds(intel["cards"], intel["integrated"], amd["display_only"], amd["integrated"], tpus)
