"""Which requirement lines may go through the agent's own parser, and which must go around it.

That parser drops the name, extras and hash of ``name @ URL``, drops find-links pages, and takes a
constraints file or a hash for a local folder. It has its uses too: git credentials, priority packages.
"""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Collection, Iterable, Iterator

from agent_torch.inputs.line import Line, parse_line
from agent_torch.inputs.locations import path_at
from agent_torch.inputs.reader import Document, read_document
from agent_torch.model.errors import InputError
from agent_torch.model.names import FAMILY, FOLLOWERS, XLA_RUNTIME
from agent_torch.plugin.log import say

ORIGIN = "requirements"

_TORCH_NAMES = ("pytorch", *FAMILY, *FOLLOWERS, *XLA_RUNTIME)
_IGNORED_BY_THE_AGENT = ("--index-url", "--find-links", "--no-index")
_VCS = re.compile(r"(git|hg|svn|bzr)[+:]")


def as_text(section: str | Iterable[str] | None) -> str:
    """The agent holds requirements as text or as a list of lines."""
    return section if isinstance(section, str) else "\n".join(section or ())


def joined(lines: Iterable[Line]) -> str:
    """Without comments: the agent takes a semicolon in one for a marker."""
    return "".join(f"{line.code}\n" for line in lines)


def single_line(text: str) -> Line:
    return parse_line(text, text.lstrip("\ufeff"), ORIGIN)


def flattened(text: str, base: Path | None) -> list[Line]:
    """The lines with code. Included files stand in place of their ``-r``, and a ``-c`` becomes absolute."""
    return list(_flattened(read_document(text, ORIGIN, base), set()))


def without_missing_includes(text: str, base: Path) -> str:
    """The agent skips a file that is not there, so tasks with such a line have always run."""
    kept = []
    for physical in text.split("\n"):
        targets = single_line(physical).values("--requirement") if "-r" in physical else []
        is_missing = any(path and not os.path.isfile(base / path) for path in map(path_at, targets))
        if is_missing:
            say(f"warning: skipped `{physical.strip()}`: there is no such file in {base}")
        kept.append("" if is_missing else physical)
    return "\n".join(kept)


def may_name_torch(text: str, base: Path) -> bool:
    """Never fails: in a list that cannot be read properly, any include may be the one."""
    try:
        lines = flattened(text, base)
    except InputError:
        lines = [single_line(physical) for physical in text.splitlines()]
    return any(line.name in _TORCH_NAMES or line.values("--requirement") for line in lines)


def is_checkout(line: Line) -> bool:
    return bool(line.values("--editable") or _VCS.match(line.url or ""))


def replaces_indexes(text: str) -> bool:
    return any(option.name in ("--index-url", "--no-index") for option in single_line(text.strip()).options)


def split(
    rewritten: Iterable[Line], recorded: Iterable[Line], chosen: Collection[str]
) -> tuple[list[Line], list[Line]]:
    """The lines for the installer itself, and those for the agent. What it would ignore is in neither."""
    codes = {line.code for line in recorded}
    ours, theirs = [], []
    for line in rewritten:
        is_source = line.url or line.values("--find-links", "--extra-index-url")
        if is_checkout(line):
            theirs.append(line)
        elif (
            line.name in (*chosen, *FAMILY)
            or line.values("--constraint")
            or (is_source and line.code not in codes)
        ):
            ours.append(line)
        elif line.name or not any(option.name in _IGNORED_BY_THE_AGENT for option in line.options):
            theirs.append(line)
    return ours, theirs


def _flattened(document: Document, seen: set[Document]) -> Iterator[Line]:
    seen.add(document)
    for line in document.lines:
        included = document.includes.get(line)
        if included and line.values("--requirement"):
            if included not in seen:
                yield from _flattened(included, seen)
        elif included and included.path:
            yield single_line(f"-c {included.path.as_uri()}")
        elif line.code:
            yield line
