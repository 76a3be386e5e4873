"""AMD GPUs, from the kernel's KFD topology; from rocminfo where that does not tell, as under WSL2."""

from __future__ import annotations

import re

import attrs

from agent_torch.facts.devices import device_ids
from agent_torch.model.errors import DriverError, InputError
from agent_torch.worker.host import Absent, Accelerator, Host, PciDevice, smallest_gb, visible_positions

_VENDOR = "1002"
_NODES = "sys/class/kfd/kfd/topology/nodes"
_OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"


@attrs.frozen
class AmdGpu:
    """``target`` is empty where an old kernel does not tell it. ``memory`` is in bytes, or 0."""

    target: str
    uuid: str = ""
    render_node: str = ""
    memory: int = 0


def probe(host: Host) -> Accelerator | Absent:
    if host.os != "linux":  # The PyTorch index has ROCm builds for Linux alone.
        return Absent()
    nodes = sorted(host.names_in(_NODES, "[0-9]+"), key=int)
    source, gpus = f"/{_NODES}", [gpu for node in nodes if (gpu := _gpu_of_node(host, node))]
    if gpus and host.is_confined():
        gpus = [gpu for gpu in gpus if host.has("dev/kfd") and host.has(f"dev/dri/{gpu.render_node}")]
        if not gpus:
            return Absent("this container was given none of the host's AMD GPUs")
    is_kernel_old = not all(gpu.target for gpu in gpus)
    is_wsl2 = not gpus and host.has("dev/dxg")
    if is_kernel_old or is_wsl2:
        source, gpus = "rocminfo", parse_rocminfo(host.output_of("rocminfo", also_in=("opt/rocm/bin",)))
    if not gpus:
        if is_kernel_old:
            return Absent("the kernel is too old to name the AMD GPU's target, and rocminfo does not name it")
        _require_no_driverless_card(host)
        return Absent()

    # The runtime's mask applies before HIP's, and rocminfo has obeyed it.
    masks = [] if source == "rocminfo" else ["ROCR_VISIBLE_DEVICES"]
    masks.append("HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in host.environ else "CUDA_VISIBLE_DEVICES")
    for variable in masks:
        if variable in host.environ:
            gpus = _visible(host.environ[variable], gpus)
        if not gpus:
            return host.hidden_by(variable, "AMD GPU")
    return _accelerator(gpus, source, host.variable(_OVERRIDE))


def _gpu_of_node(host: Host, node: str) -> AmdGpu | None:
    """Read a node of the topology. None for a processor's."""
    values = parse_properties(host.read(f"{_NODES}/{node}/properties"))
    version = values.get("gfx_target_version", 0)
    if values.get("vendor_id") != int(_VENDOR, 16):
        return None
    if not (version or values.get("simd_count")):
        return None
    return AmdGpu(
        _target(version // 10000, version // 100 % 100, version % 100) if version else "",
        f"GPU-{values.get('unique_id', 0):016x}",
        f"renderD{values['drm_render_minor']}" if "drm_render_minor" in values else "",
        parse_properties(host.read(f"{_NODES}/{node}/mem_banks/0/properties")).get("size_in_bytes", 0),
    )


def parse_properties(text: str) -> dict[str, int]:
    """Read lines such as ``gfx_target_version 90402``."""
    return {key: int(value) for key, value in re.findall(r"^(\w+) ([0-9]{1,20})\s*$", text, re.MULTILINE)}


def parse_rocminfo(text: str) -> list[AmdGpu]:
    """Find the GPU agents. Each has a line that is only its target::

    Name:                    gfx1100
    Uuid:                    GPU-8f3c2b1a00000000
    """
    agents = re.findall(r"^ *Name: +(gfx[0-9a-f]{3,4})\s*$(?:\s*Uuid: +(\S+))?", text, re.MULTILINE)
    return [AmdGpu(target, uuid) for target, uuid in agents]


def _visible(mask: str, gpus: list[AmdGpu]) -> list[AmdGpu]:
    """Apply a mask. Unlike CUDA, AMD forgives a repeated entry, and ends the list at one such as ``0.5``."""
    positions, uuids = [], [gpu.uuid for gpu in gpus]
    for entry in map(str.strip, mask.split(",")):
        named = visible_positions(entry, uuids) if re.fullmatch(r"[0-9]+|GPU-\w+", entry) else []
        if not named:
            break
        positions += named
    return [gpus[position] for position in dict.fromkeys(positions)]


def _accelerator(gpus: list[AmdGpu], source: str, override: str) -> Accelerator | Absent:
    known, targets = device_ids(), [gpu.target for gpu in gpus]
    # Nothing before gfx900 ever had kernels in a wheel.
    usable = [name for name in targets if name not in known.amd_display_only and int(name[3:-2]) >= 9]
    cards = [name for name in usable if name not in known.amd_integrated]
    devices = cards or usable or (targets if override else [])
    if not devices:
        return Absent(f"the AMD {targets[0]} is a display chip, which counts only if {_OVERRIDE} is set")
    memory_gb = smallest_gb(gpu.memory for gpu in gpus if gpu.target in devices)
    found = Accelerator(
        kind="rocm", devices=tuple(devices), source=source, memory_gb=memory_gb, integrated=not cards
    )
    if not override:
        return found
    sources = {"devices": f"{_OVERRIDE}, in place of {', '.join(sorted(set(devices)))}"}
    return attrs.evolve(found, devices=(_overriding_target(override),) * len(devices), other_sources=sources)


def _overriding_target(override: str) -> str:
    # The last two numbers become one hexadecimal digit each.
    match = re.fullmatch(r"([0-9]{1,2})\.(0?[0-9]|1[0-5])\.(0?[0-9]|1[0-5])", override)
    if not match:
        raise InputError(
            f"{_OVERRIDE}={override!r} names no gfx target", "write gfx1030 as 10.3.0, or unset it"
        )
    return _target(*map(int, match.groups()))


def _target(major: int, minor: int, stepping: int) -> str:
    return f"gfx{major}{minor:x}{stepping:x}"


def _require_no_driverless_card(host: Host) -> None:
    cards = [card for card in host.pci_devices(_VENDOR) if card.is_gpu and _is_instinct(card)]
    if cards and not host.is_confined():
        raise DriverError(
            f"this machine's AMD driver does not work: {cards[0].address} has no compute node",
            "install or load the amdgpu kernel module, until `rocminfo` lists the GPU",
        )


def _is_instinct(card: PciDevice) -> bool:
    """Whether it is a "processing accelerator" or, as up to MI250, a driverless "display controller"."""
    if card.pci_class == "0380":
        return not card.driver
    return card.pci_class.startswith("12")
