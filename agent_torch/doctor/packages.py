"""Checks on which distributions are installed together."""

from __future__ import annotations

import os
import re
from typing import Iterator

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from agent_torch.compat.hardware import objection
from agent_torch.doctor.examined import Examined
from agent_torch.doctor.result import Result
from agent_torch.install.variables import other_xla_user
from agent_torch.model.names import COMPANIONS, FOLLOWERS, LIBTPU, TRITONS, runtime_kind
from agent_torch.model.wheel import Installed, wheel_at


def check_build(environment: Examined) -> Iterator[Result]:
    torch = environment.torch
    build = f"torch {torch.version} ({torch.backend or 'unknown back end'})"
    # Only a warning: the facts describe published builds, and this may be someone's own. Running decides.
    if torch.backend and (reason := objection(torch.version, torch.backend, environment.worker)):
        fix = f"{environment.command('install FILE')} replaces it with a build for this worker"
        yield Result("torch", "warning", f"{build} does not suit this worker: {reason}", fix)
    else:
        yield Result("torch", "ok", f"{build} is installed")


def check_pairing(environment: Examined) -> Iterator[Result]:
    """What packages declare about torch. It is all that there is to go by on Windows and macOS."""
    torch, packages = environment.torch, environment.packages
    for package in (packages[name] for name in (*COMPANIONS, *FOLLOWERS, "torch-tpu") if name in packages):
        for wanted in _requirements(package, "torch"):
            # A pin may name a suffix that PyPI's build of the same torch does not carry.
            allowed = SpecifierSet(",".join(str(clause).partition("+")[0] for clause in wanted.specifier))
            spellings = (torch.version, torch.version.base_version)
            if not wanted.marker and not any(allowed.contains(it, prereleases=True) for it in spellings):
                message = f"{package.name} {package.version} needs torch{allowed}, not {torch.version}"
                fix = f"list both in a file, and run {environment.command('install FILE')}"
                yield Result("pairing", "warning", message, fix)


def check_tritons(environment: Examined) -> Iterator[Result]:
    present = [environment.distributions[name] for name in TRITONS if name in environment.distributions]
    names = [found.installed.name for found in present]
    wanted = [
        str(requirement).partition(";")[0] for requirement in _requirements(environment.torch, *TRITONS)
    ]
    if len({found.folder for found in present}) < len(present):
        message = f"{' and '.join(names)} are installed, and have overwritten each other's files"
        fix = f"pip uninstall {' '.join(names)}, then install {wanted[0] if wanted else 'one of them'} again"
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
    if package.name in COMPANIONS:
        suffix = re.match(r"cu(\d\d)\d", package.version.local or "")
        return int(suffix[1]) if suffix else None
    if runtime_kind(package.name) != "cuda":
        return None
    if suffix := re.search(r"-cu(\d+)$", package.name):
        return int(suffix[1])
    # From CUDA 13 most names have no suffix, and only some versions follow the toolkit's.
    follows_toolkit = package.name.startswith("nvidia-cuda-") and package.version.major >= 13
    return package.version.major if follows_toolkit else None


def check_libtpu(environment: Examined) -> Iterator[Result]:
    """Goes in torch_xla's own order: the variable, a bundled copy, the package."""
    if environment.xla_device != "tpu" and (
        environment.xla_device or environment.worker.accelerator != "tpu"
    ):
        return
    packages = environment.packages
    if "torch-xla" not in packages:
        if "torch-tpu" not in packages:
            message = "this worker has a TPU, but no runtime for it is installed"
            yield Result("libtpu", "warning", message, f"run {environment.command('xla install')}")
        return
    override = environment.environ.get("TPU_LIBRARY_PATH")
    if override == "":
        yield Result(
            "libtpu", "failed", "TPU_LIBRARY_PATH is empty, so torch_xla looks for no libtpu", "unset it"
        )
    elif override and not os.path.isfile(override):
        yield Result("libtpu", "failed", f"TPU_LIBRARY_PATH names {override}, which is absent", "unset it")
    elif override and not _is_packaged_libtpu(override, environment):
        message = f"TPU_LIBRARY_PATH replaces the pinned libtpu with {override}"
        yield Result("libtpu", "warning", message, "unset it, unless that build suits this torch_xla")
    elif (
        not override and (environment.distributions["torch-xla"].folder / "torch_xla/lib/libtpu.so").exists()
    ):
        yield Result("libtpu", "ok", "torch_xla has its own libtpu")
    else:
        yield _libtpu_package(environment)


def _is_packaged_libtpu(path: str, environment: Examined) -> bool:
    holders = [environment.distributions[name] for name in LIBTPU if name in environment.distributions]
    return any(os.path.realpath(path) == os.path.realpath(it.folder / "libtpu/libtpu.so") for it in holders)


def _libtpu_package(environment: Examined) -> Result:
    packages = environment.packages
    xla, fix = packages["torch-xla"], f"run {environment.command('xla install')}"
    present = [packages[name] for name in LIBTPU if name in packages]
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
    if other := other_xla_user(packages.values()):
        return Result("libtpu", "warning", message, f"use {other} and torch_xla in separate environments")
    return Result("libtpu", "failed", message, fix)


def _libtpu_pin(xla: Installed) -> tuple[str, Version] | None:
    # 2.6 pins both names, and its libtpu-nightly is an empty placeholder.
    for name in LIBTPU:
        for requirement in _requirements(xla, name):
            if requirement.url and (wheel := wheel_at(requirement.url)):
                return name, wheel.version
            for clause in requirement.specifier:
                if clause.operator == "==" and "*" not in clause.version:
                    return name, Version(clause.version)
    return None


def _is_same_build(installed: Version, pinned: Version) -> bool:
    # 0.0.21.1 is 0.0.21 built for more Pythons.
    return (installed.release[: len(pinned.release)], installed.dev) == (pinned.release, pinned.dev)


def _requirements(package: Installed, *names: str) -> Iterator[Requirement]:
    for line in package.requires:
        try:
            requirement = Requirement(line)
        except InvalidRequirement:  # Old wheels have spellings that tell us nothing reliable.
            continue
        if canonicalize_name(requirement.name) in names:
            yield requirement
