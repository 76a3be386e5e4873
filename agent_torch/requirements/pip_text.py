"""What pip's format cannot say: the one index of a package, and hashes for some lines only.

Our own installer takes a plan's lines as they are. The text gets the nearest spelling that is safe.
"""

from __future__ import annotations

import re
from typing import Iterator, Sequence

import attrs

from agent_torch.facts.stack import EXTENSIONS, in_stack
from agent_torch.inputs.locations import source_options
from agent_torch.model.entry import Action, Entry, drop, replace
from agent_torch.model.findings import Code, Finding, abridged
from agent_torch.model.line import Document, Line, is_hash_locked, requirement_line


def demands_hashes(document: Document) -> bool:
    """Whether every line of the result must have a hash. The stack's are looked up where they lack."""
    lines = document.flattened()
    if not is_hash_locked(lines):
        return False
    if not document.is_closed:
        return True
    return all(_can_get_a_hash(line) for line in lines if _lacks_a_hash(line) and line != document.project)


def is_loose(line: Line, document: Document, *, is_hashed: bool) -> bool:
    """Whether pip could take a public namesake for a line that is bound to an index."""
    if not line.index:
        return False
    if is_hashed and line.hashes:
        return False
    # PyPI takes no version with a suffix.
    if line.pin and line.pin.local:
        return False
    sources = {(option.name, option.value) for option in source_options(document.flattened())}
    return sources != {("--index-url", line.index)}


def entries_for_pip(document: Document, entries: Sequence[Entry]) -> list[Entry]:
    """Spell the entries as the text must have them."""
    is_hashed = demands_hashes(document)
    return [_for_pip(entry, document, is_hashed=is_hashed) for entry in entries]


def findings_for_pip(document: Document, entries: Sequence[Entry]) -> Iterator[Finding]:
    """Tell where the text does less than an install would."""
    if demands_hashes(document):
        yield from _lines_left_out(document, entries)
    else:
        yield from _hashes_left_out(document, entries)
    overruled = sorted(document.overriding | document.omitted)
    if overruled and not document.is_closed:
        yield Code.LINE_UNCHECKED.warning(
            f"{document.origin} overrules what packages ask of {abridged(overruled)}, "
            "which pip's format cannot\nhint: `agent-torch install` does"
        )
    extra = [url for line in document.lines for url in line.values("--extra-index-url")]
    if document.first_indexes and extra:
        yield Code.LINE_UNCHECKED.warning(
            f"for a package that {document.origin} does not list, pip may prefer PyPI to {abridged(extra)}\n"
            "hint: give its lock file instead"
        )


def _lines_left_out(document: Document, entries: Sequence[Entry]) -> Iterator[Finding]:
    if document.project:
        yield Code.LINE_UNCHECKED.note(
            f"pip takes no folder beside hashes, so the text lacks {document.project.name} itself\n"
            f"hint: install it afterwards, with `pip install --no-deps {document.project.code}`"
        )
    added = [entry.line for entry in entries if entry.line and entry.action is Action.ADDED]
    if runtime := [line.code for line in added if _lacks_a_hash(line)]:
        yield Code.IDLE_ACCELERATOR.warning(
            f"pip takes hashes for all lines or for none, so the text lacks {', '.join(runtime)}\n"
            "hint: install that afterwards, or use `agent-torch install`, which does"
        )


def _hashes_left_out(document: Document, entries: Sequence[Entry]) -> Iterator[Finding]:
    lines = [entry.line for entry in entries if entry.line and entry.line.installs]
    if unchecked := [line.name or "" for line in lines if line.hashes and not line.url]:
        unhashed = [line.name or line.code for line in document.lines if _lacks_a_hash(line)]
        yield Code.LINE_UNCHECKED.warning(
            f"{document.origin} has no hash for {abridged(unhashed)}, and pip takes hashes for all lines or "
            f"for none, so the text has none for {abridged(unchecked)}\n"
            "hint: `agent-torch install` checks each of them"
        )


def _for_pip(entry: Entry, document: Document, *, is_hashed: bool) -> Entry:
    line, original = entry.line, entry.original
    if line is None:
        return entry
    if original is None:
        return attrs.evolve(entry, line=None) if is_hashed and _lacks_a_hash(line) else entry
    if is_hashed and line == document.project:
        return drop(original, "pip takes no folder beside hashes, so install it afterwards")
    if is_loose(line, document, is_hashed=is_hashed):
        return drop(original, f"only {line.index} may supply it, which pip's format cannot say")
    if line.hashes and not is_hashed:
        return replace(original, _without_hash_options(line), entry.reason)
    return entry


def _lacks_a_hash(line: Line) -> bool:
    return line.installs and not line.hashes


def _can_get_a_hash(line: Line) -> bool:
    return not line.url and in_stack(line.name) and line.name not in EXTENSIONS


def _without_hash_options(line: Line) -> Line:
    """Remove the hashes. A URL keeps one as a fragment, which pip checks without demanding others."""
    if not line.url or re.search(r"[#&]sha256=", line.url):
        return line.without_hashes()
    separator = "&" if "#" in line.url else "#"
    url = f"{line.url}{separator}{line.hashes[0].value.replace(':', '=')}"
    return requirement_line(line.name or "", url=url, extras=line.extras, marker=line.marker)
