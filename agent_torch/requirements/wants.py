"""From the lines that apply on a worker to one request."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Sequence

import attrs
from packaging.version import Version

from agent_torch.model.backend import backend_named
from agent_torch.model.credentials import hide_credentials, without_user_info
from agent_torch.model.errors import InputError, NoBuildError
from agent_torch.model.names import COMPANIONS, FAMILY, FOLLOWERS, LIBTPU
from agent_torch.model.request import Request, Want
from agent_torch.model.settings import Settings
from agent_torch.model.wheel import Wheel, wheel_at
from agent_torch.model.worker import Worker
from agent_torch.requirements.line import Line
from agent_torch.requirements.markers import applies
from agent_torch.requirements.origins import in_xla_bucket, on_index
from agent_torch.requirements.paths import path_at
from agent_torch.requirements.recorded import backend_of_runtime_pins
from agent_torch.requirements.versions import parse_versions

MISNAMED_TORCH = "pytorch"

_NEEDING_TORCH = (*FAMILY, *FOLLOWERS, "torch-xla", "torch-tpu")
_OURS = (*_NEEDING_TORCH, *LIBTPU, MISNAMED_TORCH)
_VCS = re.compile(r"(git|hg|svn|bzr)\+", re.IGNORECASE)
_EXTRA = re.compile(r"[a-z0-9]([\w.-]*[a-z0-9])?")


def active_lines(lines: Sequence[Line], worker: Worker) -> list[Line]:
    """The requirements and options that count on this worker. A malformed one of ours is an InputError."""
    for line in lines:
        if line.name in _OURS and "${" not in line.code:
            _validate(line, worker)
    return [line for line in lines if line.code and applies(line.marker, worker) is not False]


def is_hash_locked(lines: Sequence[Line]) -> bool:
    return any(option.name in ("--hash", "--require-hashes") for line in lines for option in line.options)


def request_from(
    lines: Sequence[Line], settings: Settings, base: Path | None
) -> tuple[Request | None, list[str]]:
    """None if nothing needs torch; and warnings about lines that could not be taken as written."""
    warnings: list[str] = []
    projects = frozenset(line.name for line in lines if line.name and not line.constraint)
    wants: dict[str, Want] = {}
    for line in lines:
        name = "torch" if line.name == MISNAMED_TORCH and "torch" not in projects else line.name
        if name in _OURS and name != MISNAMED_TORCH:
            want = _want(line, name, settings, base, warnings)
            wants[name] = _merged(wants[name], want) if name in wants else want
    if not any(want.listed for name, want in wants.items() if name in _NEEDING_TORCH):
        return None, warnings

    torch = wants.setdefault("torch", Want(name="torch", listed=False))
    recorded = torch.backend or backend_of_runtime_pins(lines)
    if not torch.listed:
        recorded = recorded or next((wants[name].backend for name in COMPANIONS if name in wants), None)
    request = Request(
        wants=wants,
        projects=projects,
        recorded=recorded,
        nightly=_asks_for_nightlies(lines, settings),
        hash_locked=is_hash_locked(lines),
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
    for pin in versions.pins:
        want = _merged(want, attrs.evolve(want, pin=pin, backend=backend_named(pin.local or "")))
    return want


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
    path = path_at(url)
    if (
        path is None
        or "${" in url
        or any(os.path.exists(folder / path) for folder in (Path(), base or Path()))
    ):
        return attrs.evolve(want, own=True, wheel=wheel)
    instead = "its version" if wheel else "the other requirements, as it names no version"
    warnings.append(f"{want.asked} is a path on another machine; choosing {want.name} by {instead}")
    return want


def _in_bucket(want: Want, wheel: Wheel) -> Want:
    """A dated nightly is nowhere else. An undated one holds another version than its name says."""
    if not wheel.version.dev:
        return want
    return attrs.evolve(want, own=True, wheel=attrs.evolve(wheel, origin="bucket"))


def _merged(first: Want, second: Want) -> Want:
    asked = first.asked if first.asked == second.asked else f"{first.asked} and {second.asked}"
    listed = first.listed or second.listed
    if first.own or second.own:
        return attrs.evolve(first if first.own else second, listed=listed)
    pins = [want.pin for want in (first, second) if want.pin]
    within = first.range & second.range
    releases = {Version(pin.public) for pin in pins}
    if len(releases) > 1 or not all(within.contains(release, prereleases=True) for release in releases):
        raise NoBuildError(f"no {first.name} satisfies {asked}", "change or remove one of them")
    pin = max(pins, key=lambda each: each.local is not None, default=None)
    backend = first.backend or second.backend
    return attrs.evolve(first, asked=asked[:1000], pin=pin, range=within, backend=backend, listed=listed)


def _asks_for_nightlies(lines: Sequence[Line], settings: Settings) -> bool:
    sources = [
        url for line in lines for url in line.values("--index-url", "--extra-index-url", "--find-links")
    ]
    prereleases = any(option.name == "--pre" for line in lines for option in line.options)
    return prereleases and any(on_index(url, settings) and "/nightly" in url for url in sources)


def _shown(line: Line) -> str:
    text = re.sub(r"#sha256=\w+", "", hide_credentials(line.requirement))
    return text if len(text) <= 200 else f"{text[:100]}...{text[-97:]}"
