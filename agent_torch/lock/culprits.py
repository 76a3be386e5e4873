"""Resolving a plan's lines beside one stack, and finding those that fail by resolving parts of the list.

uv's explanation is quoted, and suggests what to try first. No verdict rests on its wording.
"""

from __future__ import annotations

import re
from typing import Mapping, Sequence

import attrs

from agent_torch.environment.uv import BuildFailure, NoSolution
from agent_torch.facts.stack import CHOSEN
from agent_torch.lock.dating import DatedResolver
from agent_torch.lock.offers import GATE, offered
from agent_torch.lock.provider import MetadataProvider
from agent_torch.lock.resolver import (
    Pin,
    Problem,
    Resolver,
    SourceDown,
    bare,
    names_in,
    no_solution,
)
from agent_torch.model.errors import AgentTorchError, uninstallable
from agent_torch.model.findings import Finding, spelled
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


@attrs.define
class Resolution:
    """One list, and what becomes of it beside one stack. Call ``resolve`` or ``diagnose``, once.

    lines: those that have not been found to fail.
    stack: the requirements that stand for torch's stack, as the resolver reads them.
    setting: the pages, constraints and exclusions that go with any part of the list.
    may_overrule: whether the list's pins may overrule its packages, as in legacy pip. conda's always may.
    pins: all that ``lines`` resolve to.
    unavailable: the lines that fail even alone.
    conflicting: the lines that fail only beside others, even if the list's pins overrule its packages.
    overruled: the failure that those pins have overruled, if there was one.
    sdists: the projects that only a source build could tell more about. They are left out.
    """

    plan: Plan
    lines: list[Line]
    _stack: Sequence[Line]
    _setting: Problem
    _provider: MetadataProvider
    _dated: DatedResolver
    _may_overrule: bool
    pins: Sequence[Pin] = ()
    unavailable: dict[Line, NoSolution] = attrs.Factory(dict)
    conflicting: dict[Line, NoSolution] = attrs.Factory(dict)
    overruled: NoSolution | None = None
    sdists: set[str] = attrs.Factory(set)
    _overrules: bool = False
    _probed: set[str] = attrs.Factory(set)

    def resolve(self) -> Resolution:
        """Resolve all the lines. Raises NoSolution."""
        if strict := self._failure_beyond_sdists():
            self._overrules = self._may_overrule or involves_conda(strict, self.lines)
            if failure := self._failure_beyond_sdists():
                raise failure
            self.overruled = strict
        return self

    def diagnose(self) -> Resolution:
        """Resolve the lines, without each that fails. Raises NoSolution if no line is to blame."""
        try:
            return self.resolve()
        except NoSolution as error:
            failure: NoSolution | None = error
        while failure:
            if not self.lines:
                raise failure
            self._remove_culprit(failure)
            failure = self._failure_beyond_sdists()
        return self

    def with_findings(self, *findings: Finding) -> Resolution:
        return attrs.evolve(self, plan=self.plan.with_findings(*findings))

    def _remove_culprit(self, failure: NoSolution) -> None:
        culprit, together = self._first_to_fail(failure)
        alone = self._failure([culprit])
        if self._set_sdist_aside(alone or together):
            return
        self.lines.remove(culprit)
        if alone:
            self.unavailable[culprit] = alone
        else:
            self.conflicting[culprit] = together

    def _first_to_fail(self, failure: NoSolution) -> tuple[Line, NoSolution]:
        """Find the last line of the shortest start of the list that fails, with the suspects in front."""
        words = names_in(failure.words)
        ordered = sorted(self.lines, key=lambda line: line.name not in words)
        passing, failing = 0, len(ordered)
        while failing - passing > 1:
            length = min(2 * passing + 1, (passing + failing) // 2)
            if shorter := self._failure(ordered[:length]):
                failing, failure = length, shorter
            else:
                passing = length
        return ordered[failing - 1], failure

    def _failure_beyond_sdists(self) -> NoSolution | None:
        while self._set_sdist_aside(failure := self._failure(self.lines)):
            # The cache points at the next ones. On the network, each would cost every page once more.
            while self._set_sdist_aside(self._failure(self.lines, is_guess=True)):
                pass
        return failure

    def _set_sdist_aside(self, failure: NoSolution | None) -> bool:
        """Leave out a project that the failure mentions, if its indexes have no wheel of it but an sdist."""
        if failure is None or self._setting.builds_sdists:
            return False
        listed = {line.name: line for line in self.lines if not line.url}
        finds = self._provider.resolver.finds
        for mention in mentions(failure):
            line = _within(mention, listed.get(mention.name))
            if line.name in {"torch", *CHOSEN, *self._left_out} or line.code in self._probed:
                continue
            self._probed.add(line.code)
            if not finds(line, "--no-build") and finds(line):
                self.sdists.add(line.name)
                return True
        return False

    @property
    def _left_out(self) -> set[str]:
        # A listed line that has failed is not held against the packages that need it.
        return self.sdists.union(line.name for line in self.unavailable)

    def _failure(self, lines: Sequence[Line], *, is_guess: bool = False) -> NoSolution | None:
        """Resolve a part of the list, and again without each sdist that fails to build."""
        if flaw := next(filter(None, map(flaw_of, lines)), None):
            return no_solution(flaw)
        while True:
            try:
                pins = self._dated.resolve(self._problem(lines)._replace(is_guess=is_guess))
            except BuildFailure as failure:
                self._provider.learn_failure(failure)
            except NoSolution as failure:
                return failure
            else:
                self.pins = [pin for pin in pins if pin.name != GATE.name]
                return None

    def _problem(self, lines: Sequence[Line]) -> Problem:
        """Put a part of the list into the resolver's terms."""
        plan, provider, stack = self.plan, self._provider, self._stack
        setting = self._setting.plus([], excluded=self._left_out)
        lines = [line for line in lines if line.name not in setting.excluded]
        asked = [line if line in stack else provider.asked(line, plan) for line in lines]
        constraints = _records_constraints(plan)

        # A stand-in whose version only a source build will tell must meet any range.
        provided = [provider.provide(line, plan) for line in lines if line.url and line not in stack]
        overrides = [found.asked for found in provided if found.is_guess]
        overrides += _overriding(plan.document.overriding, [*asked, *constraints])
        if self._overrules:
            overrides += _overruling_pins(lines, asked)
            overrides += stack if plan.request.torch.pin else ()
        overrides += [provider.asked(line, plan) for line in provider.unbuilt_urls()]
        unbuilt = offered(provider.unbuilt(), provider.resolver.scratch)
        return setting.plus([*constraints, *unbuilt, *asked], overrides=overrides)


def _records_constraints(plan: Plan) -> list[Line]:
    constraints = [line for line in plan.lines if line.constraint and line.name]
    return [bare(line) for line in constraints if line.is_readable]


def _overriding(names: frozenset[str], lines: Sequence[Line]) -> list[Line]:
    """Turn the lines of these projects into overrides, unless that would free one from its index."""
    unbound = names.difference(line.name for line in lines if line.index)
    return [attrs.evolve(line, constraint=False) for line in lines if line.name in unbound]


def _overruling_pins(lines: Sequence[Line], asked: Sequence[Line]) -> list[Line]:
    """List the pins that may overrule what packages ask for, but for those that are bound to an index."""
    pins = [line for line in asked if line.pin and not line.url]
    pins += [bare(line) for line in lines if _is_condas_pin(line)]
    return [line for line in pins if not line.index]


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
    return line.name if line.name and "/stand-ins-" in line.url else line.cited


def involves_conda(failure: NoSolution, lines: Sequence[Line]) -> bool:
    """Whether a conflict is about a pin of conda's, whose build may have other needs than PyPI's has."""
    names = names_in(failure.words)
    return any(_is_condas_pin(line) for line in lines if line.name in names)


def _is_condas_pin(line: Line) -> bool:
    """Whether it may name what conda had installed. An export without builds spells 1.12 as a series."""
    if line.url or line.provenance is Provenance.PIP:
        return False
    return line.pin is not None or _SERIES.fullmatch(line.versions) is not None


def flaw_of(line: Line) -> str | None:
    """Tell why no installer would get as far as to look the line up."""
    if not line.url:
        return None if line.name or "${" in line.code else "it is not a valid requirement"
    path = path_at(line.url)
    if path is None or not is_elsewhere(line):
        return None
    # Without its file's folder, only the installer knows where a relative path starts.
    return "there is no such path" if path.is_absolute() or line.folder else None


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
    return [line for line in lines if line.is_by_name]


def quoted(failure: NoSolution) -> str:
    words = failure.words.replace(f"+{STAND_IN_SUFFIX}", "")
    # Its heading says only that there is no solution.
    words = words[max(0, words.find("Because")) :]
    return words if len(words) <= _QUOTED_CHARACTERS else f"{words[:300]} ... {words[-300:]}"
