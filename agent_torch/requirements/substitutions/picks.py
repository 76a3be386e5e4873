"""The packages of the joint choice: the torch family, its triton and the XLA runtime."""

from __future__ import annotations

import functools
from typing import Iterator, Mapping, Sequence

from agent_torch.inputs.line import Line
from agent_torch.inputs.wants import MISNAMED_TORCH
from agent_torch.model.errors import NoBuildError
from agent_torch.model.plan import Pick
from agent_torch.model.versions import pinned_version
from agent_torch.requirements.edit import (
    Edit,
    Substitution,
    add,
    drop,
    keep,
    replace,
    requirement,
    with_hashes,
)

_MISNAMED = "the project's name is torch; PyPI's `pytorch` only fails to install"


class Picks(Substitution):
    def match(self, line: Line) -> bool:
        return _project(line) in self._lines

    def replace(self, line: Line) -> Edit:
        pick = self.context.choice.pick(_project(line))
        assert pick is not None
        warning = f"{line.requirement} ({line.location}): {_MISNAMED}" if line.name != pick.name else None
        if pick.source == "installed":
            return drop(f"{pick} is installed already", warning)
        # pip's legacy resolver takes neither a second line nor a constraint beside a URL.
        if line is not self._main[pick.name]:
            stays = pick.source == "own" and not warning and not self._main_has_url(pick)
            return keep() if stays else drop(f"{pick} is chosen on another line", warning)
        if pick.source == "own":
            return self._own(pick, line, warning)
        if pick.version is None:
            unchanged = self.context.as_recorded and not line.url
            return keep() if unchanged else drop(f"{self.context.torch} pins its own")
        extras = self._extras(pick)
        if self._is_its_pin(pick, line) and extras == list(line.extras) and not self._lacks_hash(line):
            return keep()
        return replace(self._code(pick, extras, line.marker), self._reason(pick), warning)

    def additions(self) -> Iterator[Edit]:
        context = self.context
        listed_pages = {
            url for line in context.lines if line.is_options for url in line.values("--find-links")
        }
        for pick in context.choice.picks:
            if pick.page and (page := context.authorized(pick.page)) not in listed_pages:
                yield add(None, f"--find-links {page}", f"PyPI lacks {pick.name}")
            if pick.source in ("own", "installed"):
                continue
            if pick.version and not self._main[pick.name]:
                yield add(pick.name, self._code(pick, (), ""), self._reason(pick))
            stays = context.as_recorded and self._main[pick.name]
            if context.request.hash_locked and not (pick.version or stays):
                raise _no_hash(pick)

    @functools.cached_property
    def _lines(self) -> Mapping[str, Sequence[Line]]:
        found: dict[str, list[Line]] = {pick.name: [] for pick in self.context.choice.picks}
        for line in self.context.lines:
            found.get(_project(line), []).append(line)
        return found

    @functools.cached_property
    def _main(self) -> Mapping[str, Line | None]:
        """The one line that installs each pick: the first with its right name, and with an own source."""
        found = {}
        for pick in self.context.choice.picks:
            lines = [line for line in self._lines[pick.name] if not line.constraint]
            lines = [line for line in lines if line.name == pick.name] or lines
            sourced = [line for line in lines if line.url and pick.source == "own"]
            found[pick.name] = next(iter(sourced or lines), None)
        return found

    def _main_has_url(self, pick: Pick) -> bool:
        main = self._main[pick.name]
        return main is not None and main.url is not None

    def _extras(self, pick: Pick) -> list[str]:
        extras = (extra for line in self._lines[pick.name] if not line.constraint for extra in line.extras)
        return [extra for extra in dict.fromkeys(extras) if extra not in pick.broken_extras]

    def _own(self, pick: Pick, line: Line, warning: str | None) -> Edit:
        broken = pick.broken_extras.intersection(line.extras)
        if not broken or "://" not in (line.url or "") or line.values("--editable"):
            return keep(warning)
        extras = [extra for extra in line.extras if extra not in broken]
        code = requirement(pick.name, extras, f" @ {line.url}", line.marker)
        return replace(" ".join([code, *line.hashes]), "its tpu extra does not suit this worker")

    def _is_its_pin(self, pick: Pick, line: Line) -> bool:
        by_name = pick.source != "wheel" and not line.url and line.name == pick.name
        return by_name and pinned_version(line) == pick.version

    def _lacks_hash(self, line: Line) -> bool:
        return self.context.request.hash_locked and not line.hashes

    def _code(self, pick: Pick, extras: Sequence[str], marker: str) -> str:
        wheel = pick.wheel if pick.source == "wheel" else None
        source = f" @ {self.context.authorized(wheel.hashed_url)}" if wheel else f"=={pick.version}"
        code = requirement(pick.name, extras, source, marker)
        if not self.context.request.hash_locked:
            return code
        # The record's hashes hold where the file is the same: this URL, or this version from PyPI.
        for line in self._lines[pick.name]:
            same_file = wheel and not wheel.sha256 and (line.url or "").partition("#")[0] == wheel.url
            if line.hashes and (same_file or self._is_its_pin(pick, line)):
                return " ".join([code, *line.hashes])
        if digests := self.context.hashes(pick):
            return with_hashes(code, digests)
        raise _no_hash(pick)

    def _reason(self, pick: Pick) -> str:
        return "the build for this worker" if pick.name == "torch" else f"it goes with {self.context.torch}"


def _project(line: Line) -> str:
    return "torch" if line.name == MISNAMED_TORCH else line.name or ""


def _no_hash(pick: Pick) -> NoBuildError:
    file = pick.wheel.filename if pick.wheel else pick
    return NoBuildError(
        f"the file is locked with hashes, and none is known for {file}",
        "lock the requirements again for this kind of worker",
        "or list that wheel, with its #sha256=, on a page in find_links",
    )
