"""The machine as the probes see it: its files, its variables and its PCI bus."""

from __future__ import annotations

import math
import os
import re
import shutil
from pathlib import Path
from typing import Iterable, Mapping

import attrs

from agent_torch.environment.programs import Completed, run
from agent_torch.facts.devices import device_ids

_CONTAINER_FILES = (".dockerenv", "run/.containerenv", "run/systemd/container")
_CONTAINER_SIGNS = {"proc/1/cgroup": r"/(docker|kubepods|lxc|ecs)\b", "proc/mounts": r"(?m)^\S+ / overlay "}
_CONFINING_VARIABLES = (
    "container",
    "KUBERNETES_SERVICE_HOST",
    "APPTAINER_CONTAINER",
    "SINGULARITY_CONTAINER",
    "SLURM_JOB_ID",
)
# These drivers hold a device for a virtual machine.
_PASSTHROUGH_DRIVERS = ("vfio-pci", "pci-stub", "pciback")

_GIB = 2**30
# Error correction and the driver take their share: a T4 of 16 GB offers 14.6 GiB.
_SMALLEST_SHARE = 0.9


@attrs.frozen(kw_only=True)
class Accelerator:
    """What a probe found. Most fields are the worker's.

    source: what told them, but for the fields in ``other_sources``.
    integrated: whether it is part of the processor, so that any card is the better choice.
    """

    kind: str
    devices: tuple[str, ...]
    source: str
    other_sources: Mapping[str, str] = attrs.field(factory=dict)
    driver: str | None = None
    driver_cuda: str | None = None
    integrated: bool = False
    memory_gb: int | None = None
    device_names: Mapping[str, str] = attrs.field(factory=dict)

    @property
    def sources(self) -> dict[str, str]:
        known = [name for name in ("driver", "driver_cuda", "memory_gb") if getattr(self, name)]
        return {**dict.fromkeys(["accelerator", "devices", *known], self.source), **self.other_sources}


@attrs.frozen
class Absent:
    """A probe found nothing to use. ``reason`` says why, if there is more to say than that."""

    reason: str = ""


@attrs.frozen(kw_only=True)
class PciDevice:
    """Ids are four hexadecimal digits; ``pci_class`` includes the subclass, as in ``0302``."""

    address: str
    device: str
    subsystem: str = ""
    pci_class: str = "0300"
    driver: str = ""
    render_nodes: tuple[str, ...] = ()

    @property
    def is_gpu(self) -> bool:
        return self.pci_class.startswith(("03", "12")) and self.driver not in _PASSTHROUGH_DRIVERS


@attrs.frozen(kw_only=True)
class Host:
    """Paths are given relative to ``root``. ``time_limit`` is for each program, in seconds."""

    os: str
    environ: Mapping[str, str] = attrs.field(repr=False)
    root: Path = Path("/")
    time_limit: float = 20.0

    def read(self, path: str | Path) -> str:
        """Read a file. It counts as empty if it is absent or not ours to read."""
        try:
            return (self.root / path).read_text(encoding="ascii", errors="replace").strip()
        except OSError:
            return ""

    def variable(self, name: str, default: str = "") -> str:
        return self.environ.get(name, default).strip()

    def hidden_by(self, variable: str, device: str) -> Absent:
        return Absent(f"{variable}={self.environ[variable]!r} hides every {device}")

    def has(self, path: str) -> bool:
        return os.path.exists(self.root / path)

    def names_in(self, folder: str | Path, pattern: str = ".*") -> list[str]:
        try:
            return sorted(name for name in os.listdir(self.root / folder) if re.fullmatch(pattern, name))
        except OSError:
            return []

    def run(self, program: str, *arguments: str, also_in: tuple[str, ...] = ()) -> Completed | None:
        """Run a program. None if it is neither on ``PATH`` nor in those folders."""
        folders = [self.environ.get("PATH", os.defpath), *(str(self.root / folder) for folder in also_in)]
        path = shutil.which(program, path=os.pathsep.join(folders))
        try:
            return run([path, *arguments], self.environ, self.time_limit) if path else None
        except OSError:
            return None

    def output_of(self, program: str, *arguments: str, also_in: tuple[str, ...] = ()) -> str:
        outcome = self.run(program, *arguments, also_in=also_in)
        return outcome.stdout if outcome else ""

    def is_confined(self) -> bool:
        """Whether we are in a container or a batch job, where sysfs shows devices that are not ours."""
        if any(map(self.environ.get, _CONFINING_VARIABLES)) or any(map(self.has, _CONTAINER_FILES)):
            return True
        return any(re.search(sign, self.read(path)) for path, sign in _CONTAINER_SIGNS.items())

    def pci_devices(self, vendor: str) -> list[PciDevice]:
        """List one vendor's devices, in bus order."""
        if self.os == "windows":
            listing = self.output_of("pnputil", "/enum-devices", "/connected", "/class", "Display")
            return parse_pnputil(listing, vendor)
        bus = Path("sys/bus/pci/devices")
        folders = (bus / address for address in self.names_in(bus))
        return [self._pci_device(folder) for folder in folders if self._pci_id(folder / "vendor") == vendor]

    def _pci_device(self, folder: Path) -> PciDevice:
        driver = self.root / folder / "driver"
        return PciDevice(
            address=folder.name,
            device=self._pci_id(folder / "device"),
            subsystem=self._pci_id(folder / "subsystem_device"),
            pci_class=self._pci_id(folder / "class"),
            driver=os.path.basename(os.readlink(driver)) if os.path.islink(driver) else "",
            render_nodes=tuple(self.names_in(folder / "drm", r"renderD\d+")),
        )

    def _pci_id(self, path: Path) -> str:
        return self.read(path)[2:6].lower()


def parse_pnputil(listing: str, vendor: str) -> list[PciDevice]:
    r"""Find a vendor's display adapters on Windows. The labels are translated, so only the ids are read::

    Instance ID:                PCI\VEN_8086&DEV_56A0&SUBSYS_10208086&REV_08\6&1f3c&0&00080008
    """
    matches = re.finditer(rf"PCI\\VEN_{vendor}&DEV_([0-9A-F]{{4}})\S*", listing, re.IGNORECASE)
    return [PciDevice(address=match[0], device=match[1].lower()) for match in matches]


def parse_mask(mask: str) -> list[int | str]:
    """List the indexes and identifiers that a mask lets through, by CUDA's rules.

    An entry counts up to its first non-digit, so the agent's ``0:1`` (MIG) and ``0.5`` (a fraction) mean
    GPU 0. An entry that is negative or not a number ends the list, and a repeated one empties it.
    """
    entries: list[int | str] = []
    for text in map(str.strip, mask.split(",")):
        if text.startswith(("GPU-", "MIG-")):
            entries.append(text)
        elif index := re.match(r"\+?([0-9]{1,9})", text):
            entries.append(int(index[1]))
        else:
            break
    return entries if len(set(entries)) == len(entries) else []


def visible_positions(mask: str, identifiers: list[str]) -> list[int]:
    """Find the devices that a mask leaves, in its order. An entry that names no one device ends the list."""
    positions = []
    for entry in parse_mask(mask):
        if isinstance(entry, int):
            named = [entry] if entry < len(identifiers) else []
        else:
            named = [at for at, name in enumerate(identifiers) if name.lower().startswith(entry.lower())]
        if len(named) != 1:
            break
        positions += named
    return positions


def smallest_gb(sizes_in_bytes: Iterable[int]) -> int | None:
    """Tell the smallest GPU's memory as it is sold, which is how people say what a task needs.

    None if one of the sizes is 0, which stands for unknown.
    """
    offered = min(sizes_in_bytes, default=0) / _GIB
    sold = (size for size in device_ids().memory_sizes if size * _SMALLEST_SHARE <= offered <= size)
    return next(sold, math.ceil(offered)) if offered else None
