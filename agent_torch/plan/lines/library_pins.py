"""Pins of the runtime libraries that the recorded torch build depended on."""

from __future__ import annotations

import collections
import functools
import re
from typing import Mapping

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

# Packages with a life outside torch, and the first series whose builds depend on each.
_GENERAL_CUDA = {
    "cuda-bindings": FIRST.cuda_bindings,
    "cuda-pathfinder": FIRST.cuda_bindings,
    "cuda-toolkit": FIRST.cuda_toolkit,
}
_GENERAL_INTEL = re.compile(r"mkl|tbb|tcmlib|umf|onemkl-license|intel-(openmp|cmplr-.+)|impi-rt|oneccl.*")
# What PyPI has no wheel of, for each system.
_ABSENT = {
    "macos": re.compile(r"nvidia-.+|cuda-(bindings|toolkit)"),
    "windows": re.compile(r"nvidia-(nccl|nvshmem|cufile).*|oneccl.*"),
}


class LibraryPins(Substitution):
    """Drops those pins, unless the chosen build or another package needs them."""

    def __init__(self, context: RewriteContext, closure: Closure | None) -> None:
        super().__init__(context)
        self._closure = closure
        self._source = context.torch_source
        self._series = series(context.build.version) if context.build else ()
        self._kind = context.kind
        self._toolkit = context.build.toolkit if context.build else ()

    def rewrite(self, line: Line) -> Entry | None:
        context, name = self.context, line.name
        if not name or not self._is_torchs(name, line):
            return None
        user = self._users.get(name)
        if context.choice is None:
            return self._without_torch(name, line, user)
        verdict = "brings its own runtime" if library_kind(name) == self._kind else "does not use it"
        reason = f"{context.torch} {verdict}"
        # Only an index has ROCm's packages, and those that the build needs are among the candidates.
        if library_kind(name) == "rocm" and context.choice.torch.source.is_published:
            return drop(line, reason)
        if self._came_with_this_build(name, line):
            if self._surely_conflicts(name, line):
                return drop(line, reason, context.torch_wins(line, user or "the file's author"))
            return keep(line)
        if self._conflicts(name, line):
            return drop(line, reason, context.torch_wins(line, user))
        return keep(line) if user and not self._is_absent(name) else drop(line, reason)

    def _without_torch(self, name: str, line: Line, user: str | None) -> Entry:
        """Drop a pin that no torch on this worker could use, whichever a package may bring."""
        if self._is_absent(name):
            return drop(line, f"it has no wheel for {self.context.worker.os}")
        # If no torch can come, the pin is there for a package that we do not know.
        has_a_user = user or self.context.is_torchless
        if has_a_user or library_kind(name) == self._kind:
            return keep(line)
        return drop(line, "it is for another kind of worker")

    def _came_with_this_build(self, name: str, line: Line) -> bool:
        is_same_torch = self.context.as_recorded or self._source is Source.OWN
        return is_same_torch and self._suits_the_build(name, line)

    def _surely_conflicts(self, name: str, line: Line) -> bool:
        if self._closure is None or self._closure.inferred:
            return False
        return self._conflicts(name, line)

    @functools.cached_property
    def _users(self) -> Mapping[str, str]:
        """For each pin that something else needs, that project. A pin that stays needs its own in turn."""
        lines = {name: line for name, line in self.context.requirements.items() if library_kind(name)}
        children = collections.defaultdict(list)
        roots = []
        for name, line in lines.items():
            for parent in line.via:
                children[parent].append(name)
            user = self.context.users.of(name) if self._is_torchs(name, line) else name
            if user:
                roots.append(Dependency(name, owner=user))

        def further(dependency: Dependency) -> list[Dependency]:
            if not self._can_stay(dependency.name, lines[dependency.name]):
                return []
            return [Dependency(child, owner=dependency.owner) for child in children[dependency.name]]

        needed = reversed(dependencies_from(roots, further))
        return {dependency.name: dependency.owner for dependency in needed if dependency.owner}

    def _is_torchs(self, name: str, line: Line) -> bool:
        """Whether the line pins a library that the recorded torch, or the chosen one, would bring."""
        context = self.context
        if library_kind(name) is None or line.values("--editable"):
            return False
        # Nothing tells what the user's own torch brings.
        if context.backend is None and self._source is Source.OWN:
            return False
        # Without a version it was asked for, not frozen.
        if not (line.versions or line.url):
            return False
        if name in _GENERAL_CUDA:
            recorded = context.request.torch.version
            return max(self._series, series(recorded) if recorded else ()) >= _GENERAL_CUDA[name]
        if _GENERAL_INTEL.fullmatch(name):
            return Backend("xpu") in (context.request.recorded, context.backend)
        return True

    def _is_absent(self, name: str) -> bool:
        system = self.context.worker.os
        return system in _ABSENT and bool(_ABSENT[system].fullmatch(name))

    def _can_stay(self, name: str, line: Line) -> bool:
        if not self._is_torchs(name, line):
            return True
        return not (self._conflicts(name, line) or self._is_absent(name))

    def _conflicts(self, name: str, line: Line) -> bool:
        """Whether the build depends on another version. Where its pins are not known, it is likely to."""
        if self._closure:
            return name in self._closure.ranges and line.conflicts_with(self._closure.ranges[name])
        if library_kind(name) != self._kind or self._source is Source.OWN:
            return False
        if self._kind != "cuda":
            return True
        if not self._takes_libraries:
            return False
        if name in _GENERAL_CUDA:
            return not self._suits_the_build(name, line)
        # The libraries of another CUDA major have other names.
        return (_cuda_major(name, line),) == self._toolkit[:1]

    def _suits_the_build(self, name: str, line: Line) -> bool:
        """Whether the chosen build could depend on this very pin."""
        if library_kind(name) != self._kind or self._source is Source.INSTALLED:
            return False
        if self._kind != "cuda":
            return not self._is_absent(name)
        if not self._takes_libraries:
            return False
        if name == "cuda-pathfinder":
            return True
        toolkit = toolkit_of(line) or (_cuda_major(name, line),)
        return toolkit == self._toolkit[: len(toolkit)]

    @property
    def _takes_libraries(self) -> bool:
        """Whether the chosen CUDA build gets its libraries from PyPI; the others carry their own."""
        worker = self.context.worker
        if worker.os != "linux" or self._source is Source.INSTALLED:
            return False
        return worker.arch == "x86_64" or self._series >= FIRST.libraries_on_arm


def _cuda_major(name: str, line: Line) -> int:
    """The CUDA major of a library. Up to 12 the name tells; most of CUDA 13's have no suffix."""
    if suffix := re.search(r"-cu(\d{1,3})$", name):
        return int(suffix[1])
    version = line.pin if name in ("cuda-bindings", "cuda-toolkit") else None
    return version.major if version else 13
