"""What ``pip list`` and ``uv pip list`` print, respelled as requirements."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Sequence
from urllib.parse import quote

if TYPE_CHECKING:
    from agent_torch.record.sections import Section

HEADER = r"Package[ \t]+Version\b"

_RULE = re.compile(r"-{3}[-\s]*")
# Before pip 10, a row read `numpy (1.14.0)`.
_ROW = re.compile(r"(?P<name>[A-Za-z0-9][\w.-]*)\s+\(?(?P<version>\d[\w.+!-]*)(?P<rest>[\s,)].*|)")
_BEFORE_A_PATH = re.compile(r"\s(?=/|[A-Za-z]:\\)")
_SITE = re.compile(r"(site|dist)-packages")


def is_row(text: str) -> bool:
    """Whether it has a name, a version, and at most the paths that pip's other columns hold."""
    row = _ROW.fullmatch(text)
    return row is not None and not _BEFORE_A_PATH.split(row["rest"])[0].strip(" \t,)")


def requirements_in_table(text: str) -> str:
    """Respell each row in its place. Any other line stays, to be read or reported as a requirement."""
    return "\n".join(_respelled(line.strip()) for line in text.split("\n"))


def requirements_in_json(rows: Sequence[Section]) -> str:
    keys = ("name", "version", "editable_project_location")
    return "\n".join(_requirement(*map(row.text, keys)) for row in rows)


def _respelled(text: str) -> str:
    if re.match(HEADER, text) or _RULE.fullmatch(text):
        return ""
    row = _ROW.fullmatch(text)
    if row is None:
        return text
    paths = _BEFORE_A_PATH.split(row["rest"])[1:]
    # With --verbose, every row also tells where it is installed.
    project = paths[0].rstrip(" \t)") if paths and not _SITE.search(paths[0]) else ""
    return _requirement(row["name"], row["version"], project)


def _requirement(name: str, version: str, project: str) -> str:
    """An editable project stays bound to its folder: the index may have a stranger's of that name."""
    if not project:
        return f"{name}=={version}"
    path = quote(project.replace("\\", "/").lstrip("/"), safe="/:", errors="replace")
    return f"-e file:///{path}#egg={name}"
