"""Pins of what torch depends on, such as sympy, which follow when its release moves."""

from __future__ import annotations

from agent_torch.model.choice import Choice
from agent_torch.model.entry import Entry, replace
from agent_torch.model.findings import Code, spelled
from agent_torch.model.line import Line, requirement_line
from agent_torch.projects.base import Context, Substitution


class MovedPins(Substitution):
    def __init__(self, context: Context, choice: Choice) -> None:
        super().__init__(context)
        self._moves = {need.name: need for need in choice.moves}

    def rewrite(self, line: Line) -> Entry | None:
        move = self._moves.get(line.name or "")
        if move is None or line.url or not line.conflicts_with(move.versions):
            return None
        new = requirement_line(move.name, spelled("", move.versions), extras=line.extras, marker=line.marker)
        message = f"{line.requirement} does not go with {move.owner}; using {new.requirement}"
        return replace(line, new, f"{move.owner} needs it", Code.VERSION_MOVED.warning(message))
