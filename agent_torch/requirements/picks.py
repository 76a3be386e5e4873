"""The lines of the joint choice's packages: the torch family, its triton and the XLA runtime."""

from __future__ import annotations

from typing import Iterator, Sequence

import attrs

from agent_torch.compat.tags import fitting
from agent_torch.facts.dependencies import known_wheels
from agent_torch.facts.stack import FAMILY, XLA
from agent_torch.inputs.locations import is_elsewhere
from agent_torch.inputs.wants import project_of
from agent_torch.model.choice import Candidate, Choice, Request, Source
from agent_torch.model.entry import Entry, add, drop, keep, replace
from agent_torch.model.errors import NoBuildError
from agent_torch.model.findings import Code, spelled
from agent_torch.model.line import Line, Option, hash_options, option_line, requirement_line
from agent_torch.model.versions import public_version
from agent_torch.model.wheel import Wheel
from agent_torch.projects.base import Rewrite, Substitution

_MISNAMED = "the project's name is torch; PyPI's `pytorch` only fails to install"


class Picks(Substitution):
    """Gives each chosen package one line that installs it."""

    def __init__(self, context: Rewrite, choice: Choice) -> None:
        super().__init__(context)
        spares = [spare for spare in choice.spares if spare.wheel]
        self._picks = {pick.name: pick for pick in (*choice.picks, *spares)}
        self._lines: dict[str, list[Line]] = {name: [] for name in self._picks}
        for line in context.lines:
            name = project_of(line)
            if name in self._lines:
                self._lines[name].append(line)
        self._main = {name: self._main_line(pick) for name, pick in self._picks.items()}

    def rewrite(self, line: Line) -> Entry | None:
        name = project_of(line)
        if name not in self._picks:
            return None
        pick = self._picks[name]
        entry = self._rewrite_main(pick, line) if line is self._main[name] else self._other(pick, line)
        if line.name != name:
            entry = attrs.evolve(entry, finding=Code.LINE_MENDED.warning(f"{line.cited}: {_MISNAMED}"))
        return attrs.evolve(entry, pick=pick)

    def additions(self) -> Iterator[Entry]:
        context = self.context
        pages = {url for line in context.lines if line.is_options for url in line.values("--find-links")}
        for pick in self._picks.values():
            if pick.page and (page := context.query.finder.authorized(pick.page)) not in pages:
                line = option_line(Option("--find-links", page))
                yield attrs.evolve(add(line, f"PyPI lacks {pick.name}"), pick=pick)
            if not pick.source.is_given and self._needs_a_line(pick):
                yield attrs.evolve(add(self._line(pick, ""), self._reason(pick)), pick=pick)

    def _needs_a_line(self, pick: Candidate) -> bool:
        if self._main[pick.name]:
            return False
        return pick.version is not None or pick.source is Source.BUILD

    def _main_line(self, pick: Candidate) -> Line | None:
        """The one line that installs a pick: the first with its right name, and with an own source."""

        def rank(line: Line) -> tuple[bool, bool]:
            return line.name == pick.name, pick.source is Source.OWN and bool(line.url)

        return max((line for line in self._lines[pick.name] if line.installs), key=rank, default=None)

    def _rewrite_main(self, pick: Candidate, line: Line) -> Entry:
        if pick.source is Source.INSTALLED:
            return self._installed(pick, line)
        if pick.source is Source.OWN:
            return _own(pick, line)
        if pick.source is Source.BUILD:
            return self._built(pick, line)
        if pick.version is None:
            is_unchanged = self.context.as_recorded and not line.url
            return keep(line) if is_unchanged else drop(line, f"{self.context.torch} pins its own")
        if self._says_it_all(pick, line):
            return keep(line)
        return replace(line, self._line(pick, line.marker), self._reason(pick))

    def _says_it_all(self, pick: Candidate, line: Line) -> bool:
        return _is_its_pin(pick, line) and self._extras(pick) == list(line.extras)

    def _installed(self, pick: Candidate, line: Line) -> Entry:
        extras = self._extras(pick)
        if not extras:
            return drop(line, f"{pick} is installed already")
        pin = requirement_line(pick.name, f"=={pick.version}", extras=extras, marker=line.marker)
        return replace(line, pin, f"{pick} is installed already, but its extras may not be")

    def _built(self, pick: Candidate, line: Line) -> Entry:
        """Keep the line, unless it names a wheel, a page or a suffix, or a folder that is not here."""
        names_a_build = line.wheel or "+" in line.versions or line.values("--find-links")
        if names_a_build or is_elsewhere(line):
            return replace(line, self._line(pick, line.marker), f"it is built against {self.context.torch}")
        return keep(line)

    def _other(self, pick: Candidate, line: Line) -> Entry:
        """Drop a second line or a constraint, which pip's legacy resolver does not take beside a URL."""
        if pick.source is Source.INSTALLED:
            return drop(line, f"{pick} is installed already")
        if pick.source is Source.OWN and line.name == pick.name:
            main = self._main[pick.name]
            if main is None or not main.url:
                return keep(line)
        return drop(line, f"{pick} is chosen on another line")

    def _extras(self, pick: Candidate) -> list[str]:
        extras = [extra for line in self._lines[pick.name] if line.installs for extra in line.extras]
        for need in self.context.request.needs:
            if need.name == pick.name:
                extras += need.extras
        if pick.name in FAMILY and pick.source.is_published:
            # Only the builds on AMD's own index have an extra for each GPU.
            extras = [extra for extra in extras if not extra.startswith("device-")]
        return [extra for extra in dict.fromkeys([*extras, *pick.extras]) if extra not in pick.broken_extras]

    def _line(self, pick: Candidate, marker: str) -> Line:
        url, versions = None, ""
        if pick.source is Source.WHEEL and pick.wheel:
            url = self.context.query.finder.authorized(pick.wheel.hashed_url)
        elif pick.version:
            versions = f"=={pick.version}"
        elif want := self.context.request.wants.get(pick.name):
            versions = spelled("", want.range)
        extras, hashes = self._extras(pick), self._hashes(pick)
        return requirement_line(pick.name, versions, url=url, extras=extras, marker=marker, options=hashes)

    def _hashes(self, pick: Candidate) -> Sequence[Option]:
        return ()

    def _reason(self, pick: Candidate) -> str:
        return "the build for this worker" if pick.name == "torch" else f"it goes with {self.context.torch}"


class LockedPicks(Picks):
    """The same for a hash-locked file. Raises NoBuildError for a package whose hash is unknown."""

    def _needs_a_line(self, pick: Candidate) -> bool:
        keeps_its_line = self._main[pick.name] and self.context.as_recorded
        if pick.version is None and not keeps_its_line:
            raise _no_hash(pick)
        return super()._needs_a_line(pick)

    def _says_it_all(self, pick: Candidate, line: Line) -> bool:
        return bool(line.hashes) and super()._says_it_all(pick, line)

    def _hashes(self, pick: Candidate) -> Sequence[Option]:
        if is_added_runtime(pick, self.context.request):
            return ()
        for line in self._lines[pick.name]:
            if line.hashes and _has_its_hashes(pick, line):
                return line.hashes
        if hashes := hashes_of(self._known_files(pick)):
            return hashes
        raise _no_hash(pick)

    def _known_files(self, pick: Candidate) -> list[Wheel]:
        """The files that the pick may mean. A page may lack a hash that the table has."""
        wheel = pick.wheel if pick.source is Source.WHEEL else None
        if wheel is None:
            return fitting(known_wheels(pick.name, pick.version), self.context.worker) if pick.version else []
        if wheel.sha256:
            return [wheel]
        rows = self.context.query.finder.table(pick.name).wheels(public_version(wheel.version))
        return [row for row in rows if row.url == wheel.url]


def is_added_runtime(pick: Candidate, request: Request) -> bool:
    """Whether it is an XLA runtime that we add. That comes in a pass of its own, and needs no hash."""
    return pick.added and pick.name in XLA.names and XLA.name not in request.projects


def hashes_of(wheels: Sequence[Wheel]) -> list[Option]:
    return hash_options(sorted({wheel.sha256 for wheel in wheels if wheel.sha256}))


def _own(pick: Candidate, line: Line) -> Entry:
    """Keep the user's line, without the extras that would break on this worker."""
    if "://" not in (line.url or "") or line.values("--editable"):
        return keep(line)
    if pick.broken_extras.isdisjoint(line.extras):
        return keep(line)
    extras = [extra for extra in line.extras if extra not in pick.broken_extras]
    new = requirement_line(pick.name, url=line.url, extras=extras, marker=line.marker, options=line.hashes)
    return replace(line, new, "its tpu extra does not suit this worker")


def _has_its_hashes(pick: Candidate, line: Line) -> bool:
    """Whether the line means the same file: this version from PyPI, or a wheel whose page has no hash."""
    if _is_its_pin(pick, line):
        return True
    wheel = pick.wheel
    if wheel is None or wheel.sha256:
        return False
    if line.url:
        return line.url.partition("#")[0] == wheel.url
    return wheel.version.local is not None and line.pin == wheel.version


def _is_its_pin(pick: Candidate, line: Line) -> bool:
    if pick.source is Source.WHEEL or line.url:
        return False
    return line.name == pick.name and line.pin == pick.version


def _no_hash(pick: Candidate) -> NoBuildError:
    file = pick.wheel.filename if pick.wheel else pick
    return NoBuildError(
        f"the file is locked with hashes, and none is known for {file}",
        "lock the requirements again for this kind of worker",
        "or list that wheel, with its #sha256=, on a page in find_links",
    )
