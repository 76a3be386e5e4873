"""What a plan does with one line."""

from __future__ import annotations

import enum

import attrs

from agent_torch.model.choice import Candidate
from agent_torch.model.findings import Finding, StrEnum
from agent_torch.model.line import Line


class Action(StrEnum):
    KEPT = "kept"
    REPLACED = "replaced"
    DROPPED = "dropped"
    ADDED = "added"


class Step(enum.Enum):
    """An entry's part in an install."""

    LIST = enum.auto()  # It is resolved as it is written.
    STACK = enum.auto()  # It follows torch's release, once that is known.
    BUILD = enum.auto()  # From source, against the stack.
    OPTIONAL = enum.auto()  # It is left out if it cannot be resolved.
    SPARE = enum.auto()  # Only by an installer that is given the text. We leave it out.


@attrs.frozen
class Entry:
    """A line of the user's, or a line of ours, and what becomes of it.

    original: None for an added line.
    line: what the installer gets; None for a dropped line.
    candidate: the package of the choice that the line is there for.
    applies: false for a line whose marker does not hold on the worker. It stays as it is.
    is_mended: whether the line could not have installed as it was, which a finding of the plan tells.
    """

    action: Action
    original: Line | None
    line: Line | None
    reason: str = ""
    finding: Finding | None = None
    candidate: Candidate | None = None
    stage: Step = Step.LIST
    applies: bool = True
    is_mended: bool = False

    @property
    def name(self) -> str:
        """The project that the line is about, as the user spelled it; empty for options."""
        line = self.original or self.line
        return line.name if line else ""


def keep(line: Line, finding: Finding | None = None) -> Entry:
    return Entry(Action.KEPT, line, line, finding=finding)


def drop(line: Line, reason: str, finding: Finding | None = None) -> Entry:
    return Entry(Action.DROPPED, line, None, reason, finding)


def replace(line: Line, new: Line, reason: str, finding: Finding | None = None) -> Entry:
    if new.code == line.code:
        return keep(line, finding)
    # The user's comment stays with the original.
    comment = "" if new.comment == line.comment else new.comment
    index = "" if new.url else line.index
    new = attrs.evolve(new, constraint=line.constraint, comment=comment, index=index)
    return Entry(Action.REPLACED, line, new, reason, finding)


def add(line: Line, reason: str, finding: Finding | None = None) -> Entry:
    return Entry(Action.ADDED, None, line, reason, finding)
