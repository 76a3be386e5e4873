"""Checks on native libraries: would torch load, and does each extension link against this torch?"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Iterator, Sequence

from agent_torch.compat.elf import ElfError, read_symbols
from agent_torch.doctor.examined import Examined, Result, Status
from agent_torch.doctor.loader import Loader, Problem
from agent_torch.environment.distributions import Distribution
from agent_torch.facts.releases import FIRST
from agent_torch.facts.stack import PROJECTS

# The files that importing each package loads, in order. Optional ones, such as codecs, are left out.
_TORCH_FILES = ("torch/lib/libtorch_global_deps.so", "torch/_C.*so")
_XLA_SHIM = "_XLAC_cuda_functions.*so"
_EXTENSIONS = {row.name: row.libraries for row in PROJECTS if row.libraries}
# torch opens these folders by itself when the loader fails, wherever on sys.path they lie.
_RUNTIME_FOLDERS = ("nvidia/*/lib", "cusparselt/lib", "_rocm_sdk*/lib", "_rocm_sdk*/lib/*/lib")
# Names in torch's C++ namespaces (with their vtables, type info and thunks), and its stable C interface.
_TORCH_SYMBOL = re.compile(r"_Z(T[VISHW]|Thn\d+_)?N[KRO]*(2at|3c10|5torch|6caffe2)|(aoti_)?torch_")
_CUDA_LIBRARY = re.compile(r"lib(cu[a-zA-Z]+|nccl|nv[a-zA-Z_]+)\.so")


def check_linking(environment: Examined) -> Iterator[Result]:
    if environment.interpreter.platform != "linux":
        yield Result("libraries", "skipped", "native libraries are examined only on Linux")
        if environment.torch_kind == "xpu":
            yield Result("xccl", "skipped", "XCCL exists only on Linux")
        return
    torch_files = _files(environment.distributions["torch"], _TORCH_FILES)
    if not torch_files:
        yield Result("libraries", "skipped", "torch has no native library beside its metadata")
        return
    folders = [
        folder
        for entry in environment.interpreter.path
        for pattern in _RUNTIME_FOLDERS
        for folder in sorted(Path(entry).glob(pattern))
    ]
    loader = Loader(environment.interpreter, environment.environ, last_resort=folders)
    problems = [problem for file in torch_files for problem in loader.load(file)]
    if problems:
        yield from _findings("torch", problems, "failed", environment)
    else:
        yield Result("libraries", "ok", "torch finds every library that it needs")
        for name in _EXTENSIONS:
            if name in environment.distributions:
                yield from _check_extension(environment.distributions[name], loader, environment)
    if environment.xla_device == "cuda":
        yield _check_cudnn(loader)
    if environment.torch_kind == "xpu":
        yield _check_xccl(loader, environment)


def _check_extension(distribution: Distribution, loader: Loader, environment: Examined) -> Iterator[Result]:
    package = distribution.installed
    files = _files(distribution, _EXTENSIONS[package.name])
    if not files:
        return
    # torch_xla 2.5 to 2.8 first load stand-ins for torch's CUDA functions, unless CUDA works.
    has_cuda = environment.torch_kind == environment.worker.accelerator == "cuda"
    shims = _files(distribution, [_XLA_SHIM]) if package.name == "torch-xla" and not has_cuda else []
    # An image's package that the environment merely inherits may never be imported.
    unused = package.inherited and not environment.torch.inherited
    status: Status = "warning" if unused else "failed"

    problems = [problem for file in (*shims, *files) for problem in loader.load(file)]
    yield from _findings(package.name, problems, status, environment)
    if any(problem.kind == "damaged" or _is_torch_library(problem.library) for problem in problems):
        return
    try:
        required = {symbol for file in files for symbol in read_symbols(file).required}
    except ElfError as error:
        yield Result("symbols", "skipped", f"the symbols of {package.name} cannot be read: {error}")
        return
    wanted = frozenset(filter(_TORCH_SYMBOL.match, required))
    pair = f"{package.name} {package.version}", f"torch {environment.torch.version}"
    if missing := loader.unresolved(wanted):
        message = f"{pair[0]} was not built for {pair[1]}, which lacks {len(missing)} of its symbols"
        fix = _pairing_fix(package.name, environment)
        if environment.torch.cxx11_abi is not None and environment.torch.cxx11_abi != _uses_cxx11(wanted):
            message, fix = f"{message}; their C++ ABIs differ", f"{fix}, from 2.7 on or of the same ABI"
        yield Result("symbols", status, f"{message} (undefined symbol: {min(missing)})", fix)
    else:
        yield Result("symbols", "ok", f"{pair[0]} links against {pair[1]} ({len(wanted)} symbols)")


def _uses_cxx11(symbols: frozenset[str]) -> bool:
    return any("cxx11" in symbol for symbol in symbols)


def _is_torch_library(name: str) -> bool:
    return name.startswith(("libtorch", "libc10"))


def _files(distribution: Distribution, patterns: Sequence[str]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(distribution.folder.glob(pattern))]


def _findings(
    name: str, problems: Sequence[Problem], status: Status, environment: Examined
) -> Iterator[Result]:
    """One finding for each fix: a torch without its CUDA packages lacks a dozen libraries."""
    by_fix: dict[str, dict[str, Problem]] = {}
    for problem in problems:
        by_fix.setdefault(_fix(name, problem, environment), {}).setdefault(problem.library, problem)
    for fix, by_library in by_fix.items():
        first, *others = by_library.values()
        also = f"; likewise {', '.join(other.library for other in others)}" if others else ""
        yield Result("libraries", status, f"{name} cannot load: {first.text}{also}", fix)


def _fix(name: str, problem: Problem, environment: Examined) -> str:
    library = problem.library
    if problem.kind == "damaged":
        return "reinstall the package that holds this file, with pip's --force-reinstall --no-cache-dir"
    if problem.kind == "old" and library.startswith(("libc.so", "libm.so", "libstdc++", "libgcc_s")):
        return f"use a newer base image, or an older release of {name}"
    if library.startswith("libpython"):
        return f"run {environment.command('xla install')}, or put that library's folder on LD_LIBRARY_PATH"
    if library == "libcuda.so.1":
        return f"install the NVIDIA driver, or a CPU build of {name}"
    if name != "torch" and (_is_torch_library(library) or _CUDA_LIBRARY.match(library)):
        return f"it is built for another back end than torch's: {_pairing_fix(name, environment)}"
    if problem.kind == "old":
        return "take the old copy's folder out of LD_LIBRARY_PATH, or upgrade the package that holds it"
    if name == "torch" and environment.torch_kind != "cpu":
        return f"install torch again with its dependencies: {environment.command('install FILE')}"
    return "install the system package that has it, or put its folder on LD_LIBRARY_PATH"


def _pairing_fix(name: str, environment: Examined) -> str:
    if name == "torch-xla":
        return f"install torch and torch_xla of one release ({environment.command('xla install')})"
    return f"install torch and {name} together ({environment.command('install FILE')})"


def _check_cudnn(loader: Loader) -> Result:
    # XLA opens it by name at the first convolution, so no file lists it as needed.
    if loader.can_find("libcudnn.so*"):
        return Result("cudnn", "ok", "XLA finds a cuDNN")
    message = "XLA on CUDA needs cuDNN, which torch does not load and the loader does not find"
    return Result("cudnn", "warning", message, "install the CUDA build of torch from the PyTorch index")


def _check_xccl(loader: Loader, environment: Examined) -> Result:
    version = environment.torch.version
    if version.release[:2] < FIRST.xccl:
        message = f"torch {version} has no XCCL, so no collectives between XPU devices"
        return Result("xccl", "warning", message, "use torch 2.8 or later for distributed training")
    if oneccl := environment.packages.get("oneccl"):
        return Result("xccl", "ok", f"torch {version} has XCCL, and oneCCL {oneccl.version} is installed")
    if loader.can_find("libccl.so*"):
        return Result("xccl", "ok", f"torch {version} has XCCL, and the system has oneCCL")
    fix = f"install torch again with its dependencies: {environment.command('install FILE')}"
    return Result("xccl", "warning", f"torch {version} has XCCL, but oneCCL is not installed", fix)
