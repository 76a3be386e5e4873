"""From the lines that apply on a worker, and what their packages need, to one request."""

from __future__ import annotations

import collections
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
from agent_torch.record.freezes import backend_of_other_lines, backend_of_runtime_pins, label_of_line
from agent_torch.record.line_syntax import INVALID_MARKER, problem_in, version_hint
from agent_torch.record.locations import in_xla_bucket, is_elsewhere, on_index, on_lts_channel, source_options

MISNAMED_TORCH = "pytorch"

_REQUESTED = (*NEEDING_TORCH, *(name for row in PROJECTS for name in row.also_read))
_LTS_RELEASE = Version("1.8.2")


def active_lines(lines: Sequence[Line], worker: Worker) -> list[Line]:
    """Keep the lines that count on this worker. Raises InputError for a malformed one of the stack."""
    for line in lines:
        if project_of(line) in _REQUESTED and (problem := _problem_in(line, worker)):
            raise InputError(f"{line.location}: cannot read `{_shown(line)}`", problem)
    return [line for line in lines if applies(line.marker, worker) is not False]


def project_of(line: Line) -> str:
    """Name the project that a line means."""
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
    installing = [line for line in lines if line.installs]
    lists_torch = any(line.name == "torch" for line in installing)
    found: dict[str, list[Requirement]] = collections.defaultdict(list)
    for line in lines:
        if lists_torch and line.name == MISNAMED_TORCH:
            continue
        if (name := project_of(line)) in _REQUESTED:
            found[name].append(_requirement(line, settings, findings))
    for dependency in (*_undeclared_dependencies(installing, dependencies), *dependencies):
        if dependency.name in NEEDING_TORCH:
            found[dependency.name].append(_needed(dependency, found[dependency.name], findings))
    requirements = {name: _merged(parts) for name, parts in found.items()}

    torch = requirements.setdefault("torch", Requirement(name="torch", required=False))
    sources = [option.value for option in source_options(lines)]
    if torch.version == _LTS_RELEASE and any(map(on_lts_channel, sources)):
        requirements["torch"] = attrs.evolve(torch, own=True)
    takes_prereleases = any(line.values("--pre") for line in lines if line.is_options)
    labels = {line: label_of_line(line) for line in installing if not in_stack(line.name)}
    request = Request(
        requirements=requirements,
        projects=frozenset(filter(None, map(project_of, installing))),
        dependencies=dependencies,
        recorded=next(filter(None, _backends(requirements, lines, recorded)), None),
        nightly=takes_prereleases and any(on_index(url, settings) for url in sources if "/nightly" in url),
        lines=lines,
        prebuilt={line: label for line, label in labels.items() if label.torch},
    )
    return request, findings


def _backends(
    requirements: Mapping[str, Requirement], lines: Sequence[Line], of_format: Backend | None
) -> Iterator[Backend | None]:
    """Yield what each sign says of the back end that a list was recorded with, the surest first."""
    yield requirements["torch"].backend
    yield backend_of_runtime_pins(lines)
    yield of_format
    # Where torch itself is not listed, the first companion speaks for it.
    if not requirements["torch"].required:
        yield next((requirements[name].backend for name in FAMILY[1:] if name in requirements), None)
    yield backend_of_other_lines(lines)


def _undeclared_dependencies(
    lines: Sequence[Line], dependencies: Sequence[Dependency]
) -> Iterator[Dependency]:
    """Yield what the facts say that these packages bring, before any metadata is read."""
    listed = {line.name: line for line in lines}
    present = {*listed, *(dependency.name for dependency in dependencies)}
    by_version = {name: line for name, line in listed.items() if not line.url}
    for row in PROJECTS:
        if row.name in present:
            yield from (Dependency(name, owner=row.name) for name in row.brings)
        if (line := by_version.get(row.name)) and row.held_torches(line.dependency.versions):
            yield Dependency("torch", owner=_cited(line))


def _problem_in(line: Line, worker: Worker) -> str | None:
    # Only pip expands variables.
    if "${" in line.code:
        return None
    if applies(line.marker, worker) is None:
        return INVALID_MARKER
    if problem := problem_in(line):
        return problem
    return None if line.is_readable else version_hint(line)


def _requirement(line: Line, settings: Settings, findings: list[Finding]) -> Requirement:
    requirement = Requirement(name=project_of(line), asked=_cited(line), required=not line.constraint)
    if line.url:
        return _at_source(requirement, line, settings, findings)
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


def _needed(dependency: Dependency, earlier: Sequence[Requirement], findings: list[Finding]) -> Requirement:
    """Turn a dependency into a requirement. In a conflict the earlier ones win, as in legacy pip."""
    bare = Requirement(name=dependency.name)
    # The installer has had its say on a version that the list itself fixes.
    if any(part.own or part.pin for part in earlier if not part.owner):
        return bare
    if not overlap(dependency.versions, *(part.specifier for part in earlier)):
        limits = [part.asked for part in earlier if part.specifier]
        obstacle = enumerated(limits) if limits else "no version is both"
        findings.append(Code.CONFLICT.warning(f"{dependency}, but {obstacle}"))
        return bare
    requirement = attrs.evolve(bare, asked=str(dependency), owner=dependency.owner)
    return _within(requirement, parse_versions(str(dependency.versions)))


def _at_source(
    requirement: Requirement, line: Line, settings: Settings, findings: list[Finding]
) -> Requirement:
    """Read a line that names a URL or a path. It is the user's own, unless we could choose that file too."""
    if line.is_checkout:
        return attrs.evolve(requirement, own=True)
    address = without_user_info(line.url).replace("\\", "/").partition("#")[0].partition("?")[0]
    wheel = wheel_at(address)
    if wheel:
        requirement = attrs.evolve(requirement, pin=wheel.version, backend=wheel.backend)
        if on_index(line.url, settings):
            return requirement
        if in_xla_bucket(line.url, settings):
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
