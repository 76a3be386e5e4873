"""The packages that a resolver cannot just look up: those with a URL or a path, and those that do not build.

Each gets a stand-in, with what is known of its dependencies. A download or a source build may teach more.
"""

from __future__ import annotations

import hashlib
import os
import re
from pathlib import Path
from typing import Callable, NamedTuple, Sequence
from urllib.parse import unquote

import attrs
from packaging.utils import canonicalize_name
from packaging.version import Version

from agent_torch.environment.distributions import text_if_any
from agent_torch.environment.programs import run
from agent_torch.environment.uv import BuildFailure, UvError, UvTimeout
from agent_torch.facts.dependencies import build_requires
from agent_torch.facts.source_builds import project_in_repository, recipes
from agent_torch.lock.includes import chunks_at
from agent_torch.lock.indexes import expanded
from agent_torch.lock.planner import Planner
from agent_torch.lock.resolver import Resolver, Row, bare
from agent_torch.lock.result import Package
from agent_torch.model.credentials import is_signed, without_secrets, without_user_info
from agent_torch.model.files import file_sha256
from agent_torch.model.line import Line, requirement_line
from agent_torch.model.requires import read_dependencies
from agent_torch.model.stand_in import StandIn
from agent_torch.model.versions import NEWEST
from agent_torch.model.wheel import Installed, Wheel, wheel_at
from agent_torch.plan import Plan
from agent_torch.record.line_syntax import parse_line
from agent_torch.record.locations import path_at

_FAILED = re.compile(r"Failed to (?:download and )?build `([^`]+)`")
_GIT = re.compile(r"git\+(?P<repository>\w+://[^/]*/[^@#]*)(?:@(?P<revision>[^#]*))?(?P<fragment>#.*|)")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_SHA256 = re.compile(r"sha256[=:]([0-9a-fA-F]{64})")
_NAME = re.compile(r"""\bname\s*=\s*['"]([\w.-]+)['"]""")
_GIT_SECONDS = 60


class Provided(NamedTuple):
    """A package, and the line that the resolver gets for it. ``is_guess`` if its version is made up."""

    package: Package
    asked: Line
    is_guess: bool = False


@attrs.define
class MetadataProvider:
    """Tells the resolver of such packages, and keeps what is learned of them."""

    planner: Planner
    resolver: Resolver
    respelled: Callable[[Line], Line] = lambda line: line
    # By ``_key``: the metadata that has come to light, and whether a late build is against torch.
    _known: dict[str, Installed] = attrs.field(factory=dict, init=False)
    _late: dict[str, bool] = attrs.field(factory=dict, init=False)
    _unbuilt: dict[str, Line] = attrs.field(factory=dict, init=False)
    _located: dict[Line, Package] = attrs.field(factory=dict, init=False)
    _used: dict[str, tuple[str, ...]] = attrs.field(factory=dict, init=False)

    def asked(self, line: Line, plan: Plan) -> Line:
        """Spell any line of a plan for the resolver."""
        return self.provide(line, plan).asked if line.url else bare(line)

    def provide(self, line: Line, plan: Plan) -> Provided:
        """Describe the package of a line with a URL or a path."""
        line, candidate = self._anchored(line), plan.candidate(line.name)
        chosen = candidate.download if candidate else None
        if wheel := chosen or wheel_of(line.url, line.values("--hash")):
            return self._of_wheel(line, wheel, plan)
        if line not in self._located:
            self._located[line] = self._locate(line)
        package = self.with_source_build(self._located[line])
        if known := self._known.get(_key(package.line)):
            package = attrs.evolve(package, name=known.name, version=known.version, is_assumed=False)
            return Provided(package, self._stand_in_line(package, known.requires))
        if package.is_assumed:
            return Provided(package, self._stand_in_line(package, ()), is_guess=True)
        return Provided(package, requirement_line(package.name, url=package.line.url, extras=line.extras))

    def with_source_build(self, package: Package) -> Package:
        """Add what is known of its source build."""
        key = _key(package.line)
        if key in self._late and not package.wheel:
            return attrs.evolve(package, is_late=True, needs_torch=self._late[key])
        if key in self._unbuilt and key not in self._known:
            return attrs.evolve(package, is_assumed=True)
        return package

    def unbuilt(self) -> list[StandIn]:
        """Make a stand-in for each release whose sdist tells its dependencies only beside torch."""
        pins = [pin for pin in self._unbuilt.values() if pin.pin]
        packages = [Package(name=pin.name, version=pin.pin, line=pin) for pin in pins]
        known = {key: installed.requires for key, installed in self._known.items()}
        return [self._stand_in(package, known.get(_key(package.line), ())) for package in packages]

    def unbuilt_urls(self) -> list[Line]:
        """List the URLs that only a package names, and that do not build."""
        return [line for line in self._unbuilt.values() if line.url]

    def builds_against_torch(self, package: Package) -> bool:
        return self._late.get(_key(package.line), False)

    def build_late(self, pin: Line, *, needs_torch: bool) -> None:
        """Have a release, or a package's URL, built late. Its metadata is not asked for."""
        self._unbuilt[_key(pin)] = pin
        self._late.setdefault(_key(pin), needs_torch)

    def learn_failure(self, failure: BuildFailure) -> None:
        """Put off the package that a resolve has failed to build. Raises UvError if that is no help."""
        named = _FAILED.search(failure.words)
        pin = parse_line(named[1] if named else "")
        if not (pin.url or pin.pin) or pin in self._unbuilt.values():
            raise UvError(failure.message)
        self.build_late(pin, needs_torch=failure.needs_torch)

    def learn_late(self, package: Package, *, needs_torch: bool) -> None:
        self._late[_key(package.line)] = needs_torch and package.name != "torch"

    def learn_metadata(self, package: Package, installed: Installed) -> bool:
        """Note what a download or a build has told. True if the stand-in was wrong."""
        key = _key(package.line)
        if key not in self._used or key in self._known:
            return False
        self._known[key] = installed
        assumed = (package.name, package.version, self._used[key])
        return (installed.name, installed.version, installed.requires) != assumed

    def _stand_in(self, package: Package, requires: Sequence[str]) -> StandIn:
        self._used[_key(package.line)] = tuple(requires)
        return StandIn(package.name, package.version or NEWEST, tuple(requires))

    def _stand_in_line(self, package: Package, requires: Sequence[str]) -> Line:
        return self._stand_in(package, requires).line(self.resolver.scratch, package.line.extras)

    def _of_wheel(self, line: Line, wheel: Wheel, plan: Plan) -> Provided:
        package = Package(
            name=wheel.name,
            version=wheel.version,
            line=line,
            wheel=wheel,
            source=wheel.sha256 or "",
            origin=without_secrets(line.url).partition("#")[0],
        )
        known = self._known.get(_key(package.line))
        requires = known.requires if known else self.planner.requires(wheel)
        if requires is None:
            package = attrs.evolve(package, is_assumed=True)
            requires = _likely_requires(plan) if line.name == "torch" else ()
        return Provided(package, self._stand_in_line(package, requires))

    def _anchored(self, line: Line) -> Line:
        """Spell out the line's variables, its path and its credentials."""
        url = expanded(line.url)
        address, mark, fragment = url.partition("#")
        if path := path_at(address):
            absolute = Path(os.path.abspath(self.resolver.indexes.installer.folder / path))
            url = absolute.as_uri() + mark + fragment
        return self.respelled(attrs.evolve(line, url=url))

    def _locate(self, line: Line) -> Package:
        """Learn the name of a folder, a checkout or an archive, and what tells it from any other."""
        name = _stated_name(line)
        # A known package is built against torch, and its setup.py may take minutes to say so.
        if name in recipes():
            return self._late_package(line, needs_torch=True)
        asked = Line(code=f"{name} @ {line.url}" if name else line.url)
        try:
            (found,) = self.resolver.locate([asked], *_cache_flags(line.url))
        except UvTimeout:
            raise
        except BuildFailure as failure:
            return self._late_package(line, needs_torch=failure.needs_torch)
        except UvError:
            # The task's installer may get it, and we learn the rest from that.
            return _package_at(line, guessed_name(line), "", is_assumed=True)
        package = _package_at(line, found["name"], _source_in(found))
        return attrs.evolve(package, version=Version(found["version"]) if "version" in found else None)

    def _late_package(self, line: Line, *, needs_torch: bool) -> Package:
        package = _package_at(line, guessed_name(line), self._source_of(line.url), is_assumed=True)
        self.learn_late(package, needs_torch=needs_torch)
        return package

    def _source_of(self, url: str) -> str:
        """Find the commit of a checkout, or the hash of an archive. A folder has neither."""
        if checkout := _GIT.fullmatch(url):
            return _commit_of(checkout["repository"], checkout["revision"] or "HEAD")
        if digest := re.search(r"[#&]sha256=([0-9a-f]{64})", url):
            return digest[1]
        address = url.partition("#")[0]
        if folder_at(url) or not address.startswith(("http:", "https:", "file:")):
            return ""
        received = hashlib.sha256()
        for chunk in chunks_at(address, self.planner.settings):
            received.update(chunk)
        return received.hexdigest()


def _likely_requires(plan: Plan) -> list[str]:
    """Tell by the facts what torch needs of the projects that the list names too."""
    known = build_requires(plan.build, plan.worker) if plan.build else None
    if known is None or known.inferred:
        return []
    listed = plan.request.projects
    return [text for text in known.lines for needed in read_dependencies([text]) if needed.name in listed]


def _cache_flags(url: str) -> list[str]:
    """Give uv's cache flags. It would keep a URL's query, and miss a change in what a setup.py reads."""
    if folder_at(url):
        return ["--refresh"]
    return ["--no-cache"] if is_signed(url) else []


def folder_at(url: str) -> Path | None:
    """Find the folder on this machine that a URL names, if it does."""
    path = path_at(url.partition("#")[0]) if url else None
    if path is None or not path.is_dir():
        return None
    subdirectory = re.search(r"[#&]subdirectory=([^&]*)", url)
    return path / unquote(subdirectory[1]) if subdirectory else path


def wheel_of(url: str, hashes: Sequence[str] = ()) -> Wheel | None:
    """Describe the wheel at a URL, with its hash if that, its line's ``hashes`` or a local file tells it."""
    address, _, fragment = without_user_info(url).partition("#")
    url = without_secrets(address)
    wheel = wheel_at(url)
    if wheel is None:
        return None
    stated = set(_SHA256.findall(fragment)[:1] or _SHA256.findall(" ".join(hashes)))
    path, sha256 = path_at(url), None
    if len(stated) == 1:
        sha256 = stated.pop().lower()
    elif path and path.is_file():
        sha256 = file_sha256(path)
    if url == address:
        return attrs.evolve(wheel, sha256=sha256)
    plain, mark, query = address.partition("?")
    return attrs.evolve(wheel, url=plain, sha256=sha256, signature=mark + query)


def _key(line: Line) -> str:
    return line.url or f"{line.name}=={line.pin}"


def _package_at(line: Line, name: str, source: str, *, is_assumed: bool = False) -> Package:
    """Describe a source package, with a line that holds it to the commit or the hash that was seen."""
    url = _held_to(source, line.url) if source else line.url
    code = " ".join([url, *(option.text for option in line.hashes)])
    if line.values("--editable") and folder_at(url):
        code = f"-e {code}"
    line, origin = attrs.evolve(line, code=code, url=url), without_secrets(url)
    return Package(name=name, version=None, line=line, source=source, origin=origin, is_assumed=is_assumed)


def _held_to(source: str, url: str) -> str:
    if checkout := _GIT.fullmatch(url):
        return f"git+{checkout['repository']}@{source}{checkout['fragment']}"
    return url if "#" in url else f"{url}#sha256={source}"


def _source_in(found: Row) -> str:
    if "vcs" in found:
        return str(found["vcs"]["commit-id"])
    return str(found.get("archive", {}).get("hashes", {}).get("sha256", ""))


def _commit_of(repository: str, revision: str) -> str:
    """Ask a repository for a branch's or a tag's commit. Nothing where it does not tell."""
    if _COMMIT.fullmatch(revision):
        return revision
    command = ["git", "ls-remote", "--", repository, revision, f"{revision}^{{}}"]
    try:
        rows = run(command, {**os.environ, "GIT_TERMINAL_PROMPT": "0"}, _GIT_SECONDS).stdout.splitlines()
    except OSError:
        return ""
    commits = {reference: commit for commit, _, reference in (row.partition("\t") for row in rows)}
    # An annotated tag has an ID of its own.
    references = (f"refs/heads/{revision}", f"refs/tags/{revision}^{{}}", f"refs/tags/{revision}", revision)
    return next((commits[reference] for reference in references if reference in commits), "")


def _stated_name(line: Line) -> str | None:
    return line.name or project_in_repository(line.url)


def guessed_name(line: Line) -> str:
    """Guess a project's name before its build, so that no namesake is taken for a package that needs it."""
    if name := _stated_name(line):
        return name
    if folder := folder_at(line.url):
        stated = _NAME.search(text_if_any(folder / "pyproject.toml") + text_if_any(folder / "setup.py"))
        if stated:
            return canonicalize_name(stated[1])
    checkout = _GIT.fullmatch(line.url)
    address = checkout["repository"] if checkout else re.split(r"[#?]", line.url)[0]
    stem = re.sub(r"(-\d.*|\.(git|zip|tar\.\w+))$", "", unquote(address).rstrip("/").rpartition("/")[2])
    return canonicalize_name("-".join(re.findall(r"[A-Za-z0-9]+", stem)) or "unnamed")
