"""The joint choice, top to bottom: each strategy for a request, in the order in which they are tried."""

from __future__ import annotations

from typing import Callable, Sequence

import attrs
from packaging.version import Version

from agent_torch.compat.hardware import may_run
from agent_torch.facts.releases import Release, releases
from agent_torch.facts.stack import COMPANIONS
from agent_torch.model.choice import Cause, Choice, Rejection, Requirement
from agent_torch.model.findings import Code, Finding
from agent_torch.model.versions import CPU, Backend, backend_named, distance, public_version, release_of
from agent_torch.model.worker import Worker
from agent_torch.plan.choice.normalize import normalize
from agent_torch.plan.choice.refusal import (
    gaps,
    nearest_choices,
    of_release,
    pins,
    reasons_for,
    refusal,
    ways_out,
)
from agent_torch.plan.choice.search import installed_torch, on_pypi, own_torch, search
from agent_torch.projects import involved
from agent_torch.projects.query import Query


def choose(query: Query, *, from_pypi: bool = False, advises: bool = True) -> Choice:
    """Choose torch and what goes with it. Raises NoBuildError.

    from_pypi: whether to leave the index out.
    advises: whether a refusal names what would run instead.
    """
    expect_pages(query)
    query, findings = normalize(query)
    if query.request.torch.own:
        return own_torch(query).with_findings(*findings)

    rejected: list[Rejection] = []
    strategies = (installed_torch, _any_on_pypi) if from_pypi else _STRATEGIES
    choice = next(filter(None, (strategy(query, rejected) for strategy in strategies)), None)
    rejected = _latest(rejected)
    if choice is None:
        if not from_pypi:
            rejected = _latest([*rejected, *gaps(query, rejected)])
        choice = _nearest_or_refusal(query, rejected, from_pypi=from_pypi, advises=advises)

    # A build that lost in one strategy may win in a later one.
    losers = tuple(rejection for rejection in rejected if rejection.build != choice.build)
    choice = attrs.evolve(choice, rejected=losers, has_moved=_has_moved(query.request.torch, choice))
    return choice.with_findings(*findings, *_date_findings(query, choice))


def _asked_nightly(query: Query, rejected: list[Rejection]) -> Choice | None:
    """Take the newest nightly, as pip would for a file with ``--pre`` and the nightly index."""
    if not query.request.nightly or query.request.torch.pin:
        return None
    return search(attrs.evolve(query, nightly=True), rejected)


def _from_the_table(query: Query, rejected: list[Rejection]) -> Choice | None:
    """Try table rows that the page lacks. A whole page alone decides a range, so this needs a pin."""
    widened = _with_table_for_pins(query)
    return search(widened, rejected) if widened.from_table != query.from_table else None


def _newer_than_the_index(query: Query, rejected: list[Rejection]) -> Choice | None:
    """Take PyPI's build of a pinned release of which no source knows better."""
    version = query.request.torch.version
    return _unlisted_on_pypi(query, version, rejected) if version else None


def _companion_newer_than_the_index(query: Query, rejected: list[Rejection]) -> Choice | None:
    """Take the whole family from PyPI, whose companion needs the libraries of PyPI's torch."""
    if query.nightly:
        return None
    for companion in query.family_beside_torch:
        if companion.own or companion.version is None:
            continue
        if query.is_ahead_of_the_pages(companion.name, companion.version):
            choice = _any_on_pypi(query, [])
            lack = _lack(query, companion.name, companion.version)
            return _explained_as_pypis(query, choice, lack) if choice else None
    return None


def _recorded_cpu_build(query: Query, rejected: list[Rejection]) -> Choice | None:
    """Keep to the CPU on a GPU worker, for an experiment that was recorded so."""
    if query.request.recorded != CPU or not query.must_use_the_gpu:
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
    if query.forced or any(rejection.cause is Cause.UNKNOWN for rejection in rejected):
        return search(_with_table_for_pins(query), [], lenient=True)
    return None


def _allowed_nightly(query: Query, rejected: list[Rejection]) -> Choice | None:
    """Take a nightly, for the agent's ``torch_nightly`` or a range that names a pre-release."""
    torch = query.request.torch
    if torch.pin:
        return None
    if not (query.settings.nightly or torch.range.prereleases):
        return None
    choice = search(attrs.evolve(query, nightly=True), rejected)
    message = f"no release satisfies {torch.asked} here; using a nightly"
    return choice.with_findings(Code.VERSION_MOVED.warning(message)) if choice else None


def _range_beyond_the_index(query: Query, rejected: list[Rejection]) -> Choice | None:
    """Take PyPI's build of the newest release in a range that the lister has nothing whole of."""
    torch, complete_through = query.request.torch, query.finder.complete_through
    if torch.pin:
        return None
    for version in filter(torch.allows, query.versions("torch")):
        if version <= complete_through or query.is_on_a_page("torch", version):
            return None
    recent = [version for version in _allowed_releases(query) if version > complete_through]
    choices = filter(None, (_unlisted_on_pypi(query, version, rejected) for version in recent))
    return min(choices, key=lambda choice: choice.penalty, default=None)


def _yanked_pin(query: Query, rejected: list[Rejection]) -> Choice | None:
    """Take a withdrawn wheel for an exact pin that nothing else meets, as PEP 592 allows."""
    yanked = query.finder.yanked()
    if not yanked or query.request.torch.pin is None:
        return None
    choice = search(attrs.evolve(query, takes_yanked=True), rejected)
    if choice is None:
        return None
    taken = [candidate for candidate in choice.candidates if candidate.wheel in yanked]
    messages = (f"the index has withdrawn (yanked) {candidate}" for candidate in taken)
    return choice.with_findings(*map(Code.INDEX_FALLBACK.warning, messages))


# Each adds the builds that it rules out to the list.
_STRATEGIES: tuple[Callable[[Query, list[Rejection]], Choice | None], ...] = (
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
    """Take the first of PyPI's own builds that runs."""
    pinned = query.request.torch.version
    for version in [pinned] if pinned else _allowed_releases(query):
        if choice := on_pypi(query, version, rejected):
            return choice
    return None


def _allowed_releases(query: Query) -> list[Version]:
    """List the releases that the facts know and the lines allow, the preferred first."""
    return query.by_preference(sorted(filter(query.request.torch.allows, releases()), reverse=True))


def _unlisted_on_pypi(query: Query, version: Version, rejected: list[Rejection]) -> Choice | None:
    """Take PyPI's build of a release that no page lists, and that the table does not have whole."""
    # PyPI has no pre-releases of torch.
    if version.is_prerelease:
        return None
    if query.is_on_a_page("torch", version):
        return None
    if version <= query.finder.complete_through and query.finder.listing("torch").wheels(version):
        return None
    is_known = release_of(version) in releases()
    if not is_known and not _may_be_a_new_release(query, version):
        return None
    choice = on_pypi(query, version, rejected)
    if choice is None:
        return None
    if not is_known:
        doubt = f"torch {version} is unknown; assuming that it exists, and is like {max(releases())}"
        choice = choice.with_findings(Code.ASSUMED_SUPPORT.warning(doubt))
    builds = (rejection for rejection in of_release(version, rejected) if rejection.build)
    lacks = [build.reason for build in builds if build.cause in (Cause.MISSING, Cause.COMPANION)]
    return _explained_as_pypis(query, choice, lacks[0] if lacks else _lack(query, "torch", version))


def _may_be_a_new_release(query: Query, version: Version) -> bool:
    """Whether the user wrote this version, and it is newer than all that we know of."""
    return not query.request.torch.inexact and version >= max([*releases(), *query.versions("torch")[:1]])


def _lack(query: Query, name: str, version: Version) -> str:
    return f"{query.lister} has no {name} {version} for this worker"


def _explained_as_pypis(query: Query, choice: Choice, lack: str) -> Choice:
    """Say why PyPI serves. The version is the recorded one, so only a needless download is a warning."""
    message = f"{lack}; using PyPI's own build"
    if query.kind == "cpu" and choice.backend != CPU:
        message += f", {choice.backend}, which brings gigabytes of CUDA libraries"
        return choice.with_findings(Code.INDEX_FALLBACK.warning(message))
    return choice.with_findings(Code.INDEX_FALLBACK.note(message))


def _with_table_for_pins(query: Query) -> Query:
    """Let the table's rows count too, if torch or a companion is pinned."""
    indexed = ("torch", *COMPANIONS)
    requirements = (query.request.torch, *query.beside_torch)
    is_pinned = any(requirement.pin for requirement in requirements if requirement.name in indexed)
    return query.with_table(*indexed) if is_pinned else query


def _on_the_cpu(query: Query) -> Choice | None:
    return search(attrs.evolve(_with_table_for_pins(query), forced=CPU), [])


def _latest(rejected: Sequence[Rejection]) -> list[Rejection]:
    """Keep one rejection for each build: a later strategy knows more about it than an earlier one."""
    return list({(rejection.version, rejection.build): rejection for rejection in rejected}.values())


def _nearest_or_refusal(
    query: Query, rejected: Sequence[Rejection], *, from_pypi: bool, advises: bool
) -> Choice:
    """Move to the nearest release that runs, if the settings allow that. Raises NoBuildError otherwise."""
    if not advises and not query.settings.nearest:
        raise refusal(query, rejected)
    nearest = [] if from_pypi else nearest_choices(query, rejected)
    if nearest and query.settings.nearest:
        return _explained_as_nearest(query, nearest[0])
    runs_on_cpu = query.kind != "cpu" and bool(_on_the_cpu(query))
    raise refusal(query, rejected, ways_out(query, rejected, nearest), runs_on_cpu=runs_on_cpu)


def _explained_as_nearest(query: Query, choice: Choice) -> Choice:
    requirements = query.request.requirements
    chosen = {candidate.name: candidate.version for candidate in choice.candidates if candidate.version}
    listed = (requirements[name] for name in chosen if name in requirements)
    moved = (old.asked for old in listed if not old.allows(public_version(chosen[old.name])))
    asked = ", ".join(filter(None, moved)) or "the requirements"
    message = f"{asked} cannot run here; using the nearest that can: {pins(query, choice)}"
    return choice.with_findings(Code.VERSION_MOVED.warning(message))


def _has_moved(torch: Requirement, choice: Choice) -> bool:
    if choice.build is None:
        return False
    return torch.inexact or not torch.allows(choice.build.version)


def _date_findings(query: Query, choice: Choice) -> list[Finding]:
    """Warn of an open torch that is later than the record's day, unless the list asks for a later one."""
    torch, build = query.request.torch, choice.published_build
    if build is None or choice.is_nightly:
        return []
    if any(requirement.pin for requirement in (torch, *query.family_beside_torch)):
        return []
    if not query.is_later(build.version):
        return []
    if all(map(query.is_later, filter(torch.allows, releases()))):
        return []
    message = f"no torch of {query.settings.day} suits this list on this worker; using {build.version}"
    return [Code.DATE_MOVED.warning(message)]


def expect_pages(query: Query) -> None:
    """Tell the finder which pages the choice will probably read, so that one round fetches them all."""
    projects = [name for project in involved(query) for name in project.pages(query)]
    query.finder.expect(["torch", *projects], likely_backends(query))


def likely_backends(query: Query) -> list[Backend]:
    """List the folders to try on a mirror that has no root pages, the likeliest first."""
    if query.forced:
        return [query.forced]
    if query.kind == "cpu":
        return [CPU]
    if query.kind == "xpu":
        found = {Backend("xpu")}
    else:
        # If none of the allowed releases can run, the refusal needs the folders of those that can.
        torch = query.request.torch
        found = _runnable(query, torch) or _runnable(query, torch.relaxed())
    backends = sorted(found, reverse=True)
    return [*backends, CPU] if query.request.recorded == CPU else backends


def _runnable(query: Query, torch: Requirement) -> set[Backend]:
    names = {name for release in _likely_releases(torch, query.worker) for name in release.backends}
    backends = filter(None, [*map(backend_named, names), query.request.recorded])
    return {backend for backend in backends if may_run(backend, query.worker)}


def _likely_releases(torch: Requirement, worker: Worker) -> list[Release]:
    known = releases()
    if torch.version:
        # Its neighbours too, since the facts do not know every build.
        pin = release_of(torch.version)
        return sorted(known.values(), key=lambda release: distance(release.version, pin))[:3]
    python = "cp{}{}".format(*worker.python_release)
    allowed = [release for release in known.values() if torch.allows(release.version)]
    for_this_python = [release for release in allowed if {python, f"{python}m"} & set(release.abis)]
    return for_this_python or [known[max(known)]]
