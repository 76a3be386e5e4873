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
from agent_torch.inputs.locations import on_index
from agent_torch.model.choice import Build, Candidate, Penalty, Requirement, Source
from agent_torch.model.entry import Entry, drop, keep, replace
from agent_torch.model.findings import Code, Dropped, Finding, enumerated
from agent_torch.model.labels import Label, label_in, label_of
from agent_torch.model.line import SOURCE_OPTIONS, Line, option_line
from agent_torch.model.versions import CPU, NEWEST, dotted, numbers, public_version, series, version_within
from agent_torch.model.wheel import Listing, Origin, Wheel
from agent_torch.model.worker import Worker
from agent_torch.projects.base import Part, Project, Query, RewriteContext


class Extension(Project):
    def table_pages(self, query: Query, pin: Version) -> Sequence[str]:
        return ()

    def select(self, query: Query, build: Build) -> Part:
        requirement = query.request.requirements[self.name]
        if build.source is Source.INSTALLED and (present := query.installed(requirement)):
            return Part.kept(present)
        if requirement.own and not requirement.wheel:
            return self._from_own_source(query, build, requirement)
        if requirement.own and requirement.wheel:
            return self._with_own_wheel(query, build, requirement, requirement.wheel)
        return self._by_version(query, build, requirement)

    def rewrite(self, context: RewriteContext, line: Line) -> Entry:
        if not line.is_options:
            return super().rewrite(context, line)
        others = [each for each in line.options if not self._is_spent(context, each.value)]
        if len(others) == len(line.options):
            return keep(line)
        reason = f"its packages are chosen for {context.torch}"
        return replace(line, option_line(*others), reason) if others else drop(line, reason)

    def _is_spent(self, context: RewriteContext, page: str) -> bool:
        """Whether it is a page of the publisher's that is not needed, or whose wheels would not load."""
        candidate = context.candidate(self.name)
        if not (context.build and re.search(self.facts.pattern or "", page)):
            return False
        if candidate and candidate.source is not Source.BUILD:
            return candidate.source is not Source.OWN
        # This build's page may have a wheel that we could not see.
        return not _suits(label_in(page), context.build)

    def _from_own_source(self, query: Query, build: Build, requirement: Requirement) -> Part:
        if obstacle := self._wrong_backend(query, build):
            return Part.left_out(query, self.name, _dropped(requirement, obstacle))
        part = Part.left_alone(requirement) if requirement.on_own_index else self._from_source(requirement)
        return part.with_findings(*self._old_gpu_warnings(query, build, requirement))

    def _old_gpu_warnings(self, query: Query, build: Build, requirement: Requirement) -> Iterator[Finding]:
        """Warn of a GPU that seems too old. The user's own build may be a fork that serves it."""
        if obstacle := self._old_gpu(query, build, requirement):
            yield Code.LIMITED_SUPPORT.warning(
                f"{requirement.asked} stays, but may not work here: {obstacle}"
            )

    def _with_own_wheel(self, query: Query, build: Build, requirement: Requirement, wheel: Wheel) -> Part:
        """Keep it if it fits. If not, another build is better; failing that, it is chosen by its version."""
        objection = self._objection_to(query, build, wheel) if build.backend else None
        if objection is None:
            is_mirrored = query.settings.extensions_url and self._is_authors(wheel)
            mirrored = self._prebuilt(query, build, requirement) if is_mirrored else None
            part = Part((Candidate.of(mirrored),)) if mirrored else Part.left_alone(requirement)
            return part.with_findings(*self._old_gpu_warnings(query, build, requirement))

        part = self._by_version(query, build, attrs.evolve(requirement, own=False, wheel=None))
        message = f"{requirement.asked} is chosen again by its version: it {objection}"
        penalty = max(part.penalty, Penalty.SOURCE_BUILD)
        return attrs.evolve(part, fell_back=True, penalty=penalty).with_findings(
            Code.LINE_MENDED.warning(message)
        )

    def _objection_to(self, query: Query, build: Build, wheel: Wheel) -> str | None:
        """Why a wheel that a line names would not load. The facts describe only the authors' own."""
        label = label_of(wheel)
        if not _suits(label, build):
            return f"is built for {label}"
        return self._flaw_of(query, build, wheel) if self._is_authors(wheel) else None

    def _is_authors(self, wheel: Wheel) -> bool:
        return bool(self.facts.home) and wheel.url.startswith(self.facts.home)

    def _flaw_of(self, query: Query, build: Build, wheel: Wheel) -> str | None:
        rules = (rule for rule in self.facts.unusable if _is_ruled_out(rule, wheel, build, query.worker))
        return next((rule["reason"] for rule in rules), None)

    def _by_version(self, query: Query, build: Build, requirement: Requirement) -> Part:
        if self.facts.pure and requirement.version and requirement.version in SpecifierSet(self.facts.pure):
            return self._from_source(requirement)
        if obstacle := self._wrong_backend(query, build) or self._old_gpu(query, build, requirement):
            return Part.left_out(query, self.name, _dropped(requirement, obstacle))
        label = _label_asked(query, requirement)
        if label == Label():
            return Part.left_alone(requirement)
        if wheel := self._prebuilt(query, build, requirement):
            # Another CUDA minor loads, but is not what its authors have tested.
            is_inexact = label_of(wheel).cuda not in (None, build.backend)
            return Part((Candidate.of(wheel),), tuple(self._idleness(wheel, build)), fell_back=is_inexact)

        if label and _suits(label, build) and _has_other_sources(query):
            return Part.left_alone(requirement)

        torch = f"torch {build.version} {build.name}"
        lack = f"no wheel of it is known for {torch} with Python {query.worker.python_name}"
        if self.facts.without_wheel == "drop":
            part = Part.left_out(query, self.name, _dropped(requirement, lack))
        elif self.facts.without_wheel == "pypi":
            part = Part.pinned(self.name, requirement.version) if requirement.version else Part()
            part = part.with_findings(
                Code.FOREIGN_BUILD.warning(f"{requirement.asked} is left to the installer: {lack}")
            )
        else:
            note = Code.SOURCE_BUILD.note(
                f"{requirement.asked} is built from source, which can take long: {lack}"
            )
            part = self._from_source(requirement).with_findings(note)
        return attrs.evolve(part, fell_back=True, penalty=Penalty.SOURCE_BUILD)

    def _from_source(self, requirement: Requirement) -> Part:
        return Part((Candidate(name=self.name, version=requirement.version, source=Source.BUILD),))

    def _wrong_backend(self, query: Query, build: Build) -> str | None:
        kind = build.backend.kind if build.backend else query.kind
        if self.facts.runs_on and kind not in self.facts.runs_on:
            return f"it needs a {enumerated(self.facts.runs_on, 'or')} build of torch"
        return None

    def _old_gpu(self, query: Query, build: Build, requirement: Requirement) -> str | None:
        has = max(_capabilities(query.worker), default=None)
        version = version_within(requirement.specifier) or NEWEST
        for versions, dependencies in self.facts.oldest_gpu.items():
            if (
                has
                and has < numbers(dependencies)
                and SpecifierSet(versions).contains(version, prereleases=True)
            ):
                return f"it needs compute capability {dependencies}, and this worker has {dotted(has)}"
        return None

    def _prebuilt(self, query: Query, build: Build, requirement: Requirement) -> Wheel | None:
        """The newest wanted release's wheel, from the first source that has one."""
        for listing in self._listings(query, build):
            for version in filter(requirement.allows, listing.versions):
                if version.is_prerelease and not requirement.pin:
                    continue
                wheels = [each for each in listing.wheels(version) if self._is_usable(query, build, each)]
                for wheel in sorted(wheels, key=lambda each: _closeness(label_of(each), build), reverse=True):
                    if not query.finder.is_unmirrored(wheel):
                        return wheel
        return None

    def _listings(self, query: Query, build: Build) -> Iterator[Listing]:
        yield query.finder.local(self.name)
        # No published wheel links against a vendor's build or a nightly.
        if build.backend and not (build.foreign or build.version.is_prerelease):
            if build.version in SpecifierSet(self.facts.page_for):
                yield query.finder.by_authors(self.name, self.facts.page_of(build.version, build.backend))
            yield query.finder.by_others(self.name)

    def _is_usable(self, query: Query, build: Build, wheel: Wheel) -> bool:
        label = label_of(wheel)
        if not fits(wheel, query.worker) or (query.request.hash_locked and not wheel.sha256):
            return False
        # The operator's own builds need no label. Anyone else's must say what they are for.
        if wheel.origin is Origin.FIND_LINKS:
            return _suits(label, build)
        is_of_its_kind = label.kind == _wheel_kind(build) or (not label.kind and query.worker.os == "macos")
        if not (label.torch and is_of_its_kind and _suits(label, build)):
            return False
        return self._flaw_of(query, build, wheel) is None

    def _idleness(self, wheel: Wheel, build: Build) -> Iterator[Finding]:
        if label_of(wheel).kind == "cpu" and build.backend and build.backend != CPU:
            yield Code.IDLE_ACCELERATOR.warning(
                f"{self.name} has no {build.backend} build, and will use the CPU"
            )


PROJECT = Extension


def _label_asked(query: Query, requirement: Requirement) -> Label | None:
    """What the pin's suffix says, if the installer may find that build. An unknown suffix says nothing."""
    suffix = requirement.pin.local if requirement.pin and not requirement.wheel else None
    # Beside a vendor's torch that we have replaced, it was that vendor's too.
    if not suffix or is_site_suffix(suffix) or query.request.torch.inexact:
        return None
    return label_in(suffix)


def _has_other_sources(query: Query) -> bool:
    """Whether the installer looks somewhere that we do not."""
    options = (line for line in query.request.lines if line.is_options)
    named = [url for line in options for url in line.values(*SOURCE_OPTIONS)]
    return any(not on_index(url, query.settings) for url in (*named, *query.settings.extra_index_url))


def _wheel_kind(build: Build) -> str:
    """The kind of extension wheel that a build takes. None is built for Intel's GPUs: they get the CPU's."""
    return build.backend.kind if build.backend and build.backend.kind != "xpu" else "cpu"


def _suits(label: Label, build: Build) -> bool:
    """Whether nothing that the label says is against the build. Another CUDA minor loads."""
    toolkit = build.backend.toolkit if build.backend else ()
    return (
        label.torch in ((), series(build.version))
        and (label.kind in ("", _wheel_kind(build)) or build.backend is None)
        and (label.kind != "cuda" or not toolkit or label.toolkit[:1] == toolkit[:1])
        and (build.foreign or label.cxx11_abi in (None, has_cxx11_abi(build)))
    )


def _closeness(label: Label, build: Build) -> tuple[object, ...]:
    """The same toolkit is best, then the newest that is not newer than torch's."""
    toolkit = build.backend.toolkit if build.backend else ()
    return label.toolkit <= toolkit, label.toolkit


def _is_ruled_out(rule: Mapping[str, Any], wheel: Wheel, build: Build, worker: Worker) -> bool:
    """Whether all the conditions of a row of ``unusable`` hold."""
    conditions = [
        public_version(wheel.version) in SpecifierSet(rule["versions"]),
        build.version in SpecifierSet(rule.get("torch", "")),
        rule.get("cxx11_abi") in (None, has_cxx11_abi(build)),
    ]
    if "below_glibc" in rule:
        conditions.append(numbers(worker.glibc or "0") < numbers(rule["below_glibc"]))
    if "from_gpu" in rule:
        conditions.append(any(each >= numbers(rule["from_gpu"]) for each in _capabilities(worker)))
    return all(conditions)


def _capabilities(worker: Worker) -> list[tuple[int, ...]]:
    return [numbers(device) for device in worker.devices] if worker.accelerator == "cuda" else []


def _dropped(requirement: Requirement, obstacle: str) -> Finding:
    return Dropped.of(requirement.name, requirement.asked, obstacle)
