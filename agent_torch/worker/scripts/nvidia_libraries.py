"""Prints what NVML or libcuda says. Either may crash or hang, so each gets a process.

The arguments are its name, and folders to try where the system's loader does not find it.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import sys
from typing import Any, Callable, ContextManager

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_NVML_NO_PERMISSION = 4


class CallError(Exception):
    """Its argument is the library's status code."""


def call(function: Any, *arguments: object) -> None:
    if status := function(*arguments):
        raise CallError(status)


def number(function: Any, *arguments: object) -> int:
    """Calls a function whose first parameter receives an int."""
    result = ctypes.c_int()
    call(function, ctypes.byref(result), *arguments)
    return result.value


def text(function: Any, *arguments: object) -> str:
    """Calls a function whose last two parameters are a buffer and its size."""
    result = ctypes.create_string_buffer(96)
    call(function, *arguments, result, len(result))
    return result.value.decode(errors="replace")


def optional() -> ContextManager[None]:
    """For a fact that a library may be too old for, or a device may not support."""
    return contextlib.suppress(AttributeError, CallError)


def ask_nvml(nvml: ctypes.CDLL, answer: dict[str, Any]) -> None:
    call(nvml.nvmlInit_v2)
    answer["driver"] = text(nvml.nvmlSystemGetDriverVersion)
    with optional():
        # Not the _v2, which fails without libcuda: just where NVML's answer counts.
        answer["cuda"] = number(nvml.nvmlSystemGetCudaDriverVersion)
    for index in range(number(nvml.nvmlDeviceGetCount_v2)):
        handle, major, minor = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
        status = nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle))
        if status == _NVML_NO_PERMISSION:  # A control group keeps it for another job.
            continue
        if status:
            raise CallError(status)
        call(nvml.nvmlDeviceGetCudaComputeCapability, handle, ctypes.byref(major), ctypes.byref(minor))
        uuid = name = ""
        with optional():
            uuid = text(nvml.nvmlDeviceGetUUID, handle)
            name = text(nvml.nvmlDeviceGetName, handle)
        total_free_used = (ctypes.c_ulonglong * 3)()
        with optional():
            call(nvml.nvmlDeviceGetMemoryInfo, handle, total_free_used)
        answer["gpus"].append([f"{major.value}.{minor.value}", uuid, name, total_free_used[0]])


def ask_libcuda(cuda: ctypes.CDLL, answer: dict[str, Any]) -> None:
    call(cuda.cuInit, 0)
    answer["cuda"] = number(cuda.cuDriverGetVersion)
    for index in range(number(cuda.cuDeviceGetCount)):
        device = number(cuda.cuDeviceGet, index)
        major = number(cuda.cuDeviceGetAttribute, _CAPABILITY_MAJOR, device)
        minor = number(cuda.cuDeviceGetAttribute, _CAPABILITY_MINOR, device)
        name = ctypes.create_string_buffer(96)
        with optional():
            call(cuda.cuDeviceGetName, name, len(name), device)
        memory = ctypes.c_size_t()
        with optional():
            call(cuda.cuDeviceTotalMem_v2, ctypes.byref(memory), device)
        answer["gpus"].append([f"{major}.{minor}", "", name.value.decode(errors="replace"), memory.value])


def load(filename: str) -> ctypes.CDLL | None:
    for folder in ["", *sys.argv[2:]]:
        try:
            return ctypes.CDLL(os.path.join(folder, filename))
        except OSError:
            continue
    return None


def report(name: str, filename: str, ask: Callable[[ctypes.CDLL, dict[str, Any]], None]) -> None:
    def send(answer: object) -> None:
        print("\nagent-torch-answer:" + json.dumps({name: answer}), flush=True)

    send({"unfinished": True})
    library = load(filename)
    answer: dict[str, Any] = {"gpus": []}
    try:
        if library:
            ask(library, answer)
    except CallError as error:
        answer["status"] = error.args[0]
    except AttributeError:  # It is too old to have a function that we need.
        library = None
    send(answer if library else None)


if __name__ == "__main__":
    windows = os.name == "nt"
    if sys.argv[1] == "NVML":
        report("NVML", "nvml.dll" if windows else "libnvidia-ml.so.1", ask_nvml)
    else:
        report("libcuda", "nvcuda.dll" if windows else "libcuda.so.1", ask_libcuda)
