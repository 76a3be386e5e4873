"""Checks on native libraries: would torch load, and does each extension link to it and have kernels?"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Collection, Iterator, Sequence

import attrs

from agent_torch.compat.elf import ElfError, read_symbols
from agent_torch.compat.fatbin import merged, read_kernels
from agent_torch.compat.hardware import check_hardware
from agent_torch.doctor.examined import Examined, Result, Status
from agent_torch.doctor.loader import Loader, LoadFailure, is_gpu_library, is_torch_library
from agent_torch.doctor.shared_objects import (
    CompiledPackage,
    are_alternatives,
    find_extensions,
    matching_files,
)
from agent_torch.facts.releases import FIRST
from agent_torch.facts.source_builds import TARGET_VARIABLES
from agent_torch.facts.stack import CHOSEN, COMPANIONS, FAMILY
from agent_torch.model.choice import Cause, Unfit
from agent_torch.model.contents import Kernels
from agent_torch.model.findings import abridged, enumerated
from agent_torch.model.versions import Backend, release_of
from agent_torch.model.wheel import Installed
from agent_torch.model.worker import Worker
from agent_torch.projects.pairing import torch_for

# The files that importing torch loads, in order.
_TORCH_FILES = ("torch/lib/libtorch_global_deps.so", "torch/_C.*so")
# torch opens these folders by itself when the loader fails, wherever on sys.path they lie.
_RUNTIME_FOLDERS = ("nvidia/*/lib", "cusparselt/lib", "_rocm_sdk*/lib", "_rocm_sdk*/lib/*/lib")
# Names in torch's C++ namespaces (with their vtables, type info and thunks), and its stable C interface.
_TORCH_SYMBOL = re.compile(r"_Z(T[VISHW]|Thn\d+_)?N[KRO]*(2at|3c10|4c10d|5torch|6caffe2)|(aoti_)?torch_")
_NAMES_A_TORCH = re.compile(r"torch[-_]?\d")


@attrs.frozen
class _Trial:
    """What loading one file would come to.

    used: the torch symbols that it uses; ``missing`` are those that nothing defines.
    unread: why its symbols are unknown.
    """

    file: Path
    problems: Sequence[LoadFailure]
    used: frozenset[str] = frozenset()
    missing: frozenset[str] = frozenset()
    unread: str | None = None

    @property
    def loads(self) -> bool:
        return not (self.problems or self.missing)


def check_linking(environment: Examined) -> Iterator[Result]:
    if environment.interpreter.platform != "linux":
        yield Result("libraries", "skipped", "native libraries are examined only on Linux")
        if environment.torch_kind == "xpu":
            yield Result("xccl", "skipped", "XCCL exists only on Linux")
        return
    torch_files = matching_files(environment.distributions["torch"], _TORCH_FILES)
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
    if environment.torch.version.release[:2] >= FIRST.preloads_hidden_libraries:
        problems = [problem for problem in problems if problem.kind != "hidden"]
    if problems:
        yield from _load_failures("torch", problems, "failed", environment)
    else:
        yield Result("libraries", "ok", "torch finds every library that it needs")
        for extension in find_extensions(environment):
            yield from _check_extension(extension, loader, environment)
    if environment.xla_device == "cuda":
        yield _check_cudnn(loader)
    if environment.torch_kind == "xpu":
        yield _check_xccl(loader, environment)


def _check_extension(extension: CompiledPackage, loader: Loader, environment: Examined) -> Iterator[Result]:
    parts = [[_try(file, extension, loader) for file in part] for part in extension.parts]
    faulty = [trial for part in parts for trial in _without_alternative(part)]
    status = _severity(extension, faulty, environment)
    problems = [problem for trial in faulty for problem in trial.problems]
    lost = [part for part in parts if all(trial.problems for trial in part)]
    # Where most of a package loads, the rest is probably loaded on demand: a codec, or one back end's code.
    if extension.is_listed or 2 * len(lost) > len(parts):
        results = list(_load_failures(extension.name, problems, status, environment))
    else:
        problems = [problem for problem in problems if not _is_for_plugin(problem)]
        results = list(_load_failures(extension.name, problems, "warning", environment, in_part=True))

    loading = [trial for part in parts for trial in part if trial.loads]
    results += _check_symbols(extension, faulty, loading, status, environment)
    for result in results:
        yield attrs.evolve(result, optional=not extension.is_listed)
    yield from _check_kernels(extension.package, [trial.file for trial in loading], status, environment)


def _try(file: Path, extension: CompiledPackage, loader: Loader) -> _Trial:
    """Load a file right after torch, so that no other extension's libraries hide its faults."""
    loader = loader.branch(extension.preloadable)
    problems = [problem for path in (*extension.shims, file) for problem in loader.load(path)]
    if any(problem.kind == "damaged" or is_torch_library(problem.library) for problem in problems):
        return _Trial(file, problems)
    try:
        used = frozenset(filter(_TORCH_SYMBOL.match, read_symbols(file).required))
    except ElfError as error:
        return _Trial(file, problems, unread=str(error))
    missing = loader.unresolved(used, extension.siblings)
    if missing and any(map(_may_define_symbols, problems)):
        return _Trial(file, problems)
    return _Trial(file, problems, used, missing)


def _may_define_symbols(problem: LoadFailure) -> bool:
    """Whether an absent library may be what adds the missing names to torch's namespaces."""
    return _is_for_plugin(problem) and not problem.library.startswith(("libpython", "libcuda.so"))


def _is_for_plugin(problem: LoadFailure) -> bool:
    """Whether it is the lack of a library that has nothing to do with torch's build, such as FFmpeg's."""
    return problem.kind == "missing" and not _is_of_backend(problem.library)


def _is_of_backend(library: str) -> bool:
    return is_torch_library(library) or is_gpu_library(library)


def _without_alternative(part: Sequence[_Trial]) -> list[_Trial]:
    """The files of a part that do not load and have no stand-in. Of alternatives, the nearest to loading."""
    if not are_alternatives([trial.file for trial in part]):
        return [trial for trial in part if not trial.loads]
    nearest = min(part, key=lambda trial: (len(trial.problems), len(trial.missing)))
    return [] if nearest.loads else [nearest]


def _severity(extension: CompiledPackage, faulty: Sequence[_Trial], environment: Examined) -> Status:
    # An image's package that the environment merely inherits may never be imported.
    if extension.package.inherited and not environment.torch.inherited:
        return "warning"
    if _may_stand_in(extension, environment.torch):
        return "warning"
    # A package with a file for each torch looks for its own, and may do without, as torch-c-dlpack-ext does.
    if faulty and all(_NAMES_A_TORCH.search(trial.file.name) for trial in faulty):
        return "warning"
    return "failed"


def _may_stand_in(extension: CompiledPackage, torch: Installed) -> bool:
    """Whether an install may have fallen back on PyPI's build. It would not for another torch's release."""
    is_optional_companion = extension.name in COMPANIONS and extension.name not in FAMILY
    if extension.is_listed or not is_optional_companion:
        return False
    takes = torch_for(extension.name, extension.package.version)
    return takes is None or release_of(torch.version) in takes


def _check_symbols(
    extension: CompiledPackage,
    faulty: Sequence[_Trial],
    loading: Sequence[_Trial],
    status: Status,
    environment: Examined,
) -> Iterator[Result]:
    name, torch = extension.name, environment.torch
    package = f"{name} {extension.package.version}"
    trials = (*faulty, *loading)
    used = {symbol for trial in trials for symbol in trial.used}
    # A package is built against one torch, so one file's missing symbols speak for all of it.
    if missing := {symbol for trial in faulty for symbol in trial.missing}:
        message = (
            f"{package} was not built for torch {torch.version}, which lacks {len(missing)} of its symbols"
        )
        fix = _pairing_fix(name, environment)
        if _has_other_abi(torch, used, missing):
            message += "; their C++ ABIs differ"
            fix += f"; this torch has _GLIBCXX_USE_CXX11_ABI={int(bool(torch.cxx11_abi))}"
        yield Result("symbols", status, f"{message} (undefined symbol: {min(missing)})", fix)
    elif reason := next((trial.unread for trial in trials if trial.unread), None):
        yield Result("symbols", "skipped", f"the symbols of {name} cannot be read: {reason}")
    elif loading or used:
        message = f"{package} links against torch {torch.version} ({len(used)} symbols)"
        if faulty and loading:
            message += f", apart from {abridged([trial.file.name for trial in faulty])}"
        yield Result("symbols", "ok", message)


def _has_other_abi(torch: Installed, used: Collection[str], missing: Collection[str]) -> bool:
    """Tell by how std::string is mangled: as ``Ss`` in the old ABI, and with ``cxx11`` in the new."""
    if torch.cxx11_abi is None:
        return False
    if any("cxx11" in symbol for symbol in used):
        return not torch.cxx11_abi
    return torch.cxx11_abi and any("Ss" in symbol for symbol in missing)


def _load_failures(
    name: str,
    problems: Sequence[LoadFailure],
    status: Status,
    environment: Examined,
    *,
    in_part: bool = False,
) -> Iterator[Result]:
    """Give one result for each fix: a torch without its CUDA packages lacks a dozen libraries."""
    by_fix: dict[str, dict[str, LoadFailure]] = {}
    for problem in problems:
        by_fix.setdefault(_fix(name, problem, environment), {}).setdefault(problem.library, problem)
    for fix, by_library in by_fix.items():
        first, *others = by_library.values()
        also = f"; likewise {', '.join(other.library for other in others)}" if others else ""
        subject = f"a part of {name}" if in_part else name
        yield Result("libraries", status, f"{subject} cannot load: {first.text}{also}", fix)


def _fix(name: str, problem: LoadFailure, environment: Examined) -> str:
    library = problem.library
    if problem.kind == "damaged":
        return "reinstall the package that holds this file, with pip's --force-reinstall --no-cache-dir"
    if problem.kind == "old" and library.startswith(("libc.so", "libm.so", "libstdc++", "libgcc_s")):
        rebuilt = "" if name == "torch" or name in CHOSEN else ", or build it from source here"
        return f"use a newer base image, or an older release of {name}{rebuilt}"
    if library.startswith("libpython"):
        by_hand = "put that library's folder on LD_LIBRARY_PATH"
        return f"run {environment.command('xla install')}, or {by_hand}" if name == "torch-xla" else by_hand
    if library == "libcuda.so.1":
        return f"install the NVIDIA driver, or a CPU build of {name}"
    if problem.kind == "hidden":
        return "take that folder out of LD_LIBRARY_PATH, or put the hidden copy's before it"
    if name != "torch" and _is_of_backend(library):
        return f"it is built for another back end than torch's: {_pairing_fix(name, environment)}"
    if problem.kind == "old":
        return "take the old copy's folder out of LD_LIBRARY_PATH, or upgrade the package that holds it"
    if name == "torch" and environment.torch_kind != "cpu":
        return f"install torch again with its dependencies: {environment.command('install FILE')}"
    return "install the system package that has it, or put its folder on LD_LIBRARY_PATH"


def _pairing_fix(name: str, environment: Examined) -> str:
    if name == "torch-xla":
        return f"install torch and torch_xla of one release ({environment.command('xla install')})"
    if name in CHOSEN:
        return f"install torch and {name} together ({environment.command('install FILE')})"
    torch = environment.torch
    build = f"torch {torch.version} ({torch.backend})" if torch.backend else f"torch {torch.version}"
    return f"install a build of {name} for {build}, or compile it again with pip's --no-build-isolation"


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


def _check_kernels(
    package: Installed, files: Sequence[Path], status: Status, environment: Examined
) -> Iterator[Result]:
    """Judge the files together: a package may keep each GPU's kernels in a file of their own."""
    backend, worker = environment.torch.backend, environment.worker
    if not backend or backend.kind not in TARGET_VARIABLES:
        return
    if backend.kind != worker.accelerator or not worker.devices:
        return
    name = f"{package.name} {package.version}"
    try:
        kernels = merged(read_kernels(file, backend.kind) for file in files)
    except ElfError as error:
        yield Result("kernels", "skipped", f"the GPUs of {name} cannot be told: {error}", optional=True)
        return
    if any(kernels):
        yield attrs.evolve(_judge_kernels(name, kernels, status, backend, environment), optional=True)


def _judge_kernels(
    name: str, kernels: Kernels, status: Status, backend: Backend, environment: Examined
) -> Result:
    worker = environment.worker
    devices = list(dict.fromkeys(worker.devices))
    # PTX for one chip or one family runs just where such machine code would.
    usable = kernels._replace(code=(*kernels.code, *(ptx for ptx in kernels.ptx if not ptx[-1].isdigit())))

    def unserved(machine: Worker) -> list[str]:
        alone = {device: attrs.evolve(machine, devices=(device,)) for device in devices}
        return [device for device in devices if not _runs(usable, backend, alone[device], environment.torch)]

    rebuild = f'build it again with {TARGET_VARIABLES[backend.kind]}="{";".join(devices)}"'
    if lacking := unserved(attrs.evolve(worker, driver=None, driver_cuda=None)):
        gpus = f"compute capability {enumerated(lacking)}" if backend.kind == "cuda" else enumerated(lacking)
        message = f"{name} has no kernels for {gpus}, only {_described(kernels)}"
        fix = f"if it supports this GPU, install another build or {rebuild}; otherwise uninstall it"
        return Result("kernels", status if lacking == devices else "warning", message, fix)
    # Only a warning: it takes torch's toolkit for the extension's.
    if lacking := unserved(worker):
        message = (
            f"{name} has only PTX for {enumerated(lacking)}, and the driver may be too old to compile it"
        )
        return Result("kernels", "warning", message, f"upgrade the driver, or {rebuild}")
    return Result("kernels", "ok", f"{name} has {_described(kernels)}")


def _runs(kernels: Kernels, backend: Backend, worker: Worker, torch: Installed) -> bool:
    try:
        check_hardware(torch.version, backend, worker, kernels, foreign=True)
    except Unfit as unfit:
        # A driver that is too old for torch is reported with torch.
        return unfit.cause is not Cause.KERNELS
    return True


def _described(kernels: Kernels) -> str:
    forms = {"machine code": kernels.code, "PTX": kernels.ptx}
    return ", and ".join(f"{form} for {enumerated(targets)}" for form, targets in forms.items() if targets)
