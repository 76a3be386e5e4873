"""The lines of the chosen packages, and their hashes."""

from __future__ import annotations

import collections
import re
from typing import Iterator, Sequence

import attrs

from agent_torch.compat.tags import fitting
from agent_torch.facts.dependencies import known_wheels
from agent_torch.facts.stack import FAMILY, XLA
from agent_torch.model.choice import Candidate, Choice, Request, Source
from agent_torch.model.entry import Entry, add, drop, keep, replace
from agent_torch.model.errors import NoBuildError
from agent_torch.model.findings import Code, spelled
from agent_torch.model.line import Line, Option, hash_options, option_line, requirement_line
from agent_torch.model.versions import public_version
from agent_torch.model.wheel import Origin, Wheel, wheel_at
from agent_torch.projects.query import Query
from agent_torch.projects.rewriting import RewriteContext, Substitution
from agent_torch.record.locations import is_elsewhere
from agent_torch.record.requirements import project_of

_MISNAMED = "the project's name is torch; PyPI's `pytorch` only fails to install"


class CandidateLines(Substitution):
    """Gives each chosen package one line that installs it."""

    def __init__(self, context: RewriteContext, choice: Choice) -> None:
        super().__init__(context)
        spares = [spare for spare in choice.spares if spare.wheel]
        self._candidates = {candidate.name: candidate for candidate in (*choice.candidates, *spares)}
        self._lines: dict[str | None, list[Line]] = collections.defaultdict(list)
        for line in context.lines:
            self._lines[project_of(line)].append(line)
        self._main = {name: self._main_line(candidate) for name, candidate in self._candidates.items()}

    def rewrite(self, line: Line) -> Entry | None:
        name = project_of(line)
        if name not in self._candidates:
            return None
        candidate = self._candidates[name]
        rewrite = self._rewrite_main if line is self._main[name] else self._rewrite_other
        entry = attrs.evolve(rewrite(candidate, line), candidate=candidate)
        if line.name == name:
            return entry
        return attrs.evolve(entry, finding=Code.LINE_MENDED.warning(f"{line.cited}: {_MISNAMED}"))

    def additions(self) -> Iterator[Entry]:
        options = (line for line in self.context.lines if line.is_options)
        pages = {url for line in options for url in line.values("--find-links")}
        for candidate in self._candidates.values():
            if candidate.source.is_given:
                continue
            if candidate.page and (page := self.context.authorized(candidate.page)) not in pages:
                entry = add(option_line(Option("--find-links", page)), f"PyPI lacks {candidate.name}")
                yield attrs.evolve(entry, candidate=candidate)
            if self._needs_a_line(candidate):
                entry = add(self._line(candidate, ""), self._reason(candidate))
                yield attrs.evolve(entry, candidate=candidate)

    def _needs_a_line(self, candidate: Candidate) -> bool:
        if self._main[candidate.name]:
            return False
        return candidate.version is not None or candidate.source is Source.BUILD

    def _main_line(self, candidate: Candidate) -> Line | None:
        """Find the line that installs a candidate: the first with its right name, and with an own source."""

        def rank(line: Line) -> tuple[bool, bool]:
            return line.name == candidate.name, candidate.source is Source.OWN and bool(line.url)

        return max((line for line in self._lines[candidate.name] if line.installs), key=rank, default=None)

    def _rewrite_main(self, candidate: Candidate, line: Line) -> Entry:
        if candidate.source is Source.INSTALLED:
            return self._installed(candidate, line)
        if candidate.source is Source.OWN:
            return _own(candidate, line)
        if candidate.source is Source.BUILD:
            if _can_be_built(line):
                return keep(line)
            reason = f"it is built against {self.context.torch}"
            return replace(line, self._line(candidate, line.marker), reason)
        if candidate.version is None:
            is_unchanged = self.context.as_recorded and not line.url
            return keep(line) if is_unchanged else drop(line, f"{self.context.torch} pins its own")
        if self._says_it_all(candidate, line):
            return keep(line)
        return replace(line, self._line(candidate, line.marker), self._reason(candidate))

    def _says_it_all(self, candidate: Candidate, line: Line) -> bool:
        """Whether the line, as it is, installs just this candidate."""
        return _is_its_pin(candidate, line) and self._extras(candidate) == list(line.extras)

    def _installed(self, candidate: Candidate, line: Line) -> Entry:
        extras = self._extras(candidate)
        if not extras:
            return drop(line, f"{candidate} is installed already")
        pin = requirement_line(candidate.name, f"=={candidate.version}", extras=extras, marker=line.marker)
        return replace(line, pin, f"{candidate} is installed already, but its extras may not be")

    def _rewrite_other(self, candidate: Candidate, line: Line) -> Entry:
        """Drop a second line or a constraint, which pip's legacy resolver does not take beside a URL."""
        if candidate.source is Source.INSTALLED:
            return drop(line, f"{candidate} is installed already")
        if candidate.source is Source.OWN and line.name == candidate.name:
            main = self._main[candidate.name]
            if main is None or not main.url:
                return keep(line)
        return drop(line, f"{candidate} is chosen on another line")

    def _extras(self, candidate: Candidate) -> list[str]:
        """Collect the extras that the lines and other packages ask of it, but for those that would break."""
        extras = [extra for line in self._lines[candidate.name] if line.installs for extra in line.extras]
        for dependency in self.context.request.dependencies_on(candidate.name):
            extras += dependency.extras
        if candidate.name in FAMILY and candidate.source.is_published:
            # Only the builds on AMD's own index have an extra for each GPU.
            extras = [extra for extra in extras if not extra.startswith("device-")]
        extras += candidate.extras
        return [extra for extra in dict.fromkeys(extras) if extra not in candidate.broken_extras]

    def _line(self, candidate: Candidate, marker: str) -> Line:
        url, versions = "", ""
        if candidate.download:
            url = self.context.authorized(candidate.download.hashed_url)
        elif candidate.version:
            versions = f"=={candidate.version}"
        elif requirement := self.context.request.requirements.get(candidate.name):
            versions = spelled("", requirement.range)
        extras, hashes = self._extras(candidate), self._hashes(candidate)
        return requirement_line(
            candidate.name, versions, url=url, extras=extras, marker=marker, options=hashes
        )

    def _hashes(self, candidate: Candidate) -> Sequence[Option]:
        return ()

    def _reason(self, candidate: Candidate) -> str:
        if candidate.name == "torch":
            return "the build for this worker"
        return f"it goes with {self.context.torch}"


class LockedCandidateLines(CandidateLines):
    """The same for a hash-locked file. Raises NoBuildError for a package whose hash is unknown."""

    def _needs_a_line(self, candidate: Candidate) -> bool:
        keeps_its_line = self._main[candidate.name] and self.context.as_recorded
        if candidate.version is None and not keeps_its_line:
            raise _no_hash(candidate)
        return super()._needs_a_line(candidate)

    def _says_it_all(self, candidate: Candidate, line: Line) -> bool:
        return bool(line.hashes) and super()._says_it_all(candidate, line)

    def _hashes(self, candidate: Candidate) -> Sequence[Option]:
        if is_added_runtime(candidate, self.context.request):
            return ()
        for line in self._lines[candidate.name]:
            if line.hashes and _means_its_file(candidate, line):
                return line.hashes
        if hashes := hashes_of(self._known_files(candidate)):
            return hashes
        raise _no_hash(candidate)

    def _known_files(self, candidate: Candidate) -> list[Wheel]:
        """List the files that the candidate may mean. A page may lack a hash that the table has."""
        wheel = candidate.download
        if wheel is None:
            on_pypi = known_wheels(candidate.name, candidate.version) if candidate.version else ()
            return fitting(on_pypi, self.context.worker)
        if wheel.sha256:
            return [wheel]
        rows = self.context.query.finder.table(candidate.name).wheels(public_version(wheel.version))
        return [row for row in rows if row.url == wheel.url]


def is_added_runtime(candidate: Candidate, request: Request) -> bool:
    """Whether it is an XLA runtime that we add. That comes in a pass of its own, and needs no hash."""
    if XLA.name in request.projects:
        return False
    return candidate.added and candidate.name in XLA.names


def hashes_of(wheels: Sequence[Wheel]) -> list[Option]:
    return hash_options(sorted({wheel.sha256 for wheel in wheels if wheel.sha256}))


def _own(candidate: Candidate, line: Line) -> Entry:
    """Keep the user's line, without the extras that would break on this worker."""
    if "://" not in line.url or line.values("--editable"):
        return keep(line)
    if candidate.broken_extras.isdisjoint(line.extras):
        return keep(line)
    extras = [extra for extra in line.extras if extra not in candidate.broken_extras]
    new = requirement_line(
        candidate.name, url=line.url, extras=extras, marker=line.marker, options=line.hashes
    )
    return replace(line, new, "its tpu extra does not suit this worker")


def _can_be_built(line: Line) -> bool:
    """Whether it names a source that is here, and no prebuilt wheel by its address, suffix or page."""
    if line.wheel or "+" in line.versions:
        return False
    return not (line.values("--find-links") or is_elsewhere(line))


def _means_its_file(candidate: Candidate, line: Line) -> bool:
    """Whether the line means the same file: this version from PyPI, or a wheel whose page has no hash."""
    if _is_its_pin(candidate, line):
        return True
    wheel = candidate.wheel
    if wheel is None or wheel.sha256:
        return False
    return line.url.partition("#")[0] == wheel.url if line.url else _pins_that_build(line, wheel)


def _is_its_pin(candidate: Candidate, line: Line) -> bool:
    if candidate.source is Source.WHEEL or line.url:
        return False
    return (line.name, line.pin) == (candidate.name, candidate.version)


def _no_hash(candidate: Candidate) -> NoBuildError:
    file = candidate.wheel.filename if candidate.wheel else candidate
    return NoBuildError(
        f"the file is locked with hashes, and none is known for {file}",
        "lock the requirements again for this kind of worker",
        "or list that wheel, with its #sha256=, on a page in find_links",
    )


def with_recorded_hashes(query: Query, choice: Choice) -> Choice:
    """Hold each chosen file to the record's hash. Raises NoBuildError if its index now has other bytes."""
    candidates = tuple(_checked(query, candidate) for candidate in choice.candidates)
    return attrs.evolve(choice, candidates=candidates)


def _checked(query: Query, candidate: Candidate) -> Candidate:
    wheel = candidate.download
    if wheel is None:
        return candidate
    for line in query.request.lines:
        digests = _recorded_for(query, line, wheel) if line.name == candidate.name else ()
        if not digests or wheel.sha256 in digests:
            continue
        # The table may be older than the record. Then the download tells who is right.
        is_in_doubt = wheel.sha256 is None or wheel.origin is Origin.TABLE
        if is_in_doubt and len(digests) == 1:
            return attrs.evolve(candidate, wheel=attrs.evolve(wheel, sha256=digests[0]))
        if wheel.sha256:
            raise NoBuildError(
                f"{wheel.filename} is not the file that {line.location} has recorded: "
                f"its SHA-256 is now {wheel.sha256}",
                "if you trust the new file, lock the requirements again",
            )
    return candidate


def _recorded_for(query: Query, line: Line, wheel: Wheel) -> list[str]:
    """List the digests that a line allows for this file; none if the line is about other files."""
    if line.file:
        digests = [line.file.sha256] if line.file.sha256 else []
        return digests if _is_same_file(wheel_at(line.file.place), wheel) else []
    digests = [found.lower() for found in re.findall(r"sha256[:=]([0-9a-fA-F]{64})", line.code)]
    if not digests:
        return []
    if line.url:
        return list(dict.fromkeys(digests)) if _is_same_file(line.wheel, wheel) else []
    if not _pins_that_build(line, wheel):
        return []
    # A pin has the hashes of the platforms that it was locked for, which need not include this one.
    others = query.wheels(wheel.name, public_version(wheel.version))
    elsewhere = {other.sha256 for other in others if other.filename != wheel.filename}
    return [digest for digest in digests if digest not in elsewhere]


def _pins_that_build(line: Line, wheel: Wheel) -> bool:
    """Whether a pin means this very build, which only a suffix can say."""
    return line.suffix is not None and line.pin == wheel.version


def _is_same_file(recorded: Wheel | None, wheel: Wheel) -> bool:
    """Whether two wheels are one, on any host. Without a suffix, one name has other bytes in each folder."""
    if recorded is None or recorded.filename != wheel.filename:
        return False
    return bool(wheel.version.local) or recorded.folder == wheel.folder
