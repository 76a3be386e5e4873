"""The XLA runtime that goes with a torch build. No torch_xla wheel declares which torch it needs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Mapping, Sequence

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.facts.releases import xla_release, xla_releases
from agent_torch.facts.stack import XLA, other_xla_user
from agent_torch.model.choice import Build, Candidate, Cap, Cause, Penalty, Requirement, Source, Unfit
from agent_torch.model.entry import Entry, drop, keep
from agent_torch.model.findings import Code, Finding
from agent_torch.model.line import Line
from agent_torch.model.versions import dotted, has_usual_suffix, public_version, release_of, series
from agent_torch.projects.protocol import Part, Project
from agent_torch.projects.query import Query
from agent_torch.projects.rewriting import RewriteContext
from agent_torch.projects.xla.variables import CUDA_PLUGIN, device_for
from agent_torch.projects.xla.wheels import (
    NEW_ABI_SUFFIX,
    SUCCESSOR,
    cuda_plugin,
    libtpu_for,
    published_runtime,
    published_versions,
    self_built,
    successor_for,
)

if TYPE_CHECKING:
    from agent_torch.environment.interpreter import Interpreter

_TPU_EXTRAS = frozenset({"tpu", "tpuvm"})


class XlaRuntime(Project):
    def pages(self, query: Query) -> Sequence[str]:
        if not query.request.required(self.name):
            return []
        return [self.name, CUDA_PLUGIN] if query.kind == _device(query) == "cuda" else []

    def published(self, query: Query, requirement: Requirement, pin: Version) -> Requirement:
        if _is_published(query, pin):
            return requirement
        return attrs.evolve(requirement, pin=release_of(pin), inexact=True)

    def table_pages(self, query: Query, pin: Version) -> Sequence[str]:
        # It needs torch's cpu.cxx11.abi build, which has left the pages but is still served.
        return ["torch"] if pin.local == NEW_ABI_SUFFIX else []

    def check_release(self, query: Query, torch: Version) -> None:
        requirement = query.request.required(self.name)
        if requirement is None:
            return
        if requirement.version and not self.can_stay(requirement, torch):
            needed = dotted(series(requirement.version))
            raise Unfit(Cause.XLA, f"torch_xla {requirement.version} links only against torch {needed}")
        if requirement.own or query.installed(requirement):
            return
        if self_built(query, torch, requirement) is None:
            published_versions(torch, requirement)

    def select(self, query: Query, build: Build) -> Part:
        try:
            self.check_release(query, build.version)
            part = _runtime_if_needed(query, build)
        except Unfit as unfit:
            if build.source is not Source.OWN:
                raise
            message = f"the XLA runtime is left as it is listed: {unfit.reason}"
            return Part().with_findings(Code.CONFLICT.warning(message))
        return attrs.evolve(part, xla_device=_device(query)) if part.candidates else part

    def can_stay(self, requirement: Requirement, torch: Version) -> bool:
        return requirement.version is None or series(requirement.version) == series(torch)

    def known_releases(self) -> Mapping[Version, SpecifierSet]:
        return {version: SpecifierSet(f"=={dotted(series(version))}.*") for version in xla_releases()}

    def rewrite(self, context: RewriteContext, line: Line) -> Entry:
        device = context.choice.xla_device if context.choice else None
        if line.name in XLA.flavours:
            return _libtpu_entry(context, line, device or context.worker.accelerator)
        runtime = context.candidate(XLA.name) if line.name == CUDA_PLUGIN else None
        if runtime is None:
            return keep(line)
        if device == "cuda" and runtime.source.is_given:
            return keep(line)
        return drop(line, f"{runtime} has no CUDA plugin for this worker")

    def after_install(self, interpreter: Interpreter) -> str | None:
        from agent_torch.environment.distributions import distributions
        from agent_torch.projects.xla.libpython import provide_libpython

        return provide_libpython(interpreter) if self.name in distributions(interpreter) else None


PROJECT = XlaRuntime


def _device(query: Query) -> str:
    return device_for(query.settings, query.worker, has_cuda=query.kind == "cuda")


def _is_published(query: Query, pin: Version) -> bool:
    version = public_version(pin)
    if query.finder.local(XLA.name).wheels(version):
        return True
    if not pin.is_prerelease:
        return has_usual_suffix(pin) or pin.local == NEW_ABI_SUFFIX
    # A nightly links only against a nightly torch, and a release candidate tells no torch by itself.
    has_its_torch = query.nightly if pin.is_devrelease else query.request.torch.pin is not None
    if not has_its_torch:
        return False
    return bool(query.finder.listing(XLA.name).wheels(version))


def _runtime_if_needed(query: Query, build: Build) -> Part:
    """Choose the runtime that a line or the settings ask for, or else one for a TPU that would be idle."""
    request, is_switched_on = query.request, query.settings.xla == "on"
    if request.required(XLA.name):
        return _asked_runtime(query, build)
    if query.worker.accelerator != "tpu":
        return _asked_runtime(query, build) if is_switched_on else Part()
    if request.required(SUCCESSOR):
        return successor_for(query, build.version)
    return _asked_runtime(query, build) if is_switched_on else _optional_runtime(query, build)


def _left_to_another_framework(query: Query) -> Finding | None:
    """Say why no runtime is added, if so. That is a warning unless the other framework drives the TPU."""
    needed = [dependency.name for dependency in query.request.dependencies]
    present = [*sorted(query.request.projects), *needed, *sorted(query.neighbours)]
    rival = other_xla_user(present)
    if rival is None:
        return None
    has_libtpu = any(name in XLA.flavours or name.endswith("-tpu") for name in present)
    if has_libtpu or any("tpu" in line.extras for line in query.request.lines):
        return Code.RUNTIME_SKIPPED.note(f"{rival} has its own XLA runtime here, so none is added for torch")
    return Code.IDLE_ACCELERATOR.warning(
        f"torch gets no TPU runtime and will use the CPU: {rival} has an XLA runtime of its own\n"
        "hint: list torch_xla, or set xla: on, to give torch the TPU all the same"
    )


def _asked_runtime(query: Query, build: Build) -> Part:
    """Choose the runtime, and warn of the listed packages that cannot share a TPU with it."""
    part = _runtime(query, build)
    if _device(query) != "tpu":
        return part
    for name in sorted(query.request.projects.intersection(XLA.clashes)):
        message = (
            f"{name} loads the libtpu of torch_xla, and then aborts the process\n"
            f"hint: list {XLA.clashes[name]} in its place"
        )
        part = part.with_findings(Code.CONFLICT.warning(message))
    return part


def _optional_runtime(query: Query, build: Build) -> Part:
    """Choose the runtime for a TPU that nobody asked for, which rules no build out."""
    if finding := _left_to_another_framework(query):
        return Part().with_findings(finding)
    try:
        part = _runtime(query, build)
    except Unfit as unfit:
        message = f"torch {build.version} gets no TPU runtime and will use the CPU: {unfit.reason}"
        return Part(findings=(Code.IDLE_ACCELERATOR.warning(message),), penalty=Penalty.IDLE)
    listed = query.request.projects
    marked = (attrs.evolve(candidate, optional=candidate.name not in listed) for candidate in part.candidates)
    return attrs.evolve(part, candidates=tuple(marked))


def _runtime(query: Query, build: Build) -> Part:
    """Choose torch_xla, and what it needs. Raises Unfit."""
    requirement = query.request.requirements.get(XLA.name, Requirement(name=XLA.name, required=False))
    present = query.installed_beside(build, requirement)
    if present and series(present.version) == series(build.version):
        return Part.kept(present)
    candidate = _torch_xla(query, build, requirement)
    runtime = _with_dependencies(query, candidate)
    if requirement.suffix == NEW_ABI_SUFFIX and candidate.source is Source.PYPI:
        message = (
            f"{requirement.asked} needs a torch with the C++11 ABI; using PyPI's build, which has the old one"
        )
        return runtime.with_findings(Code.VERSION_MOVED.warning(message)).as_fallback()
    return runtime


def _torch_xla(query: Query, build: Build, requirement: Requirement) -> Candidate:
    device, torch = _device(query), build.version
    if requirement.own:
        return Candidate.own(requirement)
    if wheel := self_built(query, torch, requirement):
        return Candidate.of(wheel)
    is_added_for_a_tpu = device == "tpu" and not requirement.required
    if is_added_for_a_tpu and series(torch) > series(max(xla_releases())):
        raise Unfit(Cause.XLA, f"no torch_xla is that new, and {_about_the_successor(query, torch)}")
    return published_runtime(query, build, requirement, device)


def _about_the_successor(query: Query, torch: Version) -> str:
    """Tell whether torch-tpu would serve. It changes torch at every import, so it is never added unasked."""
    try:
        successor_for(query, torch)
    except Unfit as unfit:
        return f"its successor does not serve either: {unfit.reason}"
    return f"its successor, {SUCCESSOR}, is a beta that is installed only if you list it"


def _with_dependencies(query: Query, torch_xla: Candidate) -> Part:
    """Add what the device needs beside torch_xla, and what the release fails to declare."""
    device, version = _device(query), _known_release(torch_xla)
    without_extras = attrs.evolve(torch_xla, broken_extras=_TPU_EXTRAS)
    if version is None:
        # Only its own metadata knows its libtpu.
        return Part((torch_xla if device == "tpu" else without_extras,))
    release, support = xla_release(version), Part()
    if device == "tpu":
        support = libtpu_for(query, version)
    elif device == "cuda":
        support = _for_cuda(query, torch_xla, version)
    pins = [f"{candidate.name}=={candidate.version}" for candidate in support.candidates]
    keeps_its_extras = release.extra_resolves and release.libtpu in pins
    caps = tuple(Cap(name, SpecifierSet(), f"torch_xla {version} imports it") for name in release.undeclared)
    candidates = (torch_xla if keeps_its_extras else without_extras, *support.candidates)
    return Part(candidates, support.findings, caps)


def _known_release(torch_xla: Candidate) -> Version | None:
    """Tell which release it is, if the facts describe it."""
    if torch_xla.version is None or torch_xla.version.is_prerelease:
        return None
    release = release_of(torch_xla.version)
    return release if release in xla_releases() else None


def _for_cuda(query: Query, torch_xla: Candidate, version: Version) -> Part:
    plugin = cuda_plugin(query, torch_xla.download) if torch_xla.download else None
    part = Part.of(plugin) if plugin else Part()
    if limit := xla_release(version).cuda_limit:
        return part.with_findings(Code.LIMITED_SUPPORT.warning(f"torch_xla {version} {limit}"))
    return part


def _libtpu_entry(context: RewriteContext, line: Line, device: str) -> Entry:
    if libtpu := context.candidate(*XLA.flavours):
        return drop(line, f"{libtpu} takes its place")
    if device == "tpu":
        return keep(line)
    if other_xla_user(context.request.projects):
        return keep(line)
    # Without torch, it is listed for a package that we do not know.
    return keep(line) if context.is_torchless else drop(line, "nothing drives a TPU on this worker")
