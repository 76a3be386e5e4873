"""Finding the lines that keep a list from resolving, by resolving parts of it.

uv's explanation is quoted, and suggests what to try first. No verdict rests on its wording.
"""

from __future__ import annotations

import re
from typing import Collection, Sequence

import attrs
from packaging.utils import canonicalize_name

from agent_torch.check.resolver import Resolver
from agent_torch.environment.uv import NoSolution
from agent_torch.facts.stack import CHOSEN
from agent_torch.inputs.line_syntax import parse_line
from agent_torch.model.findings import spelled
from agent_torch.model.line import Line, requirement_line
from agent_torch.model.versions import STAND_IN_SUFFIX

_CLAUSE = r"(?:[=!~]=|[<>]=?)\d[\w.*+!]*"
_MENTION = re.compile(rf"`([\w.-]+)`|([A-Za-z][\w.-]*)(?:\[[\w,-]*\]|\{{[^}}]*\}})*((?:,?{_CLAUSE})+)")
_MENTIONS_TRIED = 16
_QUOTED_CHARACTERS = 600


@attrs.define
class Outcome:
    """What became of a list.

    pins: all that the rest of it resolves to.
    unavailable: the lines that fail even alone, with uv's explanation.
    conflicts: uv's explanation for each set of lines that fail only together.
    sdists: the projects that only a build could tell more about.
    """

    pins: Sequence[Line] = ()
    unavailable: dict[Line, str] = attrs.field(factory=dict)
    conflicts: list[str] = attrs.field(factory=list)
    sdists: set[str] = attrs.field(factory=set)


class Search:
    """Resolves one list, and narrows a failure down to its lines.

    stack: the stand-ins, constraints and options that go with any part of the list.
    unread: the projects that come from somewhere we do not ask.
    """

    def __init__(self, resolver: Resolver, stack: Sequence[Line], unread: Collection[str]) -> None:
        self._resolver, self._stack, self._unread = resolver, stack, unread
        self._outcome = Outcome()
        self._overrides: Sequence[Line] = ()
        self._probed: set[str] = set()

    def run(self, lines: Sequence[Line], fixed: Sequence[Line]) -> Outcome:
        """Resolve the lines. ``fixed`` are stand-ins that, like the list's own pins, no package may move."""
        if self._failure(lines) is None:
            return self._outcome

        # As in pip's legacy resolver, the list overrules its packages. What still fails is no mere conflict.
        versioned = {line.name: line for line in reversed(lines) if line.versions}
        self._overrides = [*versioned.values(), *fixed]
        lines = self._without_culprits(list(lines))
        self._overrides = ()
        while failure := self._failure(lines):
            if not self._set_sdists_aside(failure, lines):
                self._outcome.conflicts.append(_quoted(failure))
                break
        return self._outcome

    def _without_culprits(self, lines: list[Line]) -> list[Line]:
        while failure := self._failure(lines):
            if self._set_sdists_aside(failure, lines):
                continue
            if not lines:
                raise failure
            culprit, together = self._first_to_fail(lines, failure)
            alone = self._failure([culprit])
            if self._set_sdists_aside(alone or together, lines):
                continue
            lines.remove(culprit)
            if alone:
                self._outcome.unavailable[culprit] = _quoted(alone)
            else:
                self._outcome.conflicts.append(_quoted(together))
        return lines

    def _first_to_fail(self, lines: Sequence[Line], failure: NoSolution) -> tuple[Line, NoSolution]:
        """The last line of the shortest start of the list that fails, with the suspects in front."""
        words = {canonicalize_name(word.strip(".")) for word in re.findall(r"[\w.-]+", failure.words)}
        ordered = sorted(lines, key=lambda line: line.name not in words)
        passing, failing = 0, len(ordered)
        while failing - passing > 1:
            length = min(2 * passing + 1, (passing + failing) // 2)
            if shorter := self._failure(ordered[:length]):
                failing, failure = length, shorter
            else:
                passing = length
        return ordered[failing - 1], failure

    def _set_sdists_aside(self, failure: NoSolution, lines: Sequence[Line]) -> bool:
        """Leave out a project that the failure mentions, if its indexes have no wheel of it but an sdist."""
        listed = {line.name: line for line in lines}
        for mention in _mentions(failure):
            line = _within(mention, listed.get(mention.name))
            is_chosen = line.name == "torch" or line.name in CHOSEN
            if is_chosen or line.code in self._probed or line.name in self._excluded:
                continue
            self._probed.add(line.code)
            if line.name and self._resolver.has_only_an_sdist(line):
                self._outcome.sdists.add(line.name)
                return True
        return False

    @property
    def _excluded(self) -> set[str]:
        # A listed line that has failed is not held against the packages that need it.
        failed = (line.name for line in self._outcome.unavailable if line.name)
        return {*self._unread, *self._outcome.sdists, *failed}

    def _failure(self, lines: Sequence[Line]) -> NoSolution | None:
        excluded = self._excluded
        asked = [*self._stack, *(line for line in lines if line.name not in excluded)]
        try:
            self._outcome.pins = self._resolver.resolve(asked, excluded=excluded, overrides=self._overrides)
        except NoSolution as failure:
            return failure
        return None


def _within(mention: Line, listed: Line | None) -> Line:
    """The mention, narrowed to what the list allows. An explanation also names releases that nobody wants."""
    if listed is None or listed.pin:
        return listed or mention
    return requirement_line(mention.name or "", spelled("", mention.need.versions & listed.need.versions))


def _mentions(failure: NoSolution) -> list[Line]:
    """The requirements in an explanation: first those of the projects that it singles out in quotes."""
    found = _MENTION.findall(failure.words)
    quoted = {name for name, _, _ in found if name}
    texts = sorted(
        ((name or ranged) + versions.rstrip(".") for name, ranged, versions in found),
        key=lambda text: re.split("[=<>!~]", text)[0] not in quoted,
    )
    lines = map(parse_line, list(dict.fromkeys(texts))[:_MENTIONS_TRIED])
    return [line for line in lines if line.name and line.allowed]


def _quoted(failure: NoSolution) -> str:
    words = failure.words.replace(f"+{STAND_IN_SUFFIX}", "")
    # Its heading says only that there is no solution.
    words = words[max(0, words.find("Because")) :]
    return words if len(words) <= _QUOTED_CHARACTERS else f"{words[:300]} ... {words[-300:]}"
