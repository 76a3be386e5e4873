"""The checks that read files and import nothing. Those of native libraries are in ``linking``."""

from __future__ import annotations

import os
import re
from typing import Iterator, Mapping

from packaging.version import Version

from agent_torch.compat.hardware import why_unfit
from agent_torch.doctor.examined import Examined, Result, examine
from agent_torch.doctor.linking import check_linking
from agent_torch.environment.distributions import kernels_of
from agent_torch.environment.site import Environment
from agent_torch.facts.stack import (
    FAMILY,
    NEEDING_TORCH,
    TRITONS,
    XLA,
    in_stack,
    library_kind,
    other_xla_user,
)
from agent_torch.model.findings import enumerated
from agent_torch.model.requires import declared, read_dependencies
from agent_torch.model.versions import parse_versions, release_of, without_suffixes
from agent_torch.model.wheel import Installed, wheel_at
from agent_torch.model.worker import Worker
from agent_torch.projects.xla.variables import claimants


def static_checks(python: str, worker: Worker, environ: Mapping[str, str] | None = None) -> list[Result]:
    """Run them all. One that does not apply to this environment gives no result."""
    environment = examine(python, worker, os.environ if environ is None else environ)
    if "torch" not in environment.distributions:
        message = f"torch is not installed for {environment.interpreter.executable}"
        fix = f"name another interpreter with --python, or run {environment.command('install FILE')}"
        return [Result("torch", "failed", message, fix)]
    checks = (
        check_build,
        check_files,
        check_pairing,
        check_tritons,
        check_cuda_majors,
        check_libtpu,
        check_linking,
    )
    return [result for check in checks for result in check(environment)]


def check_build(environment: Examined) -> Iterator[Result]:
    torch = environment.torch
    build = f"torch {torch.version} ({torch.backend or 'unknown back end'})"
    kernels = kernels_of(torch)
    # Only a warning: an image may bring a newer libcuda than the one that was asked. Running decides.
    if torch.backend and (reason := why_unfit(torch.version, torch.backend, environment.worker, kernels)):
        fix = f"{environment.command('install FILE')} replaces it with a build for this worker"
        yield Result("torch", "warning", f"{build} does not suit this worker: {reason}", fix)
    else:
        targets = f", with kernels for {enumerated(kernels.code or kernels.ptx)}" if kernels else ""
        yield Result("torch", "ok", f"{build} is installed{targets}")


def check_files(environment: Examined) -> Iterator[Result]:
    site = Environment(environment.interpreter.executable)
    site.find_damage()
    for name in sorted(filter(in_stack, site.damaged)):
        fix = f"{environment.command('install FILE')} installs it again"
        yield Result("files", "warning", f"{name} is installed twice, or with files missing", fix)


def check_pairing(environment: Examined) -> Iterator[Result]:
    """Check what packages declare about torch. It is all that there is to go by on Windows and macOS."""
    torch, packages = environment.torch, environment.packages
    for package in (packages[name] for name in NEEDING_TORCH[1:] if name in packages):
        dependency = declared("torch", package.requires)
        if dependency is None or dependency.marker:
            continue
        # A pin may name a suffix that PyPI's build of the same torch does not carry.
        if not any(map(dependency.admits_release, (torch.version, release_of(torch.version)))):
            allowed = without_suffixes(dependency.versions)
            message = f"{package.name} {package.version} needs torch{allowed}, not {torch.version}"
            fix = f"list both in a file, and run {environment.command('install FILE')}"
            yield Result("pairing", "warning", message, fix)


def check_tritons(environment: Examined) -> Iterator[Result]:
    present = [environment.distributions[name] for name in TRITONS if name in environment.distributions]
    names = [found.installed.name for found in present]
    needed = [
        dependency.requirement
        for dependency in read_dependencies(environment.torch.requires)
        if dependency.name in TRITONS
    ]
    if len({found.folder for found in present}) < len(present):
        message = f"{' and '.join(names)} are installed, and have overwritten each other's files"
        fix = f"pip uninstall {' '.join(names)}, then install {needed[0] if needed else 'one of them'} again"
        yield Result("triton", "warning", message, fix)
    elif present:
        yield Result("triton", "ok", f"one triton is in use: {names[0]} {present[0].installed.version}")


def check_cuda_majors(environment: Examined) -> Iterator[Result]:
    torch = environment.torch
    by_major: dict[int, list[str]] = {}
    for package in environment.packages.values():
        if major := _cuda_major(package):
            by_major.setdefault(major, []).append(package.name)
    own = torch.backend.toolkit[0] if torch.backend and torch.backend.kind == "cuda" else None
    majors = sorted({*by_major, *filter(None, [own])})
    if len(majors) > 1:
        kept = own or majors[-1]
        stray = sorted(name for major in majors if major != kept for name in by_major[major])
        message = f"packages for CUDA {' and '.join(map(str, majors))} are mixed; some share file names"
        fix = (
            f"unless something else needs them, replace or uninstall {' '.join(stray)}; then reinstall torch"
        )
        yield Result("cuda", "warning", message, fix)
    elif majors:
        yield Result("cuda", "ok", f"all CUDA packages are for CUDA {majors[0]}")


def _cuda_major(package: Installed) -> int | None:
    if package.name in FAMILY[1:]:
        suffix = re.match(r"cu(\d\d)\d", package.version.local or "")
        return int(suffix[1]) if suffix else None
    if library_kind(package.name) != "cuda":
        return None
    if suffix := re.search(r"-cu(\d+)$", package.name):
        return int(suffix[1])
    # From CUDA 13 most names have no suffix, and only some versions follow the toolkit's.
    follows_toolkit = package.name.startswith("nvidia-cuda-") and package.version.major >= 13
    return package.version.major if follows_toolkit else None


def check_libtpu(environment: Examined) -> Iterator[Result]:
    if (environment.xla_device or environment.worker.accelerator) != "tpu":
        return
    if "torch-xla" in environment.distributions:
        yield _libtpu_in_use(environment)
    elif "torch-tpu" not in environment.distributions:
        message = "this worker has a TPU, but no runtime for it is installed"
        yield Result("libtpu", "warning", message, f"run {environment.command('xla install')}")


def _libtpu_in_use(environment: Examined) -> Result:
    """Search in torch_xla's own order: the variable, a bundled copy, the package."""
    override = environment.environ.get("TPU_LIBRARY_PATH")
    if override is None:
        if (environment.distributions["torch-xla"].folder / "torch_xla/lib/libtpu.so").exists():
            return Result("libtpu", "ok", "torch_xla has its own libtpu")
    elif not override:
        message = "TPU_LIBRARY_PATH is empty, so torch_xla looks for no libtpu"
        return Result("libtpu", "failed", message, "unset it")
    elif not os.path.isfile(override):
        return Result("libtpu", "failed", f"TPU_LIBRARY_PATH names {override}, which is absent", "unset it")
    elif not _is_packaged_libtpu(override, environment):
        message = f"TPU_LIBRARY_PATH replaces the pinned libtpu with {override}"
        return Result("libtpu", "warning", message, "unset it, unless that build suits this torch_xla")
    return _libtpu_package(environment)


def _is_packaged_libtpu(path: str, environment: Examined) -> bool:
    holders = [environment.distributions[name] for name in XLA.flavours if name in environment.distributions]
    packaged = [os.path.realpath(holder.folder / "libtpu/libtpu.so") for holder in holders]
    return os.path.realpath(path) in packaged


def _libtpu_package(environment: Examined) -> Result:
    packages = environment.packages
    xla, fix = packages["torch-xla"], f"run {environment.command('xla install')}"
    present = [packages[name] for name in XLA.flavours if name in packages]
    if not present:
        return Result(
            "libtpu", "failed", f"torch_xla {xla.version} needs libtpu, which is not installed", fix
        )
    found = " and ".join(f"{package.name} {package.version}" for package in present)
    pin = _libtpu_pin(xla)
    if pin is None:
        return Result("libtpu", "skipped", f"torch_xla {xla.version} pins no libtpu; it gets {found}")
    name, version = pin
    if name in packages and _is_same_build(packages[name].version, version):
        return Result("libtpu", "ok", f"{name} {packages[name].version} is what torch_xla {xla.version} pins")
    message = f"torch_xla {xla.version} pins {name} {version}, but gets {found}"
    if other := other_xla_user(claimants(packages)):
        return Result("libtpu", "warning", message, f"use {other} and torch_xla in separate environments")
    return Result("libtpu", "failed", message, fix)


def _is_same_build(installed: Version, pinned: Version) -> bool:
    # 0.0.21.1 is 0.0.21 built for more Pythons.
    return (installed.release[: len(pinned.release)], installed.dev) == (pinned.release, pinned.dev)


def _libtpu_pin(xla: Installed) -> tuple[str, Version] | None:
    # 2.6 pins both names, and its libtpu-nightly is an empty placeholder.
    dependencies = read_dependencies(xla.requires)
    for name in XLA.flavours:
        for dependency in dependencies:
            if dependency.name != name:
                continue
            wheel = wheel_at(dependency.url) if dependency.url else None
            if pins := [wheel.version] if wheel else parse_versions(str(dependency.versions)).pins:
                return name, pins[0]
    return None
