"""What the substitutions are given: the choice, and for a freeze or a lock what its torch depends on."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Mapping, Sequence

from packaging.version import Version

from agent_torch.choice.job import Job
from agent_torch.compat.tags import fits
from agent_torch.index.catalog import Catalog
from agent_torch.inputs.line import Line
from agent_torch.inputs.origins import on_index
from agent_torch.model.markers import applies
from agent_torch.model.names import runtime_kind
from agent_torch.model.needs import Needs
from agent_torch.model.plan import Choice, Pick
from agent_torch.model.versions import pinned_version
from agent_torch.model.wheel import Listing, wheel_at
from agent_torch.model.worker import Worker
from agent_torch.requirements.edit import Context


def context_for(
    job: Job, choice: Choice, lines: Sequence[Line], base: Path | None, catalog: Catalog
) -> Context:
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
