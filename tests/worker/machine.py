"""A machine made of files: a sysfs tree, device files, stub libraries and programs that replay output."""

import os
import shlex
from pathlib import Path

from agent_torch.worker.detection import find_accelerator
from agent_torch.worker.host import Host
from tests.doctor.libraries import compile_library

LIBCUDA, NVML = "libcuda.so.1", "libnvidia-ml.so.1"


def compile_driver_stubs(folder):
    source = Path(__file__).with_name("driver_stub.c").read_text()
    compile_library(folder / LIBCUDA, source, "-lc")
    compile_library(folder / NVML, source, "-lc", "-DNVML")
    return folder


class Machine:
    def __init__(self, root, stubs):
        self.root, self._stubs = root, stubs
        library_path = [str(root / "lib"), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
        self.environ = {"PATH": str(root / "bin"), "LD_LIBRARY_PATH": ":".join(library_path)}
        # An empty file ends the loader's search, so the tests also pass where there is a real driver.
        self.write(f"lib/{LIBCUDA}")
        self.write(f"lib/{NVML}")

    def write(self, path, text=""):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        return file

    def libcuda(self, gpus="", status=0, version=12040, folder="lib"):
        self._library(LIBCUDA, folder, "CUDA", GPUS=gpus, STATUS=status, VERSION=version)

    def nvml(self, gpus="", status=0, version=12040, driver="550.90.07", folder="lib"):
        self._library(NVML, folder, "NVML", GPUS=gpus, STATUS=status, VERSION=version, DRIVER=driver)

    def program(self, name, *replies, folder="bin"):
        """Each reply is a shell pattern for the arguments, the output and the exit status."""
        cases = "".join(
            f"{pattern}) printf '%s\\n' {shlex.quote(output)}; exit {status};;\n"
            for pattern, output, status in replies
        )
        self.write(f"{folder}/{name}", f'#!/bin/sh\ncase "$*" in\n{cases}esac\n').chmod(0o755)

    def pci(self, ids, kind="030000", driver=None, render=None, address=None, subsystem="0000"):
        bus = self.root / "sys/bus/pci/devices"
        folder = bus / (address or f"0000:{len(list(bus.glob('*'))):02x}:00.0")
        vendor, device = ids.split(":")
        for name, value in {
            "vendor": vendor,
            "device": device,
            "class": kind,
            "subsystem_device": subsystem,
        }.items():
            self.write(folder / name, f"0x{value}\n")
        if driver:
            (folder / "driver").symlink_to(f"../../../bus/pci/drivers/{driver}")
        if render:
            (folder / f"drm/renderD{render}").mkdir(parents=True)

    def kfd(self, *versions):
        """A processor's node, then one for each ``gfx_target_version``."""
        nodes = "sys/class/kfd/kfd/topology/nodes"
        self.write(
            f"{nodes}/0/properties", "cpu_cores_count 64\nsimd_count 0\ngfx_target_version 0\nvendor_id 0\n"
        )
        for node, version in enumerate(versions, 1):
            self.write(
                f"{nodes}/{node}/properties",
                f"cpu_cores_count 0\nsimd_count 440\ngfx_target_version {version}\nvendor_id 4098\n"
                f"drm_render_minor {127 + node}\nunique_id {0xABC0000000000000 + node}\n",
            )

    def find(self, system="linux", time_limit=60, **variables):
        environ = {**self.environ, **variables}
        return find_accelerator(Host(os=system, environ=environ, root=self.root, time_limit=time_limit))

    def _library(self, name, folder, prefix, **settings):
        self.write(f"{folder}/{name}").write_bytes((self._stubs / name).read_bytes())
        self.environ.update({f"STUB_{prefix}_{key}": str(value) for key, value in settings.items()})
