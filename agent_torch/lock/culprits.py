"""Finding the lines that keep a list from resolving, by resolving parts of it.

uv's explanation is quoted, and suggests what to try first. No verdict rests on its wording.
"""

from __future__ import annotations

import re
from typing import Collection, Mapping, Protocol, Sequence

import attrs

from agent_torch.environment.uv import NoSolution
from agent_torch.facts.stack import CHOSEN
from agent_torch.lock.resolver import Pin, Resolver, SourceDown, names_in
from agent_torch.model.errors import AgentTorchError, uninstallable
from agent_torch.model.findings import spelled
from agent_torch.model.line import Line, Provenance, requirement_line
from agent_torch.model.versions import STAND_IN_SUFFIX
from agent_torch.plan import Plan
from agent_torch.record.line_syntax import parse_line
from agent_torch.record.locations import is_elsewhere, path_at

_CLAUSE = r"(?:[=!~]=|[<>]=?)\d[\w.*+!]*"
_RANGED = rf"([A-Za-z][\w.-]*)(?:\[[\w,-]*\]|\{{[^}}]*\}})*((?:,?{_CLAUSE})*)"
_MENTION = re.compile(rf"`([\w.-]+)`|{_RANGED}")
_DEPENDENCY = re.compile(rf"depends? on {_RANGED}")
_SERIES = re.compile(r"==\d+\.[\d.]+\*")
_MENTIONS_TRIED = 16
_QUOTED_CHARACTERS = 600
_HINT = "change or remove each; if it is on an index of your own, name that in pip's or uv's settings"
_XLA_HINT = "put the runtime on the installer's index, or set xla: off to leave the TPU idle"


class Solve(Protocol):
    def __call__(self, lines: Sequence[Line], excluded: Collection[str], *, tolerant: bool) -> list[Pin]:
        """Resolve a part of the list. If ``tolerant``, its pins overrule its packages, as in legacy pip."""


@attrs.define
class Diagnosis:
    """What became of a list.

    pins: all that the rest of it resolves to.
    unavailable: the lines that fail even alone.
    conflicting: the lines that fail only beside others, even if the list's pins overrule its packages.
    overruled: the failure that those pins have overruled, if there was one.
    sdists: the projects that only a source build could tell more about.
    """

    pins: Sequence[Pin] = ()
    unavailable: dict[Line, NoSolution] = attrs.field(factory=dict)
    conflicting: dict[Line, NoSolution] = attrs.field(factory=dict)
    overruled: NoSolution | None = None
    sdists: set[str] = attrs.field(factory=set)


class CulpritSearch:
    """Resolves one list, and narrows a failure down to its lines.

    tolerant: whether the list's pins may overrule its packages. Against conda's pins, they always may.
    builds_sdists: whether the resolver builds them. If not, they are left out.
    """

    def __init__(self, resolver: Resolver, solve: Solve, *, tolerant: bool, builds_sdists: bool) -> None:
        self._resolver, self._solve = resolver, solve
        self._may_tolerate, self._builds_sdists = tolerant, builds_sdists
        self._is_tolerant = False
        self._diagnosis = Diagnosis()
        self._probed: set[str] = set()

    def run(self, lines: Sequence[Line], *, names_culprits: bool = True) -> Diagnosis:
        """Resolve the lines. Raises NoSolution where there are culprits, unless it ``names_culprits``."""
        lines = list(lines)
        strict = self._failure_beyond_sdists(lines)
        if strict is None:
            return self._diagnosis
        self._is_tolerant = self._may_tolerate or involves_conda(strict, lines)
        failure = self._failure_beyond_sdists(lines)
        if failure is None:
            self._diagnosis.overruled = strict
        while failure:
            if not (lines and names_culprits):
                raise failure
            self._remove_culprit(lines, failure)
            failure = self._failure_beyond_sdists(lines)
        return self._diagnosis

    def _remove_culprit(self, lines: list[Line], failure: NoSolution) -> None:
        culprit, together = self._first_to_fail(lines, failure)
        alone = self._failure([culprit])
        if self._set_sdists_aside(alone or together, lines):
            return
        lines.remove(culprit)
        if alone:
            self._diagnosis.unavailable[culprit] = alone
        else:
            self._diagnosis.conflicting[culprit] = together

    def _first_to_fail(self, lines: Sequence[Line], failure: NoSolution) -> tuple[Line, NoSolution]:
        """Find the last line of the shortest start of the list that fails, with the suspects in front."""
        words = names_in(failure)
        ordered = sorted(lines, key=lambda line: line.name not in words)
        passing, failing = 0, len(ordered)
        while failing - passing > 1:
            length = min(2 * passing + 1, (passing + failing) // 2)
            if shorter := self._failure(ordered[:length]):
                failing, failure = length, shorter
            else:
                passing = length
        return ordered[failing - 1], failure

    def _failure_beyond_sdists(self, lines: Sequence[Line]) -> NoSolution | None:
        failure = self._failure(lines)
        while failure and self._set_sdists_aside(failure, lines):
            self._set_more_sdists_aside(lines)
            failure = self._failure(lines)
        return failure

    def _set_more_sdists_aside(self, lines: Sequence[Line]) -> None:
        """Let the cache point at the next ones. On the network, each would cost every page once more."""
        while True:
            with self._resolver.guessing():
                failure = self._failure(lines)
            if not (failure and self._set_sdists_aside(failure, lines)):
                return

    def _set_sdists_aside(self, failure: NoSolution, lines: Sequence[Line]) -> bool:
        """Leave out a project that the failure mentions, if its indexes have no wheel of it but an sdist."""
        if self._builds_sdists:
            return False
        listed = {line.name: line for line in lines if not line.url}
        for mention in mentions(failure):
            line = _within(mention, listed.get(mention.name))
            if line.name in {"torch", *CHOSEN, *self._excluded} or line.code in self._probed:
                continue
            self._probed.add(line.code)
            if not self._resolver.finds(line, "--no-build") and self._resolver.finds(line):
                self._diagnosis.sdists.add(line.name)
                return True
        return False

    @property
    def _excluded(self) -> set[str]:
        # A listed line that has failed is not held against the packages that need it.
        failed = (line.name for line in self._diagnosis.unavailable if line.name)
        return {*self._diagnosis.sdists, *failed}

    def _failure(self, lines: Sequence[Line]) -> NoSolution | None:
        if flaw := next(filter(None, map(flaw_of, lines)), None):
            failure = NoSolution(flaw)
            failure.words = flaw
            return failure
        try:
            self._diagnosis.pins = self._solve(lines, self._excluded, tolerant=self._is_tolerant)
        except NoSolution as failure:
            return failure
        return None


def refusal_of(culprits: Mapping[Line, NoSolution], plan: Plan, resolver: Resolver) -> AgentTorchError:
    """Make the error that names the culprits. While a source is down, they prove nothing of the list."""
    reasons = [f"{_cited(line)}: {quoted(failure)}" for line, failure in culprits.items()]
    if resolver.has_lost_a_source:
        outages = [finding.message for finding in resolver.findings]
        heading = "these lines cannot install while a source is down"
        return SourceDown("\n  ".join([heading, *reasons, *outages]), "run again when it is back")
    optional = {candidate.name for candidate in plan.candidates if candidate.optional}
    is_for_xla = all(line.name in optional for line in culprits)
    return uninstallable(plan.worker, reasons, _XLA_HINT if is_for_xla else _HINT)


def _cited(line: Line) -> str:
    """Name a line. One of ours for a stand-in has a path that would mean nothing."""
    if line.name and line.url and "/stand-ins-" in line.url:
        return line.name
    return line.cited


def involves_conda(failure: NoSolution, lines: Sequence[Line]) -> bool:
    """Whether a conflict is about a pin of conda's, whose build may have other needs than PyPI's has."""
    names = names_in(failure)
    return any(is_condas_pin(line) and line.name in names for line in lines)


def is_condas_pin(line: Line) -> bool:
    """Whether it may name what conda had installed. An export without builds spells 1.12 as a series."""
    if line.url or line.provenance is Provenance.PIP:
        return False
    return line.pin is not None or _SERIES.fullmatch(line.versions) is not None


def flaw_of(line: Line) -> str | None:
    """Tell why no installer would get as far as to look the line up."""
    if not (line.name or line.url or "${" in line.code):
        return "it is not a valid requirement"
    path = path_at(line.url)
    if path is None:
        return None
    is_anchored = path.is_absolute() or line.folder is not None
    return "there is no such path" if is_anchored and is_elsewhere(line) else None


def _within(mention: Line, listed: Line | None) -> Line:
    """Narrow a mention to what the list allows. An explanation also names releases that nobody wants."""
    if listed is None:
        return mention
    versions = listed.dependency.versions
    if not listed.pin:
        versions = mention.dependency.versions & versions
    return attrs.evolve(requirement_line(mention.name, spelled("", versions)), index=listed.index)


def mentions(failure: NoSolution) -> list[Line]:
    """List the requirements in an explanation: first those of the projects that it singles out in quotes."""
    matches = _MENTION.findall(failure.words)
    singled_out = {in_quotes for in_quotes, _, _ in matches}
    found = [(in_quotes or name, versions) for in_quotes, name, versions in matches if in_quotes or versions]
    return _lines(sorted(found, key=lambda mention: mention[0] not in singled_out))


def dependencies_in(failure: NoSolution) -> list[Line]:
    """List what an explanation says that packages depend on."""
    return _lines(_DEPENDENCY.findall(failure.words))


def _lines(found: Sequence[tuple[str, str]]) -> list[Line]:
    texts = dict.fromkeys((name + versions).rstrip(".") for name, versions in found)
    lines = map(parse_line, list(texts)[:_MENTIONS_TRIED])
    return [line for line in lines if line.name and line.allowed]


def quoted(failure: NoSolution) -> str:
    words = failure.words.replace(f"+{STAND_IN_SUFFIX}", "")
    # Its heading says only that there is no solution.
    words = words[max(0, words.find("Because")) :]
    return words if len(words) <= _QUOTED_CHARACTERS else f"{words[:300]} ... {words[-300:]}"
