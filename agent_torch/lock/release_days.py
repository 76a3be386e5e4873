"""When each release of a resolver's answer was uploaded, as far as its index tells."""

from __future__ import annotations

import re
from datetime import date
from typing import Iterable, NamedTuple, Sequence

import attrs
from packaging.utils import canonicalize_name

from agent_torch.environment.uv import NoSolution, UvError
from agent_torch.facts.stack import is_torchs_library
from agent_torch.inputs.line_syntax import parse_line
from agent_torch.lock.release_files import files_of, rows_for, sha256_of
from agent_torch.lock.resolver import Pin, Problem, Resolver, Row
from agent_torch.lock.uv_cache import UvCache
from agent_torch.model.line import Line, requirement_line
from agent_torch.model.versions import NEWEST
from agent_torch.model.worker import Worker

# uv names one absent release at a time.
_ABSENT_RELEASES = 12


class Upload(NamedTuple):
    """When a release reached its index.

    is_compiled: whether it has wheels for this platform alone.
    is_copy: whether uv takes it from a source without dates, which has the main index's very file.
    """

    day: date
    is_compiled: bool
    is_copy: bool = False


class Uploads:
    """Call ``learn`` before ``of``. Each release is looked up once."""

    def __init__(self, worker: Worker, resolver: Resolver, cache: UvCache) -> None:
        self._worker, self._resolver, self._cache = worker, resolver, cache
        self._known: dict[str, Upload | None] = {}

    def of(self, pin: Pin) -> Upload | None:
        return self._known.get(release_in(pin))

    def learn(self, pins: Iterable[Pin], problem: Problem) -> None:
        """Look up the pins of an answer to this problem. Raises UvError if the indexes fail."""
        indexes = {line.name: line.index for line in problem.lines if line.index}
        lines = [
            attrs.evolve(parse_line(release_in(pin)), index=indexes.get(pin.name, ""))
            for pin in pins
            if _may_have_a_date(pin) and release_in(pin) not in self._known
        ]
        rows = self._rows(lines, self._resolver)
        uploads = {line: _upload_in(row) for line, row in rows.items()}
        # A wheelhouse must not pair today's numpy with an old pandas.
        undated = [line for line in rows if not (uploads[line] or line.index)]
        if undated and (main := self._resolver.of_main_index()):
            for line, original in self._rows(undated, main).items():
                upload = _upload_in(original)
                own = _hashes(file for file in files_of(rows[line]) if "upload-time" not in file)
                if upload and own <= _hashes(files_of(original)):
                    uploads[line] = upload._replace(is_copy=True)
        self._known.update({line.code: uploads.get(line) for line in lines})

    def _rows(self, lines: Sequence[Line], resolver: Resolver) -> dict[Line, Row]:
        """Find the files of the releases that an index has. Others are installed, or a URL's."""
        for _ in range(_ABSENT_RELEASES):
            try:
                rows = {row["name"]: row for row in rows_for(lines, self._worker, resolver, self._cache)}
            except NoSolution as failure:
                others = [line for line in lines if line.name not in names_in(failure)]
                lines = others if others != lines else []
            else:
                return {line: rows[line.name] for line in lines if line.name in rows}
        return {}


def release_in(pin: Pin) -> str:
    """Spell a pin without its extras."""
    return requirement_line(pin.name, pin.line.versions).code


def names_in(failure: UvError) -> set[str]:
    """Find the words of uv's explanation, spelled as the names of projects."""
    return {canonicalize_name(word.strip(".")) for word in re.findall(r"[\w.-]+", failure.words)}


def _may_have_a_date(pin: Pin) -> bool:
    """A stand-in has none, and torch alone decides its libraries."""
    version = pin.line.pin
    if version is None or version.local or version == NEWEST:
        return False
    return not is_torchs_library(pin.name)


def _hashes(files: Iterable[Row]) -> set[str]:
    return set(map(sha256_of, files))


def _upload_in(row: Row) -> Upload | None:
    times = [str(file.get("upload-time", "")) for file in files_of(row)]
    if not (times and all(times)):
        return None
    is_compiled = any("-none-any.whl" not in str(wheel.get("url")) for wheel in row.get("wheels", ()))
    return Upload(date.fromisoformat(min(times)[:10]), is_compiled)
