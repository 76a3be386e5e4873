"""The whole job, top to bottom: read, look up, choose, substitute, write."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Mapping, Sequence

from agent_torch.choice.choose import choose
from agent_torch.choice.job import Job
from agent_torch.context import context_for
from agent_torch.index.catalog import Catalog
from agent_torch.inputs.line import Line, without_hashes
from agent_torch.inputs.locations import paths_elsewhere
from agent_torch.inputs.reader import read_document
from agent_torch.inputs.wants import active_lines, is_hash_locked, request_from
from agent_torch.model.credentials import hide_credentials
from agent_torch.model.errors import CheckError, NoBuildError
from agent_torch.model.plan import Change, Choice, Plan
from agent_torch.model.settings import Settings
from agent_torch.model.wheel import Installed
from agent_torch.model.worker import Worker
from agent_torch.requirements.constraints import store_constraints
from agent_torch.requirements.edit import Edit
from agent_torch.requirements.substitutions import substitute
from agent_torch.requirements.writer import write
from agent_torch.sources import CatalogSources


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
            edits, additions = substitute(context_for(job, choice, lines, base, catalog))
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
