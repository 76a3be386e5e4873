"""Mirroring what a fleet needs: choose, download, publish, and then ask the mirror as a worker would."""

from __future__ import annotations

from pathlib import Path
from typing import Callable, Iterator, Mapping, Sequence

import attrs

from agent_torch.compat.tags import best_or_none
from agent_torch.downloads.download import Downloader, for_each
from agent_torch.downloads.progress import Progress
from agent_torch.facts.stack import EXTENSIONS
from agent_torch.fleet.members import Fleet
from agent_torch.fleet.mirror_folder import (
    EXTENSION_HOSTS,
    INDEX,
    STORAGE,
    Mirrored,
    MirrorFolder,
    extension_path,
    path_for,
    writing,
)
from agent_torch.fleet.predictions import answer_for
from agent_torch.fleet.profiles import WorkerProfile
from agent_torch.fleet.replays import Replay
from agent_torch.index.catalog import Catalog
from agent_torch.index.repositories import quoted_address
from agent_torch.model.choice import Build, Candidate, Source
from agent_torch.model.errors import AgentTorchError, InstallError
from agent_torch.model.findings import Code, Finding, Level, Report, abridged
from agent_torch.model.line import Record
from agent_torch.model.requires import metadata_in, parse_requires, read_dependencies
from agent_torch.model.settings import Settings
from agent_torch.model.versions import public_version
from agent_torch.model.wheel import Origin, Wheel
from agent_torch.model.worker import Worker
from agent_torch.plan import Plan

_FROM_PYPI = (Source.PYPI, Source.BUILD)


@attrs.frozen
class NeededWheel:
    """A wheel that the fleet needs. ``present``: whether the mirror had it before this run."""

    path: str
    size: int | None
    present: bool


@attrs.frozen(kw_only=True)
class MirrorReport:
    """What the mirror has for the fleet, or would have, and what it leaves to others.

    pins: what agent-torch asks of PyPI by an exact version.
    dependencies: the projects that the mirrored wheels require.
    own: wheels from ``find_links``, and lines that name a source of their own.
    problems: for each worker that the mirror cannot serve, why.
    """

    wheels: Sequence[NeededWheel]
    pins: Sequence[str]
    dependencies: Sequence[str]
    own: Sequence[str]
    warnings: Sequence[Finding]
    problems: Sequence[str]


@attrs.frozen
class Case:
    """One file on one kind of worker. ``label`` names both."""

    record: Record
    replay: Replay
    label: str


def cases_of(record: Record, fleet: Fleet, set_up: Callable[[WorkerProfile], Replay] = Replay) -> list[Case]:
    """Make a case for each kind of worker. ``set_up`` adds what a task brings beside its list."""
    return [
        Case(
            record,
            set_up(profile).with_python(record.recorded_python),
            f"{record.origin} on {abridged(names, 3)}",
        )
        for profile, names in fleet.profiles.items()
    ]


def mirror(cases: Sequence[Case], settings: Settings, root: Path, report: Report) -> MirrorReport:
    """Raises InstallError, and then no page has changed."""
    progress = Progress(report)
    try:
        with writing(root, report) as folder:
            selection = _Selection(cases, settings, folder)
            return _fill(folder, selection, settings, Downloader(settings, progress))
    except OSError as error:
        raise _disk_failure(root, error) from None
    finally:
        progress.finish()


def estimate(cases: Sequence[Case], settings: Settings, root: Path) -> MirrorReport:
    """What ``mirror`` would do. Nothing is written to ``root``."""
    downloader = Downloader(settings, Progress(lambda message: None))

    def measure(path: str) -> NeededWheel:
        if found := folder.find(path, selection.wheels[path]):
            return NeededWheel(path, found.size, present=True)
        size = None if settings.offline else downloader.look_at(selection.wheels[path])[0]
        return NeededWheel(path, size, present=False)

    try:
        folder = MirrorFolder(root)
        selection = _Selection(cases, settings, folder)
        return selection.outcome(list(for_each(sorted(selection.wheels), measure).values()))
    except OSError as error:
        raise _disk_failure(root, error) from None


def _fill(
    folder: MirrorFolder, selection: _Selection, settings: Settings, downloader: Downloader
) -> MirrorReport:
    def add(path: str) -> tuple[Mirrored, bool]:
        wheel = selection.wheels[path]
        found = folder.find(path, wheel)
        return folder.with_metadata(found or folder.download(path, wheel, downloader)), bool(found)

    stored: dict[str, tuple[Mirrored, bool]] = {}
    # A torch's own metadata may be the first to tell which triton it needs, so guesses wait for it.
    while missing := [path for path in selection.wheels if path not in stored]:
        certain = [path for path in missing if path in selection.certain]
        stored.update(for_each(certain or missing, add))
        selection.choose()
    needed = {path: stored[path] for path in sorted(selection.wheels)}
    spares = {folder.stand_in(spare) for plan in selection.plans.values() for spare in plan.spares}
    folder.publish({wheel.path: wheel for wheel in (*spares, *(wheel for wheel, _ in needed.values()))})
    outcome = selection.outcome(
        [NeededWheel(path, wheel.size, present) for path, (wheel, present) in needed.items()]
    )
    return _rehearsed(outcome, selection.plans, settings, folder.root)


class _InformedCatalog(Catalog):
    """Knows the metadata of the mirror's wheels, as its workers will, also where the origin offers none."""

    def __init__(self, settings: Settings, folder: MirrorFolder) -> None:
        super().__init__(settings)
        self._folder = folder
        self._storage_url = quoted_address(settings.storage_url)
        self._extensions_url = settings.extensions_url and quoted_address(settings.extensions_url)

    def path_for(self, wheel: Wheel, nightly: bool) -> str | None:
        """None for a wheel that the mirror does not take."""
        if wheel.origin is Origin.FIND_LINKS:
            return None
        if wheel.name in EXTENSIONS:
            return extension_path(wheel, self._extensions_url)
        return path_for(wheel, nightly=nightly, storage_url=self._storage_url)

    def requires(self, wheel: Wheel) -> tuple[str, ...] | None:
        path = self.path_for(wheel, wheel.version.is_devrelease)
        metadata = metadata_in(self._folder.root / path) if path else None
        return parse_requires(metadata) if metadata else super().requires(wheel)


class _Selection:
    """The plan of each case that runs, and the wheels of those plans by their path in the mirror.

    ``certain`` has the paths that a plan names by URL. The others are what an installer would find on a page.
    """

    def __init__(self, cases: Sequence[Case], settings: Settings, folder: MirrorFolder) -> None:
        self._cases = cases
        self._settings = settings
        self._catalog = _InformedCatalog(settings, folder)
        self.choose()

    def choose(self) -> None:
        self.plans: dict[Case, Plan] = {}
        self.wheels: dict[str, Wheel] = {}
        self.certain: set[str] = set()
        self._problems: list[str] = []
        for case in self._cases:
            answer = answer_for(case.record, case.replay, self._settings, self._catalog)
            if isinstance(answer, AgentTorchError):
                self._problems.append(f"{case.label}: {answer}")
                continue
            self.plans[case] = answer
            if answer.choice and answer.choice.build:
                self._gather(case, answer.candidates, answer.choice.build)

    def outcome(self, wheels: Sequence[NeededWheel]) -> MirrorReport:
        candidates = [(candidate, plan) for plan in self.plans.values() for candidate in plan.candidates]
        required = {name for candidate, plan in candidates for name in self._dependencies(candidate, plan)}
        return MirrorReport(
            wheels=wheels,
            pins=sorted(
                {_asked_of_pypi(candidate) for candidate, _ in candidates if candidate.source in _FROM_PYPI}
            ),
            dependencies=sorted(required),
            own=sorted(
                {
                    candidate.wheel.filename if candidate.wheel else candidate.name
                    for candidate, _ in candidates
                    if self._is_elsewhere(candidate)
                }
            ),
            warnings=list(dict.fromkeys(self._warnings())),
            problems=self._problems,
        )

    def _warnings(self) -> Iterator[Finding]:
        for plan in self.plans.values():
            yield from _warnings(plan)
        if origins := sorted(
            {case.record.origin for case, plan in self.plans.items() if plan.may_hide_torch}
        ):
            message = (
                f"a torch that another package brings is not mirrored; none is listed in {abridged(origins)}"
            )
            yield Code.LINE_UNCHECKED.note(message)

    def _gather(self, case: Case, candidates: Sequence[Candidate], build: Build) -> None:
        for candidate in candidates:
            if self._is_elsewhere(candidate) or candidate.source in _FROM_PYPI:
                continue
            wheel = candidate.wheel or self._from_its_page(candidate, build, case.replay.worker)
            if not wheel:
                self._problems.append(f"{case.label}: {candidate.page} has no {candidate} for this worker")
                continue
            path = self._catalog.path_for(wheel, build.version.is_devrelease)
            if path:
                self.wheels.setdefault(path, wheel)
            if path and candidate.wheel:
                self.certain.add(path)

    def _is_elsewhere(self, candidate: Candidate) -> bool:
        """Whether it is the user's own, the operator's, or on an index of other people's builds."""
        return candidate.source is Source.OWN or bool(
            candidate.wheel and not self._catalog.path_for(candidate.wheel, False)
        )

    def _from_its_page(self, candidate: Candidate, build: Build, worker: Worker) -> Wheel | None:
        """What an installer would take from the page that a find-links line names."""
        listing = self._catalog.listings_for(build, [candidate.name])[candidate.name]
        for version in [public_version(candidate.version)] if candidate.version else listing.versions:
            wheels = [
                wheel
                for wheel in listing.wheels(version)
                if candidate.version in (None, version, wheel.version)
            ]
            if wheel := best_or_none(wheels, worker):
                return wheel
        return None

    def _dependencies(self, candidate: Candidate, plan: Plan) -> set[str]:
        if candidate.wheel is None or self._is_elsewhere(candidate):
            return set()
        dependencies = read_dependencies(self._catalog.requires(candidate.wheel) or ())
        names = {dependency.name for dependency in dependencies if dependency.applies_to(plan.worker)}
        return names - {chosen.name for chosen in plan.candidates}


def _warnings(plan: Plan) -> list[Finding]:
    return [finding for finding in plan.findings if finding.level is Level.WARNING]


def _asked_of_pypi(candidate: Candidate) -> str:
    return f"{candidate.name}=={candidate.version}" if candidate.version else candidate.name


def _is_own(candidate: Candidate) -> bool:
    return candidate.source is Source.OWN or bool(
        candidate.wheel and candidate.wheel.origin is Origin.FIND_LINKS
    )


def _rehearsed(
    outcome: MirrorReport, plans: Mapping[Case, Plan], settings: Settings, root: Path
) -> MirrorReport:
    """With what a worker that has only the mirror would get, where the origin gave it something else."""
    top = root.absolute()
    settings = attrs.evolve(
        settings,
        index_url=((top / INDEX).as_uri(),),
        storage_url=(top / STORAGE).as_uri(),
        extensions_url=(top / EXTENSION_HOSTS).as_uri(),
    )
    catalog = Catalog(settings)
    problems, warnings = list(outcome.problems), list(outcome.warnings)
    for case, plan in plans.items():
        answer = answer_for(case.record, case.replay, settings, catalog)
        where = f"{case.label}, with the mirror"
        if isinstance(answer, AgentTorchError):
            problems.append(f"{where}: {answer}")
        elif _builds(answer) != _builds(plan):
            problems.append(f"{where}: {_builds(answer)}, where the origin gives {_builds(plan)}")
        else:
            new = [warning for warning in _warnings(answer) if warning not in plan.findings]
            warnings += [warning.code.warning(f"{where}: {warning.message}") for warning in new]
    return attrs.evolve(outcome, problems=problems, warnings=warnings)


def _builds(plan: Plan) -> str:
    """The plan's files, spelled so that a mirror's copy equals the original."""
    names = []
    for candidate in plan.candidates:
        name = (
            f"{candidate.wheel.backend or ''}/{candidate.wheel.filename}".lstrip("/")
            if candidate.wheel
            else str(candidate)
        )
        names.append(f"{name} (not from an index)" if candidate.wheel and _is_own(candidate) else name)
    return ", ".join(names)


def _disk_failure(root: Path, error: OSError) -> InstallError:
    return InstallError(f"cannot keep a mirror in {root}: {error.strerror or error}", "check --dest")
