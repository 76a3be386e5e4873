"""Which Python a record gets on a worker. Verdicts predict by the rule that the agent's hooks follow."""

from __future__ import annotations

import re

import attrs
from packaging.specifiers import SpecifierSet

from agent_torch.model.findings import Code, Finding
from agent_torch.model.versions import dotted, numbers, overlap

_BINARY = re.compile(r"(?:.*[/\\])?python(\d(?:\.\d{1,2})?)(?:\.\d{1,3})?([dmtu]{0,3})(?:\.exe)?")
_HINT = "use a worker or an environment that has that Python"


def release_of_python(version: str) -> str:
    """Shorten ``3.11.7`` to ``3.11``."""
    return dotted(numbers(version)[:2])


def versions_meant_by(version: str) -> SpecifierSet:
    """Turn ``3.11.7`` into that version alone, and ``3.11`` into any of its patch releases."""
    return SpecifierSet(f"=={version}" if version.count(".") > 1 else f"=={version}.*")


@attrs.frozen
class RecordedPython:
    """What a record says of its Python.

    release: the one that it ran on, such as ``3.12``. A plain ``3`` asks for the worker's ``python3``.
    ranges: a project's or lock's, one of which must hold. Without any, every Python will do.
    required: how the record spells those.
    unusual: one that is never looked for, such as ``2.7`` or ``3.13t``, in the place of a release.
    """

    release: str = ""
    ranges: tuple[SpecifierSet, ...] = ()
    required: str = ""
    unusual: str = ""

    @classmethod
    def of_binary(cls, binary: str | None) -> RecordedPython:
        """Read a task's ``script.binary``, such as ``python3.12``."""
        found = _BINARY.fullmatch((binary or "").strip())
        if not found:
            return cls()
        release, abi_flags = found.groups()
        return cls(unusual=release + abi_flags) if abi_flags or release[0] != "3" else cls(release)

    @property
    def names_a_release(self) -> bool:
        return "." in self.release

    def admits(self, version: str) -> bool:
        meant = versions_meant_by(version)
        return not self.ranges or any(overlap(meant, versions) for versions in self.ranges)

    def within(self, project: RecordedPython) -> RecordedPython:
        """Add what a project says. Its range binds, and its own release counts if ours is outside that."""
        named = [record.release for record in (self, project) if record.names_a_release]
        release = next(filter(project.admits, named), "")
        return attrs.evolve(project, release=release, unusual=self.unusual)

    def is_moved_by(self, version: str, *, free_threaded: bool = False) -> bool:
        if self.unusual:
            is_that_release = f"{version}.".startswith(self.unusual.rstrip("dmtu") + ".")
            return not is_that_release or free_threaded != ("t" in self.unusual)
        return self.names_a_release and release_of_python(version) != self.release

    def moved_to(self, version: str, hint: str = _HINT) -> Finding:
        message = f"the record is for Python {self.unusual or self.release}, and gets {version} here"
        return Code.PYTHON_MOVED.warning(f"{message}\nhint: {hint}")


@attrs.frozen(kw_only=True)
class Pythons:
    """The Pythons that a worker can give a task, beside its default one. Each is ``3.12`` or ``3.12.1``.

    installed: those that it has. Of one release, the first is preferred.
    fetchable: those that it can get.
    fallback: what a task gets whose own is neither, if that is not the default.
    """

    installed: tuple[str, ...] = ()
    fetchable: tuple[str, ...] = ()
    fallback: str = ""

    def offered(self, default: str) -> list[str]:
        """List all of them, those that need no download first."""
        return list(dict.fromkeys([*self.installed, default, *self.fetchable]))


# For a worker that does not tell, or whose conda makes any.
ANY_PYTHON = Pythons(fetchable=tuple(f"3.{minor}" for minor in range(6, 20)))


def python_for(recorded: RecordedPython, default: str, pythons: Pythons) -> str:
    """Choose the record's own Python, or else the worker's usual one, or else the nearest in range.

    If the worker has none in the record's range, the result is outside it, and the record is refused.
    """
    admitted = list(filter(recorded.admits, pythons.offered(default)))
    for version in admitted:
        if release_of_python(version) == recorded.release:
            return version
    usual = (pythons.fallback or default) if recorded.release else default
    if recorded.admits(usual) or not admitted:
        return usual
    at_hand = [version for version in admitted if version not in pythons.fetchable]
    return nearest_first(at_hand or admitted, usual)[0]


def nearest_first(versions: list[str], target: str) -> list[str]:
    """Sort by the distance of their releases from the target's. Of two as near, the newer comes first."""

    def distance(version: str) -> tuple[int, int]:
        minor = numbers(version)[1]
        return abs(minor - numbers(target)[1]), -minor

    return sorted(versions, key=distance)
