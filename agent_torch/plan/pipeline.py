"""The whole job, top to bottom: a document goes in, and a plan comes out."""

from __future__ import annotations

from typing import Callable, Iterable, Mapping, Sequence

import attrs

from agent_torch.index.catalog import Catalog
from agent_torch.index.finders import IndexFinder, LimitedInspector, PublisherFinder
from agent_torch.model.choice import Choice, Request
from agent_torch.model.credentials import hide_credentials
from agent_torch.model.entry import Action, Entry
from agent_torch.model.errors import NoBuildError, not_for_this_worker, uninstallable
from agent_torch.model.findings import Dropped, Finding, Level, messages
from agent_torch.model.line import Document, Record
from agent_torch.model.requires import Dependency
from agent_torch.model.settings import Settings
from agent_torch.model.wheel import Installed
from agent_torch.model.worker import Worker
from agent_torch.plan import Plan
from agent_torch.plan.binder import Binder
from agent_torch.plan.choice.choose import choose, expect_pages
from agent_torch.plan.lines.candidates import with_recorded_hashes
from agent_torch.plan.lines.mend import mend, mending_findings
from agent_torch.plan.lines.pip_text import demands_hashes
from agent_torch.plan.lines.substitutions import substitute
from agent_torch.projects.query import Query
from agent_torch.projects.rewriting import RewriteContext
from agent_torch.record.locations import paths_elsewhere
from agent_torch.record.requirements import active_lines, needs_torch, request_from


def rewrite(record: Record, worker: Worker, settings: Settings, catalog: Catalog | None = None) -> Plan:
    """Plan a list as text for pip, and fail on the findings that the settings forbid.

    A ``catalog`` that is shared between rewrites fetches each page once.
    """
    binder = Binder(worker, settings)
    document = binder.for_pip(binder.bound(record.for_worker(worker)))
    plan = plan_for(document, worker, settings, catalog or Catalog(settings))
    plan = plan.with_findings(*plan.text_findings())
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
    """Plan an install for a verdict, which contacts no host that only the record names."""
    document = Binder(worker, settings, may_ask=False).bound(record.for_worker(worker))
    plan = plan_for(document, worker, settings, catalog or Catalog(settings), advises=advises)
    settings.enforce(plan.findings)
    return plan


def plan_for(
    document: Document,
    worker: Worker,
    settings: Settings,
    catalog: Catalog,
    *,
    dependencies: Sequence[Dependency] = (),
    keep: Mapping[str, Installed] = {},
    neighbours: Iterable[str] = (),
    given: Mapping[str, Installed] | None = None,
    from_pypi: bool = False,
    advises: bool = True,
) -> Plan:
    """Read the request, choose, and substitute. Raises NoBuildError.

    dependencies: what the list's packages need.
    keep: installed distributions that may stay, if they satisfy the request and run here.
    neighbours: other installed projects, which the result must not disturb.
    given: for an install, all the distributions that are there on purpose.
    from_pypi: whether to choose among PyPI's own builds alone.
    advises: whether a refusal names what would run instead, which takes most of its time.
    """
    document = Binder(worker, settings).bound(document)
    if document.exclusion:
        raise not_for_this_worker(document.exclusion)
    lines = document.flattened()
    active = active_lines(lines, worker)
    mends = mend(active, worker, given, document.amendments) if settings.mend else {}
    mended = list(filter(None, (mends[line].line if line in mends else line for line in active)))
    request, findings = request_from(mended, settings, dependencies, recorded=document.recorded)
    request = attrs.evolve(request, hash_locked=demands_hashes(document), is_declared=document.is_declared)
    findings += document.findings
    if document.recorded_python.is_moved_by(worker.python):
        findings.append(document.recorded_python.moved_to(worker.python))

    query, outages = _query(request, worker, settings, catalog)
    query = attrs.evolve(query, keep=keep, neighbours=frozenset(neighbours))
    try:
        choice = None
        if needs_torch(request):
            choice = with_recorded_hashes(query, choose(query, from_pypi=from_pypi, advises=advises))
        entries = substitute(rewrite_context(query, choice, catalog), lines, mends)
        remarks = [*(choice.findings if choice else ()), *mending_findings(mends.values())]
        remarks += [entry.finding for entry in entries if entry.finding]
        _refuse_obstacles(entries, worker)
        if document.is_declared:
            _refuse_drops(entries, remarks, worker)
    except NoBuildError as refusal:
        noted = _with_warnings(refusal, [*findings, *outages()])
        noted.asked = (document, dependencies)
        raise noted from None

    kept = (entry.line for entry in entries if entry.applies and entry.action is Action.KEPT)
    return Plan(
        worker=worker,
        entries=tuple(entries),
        choice=choice,
        request=request,
        document=document,
        cache_dir=settings.cache_dir,
    ).with_findings(*findings, *outages(), *remarks, *paths_elsewhere(filter(None, kept)))


def query_for(request: Request, worker: Worker, settings: Settings, catalog: Catalog) -> Query:
    """Make a query for a question that no list has asked, such as which releases run."""
    query, _ = _query(request, worker, settings, catalog)
    expect_pages(query)
    return query


def rewrite_context(query: Query, choice: Choice | None, catalog: Catalog) -> RewriteContext:
    is_private = Binder(query.worker, query.settings).holds_private_packages
    return RewriteContext(query, choice, authorized=catalog.authorized, holds_private_packages=is_private)


def _query(
    request: Request, worker: Worker, settings: Settings, catalog: Catalog
) -> tuple[Query, Callable[[], list[Finding]]]:
    """Make a query, and a function that tells which pages its finders have had trouble with so far."""
    index, publishers = IndexFinder(catalog, settings), PublisherFinder(catalog, settings)
    query = Query(
        request=request,
        worker=worker,
        settings=settings,
        finder=index,
        dependency_finder=catalog,
        extension_finder=publishers,
        inspector=LimitedInspector(catalog),
    )
    return query, lambda: [*publishers.findings(), *index.findings(is_pinned=request.torch.pin is not None)]


def _refuse_obstacles(entries: Sequence[Entry], worker: Worker) -> None:
    """Refuse where a lock file has nothing for this worker of a package that we do not choose."""
    lines = [entry.line for entry in entries if entry.line and not entry.candidate]
    if reasons := [f"{line.cited}: {line.obstacle}" for line in lines if line.obstacle]:
        raise uninstallable(worker, reasons, "lock the project for this kind of worker and Python too")


def _refuse_drops(entries: Sequence[Entry], findings: Sequence[Finding], worker: Worker) -> None:
    """Refuse where a package that the project declares would be left out."""
    obstacles = {finding.name: finding.obstacle for finding in findings if isinstance(finding, Dropped)}
    lines = [entry.original for entry in entries if entry.original and entry.applies]
    if dropped := [line for line in lines if line.installs and line.name in obstacles]:
        hint = "use another kind of worker, or move what the project can do without into an extra"
        raise uninstallable(worker, [f"{line.cited}: {obstacles[line.name]}" for line in dropped], hint)


def _with_warnings(refusal: NoBuildError, findings: Sequence[Finding]) -> NoBuildError:
    """Add the warnings to a refusal: an outage or an unreadable line may be the real reason."""
    notes = "".join(f"\n  note: {warning}" for warning in dict.fromkeys(messages(findings, Level.WARNING)))
    message = hide_credentials(refusal.message + notes)
    return NoBuildError(message, *refusal.hints, rejected=refusal.rejected, causes=refusal.causes)
