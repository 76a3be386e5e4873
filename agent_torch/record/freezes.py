"""What a freeze tells of its machine: the build that its libraries came with, and what conda installed."""

from __future__ import annotations

import collections
import re
from typing import Collection, Mapping, Sequence
from urllib.parse import unquote

import attrs

from agent_torch.facts.conda import is_frozen_from_conda
from agent_torch.facts.mending import is_conda_build, is_part_of_conda
from agent_torch.facts.stack import (
    FAMILY,
    comes_only_with_xpu,
    is_torchs_library,
    library_kind,
    library_users,
    toolkit_with,
)
from agent_torch.model.labels import Label, label_in, label_of
from agent_torch.model.line import Document, Line, Provenance
from agent_torch.model.versions import Backend
from agent_torch.record.bindings import with_lines


def may_use_torchs_libraries(name: str) -> bool:
    """Whether a project is known to need one of them without an extra."""
    return any(re.fullmatch(user, name) for user in library_users(locked=True))


def backend_of_runtime_pins(lines: Sequence[Line]) -> Backend | None:
    """Tell the back end by a vote of the pinned libraries: another framework may have brought its own."""
    votes = collections.Counter(filter(None, map(toolkit_of, lines)))
    if votes:
        return Backend("cuda", votes.most_common(1)[0][0])
    return Backend("xpu") if any(comes_only_with_xpu(line.name) for line in lines) else None


def backend_of_other_lines(lines: Sequence[Line]) -> Backend | None:
    """Find the CUDA that a compiled package's page, wheel or suffix names."""
    for line in lines:
        if _comes_with_torch(line.name):
            continue
        pages = (label for label in map(label_in, line.values("--find-links")) if label.torch)
        for label in (*pages, label_of_line(line)):
            if label.cuda:
                return label.cuda
    return None


def label_of_line(line: Line) -> Label:
    """Read what a line's wheel or suffix says of the torch that it was built for."""
    if wheel := line.wheel:
        return label_of(wheel)
    return label_in(line.versions.partition("+")[2]) if "+" in line.versions else Label()


def toolkit_of(line: Line) -> tuple[int, ...] | None:
    """Find the CUDA toolkit that a pinned library belongs to, if its version tells."""
    version = line.pin if library_kind(line.name) == "cuda" else None
    return toolkit_with(line.name, version) if version else None


class Users:
    """Which listed projects need a library, according to the ``# via`` comments and the facts."""

    def __init__(self, requirements: Mapping[str, Line], *, gone: Collection[str], locked: bool) -> None:
        """``gone``: listed projects that will not be installed as they are listed."""
        self._requirements, self._gone = requirements, gone
        spellings = [
            spelling
            for name, line in requirements.items()
            if name not in gone
            for spelling in (name, *(f"{name}[{extra}]" for extra in line.extras))
        ]
        self._known = [
            (spelling, re.compile(packages))
            for user, packages in library_users(locked=locked).items()
            if (spelling := next(filter(re.compile(user).fullmatch, spellings), None))
        ]

    def of(self, name: str) -> str | None:
        """Name one project that needs the package directly, and is no part of torch's own runtime."""
        if known := next((user for user, packages in self._known if packages.fullmatch(name)), None):
            return known
        via = self._requirements[name].via if name in self._requirements else ()
        # Beside a project, `-r requirements.in` may only mean that the input was a freeze.
        projects = [user for user in via if not user.startswith("-")]
        if via and not projects:
            return "the file's author"
        users = (user for user in projects if user not in self._gone)
        return next((user for user in users if not _comes_with_torch(user)), None)


def _comes_with_torch(name: str) -> bool:
    return name in FAMILY or is_torchs_library(name)


def with_provenance(document: Document) -> Document:
    """Mark the lines that conda has installed, or may have. Without a sign of conda, nothing changes."""
    lines = document.flattened()
    # An export lists conda's packages apart, so its other lines are pip's.
    if any(line.provenance is not Provenance.PIP for line in lines):
        return with_lines(document, _marked_in_an_export)
    if document.is_declared:
        return document
    return with_lines(document, _marked_in_a_freeze) if any(map(_is_a_sign_of_conda, lines)) else document


def _marked_in_an_export(line: Line) -> Line:
    if line.provenance is Provenance.PIP and _is_a_sign_of_conda(line):
        return attrs.evolve(line, provenance=Provenance.CONDA_PYTHON)
    return line


def _marked_in_a_freeze(line: Line) -> Line:
    # An unknown name may be a private package's, and a suffix names a build that its publisher has.
    is_plain_pin = line.pin is not None and not line.suffix
    is_condas = _is_a_sign_of_conda(line) or (is_plain_pin and is_frozen_from_conda(line.name))
    return attrs.evolve(line, provenance=Provenance.CONDA_PYTHON if is_condas else Provenance.PIP_OR_CONDA)


def _is_a_sign_of_conda(line: Line) -> bool:
    if line.url:
        return is_conda_build(unquote(line.url))
    return line.pin is not None and is_part_of_conda(line.name)
