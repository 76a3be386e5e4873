"""The checks that read files and import nothing. Those of native libraries are in ``linking``."""

from __future__ import annotations

import os
import re
from typing import Iterator

from packaging.version import Version

from agent_torch.compat.hardware import why_unfit
from agent_torch.doctor.examined import Examined, Result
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
from agent_torch.projects.xla.variables import claimants


def static_checks(environment: Examined) -> list[Result]:
    """Run all the checks. One that does not apply to this environment gives no result."""
    if "torch" not in environment.packages:
        message = f"torch is not installed for {environment.interpreter.executable}"
        fix = f"name another interpreter with --python, or run {environment.install}"
        return [Result("torch", "failed", message, fix)]
    checks = (_build, _files, _pairing, _tritons, _cuda_majors, _libtpu, check_linking)
    return [result for check in checks for result in check(environment)]


def _build(environment: Examined) -> Iterator[Result]:
    torch = environment.torch
    build = f"torch {torch.version} ({torch.backend or 'unknown back end'})"
    kernels = kernels_of(torch)
    # Only a warning: an image may bring a newer libcuda than the one that was asked. Running decides.
    if torch.backend and (reason := why_unfit(torch.version, torch.backend, environment.worker, kernels)):
        fix = f"{environment.install} replaces it with a build for this worker"
        yield Result("torch", "warning", f"{build} does not suit this worker: {reason}", fix)
    else:
        targets = f", with kernels for {enumerated(kernels.code or kernels.ptx)}" if kernels else ""
        yield Result("torch", "ok", f"{build} is installed{targets}")


def _files(environment: Examined) -> Iterator[Result]:
    site = Environment(environment.interpreter.executable)
    site.find_damage()
    for name in sorted(filter(in_stack, site.damaged)):
        fix = f"{environment.install} installs it again"
        yield Result("files", "warning", f"{name} is installed twice, or with files missing", fix)


def _pairing(environment: Examined) -> Iterator[Result]:
    """Check what packages declare about torch. It is all that there is to go by on Windows and macOS."""
    torch = environment.torch
    for name in environment.present(NEEDING_TORCH[1:]):
        dependency = declared("torch", environment.packages[name].requires)
        if dependency is None or dependency.marker:
            continue
        # A pin may name a suffix that PyPI's build of the same torch does not carry.
        if not any(map(dependency.admits_release, (torch.version, release_of(torch.version)))):
            allowed = without_suffixes(dependency.versions)
            message = f"{environment.with_version(name)} needs torch{allowed}, not {torch.version}"
            yield Result("pairing", "warning", message, f"list both in a file, and run {environment.install}")


def _tritons(environment: Examined) -> Iterator[Result]:
    names = environment.present(TRITONS)
    if len({environment.distributions[name].folder for name in names}) < len(names):
        dependencies = read_dependencies(environment.torch.requires)
        needed = (dependency.requirement for dependency in dependencies if dependency.name in TRITONS)
        message = f"{' and '.join(names)} are installed, and have overwritten each other's files"
        fix = f"pip uninstall {' '.join(names)}, then install {next(needed, 'one of them')} again"
        yield Result("triton", "warning", message, fix)
    elif names:
        yield Result("triton", "ok", f"one triton is in use: {environment.with_version(names[0])}")


def _cuda_majors(environment: Examined) -> Iterator[Result]:
    major_of = {name: major for name, package in environment.packages.items() if (major := _major(package))}
    majors = sorted(set(major_of.values()))
    if len(majors) > 1:
        kept = major_of.get("torch", majors[-1])
        stray = " ".join(sorted(name for name, major in major_of.items() if major != kept))
        message = f"packages for CUDA {' and '.join(map(str, majors))} are mixed; some share file names"
        fix = f"unless something else needs them, replace or uninstall {stray}; then reinstall torch"
        yield Result("cuda", "warning", message, fix)
    elif majors:
        yield Result("cuda", "ok", f"all CUDA packages are for CUDA {majors[0]}")


def _major(package: Installed) -> int | None:
    """Tell the major version of CUDA that a package is for, if any."""
    if package.backend:
        return package.backend.toolkit[0] if package.backend.kind == "cuda" else None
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


def _libtpu(environment: Examined) -> Iterator[Result]:
    if environment.xla_hardware != "tpu":
        return
    if XLA.name in environment.packages:
        yield _libtpu_in_use(environment)
    elif not environment.present(XLA.need_torch):
        message = "this worker has a TPU, but no runtime for it is installed"
        yield Result("libtpu", "warning", message, f"run {environment.xla_install}")


def _libtpu_in_use(environment: Examined) -> Result:
    """Search in torch_xla's own order: the variable, a bundled copy, the package."""
    override = environment.environ.get("TPU_LIBRARY_PATH")
    if override is None:
        if (environment.distributions[XLA.name].folder / "torch_xla/lib/libtpu.so").exists():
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
    folders = [environment.distributions[name].folder for name in environment.present(XLA.flavours)]
    return os.path.realpath(path) in [os.path.realpath(folder / "libtpu/libtpu.so") for folder in folders]


def _libtpu_package(environment: Examined) -> Result:
    packages = environment.packages
    xla, fix = f"torch_xla {packages[XLA.name].version}", f"run {environment.xla_install}"
    found = " and ".join(map(environment.with_version, environment.present(XLA.flavours)))
    if not found:
        return Result("libtpu", "failed", f"{xla} needs libtpu, which is not installed", fix)
    pins = _pins(packages[XLA.name])
    # 2.6 pins both names, and its libtpu-nightly is an empty placeholder.
    name = next((name for name in XLA.flavours if name in pins), None)
    if name is None:
        return Result("libtpu", "skipped", f"{xla} pins no libtpu; it gets {found}")
    if name in packages and _is_same_build(packages[name].version, pins[name]):
        return Result("libtpu", "ok", f"{environment.with_version(name)} is what {xla} pins")
    message = f"{xla} pins {name} {pins[name]}, but gets {found}"
    if other := other_xla_user(claimants(packages)):
        return Result("libtpu", "warning", message, f"use {other} and torch_xla in separate environments")
    return Result("libtpu", "failed", message, fix)


def _is_same_build(installed: Version, pinned: Version) -> bool:
    # 0.0.21.1 is 0.0.21 built for more Pythons.
    return (installed.release[: len(pinned.release)], installed.dev) == (pinned.release, pinned.dev)


def _pins(package: Installed) -> dict[str, Version]:
    """Find the dependencies that a package pins, by version or by URL."""
    pins: dict[str, Version] = {}
    for dependency in read_dependencies(package.requires):
        wheel = wheel_at(dependency.url) if dependency.url else None
        for version in [wheel.version] if wheel else parse_versions(str(dependency.versions)).pins:
            pins.setdefault(dependency.name, version)
    return pins
