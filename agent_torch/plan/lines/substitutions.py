"""The ordered substitutions: each line goes to the first that has something to say about it."""

from __future__ import annotations

from typing import Iterator, Mapping, Sequence

import attrs

from agent_torch.compat.hardware import may_run
from agent_torch.facts.stack import PROJECTS, in_stack, library_kind
from agent_torch.model.choice import Candidate, Cap, Choice, Source
from agent_torch.model.credentials import excerpt
from agent_torch.model.entry import Action, Entry, Step, add, drop, keep, replace
from agent_torch.model.findings import Code, Finding, spelled
from agent_torch.model.line import Line, Option, option_line, requirement_line
from agent_torch.model.settings import DEFAULT_INDEX_URL
from agent_torch.model.versions import Backend, backend_named, lies_within, overlap
from agent_torch.plan.lines.candidates import CandidateLines, LockedCandidateLines
from agent_torch.plan.lines.library_pins import LibraryPins
from agent_torch.plan.lines.locked import LockedDependencies, closure_of, locked_closure_of
from agent_torch.projects import projects_for
from agent_torch.projects.moves import moves_for
from agent_torch.projects.rewriting import RewriteContext, Substitution
from agent_torch.record.line_syntax import is_noise
from agent_torch.record.locations import on_index, on_pytorch_host, source_options

# The index has a build of each for every back end, and we do not choose it.
_FOUND_BY_THE_INSTALLER = {name for row in PROJECTS for name in row.on_the_index}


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
    spares = context.choice.spares if context.choice else ()
    return [attrs.evolve(entry, stage=_step(entry, spares)) if entry.applies else entry for entry in entries]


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
            *([LockedDependencies(context, closure)] if closure else []),
            LibraryPins(context, closure),
            # The hashes may be those of the index's copies of PyPI's files.
            IndexOptions(context, serves_any_line=True),
            Caps(context, choice, only_warns=True),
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


def _step(entry: Entry, spares: Sequence[Candidate]) -> Step:
    """Tell when an entry is installed."""
    if candidate := entry.candidate:
        if candidate in spares:
            return Step.SPARE
        if candidate.source is Source.BUILD:
            return Step.BUILD
        if candidate.optional:
            return Step.OPTIONAL
        if candidate.source is Source.WHEEL:
            return Step.STACK
    elif not in_stack(entry.line.name if entry.line else entry.name):
        return Step.LIST
    # No stand-in can be made for what has no version yet.
    return Step.LIST if entry.line and _lacks_a_version(entry.line) else Step.STACK


def _lacks_a_version(line: Line) -> bool:
    """Whether only building the line's package, or expanding its variable, would tell its version."""
    if not line.installs:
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


class Caps(Substitution):
    """Applies the limits that old releases need and do not declare, and warns of a line that breaks one."""

    def __init__(self, context: RewriteContext, choice: Choice, *, only_warns: bool = False) -> None:
        super().__init__(context)
        self._caps = {cap.name: cap for cap in reversed(choice.caps)}
        overruled = {line.name for line in context.lines if self._breaks_a_cap(line)}
        applied = () if only_warns else (name for name in self._caps if name not in overruled)
        # For each cap that applies, the line that it joins, if there is one.
        self._lines = {name: context.requirements.get(name) for name in applied}

    def rewrite(self, line: Line) -> Entry | None:
        cap = self._caps.get(line.name)
        if cap is None:
            return None
        if self._breaks_a_cap(line):
            message = f"{line.cited} stays, but {cap.reason}; use {cap.name}{cap.range}"
            return keep(line, Code.CONFLICT.warning(message))
        return self._capped(line, cap) if line is self._lines.get(cap.name) else keep(line)

    def additions(self) -> Iterator[Entry]:
        for cap in (self._caps[name] for name, line in self._lines.items() if line is None):
            if finding := self._rival(cap):
                yield Entry(Action.KEPT, None, None, finding=finding)
            else:
                yield add(requirement_line(cap.name, str(cap.range)), cap.reason)

    def _capped(self, line: Line, cap: Cap) -> Entry:
        allowed = line.allowed
        if allowed is None or lies_within(allowed.specifier, cap.range):
            return keep(line)
        if finding := self._rival(cap):
            return keep(line, finding)
        # pip's legacy resolver refuses a second line for one project, so the cap joins the user's.
        versions = f"{spelled('', allowed.range)},{cap.range}".strip(",")
        capped = requirement_line(cap.name, versions, extras=line.extras, marker=line.marker)
        return replace(line, capped, cap.reason)

    def _breaks_a_cap(self, line: Line) -> bool:
        return line.name in self._caps and line.conflicts_with(self._caps[line.name].range)

    def _rival(self, cap: Cap) -> Finding | None:
        """Warn of a cap that gives way, because a package needs what it rules out."""
        for dependency in self.context.request.dependencies_on(cap.name):
            if not overlap(dependency.versions, cap.range):
                return Code.CONFLICT.warning(f"{cap.reason}, but {dependency}")
        return None


class IndexOptions(Substitution):
    """Drops or repoints the options that lead to another back end's index, or past the mirror.

    serves_any_line: whether the index may have to supply any package, and not only those built for it.
    """

    def __init__(self, context: RewriteContext, *, serves_any_line: bool = False) -> None:
        super().__init__(context)
        candidates = context.choice.candidates if context.choice else ()
        self._pages = [candidate.page for candidate in candidates if candidate.page]
        # `--index-url` would shut PyPI out.
        self._needs_pypi = any(candidate.source in (Source.PYPI, Source.PAGE) for candidate in candidates)
        self._needs_the_index = serves_any_line or bool(_FOUND_BY_THE_INSTALLER & context.request.projects)

    def rewrite(self, line: Line) -> Entry | None:
        if self.context.torch_source is Source.OWN:
            return None
        stale = list(filter(self._is_stale, source_options([line])))
        if not stale:
            return None
        options = (self._repointed(option) if option in stale else option for option in line.options)
        # What looks like a marker is only words to pip, and it ignores them.
        kept = [option for option in filter(None, options) if option.name.startswith("-")]
        reason = f"{self.context.torch} does not come from there"
        return replace(line, option_line(*kept), reason) if kept else drop(line, reason)

    def _is_stale(self, option: Option) -> bool:
        """Whether an option must go. One that supplies a team's package stays, lest a namesake come."""
        return self._misleads(option) and not self.context.holds_private_packages(option, self.context.lines)

    def _misleads(self, option: Option) -> bool:
        """Whether it shuts PyPI out, goes past the mirror, or names another back end."""
        settings, url = self.context.query.settings, option.value
        if not on_index(url, settings):
            return False
        if url in map(self.context.authorized, self._pages):
            return False
        if option.name == "--index-url" and self._needs_pypi:
            return True
        if DEFAULT_INDEX_URL not in settings.index_url and on_pytorch_host(url):
            return True
        named = _backend_in(url)
        return named not in (None, self._instead_of(named))

    def _instead_of(self, named: Backend | None) -> Backend | None:
        """Find the back end that an option should name. Until torch is chosen, any that runs here will do."""
        query = self.context.query
        if self.context.choice:
            return self.context.backend
        if query.forced:
            return query.forced
        if query.kind in ("cpu", "xpu"):
            return Backend(query.kind)
        return named if named and may_run(named, query.worker) else None

    def _repointed(self, option: Option) -> Option | None:
        """Name the right folder, if another line needs the index. PyPI has the rest, and newer."""
        index, named = self.context.query.settings.index_url[0], _backend_in(option.value)
        if option.name == "--find-links" or "://" not in index:
            return None
        backend = self._instead_of(named)
        if backend is None:
            return None
        is_only_unmirrored = self.context.choice is None and backend == named
        if not (self._needs_the_index or is_only_unmirrored):
            return None
        if _backend_in(index) is None:
            index += f"/nightly/{backend}" if "/nightly" in option.value else f"/{backend}"
        name = "--extra-index-url" if self._needs_pypi else option.name
        return Option(name, index) if _backend_in(index) == backend else None


def _backend_in(url: str) -> Backend | None:
    """Find the back end of the last folder in a URL that names one."""
    folders = url.partition("://")[2].split("/")[1:]
    return next(filter(None, map(backend_named, reversed(folders))), None)
