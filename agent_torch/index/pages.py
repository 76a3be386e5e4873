"""Index pages (PEP 503, 691) and flat find-links pages: text goes in, plain data comes out.

html.parser would take ten times as long, so a few expressions find the tags that matter. None of them
can fail after reading far ahead, which keeps the time linear on any input.
"""

from __future__ import annotations

import json
import re
from collections import defaultdict
from typing import Iterator
from urllib.parse import quote, unquote, urljoin, urlsplit

from packaging.utils import canonicalize_name

from agent_torch.facts.stack import ROCM
from agent_torch.index.listing import HAS_METADATA, NO_HASH, Page, PageError, by_release
from agent_torch.model.settings import DEFAULT_STORAGE_URL, PYTORCH_HOSTS
from agent_torch.model.versions import backend_named
from agent_torch.net.hosts import host_of

MAX_LINKS = 200_000
MAX_LINK_LENGTH = 4096
MAX_FOLDER_LENGTH = 512

_FLAGS = re.IGNORECASE | re.ASCII
_TAG = re.compile(
    r"""<(?:!--|(a|base|meta|/?html|script|style)(?![^\s>])"""
    r"""([^>=]*(?:=\s*(?:"[^"]*"?|'[^']*'?)?[^>=]*){0,64})(>?))""",
    _FLAGS,
)
_END_OF = {"": "-->", "script": "</script", "style": "</style"}
_VALUE = r"""\s*=\s*(?:"([^"]*)|'([^']*)|(\S*))"""
_HREF = re.compile(rf"\shref{_VALUE}", _FLAGS)
_DATA = re.compile(
    rf"data-(?<=\sdata-)(yanked|requires-python|core-metadata|dist-info-metadata)(?![^\s=/])(?:{_VALUE})?"
)
_LATER_API = re.compile(r"""\scontent\s*=\s*["']?([2-9]|[1-9][0-9]{1,5})\.""", _FLAGS)
_SPECIFIERS = re.compile(r"[<>=!~][\w<>=!~.,*]{1,200}", re.ASCII)
# Ignoring case in the digest too would be five times slower.
_SHA256 = re.compile(r"(?:.*&)??(?i:sha256)=([0-9a-fA-F]{64})(?:&|$)", re.ASCII)
# Dots multiply the tags that a name stands for, so their number is limited.
_WHEEL_NAME = re.compile(
    r"([\w.]+)-([\w.!]+)(?:\+[\w.]+)?(?:-\d\w*)?(?:-\w+(?:\.\w+){0,7}){3}\.whl", re.ASCII
)
# The one project that torch needs, and that has no wheel.
_SDIST_NAME = re.compile(rf"({ROCM})-([\w.!]+)\.tar\.gz", re.ASCII)
# The end of one link and the next, exactly as PyTorch writes them. Reading nearly all of a page this way
# takes half the time. It admits only what the general way would leave as it is.
_USUAL_LINK = re.compile(
    r'[^<]*</a><br/>\s*<a href="([\w:/.-]{0,500}/)'
    r"((\w{1,40})-([\w.]{1,30})(?:%2B[\w.]{1,40})?(?:-\d)?(?:-\w{1,40}){3}\.whl)"
    r'(?:#sha256=([0-9a-f]{64}))?"( data-dist-info-metadata="sha256=\w+" data-core-metadata="sha256=\w+")?'
    r'(?: data-upload-time="[\w:-]+")?>',
    re.ASCII,
)
_SERVER = re.compile(r"(?:[\w.-]+|\[[0-9a-f:.]+\])(?::\d{1,5})?", _FLAGS)
# Without spaces, "#", ";", "@" and "${", nothing in a URL means anything to a requirements file.
_PLAIN = "/%+:=,"
_KNOWN_HOSTS = (*PYTORCH_HOSTS, host_of(DEFAULT_STORAGE_URL))


class PageBuilder:
    """Collects links that are relative to ``url``, and leaves out all but safe links to wheels."""

    def __init__(self, url: str) -> None:
        self._page_url = self._base = url
        self._rows: dict[tuple[str, str], set[str]] = defaultdict(set)
        self._folders: set[str] = set()
        self._yanked: set[str] = set()
        self._signatures: dict[str, str] = {}
        # Thousands of links share a few dozen folders, and resolving one is the slow part.
        self._resolved: dict[str, str] = {}
        self._links = 0

    def set_base(self, href: str) -> None:
        if base := self._safe_url(href):
            self._base = base
            self._resolved.clear()

    def add(self, href: str, has_metadata: bool = False, pythons: str = "", *, yanked: bool = False) -> None:
        """Take a link. Raises PageError past the limit."""
        self._count_link()
        link, _, fragment = href.partition("#")
        path, _, query = link.partition("?")
        folder, slash, name = path.rpartition("/")
        name = unquote(name.replace("%2B", "+"))
        wheel = (_WHEEL_NAME.fullmatch(name) or _SDIST_NAME.fullmatch(name)) if len(name) < 256 else None
        if not wheel:
            self._add_folder(path.rstrip("/").rpartition("/")[2])
            return
        base = self._folder_url(folder + slash)
        if not base:
            return
        url = base + name.replace("+", "%2B")
        if query:
            self._signatures[url] = "?" + quote(query, f"{_PLAIN}&", errors="replace")
        digest = _SHA256.match(fragment)
        row = f"{url} {digest[1].lower() if digest else NO_HASH}"
        if yanked:
            self._yanked.add(row)
            return
        if has_metadata:
            row += f" {HAS_METADATA}"
        if _SPECIFIERS.fullmatch(pythons):
            row += f" {pythons}"
        self._rows[wheel[1], wheel[2]].add(row)

    def add_usual_links(self, text: str, position: int) -> int:
        """Take the links that follow one another from a position. Returns where they end."""
        while link := _USUAL_LINK.match(text, position):
            self._count_link()
            folder, name, project, version, digest, metadata = link.groups()
            if base := self._folder_url(folder):
                row = f"{base}{name} {digest or NO_HASH}"
                self._rows[project, version].add(f"{row} {HAS_METADATA}" if metadata else row)
            position = link.end()
        return position

    def page(self) -> Page:
        rows: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        for name, version in sorted(self._rows):
            rows[canonicalize_name(name)][version] |= self._rows[name, version]
        projects = {name: releases for name in rows if (releases := by_release(rows[name]))}
        return Page(projects, tuple(sorted(self._folders)), self._signatures, tuple(sorted(self._yanked)))

    def _count_link(self) -> None:
        self._links += 1
        if self._links > MAX_LINKS:
            raise PageError(f"the page has more than the limit of {MAX_LINKS} links")

    def _folder_url(self, folder: str) -> str:
        if folder not in self._resolved:
            url = self._safe_url(folder or "./")
            self._resolved[folder] = url if url.endswith("/") else ""
        return self._resolved[folder]

    def _add_folder(self, name: str) -> None:
        backend = backend_named(name)
        if backend and str(backend) == name:
            self._folders.add(name)

    def _safe_url(self, href: str) -> str:
        """Make a link absolute, and drop its credentials and query. Nothing for one that is not safe."""
        try:
            target, page = urlsplit(urljoin(self._base, href)), urlsplit(self._page_url)
        except ValueError:
            return ""
        scheme, server = target.scheme, target.netloc.rpartition("@")[2]
        if scheme == "http" and page.scheme == "https":
            # A mirror behind a TLS proxy often links to itself over HTTP.
            if target.hostname == page.hostname:
                server = page.netloc.rpartition("@")[2]
            elif target.hostname not in _KNOWN_HOSTS:
                return ""
            scheme = "https"
        if len(server + target.path) > MAX_FOLDER_LENGTH or ".." in unquote(target.path).split("/"):
            return ""
        if scheme == "file":
            is_safe = page.scheme == "file" and server in ("", page.netloc)
        else:
            is_safe = scheme in ("http", "https") and bool(_SERVER.fullmatch(server))
        return f"{scheme}://{server}{quote(target.path, _PLAIN, errors='replace')}" if is_safe else ""


def parse_page(data: bytes, url: str) -> Page:
    """Read HTML or JSON. Raises PageError for a page that is cut short, or follows a later API."""
    text = data.decode(json.detect_encoding(data), errors="replace")
    builder = PageBuilder(url)
    if text.lstrip().startswith("{") and '"api-version"' in text:
        _add_json_files(builder, text)
        return builder.page()
    inside_html = has_base = False
    for name, attributes in _tags(text, builder):
        if name == "a":
            _add_anchor(builder, attributes)
        elif name == "meta":
            # PEP 629.
            if "pypi:repository-version" in attributes and (later := _LATER_API.search(attributes)):
                raise PageError(f"the page follows version {later[1]} of the index API, and we read 1")
        elif name == "base" and not has_base:
            builder.set_base(_href(attributes))
            has_base = True
        elif name.endswith("html"):
            inside_html = name == "html"
    if inside_html:
        raise PageError("the page is cut short")
    return builder.page()


def _add_anchor(builder: PageBuilder, attributes: str) -> None:
    data = {name: "".join(spellings) for name, *spellings in _DATA.findall(attributes.lower())}
    if href := _href(attributes):
        # PEP 714's name for the attribute beats PEP 658's.
        metadata = data.get("core-metadata", data.get("dist-info-metadata", "false"))
        pythons = "".join(_unescaped(data.get("requires-python", "")).split())
        builder.add(href, metadata != "false", pythons, yanked="yanked" in data)


def _add_json_files(builder: PageBuilder, text: str) -> None:
    """Read a project's page as PEP 691 has it."""
    try:
        page = json.loads(text)
        if (api := page["meta"]["api-version"].partition(".")[0]) != "1":
            raise PageError(f"the page follows version {api[:6]!a} of the index API, and we read 1")
        for file in page.get("files", ()):
            link, digest = file["url"].partition("#")[0], file["hashes"].get("sha256", "")
            has_metadata = bool(file.get("core-metadata", file.get("dist-info-metadata")))
            pythons = "".join((file.get("requires-python") or "").split())
            if len(link) <= MAX_LINK_LENGTH:
                builder.add(f"{link}#sha256={digest}", has_metadata, pythons, yanked=bool(file.get("yanked")))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise PageError("the reply is JSON, but no whole page of an index") from None


def _tags(text: str, builder: PageBuilder) -> Iterator[tuple[str, str]]:
    """Yield the name and attributes of each tag that matters. The usual links go straight to the builder."""
    position = 0
    while tag := _TAG.search(text, builder.add_usual_links(text, position)):
        spelled, attributes, is_closed = tag.groups("")
        name, position = spelled.lower(), tag.end()
        if name in _END_OF:
            end = re.compile(_END_OF[name], _FLAGS).search(text, position)
            position = end.end() if end else len(text)
        elif is_closed:
            yield name, attributes
        elif position == len(text):
            raise PageError("the page is cut short")


def _href(attributes: str) -> str:
    found = _HREF.search(attributes)
    return _unescaped("".join(found.groups("")).strip()) if found else ""


def _unescaped(value: str) -> str:
    if len(value) > MAX_LINK_LENGTH:
        return ""
    if "&" in value:
        from html import unescape

        return unescape(value)
    return value
