"""Resolving as of the record's day: what the list leaves open gets the newest release of that time.

The list is first resolved as it is, so the date never causes a failure. Each project whose release turns out
to be later then gets a cut-off of its own. uv's cut-off for all projects would hide every file without an
upload time, and every pin that is newer than the record.
"""

from __future__ import annotations

import contextlib
from datetime import date, timedelta
from typing import Collection, Iterable, Iterator, NamedTuple, Sequence

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.environment.uv import BuildFailure, NoSolution, UvError
from agent_torch.facts.releases import python_released, python_supported
from agent_torch.facts.stack import is_torchs_library
from agent_torch.lock.planner import Planner, is_complete
from agent_torch.lock.release_files import files_of, rows_for, sha256_of
from agent_torch.lock.resolver import Pin, Problem, Resolver, Row, names_in
from agent_torch.lock.uv_cache import UvCache
from agent_torch.model.findings import Code, Finding, abridged
from agent_torch.model.line import Line, requirement_line
from agent_torch.model.requires import Dependency
from agent_torch.model.versions import NEWEST, public_version, release_of
from agent_torch.model.worker import Worker
from agent_torch.plan import Plan
from agent_torch.record.line_syntax import parse_line

# uv names one absent release at a time.
_ABSENT_RELEASES = 12


class Upload(NamedTuple):
    """When a release reached its index.

    is_compiled: whether it has wheels for this platform alone.
    is_copy: whether uv takes it from a source without dates, which has the main index's very file.
    """

    day: date
    is_compiled: bool
    is_copy: bool = False


class Uploads:
    """Looks up when each release reached its index, once. Call ``learn`` before ``of``."""

    def __init__(self, worker: Worker, resolver: Resolver, cache: UvCache) -> None:
        self._worker, self._resolver, self._cache = worker, resolver, cache
        self._known: dict[str, Upload | None] = {}

    def of(self, pin: Pin) -> Upload | None:
        return self._known.get(release_in(pin))

    def learn(self, pins: Iterable[Pin], problem: Problem) -> None:
        """Look up the pins of an answer to this problem. Raises UvError if the indexes fail."""
        indexes = {line.name: line.index for line in problem.lines if line.index}
        lines = [
            attrs.evolve(parse_line(release_in(pin)), index=indexes.get(pin.name, ""))
            for pin in pins
            if _may_have_a_date(pin) and release_in(pin) not in self._known
        ]
        rows = self._rows(lines, self._resolver)
        uploads = {line: _upload_in(row) for line, row in rows.items()}
        # A wheelhouse must not pair today's numpy with an old pandas.
        undated = [line for line in rows if not (uploads[line] or line.index)]
        if undated and (main := self._resolver.of_main_index()):
            for line, original in self._rows(undated, main).items():
                upload = _upload_in(original)
                own = _hashes(file for file in files_of(rows[line]) if "upload-time" not in file)
                if upload and own <= _hashes(files_of(original)):
                    uploads[line] = upload._replace(is_copy=True)
        self._known.update({line.code: uploads.get(line) for line in lines})

    def _rows(self, lines: Sequence[Line], resolver: Resolver) -> dict[Line, Row]:
        """Find the files of the releases that an index has. Others are installed, or a URL's."""
        for _ in range(_ABSENT_RELEASES):
            try:
                rows = {row["name"]: row for row in rows_for(lines, self._worker, resolver, self._cache)}
            except NoSolution as failure:
                others = [line for line in lines if line.name not in names_in(failure)]
                lines = others if others != lines else []
            else:
                return {line: rows[line.name] for line in lines if line.name in rows}
        return {}


def release_in(pin: Pin) -> str:
    """Spell a pin without its extras."""
    return requirement_line(pin.name, pin.line.versions).code


def _may_have_a_date(pin: Pin) -> bool:
    """Whether to look its date up. A stand-in has none, and torch alone decides its libraries."""
    version = pin.line.pin
    if version is None or is_torchs_library(pin.name):
        return False
    return version != NEWEST and not version.local


def _hashes(files: Iterable[Row]) -> set[str]:
    return set(map(sha256_of, files))


def _upload_in(row: Row) -> Upload | None:
    times = [str(file.get("upload-time", "")) for file in files_of(row)]
    if not times or "" in times:
        return None
    is_compiled = any("-none-any.whl" not in str(wheel.get("url")) for wheel in row.get("wheels", ()))
    return Upload(date.fromisoformat(min(times)[:10]), is_compiled)


class Move(NamedTuple):
    """The projects that may be as new as a later day."""

    day: date
    names: Collection[str]


def end_of(day: date) -> str:
    """Spell a day as uv's cut-off, which would take a plain date in the machine's time zone."""
    return f"{day + timedelta(days=1)}T00:00:00Z"


class DatedResolver:
    """Holds a resolver's answers to the planner's day, or else to the newest pin of a fully pinned list."""

    def __init__(self, planner: Planner, resolver: Resolver, cache: UvCache) -> None:
        self._planner, self._resolver = planner, resolver
        self._uploads = Uploads(planner.worker, resolver, cache)
        # The newest release that was met of each project that is held back.
        self._late: dict[str, Upload] = {}
        # No cut-off reaches a find-links page, so a late copy there needs a constraint.
        self._copies: dict[Line, date] = {}
        self._last_move: Move | None = None
        # What only pins that are newer than the record need is of their day.
        self._own_days: dict[str, date] = {}
        # The projects of which the date has brought another release than today's, and those that failed.
        self._changed: set[str] = set()
        self._unbuildable: set[str] = set()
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
        todays = set(map(release_in, pins))
        self._changed.update(pin.name for pin in dated if release_in(pin) not in todays)
        return dated

    def pass_over_sdists(self, name: str) -> bool:
        """Take only wheels of a project whose old release does not build. False if the date is no cause."""
        if name not in self._changed - self._unbuildable:
            return False
        self._unbuildable.add(name)
        return True

    def finds(self, line: Line) -> Line | None:
        """Pin one line, if an index has a file for it."""
        with contextlib.suppress(NoSolution):
            return self.resolve(Problem((line,)), "--no-deps")[0].line
        return None

    def limits_on(self, pin: Pin, plan: Plan) -> Iterator[Dependency]:
        """Make limits that take a companion back: to the day's release, and then to each later one."""
        if self._planner.settings.day is None or pin.line.pin is None:
            return
        chosen, requirement = public_version(pin.line.pin), plan.request.requirements.get(pin.name)
        allowed = SpecifierSet(f"<={chosen}") & (requirement.range if requirement else "")
        lowest = self._resolver.with_switch("--resolution", "lowest")
        try:
            found = self.finds(requirement_line(pin.name, str(allowed)))
            while found and found.pin and (version := public_version(found.pin)) < chosen:
                yield Dependency(pin.name, SpecifierSet(f"<={version}"), owner="the record's day")
                found = lowest.finds(requirement_line(pin.name, str(allowed & f">{version}")))
        except UvError as fault:
            self._fault = fault

    def findings(self, pins: Sequence[Pin]) -> list[Finding]:
        """Report the open packages of an answer that are newer than the day."""
        day = self._planner.settings.day
        if self._fault and (day or self._is_dated_by_pins):
            message = f"what the list leaves open may get today's releases: {self._fault.message}"
            return [Code.INDEX_FALLBACK.note(message)]
        if day is None:
            return []
        held = self._late.keys() - {line.name for line in self._planner.granted}
        moved = [f"{pin.name} {pin.line.pin}" for pin in pins if pin.name in held and self._later(pin, day)]
        if not moved:
            return []
        message = f"no release of {day} suits this list on this worker, so these are later: {abridged(moved)}"
        return [Code.DATE_MOVED.note(message)]

    def _later(self, pin: Pin, day: date) -> Upload | None:
        """Find a pin's upload, if that came after the day."""
        upload = self._uploads.of(pin)
        return upload if upload and upload.day > day else None

    def _dated(self, problem: Problem, flags: Sequence[str], pins: list[Pin]) -> list[Pin]:
        """Turn an answer of today into one of the day, with what that day took for granted."""
        # What is taken for granted decides no verdict.
        installs = not {"--no-build", "--no-deps"} & {*flags, *self._resolver.indexes.switches}
        grants_by_pins = installs and self._planner.settings.as_of != "now"
        if self._is_dated_by_pins or grants_by_pins:
            self._learn_days_of_pins(problem, pins)
        self._resolver.build_limits = self._planner.granted
        if installs and self._planner.granted:
            problem, pins = self._with_granted(problem, flags, pins)
        day = self._planner.settings.day
        return self._as_of(day, problem, flags, pins) if day else pins

    def _learn_days_of_pins(self, problem: Problem, pins: Sequence[Pin]) -> None:
        """Tell the planner of the oldest pin and the newest. The whole list may come after parts of it."""
        planner = self._planner
        pinned = {_pinned_release(line) for line in planner.document.flattened() if line.installs} - {None}
        torch = planner.plan().request.torch.version
        if not (pinned or torch):
            return
        self._uploads.learn(pins, problem)
        uploads = {_pinned_release(pin.line): upload for pin in pins if (upload := self._uploads.of(pin))}
        # A pin for another platform must not lend the list the date of today's release of its project.
        days = [upload.day for release, upload in uploads.items() if release in pinned]
        # Beside indexes without dates, torch's own would hold nothing back.
        if uploads and torch:
            days.append(planner.catalog.facts.day_of(release_of(torch)))
        planner.oldest_pin = min([planner.oldest_pin, *days])
        if days and self._is_dated_by_pins:
            planner.set_day(max([planner.settings.day or date.min, *days]), "the newest pin's upload")

    def _as_of(self, day: date, problem: Problem, flags: Sequence[str], pins: list[Pin]) -> list[Pin]:
        """Hold back each late project, until the answer has no new one."""
        self._learn_late(day, problem, pins)
        if self._planner.settings.is_day_inferred:
            self._own_days = self._days_of_later_pins(day, problem, pins)
        # An older release may need projects that today's does not.
        while self._held(problem):
            pins = self._earliest(day, problem, flags)
            if not self._learn_late(day, problem, pins):
                break
        return pins

    def _days_of_later_pins(self, day: date, problem: Problem, pins: Sequence[Pin]) -> dict[str, date]:
        """Date the pins that were edited in after the record's day, and the projects that only they need."""
        fixed, listed = _fixed(problem), {line.name for line in problem.lines if not line.constraint}
        uploads = {pin.name: self._later(pin, day) for pin in pins if pin.name in fixed}
        days = {name: upload.day for name, upload in uploads.items() if upload}
        waiting = [pin for pin in pins if pin.users and pin.name not in listed]
        while reached := [pin for pin in waiting if days.keys() >= set(pin.users)]:
            for pin in reached:
                days[pin.name] = min(days[user] for user in pin.users)
                waiting.remove(pin)
        return days

    def _with_granted(
        self, problem: Problem, flags: Sequence[str], pins: list[Pin]
    ) -> tuple[Problem, list[Pin]]:
        """Add what every environment had at that time, unless the list or its indexes rule that out."""
        if is_complete(self._planner.plan()):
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
            upload, known = self._later(pin, day), self._late.get(pin.name)
            if upload is None:
                continue
            if known is None or upload.day > known.day:
                self._late[pin.name], has_news = upload, True
            bar = requirement_line(pin.name, f"!={pin.line.pin}", constraint=True)
            if upload.is_copy and bar not in self._copies:
                self._copies[bar], has_news = upload.day, True
        return has_news

    def _held(self, problem: Problem) -> set[str]:
        """Name the late projects that the problem leaves open."""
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
            suspects = names_in(answer) & (held - moved)
            moved = moved | suspects if suspects else held
            self._last_move = Move(later, moved)
            answer = self._try(problem, flags, day, self._last_move)
        return answer

    def _first_day_that_works(self, failing: date, problem: Problem, flags: Sequence[str]) -> date:
        """Bisect between a day that fails and the newest upload, which holds nothing back."""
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
        cutoffs, bars = [], []
        wheels_only = self._unbuildable - self._late.keys()
        for name in sorted(self._held(problem)):
            until, late = self._last_day_for(name, day, move), self._late[name]
            bars += [bar for bar, uploaded in self._copies.items() if bar.name == name and uploaded > until]
            # A project's cut-off replaces the installer's own, so it must not be the later one.
            if until >= late.day:
                continue
            cutoffs.append(f"--exclude-newer-package={name}={end_of(until)}")
            # Today's release needs no compiler, and that must stay so.
            if late.is_compiled or name in self._unbuildable:
                wheels_only.add(name)
        if "--no-build" not in flags:
            cutoffs += [f"--only-binary={name}" for name in sorted(wheels_only)]
        try:
            return self._resolver.resolve(problem._replace(lines=(*problem.lines, *bars)), *flags, *cutoffs)
        except NoSolution as failure:
            return failure
        except BuildFailure as failure:
            # Such a package is built later, beside torch.
            if failure.needs_torch:
                raise
            return failure

    def _last_day_for(self, name: str, day: date, move: Move | None) -> date:
        """Tell how new a project may be. What is taken for granted must run on the worker's Python."""
        if move and name in move.names:
            day = move.day
        day = max(day, self._own_days.get(name, day))
        if any(line.name == name for line in self._planner.granted):
            return max(day, python_supported(self._planner.worker))
        return day


def _fixed(problem: Problem) -> set[str]:
    """Name the projects whose release the list decides."""
    return {line.name for line in (*problem.lines, *problem.overrides) if line.pin or line.url}


def _pinned_release(line: Line) -> tuple[str, Version] | None:
    return (line.name, public_version(line.pin)) if line.pin else None
