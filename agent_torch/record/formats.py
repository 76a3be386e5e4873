"""The way in: from a user's file to a record, by the reader of its format. The content tells which.

The other formats' readers are imported only for their files, as most runs read none.
"""

from __future__ import annotations

import enum
import re
from pathlib import Path
from typing import TYPE_CHECKING

from agent_torch.model.errors import InputError
from agent_torch.model.files import read_text
from agent_torch.model.line import Document, Record
from agent_torch.record import pip_list
from agent_torch.record.line_syntax import FORMATS, without_noise
from agent_torch.record.requirements_txt import read_requirements_txt

if TYPE_CHECKING:
    from agent_torch.record.lock_files import Selection

_CONDA_LISTS = (
    r"([\w.-]+=\d[\w.+!]*=[\w.+-]+|@EXPLICIT)[ \t]*$",
    r"(# packages in environment at |List of packages in environment: |(# *)?Name +Version +Build\b)",
    r"\S+/(noarch|(linux|osx|win)-\w+)(/[^\s/]+\.(conda|tar\.bz2)(#\S*)?|::[\w.+!-]+)[ \t]*$",
)
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_CONDA_ROW = re.compile(r"[\w.-]+\s+\w[\w.+!]*\s+([\w.+]+|<pip>)(\s+\S+)?")


class Syntax(enum.Enum):
    """Each value finds a line that only files of that syntax have."""

    TOML = r"""\[\[?[ \t]*[\w"'][\w."' -]*\]\]?[ \t]*(#.*)?$|(lock-version|requires-python) *="""
    JSON = r"""(\[\s*)?\{\s*"\w"""
    CONDA_YAML = r"""["']?(dependencies|channels)["']?[ \t]*:"""
    CONDA_LIST = "|".join(_CONDA_LISTS)
    PIP_TABLE = pip_list.HEADER


_KINDS = {
    Syntax.TOML: "a project or lock file",
    Syntax.JSON: "JSON",
    Syntax.PIP_TABLE: "the table of `pip list`",
}
_ANY_SIGN = "|".join(f"(?P<{syntax.name}>{syntax.value})" for syntax in Syntax)
_SIGNS = re.compile(f"^[ \t]*(?:{_ANY_SIGN})", re.MULTILINE)


def syntax_of(text: str) -> Syntax | None:
    """Tell a text's syntax by its first sign. None for pip's requirements, and for an unknown one."""
    if sign := _SIGNS.search(text):
        return Syntax[sign.lastgroup or ""]
    # A table that has lost its header, as to grep.
    rows = [row for line in without_noise(text).split("\n") if (row := line.partition("#")[0].strip())]
    if rows and all(map(pip_list.is_row, rows)):
        return Syntax.PIP_TABLE
    has_versions = any(re.search(r"\s\d", row) for row in rows)
    return Syntax.CONDA_LIST if has_versions and all(map(_CONDA_ROW.fullmatch, rows)) else None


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
    if syntax is Syntax.TOML:
        return _read_toml(text, origin, folder, selection)
    text = without_noise(spaced)
    if syntax is Syntax.PIP_TABLE:
        return read_requirements_txt(pip_list.requirements_in_table(text), origin, folder)
    if syntax is Syntax.JSON:
        return _read_json(text, origin, folder)

    from agent_torch.record.conda_env import read_environment, read_export
    from agent_torch.record.sections import parse_yaml

    if syntax is Syntax.CONDA_LIST:
        return read_export(text, origin, folder)
    table = parse_yaml(text, origin)
    if not table.holds("dependencies", list):
        raise InputError(f"{origin} is YAML, but has no list of conda's dependencies", FORMATS)
    return read_environment(table, folder)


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
        kind = _KINDS.get(Syntax[sign.lastgroup or ""], "a conda environment export")
        number = code.count("\n", 0, sign.start()) + 1
        raise InputError(
            f"{origin}:{number}: this is {kind}, not pip requirements",
            "pip cannot read it here; give that file to agent-torch by itself",
        )
    return read_requirements_txt(text, origin, folder, of_task=of_task, skip_steering=skip_steering)


def _read_json(text: str, origin: str, folder: Path | None) -> Document:
    from agent_torch.record.conda_env import read_environment, read_rows
    from agent_torch.record.sections import parse_json

    table = parse_json(text, origin, list_as="packages")
    if table.holds("dependencies", list):
        return read_environment(table, folder)
    rows = table.tables("packages") if table.holds("packages", list) else []
    if not rows:
        raise InputError(f"{origin} is JSON, but not a list of requirements or packages", FORMATS)
    for number, row in enumerate(rows, 1):
        if not re.fullmatch(r"[\w.~-]+ [\w.+!-]+", f"{row.text('name')} {row.text('version')}", re.ASCII):
            raise InputError(f"{origin}: its package number {number} lacks a valid name or version", FORMATS)
    if "build_string" in rows[0]:
        return read_rows(rows, origin, folder)
    return read_requirements_txt(pip_list.requirements_in_json(rows), origin, folder)


def _read_toml(text: str, origin: str, folder: Path | None, selection: Selection | None) -> Record:
    from agent_torch.record.lock_files import Selection
    from agent_torch.record.poetry_lock import PoetryLock
    from agent_torch.record.pylock import PyLock
    from agent_torch.record.pyproject import PyProject
    from agent_torch.record.sections import parse_toml
    from agent_torch.record.uv_lock import UvLock

    table, selection = parse_toml(text, origin), selection or Selection()
    if "lock-version" in table:
        return PyLock(table, folder, selection)
    if "content-hash" in table.table("metadata"):
        return PoetryLock(table, folder, selection)
    is_standard_project = "project" in table or "dependency-groups" in table
    if is_standard_project or "poetry" in table.table("tool"):
        return PyProject(table, folder, selection)
    if "version" in table and "requires-python" in table:
        return UvLock(table, folder, selection)
    raise InputError(
        f"{origin} is TOML, but no project or lock file that lists its dependencies as we read them",
        FORMATS,
        "other tools can export one, as with `pdm export` or `pipenv requirements`",
    )
