"""Prints what a Python interpreter is. It runs in the target, which may be as old as 3.6."""

import os
import struct
import sys
import sysconfig

# Start-up files may print too.
MARK = "agent-torch-facts:"


def facts() -> "dict[str, object]":
    base_prefix = getattr(sys, "real_prefix", sys.base_prefix)  # real_prefix: virtualenv before 20
    return {
        "executable": sys.executable,
        "implementation": sys.implementation.name,
        "version": ".".join(map(str, sys.version_info[:3])),
        "free_threaded": bool(sysconfig.get_config_var("Py_GIL_DISABLED")),
        "platform": sys.platform,
        "machine": _machine(),
        "glibc": _glibc(),
        "macos": _macos() if sys.platform == "darwin" else None,
        "prefix": sys.prefix,
        "base_prefix": base_prefix,
        "site_packages": sysconfig.get_path("purelib"),
        "platform_packages": sysconfig.get_path("platlib"),
        "libdir": sysconfig.get_config_var("LIBDIR"),
        "path": [entry for entry in sys.path if entry != os.path.dirname(os.path.abspath(__file__))],
    }


def _machine() -> str:
    # The interpreter's, not the processor's: it may be emulated, or a 32-bit program.
    if sys.platform == "win32":
        machine = sysconfig.get_platform().rpartition("-")[2]
    else:
        machine = os.uname().machine
    return machine if struct.calcsize("P") == 8 else "32-bit " + machine


def _glibc() -> "str | None":
    if sys.platform != "linux":
        return None
    try:
        return (os.confstr("CS_GNU_LIBC_VERSION") or "").split()[1]
    except (IndexError, OSError, ValueError):
        return None


def _macos() -> str:
    import platform
    import subprocess

    version = platform.mac_ver()[0]
    if version != "10.16":
        return version
    # That is what every later macOS tells a program built with an old SDK.
    command = ["/usr/bin/sw_vers", "-productVersion"]
    return subprocess.check_output(command, env={"SYSTEM_VERSION_COMPAT": "0"}).decode().strip()


if __name__ == "__main__":
    # A literal, because importing json would double the time that this takes.
    print("\n" + MARK + ascii(facts()))
