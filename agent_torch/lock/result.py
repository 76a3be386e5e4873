"""What a list resolves to, as values."""

from __future__ import annotations

from typing import Sequence

import attrs
from packaging.version import Version

from agent_torch.model.credentials import hide_credentials
from agent_torch.model.line import Line
from agent_torch.model.wheel import Installed, Wheel
from agent_torch.plan import Plan


@attrs.frozen(kw_only=True)
class Package:
    """One package, and where it comes from.

    version: None where only its source build will tell. Its name may then be a guess.
    line: asks an installer for it alone, with the record's hashes.
    wheel: its file, if we can download that ourselves.
    source: the hash of its wheel or sdist, or its commit, if that is known.
    origin: its URL without secrets, unless an index is asked for it by name.
    kept: the distribution that is installed already, and stays.
    is_assumed: whether what it needs was guessed, for lack of its metadata.
    is_late: whether it is built after the wheels, with the environment in sight.
    needs_torch: whether that source build is against torch.
    """

    name: str
    version: Version | None
    line: Line = attrs.field(repr=False)
    wheel: Wheel | None = None
    source: str = ""
    origin: str = ""
    kept: Installed | None = None
    is_assumed: bool = False
    is_late: bool = False
    needs_torch: bool = False

    def __str__(self) -> str:
        return self.name or hide_credentials(self.line.url)


@attrs.frozen(kw_only=True)
class Lock:
    """All that an environment must hold for one list. The plan has the worker, its Python and the findings.

    unresolved: the lines that are left to the task's installer.
    holding: the options and constraints that it gets beside them.
    as_of: the record's day and its origin, if it has one.
    is_dated: whether the age of the record or of its pins has changed the lock.
    """

    plan: Plan
    packages: Sequence[Package] = ()
    unresolved: Sequence[Line] = attrs.field(default=(), repr=False)
    holding: Sequence[Line] = attrs.field(default=(), repr=False)
    as_of: str = ""
    is_dated: bool = False

    @property
    def builds(self) -> list[Package]:
        """The packages that are built from source after the wheels."""
        return [package for package in self.packages if package.is_late]


def is_built_for_torch(package: Installed) -> bool:
    """Whether we have built it from source against one torch."""
    return package.receipt is not None and bool(package.receipt.built_for)
