"""What installed packages need of one another, read from their metadata. No I/O."""

from __future__ import annotations

import collections
import re
from typing import Iterable, Iterator, Mapping, Sequence

import attrs
from packaging.version import Version

from agent_torch.inputs.line import Line, parse_line
from agent_torch.model.markers import applies
from agent_torch.model.versions import parse_versions
from agent_torch.model.wheel import Installed
from agent_torch.model.worker import Worker

_BOUND = re.compile(r"[0-9]+(?:\.[0-9]+)*")


@attrs.frozen
class Need:
    """``user`` needs the project ``name``."""

    user: str
    name: str
    extras: tuple[str, ...] = ()
    versions: str = ""

    @property
    def line(self) -> str:
        return self.name + (f"[{','.join(self.extras)}]" if self.extras else "") + self.versions

    def __str__(self) -> str:
        return f"{self.user} needs {self.line}"


def listed_needs(lines: Sequence[Line], installed: Mapping[str, Installed]) -> list[Need]:
    """What the lines themselves ask for."""
    wanted = [line for line in lines if not line.constraint]
    needs = [Need("the list", line.name, line.extras, line.versions) for line in wanted if line.name]
    # A path or a repository does not tell its project's name. Its extras are tried on all that came from one.
    if unnamed := [line for line in wanted if line.url and not line.name]:
        extras = tuple(extra for line in unnamed for extra in line.extras)
        sources = (each for each in installed.values() if each.url and not each.url.endswith(".whl"))
        needs += [Need("the list", each.name, extras) for each in sources if not each.inherited]
    return needs


def needs_from(roots: Iterable[Need], installed: Mapping[str, Installed], worker: Worker) -> list[Need]:
    """All that the roots need, directly or not, the nearest first."""
    found = []
    seen = set()
    waiting = collections.deque(roots)
    while waiting:
        need = waiting.popleft()
        for extra in ("", *need.extras):
            if need.name in installed and (need.name, extra) not in seen:
                seen.add((need.name, extra))
                more = list(needs_of(installed[need.name], worker, extra))
                found += more
                waiting += more
    return list(dict.fromkeys(found))


def needs_of(package: Installed, worker: Worker, extra: str = "") -> Iterator[Need]:
    for text in package.requires:
        line = parse_line(text, text, package.name)
        if line.name and applies(line.marker, worker, extra):
            yield Need(package.name, line.name, line.extras, "".join(line.versions.strip("()").split()))


def is_met(need: Need, version: Version) -> bool:
    """A need that cannot be read counts as met: the installer has had its say on it."""
    try:
        versions = parse_versions(need.versions)
    except ValueError:
        return True
    public = Version(version.public)
    pinned = all(Version(pin.public) == public for pin in versions.pins)
    return pinned and versions.range.contains(public, prereleases=True)


def can_agree(needs: Sequence[Need]) -> bool:
    """Whether some version meets them all. If one does, so does one at or next to a bound."""
    bounds = [bound for need in needs for bound in _BOUND.findall(need.versions)]
    following = [
        f"{major}.{int(minor) + 1}" for major, minor, *_ in (f"{each}.0".split(".") for each in bounds)
    ]
    candidates = ["0", "9999", *bounds, *following, *(f"{bound}.0.0.1" for bound in bounds)]
    return any(all(is_met(need, Version(each)) for need in needs) for each in candidates)
