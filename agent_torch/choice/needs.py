"""All that the chosen build depends on, and the pins with hashes that a locked file lacks for it."""

from __future__ import annotations

import functools
from typing import Callable, Iterable, Iterator, Mapping, Sequence

import attrs
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from agent_torch.choice.job import Job
from agent_torch.choice.packages import (
    Requires,
    build_requires,
    known_versions,
    known_wheels,
    package_requires,
)
from agent_torch.compat.tags import best_fitting, fits
from agent_torch.model.errors import NoBuildError
from agent_torch.model.names import LIBTPU, TRITONS, runtime_kind
from agent_torch.model.needs import Needs, Pin
from agent_torch.model.plan import Choice, Pick
from agent_torch.model.wheel import Listing, Wheel

_VENDORS = ("nvidia-", "cuda-", "intel-", "onemkl-", "rocm-")
# Real chains are four deep. Metadata could lead on for ever.
_MAX_ROUNDS = 12
_MAX_PACKAGES = 200


@attrs.frozen(kw_only=True)
class Surroundings:
    """What only the caller knows.

    listed: the version of each project that the file has a usable line for; None if the line does not tell.
    applies: whether a marker holds on the worker, for an extra.
    on_index: whether a URL lies on the PyTorch index.
    look_up: the index's pages for some projects, in one round.
    """

    listed: Mapping[str, Version | None]
    applies: Callable[[str, str], bool]
    on_index: Callable[[str], bool]
    look_up: Callable[[Sequence[str]], Mapping[str, Listing]]


@attrs.frozen
class _Need:
    name: str
    range: SpecifierSet
    extras: frozenset[str]

    def admits(self, version: Version) -> bool:
        return self.range.contains(version, prereleases=True)


@attrs.frozen
class _Package:
    """How a need is met: by a line of the file, or else by ``pin`` in a locked one."""

    requires: Requires
    pin: Pin | None = None
    listed: bool = False


def needs_of(job: Job, choice: Choice, around: Surroundings) -> Needs | None:
    """None if they are not known. Raises NoBuildError if a locked file cannot be completed.

    Only a locked file is worth a request to the index; the facts serve all others.
    """
    torch, locked = choice.torch, job.request.hash_locked
    if torch.source not in ("wheel", "pypi"):
        return None
    declared = job.sources.requires(torch.wheel) if locked and torch.wheel else None
    requires = build_requires(torch, choice.backend, job.worker) if declared is None else Requires(declared)
    if requires is not None:
        return _Walk(job, choice, around, index_answers=declared is not None).from_torch(requires)
    if locked and not _was_locked_for(job, choice):
        raise NoBuildError(
            f"the file is locked with hashes, and nothing tells what {torch} depends on",
            _relock_hint(choice),
        )
    return None


def hashes_of(job: Job, pick: Pick) -> list[str]:
    """All that are known for a pick's file; a page may lack one that the table has."""
    wheel = pick.wheel if pick.source == "wheel" else None
    if wheel and wheel.sha256:
        return [wheel.sha256]
    if wheel:
        rows = job.sources.table(pick.name).wheels(Version(wheel.version.public))
        return _hashes(row for row in rows if row.url == wheel.url)
    return _hashes(known_wheels(pick.name, pick.version, job.worker)) if pick.version else []


class _Walk:
    def __init__(self, job: Job, choice: Choice, around: Surroundings, *, index_answers: bool) -> None:
        self._job = job
        self._choice = choice
        self._around = around
        self._index_answers = index_answers
        self._listings: dict[str, Listing] = {}

    def from_torch(self, requires: Requires) -> Needs:
        """Each round starts afresh, so a version that a later range rules out leaves nothing behind."""
        roots = [*self._of_torch(requires), *self._of_other_picks()]
        needs: dict[str, _Need] = {}
        packages: dict[str, _Package | None] = {}
        for _ in range(_MAX_ROUNDS):
            further = (self._of_package(packages[name], need) for name, need in needs.items())
            earlier, needs = needs, self._merged([*roots, *(each for some in further for each in some)])
            if needs == earlier:
                return self._result(needs, packages, requires.inferred)
            if len(needs) > _MAX_PACKAGES:
                break
            self._fetch(name for name, need in needs.items() if self._is_for_the_index(need))
            packages = {name: self._package(need) for name, need in needs.items()}
        raise NoBuildError(
            f"the dependencies of {self._choice.torch} have no end", _relock_hint(self._choice)
        )

    def _of_torch(self, requires: Requires) -> Iterator[_Need]:
        # What all builds of a release share is the file's business, unless the release is our choice.
        everything = self._job.request.hash_locked and not self._choice.as_pinned
        for need in self._applying(requires, ()):
            if (
                everything
                or runtime_kind(need.name)
                or need.name in TRITONS
                or need.name.startswith(_VENDORS)
            ):
                yield need

    def _of_other_picks(self) -> Iterator[_Need]:
        """The companions need the same whatever their build."""
        for pick in self._choice.picks if self._job.request.hash_locked else ():
            if pick.name in (*TRITONS, *LIBTPU) and pick.version and pick.source in ("wheel", "pypi"):
                yield from self._applying(self._requires(pick.name, pick.version, pick.wheel), ())

    def _of_package(self, package: _Package | None, need: _Need) -> Iterator[_Need]:
        if package is None:
            return
        for further in self._applying(package.requires, need.extras):
            if not package.requires.inferred:
                yield further
            # Another version's ranges do not hold for this one, and the file knows its own lines best.
            elif not package.listed or further.name in self._around.listed:
                yield attrs.evolve(further, range=SpecifierSet())

    def _applying(self, requires: Requires, extras: Iterable[str]) -> Iterator[_Need]:
        for need, marker in filter(None, map(_parsed, requires.lines)):
            if self._around.applies(marker, "") or any(
                self._around.applies(marker, extra) for extra in extras if "extra" in marker
            ):
                yield need

    def _merged(self, needs: Iterable[_Need]) -> dict[str, _Need]:
        merged: dict[str, _Need] = {}
        for need in needs:
            if not self._choice.pick(need.name):
                other = merged.get(need.name, need)
                merged[need.name] = _Need(need.name, need.range & other.range, need.extras | other.extras)
        return merged

    def _is_listed(self, need: _Need) -> bool:
        version = self._around.listed.get(need.name)
        return need.admits(version) if version else need.name in self._around.listed

    def _is_for_the_index(self, need: _Need) -> bool:
        """An index that gave no metadata is asked only for what the facts lack."""
        if not self._job.request.hash_locked or self._is_listed(need):
            return False
        return self._index_answers or not any(map(need.admits, known_versions(need.name, self._job.worker)))

    def _fetch(self, names: Iterable[str]) -> None:
        if unseen := sorted(set(names) - set(self._listings)):
            self._listings.update(self._around.look_up(unseen))

    def _package(self, need: _Need) -> _Package | None:
        name = need.name
        if self._is_listed(need):
            version = self._around.listed[name] or Version("9999")
            return _Package(package_requires(name, version), listed=True)
        listing = self._listings.get(name)
        # The facts' versions first: what they need in turn is known.
        versions = [*known_versions(name, self._job.worker), *(listing.versions if listing else ())]
        for version in need.range.filter(versions):
            if not self._job.request.hash_locked:
                return _Package(package_requires(name, version))
            if package := self._pinned(need, version):
                return package
        return None

    def _pinned(self, need: _Need, version: Version) -> _Package | None:
        name, worker, listing = need.name, self._job.worker, self._listings.get(need.name)
        offered = [wheel for wheel in (listing.wheels(version) if listing else ()) if wheel.sha256]
        offered = [wheel for wheel in offered if fits(wheel, worker) and need.admits(wheel.version)]
        best = best_fitting(offered, worker) if offered else None
        known = known_wheels(name, version, worker)
        # For most packages the index only links to PyPI's files or NVIDIA's copies, which a pin finds too.
        if best and (
            self._around.on_index(best.url) or best.origin == "find-links" or name.startswith("rocm")
        ):
            pin = Pin(name=name, version=best.version, hashes=tuple(_hashes([best])), url=best.hashed_url)
        elif offered or known:
            # The index's triton has other bytes than PyPI's, and the file's options may lead to either.
            twins = self._job.sources.table(name).wheels(version) if name in TRITONS else ()
            hashes = _hashes([*offered, *known, *(wheel for wheel in twins if fits(wheel, worker))])
            pin = Pin(name=name, version=version, hashes=tuple(hashes))
        else:
            return None
        pin = attrs.evolve(pin, extras=tuple(sorted(need.extras)))
        return _Package(self._requires(name, version, best if pin.url else None), pin)

    def _requires(self, name: str, version: Version, wheel: Wheel | None) -> Requires:
        declared = self._job.sources.requires(wheel) if wheel else None
        return package_requires(name, version) if declared is None else Requires(declared)

    def _result(
        self, needs: Mapping[str, _Need], packages: Mapping[str, _Package | None], inferred: bool
    ) -> Needs:
        unmet = [f"{name}{needs[name].range}" for name in sorted(needs) if packages[name] is None]
        if unmet and self._job.request.hash_locked:
            raise NoBuildError(
                f"the file is locked with hashes, and none is known for what {self._choice.torch} "
                f"needs on this worker: {', '.join(unmet)}",
                _relock_hint(self._choice),
            )
        return Needs(
            ranges={name: need.range for name, need in needs.items()},
            pins={name: package.pin for name, package in sorted(packages.items()) if package and package.pin},
            inferred=inferred,
        )


@functools.lru_cache(maxsize=1024)
def _parsed(line: str) -> tuple[_Need, str] | None:
    """A Requires-Dist line and its marker. The installer will say what is wrong with a malformed one."""
    try:
        requirement = Requirement(line)
    except (InvalidRequirement, RecursionError):
        return None
    extras = frozenset(map(canonicalize_name, requirement.extras))
    return _Need(canonicalize_name(requirement.name), requirement.specifier, extras), str(
        requirement.marker or ""
    )


def _was_locked_for(job: Job, choice: Choice) -> bool:
    """Whether the file itself names this very build, so that it lists what the build needs."""
    pypis = choice.torch.source == "pypi" and job.request.torch.backend is None
    return choice.as_pinned and (pypis or choice.backend == job.request.recorded)


def _hashes(wheels: Iterable[Wheel]) -> list[str]:
    return sorted({wheel.sha256 for wheel in wheels if wheel.sha256})


def _relock_hint(choice: Choice) -> str:
    return f"lock the requirements again with torch=={choice.torch.version}, for this kind of worker"
