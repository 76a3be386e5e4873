"""The ordered substitutions: each line goes to the first that has something to say about it."""

from __future__ import annotations

from typing import Iterator, Mapping, Sequence

import attrs

from agent_torch.facts.stack import in_stack, library_kind
from agent_torch.model.choice import Cap, Choice, Source
from agent_torch.model.credentials import excerpt
from agent_torch.model.entry import Action, Entry, Step, add, drop, keep, replace
from agent_torch.model.findings import Code, Finding, spelled
from agent_torch.model.line import Line, requirement_line
from agent_torch.model.versions import lies_within, overlap
from agent_torch.plan.lines.candidates import CandidateLines, LockedCandidateLines
from agent_torch.plan.lines.index_options import IndexOptions
from agent_torch.plan.lines.library_pins import LibraryPins
from agent_torch.plan.lines.locked import LockedDependencies, LockedLibraries, closure_of, locked_closure_of
from agent_torch.projects import projects_for
from agent_torch.projects.moves import moves_for
from agent_torch.projects.rewriting import RewriteContext, Substitution
from agent_torch.record.line_syntax import is_noise


def substitute(context: RewriteContext, lines: Sequence[Line], mends: Mapping[Line, Entry]) -> list[Entry]:
    """Give an entry for each line, whether it applies or not, and then the lines to add.

    The context has the mended lines in the place of their originals.
    """
    substitutions, active = _substitutions(context), set(context.lines)
    entries = []
    for line in lines:
        if line in mends:
            entries.append(_after_mending(context, substitutions, mends[line]))
        elif line in active:
            entries.append(_entry(context, substitutions, line))
        else:
            entries.append(Entry(Action.KEPT, line, line, applies=False))
    entries += [entry for substitution in substitutions for entry in substitution.additions()]
    # Nothing can follow the release of a torch that does not tell its version.
    if context.choice and context.build is None:
        return entries
    return [attrs.evolve(entry, stage=_step(entry, context.choice)) for entry in entries]


def _substitutions(context: RewriteContext) -> list[Substitution]:
    """Decide which rules hold for this list, and in which order."""
    choice = context.choice
    if context.is_torchless:
        # It installs the same everywhere, so its indexes stay.
        return [LibraryPins(context, None)]
    if choice is None:
        return [LibraryPins(context, None), IndexOptions(context)]
    if context.request.hash_locked:
        closure = locked_closure_of(context, choice)
        return [
            LockedCandidateLines(context, choice),
            LockedDependencies(context, closure) if closure else LockedLibraries(context),
            LibraryPins(context, closure),
            # The hashes may be those of the index's copies of PyPI's files.
            IndexOptions(context, serves_any_line=True),
            CapWarnings(context, choice),
        ]
    has_libraries = any(library_kind(line.name) for line in context.lines)
    return [
        CandidateLines(context, choice),
        MovedPins(context, choice),
        LibraryPins(context, closure_of(context, choice) if has_libraries else None),
        IndexOptions(context),
        Caps(context, choice),
    ]


def _after_mending(context: RewriteContext, substitutions: Sequence[Substitution], mend: Entry) -> Entry:
    if mend.line is None:
        return attrs.evolve(mend, is_mended=True)
    entry = _entry(context, substitutions, mend.line)
    if entry.action is not Action.KEPT:
        return attrs.evolve(entry, original=mend.original)
    return attrs.evolve(mend, finding=entry.finding, candidate=entry.candidate, is_mended=True)


def _entry(context: RewriteContext, substitutions: Sequence[Substitution], line: Line) -> Entry:
    if not line.name and is_noise(line.code):
        message = f"left out {line.location}, which a tool printed: {excerpt(line.code, 80)}"
        return drop(line, "a tool printed this", Code.LINE_MENDED.note(message))
    for substitution in substitutions:
        if entry := substitution.rewrite(line):
            return entry
    for project in projects_for(line, context.query.settings):
        entry = project.rewrite(context, line)
        if entry.action is not Action.KEPT or entry.finding:
            return entry
    return keep(line)


def _step(entry: Entry, choice: Choice | None) -> Step:
    """Tell when an entry is installed."""
    line, candidate = entry.line or entry.original, entry.candidate
    if line is None or not entry.applies:
        return Step.LIST
    if candidate:
        if choice and candidate in choice.spares:
            return Step.SPARE
        if candidate.source is Source.BUILD:
            return Step.BUILD
        if candidate.optional:
            return Step.OPTIONAL
        if candidate.source is Source.WHEEL:
            return Step.STACK
    elif not in_stack(line.name):
        return Step.LIST
    # No stand-in can be made for what has no version yet.
    return Step.LIST if _lacks_a_version(entry.line) else Step.STACK


def _lacks_a_version(line: Line | None) -> bool:
    """Whether only building the line's package, or expanding its variable, would tell its version."""
    if line is None or not line.installs:
        return False
    return line.wheel is None if line.url else "${" in line.versions


class MovedPins(Substitution):
    """Moves the pins of what torch depends on, such as sympy, when its release has moved."""

    def __init__(self, context: RewriteContext, choice: Choice) -> None:
        super().__init__(context)
        moves = moves_for(context.query, choice) if choice.has_moved else ()
        self._moves = {move.name: move for move in moves}

    def rewrite(self, line: Line) -> Entry | None:
        if line.name not in self._moves or line.url:
            return None
        move = self._moves[line.name]
        if not line.conflicts_with(move.versions):
            return None
        new = requirement_line(move.name, spelled("", move.versions), extras=line.extras, marker=line.marker)
        message = f"{line.requirement} does not go with {move.owner}; using {new.requirement}"
        return replace(line, new, f"{move.owner} needs it", Code.VERSION_MOVED.warning(message))


class CapWarnings(Substitution):
    """Warns of a line that breaks a cap: a limit that old releases need and do not declare, as numpy<2."""

    def __init__(self, context: RewriteContext, choice: Choice) -> None:
        super().__init__(context)
        self._caps = {cap.name: cap for cap in reversed(choice.caps)}

    def rewrite(self, line: Line) -> Entry | None:
        if line.name not in self._caps:
            return None
        cap = self._caps[line.name]
        if line.conflicts_with(cap.range):
            message = f"{line.cited} stays, but {cap.reason}; use {cap.name}{cap.range}"
            return keep(line, Code.CONFLICT.warning(message))
        return self._capped(line, cap)

    def _capped(self, line: Line, cap: Cap) -> Entry:
        return keep(line)


class Caps(CapWarnings):
    """Also applies the caps, for a list that is not locked."""

    def additions(self) -> Iterator[Entry]:
        for cap in self._caps.values():
            if cap.name in self.context.requirements or self._is_overruled(cap):
                continue
            if finding := self._rival(cap):
                yield Entry(Action.KEPT, None, None, finding=finding)
            else:
                yield add(requirement_line(cap.name, str(cap.range)), cap.reason)

    def _capped(self, line: Line, cap: Cap) -> Entry:
        allowed = line.allowed
        if allowed is None or line is not self.context.requirements.get(cap.name):
            return keep(line)
        is_narrow = allowed.pins or lies_within(allowed.range, cap.range)
        if is_narrow or self._is_overruled(cap):
            return keep(line)
        if finding := self._rival(cap):
            return keep(line, finding)
        # pip's legacy resolver refuses a second line for one project, so the cap joins the user's.
        versions = f"{spelled('', allowed.range)},{cap.range}".strip(",")
        capped = requirement_line(cap.name, versions, extras=line.extras, marker=line.marker)
        return replace(line, capped, cap.reason)

    def _is_overruled(self, cap: Cap) -> bool:
        return any(line.conflicts_with(cap.range) for line in self.context.lines if line.name == cap.name)

    def _rival(self, cap: Cap) -> Finding | None:
        """The warning for a cap that gives way, because a package needs what it rules out."""
        for dependency in self.context.request.dependencies_on(cap.name):
            if not overlap(dependency.versions, cap.range):
                return Code.CONFLICT.warning(f"{cap.reason}, but {dependency}")
        return None
