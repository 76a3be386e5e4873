"""The GPUs that a shared object has kernels for, read from NVIDIA's fat binaries or AMD's offload bundles."""

from __future__ import annotations

import mmap
import re
import struct
from pathlib import Path
from typing import Any, Iterable, Iterator

from agent_torch.compat.elf import ElfError, find_section, mapped
from agent_torch.model.contents import Kernels

_CONTAINER_MAGIC = struct.pack("<I", 0xBA55ED50)
_CONTAINER = struct.Struct("<6xHQ")  # size of this header, size of its entries
_ENTRY = struct.Struct("<H2xIQ12xI8xQ")  # kind, size of this header, size of the code, target, flags
_PTX, _MACHINE_CODE = 1, 2
_ONE_CHIP, _ONE_FAMILY = 0x100000, 0x200000

_BUNDLE_MAGIC, _COMPRESSED_BUNDLE_MAGIC = b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB"
_BUNDLE = struct.Struct("<24xQ")  # count of entries
_BUNDLED = struct.Struct("<QQQ")  # offset and size of the code, size of the name that follows
_AMD_NAME = re.compile(rb"hip(?:v4)?-amdgcn-amd-amdhsa--?(gfx[0-9a-f]{3,4})(?::[a-z]+[+-])*")

_NOT_PADDING = re.compile(rb"[^\0]")


class _Section:
    """Reads that stay within one section."""

    def __init__(self, data: bytes | mmap.mmap, span: range) -> None:
        if not span:
            raise ElfError("its kernels are kept in another file")
        self._data, self._span = data, span

    def next_item(self, position: int | None = None) -> int | None:
        """Where the section goes on after the linker's padding, if it does."""
        start = self._span.start if position is None else min(position, self._span.stop)
        found = _NOT_PADDING.search(self._data, start, self._span.stop)
        return found.start() if found else None

    def read(self, position: int, size: int) -> bytes:
        if position + size > self._span.stop:
            raise ElfError("its kernels are cut short")
        return self._data[position : position + size]

    def record(self, layout: struct.Struct, position: int) -> tuple[Any, ...]:
        return layout.unpack(self.read(position, layout.size))


def read_kernels(path: Path, kind: str) -> Kernels:
    with mapped(path) as data:
        return parse_kernels(data, kind)


def parse_kernels(data: bytes | mmap.mmap, kind: str) -> Kernels:
    """Every target that any kernel has, for ``cuda`` or ``rocm``. Raises ElfError if some are unknown."""
    span = find_section(data, ".nv_fatbin" if kind == "cuda" else ".hip_fatbin")
    if span is None:
        return Kernels(())
    section = _Section(data, span)
    if kind != "cuda":
        return Kernels(_in_order(_amd_targets(section)))
    entries = set(_nvidia_entries(section))
    return Kernels(
        code=_in_order(target for form, target in entries if form == _MACHINE_CODE),
        ptx=_in_order(target for form, target in entries if form == _PTX),
    )


def merged(kernels: Iterable[Kernels]) -> Kernels:
    """The targets that any of them has."""
    every = list(kernels)
    return Kernels(
        code=_in_order(target for part in every for target in part.code),
        ptx=_in_order(target for part in every for target in part.ptx),
    )


def _in_order(targets: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(targets), key=lambda target: (len(target.partition(".")[0]), target)))


def _nvidia_entries(section: _Section) -> Iterator[tuple[int, str]]:
    """The form and the target of each entry. There is a container for each source file."""
    start = section.next_item()
    while start is not None:
        header_size, size = section.record(_CONTAINER, start)
        if section.read(start, len(_CONTAINER_MAGIC)) != _CONTAINER_MAGIC or header_size < _CONTAINER.size:
            raise ElfError("its kernels are in a format that is unknown")
        position, end = start + header_size, start + header_size + size
        while position < end:
            form, header_size, size, number, flags = section.record(_ENTRY, position)
            position += header_size + size
            if header_size < _ENTRY.size or position > end or not 10 <= number < 1000:
                raise ElfError("its kernels are in a format that is unknown")
            suffix = "a" if flags & _ONE_CHIP else "f" if flags & _ONE_FAMILY else ""
            yield form, f"{number // 10}.{number % 10}{suffix}"
        start = section.next_item(end)


def _amd_targets(section: _Section) -> Iterator[str]:
    """The targets in names such as ``hipv4-amdgcn-amd-amdhsa--gfx90a:xnack-``, bundle by bundle."""
    start = section.next_item()
    while start is not None:
        if section.read(start, len(_COMPRESSED_BUNDLE_MAGIC)) == _COMPRESSED_BUNDLE_MAGIC:
            raise ElfError("its kernels are compressed")
        if section.read(start, len(_BUNDLE_MAGIC)) != _BUNDLE_MAGIC:
            raise ElfError("its kernels are in a format that is unknown")
        (count,) = section.record(_BUNDLE, start)
        position = end = start + _BUNDLE.size
        for _ in range(count):
            offset, size, name_size = section.record(_BUNDLED, position)
            name = section.read(position + _BUNDLED.size, name_size)
            position += _BUNDLED.size + name_size
            end = max(end, position, start + offset + size)
            if target := _AMD_NAME.fullmatch(name):
                yield target[1].decode()
            elif not name.startswith(b"host-"):  # Such as SPIR-V, or gfx11-generic.
                raise ElfError("its kernels have a generic target")
        start = section.next_item(end)
