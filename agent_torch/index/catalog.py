"""Which wheels exist: the fresh cache, then the index, then the expired cache, then the static table."""

from __future__ import annotations

import functools
import threading
import time
from typing import TYPE_CHECKING, Callable, Iterable, Mapping, NamedTuple, Sequence

import attrs
from packaging.version import Version

from agent_torch.facts.releases import FIRST
from agent_torch.index.bucket import LIBTPU_PAGES, XLA_BUCKET, XLA_PROJECTS
from agent_torch.index.listing import MergedListing, Rows, wheels_in
from agent_torch.index.page_reader import PageReader
from agent_torch.index.repositories import IN_STORAGE, Holdings, Index, Repositories, Repository
from agent_torch.index.table_facts import TableFacts, load_facts
from agent_torch.index.wheel_probes import WheelProbes
from agent_torch.model.choice import Build
from agent_torch.model.contents import Contents
from agent_torch.model.findings import Code, Finding
from agent_torch.model.settings import Settings
from agent_torch.model.versions import Backend, dotted, series
from agent_torch.model.wheel import Listing, Origin, Wheel
from agent_torch.net.network import MAX_PARALLEL, SHORT_TRY, Network
from agent_torch.net.outcomes import OFFLINE, Deadline, Failure
from agent_torch.net.parallel import Background, in_parallel

if TYPE_CHECKING:
    from agent_torch.index.table import Table

_REFRESH = "refresh it with `agent-torch table build`"


class Lookup(NamedTuple):
    """``listings`` has every project that was asked for.

    warnings: project -> why its listing is a fallback. Projects that failed alike have the same sentence.
    range_warnings: project -> why its listing may lack newer releases, which is no concern for a pin.
    notes: worth saying, but no reason to fail under ``strict``.
    """

    listings: Mapping[str, Listing]
    warnings: Mapping[str, str] = {}
    range_warnings: Mapping[str, str] = {}
    notes: tuple[Finding, ...] = ()


@attrs.define
class _Answer:
    """What is gathered for one project."""

    project: str
    nightly: bool = False
    parts: list[Rows] = attrs.field(factory=list)
    warnings: list[str] = attrs.field(factory=list)
    range_warning: str | None = None

    def warn(self, repository: Repository, failure: Failure, instead: str) -> None:
        if failure != OFFLINE:
            self.warnings.append(f"cannot read {repository.name} ({failure.reason}); {instead}")


class Catalog:
    """One instance may serve many rewrites, and fetches each page at most once."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._repositories = Repositories(settings)
        self._network = Network(settings)
        self.pages, self._probes = PageReader(self._network), WheelProbes(self._network)
        self._lock = threading.RLock()
        self._lookups: dict[object, Lookup] = {}
        self._local_listings: dict[str, Listing] = {}
        self._table_listings: dict[object, Listing] = {}
        self._failed_indexes: set[Index | None] = set()
        self._unanswered: set[str] = set()
        self._listed_on: dict[tuple[str, bool], Sequence[str]] = {}
        self._signatures: dict[str | None, str] = {}
        self._yanked: dict[str, Wheel] = {}

    def lookup(
        self,
        projects: Sequence[str],
        *,
        backends: Sequence[Backend] = (),
        nightly: bool = False,
        folder: str | None = None,
    ) -> Lookup:
        """List the wheels. ``backends`` are the folders worth trying where a mirror has no root pages."""
        question = (tuple(dict.fromkeys(projects)), tuple(backends), nightly, folder)
        with self._lock:
            if question not in self._lookups:
                self._lookups[question] = self._look_up(*question)
            return self._lookups[question]

    def listings_for(self, build: Build, projects: Sequence[str]) -> Mapping[str, Listing]:
        """List some projects in the folder and the channel of a torch build."""
        # torch comes along: beside its page, a 403 means absent and not blocked.
        backends, nightly = [build.backend] if build.backend else [], build.version.is_devrelease
        return self.lookup(["torch", *projects], backends=backends, nightly=nightly).listings

    def in_folder(self, build: Build, projects: Sequence[str]) -> Mapping[str, Listing]:
        """As ``listings_for``, for projects that PyTorch lists in the back end's folder alone."""
        lookup = self.lookup(projects, nightly=build.version.is_devrelease, folder=str(build.backend))
        has_any = any(listing.versions for listing in lookup.listings.values())
        return lookup.listings if has_any else self.listings_for(build, projects)

    def local(self, project: str) -> Listing:
        """List the ``find_links`` wheels alone."""
        with self._lock:
            if project not in self._local_listings:
                answer = _Answer(project)
                self._add_find_links(answer, self._survey(self._repositories.find_links([project])))
                self._local_listings[project] = MergedListing(answer.parts)
            return self._local_listings[project]

    def table(self, project: str) -> Listing:
        """List the static table's rows, on the settings' hosts. ``confirm`` tells which are there."""
        indexes = tuple(sorted(self._repositories.indexes, key=self._failed_indexes.__contains__))
        if (project, indexes) not in self._table_listings:
            self._table_listings[project, indexes] = MergedListing([self._table_part(project, indexes)])
        return self._table_listings[project, indexes]

    def confirm(self, wheels: Iterable[Wheel]) -> frozenset[Wheel]:
        """Keep those that a HEAD request finds. Where there is nobody to ask, the table is the last word."""
        wheels = frozenset(wheel for wheel in wheels if wheel.url not in self._yanked)
        with self._lock:
            doubtful = list(filter(self._can_ask_for, wheels))
            present = self._probes.present([wheel.url for wheel in doubtful])
        return wheels - {wheel for wheel in doubtful if not present[wheel.url]}

    def requires(self, wheel: Wheel) -> tuple[str, ...] | None:
        """Read the wheel's Requires-Dist lines, if they can be had without downloading it."""
        if (recorded := self.facts.of(wheel).requires) is not None:
            return recorded
        with self._lock:
            return self._probes.requires(wheel)

    def contents(self, wheel: Wheel) -> Contents:
        """Read what a torch wheel says of itself, as far as that can be had without downloading it."""
        recorded = self.facts.of(wheel)
        with self._lock:
            return recorded if recorded.backend else self._probes.contents(wheel)

    def lacks(self, wheel: Wheel) -> bool:
        """Whether its server says that it is not there. An outage says nothing."""
        with self._lock:
            return self._probes.present([wheel.url])[wheel.url] is False

    def yanked(self) -> list[Wheel]:
        """List the wheels that the pages read so far have withdrawn."""
        return list(self._yanked.values())

    @functools.cached_property
    def facts(self) -> TableFacts:
        return load_facts(self._settings.table)

    def page_url(self, project: str, backend: Backend | None, nightly: bool) -> str:
        """Name the page for a find-links line."""
        storage = self._repositories.storage
        if project in XLA_PROJECTS:
            return f"{storage}/{XLA_BUCKET}/index.html"
        if project in IN_STORAGE:
            return f"{storage}/{LIBTPU_PAGES[0]}"
        folder = str(backend) if backend else None
        if seen := self._listed_on.get((project, nightly)):
            return next((url for url in seen if f"/{folder}/" in url), seen[0])
        indexes = self._repositories.indexes
        index = next((index for index in indexes if index.covers(folder)), indexes[0])
        index = index.nightly() if nightly else index
        if index.is_page:
            return index.url
        return "/".join(filter(None, (index.url, None if index.folder else folder, project))) + "/"

    def authorized(self, url: str) -> str:
        """Give a URL the credentials that it needs: for the installer's eyes only."""
        bare, mark, fragment = url.partition("#")
        return self._network.hosts.authorized(bare + self._signatures.get(bare, "")) + mark + fragment

    def _can_ask_for(self, wheel: Wheel) -> bool:
        if wheel.url.startswith("file:"):
            return True
        return not self._settings.offline and wheel.name not in self._unanswered

    def _look_up(
        self, projects: Sequence[str], backends: Sequence[Backend], nightly: bool, folder: str | None
    ) -> Lookup:
        links = self._repositories.find_links(projects)
        wait_for_extra = self._ask_extra_soon([] if nightly else projects)
        main = self._repositories.main(projects, backends, nightly, folder)
        surveyed = self._survey([*links, *main])
        of_links, of_main = surveyed[: len(links)], surveyed[len(links) :]
        failed = {name for holdings in of_main if holdings.repository.index for name in holdings.failures}
        unlisted = sorted(failed.difference(*(holdings.pages for holdings in of_main)))
        wait_for_extra(bool(unlisted))
        of_extra = self._survey(self._repositories.extra([] if nightly else unlisted))

        answers = {project: _Answer(project, nightly and project not in IN_STORAGE) for project in projects}
        for project, answer in answers.items():
            self._add_find_links(answer, of_links)
            asked = [holdings for holdings in of_main if project in holdings.repository.projects]
            self._add_pages(answer, asked + [holdings for holdings in of_extra if project in holdings.pages])
        trouble = self._network.cache.trouble
        notes = [Code.CACHE_UNUSABLE.note(trouble)] if trouble else []
        origins = {part.origin for answer in answers.values() for part in answer.parts}
        if self._settings.offline and Origin.TABLE in origins and self.static_table.is_old:
            message = f"the static table of {self.static_table.date} is over a year old; {_REFRESH}"
            notes.append(Code.INDEX_FALLBACK.note(message))
        return Lookup(
            {project: MergedListing(answer.parts) for project, answer in answers.items()},
            {project: "; ".join(answer.warnings) for project, answer in answers.items() if answer.warnings},
            {project: answer.range_warning for project, answer in answers.items() if answer.range_warning},
            tuple(notes),
        )

    def _ask_extra_soon(self, projects: Sequence[str]) -> Callable[[bool], None]:
        """Ask the extra indexes if the others stay silent for a while, so that both share one timeout.

        Call the result when the indexes are done, with whether the extra ones are needed.
        """
        extra = self._repositories.extra([project for project in projects if project not in IN_STORAGE])
        if not extra:
            return lambda needed: None
        done, head_start = threading.Event(), self._settings.timeout * SHORT_TRY
        asking = Background(lambda: done.wait(head_start) or self._survey(extra, late_by=head_start))

        def finish(needed: bool) -> None:
            done.set()
            if needed:
                asking.result()

        return finish

    def _survey(self, repositories: Sequence[Repository], late_by: float = 0) -> list[Holdings]:
        read = functools.partial(self._holdings_of, seconds=self._settings.timeout - late_by)
        return in_parallel(read, repositories, MAX_PARALLEL)

    def _holdings_of(self, repository: Repository, seconds: float) -> Holdings:
        """Find a repository's pages, and note their signed links and yanked wheels."""
        deadline = Deadline(seconds)
        get = functools.partial(self.pages.current, deadline=deadline)
        holdings = repository.survey(get)
        witness = holdings.witness
        if witness and not self.pages.remember_missing(holdings.missing, witness, deadline):
            holdings = repository.survey(get)
        for found in holdings.all_pages:
            signatures = found.page.signatures
            self._signatures.update(zip(map(repository.locate, signatures), signatures.values()))
            rows = Rows({}, repository.locate, Origin.INDEX, signatures)
            yanked = (wheel for row in found.page.yanked for wheel in wheels_in(rows, row))
            self._yanked.update({wheel.url: wheel for wheel in yanked})
        return holdings

    def _add_find_links(self, answer: _Answer, surveyed: Sequence[Holdings]) -> None:
        for holdings in surveyed:
            if failure := holdings.failures.get(answer.project):
                holdings = holdings.repository.survey(self.pages.last_known)
                instead = "going on without it" if holdings.failures else "using the cache"
                answer.warn(holdings.repository, failure, instead)
            answer.parts += holdings.rows(answer.project, Origin.FIND_LINKS)

    def _add_pages(self, answer: _Answer, surveyed: Sequence[Holdings]) -> None:
        """Add what servers list now, and then a fallback for each failed one that no other stands in for."""
        project = answer.project
        listing = [holdings for holdings in surveyed if project in holdings.pages]
        failing = [holdings for holdings in surveyed if project in holdings.failures]
        working = [holdings.repository for holdings in listing]
        urls = [found.url for holdings in listing for found in holdings.pages[project]]
        self._listed_on[project, answer.nightly] = urls
        answer.parts += [rows for holdings in listing for rows in holdings.rows(project)]
        if listing and all(map(_is_outdated, listing)):
            answer.range_warning = (
                f"{working[0].name} has only a flat page that ends before torch "
                f"{dotted(FIRST.missing_from_flat_pages)}, so newer releases may be missing"
            )
        for holdings in failing:
            repository, failure = holdings.repository, holdings.failures[project]
            self._failed_indexes.add(repository.index)
            lacks_only_torch = holdings.lacks_torch and failure.is_absent
            if lacks_only_torch and len(failing) < len(surveyed):
                continue
            stand_in = next((other for other in working if other.stands_in_for(repository)), None)
            instead = f"using {stand_in.name}" if stand_in else self._fall_back(answer, repository)
            answer.warn(repository, failure, instead)

    def _fall_back(self, answer: _Answer, repository: Repository) -> str:
        """Add the best that is left, and say what that is."""
        if not answer.nightly:
            self._unanswered.add(answer.project)
        holdings = repository.survey(self.pages.last_known)
        if answer.project not in holdings.failures and holdings.pages:
            answer.parts += holdings.rows(answer.project, Origin.CACHE)
            stored_at = min(found.stored_at for found in holdings.all_pages)
            return f"using the expired cache of {time.strftime('%Y-%m-%d %H:%M UTC', time.gmtime(stored_at))}"
        if answer.nightly:
            return "no nightly build is known"
        answer.parts.append(self._table_part(answer.project, [repository.index] if repository.index else []))
        age = f", which is over a year old; {_REFRESH}" if self.static_table.is_old else ""
        return f"using the static table of {self.static_table.date}{age}"

    def _table_part(self, project: str, indexes: Sequence[Index]) -> Rows:
        locate = functools.partial(self._repositories.locate_row, project, indexes=indexes)
        return Rows(self.static_table.releases(project), locate, Origin.TABLE)

    @functools.cached_property
    def static_table(self) -> Table:
        from agent_torch.index.table import Table

        return Table(self._settings.table)


def _is_outdated(holdings: Holdings) -> bool:
    """Whether it is a flat page that PyTorch no longer updates, and that no operator has kept up either."""
    releases = (Version(release) for found in holdings.all_pages for release in found.rows("torch").releases)
    return holdings.is_legacy and all(series(release) < FIRST.missing_from_flat_pages for release in releases)
