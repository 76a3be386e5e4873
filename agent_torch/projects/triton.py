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

# The package of that name on PyPI, which is CUDA's; and a port of it, which no torch depends on.
_ON_PYPI = "triton"
_FOR_WINDOWS = "triton-windows"
# The first series whose builds have a triton, by system and kind of back end.
_SINCE = {
    ("linux", "cuda"): FIRST.triton,
    ("linux", "rocm"): FIRST.triton,
    ("linux", "xpu"): FIRST.triton,
    ("windows", "xpu"): FIRST.triton_on_windows,
}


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
            return _beside_own(query, build.wheel, name)
        # A nightly has a triton of its own day, which the facts do not know.
        versions = _pinned_by(release_of(build.version), build.kind)
        if versions and not build.version.is_devrelease:
            return _from_the_index(query, build, Dependency(name, versions))
        dependency = _declared_by(query, build.wheel, name)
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
        user = context.users.of(line.name)
        if needed := _needed_instead(context, line):
            return drop(line, f"{context.torch} needs {needed}", context.torch_wins(line, user))
        if _is_handpicked(context, line):
            return keep(line)
        if reason := _why_unavailable(context, line):
            return drop(line, reason)
        if context.choice is None:
            return keep(line)
        # Only a pin that nothing else needs was frozen along with the recorded torch.
        if user or not line.pin:
            return keep(line)
        if context.kind != "cuda":
            return drop(line, f"{context.torch} does not use it")
        if context.as_recorded and context.worker.arch == "x86_64":
            return keep(line)
        return drop(line, f"{context.torch} brings its own triton")


PROJECT = Triton


def _flavour(kind: str, torch: Version, os: str) -> str | None:
    """Name the triton that such a build takes from the index, if it takes one."""
    if (os, kind) not in _SINCE or series(torch) < _SINCE[os, kind]:
        return None
    name = "triton" if series(torch) >= FIRST.short_triton_names else "pytorch-triton"
    if kind == "cuda":
        return name if torch.is_devrelease else None
    return f"{name}-{kind}"


def _pinned_by(torch: Version, kind: str) -> SpecifierSet:
    """Tell which versions a release of torch takes; empty where the facts do not tell."""
    release = releases().get(torch)
    return SpecifierSet(release.tritons.get(kind, "") if release else "")


def _declared_by(query: Query, torch: Wheel, name: str) -> Dependency | None:
    """Read which triton a wheel depends on. If it cannot be read, assume any version of this flavour."""
    requires = query.dependency_finder.requires(torch)
    if requires is None:
        return Dependency(name)
    return next(filter(None, (declared(flavour, requires) for flavour in TRITONS)), None)


def _from_the_index(query: Query, build: Build, dependency: Dependency) -> Part:
    """Name the wheel if we can find it, and else the page on which the installer will."""
    name, versions = dependency.name, dependency.versions
    attempts = (query, query.with_table(name)) if versions else ()
    for attempt in attempts:
        for version in filter(dependency.admits_release, attempt.versions(name)):
            wheels = [wheel for wheel in attempt.wheels(name, version) if dependency.admits(wheel.version)]
            best = best_or_none(wheels, query.worker)
            if best and attempt.exists(best):
                return Part.of(best)
    page = query.finder.page_url(name, build.backend, query.nightly)
    return Part((Candidate(name=name, version=_pin_in(versions), source=Source.PAGE, page=page),))


def _pin_in(versions: SpecifierSet) -> Version | None:
    return next(iter(parse_versions(str(versions)).pins), None)


def _beside_own(query: Query, torch: Wheel, name: str) -> Part:
    """Warn where the installer has nowhere to find the triton of a wheel that is the user's own."""
    if any(map(_may_supply_triton, query.request.lines)):
        return Part()
    if query.settings.extra_index_url or _declared_by(query, torch, name) is None:
        return Part()
    message = (
        f"torch {torch.version} needs a triton of its own make, which PyPI lacks; list that wheel's URL too"
    )
    return Part().with_findings(Code.FOREIGN_BUILD.warning(message))


def _may_supply_triton(line: Line) -> bool:
    return bool(line.values(*SOURCE_OPTIONS) or (line.name in TRITONS and line.url))


def _needed_instead(context: RewriteContext, line: Line) -> str | None:
    """Name the triton that the chosen torch needs, if the line is for another."""
    if flavour := context.candidate(*TRITONS):
        return str(flavour)
    if context.build is None or (context.kind, context.worker.os, line.name) != ("cuda", "linux", _ON_PYPI):
        return None
    needed = _pinned_by(context.build.version, "cuda")
    return f"triton{needed}" if line.conflicts_with(needed) else None


def _is_handpicked(context: RewriteContext, line: Line) -> bool:
    """Whether the line names a checkout, or a wheel from elsewhere than the index that is of use here."""
    if line.values("--editable"):
        return True
    if line.name != _ON_PYPI:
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
    if line.name == _ON_PYPI and not line.suffix:
        return None if context.worker.os == "linux" else f"there is no such triton for {context.worker.os}"
    # Until torch is chosen, any flavour for this kind of worker may be the right one.
    ending = "triton" if context.kind == "cuda" else f"triton-{context.kind}"
    if context.choice is None and line.name.endswith(ending):
        return None
    return f"{context.torch} does not use this triton"
