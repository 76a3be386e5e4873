"""A document with its entries, as text. A line that is kept keeps its own."""

from __future__ import annotations

from pathlib import Path
from typing import Callable, Iterator, Mapping, Sequence

from agent_torch.inputs.locations import with_absolute_options
from agent_torch.inputs.requirements_txt import continues
from agent_torch.model.credentials import hide_credentials
from agent_torch.model.entry import Action, Entry
from agent_torch.model.line import Document, Line

SaveText = Callable[[str], str]


def write(document: Document, entries: Sequence[Entry], store: SaveText) -> str:
    """Write a document as its entries change it. An included file that changed replaces its ``-r`` line.

    Constraints cannot stand among requirements, so ``store`` saves their new text and returns its URL.
    """
    changes = {entry.original: entry for entry in entries if entry.action is not Action.KEPT}
    lines = list(_Writer(changes, store).lines(document, moved=False))
    additions = filter(None, (entry.line for entry in entries if entry.action is Action.ADDED))
    added = [f"{line.code}  {line.comment}".rstrip() for line in additions]
    if added and _ends_open(lines):
        lines.append("")
    return "".join(f"{line}\n" for line in (*lines, *added))


class _Writer:
    def __init__(self, changes: Mapping[Line | None, Entry], store: SaveText) -> None:
        self._changes = changes
        self._store = store
        self._written: set[Document] = set()
        self._changed: dict[Document, bool] = {}

    def lines(self, document: Document, *, moved: bool) -> Iterator[str]:
        """Give a document's text. Lines that are ``moved`` leave their folder, and get absolute paths."""
        for line in document.lines:
            included = document.includes.get(line)
            if included and self._is_changed(included):
                yield from self._changed_include(line, included)
            else:
                yield self._text(line, included.path if included else None, moved=moved)
        if moved and _ends_open([line.text for line in document.lines]):
            yield ""

    def _text(self, line: Line, included: Path | None, *, moved: bool) -> str:
        if moved and included:
            return f"{_include_option(line)} {included.as_uri()}"
        if entry := self._changes.get(line):
            return _changed(line, entry)
        anchored = with_absolute_options(line) if moved else line
        return anchored.text or anchored.code

    def _changed_include(self, line: Line, included: Document) -> Iterator[str]:
        if included in self._written:
            yield _comment(line, "already included above")
            return
        self._written.add(included)
        text = list(self.lines(included, moved=True))
        if line.values("--requirement") and not line.constraint:
            yield _comment(line, "its lines follow")
            yield from text
            return
        if included.path:
            yield _comment(line, "replaced by a rewritten copy")
        url = self._store("\n".join([*text, ""]))
        yield f"{_include_option(line)} {url}"

    def _is_changed(self, document: Document) -> bool:
        if document not in self._changed:
            # A project's constraints need a file first.
            has_change = any(line in self._changes or not document.path for line in document.lines)
            self._changed[document] = has_change or any(map(self._is_changed, document.includes.values()))
        return self._changed[document]


def _ends_open(texts: Sequence[str]) -> bool:
    """Whether a backslash at the end would swallow the next line."""
    return bool(texts) and continues(texts[-1])


def _include_option(line: Line) -> str:
    return "-r" if line.values("--requirement") else "-c"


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
