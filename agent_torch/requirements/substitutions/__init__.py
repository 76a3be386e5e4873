"""The ordered substitutions: each line goes to the first that has something to say about it."""

from __future__ import annotations

from typing import Mapping, Sequence

import attrs

from agent_torch.facts.stack import in_stack, library_kind
from agent_torch.inputs.noise import is_noise
from agent_torch.model.choice import Choice, Source
from agent_torch.model.credentials import excerpt
from agent_torch.model.entry import Action, Entry, Stage, drop, keep
from agent_torch.model.findings import Code
from agent_torch.model.line import Line
from agent_torch.projects import projects_for
from agent_torch.projects.base import Context, Substitution
from agent_torch.requirements.substitutions.caps import Caps
from agent_torch.requirements.substitutions.index_options import IndexOptions
from agent_torch.requirements.substitutions.library_pins import LibraryPins
from agent_torch.requirements.substitutions.moved_pins import MovedPins
from agent_torch.requirements.substitutions.picks import Picks


def substitute(context: Context, lines: Sequence[Line], mends: Mapping[Line, Entry]) -> list[Entry]:
    """An entry for each line, whether it applies or not, and then the lines to add.

    The context has the mended lines in the place of their originals.
    """
    substitutions, active, entries = _substitutions(context), set(context.lines), []
    for line in lines:
        if line in mends:
            entries.append(_after_mending(context, substitutions, mends[line]))
        elif line in active:
            entries.append(_entry(context, substitutions, line))
        else:
            entries.append(Entry(Action.KEPT, line, line, applies=False))
    entries += [entry for substitution in substitutions for entry in substitution.additions()]
    return [_staged(entry, context.choice) for entry in entries]


def _after_mending(context: Context, substitutions: Sequence[Substitution], mend: Entry) -> Entry:
    entry = _entry(context, substitutions, mend.line) if mend.line else mend
    if entry is not mend and entry.action is not Action.KEPT:
        return attrs.evolve(entry, original=mend.original)
    return attrs.evolve(mend, finding=entry.finding, pick=entry.pick, is_mended=True)


def _substitutions(context: Context) -> list[Substitution]:
    choice, locked = context.choice, context.request.hash_locked
    if choice is None:
        return [LibraryPins(context, None), IndexOptions(context)]
    if not (locked or any(library_kind(line.name) for line in context.lines)):
        return [
            Picks(context, choice),
            MovedPins(context, choice),
            IndexOptions(context),
            Caps(context, choice),
        ]
    # Only freezes and locked files get here, so other runs need not load it.
    from agent_torch.requirements.locked import LockedNeeds, closure_of

    closure = closure_of(context, choice)
    needs = LockedNeeds(context, closure) if locked else MovedPins(context, choice)
    return [
        Picks(context, choice),
        needs,
        LibraryPins(context, closure),
        IndexOptions(context),
        Caps(context, choice),
    ]


def _entry(context: Context, substitutions: Sequence[Substitution], line: Line) -> Entry:
    if line.name is None and is_noise(line.code):
        note = Code.LINE_MENDED.note(
            f"left out {line.location}, which a tool printed: {excerpt(line.code, 80)}"
        )
        return drop(line, "a tool printed this", note)
    for substitution in substitutions:
        if entry := substitution.rewrite(line):
            return entry
    for project in projects_for(line, context.query.settings):
        entry = project.rewrite(context, line)
        if entry.action is not Action.KEPT or entry.finding:
            return entry
    return keep(line)


def _staged(entry: Entry, choice: Choice | None) -> Entry:
    """Say when the entry is installed. No stand-in can be made for what has no version until it is built."""
    line = entry.line or entry.original
    if (choice and choice.build is None) or line is None or not entry.applies:
        return entry
    if choice and entry.pick in choice.spares:
        return attrs.evolve(entry, stage=Stage.SPARE)
    if entry.pick and entry.pick.source is Source.BUILD:
        return attrs.evolve(entry, stage=Stage.BUILD)
    if entry.pick and entry.pick.optional:
        return attrs.evolve(entry, stage=Stage.OPTIONAL)
    is_built = "${" in line.versions or (line.url is not None and line.wheel is None)
    if is_built and entry.line and line.installs and not (entry.pick and entry.pick.source is Source.WHEEL):
        return entry
    return attrs.evolve(entry, stage=Stage.STACK) if entry.pick or in_stack(line.name) else entry
