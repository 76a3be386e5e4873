"""triton, whose flavours all install one package. PyPI has CUDA's, and the index has the others."""

from __future__ import annotations

from typing import Mapping, Sequence

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.compat.tags import best_or_none
from agent_torch.facts.releases import FIRST, releases
from agent_torch.facts.stack import TRITONS
from agent_torch.model.choice import Build, Candidate, Source
from agent_torch.model.entry import Entry, drop, keep
from agent_torch.model.findings import Code
from agent_torch.model.line import SOURCE_OPTIONS, Line
from agent_torch.model.requires import Dependency, declared
from agent_torch.model.versions import parse_versions, release_of, series
from agent_torch.model.wheel import Wheel
from agent_torch.projects.protocol import Part, Project
from agent_torch.projects.query import Query
from agent_torch.projects.rewriting import RewriteContext
from agent_torch.record.locations import is_elsewhere, on_index

# The project of that name on PyPI, which is CUDA's; and a port of it, which no torch depends on.
_ON_PYPI = "triton"
_FOR_WINDOWS = "triton-windows"


class Triton(Project):
    def pages(self, query: Query) -> Sequence[str]:
        name = _flavour(query.kind, query.request.torch.version or max(releases()), query.worker.os)
        return [name] if name else []

    def select(self, query: Query, build: Build) -> Part:
        if build.kind is None or build.wheel is None:
            return Part()
        name = _flavour(build.kind, build.version, query.worker.os)
        if name is None:
            return Part()
        if build.source is Source.OWN:
            return _beside_own(query, build.wheel)
        versions = _pinned_by(release_of(build.version), build.kind)
        if versions and not build.version.is_devrelease:
            return _from_the_index(query, build, Dependency(name, versions))
        requires = query.dependency_finder.requires(build.wheel)
        dependency = Dependency(name) if requires is None else _declared_in(requires)
        return _from_the_index(query, build, dependency) if dependency else Part()

    def known_releases(self) -> Mapping[Version, SpecifierSet]:
        pins = (_pin_in(_pinned_by(torch, "cuda")) for torch in releases())
        return {pin: SpecifierSet() for pin in pins if pin}

    def rewrite(self, context: RewriteContext, line: Line) -> Entry:
        if line.name == _FOR_WINDOWS:
            is_usable = context.worker.os == "windows"
            return keep(line) if is_usable else drop(line, f"it has no wheel for {context.worker.os}")
        if context.torch_source is Source.OWN:
            return keep(line)
        if context.torch_source is Source.INSTALLED:
            return drop(line, f"{context.torch} is installed already, with its triton")
        user = context.users.of(line.dependency.name)
        if needed := _needed_instead(context, line):
            return drop(line, f"{context.torch} needs {needed}", context.torch_wins(line, user))
        if line.values("--editable") or _is_handpicked(context, line):
            return keep(line)
        if reason := _why_unavailable(context, line):
            return drop(line, reason)
        # A pin that nothing else needs was frozen along with the recorded torch.
        came_with_torch = line.pin and not user
        if context.choice is None or not came_with_torch:
            return keep(line)
        if context.kind != "cuda":
            return drop(line, f"{context.torch} does not use it")
        if context.as_recorded and context.worker.arch == "x86_64":
            return keep(line)
        return drop(line, f"{context.torch} brings its own triton")


PROJECT = Triton


def _flavour(kind: str, torch: Version, os: str) -> str | None:
    """Name the triton that such a build takes from the index, if it takes one."""
    if not _has_triton(kind, torch, os):
        return None
    name = "triton" if series(torch) >= FIRST.short_triton_names else "pytorch-triton"
    if kind == "cuda":
        return name if torch.is_devrelease else None
    return f"{name}-{kind}"


def _has_triton(kind: str, torch: Version, os: str) -> bool:
    if (os, kind) == ("windows", "xpu"):
        return series(torch) >= FIRST.triton_on_windows
    if os != "linux" or kind == "cpu":
        return False
    return series(torch) >= FIRST.triton


def _pinned_by(torch: Version, kind: str) -> SpecifierSet:
    """The versions that a release of torch takes; empty where the facts do not tell."""
    release = releases().get(torch)
    return SpecifierSet(release.tritons.get(kind, "") if release else "")


def _declared_in(requires: Sequence[str]) -> Dependency | None:
    return next(filter(None, (declared(flavour, requires) for flavour in TRITONS)), None)


def _from_the_index(query: Query, build: Build, dependency: Dependency) -> Part:
    """Name the wheel if we can find it, and else the page on which the installer will."""
    name, versions = dependency.name, dependency.versions
    if versions and (wheel := _wheel(query, dependency)):
        return Part.of(wheel)
    page = query.finder.page_url(name, build.backend, query.nightly)
    return Part((Candidate(name=name, version=_pin_in(versions), source=Source.PAGE, page=page),))


def _wheel(query: Query, dependency: Dependency) -> Wheel | None:
    name = dependency.name
    for attempt in (query, query.with_table(name)):
        for version in filter(dependency.admits_release, attempt.versions(name)):
            wheels = [wheel for wheel in attempt.wheels(name, version) if dependency.admits(wheel.version)]
            best = best_or_none(wheels, query.worker)
            if best and attempt.exists(best):
                return best
    return None


def _pin_in(versions: SpecifierSet) -> Version | None:
    return next(iter(parse_versions(str(versions)).pins), None)


def _beside_own(query: Query, torch: Wheel) -> Part:
    """Warn where the installer has nowhere to find the triton of a wheel that is the user's own."""
    if query.settings.extra_index_url or any(map(_may_supply_triton, query.request.lines)):
        return Part()
    requires = query.dependency_finder.requires(torch)
    if requires is not None and _declared_in(requires) is None:
        return Part()
    message = (
        f"torch {torch.version} needs a triton of its own make, which PyPI lacks; list that wheel's URL too"
    )
    return Part().with_findings(Code.FOREIGN_BUILD.warning(message))


def _may_supply_triton(line: Line) -> bool:
    if line.values(*SOURCE_OPTIONS):
        return True
    return line.name in TRITONS and bool(line.url)


def _needed_instead(context: RewriteContext, line: Line) -> str | None:
    """Name the triton that the chosen torch needs, if the line is for another."""
    if flavour := context.candidate(*TRITONS):
        return str(flavour)
    if context.build is None or (context.kind, context.worker.os, line.name) != ("cuda", "linux", _ON_PYPI):
        return None
    needed = _pinned_by(context.build.version, "cuda")
    return f"triton{needed}" if line.conflicts_with(needed) else None


def _is_handpicked(context: RewriteContext, line: Line) -> bool:
    """Whether the line names a wheel from elsewhere than the index, and one that this worker can use."""
    if line.name != _ON_PYPI or not line.url:
        return False
    if not line.url.startswith("http") or on_index(line.url, context.query.settings):
        return False
    if "-py3-none-any" in line.url:
        return True
    python = "-cp{}{}-".format(*context.worker.python_release)
    return context.kind == "cuda" and python in line.url


def _why_unavailable(context: RewriteContext, line: Line) -> str | None:
    if is_elsewhere(line):
        return "it is a path on another machine"
    if line.url and not line.pin:
        return None
    suffix = line.pin.local if line.pin else None
    if line.name == _ON_PYPI and not suffix:
        return None if context.worker.os == "linux" else f"there is no such triton for {context.worker.os}"
    # Until torch is chosen, any flavour for this kind of worker may be the right one.
    kind = line.dependency.name.rpartition("triton")[2].lstrip("-") or "cuda"
    if context.choice is None and kind == context.kind:
        return None
    return f"{context.torch} does not use this triton"
