"""The places that know of NVIDIA GPUs. Each gives a reading, and ``nvidia`` weighs them."""

from __future__ import annotations

import os
import re
import sys
import time
from pathlib import Path

import attrs

from agent_torch.environment.programs import Completed, Running
from agent_torch.worker.host import Host

_SCRIPT = Path(__file__).parent / "scripts" / "nvidia_libraries.py"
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
    """What one source says. ``timed_out`` marks a fault that a slow but sound driver causes too."""

    source: str
    gpus: tuple[NvidiaGpu, ...] = ()
    driver: str | None = None
    driver_cuda: str | None = None
    fault: Fault | None = None
    timed_out: bool = False
    has_crashed: bool = False

    @property
    def lists_gpus(self) -> bool:
        return bool(self.gpus) and not self.fault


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


def ask_libraries(host: Host) -> dict[str, Reading]:
    """Ask both at once. Once libcuda has listed the GPUs, NVML would add only the driver's version."""

    def started(library: str) -> Running:
        folders = [str(host.root / name) for name in _folders(host)]
        return Running([sys.executable, "-I", "-S", str(_SCRIPT), library, *folders], host.environ)

    deadline = time.monotonic() + host.time_limit
    try:
        with started("NVML") as nvml, started("libcuda") as libcuda:
            libcuda.wait(host.time_limit)
            readings = parse_libraries(libcuda.outcome(host.time_limit))
            left = deadline - time.monotonic()
            has_gpus = any(reading.gpus for reading in readings.values())
            nvml.wait(min(left, _NVML_GRACE_SECONDS) if has_gpus else left)
            return {**parse_libraries(nvml.outcome(host.time_limit)), **readings}
    except OSError:
        return {}


def parse_libraries(outcome: Completed) -> dict[str, Reading]:
    """A reading for each of ``NVML`` and ``libcuda`` that could be loaded."""
    readings = {}
    for source, answer in outcome.answers.items():
        if answer is None:
            continue
        if answer.get("unfinished"):
            readings[source] = _stopped(source, outcome)
            continue
        status, cuda = answer.get("status"), answer.get("cuda")
        known = _LIBCUDA_FAULTS if source == "libcuda" else _NVML_FAULTS
        readings[source] = Reading(
            source=source,
            gpus=tuple(NvidiaGpu(*gpu) for gpu in answer["gpus"]),
            driver=_first(_DRIVER, answer.get("driver", "")),
            driver_cuda=f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None,
            fault=None if status in (None, *_NO_DEVICE[source]) else _fault(known, status),
        )
    return readings


def ask_smi(host: Host) -> Reading | None:
    """None if nvidia-smi is not installed."""

    def query(fields: str) -> Completed | None:
        return host.run(
            "nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader", also_in=_folders(host)
        )

    outcome = query("uuid,driver_version,compute_cap,memory.total")
    if outcome and outcome.status == 2:  # The tool of driver 470 does not know compute_cap.
        outcome = query("uuid,driver_version,memory.total")
    if outcome is None:
        return None
    reading = parse_smi_query(outcome)
    if reading.driver or not reading.gpus:
        return reading
    banner = host.run("nvidia-smi", also_in=_folders(host))
    driver, driver_cuda = parse_smi_banner(banner.stdout if banner else "")
    return attrs.evolve(reading, driver=driver, driver_cuda=driver_cuda)


def parse_smi_query(outcome: Completed) -> Reading:
    """One line for each GPU. Any field may be ``[N/A]``, and warnings may come between the lines::

    GPU-5c2d1f0e-8a31-4c4b-9d7e-0123456789ab, 550.90.07, 8.0, 40960 MiB
    """
    source, printed = "nvidia-smi", outcome.stdout + outcome.stderr
    if outcome.status is None or outcome.status < 0:
        return _stopped(source, outcome)
    if "No devices were found" in printed:
        return Reading(source=source)
    rows = [[field.strip() for field in line.split(",")] for line in outcome.stdout.splitlines()]
    rows = [row for row in rows if len(row) > 1 and _field(rf"{_DRIVER}|\[?N/A\]?", row)]
    only_warns = rows and outcome.status == 14  # The infoROM is corrupt.
    if outcome.status and not only_warns:
        # Some releases exit with 255 whatever the cause.
        status = 18 if "version mismatch" in printed else outcome.status
        return Reading(source=source, fault=_fault(_NVML_FAULTS, status))
    if not rows:
        return Reading(source=source, fault=Fault("it lists no GPU, and gives no reason"))
    return Reading(
        source=source,
        gpus=tuple(map(_listed_gpu, rows)),
        driver=_field(_DRIVER, rows[0]) or None,
    )


def _listed_gpu(row: list[str]) -> NvidiaGpu:
    mebibytes = _field("[0-9]{1,9} MiB", row).partition(" ")[0]
    return NvidiaGpu(
        _field(r"[0-9]{1,2}\.[0-9]", row), _field("GPU-.+", row), memory=int(mebibytes or 0) * 2**20
    )


def parse_smi_banner(banner: str) -> tuple[str | None, str | None]:
    """The driver's version and its CUDA's. The first number is the tool's own; 610 renamed the others::

    | NVIDIA-SMI 570.133.07   Driver Version: 570.133.07   CUDA Version: 12.8 |
    | NVIDIA-SMI 610.43.02    KMD Version: 610.43.02   CUDA UMD Version: 13.3 |
    """
    return (
        _first(rf"(?:Driver|KMD) Version: *({_DRIVER})", banner),
        _first(r"CUDA (?:UMD )?Version: *([0-9]+\.[0-9])", banner),
    )


def ask_kernel(host: Host) -> Reading | None:
    """The kernel module's version. It says nothing of which GPUs this process may use."""
    for path in ("sys/module/nvidia/version", "proc/driver/nvidia/version"):
        if driver := parse_kernel_version(host.read(path)):
            return Reading(source=f"/{path}", driver=driver)
    return None


def parse_kernel_version(text: str) -> str | None:
    """A bare version, or::

    NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  550.144.03  Release Build
    """
    return _first(rf"(?<!\S){_DRIVER}(?!\S)", text.partition("\n")[0])


def _folders(host: Host) -> tuple[str, ...]:
    """Where the driver's programs and libraries may lie without being on any search path."""
    if host.os == "windows":
        programs = host.environ.get("PROGRAMFILES", r"C:\Program Files")
        return (os.path.join(programs, "NVIDIA Corporation", "NVSMI"),)
    # WSL2, then Google's Kubernetes.
    return ("usr/lib/wsl/lib", "usr/local/nvidia/lib64", "usr/local/nvidia/bin")


def _stopped(source: str, outcome: Completed) -> Reading:
    fault = Fault(f"it {outcome.failure}", "reset the GPU or reboot", proves_gpu=True)
    return Reading(
        source=source, fault=fault, timed_out=outcome.status is None, has_crashed=outcome.status is not None
    )


def _fault(known: dict[int, Fault], status: int) -> Fault:
    fault = known.get(status, Fault("it failed"))
    return attrs.evolve(fault, problem=f"{fault.problem} (error {status})")


def _field(pattern: str, row: list[str]) -> str:
    return next((field for field in row if re.fullmatch(pattern, field)), "")


def _first(pattern: str, text: str) -> str | None:
    return next(iter(re.findall(pattern, text)), None)
