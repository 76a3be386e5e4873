"""Packages that link torch's C++ API, and that their authors publish elsewhere than on PyPI.

Each gets the first of these: the one that is there, the user's own wheel, a prebuilt wheel for this very
build, a source build. One that cannot work on the worker is left out.
"""

from __future__ import annotations

import re
from typing import Any, Iterator, Mapping, Sequence

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.compat.tags import fits
from agent_torch.facts.mending import is_site_suffix
from agent_torch.facts.releases import has_cxx11_abi
from agent_torch.model.choice import Build, Candidate, Penalty, Requirement, Source
from agent_torch.model.entry import Entry, drop, keep, replace
from agent_torch.model.findings import Code, Finding, enumerated
from agent_torch.model.labels import Label, label_in, label_of
from agent_torch.model.line import SOURCE_OPTIONS, Line, option_line
from agent_torch.model.versions import CPU, NEWEST, dotted, numbers, public_version, series, version_within
from agent_torch.model.wheel import Listing, Origin, Wheel
from agent_torch.model.worker import Worker
from agent_torch.projects.protocol import Part, Project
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
        return self._from_own_source(query, build, requirement)

    def rewrite(self, context: RewriteContext, line: Line) -> Entry:
        if not line.is_options:
            return super().rewrite(context, line)
        others = [option for option in line.options if not self._is_spent(context, option.value)]
        if len(others) == len(line.options):
            return keep(line)
        reason = f"its packages are chosen for {context.torch}"
        return replace(line, option_line(*others), reason) if others else drop(line, reason)

    def _is_spent(self, context: RewriteContext, page: str) -> bool:
        """Whether it is a page of the publisher's that is not needed, or whose wheels would not load."""
        if context.build is None or not re.search(self.facts.pattern or "", page):
            return False
        candidate = context.candidate(self.name)
        if candidate is None or candidate.source is Source.BUILD:
            # This build's page may have a wheel that we could not see.
            return not _suits(label_in(page), context.build)
        return candidate.source is not Source.OWN

    def _by_version(self, query: Query, build: Build, requirement: Requirement) -> Part:
        """Choose for a line that names no source."""
        if self._is_pure(requirement):
            return self._from_source(requirement)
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
        return self._from_source(requirement).with_findings(Code.SOURCE_BUILD.note(message))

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

    def _from_own_source(self, query: Query, build: Build, requirement: Requirement) -> Part:
        if obstacle := self._wrong_backend(query, build):
            return Part.dropped(query, requirement, obstacle)
        part = Part.left_alone(requirement) if requirement.on_own_index else self._from_source(requirement)
        return part.with_findings(*self._old_gpu_warnings(query, requirement))

    def _from_source(self, requirement: Requirement) -> Part:
        return Part((Candidate(name=self.name, version=requirement.version, source=Source.BUILD),))

    def _is_pure(self, requirement: Requirement) -> bool:
        if not self.facts.pure or requirement.version is None:
            return False
        return requirement.version in SpecifierSet(self.facts.pure)

    def _is_authors(self, wheel: Wheel) -> bool:
        return bool(self.facts.home) and wheel.url.startswith(self.facts.home)

    def _objection_to(self, query: Query, build: Build, wheel: Wheel) -> str | None:
        """Why a wheel that a line names would not load. The facts describe only the authors' own."""
        if build.backend is None:
            return None
        label = label_of(wheel)
        if not _suits(label, build):
            return f"is built for {label}"
        return self._flaw_of(query, build, wheel) if self._is_authors(wheel) else None

    def _flaw_of(self, query: Query, build: Build, wheel: Wheel) -> str | None:
        rules = (rule for rule in self.facts.unusable if _rules_out(rule, wheel, build, query.worker))
        return next((rule["reason"] for rule in rules), None)

    def _wrong_backend(self, query: Query, build: Build) -> str | None:
        kind = build.kind or query.kind
        if self.facts.runs_on and kind not in self.facts.runs_on:
            return f"it needs a {enumerated(self.facts.runs_on, 'or')} build of torch"
        return None

    def _old_gpu(self, query: Query, requirement: Requirement) -> str | None:
        """Why even the worker's newest GPU is too old for the newest allowed release."""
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
                wheels = [wheel for wheel in listing.wheels(version) if self._is_usable(query, build, wheel)]
                for wheel in sorted(wheels, key=lambda wheel: _closeness(wheel, build), reverse=True):
                    if not query.extension_finder.is_unmirrored(wheel):
                        return wheel
        return None

    def _listings(self, query: Query, build: Build) -> Iterator[Listing]:
        yield query.finder.local(self.name)
        # No published wheel links against a vendor's build or a nightly.
        if build.backend is None or build.foreign or build.version.is_prerelease:
            return
        if build.version in SpecifierSet(self.facts.page_for):
            page = self.facts.page_of(build.version, build.backend)
            yield query.extension_finder.by_authors(self.name, page)
        yield query.extension_finder.by_others(self.name)

    def _is_usable(self, query: Query, build: Build, wheel: Wheel) -> bool:
        label = label_of(wheel)
        if not fits(wheel, query.worker) or not _suits(label, build):
            return False
        if query.request.hash_locked and not wheel.sha256:
            return False
        # The operator's own builds need no label.
        if wheel.origin is Origin.FIND_LINKS:
            return True
        return _tells_its_build(label, build, query.worker) and not self._flaw_of(query, build, wheel)


PROJECT = Extension


def _label_asked(query: Query, requirement: Requirement) -> Label | None:
    """Read the pin's suffix, unless it names a build that no installer could find."""
    if requirement.suffix is None or requirement.wheel:
        return None
    # Beside a vendor's torch that we have replaced, it was that vendor's too.
    if is_site_suffix(requirement.suffix) or query.request.torch.inexact:
        return None
    return label_in(requirement.suffix)


def _installer_may_find(query: Query, build: Build, label: Label) -> bool:
    """Whether the pinned build would load, and the installer looks somewhere that we do not."""
    if not _suits(label, build):
        return False
    options = (line for line in query.request.lines if line.is_options)
    named = [url for line in options for url in line.values(*SOURCE_OPTIONS)]
    return any(not on_index(url, query.settings) for url in (*named, *query.settings.extra_index_url))


def _wheel_kind(build: Build) -> str | None:
    """The kind of extension wheel that a build takes. None is built for Intel's GPUs: they get the CPU's."""
    return "cpu" if build.kind == "xpu" else build.kind


def _tells_its_build(label: Label, build: Build, worker: Worker) -> bool:
    """Whether a label names a torch and this kind of back end. macOS has only one kind."""
    if not label.torch:
        return False
    return label.kind == _wheel_kind(build) if label.kind else worker.os == "macos"


def _suits(label: Label, build: Build) -> bool:
    """Whether nothing that the label says is against the build."""
    if label.torch not in ((), series(build.version)):
        return False
    if not build.foreign and label.cxx11_abi not in (None, has_cxx11_abi(build)):
        return False
    if build.backend is None:
        return True
    if label.kind == "cuda":
        # Another CUDA minor loads.
        return label.toolkit[:1] == (build.cuda_major,)
    return label.kind in ("", _wheel_kind(build))


def _closeness(wheel: Wheel, build: Build) -> tuple[bool, tuple[int, ...]]:
    """Rank a wheel: the same toolkit is best, then the newest that is not newer than torch's."""
    toolkit = label_of(wheel).toolkit
    return toolkit <= build.toolkit, toolkit


def _rules_out(rule: Mapping[str, Any], wheel: Wheel, build: Build, worker: Worker) -> bool:
    """Whether all the conditions of a row of ``unusable`` hold."""
    conditions = [
        public_version(wheel.version) in SpecifierSet(rule["versions"]),
        build.version in SpecifierSet(rule.get("torch", "")),
        rule.get("cxx11_abi") in (None, has_cxx11_abi(build)),
    ]
    if "below_glibc" in rule:
        conditions.append(numbers(worker.glibc or "0") < numbers(rule["below_glibc"]))
    if "from_gpu" in rule:
        conditions.append(_newest_capability(worker) >= numbers(rule["from_gpu"]))
    return all(conditions)


def _newest_capability(worker: Worker) -> tuple[int, ...]:
    """The highest compute capability among the worker's GPUs; empty without an NVIDIA GPU."""
    return max(map(numbers, worker.devices), default=()) if worker.accelerator == "cuda" else ()
