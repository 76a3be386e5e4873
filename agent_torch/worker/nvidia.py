"""NVIDIA GPUs. libcuda is asked first, because it sees what torch will see; then NVML, then nvidia-smi.

Each ``ask_`` function gives the reading of one source, and ``probe`` weighs them.
"""

from __future__ import annotations

import os
import re
import sys
import time
from pathlib import Path
from typing import Iterator, Literal, Sequence

import attrs

from agent_torch.environment.programs import Completed, Running
from agent_torch.facts.devices import device_ids
from agent_torch.model.errors import DriverError
from agent_torch.worker.host import Absent, Accelerator, Host, parse_mask, smallest_gb, visible_positions

_VENDOR = "10de"
_MASK = "CUDA_VISIBLE_DEVICES"
_GPU = "NVIDIA GPU"
_SCRIPT = Path(__file__).parent / "scripts" / "nvidia_libraries.py"
_SMI = "nvidia-smi"
_NVML_GRACE_SECONDS = 2
_DRIVER = r"[0-9]{3,4}(?:\.[0-9]{1,3}){1,2}"
_REBOOT = "reboot, so that the kernel module and the libraries have the same version"
_INSTALL = "install or reload the NVIDIA driver, until `nvidia-smi` lists the GPU"
_COMPAT = "take the cuda-compat folder out of LD_LIBRARY_PATH, or upgrade the driver"


@attrs.frozen
class Fault:
    """Why a source has no answer.

    proves_gpu: whether only a machine with a GPU fails this way. Images carry drivers onto other machines.
    """

    problem: str
    fix: str = _INSTALL
    proves_gpu: bool = False


@attrs.frozen
class NvidiaGpu:
    """A field is empty where the source does not tell it. ``memory`` is in bytes."""

    capability: str
    uuid: str = ""
    name: str = ""
    memory: int = 0


@attrs.frozen(kw_only=True)
class Reading:
    """What one source says. A driver that is slow but sound may have ``timed out``."""

    source: str = ""
    state: Literal["answered", "absent", "timed out", "crashed"] = "answered"
    gpus: tuple[NvidiaGpu, ...] = ()
    driver: str | None = None
    driver_cuda: str | None = None
    fault: Fault | None = None

    @property
    def lists_gpus(self) -> bool:
        return bool(self.gpus) and not self.fault


_ABSENT = Reading(state="absent")

# nvidia-smi exits with NVML's codes.
_NVML_FAULTS = {
    4: Fault("this user may not use the GPU", "give the user access to /dev/nvidia*"),
    8: Fault("a GPU lacks power", "attach its power cables", proves_gpu=True),
    9: Fault("the kernel driver is not loaded"),
    15: Fault("the GPU has fallen off the bus", "reset the GPU or reboot", proves_gpu=True),
    16: Fault("the GPU needs a reset", "reset the GPU or reboot", proves_gpu=True),
    17: Fault("the system blocks the GPU", "give this container or job access to /dev/nvidia*"),
    18: Fault("the library and the kernel driver differ in version", _REBOOT, proves_gpu=True),
}
_LIBCUDA_FAULTS = {
    34: Fault("it is the CUDA toolkit's stub", "take the stubs folder out of LD_LIBRARY_PATH"),
    802: Fault("the system is not ready", "start nvidia-fabricmanager", proves_gpu=True),
    803: Fault("it does not match the kernel driver", f"{_REBOOT}; or {_COMPAT}", proves_gpu=True),
    804: Fault("this GPU does not support forward compatibility", _COMPAT, proves_gpu=True),
    805: Fault("it cannot reach the MPS daemon", "start nvidia-cuda-mps-control", proves_gpu=True),
    999: Fault("it failed to start", "reload the nvidia_uvm kernel module, or reboot"),
}
# These say that there is no GPU, which is an answer.
_NO_DEVICE = {"libcuda": (100,), "NVML": (6, 28)}


def probe(host: Host) -> Accelerator | Absent:
    # "all" belongs to NVIDIA_VISIBLE_DEVICES, but people write it here too. libcuda shall judge it.
    mask = host.variable(_MASK, "all")
    if mask != "all" and not parse_mask(mask):
        return host.hidden_by(_MASK, _GPU)
    # Its other values prove nothing: images preset "all", and "void" comes with GPUs injected another way.
    if host.variable("NVIDIA_VISIBLE_DEVICES").lower() == "none":
        return host.hidden_by("NVIDIA_VISIBLE_DEVICES", _GPU)

    libcuda, inventory = ask_libraries(host)
    if libcuda.lists_gpus:
        return _accelerator(host, libcuda.gpus, libcuda, inventory)
    if inventory.state in ("absent", "crashed") and (smi := ask_smi(host)).state != "absent":
        inventory = smi
    if not inventory.lists_gpus:
        # Where both fail, NVML names the cause and libcuda only the symptom.
        return _without_gpus(host, [reading for reading in (inventory, libcuda) if reading.state != "absent"])

    if libcuda.state in ("absent", "timed out"):
        gpus = _visible(inventory.gpus, mask, host)
        return _accelerator(host, gpus, inventory, inventory) if gpus else host.hidden_by(_MASK, _GPU)
    if libcuda.fault:
        raise _broken(libcuda.source, libcuda.fault)
    if _MASK in host.environ:
        return host.hidden_by(_MASK, _GPU)
    fix = "if MIG is on, create an instance; otherwise reload the driver"
    raise _broken(libcuda.source, Fault(f"it sees none of the GPUs that {inventory.source} lists", fix))


def _visible(gpus: Sequence[NvidiaGpu], mask: str, host: Host) -> Sequence[NvidiaGpu]:
    """Apply the mask, which only libcuda obeys. In doubt all GPUs stay, and the build then serves each."""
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


def _accelerator(host: Host, gpus: Sequence[NvidiaGpu], origin: Reading, inventory: Reading) -> Accelerator:
    """Describe the GPUs that ``origin`` has listed. ``inventory`` is from NVML or nvidia-smi."""
    devices, sources = tuple(gpu.capability for gpu in gpus), {}
    if not all(devices):
        devices = _jetson_capability(host)
        sources["devices"] = "the device tree" if devices else f"{origin.source} does not tell them"
    versioned = next((reading for reading in _readings(host, origin, inventory) if reading.driver), origin)
    if versioned.driver:
        sources["driver"] = versioned.source
    elif not origin.driver_cuda:
        raise _broken(origin.source, Fault("it lists a GPU, but no driver version"))
    # Only libcuda tells an instance's memory. The others tell that of the whole card.
    sees_whole_card = origin.source != "libcuda" and host.variable(_MASK).startswith("MIG-")
    return Accelerator(
        kind="cuda",
        devices=devices,
        source=origin.source,
        other_sources=sources,
        driver=versioned.driver,
        driver_cuda=origin.driver_cuda,
        memory_gb=None if sees_whole_card else smallest_gb(gpu.memory for gpu in gpus),
        device_names=_names(gpus),
    )


def _readings(host: Host, origin: Reading, inventory: Reading) -> Iterator[Reading]:
    """Ask the sources that may tell the driver's version, the slow ones last."""
    yield inventory
    yield ask_kernel(host)
    if origin.source == "libcuda":
        yield ask_smi(host)


def _jetson_capability(host: Host) -> tuple[str, ...]:
    """Find the chip in the device tree, as Jetson's tools may not tell the capability."""
    chip = re.search(r"nvidia,tegra(\d+)", host.read("proc/device-tree/compatible"))
    capability = device_ids().jetson_chips.get(chip[1]) if chip else None
    return (capability,) if capability else ()


def _names(gpus: Sequence[NvidiaGpu]) -> dict[str, str]:
    by_capability: dict[str, set[str]] = {}
    for gpu in gpus:
        if gpu.name:
            by_capability.setdefault(gpu.capability, set()).add(gpu.name)
    return {capability: " or ".join(sorted(names)) for capability, names in by_capability.items()}


def _without_gpus(host: Host, readings: Sequence[Reading]) -> Absent:
    """Tell a machine that has no GPU for us from one whose driver is broken."""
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
        return host.hidden_by(_MASK, _GPU)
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


def ask_libraries(host: Host) -> tuple[Reading, Reading]:
    """Ask libcuda and NVML at once. If libcuda lists the GPUs, NVML would add only the driver's version."""
    folders = [str(host.root / name) for name in _folders(host)]

    def started(library: str) -> Running:
        return Running([sys.executable, "-I", "-S", str(_SCRIPT), library, *folders], host.environ)

    deadline = time.monotonic() + host.time_limit
    try:
        with started("NVML") as nvml, started("libcuda") as libcuda:
            libcuda.wait(host.time_limit)
            reading = parse_library("libcuda", libcuda.outcome(host.time_limit))
            left = deadline - time.monotonic()
            nvml.wait(min(left, _NVML_GRACE_SECONDS) if reading.gpus else left)
            return reading, parse_library("NVML", nvml.outcome(host.time_limit))
    except OSError:
        return _ABSENT, _ABSENT


def parse_library(source: str, outcome: Completed) -> Reading:
    answer = outcome.answers.get(source)
    if answer is None:
        return _ABSENT
    if answer.get("unfinished"):
        return _stopped(source, outcome)
    status, cuda = answer.get("status"), answer.get("cuda")
    return Reading(
        source=source,
        gpus=tuple(NvidiaGpu(*gpu) for gpu in answer["gpus"]),
        driver=_first(_DRIVER, answer.get("driver", "")),
        driver_cuda=f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None,
        fault=None if status in (None, *_NO_DEVICE[source]) else _fault(source, status),
    )


def ask_smi(host: Host) -> Reading:
    def query(fields: str) -> Completed | None:
        return host.run(_SMI, f"--query-gpu={fields}", "--format=csv,noheader", also_in=_folders(host))

    outcome = query("uuid,driver_version,compute_cap,memory.total")
    if outcome and outcome.status == 2:  # The tool of driver 470 does not know compute_cap.
        outcome = query("uuid,driver_version,memory.total")
    if outcome is None:
        return _ABSENT
    reading = parse_smi_query(outcome)
    if reading.driver or not reading.gpus:
        return reading
    driver, driver_cuda = parse_smi_banner(host.output_of(_SMI, also_in=_folders(host)))
    return attrs.evolve(reading, driver=driver, driver_cuda=driver_cuda)


def parse_smi_query(outcome: Completed) -> Reading:
    """Read one line for each GPU. Any field may be ``[N/A]``, and warnings may come between the lines::

    GPU-5c2d1f0e-8a31-4c4b-9d7e-0123456789ab, 550.90.07, 8.0, 40960 MiB
    """
    printed = outcome.stdout + outcome.stderr
    if outcome.status is None or outcome.status < 0:
        return _stopped(_SMI, outcome)
    if "No devices were found" in printed:
        return Reading(source=_SMI)
    rows = [list(map(str.strip, line.split(","))) for line in outcome.stdout.splitlines() if "," in line]
    rows = [row for row in rows if _field(rf"{_DRIVER}|\[?N/A\]?", row)]
    # 14 only warns that the infoROM is corrupt.
    if rows and outcome.status in (0, 14):
        return Reading(
            source=_SMI, gpus=tuple(map(_listed_gpu, rows)), driver=_field(_DRIVER, rows[0]) or None
        )
    if not outcome.status:
        return Reading(source=_SMI, fault=Fault("it lists no GPU, and gives no reason"))
    # Some releases exit with 255 whatever the cause.
    return Reading(source=_SMI, fault=_fault(_SMI, 18 if "version mismatch" in printed else outcome.status))


def _listed_gpu(row: list[str]) -> NvidiaGpu:
    mebibytes = int(_field("[0-9]{1,9} MiB", row).partition(" ")[0] or 0)
    return NvidiaGpu(_field(r"[0-9]{1,2}\.[0-9]", row), _field("GPU-.+", row), memory=mebibytes * 2**20)


def parse_smi_banner(banner: str) -> tuple[str | None, str | None]:
    """Find the driver's version and its CUDA's. The first number is the tool's own; 610 renamed the others::

    | NVIDIA-SMI 570.133.07   Driver Version: 570.133.07   CUDA Version: 12.8 |
    | NVIDIA-SMI 610.43.02    KMD Version: 610.43.02   CUDA UMD Version: 13.3 |
    """
    return (
        _first(rf"(?:Driver|KMD) Version: *({_DRIVER})", banner),
        _first(r"CUDA (?:UMD )?Version: *([0-9]+\.[0-9])", banner),
    )


def ask_kernel(host: Host) -> Reading:
    """Read the kernel module's version. It says nothing of which GPUs this process may use."""
    for path in ("sys/module/nvidia/version", "proc/driver/nvidia/version"):
        if driver := parse_kernel_version(host.read(path)):
            return Reading(source=f"/{path}", driver=driver)
    return _ABSENT


def parse_kernel_version(text: str) -> str | None:
    """Find the version, which stands alone or in a line such as::

    NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  550.144.03  Release Build
    """
    return _first(rf"(?<!\S){_DRIVER}(?!\S)", text.partition("\n")[0])


def _folders(host: Host) -> tuple[str, ...]:
    """List where the driver's programs and libraries may lie without being on any search path."""
    if host.os == "windows":
        programs = host.environ.get("PROGRAMFILES", r"C:\Program Files")
        return (os.path.join(programs, "NVIDIA Corporation", "NVSMI"),)
    # WSL2, then Google's Kubernetes.
    return ("usr/lib/wsl/lib", "usr/local/nvidia/lib64", "usr/local/nvidia/bin")


def _stopped(source: str, outcome: Completed) -> Reading:
    fault = Fault(f"it {outcome.failure}", "reset the GPU or reboot", proves_gpu=True)
    return Reading(source=source, fault=fault, state="timed out" if outcome.status is None else "crashed")


def _fault(source: str, status: int) -> Fault:
    fault = (_LIBCUDA_FAULTS if source == "libcuda" else _NVML_FAULTS).get(status, Fault("it failed"))
    return attrs.evolve(fault, problem=f"{fault.problem} (error {status})")


def _field(pattern: str, row: list[str]) -> str:
    return next((field for field in row if re.fullmatch(pattern, field)), "")


def _first(pattern: str, text: str) -> str | None:
    return next(iter(re.findall(pattern, text)), None)
