"""Wants that cannot be taken as they stand: another machine's own wheels, and versions that no index has."""

from __future__ import annotations

from typing import Iterator

import attrs
from packaging.version import Version

from agent_torch.compat.tags import require_fit
from agent_torch.facts.stack import COMPANIONS, PROJECTS, XLA
from agent_torch.model.choice import Requirement, Unfit
from agent_torch.model.findings import Code, Finding
from agent_torch.model.versions import CPU, backend_named, is_plain, public_version, release_of
from agent_torch.model.wheel import Origin, Wheel
from agent_torch.projects import project_named
from agent_torch.projects.base import Query


def normalize(query: Query) -> tuple[Query, list[Finding]]:
    """Make every want usable, with a warning for each that had to be read differently."""
    findings = []
    for requirement in _requirements(query):
        if requirement.own and requirement.wheel and (reason := _why_unusable(query, requirement.wheel)):
            query = query.wanting(attrs.evolve(requirement, own=False, wheel=None))
            findings.append(
                Code.LINE_MENDED.warning(f"{requirement.asked} is chosen again by its version: {reason}")
            )
        elif requirement.pin and _is_vendors(query, requirement, requirement.pin):
            query = query.wanting(attrs.evolve(requirement, own=True))
    if query.request.torch.own or _is_installed(query):
        return query, findings
    query = _on_its_channel(query)
    for requirement in _requirements(query):
        release = (
            _published(query, requirement, requirement.pin)
            if requirement.pin and not requirement.own
            else requirement
        )
        if release is not requirement:
            query = query.wanting(release)
            instead = f"release {release.pin}" if release.pin else "the release that goes with torch"
            findings.append(Code.VERSION_MOVED.warning(f"no index has {requirement.asked}; using {instead}"))
    return query.with_table(*_missing_from_pages(query)), findings


def _requirements(query: Query) -> list[Requirement]:
    """torch's want first: the others depend on what becomes of it."""
    requirements = query.request.requirements
    return [query.request.torch, *(requirements[row.name] for row in PROJECTS if row.name in requirements)]


def _why_unusable(query: Query, wheel: Wheel) -> str | None:
    """Why a wheel of the user's own cannot stay."""
    try:
        require_fit(wheel.tags, query.worker)
    except Unfit as unfit:
        return f"its tags do not fit ({unfit.reason})"
    named = backend_named(wheel.version.local or "")
    if named and named.kind not in ("cpu", query.kind):
        return f"it is built for {named}"
    # A nightly from the XLA bucket is kept only as one of a pair, for the kind of device that it is for.
    if wheel.origin is Origin.BUCKET:
        pair = [query.request.requirements.get(name) for name in ("torch", XLA.name)]
        if not all(each and each.own for each in pair):
            return "it links only against the nightly of the same build"
        if query.kind != (wheel.backend or CPU).kind:
            return "it is built for another kind of device"
    return None


def _is_vendors(query: Query, requirement: Requirement, pin: Version) -> bool:
    if requirement.name != "torch":
        return project_named(requirement.name).is_vendors(query, requirement)
    # Before torch had XPU builds, Intel's extension came with a torch of its own.
    has_extension = "intel-extension-for-pytorch" in query.request.projects
    return has_extension and query.kind == "xpu" and pin.local == "cxx11.abi"


def _is_installed(query: Query) -> bool:
    """Whether the very torch that was recorded is here, and is for this kind of worker."""
    present, pin = query.keep.get("torch"), query.request.torch.pin
    if present is None or pin not in (present.version, public_version(present.version)):
        return False
    return query.kind == "cpu" or present.backend is None or present.backend.kind == query.kind


def _on_its_channel(query: Query) -> Query:
    """Take the whole family to the nightly channel, for a pinned nightly that is still listed."""
    version = query.request.torch.version
    if not (version and version.is_devrelease) or query.finder.local("torch").wheels(version):
        return query
    nightly = attrs.evolve(query, nightly=True)
    return nightly if nightly.wheels("torch", version) else query


def _published(query: Query, requirement: Requirement, pin: Version) -> Requirement:
    if requirement.name != "torch":
        return project_named(requirement.name).published(query, requirement, pin)
    # A plain release counts as published, so that a mistyped one is refused rather than replaced.
    if is_plain(pin) or query.with_table("torch").has_build("torch", pin):
        return requirement
    return attrs.evolve(requirement, pin=release_of(pin), inexact=True)


def _missing_from_pages(query: Query) -> Iterator[str]:
    """The projects whose pin the page lacks. Where that is torch, it lacks the companions too."""
    for requirement in _requirements(query):
        if requirement.own or requirement.pin is None:
            continue
        if requirement.name != "torch":
            yield from project_named(requirement.name).table_pages(query, requirement.pin)
        elif not query.has_build("torch", requirement.pin):
            yield from ("torch", *COMPANIONS)
