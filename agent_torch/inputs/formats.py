"""The way in: from a user's file to a record, by the reader of its format. The content tells which.

The other formats' readers are imported only for their files, as most runs read none.
"""

from __future__ import annotations

import enum
import re
from pathlib import Path
from typing import TYPE_CHECKING

from agent_torch.inputs.requirements_txt import read_requirements_txt
from agent_torch.model.credentials import excerpt
from agent_torch.model.errors import InputError
from agent_torch.model.files import read_text
from agent_torch.model.line import Document, Line, Record

if TYPE_CHECKING:
    from agent_torch.inputs.lock_files import Selection

_FORMATS = (
    "give pip requirements, uv.lock, poetry.lock, pylock.toml, pyproject.toml, "
    "or conda's environment.yml or list"
)


class Syntax(enum.Enum):
    """Each value finds a line that only files of that syntax have."""

    CONDA_YAML = r"""["']?(dependencies|channels)["']?[ \t]*:"""
    TOML = r"""[ \t]*\[\[?[ \t]*[\w"'][\w."' -]*\]\]?[ \t]*(#.*)?$|(lock-version|requires-python) *="""
    CONDA_LIST = r"[ \t]*([\w.-]+=\d[\w.+!]*=[\w.+-]+|@EXPLICIT)[ \t]*$|# packages in environment at "


def syntax_of(text: str) -> Syntax | None:
    """Tell a text's syntax. None for pip's requirements, and for any that we do not know."""
    return next((each for each in Syntax if re.search(f"^(?:{each.value})", text, re.MULTILINE)), None)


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
    syntax = syntax_of(text)
    if syntax is None:
        return read_document(text, origin, folder, skip_steering=skip_steering)
    if syntax is Syntax.TOML:
        return _read_toml(text, origin, folder, selection)

    from agent_torch.inputs.conda_env import read_environment, read_export
    from agent_torch.inputs.sections import parse_yaml

    if syntax is Syntax.CONDA_LIST:
        return read_export(text, origin, folder)
    table = parse_yaml(text, origin)
    if not table.holds("dependencies", list):
        raise InputError(f"{origin} is YAML, but has no list of conda's dependencies", _FORMATS)
    return read_environment(table, folder)


def read_document(
    text: str,
    origin: str = "requirements",
    folder: Path | None = None,
    *,
    skip_missing: bool = False,
    skip_steering: bool = False,
) -> Document:
    """Read pip's requirements. Raises InputError for what plainly is something else.

    origin: the file's name, for messages.
    folder: where its includes start; without one, they are not followed.
    skip_missing: whether a ``-r`` file that is absent is passed over, as the agent does.
    skip_steering: whether the lines of an earlier ``--steer`` are left out.
    """
    document = read_requirements_txt(
        text, origin, folder, skip_missing=skip_missing, skip_steering=skip_steering
    )
    lines = document.flattened()
    for line in lines:
        if syntax := syntax_of(line.code):
            kind = "a project or lock file" if syntax is Syntax.TOML else "a conda environment export"
            raise InputError(
                f"{line.location}: this is {kind}, not pip requirements: {excerpt(line.code, 80)}",
                "pip cannot read it here; give that file to agent-torch by itself",
            )
    # One bad line among good ones is the installer's to report.
    foreign = [line for line in lines if _is_foreign(line)]
    if foreign and (lines[0].code.startswith(("{", "[", "<")) or len(foreign) > max(1, len(lines) / 2)):
        raise InputError(
            f"{foreign[0].location}: this is not a list of requirements: {excerpt(foreign[0].code, 80)}",
            _FORMATS,
        )
    return document


def _is_foreign(line: Line) -> bool:
    """Whether it looks like no line that any pip has read or written."""
    needs_no_name = line.is_options or line.url or line.code.startswith("==")
    if needs_no_name or "${" in line.code:
        return False
    # Old freezes have versions that only old pips read.
    return not line.name or (line.allowed is None and not re.fullmatch(r"===?\s*\S*", line.versions))


def _read_toml(text: str, origin: str, folder: Path | None, selection: Selection | None) -> Record:
    from agent_torch.inputs.lock_files import Selection
    from agent_torch.inputs.poetry_lock import PoetryLock
    from agent_torch.inputs.pylock import PyLock
    from agent_torch.inputs.pyproject import PyProject
    from agent_torch.inputs.sections import parse_toml
    from agent_torch.inputs.uv_lock import UvLock

    table, selection = parse_toml(text, origin), selection or Selection()
    if "lock-version" in table:
        return PyLock(table, folder, selection)
    if "content-hash" in table.table("metadata"):
        return PoetryLock(table, folder, selection)
    if "project" in table or "dependency-groups" in table or "poetry" in table.table("tool"):
        return PyProject(table, folder, selection)
    if "version" in table and "requires-python" in table:
        return UvLock(table, folder, selection)
    raise InputError(
        f"{origin} is TOML, but no project or lock file that lists its dependencies as we read them",
        _FORMATS,
        "other tools can export one, as with `pdm export` or `pipenv requirements`",
    )
