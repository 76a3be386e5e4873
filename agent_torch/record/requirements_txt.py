"""A requirements file and the files that it includes, as lines that remember their text."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Iterator

import attrs
from packaging.utils import canonicalize_name

from agent_torch.model.credentials import excerpt
from agent_torch.model.errors import InputError
from agent_torch.model.files import MAX_FILE_BYTES, read_text
from agent_torch.model.findings import Code, Finding
from agent_torch.model.line import Document, Line
from agent_torch.record.line_syntax import is_noise, may_serve_a_task, parse_line, problem_in
from agent_torch.record.locations import path_at

MAX_LINE_LENGTH = 256 * 1024
MAX_LINES = 200_000
MAX_INCLUDE_DEPTH = 32
MAX_FILES = 1000
# Ends the lines of `resolve --steer`, which hold for one worker and name files that may be gone.
STEERING_MARK = "# agent-torch: steering"

_WRONG_FILE = "is it the right file?"
_FROM = re.compile(r"#\s*from\s")
_VIA = re.compile(r"#\s*via(\s.*|)$")


def read_requirements_txt(
    text: str,
    origin: str,
    folder: Path | None = None,
    *,
    of_task: bool = False,
    skip_steering: bool = False,
) -> Document:
    """Read pip's requirements, and the files that they include. ``read_document`` describes the options."""
    reader = _Reader(of_task, skip_steering)
    itself = (Path(os.path.realpath(folder / Path(origin).name)),) if folder else ()
    document = reader.read(text.replace("\ufeff", ""), origin, folder, constraint=False, chain=itself)
    return attrs.evolve(document, findings=tuple(reader.findings))


class _Reader:
    """Reads each file once, and holds all of them together to the limits."""

    def __init__(self, of_task: bool, skip_steering: bool) -> None:
        self._of_task, self._skip_steering = of_task, skip_steering
        self.findings: list[Finding] = []
        self._files: dict[tuple[Path, bool], Document] = {}
        self._size = self._lines = 0

    def read(
        self, text: str, origin: str, folder: Path | None, *, constraint: bool, chain: tuple[Path, ...]
    ) -> Document:
        # pip breaks lines where Python does: at a form feed too.
        physical = text.splitlines()
        self._size += len(text)
        self._lines += len(physical)
        if self._size > MAX_FILE_BYTES or self._lines > MAX_LINES or len(self._files) >= MAX_FILES:
            limits = f"{MAX_FILE_BYTES >> 20} MB, {MAX_LINES:,} lines and {MAX_FILES:,} files"
            raise InputError(f"{origin} takes the requirements past the limit of {limits}", _WRONG_FILE)
        lines = []
        for written, joined, number in _logical_lines(physical, origin):
            if self._skip_steering and joined.rstrip().endswith(STEERING_MARK):
                continue
            blank = Line(text=written, location=f"{origin}:{number}", folder=folder, constraint=constraint)
            lines.append(parse_line(joined, blank))
            self._check(lines[-1])
        options = (line for line in lines if line.is_options)
        includes = {line: included for line in options if (included := self._included(line, chain))}
        return Document(lines=tuple(_with_via(lines)), origin=origin, includes=includes)

    def _check(self, line: Line) -> None:
        problem = problem_in(line) if line.code else None
        if problem is None or is_noise(line.code):
            return
        message = f"{line.location}: cannot read `{excerpt(line.requirement)}`"
        if not (self._of_task and may_serve_a_task(line)):
            raise InputError(message, problem)
        self.findings.append(Code.LINE_UNCHECKED.warning(f"{message}\nhint: {problem}"))

    def _included(self, line: Line, chain: tuple[Path, ...]) -> Document | None:
        is_constraints = not line.values("--requirement")
        targets = line.values("--constraint" if is_constraints else "--requirement")
        if not targets:
            return None
        path = _included_path(line, targets[0])
        if path is None:
            message = f"{line.location}: {targets[0]} is not read, so torch lines in it stay as they are"
            self.findings.append(Code.LINE_UNCHECKED.warning(message))
            return None
        # A pipe or a device would be read for ever.
        if not os.path.isfile(path):
            if is_constraints or not self._of_task:
                raise InputError(
                    f"{line.location}: the included file {path} is missing",
                    "put it there, or remove the line; a relative path starts at the file that includes it",
                )
            self.findings.append(Code.LINE_MENDED.note(f"skipped `{line.code}`: there is no file {path}"))
            return Document()
        real = Path(os.path.realpath(path))
        _check_chain(line, real, chain)
        if (real, is_constraints) not in self._files:
            text, chain = read_text(path), (*chain, real)
            document = self.read(text, str(path), path.parent, constraint=is_constraints, chain=chain)
            self._files[real, is_constraints] = attrs.evolve(document, path=Path(os.path.abspath(path)))
        return self._files[real, is_constraints]


def _included_path(line: Line, target: str) -> Path | None:
    """Find the file that an include names; None for a URL, a variable, or a path that starts nowhere."""
    path = None if "${" in target else path_at(target)
    if path is None:
        return None
    if line.folder:
        return Path(os.path.normpath(line.folder / path))
    return Path(os.path.normpath(path)) if path.is_absolute() else None


def _check_chain(line: Line, file: Path, chain: tuple[Path, ...]) -> None:
    if file in chain:
        circle = " -> ".join(path.name for path in (*chain[chain.index(file) :], file))
        raise InputError(f"{line.location}: the includes form a cycle: {circle}", "remove one of them")
    if len(chain) > MAX_INCLUDE_DEPTH:
        raise InputError(f"{line.location}: includes are nested deeper than the limit of {MAX_INCLUDE_DEPTH}")


def _logical_lines(physical: list[str], origin: str) -> Iterator[tuple[str, str, int]]:
    """Yield the text as written, the text with its continuations joined, and the first line's number."""
    parts: list[str] = []
    length = 0
    for number, part in enumerate(physical, 1):
        parts.append(part)
        length += len(part)
        if length > MAX_LINE_LENGTH:
            limit = f"{MAX_LINE_LENGTH >> 10} kB"
            raise InputError(f"{origin}:{number}: the line is longer than the limit of {limit}", _WRONG_FILE)
        is_comment = part.lstrip().startswith("#")
        goes_on = continues(part) and not is_comment
        if goes_on and number < len(physical):
            continue
        pieces = [piece.rstrip().strip("\\") if continues(piece) else piece for piece in parts]
        if is_comment:
            pieces[-1] = f" {part}"
        yield "\n".join(parts), "".join(pieces), number - len(parts) + 1
        parts, length = [], 0


def continues(text: str) -> bool:
    """Whether the next line belongs to this one."""
    # pip lets no space follow the backslash, and then fails; we forgive it, except in a comment.
    has_comment = "#" in text.rpartition("\n")[2]
    return (text if has_comment else text.rstrip()).endswith("\\")


def _with_via(lines: list[Line]) -> list[Line]:
    """Give each requirement the users named in its own comment or in the indented comments below it."""
    users: dict[int, list[str]] = {}
    owner = None
    for position, line in enumerate(lines):
        if line.code or not line.text[:1].isspace():
            owner = position if line.name else None
        if owner is None:
            continue
        if via := _VIA.match(line.comment):
            users[owner] = via[1].split(",")
        # uv also tells the index that a package came from.
        elif owner in users and not _FROM.match(line.comment):
            users[owner].append(line.comment[1:])
    for position, names in users.items():
        via_names = tuple(canonicalize_name(name.split()[0]) for name in names if name.strip())
        lines[position] = attrs.evolve(lines[position], via=via_names)
    return lines
