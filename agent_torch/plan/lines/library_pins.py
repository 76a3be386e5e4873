"""Pins of the runtime libraries that the recorded torch build depended on."""

from __future__ import annotations

import collections
import functools
from typing import Mapping

from agent_torch.facts.library_traits import cuda_major_of, first_series_with, has_trait, is_absent_on
from agent_torch.facts.releases import FIRST
from agent_torch.facts.stack import library_kind
from agent_torch.model.choice import Source
from agent_torch.model.entry import Entry, drop, keep
from agent_torch.model.line import Line
from agent_torch.model.requires import Dependency, dependencies_from
from agent_torch.model.versions import Backend, series
from agent_torch.plan.lines.locked import Closure
from agent_torch.projects.rewriting import RewriteContext, Substitution
from agent_torch.record.freezes import toolkit_of


class LibraryPins(Substitution):
    """Drops those pins, unless the chosen build or another package needs them."""

    def __init__(self, context: RewriteContext, closure: Closure | None) -> None:
        super().__init__(context)
        self._closure, self._source, self._kind = closure, context.torch_source, context.kind
        self._series = series(context.build.version) if context.build else ()
        self._toolkit = context.build.toolkit if context.build else ()
        self._is_same_torch = context.as_recorded or self._source is Source.OWN
        self._knows_its_pins = closure is not None and not closure.inferred

    def rewrite(self, line: Line) -> Entry | None:
        if not self._is_torchs(line):
            return None
        context, user, kind = self.context, self._users.get(line.name), library_kind(line.name)
        if context.choice is None:
            return self._without_torch(line, user)
        reason = f"{context.torch} {'brings its own runtime' if kind == self._kind else 'does not use it'}"
        # Only an index has ROCm's packages, and those that the build needs are among the candidates.
        if kind == "rocm" and context.choice.published_build:
            return drop(line, reason)
        if self._is_same_torch and self._suits_the_build(line):
            if self._knows_its_pins and self._conflicts(line):
                return drop(line, reason, context.torch_wins(line, user or "the file's author"))
            return keep(line)
        if self._conflicts(line):
            return drop(line, reason, context.torch_wins(line, user))
        return keep(line) if user and not self._is_absent(line) else drop(line, reason)

    def _without_torch(self, line: Line, user: str | None) -> Entry:
        """Drop a pin that no torch on this worker could use, whichever a package may bring."""
        if self._is_absent(line):
            return drop(line, f"it has no wheel for {self.context.worker.os}")
        # If no torch can come, the pin is there for a package that we do not know.
        if self.context.is_torchless:
            return keep(line)
        if user or library_kind(line.name) == self._kind:
            return keep(line)
        return drop(line, "it is for another kind of worker")

    @functools.cached_property
    def _users(self) -> Mapping[str, str | None]:
        """For each pin that something else needs, that project. A pin that stays needs its own in turn."""
        lines = {name: line for name, line in self.context.requirements.items() if library_kind(name)}
        children = collections.defaultdict(list)
        roots = []
        for name, line in lines.items():
            for parent in line.via:
                children[parent].append(name)
            user = self.context.users.of(name) if self._is_torchs(line) else name
            if user:
                roots.append(Dependency(name, owner=user))

        def further(parent: Dependency) -> list[Dependency]:
            needed = children[parent.name] if self._can_stay(lines[parent.name]) else []
            return [Dependency(name, owner=parent.owner) for name in needed]

        return {needed.name: needed.owner for needed in reversed(dependencies_from(roots, further))}

    def _is_torchs(self, line: Line) -> bool:
        """Whether the line pins a library that the recorded torch, or the chosen one, would bring."""
        context = self.context
        if library_kind(line.name) is None or line.values("--editable"):
            return False
        # Nothing tells what the user's own torch brings.
        if context.backend is None and self._source is Source.OWN:
            return False
        # Without a version it was asked for, not frozen.
        if not (line.versions or line.url):
            return False
        if has_trait(line.name, "used_without_xpu"):
            return Backend("xpu") in (context.request.recorded, context.backend)
        recorded = context.request.torch.version
        return max(self._series, series(recorded) if recorded else ()) >= first_series_with(line.name)

    def _is_absent(self, line: Line) -> bool:
        return is_absent_on(line.name, self.context.worker.os)

    def _can_stay(self, line: Line) -> bool:
        if not self._is_torchs(line):
            return True
        return not (self._conflicts(line) or self._is_absent(line))

    def _conflicts(self, line: Line) -> bool:
        """Whether the build depends on another version. Where its pins are not known, it is likely to."""
        if self._closure:
            return line.name in self._closure.ranges and line.conflicts_with(self._closure.ranges[line.name])
        if self._source is Source.OWN or not self._takes_its_kind(line):
            return False
        if self._kind != "cuda":
            return True
        if first_series_with(line.name):
            return not self._suits_the_build(line)
        # The libraries of another CUDA major have other names.
        return (cuda_major_of(line.name, line.pin),) == self._toolkit[:1]

    def _suits_the_build(self, line: Line) -> bool:
        """Whether the chosen build could depend on this very pin."""
        if self._source is Source.INSTALLED or not self._takes_its_kind(line):
            return False
        if self._kind != "cuda":
            return not self._is_absent(line)
        if has_trait(line.name, "for_any_toolkit"):
            return True
        toolkit = toolkit_of(line) or (cuda_major_of(line.name, line.pin),)
        return toolkit == self._toolkit[: len(toolkit)]

    def _takes_its_kind(self, line: Line) -> bool:
        """Whether the chosen build gets such libraries as packages. Some CUDA builds carry their own."""
        worker = self.context.worker
        if library_kind(line.name) != self._kind:
            return False
        if self._kind != "cuda":
            return True
        if worker.os != "linux" or self._source is Source.INSTALLED:
            return False
        return worker.arch == "x86_64" or self._series >= FIRST.libraries_on_arm
