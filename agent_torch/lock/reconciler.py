"""Choosing torch's release together with the rest of the list, by metadata alone.

A pinned torch, or none, takes one resolve. An open one takes two: the packages first choose among the
releases that run here, and the list is then resolved beside the build that the choice makes of that.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Collection, Iterator, NamedTuple, Protocol, Sequence

import attrs
from packaging.specifiers import SpecifierSet

from agent_torch.environment.uv import BuildFailure, NoSolution
from agent_torch.facts.stack import NEEDING_TORCH
from agent_torch.lock.culprits import (
    CulpritSearch,
    Diagnosis,
    dependencies_in,
    flaw_of,
    is_condas_pin,
    mentions,
    quoted,
    refusal_of,
)
from agent_torch.lock.dating import DatedResolver
from agent_torch.lock.offers import (
    GATE,
    ReleaseMenu,
    StackLines,
    as_constraint,
    called_by,
    dependencies_from,
    kept_stand_in,
    limits_from,
    note_on_called,
    offered,
    open_companions,
    rivals,
    without_caps,
)
from agent_torch.lock.planner import (
    candidate_for,
    chosen_names,
    follows_torch,
    has_open_torch,
    is_as_good,
    kept_packages,
    lines_to_install,
)
from agent_torch.lock.provider import MetadataProvider
from agent_torch.lock.resolver import Pin, Problem, bare
from agent_torch.lock.uv_cache import UvCache
from agent_torch.model.choice import Candidate, Source
from agent_torch.model.errors import NoBuildError
from agent_torch.model.findings import Code, enumerated
from agent_torch.model.line import Line, requirement_line
from agent_torch.model.requires import Dependency
from agent_torch.model.stand_in import StandIn
from agent_torch.model.versions import NEWEST
from agent_torch.plan import Plan


class Solution(NamedTuple):
    """A plan, the lines that were resolved for it, and what became of those."""

    plan: Plan
    lines: Sequence[Line]
    diagnosis: Diagnosis


class Rules(Protocol):
    """What differs between an install and a verdict."""

    @property
    def tolerates_conflicts(self) -> bool: ...

    @property
    def builds_sdists(self) -> bool: ...

    def resolves(self, line: Line, candidate: Candidate | None) -> bool:
        """Whether the resolver gets this line. If not, no package gets its project either."""

    def excuses(self, line: Line, failure: NoSolution) -> bool:
        """Whether a line that does not resolve even alone may yet install."""


class Reconciler:
    """Finds a plan for the stack and pins for the rest of the list that agree with each other.

    overrides, constraints: the installer's own.
    installed: stand-ins for the packages that may stay.
    dependencies: what is known to be needed besides.
    set_aside: the lines that have failed, and are no reason to refuse the list.
    """

    def __init__(
        self,
        provider: MetadataProvider,
        cache: UvCache,
        rules: Rules,
        overrides: Sequence[Line] = (),
        constraints: Sequence[Line] = (),
    ) -> None:
        self.planner, self._resolver, self._scratch = provider.planner, provider.resolver, provider.scratch
        self._provider, self._rules = provider, rules
        self._overrides, self._constraints = overrides, constraints
        self.dated = DatedResolver(self.planner, self._resolver, cache)
        self.installed: Sequence[StandIn] = ()
        self.dependencies: list[Dependency] = []
        self.set_aside: dict[Line, NoSolution] = {}

    def reconcile(self) -> Solution:
        """Plan and resolve. Raises NoBuildError if the list cannot install, or UvError if that is unknown."""
        solution = self._with_called(self._with_dated_companions(self._solution()))
        return solution._replace(
            plan=solution.plan.with_findings(*self.dated.findings(solution.diagnosis.pins))
        )

    def _solution(self) -> Solution:
        plan = self.planner.plan(self.dependencies)
        self.planner.settings.enforce(plan.findings)
        if not has_open_torch(plan):
            with contextlib.suppress(NoSolution):
                solution = self._attempt(self.dependencies)
                needs_torch = any(pin.name in NEEDING_TORCH for pin in solution.diagnosis.pins)
                if solution.plan.choice or not needs_torch:
                    return solution
        return self._with_release_chosen(plan)

    def _with_called(self, solution: Solution) -> Solution:
        """Add the companions that the chosen ones call without declaring it, where that moves nothing."""
        plan = solution.plan
        if self._rules.builds_sdists and (called := called_by(plan)):
            with contextlib.suppress(NoBuildError, NoSolution):
                wider = self._with_dated_companions(self._attempt([*plan.request.dependencies, *called]))
                if is_as_good(wider.plan, plan):
                    return wider._replace(plan=wider.plan.with_findings(*map(note_on_called, called)))
        return solution

    def _with_dated_companions(self, solution: Solution) -> Solution:
        for pin in solution.diagnosis.pins:
            if pin.name in open_companions(solution.plan):
                solution = self._taken_back(pin, solution)
        return solution

    def _taken_back(self, companion: Pin, solution: Solution) -> Solution:
        """Take the companion's release of the record's day, or the first later one that fits as well."""
        plan = solution.plan
        for limit in self.dated.limits_on(companion, plan):
            with contextlib.suppress(NoBuildError, NoSolution):
                older = self._attempt([*plan.request.dependencies, limit])
                if is_as_good(older.plan, plan) and companion.name in open_companions(older.plan):
                    return older
        return solution

    def _with_release_chosen(self, plan: Plan) -> Solution:
        """Let the packages choose among the releases that run, and take the best plan that agrees."""
        pins = self._resolve_beside_menu(without_caps(plan))
        dependencies = [*self.dependencies, *dependencies_from(pins)]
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
            ways = [*ways, exact] if self.planner.settings.day else [exact, *ways]
        for way in ways:
            with contextlib.suppress(NoBuildError, NoSolution):
                return way()
        return self._without_culprits(self.planner.plan(preferred))

    def _step_back(self, listed: Plan, dependencies: Sequence[Dependency], failure: NoSolution) -> Solution:
        """Take the newest torch whose own dependencies agree with the rest."""
        dependencies, tried = list(dependencies), set()
        while not listed.request.torch.pin and any(line.name == "torch" for line in mentions(failure)):
            build = self.planner.plan(dependencies).build
            # With none left, the choice falls back on one that is ruled out.
            if build is None or build.version in tried:
                break
            tried.add(build.version)
            dependencies.append(Dependency("torch", SpecifierSet(f"!={build.version}"), owner="the list"))
            try:
                return self._attempt(dependencies)
            except NoSolution as error:
                failure = error
        raise failure

    def _attempt(self, dependencies: Sequence[Dependency]) -> Solution:
        """Resolve the plan for these dependencies, and plan again for as long as more come to light."""
        solution = self._giving_way(self.planner.plan(dependencies), dependencies)
        if solution.plan.build is None or solution.plan.request.hash_locked:
            return solution
        known = {dependency.name for dependency in dependencies}
        more = [found for found in dependencies_from(solution.diagnosis.pins) if found.name not in known]
        return self._attempt([*dependencies, *more]) if more else solution

    def _giving_way(self, plan: Plan, dependencies: Sequence[Dependency]) -> Solution:
        """Resolve a plan, if need be without the caps and the runtime that we have added for its own good."""
        try:
            return self._resolve_beside_stack(plan, dependencies, names_culprits=False)
        except NoSolution as error:
            failure = error
        uncapped = without_caps(plan, {line.name for line in mentions(failure)})
        if uncapped is not plan:
            with contextlib.suppress(NoSolution):
                return self._giving_way(uncapped, dependencies)
        optional = [candidate for candidate in plan.candidates if candidate.optional]
        if not optional or self._lacks_any(optional, plan, dependencies):
            raise failure
        idle = Code.IDLE_ACCELERATOR.warning(
            "torch gets no TPU runtime and will use the CPU: "
            f"{enumerated(optional)} could not be installed: {quoted(failure)}\n"
            "hint: set xla: off to stop trying, or xla: on to make this an error"
        )
        without_runtime = self.planner.plan(dependencies, with_runtime=False)
        return self._giving_way(without_runtime.with_findings(idle), dependencies)

    def _lacks_any(
        self, candidates: Sequence[Candidate], plan: Plan, dependencies: Sequence[Dependency]
    ) -> bool:
        """Whether one of the candidates cannot be had even without the list."""
        unavailable = self._resolve_beside_stack(
            plan, dependencies, names_culprits=True
        ).diagnosis.unavailable
        return any(line.name == candidate.name for line in unavailable for candidate in candidates)

    def _without_culprits(self, plan: Plan) -> Solution:
        solution = self._resolve_beside_stack(plan, plan.request.dependencies, names_culprits=True)
        self._refuse_or_set_aside(plan, solution.diagnosis)
        return solution._replace(lines=[line for line in solution.lines if line not in self.set_aside])

    def _resolve_beside_menu(self, plan: Plan) -> Sequence[Pin]:
        """Resolve the list beside a stand-in for each release that runs here."""
        lines = [line for line in self._lines(plan) if not follows_torch(line, plan)]
        menu = ReleaseMenu(plan, self.planner.torches(plan), taken={line.name for line in lines})
        stack = menu.lines(self._scratch)
        # What comes first is decided first, and no package should go back for the sake of the newest torch.
        diagnosis = self._diagnose(plan, stack, [*lines, *stack.asked], names_culprits=True)
        self._refuse_or_set_aside(plan, diagnosis)
        return diagnosis.pins

    def _resolve_beside_stack(
        self, plan: Plan, dependencies: Sequence[Dependency], *, names_culprits: bool
    ) -> Solution:
        """Resolve the list beside the very stack that the plan has chosen."""
        lines = self._lines(plan)
        extras = {line.name: line.extras for line in lines}
        kept = {
            package.name: kept_stand_in(package).line(self._scratch, extras.get(package.name, ()))
            for package in kept_packages(plan)
        }
        lines = [line for line in lines if line.name not in kept]
        # A part of the list must meet the same stack as the whole.
        chosen = [*kept.values(), *(self._asked(line, plan) for line in lines if candidate_for(line, plan))]
        known = {*extras, *chosen_names(plan)}
        if plan.choice:
            known.update(dependency.name for dependency in dependencies)
        unknown = [] if plan.request.hash_locked else [name for name in NEEDING_TORCH if name not in known]
        stack = StackLines(
            asked=chosen,
            setting=list(map(as_constraint, chosen)),
            excluded=rivals(plan, {**self.planner.given, **self.planner.keep}),
            probes=[StandIn(name, NEWEST).line(self._scratch) for name in unknown],
        )
        diagnosis = self._diagnose(plan, stack, [*kept.values(), *lines], names_culprits=names_culprits)
        return Solution(plan, lines, diagnosis)

    def unread(self, plan: Plan) -> list[Line]:
        """List the lines that the resolver does not get."""
        lines = lines_to_install(plan)
        return [line for line, candidate in lines.items() if not self._rules.resolves(line, candidate)]

    def _lines(self, plan: Plan) -> list[Line]:
        """List the lines for the resolver, and put off those that are built against torch."""
        lines = []
        for line, candidate in lines_to_install(plan).items():
            if not self._rules.resolves(line, candidate):
                continue
            if candidate and candidate.source is Source.BUILD and not line.url:
                self._build_late(line)
            lines.append(line)
        return [line for line in lines if line not in self.set_aside]

    def _build_late(self, line: Line) -> None:
        """Put off today's release and the day's, whose setup.py needs torch to tell anything."""
        for resolver in (self._resolver, self.dated):
            if pin := resolver.finds(bare(line)):
                self._provider.build_late(requirement_line(pin.name, pin.versions), needs_torch=True)

    def _diagnose(
        self, plan: Plan, stack: StackLines, lines: Sequence[Line], *, names_culprits: bool
    ) -> Diagnosis:
        solve, rules = functools.partial(self._resolve, plan, stack), self._rules
        search = CulpritSearch(
            self._resolver, solve, tolerant=rules.tolerates_conflicts, builds_sdists=rules.builds_sdists
        )
        return search.run(lines, names_culprits=names_culprits)

    def _resolve(
        self,
        plan: Plan,
        stack: StackLines,
        lines: Sequence[Line],
        excluded: Collection[str],
        *,
        tolerant: bool,
    ) -> list[Pin]:
        """Put one question to the resolver, and again without each sdist that fails to build."""
        unread = [line.name for line in self.unread(plan) if line.name]
        omitted = plan.document.omitted - chosen_names(plan)
        excluded = frozenset({*excluded, *stack.excluded, *unread, *omitted} - {""})
        lines = [line for line in lines if line.name not in excluded]
        asked = [line if line in stack.asked else self._asked(line, plan) for line in lines]
        overrides = [*stack.probes, *self._overrides, *self._guessed(lines, stack, plan)]
        overrides += _records_overrides(plan, asked)
        if tolerant:
            overrides += _overruling_pins(lines, asked)
            overrides += stack.asked if plan.request.torch.pin else ()
        setting = [*stack.setting, *self._constraints, *_records_constraints(plan)]
        setting += offered(self.installed, self._scratch)
        preferred = tuple(requirement_line(found.name, f"=={found.version}") for found in self.installed)
        flags = [] if self._rules.builds_sdists else ["--no-build"]
        while True:
            problem = Problem(
                (*setting, *offered(self._provider.unbuilt(), self._scratch), *asked),
                excluded,
                tuple(dict.fromkeys([*overrides, *self._provider.overrides()])),
                preferred,
            )
            try:
                return [pin for pin in self.dated.resolve(problem, *flags) if pin.name != GATE.name]
            except BuildFailure as failure:
                self._provider.learn_failure(failure)

    def _asked(self, line: Line, plan: Plan) -> Line:
        return self._provider.provide(line, candidate_for(line, plan)).asked if line.url else bare(line)

    def _guessed(self, lines: Sequence[Line], stack: StackLines, plan: Plan) -> Iterator[Line]:
        """List the stand-ins whose versions only a source build will tell. They meet any range."""
        for line in lines:
            if line.url and line not in stack.asked:
                provided = self._provider.provide(line, candidate_for(line, plan))
                if provided.overrules:
                    yield provided.asked

    def _refuse_or_set_aside(self, plan: Plan, diagnosis: Diagnosis) -> None:
        refused = {} if self._rules.tolerates_conflicts else dict(diagnosis.conflicting)
        for line, failure in diagnosis.unavailable.items():
            is_hopeless = flaw_of(line) or self._needs_another_torch(plan, line, failure)
            # Once the list is lost, no time is spent on an excuse.
            if is_hopeless or refused or not self._rules.excuses(line, failure):
                refused[line] = failure
        if refused:
            raise refusal_of(refused, plan, self._resolver)
        self.set_aside.update({**diagnosis.unavailable, **diagnosis.conflicting})

    def _needs_another_torch(self, plan: Plan, line: Line, failure: NoSolution) -> bool:
        """Whether no torch that runs here suits the line. Raises the choice's own refusal, if it has one."""
        needed = [found.dependency for found in dependencies_in(failure) if found.name in NEEDING_TORCH]
        if not needed or plan.request.torch.pin:
            return False
        needed = [attrs.evolve(dependency, owner=line.cited) for dependency in needed]
        self.planner.plan([*self.dependencies, *needed])
        return True


def _overruling_pins(lines: Sequence[Line], asked: Sequence[Line]) -> list[Line]:
    """List the pins that may overrule what packages ask for. An override would free a line from its index."""
    pins = [line for line in asked if line.pin and not line.url]
    pins += [bare(line) for line in lines if is_condas_pin(line)]
    return [line for line in pins if not line.index]


def _records_overrides(plan: Plan, asked: Sequence[Line]) -> list[Line]:
    lines = [*asked, *_records_constraints(plan)]
    names = plan.document.overriding.difference(line.name for line in lines if line.index)
    return [attrs.evolve(line, constraint=False) for line in lines if line.name in names]


def _records_constraints(plan: Plan) -> list[Line]:
    constraints = [line for line in plan.lines if line.constraint and line.name]
    return [bare(line) for line in constraints if line.allowed or line.url]
