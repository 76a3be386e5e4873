"""A document with its edits, as text. A line without an edit keeps its own."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Callable, Iterator, Mapping, Sequence

from agent_torch.inputs.line import Line
from agent_torch.inputs.locations import path_at
from agent_torch.inputs.reader import Document, continues
from agent_torch.model.credentials import hide_credentials
from agent_torch.requirements.edit import Edit

Store = Callable[[str], str]


def write(document: Document, edits: Mapping[Line, Edit], additions: Sequence[Edit], store: Store) -> str:
    """An included file that changed is written in place of its ``-r`` line.

    Constraints cannot stand among requirements, so ``store`` saves their new text and returns its URL.
    """
    lines = list(_Writer(edits, store).lines(document, moved=False))
    # A backslash at the end of the file would swallow the next line.
    if additions and lines and continues(lines[-1]):
        lines.append("")
    lines += [edit.code for edit in additions]
    return "".join(f"{line}\n" for line in lines)


class _Writer:
    def __init__(self, edits: Mapping[Line, Edit], store: Store) -> None:
        self._edits = edits
        self._store = store
        self._written: set[Document] = set()
        self._changed: dict[Document, bool] = {}

    def lines(self, document: Document, *, moved: bool) -> Iterator[str]:
        """``moved``: the lines leave their file's folder, so paths that start there must be spelled out."""
        for line in document.lines:
            included = document.includes.get(line)
            if included and self._is_changed(included):
                yield from self._changed_include(line, included)
            elif included and included.path and moved:
                yield f"{'-r' if line.values('--requirement') else '-c'} {included.path.as_uri()}"
            elif edit := self._edits.get(line):
                yield _edited(line, edit)
            else:
                yield _moved(line, document.path.parent) if moved and document.path else line.text
        if moved and document.lines and continues(document.lines[-1].text):
            yield ""

    def _changed_include(self, line: Line, included: Document) -> Iterator[str]:
        if included in self._written:
            yield _comment(line, "already included above")
            return
        self._written.add(included)
        text = list(self.lines(included, moved=True))
        if line.values("--requirement") and not line.constraint:
            yield _comment(line, "its lines follow")
            yield from text
        else:
            yield _comment(line, "replaced by a rewritten copy")
            option = "-r" if line.values("--requirement") else "-c"
            yield option + " " + self._store("\n".join([*text, ""]))

    def _is_changed(self, document: Document) -> bool:
        if document not in self._changed:
            self._changed[document] = any(line in self._edits for line in document.lines) or any(
                map(self._is_changed, document.includes.values())
            )
        return self._changed[document]


def _edited(line: Line, edit: Edit) -> str:
    if edit.action == "dropped":
        return _comment(line, edit.reason)
    comment = _on_one_line(hide_credentials(line.comment))
    return f"{edit.code}  {comment}" if comment else edit.code.rstrip("\\")


def _comment(line: Line, reason: str) -> str:
    return _on_one_line(hide_credentials(f"# {line.requirement}  # agent-torch: {reason}  {line.comment}"))


def _on_one_line(text: str) -> str:
    """For any reader: pip also breaks lines at a form feed, and a last backslash swallows the next one."""
    return " ".join(text.splitlines()).rstrip("\\ \t\xa0")


def _moved(line: Line, folder: Path) -> str:
    for option in line.options:
        path = path_at(option.value) if option.name == "--find-links" else None
        if path and not path.is_absolute() and os.path.exists(folder / path):
            return line.code.replace(option.text, f"--find-links {(folder / path).as_uri()}")
    return line.text
