"""What a freeze brings along from its machine: that system's packages, build paths and version suffixes."""

from __future__ import annotations

import functools
import re
from typing import Collection, Mapping, NamedTuple, Sequence

from packaging.specifiers import SpecifierSet

from agent_torch.facts import read_facts
from agent_torch.model.versions import overlap
from agent_torch.model.worker import Worker


class MachineBound(NamedTuple):
    """A row of ``mending.json``: packages that other machines cannot install.

    only_on: the systems, or systems with an architecture, that can.
    published: the versions that PyPI has all the same, with the Pythons of their wheels.
    x86_only: whether those wheels are only for Linux and Windows on x86_64.
    beside: for packages that may build from source, the names that mark a freeze as a distribution's.
    """

    names: str
    belongs_to: str
    only_on: Sequence[str] = ()
    published: Mapping[str, str] = {}
    x86_only: bool = False
    beside: str = ""

    def may_install(self, versions: SpecifierSet | None, worker: Worker, listed: Collection[str]) -> bool:
        """Whether such a line may install on the worker. ``versions`` is None if no index can serve it."""
        if {worker.os, f"{worker.os} {worker.arch}"}.intersection(self.only_on):
            return True
        if self.beside:
            return not any(re.fullmatch(self.beside, name) for name in listed)
        if versions is None:
            return False
        if self.x86_only and (worker.os, worker.arch) not in (("linux", "x86_64"), ("windows", "x86_64")):
            return False
        python = worker.python_version
        usable = (releases for releases, pythons in self.published.items() if python in SpecifierSet(pythons))
        return any(overlap(versions, SpecifierSet(releases)) for releases in usable)


@functools.lru_cache(maxsize=1024)
def absent_row(name: str) -> MachineBound | None:
    rows = read_facts("mending")["absent"]
    return next((MachineBound(**row) for row in rows if re.fullmatch(row["names"], name)), None)


def is_site_suffix(suffix: str) -> bool:
    return bool(re.fullmatch(read_facts("mending")["site_suffixes"], suffix))


def is_public_build(path: str) -> bool:
    """Whether a path or ``file:`` URL lies where a public conda channel or a distribution builds packages."""
    return _is_under(path, "conda_builders", "other_builders")


def is_conda_build(path: str) -> bool:
    return _is_under(path, "conda_builders")


def is_part_of_conda(name: str) -> bool:
    """Whether it is one of conda's own tools, or of the libraries that its numpy brings."""
    row = absent_row(name)
    return row is not None and row.belongs_to == "conda"


def _is_under(path: str, *builders: str) -> bool:
    place = re.sub(r"^(file:)?/*", "", path.replace("\\", "/"))
    return any(re.match(start, place) for key in builders for start in read_facts("mending")[key].values())
