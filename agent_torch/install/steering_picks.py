"""The builds that an installer is steered to, for projects that only other packages ask for."""

from __future__ import annotations

from typing import Iterable

import attrs
from packaging.version import Version

from agent_torch.choice.builds import Build, flavour_of
from agent_torch.choice.companions import companion_for
from agent_torch.choice.job import Job
from agent_torch.choice.search import best_of
from agent_torch.choice.unfit import Unfit
from agent_torch.index.catalog import Catalog
from agent_torch.model.names import XLA_RUNTIME
from agent_torch.model.plan import Choice, Pick
from agent_torch.model.request import Request, Want
from agent_torch.model.settings import Settings
from agent_torch.model.worker import Worker
from agent_torch.sources import CatalogSources

# torchtext has no GPU code, and its old releases, which packages still pin, take any torch.
STEERED_COMPANIONS = ("torchvision", "torchaudio")


@attrs.frozen
class Offer:
    """outages: why the picks come from the table or an expired cache, if they do.
    releases: those of torch that were considered.
    """

    picks: tuple[Pick, ...]
    outages: tuple[str, ...]
    releases: tuple[Version, ...] = ()


def every_release(worker: Worker, settings: Settings, catalog: Catalog, chosen: Choice | None) -> Offer:
    """The best build of each torch release that runs here, newest first, and what goes with it.

    ``chosen`` stands for its own release, and none is newer.
    """
    # Where XLA is optional, it must not hold torch back. It is added once torch is in.
    settings = attrs.evolve(settings, xla="on" if settings.xla == "on" else "off")
    job, sources = _job(Want(name="torch"), STEERED_COMPANIONS, worker, settings, catalog)
    versions = [version for version in job.versions("torch") if not version.is_prerelease]
    outages = tuple(sources.warnings)
    with_vision, alone = _asking_for(job, "torchvision"), _asking_for(job)
    newest = Version(chosen.torch.version.public) if chosen and chosen.torch.version else None
    picks: dict[tuple[str, str | None], Pick] = {}
    for version in versions:
        if newest and version > newest:
            continue
        choice = chosen if version == newest else best_of(alone, version, [])
        if choice is None:
            continue
        companions = _beside(job, choice, version)
        if choice is not chosen and not any(pick.name == "torchvision" for pick in companions):
            choice = best_of(with_vision, version, []) or choice
            companions = _beside(job, choice, version)
        for pick in (*choice.picks, *companions):
            if pick.name not in XLA_RUNTIME:
                # Of two builds of one version, an installer would take the one that sorts last.
                picks.setdefault((pick.name, pick.version.public if pick.version else None), pick)
    return Offer(tuple(picks.values()), outages, tuple(versions))


def companions_of(
    choice: Choice, names: Iterable[str], worker: Worker, settings: Settings, catalog: Catalog
) -> Offer:
    """Those of the named companions that have a build for the chosen torch."""
    assert choice.torch.version
    version = Version(choice.torch.version.public)
    job, sources = _job(Want(name="torch", pin=version), names, worker, settings, catalog)
    return Offer(tuple(_beside(job, choice, version)), tuple(sources.warnings))


def _job(
    torch: Want, companions: Iterable[str], worker: Worker, settings: Settings, catalog: Catalog
) -> tuple[Job, CatalogSources]:
    request = Request(wants={"torch": torch, **{name: Want(name=name) for name in companions}})
    sources = CatalogSources(catalog, request, worker, settings)
    return Job(request=request, worker=worker, settings=settings, sources=sources), sources


def _asking_for(job: Job, *companions: str) -> Job:
    wants = {name: job.request.wants[name] for name in ("torch", *companions)}
    return attrs.evolve(job, request=attrs.evolve(job.request, wants=wants))


def _beside(job: Job, choice: Choice, version: Version) -> list[Pick]:
    torch = choice.torch
    flavour = flavour_of(torch.wheel) if torch.wheel else ""
    build = Build(version=version, backend=choice.backend, source=torch.source, flavour=flavour)
    job = attrs.evolve(job, nightly=version.is_devrelease)
    picks: list[Pick] = []
    for want in filter(None, map(job.request.listed, STEERED_COMPANIONS)):
        try:
            picks += companion_for(job, build, version, want).picks
        except Unfit:
            # Nothing may need it. If something does, the check after the install says what is wrong.
            continue
    return picks
