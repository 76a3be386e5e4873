"""The ordered substitutions. A new one is a small module and a line in ``SUBSTITUTIONS``."""

from __future__ import annotations

from agent_torch.inputs.line import Line
from agent_torch.requirements.edit import Context, Edit, Substitution
from agent_torch.requirements.substitutions.caps import Caps
from agent_torch.requirements.substitutions.compiled import CompiledElsewhere
from agent_torch.requirements.substitutions.index_options import IndexOptions
from agent_torch.requirements.substitutions.locked import LockedNeeds
from agent_torch.requirements.substitutions.picks import Picks
from agent_torch.requirements.substitutions.pyg import PyG
from agent_torch.requirements.substitutions.runtime_pins import RuntimePins
from agent_torch.requirements.substitutions.triton import OtherTritons
from agent_torch.requirements.substitutions.xla import OtherXlaRuntimes

SUBSTITUTIONS: tuple[type[Substitution], ...] = (
    Picks,
    LockedNeeds,
    OtherTritons,
    OtherXlaRuntimes,
    RuntimePins,
    Caps,
    IndexOptions,
    PyG,
    CompiledElsewhere,
)


def substitute(context: Context) -> tuple[dict[Line, Edit], list[Edit]]:
    """The edit of each line that one of them matches, and the lines to add."""
    substitutions = [kind(context) for kind in SUBSTITUTIONS]
    edits = {}
    for line in context.lines:
        if substitution := next((each for each in substitutions if each.match(line)), None):
            edits[line] = substitution.replace(line)
    return edits, [edit for substitution in substitutions for edit in substitution.additions()]
