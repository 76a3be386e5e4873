"""Environment markers, evaluated for a worker and never for the machine that we run on."""

from __future__ import annotations

import functools

from agent_torch.model.worker import Worker

_SYSTEMS = {
    "linux": ("posix", "linux", "Linux"),
    "windows": ("nt", "win32", "Windows"),
    "macos": ("posix", "darwin", "Darwin"),
}
_MACHINES = {("windows", "x86_64"): "AMD64", ("windows", "aarch64"): "ARM64", ("macos", "aarch64"): "arm64"}
_MAX_LENGTH = 20_000


@functools.lru_cache(maxsize=4096)
def applies(marker: str, worker: Worker, extra: str = "") -> bool | None:
    """None for a marker that is malformed or cannot be evaluated."""
    if not marker:
        return True
    from packaging.markers import Marker

    try:
        return (
            Marker(marker).evaluate({**_environment(worker), "extra": extra})
            if len(marker) < _MAX_LENGTH
            else None
        )
    except (ValueError, KeyError, SyntaxError, RecursionError):
        return None


def _environment(worker: Worker) -> dict[str, str]:
    os_name, platform, system = _SYSTEMS[worker.os]
    full_version = ".".join([*worker.python.split("."), "0"][:3])
    return {
        "os_name": os_name,
        "sys_platform": platform,
        "platform_system": system,
        "platform_machine": _MACHINES.get((worker.os, worker.arch), worker.arch),
        "platform_release": "0",
        "platform_version": "",
        "platform_python_implementation": "CPython",
        "implementation_name": "cpython",
        "implementation_version": full_version,
        "python_version": full_version.rpartition(".")[0],
        "python_full_version": full_version,
    }
