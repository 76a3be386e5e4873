"""Finding the releases that the indexes have on either side of a version."""

from __future__ import annotations

import contextlib
import itertools
from typing import NamedTuple

import attrs
from packaging.version import Version

from agent_torch.environment.uv import UvError
from agent_torch.lock.resolver import Resolver
from agent_torch.lock.result import Package
from agent_torch.model.errors import InstallError
from agent_torch.model.line import Line, requirement_line


class Neighbours(NamedTuple):
    """The closest releases below and above ``version`` that have a file for the worker."""

    version: Version
    below: Version | None
    above: Version | None

    @property
    def nearest(self) -> Version | None:
        """The one that shares more numbers with it. In a tie it is the later, which lacks no feature."""
        releases = [release for release in (self.above, self.below) if release]
        return max(releases, key=lambda release: shared_numbers(release, self.version), default=None)


def neighbours(line: Line, version: Version, resolver: Resolver, *flags: str) -> Neighbours:
    """Ask for the releases of a line's project around a version that is of no use. Raises UvError."""

    def first(operator: str, resolution: str) -> Version | None:
        asked = attrs.evolve(requirement_line(line.name, f"{operator}{version.public}"), index=line.index)
        found = resolver.with_switch("--resolution", resolution).finds(asked, *flags)
        return found.version if found else None

    # `>` would pass over the version's own post-releases.
    return Neighbours(version, first("<", "highest"), first(">=", "lowest"))


def shared_numbers(one: Version, other: Version) -> int:
    """Count the leading numbers that two versions have in common, of the first three."""
    pairs = zip((one.major, one.minor, one.micro), (other.major, other.minor, other.micro))
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))


def with_nearest_wheel(failure: InstallError, package: Package, resolver: Resolver) -> InstallError:
    """Add to the failure of a release's build the nearest release that needs none, if there is one."""
    # Another release's wheel would be for some other torch.
    if package.version is None or package.line.url or package.needs_torch:
        return failure
    nearest = None
    # The build's failure is the news, and an outage must not hide it.
    with contextlib.suppress(UvError):
        nearest = neighbours(package.line, package.version, resolver, "--no-build").nearest
    if nearest in (None, package.version):
        return failure
    hint = (
        f"{package.name} {package.version} has no wheel for this worker; "
        f"the nearest release that has one is {package.name}=={nearest}"
    )
    return InstallError(failure.message, hint, *failure.hints)
