"""The joint choice, top to bottom: each way of satisfying a request, in the order in which they are tried."""

from __future__ import annotations

from typing import Callable

import attrs
from packaging.version import Version

from agent_torch.choice.facts import base, facts, releases
from agent_torch.choice.job import Job
from agent_torch.choice.nearest import nearest_choices
from agent_torch.choice.present import installed_torch, own_torch
from agent_torch.choice.refusal import pins, refusal
from agent_torch.choice.search import Loss, companions, on_pypi, search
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
    ways: tuple[Way, ...] = (installed_torch, _any_on_pypi) if from_pypi else _WAYS
    choice = next(filter(None, (way(job, losses) for way in ways)), None)
    # A later way knows more about a build than an earlier one.
    losses = list({(loss.version, loss.build): loss for loss in losses}.values())
    if choice is None:
        nearest = [] if from_pypi else nearest_choices(job, losses)
        if not (nearest and job.settings.nearest):
            raise refusal(job, losses, nearest, runs_on_cpu=job.kind != "cpu" and bool(_on_the_cpu(job)))
        choice = _with_warnings(nearest[0], _moved(job, nearest[0]))
    # A build that lost in one way may have won in a later one.
    won = f"torch {choice.torch.version and choice.torch.version.public} {choice.backend}"
    rejected = [loss.rejection for loss in losses if loss.rejection.build != won]
    return attrs.evolve(_with_warnings(choice, *warnings), rejected=tuple(rejected))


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
    if version is None or version.is_prerelease:
        return None
    wheels = job.sources.listing("torch", False).wheels(version)
    from_a_page = any(wheel.origin != "table" for wheel in wheels)
    if from_a_page or (wheels and version <= Version(facts("releases")["table_complete_through"])):
        return None
    unheard_of = base(version) not in releases()
    if unheard_of and (want.inexact or version < max([*releases(), *job.versions("torch")[:1]])):
        return None
    choice = on_pypi(job, version, losses)
    if choice is None:
        return None
    warning = f"the index has no torch {version} for this worker; using PyPI's own build"
    if unheard_of:
        warning += f", and assuming that it exists and is like that of {max(releases())}"
    elif job.kind == "cpu" and choice.backend != CPU:
        warning += f", {choice.backend}, which brings gigabytes of CUDA libraries"
    return _with_warnings(choice, warning)


def _companion_newer_than_the_index(job: Job, losses: list[Loss]) -> Choice | None:
    """PyPI's companion links only against PyPI's torch, so the whole family comes from there."""
    for want in companions(job):
        listed = job.sources.listing(want.name, False)
        if want.name in COMPANIONS and want.version and not want.own and not job.nightly:
            on_a_page = any(wheel.origin != "table" for wheel in listed.wheels(want.version))
            is_newest = not listed.versions or want.version >= listed.versions[0]
            if is_newest and not on_a_page and (choice := _any_on_pypi(job, [])):
                missing = f"the index has no {want.name} {want.version} for this worker"
                return _with_warnings(choice, f"{missing}; using PyPI's own builds of the family")
    return None


def _recorded_cpu_build(job: Job, losses: list[Loss]) -> Choice | None:
    if job.request.recorded != CPU or job.kind == "cpu" or job.settings.backend:
        return None
    choice = _on_the_cpu(job)
    reasons = [loss.reason for loss in losses if loss.cause != "accelerator"] or [
        f"it has no {job.kind} build"
    ]
    warning = f"no GPU build of {job.request.torch.asked or 'torch'} runs here ({reasons[-1]})"
    return choice and _with_warnings(choice, f"{warning}; keeping the recorded cpu build")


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


def _on_the_cpu(job: Job) -> Choice | None:
    settings = attrs.evolve(job.settings, backend=CPU)
    return search(attrs.evolve(_widened(job), settings=settings), [])


def _widened(job: Job) -> Job:
    pinned = any(want.pin for want in (job.request.torch, *companions(job)))
    return job.with_table(*FAMILY, *FOLLOWERS) if pinned else job


def _moved(job: Job, choice: Choice) -> str:
    moved = [
        want.asked
        for pick in choice.picks
        if pick.version and (want := job.request.wants.get(pick.name)) and want.asked
        if not want.allows(Version(pick.version.public))
    ]
    asked = ", ".join(moved) or "the requirements"
    return f"{asked} cannot run here; using the nearest that can: {pins(choice)}"


def _with_warnings(choice: Choice, *warnings: str) -> Choice:
    return attrs.evolve(choice, warnings=(*warnings, *choice.warnings))
