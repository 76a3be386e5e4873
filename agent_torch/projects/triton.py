"""triton, whose flavours all install one package. PyPI has CUDA's, and the index has the others."""

from __future__ import annotations

from typing import Mapping, Sequence

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.compat.tags import best_or_none
from agent_torch.facts.releases import FIRST, releases
from agent_torch.facts.stack import TRITONS
from agent_torch.inputs.locations import is_elsewhere, on_index
from agent_torch.model.choice import Build, Candidate, Source
from agent_torch.model.entry import Entry, drop, keep
from agent_torch.model.findings import Code
from agent_torch.model.line import SOURCE_OPTIONS, Line
from agent_torch.model.requires import Dependency, declared
from agent_torch.model.versions import parse_versions, release_of, series
from agent_torch.model.wheel import Wheel
from agent_torch.projects.base import Part, Project, Query, RewriteContext


class Triton(Project):
    def pages(self, query: Query) -> Sequence[str]:
        name = _flavour(query.kind, query.request.torch.version or max(releases()), query.worker.os)
        return [name] if name else []

    def select(self, query: Query, build: Build) -> Part:
        if not (build.backend and build.wheel):
            return Part()
        name = _flavour(build.backend.kind, build.version, query.worker.os)
        if name is None:
            return Part()
        if build.source is Source.OWN:
            return _beside_own(query, build.wheel)
        release = None if build.version.is_devrelease else releases().get(release_of(build.version))
        versions = SpecifierSet(release.tritons.get(build.backend.kind, "") if release else "")
        if not versions and (requires := query.finder.requires(build.wheel)) is not None:
            dependency = next(filter(None, (declared(flavour, requires) for flavour in TRITONS)), None)
            if dependency is None:
                return Part()
            name, versions = dependency.name, dependency.versions
        if versions and (wheel := _wheel(query, Dependency(name, versions))):
            return Part((Candidate.of(wheel),))
        page = query.finder.page_url(name, build.backend, query.nightly)
        return Part((Candidate(name=name, version=_pin_in(versions), source=Source.PAGE, page=page),))

    def known_releases(self) -> Mapping[Version, SpecifierSet]:
        pins = (_pin_in(SpecifierSet(release.tritons.get("cuda", ""))) for release in releases().values())
        return {pin: SpecifierSet() for pin in pins if pin}

    def rewrite(self, context: RewriteContext, line: Line) -> Entry:
        if line.name == "triton-windows":
            is_usable = context.worker.os == "windows"
            return keep(line) if is_usable else drop(line, f"it has no wheel for {context.worker.os}")
        if context.torch_source is Source.OWN:
            return keep(line)
        if context.torch_source is Source.INSTALLED:
            return drop(line, f"{context.torch} is installed already, with its triton")
        user = context.users.of(line.name or "")
        if needed := _needed_instead(context, line):
            return drop(line, f"{context.torch} needs {needed}", context.torch_wins(line, user))
        if line.values("--editable") or _is_authors_wheel(context, line):
            return keep(line)
        if reason := _why_unavailable(context, line):
            return drop(line, reason)
        if context.choice is None or user or not line.pin:
            return keep(line)
        if not _is_on_cuda(context):
            return drop(line, f"{context.torch} does not use it")
        if context.as_recorded and context.worker.arch == "x86_64":
            return keep(line)
        return drop(line, f"{context.torch} brings its own triton")


PROJECT = Triton


def _flavour(kind: str, torch: Version, os: str) -> str | None:
    """The triton that such a build takes from the index, if it takes one."""
    on_windows = os == "windows" and kind == "xpu" and series(torch) >= FIRST.triton_on_windows
    if kind == "cpu" or series(torch) < FIRST.triton or not (os == "linux" or on_windows):
        return None
    name = "triton" if series(torch) >= FIRST.short_triton_names else "pytorch-triton"
    if kind == "cuda":
        return name if torch.is_devrelease else None
    return f"{name}-{kind}"


def _beside_own(query: Query, torch: Wheel) -> Part:
    """Warn where the installer has nowhere to find the triton of a wheel that is the user's own."""
    lines = query.request.lines
    has_source = any(line.values(*SOURCE_OPTIONS) or (line.name in TRITONS and line.url) for line in lines)
    requires = query.finder.requires(torch)
    needs_none = requires is not None and not any(declared(name, requires) for name in TRITONS)
    if has_source or needs_none or query.settings.extra_index_url:
        return Part()
    message = (
        f"torch {torch.version} needs a triton of its own make, which PyPI lacks; list that wheel's URL too"
    )
    return Part().with_findings(Code.FOREIGN_BUILD.warning(message))


def _wheel(query: Query, dependency: Dependency) -> Wheel | None:
    for attempt in (query, query.with_table(dependency.name)):
        for version in filter(dependency.admits_release, attempt.versions(dependency.name)):
            wheels = [
                wheel
                for wheel in attempt.wheels(dependency.name, version)
                if dependency.admits(wheel.version)
            ]
            if (best := best_or_none(wheels, query.worker)) and attempt.exists(best):
                return best
    return None


def _pin_in(versions: SpecifierSet) -> Version | None:
    return next(iter(parse_versions(str(versions)).pins), None)


def _is_on_cuda(context: RewriteContext) -> bool:
    if context.choice is None:
        return context.query.kind == "cuda"
    return context.backend is not None and context.backend.kind == "cuda"


def _needed_instead(context: RewriteContext, line: Line) -> str | None:
    if flavour := context.candidate(*TRITONS):
        return str(flavour)
    build = context.build
    if not (build and _is_on_cuda(context)) or (context.worker.os, line.name) != ("linux", "triton"):
        return None
    release = releases().get(build.version)
    needed = SpecifierSet(release.tritons.get("cuda", "") if release else "")
    return f"triton{needed}" if line.conflicts_with(needed) else None


def _why_unavailable(context: RewriteContext, line: Line) -> str | None:
    if is_elsewhere(line):
        return "it is a path on another machine"
    version, name = line.pin, line.name or ""
    if line.url and not version:
        return None
    if name == "triton" and not (version and version.local):
        return None if context.worker.os == "linux" else f"there is no such triton for {context.worker.os}"
    # Until torch is chosen, any flavour for this kind of worker may be the right one.
    kind = name.rpartition("triton")[2].lstrip("-") or "cuda"
    if context.choice is None and kind == context.query.kind:
        return None
    return f"{context.torch} does not use this triton"


def _is_authors_wheel(context: RewriteContext, line: Line) -> bool:
    """Whether the line names a wheel that was chosen by hand, and that this worker can use."""
    url = line.url or ""
    if line.name != "triton" or not url.startswith("http") or on_index(url, context.query.settings):
        return False
    python = "-cp{}{}-".format(*context.worker.python_release)
    return "-py3-none-any" in url or (_is_on_cuda(context) and python in url)
