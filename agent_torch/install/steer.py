"""``resolve --steer``: lines that lead an installer which the user runs to this worker's builds.

No second pass follows there, so it is offered the real wheels. The files that the lines name lie in the
cache, and so their URLs carry no credentials.
"""

from __future__ import annotations

import contextlib
import html
from typing import Sequence

import attrs

from agent_torch.choice.search import best_of
from agent_torch.facts.releases import releases
from agent_torch.facts.stack import CHOSEN, FAMILY, XLA
from agent_torch.index.catalog import Catalog
from agent_torch.inputs.requirements_txt import STEERING_MARK
from agent_torch.install.settle import only_releases
from agent_torch.model.choice import Build, Pick, Request, Source, Unfit, Want
from agent_torch.model.findings import Code, Level
from agent_torch.model.line import Line, Option, requirement_line
from agent_torch.model.settings import Settings
from agent_torch.model.versions import public_version
from agent_torch.pipeline import query_for
from agent_torch.plan import Plan, storage_findings, store_in_cache
from agent_torch.projects import project_named
from agent_torch.projects.base import Query

# torchtext has no GPU code, and its old releases, which packages still pin, take any torch.
_STEERED = [name for name in FAMILY[1:] if not CHOSEN[name].device_free]


def steered(plan: Plan, settings: Settings, catalog: Catalog) -> Plan:
    """The plan with the lines that steer uv, or pip with its current resolver."""
    if not _can_pull_in_torch(plan):
        return plan
    wants = {name: Want(name=name) for name in ("torch", *_STEERED)}
    query = query_for(Request(wants=wants), plan.worker, settings, catalog)
    options: list[Option] = []
    if plan.build:
        named = {line.name for line in plan.lines}
        picks = [pick for pick in _companions(query, plan.build) if pick.name not in named]
        constraints = list(map(_constraint, picks))
    else:
        picks = _every_release(query)
        options, constraints = _page_lines(query, picks, settings)
    options += [Option("--find-links", pick.page) for pick in picks if pick.page]
    if text := "".join(f"{line.code}\n" for line in constraints):
        options.append(Option("-c", store_in_cache(settings.cache_dir, "steering", text, ".txt")))
    # A list that may need no torch does not fail for an outage, even under strict.
    outages = [each for each in query.finder.findings(is_pinned=False) if each not in plan.findings]
    notes = [attrs.evolve(outage, level=Level.NOTE) for outage in outages]
    notes += storage_findings(settings.cache_dir, "steering") if options else []
    if not (options or plan.choice or plan.worker.os == "macos"):
        notes.append(Code.LIMITED_SUPPORT.note("no torch build is known to run here, so none is steered to"))
    head = [Line(text=f"{option.text}  {STEERING_MARK}") for option in dict.fromkeys(options)]
    document = attrs.evolve(plan.document, lines=(*head, *plan.document.lines))
    return attrs.evolve(plan, document=document).with_findings(*notes)


def _can_pull_in_torch(plan: Plan) -> bool:
    # A locked file lists all that it installs, and uv takes no unpinned constraint beside hashes.
    if plan.request.hash_locked or (plan.choice and plan.choice.torch.source is Source.OWN):
        return False
    ours = {pick.name for pick in plan.picks} | {
        cap.name for cap in (plan.choice.caps if plan.choice else ())
    }
    return any(line.installs and line.name not in ours for line in plan.lines)


def _every_release(query: Query) -> list[Pick]:
    """The best build of each release that runs here, newest first, and what goes with it."""
    # PyPI's macOS wheels are the only builds there are.
    versions = [] if query.worker.os == "macos" else query.versions("torch")
    alone, with_vision = _asking_for(query), _asking_for(query, *_STEERED[:1])
    picks: dict[tuple[str, str | None], Pick] = {}
    for version in (version for version in versions if not version.is_prerelease):
        choice = best_of(with_vision, version, []) or best_of(alone, version, [])
        if choice and choice.build:
            for pick in (*choice.picks, *_companions(query, choice.build)):
                # Of two builds of one version, an installer would take the one that sorts last.
                picks.setdefault((pick.name, pick.version.public if pick.version else None), pick)
    return [pick for pick in picks.values() if pick.name not in XLA.names]


def _asking_for(query: Query, *companions: str) -> Query:
    wants = {name: query.request.wants[name] for name in ("torch", *companions)}
    return attrs.evolve(query, request=Request(wants=wants))


def _companions(query: Query, build: Build) -> list[Pick]:
    picks: list[Pick] = []
    query = attrs.evolve(query, nightly=build.version.is_devrelease)
    for name in _STEERED:
        # Nothing may need it.
        with contextlib.suppress(Unfit):
            picks += project_named(name).select(query, build).picks
    return picks


def _constraint(pick: Pick) -> Line:
    if pick.wheel:
        return requirement_line(pick.name, url=pick.wheel.hashed_url)
    return requirement_line(pick.name, f"=={pick.version}")


def _page_lines(query: Query, picks: Sequence[Pick], settings: Settings) -> tuple[list[Option], list[Line]]:
    allowed = {public_version(pick.version) for pick in picks if pick.name == "torch" and pick.version}
    if not allowed:
        return [], []
    links = []
    for wheel in filter(None, (pick.wheel for pick in picks)):
        # With it, a resolver that backtracks need not download the wheels that it rejects.
        metadata = ' data-core-metadata="true"' if wheel.has_metadata and "?" not in wheel.url else ""
        links.append(
            f'<a href="{html.escape(wheel.hashed_url)}"{metadata}>{html.escape(wheel.filename)}</a><br/>\n'
        )
    page = f"<!DOCTYPE html>\n<html>\n<body>\n{''.join(links)}</body>\n</html>\n"
    known = [*releases(), *(version for version in query.versions("torch") if not version.is_prerelease)]
    option = Option("--find-links", store_in_cache(settings.cache_dir, "steering", page, ".html"))
    return [option], [only_releases(allowed, known)]
