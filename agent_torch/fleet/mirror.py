"""Mirroring what a fleet needs: choose, download, publish, and then ask the mirror as a worker would."""

from __future__ import annotations

from pathlib import Path
from typing import Callable, Sequence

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
from agent_torch.model.errors import AgentTorchError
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


@attrs.frozen
class Case:
    """One file on one kind of worker. ``label`` names both."""

    record: Record
    replay: Replay
    label: str


def cases_of(record: Record, fleet: Fleet, set_up: Callable[[WorkerProfile], Replay] = Replay) -> list[Case]:
    """Make a case for each kind of worker. ``set_up`` adds what a task brings beside its list."""
    python = record.recorded_python
    return [
        Case(record, set_up(profile).with_python(python), f"{record.origin} on {abridged(names, 3)}")
        for profile, names in fleet.profiles.items()
    ]


class _InformedCatalog(Catalog):
    """Knows the metadata of the mirror's wheels, as its workers will, also where the origin offers none."""

    def __init__(self, settings: Settings, root: Path) -> None:
        super().__init__(settings)
        self._root = root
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
        metadata = metadata_in(self._root / path) if path else None
        return parse_requires(metadata) if metadata else super().requires(wheel)


class Mirror:
    """A mirror for some cases. After ``fill`` or ``estimate``, it tells what it leaves to others.

    problems: for each worker that the mirror cannot serve, why.
    warnings: those of the plans, and those that only the mirror's workers would get.
    """

    def __init__(self, cases: Sequence[Case], settings: Settings, root: Path) -> None:
        self._cases, self._settings, self._root = cases, settings, root
        self._catalog = _InformedCatalog(settings, root)

    def fill(self, report: Report) -> list[NeededWheel]:
        """Download and publish the wheels. Raises InstallError or OSError, and then no page has changed."""
        progress = Progress(report)
        try:
            with writing(self._root, report) as folder:
                needed = self._publish(folder, Downloader(self._settings, progress))
                self._rehearse()
                return needed
        finally:
            progress.finish()

    def estimate(self) -> list[NeededWheel]:
        """Tell what ``fill`` would download. Nothing is written to the mirror."""
        folder = MirrorFolder(self._root)
        downloader = Downloader(self._settings, Progress(lambda message: None))

        def measure(path: str) -> NeededWheel:
            if found := folder.find(path, self._wheels[path]):
                return NeededWheel(path, found.size, present=True)
            size = None if self._settings.offline else downloader.look_at(self._wheels[path])[0]
            return NeededWheel(path, size, present=False)

        self._choose()
        return list(for_each(sorted(self._wheels), measure).values())

    @property
    def pins(self) -> set[str]:
        """What agent-torch asks of PyPI, by an exact version where it knows one."""
        candidates = (candidate for candidate in self._candidates() if candidate.source in _FROM_PYPI)
        return {f"{pin.name}=={pin.version}" if pin.version else pin.name for pin in candidates}

    @property
    def own(self) -> set[str]:
        """The wheels from ``find_links``, and the lines that name a source of their own."""
        candidates = filter(self._is_elsewhere, self._candidates())
        return {candidate.wheel.filename if candidate.wheel else candidate.name for candidate in candidates}

    @property
    def dependencies(self) -> set[str]:
        """The other projects that the mirrored wheels require."""
        required = set()
        for plan in self._plans.values():
            wheels = (candidate.wheel for candidate in plan.candidates if not self._is_elsewhere(candidate))
            for wheel in filter(None, wheels):
                dependencies = read_dependencies(self._catalog.requires(wheel) or ())
                names = {dependency.name for dependency in dependencies if dependency.applies_to(plan.worker)}
                required |= names - plan.chosen_names
        return required

    def _candidates(self) -> list[Candidate]:
        return [candidate for plan in self._plans.values() for candidate in plan.candidates]

    def _publish(self, folder: MirrorFolder, downloader: Downloader) -> list[NeededWheel]:
        present = set()

        def add(path: str) -> Mirrored:
            if found := folder.find(path, self._wheels[path]):
                present.add(path)
            return folder.with_metadata(found or folder.download(path, self._wheels[path], downloader))

        stored: dict[str, Mirrored] = {}
        self._choose()
        # A torch's own metadata may be the first to tell which triton it needs, so guesses wait for it.
        while missing := [path for path in self._wheels if path not in stored]:
            certain = [path for path in missing if path in self._certain]
            stored.update(for_each(certain or missing, add))
            self._choose()
        needed = [stored[path] for path in sorted(self._wheels)]
        spares = {folder.stand_in(spare) for plan in self._plans.values() for spare in plan.spares}
        folder.publish({wheel.path: wheel for wheel in (*spares, *needed)})
        return [NeededWheel(wheel.path, wheel.size, wheel.path in present) for wheel in needed]

    def _choose(self) -> None:
        """Plan each case, and gather the wheels of those plans by their path in the mirror."""
        self._plans: dict[Case, Plan] = {}
        self._wheels: dict[str, Wheel] = {}
        # The paths that a plan names by URL. The others are what an installer would find on a page.
        self._certain: set[str] = set()
        self.problems: list[str] = []
        for case in self._cases:
            answer = answer_for(case.record, case.replay, self._settings, self._catalog)
            if isinstance(answer, AgentTorchError):
                self.problems.append(f"{case.label}: {answer}")
                continue
            self._plans[case] = answer
            if answer.build:
                self._gather(case, answer.candidates, answer.build)

        plans = self._plans
        self.warnings = list(dict.fromkeys(warning for plan in plans.values() for warning in _warnings(plan)))
        if origins := sorted({case.record.origin for case in plans if plans[case].may_hide_torch}):
            message = "a torch that another package brings is not mirrored; none is listed in "
            self.warnings.append(Code.LINE_UNCHECKED.note(message + abridged(origins)))

    def _gather(self, case: Case, candidates: Sequence[Candidate], build: Build) -> None:
        for candidate in candidates:
            if self._is_elsewhere(candidate) or candidate.source in _FROM_PYPI:
                continue
            wheel = candidate.wheel or self._from_its_page(candidate, build, case.replay.worker)
            if not wheel:
                self.problems.append(f"{case.label}: {candidate.page} has no {candidate} for this worker")
            elif path := self._catalog.path_for(wheel, build.version.is_devrelease):
                self._wheels.setdefault(path, wheel)
                if candidate.wheel:
                    self._certain.add(path)

    def _is_elsewhere(self, candidate: Candidate) -> bool:
        """Whether it is the user's own, the operator's, or on an index of other people's builds."""
        if candidate.source is Source.OWN:
            return True
        return candidate.wheel is not None and not self._catalog.path_for(candidate.wheel, nightly=False)

    def _from_its_page(self, candidate: Candidate, build: Build, worker: Worker) -> Wheel | None:
        """Find what an installer would take from the page that a find-links line names."""
        listing = self._catalog.listings_for(build, [candidate.name])[candidate.name]
        wanted = candidate.version
        for version in [public_version(wanted)] if wanted else listing.versions:
            wheels = [wheel for wheel in listing.wheels(version) if wanted in (None, version, wheel.version)]
            if wheel := best_or_none(wheels, worker):
                return wheel
        return None

    def _rehearse(self) -> None:
        """Note where a worker that has only the mirror gets something else than the origin gave it."""
        top = self._root.absolute()
        settings = attrs.evolve(
            self._settings,
            index_url=((top / INDEX).as_uri(),),
            storage_url=(top / STORAGE).as_uri(),
            extensions_url=(top / EXTENSION_HOSTS).as_uri(),
        )
        catalog = Catalog(settings)
        for case, plan in self._plans.items():
            answer = answer_for(case.record, case.replay, settings, catalog)
            where = f"{case.label}, with the mirror"
            if isinstance(answer, AgentTorchError):
                self.problems.append(f"{where}: {answer}")
            elif _files(answer) != _files(plan):
                self.problems.append(f"{where}: {_files(answer)}, where the origin gives {_files(plan)}")
            else:
                new = [warning for warning in _warnings(answer) if warning not in plan.findings]
                self.warnings += [warning.code.warning(f"{where}: {warning.message}") for warning in new]


def _warnings(plan: Plan) -> list[Finding]:
    return [finding for finding in plan.findings if finding.level is Level.WARNING]


def _files(plan: Plan) -> str:
    """Spell the plan's files so that a mirror's copy equals the original."""

    def spelled(candidate: Candidate) -> str:
        wheel = candidate.wheel
        if wheel is None:
            return str(candidate)
        name = f"{wheel.backend}/{wheel.filename}" if wheel.backend else wheel.filename
        is_own = candidate.source is Source.OWN or wheel.origin is Origin.FIND_LINKS
        return f"{name} (not from an index)" if is_own else name

    return ", ".join(map(spelled, plan.candidates))
