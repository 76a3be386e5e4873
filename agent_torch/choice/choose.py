"""The joint choice, top to bottom: each way of satisfying a request, in the order in which they are tried."""

from __future__ import annotations

from typing import Callable, Sequence

import attrs
from packaging.version import Version

from agent_torch.choice.facts import base, facts, releases
from agent_torch.choice.job import Job
from agent_torch.choice.nearest import nearest_choices
from agent_torch.choice.present import installed_torch, own_torch
from agent_torch.choice.refusal import pins, reasons_for, refusal
from agent_torch.choice.search import Loss, on_pypi, search
from agent_torch.choice.settle import settle
from agent_torch.model.backend import CPU
from agent_torch.model.names import COMPANIONS, FAMILY, FOLLOWERS
from agent_torch.model.plan import Choice

Way = Callable[[Job, "list[Loss]"], "Choice | None"]


def choose(job: Job, *, from_pypi: bool = False) -> Choice:
    """Raises NoBuildError. ``from_pypi`` leaves the index out."""
    job, warnings = settle(job)
    if job.request.torch.own:
        return _with_warnings(own_torch(job), *warnings)
    losses: list[Loss] = []
    ways = (installed_torch, _any_on_pypi) if from_pypi else _WAYS
    choice = next(filter(None, (way(job, losses) for way in ways)), None)
    losses = _latest(losses)
    choice = choice or _nearest_or_refusal(job, losses, [] if from_pypi else nearest_choices(job, losses))
    rejected = tuple(loss.rejection for loss in losses if not _won_after_all(loss, choice))
    return attrs.evolve(_with_warnings(choice, *warnings), rejected=rejected)


def _asked_nightly(job: Job, losses: list[Loss]) -> Choice | None:
    """The file has ``--pre`` and the nightly index, so pip would take the newest nightly."""
    if not job.request.nightly or job.request.torch.pin:
        return None
    return search(attrs.evolve(job, nightly=True), losses)


def _unlisted(job: Job, losses: list[Loss]) -> Choice | None:
    """Table rows that the page lacks. A whole page alone decides a range, so this needs a pin."""
    widened = _widened(job)
    return search(widened, losses) if widened.unlisted != job.unlisted else None


def _newer_than_the_index(job: Job, losses: list[Loss]) -> Choice | None:
    """A pinned release of which no source knows better than PyPI."""
    want = job.request.torch
    version = want.version
    if version is None or version.is_prerelease or job.is_on_a_page("torch", version):
        return None
    table_is_complete = version <= Version(facts("releases")["table_complete_through"])
    if table_is_complete and job.sources.listing("torch", False).wheels(version):
        return None
    unheard_of = base(version) not in releases()
    if unheard_of and (want.inexact or version < max([*releases(), *job.versions("torch")[:1]])):
        return None
    choice = on_pypi(job, version, losses)
    if choice and unheard_of:
        doubt = f"torch {version} is unknown; assuming that it exists, and is like {max(releases())}"
        choice = _with_warnings(choice, doubt)
    return choice and _explained_as_pypis(job, choice, f"torch {version}")


def _companion_newer_than_the_index(job: Job, losses: list[Loss]) -> Choice | None:
    """PyPI's companion needs the libraries of PyPI's torch, so the whole family comes from there."""
    for want in job.companions:
        if want.name not in COMPANIONS or want.version is None or want.own or job.nightly:
            continue
        if job.is_ahead_of_the_pages(want.name, want.version):
            choice = _any_on_pypi(job, [])
            return choice and _explained_as_pypis(job, choice, f"{want.name} {want.version}")
    return None


def _recorded_cpu_build(job: Job, losses: list[Loss]) -> Choice | None:
    if job.request.recorded != CPU or job.kind == "cpu" or job.settings.backend:
        return None
    choice = _on_the_cpu(job)
    if choice is None:
        return None
    reasons = "; ".join(reasons_for(job, _latest(losses)))
    return _with_warnings(choice, f"keeping the recorded cpu build, as no GPU build runs here: {reasons}")


def _doubtful(job: Job, losses: list[Loss]) -> Choice | None:
    """Assumed facts cause no refusal, and a forced back end is obeyed."""
    if not job.settings.backend and not any(loss.cause == "unknown" for loss in losses):
        return None
    return search(_widened(job), [], lenient=True)


def _allowed_nightly(job: Job, losses: list[Loss]) -> Choice | None:
    """The agent's ``torch_nightly``, or a range that names a pre-release."""
    want = job.request.torch
    if want.pin or not (job.settings.nightly or want.range.prereleases):
        return None
    choice = search(attrs.evolve(job, nightly=True), losses)
    return choice and _with_warnings(choice, f"no release satisfies {want.asked} here; using a nightly")


_WAYS: tuple[Way, ...] = (
    installed_torch,
    _asked_nightly,
    search,
    _unlisted,
    _newer_than_the_index,
    _companion_newer_than_the_index,
    _recorded_cpu_build,
    _doubtful,
    _allowed_nightly,
)


def _any_on_pypi(job: Job, losses: list[Loss]) -> Choice | None:
    want = job.request.torch
    versions = [want.version] if want.version else sorted(filter(want.allows, releases()), reverse=True)
    return next(filter(None, (on_pypi(job, version, losses) for version in versions)), None)


def _explained_as_pypis(job: Job, choice: Choice, missing: str) -> Choice:
    """The version is the recorded one, so only a needless download is worth a warning."""
    sentence = f"the index has no {missing} for this worker; using PyPI's own build"
    if job.kind == "cpu" and choice.backend != CPU:
        return _with_warnings(
            choice, f"{sentence}, {choice.backend}, which brings gigabytes of CUDA libraries"
        )
    return attrs.evolve(choice, notes=(sentence, *choice.notes))


def _on_the_cpu(job: Job) -> Choice | None:
    settings = attrs.evolve(job.settings, backend=CPU)
    return search(attrs.evolve(_widened(job), settings=settings), [])


def _widened(job: Job) -> Job:
    pinned = any(want.pin for want in (job.request.torch, *job.companions))
    return job.with_table(*FAMILY, *FOLLOWERS) if pinned else job


def _nearest_or_refusal(job: Job, losses: Sequence[Loss], nearest: Sequence[Choice]) -> Choice:
    if not (nearest and job.settings.nearest):
        raise refusal(job, losses, nearest, runs_on_cpu=job.kind != "cpu" and bool(_on_the_cpu(job)))
    choice = nearest[0]
    moved = [
        want.asked
        for pick in choice.picks
        if pick.version and (want := job.request.wants.get(pick.name)) and want.asked
        if not want.allows(Version(pick.version.public))
    ]
    asked = ", ".join(moved) or "the requirements"
    return _with_warnings(choice, f"{asked} cannot run here; using the nearest that can: {pins(choice)}")


def _latest(losses: Sequence[Loss]) -> list[Loss]:
    """One for each build: a later way knows more about it than an earlier one."""
    return list({(loss.version, loss.build): loss for loss in losses}.values())


def _won_after_all(loss: Loss, choice: Choice) -> bool:
    """A build that lost in one way may win in a later one."""
    version = choice.torch.version
    return version is not None and (loss.version, loss.build) == (
        Version(version.public),
        str(choice.backend),
    )


def _with_warnings(choice: Choice, *warnings: str) -> Choice:
    return attrs.evolve(choice, warnings=(*warnings, *choice.warnings))
