"""Google TPUs, by PCI id. The metadata server is never asked."""

from __future__ import annotations

from agent_torch.facts.devices import device_ids
from agent_torch.worker.host import Absent, Accelerator, Host, PciDevice, visible_positions

_VENDOR = "1ae0"
_MASK = "TPU_VISIBLE_CHIPS"


def probe(host: Host) -> Accelerator | Absent:
    functions = host.pci_devices(_VENDOR) if host.os == "linux" else []
    # One chip may show several PCI functions. Google's network and disk devices have this vendor too.
    by_chip = {
        device.address.rpartition(".")[0]: name for device in functions if (name := _generation(device))
    }
    chips = list(by_chip.values())
    if not chips:
        return Absent()
    device_files = host.names_in("dev", r"accel\d+") + host.names_in("dev/vfio", r"\d+")
    if not device_files and host.is_confined():
        return Absent("this container was given none of the host's TPUs")
    if mask := host.environ.get(_MASK):
        chips = [chips[position] for position in visible_positions(mask, chips)]
        if not chips:
            return host.hidden_by(_MASK, "TPU")
    return Accelerator(kind="tpu", devices=tuple(chips), source="the PCI bus")


def _generation(device: PciDevice) -> str | None:
    generations = device_ids().tpu_generations
    return generations.get(f"{device.device}:{device.subsystem}", generations.get(device.device))
