"""Finding the extensions: the installed distributions that have shared objects linked to torch."""

from __future__ import annotations

import ast
import contextlib
import csv
import os
import re
from pathlib import Path
from typing import Iterable, Iterator, Mapping, Sequence

import attrs

from agent_torch.compat.elf import ElfError, is_elf, read_linkage
from agent_torch.doctor.examined import Examined
from agent_torch.doctor.loader import is_gpu_library, is_libtorch
from agent_torch.environment.distributions import Distribution, text_if_any
from agent_torch.environment.interpreter import Interpreter
from agent_torch.facts.stack import PROJECTS, XLA, library_kind
from agent_torch.model.requires import declared
from agent_torch.model.wheel import Installed

# The files that importing each package loads. Optional ones, such as codecs, are left out.
_LISTED = {row.name: row.libraries for row in PROJECTS if row.libraries}
_SHARED_OBJECT = re.compile(r"\.so(\.\d+)*$")
_MODULE_TAG = re.compile(r"\.cpython-(\d+t?)[a-z]*-([a-z0-9_]+)-[a-z-]+\.so$")
# What tells the builds of one library apart: a back end, an ABI, or the number of a release or a GPU.
_VARIANT = re.compile(
    r"cpu|gpu|cuda|rocm|hip|xpu|cu(?=\d)|true|false|\d+[af]?(?![a-z])|[\d._+-]", re.IGNORECASE
)
_FINDER_MAPPING = re.compile(r"^MAPPING\b[^=\n]*= (\{.*\})$", re.MULTILINE)


@attrs.frozen
class CompiledPackage:
    """A distribution that is compiled against torch.

    parts: its files that link torch, in groups whose names differ only by a number or a back end.
    siblings: its shared objects that may have been loaded for their symbols.
    preloadable: libraries, by name, that it or a package that it imports may load before they are needed.
    shims: what it loads before its parts.
    is_listed: the facts name its files, so importing the package is known to load every one.
    """

    package: Installed
    parts: Sequence[Sequence[Path]]
    siblings: Sequence[Path]
    preloadable: Mapping[str, Path]
    shims: Sequence[Path] = ()
    is_listed: bool = False


def find_extensions(environment: Examined) -> Iterator[CompiledPackage]:
    owned = {
        name: _shared_objects(distribution, environment.interpreter)
        for name, distribution in environment.distributions.items()
        if name != "torch" and not library_kind(name)
    }
    # A package that brings a libtorch of its own does not depend on this one.
    owned = {name: files for name, files in owned.items() if all(file.name != "libc10.so" for file in files)}
    # Another package's CUDA runtime is there for that package, which the task may never import.
    anywhere = {
        file.name: file for files in owned.values() for file in files if not is_gpu_library(file.name)
    }
    # torch_xla 2.5 to 2.8 first load stand-ins for torch's CUDA functions, unless CUDA works.
    has_cuda = environment.torch_kind == environment.worker.accelerator == "cuda"
    shims_of = {} if has_cuda else {XLA.name: ["_XLAC_cuda_functions.*so"]}
    for name, files in sorted(owned.items()):
        distribution = environment.distributions[name]
        package = distribution.installed
        if listed := matching_files(distribution, _LISTED.get(name, ())):
            parts, shims = [[file] for file in listed], matching_files(distribution, shims_of.get(name, ()))
            yield CompiledPackage(package, parts, listed, _by_name(listed), shims, is_listed=True)
        elif linked := _linking_torch(files, package):
            yield CompiledPackage(package, _grouped(linked), files, {**anywhere, **_by_name(files)})


def matching_files(distribution: Distribution, patterns: Sequence[str]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(distribution.folder.glob(pattern))]


def are_alternatives(part: Sequence[Path]) -> bool:
    """Whether a package loads only one of these files, as where they are numbered by torch, CUDA or GPU.

    A mere pair of ``_cpu`` and ``_cuda`` does not count: PyG loads the second wherever it is installed.
    """
    return len({tuple(re.findall(r"\d+", str(file))) for file in part}) > 1


def _grouped(files: Iterable[Path]) -> list[list[Path]]:
    groups: dict[str, list[Path]] = {}
    for file in files:
        groups.setdefault(_VARIANT.sub("", str(file)), []).append(file)
    return list(groups.values())


def _linking_torch(files: Iterable[Path], package: Installed) -> list[Path]:
    """List the files that need a library of torch's, and the damaged ones that may."""
    linked, damaged = [], []
    for file in files:
        try:
            if any(map(is_libtorch, read_linkage(file).needed)):
                linked.append(file)
        except ElfError:
            # Others are linker scripts, placeholders, or for another system.
            if is_elf(file):
                damaged.append(file)
    if linked:
        return [*linked, *damaged]
    return damaged if damaged and declared("torch", package.requires) else []


def _by_name(files: Iterable[Path]) -> dict[str, Path]:
    """Index files by the names that they answer to once they are loaded."""
    named = {}
    for file in files:
        with contextlib.suppress(ElfError):
            named[read_linkage(file).soname or file.name] = file
    return named


def _shared_objects(distribution: Distribution, interpreter: Interpreter) -> list[Path]:
    """List those in its RECORD, and those in its folders if it is editable, or has no RECORD."""
    record = text_if_any(distribution.info / "RECORD")
    paths = _recorded(record, ".so", distribution.folder)
    if record:
        pointers = filter(os.path.isfile, _recorded(record, "__editable__", distribution.folder))
        places = [place for pointer in pointers for place in _editable(pointer, distribution)]
    else:
        places = _top_level(distribution, distribution.folder)
    paths += (path for place in places for path in _files_of_module(place))
    usable = (path for path in paths if _SHARED_OBJECT.search(path.name) and _suits(path, interpreter))
    return sorted(set(filter(os.path.isfile, usable)))


def _recorded(record: str, word: str, site: Path) -> list[Path]:
    """List the files of the rows that hold a word. Parsing every row of every RECORD would take seconds."""
    if word not in record:
        return []
    try:
        return [site / row[0] for row in csv.reader(line for line in record.split("\n") if word in line)]
    except csv.Error:
        return []


def _editable(file: Path, distribution: Distribution) -> list[Path]:
    """Find the modules behind a file of setuptools' editable install: a finder, or a list of folders."""
    if file.suffix == ".pth":
        folders = filter(os.path.isabs, text_if_any(file).splitlines())
        return [module for folder in folders for module in _top_level(distribution, Path(folder))]
    if file.suffix == ".py" and (mapping := _FINDER_MAPPING.search(text_if_any(file))):
        with contextlib.suppress(AttributeError, SyntaxError, TypeError, ValueError):
            return list(map(Path, ast.literal_eval(mapping[1]).values()))
    return []


def _top_level(distribution: Distribution, folder: Path) -> list[Path]:
    names = text_if_any(distribution.info / "top_level.txt").split()
    return [folder / name for name in names if name.isidentifier()]


def _files_of_module(module: Path) -> Iterator[Path]:
    """List the files in a package's folder, or the files that a single module may be."""
    if os.path.isdir(module):
        for folder, _, names in os.walk(module):
            yield from (Path(folder, name) for name in names if ".so" in name)
        return
    with contextlib.suppress(OSError, ValueError):
        names = os.listdir(module.parent)
        yield from (module.parent / name for name in names if name.startswith(f"{module.name}."))


def _suits(file: Path, interpreter: Interpreter) -> bool:
    """Whether it is not a module for another Python or processor, as source trees collect them."""
    tag = _MODULE_TAG.search(file.name)
    if not tag:
        return True
    python = "".join(interpreter.version.split(".")[:2]) + "t" * interpreter.free_threaded
    return tag.groups() == (python, interpreter.machine)
