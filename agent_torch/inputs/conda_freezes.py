"""Telling conda's packages from pip's in a list that pip wrote inside a conda environment."""

from __future__ import annotations

from urllib.parse import unquote

import attrs

from agent_torch.facts.conda import is_frozen_from_conda
from agent_torch.facts.mending import is_conda_build, is_part_of_conda
from agent_torch.inputs.bindings import with_lines
from agent_torch.model.line import Document, Line, Provenance


def with_provenance(document: Document) -> Document:
    """Mark the lines that conda has installed, or may have. Without a sign of conda, nothing changes."""
    lines = document.flattened()
    is_export = any(line.provenance is not Provenance.PIP for line in lines)
    is_freeze = not (document.is_declared or document.is_closed) and any(map(_is_a_sign_of_conda, lines))
    if not (is_export or is_freeze):
        return document

    def marked(line: Line) -> Line:
        if line.provenance is not Provenance.PIP:
            return line
        if _is_a_sign_of_conda(line):
            return attrs.evolve(line, provenance=Provenance.CONDA_PYTHON)
        # An export lists conda's packages apart.
        return line if is_export else attrs.evolve(line, provenance=_provenance_in_a_freeze(line))

    return with_lines(document, marked)


def _provenance_in_a_freeze(line: Line) -> Provenance:
    """Any other name may be a private package's, and a suffix names a build that its publisher has."""
    is_plain_pin = line.pin is not None and not line.pin.local
    if is_plain_pin and is_frozen_from_conda(line.name or ""):
        return Provenance.CONDA_PYTHON
    return Provenance.PIP_OR_CONDA


def _is_a_sign_of_conda(line: Line) -> bool:
    if line.url:
        return is_conda_build(unquote(line.url))
    return line.pin is not None and is_part_of_conda(line.name or "")
