"""Checks on native libraries: would torch load, and does each extension link to it and have kernels?"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Iterator, Sequence

import attrs

from agent_torch.compat.elf import ElfError, read_symbols
from agent_torch.compat.fatbin import merged, read_kernels
from agent_torch.compat.hardware import check_hardware
from agent_torch.doctor.examined import Examined, Result, Status
from agent_torch.doctor.loader import Loader, LoadFailure, is_libtorch
from agent_torch.doctor.shared_objects import (
    CompiledPackage,
    are_alternatives,
    find_extensions,
    matching_files,
)
from agent_torch.facts.releases import FIRST
from agent_torch.facts.source_builds import TARGET_VARIABLES
from agent_torch.facts.stack import CHOSEN, COMPANIONS, FAMILY, XLA
from agent_torch.model.choice import Cause, Unfit
from agent_torch.model.contents import Kernels
from agent_torch.model.findings import abridged, enumerated
from agent_torch.model.versions import Backend, release_of
from agent_torch.model.worker import Worker
from agent_torch.projects.pairing import torch_for

# The files that importing torch loads, in order.
_TORCH_FILES = ("torch/lib/libtorch_global_deps.so", "torch/_C.*so")
# torch opens these folders by itself when the loader fails, wherever on sys.path they lie.
_RUNTIME_FOLDERS = ("nvidia/*/lib", "cusparselt/lib", "_rocm_sdk*/lib", "_rocm_sdk*/lib/*/lib")
# Names in torch's C++ namespaces (with their vtables, type info and thunks), and its stable C interface.
_TORCH_SYMBOL = re.compile(r"_Z(T[VISHW]|Thn\d+_)?N[KRO]*(2at|3c10|4c10d|5torch|6caffe2)|(aoti_)?torch_")
_NAMES_A_TORCH = re.compile(r"torch[-_]?\d")
_OPTIONAL_COMPANIONS = set(COMPANIONS) - set(FAMILY)


@attrs.frozen
class _Trial:
    """What loading one file would come to.

    used: the torch symbols that it uses; ``missing`` are those that nothing defines.
    unread: why its symbols are unknown.
    """

    file: Path
    failures: Sequence[LoadFailure]
    used: frozenset[str] = frozenset()
    missing: frozenset[str] = frozenset()
    unread: str | None = None

    @property
    def loads(self) -> bool:
        return not (self.failures or self.missing)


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
    entries = map(Path, environment.interpreter.path)
    folders = [path for entry in entries for glob in _RUNTIME_FOLDERS for path in sorted(entry.glob(glob))]
    loader = Loader(environment.interpreter, environment.environ, last_resort=folders)
    failures = [failure for file in torch_files for failure in loader.load(file)]
    if environment.torch.version.release[:2] >= FIRST.preloads_hidden_libraries:
        failures = [failure for failure in failures if failure.cause != "hidden"]
    if failures:
        yield from _cannot_load("torch", "torch", failures, "failed", environment)
    else:
        yield Result("libraries", "ok", "torch finds every library that it needs")
        for extension in find_extensions(environment):
            yield from _ExtensionCheck(extension, loader, environment).results()
    if environment.xla_device == "cuda":
        yield _check_cudnn(loader)
    if environment.torch_kind == "xpu":
        yield _check_xccl(loader, environment)


class _ExtensionCheck:
    """Tries each file of an extension, and judges the package by them."""

    def __init__(self, extension: CompiledPackage, loader: Loader, environment: Examined) -> None:
        self.extension, self.environment, self.torch = extension, environment, environment.torch
        self.name = extension.package.name
        self.title = environment.with_version(self.name)
        self.parts = [[_try(file, extension, loader) for file in part] for part in extension.parts]
        self.faulty = [trial for part in self.parts for trial in _without_alternative(part)]
        self.loading = [trial for part in self.parts for trial in part if trial.loads]
        self.severity: Status = "warning" if self._may_go_unused() else "failed"

    def results(self) -> Iterator[Result]:
        for result in (*self._libraries(), *self._symbols()):
            yield attrs.evolve(result, optional=not self.extension.is_listed)
        yield from (attrs.evolve(result, optional=True) for result in self._kernels())

    def _may_go_unused(self) -> bool:
        package = self.extension.package
        # An image's package that the environment merely inherits may never be imported.
        if package.inherited and not self.torch.inherited:
            return True
        # A package with a file for each torch looks for its own, and may do without (torch-c-dlpack-ext).
        if self.faulty and all(_NAMES_A_TORCH.search(trial.file.name) for trial in self.faulty):
            return True
        if self.extension.is_listed or self.name not in _OPTIONAL_COMPANIONS:
            return False
        # An install may have fallen back on PyPI's build, but not on another torch's release.
        takes = torch_for(self.name, package.version)
        return takes is None or release_of(self.torch.version) in takes

    def _libraries(self) -> Iterator[Result]:
        failures = [failure for trial in self.faulty for failure in trial.failures]
        lost = sum(all(trial.failures for trial in part) for part in self.parts)
        if self.extension.is_listed or 2 * lost > len(self.parts):
            return _cannot_load(self.name, self.name, failures, self.severity, self.environment)
        # Where most of it loads, the rest is probably loaded on demand: a codec, or one back end's code.
        failures = [failure for failure in failures if not failure.is_for_plugin]
        return _cannot_load(self.name, f"a part of {self.name}", failures, "warning", self.environment)

    def _symbols(self) -> Iterator[Result]:
        torch, trials = f"torch {self.torch.version}", (*self.faulty, *self.loading)
        used = {symbol for trial in trials for symbol in trial.used}
        # A package is built against one torch, so one file's missing symbols speak for all of it.
        if missing := {symbol for trial in self.faulty for symbol in trial.missing}:
            message = f"{self.title} was not built for {torch}, which lacks {len(missing)} of its symbols"
            fix = _pairing_fix(self.name, self.environment)
            if _has_other_abi(self.torch.cxx11_abi, used, missing):
                message += "; their C++ ABIs differ"
                fix += f"; this torch has _GLIBCXX_USE_CXX11_ABI={self.torch.cxx11_abi:d}"
            yield Result("symbols", self.severity, f"{message} (undefined symbol: {min(missing)})", fix)
        elif reasons := [trial.unread for trial in trials if trial.unread]:
            yield Result("symbols", "skipped", f"the symbols of {self.name} cannot be read: {reasons[0]}")
        elif self.loading or used:
            message = f"{self.title} links against {torch} ({len(used)} symbols)"
            if self.faulty and self.loading:
                message += f", apart from {abridged([trial.file.name for trial in self.faulty])}"
            yield Result("symbols", "ok", message)

    def _kernels(self) -> Iterator[Result]:
        """Judge the files together: a package may keep each GPU's kernels in a file of their own."""
        backend, worker = self.torch.backend, self.environment.worker
        devices = list(dict.fromkeys(worker.devices)) if worker.accelerator in TARGET_VARIABLES else []
        if not devices:
            return
        if not backend or backend.kind != worker.accelerator:
            return
        try:
            kernels = merged(read_kernels(trial.file, backend.kind) for trial in self.loading)
        except ElfError as error:
            yield Result("kernels", "skipped", f"the GPUs of {self.title} cannot be told: {error}")
            return
        if not any(kernels):
            return
        rebuild = f'build it again with {TARGET_VARIABLES[backend.kind]}="{";".join(devices)}"'
        if lacking := self._unserved(kernels, backend, attrs.evolve(worker, driver=None, driver_cuda=None)):
            gpus = ("compute capability " if backend.kind == "cuda" else "") + enumerated(lacking)
            message = f"{self.title} has no kernels for {gpus}, only {_described(kernels)}"
            fix = f"if it supports this GPU, install another build or {rebuild}; otherwise uninstall it"
            yield Result("kernels", self.severity if lacking == devices else "warning", message, fix)
        # Only a warning: it takes torch's toolkit for the extension's.
        elif lacking := self._unserved(kernels, backend, worker):
            message = f"has only PTX for {enumerated(lacking)}, and the driver may be too old to compile it"
            yield Result("kernels", "warning", f"{self.title} {message}", f"upgrade the driver, or {rebuild}")
        else:
            yield Result("kernels", "ok", f"{self.title} has {_described(kernels)}")

    def _unserved(self, kernels: Kernels, backend: Backend, worker: Worker) -> list[str]:
        """List the devices that none of the kernels runs on."""
        # PTX for one chip or one family runs just where such machine code would.
        specific = (ptx for ptx in kernels.ptx if not ptx[-1].isdigit())
        kernels, lacking = kernels._replace(code=(*kernels.code, *specific)), []
        for device in dict.fromkeys(worker.devices):
            alone = attrs.evolve(worker, devices=(device,))
            try:
                check_hardware(self.torch.version, backend, alone, kernels, foreign=True)
            except Unfit as unfit:
                # A driver that is too old for torch is reported with torch.
                if unfit.cause is Cause.KERNELS:
                    lacking.append(device)
        return lacking


def _try(file: Path, extension: CompiledPackage, loader: Loader) -> _Trial:
    """Load a file right after torch, so that no other extension's libraries hide its faults."""
    loader = loader.branch(extension.preloadable)
    failures = [failure for path in (*extension.shims, file) for failure in loader.load(path)]
    if any(failure.cause == "damaged" or is_libtorch(failure.library) for failure in failures):
        return _Trial(file, failures)
    try:
        used = frozenset(filter(_TORCH_SYMBOL.match, read_symbols(file).required))
    except ElfError as error:
        return _Trial(file, failures, unread=str(error))
    missing = loader.unresolved(used, extension.siblings)
    # An absent library may be what adds the missing names to torch's namespaces.
    absent = [failure.library for failure in failures if failure.is_for_plugin]
    if missing and any(not library.startswith(("libpython", "libcuda.so")) for library in absent):
        return _Trial(file, failures)
    return _Trial(file, failures, used, missing)


def _without_alternative(part: Sequence[_Trial]) -> list[_Trial]:
    """List the files of a part that do not load. Of alternatives, only the nearest to loading counts."""
    if are_alternatives([trial.file for trial in part]):
        part = [min(part, key=lambda trial: (len(trial.failures), len(trial.missing)))]
    return [trial for trial in part if not trial.loads]


def _has_other_abi(torch_is_cxx11: bool | None, used: set[str], missing: set[str]) -> bool:
    """Tell by how std::string is mangled: as ``Ss`` in the old ABI, and with ``cxx11`` in the new."""
    if torch_is_cxx11 is None:
        return False
    if any("cxx11" in symbol for symbol in used):
        return not torch_is_cxx11
    return torch_is_cxx11 and any("Ss" in symbol for symbol in missing)


def _described(kernels: Kernels) -> str:
    forms = {"machine code": kernels.code, "PTX": kernels.ptx}
    return ", and ".join(f"{form} for {enumerated(targets)}" for form, targets in forms.items() if targets)


def _cannot_load(
    name: str, subject: str, failures: Sequence[LoadFailure], status: Status, environment: Examined
) -> Iterator[Result]:
    """Give one result for each fix: a torch without its CUDA packages lacks a dozen libraries."""
    by_fix: dict[str, dict[str, str]] = {}
    for failure in failures:
        by_fix.setdefault(_fix(name, failure, environment), {}).setdefault(failure.library, failure.text)
    for fix, texts in by_fix.items():
        first, *others = texts
        also = f"; likewise {', '.join(others)}" if others else ""
        yield Result("libraries", status, f"{subject} cannot load: {texts[first]}{also}", fix)


def _fix(name: str, failure: LoadFailure, environment: Examined) -> str:
    library, cause = failure.library, failure.cause
    if cause == "damaged":
        return "reinstall the package that holds this file, with pip's --force-reinstall --no-cache-dir"
    if cause == "old" and library.startswith(("libc.so", "libm.so", "libstdc++", "libgcc_s")):
        rebuilt = "" if name in ("torch", *CHOSEN) else ", or build it from source here"
        return f"use a newer base image, or an older release of {name}{rebuilt}"
    if library.startswith("libpython"):
        by_hand = "put that library's folder on LD_LIBRARY_PATH"
        return f"run {environment.xla_install}, or {by_hand}" if name == XLA.name else by_hand
    if library == "libcuda.so.1":
        return f"install the NVIDIA driver, or a CPU build of {name}"
    if cause == "hidden":
        return "take that folder out of LD_LIBRARY_PATH, or put the hidden copy's before it"
    if name != "torch" and failure.is_of_backend:
        return f"it is built for another back end than torch's: {_pairing_fix(name, environment)}"
    if cause == "old":
        return "take the old copy's folder out of LD_LIBRARY_PATH, or upgrade the package that holds it"
    if name == "torch" and environment.torch_kind != "cpu":
        return f"install torch again with its dependencies: {environment.install}"
    return "install the system package that has it, or put its folder on LD_LIBRARY_PATH"


def _pairing_fix(name: str, environment: Examined) -> str:
    if name == XLA.name:
        return f"install torch and torch_xla of one release ({environment.xla_install})"
    if name in CHOSEN:
        return f"install torch and {name} together ({environment.install})"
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
    fix = f"install torch again with its dependencies: {environment.install}"
    return Result("xccl", "warning", f"torch {version} has XCCL, but oneCCL is not installed", fix)
