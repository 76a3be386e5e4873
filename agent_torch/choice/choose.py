"""The joint choice, top to bottom: each strategy for a request, in the order in which they are tried."""

from __future__ import annotations

from typing import Callable, Sequence

import attrs
from packaging.version import Version

from agent_torch.choice.gaps import gaps
from agent_torch.choice.moves import moves_for
from agent_torch.choice.normalize import normalize
from agent_torch.choice.refusal import nearest_choices, pins, reasons_for, refusal
from agent_torch.choice.search import installed_torch, on_pypi, own_torch, search
from agent_torch.compat.hardware import may_run
from agent_torch.facts.releases import Release, releases
from agent_torch.facts.stack import COMPANIONS, FAMILY
from agent_torch.model.choice import Cause, Choice, Rejection, Requirement
from agent_torch.model.findings import Code, Finding
from agent_torch.model.versions import CPU, Backend, backend_named, distance, public_version, release_of
from agent_torch.model.worker import Worker
from agent_torch.projects import involved
from agent_torch.projects.base import Query

# A strategy adds the builds that it rules out to the list.
Strategy = Callable[[Query, "list[Rejection]"], "Choice | None"]


def choose(query: Query, *, from_pypi: bool = False, advises: bool = True) -> Choice:
    """Choose torch and what goes with it. Raises NoBuildError. ``from_pypi`` leaves the index out."""
    query.finder.expect(likely_projects(query), likely_backends(query))
    query, findings = normalize(query)
    if query.request.torch.own:
        return own_torch(query).with_findings(*findings)
    rejected: list[Rejection] = []
    strategies = (installed_torch, _any_on_pypi) if from_pypi else _STRATEGIES
    choice = next(filter(None, (strategy(query, rejected) for strategy in strategies)), None)
    rejected = _latest(rejected)
    if choice is None:
        rejected = rejected if from_pypi else _latest([*rejected, *gaps(query, rejected)])
        if not (advises or query.settings.nearest):
            raise refusal(query, rejected, [], [], runs_on_cpu=False)
        choice = _nearest_or_refusal(query, rejected, [] if from_pypi else nearest_choices(query, rejected))
    if _has_moved(query, choice) and not query.request.hash_locked:
        choice = attrs.evolve(choice, moves=moves_for(query, choice))
    choice = choice.with_findings(*_date_findings(query, choice))
    # A build that lost in one strategy may win in a later one.
    losers = tuple(each for each in rejected if each.build != choice.build)
    return attrs.evolve(choice.with_findings(*findings), rejected=losers)


def _has_moved(query: Query, choice: Choice) -> bool:
    requirement = query.request.torch
    return choice.build is not None and (requirement.inexact or not requirement.allows(choice.build.version))


def _date_findings(query: Query, choice: Choice) -> list[Finding]:
    """Warn of an open torch that is later than the record's day, unless the list asks for a later one."""
    requirement, build = query.request.torch, choice.build
    if requirement.pin or build is None or not build.source.is_published or choice.is_nightly:
        return []
    if not query.is_later(build.version):
        return []
    of_the_day = [torch for torch in releases() if requirement.allows(torch) and not query.is_later(torch)]
    pinned = [other for other in query.beside_torch if other.pin and other.name in FAMILY]
    if pinned or not of_the_day:
        return []
    message = f"no torch of {query.settings.day} suits this list on this worker; using {build.version}"
    return [Code.DATE_MOVED.warning(message)]


def _asked_nightly(query: Query, rejected: list[Rejection]) -> Choice | None:
    """Take the newest nightly, as pip would for a file with ``--pre`` and the nightly index."""
    if not query.request.nightly or query.request.torch.pin:
        return None
    return search(attrs.evolve(query, nightly=True), rejected)


def _from_the_table(query: Query, rejected: list[Rejection]) -> Choice | None:
    """Try table rows that the page lacks. A whole page alone decides a range, so this needs a pin."""
    widened = _widened(query)
    return search(widened, rejected) if widened.from_table != query.from_table else None


def _yanked_pin(query: Query, rejected: list[Rejection]) -> Choice | None:
    """Take a withdrawn wheel for an exact pin that nothing else meets, as PEP 592 allows."""
    yanked = query.finder.yanked()
    if not (query.request.torch.pin and yanked):
        return None
    choice = search(attrs.evolve(query, takes_yanked=True), rejected)
    if choice is None:
        return None
    taken = [candidate for candidate in choice.candidates if candidate.wheel in yanked]
    warnings = [
        Code.INDEX_FALLBACK.warning(f"the index has withdrawn (yanked) {candidate}") for candidate in taken
    ]
    return choice.with_findings(*warnings)


def _newer_than_the_index(query: Query, rejected: list[Rejection]) -> Choice | None:
    """Take PyPI's build of a pinned release of which no source knows better."""
    version = query.request.torch.version
    return _unlisted_on_pypi(query, version, rejected) if version else None


def _range_beyond_the_index(query: Query, rejected: list[Rejection]) -> Choice | None:
    """Do the same for the newest release of a range that the source has nothing whole of."""
    requirement, complete_through = query.request.torch, query.finder.complete_through
    listed = list(filter(requirement.allows, query.versions("torch")))
    if requirement.pin or any(
        each <= complete_through or query.is_on_a_page("torch", each) for each in listed
    ):
        return None
    recent = [torch for torch in releases() if requirement.allows(torch) and torch > complete_through]
    recent = query.by_preference(sorted(recent, reverse=True))
    choices = filter(None, (_unlisted_on_pypi(query, version, rejected) for version in recent))
    return min(choices, key=lambda choice: choice.penalty, default=None)


def _unlisted_on_pypi(query: Query, version: Version, rejected: list[Rejection]) -> Choice | None:
    if version.is_prerelease or query.is_on_a_page("torch", version):
        return None
    if version <= query.finder.complete_through and query.finder.listing("torch").wheels(version):
        return None
    is_unheard_of = release_of(version) not in releases()
    if is_unheard_of and (
        query.request.torch.inexact or version < max([*releases(), *query.versions("torch")[:1]])
    ):
        return None
    choice = on_pypi(query, version, rejected)
    if choice and is_unheard_of:
        doubt = f"torch {version} is unknown; assuming that it exists, and is like {max(releases())}"
        choice = choice.with_findings(Code.ASSUMED_SUPPORT.warning(doubt))
    incomplete = (each for each in rejected if each.build and each.cause in (Cause.MISSING, Cause.COMPANION))
    lacks = [each.reason for each in incomplete if each.version == version]
    return choice and _explained_as_pypis(
        query, choice, lacks[0] if lacks else _lack(query, "torch", version)
    )


def _companion_newer_than_the_index(query: Query, rejected: list[Rejection]) -> Choice | None:
    """Take the whole family from PyPI, whose companion needs the libraries of PyPI's torch."""
    for requirement in query.beside_torch:
        if requirement.name not in FAMILY or requirement.version is None or requirement.own or query.nightly:
            continue
        if query.is_ahead_of_the_pages(requirement.name, requirement.version):
            choice = _any_on_pypi(query, [])
            return choice and _explained_as_pypis(
                query, choice, _lack(query, requirement.name, requirement.version)
            )
    return None


def _recorded_cpu_build(query: Query, rejected: list[Rejection]) -> Choice | None:
    if query.request.recorded != CPU or query.kind == "cpu" or query.forced:
        return None
    if query.settings.nearest and nearest_choices(query, _latest(rejected)):
        return None
    choice = _on_the_cpu(query)
    if choice is None:
        return None
    reasons = "; ".join(reasons_for(query, _latest(rejected)))
    message = f"keeping the recorded cpu build, as no GPU build runs here: {reasons}"
    return choice.with_findings(Code.IDLE_ACCELERATOR.warning(message))


def _doubtful(query: Query, rejected: list[Rejection]) -> Choice | None:
    """Admit builds that may not run: assumed facts cause no refusal, and a forced back end is obeyed."""
    if not query.forced and not any(each.cause is Cause.UNKNOWN for each in rejected):
        return None
    return search(_widened(query), [], lenient=True)


def _allowed_nightly(query: Query, rejected: list[Rejection]) -> Choice | None:
    """Take a nightly, for the agent's ``torch_nightly`` or a range that names a pre-release."""
    requirement = query.request.torch
    if requirement.pin or not (query.settings.nightly or requirement.range.prereleases):
        return None
    choice = search(attrs.evolve(query, nightly=True), rejected)
    message = f"no release satisfies {requirement.asked} here; using a nightly"
    return choice and choice.with_findings(Code.VERSION_MOVED.warning(message))


_STRATEGIES: tuple[Strategy, ...] = (
    installed_torch,
    _asked_nightly,
    search,
    _from_the_table,
    _newer_than_the_index,
    _companion_newer_than_the_index,
    _recorded_cpu_build,
    _doubtful,
    _allowed_nightly,
    _range_beyond_the_index,
    _yanked_pin,
)


def _any_on_pypi(query: Query, rejected: list[Rejection]) -> Choice | None:
    requirement = query.request.torch
    versions = (
        [requirement.version]
        if requirement.version
        else sorted(filter(requirement.allows, releases()), reverse=True)
    )
    choices = (on_pypi(query, version, rejected) for version in query.by_preference(versions))
    return next(filter(None, choices), None)


def _lack(query: Query, name: str, version: Version) -> str:
    return f"{query.source} has no {name} {version} for this worker"


def _explained_as_pypis(query: Query, choice: Choice, lack: str) -> Choice:
    """Say why PyPI serves. The version is the recorded one, so only a needless download is a warning."""
    message = f"{lack}; using PyPI's own build"
    if query.kind == "cpu" and choice.backend != CPU:
        message += f", {choice.backend}, which brings gigabytes of CUDA libraries"
        return choice.with_findings(Code.INDEX_FALLBACK.warning(message))
    return choice.with_findings(Code.INDEX_FALLBACK.note(message))


def _on_the_cpu(query: Query) -> Choice | None:
    return search(attrs.evolve(_widened(query), forced=CPU), [])


def _widened(query: Query) -> Query:
    indexed = ("torch", *COMPANIONS)
    is_pinned = any(
        requirement.pin
        for requirement in (query.request.torch, *query.beside_torch)
        if requirement.name in indexed
    )
    return query.with_table(*indexed) if is_pinned else query


def _nearest_or_refusal(query: Query, rejected: Sequence[Rejection], nearest: Sequence[Choice]) -> Choice:
    if not (nearest and query.settings.nearest):
        from agent_torch.choice.ways_out import ways_out

        runs_on_cpu = query.kind != "cpu" and bool(_on_the_cpu(query))
        raise refusal(query, rejected, nearest, ways_out(query, rejected, nearest), runs_on_cpu=runs_on_cpu)
    choice, moved = nearest[0], []
    for candidate in choice.candidates:
        requirement = query.request.requirements.get(candidate.name)
        if requirement and candidate.version and not requirement.allows(public_version(candidate.version)):
            moved.append(requirement.asked)
    asked = ", ".join(filter(None, moved)) or "the requirements"
    message = f"{asked} cannot run here; using the nearest that can: {pins(query, choice)}"
    return choice.with_findings(Code.VERSION_MOVED.warning(message))


def _latest(rejected: Sequence[Rejection]) -> list[Rejection]:
    """One rejection for each build: a later strategy knows more about it than an earlier one."""
    return list({(each.version, each.build): each for each in rejected}.values())


def likely_projects(query: Query) -> list[str]:
    return ["torch", *(name for project in involved(query) for name in project.pages(query))]


def likely_backends(query: Query) -> list[Backend]:
    """The folders to try on a mirror that has no root pages, the likeliest first."""
    if query.forced:
        return [query.forced]
    if query.kind in ("cpu", "xpu"):
        found = {Backend(query.kind)}
    else:
        # If none of the wanted releases can run, the refusal needs the folders of those that can.
        requirement = query.request.torch
        found = _runnable(query, requirement) or _runnable(query, requirement.relaxed())
    backends = sorted(found, reverse=True)
    return [*backends, CPU] if query.request.recorded == CPU and CPU not in found else backends


def _runnable(query: Query, requirement: Requirement) -> set[Backend]:
    names = {name for release in _likely_releases(requirement, query.worker) for name in release.backends}
    backends = filter(None, [*map(backend_named, names), query.request.recorded])
    return {backend for backend in backends if may_run(backend, query.worker)}


def _likely_releases(requirement: Requirement, worker: Worker) -> list[Release]:
    known = releases()
    if requirement.version:
        # Its neighbours too, since the facts do not know every build.
        pin = release_of(requirement.version)
        return sorted(known.values(), key=lambda release: distance(release.version, pin))[:3]
    python = "cp{}{}".format(*worker.python_release)
    allowed = [release for release in known.values() if requirement.allows(release.version)]
    return [each for each in allowed if {python, f"{python}m"} & set(each.abis)] or [known[max(known)]]
