"""All that the chosen build depends on, and the lines with hashes that a locked file lacks for it."""

from __future__ import annotations

import itertools
from typing import Iterable, Iterator, Mapping, NamedTuple, Sequence

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.compat.tags import best_or_none, fits
from agent_torch.facts.dependencies import (
    Requires,
    build_requires,
    known_versions,
    known_wheels,
    package_requires,
)
from agent_torch.facts.stack import TRITONS, XLA, is_torchs_library
from agent_torch.inputs.locations import on_index
from agent_torch.model.choice import Build, Choice, Pick, Request, Source
from agent_torch.model.entry import Entry, add, drop, keep, replace
from agent_torch.model.errors import NoBuildError
from agent_torch.model.findings import Code
from agent_torch.model.line import Line, hash_options, requirement_line
from agent_torch.model.requires import Need, read_needs
from agent_torch.model.versions import NEWEST, public_version
from agent_torch.model.wheel import Listing, Origin, Wheel
from agent_torch.model.worker import Worker
from agent_torch.projects.base import Context, Query, Substitution

_VENDORS = ("nvidia-", "cuda-", "intel-", "onemkl-", "rocm-")
# Real chains are four deep. Metadata could lead on for ever.
_MAX_ROUNDS = 12
_MAX_PACKAGES = 200


class LockedNeeds(Substitution):
    def __init__(self, context: Context, closure: Closure | None) -> None:
        super().__init__(context)
        self._closure = closure
        self._pins = closure.pins if closure else {}
        self._reason = f"{context.torch} needs it"
        self._doubt = None
        if closure and closure.inferred:
            message = (
                f"the pins for {context.torch} are inferred from other builds; the installer checks them"
            )
            self._doubt = Code.ASSUMED_SUPPORT.warning(message)

    def rewrite(self, line: Line) -> Entry | None:
        context = self.context
        if self._closure is None:
            # The file was locked for this very build, or it had been refused: it knows better than we do.
            is_ours = context.torch_source is not None and context.torch_source.is_published
            return keep(line) if is_ours and is_torchs_library(line.name) else None
        pin = self._pins.get(line.name or "")
        if pin is None:
            return keep(line) if line.name in self._closure.ranges else None
        if line is not context.requirements.get(pin.name):
            return drop(line, f"{context.torch} needs {pin.name} {pin.version}")
        if is_torchs_library(pin.name):
            finding = context.torch_wins(line, context.users.of(pin.name), Code.VERSION_MOVED)
        else:
            message = f"{line.requirement} does not go with {context.torch}; using {pin.version}"
            finding = Code.VERSION_MOVED.warning(message)
        return replace(line, self._line(pin, line.marker), self._reason, finding or self._doubt)

    def additions(self) -> Iterator[Entry]:
        for name, pin in self._pins.items():
            if name not in self.context.requirements:
                yield add(self._line(pin, ""), self._reason, self._doubt)

    def _line(self, pin: LockedPin, marker: str) -> Line:
        url = pin.url and self.context.query.finder.authorized(pin.url)
        versions, hashes = "" if url else f"=={pin.version}", hash_options(pin.hashes)
        # Older pips take a project with extras for another, unpinned one.
        return requirement_line(pin.name, versions, url=url, extras=pin.extras, marker=marker, options=hashes)


class LockedPin(NamedTuple):
    """A line for a hash-locked file. Without a ``url``, the installer finds the file on its own index."""

    name: str
    version: Version
    hashes: Sequence[str]
    extras: Sequence[str]
    url: str | None = None


class Closure(NamedTuple):
    """The packages that come with one build, on one worker.

    ranges: by project, whether torch needs it directly or not.
    pins: for a hash-locked file, those that its lines do not satisfy.
    inferred: whether the facts were put together from neighbouring builds.
    """

    ranges: Mapping[str, SpecifierSet]
    pins: Mapping[str, LockedPin]
    inferred: bool


class _Package(NamedTuple):
    """How a need is met: by a line of the file, or else by ``pin`` in a locked one."""

    requires: Requires
    pin: LockedPin | None = None
    listed: bool = False


def closure_of(context: Context, choice: Choice) -> Closure | None:
    """Follow a build's dependencies, if they are known. Raises NoBuildError if a lock cannot be completed.

    Only a locked file is worth a request to the index; the facts serve all others.
    """
    build, locked = choice.build, context.request.hash_locked
    if build is None or not build.source.is_published:
        return None
    metadata = context.query.finder.requires(build.wheel) if locked and build.wheel else None
    requires = build_requires(build, context.worker) if metadata is None else Requires(metadata)
    if requires is not None:
        return _Walk(context, choice, build, index_answers=metadata is not None).from_torch(requires)
    if locked and not _was_locked_for(context.request, choice):
        raise _unlockable(choice, f"nothing tells what {choice.torch} depends on")
    return None


def needs_a_hash(query: Query, pick: Pick) -> bool:
    """Whether a pick is part of the locked set. An XLA runtime that we add comes in a pass of its own."""
    is_added_runtime = pick.name in XLA.names and pick.added and XLA.name not in query.request.projects
    return query.request.hash_locked and not is_added_runtime


def hashes_of(query: Query, pick: Pick) -> list[str]:
    """All the hashes that are known for a pick's file; a page may lack one that the table has."""
    wheel = pick.wheel if pick.source is Source.WHEEL else None
    if wheel and wheel.sha256:
        return [wheel.sha256]
    if wheel:
        rows = query.finder.table(pick.name).wheels(public_version(wheel.version))
        return _hashes(row for row in rows if row.url == wheel.url)
    known = known_wheels(pick.name, pick.version) if pick.version else []
    return _hashes(wheel for wheel in known if fits(wheel, query.worker))


class _Walk:
    def __init__(self, context: Context, choice: Choice, build: Build, *, index_answers: bool) -> None:
        self._query, self._worker = context.query, context.worker
        self._choice, self._build = choice, build
        self._is_locked = context.request.hash_locked
        # Only a locked file's lines can stand in for what the build needs.
        self._listed = _locked_versions(context.lines, context.worker) if self._is_locked else {}
        self._index_answers = index_answers
        self._listings: dict[str, Listing] = {}

    def from_torch(self, requires: Requires) -> Closure:
        """Walk in rounds, each afresh, so a version that a later range rules out leaves nothing behind."""
        roots = [*self._of_torch(requires), *self._of_other_picks()]
        needs: dict[str, Need] = {}
        packages: dict[str, _Package | None] = {}
        for _ in range(_MAX_ROUNDS):
            further = (self._of_package(packages[name], need) for name, need in needs.items())
            earlier, needs = needs, self._merged(itertools.chain(roots, *further))
            if needs == earlier:
                return self._result(needs, packages, requires.inferred)
            if len(needs) > _MAX_PACKAGES:
                break
            unseen = [name for name in sorted(needs) if name not in self._listings]
            if asked := [name for name in unseen if self._is_for_the_index(needs[name])]:
                self._listings.update(self._query.finder.listings(asked, self._build))
            packages = {name: self._package(need) for name, need in needs.items()}
        raise _unlockable(self._choice, f"the dependencies of {self._choice.torch} have no end")

    def _of_torch(self, requires: Requires) -> Iterator[Need]:
        # What all builds of a release share is the file's business, unless the release is our choice.
        everything = self._is_locked and not self._choice.as_pinned
        for need in self._applying(requires):
            if everything or is_torchs_library(need.name) or need.name.startswith(_VENDORS):
                yield need

    def _of_other_picks(self) -> Iterator[Need]:
        """What triton, libtpu and ROCm need. The companions need the same whatever their build."""
        for pick in self._choice.picks[1:] if self._is_locked else ():
            is_runtime = pick.name in (*TRITONS, *XLA.flavours) or pick.name.startswith("rocm-sdk-")
            if is_runtime and pick.version and pick.source.is_published and needs_a_hash(self._query, pick):
                yield from self._applying(self._requires(pick.name, pick.version, pick.wheel))

    def _of_package(self, package: _Package | None, need: Need) -> Iterator[Need]:
        if package is None:
            return
        for further in self._applying(package.requires, need.extras):
            if not package.requires.inferred:
                yield further
            # Another version's ranges do not hold for this one, and the file knows its own lines best.
            elif not package.listed or further.name in self._listed:
                yield attrs.evolve(further, versions=SpecifierSet())

    def _applying(self, requires: Requires, extras: Sequence[str] = ()) -> list[Need]:
        return [need for need in read_needs(requires.lines) if need.applies_to(self._worker, extras)]

    def _merged(self, needs: Iterable[Need]) -> dict[str, Need]:
        merged: dict[str, Need] = {}
        for need in needs:
            if not self._choice.pick(need.name):
                other = merged.get(need.name, need)
                extras = tuple(sorted({*need.extras, *other.extras}))
                merged[need.name] = Need(need.name, need.versions & other.versions, extras)
        return merged

    def _is_listed(self, need: Need) -> bool:
        version = self._listed.get(need.name)
        return need.admits(version) if version else need.name in self._listed

    def _is_for_the_index(self, need: Need) -> bool:
        """Whether to fetch a project's page. Where metadata is lacking, only if the facts do not do."""
        if not self._is_locked or self._is_listed(need):
            return False
        return self._index_answers or not any(map(need.admits, known_versions(need.name, self._worker)))

    def _package(self, need: Need) -> _Package | None:
        name, listing = need.name, self._listings.get(need.name)
        if self._is_listed(need):
            return _Package(package_requires(name, self._listed[name] or NEWEST), listed=True)
        # The facts' versions first: what they need in turn is known.
        versions = [*known_versions(name, self._worker), *(listing.versions if listing else ())]
        for version in need.versions.filter(versions):
            if not self._is_locked:
                return _Package(package_requires(name, version))
            if package := self._pinned(need, version, listing.wheels(version) if listing else ()):
                return package
        return None

    def _pinned(self, need: Need, version: Version, on_its_page: Sequence[Wheel]) -> _Package | None:
        name = need.name
        offered = self._fitting(wheel for wheel in on_its_page if wheel.sha256 and need.admits(wheel.version))
        best = best_or_none(offered, self._worker)
        if best and self._needs_its_url(best):
            pin = LockedPin(name, best.version, _hashes([best]), need.extras, best.hashed_url)
            return _Package(self._requires(name, version, best), pin)
        wheels = [*offered, *self._fitting(known_wheels(name, version))]
        if not wheels:
            return None
        if name in TRITONS:
            # The index's triton has other bytes than PyPI's, and the file's options may lead to either.
            wheels += self._fitting(self._query.finder.table(name).wheels(version))
        return _Package(
            package_requires(name, version), LockedPin(name, version, _hashes(wheels), need.extras)
        )

    def _needs_its_url(self, wheel: Wheel) -> bool:
        """Whether a pin would miss it. For most, the index only links to PyPI's files or NVIDIA's copies."""
        return wheel.origin is Origin.FIND_LINKS or on_index(wheel.url, self._query.settings)

    def _fitting(self, wheels: Iterable[Wheel]) -> list[Wheel]:
        return [wheel for wheel in wheels if fits(wheel, self._worker)]

    def _requires(self, name: str, version: Version, wheel: Wheel | None) -> Requires:
        metadata = self._query.finder.requires(wheel) if wheel else None
        return package_requires(name, version) if metadata is None else Requires(metadata)

    def _result(
        self, needs: Mapping[str, Need], packages: Mapping[str, _Package | None], inferred: bool
    ) -> Closure:
        unmet = [f"{name}{needs[name].versions}" for name in sorted(needs) if packages[name] is None]
        if unmet and self._is_locked:
            lack = f"none is known for what {self._choice.torch} needs on this worker: {', '.join(unmet)}"
            raise _unlockable(self._choice, lack)
        pins = {name: package.pin for name, package in sorted(packages.items()) if package and package.pin}
        return Closure({name: need.versions for name, need in needs.items()}, pins, inferred)


def _locked_versions(lines: Sequence[Line], worker: Worker) -> dict[str, Version | None]:
    """What each usable line pins: not a wheel for another machine, nor a version that no index has."""
    versions = {}
    for line in lines:
        if line.name and (line.hashes or "#sha256=" in (line.url or "")):
            wheel, pin = line.wheel, line.pin
            if fits(wheel, worker) if wheel else not (pin and pin.local):
                versions[line.name] = pin
    return versions


def _was_locked_for(request: Request, choice: Choice) -> bool:
    """Whether the file itself names this very build, so that it lists what the build needs."""
    is_pypis = choice.torch.source is Source.PYPI and request.torch.backend is None
    return choice.as_pinned and (is_pypis or choice.backend == request.recorded)


def _hashes(wheels: Iterable[Wheel]) -> list[str]:
    return sorted({wheel.sha256 for wheel in wheels if wheel.sha256})


def _unlockable(choice: Choice, cause: str) -> NoBuildError:
    return NoBuildError(
        f"the file is locked with hashes, and {cause}",
        f"lock the requirements again with torch=={choice.torch.version}, for this kind of worker",
    )
