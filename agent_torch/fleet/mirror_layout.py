"""A mirror's layout: where each wheel lies, and the pages that list them. No I/O."""

from __future__ import annotations

import html
import posixpath
import re
from collections import defaultdict
from typing import Iterable, Mapping
from urllib.parse import quote, unquote

import attrs
from packaging.utils import canonicalize_name

from agent_torch.downloads.download import plain_filename
from agent_torch.index.bucket import LIBTPU_PAGES, XLA_BUCKET, XLA_PROJECTS
from agent_torch.model.backend import backend_named, dotted
from agent_torch.model.names import LIBTPU
from agent_torch.model.wheel import Wheel

INDEX = "whl"
STORAGE = "storage"

_NIGHTLY = f"{INDEX}/nightly"
_XLA_PAGE = f"{STORAGE}/{XLA_BUCKET}/index.html"
_LIBTPU_PAGE = f"{STORAGE}/{LIBTPU_PAGES[0]}"
# No part starts with a dot, so a path of this form stays inside the mirror.
_PATH = re.compile(rf"(?:{INDEX}|{STORAGE})(?:/\w[\w.+!-]*)+\.whl", re.ASCII)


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
    size: int
    source: str
    metadata_sha256: str | None = None
    requires_python: str = ""

    @property
    def project(self) -> str:
        return canonicalize_name(posixpath.basename(self.path).partition("-")[0])


def path_for(wheel: Wheel, *, nightly: bool, storage_url: str) -> str:
    """The last folder stays as it is at the source, because it tells a wheel's back end."""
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


def pages_for(wheels: Iterable[Mirrored]) -> Mapping[str, str]:
    """Each page's path and text. torch's come last: whoever sees a new torch finds what goes with it."""
    wheels = sorted(wheels, key=lambda wheel: (wheel.project == "torch", wheel.path))
    folders = {posixpath.dirname(wheel.path) for wheel in wheels}
    links: dict[str, list[str]] = defaultdict(list)
    lists: dict[str, set[str]] = defaultdict(set)
    for wheel in wheels:
        if wheel.path.startswith(STORAGE):
            pages = [_LIBTPU_PAGE if wheel.project in LIBTPU else _XLA_PAGE]
        else:
            indexes = _indexes_with(wheel, folders)
            pages = [f"{index}/{wheel.project}/index.html" for index in indexes]
            for index in indexes:
                lists[f"{index}/index.html"].add(f'<a href="{wheel.project}/">{wheel.project}</a>')
        for page in pages:
            links[page].append(_link(wheel, page))
    return {path: _page(anchors) for path, anchors in {**lists, **links}.items()}


def _indexes_with(wheel: Mirrored, folders: Iterable[str]) -> list[str]:
    """As on PyTorch's index: the channel has everything, and a back end its own and the shared files."""
    channel = _NIGHTLY if wheel.path.startswith(f"{_NIGHTLY}/") else INDEX
    own = posixpath.dirname(wheel.path)
    if own != channel:
        return [channel, own]
    return [
        channel,
        *sorted(each for each in folders if posixpath.dirname(each) == channel and each != _NIGHTLY),
    ]


def _link(wheel: Mirrored, page: str) -> str:
    """Relative, so that the mirror works under any address."""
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
