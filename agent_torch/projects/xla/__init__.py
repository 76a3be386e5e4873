"""The XLA runtime that goes with a torch build. No torch_xla wheel declares which torch it needs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Iterator, Mapping, Sequence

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
from agent_torch.projects.base import Part, Project, Query, RewriteContext
from agent_torch.projects.xla.variables import CUDA_PLUGIN, device_for
from agent_torch.projects.xla.wheels import (
    NEW_ABI_SUFFIX,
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
        on_cuda = query.kind == _device(query) == "cuda"
        return [self.name, CUDA_PLUGIN] if on_cuda and query.request.required(self.name) else []

    def is_vendors(self, query: Query, requirement: Requirement) -> bool:
        return not query.request.projects.isdisjoint({"torch-neuronx", "libneuronxla"})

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
        if not (requirement.own or query.installed(requirement) or self_built(query, torch, requirement)):
            published_versions(torch, requirement)

    def select(self, query: Query, build: Build) -> Part:
        try:
            self.check_release(query, build.version)
            part = self._runtime_if_wanted(query, build)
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
        if line.name == CUDA_PLUGIN:
            return _cuda_plugin_entry(context, line)
        return _libtpu_entry(context, line) if line.name in XLA.flavours else keep(line)

    def after_install(self, interpreter: Interpreter) -> str | None:
        from agent_torch.environment.distributions import distributions
        from agent_torch.projects.xla.libpython import provide_libpython

        return provide_libpython(interpreter) if self.name in distributions(interpreter) else None

    def _runtime_if_wanted(self, query: Query, build: Build) -> Part:
        request = query.request
        is_on_a_tpu = query.worker.accelerator == "tpu"
        if request.required(self.name):
            return _runtime(query, build).with_findings(*_tensorflow_warnings(query))
        if is_on_a_tpu and request.required("torch-tpu"):
            return successor_for(query, build.version)
        if query.settings.xla == "on":
            return _runtime(query, build).with_findings(*_tensorflow_warnings(query))
        if not is_on_a_tpu:
            return Part()
        present = [
            *sorted(request.projects),
            *(dependency.name for dependency in request.dependencies),
            *sorted(query.neighbours),
        ]
        if rival := other_xla_user(present):
            return Part().with_findings(_left_to(rival, present, request.lines))
        return _optional_runtime(query, build)


PROJECT = XlaRuntime


def _device(query: Query) -> str:
    return device_for(query.settings, query.worker, has_cuda=query.kind == "cuda")


def _left_to(rival: str, present: Sequence[str], lines: Sequence[Line]) -> Finding:
    """Say why no runtime is added. That is a warning unless the other framework drives the TPU."""
    has_libtpu = any(name in XLA.flavours or name.endswith("-tpu") for name in present)
    if has_libtpu or any("tpu" in line.extras for line in lines):
        return Code.RUNTIME_SKIPPED.note(f"{rival} has its own XLA runtime here, so none is added for torch")
    return Code.IDLE_ACCELERATOR.warning(
        f"torch gets no TPU runtime and will use the CPU: {rival} has an XLA runtime of its own\n"
        "hint: list torch_xla, or set xla: on, to give torch the TPU all the same"
    )


def _tensorflow_warnings(query: Query) -> Iterator[Finding]:
    # pytorch/xla issues 6565 and 6990.
    if _device(query) == "tpu" and "tensorflow" in query.request.projects:
        yield Code.CONFLICT.warning(
            "tensorflow loads the libtpu of torch_xla, and then aborts the process\n"
            "hint: list tensorflow-cpu in its place"
        )


def _is_published(query: Query, pin: Version) -> bool:
    version = public_version(pin)
    if query.finder.local(XLA.name).wheels(version):
        return True
    if not pin.is_prerelease:
        return has_usual_suffix(pin) or pin.local == NEW_ABI_SUFFIX
    # A nightly links only against a nightly torch, and a release candidate tells no torch by itself.
    has_its_torch = query.nightly if pin.is_devrelease else query.request.torch.pin is not None
    return has_its_torch and bool(query.finder.listing(XLA.name).wheels(version))


def _optional_runtime(query: Query, build: Build) -> Part:
    """The runtime for a TPU that nobody asked for, which rules no build out."""
    try:
        part = _runtime(query, build)
    except Unfit as unfit:
        message = f"torch {build.version} gets no TPU runtime and will use the CPU: {unfit.reason}"
        return Part(findings=(Code.IDLE_ACCELERATOR.warning(message),), penalty=Penalty.IDLE)
    candidates = (
        attrs.evolve(candidate, optional=candidate.name not in query.request.projects)
        for candidate in part.candidates
    )
    return attrs.evolve(part, candidates=tuple(candidates))


def _runtime(query: Query, build: Build) -> Part:
    requirement = query.request.requirements.get(XLA.name) or Requirement(name=XLA.name, required=False)
    device, torch = _device(query), build.version
    present = query.installed(requirement) if build.source is Source.INSTALLED else None
    if present and series(present.version) == series(torch):
        return Part.kept(present)
    if requirement.own:
        (candidate,) = Part.left_alone(requirement).candidates
    elif wheel := self_built(query, torch, requirement):
        candidate = Candidate.of(wheel)
    elif device == "tpu" and not requirement.required and series(torch) > series(max(xla_releases())):
        raise Unfit(Cause.XLA, f"no torch_xla is that new, and {_about_the_successor(query, torch)}")
    else:
        candidate = published_runtime(query, build, requirement, device)
    runtime = _with_its_needs(query, candidate, device)
    if requirement.pin and requirement.pin.local == NEW_ABI_SUFFIX and candidate.source is Source.PYPI:
        message = (
            f"{requirement.asked} needs a torch with the C++11 ABI; using PyPI's build, which has the old one"
        )
        return attrs.evolve(runtime.with_findings(Code.VERSION_MOVED.warning(message)), fell_back=True)
    return runtime


def _about_the_successor(query: Query, torch: Version) -> str:
    """Tell whether torch-tpu would serve. It changes torch at every import, so it is never added unasked."""
    try:
        successor_for(query, torch)
    except Unfit as unfit:
        return f"its successor does not serve either: {unfit.reason}"
    return "its successor, torch-tpu, is a beta that is installed only if you list it"


def _with_its_needs(query: Query, candidate: Candidate, device: str) -> Part:
    """Add what the device needs beside torch_xla, and what the release fails to declare."""
    without_extras = attrs.evolve(candidate, broken_extras=_TPU_EXTRAS)
    if (
        candidate.version is None
        or candidate.version.is_prerelease
        or release_of(candidate.version) not in xla_releases()
    ):
        # Only its own metadata knows its libtpu.
        return Part((candidate if device == "tpu" else without_extras,))
    version = release_of(candidate.version)
    release = xla_release(version)
    dependencies = Part()
    if device == "tpu":
        dependencies = libtpu_for(query, version)
    elif device == "cuda":
        dependencies = _for_cuda(query, candidate, version)
    has_its_pin = any(f"{each.name}=={each.version}" == release.libtpu for each in dependencies.candidates)
    bridge = candidate if release.extra_resolves and has_its_pin else without_extras
    caps = tuple(Cap(name, SpecifierSet(), f"torch_xla {version} imports it") for name in release.undeclared)
    return Part((bridge, *dependencies.candidates), dependencies.findings, caps)


def _for_cuda(query: Query, candidate: Candidate, version: Version) -> Part:
    plugin = (
        cuda_plugin(query, candidate.wheel) if candidate.source is Source.WHEEL and candidate.wheel else None
    )
    part = Part((Candidate.of(plugin),) if plugin else ())
    if limit := xla_release(version).cuda_limit:
        return part.with_findings(Code.LIMITED_SUPPORT.warning(f"torch_xla {version} {limit}"))
    return part


def _cuda_plugin_entry(context: RewriteContext, line: Line) -> Entry:
    runtime = context.candidate(XLA.name)
    if not (context.choice and runtime):
        return keep(line)
    if context.choice.xla_device == "cuda" and runtime.source.is_given:
        return keep(line)
    return drop(line, f"{runtime} has no CUDA plugin for this worker")


def _libtpu_entry(context: RewriteContext, line: Line) -> Entry:
    if libtpu := context.candidate(*XLA.flavours):
        return drop(line, f"{libtpu} takes its place")
    device = context.choice and context.choice.xla_device
    if (device or context.worker.accelerator) == "tpu" or other_xla_user(context.request.projects):
        return keep(line)
    # A lock without torch lists it for a package that we do not know.
    if context.choice is None and context.request.hash_locked:
        return keep(line)
    return drop(line, "nothing drives a TPU on this worker")
