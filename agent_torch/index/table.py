"""The static table: the wheels that existed on a date, for when no index answers.

    format = 1
    date = 2026-05-19

    [torch]
    cpu/torch-2.4.0%2Bcpu-cp311-cp311-linux_x86_64.whl 14a7a8b5...

A row is a path below the index (below the storage URL, for what lies in Google's buckets) or a whole URL,
then the file's SHA-256 if it is known.
"""

from __future__ import annotations

import datetime
import os
import re
from pathlib import Path
from typing import Iterator, Mapping

from packaging.utils import canonicalize_name

from agent_torch.facts import SHIPPED_TABLE
from agent_torch.index.listing import NO_HASH, by_release
from agent_torch.model.errors import InputError
from agent_torch.model.files import read_text
from agent_torch.model.wheel import SDIST_SUFFIX

TABLE_FORMAT = 1
OLD_AFTER_DAYS = 365

_HINT = "make it with `agent-torch table build`, or unset the `table` setting to use the shipped one"
_SECTION = re.compile(r"\n[ \t]*\[([\w. -]+)\]")
_FIELD = re.compile(r"^[ \t]*(format|date)[ \t]*=[ \t]*(\S+)", re.MULTILINE | re.IGNORECASE)
_PATH = re.compile(r"(?:https?://|\w)[\w%+:=&,~.\[\]/-]*\.(?:whl|tar\.gz)(?:\?[\w%+:=&,~./-]*)?", re.ASCII)
_DIGEST_IF_ANY = re.compile(r"([0-9a-f]{64})?")


class Table:
    """A project's rows are read only when asked for. Raises InputError for a file that is no table."""

    def __init__(self, path: str | Path | None = None) -> None:
        self.path = Path(os.path.expanduser(path)) if path else SHIPPED_TABLE
        self._text = read_text(self.path)
        headings = list(_SECTION.finditer(self._text))
        ends = [*(heading.start() for heading in headings), len(self._text)]
        self._sections: dict[str, list[tuple[int, int]]] = {}
        for heading, end in zip(headings, ends[1:]):
            project = canonicalize_name(heading[1].strip())
            self._sections.setdefault(project, []).append((heading.end(), end))
        self._releases: dict[str, Mapping[str, str]] = {}
        self.date = self._date({key.lower(): value for key, value in _FIELD.findall(self._text, 0, ends[0])})

    @property
    def projects(self) -> list[str]:
        return list(self._sections)

    @property
    def is_old(self) -> bool:
        return (datetime.date.today() - self.date).days > OLD_AFTER_DAYS

    def rows(self, project: str) -> dict[str, str | None]:
        """Map each path to its hash."""
        return {path: digest or None for _, path, digest in self._read(project)}

    def releases(self, project: str) -> Mapping[str, str]:
        """Return the rows in the form of ``Page.projects``."""
        if project not in self._releases:
            rows: dict[str, list[str]] = {}
            for version, path, digest in self._read(project):
                rows.setdefault(version, []).append(f"{path} {digest or NO_HASH}")
            self._releases[project] = by_release(rows)
        return self._releases[project]

    def _read(self, project: str) -> Iterator[tuple[str, str, str]]:
        for start, end in self._sections.get(project, ()):
            for number, line in enumerate(self._text[start:end].split("\n")):
                words = line.partition("#")[0].split()
                if not words:
                    continue
                path, digest = words[0], " ".join(words[1:]).lower()
                filename = path.partition("?")[0].rpartition("/")[2]
                name = filename.replace(SDIST_SUFFIX, "-py3-none-any").split("-")
                if len(name) < 5 or not is_row_path(path) or not _DIGEST_IF_ANY.fullmatch(digest):
                    where = self._text.count("\n", 0, start) + number + 1
                    raise InputError(f"{self.path}:{where}: expected a wheel's path and its SHA-256", _HINT)
                path = path.replace("+", "%2B") if "://" not in path else path
                yield name[1].partition("%")[0].partition("+")[0], path, digest

    def _date(self, fields: Mapping[str, str]) -> datetime.date:
        try:
            if int(fields["format"]) > TABLE_FORMAT:
                raise InputError(
                    f"{self.path} is a table of format {fields['format']}, which is newer than this program",
                    "upgrade clearml-agent-torch",
                )
            return datetime.date.fromisoformat(fields["date"])
        except (KeyError, ValueError):
            message = f"{self.path} is not a wheel table: it lacks a format or a date"
            raise InputError(message, _HINT) from None


def is_row_path(path: str) -> bool:
    return bool(_PATH.fullmatch(path)) and "/../" not in path


def table_text(rows: Mapping[str, Mapping[str, str | None]], date: datetime.date) -> str:
    lines = ["# Wheels and their SHA-256, written by `agent-torch table build`."]
    lines += [f"format = {TABLE_FORMAT}", f"date = {date}"]
    for project in sorted(filter(rows.__getitem__, rows)):
        lines += ["", f"[{project}]"]
        lines += [f"{path} {digest}" if digest else path for path, digest in sorted(rows[project].items())]
    return "\n".join([*lines, ""])
