"""A mirror on disk: where each wheel lies, the pages that list them, and its manifest."""

from __future__ import annotations

import contextlib
import hashlib
import html
import json
import os
import posixpath
import re
from collections import defaultdict
from pathlib import Path
from typing import Iterable, Iterator, Mapping
from urllib.parse import quote, unquote

import attrs
from packaging.utils import canonicalize_name
from packaging.version import Version

from agent_torch.downloads.download import Downloader, plain_filename
from agent_torch.environment.locks import lock
from agent_torch.facts.releases import releases
from agent_torch.facts.stack import CHOSEN
from agent_torch.index.bucket import LIBTPU, LIBTPU_PAGES, XLA_BUCKET, XLA_PROJECTS
from agent_torch.model.choice import Candidate
from agent_torch.model.credentials import hide_credentials
from agent_torch.model.errors import InputError, InstallError
from agent_torch.model.files import file_sha256, read_text, write_atomically
from agent_torch.model.findings import Report
from agent_torch.model.labels import Label, label_of
from agent_torch.model.requires import field_values, metadata_in
from agent_torch.model.stand_in import StandIn
from agent_torch.model.versions import CPU, NEWEST, STAND_IN_SUFFIX, backend_named, dotted, series
from agent_torch.model.wheel import Wheel, wheel_at

INDEX = "whl"
STORAGE = "storage"
EXTENSION_HOSTS = "extensions"

_NIGHTLY = f"{INDEX}/nightly"
_XLA_PAGE = f"{STORAGE}/{XLA_BUCKET}/index.html"
_LIBTPU_PAGE = f"{STORAGE}/{LIBTPU_PAGES[0]}"
# No part starts with a dot, so a path of this form stays inside the mirror.
_PATH = re.compile(rf"(?:{INDEX}|{STORAGE}|{EXTENSION_HOSTS})(?:/\w[\w.+!-]*)+\.(?:whl|tar\.gz)", re.ASCII)

MIRROR_FORMAT = 1
MANIFEST = "mirror.json"
_WORK = ".work"
_TEXT = attrs.validators.instance_of(str)


@attrs.frozen(kw_only=True)
class Mirrored:
    """A wheel in the mirror, as the manifest has it.

    path: from the mirror's top, with forward slashes.
    source: the URL that it came from, without credentials.
    metadata_sha256: of the PEP 658 file beside it; None if the wheel has no metadata.
    requires_python: from that metadata, or nothing.
    """

    path: str = attrs.field(validator=attrs.validators.matches_re(_PATH))
    sha256: str = attrs.field(validator=attrs.validators.matches_re("[0-9a-f]{64}"))
    size: int = attrs.field(validator=attrs.validators.instance_of(int))
    source: str = attrs.field(validator=_TEXT)
    metadata_sha256: str | None = attrs.field(default=None, validator=attrs.validators.optional(_TEXT))
    requires_python: str = attrs.field(default="", validator=_TEXT)

    @property
    def project(self) -> str:
        return canonicalize_name(posixpath.basename(self.path).partition("-")[0])

    @property
    def version(self) -> str:
        return posixpath.basename(self.path).partition("-")[2].partition("-")[0]

    @property
    def stands_for(self) -> str | None:
        """The release, if this is a stand-in for one."""
        release, _, suffix = self.version.partition("+")
        return release if suffix == STAND_IN_SUFFIX else None


def path_for(wheel: Wheel, *, nightly: bool, storage_url: str) -> str:
    """Place a wheel in the mirror. The last folder stays as at the source, as it tells the back end."""
    filename = plain_filename(wheel)
    if wheel.name in (*XLA_PROJECTS, *LIBTPU):
        # Requirements name the buckets' files by URL too, so these keep their whole path.
        same = STORAGE + unquote(wheel.url.partition("?")[0][len(storage_url) :])
        if wheel.url.startswith(f"{storage_url}/") and _PATH.fullmatch(same):
            return same
        if wheel.name in LIBTPU:
            return f"{posixpath.dirname(_LIBTPU_PAGE)}/{filename}"
        folder = f"cuda/{dotted(wheel.backend.toolkit)}" if wheel.backend else "tpuvm"
        return f"{STORAGE}/{XLA_BUCKET}/wheels/{folder}/{filename}"
    channel = _NIGHTLY if nightly else INDEX
    same = f"{channel}/{wheel.folder}/{filename}"
    if backend_named(wheel.folder) and _PATH.fullmatch(same):
        return same
    return f"{channel}/{wheel.backend}/{filename}" if wheel.backend else f"{channel}/{filename}"


def extension_path(wheel: Wheel, extensions_url: str | None) -> str | None:
    """Place an extension under its publisher's host and whole path, as only that tells some builds apart.

    None for another's build, which stays on its own index.
    """
    address, home = wheel.url.partition("?")[0], CHOSEN[wheel.name].home
    if extensions_url and address.startswith(f"{extensions_url}/"):
        address = f"https://{address[len(extensions_url) + 1 :]}"
    path = f"{EXTENSION_HOSTS}/{unquote(address).partition('://')[2]}"
    return path if home and address.startswith(home) and _PATH.fullmatch(path) else None


def pages_for(wheels: Iterable[Mirrored]) -> Mapping[str, str]:
    """Write the pages, by their path. torch's come last: whoever sees a new torch finds its companions."""
    wheels = sorted(wheels, key=lambda wheel: (wheel.project == "torch", wheel.path))
    folders = {posixpath.dirname(wheel.path) for wheel in wheels}
    links: dict[str, list[str]] = defaultdict(list)
    lists: dict[str, set[str]] = defaultdict(set)
    for wheel in wheels:
        if wheel.path.startswith(EXTENSION_HOSTS):
            pages = [
                f"{EXTENSION_HOSTS}/{unquote(url).partition('://')[2]}" for url in _publishers_pages(wheel)
            ]
        elif wheel.path.startswith(STORAGE):
            pages = [_LIBTPU_PAGE if wheel.project in LIBTPU else _XLA_PAGE]
        else:
            indexes = _indexes_with(wheel, folders)
            pages = [f"{index}/{wheel.project}/index.html" for index in indexes]
            for index in indexes:
                lists[f"{index}/index.html"].add(f'<a href="{wheel.project}/">{wheel.project}</a>')
        for page in pages:
            links[page].append(_link(wheel, page))
    return {path: _page(anchors) for path, anchors in {**lists, **links}.items()}


def _publishers_pages(wheel: Mirrored) -> set[str]:
    """The pages on which its publisher lists it: one for each release of its series of torch."""
    file, row = wheel_at(quote(wheel.path)), CHOSEN.get(wheel.project)
    label = label_of(file) if file else Label()
    if row is None or not label.torch:
        return set()
    torches = [
        Version(f"{dotted(label.torch)}.0"),
        *(release for release in releases() if series(release) == label.torch),
    ]
    return {page for torch in torches if (page := row.page_of(torch, label.cuda or CPU))}


def _indexes_with(wheel: Mirrored, folders: Iterable[str]) -> list[str]:
    """List where a wheel shows. As at PyTorch, a back end has its own files and the shared ones."""
    channel = _NIGHTLY if wheel.path.startswith(f"{_NIGHTLY}/") else INDEX
    own = posixpath.dirname(wheel.path)
    if own != channel:
        return [channel, own]
    return [
        channel,
        *sorted(name for name in folders if posixpath.dirname(name) == channel and name != _NIGHTLY),
    ]


def _link(wheel: Mirrored, page: str) -> str:
    """Make a relative link, so that the mirror works under any address."""
    href = quote(posixpath.relpath(f"/{wheel.path}", f"/{posixpath.dirname(page)}"))
    data = {"requires-python": wheel.requires_python}
    if wheel.metadata_sha256:
        data["core-metadata"] = f"sha256={wheel.metadata_sha256}"
    attributes = "".join(f' data-{name}="{html.escape(str(value))}"' for name, value in data.items() if value)
    name = html.escape(posixpath.basename(wheel.path))
    return f'<a href="{href}#sha256={wheel.sha256}"{attributes}>{name}</a>'


def _page(anchors: Iterable[str]) -> str:
    body = "".join(f"{anchor}<br>\n" for anchor in sorted(anchors))
    return f"<!DOCTYPE html>\n<html>\n<body>\n{body}</body>\n</html>\n"


class MirrorFolder:
    """A mirror's files. A published wheel never changes: a cached page or a record may hold its hash."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._published = _read_manifest(root / MANIFEST)

    def find(self, path: str, wheel: Wheel) -> Mirrored | None:
        """The wheel, if it lies there undamaged. Raises InstallError if another one is published there."""
        file, known = self.root / path, self._published.get(path)
        if not file.is_file():
            return None
        sha256 = file_sha256(file)
        if known and sha256 != known.sha256:
            return None
        if wheel.sha256 in (None, sha256):
            return known or _mirrored(path, wheel, sha256, file.stat().st_size)
        if not known:
            return None
        raise InstallError(
            f"{wheel.filename} has changed since it was mirrored\n"
            f"  {file} has sha256 {known.sha256}, and came from {known.source}\n"
            f"  the index now gives {wheel.sha256} for {hide_credentials(wheel.url)}",
            "if you trust the new file, delete the old one and run this again",
        )

    def download(self, path: str, wheel: Wheel, downloader: Downloader) -> Mirrored:
        """Fetch a wheel. No page names it until ``publish``."""
        partial = self.root / _WORK / hashlib.sha256(f"{path} {wheel.sha256}".encode()).hexdigest()[:32]
        receipt = downloader.download(wheel, partial, self.root / path)
        return _mirrored(path, wheel, receipt.sha256, receipt.size)

    def with_metadata(self, wheel: Mirrored) -> Mirrored:
        """Put the wheel's metadata beside it (PEP 658)."""
        metadata = metadata_in(self.root / wheel.path) if wheel.path.endswith(".whl") else None
        if metadata is None:
            return wheel
        _write_if_changed(self.root / f"{wheel.path}.metadata", metadata)
        pythons = ",".join(field_values(metadata, "Requires-Python"))
        return attrs.evolve(
            wheel, metadata_sha256=hashlib.sha256(metadata).hexdigest(), requires_python=pythons
        )

    def stand_in(self, spare: Candidate) -> Mirrored:
        """Add an empty wheel for a package that installers demand, and that no worker of the fleet needs."""
        stand_in = StandIn.outranking(spare.name, spare.version or NEWEST)
        file = self.root / INDEX / stand_in.filename
        if not file.is_file():
            stand_in.write(self.root / _WORK).replace(file)
        path = file.relative_to(self.root).as_posix()
        return self.with_metadata(
            Mirrored(path=path, sha256=file_sha256(file), size=file.stat().st_size, source="")
        )

    def publish(self, added: Mapping[str, Mirrored]) -> None:
        """List these wheels, and those of earlier runs that the operator has not deleted."""
        kept = {path: wheel for path, wheel in self._published.items() if (self.root / path).is_file()}
        wheels = dict(sorted({**kept, **added}.items()))
        # A stand-in would outrank the real package.
        real = {(wheel.project, wheel.version) for wheel in wheels.values()}
        wheels = {
            path: wheel for path, wheel in wheels.items() if (wheel.project, wheel.stands_for) not in real
        }
        pages = pages_for(wheels.values())
        for path in pages_for(self._published.values()).keys() - pages.keys():
            (self.root / path).unlink(missing_ok=True)
        manifest = {"format": MIRROR_FORMAT, "wheels": [attrs.asdict(wheel) for wheel in wheels.values()]}
        _write_if_changed(self.root / MANIFEST, f"{json.dumps(manifest, indent=2)}\n".encode())
        for path, text in pages.items():
            _write_if_changed(self.root / path, text.encode())
        self._published = wheels


@contextlib.contextmanager
def writing(root: Path, say: Report) -> Iterator[MirrorFolder]:
    """Lock the folder for this run. Another one waits, and then finds what this one has brought."""
    (root / _WORK).mkdir(parents=True, exist_ok=True)
    with lock(root / _WORK / "lock", lambda: say(f"waiting for another run that is writing to {root}")):
        yield MirrorFolder(root)


def _mirrored(path: str, wheel: Wheel, sha256: str, size: int) -> Mirrored:
    return Mirrored(path=path, sha256=sha256, size=size, source=wheel.url.partition("?")[0])


def _read_manifest(file: Path) -> Mapping[str, Mirrored]:
    if not os.path.exists(file):
        return {}
    known = attrs.fields_dict(Mirrored)
    try:
        manifest = json.loads(read_text(file))
        if manifest["format"] != MIRROR_FORMAT:
            raise InputError(
                f"{file} has format {manifest['format']}, and this version writes {MIRROR_FORMAT}",
                "upgrade clearml-agent-torch",
            )
        wheels = [Mirrored(**{key: row[key] for key in row if key in known}) for row in manifest["wheels"]]
    except (ValueError, TypeError, LookupError, RecursionError):
        raise InputError(
            f"{file} is not a mirror's manifest",
            "delete it, and run this for all your requirements files: no wheel is downloaded twice",
        ) from None
    return {wheel.path: wheel for wheel in wheels}


def _write_if_changed(file: Path, data: bytes) -> None:
    """Write a file unless it is the same, so that it keeps its ETag and rsync leaves it alone."""
    if not file.is_file() or file.read_bytes() != data:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, data)
