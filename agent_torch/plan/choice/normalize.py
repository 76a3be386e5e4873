"""Requirements that cannot be taken as they stand: another machine's wheels, and unpublished versions."""

from __future__ import annotations

from typing import Iterator

import attrs
from packaging.version import Version

from agent_torch.compat.tags import require_fit
from agent_torch.facts.stack import COMPANIONS, PROJECTS, XLA
from agent_torch.model.choice import Requirement, Unfit
from agent_torch.model.findings import Code, Finding
from agent_torch.model.versions import CPU, backend_named, is_plain, public_version, release_of
from agent_torch.model.wheel import Origin
from agent_torch.projects import project_named
from agent_torch.projects.query import Query


def normalize(query: Query) -> tuple[Query, list[Finding]]:
    """Make every requirement usable, with a warning for each that had to be read differently."""
    findings = []
    for requirement in _requirements(query):
        if reason := _why_unusable(query, requirement):
            query = query.with_requirements(attrs.evolve(requirement, own=False, wheel=None))
            message = f"{requirement.asked} is chosen again by its version: {reason}"
            findings.append(Code.LINE_MENDED.warning(message))
        elif _pins_a_vendors_build(query, requirement):
            query = query.with_requirements(attrs.evolve(requirement, own=True))
    if query.request.torch.own or _is_installed(query):
        return query, findings

    query = _on_its_channel(query)
    for requirement, pin in _published_pins(query):
        release = _published(query, requirement, pin)
        if release is not requirement:
            query = query.with_requirements(release)
            instead = f"release {release.pin}" if release.pin else "the release that goes with torch"
            findings.append(Code.VERSION_MOVED.warning(f"no index has {requirement.asked}; using {instead}"))
    return query.with_table(*_missing_from_pages(query)), findings


def _requirements(query: Query) -> list[Requirement]:
    """List torch's requirement first: the others depend on what becomes of it."""
    requirements = query.request.requirements
    return [query.request.torch, *(requirements[row.name] for row in PROJECTS if row.name in requirements)]


def _published_pins(query: Query) -> list[tuple[Requirement, Version]]:
    """List the pins that an index must meet."""
    requirements = (requirement for requirement in _requirements(query) if not requirement.own)
    return [(requirement, requirement.pin) for requirement in requirements if requirement.pin]


def _why_unusable(query: Query, requirement: Requirement) -> str | None:
    """Say why the wheel of the user's own that a line names cannot stay."""
    wheel = requirement.wheel if requirement.own else None
    if wheel is None:
        return None
    try:
        require_fit(wheel.tags, query.worker)
    except Unfit as unfit:
        return f"its tags do not fit ({unfit.reason})"
    named = backend_named(wheel.version.local or "")
    if named and named.kind not in ("cpu", query.kind):
        return f"it is built for {named}"
    # A nightly from the XLA bucket is kept only as one of a pair, for the kind of device that it is for.
    if wheel.origin is Origin.BUCKET:
        own = {name for name, listed in query.request.requirements.items() if listed.own}
        if not own >= {"torch", XLA.name}:
            return "it links only against the nightly of the same build"
        if query.kind != (wheel.backend or CPU).kind:
            return "it is built for another kind of device"
    return None


def _pins_a_vendors_build(query: Query, requirement: Requirement) -> bool:
    """Whether the pin means a build on a vendor's own index, as a listed package of that vendor's shows."""
    if requirement.pin is None:
        return False
    listed = query.request.projects
    if requirement.name != "torch":
        return not listed.isdisjoint(project_named(requirement.name).facts.vendor_packages)
    torches = (torch for row in PROJECTS for torch in row.vendor_torches if torch["beside"] in listed)
    return any((torch["kind"], torch["suffix"]) == (query.kind, requirement.suffix) for torch in torches)


def _is_installed(query: Query) -> bool:
    """Whether the very torch that was recorded is here, and is for this kind of worker."""
    present = query.keep.get("torch")
    if present is None:
        return False
    if query.request.torch.pin not in (present.version, public_version(present.version)):
        return False
    return present.backend is None or query.kind in ("cpu", present.backend.kind)


def _on_its_channel(query: Query) -> Query:
    """Take the whole family to the nightly channel, for a pinned nightly that is still listed."""
    version = query.request.torch.version
    if version is None or not version.is_devrelease:
        return query
    if query.finder.local("torch").wheels(version):
        return query
    nightly = attrs.evolve(query, nightly=True)
    return nightly if nightly.wheels("torch", version) else query


def _published(query: Query, requirement: Requirement, pin: Version) -> Requirement:
    """Return the requirement itself, or one for the nearest release if no index has the pinned version."""
    if requirement.name != "torch":
        return project_named(requirement.name).published(query, requirement, pin)
    # A plain release counts as published, so that a mistyped one is refused rather than replaced.
    if is_plain(pin) or query.with_table("torch").has_build("torch", pin):
        return requirement
    return attrs.evolve(requirement, pin=release_of(pin), inexact=True)


def _missing_from_pages(query: Query) -> Iterator[str]:
    """Name the projects whose pin the page lacks. Where that is torch, it lacks the companions too."""
    for requirement, pin in _published_pins(query):
        if requirement.name != "torch":
            yield from project_named(requirement.name).table_pages(query, pin)
        elif not query.has_build("torch", pin):
            yield from ("torch", *COMPANIONS)
