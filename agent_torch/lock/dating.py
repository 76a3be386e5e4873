"""Resolving as of the record's day: what the list leaves open gets the newest release of that time.

The list is first resolved as it is, so the date never causes a failure. Each project whose release turns out
to be later then gets a cut-off of its own. uv's cut-off for all projects would hide every file without an
upload time, and every pin that is newer than the record.
"""

from __future__ import annotations

import contextlib
from datetime import date, timedelta
from typing import Collection, NamedTuple, Sequence

from agent_torch.environment.uv import BuildFailure, NoSolution, UvError
from agent_torch.facts.dates import python_released, python_supported
from agent_torch.lock.planner import Planner
from agent_torch.lock.release_days import Upload, Uploads, names_in, release_in
from agent_torch.lock.resolver import Pin, Problem, Resolver
from agent_torch.lock.uv_cache import UvCache
from agent_torch.model.findings import Code, Finding, abridged
from agent_torch.model.line import Line, requirement_line
from agent_torch.model.versions import release_of


class Move(NamedTuple):
    """The projects that may be as new as a later day."""

    day: date
    names: Collection[str]


def end_of(day: date) -> str:
    """Spell a day as uv's cut-off, which would take a plain date in the machine's time zone."""
    return f"{day + timedelta(days=1)}T00:00:00Z"


class Dating:
    """A resolver that goes by the planner's day, or else by the newest pin of a fully pinned list."""

    def __init__(self, planner: Planner, resolver: Resolver, cache: UvCache) -> None:
        self._planner, self._resolver = planner, resolver
        self._uploads = Uploads(planner.worker, resolver, cache)
        # The newest release that was met of each project that is held back.
        self._late: dict[str, Upload] = {}
        # No cut-off reaches a find-links page, so a late copy there needs a constraint.
        self._copies: dict[Line, date] = {}
        self._last_move: Move | None = None
        self._is_dated_by_pins = planner.settings.as_of == "auto" and planner.is_fully_pinned
        self.has_changed_an_answer = False
        self._fault: UvError | None = None

    def resolve(self, problem: Problem, *flags: str) -> list[Pin]:
        """Pin the lines and all that they need. Raises what the resolver would without a date."""
        self._resolver.build_limits = self._planner.granted
        pins = self._resolver.resolve(problem, *flags)
        if self._resolver.is_guessing:
            return pins
        try:
            dated = self._dated(problem, flags, pins)
        except BuildFailure:
            raise
        except UvError as fault:
            self._fault = fault
            return pins
        self.has_changed_an_answer |= list(map(release_in, dated)) != list(map(release_in, pins))
        return dated

    def finds(self, line: Line) -> Line | None:
        """Pin one line, if an index has a file for it."""
        with contextlib.suppress(NoSolution):
            return self.resolve(Problem((line,)), "--no-deps")[0].line
        return None

    def findings(self, pins: Sequence[Pin]) -> list[Finding]:
        """Report the open packages of an answer that are newer than the day."""
        if self._fault and (self._planner.settings.day or self._is_dated_by_pins):
            message = f"what the list leaves open may get today's releases: {self._fault.message}"
            return [Code.INDEX_FALLBACK.note(message)]
        day, granted = self._planner.settings.day, {line.name for line in self._planner.granted}
        moved = []
        for pin in pins:
            upload = self._uploads.of(pin)
            if day and upload and upload.day > day and pin.name in self._late.keys() - granted:
                moved.append(f"{pin.name} {pin.line.pin}")
        if not moved:
            return []
        message = f"no release of {day} suits this list on this worker, so these are later: {abridged(moved)}"
        return [Code.DATE_MOVED.note(message)]

    def _dated(self, problem: Problem, flags: Sequence[str], pins: list[Pin]) -> list[Pin]:
        # What is taken for granted decides no verdict.
        installs = not {"--no-build", "--no-deps"} & {*flags, *self._resolver.indexes.switches}
        if self._is_dated_by_pins or (installs and self._planner.settings.as_of != "now"):
            self._learn_days_of_pins(problem, pins)
        self._resolver.build_limits = self._planner.granted
        if installs and self._planner.granted:
            problem, pins = self._with_granted(problem, flags, pins)
        day = self._planner.settings.day
        return self._as_of(day, problem, flags, pins) if day else pins

    def _learn_days_of_pins(self, problem: Problem, pins: Sequence[Pin]) -> None:
        """Tell the planner of the oldest pin and the newest. The whole list may come after parts of it."""
        planner = self._planner
        pinned = {line.name for line in planner.document.flattened() if line.installs and line.pin}
        torch = planner.plan().request.torch.version
        if not (pinned or torch):
            return
        self._uploads.learn(pins, problem)
        uploads = {pin.name: upload for pin in pins if (upload := self._uploads.of(pin))}
        days = [upload.day for name, upload in uploads.items() if name in pinned]
        # Beside indexes without dates, torch's own would hold nothing back.
        if uploads and torch:
            days.append(planner.catalog.facts.day_of(release_of(torch)))
        planner.oldest_pin = min([planner.oldest_pin, *days])
        if days and self._is_dated_by_pins:
            planner.set_day(max([planner.settings.day or date.min, *days]), "the newest pin's upload")

    def _as_of(self, day: date, problem: Problem, flags: Sequence[str], pins: list[Pin]) -> list[Pin]:
        self._learn_late(day, problem, pins)
        # An older release may need projects that today's does not.
        while self._held(problem):
            pins = self._earliest(day, problem, flags)
            if not self._learn_late(day, problem, pins):
                break
        return pins

    def _with_granted(
        self, problem: Problem, flags: Sequence[str], pins: list[Pin]
    ) -> tuple[Problem, list[Pin]]:
        """Add what every environment had at that time, unless the list or its indexes rule that out."""
        plan = self._planner.plan()
        if plan.request.hash_locked or plan.document.is_closed:
            return problem, pins
        wider = problem._replace(lines=(*problem.lines, *self._planner.granted))
        try:
            return wider, self._resolver.resolve(wider, *flags)
        except NoSolution:
            return problem, pins

    def _learn_late(self, day: date, problem: Problem, pins: Sequence[Pin]) -> bool:
        """Note the open projects whose release is later than the day. True if any of them is news."""
        fixed = _fixed(problem)
        installed = {line.code for line in problem.preferred}
        candidates = [pin for pin in pins if pin.name not in fixed and release_in(pin) not in installed]
        self._uploads.learn(candidates, problem)
        has_news = False
        for pin in candidates:
            upload, known = self._uploads.of(pin), self._late.get(pin.name)
            if upload is None or upload.day <= day:
                continue
            if known is None or upload.day > known.day:
                self._late[pin.name], has_news = upload, True
            bar = requirement_line(pin.name, f"!={pin.line.pin}", constraint=True)
            if upload.is_copy and bar not in self._copies:
                self._copies[bar], has_news = upload.day, True
        return has_news

    def _held(self, problem: Problem) -> set[str]:
        return self._late.keys() - _fixed(problem)

    def _earliest(self, day: date, problem: Problem, flags: Sequence[str]) -> list[Pin]:
        """Resolve as of the day, and failing that with as few projects as little later as will do."""
        held, worker = self._held(problem), self._planner.worker
        # On a Python that did not exist yet, uv would go back to any release that needs no compiled one.
        if day < python_released(worker) and any(self._late[name].is_compiled for name in held):
            day = python_supported(worker)
        answer = self._try(problem, flags, day)
        if isinstance(answer, list):
            return answer
        if self._last_move and isinstance(again := self._try(problem, flags, day, self._last_move), list):
            return again

        later = self._first_day_that_works(day, problem, flags)
        moved: set[str] = set()
        while not isinstance(answer, list):
            if moved == held:
                raise answer
            moved = moved | (names_in(answer) & held - moved or held)
            self._last_move = Move(later, moved)
            answer = self._try(problem, flags, day, self._last_move)
        return answer

    def _first_day_that_works(self, failing: date, problem: Problem, flags: Sequence[str]) -> date:
        working = max(upload.day for upload in self._late.values())
        while (working - failing).days > 1:
            middle = failing + (working - failing) // 2
            if isinstance(self._try(problem, flags, middle), list):
                working = middle
            else:
                failing = middle
        return working

    def _try(
        self, problem: Problem, flags: Sequence[str], day: date, move: Move | None = None
    ) -> list[Pin] | UvError:
        """Resolve with the cut-offs of a day, or return why that fails."""
        granted, cutoffs = {line.name for line in self._planner.granted}, []
        bars: list[Line] = []
        for name in sorted(self._held(problem)):
            until = move.day if move and name in move.names else day
            if name in granted:
                until = max(until, python_supported(self._planner.worker))
            bars += [bar for bar, uploaded in self._copies.items() if bar.name == name and uploaded > until]
            # A project's cut-off replaces the installer's own, so it must not be the later one.
            if until < self._late[name].day:
                cutoffs.append(f"--exclude-newer-package={name}={end_of(until)}")
                # Today's release needs no compiler, and that must stay so.
                if self._late[name].is_compiled and "--no-build" not in flags:
                    cutoffs.append(f"--only-binary={name}")
        try:
            return self._resolver.resolve(problem._replace(lines=(*problem.lines, *bars)), *flags, *cutoffs)
        except NoSolution as failure:
            return failure
        except BuildFailure as failure:
            # Such a package is built later, beside torch.
            if failure.wants_torch:
                raise
            return failure


def _fixed(problem: Problem) -> set[str]:
    """Name the projects whose release the list decides."""
    return {
        line.name for line in (*problem.lines, *problem.overrides) if line.name and (line.pin or line.url)
    }
