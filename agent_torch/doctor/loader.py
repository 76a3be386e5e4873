"""A dry run of glibc's dynamic loader: which files an import would load, and which it would not find."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import os
import re
from pathlib import Path
from typing import Iterator, Literal, Mapping, Sequence

import attrs

from agent_torch.compat.elf import ElfError, Linkage, Symbols, read_linkage, read_symbols
from agent_torch.environment.interpreter import Interpreter
from agent_torch.worker.host import Host

_SYSTEM_FOLDERS = (
    *(f"{top}/{arch}-linux-gnu" for top in ("/lib", "/usr/lib") for arch in ("x86_64", "aarch64")),
    *("/lib64", "/usr/lib64", "/lib", "/usr/lib"),
)
_LIBTORCH = re.compile(r"lib(c10(_[a-z]+)?|torch(_(cpu|cuda\w*|hip|xpu|python|nvshmem))?)\.so")
_GPU_LIBRARY = re.compile(
    r"lib(cu(dart|blas|dnn|fft|file|pti|rand|solver|sparse)|nccl|nv(rtc|JitLink|ToolsExt|shmem)"
    r"|amdhip64|hip|roc(blas|fft|rand|solver|sparse|tx)|rccl|MIOpen|sycl)\w*\.so"
)
_PRINT_MAPS = "print(open('/proc/self/maps', encoding='ascii', errors='replace').read())"


@attrs.frozen
class Library:
    path: Path
    linkage: Linkage

    def expand(self, folders: Sequence[str]) -> list[str]:
        origin = str(self.path.parent)
        return [folder.replace("${ORIGIN}", origin).replace("$ORIGIN", origin) for folder in folders]

    @property
    def rpath(self) -> list[str]:
        """Unlike a RUNPATH, it serves what this library loads in turn. A RUNPATH switches it off."""
        return [] if self.linkage.runpath else self.expand(self.linkage.rpath)


@attrs.frozen
class LoadFailure:
    """Why loading fails. ``library`` is at fault, and may be ``hidden`` by a copy on ``LD_LIBRARY_PATH``."""

    cause: Literal["missing", "damaged", "old", "hidden"]
    library: str
    text: str

    @property
    def is_of_backend(self) -> bool:
        return is_libtorch(self.library) or is_gpu_library(self.library)

    @property
    def is_for_plugin(self) -> bool:
        """Whether a library is missing that has nothing to do with torch's build, such as FFmpeg's."""
        return self.cause == "missing" and not self.is_of_backend


class Loader:
    """Starts with what the interpreter has loaded once its start-up files have run.

    ``last_resort`` holds folders that the importing code searches by itself.
    """

    def __init__(
        self, interpreter: Interpreter, environ: Mapping[str, str], last_resort: Sequence[Path]
    ) -> None:
        host = Host(os="linux", environ=environ, time_limit=60)
        self._library_path = re.findall("[^:;]+", environ.get("LD_LIBRARY_PATH", ""))
        self._last_resort = last_resort
        self._system = parse_ldconfig(host.output_of("ldconfig", "-p", also_in=("sbin", "usr/sbin")))
        self._loaded: dict[str, Library] = {}
        self._preloadable: Mapping[str, Path] = {}
        # For a library on LD_LIBRARY_PATH, the copy that would have been loaded without it.
        self._hidden: dict[Path, Path] = {}
        self._program_rpath: list[str] = []
        # A loader and its branches read each file once.
        self._read = functools.lru_cache(maxsize=None)(lambda path: Library(path, read_linkage(path)))
        self._symbols = functools.lru_cache(maxsize=None)(_symbols_if_any)

        with contextlib.suppress(ElfError):  # It may be a wrapper script.
            self._program_rpath = self._read(Path(interpreter.executable).resolve()).rpath
        for path in parse_maps(host.output_of(interpreter.executable, "-c", _PRINT_MAPS)):
            with contextlib.suppress(ElfError):
                self._add(self._read(path))

    def branch(self, preloadable: Mapping[str, Path]) -> Loader:
        """Make a loader that goes on from here, and whose loads leave this one as it is.

        preloadable: libraries, by name, that Python code may load before they are needed.
        """
        branch = copy.copy(self)
        branch._loaded, branch._preloadable = dict(self._loaded), preloadable
        return branch

    def load(self, path: Path) -> list[LoadFailure]:
        """Load a file and, breadth first, all that it needs."""
        try:
            root = self._read(path)
        except ElfError as error:
            return [_damaged(path, error)]
        self._add(root)
        failures: dict[str, LoadFailure] = {}
        waiting = collections.deque([(root, self._program_rpath)])
        while waiting:
            library, inherited = waiting.popleft()
            rpath = [*library.rpath, *inherited]
            for name in library.linkage.needed:
                found = self._loaded.get(name) or self._find(name, library, rpath)
                if isinstance(found, LoadFailure):
                    failures.setdefault(name, found)
                    continue
                if name not in self._loaded:
                    self._add(found, name)
                    waiting.append((found, rpath))
                if outdated := _outdated(library, name, found) or self._hiding(library, name, found):
                    failures.setdefault(name, outdated)
        return list(failures.values())

    def unresolved(self, symbols: frozenset[str], siblings: Sequence[Path]) -> frozenset[str]:
        """Find the symbols that neither a loaded library nor one of ``siblings`` exports."""
        paths = {library.path for library in self._loaded.values()}
        for path in (*sorted(paths, key=lambda path: not is_libtorch(path.name)), *siblings):
            if not symbols:
                break
            symbols -= self._symbols(path).exported
        return symbols

    def can_find(self, pattern: str) -> bool:
        """Whether a library with such a name is loaded, or could be opened by name."""
        folders = [*self._library_path, *self._program_rpath, *_SYSTEM_FOLDERS]
        is_known = any(Path(name).match(pattern) for name in (*self._loaded, *self._system))
        return is_known or any(any(Path(folder).glob(pattern)) for folder in folders)

    def _hiding(self, user: Library, name: str, found: Library) -> LoadFailure | None:
        """Find a symbol that only the hidden copy has. NVIDIA adds symbols without a new symbol version."""
        hidden = self._hidden.get(found.path)
        if hidden is None or not (exported := self._symbols(found.path).exported):
            return None
        lacking = (self._symbols(user.path).required & self._symbols(hidden).exported) - exported
        if not lacking:
            return None
        text = f"{user.path.name} needs {min(lacking)}, which {found.path} lacks, and that hides {hidden}"
        return LoadFailure("hidden", name, text)

    def _add(self, library: Library, *names: str) -> None:
        for name in (*names, library.linkage.soname or str(library.path)):
            self._loaded.setdefault(name, library)

    def _find(self, name: str, user: Library, rpath: Sequence[str]) -> Library | LoadFailure:
        files = filter(os.path.isfile, self._candidates(name, user, rpath))
        for path in files:
            try:
                library = self._read(path)
            except ElfError as error:
                if _is_32_bit(path):
                    continue
                return _damaged(path, error)
            if library.linkage.machine != user.linkage.machine:
                continue
            if path.parent in map(Path, self._library_path):
                # The last is a package's own, where the system has one too.
                self._hidden.update((path, other) for other in files if not other.samefile(path))
            return library
        return LoadFailure("missing", name, f"{user.path.name} needs {name}, which is not found")

    def _candidates(self, name: str, user: Library, rpath: Sequence[str]) -> Iterator[Path]:
        runpath = user.expand(user.linkage.runpath)
        (name,) = user.expand([name])
        folders = [*([] if runpath else rpath), *self._library_path, *runpath]
        yield from (Path(folder, name) for folder in folders)
        yield from self._system.get(name, [])
        yield from (Path(folder, name) for folder in _SYSTEM_FOLDERS)
        if name in self._preloadable:
            yield self._preloadable[name]
        # torch opens its own CUDA major there, and not one that an earlier torch has left behind.
        stem, versioned, _ = name.partition(".so.")
        if not (versioned and any(loaded.startswith(stem + versioned) for loaded in self._loaded)):
            yield from (folder / name for folder in self._last_resort)


def is_libtorch(name: str) -> bool:
    """Whether a library is torch's own, which libtorchaudio.so and the like are not."""
    return bool(_LIBTORCH.fullmatch(name))


def is_gpu_library(name: str) -> bool:
    """Whether a library is part of a vendor's runtime, as a GPU build of torch loads it."""
    return bool(_GPU_LIBRARY.match(name))


def parse_ldconfig(listing: str) -> dict[str, list[Path]]:
    """Read the system's libraries by name, from lines such as::

    libz.so.1 (libc6,x86-64) => /lib/x86_64-linux-gnu/libz.so.1
    """
    libraries: dict[str, list[Path]] = {}
    for name, path in re.findall(r"^\s+(\S+) \(.*\) => (/.+)$", listing, re.MULTILINE):
        libraries.setdefault(name, []).append(Path(path))
    return libraries


def parse_maps(maps: str) -> list[Path]:
    """List the files that a process has mapped, from lines such as::

    7f0c5e200000-7f0c5e226000 r--p 00000000 fe:00 1234    /usr/lib/x86_64-linux-gnu/libc.so.6
    """
    return [Path(path) for path in dict.fromkeys(re.findall(r"^(?:\S+ +){5}(/.+)$", maps, re.MULTILINE))]


def _symbols_if_any(path: Path) -> Symbols:
    try:
        return read_symbols(path)
    except ElfError:  # Its symbol table is out of our reach, so it cannot vouch for any.
        return Symbols(frozenset(), frozenset())


def _outdated(user: Library, name: str, found: Library) -> LoadFailure | None:
    defined = found.linkage.versions_defined
    lacking = user.linkage.versions_needed.get(name, frozenset()) - defined
    # A library without any versions satisfies the loader.
    if not lacking or not defined:
        return None
    newest = max(lacking, key=lambda version: [part.zfill(9) for part in re.split("[._]", version)])
    return LoadFailure("old", name, f"{user.path.name} needs {newest}, which {found.path} is too old to have")


def _damaged(path: Path, error: ElfError) -> LoadFailure:
    return LoadFailure("damaged", path.name, f"{path} cannot be loaded: {error}")


def _is_32_bit(path: Path) -> bool:
    try:
        with open(path, "rb") as file:
            return file.read(5) == b"\x7fELF\x01"
    except OSError:
        return False
