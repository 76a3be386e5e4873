"""From the lines that apply on a worker to one request."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Sequence

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.inputs.line import SOURCE_OPTIONS, Line
from agent_torch.inputs.locations import is_elsewhere
from agent_torch.inputs.origins import in_xla_bucket, on_index, on_lts_channel
from agent_torch.inputs.recorded import backend_of_runtime_pins
from agent_torch.model.backend import backend_named
from agent_torch.model.credentials import hide_credentials, without_user_info
from agent_torch.model.errors import InputError, NoBuildError
from agent_torch.model.markers import applies
from agent_torch.model.names import COMPANIONS, LIBTPU, NEEDING_TORCH
from agent_torch.model.request import Request, Want
from agent_torch.model.settings import Settings
from agent_torch.model.versions import parse_versions
from agent_torch.model.wheel import Wheel, wheel_at
from agent_torch.model.worker import Worker

MISNAMED_TORCH = "pytorch"

_OURS = (*NEEDING_TORCH, *LIBTPU, MISNAMED_TORCH)
_LTS_RELEASE = Version("1.8.2")
_VCS = re.compile(r"(git|hg|svn|bzr)\+", re.IGNORECASE)
_EXTRA = re.compile(r"[a-z0-9]([\w.-]*[a-z0-9])?")


def active_lines(lines: Sequence[Line], worker: Worker) -> list[Line]:
    """The requirements and options that count on this worker. A malformed one of ours is an InputError."""
    for line in lines:
        if line.name in _OURS and "${" not in line.code:
            _validate(line, worker)
    return [line for line in lines if line.code and applies(line.marker, worker) is not False]


def is_hash_locked(lines: Sequence[Line]) -> bool:
    """pip heeds a hash even on a line whose marker is false, but none that stands without a requirement."""
    return any(line.values("--require-hashes" if line.is_options else "--hash") for line in lines)


def request_from(
    lines: Sequence[Line], settings: Settings, base: Path | None, *, hash_locked: bool
) -> tuple[Request | None, list[str]]:
    """None if nothing needs torch; and warnings about lines that could not be taken as written."""
    warnings: list[str] = []
    projects = frozenset(line.name for line in lines if line.name and not line.constraint)
    found: dict[str, list[Want]] = {}
    for line in lines:
        name = "torch" if line.name == MISNAMED_TORCH and "torch" not in projects else line.name
        if name in _OURS and name != MISNAMED_TORCH:
            found.setdefault(name, []).append(_want(line, name, settings, base, warnings))
    wants = {name: _merged(each) for name, each in found.items()}
    if not any(want.listed for name, want in wants.items() if name in NEEDING_TORCH):
        return None, warnings

    torch = wants.setdefault("torch", Want(name="torch", listed=False))
    if torch.version == _LTS_RELEASE and any(map(on_lts_channel, _source_options(lines))):
        wants["torch"] = attrs.evolve(torch, own=True)
    recorded = torch.backend or backend_of_runtime_pins(lines)
    if not torch.listed:
        recorded = recorded or next((wants[name].backend for name in COMPANIONS if name in wants), None)
    request = Request(
        wants=wants,
        projects=projects,
        recorded=recorded,
        nightly=_asks_for_nightlies(lines, settings),
        hash_locked=hash_locked,
    )
    return request, warnings


def _validate(line: Line, worker: Worker) -> None:
    problem = None
    if applies(line.marker, worker) is None:
        problem = 'its marker is not valid; one looks like `; sys_platform == "linux"`'
    elif not all(_EXTRA.fullmatch(extra) for extra in line.extras):
        problem = "extras are names, separated by commas"
    elif line.url == "":
        problem = "a URL must follow the @"
    elif line.url is None:
        try:
            parse_versions(line.versions)
        except ValueError:
            several = re.search(r"\s[A-Za-z]", f" {line.versions}")
            example = f"`{line.name}==2.5.1` or `{line.name}>=2.1,<3`"
            problem = (
                "put each package on a line of its own" if several else f"write a version like {example}"
            )
    if problem:
        raise InputError(f"{line.location}: cannot read `{_shown(line)}`", problem)


def _want(line: Line, name: str, settings: Settings, base: Path | None, warnings: list[str]) -> Want:
    want = Want(name=name, asked=f"{_shown(line)} ({line.location})", listed=not line.constraint)
    if line.url is not None:
        return _at_source(want, line, line.url, settings, base, warnings)
    if "${" in line.code:
        try:
            parse_versions(line.versions)
        except ValueError:
            warnings.append(f"{want.asked} stays as it is: only pip expands its variable")
            return attrs.evolve(want, own=True)
    versions = parse_versions(line.versions)
    want = attrs.evolve(want, range=versions.range, backend=backend_named(versions.suffix))
    pinned = (attrs.evolve(want, pin=pin, backend=backend_named(pin.local or "")) for pin in versions.pins)
    return _merged([want, *pinned])


def _at_source(
    want: Want, line: Line, url: str, settings: Settings, base: Path | None, warnings: list[str]
) -> Want:
    if _VCS.match(url) or line.values("--editable"):
        return attrs.evolve(want, own=True)
    address = without_user_info(url).replace("\\", "/").partition("#")[0].partition("?")[0]
    wheel = wheel_at(address)
    if wheel is None and address.lower().endswith(".whl") and "${" not in address:
        raise NoBuildError(
            f"{want.asked} cannot be installed: pip and uv refuse a wheel whose name has no valid version",
            f"pin a release or a dated nightly, such as {want.name}==2.8.0 or {want.name}==2.8.0.dev20250408",
        )
    if wheel:
        want = attrs.evolve(want, pin=wheel.version, backend=wheel.backend)
        if on_index(url, settings):
            return want
        if in_xla_bucket(url, settings):
            return _in_bucket(want, wheel)
    if not is_elsewhere(url, base):
        return attrs.evolve(want, own=True, wheel=wheel)
    instead = "its version" if wheel else "the other requirements, as it names no version"
    warnings.append(f"{want.asked} is a path on another machine; choosing {want.name} by {instead}")
    return want


def _in_bucket(want: Want, wheel: Wheel) -> Want:
    """A dated nightly is nowhere else. An undated one holds another version than its name says."""
    # We list neither the bucket that held torch_xla until 2.0 nor the folder of its last XRT build.
    if want.name == "torch-xla" and ("/tpu-pytorch/" in wheel.url or wheel.version.local == "xrt"):
        return attrs.evolve(want, own=True, wheel=wheel)
    if not wheel.version.dev:
        return want
    return attrs.evolve(want, own=True, wheel=attrs.evolve(wheel, origin="bucket"))


def _merged(wants: Sequence[Want]) -> Want:
    """All that several lines say of one project. A source of the user's own overrules the rest."""
    listed = any(want.listed for want in wants)
    if own := next((want for want in wants if want.own), None):
        return attrs.evolve(own, listed=listed)
    asked = " and ".join(dict.fromkeys(want.asked for want in wants))[:1000]
    pins = [want.pin for want in wants if want.pin]
    within = SpecifierSet(",".join({str(want.range) for want in wants}))
    releases = {Version(pin.public) for pin in pins}
    if len(releases) > 1 or not all(within.contains(release, prereleases=True) for release in releases):
        raise NoBuildError(f"no {wants[0].name} satisfies {asked}", "change or remove one of them")
    pin = max(pins, key=lambda each: each.local is not None, default=None)
    backend = next((want.backend for want in wants if want.backend), None)
    return attrs.evolve(wants[0], asked=asked, pin=pin, range=within, backend=backend, listed=listed)


def _asks_for_nightlies(lines: Sequence[Line], settings: Settings) -> bool:
    prereleases = any(line.values("--pre") for line in lines if line.is_options)
    return prereleases and any(
        on_index(url, settings) and "/nightly" in url for url in _source_options(lines)
    )


def _source_options(lines: Sequence[Line]) -> list[str]:
    return [url for line in lines if line.is_options for url in line.values(*SOURCE_OPTIONS)]


def _shown(line: Line) -> str:
    text = re.sub(r"#sha256=\w+", "", hide_credentials(line.requirement))
    return text if len(text) <= 200 else f"{text[:100]}...{text[-97:]}"
