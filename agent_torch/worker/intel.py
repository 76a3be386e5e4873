"""Intel GPUs, by PCI id. Vendor and class alone would also match UHD and Iris, which torch cannot use."""

from __future__ import annotations

import re
from typing import Mapping

from agent_torch.facts.devices import device_ids
from agent_torch.model.errors import DriverError
from agent_torch.worker.host import Absent, Accelerator, Host, PciDevice

_VENDOR = "8086"
_MASK = "ZE_AFFINITY_MASK"
_LEVEL_ZERO = r"libze_intel_gpu\.so.*"
_LIBRARY_FOLDERS = ("usr/lib/x86_64-linux-gnu", "usr/lib64", "usr/lib", "usr/local/lib")


def probe(host: Host) -> Accelerator | Absent:
    gpus = [device for device in host.pci_devices(_VENDOR) if device.is_gpu]
    cards = _families(gpus, device_ids().intel_cards)
    found = cards or _families(gpus, device_ids().intel_integrated)
    if not found:
        return Absent()
    # Every recent laptop has such a chip. The driver is the sign that someone means to compute on it.
    if not cards and not any(host.names_in(folder, _LEVEL_ZERO) for folder in _LIBRARY_FOLDERS):
        return Absent(
            "the integrated Intel GPU counts only on Linux, with Intel's Level Zero driver installed"
        )
    usable = [family for gpu, family in found if _is_usable(gpu, host)]
    if not usable:
        if host.is_confined() or not cards:
            return Absent("no file of the Intel GPU is in /dev/dri")
        raise DriverError(
            f"this machine's Intel GPU driver does not work: {found[0][0].address} has no file in /dev/dri",
            "install or load the i915 or xe kernel module, until `clinfo -l` lists the GPU",
        )
    devices = _visible(usable, host.variable(_MASK))
    if not devices:
        return host.hidden_by(_MASK, "Intel GPU")
    return Accelerator(kind="xpu", devices=tuple(devices), source="the PCI bus", integrated=not cards)


def _families(gpus: list[PciDevice], known: Mapping[str, str]) -> list[tuple[PciDevice, str]]:
    return [(gpu, family) for gpu in gpus for family, ids in known.items() if gpu.device in ids.split()]


def _is_usable(gpu: PciDevice, host: Host) -> bool:
    return host.os == "windows" or any(host.has(f"dev/dri/{node}") for node in gpu.render_nodes)


def _visible(families: list[str], mask: str) -> list[str]:
    """Apply a mask, whose entries are ``device`` or ``device.tile``. An empty one hides nothing."""
    if not mask:
        return families
    indexes = {int(index) for index in re.findall(r"(?:^|,)\s*([0-9]{1,9})", mask)}
    # Level Zero may number each of a Max card's two tiles as a device.
    numbered = families * 2 if set(families) == {"pvc"} else families
    return [family for index, family in enumerate(numbered) if index in indexes]
