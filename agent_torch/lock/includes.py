"""The lines that bind a list from outside its files: includes by URL, and the installer's constraints."""

from __future__ import annotations

from typing import Iterator, Sequence
from urllib.parse import urljoin

import attrs

from agent_torch.lock.indexes import Indexes, expanded
from agent_torch.model.credentials import hide_credentials, without_user_info
from agent_torch.model.errors import InputError, InstallError
from agent_torch.model.files import MAX_FILE_BYTES, decode, local_path, read_text
from agent_torch.model.findings import Code
from agent_torch.model.line import Document, Line, Option
from agent_torch.model.settings import Settings
from agent_torch.record.line_syntax import parse_line
from agent_torch.record.requirements_txt import MAX_INCLUDE_DEPTH, read_requirements_txt

_INCLUDES = ("--requirement", "--constraint")


def chunks_at(url: str, settings: Settings) -> Iterator[bytes]:
    """Read a file or a URL that the record names. Raises InstallError."""
    from agent_torch.downloads.download_stream import StreamFailed, open_stream
    from agent_torch.net.http import Session

    settings = attrs.evolve(settings, extra_index_url=(*settings.extra_index_url, url))
    try:
        with Session(settings) as session, open_stream(
            session, without_user_info(url), settings.timeout
        ) as stream:
            yield from stream.chunks
    except StreamFailed as failure:
        raise InstallError(f"cannot read {hide_credentials(url)}: {failure}") from None


@attrs.frozen
class Includes:
    """Follows the ``-r`` and ``-c`` lines that the reader of files has left."""

    indexes: Indexes
    settings: Settings

    def completed(self, document: Document) -> Document:
        """Read the rest of the list, and fill in the variables of its versions."""
        unread = [line for line in document.flattened() if _is_include(line)]
        starts = tuple(f"{line.location}: " for line in unread)
        findings = tuple(
            finding
            for finding in document.findings
            if not (finding.code is Code.LINE_UNCHECKED and finding.message.startswith(starts))
        )
        return self._followed(attrs.evolve(document, findings=findings), "", 0)

    def lines_in(self, files: Sequence[str], *, is_constraints: bool) -> list[Line]:
        """Read the installer's own constraints or overrides."""
        documents = (self._read(self.indexes.location(file), is_constraints, 0) for file in files)
        return [line for document in documents for line in document.flattened()]

    def _followed(self, document: Document, address: str, depth: int) -> Document:
        includes = {
            line: self._followed(included, address, depth) for line, included in document.includes.items()
        }
        for line in filter(_is_include, document.lines):
            if line not in includes:
                url = self._url_of(line, address)
                includes[line] = self._read(url, not line.values("--requirement"), depth + 1)
        return attrs.evolve(document, lines=tuple(map(_with_versions, document.lines)), includes=includes)

    def _url_of(self, line: Line, address: str) -> str:
        target = expanded(line.values(*_INCLUDES)[0])
        if "${" in target:
            raise InputError(f"{line.cited} has a variable that is not set", "set it, or spell the path out")
        if "://" in target or address:
            return urljoin(address, target)
        return self.indexes.location(str(line.folder / target) if line.folder else target)

    def _read(self, url: str, is_constraints: bool, depth: int) -> Document:
        origin = hide_credentials(url)
        if depth > MAX_INCLUDE_DEPTH:
            raise InputError(f"{origin}: includes are nested deeper than the limit of {MAX_INCLUDE_DEPTH}")
        if path := local_path(url):
            document = read_requirements_txt(read_text(path), str(path), path.parent)
        else:
            document = read_requirements_txt(decode(self._download(url), origin), origin)
        document = self._followed(document, url, depth)
        return _as_constraints(document.flattened()) if is_constraints else document

    def _download(self, url: str) -> bytes:
        data = bytearray()
        for chunk in chunks_at(url, self.settings):
            data += chunk
            if len(data) > MAX_FILE_BYTES:
                break
        return bytes(data)


def _as_constraints(lines: Sequence[Line]) -> Document:
    return Document(lines=tuple(attrs.evolve(line, constraint=True) for line in lines))


def with_constraints(document: Document, lines: Sequence[Line]) -> Document:
    """Add constraints that have no file."""
    if not lines:
        return document
    include = Line(text="# the installer's own limits", options=(Option("--constraint", ""),))
    includes = {**document.includes, include: _as_constraints(lines)}
    return attrs.evolve(document, lines=(*document.lines, include), includes=includes)


def _with_versions(line: Line) -> Line:
    """Fill in ``torch==${VERSION}``. The variables of a URL may be secrets, and stay until it is used."""
    if line.url or "${" not in line.versions:
        return line
    return parse_line(expanded(line.code), line)


def _is_include(line: Line) -> bool:
    return line.is_options and bool(line.values(*_INCLUDES))
