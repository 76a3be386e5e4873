"""The whole job, top to bottom: a document goes in, and a plan comes out."""

from __future__ import annotations

from datetime import date
from typing import Iterable, Mapping, Sequence

import attrs
from packaging.version import Version

from agent_torch.binder import Binder
from agent_torch.choice.choose import choose, likely_backends, likely_projects
from agent_torch.index.catalog import Catalog, Lookup
from agent_torch.inputs.locations import paths_elsewhere
from agent_torch.inputs.requirements import active_lines, needs_torch, request_from
from agent_torch.model.choice import Build, Choice, Request
from agent_torch.model.contents import Contents, Kernels
from agent_torch.model.credentials import hide_credentials
from agent_torch.model.entry import Action, Entry
from agent_torch.model.errors import NoBuildError, not_for_this_worker, uninstallable
from agent_torch.model.findings import Code, Dropped, Finding, Level, messages
from agent_torch.model.line import Document, Record
from agent_torch.model.requires import Dependency
from agent_torch.model.settings import Settings
from agent_torch.model.versions import Backend
from agent_torch.model.wheel import Installed, Listing, Origin, Wheel
from agent_torch.model.worker import Worker
from agent_torch.plan import Plan, storage_findings
from agent_torch.projects.base import Query, RewriteContext
from agent_torch.requirements.mend import mend, mending_findings
from agent_torch.requirements.pip_text import demands_hashes, findings_for_pip
from agent_torch.requirements.recorded_hashes import with_recorded_hashes
from agent_torch.requirements.substitutions import substitute

MAX_WHEELS_READ = 6


def rewrite(record: Record, worker: Worker, settings: Settings, catalog: Catalog | None = None) -> Plan:
    """Plan a list as text for pip, and fail on the findings that the settings forbid.

    A ``catalog`` that is shared between rewrites fetches each page once.
    """
    sources = Binder(worker, settings, may_ask=True)
    document = sources.for_pip(sources.bound(record.for_worker(worker)))
    plan = _plan(document, worker, settings, catalog or Catalog(settings))
    plan = plan.with_findings(*findings_for_pip(plan.document, plan.entries))
    if any(entry.original and entry.original.constraint for entry in plan.changes):
        plan = plan.with_findings(*storage_findings(settings.cache_dir, "constraints"))
    settings.enforce(plan.findings)
    return plan


def predict(
    record: Record,
    worker: Worker,
    settings: Settings,
    catalog: Catalog | None = None,
    *,
    advises: bool = True,
) -> Plan:
    """Plan an install for a verdict, which contacts no host that only the record names.

    advises: whether a refusal names what would run instead, which takes most of its time.
    """
    document = Binder(worker, settings, may_ask=False).bound(record.for_worker(worker))
    plan = _plan(document, worker, settings, catalog or Catalog(settings), advises=advises)
    settings.enforce(plan.findings)
    return plan


def plan_for(
    document: Document,
    worker: Worker,
    settings: Settings,
    catalog: Catalog,
    *,
    dependencies: Sequence[Dependency] = (),
    keep: Mapping[str, Installed] | None = None,
    neighbours: Iterable[str] = (),
    given: Mapping[str, Installed] | None = None,
    from_pypi: bool = False,
) -> Plan:
    """Read the request, choose, and substitute. The keywords tell what an environment adds to the list.

    dependencies: what the list's packages need.
    keep: installed distributions that may stay, if they satisfy the request and run here.
    neighbours: other installed projects, which the result must not disturb.
    given: for an install, all the distributions that are there on purpose.
    from_pypi: whether to choose among PyPI's own builds alone.
    """
    document = Binder(worker, settings, may_ask=True).bound(document)
    return _plan(
        document, worker, settings, catalog, dependencies, keep, neighbours, given=given, from_pypi=from_pypi
    )


def _plan(
    document: Document,
    worker: Worker,
    settings: Settings,
    catalog: Catalog,
    dependencies: Sequence[Dependency] = (),
    keep: Mapping[str, Installed] | None = None,
    neighbours: Iterable[str] = (),
    *,
    given: Mapping[str, Installed] | None = None,
    from_pypi: bool = False,
    advises: bool = True,
) -> Plan:
    if document.exclusion:
        raise not_for_this_worker(document.exclusion)
    lines = document.flattened()
    active = active_lines(lines, worker)
    mends = mend(active, worker, given, document.amendments) if settings.mend else {}
    active = list(filter(None, (mends[line].line if line in mends else line for line in active)))
    request, findings = request_from(
        active, settings, dependencies, hash_locked=demands_hashes(document), recorded=document.recorded
    )
    request = attrs.evolve(request, is_declared=document.is_declared)
    findings += document.findings
    if document.recorded_python.is_moved_by(worker.python):
        findings.append(document.recorded_python.moved_to(worker.python))

    finder = CatalogFinder(catalog, worker, settings)
    query = Query(
        request=request,
        worker=worker,
        settings=settings,
        finder=finder,
        keep=keep or {},
        neighbours=frozenset(neighbours),
    )
    is_pinned = request.torch.pin is not None
    try:
        choice = choose(query, from_pypi=from_pypi, advises=advises) if needs_torch(request) else None
        choice = choice and with_recorded_hashes(query, choice)
        entries = substitute(RewriteContext(query, choice, active), lines, mends)
        _refuse_obstacles(entries, worker)
        if document.is_declared:
            _refuse_drops(entries, choice, worker)
    except NoBuildError as refusal:
        noted = _with_warnings(refusal, [*findings, *finder.findings(is_pinned=is_pinned)])
        noted.asked = (document, dependencies)
        raise noted from None

    findings += finder.findings(is_pinned=is_pinned)
    findings += choice.findings if choice else ()
    findings += mending_findings(mends.values())
    findings += [entry.finding for entry in entries if entry.finding]
    kept = [entry.line for entry in entries if entry.line and entry.applies and entry.action is Action.KEPT]
    plan = Plan(
        worker=worker,
        entries=tuple(entries),
        choice=choice,
        request=request,
        document=document,
        cache_dir=settings.cache_dir,
    )
    return plan.with_findings(*findings, *paths_elsewhere(kept))


def query_for(request: Request, worker: Worker, settings: Settings, catalog: Catalog) -> Query:
    """A question to the choice that no list has asked, such as which releases run."""
    query = Query(
        request=request, worker=worker, settings=settings, finder=CatalogFinder(catalog, worker, settings)
    )
    query.finder.expect(likely_projects(query), likely_backends(query))
    return query


def _refuse_obstacles(entries: Sequence[Entry], worker: Worker) -> None:
    lines = [entry.line for entry in entries if entry.line and entry.line.obstacle and not entry.candidate]
    if lines:
        raise uninstallable(
            worker,
            [f"{line.cited}: {line.obstacle}" for line in lines],
            "lock the project for this kind of worker and Python too",
        )


def _refuse_drops(entries: Sequence[Entry], choice: Choice | None, worker: Worker) -> None:
    """Refuse where a package that the project declares would be left out."""
    findings = [*(choice.findings if choice else ()), *(entry.finding for entry in entries)]
    obstacles = {each.name: each.obstacle for each in findings if isinstance(each, Dropped)}
    lines = [entry.original for entry in entries if entry.original and entry.applies]
    if dropped := [line for line in lines if line.installs and line.name in obstacles]:
        raise uninstallable(
            worker,
            [f"{line.cited}: {obstacles[line.name or '']}" for line in dropped],
            "use another kind of worker, or move what the project can do without into an extra",
        )


def _with_warnings(refusal: NoBuildError, findings: Sequence[Finding]) -> NoBuildError:
    """Add the warnings to a refusal: an outage or an unreadable line may be the real reason."""
    notes = "".join(f"\n  note: {warning}" for warning in dict.fromkeys(messages(findings, Level.WARNING)))
    noted = NoBuildError(hide_credentials(refusal.message + notes), *refusal.hints, rejected=refusal.rejected)
    noted.causes = refusal.causes
    return noted


class CatalogFinder:
    def __init__(self, catalog: Catalog, worker: Worker, settings: Settings) -> None:
        self._catalog = catalog
        self._projects: Sequence[str] = ("torch",)
        self._backends: Sequence[Backend] = ()
        self._consulted: dict[tuple[str, bool], Lookup] = {}
        self._confirmed: dict[Wheel, bool] = {}
        self._has_remote_links = any(link.startswith(("http:", "https:")) for link in settings.find_links)
        self.table = catalog.table
        self.requires = catalog.requires
        self.authorized = catalog.authorized
        self.in_folder = catalog.in_folder
        self._settings = settings
        self._read: set[Wheel] = set()
        self._outages: dict[str, None] = {}
        self.yanked = catalog.yanked
        self.holds_private_packages = Binder(worker, settings, may_ask=False).holds_private_packages

    @property
    def complete_through(self) -> Version:
        return self._catalog.facts.complete_through

    def day_of(self, torch: Version) -> date:
        return self._catalog.facts.day_of(torch)

    def contents(self, wheel: Wheel) -> Contents:
        is_free = wheel.is_local or self._catalog.facts.of(wheel)
        if not (is_free or wheel in self._read):
            if len(self._read) >= MAX_WHEELS_READ:
                return Contents(trouble=f"one choice reads no more than {MAX_WHEELS_READ} wheels")
            self._read.add(wheel)
        return self._catalog.contents(wheel)

    def kernels(self, torch: Installed) -> Kernels | None:
        from agent_torch.environment.distributions import kernels_of

        return kernels_of(torch)

    def expect(self, projects: Sequence[str], backends: Sequence[Backend]) -> None:
        self._projects, self._backends = projects, backends

    def listing(self, project: str, nightly: bool = False) -> Listing:
        if (project, nightly) not in self._consulted:
            # torch always comes along: beside its page, a 403 means absent and not blocked.
            projects = self._projects if project in self._projects else ("torch", project)
            lookup = self._catalog.lookup(projects, backends=self._backends, nightly=nightly)
            self._consulted[project, nightly] = lookup
        return self._consulted[project, nightly].listings[project]

    def listings(self, projects: Sequence[str], build: Build) -> Mapping[str, Listing]:
        return self._catalog.listings_for(build, projects)

    def local(self, project: str) -> Listing:
        if self._has_remote_links:
            # In the same round as the index, so that a dead network is waited for once.
            self._catalog.lookup(self._projects, backends=self._backends)
        return self._catalog.local(project)

    def by_authors(self, project: str, page: str | None) -> Listing:
        listing, outages = self._catalog.publishers.authors(project, page)
        self._outages.update(dict.fromkeys(outages))
        return listing

    def by_others(self, project: str) -> Listing:
        listing, outages = self._catalog.publishers.others(project)
        self._outages.update(dict.fromkeys(outages))
        return listing

    def is_unmirrored(self, wheel: Wheel) -> bool:
        # Only a mirror is asked: the publishers' own hosts answer with a redirect to another.
        return (
            bool(self._settings.extensions_url)
            and wheel.origin is Origin.TABLE
            and self._catalog.lacks(wheel)
        )

    def exists(self, wheel: Wheel) -> bool:
        if wheel not in self._confirmed:
            self._confirmed[wheel] = wheel in self._catalog.confirm([wheel])
        return self._confirmed[wheel]

    def page_url(self, project: str, backend: Backend | None, nightly: bool) -> str:
        # Where the page is depends on the index's layout, which only a look-up reveals.
        self.listing(project, nightly)
        return self._catalog.page_url(project, backend, nightly)

    def findings(self, *, is_pinned: bool) -> list[Finding]:
        warnings: list[str | None] = [*self._outages]
        notes: list[Finding] = []
        for (project, _), lookup in self._consulted.items():
            warnings.append(lookup.warnings.get(project))
            # A page that ends early is no concern for a pin.
            if project == "torch" and not is_pinned:
                warnings.append(lookup.range_warnings.get(project))
            notes += lookup.notes
        return [*(Code.INDEX_FALLBACK.warning(text) for text in warnings if text), *notes]
