"""What the dynamic loader would read from a shared object, without loading it.

Only 64-bit little-endian files are read: torch has wheels for no others.
"""

from __future__ import annotations

import contextlib
import mmap
import struct
from pathlib import Path
from typing import Any, Iterator, Mapping

import attrs

_IDENTITY = b"\x7fELF\x02\x01"
# The machine; where segments and sections are, and how many; which section holds the sections' names.
_HEADER = struct.Struct("<18xH12xQQ8xH2xHH")
_SEGMENT = struct.Struct("<I4xQQ8xQ16x")  # type, offset, address, size in the file
_SECTION = struct.Struct("<II16xQQ24x")  # name, type, offset, size
_DYNAMIC = struct.Struct("<qQ")  # tag, value
_SYMBOL = struct.Struct("<IBxH16x")  # name, binding and type, section
_VERSIONS_OF_FILE = struct.Struct("<4xIII")  # file, first version, next file
_VERSION_NEEDED = struct.Struct("<4xH2xII")  # flags, name, next
_VERSION_DEFINED = struct.Struct("<12xII")  # names, next
_NAME = struct.Struct("<I")

_PT_LOAD, _PT_DYNAMIC, _SHT_NOBITS, _SHT_DYNSYM = 1, 2, 8, 11
_DT_NULL, _DT_NEEDED, _DT_STRTAB, _DT_SONAME, _DT_RPATH, _DT_RUNPATH = 0, 1, 5, 14, 15, 29
_DT_VERDEF, _DT_VERNEED = 0x6FFFFFFC, 0x6FFFFFFE
_STB_LOCAL, _STB_GLOBAL, _VER_FLG_WEAK = 0, 1, 2
# Records may point at each other's bytes, so a small file could cost quadratic time.
_MAX_READS_PER_BYTE = 16


class ElfError(Exception):
    """The file is not a shared object that we can read."""


@attrs.frozen(kw_only=True)
class Linkage:
    """How a shared object is found and what it loads.

    versions_needed: for each needed library, the symbol versions (``GLIBC_2.35``) that it must define.
    """

    machine: int
    soname: str | None = None
    needed: tuple[str, ...] = ()
    rpath: tuple[str, ...] = ()
    runpath: tuple[str, ...] = ()
    versions_needed: Mapping[str, frozenset[str]] = attrs.field(factory=dict)
    versions_defined: frozenset[str] = frozenset()


@attrs.frozen
class Symbols:
    """Mangled names. ``required`` leaves out weak references, which may stay unresolved."""

    exported: frozenset[str]
    required: frozenset[str]


def read_linkage(path: Path) -> Linkage:
    with mapped(path) as data:
        return parse_linkage(data)


def read_symbols(path: Path) -> Symbols:
    with mapped(path) as data:
        return parse_symbols(data)


def parse_linkage(data: bytes | mmap.mmap) -> Linkage:
    file = _File(data)
    return Linkage(
        machine=file.machine,
        soname=next(iter(file.strings(_DT_SONAME)), None),
        needed=file.strings(_DT_NEEDED),
        rpath=tuple(folder for text in file.strings(_DT_RPATH) for folder in text.split(":")),
        runpath=tuple(folder for text in file.strings(_DT_RUNPATH) for folder in text.split(":")),
        versions_needed=dict(_versions_needed(file)),
        versions_defined=frozenset(_versions_defined(file)),
    )


def parse_symbols(data: bytes | mmap.mmap) -> Symbols:
    file = _File(data)
    exported, required = set(), set()
    for name, info, section in file.symbols():
        binding = info >> 4
        if section and binding != _STB_LOCAL:
            exported.add(file.string(name))
        elif binding == _STB_GLOBAL:
            required.add(file.string(name))
    return Symbols(frozenset(exported), frozenset(required))


def find_section(data: bytes | mmap.mmap, name: str) -> range | None:
    """The positions of a section's bytes, which are none if its content is kept outside the file."""
    return _File(data).section(name)


def is_elf(path: Path) -> bool:
    """Whether a file starts like those that we read, however it goes on."""
    try:
        with open(path, "rb") as file:
            return file.read(len(_IDENTITY)) == _IDENTITY
    except OSError:
        return False


def _versions_needed(file: _File) -> Iterator[tuple[str, frozenset[str]]]:
    for position, (library, first, _) in file.chain(_VERSIONS_OF_FILE, file.offset_of(_DT_VERNEED)):
        versions = [version for _, version in file.chain(_VERSION_NEEDED, position + first)]
        names = frozenset(file.string(name) for flags, name, _ in versions if not flags & _VER_FLG_WEAK)
        yield file.string(library), names


def _versions_defined(file: _File) -> Iterator[str]:
    for position, (names, _) in file.chain(_VERSION_DEFINED, file.offset_of(_DT_VERDEF)):
        yield file.string(*file.record(_NAME, position + names))


@contextlib.contextmanager
def mapped(path: Path) -> Iterator[mmap.mmap]:
    """A file's bytes, of which only those that are used get read."""
    try:
        with open(path, "rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise ElfError(f"it cannot be read: {error.strerror}") from None
    except ValueError:
        raise ElfError("it is empty") from None
    with data:
        yield data


class _File:
    """Reads that stay within the file, and within a budget."""

    def __init__(self, data: bytes | mmap.mmap) -> None:
        if data[: len(_IDENTITY)] != _IDENTITY:
            raise ElfError("it is not a 64-bit little-endian ELF file")
        self._data = data
        self._budget = _MAX_READS_PER_BYTE * len(data)
        header = self.record(_HEADER, 0)
        self.machine, segments_at, self._sections_at, count, self._section_count, self._names_index = header
        segments = list(self._table(_SEGMENT, segments_at, count * _SEGMENT.size))
        self._loaded = [segment[1:] for segment in segments if segment[0] == _PT_LOAD]
        if any(offset + size > len(data) for offset, _, size in self._loaded):
            raise ElfError("it is cut short")
        self._dynamic: dict[int, list[int]] = {}
        for _, offset, _, size in (segment for segment in segments if segment[0] == _PT_DYNAMIC):
            for tag, value in self._table(_DYNAMIC, offset, size):
                if tag == _DT_NULL:
                    break
                self._dynamic.setdefault(tag, []).append(value)
        self._strings_at = self.offset_of(_DT_STRTAB)

    def record(self, layout: struct.Struct, position: int) -> tuple[Any, ...]:
        return layout.unpack(self._bytes(position, layout.size))

    def chain(self, layout: struct.Struct, position: int | None) -> Iterator[tuple[int, tuple[Any, ...]]]:
        """Records whose last field is the distance to the next one, each with its position."""
        while position is not None:
            record = self.record(layout, position)
            yield position, record
            position = position + record[-1] if record[-1] else None

    def symbols(self) -> Iterator[tuple[Any, ...]]:
        for _, section_type, offset, size in self._sections():
            if section_type == _SHT_DYNSYM:
                yield from self._table(_SYMBOL, offset, size)

    def section(self, name: str) -> range | None:
        sections = self._sections()
        if self._names_index >= len(sections):
            return None
        names, terminated = self._bytes(*sections[self._names_index][2:]), f"{name}\0".encode()
        for name_at, section_type, offset, size in sections:
            if not names.startswith(terminated, name_at):
                continue
            if section_type == _SHT_NOBITS:
                return range(0)
            if offset + size > len(self._data):
                raise ElfError("it is cut short")
            return range(offset, offset + size)
        return None

    def offset_of(self, tag: int) -> int | None:
        """Where in the file the table of a dynamic entry lies."""
        if tag not in self._dynamic:
            return None
        target = self._dynamic[tag][0]
        for offset, address, size in self._loaded:
            if address <= target < address + size:
                return int(offset + target - address)
        raise ElfError("it is damaged: a table lies outside its segments")

    def strings(self, tag: int) -> tuple[str, ...]:
        return tuple(map(self.string, self._dynamic.get(tag, [])))

    def string(self, index: int) -> str:
        if self._strings_at is None:
            raise ElfError("it is damaged: it has no string table")
        start = min(self._strings_at + index, len(self._data))
        return self._bytes(start, self._data.find(b"\0", start) - start).decode(errors="replace")

    def _sections(self) -> list[tuple[Any, ...]]:
        return list(self._table(_SECTION, self._sections_at, self._section_count * _SECTION.size))

    def _table(self, layout: struct.Struct, position: int, size: int) -> Iterator[tuple[Any, ...]]:
        return layout.iter_unpack(self._bytes(position, size - size % layout.size))

    def _bytes(self, position: int, size: int) -> bytes:
        if size < 0 or position + size > len(self._data):
            raise ElfError("it is cut short")
        self._budget -= size
        if self._budget < 0:
            raise ElfError("it is damaged: its tables overlap")
        return self._data[position : position + size]
