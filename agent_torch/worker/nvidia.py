"""NVIDIA GPUs. libcuda is asked first, because it sees what torch will see; then NVML, then nvidia-smi."""

from __future__ import annotations

import re
from typing import Sequence

from agent_torch.facts.devices import device_ids
from agent_torch.model.errors import DriverError
from agent_torch.worker.host import Absent, Accelerator, Host, parse_mask, smallest_gb, visible_positions
from agent_torch.worker.nvidia_readings import Fault, NvidiaGpu, Reading, ask_kernel, ask_libraries, ask_smi

_VENDOR = "10de"
_MASK = "CUDA_VISIBLE_DEVICES"


def probe(host: Host) -> Accelerator | Absent:
    if hiding := _hiding_variable(host):
        return _hidden_by(hiding, host)
    libraries = ask_libraries(host)
    libcuda, inventory = libraries.get("libcuda"), libraries.get("NVML")
    if libcuda and libcuda.lists_gpus:
        return _accelerator(host, libcuda.gpus, libcuda, inventory)

    if inventory is None or inventory.has_crashed:
        inventory = ask_smi(host) or inventory
    if inventory and inventory.lists_gpus:
        return _from_inventory(host, inventory, libcuda)
    # Where both fail, NVML names the cause and libcuda only the symptom.
    return _without_gpus(host, [reading for reading in (inventory, libcuda) if reading])


def _hiding_variable(host: Host) -> str | None:
    mask = host.environ.get(_MASK, "all").strip()
    # "all" belongs to NVIDIA_VISIBLE_DEVICES, but people write it here too. libcuda shall judge it.
    if mask != "all" and not parse_mask(mask):
        return _MASK
    # Its other values prove nothing: images preset "all", and "void" comes with GPUs injected another way.
    if host.environ.get("NVIDIA_VISIBLE_DEVICES", "").strip().lower() == "none":
        return "NVIDIA_VISIBLE_DEVICES"
    return None


def _hidden_by(variable: str, host: Host) -> Absent:
    return Absent(f"{variable}={host.environ[variable]!r} hides every NVIDIA GPU")


def _from_inventory(host: Host, inventory: Reading, libcuda: Reading | None) -> Accelerator | Absent:
    """The driver lists GPUs, and libcuda is missing, slow, or does not see them."""
    if libcuda and not libcuda.timed_out:
        if libcuda.fault:
            raise _broken(libcuda.source, libcuda.fault)
        if _MASK in host.environ:
            return _hidden_by(_MASK, host)
        fix = "if MIG is on, create an instance; otherwise reload the driver"
        raise _broken(libcuda.source, Fault(f"it sees none of the GPUs that {inventory.source} lists", fix))
    gpus = _visible(inventory.gpus, host)
    return _accelerator(host, gpus, inventory) if gpus else _hidden_by(_MASK, host)


def _visible(gpus: Sequence[NvidiaGpu], host: Host) -> Sequence[NvidiaGpu]:
    """Apply the mask, which only libcuda obeys. In doubt all GPUs stay, and the build then serves each."""
    mask = host.environ.get(_MASK, "all").strip()
    if mask == "all":
        return gpus
    alike = len({gpu.capability for gpu in gpus}) == 1
    # Before driver 470, an instance's identifier held its parent's.
    first = parse_mask(re.sub(r"MIG-(GPU-[^/,]+)/[^,]*", r"\1", mask.partition(",")[0]))[0]
    if mask.startswith("MIG-"):  # A process gets one instance at most.
        parents = [gpu for gpu in gpus if gpu.uuid == first]
        return parents or (gpus[:1] if alike else gpus)
    positions = visible_positions(mask, [gpu.uuid for gpu in gpus])
    # By default CUDA numbers the fastest GPU first, while the driver lists them in bus order.
    same_order = alike or host.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    is_ambiguous = isinstance(first, int) and not same_order
    return gpus if positions and is_ambiguous else [gpus[position] for position in positions]


def _accelerator(
    host: Host, gpus: Sequence[NvidiaGpu], origin: Reading, nvml: Reading | None = None
) -> Accelerator:
    sources = {"accelerator": origin.source, "devices": origin.source}
    devices = tuple(gpu.capability for gpu in gpus)
    if not all(devices):
        devices = _jetson_capability(host)
        sources["devices"] = "the device tree" if devices else f"{origin.source} does not tell them"
    driver = None
    if versioned := _reading_with_driver(host, origin, nvml):
        driver, sources["driver"] = versioned.driver, versioned.source
    elif not origin.driver_cuda:
        raise _broken(origin.source, Fault("it lists a GPU, but no driver version"))
    if origin.driver_cuda:
        sources["driver_cuda"] = origin.source
    # Only libcuda tells an instance's memory. The others tell that of the whole card.
    sees_whole_card = origin.source != "libcuda" and host.environ.get(_MASK, "").strip().startswith("MIG-")
    memory_gb = None if sees_whole_card else smallest_gb(gpu.memory for gpu in gpus)
    if memory_gb:
        sources["memory_gb"] = origin.source
    return Accelerator(
        kind="cuda",
        memory_gb=memory_gb,
        devices=devices,
        device_names=_names(gpus),
        driver=driver,
        driver_cuda=origin.driver_cuda,
        sources=sources,
    )


def _reading_with_driver(host: Host, origin: Reading, nvml: Reading | None) -> Reading | None:
    """Find a source that tells the driver's version, asking the slow ones last."""
    if origin.driver:
        return origin
    if nvml and nvml.driver:
        return nvml
    if kernel := ask_kernel(host):
        return kernel
    smi = ask_smi(host) if origin.source == "libcuda" else None
    return smi if smi and smi.driver else None


def _jetson_capability(host: Host) -> tuple[str, ...]:
    """Jetson's tools may not tell the capability, but the device tree names the chip."""
    chip = re.search(r"nvidia,tegra(\d+)", host.read("proc/device-tree/compatible"))
    capability = device_ids().jetson_chips.get(chip[1]) if chip else None
    return (capability,) if capability else ()


def _names(gpus: Sequence[NvidiaGpu]) -> dict[str, str]:
    by_capability: dict[str, set[str]] = {}
    for gpu in gpus:
        if gpu.name and gpu.capability:
            by_capability.setdefault(gpu.capability, set()).add(gpu.name)
    return {capability: " or ".join(sorted(names)) for capability, names in by_capability.items()}


def _without_gpus(host: Host, readings: Sequence[Reading]) -> Absent:
    """No source lists a GPU. Tell a machine that has none for us from one whose driver is broken."""
    faults = [(reading.source, reading.fault) for reading in readings if reading.fault]
    for source, fault in faults:
        if fault.proves_gpu:
            raise _broken(source, fault)
    on_bus = any(device.is_gpu for device in host.pci_devices(_VENDOR))
    given = bool(host.names_in("dev", r"nvidia\d+|nvhost-gpu|nvgpu"))
    if not on_bus and not given:
        return Absent()
    is_driver_sound = readings and not faults
    if is_driver_sound and _MASK in host.environ:
        return _hidden_by(_MASK, host)
    if host.is_confined():
        # A batch job sees every device file, while a sound driver says that it may use none.
        if is_driver_sound or not given:
            return Absent("this container or job was given none of the host's NVIDIA GPUs")
        if not readings:
            fix = "start the container with --gpus, or add compute to NVIDIA_DRIVER_CAPABILITIES"
            raise _broken("libcuda", Fault("it is not in this container", fix))
    if faults:
        raise _broken(*faults[0])
    if readings:
        raise _broken(readings[0].source, Fault("it finds no device"))
    raise _broken("libcuda", Fault("it is not installed"))


def _broken(source: str, fault: Fault) -> DriverError:
    return DriverError(f"this machine's NVIDIA driver does not work: {source}: {fault.problem}", fault.fix)
