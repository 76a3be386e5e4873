"""A plan as text for pip. A line that is kept keeps its own text.

pip's format cannot say which one index a package has, nor give hashes to some lines only. Our own installer
takes a plan's lines as they are, and the text gets the nearest spelling that is safe.
"""

from __future__ import annotations

import re
from typing import Callable, Iterator, Mapping, Sequence

from agent_torch.facts.stack import EXTENSIONS, in_stack
from agent_torch.model.credentials import hide_credentials
from agent_torch.model.entry import Action, Entry, drop, replace
from agent_torch.model.findings import Code, Finding, abridged
from agent_torch.model.line import Document, Line, is_hash_locked, requirement_line
from agent_torch.record.locations import source_options, with_absolute_options
from agent_torch.record.requirements_txt import continues

SaveText = Callable[[str], str]


def demands_hashes(document: Document) -> bool:
    """Whether every line of the result must have a hash. The stack's are looked up where they lack."""
    lines = document.flattened()
    if not is_hash_locked(lines):
        return False
    if not document.is_closed:
        return True
    return all(_can_get_a_hash(line) for line in filter(_lacks_a_hash, lines) if line != document.project)


class PipText:
    """A document as its entries change it. ``is_hashed`` is what ``demands_hashes`` says of it."""

    def __init__(self, document: Document, entries: Sequence[Entry] = (), *, is_hashed: bool) -> None:
        self._document, self._entries, self.is_hashed = document, entries, is_hashed
        self._added = list(filter(None, (entry.line for entry in entries if entry.action is Action.ADDED)))
        self._left_out = list(filter(_lacks_a_hash, self._added)) if is_hashed else []

    def write(self, store: SaveText) -> str:
        """Write the text. An included file that changed replaces its ``-r`` line.

        Constraints cannot stand among requirements, so ``store`` saves their new text and returns its URL.
        """
        entries = (self._spelled(entry, entry.original) for entry in self._entries if entry.original)
        changes = {entry.original: entry for entry in entries if entry.action is not Action.KEPT}
        lines = list(_Writer(changes, store).lines(self._document, moved=False))
        added = [
            f"{line.code}  {line.comment}".rstrip() for line in self._added if line not in self._left_out
        ]
        if added and _ends_open(lines):
            lines.append("")
        return "".join(f"{line}\n" for line in (*lines, *added))

    def is_loose(self, line: Line) -> bool:
        """Whether pip could take a public namesake for a line that is bound to an index."""
        if not line.index:
            return False
        # PyPI takes no version with a suffix.
        if line.suffix:
            return False
        if self.is_hashed and line.hashes:
            return False
        sources = {(option.name, option.value) for option in source_options(self._document.flattened())}
        return sources != {("--index-url", line.index)}

    def findings(self) -> Iterator[Finding]:
        """Tell where the text does less than an install would."""
        document = self._document
        yield from self._lines_left_out() if self.is_hashed else self._hashes_left_out()
        overruled = sorted(document.overriding | document.omitted)
        if overruled and not document.is_closed:
            yield Code.LINE_UNCHECKED.warning(
                f"{document.origin} overrules what packages ask of {abridged(overruled)}, "
                "which pip's format cannot\nhint: `agent-torch install` does"
            )
        extra = [url for line in document.lines for url in line.values("--extra-index-url")]
        if document.first_indexes and extra:
            yield Code.LINE_UNCHECKED.warning(
                f"for a package that {document.origin} does not list, "
                f"pip may prefer PyPI to {abridged(extra)}\nhint: give its lock file instead"
            )

    def _spelled(self, entry: Entry, original: Line) -> Entry:
        """Spell the entry for one of the document's lines as the text must have it."""
        line = entry.line
        if line is None:
            return entry
        if self.is_loose(line):
            return drop(original, f"only {line.index} may supply it, which pip's format cannot say")
        if not self.is_hashed:
            return replace(original, _without_hash_options(line), entry.reason) if line.hashes else entry
        if line == self._document.project:
            return drop(original, "pip takes no folder beside hashes, so install it afterwards")
        return entry

    def _lines_left_out(self) -> Iterator[Finding]:
        if project := self._document.project:
            yield Code.LINE_UNCHECKED.note(
                f"pip takes no folder beside hashes, so the text lacks {project.name} itself\n"
                f"hint: install it afterwards, with `pip install --no-deps {project.code}`"
            )
        if runtime := [line.code for line in self._left_out]:
            yield Code.IDLE_ACCELERATOR.warning(
                f"pip takes hashes for all lines or for none, so the text lacks {', '.join(runtime)}\n"
                "hint: install that afterwards, or use `agent-torch install`, which does"
            )

    def _hashes_left_out(self) -> Iterator[Finding]:
        hashed = (entry.line for entry in self._entries if entry.line and entry.line.hashes)
        if unchecked := [line.name for line in hashed if line.installs and not line.url]:
            unhashed = [line.name or line.code for line in self._document.lines if _lacks_a_hash(line)]
            yield Code.LINE_UNCHECKED.warning(
                f"{self._document.origin} has no hash for {abridged(unhashed)}, and pip takes hashes for all "
                f"lines or for none, so the text has none for {abridged(unchecked)}\n"
                "hint: `agent-torch install` checks each of them"
            )


class _Writer:
    def __init__(self, changes: Mapping[Line | None, Entry], store: SaveText) -> None:
        self._changes, self._store = changes, store
        self._written: set[Document] = set()
        self._changed: dict[Document, bool] = {}

    def lines(self, document: Document, *, moved: bool) -> Iterator[str]:
        """Give a document's text. Lines that are ``moved`` leave their folder, and get absolute paths."""
        for line in document.lines:
            if included := document.includes.get(line):
                yield from self._include(line, included, moved=moved)
            elif entry := self._changes.get(line):
                yield _changed(line, entry)
            else:
                yield _text(with_absolute_options(line) if moved else line)
        if moved and _ends_open([line.text for line in document.lines]):
            yield ""

    def _include(self, line: Line, included: Document, *, moved: bool) -> Iterator[str]:
        option = "-r" if line.values("--requirement") else "-c"
        if not self._is_changed(included):
            yield f"{option} {included.path.as_uri()}" if moved and included.path else _text(line)
            return
        if included in self._written:
            yield _comment(line, "already included above")
            return
        self._written.add(included)
        text = list(self.lines(included, moved=True))
        if option == "-r" and not line.constraint:
            yield _comment(line, "its lines follow")
            yield from text
            return
        if included.path:
            yield _comment(line, "replaced by a rewritten copy")
        url = self._store("\n".join([*text, ""]))
        yield f"{option} {url}"

    def _is_changed(self, document: Document) -> bool:
        # A project's constraints need a file first.
        if document.path is None:
            return bool(document.lines)
        if document not in self._changed:
            has_change = any(line in self._changes for line in document.lines)
            self._changed[document] = has_change or any(map(self._is_changed, document.includes.values()))
        return self._changed[document]


def _text(line: Line) -> str:
    return line.text or line.code


def _ends_open(texts: Sequence[str]) -> bool:
    """Whether a backslash at the end would swallow the next line."""
    return bool(texts) and continues(texts[-1])


def _changed(line: Line, entry: Entry) -> str:
    if entry.line is None:
        return _comment(line, entry.reason)
    comment = _on_one_line(hide_credentials(f"{entry.line.comment}  {line.comment}".strip()))
    return f"{entry.line.code}  {comment}" if comment else entry.line.code.rstrip("\\")


def _comment(line: Line, reason: str) -> str:
    return _on_one_line(hide_credentials(f"# {line.requirement}  # agent-torch: {reason}  {line.comment}"))


def _on_one_line(text: str) -> str:
    """Make it one line for any reader: pip breaks at a form feed, and a last backslash swallows the next."""
    return " ".join(text.splitlines()).rstrip("\\ \t\xa0")


def _lacks_a_hash(line: Line) -> bool:
    return line.installs and not line.hashes


def _can_get_a_hash(line: Line) -> bool:
    if line.url or line.name in EXTENSIONS:
        return False
    return in_stack(line.name)


def _without_hash_options(line: Line) -> Line:
    """Remove the hashes. A URL keeps one as a fragment, which pip checks without demanding others."""
    if not line.url or re.search(r"[#&]sha256=", line.url):
        return line.without_hashes()
    separator = "&" if "#" in line.url else "#"
    url = f"{line.url}{separator}{line.hashes[0].value.replace(':', '=')}"
    return requirement_line(line.name, url=url, extras=line.extras, marker=line.marker)
