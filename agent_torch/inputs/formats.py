"""The way in: from a user's file to a document, by the reader of its format."""

from __future__ import annotations

import re
from pathlib import Path

from agent_torch.inputs.requirements_txt import read_requirements_txt
from agent_torch.model.errors import InputError
from agent_torch.model.files import read_text
from agent_torch.model.line import Document

_CONDA_EXPORT = re.compile(r"[\w.-]+=\d[\w.+!]*=[\w.+-]+|@EXPLICIT|(dependencies|channels):", re.IGNORECASE)
# A table's heading in TOML, or the start of a JSON object.
_PROJECT_FILE = re.compile(r"\[\[?[\w.-]+\]\]?|\{")


def read_file(path: str | Path, *, skip_steering: bool = False) -> Document:
    return read_document(read_text(path), str(path), Path(path).parent, skip_steering=skip_steering)


def read_document(
    text: str,
    origin: str = "requirements",
    folder: Path | None = None,
    *,
    skip_missing: bool = False,
    skip_steering: bool = False,
) -> Document:
    """Read a file's text. Raises InputError for a format that we do not read.

    origin: the file's name, for messages.
    folder: where its includes start; without one, they are not followed.
    skip_missing: whether a ``-r`` file that is absent is passed over, as the agent does.
    skip_steering: whether the lines of an earlier ``--steer`` are left out.
    """
    document = read_requirements_txt(
        text, origin, folder, skip_missing=skip_missing, skip_steering=skip_steering
    )
    for line in document.flattened():
        shown = line.code[:80]
        if _CONDA_EXPORT.fullmatch(line.code):
            raise InputError(
                f"{line.location}: this is a conda environment export, not pip requirements: {shown}",
                "in that environment, run `pip list --format=freeze` and use its output",
            )
        if _PROJECT_FILE.fullmatch(line.code):
            raise InputError(
                f"{line.location}: this is a project or lock file, not pip requirements: {shown}",
                "export it first, as with `uv export` or `poetry export`",
            )
    return document
