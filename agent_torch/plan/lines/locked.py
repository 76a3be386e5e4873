"""All that the chosen build depends on, and the lines with hashes that a locked file lacks for it."""

from __future__ import annotations

from typing import Iterable, Iterator, Mapping, NamedTuple, Sequence

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.compat.tags import best_or_none, fits, fitting
from agent_torch.facts.dependencies import (
    RequiresDist,
    build_requires,
    known_versions,
    known_wheels,
    package_requires,
)
from agent_torch.facts.library_traits import has_trait
from agent_torch.facts.stack import TRITONS, XLA, is_torchs_library
from agent_torch.model.choice import Build, Candidate, Choice, Request, Source
from agent_torch.model.entry import Entry, add, drop, keep, replace
from agent_torch.model.errors import NoBuildError
from agent_torch.model.findings import Code
from agent_torch.model.line import Line, requirement_line
from agent_torch.model.requires import Dependency, read_dependencies
from agent_torch.model.versions import NEWEST
from agent_torch.model.wheel import Listing, Origin, Wheel
from agent_torch.model.worker import Worker
from agent_torch.plan.lines.candidates import hashes_of, is_added_runtime
from agent_torch.projects.rewriting import RewriteContext, Substitution
from agent_torch.record.locations import on_index

# Real chains are four deep. Metadata could lead on for ever.
_MAX_ROUNDS = 12
_MAX_PACKAGES = 200


class Closure(NamedTuple):
    """The packages that come with one build, on one worker.

    ranges: by project, whether torch needs it directly or not.
    pins: for a hash-locked file, new lines for those that its own do not satisfy.
    unmet: the dependencies of which no version is known.
    inferred: whether the facts were put together from neighbouring builds.
    """

    ranges: Mapping[str, SpecifierSet]
    pins: Mapping[str, Line] = {}
    unmet: Sequence[str] = ()
    inferred: bool = False


class LockedDependencies(Substitution):
    """Pins what the chosen build needs, and a hash-locked file lacks."""

    def __init__(self, context: RewriteContext, closure: Closure) -> None:
        super().__init__(context)
        self._closure = closure
        self._reason = f"{context.torch} needs it"
        doubt = f"the pins for {context.torch} are inferred from other builds; the installer checks them"
        self._doubt = Code.ASSUMED_SUPPORT.warning(doubt) if closure.inferred else None

    def rewrite(self, line: Line) -> Entry | None:
        context, name = self.context, line.name
        new = self._closure.pins.get(name)
        if new is None:
            return keep(line) if name in self._closure.ranges else None
        if line is not context.requirements.get(name):
            return drop(line, f"{context.torch} needs {name} {new.pin}")
        if is_torchs_library(name):
            finding = context.torch_wins(line, context.users.of(name), Code.VERSION_MOVED)
        else:
            message = f"{line.requirement} does not go with {context.torch}; using {new.pin}"
            finding = Code.VERSION_MOVED.warning(message)
        marked = requirement_line(
            name, new.versions, url=new.url, extras=new.extras, marker=line.marker, options=new.hashes
        )
        return replace(line, marked, self._reason, finding or self._doubt)

    def additions(self) -> Iterator[Entry]:
        for name, line in self._closure.pins.items():
            if name not in self.context.requirements:
                yield add(line, self._reason, self._doubt)


def closure_of(context: RewriteContext, choice: Choice) -> Closure | None:
    """Follow a build's libraries, if the facts know them. Only a lock is worth a request to the index."""
    build = choice.published_build
    requires = build_requires(build, context.worker) if build else None
    return _Walk(context, choice).closure(requires) if requires else None


def locked_closure_of(context: RewriteContext, choice: Choice) -> Closure | None:
    """Follow a build's dependencies for a hash-locked file. Raises NoBuildError if one cannot be pinned."""
    build = choice.published_build
    if build is None:
        return None
    metadata = context.query.dependency_finder.requires(build.wheel) if build.wheel else None
    requires = build_requires(build, context.worker) if metadata is None else RequiresDist(metadata)
    if requires is None:
        if not _was_locked_for(context.request, choice):
            raise _unlockable(choice, f"nothing tells what {choice.torch} depends on")
        return Closure({line.name: SpecifierSet() for line in context.lines if is_torchs_library(line.name)})
    closure = _LockedWalk(context, choice, build, index_answers=metadata is not None).closure(requires)
    if unmet := ", ".join(closure.unmet):
        raise _unlockable(choice, f"none is known for what {choice.torch} needs on this worker: {unmet}")
    return closure


class _Package(NamedTuple):
    """What meets a dependency: its own dependencies, and the pin that a locked file must get for it."""

    dependencies: Sequence[Dependency]
    pin: Line | None = None


class _Walk:
    """Follows torch's libraries through the facts."""

    def __init__(self, context: RewriteContext, choice: Choice) -> None:
        self._query, self._worker, self._choice = context.query, context.worker, choice

    def closure(self, requires: RequiresDist) -> Closure:
        """Walk in rounds, each afresh, so a version that a later range rules out leaves nothing behind."""
        roots = self._roots(requires)
        dependencies: dict[str, Dependency] = {}
        packages: dict[str, _Package] = {}
        for _ in range(_MAX_ROUNDS):
            further = [dependency for package in packages.values() for dependency in package.dependencies]
            earlier, dependencies = dependencies, self._merged([*roots, *further])
            if dependencies == earlier:
                ranges = {name: dependency.versions for name, dependency in dependencies.items()}
                pins = {name: package.pin for name, package in sorted(packages.items()) if package.pin}
                unmet = [f"{name}{ranges[name]}" for name in sorted(ranges.keys() - packages)]
                return Closure(ranges, pins, unmet, requires.inferred)
            if len(dependencies) > _MAX_PACKAGES:
                break
            packages = self._packages(dependencies)
        raise _unlockable(self._choice, f"the dependencies of {self._choice.torch} have no end")

    def _roots(self, requires: RequiresDist) -> list[Dependency]:
        """List the vendors' runtime libraries, in which the builds of a release differ."""
        return [dependency for dependency in self._applying(requires) if _is_a_library(dependency.name)]

    def _packages(self, dependencies: Mapping[str, Dependency]) -> dict[str, _Package]:
        packages = {name: self._package(dependency) for name, dependency in dependencies.items()}
        return {name: package for name, package in packages.items() if package}

    def _package(self, dependency: Dependency) -> _Package | None:
        for version in dependency.versions.filter(known_versions(dependency.name, self._worker)):
            return _Package(self._further(dependency, package_requires(dependency.name, version)))
        return None

    def _further(self, dependency: Dependency, requires: RequiresDist) -> list[Dependency]:
        """List what a package needs in turn. The ranges of another version do not hold for it."""
        dependencies = self._applying(requires, dependency.extras)
        if requires.inferred:
            return [attrs.evolve(further, versions=SpecifierSet()) for further in dependencies]
        return dependencies

    def _applying(self, requires: RequiresDist, extras: Sequence[str] = ()) -> list[Dependency]:
        dependencies = read_dependencies(requires.lines)
        return [dependency for dependency in dependencies if dependency.applies_to(self._worker, extras)]

    def _merged(self, dependencies: Iterable[Dependency]) -> dict[str, Dependency]:
        """Join the dependencies on each project, and leave out the projects that are chosen already."""
        merged: dict[str, Dependency] = {}
        for dependency in dependencies:
            name = dependency.name
            if not self._choice.candidate(name):
                other = merged.get(name, dependency)
                extras = tuple(sorted({*dependency.extras, *other.extras}))
                merged[name] = Dependency(name, dependency.versions & other.versions, extras)
        return merged


class _LockedWalk(_Walk):
    """Meets each dependency with a line of the locked file, or else with a pin whose hashes are known."""

    def __init__(self, context: RewriteContext, choice: Choice, build: Build, *, index_answers: bool) -> None:
        super().__init__(context, choice)
        self._build, self._index_answers = build, index_answers
        self._authorized = context.authorized
        self._listed = {line.name: line.pin for line in context.lines if _is_usable(line, context.worker)}
        self._listings: dict[str, Listing] = {}

    def _roots(self, requires: RequiresDist) -> list[Dependency]:
        # What all builds of a release share is the file's business, unless the release is our choice.
        roots = super()._roots(requires) if self._choice.as_pinned else self._applying(requires)
        for candidate in self._choice.candidates[1:]:
            if candidate.version and _is_locked_runtime(candidate, self._query.request):
                roots += self._applying(self._requires(candidate.name, candidate.version, candidate.wheel))
        return roots

    def _packages(self, dependencies: Mapping[str, Dependency]) -> dict[str, _Package]:
        unread = sorted(dependencies.keys() - self._listings)
        if asked := [name for name in unread if self._needs_its_page(dependencies[name])]:
            self._listings.update(self._query.dependency_finder.listings_for(self._build, asked))
        return super()._packages(dependencies)

    def _package(self, dependency: Dependency) -> _Package | None:
        if self._is_listed(dependency):
            requires = package_requires(dependency.name, self._listed[dependency.name] or NEWEST)
            dependencies = self._further(dependency, requires)
            if requires.inferred:
                # The file knows its own lines best.
                dependencies = [further for further in dependencies if further.name in self._listed]
            return _Package(dependencies)
        listing = self._listings.get(dependency.name)
        # The facts' versions first: what they need in turn is known.
        versions = [*known_versions(dependency.name, self._worker), *(listing.versions if listing else ())]
        for version in dependency.versions.filter(versions):
            if package := self._pinned(dependency, version, listing.wheels(version) if listing else ()):
                return package
        return None

    def _is_listed(self, dependency: Dependency) -> bool:
        version = self._listed.get(dependency.name)
        return dependency.admits(version) if version else dependency.name in self._listed

    def _needs_its_page(self, dependency: Dependency) -> bool:
        """Whether to fetch a project's page. Where metadata is lacking, only if the facts do not do."""
        if self._is_listed(dependency):
            return False
        if self._index_answers:
            return True
        return not any(map(dependency.admits, known_versions(dependency.name, self._worker)))

    def _pinned(
        self, dependency: Dependency, version: Version, on_its_page: Sequence[Wheel]
    ) -> _Package | None:
        name, worker = dependency.name, self._worker
        hashed = [wheel for wheel in fitting(on_its_page, worker) if wheel.sha256]
        offered = [wheel for wheel in hashed if dependency.admits(wheel.version)]
        best = best_or_none(offered, worker)
        # The pins name their extras, since older pips take a project with extras for another, unpinned one.
        if best and self._needs_its_url(best):
            url = self._authorized(best.hashed_url)
            pin = requirement_line(name, url=url, extras=dependency.extras, options=hashes_of([best]))
            return _Package(self._further(dependency, self._requires(name, version, best)), pin)
        wheels = offered + fitting(known_wheels(name, version), worker)
        if not wheels:
            return None
        if name in TRITONS:
            # The index's triton has other bytes than PyPI's, and the file's options may lead to either.
            wheels += fitting(self._query.finder.table(name).wheels(version), worker)
        pin = requirement_line(name, f"=={version}", extras=dependency.extras, options=hashes_of(wheels))
        return _Package(self._further(dependency, package_requires(name, version)), pin)

    def _needs_its_url(self, wheel: Wheel) -> bool:
        """Whether a pin would miss it. For most, the index only links to PyPI's files or NVIDIA's copies."""
        return wheel.origin is Origin.FIND_LINKS or on_index(wheel.url, self._query.settings)

    def _requires(self, name: str, version: Version, wheel: Wheel | None) -> RequiresDist:
        metadata = self._query.dependency_finder.requires(wheel) if wheel else None
        return package_requires(name, version) if metadata is None else RequiresDist(metadata)


def _is_a_library(name: str) -> bool:
    return is_torchs_library(name) or has_trait(name, "from_a_vendor")


def _is_locked_runtime(candidate: Candidate, request: Request) -> bool:
    """Whether it is a chosen runtime in the locked set. Companions need the same in all builds."""
    if not candidate.source.is_published or is_added_runtime(candidate, request):
        return False
    return candidate.name in (*TRITONS, *XLA.flavours) or has_trait(candidate.name, "part_of_an_sdk")


def _is_usable(line: Line, worker: Worker) -> bool:
    """Whether a line has a hash, and is no wheel for another machine, nor a version that no index has."""
    if not line.hashes and "#sha256=" not in line.url:
        return False
    return fits(line.wheel, worker) if line.wheel else not line.suffix


def _was_locked_for(request: Request, choice: Choice) -> bool:
    """Whether the file itself names this very build, so that it lists what the build needs."""
    if not choice.as_pinned:
        return False
    is_pypis = choice.torch.source is Source.PYPI and request.torch.backend is None
    return is_pypis or choice.backend == request.recorded


def _unlockable(choice: Choice, cause: str) -> NoBuildError:
    return NoBuildError(
        f"the file is locked with hashes, and {cause}",
        f"lock the requirements again with torch=={choice.torch.version}, for this kind of worker",
    )
