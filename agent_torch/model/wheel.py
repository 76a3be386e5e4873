"""Wheels that exist somewhere, and distributions that are installed already."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Sequence
from urllib.parse import unquote, urlsplit

import attrs
from packaging.tags import Tag
from packaging.utils import BuildTag, parse_wheel_filename
from packaging.version import Version

from agent_torch.model.credentials import without_user_info
from agent_torch.model.findings import StrEnum
from agent_torch.model.versions import CPU, Backend, backend_named, numbers, public_version, release_of

SDIST_SUFFIX = ".tar.gz"
_MAX_FILENAME = 255


class Origin(StrEnum):
    """How we know of a wheel."""

    INDEX = "index"
    CACHE = "cache"
    TABLE = "table"
    FIND_LINKS = "find-links"
    BUCKET = "bucket"  # The user's line names a nightly in an XLA bucket.


@attrs.frozen(kw_only=True)
class Wheel:
    """One file. A file name alone does not identify it: the same name has other bytes in another folder.

    url: percent-encoded, without a fragment and without credentials.
    name: the normalised project name.
    folder: the last folder of the URL's path, such as ``cu121_full`` or ``whl``.
    backend: what the folder or else the version's suffix names; None if neither does.
    has_metadata: whether the page offers PEP 658 metadata.
    requires_python: the page's ``data-requires-python``, or nothing.
    signature: the link's query, with its ``?``, where that holds a secret.
    """

    url: str
    name: str
    version: Version
    build: BuildTag
    tags: frozenset[Tag]
    folder: str
    backend: Backend | None
    sha256: str | None = None
    has_metadata: bool = False
    origin: Origin = Origin.INDEX
    requires_python: str = ""
    signature: str = attrs.field(default="", eq=False, repr=False)

    @property
    def filename(self) -> str:
        return unquote(self.url.rpartition("/")[2].partition("?")[0])

    @property
    def is_sdist(self) -> bool:
        return self.filename.endswith(SDIST_SUFFIX)

    @property
    def hashed_url(self) -> str:
        return f"{self.url}#sha256={self.sha256}" if self.sha256 else self.url

    @property
    def flavour(self) -> str:
        """What follows the back end in its suffix or folder, such as ``cxx11.abi``."""
        for name in (self.version.local or "", self.folder.lower()):
            if backend_named(name) and (rest := re.sub(r"^[a-z]+(\d+(\.\d+)*)?[._-]?", "", name)):
                return re.sub(r"[_-]", ".", rest)
        return ""

    @property
    def is_local(self) -> bool:
        return self.url.startswith("file:") or "://" not in self.url

    @property
    def is_self_built(self) -> bool:
        """Whether it lies in ``find_links``, and is no copy of a published wheel."""
        if self.origin is not Origin.FIND_LINKS or self.backend:
            return False
        unaudited = any(tag.platform.startswith("linux_") for tag in self.tags)
        return bool(self.version.local) or self.version.is_prerelease or unaudited


def wheel_at(
    url: str, *, sha256: str | None = None, has_metadata: bool = False, origin: Origin = Origin.INDEX
) -> Wheel | None:
    """The wheel that a URL names, or None if its file name is not a valid wheel's."""
    # A release has hundreds of wheels, in a few folders.
    location, slash, filename = re.split(r"[?#]", url, maxsplit=1)[0].rpartition("/")
    try:
        parent, folder, filename = [*_folders_of(location + slash), *unquote(filename).split("/")][-3:]
        if len(filename) > _MAX_FILENAME:
            return None
        name, version, build, tags = parse_wheel_filename(filename)
    except ValueError:
        return None
    return Wheel(
        url=url,
        name=name,
        version=version,
        build=build,
        tags=tags,
        folder=folder,
        backend=_folder_backend(parent, folder) or backend_named(version.local or ""),
        sha256=sha256,
        has_metadata=has_metadata,
        origin=origin,
    )


def file_at(url: str, **known: Any) -> Wheel | None:
    """As ``wheel_at``. An sdist, which we take only where it has no compiled code, counts as a pure wheel."""
    if not url.endswith(SDIST_SUFFIX):
        return wheel_at(url, **known)
    wheel = wheel_at(f"{url[: -len(SDIST_SUFFIX)]}-py3-none-any.whl", **known)
    return attrs.evolve(wheel, url=url) if wheel else None


@functools.lru_cache(maxsize=256)
def _folders_of(location: str) -> tuple[str, ...]:
    return ("", "", *unquote(urlsplit(location).path).split("/")[:-1])


def _folder_backend(parent: str, folder: str) -> Backend | None:
    # The XLA bucket spells cu121 as cuda/12.1.
    if parent == "cuda" and re.fullmatch(r"[0-9]+\.[0-9]+", folder):
        return Backend("cuda", numbers(folder))
    return backend_named(folder)


class Listing(Protocol):
    """The wheels of one project. A page has thousands, so a release is parsed only when asked for."""

    @property
    def versions(self) -> Sequence[Version]:
        """Public versions (no suffix), newest first."""

    def wheels(self, version: Version) -> Sequence[Wheel]:
        """Every build of a public version, the preferred source's first; empty for an unknown version."""


class Receipt(NamedTuple):
    """What we have made a distribution from. Each field is empty where it does not apply.

    source: the hash of its wheel or sdist, its commit, or the key of its build.
    wheel: the wheel's path within the store.
    origin: its URL, without secrets, unless an index was asked for it by name.
    built_for: the make of the torch that it was built against.
    """

    source: str = ""
    wheel: str = ""
    origin: str = ""
    built_for: str = ""


@attrs.frozen(kw_only=True)
class Installed:
    """A distribution in an environment.

    name: normalised.
    url: where it was installed from (``direct_url.json``), without a fragment; empty if from an index.
    backend: for torch, what its ``version.py`` says it was built for.
    cxx11_abi: for torch, whether it uses the C++11 ABI, if that is known.
    inherited: whether it lies outside the virtual environment, among the system's packages.
    requires: its ``Requires-Dist`` lines.
    receipt: if we have installed it.
    folder: for torch, the entry of ``sys.path`` that holds it.
    """

    name: str
    version: Version
    url: str = ""
    backend: Backend | None = None
    cxx11_abi: bool | None = None
    inherited: bool = False
    requires: tuple[str, ...] = ()
    receipt: Receipt | None = None
    folder: Path | None = attrs.field(default=None, eq=False, repr=False)

    @property
    def stands_for(self) -> list[Version]:
        """The releases that it satisfies. NVIDIA's containers call their 2.1.0 ``2.1.0a0``."""
        return [public_version(self.version), *([release_of(self.version)] if self.version.pre else [])]

    def is_from(self, wheel: Wheel) -> bool:
        """Whether it was installed from this very file, as far as that can be told."""
        if self.receipt and wheel.sha256:
            return self.receipt.source == wheel.sha256.lower()
        if not self.url:
            return self._is_same_build(wheel)
        if is_same_url(self.url, wheel.url):
            return True
        # Another mirror, or the store: a back end's folder holds the same files everywhere.
        source = wheel_at(self.url)
        if source is None or not backend_named(wheel.folder):
            return False
        return (source.folder, source.filename) == (wheel.folder, wheel.filename)

    def _is_same_build(self, wheel: Wheel) -> bool:
        if self.version != wheel.version:
            return False
        if self.backend and wheel.backend:
            return self.backend == wheel.backend
        # Without a suffix, the version does not tell a GPU build from PyPI's.
        return bool(wheel.version.local) or wheel.backend in (None, CPU)


def is_same_url(one: str, other: str) -> bool:
    first, second = (unquote(re.split(r"[#?]", without_user_info(url))[0]) for url in (one, other))
    return first == second
