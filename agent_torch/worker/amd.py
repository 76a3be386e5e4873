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
    render_node: str | None = None
    memory: int = 0


def probe(host: Host) -> Accelerator | Absent:
    if host.os != "linux":  # The PyTorch index has ROCm builds for Linux alone.
        return Absent()
    listed = [_read_node(host, node) for node in sorted(host.names_in(_NODES, "[0-9]+"), key=int)]
    source, gpus = f"/{_NODES}", [gpu for gpu in listed if gpu]
    if gpus and host.is_confined():
        gpus = [gpu for gpu in gpus if _is_given(gpu, host)]
        if not gpus:
            return Absent("this container was given none of the host's AMD GPUs")
    if _needs_rocminfo(gpus, host):
        rocminfo = host.run("rocminfo", also_in=("opt/rocm/bin",))
        source, gpus = "rocminfo", parse_rocminfo(rocminfo.stdout) if rocminfo else []
        if not gpus and any(listed):
            return Absent("the kernel is too old to name the AMD GPU's target, and rocminfo does not name it")
    if not gpus:
        _require_no_driverless_card(host)
        return Absent()

    for variable in _masks(host, applied_by_source=source == "rocminfo"):
        gpus = _visible(host.environ[variable], gpus)
        if not gpus:
            return Absent(f"{variable}={host.environ[variable]!r} hides every AMD GPU")
    return _accelerator(gpus, source, host.environ.get(_OVERRIDE, "").strip())


def _is_given(gpu: AmdGpu, host: Host) -> bool:
    return host.has("dev/kfd") and host.has(f"dev/dri/{gpu.render_node or ''}")


def _needs_rocminfo(gpus: list[AmdGpu], host: Host) -> bool:
    """Whether the topology falls short: an old kernel names no target, and WSL2 has no nodes at all."""
    if not gpus:
        return host.has("dev/dxg")
    return not all(gpu.target for gpu in gpus)


def _read_node(host: Host, node: str) -> AmdGpu | None:
    gpu = parse_node(host.read(f"{_NODES}/{node}/properties"))
    bank = host.read(f"{_NODES}/{node}/mem_banks/0/properties")
    size = re.search(r"^size_in_bytes ([0-9]{1,20})\s*$", bank, re.MULTILINE)
    return attrs.evolve(gpu, memory=int(size[1])) if gpu and size else gpu


def parse_node(properties: str) -> AmdGpu | None:
    """The GPU in a KFD node's properties; None for a processor's node::

    simd_count 1216
    gfx_target_version 90402
    vendor_id 4098
    """
    values = {key: int(value) for key, value in re.findall(r"^(\w+) ([0-9]{1,20})\s*$", properties, re.M)}
    version = values.get("gfx_target_version", 0)
    if values.get("vendor_id") != int(_VENDOR, 16) or not (version or values.get("simd_count")):
        return None
    return AmdGpu(
        _target(version // 10000, version // 100 % 100, version % 100) if version else "",
        f"GPU-{values.get('unique_id', 0):016x}",
        f"renderD{values['drm_render_minor']}" if "drm_render_minor" in values else None,
    )


def parse_rocminfo(text: str) -> list[AmdGpu]:
    """Each GPU agent has a line that is only its target::

    Name:                    gfx1100
    Uuid:                    GPU-8f3c2b1a00000000
    """
    agents = re.findall(r"^ *Name: +(gfx[0-9a-f]{3,4})\s*$(?:\s*Uuid: +(\S+))?", text, re.MULTILINE)
    return [AmdGpu(target, uuid) for target, uuid in agents]


def _masks(host: Host, applied_by_source: bool) -> list[str]:
    """The variables that narrow the list, in the order in which they apply."""
    runtime = [] if applied_by_source else ["ROCR_VISIBLE_DEVICES"]
    hip = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in host.environ else "CUDA_VISIBLE_DEVICES"
    return [variable for variable in (*runtime, hip) if variable in host.environ]


def _visible(mask: str, gpus: list[AmdGpu]) -> list[AmdGpu]:
    """AMD's rules, unlike CUDA's, forgive a repeated entry, and end the list at one such as ``0.5``."""
    positions = []
    for entry in map(str.strip, mask.split(",")):
        if not re.fullmatch(r"[0-9]+|GPU-\w+", entry):
            break
        named = visible_positions(entry, [gpu.uuid for gpu in gpus])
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
    sources = {"accelerator": source, "devices": source}
    memory_gb = smallest_gb(gpu.memory for gpu in gpus if gpu.target in devices)
    if memory_gb:
        sources["memory_gb"] = source
    if override:
        sources["devices"] = f"{_OVERRIDE}, in place of {', '.join(sorted(set(devices)))}"
        devices = [_overriding_target(override)] * len(devices)
    return Accelerator(
        kind="rocm", devices=tuple(devices), memory_gb=memory_gb, sources=sources, integrated=not cards
    )


def _overriding_target(override: str) -> str:
    match = re.fullmatch(r"([0-9]{1,2})\.([0-9]{1,2})\.([0-9]{1,2})", override)
    if not match or max(int(match[2]), int(match[3])) > 0xF:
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
    if card.kind == "0380":
        return not card.driver
    return card.kind.startswith("12")
