"""The whole job, top to bottom: read, look up, choose, substitute, write."""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path
from typing import Mapping, Sequence

from agent_torch.choice.choose import choose
from agent_torch.choice.job import Job
from agent_torch.model.credentials import hide_credentials
from agent_torch.model.errors import CheckError, InputError, NoBuildError
from agent_torch.model.plan import Change, Choice, Plan
from agent_torch.model.settings import Settings
from agent_torch.model.text import write_atomically
from agent_torch.model.wheel import Installed
from agent_torch.model.worker import Worker
from agent_torch.requirements.edit import Context, Edit
from agent_torch.requirements.line import Line
from agent_torch.requirements.reader import read_document
from agent_torch.requirements.substitutions import substitute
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
    lines = active_lines(document.all_lines(), worker)
    request, warnings = request_from(lines, settings, base)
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
        except NoBuildError as refusal:
            raise _with_causes(refusal, [*warnings, *sources.warnings]) from None
        context = Context(
            lines=lines,
            request=request,
            choice=choice,
            worker=worker,
            settings=settings,
            authorized=catalog.authorized,
        )
        edits, additions = substitute(context)
        warnings += [
            *sources.warnings,
            *choice.warnings,
            *filter(None, (edit.warning for edit in edits.values())),
        ]
        notes = [*sources.notes, *choice.notes]

    warnings = [hide_credentials(warning) for warning in dict.fromkeys(warnings)]
    if warnings and settings.strict:
        listed = "".join(f"\n  {warning}" for warning in warnings)
        raise CheckError(f"strict mode allows no warning:{listed}", "mend the cause, or run without strict")
    edits = {line: edit for line, edit in edits.items() if edit.action != "kept" and edit.code != line.code}
    return Plan(
        worker=worker,
        text=write(document, edits, additions, functools.partial(_store_constraints, settings)),
        choice=choice,
        changes=(*(_change(edit, line) for line, edit in edits.items()), *map(_change, additions)),
        warnings=tuple(warnings),
        notes=tuple(notes),
        hash_locked=is_hash_locked(lines),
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
        after=hide_credentials(edit.code) or None,
        reason=edit.reason,
    )


def _store_constraints(settings: Settings, text: str) -> str:
    data = text.encode(errors="replace")
    path = (
        Path(settings.cache_dir).expanduser().absolute()
        / "constraints"
        / f"{hashlib.sha256(data).hexdigest()[:32]}.txt"
    )
    if hide_credentials(text) != text and "${" not in text:
        raise InputError(
            "a constraints file must be rewritten, but it holds credentials, which we never store",
            "move them to netrc, or write them as ${VARIABLES}",
        )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, data)
    except OSError as error:
        raise InputError(
            f"cannot store the rewritten constraints in {path.parent}: {error.strerror}",
            "set cache_dir to a folder that can be written",
        ) from None
    return path.as_uri()
