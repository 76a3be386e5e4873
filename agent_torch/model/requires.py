"""Packages' metadata: the one reader of Requires-Dist, and what packages need of one another.

Markers are evaluated for a worker, and never for the machine that we run on.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import re
from pathlib import Path
from typing import IO, Callable, Iterable, Mapping

import attrs
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from agent_torch.model.findings import spelled
from agent_torch.model.versions import parse_versions, public_version, without_suffixes
from agent_torch.model.wheel import SDIST_SUFFIX, Installed
from agent_torch.model.worker import Worker

_MAX_METADATA_BYTES = 16 * 1024 * 1024
_SYSTEMS = {
    "linux": ("posix", "linux", "Linux"),
    "windows": ("nt", "win32", "Windows"),
    "macos": ("posix", "darwin", "Darwin"),
}
_MACHINES = {("windows", "x86_64"): "AMD64", ("windows", "aarch64"): "ARM64", ("macos", "aarch64"): "arm64"}
_MAX_LENGTH = 20_000

# A build reads the environment several times, and email.parser is slow on licences and classifiers.
_FIELD = re.compile(
    r"\n(metadata-version|name|version|summary|requires-dist|requires-python):(.*(?:\n[ \t].*)*)",
    re.IGNORECASE | re.ASCII,
)

# packaging's parser is slow to load, and refuses the spellings of old wheels.
_REQUIREMENT = re.compile(
    r"\s*([A-Za-z0-9][\w.-]*)\s*(?:\[([\w\s,.-]*)\])?\s*(?:@\s*(\S+?)(?=;?\s|$)|([^;@]*))\s*(?:;(.*))?",
    re.ASCII | re.DOTALL,
)


@functools.lru_cache(maxsize=4096)
def applies(marker: str, worker: Worker, extra: str = "") -> bool | None:
    """Evaluate a marker. None for one that is malformed or cannot be evaluated."""
    if not marker:
        return True
    if len(marker) >= _MAX_LENGTH:
        return None
    from packaging.markers import Marker

    try:
        return Marker(marker).evaluate({**_environment(worker), "extra": extra})
    except (ValueError, KeyError, SyntaxError, RecursionError):
        return None


def _environment(worker: Worker) -> dict[str, str]:
    os_name, platform, system = _SYSTEMS[worker.os]
    full_version = worker.python_version
    return {
        "os_name": os_name,
        "sys_platform": platform,
        "platform_system": system,
        "platform_machine": _MACHINES.get((worker.os, worker.arch), worker.arch),
        "platform_release": "0",
        "platform_version": "",
        "platform_python_implementation": "CPython",
        "implementation_name": "cpython",
        "implementation_version": full_version,
        "python_version": full_version.rpartition(".")[0],
        "python_full_version": full_version,
    }


def metadata_in(wheel: Path) -> bytes | None:
    """Read a wheel's METADATA, or an sdist's PKG-INFO. None for a file that is absent or not sound."""
    import zipfile
    import zlib

    if wheel.name.endswith(SDIST_SUFFIX):
        with contextlib.suppress(OSError), open(wheel, "rb") as file:
            return sdist_metadata(file)
        return None

    try:
        with zipfile.ZipFile(wheel) as archive:
            for member in archive.infolist():
                if re.fullmatch(r"[^/]+\.dist-info/METADATA", member.filename):
                    return archive.read(member) if member.file_size <= _MAX_METADATA_BYTES else None
    except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error):
        return None
    return None


def sdist_metadata(file: IO[bytes]) -> bytes | None:
    """Read PKG-INFO from a small sdist."""
    import gzip
    import io
    import tarfile
    import zlib

    try:
        with tarfile.open(
            fileobj=io.BytesIO(gzip.GzipFile(fileobj=file).read(_MAX_METADATA_BYTES)), mode="r:"
        ) as archive:
            files = (member for member in archive if member.isreg())
            member = next(member for member in files if re.fullmatch(r"[^/]+/PKG-INFO", member.name))
            content = archive.extractfile(member)
            return content.read(_MAX_METADATA_BYTES) if content else None
    except (OSError, EOFError, ValueError, StopIteration, RecursionError, tarfile.TarError, zlib.error):
        return None


def metadata_fields(text: str) -> Mapping[str, list[str]]:
    """The values of the fields that we use, by lower-case name. A field that is absent has none."""
    fields = collections.defaultdict(list)
    for name, value in _FIELD.findall("\n" + text.replace("\r\n", "\n").partition("\n\n")[0]):
        fields[name.lower()].append(" ".join(value.split()))
    return fields


def field_values(metadata: bytes | None, field: str) -> list[str]:
    return metadata_fields((metadata or b"").decode("utf-8-sig", errors="replace"))[field.lower()]


def parse_requires(metadata: bytes | None) -> tuple[str, ...] | None:
    """The Requires-Dist lines; None for what is no METADATA file, such as a sign-in page."""
    if not field_values(metadata, "Metadata-Version"):
        return None
    return tuple(field_values(metadata, "Requires-Dist"))


@attrs.frozen
class Dependency:
    """A project that ``owner`` needs: one Requires-Dist line, parsed. Without an owner, the list asks for it.

    Unlike a ``Line`` it has no text, options or place in a file, so it is never written back.
    """

    name: str
    versions: SpecifierSet = attrs.field(factory=SpecifierSet)
    extras: tuple[str, ...] = ()
    marker: str = ""
    url: str | None = None
    owner: str | None = None

    def admits(self, version: Version) -> bool:
        return self.versions.contains(version, prereleases=True)

    def admits_release(self, version: Version) -> bool:
        """Whether it admits some build of that version."""
        return public_version(version) in without_suffixes(self.versions)

    def applies_to(self, worker: Worker, extras: Iterable[str] = ()) -> bool:
        """Whether it counts on the worker, when its owner is installed with these extras."""
        return any(applies(self.marker, worker, extra) for extra in ("", *extras))

    @property
    def is_for_an_extra(self) -> bool:
        return "extra" in self.marker

    @property
    def requirement(self) -> str:
        extras = f"[{','.join(self.extras)}]" if self.extras else ""
        return spelled(self.name + extras, self.versions)

    def __str__(self) -> str:
        return f"{self.owner or 'the list'} needs {self.requirement}"


def read_dependencies(requires: Iterable[str], owner: str | None = None) -> list[Dependency]:
    """Read Requires-Dist lines. The installer will say what is wrong with those that are left out."""
    return [dependency for text in requires if (dependency := _read_dependency(text, owner))]


def declared(name: str, requires: Iterable[str]) -> Dependency | None:
    """What Requires-Dist lines ask of one project, extras aside."""
    named = (dependency for dependency in read_dependencies(requires) if dependency.name == name)
    return next((dependency for dependency in named if not dependency.is_for_an_extra), None)


def dependencies_from(
    roots: Iterable[Dependency], further: Callable[[Dependency], Iterable[Dependency]]
) -> list[Dependency]:
    """List the roots and all that they lead to, the nearest first. ``further`` tells what one brings."""
    found = dict.fromkeys(roots)
    waiting = collections.deque(found)
    visited = set()
    while waiting:
        dependency = waiting.popleft()
        if (dependency.name, dependency.extras) not in visited:
            visited.add((dependency.name, dependency.extras))
            more = list(further(dependency))
            found.update(dict.fromkeys(more))
            waiting.extend(more)
    return list(found)


def installed_dependencies(
    roots: Iterable[Dependency], installed: Mapping[str, Installed], worker: Worker
) -> list[Dependency]:
    """The roots, and what they need according to the metadata of the installed packages."""

    def further(dependency: Dependency) -> list[Dependency]:
        package = installed.get(dependency.name)
        if package is None:
            return []
        needed = read_dependencies(package.requires, dependency.name)
        return [child for child in needed if child.applies_to(worker, dependency.extras)]

    return dependencies_from(roots, further)


@functools.lru_cache(maxsize=4096)
def _read_dependency(text: str, owner: str | None) -> Dependency | None:
    found = _REQUIREMENT.fullmatch(" ".join(text.split()))
    if not found:
        return None
    name, extras, url, clauses, marker = found.groups("")
    try:
        versions = parse_versions(clauses.strip()).specifier
    except ValueError:
        return None
    extra_names = tuple(map(canonicalize_name, extras.replace(",", " ").split()))
    return Dependency(canonicalize_name(name), versions, extra_names, marker.strip(), url or None, owner)
