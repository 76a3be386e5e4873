"""Packages that link torch's C++ API, and that their authors publish elsewhere than on PyPI.

Each gets the first of these: the one that is there, the user's own wheel, a prebuilt wheel for this very
build, a source build. One that cannot work on the worker is left out.
"""

from __future__ import annotations

import re
from typing import Iterator, Sequence

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.compat.tags import fitting
from agent_torch.facts import meets
from agent_torch.facts.mending import is_site_suffix
from agent_torch.facts.releases import has_cxx11_abi
from agent_torch.facts.stack import CHOSEN, EXTENSIONS
from agent_torch.model.choice import Build, Candidate, Penalty, Requirement, Source
from agent_torch.model.entry import Entry, drop, keep, replace
from agent_torch.model.findings import Code, Finding, enumerated
from agent_torch.model.labels import Label, label_in, label_of
from agent_torch.model.line import SOURCE_OPTIONS, Line, option_line
from agent_torch.model.versions import CPU, NEWEST, dotted, numbers, series, version_within
from agent_torch.model.wheel import Listing, Origin, Wheel
from agent_torch.model.worker import Worker
from agent_torch.projects.protocol import Part, Project, loads_beside
from agent_torch.projects.query import Query
from agent_torch.projects.rewriting import RewriteContext
from agent_torch.record.locations import on_index


class Extension(Project):
    def table_pages(self, query: Query, pin: Version) -> Sequence[str]:
        return ()

    def select(self, query: Query, build: Build) -> Part:
        requirement = query.request.requirements[self.name]
        if present := query.installed_beside(build, requirement):
            return Part.kept(present)
        if not requirement.own:
            return self._by_version(query, build, requirement)
        if requirement.wheel:
            return self._with_own_wheel(query, build, requirement, requirement.wheel)
        if obstacle := self._wrong_backend(query, build):
            return Part.dropped(query, requirement, obstacle)
        part = Part.left_alone(requirement) if requirement.on_own_index else _from_source(requirement)
        return part.with_findings(*self._old_gpu_warnings(query, requirement))

    def rewrite(self, context: RewriteContext, line: Line) -> Entry:
        if not line.is_options:
            return super().rewrite(context, line)
        build = context.build
        if build is None:
            return keep(line)
        others = [option for option in line.options if not self._is_spent(context, build, option.value)]
        if len(others) == len(line.options):
            return keep(line)
        reason = f"its packages are chosen for {context.torch}"
        return replace(line, option_line(*others), reason) if others else drop(line, reason)

    def _is_spent(self, context: RewriteContext, build: Build, page: str) -> bool:
        """Whether it is a page of the publisher's that is not needed, or whose wheels would not load."""
        if not re.search(self.facts.pattern, page):
            return False
        chosen = context.candidate(self.name)
        if chosen and chosen.source is Source.OWN:
            return False
        # The page serves all of the publisher's packages, and may have a wheel that we could not see.
        names = (name for name in EXTENSIONS if CHOSEN[name].pattern == self.facts.pattern)
        sources = {candidate.source for candidate in map(context.candidate, names) if candidate}
        if sources and sources.isdisjoint((Source.BUILD, Source.OWN)):
            return True
        return not _suits(label_in(page), build)

    def _by_version(self, query: Query, build: Build, requirement: Requirement) -> Part:
        """Choose for a line that names no source."""
        if requirement.version and requirement.version in SpecifierSet(self.facts.pure):
            return _from_source(requirement)
        if obstacle := self._wrong_backend(query, build) or self._old_gpu(query, requirement):
            return Part.dropped(query, requirement, obstacle)
        label = _label_asked(query, requirement)
        if label == Label():
            # A suffix that we cannot read means a build of the user's own.
            return Part.left_alone(requirement)
        if wheel := self._prebuilt(query, build, requirement):
            return self._with_prebuilt(build, wheel)
        if label and _installer_may_find(query, build, label):
            return Part.left_alone(requirement)
        return self._without_wheel(query, build, requirement).as_fallback(Penalty.SOURCE_BUILD)

    def _with_prebuilt(self, build: Build, wheel: Wheel) -> Part:
        part, label = Part.of(wheel), label_of(wheel)
        if label.kind == "cpu" and build.backend not in (None, CPU):
            message = f"{self.name} has no {build.backend} build, and will use the CPU"
            part = part.with_findings(Code.IDLE_ACCELERATOR.warning(message))
        # Another CUDA minor loads, but is not what its authors have tested.
        return part if label.cuda in (None, build.backend) else part.as_fallback()

    def _without_wheel(self, query: Query, build: Build, requirement: Requirement) -> Part:
        torch = f"torch {build.version} {build.name}"
        lack = f"no wheel of it is known for {torch} with Python {query.worker.python_name}"
        if self.facts.without_wheel == "drop":
            return Part.dropped(query, requirement, lack)
        if self.facts.without_wheel == "pypi":
            part = Part.pinned(self.name, requirement.version) if requirement.version else Part()
            message = f"{requirement.asked} is left to the installer: {lack}"
            return part.with_findings(Code.FOREIGN_BUILD.warning(message))
        message = f"{requirement.asked} is built from source, which can take long: {lack}"
        return _from_source(requirement).with_findings(Code.SOURCE_BUILD.note(message))

    def _with_own_wheel(self, query: Query, build: Build, requirement: Requirement, wheel: Wheel) -> Part:
        """Keep it if it fits. If not, another build is better; failing that, it is chosen by its version."""
        if objection := self._objection_to(query, build, wheel):
            part = self._by_version(query, build, attrs.evolve(requirement, own=False, wheel=None))
            message = f"{requirement.asked} is chosen again by its version: it {objection}"
            return part.with_findings(Code.LINE_MENDED.warning(message)).as_fallback(Penalty.SOURCE_BUILD)
        is_mirrored = query.settings.extensions_url and self._is_authors(wheel)
        mirrored = self._prebuilt(query, build, requirement) if is_mirrored else None
        part = Part.of(mirrored) if mirrored else Part.left_alone(requirement)
        return part.with_findings(*self._old_gpu_warnings(query, requirement))

    def _is_authors(self, wheel: Wheel) -> bool:
        return bool(self.facts.home) and wheel.url.startswith(self.facts.home)

    def _objection_to(self, query: Query, build: Build, wheel: Wheel) -> str | None:
        """Say why a wheel that a line names would not load. The facts describe only the authors' own."""
        if build.backend is None:
            return None
        label = label_of(wheel)
        if not _suits(label, build):
            return f"is built for {label}"
        return self._flaw_of(query.worker, build, wheel) if self._is_authors(wheel) else None

    def _flaw_of(self, worker: Worker, build: Build, wheel: Wheel) -> str | None:
        """Give the reason of the first row of ``unusable`` whose conditions all hold."""
        gpu = dotted(_newest_capability(worker))
        for row in self.facts.unusable:
            if row.get("cxx11_abi") not in (None, has_cxx11_abi(build)):
                continue
            if meets(row, versions=wheel.version, torch=build.version, glibc=worker.glibc, capability=gpu):
                return str(row["reason"])
        return None

    def _wrong_backend(self, query: Query, build: Build) -> str | None:
        if (build.kind or query.kind) in self.facts.runs_on:
            return None
        return f"it needs a {enumerated(self.facts.runs_on, 'or')} build of torch"

    def _old_gpu(self, query: Query, requirement: Requirement) -> str | None:
        """Say why even the worker's newest GPU is too old for the newest allowed release."""
        newest = _newest_capability(query.worker)
        if not newest:
            return None
        version = version_within(requirement.specifier) or NEWEST
        for versions, oldest in self.facts.oldest_gpu.items():
            if SpecifierSet(versions).contains(version, prereleases=True) and newest < numbers(oldest):
                return f"it needs compute capability {oldest}, and this worker has {dotted(newest)}"
        return None

    def _old_gpu_warnings(self, query: Query, requirement: Requirement) -> Iterator[Finding]:
        """Warn of a GPU that seems too old. The user's own build may be a fork that serves it."""
        if obstacle := self._old_gpu(query, requirement):
            message = f"{requirement.asked} stays, but may not work here: {obstacle}"
            yield Code.LIMITED_SUPPORT.warning(message)

    def _prebuilt(self, query: Query, build: Build, requirement: Requirement) -> Wheel | None:
        """Find the newest allowed release's wheel, from the first source that has one."""
        for listing in self._listings(query, build):
            for version in filter(requirement.allows, listing.versions):
                if version.is_prerelease and not requirement.pin:
                    continue
                wheels = fitting(filter(query.can_name, listing.wheels(version)), query.worker)
                wheels = [wheel for wheel in wheels if self._loads(query.worker, build, wheel)]
                for wheel in sorted(wheels, key=lambda wheel: _closeness(wheel, build), reverse=True):
                    if not query.extension_finder.is_unmirrored(wheel):
                        return wheel
        return None

    def _listings(self, query: Query, build: Build) -> Iterator[Listing]:
        yield query.finder.local(self.name)
        # No published wheel links against a vendor's build, or against a nightly.
        if build.backend is None or build.foreign:
            return
        if build.version.is_prerelease:
            return
        if build.version in SpecifierSet(self.facts.page_for):
            page = self.facts.page_of(build.version, build.backend)
            yield query.extension_finder.by_authors(self.name, page)
        yield query.extension_finder.by_others(self.name)

    def _loads(self, worker: Worker, build: Build, wheel: Wheel) -> bool:
        """Whether a listed wheel is known to load beside the build."""
        label = label_of(wheel)
        if not _suits(label, build):
            return False
        # The operator's own builds need no label.
        if wheel.origin is Origin.FIND_LINKS:
            return True
        if self._flaw_of(worker, build, wheel):
            return False
        if not label.torch:
            return False
        # macOS has only one kind of back end.
        return label.kind == _wheel_kind(build) if label.kind else worker.os == "macos"


PROJECT = Extension


def _from_source(requirement: Requirement) -> Part:
    return Part((Candidate(name=requirement.name, version=requirement.version, source=Source.BUILD),))


def _label_asked(query: Query, requirement: Requirement) -> Label | None:
    """Read the pin's suffix, unless it names a build that no installer could find."""
    if requirement.suffix is None or requirement.wheel:
        return None
    # Beside a vendor's torch that we have replaced, it was that vendor's too.
    if query.request.torch.inexact:
        return None
    return None if is_site_suffix(requirement.suffix) else label_in(requirement.suffix)


def _installer_may_find(query: Query, build: Build, label: Label) -> bool:
    """Whether the pinned build would load, and the installer looks somewhere that we do not."""
    if not _suits(label, build):
        return False
    options = (line for line in query.request.lines if line.is_options)
    named = [url for line in options for url in line.values(*SOURCE_OPTIONS)]
    return any(not on_index(url, query.settings) for url in (*named, *query.settings.extra_index_url))


def _wheel_kind(build: Build) -> str | None:
    """Tell which kind of wheel a build takes. None is built for Intel's GPUs: they get the CPU's."""
    return "cpu" if build.kind == "xpu" else build.kind


def _suits(label: Label, build: Build) -> bool:
    """Whether nothing that the label says is against the build."""
    if label.torch not in ((), series(build.version)):
        return False
    if not build.foreign and label.cxx11_abi not in (None, has_cxx11_abi(build)):
        return False
    return loads_beside(label, build, _wheel_kind(build))


def _closeness(wheel: Wheel, build: Build) -> tuple[bool, tuple[int, ...]]:
    """Rank a wheel: the same toolkit is best, then the newest that is not newer than torch's."""
    toolkit = label_of(wheel).toolkit
    return toolkit <= build.toolkit, toolkit


def _newest_capability(worker: Worker) -> tuple[int, ...]:
    """Find the highest compute capability among the worker's GPUs; empty without an NVIDIA GPU."""
    return max(map(numbers, worker.devices), default=()) if worker.accelerator == "cuda" else ()
