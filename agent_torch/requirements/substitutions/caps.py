"""Limits that old releases need but do not declare, such as numpy<2."""

from __future__ import annotations

from typing import Iterator

from agent_torch.model.choice import Cap, Choice
from agent_torch.model.entry import Action, Entry, add, keep, replace
from agent_torch.model.findings import Code, Finding, spelled
from agent_torch.model.line import Line, requirement_line
from agent_torch.model.versions import lies_within, overlap
from agent_torch.projects.base import Context, Substitution


class Caps(Substitution):
    def __init__(self, context: Context, choice: Choice) -> None:
        super().__init__(context)
        self._caps = {cap.name: cap for cap in reversed(choice.caps)}

    def rewrite(self, line: Line) -> Entry | None:
        cap = self._caps.get(line.name or "")
        if cap is None:
            return None
        if line.conflicts_with(cap.range):
            message = f"{line.cited} stays, but {cap.reason}; use {cap.name}{cap.range}"
            return keep(line, Code.CONFLICT.warning(message))
        allowed = line.allowed
        is_main = line is self.context.requirements.get(cap.name)
        if not (is_main and allowed and self._may_apply(cap)):
            return keep(line)
        if allowed.pins or lies_within(allowed.range, cap.range):
            return keep(line)
        if finding := self._rival(cap):
            return keep(line, finding)
        # pip's legacy resolver refuses a second line for one project, so the cap joins the user's.
        versions = ",".join(filter(None, [spelled("", allowed.range), str(cap.range)]))
        capped = requirement_line(cap.name, versions, extras=line.extras, marker=line.marker)
        return replace(line, capped, cap.reason)

    def additions(self) -> Iterator[Entry]:
        for cap in self._caps.values():
            if cap.name in self.context.requirements or not self._may_apply(cap):
                continue
            if finding := self._rival(cap):
                yield Entry(Action.KEPT, None, None, finding=finding)
            else:
                yield add(requirement_line(cap.name, str(cap.range)), cap.reason)

    def _may_apply(self, cap: Cap) -> bool:
        # A locked file lists all that it installs.
        if self.context.request.hash_locked:
            return False
        return not any(line.conflicts_with(cap.range) for line in self.context.lines if line.name == cap.name)

    def _rival(self, cap: Cap) -> Finding | None:
        """The warning for a cap that gives way, because a package needs what it rules out."""
        for need in self.context.request.needs:
            if need.name == cap.name and not overlap(need.versions, cap.range):
                return Code.CONFLICT.warning(f"{cap.reason}, but {need}")
        return None
