"""Resolving as of the record's day: what the list leaves open gets the newest release of that time.

The list is first resolved as it is, so the date never causes a failure. Each project whose release turns out
to be later then gets a cut-off of its own. uv's cut-off for all projects would hide every file without an
upload time, and every pin that is newer than the record.
"""

from __future__ import annotations

import contextlib
import re
from datetime import date, timedelta
from typing import Collection, NamedTuple, Sequence

import attrs
from packaging.utils import canonicalize_name

from agent_torch.environment.uv import BuildFailure, NoSolution, UvError
from agent_torch.facts.dates import python_released, python_supported
from agent_torch.facts.stack import is_torchs_library
from agent_torch.inputs.line_syntax import parse_line
from agent_torch.lock.planner import Planner
from agent_torch.lock.release_files import files_of, rows_for
from agent_torch.lock.resolver import Pin, Problem, Resolver, Row
from agent_torch.lock.uv_cache import UvCache
from agent_torch.model.findings import Code, Finding, abridged
from agent_torch.model.line import Line, requirement_line
from agent_torch.model.versions import NEWEST, release_of


class Upload(NamedTuple):
    """When a release reached its index, and whether it has wheels for this platform alone."""

    day: date
    is_compiled: bool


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
        self._planner, self._resolver, self._cache = planner, resolver, cache
        self._uploads: dict[str, Upload | None] = {}
        # The newest release that was met of each project that is held back.
        self._late: dict[str, Upload] = {}
        self._last_move: Move | None = None
        self._is_dated_by_pins = planner.settings.as_of == "auto" and planner.is_fully_pinned
        self.has_changed_an_answer = False
        self._faults: dict[Finding, None] = {}

    def resolve(self, problem: Problem, *flags: str) -> list[Pin]:
        """Pin the lines and all that they need. Raises what the resolver would without a date."""
        self._resolver.build_limits = self._planner.granted
        pins = self._resolver.resolve(problem, *flags)
        if self._resolver.is_guessing:
            return pins
        try:
            if self._is_dated_by_pins:
                self._date_by_pins(problem, pins)
            day = self._planner.settings.day
            dated = self._as_of(day, problem, flags, pins) if day else pins
        except BuildFailure:
            raise
        except UvError as fault:
            message = f"what the list leaves open gets today's releases: {fault.message}"
            self._faults[Code.DATE_MOVED.note(message)] = None
            return pins
        self.has_changed_an_answer |= list(map(_release, dated)) != list(map(_release, pins))
        return dated

    def finds(self, line: Line) -> Line | None:
        """Pin one line, if an index has a file for it."""
        with contextlib.suppress(NoSolution):
            return self.resolve(Problem((line,)), "--no-deps")[0].line
        return None

    def findings(self, pins: Sequence[Pin]) -> list[Finding]:
        """Report the open packages of an answer that are newer than the day."""
        day, granted = self._planner.settings.day, {line.name for line in self._planner.granted}
        moved = []
        for pin in pins:
            upload = self._uploads.get(_release(pin))
            if day and upload and upload.day > day and pin.name in self._late.keys() - granted:
                moved.append(f"{pin.name} {pin.line.pin}")
        if not moved:
            return list(self._faults)
        message = f"no release of {day} suits this list on this worker, so these are later: {abridged(moved)}"
        return [*self._faults, Code.DATE_MOVED.note(message)]

    def _date_by_pins(self, problem: Problem, pins: Sequence[Pin]) -> None:
        """Take the day of the newest pin. The whole list may come after parts of it."""
        listed = {line.name for line in self._planner.document.flattened() if line.installs}
        own = [pin for pin in pins if pin.name in listed and _is_on_an_index(pin)]
        self._learn_uploads(own, problem)
        days = [upload.day for upload in (self._uploads[_release(pin)] for pin in own) if upload]
        torch = self._planner.plan().request.torch.version
        # An index without dates has none to hold anything to, so torch's alone does not count.
        others = [pin for pin in pins if not days and torch and _is_on_an_index(pin)]
        self._learn_uploads(others, problem)
        if torch and (days or any(self._uploads[_release(pin)] for pin in others)):
            days.append(self._planner.catalog.facts.day_of(release_of(torch)))
        if days:
            known = self._planner.settings.day or date.min
            self._planner.set_day(max([known, *days]), "the newest pin's upload")

    def _as_of(self, day: date, problem: Problem, flags: Sequence[str], pins: list[Pin]) -> list[Pin]:
        self._resolver.build_limits = self._planner.granted
        if "--no-deps" not in (*flags, *self._resolver.indexes.switches):
            problem, pins = self._with_granted(problem, flags, pins)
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
        candidates = [pin for pin in pins if pin.name not in fixed and _release(pin) not in installed]
        candidates = [pin for pin in candidates if _is_on_an_index(pin)]
        self._learn_uploads(candidates, problem)
        has_news = False
        for pin in candidates:
            upload, known = self._uploads[_release(pin)], self._late.get(pin.name)
            if upload and upload.day > (known.day if known else day):
                self._late[pin.name], has_news = upload, True
        return has_news

    def _learn_uploads(self, pins: Sequence[Pin], problem: Problem) -> None:
        indexes = {line.name: line.index for line in problem.lines if line.index}
        lines = [
            attrs.evolve(parse_line(_release(pin)), index=indexes.get(pin.name, ""))
            for pin in pins
            if _release(pin) not in self._uploads
        ]
        self._uploads.update(dict.fromkeys(line.code for line in lines))
        while lines:
            try:
                rows = rows_for(lines, self._planner.worker, self._resolver, self._cache)
            except NoSolution as failure:
                # No index has such a release: it is installed, or a URL's.
                others = [line for line in lines if line.name not in _names_in(failure)]
                lines = others if others != lines else []
            else:
                codes = {line.name: line.code for line in lines}
                self._uploads.update({codes[row["name"]]: _upload_in(row) for row in rows})
                return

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
            moved = moved | (_names_in(answer) & held - moved or held)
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
        for name in sorted(self._held(problem)):
            until = move.day if move and name in move.names else day
            if name in granted:
                until = max(until, python_supported(self._planner.worker))
            # A project's cut-off replaces the installer's own, so it must not be the later one.
            if until < self._late[name].day:
                cutoffs.append(f"--exclude-newer-package={name}={end_of(until)}")
                # Today's release needs no compiler, and that must stay so.
                cutoffs += [f"--only-binary={name}"] * self._late[name].is_compiled
        try:
            return self._resolver.resolve(problem, *flags, *cutoffs)
        except NoSolution as failure:
            return failure
        except BuildFailure as failure:
            # Such a package is built later, beside torch.
            if failure.wants_torch:
                raise
            return failure


def _release(pin: Pin) -> str:
    return requirement_line(pin.name, pin.line.versions).code


def _fixed(problem: Problem) -> set[str]:
    """Name the projects whose release the list decides."""
    return {
        line.name for line in (*problem.lines, *problem.overrides) if line.name and (line.pin or line.url)
    }


def _is_on_an_index(pin: Pin) -> bool:
    """Whether it is a release that may have a date. A stand-in has none, and torch decides its libraries."""
    version = pin.line.pin
    if version is None or version.local or version == NEWEST:
        return False
    return not is_torchs_library(pin.name)


def _upload_in(row: Row) -> Upload | None:
    times = [str(file.get("upload-time", "")) for file in files_of(row)]
    if not (times and all(times)):
        return None
    is_compiled = any("-none-any.whl" not in str(wheel.get("url")) for wheel in row.get("wheels", ()))
    return Upload(date.fromisoformat(min(times)[:10]), is_compiled)


def _names_in(failure: UvError) -> set[str]:
    return {canonicalize_name(word.strip(".")) for word in re.findall(r"[\w.-]+", failure.words)}
