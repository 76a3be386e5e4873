"""The whole job, top to bottom: read, look up, choose, substitute, write."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Mapping, Sequence

from packaging.version import Version

from agent_torch.choice.choose import choose
from agent_torch.choice.job import Job
from agent_torch.choice.tags import fits
from agent_torch.model.credentials import hide_credentials
from agent_torch.model.errors import CheckError, NoBuildError
from agent_torch.model.names import runtime_kind
from agent_torch.model.needs import Needs
from agent_torch.model.plan import Change, Choice, Pick, Plan
from agent_torch.model.settings import Settings
from agent_torch.model.wheel import Installed, Listing, wheel_at
from agent_torch.model.worker import Worker
from agent_torch.requirements.constraints import store_constraints
from agent_torch.requirements.edit import Context, Edit
from agent_torch.requirements.line import Line, without_hashes
from agent_torch.requirements.markers import applies
from agent_torch.requirements.origins import on_index
from agent_torch.requirements.paths import paths_elsewhere
from agent_torch.requirements.reader import read_document
from agent_torch.requirements.substitutions import substitute
from agent_torch.requirements.versions import pinned_version
from agent_torch.requirements.wants import active_lines, is_hash_locked, request_from
from agent_torch.requirements.writer import write
from agent_torch.sources import CatalogSources
from agent_torch.wheels.catalog import Catalog


def rewrite(
    text: str,
    worker: Worker,
    settings: Settings,
    *,
    origin: str = "requirements",
    base: Path | None = None,
    catalog: Catalog | None = None,
    keep: Mapping[str, Installed] | None = None,
    from_pypi: bool = False,
) -> Plan:
    """Rewrite requirements for a worker.

    origin: the file's name, for messages.
    base: the folder that includes start from; without one, they are not followed.
    catalog: shared between rewrites, it fetches each page once.
    keep: installed distributions that may stay, if they satisfy the lines and run here.
    from_pypi: choose among PyPI's own builds alone.
    """
    document = read_document(text, origin, base)
    hash_locked = is_hash_locked(document.all_lines())
    lines = active_lines(document.all_lines(), worker)
    request, warnings = request_from(lines, settings, base, hash_locked=hash_locked)
    warnings += document.warnings
    choice: Choice | None = None
    edits: dict[Line, Edit] = {}
    additions: list[Edit] = []
    notes: Sequence[str] = ()

    if request:
        catalog = catalog or Catalog(settings)
        sources = CatalogSources(catalog, request, worker, settings)
        job = Job(request=request, worker=worker, settings=settings, sources=sources, keep=keep or {})
        try:
            choice = choose(job, from_pypi=from_pypi)
            edits, additions = substitute(_context(job, choice, lines, base, catalog))
        except NoBuildError as refusal:
            raise _with_causes(refusal, [*warnings, *sources.warnings]) from None
        warnings += [*sources.warnings, *choice.warnings]
        warnings += filter(None, (edit.warning for edit in (*edits.values(), *additions)))
        untouched = [line for line in lines if line not in edits or edits[line].action == "kept"]
        notes = [*sources.notes, *choice.notes, *paths_elsewhere(untouched, base)]

    warnings = [hide_credentials(warning) for warning in dict.fromkeys(warnings)]
    if warnings and settings.strict:
        listed = "".join(f"\n  {warning}" for warning in warnings)
        raise CheckError(f"strict mode allows no warning:{listed}", "mend the cause, or run without strict")
    edits = {line: edit for line, edit in edits.items() if edit.action != "kept" and edit.code != line.code}
    return Plan(
        worker=worker,
        text=write(document, edits, additions, functools.partial(store_constraints, settings.cache_dir)),
        choice=choice,
        changes=(*(_change(edit, line) for line, edit in edits.items()), *map(_change, additions)),
        warnings=tuple(warnings),
        notes=tuple(notes),
        hash_locked=hash_locked,
    )


def _context(job: Job, choice: Choice, lines: Sequence[Line], base: Path | None, catalog: Catalog) -> Context:
    has_runtime_pins = any(runtime_kind(line.name) for line in lines if line.name)
    matters = job.request.hash_locked or has_runtime_pins
    return Context(
        lines=lines,
        request=job.request,
        choice=choice,
        worker=job.worker,
        settings=job.settings,
        base=base,
        needs=_needs(job, choice, lines, catalog) if matters else None,
        authorized=catalog.authorized,
        hashes=functools.partial(_hashes, job),
    )


def _needs(job: Job, choice: Choice, lines: Sequence[Line], catalog: Catalog) -> Needs | None:
    # Only freezes and locked files get here, so other runs need not load it.
    from agent_torch.choice.needs import Surroundings, needs_of

    backends = [choice.backend] if choice.backend else []
    nightly = bool(choice.torch.version and choice.torch.version.is_devrelease)

    def look_up(projects: Sequence[str]) -> Mapping[str, Listing]:
        # torch comes along: beside its page, a 403 means absent and not blocked.
        return catalog.lookup(["torch", *projects], backends=backends, nightly=nightly).listings

    around = Surroundings(
        # Only a locked file's lines can stand in for what the build needs.
        listed=_locked_versions(lines, job.worker) if job.request.hash_locked else {},
        applies=lambda marker, extra: bool(applies(marker, job.worker, extra)),
        on_index=lambda url: on_index(url, job.settings),
        look_up=look_up,
    )
    return needs_of(job, choice, around)


def _hashes(job: Job, pick: Pick) -> list[str]:
    from agent_torch.choice.needs import hashes_of

    return hashes_of(job, pick)


def _locked_versions(lines: Sequence[Line], worker: Worker) -> dict[str, Version | None]:
    """Without a wheel for another machine, or a vendor's version that no index has."""
    versions = {}
    for line in lines:
        if line.name and (line.hashes or "#sha256=" in (line.url or "")):
            version = pinned_version(line)
            wheel = wheel_at(line.url.partition("#")[0]) if line.url else None
            if fits(wheel, worker) if wheel else not (version and version.local):
                versions[line.name] = version
    return versions


def _with_causes(refusal: NoBuildError, warnings: Sequence[str]) -> NoBuildError:
    """An outage or an unreadable line may be the real reason."""
    message = refusal.message + "".join(f"\n  note: {warning}" for warning in warnings)
    return NoBuildError(hide_credentials(message), *refusal.hints, rejected=refusal.rejected)


def _change(edit: Edit, line: Line | None = None) -> Change:
    return Change(
        action=edit.action,
        name=line.name if line else edit.name,
        location=line.location if line else None,
        before=hide_credentials(line.requirement) if line else None,
        after=hide_credentials(without_hashes(edit.code)) or None,
        reason=edit.reason,
    )
