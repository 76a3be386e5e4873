"""Resolving as of the record's day: what the list leaves open gets the newest release of that time.

The list is first resolved as it is, so the date never causes a failure. Each project whose release turns out
to be later then gets a cut-off of its own. uv's cut-off for all projects would hide every file without an
upload time, and every pin that is newer than the record.
"""

from __future__ import annotations

import re
from datetime import date, timedelta
from typing import Collection, Iterable, Iterator, NamedTuple, Sequence

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.environment.uv import BuildFailure, NoSolution, UvError
from agent_torch.facts.releases import granted_on, python_released, python_supported
from agent_torch.lock.planner import Leeway, Planner
from agent_torch.lock.release_files import Upload, Uploads
from agent_torch.lock.resolver import WITHOUT_DEPENDENCIES, Pin, Problem, Resolver, names_in, no_solution
from agent_torch.model.findings import Code, Finding, abridged
from agent_torch.model.line import Document, Line, requirement_line
from agent_torch.model.requires import Dependency
from agent_torch.model.versions import public_version, release_of
from agent_torch.plan import Plan
from agent_torch.record.line_syntax import parse_line
from agent_torch.record.locations import is_elsewhere


class Move(NamedTuple):
    """The projects that may be as new as a later day."""

    day: date = date.min
    names: Collection[str] = ()


_NO_MOVE = Move()


class DatedResolver:
    """Holds a resolver's answers to the planner's day. A fully pinned list gives it that of its newest pin.

    has_changed_an_answer: whether any answer differs from today's.
    """

    def __init__(self, planner: Planner, resolver: Resolver) -> None:
        self._planner, self._resolver = planner, resolver
        self._uploads = Uploads(planner.worker, resolver)
        self._is_dated_by_pins = planner.settings.as_of == "auto" and _is_fully_pinned(planner.document)
        self._days_of_pins: set[date] = set()
        # The newest release that was met of each project that is held back.
        self._late: dict[str, Upload] = {}
        # No cut-off reaches a find-links page, so a late copy there needs a constraint.
        self._copies: dict[Line, date] = {}
        self._last_move = _NO_MOVE
        # What only pins that are newer than the record need is of their day.
        self._own_days: dict[str, date] = {}
        # The projects of which the date has brought another release than today's, and those that failed.
        self._changed: set[str] = set()
        self._unbuildable: set[str] = set()
        self._fault: UvError | None = None
        self.has_changed_an_answer = False

    @property
    def granted(self) -> list[Line]:
        """What an environment had without asking on the record's day, or on that of its oldest pin."""
        return list(map(parse_line, granted_on(min([self._last_day, *self._days_of_pins]))))

    @property
    def _last_day(self) -> date:
        return self._planner.settings.day or date.max

    def resolve(self, problem: Problem) -> list[Pin]:
        """Pin the lines and all that they need. Raises what the resolver would without a date."""
        self._resolver.build_limits = self.granted
        pins = self._resolver.resolve(problem)
        if problem.is_guess:
            return pins
        try:
            dated = self._dated(problem, pins)
        except BuildFailure:
            raise
        except UvError as fault:
            self._fault = fault
            return pins
        todays = {pin.release for pin in pins}
        self.has_changed_an_answer |= {pin.release for pin in dated} != todays
        self._changed.update(pin.name for pin in dated if pin.release not in todays)
        return dated

    def finds(self, line: Line) -> Pin | None:
        """Pin one line, if an index has a file for it."""
        try:
            return self.resolve(WITHOUT_DEPENDENCIES.plus([line]))[0]
        except NoSolution:
            return None

    def pass_over_sdists(self, name: str) -> bool:
        """Take only wheels of a project whose old release does not build. False if the date is no cause."""
        if name not in self._changed - self._unbuildable:
            return False
        self._unbuildable.add(name)
        return True

    def limits_on(self, pin: Pin, plan: Plan) -> Iterator[Dependency]:
        """Make limits that take a companion back: to the day's release, and then to each later one."""
        if self._planner.settings.day is None:
            return
        chosen, requirement = public_version(pin.version), plan.request.requirements.get(pin.name)
        allowed = SpecifierSet(f"<={chosen}") & (requirement.range if requirement else "")
        lowest = self._resolver.with_switch("--resolution", "lowest")
        try:
            found = self.finds(requirement_line(pin.name, str(allowed)))
            while found and (version := public_version(found.version)) < chosen:
                yield Dependency(pin.name, SpecifierSet(f"<={version}"), owner="the record's day")
                found = lowest.finds(requirement_line(pin.name, str(allowed & f">{version}")))
        except UvError as fault:
            self._fault = fault

    def findings(self, pins: Sequence[Pin]) -> list[Finding]:
        """Report the open packages of an answer that are newer than the day."""
        day = self._planner.settings.day
        if day is None and not self._is_dated_by_pins:
            return []
        if self._fault:
            message = f"what the list leaves open may get today's releases: {self._fault.message}"
            return [Code.INDEX_FALLBACK.note(message)]
        held = self._late.keys() - {line.name for line in self.granted}
        moved = [f"{pin.name} {pin.version}" for pin in self._later(pins) if pin.name in held]
        message = f"no release of {day} suits this list on this worker, so these are later: {abridged(moved)}"
        return [Code.DATE_MOVED.note(message)] if moved else []

    def _dated(self, problem: Problem, pins: list[Pin]) -> list[Pin]:
        """Turn an answer of today into one of the day, with what that day took for granted."""
        if self._planner.settings.as_of == "now":
            return pins
        # What is taken for granted decides no verdict.
        installs = not {"--no-build", "--no-deps"} & {*problem.flags, *self._resolver.indexes.switches}
        if installs or self._is_dated_by_pins:
            self._learn_days_of_pins(problem, pins)
        self._resolver.build_limits = self.granted
        if installs:
            problem, pins = self._with_granted(problem, pins)
        day = self._planner.settings.day
        return self._as_of(day, problem, pins) if day else pins

    def _learn_days_of_pins(self, problem: Problem, pins: Sequence[Pin]) -> None:
        """Note the days of the oldest pin and the newest. The whole list may come after parts of it."""
        planner = self._planner
        pinned = _pinned_releases(line for line in planner.document.flattened() if line.installs)
        torch = planner.plan().request.torch.version
        if not (pinned or torch):
            return
        self._uploads.learn(pins, problem)
        uploads = self._uploads.of(pins)
        # A pin for another platform must not lend the list the date of today's release of its project.
        days = self._days_of_pins
        days.update(upload.day for pin, upload in uploads.items() if _pinned_releases([pin.line]) & pinned)
        # Beside indexes without dates, torch's own would hold nothing back.
        if uploads and torch:
            days.add(planner.catalog.facts.day_of(release_of(torch)))
        if days and self._is_dated_by_pins:
            planner.set_day(max(days), "the newest pin's upload")

    def _with_granted(self, problem: Problem, pins: list[Pin]) -> tuple[Problem, list[Pin]]:
        """Add what every environment had at that time, unless the list or its indexes rule that out."""
        if not Leeway.of(self._planner.plan()).adds_packages:
            return problem, pins
        wider = problem.plus(self.granted)
        try:
            return wider, self._resolver.resolve(wider)
        except NoSolution:
            return problem, pins

    def _as_of(self, day: date, problem: Problem, pins: list[Pin]) -> list[Pin]:
        """Hold back each late project, until the answer has no new one."""
        self._learn_late(problem, pins)
        if self._planner.settings.is_day_inferred:
            self._own_days = self._days_of_later_pins(problem, pins)
        # An older release may need projects that today's does not.
        while self._held(problem):
            pins = self._earliest(day, problem)
            if not self._learn_late(problem, pins):
                break
        return pins

    def _later(self, pins: Iterable[Pin]) -> dict[Pin, Upload]:
        """Find the pins that were uploaded after the day."""
        return {pin: upload for pin, upload in self._uploads.of(pins).items() if upload.day > self._last_day}

    def _learn_late(self, problem: Problem, pins: Sequence[Pin]) -> bool:
        """Note the open projects whose release is later than the day. True if any of them is news."""
        fixed, known = _fixed(problem), (dict(self._late), dict(self._copies))
        candidates = [pin for pin in pins if pin.name not in fixed and pin.release not in problem.preferred]
        self._uploads.learn(candidates, problem)
        for pin, upload in self._later(candidates).items():
            if upload.day > self._late.setdefault(pin.name, upload).day:
                self._late[pin.name] = upload
            if upload.is_copy:
                self._copies[requirement_line(pin.name, f"!={pin.version}", constraint=True)] = upload.day
        return (self._late, self._copies) != known

    def _days_of_later_pins(self, problem: Problem, pins: Sequence[Pin]) -> dict[str, date]:
        """Date the pins that were edited in after the record's day, and the projects that only they need."""
        fixed, listed = _fixed(problem), {line.name for line in problem.lines if not line.constraint}
        days = {pin.name: upload.day for pin, upload in self._later(pins).items() if pin.name in fixed}
        waiting = [pin for pin in pins if pin.users and pin.name not in listed]
        while reached := [pin for pin in waiting if days.keys() >= set(pin.users)]:
            for pin in reached:
                days[pin.name] = min(days[user] for user in pin.users)
                waiting.remove(pin)
        return days

    def _held(self, problem: Problem) -> set[str]:
        """Name the late projects that the problem leaves open."""
        return self._late.keys() - _fixed(problem)

    def _earliest(self, day: date, problem: Problem) -> list[Pin]:
        """Resolve as of the day, and failing that with as few projects as little later as will do."""
        held, worker = self._held(problem), self._planner.worker
        # On a Python that did not exist yet, uv would go back to any release that needs no compiled one.
        if day < python_released(worker) and any(self._late[name].is_compiled for name in held):
            day = python_supported(worker)
        answer = self._try(problem, day)
        if isinstance(answer, list):
            return answer
        if isinstance(again := self._try(problem, day, self._last_move), list):
            return again

        later = self._first_day_that_works(day, problem)
        moved: set[str] = set()
        while not isinstance(answer, list):
            if moved == held:
                raise answer
            suspects = names_in(answer.words) & (held - moved)
            moved = moved | suspects if suspects else held
            self._last_move = Move(later, moved)
            answer = self._try(problem, day, self._last_move)
        return answer

    def _first_day_that_works(self, failing: date, problem: Problem) -> date:
        """Bisect between a day that fails and the newest upload, which holds nothing back."""
        working = max(upload.day for upload in self._late.values())
        while (working - failing).days > 1:
            middle = failing + (working - failing) // 2
            if isinstance(self._try(problem, middle), list):
                working = middle
            else:
                failing = middle
        return working

    def _try(self, problem: Problem, day: date, move: Move = _NO_MOVE) -> list[Pin] | UvError:
        """Resolve with the cut-offs of a day, or return why that fails."""
        try:
            return self._with_every_extra(problem, self._with_cutoffs(problem, day, move))
        except NoSolution as failure:
            return failure
        except BuildFailure as failure:
            # Such a package is built later, beside torch.
            if failure.needs_torch:
                raise
            return failure

    def _with_every_extra(self, problem: Problem, dated: Problem) -> list[Pin]:
        """Resolve ``dated``. Raises NoSolution if a release is too old for an extra, where uv only warns."""
        pins, todays = self._resolver.resolve(dated), self._resolver.resolve(problem)
        older = {pin.name: pin for pin in pins}
        held = self._held(problem).intersection(older)
        for newer in (pin for pin in todays if pin.name in held):
            lost, old = _needed_by(newer.name, todays).difference(older), older[newer.name]
            for extra in old.line.extras if lost else ():
                if lost & self._brought_by(extra, newer, problem) and not self._brought_by(extra, old, dated):
                    raise no_solution(f"{old.release.code} lacks the extra {extra}")
        return pins

    def _brought_by(self, extra: str, pin: Pin, problem: Problem) -> set[str]:
        """Name the projects that a release needs only for an extra."""
        with_it = self._resolver.resolve(_with_only([extra], pin, problem))
        without = self._resolver.resolve(_with_only([], pin, problem))
        return _needed_by(pin.name, with_it) - _needed_by(pin.name, without)

    def _with_cutoffs(self, problem: Problem, day: date, move: Move) -> Problem:
        held = sorted(self._held(problem))
        until = {name: self._last_day_for(name, move.day if name in move.names else day) for name in held}
        bars = [bar for bar, uploaded in self._copies.items() if uploaded > until.get(bar.name, date.max)]
        # A project's cut-off replaces the installer's own, so it must not be the later one.
        cut_off = [name for name in held if until[name] < self._late[name].day]
        flags = [f"--exclude-newer-package={name}={end_of(until[name])}" for name in cut_off]
        # Today's release needs no compiler, and that must stay so.
        wheels_only = {name for name in cut_off if self._late[name].is_compiled or name in self._unbuildable}
        wheels_only |= self._unbuildable - self._late.keys()
        if problem.builds_sdists:
            flags += [f"--only-binary={name}" for name in sorted(wheels_only)]
        return problem.plus(bars, *flags)

    def _last_day_for(self, name: str, day: date) -> date:
        """Tell how new a project may be. What is taken for granted must run on the worker's Python."""
        day = max(day, self._own_days.get(name, day))
        if any(line.name == name for line in self.granted):
            return max(day, python_supported(self._planner.worker))
        return day


def end_of(day: date) -> str:
    """Spell a day as uv's cut-off, which would take a plain date in the machine's time zone."""
    return f"{day + timedelta(days=1)}T00:00:00Z"


def _fixed(problem: Problem) -> set[str]:
    """Name the projects whose release the list decides."""
    return {line.name for line in (*problem.lines, *problem.overrides) if line.pin or line.url}


def _with_only(extras: Sequence[str], pin: Pin, problem: Problem) -> Problem:
    """Ask for a release with these extras, whichever the list and its packages ask for."""
    line = requirement_line(pin.name, pin.line.versions, extras=extras)
    index = next((bound.index for bound in problem.lines if bound.name == pin.name and bound.index), "")
    if not index:
        return problem.plus([], overrides=[line])
    # An override would free it from its index, so all who may ask for an extra stay out instead.
    others = tuple(other for other in problem.lines if other.name not in (pin.name, *pin.users))
    return problem._replace(lines=others).plus([attrs.evolve(line, index=index)], excluded=pin.users)


def _needed_by(name: str, pins: Sequence[Pin]) -> set[str]:
    return {pin.name for pin in pins if name in pin.users}


def _pinned_releases(lines: Iterable[Line]) -> set[tuple[str, Version]]:
    return {(line.name, public_version(line.pin)) for line in lines if line.pin}


def _is_fully_pinned(document: Document) -> bool:
    """Whether each line names one release or one file, as in a list that a program has recorded."""
    return not document.is_closed and all(_is_pinned(line) for line in document.flattened() if line.installs)


def _is_pinned(line: Line) -> bool:
    """Whether it names one release or file. A path on another machine does, as it is a freeze's."""
    if line.pin:
        return True
    return is_elsewhere(line) or re.search(r"@[0-9a-f]{40}\b", line.url) is not None
