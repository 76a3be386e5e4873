"""Limits that old releases need but do not declare, such as numpy<2."""

from __future__ import annotations

import functools
from typing import Iterator

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from agent_torch.inputs.line import Line
from agent_torch.model.plan import Cap
from agent_torch.model.versions import parse_versions, pinned_version
from agent_torch.requirements.edit import Edit, Substitution, add, keep, replace, requirement


class Caps(Substitution):
    def match(self, line: Line) -> bool:
        return line.name in self._caps

    def replace(self, line: Line) -> Edit:
        cap = self._caps[line.name or ""]
        if self._is_against(line, cap):
            return keep(
                f"{line.requirement} ({line.location}) stays, but {cap.reason}; use {cap.name}{cap.range}"
            )
        allowed = _range_of(line)
        if (
            allowed is None
            or line is not self.context.requirements.get(cap.name)
            or cap.name in self._opposed
        ):
            return keep()
        if (
            all(version in cap.range for version in _samples(allowed, cap))
            or self.context.request.hash_locked
        ):
            return keep()
        # pip's legacy resolver refuses a second line for one project, so the cap joins the user's.
        versions = ",".join([*sorted(map(str, allowed), reverse=True), str(cap.range)])
        return replace(requirement(cap.name, line.extras, versions, line.marker), cap.reason)

    def additions(self) -> Iterator[Edit]:
        # A locked file lists all that it installs.
        if self.context.request.hash_locked:
            return
        for cap in self._caps.values():
            if cap.name not in self.context.requirements and cap.name not in self._opposed:
                yield add(cap.name, f"{cap.name}{cap.range}", cap.reason)

    @functools.cached_property
    def _caps(self) -> dict[str, Cap]:
        return {cap.name: cap for cap in reversed(self.context.choice.caps)}

    @functools.cached_property
    def _opposed(self) -> set[str | None]:
        capped = (line for line in self.context.lines if line.name in self._caps)
        return {line.name for line in capped if self._is_against(line, self._caps[line.name or ""])}

    def _is_against(self, line: Line, cap: Cap) -> bool:
        if version := pinned_version(line):
            return not cap.range.contains(version, prereleases=True)
        allowed = _range_of(line)
        return allowed is not None and not any(version in cap.range for version in _samples(allowed, cap))


def _range_of(line: Line) -> SpecifierSet | None:
    """None for a pin, a URL, or what we cannot read."""
    try:
        versions = parse_versions(line.versions)
    except ValueError:
        return None
    return None if line.url or versions.pins else versions.range


def _samples(allowed: SpecifierSet, cap: Cap) -> list[Version]:
    """Allowed versions at and around every bound: enough to tell how two ranges overlap."""
    candidates = [Version("0"), Version("9999")]
    for clause in (*allowed, *cap.range):
        try:
            bound = Version(clause.version.rstrip(".*")).base_version
        except InvalidVersion:
            continue
        candidates += [Version(bound), Version(f"{bound}.0.0.1")]
    return [version for version in candidates if version in allowed]
