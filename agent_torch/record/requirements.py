"""From the lines that apply on a worker, and what their packages need, to one request."""

from __future__ import annotations

import re
from typing import Iterator, Mapping, Sequence

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.facts.stack import FAMILY, NEEDING_TORCH, PROJECTS, XLA, in_stack
from agent_torch.model.choice import Request, Requirement
from agent_torch.model.credentials import hide_credentials, without_user_info
from agent_torch.model.errors import InputError, NoBuildError
from agent_torch.model.findings import Code, Finding, enumerated
from agent_torch.model.labels import Label, label_in, label_of
from agent_torch.model.line import Line
from agent_torch.model.requires import Dependency, applies
from agent_torch.model.settings import Settings
from agent_torch.model.versions import (
    Backend,
    Versions,
    backend_named,
    overlap,
    parse_versions,
    public_version,
)
from agent_torch.model.wheel import Origin, Wheel, wheel_at
from agent_torch.model.worker import Worker
from agent_torch.record.freezes import backend_of_other_lines, backend_of_runtime_pins
from agent_torch.record.line_syntax import INVALID_MARKER, problem_in, version_hint
from agent_torch.record.locations import in_xla_bucket, is_elsewhere, on_index, on_lts_channel, source_options

MISNAMED_TORCH = "pytorch"

_REQUESTED = (*NEEDING_TORCH, *(name for row in PROJECTS for name in row.also_read))
_LTS_RELEASE = Version("1.8.2")


def active_lines(lines: Sequence[Line], worker: Worker) -> list[Line]:
    """The requirements and options that count on this worker. A malformed one of ours is an InputError."""
    for line in lines:
        if project_of(line) not in _REQUESTED or "${" in line.code:
            continue
        if problem := _problem_in(line, worker):
            raise InputError(f"{line.location}: cannot read `{_shown(line)}`", problem)
    return [line for line in lines if applies(line.marker, worker) is not False]


def project_of(line: Line) -> str | None:
    """The project that a line means."""
    return "torch" if line.name == MISNAMED_TORCH else line.name


def needs_torch(request: Request) -> bool:
    return any(map(request.required, NEEDING_TORCH))


def request_from(
    lines: Sequence[Line],
    settings: Settings,
    dependencies: Sequence[Dependency] = (),
    *,
    recorded: Backend | None = None,
) -> tuple[Request, list[Finding]]:
    """Build the request, and warn of lines that could not be taken as written."""
    findings: list[Finding] = []
    lists_torch = any(line.name == "torch" for line in lines if line.installs)
    found: dict[str, list[Requirement]] = {}
    for line in lines:
        if lists_torch and line.name == MISNAMED_TORCH:
            continue
        if (name := project_of(line)) in _REQUESTED:
            found.setdefault(name, []).append(_requirement(line, name, settings, findings))
    for dependency in (*_undeclared_dependencies(lines, dependencies), *dependencies):
        if dependency.name in NEEDING_TORCH:
            findings += _add_dependency(found.setdefault(dependency.name, []), dependency)
    requirements = {name: _merged(parts) for name, parts in found.items()}

    torch = requirements.setdefault("torch", Requirement(name="torch", required=False))
    sources = [option.value for option in source_options(lines)]
    if torch.version == _LTS_RELEASE and any(map(on_lts_channel, sources)):
        requirements["torch"] = attrs.evolve(torch, own=True)
    takes_prereleases = any(line.values("--pre") for line in lines if line.is_options)
    request = Request(
        requirements=requirements,
        projects=frozenset(name for line in lines if line.installs and (name := project_of(line))),
        dependencies=dependencies,
        recorded=_recorded_backend(requirements, lines, recorded),
        nightly=takes_prereleases and any(on_index(url, settings) for url in sources if "/nightly" in url),
        lines=lines,
        prebuilt=_prebuilt(lines),
    )
    return request, findings


def _recorded_backend(
    requirements: Mapping[str, Requirement], lines: Sequence[Line], stated: Backend | None
) -> Backend | None:
    """The back end that a list was recorded with, by its surest sign. Its format may have ``stated`` one."""
    torch = requirements["torch"]
    if backend := torch.backend or backend_of_runtime_pins(lines) or stated:
        return backend
    # Where torch itself is not listed, the first companion speaks for it.
    speakers = [] if torch.required else [requirements[name] for name in FAMILY[1:] if name in requirements]
    if speakers and speakers[0].backend:
        return speakers[0].backend
    return backend_of_other_lines(lines)


def _prebuilt(lines: Sequence[Line]) -> dict[Line, Label]:
    labels = {}
    for line in lines:
        if not line.installs or in_stack(line.name):
            continue
        if wheel := line.wheel:
            labels[line] = label_of(wheel)
        elif "+" in line.versions:
            labels[line] = label_in(line.versions.partition("+")[2])
    return {line: label for line, label in labels.items() if label.torch}


def _undeclared_dependencies(
    lines: Sequence[Line], dependencies: Sequence[Dependency]
) -> Iterator[Dependency]:
    """What the facts say that these packages bring, before any metadata is read."""
    listed = {line.name: line for line in lines if line.installs}
    needed = {dependency.name for dependency in dependencies}
    for row in PROJECTS:
        line = listed.get(row.name)
        if line or row.name in needed:
            yield from (Dependency(name, owner=row.name) for name in row.brings)
        if line is None or line.url:
            continue
        if row.held_torches(line.dependency.versions):
            yield Dependency("torch", owner=_cited(line))


def _problem_in(line: Line, worker: Worker) -> str | None:
    if applies(line.marker, worker) is None:
        return INVALID_MARKER
    if problem := problem_in(line):
        return problem
    return None if line.url or line.allowed else version_hint(line)


def _requirement(line: Line, name: str, settings: Settings, findings: list[Finding]) -> Requirement:
    requirement = Requirement(name=name, asked=_cited(line), required=not line.constraint)
    if line.url:
        return _at_source(requirement, line, line.url, settings, findings)
    if allowed := line.allowed:
        is_bound = bool(line.index)
        return attrs.evolve(_within(requirement, allowed), own=is_bound, on_own_index=is_bound)
    message = f"{requirement.asked} stays as it is: only pip expands its variable"
    findings.append(Code.LINE_UNCHECKED.warning(message))
    return attrs.evolve(requirement, own=True)


def _within(requirement: Requirement, allowed: Versions) -> Requirement:
    requirement = attrs.evolve(requirement, range=allowed.range, backend=backend_named(allowed.suffix))
    pinned = (
        attrs.evolve(requirement, pin=pin, backend=backend_named(pin.local or "")) for pin in allowed.pins
    )
    return _merged([requirement, *pinned])


def _add_dependency(requirements: list[Requirement], dependency: Dependency) -> list[Finding]:
    """Narrow the requirements by a dependency. In a conflict the earlier wins, as in legacy pip."""
    bare = Requirement(name=dependency.name)
    # The installer has had its say on a version that the list itself fixes.
    if any(map(_is_fixed_by_a_line, requirements)):
        requirements.append(bare)
        return []
    if not overlap(dependency.versions, *(requirement.specifier for requirement in requirements)):
        limits = [requirement.asked for requirement in requirements if requirement.specifier]
        earlier = enumerated(limits) if limits else "no version is both"
        requirements.append(bare)
        return [Code.CONFLICT.warning(f"{dependency}, but {earlier}")]
    requirement = attrs.evolve(bare, asked=str(dependency), owner=dependency.owner)
    requirements.append(_within(requirement, parse_versions(str(dependency.versions))))
    return []


def _is_fixed_by_a_line(requirement: Requirement) -> bool:
    if requirement.own:
        return True
    return requirement.pin is not None and not requirement.owner


def _at_source(
    requirement: Requirement, line: Line, url: str, settings: Settings, findings: list[Finding]
) -> Requirement:
    """Read a line that names a URL or a path. It is the user's own, unless we could choose that file too."""
    if line.is_checkout:
        return attrs.evolve(requirement, own=True)
    address = without_user_info(url).replace("\\", "/").partition("#")[0].partition("?")[0]
    wheel = wheel_at(address)
    if wheel:
        requirement = attrs.evolve(requirement, pin=wheel.version, backend=wheel.backend)
        if on_index(url, settings):
            return requirement
        if in_xla_bucket(url, settings):
            return _in_bucket(requirement, wheel)
    elif address.lower().endswith(".whl"):
        _refuse_misnamed_wheel(requirement, address)
    if not is_elsewhere(line):
        return attrs.evolve(requirement, own=True, wheel=wheel)
    instead = "its version" if wheel else "the other requirements, as it names no version"
    message = f"{requirement.asked} is a path on another machine; choosing {requirement.name} by {instead}"
    findings.append(Code.LINE_MENDED.warning(message))
    return requirement


def _refuse_misnamed_wheel(requirement: Requirement, address: str) -> None:
    name, refused = requirement.name, f"{requirement.asked} cannot be installed"
    if wheel_at(f"{address.rpartition('-')[0]}.whl"):
        raise NoBuildError(
            f"{refused}: it is a variant wheel (PEP 825), which pip does not take",
            f"pin its version, such as {name}==2.8.0, to get this worker's build",
        )
    if "${" not in address:
        raise NoBuildError(
            f"{refused}: pip and uv refuse a wheel whose name has no valid version",
            f"pin a release or a dated nightly, such as {name}==2.8.0 or {name}==2.8.0.dev20250408",
        )


def _in_bucket(requirement: Requirement, wheel: Wheel) -> Requirement:
    """Read a file of an XLA bucket, which is the user's own where no listing of ours has it."""
    # We list neither the bucket that held torch_xla until 2.0 nor the folder of its last XRT build.
    is_unlisted = "/tpu-pytorch/" in wheel.url or wheel.version.local == "xrt"
    if requirement.name == XLA.name and is_unlisted:
        return attrs.evolve(requirement, own=True, wheel=wheel)
    # A dated nightly is nowhere else. An undated one holds another version than its name says.
    if not wheel.version.dev:
        return requirement
    return attrs.evolve(requirement, own=True, wheel=attrs.evolve(wheel, origin=Origin.BUCKET))


def _merged(parts: Sequence[Requirement]) -> Requirement:
    """Join what several lines say of one project. A source of the user's own overrules the rest."""
    required = any(part.required for part in parts)
    if own := next((part for part in parts if part.own), None):
        return attrs.evolve(own, required=required)
    asked = " and ".join(dict.fromkeys(part.asked for part in parts if part.asked))[:1000]
    pins = [part.pin for part in parts if part.pin]
    within = SpecifierSet(",".join({str(part.range) for part in parts}))
    pinned = set(map(public_version, pins))
    if len(pinned) > 1 or not all(within.contains(version, prereleases=True) for version in pinned):
        raise NoBuildError(f"no {parts[0].name} satisfies {asked}", "change or remove one of them")
    pin = max(pins, key=lambda version: version.local is not None, default=None)
    backend = next((part.backend for part in parts if part.backend), None)
    return attrs.evolve(parts[0], asked=asked, pin=pin, range=within, backend=backend, required=required)


def _cited(line: Line) -> str:
    return f"{_shown(line)} ({line.location})"


def _shown(line: Line) -> str:
    text = re.sub(r"#sha256=\w+", "", hide_credentials(line.requirement))
    return text if len(text) <= 200 else f"{text[:100]}...{text[-97:]}"
