"""The packages of the joint choice: the torch family, its triton and the XLA runtime."""

from __future__ import annotations

import functools
from typing import Iterator, Sequence

from agent_torch.model.errors import NoBuildError
from agent_torch.model.plan import Pick
from agent_torch.requirements.edit import Edit, Substitution, add, drop, keep, replace, requirement
from agent_torch.requirements.line import Line
from agent_torch.requirements.versions import pinned_version
from agent_torch.requirements.wants import MISNAMED_TORCH

_MISNAMED = "the project's name is torch; PyPI's `pytorch` only fails to install"


class Picks(Substitution):
    def match(self, line: Line) -> bool:
        return line.name == MISNAMED_TORCH or (line.name is not None and line.name in self._lines)

    def replace(self, line: Line) -> Edit:
        name = "torch" if line.name == MISNAMED_TORCH else line.name
        pick = self.context.choice.pick(name or "")
        assert pick is not None
        warning = f"{line.requirement} ({line.location}): {_MISNAMED}" if line.name != name else None
        lines = self._lines[pick.name]
        if pick.source == "own" and line.name == name:
            return self._own(pick, line)
        if pick.source == "installed":
            return drop(f"{pick} is installed already", warning)
        # pip's legacy resolver takes neither a second line nor a constraint beside a URL.
        if line not in lines[:1]:
            return drop(f"{pick} is chosen on another line", warning)
        if pick.source == "page" and pick.version is None:
            return (
                keep()
                if self.context.as_recorded and not line.url
                else drop(f"{self.context.torch} pins its own")
            )
        extras = [extra for each in lines for extra in each.extras if extra not in pick.broken_extras]
        same_pin = not line.url and pinned_version(line) == pick.version and line.name == name
        if pick.source != "wheel" and same_pin and extras == list(line.extras):
            return keep()
        hashes = line.values("--hash") if pick.source != "wheel" and same_pin else []
        return replace(self._code(pick, extras, line.marker, hashes), self._reason(pick), warning)

    def additions(self) -> Iterator[Edit]:
        listed_pages = {url for line in self.context.lines for url in line.values("--find-links")}
        for pick in self.context.choice.picks:
            if pick.page and (page := self.context.authorized(pick.page)) not in listed_pages:
                yield add(None, f"--find-links {page}", f"PyPI lacks {pick.name}")
            if pick.version and pick.source not in ("own", "installed") and not self._lines[pick.name]:
                yield add(pick.name, self._code(pick, (), "", ()), self._reason(pick))

    @functools.cached_property
    def _lines(self) -> dict[str, list[Line]]:
        """The lines that install each pick."""
        found: dict[str, list[Line]] = {pick.name: [] for pick in self.context.choice.picks}
        misnamed = "torch" not in self.context.request.projects
        for line in self.context.lines:
            name = "torch" if line.name == MISNAMED_TORCH and misnamed else line.name
            if name in found and not line.constraint:
                found[name].append(line)
        return found

    def _own(self, pick: Pick, line: Line) -> Edit:
        sourced = [each for each in self._lines[pick.name] if each.url]
        if sourced and line is not sourced[0]:
            return drop(f"your own {pick.name} is on another line")
        if line.url and pick.broken_extras.intersection(line.extras) and not line.values("--editable"):
            extras = [extra for extra in line.extras if extra not in pick.broken_extras]
            code = requirement(pick.name, extras, f" @ {line.url}", line.marker)
            if "://" in line.url and not line.values("--hash"):
                return replace(code, "its tpu extra does not suit this worker")
        return keep()

    def _code(self, pick: Pick, extras: Sequence[str], marker: str, hashes: Sequence[str]) -> str:
        wheel = pick.wheel if pick.source == "wheel" else None
        source = f" @ {self.context.authorized(wheel.hashed_url)}" if wheel else f"=={pick.version}"
        code = requirement(pick.name, extras, source, marker)
        if not self.context.request.hash_locked:
            return code
        # The fragment alone would not keep pip in hash mode.
        hashes = [f"sha256:{wheel.sha256}"] if wheel and wheel.sha256 else hashes
        if not hashes:
            raise NoBuildError(
                f"the file is locked with hashes, and none is known for {wheel.filename if wheel else pick}",
                f"lock them again with {pick.name}=={pick.version} for this kind of worker",
            )
        return " ".join([code, *(f"--hash={each}" for each in hashes)])

    def _reason(self, pick: Pick) -> str:
        return "the build for this worker" if pick.name == "torch" else f"it goes with {self.context.torch}"
