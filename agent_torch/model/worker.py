"""What a machine is, as far as choosing a wheel goes."""

from __future__ import annotations

from typing import Any, Mapping

import attrs

WORKER_FORMAT = 1


@attrs.frozen(kw_only=True)
class Worker:
    """A machine and the Python that an environment is built for. Equal workers get equal answers.

    os: linux, windows or macos.
    arch: x86_64 or aarch64.
    python: ``3.11``, or ``3.11.7`` where the patch release is known.
    free_threaded: whether that Python is a build without the GIL.
    glibc: on Linux; None there means another C library, such as musl.
    macos: on macOS.
    accelerator: cpu, cuda, rocm, xpu or tpu.
    driver: the NVIDIA driver's version.
    driver_cuda: the newest CUDA that libcuda reports. Forward compatibility raises it above ``driver``'s.
    devices: for each visible device, its compute capability, gfx target, Intel family or TPU generation.
    memory_gb: of the smallest visible GPU, if it is known.
    device_names: for an NVIDIA compute capability, the name of the GPU. It is only shown.
    sources: where each detected field came from.
    """

    os: str
    arch: str
    python: str
    free_threaded: bool = False
    glibc: str | None = None
    macos: str | None = None
    accelerator: str = "cpu"
    driver: str | None = None
    driver_cuda: str | None = None
    devices: tuple[str, ...] = ()
    memory_gb: float | None = None
    sources: Mapping[str, str] = attrs.field(factory=dict, eq=False, repr=False)
    device_names: Mapping[str, str] = attrs.field(factory=dict, hash=False)

    @property
    def python_release(self) -> tuple[int, int]:
        major, minor = self.python.split(".")[:2]
        return int(major), int(minor)

    @property
    def python_version(self) -> str:
        """Three numbers. Where the patch release is unknown, a late one stands for it."""
        return self.python if self.python.count(".") > 1 else f"{self.python}.99"

    @property
    def python_name(self) -> str:
        """Such as ``3.11``, or ``3.13t`` without the GIL."""
        return "{}.{}{}".format(*self.python_release, "t" if self.free_threaded else "")

    @property
    def backend_kind(self) -> str:
        """The kind of back end that it takes. A TPU is driven by XLA, from a CPU build."""
        return "cpu" if self.accelerator == "tpu" else self.accelerator

    def to_json(self) -> dict[str, Any]:
        fields = attrs.asdict(self, filter=lambda _, value: bool(value))
        if self.os == "linux":
            fields["glibc"] = self.glibc
        return {"format": WORKER_FORMAT, **fields, "devices": list(self.devices)}

    @property
    def hardware(self) -> str:
        """Such as ``2 x NVIDIA L4 with compute capability 8.9``, or ``rocm gfx942``."""
        if not self.devices:
            return "NVIDIA GPU" if self.accelerator == "cuda" else self.accelerator
        kinds = []
        for device in dict.fromkeys(self.devices):
            count, name = self.devices.count(device), device
            if self.accelerator == "cuda":
                name = f"{self.device_names.get(device, 'NVIDIA GPU')} with compute capability {device}"
            kinds.append(name if count == 1 else f"{count} x {name}")
        return " + ".join(kinds) if self.accelerator == "cuda" else f"{self.accelerator} {' + '.join(kinds)}"

    def __str__(self) -> str:
        system = f"{self.os} {self.arch}"
        if self.os != "windows":
            system += f" {self.macos}" if self.macos else f", glibc {self.glibc or 'absent'}"
        driver = f", driver {self.driver}" if self.driver else ""
        return f"{system}, Python {self.python}{'t' * self.free_threaded}, {self.hardware}{driver}"
