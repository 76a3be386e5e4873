"""The way in: from a user's file to a record, by the reader of its format. The content tells which.

The other formats' readers are imported only for their files, as most runs read none.
"""

from __future__ import annotations

import importlib
import re
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from agent_torch.model.errors import InputError
from agent_torch.model.files import read_text
from agent_torch.model.line import Document, Record
from agent_torch.record.format_table import FORMATS, FORMATS_HINT, Syntax
from agent_torch.record.line_syntax import without_noise
from agent_torch.record.requirements_txt import read_requirements_txt

if TYPE_CHECKING:
    from agent_torch.record.lock_files import Selection
    from agent_torch.record.sections import Section

_ANY_SIGN = "|".join(f"(?P<{syntax.name}>{syntax.value})" for syntax in Syntax)
_SIGNS = re.compile(f"^[ \t]*(?:{_ANY_SIGN})", re.MULTILINE)
_DESCRIPTIONS = {"TOML": "a project or lock file", "JSON": "JSON", "PIP_TABLE": "the table of `pip list`"}
_UNKNOWN = {
    Syntax.TOML: "no project or lock file that lists its dependencies as we read them",
    Syntax.JSON: "not a list of requirements or packages",
    Syntax.YAML: "has no list of conda's dependencies",
}
_EXPORT_HINT = "other tools can export one, as with `pdm export` or `pipenv requirements`"

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_CONDA_ROW = re.compile(r"[\w.-]+\s+\w[\w.+!]*\s+([\w.+]+|<pip>)(\s+\S+)?")
# Before pip 10, a row read `numpy (1.14.0)`.
_PIP_ROW = re.compile(r"(?P<name>[A-Za-z0-9][\w.-]*)\s+\(?(?P<version>\d[\w.+!-]*)(?P<rest>[\s,)].*|)")
_PIP_HEADER = re.compile(rf"{Syntax.PIP_TABLE.value}|-{{3}}[-\s]*$")
_BEFORE_A_PATH = re.compile(r"\s(?=/|[A-Za-z]:\\)")


def syntax_of(text: str) -> Syntax | None:
    """Tell a text's syntax by its first sign. None for pip's requirements, and for an unknown one."""
    if sign := _SIGNS.search(text):
        return Syntax[sign.lastgroup or ""]
    # A table may have lost its header, as to grep. Then its column of versions tells it.
    rows = [row for line in without_noise(text).split("\n") if (row := line.partition("#")[0].strip())]
    if not any(re.search(r"\s\(?\d", row) for row in rows):
        return None
    if all(map(_is_pip_row, rows)):
        return Syntax.PIP_TABLE
    return Syntax.CONDA_LIST if all(map(_CONDA_ROW.fullmatch, rows)) else None


def read_file(path: str | Path, *, skip_steering: bool = False, selection: Selection | None = None) -> Record:
    text, folder = read_text(path), Path(path).parent
    return read_record(text, str(path), folder, skip_steering=skip_steering, selection=selection)


def read_record(
    text: str,
    origin: str = "requirements",
    folder: Path | None = None,
    *,
    skip_steering: bool = False,
    selection: Selection | None = None,
) -> Record:
    """Read a file's text, in any format. ``selection`` is for projects; the rest is as for a document."""
    text = text.replace("\ufeff", "").replace("\r\n", "\n")
    # Only a terminal's output starts a line so. Elsewhere a comment keeps its bytes.
    if re.search(r"(?m)^[ \t]*\x1b\[", text):
        text = _COLOUR.sub("", text)
    # A web page keeps a table's columns with spaces that do not break.
    spaced = text.replace("\xa0", " ")
    syntax = syntax_of(spaced)
    if syntax is None:
        return read_requirements_txt(text, origin, folder, skip_steering=skip_steering)
    if syntax is not Syntax.TOML:
        text = without_noise(spaced)
    if syntax is Syntax.PIP_TABLE:
        lines = (_respelled_row(line.strip()) for line in text.split("\n"))
        return read_requirements_txt("\n".join(lines), origin, folder)
    if syntax is Syntax.CONDA_LIST:
        from agent_torch.record.conda_env import read_export

        return read_export(text, origin, folder)
    return _read_table(text, syntax, origin, folder, selection)


def read_document(
    text: str,
    origin: str = "requirements",
    folder: Path | None = None,
    *,
    of_task: bool = False,
    skip_steering: bool = False,
) -> Document:
    """Read pip's requirements, where no other format will do. Raises InputError.

    origin: the file's name, for messages.
    folder: where its includes start; without one, they are not followed.
    of_task: whether to pass over all that the agent does, such as a ``-r`` file that is absent.
    skip_steering: whether the lines of an earlier ``--steer`` are left out.
    """
    code = re.sub(r"(?m)^[ \t]*#.*", "", text)
    if sign := _SIGNS.search(code):
        found = _DESCRIPTIONS.get(sign.lastgroup or "", "a conda environment export")
        number = code.count("\n", 0, sign.start()) + 1
        raise InputError(
            f"{origin}:{number}: this is {found}, not pip requirements",
            "pip cannot read it here; give that file to agent-torch by itself",
        )
    return read_requirements_txt(text, origin, folder, of_task=of_task, skip_steering=skip_steering)


def _read_table(
    text: str, syntax: Syntax, origin: str, folder: Path | None, selection: Selection | None
) -> Record:
    from agent_torch.record.lock_files import Selection
    from agent_torch.record.sections import parse_json, parse_toml, parse_yaml

    table = {Syntax.TOML: parse_toml, Syntax.JSON: parse_json, Syntax.YAML: parse_yaml}[syntax](text, origin)
    for known in FORMATS:
        if syntax in known.syntaxes and known.recognises(table):
            module, _, name = known.reader.partition(".")
            reader = getattr(importlib.import_module(f"agent_torch.record.{module}"), name)
            record: Record = reader(table, folder, selection or Selection())
            return record
    hints = [FORMATS_HINT, _EXPORT_HINT] if syntax is Syntax.TOML else [FORMATS_HINT]
    raise InputError(f"{origin} is {syntax.name}, but {_UNKNOWN[syntax]}", *hints)


def read_json_list(table: Section, folder: Path | None, _: Selection) -> Document:
    """Read the JSON that ``pip list``, ``uv pip list`` or ``conda list`` prints."""
    from agent_torch.record.conda_env import read_rows

    origin, rows = table.origin, table.tables("packages")
    for number, row in enumerate(rows, 1):
        if not re.fullmatch(r"[\w.~-]+ [\w.+!-]+", f"{row.text('name')} {row.text('version')}", re.ASCII):
            raise InputError(
                f"{origin}: its package number {number} lacks a valid name or version", FORMATS_HINT
            )
    if "build_string" in rows[0]:
        return read_rows(rows, origin, folder)
    keys = ("name", "version", "editable_project_location")
    return read_requirements_txt("\n".join(_pin(*map(row.text, keys)) for row in rows), origin, folder)


def _is_pip_row(text: str) -> bool:
    """Whether it has a name, a version, and at most the paths that the other columns of ``pip list`` hold."""
    row = _PIP_ROW.fullmatch(text)
    return row is not None and not _BEFORE_A_PATH.split(row["rest"])[0].strip(" \t,)")


def _respelled_row(text: str) -> str:
    """Turn a row of ``pip list`` into a requirement. Any other line stays, to be read or reported as one."""
    if _PIP_HEADER.match(text):
        return ""
    row = _PIP_ROW.fullmatch(text)
    if row is None:
        return text
    paths = _BEFORE_A_PATH.split(row["rest"])[1:]
    # With --verbose, every row also tells where it is installed.
    is_editable = paths and not re.search(r"(site|dist)-packages", paths[0])
    return _pin(row["name"], row["version"], paths[0].rstrip(" \t)") if is_editable else "")


def _pin(name: str, version: str, project: str) -> str:
    """Spell a listed package. An editable one keeps its folder, as the index may have a namesake."""
    if not project:
        return f"{name}=={version}"
    path = quote(project.replace("\\", "/").lstrip("/"), safe="/:", errors="replace")
    return f"-e file:///{path}#egg={name}"
