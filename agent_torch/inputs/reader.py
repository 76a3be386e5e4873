"""A requirements file and the files that it includes, as lines that remember their text."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Iterator, Mapping

import attrs
from packaging.utils import canonicalize_name

from agent_torch.inputs.line import Line, parse_line
from agent_torch.inputs.locations import path_at
from agent_torch.model.errors import InputError
from agent_torch.model.text import MAX_FILE_BYTES, read_text

MAX_LINE_LENGTH = 256 * 1024
MAX_LINES = 200_000
MAX_INCLUDE_DEPTH = 32
MAX_FILES = 1000

_CONDA_EXPORT = re.compile(r"[\w.-]+=\d[\w.+!]*=[\w.+-]+|@EXPLICIT|(dependencies|channels):", re.IGNORECASE)
_VIA = re.compile(r"#\s*via(\s.*|)$")


@attrs.frozen(kw_only=True, eq=False)
class Document:
    """``includes`` maps each ``-r`` or ``-c`` line that was followed to its file; a file is read once."""

    lines: tuple[Line, ...]
    path: Path | None = None
    includes: Mapping[Line, Document] = attrs.field(factory=dict)
    warnings: tuple[str, ...] = ()

    def all_lines(self) -> list[Line]:
        """In pip's order, each line once."""
        return list(self._walk(set()))

    def _walk(self, seen: set[Document]) -> Iterator[Line]:
        seen.add(self)
        for line in self.lines:
            yield line
            if (included := self.includes.get(line)) and included not in seen:
                yield from included._walk(seen)


def read_document(text: str, origin: str, base: Path | None) -> Document:
    """``base`` is the folder that includes are relative to. Without one, they are not followed."""
    reader = _Reader()
    text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
    itself = (Path(os.path.realpath(base / Path(origin).name)),) if base else ()
    document = reader.read(text, origin, base, constraint=False, chain=itself)
    return attrs.evolve(document, warnings=tuple(reader.warnings))


class _Reader:
    def __init__(self) -> None:
        self.warnings: list[str] = []
        self._files: dict[tuple[Path, bool], Document] = {}
        self._size = 0
        self._lines = 0

    def read(
        self, text: str, origin: str, base: Path | None, *, constraint: bool, chain: tuple[Path, ...]
    ) -> Document:
        self._size += len(text)
        self._lines += text.count("\n")
        if self._size > MAX_FILE_BYTES or self._lines > MAX_LINES or len(self._files) >= MAX_FILES:
            limits = f"{MAX_FILE_BYTES >> 20} MB, {MAX_LINES:,} lines and {MAX_FILES:,} files"
            raise InputError(
                f"{origin} takes the requirements past the limit of {limits}", "is it the right file?"
            )
        lines = _with_via([_parsed(*logical, origin, constraint) for logical in _logical_lines(text, origin)])
        includes = {}
        for line in lines:
            if line.is_options and (included := self._included(line, base, chain)):
                includes[line] = included
        return Document(lines=tuple(lines), includes=includes)

    def _included(self, line: Line, base: Path | None, chain: tuple[Path, ...]) -> Document | None:
        requirements, constraints = line.values("--requirement"), line.values("--constraint")
        if not (requirements or constraints):
            return None
        target = (requirements or constraints)[0]
        path = path_at(target)
        if path is None or "${" in target or (base is None and not path.is_absolute()):
            self.warnings.append(
                f"{line.location}: {target} is not read, so torch lines in it stay as they are"
            )
            return None
        path = Path(os.path.normpath((base or Path()) / path))
        real = Path(os.path.realpath(path))
        if real in chain:
            circle = " -> ".join(each.name for each in (*chain[chain.index(real) :], real))
            raise InputError(f"{line.location}: the includes form a cycle: {circle}", "remove one of them")
        if len(chain) > MAX_INCLUDE_DEPTH:
            raise InputError(
                f"{line.location}: includes are nested deeper than the limit of {MAX_INCLUDE_DEPTH}"
            )
        key = (real, not requirements)
        if key not in self._files:
            document = self.read(
                _read_included(line, path), str(path), path.parent, constraint=key[1], chain=(*chain, real)
            )
            self._files[key] = attrs.evolve(document, path=Path(os.path.abspath(path)))
        return self._files[key]


def _read_included(line: Line, path: Path) -> str:
    # A pipe or a device would be read for ever.
    if not os.path.isfile(path):
        raise InputError(
            f"{line.location}: the included file {path} is missing",
            "put it there, or remove the line; a relative path starts at the file that includes it",
        )
    return read_text(path)


def _logical_lines(text: str, origin: str) -> Iterator[tuple[str, str, int]]:
    """The text as written, the text with its continuations joined, and the first line's number."""
    physical = text.split("\n")
    if not physical[-1]:
        physical.pop()
    parts: list[str] = []
    length = 0
    for number, part in enumerate(physical, 1):
        parts.append(part)
        length += len(part)
        if length > MAX_LINE_LENGTH:
            limit = f"{MAX_LINE_LENGTH >> 10} kB"
            raise InputError(
                f"{origin}:{number}: the line is longer than the limit of {limit}", "is it the right file?"
            )
        is_comment = part.lstrip().startswith("#")
        if is_comment or not continues(part) or number == len(physical):
            pieces = [each.rstrip().strip("\\") if continues(each) else each for each in parts]
            pieces[-1] = f" {part}" if is_comment else pieces[-1]
            yield "\n".join(parts), "".join(pieces), number - len(parts) + 1
            parts, length = [], 0


def continues(text: str) -> bool:
    """pip lets no space follow the backslash, and then fails; we forgive it, except in a comment."""
    return text.endswith("\\") or (text.rstrip().endswith("\\") and "#" not in text.rpartition("\n")[2])


def _parsed(text: str, joined: str, number: int, origin: str, constraint: bool) -> Line:
    line = parse_line(text, joined, f"{origin}:{number}", constraint=constraint)
    if _CONDA_EXPORT.fullmatch(line.code):
        raise InputError(
            f"{line.location}: this is a conda environment export, not pip requirements: {line.code[:80]}",
            "in that environment, run `pip list --format=freeze` and use its output",
        )
    return line


def _with_via(lines: list[Line]) -> list[Line]:
    """Give each requirement the users named in its own comment or in the indented comments below it."""
    users: dict[int, list[str]] = {}
    owner = None
    for position, line in enumerate(lines):
        if line.code or not line.text[:1].isspace():
            owner = position if line.name else None
        if owner is None or not line.comment:
            continue
        if via := _VIA.match(line.comment):
            users[owner] = via[1].split(",")
        elif owner in users:
            users[owner].append(line.comment[1:])
    for position, names in users.items():
        via_names = tuple(canonicalize_name(name.split()[0]) for name in names if name.strip())
        lines[position] = attrs.evolve(lines[position], via=via_names)
    return lines
