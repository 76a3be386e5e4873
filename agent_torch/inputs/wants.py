"""From the lines that apply on a worker, and what their packages need, to one request."""

from __future__ import annotations

import re
from typing import Iterator, Mapping, Sequence

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.facts.stack import FAMILY, NEEDING_TORCH, PROJECTS, XLA, in_stack
from agent_torch.inputs.freezes import backend_of_other_lines, backend_of_runtime_pins
from agent_torch.inputs.line_syntax import INVALID_MARKER, problem_in, version_hint
from agent_torch.inputs.locations import in_xla_bucket, is_elsewhere, on_index, on_lts_channel, source_options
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

MISNAMED_TORCH = "pytorch"

_WANTED = (*NEEDING_TORCH, *(name for row in PROJECTS for name in row.also_read))
_LTS_RELEASE = Version("1.8.2")


def active_lines(lines: Sequence[Line], worker: Worker) -> list[Line]:
    """The requirements and options that count on this worker. A malformed one of ours is an InputError."""
    for line in lines:
        if project_of(line) not in _WANTED or "${" in line.code:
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
    needs: Sequence[Dependency] = (),
    *,
    hash_locked: bool = False,
    recorded: Backend | None = None,
) -> tuple[Request, list[Finding]]:
    """Build the request, and warn of lines that could not be taken as written."""
    findings: list[Finding] = []
    lists_torch = any(line.name == "torch" for line in lines if line.installs)
    found: dict[str, list[Requirement]] = {}
    for line in lines:
        if lists_torch and line.name == MISNAMED_TORCH:
            continue
        if (name := project_of(line)) in _WANTED:
            found.setdefault(name, []).append(_want(line, name, settings, findings))
    for need in (*_undeclared_needs(lines, needs), *needs):
        if need.name in NEEDING_TORCH:
            findings += _add_need(found.setdefault(need.name, []), need)
    wants = {name: _merged(parts) for name, parts in found.items()}

    torch = wants.setdefault("torch", Requirement(name="torch", required=False))
    sources = [option.value for option in source_options(lines)]
    if torch.version == _LTS_RELEASE and any(map(on_lts_channel, sources)):
        wants["torch"] = attrs.evolve(torch, own=True)
    takes_prereleases = any(line.values("--pre") for line in lines if line.is_options)
    request = Request(
        wants=wants,
        projects=frozenset(name for line in lines if line.installs and (name := project_of(line))),
        needs=needs,
        recorded=_recorded_backend(wants, lines, recorded),
        nightly=takes_prereleases and any(on_index(url, settings) for url in sources if "/nightly" in url),
        hash_locked=hash_locked,
        lines=lines,
        prebuilt=_prebuilt(lines),
    )
    return request, findings


def _recorded_backend(
    wants: Mapping[str, Requirement], lines: Sequence[Line], stated: Backend | None
) -> Backend | None:
    """The back end that a list was recorded with, by its surest sign. Its format may have ``stated`` one."""
    torch = wants["torch"]
    if backend := torch.backend or backend_of_runtime_pins(lines) or stated:
        return backend
    companions = [wants[name] for name in FAMILY[1:] if name in wants and not torch.required]
    if companions and companions[0].backend:
        return companions[0].backend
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


def _undeclared_needs(lines: Sequence[Line], needs: Sequence[Dependency]) -> Iterator[Dependency]:
    """What the facts say that these packages bring, before any metadata is read."""
    listed = {line.name: line for line in lines if line.installs}
    needed = {need.name for need in needs}
    for row in PROJECTS:
        line = listed.get(row.name)
        if line or row.name in needed:
            yield from (Dependency(name, owner=row.name) for name in row.brings)
        if line is None or line.url:
            continue
        if row.held_torches(line.need.versions):
            yield Dependency("torch", owner=f"{_shown(line)} ({line.location})")


def _problem_in(line: Line, worker: Worker) -> str | None:
    if applies(line.marker, worker) is None:
        return INVALID_MARKER
    if problem := problem_in(line):
        return problem
    return None if line.url or line.allowed else version_hint(line)


def _want(line: Line, name: str, settings: Settings, findings: list[Finding]) -> Requirement:
    want = Requirement(name=name, asked=f"{_shown(line)} ({line.location})", required=not line.constraint)
    if line.url is not None:
        return _at_source(want, line, line.url, settings, findings)
    if allowed := line.allowed:
        return attrs.evolve(_within(want, allowed), own=bool(line.index), on_own_index=bool(line.index))
    message = f"{want.asked} stays as it is: only pip expands its variable"
    findings.append(Code.LINE_UNCHECKED.warning(message))
    return attrs.evolve(want, own=True)


def _within(want: Requirement, allowed: Versions) -> Requirement:
    want = attrs.evolve(want, range=allowed.range, backend=backend_named(allowed.suffix))
    pinned = (attrs.evolve(want, pin=pin, backend=backend_named(pin.local or "")) for pin in allowed.pins)
    return _merged([want, *pinned])


def _add_need(wants: list[Requirement], need: Dependency) -> list[Finding]:
    """Narrow the wants by what a package needs. In a conflict the earlier wins, as in legacy pip."""
    bare = Requirement(name=need.name)
    # The installer has had its say on a version that the list itself fixes.
    if any(map(_is_fixed_by_a_line, wants)):
        wants.append(bare)
        return []
    if not overlap(need.versions, *(want.specifier for want in wants)):
        earlier = enumerated([want.asked for want in wants if want.specifier] or ["no version is both"])
        wants.append(bare)
        return [Code.CONFLICT.warning(f"{need}, but {earlier}")]
    want = attrs.evolve(bare, asked=str(need), owner=need.owner)
    wants.append(_within(want, parse_versions(str(need.versions))))
    return []


def _is_fixed_by_a_line(want: Requirement) -> bool:
    return want.own or (want.pin is not None and not want.owner)


def _at_source(want: Requirement, line: Line, url: str, settings: Settings, findings: list[Finding]) -> Requirement:
    if line.is_checkout:
        return attrs.evolve(want, own=True)
    address = without_user_info(url).replace("\\", "/").partition("#")[0].partition("?")[0]
    wheel = wheel_at(address)
    if wheel:
        want = attrs.evolve(want, pin=wheel.version, backend=wheel.backend)
        if on_index(url, settings):
            return want
        if in_xla_bucket(url, settings):
            return _in_bucket(want, wheel)
    elif address.lower().endswith(".whl"):
        _refuse_misnamed_wheel(want, address)
    if not is_elsewhere(line):
        return attrs.evolve(want, own=True, wheel=wheel)
    instead = "its version" if wheel else "the other requirements, as it names no version"
    message = f"{want.asked} is a path on another machine; choosing {want.name} by {instead}"
    findings.append(Code.LINE_MENDED.warning(message))
    return want


def _refuse_misnamed_wheel(want: Requirement, address: str) -> None:
    if wheel_at(f"{address.rpartition('-')[0]}.whl"):
        raise NoBuildError(
            f"{want.asked} cannot be installed: it is a variant wheel (PEP 825), which pip does not take",
            f"pin its version, such as {want.name}==2.8.0, to get this worker's build",
        )
    if "${" not in address:
        raise NoBuildError(
            f"{want.asked} cannot be installed: pip and uv refuse a wheel whose name has no valid version",
            f"pin a release or a dated nightly, such as {want.name}==2.8.0 or {want.name}==2.8.0.dev20250408",
        )


def _in_bucket(want: Requirement, wheel: Wheel) -> Requirement:
    """The want for a file of an XLA bucket, which is the user's own where no listing of ours has it."""
    # We list neither the bucket that held torch_xla until 2.0 nor the folder of its last XRT build.
    is_unlisted = "/tpu-pytorch/" in wheel.url or wheel.version.local == "xrt"
    if want.name == XLA.name and is_unlisted:
        return attrs.evolve(want, own=True, wheel=wheel)
    # A dated nightly is nowhere else. An undated one holds another version than its name says.
    if not wheel.version.dev:
        return want
    return attrs.evolve(want, own=True, wheel=attrs.evolve(wheel, origin=Origin.BUCKET))


def _merged(wants: Sequence[Requirement]) -> Requirement:
    """Join what several lines say of one project. A source of the user's own overrules the rest."""
    required = any(want.required for want in wants)
    if own := next((want for want in wants if want.own), None):
        return attrs.evolve(own, required=required)
    asked = " and ".join(dict.fromkeys(want.asked for want in wants if want.asked))[:1000]
    pins = [want.pin for want in wants if want.pin]
    within = SpecifierSet(",".join({str(want.range) for want in wants}))
    pinned = set(map(public_version, pins))
    if len(pinned) > 1 or not all(within.contains(version, prereleases=True) for version in pinned):
        raise NoBuildError(f"no {wants[0].name} satisfies {asked}", "change or remove one of them")
    pin = max(pins, key=lambda version: version.local is not None, default=None)
    backend = next((want.backend for want in wants if want.backend), None)
    return attrs.evolve(wants[0], asked=asked, pin=pin, range=within, backend=backend, required=required)


def _shown(line: Line) -> str:
    text = re.sub(r"#sha256=\w+", "", hide_credentials(line.requirement))
    return text if len(text) <= 200 else f"{text[:100]}...{text[-97:]}"
