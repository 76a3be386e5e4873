"""The packages of the joint choice: the torch family, its triton and the XLA runtime."""

from __future__ import annotations

from typing import Iterator, Sequence

import attrs

from agent_torch.facts.stack import FAMILY
from agent_torch.inputs.locations import is_elsewhere
from agent_torch.inputs.wants import project_of
from agent_torch.model.choice import Choice, Pick, Source
from agent_torch.model.entry import Entry, add, drop, keep, replace
from agent_torch.model.errors import NoBuildError
from agent_torch.model.findings import Code, spelled
from agent_torch.model.line import Line, Option, hash_options, option_line, requirement_line
from agent_torch.model.wheel import Wheel
from agent_torch.projects.base import Context, Substitution

_MISNAMED = "the project's name is torch; PyPI's `pytorch` only fails to install"


class Picks(Substitution):
    def __init__(self, context: Context, choice: Choice) -> None:
        super().__init__(context)
        self._picks = {pick.name: pick for pick in (*choice.picks, *filter(_has_wheel, choice.spares))}
        self._lines: dict[str, list[Line]] = {name: [] for name in self._picks}
        for line in context.lines:
            self._lines.get(project_of(line) or "", []).append(line)
        self._main = {pick.name: self._main_line(pick) for pick in self._picks.values()}

    def rewrite(self, line: Line) -> Entry | None:
        pick = self._picks.get(project_of(line) or "")
        if pick is None:
            return None
        entry = self._rewrite_main(pick, line) if line is self._main[pick.name] else self._other(pick, line)
        if line.name != pick.name:
            finding = Code.LINE_MENDED.warning(f"{line.cited}: {_MISNAMED}")
            entry = attrs.evolve(entry, finding=finding)
        return attrs.evolve(entry, pick=pick)

    def additions(self) -> Iterator[Entry]:
        context = self.context
        pages = {url for line in context.lines if line.is_options for url in line.values("--find-links")}
        for pick in self._picks.values():
            if pick.page and (page := context.query.finder.authorized(pick.page)) not in pages:
                line = option_line(Option("--find-links", page))
                yield attrs.evolve(add(line, f"PyPI lacks {pick.name}"), pick=pick)
            if pick.source.is_given:
                continue
            main = self._main[pick.name]
            if not main and (pick.version or pick.source is Source.BUILD):
                yield attrs.evolve(add(self._line(pick, ""), self._reason(pick)), pick=pick)
            if context.request.hash_locked and not (pick.version or (main and context.as_recorded)):
                raise _no_hash(pick)

    def _main_line(self, pick: Pick) -> Line | None:
        """The one line that installs a pick: the first with its right name, and with an own source."""
        lines = [line for line in self._lines[pick.name] if line.installs]
        lines = [line for line in lines if line.name == pick.name] or lines
        sourced = [line for line in lines if line.url and pick.source is Source.OWN]
        return next(iter(sourced or lines), None)

    def _rewrite_main(self, pick: Pick, line: Line) -> Entry:
        extras = self._extras(pick)
        if pick.source is Source.INSTALLED:
            if not extras:
                return drop(line, f"{pick} is installed already")
            pin = requirement_line(pick.name, f"=={pick.version}", extras=extras, marker=line.marker)
            return replace(line, pin, f"{pick} is installed already, but its extras may not be")
        if pick.source is Source.OWN:
            return _own(pick, line)
        if pick.source is Source.BUILD:
            return self._built(pick, line)
        if pick.version is None:
            is_unchanged = self.context.as_recorded and not line.url
            return keep(line) if is_unchanged else drop(line, f"{self.context.torch} pins its own")
        lacks_hash = self.context.request.hash_locked and not line.hashes
        if _is_its_pin(pick, line) and extras == list(line.extras) and not lacks_hash:
            return keep(line)
        return replace(line, self._line(pick, line.marker), self._reason(pick))

    def _built(self, pick: Pick, line: Line) -> Entry:
        """The line stays, unless it names a wheel, a page or a suffix, or a folder that is not here."""
        names_a_build = line.wheel or "+" in line.versions or line.values("--find-links")
        if not (names_a_build or is_elsewhere(line)):
            return keep(line)
        return replace(line, self._line(pick, line.marker), f"it is built against {self.context.torch}")

    def _other(self, pick: Pick, line: Line) -> Entry:
        """Drop a second line or a constraint, which pip's legacy resolver does not take beside a URL."""
        if pick.source is Source.INSTALLED:
            return drop(line, f"{pick} is installed already")
        main = self._main[pick.name]
        if pick.source is Source.OWN and line.name == pick.name and not (main and main.url):
            return keep(line)
        return drop(line, f"{pick} is chosen on another line")

    def _extras(self, pick: Pick) -> list[str]:
        extras = [extra for line in self._lines[pick.name] if line.installs for extra in line.extras]
        for need in self.context.request.needs:
            extras += need.extras if need.name == pick.name else ()
        if pick.name in FAMILY and pick.source.is_published:
            # Only the builds on AMD's own index have an extra for each GPU.
            extras = [extra for extra in extras if not extra.startswith("device-")]
        return [extra for extra in dict.fromkeys([*extras, *pick.extras]) if extra not in pick.broken_extras]

    def _line(self, pick: Pick, marker: str) -> Line:
        extras = self._extras(pick)
        hashes = self._hashes(pick) if self.context.request.hash_locked else ()
        if pick.source is Source.WHEEL and pick.wheel:
            url = self.context.query.finder.authorized(pick.wheel.hashed_url)
            return requirement_line(pick.name, url=url, extras=extras, marker=marker, options=hashes)
        want = self.context.request.wants.get(pick.name)
        versions = f"=={pick.version}" if pick.version else spelled("", want.range) if want else ""
        return requirement_line(pick.name, versions, extras=extras, marker=marker, options=hashes)

    def _hashes(self, pick: Pick) -> Sequence[Option]:
        from agent_torch.requirements.locked import hashes_of, needs_a_hash

        if not needs_a_hash(self.context.query, pick):
            return ()
        # The record's hashes hold where the file is the same: this URL, or this version from PyPI.
        unhashed = pick.wheel if pick.wheel and not pick.wheel.sha256 else None
        for line in self._lines[pick.name]:
            is_same_file = unhashed is not None and _names(line, unhashed)
            if line.hashes and (is_same_file or _is_its_pin(pick, line)):
                return line.hashes
        if digests := hashes_of(self.context.query, pick):
            return hash_options(digests)
        raise _no_hash(pick)

    def _reason(self, pick: Pick) -> str:
        return "the build for this worker" if pick.name == "torch" else f"it goes with {self.context.torch}"


def _has_wheel(pick: Pick) -> bool:
    return pick.wheel is not None


def _own(pick: Pick, line: Line) -> Entry:
    extras = [extra for extra in line.extras if extra not in pick.broken_extras]
    if extras == list(line.extras) or "://" not in (line.url or "") or line.values("--editable"):
        return keep(line)
    new = requirement_line(pick.name, url=line.url, extras=extras, marker=line.marker, options=line.hashes)
    return replace(line, new, "its tpu extra does not suit this worker")


def _names(line: Line, wheel: Wheel) -> bool:
    if line.url:
        return line.url.partition("#")[0] == wheel.url
    return wheel.version.local is not None and line.pin == wheel.version


def _is_its_pin(pick: Pick, line: Line) -> bool:
    is_by_name = pick.source is not Source.WHEEL and not line.url and line.name == pick.name
    return is_by_name and line.pin == pick.version


def _no_hash(pick: Pick) -> NoBuildError:
    file = pick.wheel.filename if pick.wheel else pick
    return NoBuildError(
        f"the file is locked with hashes, and none is known for {file}",
        "lock the requirements again for this kind of worker",
        "or list that wheel, with its #sha256=, on a page in find_links",
    )
