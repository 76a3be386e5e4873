"""Choosing torch's release together with the rest of the list, by metadata alone.

A pinned torch, or none, takes one resolve. An open one takes two: the packages first choose among the
releases that run here, and the list is then resolved beside the build that the choice makes of that.
"""

from __future__ import annotations

import abc
import contextlib
import functools
from typing import Sequence

import attrs
from packaging.specifiers import SpecifierSet

from agent_torch.environment.uv import NoSolution
from agent_torch.facts.stack import NEEDING_TORCH
from agent_torch.lock import offers
from agent_torch.lock.culprits import Resolution, dependencies_in, flaw_of, mentions, quoted, refusal_of
from agent_torch.lock.dating import DatedResolver
from agent_torch.lock.planner import Leeway, is_torch_fixed, lines_to_install
from agent_torch.lock.provider import MetadataProvider
from agent_torch.lock.resolver import Pin, Problem, bare
from agent_torch.model.choice import Candidate, Source
from agent_torch.model.errors import NoBuildError
from agent_torch.model.findings import Code, enumerated
from agent_torch.model.line import Line
from agent_torch.model.requires import Dependency
from agent_torch.model.stand_in import StandIn
from agent_torch.model.versions import NEWEST
from agent_torch.plan import Plan


class Rules(abc.ABC):
    """What an install or a verdict makes of a line.

    set_aside: the lines that have failed, and are no reason to refuse the list.
    """

    def __init__(self, *, tolerates_conflicts: bool) -> None:
        self.tolerates_conflicts = tolerates_conflicts
        self.set_aside: dict[Line, NoSolution] = {}

    @abc.abstractmethod
    def resolves(self, line: Line, candidate: Candidate | None = None) -> bool:
        """Whether the resolver gets this line. If not, no package gets its project either."""

    @abc.abstractmethod
    def excuses(self, line: Line, failure: NoSolution) -> bool:
        """Whether a line that does not resolve even alone may yet install."""

    def unread(self, plan: Plan) -> list[Line]:
        """List the lines that the resolver does not get."""
        return [
            line for line, candidate in lines_to_install(plan).items() if not self.resolves(line, candidate)
        ]


class Reconciler:
    """Finds a plan for the stack and pins for the rest of the list that agree with each other.

    setting: what goes into every resolve, such as the installer's constraints.
    dependencies: what is known to be needed besides the list.
    """

    def __init__(
        self,
        provider: MetadataProvider,
        dated: DatedResolver,
        rules: Rules,
        setting: Problem,
        dependencies: Sequence[Dependency] = (),
    ) -> None:
        self._provider, self._planner, self._resolver = provider, provider.planner, provider.resolver
        self._dated, self._rules, self._setting, self._dependencies = dated, rules, setting, dependencies

    def reconcile(self) -> Resolution:
        """Plan and resolve. Raises NoBuildError if the list cannot install, or UvError if that is unknown."""
        resolution = self._first_agreement()
        if Leeway.of(resolution.plan).adds_packages:
            resolution = self._with_called_companions(self._with_dated_companions(resolution))
        return resolution.with_findings(*self._dated.findings(resolution.pins))

    def _first_agreement(self) -> Resolution:
        plan = self._planner.plan(self._dependencies)
        self._planner.settings.enforce(plan.findings)
        is_decided = is_torch_fixed(plan) or plan.request.torch.own
        if plan.choice is None or is_decided:
            with contextlib.suppress(NoSolution):
                resolution = self._attempt(self._dependencies)
                if resolution.plan.choice or not _concerns_torch(resolution.pins):
                    return resolution
        return self._with_release_chosen(plan)

    def _with_release_chosen(self, plan: Plan) -> Resolution:
        """Let the packages choose among the releases that run, and take the best plan that agrees."""
        pins = self._without_culprits(self._beside_menu(offers.without_caps(plan, offers.caps_of(plan)))).pins
        dependencies = [*self._dependencies, *offers.dependencies_shown(pins)]
        preferred = [*dependencies, *offers.limits_from(plan, pins, exact=False)]
        try:
            return self._attempt(preferred)
        except NoSolution as error:
            failure = error
        ways = [functools.partial(self._with_older_torch, plan, preferred, failure)]
        # A package may need just the releases that it has chosen.
        if _concerns_torch(dependencies_in(failure)):
            limits = offers.limits_from(plan, pins, exact=True)
            exact = functools.partial(self._attempt, [*dependencies, *limits])
            # Those are the newest that suit it, where a day asks for the nearest.
            ways = [*ways, exact] if self._planner.settings.day else [exact, *ways]
        for way in ways:
            with contextlib.suppress(NoBuildError, NoSolution):
                return way()
        plan = self._planner.plan(preferred)
        return self._without_culprits(self._beside_stack(plan, plan.request.dependencies))

    def _with_older_torch(
        self, listed: Plan, dependencies: Sequence[Dependency], failure: NoSolution
    ) -> Resolution:
        """Take the newest torch whose own dependencies agree with the rest."""
        while not listed.request.torch.pin and any(line.name == "torch" for line in mentions(failure)):
            build = self._planner.plan(dependencies).build
            if build is None:
                break
            bar = Dependency("torch", SpecifierSet(f"!={build.version}"), owner="the list")
            # With none left, the choice falls back on one that is ruled out.
            if bar in dependencies:
                break
            dependencies = [*dependencies, bar]
            try:
                return self._attempt(dependencies)
            except NoSolution as error:
                failure = error
        raise failure

    def _with_dated_companions(self, resolution: Resolution) -> Resolution:
        for pin in resolution.pins:
            if pin.name in offers.open_companions(resolution.plan):
                resolution = self._with_older_companion(pin, resolution)
        return resolution

    def _with_older_companion(self, companion: Pin, resolution: Resolution) -> Resolution:
        """Take the companion's release of the record's day, or the first later one that fits as well."""
        plan = resolution.plan
        for limit in self._dated.limits_on(companion, plan):
            with contextlib.suppress(NoBuildError, NoSolution):
                older = self._attempt([*plan.request.dependencies, limit])
                if _is_as_good(older.plan, plan) and companion.name in offers.open_companions(older.plan):
                    return older
        return resolution

    def _with_called_companions(self, resolution: Resolution) -> Resolution:
        """Add the companions that the chosen ones call without declaring it, where that moves nothing."""
        plan = resolution.plan
        if self._setting.builds_sdists and (called := offers.called_by(plan)):
            with contextlib.suppress(NoBuildError, NoSolution):
                wider = self._with_dated_companions(self._attempt([*plan.request.dependencies, *called]))
                if _is_as_good(wider.plan, plan):
                    return wider.with_findings(*map(offers.note_on_called, called))
        return resolution

    def _attempt(self, dependencies: Sequence[Dependency]) -> Resolution:
        """Resolve the plan for these dependencies, and plan again for as long as more come to light."""
        resolution = self._resolve_or_relax(self._planner.plan(dependencies), dependencies)
        if resolution.plan.build is None or not Leeway.of(resolution.plan).steers_stack:
            return resolution
        known = {dependency.name for dependency in dependencies}
        more = [found for found in offers.dependencies_shown(resolution.pins) if found.name not in known]
        return self._attempt([*dependencies, *more]) if more else resolution

    def _resolve_or_relax(self, plan: Plan, dependencies: Sequence[Dependency]) -> Resolution:
        """Resolve a plan, if need be without the caps and the runtime that we have added for its own good."""
        try:
            return self._beside_stack(plan, dependencies).resolve()
        except NoSolution as error:
            failure = error
        uncapped = offers.without_caps(plan, {line.name for line in mentions(failure)})
        if uncapped is not plan:
            with contextlib.suppress(NoSolution):
                return self._resolve_or_relax(uncapped, dependencies)
        optional = {candidate.name: candidate for candidate in plan.candidates if candidate.optional}
        if not optional:
            raise failure
        # A runtime that cannot be had even without the list is no conflict.
        unavailable = self._beside_stack(plan, dependencies).diagnose().unavailable
        if any(line.name in optional for line in unavailable):
            raise failure
        idle = Code.IDLE_ACCELERATOR.warning(
            "torch gets no TPU runtime and will use the CPU: "
            f"{enumerated(optional.values())} could not be installed: {quoted(failure)}\n"
            "hint: set xla: off to stop trying, or xla: on to make this an error"
        )
        without_runtime = self._planner.plan(dependencies, with_runtime=False)
        return self._resolve_or_relax(without_runtime.with_findings(idle), dependencies)

    def _without_culprits(self, resolution: Resolution) -> Resolution:
        """Resolve, and set aside the lines that fail. Raises the refusal, if one of them has no excuse."""
        resolution.diagnose()
        refused = {} if self._rules.tolerates_conflicts else dict(resolution.conflicting)
        for line, failure in resolution.unavailable.items():
            is_hopeless = flaw_of(line) or self._needs_another_torch(resolution.plan, line, failure)
            # Once the list is lost, no time is spent on an excuse.
            if is_hopeless or refused or not self._rules.excuses(line, failure):
                refused[line] = failure
        if refused:
            raise refusal_of(refused, resolution.plan, self._resolver)
        self._rules.set_aside.update({**resolution.unavailable, **resolution.conflicting})
        return resolution

    def _needs_another_torch(self, plan: Plan, line: Line, failure: NoSolution) -> bool:
        """Whether no torch that runs here suits the line. Raises the choice's own refusal, if it has one."""
        needed = [found.dependency for found in dependencies_in(failure) if found.name in NEEDING_TORCH]
        if not needed or plan.request.torch.pin:
            return False
        needed = [attrs.evolve(dependency, owner=line.cited) for dependency in needed]
        self._planner.plan([*self._dependencies, *needed])
        return True

    def _beside_menu(self, plan: Plan) -> Resolution:
        """Set the list beside a stand-in for each release that runs here."""
        lines = [line for line in self._lines(plan) if not offers.follows_torch(line, plan)]
        menu = offers.ReleaseMenu(plan, self._planner.torch_versions(plan))
        taken = {line.name for line in lines}
        stack, setting = menu.stack(self._setting_for(plan), taken, self._resolver.scratch)
        # What comes first is decided first, and no package should go back for the sake of the newest torch.
        return self._resolution(plan, [*lines, *stack], stack, setting)

    def _beside_stack(self, plan: Plan, dependencies: Sequence[Dependency]) -> Resolution:
        """Set the list beside the very stack that the plan has chosen."""
        lines, kept, scratch = self._lines(plan), plan.kept, self._resolver.scratch
        extras = {line.name: line.extras for line in lines}
        stand_ins = [offers.kept_stand_in(kept[name]).line(scratch, extras.get(name, ())) for name in kept]
        lines = [line for line in lines if line.name not in kept]
        chosen = [self._provider.asked(line, plan) for line in lines if line.name in plan.chosen_names]

        known = {*extras, *plan.chosen_names}
        if plan.choice:
            known.update(dependency.name for dependency in dependencies)
        possible = NEEDING_TORCH if Leeway.of(plan).steers_stack else ()
        setting = self._setting_for(plan).plus(
            # A part of the list must meet the same stack as the whole.
            map(offers.as_constraint, [*stand_ins, *chosen]),
            excluded=offers.rivals(plan, {*self._planner.given, *self._planner.keep}),
            # These let any dependency on a project pass, and show that there is one.
            overrides=[StandIn(name, NEWEST).line(scratch) for name in possible if name not in known],
        )
        return self._resolution(plan, [*stand_ins, *lines], [*stand_ins, *chosen], setting)

    def _resolution(self, plan: Plan, lines: list[Line], stack: list[Line], setting: Problem) -> Resolution:
        may_overrule = self._rules.tolerates_conflicts
        return Resolution(plan, lines, stack, setting, self._provider, self._dated, may_overrule)

    def _setting_for(self, plan: Plan) -> Problem:
        omitted = plan.document.omitted - plan.chosen_names
        return self._setting.plus([], excluded=omitted.union(line.name for line in self._rules.unread(plan)))

    def _lines(self, plan: Plan) -> list[Line]:
        """List the lines for the resolver, and put off those that are built against torch."""
        left_out = {*self._rules.unread(plan), *self._rules.set_aside}
        lines = [line for line in lines_to_install(plan) if line not in left_out]
        built = {candidate.name for candidate in plan.candidates if candidate.source is Source.BUILD}
        for line in (line for line in lines if line.name in built and not line.url):
            # Both today's release and the day's have a setup.py that needs torch to tell anything.
            for pin in filter(None, [self._resolver.finds(bare(line)), self._dated.finds(bare(line))]):
                self._provider.build_late(pin.release, needs_torch=True)
        return lines


def _concerns_torch(needed: Sequence[Pin | Line]) -> bool:
    return any(project.name in NEEDING_TORCH for project in needed)


def _is_as_good(other: Plan, plan: Plan) -> bool:
    """Whether another plan has the same build of torch, and the same warnings."""
    return (other.build, other.warnings) == (plan.build, plan.warnings)
