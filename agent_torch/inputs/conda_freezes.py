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
    # An export lists conda's packages apart, so its other lines are pip's.
    if any(line.provenance is not Provenance.PIP for line in lines):
        return with_lines(document, _marked_in_an_export)
    if document.is_declared or document.is_closed:
        return document
    return with_lines(document, _marked_in_a_freeze) if any(map(_is_a_sign_of_conda, lines)) else document


def _marked_in_an_export(line: Line) -> Line:
    if line.provenance is Provenance.PIP and _is_a_sign_of_conda(line):
        return attrs.evolve(line, provenance=Provenance.CONDA_PYTHON)
    return line


def _marked_in_a_freeze(line: Line) -> Line:
    is_condas = _is_a_sign_of_conda(line) or _is_usually_condas(line)
    return attrs.evolve(line, provenance=Provenance.CONDA_PYTHON if is_condas else Provenance.PIP_OR_CONDA)


def _is_usually_condas(line: Line) -> bool:
    """Whether it pins a name that the facts know. Any other may be a private package's."""
    # A suffix names a build that its publisher has.
    if line.pin is None or line.suffix:
        return False
    return is_frozen_from_conda(line.name or "")


def _is_a_sign_of_conda(line: Line) -> bool:
    if line.url:
        return is_conda_build(unquote(line.url))
    return line.pin is not None and is_part_of_conda(line.name or "")
