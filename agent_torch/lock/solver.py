"""Settling torch's release together with the rest of the list, by metadata alone.

A pinned torch, or none, takes one resolve. An open one takes two: the packages first choose among the
releases that run here, and the list is then resolved beside the build that the choice makes of that.
"""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path
from typing import Collection, Iterator, Mapping, NamedTuple, Protocol, Sequence

import attrs
from packaging.specifiers import SpecifierSet

from agent_torch.environment.uv import BuildFailure, NoSolution
from agent_torch.facts.stack import NEEDING_TORCH, in_stack
from agent_torch.inputs.locations import relocated
from agent_torch.lock.culprits import (
    Diagnosis,
    Search,
    dependencies_in,
    flaw_of,
    is_condas_pin,
    mentions,
    quoted,
)
from agent_torch.lock.dating import Dating
from agent_torch.lock.limits import limits_from, without_caps
from agent_torch.lock.offers import (
    GATE,
    Offers,
    Stack,
    as_constraint,
    called_by,
    kept_stand_in,
    note_on_called,
    offered,
    rivals,
)
from agent_torch.lock.planner import Planner
from agent_torch.lock.resolver import Pin, Problem, Resolver, SourceDown
from agent_torch.lock.sources import Sources, bare
from agent_torch.lock.uv_cache import UvCache
from agent_torch.model.choice import Candidate, Source
from agent_torch.model.entry import Entry, Step
from agent_torch.model.errors import AgentTorchError, NoBuildError, uninstallable
from agent_torch.model.findings import Code, enumerated
from agent_torch.model.line import Line, requirement_line
from agent_torch.model.requires import Dependency
from agent_torch.model.stand_in import StandIn
from agent_torch.model.versions import NEWEST
from agent_torch.plan import Plan

_HINT = "change or remove each; if it is on an index of your own, name that in pip's or uv's settings"
_XLA_HINT = "put the runtime on the installer's index, or set xla: off to leave the TPU idle"


class Solution(NamedTuple):
    """A plan whose release of torch is settled, the lines that were resolved for it, and their outcome."""

    plan: Plan
    lines: Sequence[Line]
    outcome: Diagnosis


class Rules(Protocol):
    """What differs between an install and a verdict."""

    @property
    def tolerates_conflicts(self) -> bool: ...

    @property
    def builds(self) -> bool: ...

    def resolves(self, line: Line, candidate: Candidate | None) -> bool:
        """Whether the resolver gets this line. If not, no package gets its project either."""

    def excuses(self, line: Line, failure: NoSolution) -> bool:
        """Whether a line that does not resolve even alone may yet install."""


@attrs.define(kw_only=True)
class Solver:
    """``installed`` are stand-ins for the packages that may stay.

    overrides, constraints: the installer's own.
    dependencies: what is known to be needed besides.
    set_aside: the lines that have failed, and are no reason to refuse the list.
    """

    planner: Planner
    resolver: Resolver
    sources: Sources
    rules: Rules
    scratch: Path
    installed: Sequence[StandIn] = ()
    overrides: Sequence[Line] = ()
    constraints: Sequence[Line] = ()
    dependencies: list[Dependency] = attrs.field(factory=list)
    set_aside: dict[Line, NoSolution] = attrs.field(factory=dict, init=False)
    dating: Dating = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self.dating = Dating(self.planner, self.resolver, UvCache(self.planner.settings, self.scratch))

    def solve(self) -> Solution:
        """Raises NoBuildError for a list that cannot install, and UvError if that cannot be told."""
        solution = self._with_called(self._solution())
        plan = solution.plan.with_findings(*self.dating.findings(solution.outcome.pins))
        return solution._replace(plan=plan)

    def _with_called(self, solution: Solution) -> Solution:
        """Add the companions that the chosen ones call without declaring it, where that moves nothing."""
        plan = solution.plan
        if self.rules.builds and (called := called_by(plan)):
            with contextlib.suppress(NoBuildError, NoSolution):
                wider = self._attempt([*plan.request.dependencies, *called])
                if wider.plan.build == plan.build and wider.plan.warnings == plan.warnings:
                    return wider._replace(plan=wider.plan.with_findings(*map(note_on_called, called)))
        return solution

    def _solution(self) -> Solution:
        plan = self.planner.plan(self.dependencies)
        self.planner.settings.enforce(plan.findings)
        if not _has_open_torch(plan):
            with contextlib.suppress(NoSolution):
                solution = self._attempt(self.dependencies)
                if solution.plan.choice or not _names_needing_torch(solution.outcome.pins):
                    return solution
        return self._settled(plan)

    def entries(self, plan: Plan) -> list[tuple[Line, Candidate | None]]:
        """List what the plan installs, the stack first. A line has the place of its original."""
        entries = [entry for entry in plan.entries if entry.applies and entry.stage is not Step.SPARE]
        entries.sort(key=lambda entry: entry.candidate is None)
        return [(_placed(entry), entry.candidate) for entry in entries if entry.line and entry.line.installs]

    def _settled(self, plan: Plan) -> Solution:
        """Let the packages choose among the releases that run, and take the best plan that agrees."""
        pins = self._choose(without_caps(plan, None))
        dependencies = [*self.dependencies, *self._needs_in(pins)]
        preferred = [*dependencies, *limits_from(plan, pins, exact=False)]
        try:
            return self._attempt(preferred)
        except NoSolution as error:
            failure = error
        ways = [functools.partial(self._step_back, plan, preferred, failure)]
        # A package may need just the releases that it has chosen.
        if any(needed.name in NEEDING_TORCH for needed in dependencies_in(failure)):
            exact = functools.partial(self._attempt, [*dependencies, *limits_from(plan, pins, exact=True)])
            # Those are the newest that suit it, where a day asks for the nearest.
            ways.insert(len(ways) if self.planner.settings.day else 0, exact)
        for way in ways:
            with contextlib.suppress(NoBuildError, NoSolution):
                return way()
        return self._with_culprits(self.planner.plan(preferred))

    def _choose(self, plan: Plan) -> Sequence[Pin]:
        """Resolve the list beside a stand-in for each release that runs here."""
        lines = [line for line in self._lines(plan) if not _is_offered(line, plan)]
        offers = Offers(plan, self.planner.torches(plan), {line.name or "" for line in lines})
        stack = offers.stack(self.scratch)
        # What comes first is decided first, and no package should go back for the sake of the newest torch.
        outcome = self._search(plan, stack, [*lines, *stack.asked], names_culprits=True)
        self._judge(plan, outcome)
        return outcome.pins

    def _step_back(self, listed: Plan, dependencies: Sequence[Dependency], failure: NoSolution) -> Solution:
        """Take the newest torch whose own dependencies agree with the rest."""
        dependencies, tried = list(dependencies), set()
        while not listed.request.torch.pin and any(line.name == "torch" for line in mentions(failure)):
            plan = self.planner.plan(dependencies)
            # With none left, the choice falls back on one that is ruled out.
            if plan.build is None or plan.build.version in tried:
                break
            tried.add(plan.build.version)
            dependencies.append(
                Dependency("torch", SpecifierSet(f"!={plan.build.version}"), owner="the list")
            )
            try:
                return self._attempt(dependencies)
            except NoSolution as error:
                failure = error
        raise failure

    def _attempt(self, dependencies: Sequence[Dependency]) -> Solution:
        """Resolve the plan for these needs, and plan again for as long as more come to light."""
        solution = self._giving_way(self.planner.plan(dependencies), dependencies)
        plan, known = solution.plan, {dependency.name for dependency in dependencies}
        more = [
            dependency for dependency in self._needs_in(solution.outcome.pins) if dependency.name not in known
        ]
        is_fixed = plan.build is None or plan.request.hash_locked
        return solution if is_fixed or not more else self._attempt([*dependencies, *more])

    def _giving_way(self, plan: Plan, dependencies: Sequence[Dependency]) -> Solution:
        """Resolve a plan, if need be without what we have added for the list's own good."""
        try:
            return self._beside_the_stack(plan, dependencies, names_culprits=False)
        except NoSolution as failure:
            uncapped = without_caps(plan, {line.name for line in mentions(failure)})
            optional = [candidate for candidate in plan.candidates if candidate.optional]
            if uncapped is not plan:
                with contextlib.suppress(NoSolution):
                    return self._giving_way(uncapped, dependencies)
            if not optional or self._lacks_any(optional, plan, dependencies):
                raise
            cause = f"{enumerated(optional)} could not be installed: {quoted(failure)}"
            hint = "hint: set xla: off to stop trying, or xla: on to make this an error"
            idle = Code.IDLE_ACCELERATOR.warning(
                f"torch gets no TPU runtime and will use the CPU: {cause}\n{hint}"
            )
            return self._giving_way(
                self.planner.plan(dependencies, with_runtime=False).with_findings(idle), dependencies
            )

    def _lacks_any(
        self, candidates: Sequence[Candidate], plan: Plan, dependencies: Sequence[Dependency]
    ) -> bool:
        """Whether one of the picks cannot be had even without the list."""
        outcome = self._beside_the_stack(plan, dependencies, names_culprits=True).outcome
        return any(line.name == candidate.name for line in outcome.unavailable for candidate in candidates)

    def _with_culprits(self, plan: Plan) -> Solution:
        solution = self._beside_the_stack(plan, plan.request.dependencies, names_culprits=True)
        self._judge(plan, solution.outcome)
        return solution._replace(lines=[line for line in solution.lines if line not in self.set_aside])

    def _beside_the_stack(
        self, plan: Plan, dependencies: Sequence[Dependency], *, names_culprits: bool
    ) -> Solution:
        lines = self._lines(plan)
        extras = {line.name: line.extras for line in lines}
        kept = [
            candidate.kept
            for candidate in plan.candidates
            if candidate.kept and candidate.source is Source.INSTALLED
        ]
        asked = [kept_stand_in(each).line(self.scratch, extras.get(each.name, ())) for each in kept]
        lines = [line for line in lines if line.name not in {package.name for package in kept}]
        # A part of the list must meet the same stack as the whole.
        chosen = [
            self._asked(line, plan)
            for line in lines
            if plan.choice and plan.choice.candidate(line.name or "")
        ]
        known = {
            *extras,
            *(candidate.name for candidate in plan.candidates),
            *(dependency.name for dependency in dependencies if plan.choice),
        }
        unknown = [] if plan.request.hash_locked else [name for name in NEEDING_TORCH if name not in known]
        stack = Stack(
            asked=[*asked, *chosen],
            setting=list(map(as_constraint, [*asked, *chosen])),
            excluded=rivals(plan, {**self.planner.given, **self.planner.keep}),
            probes=[StandIn(name, NEWEST).line(self.scratch) for name in unknown],
        )
        return Solution(
            plan, lines, self._search(plan, stack, [*asked, *lines], names_culprits=names_culprits)
        )

    def _lines(self, plan: Plan) -> list[Line]:
        entries = [
            (line, candidate)
            for line, candidate in self.entries(plan)
            if self.rules.resolves(line, candidate)
        ]
        for line, candidate in entries:
            is_built = candidate is not None and candidate.source is Source.BUILD and not line.url
            # Its setup.py needs torch to tell anything.
            finders = (self.resolver, self.dating) if is_built else ()
            for pin in filter(None, (finder.finds(bare(line)) for finder in finders)):
                self.sources.set_aside(requirement_line(pin.name or "", pin.versions), needs_torch=True)
        return [line for line, _ in entries if line not in self.set_aside]

    def _search(self, plan: Plan, stack: Stack, lines: Sequence[Line], *, names_culprits: bool) -> Diagnosis:
        solve = functools.partial(self._resolve, plan, stack)
        search = Search(
            self.resolver, solve, tolerant=self.rules.tolerates_conflicts, builds=self.rules.builds
        )
        return search.run(lines, names_culprits=names_culprits)

    def _resolve(
        self, plan: Plan, stack: Stack, lines: Sequence[Line], excluded: Collection[str], *, tolerant: bool
    ) -> list[Pin]:
        unread = {
            line.name or ""
            for line, candidate in self.entries(plan)
            if not self.rules.resolves(line, candidate)
        }
        unwanted = frozenset({*excluded, *stack.excluded, *unread, *_omitted(plan)} - {""})
        lines = [line for line in lines if line.name not in unwanted]
        asked = [line if line in stack.asked else self._asked(line, plan) for line in lines]
        overrides = [*stack.probes, *self.overrides, *self._guessed(lines, stack, plan)]
        overrides += _overriding(plan, asked)
        if tolerant:
            overrides += [line for line in asked if line.pin and not (line.url or line.index)]
            overrides += [bare(line) for line in lines if is_condas_pin(line) and not line.index]
            overrides += stack.asked if plan.request.torch.pin else ()
        setting = [*stack.setting, *self.constraints, *_constraints(plan)]
        setting += offered(self.installed, self.scratch)
        preferred = tuple(requirement_line(each.name, f"=={each.version}") for each in self.installed)
        while True:
            problem = Problem(
                (*setting, *offered(self.sources.unbuilt(), self.scratch), *asked),
                unwanted,
                tuple(dict.fromkeys([*overrides, *self.sources.overrides()])),
                preferred,
            )
            try:
                pins = self.dating.resolve(problem, *([] if self.rules.builds else ["--no-build"]))
            except BuildFailure as failure:
                self.sources.learn_failure(failure)
            else:
                return [pin for pin in pins if pin.name != GATE.name]

    def _asked(self, line: Line, plan: Plan) -> Line:
        return self.sources.provide(line, _candidate_of(line, plan)).asked if line.url else bare(line)

    def _guessed(self, lines: Sequence[Line], stack: Stack, plan: Plan) -> Iterator[Line]:
        """List the stand-ins whose versions only a build will tell. Any need for them passes until then."""
        for line in (line for line in lines if line.url and line not in stack.asked):
            provided = self.sources.provide(line, _candidate_of(line, plan))
            if provided.overrules:
                yield provided.asked

    def _needs_in(self, pins: Sequence[Pin]) -> list[Dependency]:
        """Tell what packages need, as far as a resolver's answer does: it has names, and no ranges."""
        dependencies = []
        for pin in pins:
            users = [user for user in pin.users if not in_stack(user) or pin.name in NEEDING_TORCH]
            dependencies += [
                Dependency(pin.name, extras=pin.line.extras, owner=user)
                for user in sorted(users, key=in_stack)
            ]
        return dependencies

    def _judge(self, plan: Plan, outcome: Diagnosis) -> None:
        """Refuse the list, or set its culprits aside."""
        refused = {} if self.rules.tolerates_conflicts else dict(outcome.conflicting)
        for line, failure in outcome.unavailable.items():
            is_hopeless = flaw_of(line) or self._needs_another_torch(plan, line, failure)
            # Once the list is lost, no time is spent on an excuse.
            if is_hopeless or refused or not self.rules.excuses(line, failure):
                refused[line] = failure
        if refused:
            raise self._refusal(plan, refused)
        self.set_aside.update({**outcome.unavailable, **outcome.conflicting})

    def _refusal(self, plan: Plan, refused: Mapping[Line, NoSolution]) -> AgentTorchError:
        reasons = [f"{_cited(line)}: {quoted(failure)}" for line, failure in refused.items()]
        if self.resolver.left_out:
            outages = [finding.message for finding in self.resolver.findings]
            heading = "these lines cannot install while a source is down"
            return SourceDown("\n  ".join([heading, *reasons, *outages]), "run again when it is back")
        optional = {candidate.name for candidate in plan.candidates if candidate.optional}
        is_for_xla = all(line.name in optional for line in refused)
        return uninstallable(plan.worker, reasons, _XLA_HINT if is_for_xla else _HINT)

    def _needs_another_torch(self, plan: Plan, line: Line, failure: NoSolution) -> bool:
        """Whether no torch that runs here suits the line. Raises the choice's own refusal, if it has one."""
        wanted = [dependency for dependency in dependencies_in(failure) if dependency.name in NEEDING_TORCH]
        if not wanted or plan.request.torch.pin:
            return False
        self.planner.plan(
            [*self.dependencies, *(attrs.evolve(each.dependency, owner=line.cited) for each in wanted)]
        )
        return True


def _has_open_torch(plan: Plan) -> bool:
    requirement = plan.request.torch
    return plan.choice is not None and not (requirement.pin or requirement.own or plan.request.hash_locked)


def _names_needing_torch(pins: Sequence[Pin]) -> list[str]:
    return [pin.name for pin in pins if pin.name in NEEDING_TORCH]


def _is_offered(line: Line, plan: Plan) -> bool:
    """Whether the line is for a part of the stack that follows torch's release."""
    candidate = _candidate_of(line, plan)
    if candidate and candidate.source in (Source.OWN, Source.BUILD):
        return bool(candidate.version) and candidate.source is Source.OWN and candidate.name == "torch"
    return candidate is not None or (in_stack(line.name) and not line.url)


def _candidate_of(line: Line, plan: Plan) -> Candidate | None:
    return plan.choice.candidate(line.name or "") if plan.choice else None


def _placed(entry: Entry) -> Line:
    assert entry.line
    return attrs.evolve(relocated(entry.line), location=(entry.original or entry.line).location)


def _cited(line: Line) -> str:
    """Name a line. One of ours for a stand-in has a path that would mean nothing."""
    is_stand_in = "/stand-ins-" in (line.url or "")
    return (line.name or "") if is_stand_in else line.cited


def _omitted(plan: Plan) -> frozenset[str]:
    return plan.document.omitted.difference(candidate.name for candidate in plan.candidates)


def _overriding(plan: Plan, asked: Sequence[Line]) -> list[Line]:
    """List the record's own overrides. One would free a bound line from its index."""
    lines = [*asked, *_constraints(plan)]
    names = plan.document.overriding.difference(line.name for line in lines if line.index)
    return [attrs.evolve(line, constraint=False) for line in lines if line.name in names]


def _constraints(plan: Plan) -> list[Line]:
    return [bare(line) for line in plan.lines if line.constraint and line.name and (line.allowed or line.url)]
