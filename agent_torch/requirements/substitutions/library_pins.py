"""Pins of the runtime libraries that the recorded torch build depended on."""

from __future__ import annotations

import collections
import functools
import re
from typing import TYPE_CHECKING, Mapping

import attrs

from agent_torch.facts.releases import FIRST
from agent_torch.facts.stack import library_kind
from agent_torch.inputs.freezes import toolkit_of
from agent_torch.model.choice import Source
from agent_torch.model.entry import Entry, drop, keep
from agent_torch.model.line import Line
from agent_torch.model.requires import Need, needs_from
from agent_torch.model.versions import Backend, series
from agent_torch.projects.base import Context, Substitution

if TYPE_CHECKING:
    from agent_torch.requirements.locked import Closure

# Packages with a life outside torch, and the first series whose builds depend on each.
_GENERAL_CUDA = {
    "cuda-bindings": FIRST.cuda_bindings,
    "cuda-pathfinder": FIRST.cuda_bindings,
    "cuda-toolkit": FIRST.cuda_toolkit,
}
_GENERAL_INTEL = re.compile(r"mkl|tbb|tcmlib|umf|onemkl-license|intel-(openmp|cmplr-.+)|impi-rt|oneccl.*")
# What PyPI has no wheel of, for each system.
_ABSENT = {
    "macos": r"nvidia-.+|cuda-(bindings|toolkit)",
    "windows": r"nvidia-(nccl|nvshmem|cufile).*|oneccl.*",
}


class LibraryPins(Substitution):
    def __init__(self, context: Context, closure: Closure | None) -> None:
        super().__init__(context)
        self._closure = closure
        build = context.build
        self._series = series(build.version) if build else ()
        self._toolkit = context.backend.toolkit if context.backend else ()

    def rewrite(self, line: Line) -> Entry | None:
        if not (library_kind(line.name) and self._is_torchs(line)):
            return None
        context, user = self.context, self._users.get(line.name or "")
        if context.choice is None:
            return self._without_torch(line, user)
        verdict = "brings its own runtime" if self._is_of_its_kind(line) else "does not use it"
        reason = f"{context.torch} {verdict}"
        # Only an index has ROCm's packages, and those that the build needs are picks.
        if library_kind(line.name) == "rocm" and context.choice.torch.source.is_published:
            return drop(line, reason)
        if self._suits_the_build(line) and (context.as_recorded or context.torch_source is Source.OWN):
            if self._closure and not self._closure.inferred and self._conflicts(line):
                return drop(line, reason, context.torch_wins(line, user or "the file's author"))
            return keep(line)
        if user and self._can_stay(line):
            return keep(line)
        return drop(line, reason, context.torch_wins(line, user) if self._conflicts(line) else None)

    def _without_torch(self, line: Line, user: str | None) -> Entry:
        """Drop a pin that no torch on this worker could use, whichever a package may bring."""
        if self._is_absent(line):
            return drop(line, f"it has no wheel for {self.context.worker.os}")
        # A lock hides no torch, so it has the pin for a package that we do not know.
        if user or self.context.request.hash_locked or library_kind(line.name) == self.context.query.kind:
            return keep(line)
        return drop(line, "it is for another kind of worker")

    @functools.cached_property
    def _users(self) -> Mapping[str, str]:
        """For each pin that something else needs, that project. A pin that stays needs its own in turn."""
        lines = {name: line for name, line in self.context.requirements.items() if library_kind(name)}
        needed_by = collections.defaultdict(list)
        for name, line in lines.items():
            for parent in line.via:
                needed_by[parent].append(Need(name))

        def further(need: Need) -> list[Need]:
            line = lines[need.name]
            stays = not self._is_torchs(line) or self._can_stay(line)
            return [attrs.evolve(each, owner=need.owner) for each in needed_by[need.name] if stays]

        roots = []
        for name, line in lines.items():
            if user := self.context.users.of(name) if self._is_torchs(line) else name:
                roots.append(Need(name, owner=user))
        return {need.name: need.owner for need in reversed(needs_from(roots, further)) if need.owner}

    def _is_torchs(self, line: Line) -> bool:
        context, name = self.context, line.name or ""
        if context.backend is None and context.torch_source is Source.OWN:
            return False
        # Without a version it was asked for, not frozen.
        if not (line.versions or line.url) or line.values("--editable"):
            return False
        if name in _GENERAL_CUDA:
            recorded = context.request.torch.version
            return max(self._series, series(recorded) if recorded else ()) >= _GENERAL_CUDA[name]
        if _GENERAL_INTEL.fullmatch(name):
            return Backend("xpu") in (context.request.recorded, context.backend)
        return True

    def _is_absent(self, line: Line) -> bool:
        absent = _ABSENT.get(self.context.worker.os)
        return bool(absent and re.fullmatch(absent, line.name or ""))

    def _can_stay(self, line: Line) -> bool:
        return not (self._conflicts(line) or self._is_absent(line))

    def _conflicts(self, line: Line) -> bool:
        """Whether the build depends on another version. Where its pins are not known, it is likely to."""
        name = line.name or ""
        if self._closure:
            return name in self._closure.ranges and line.conflicts_with(self._closure.ranges[name])
        if not self._is_of_its_kind(line) or self.context.torch_source is Source.OWN:
            return False
        if library_kind(name) != "cuda":
            return True
        if name in _GENERAL_CUDA:
            return self._takes_libraries and not self._suits_the_build(line)
        # The libraries of another CUDA major have other names.
        return self._takes_libraries and (_cuda_major(line),) == self._toolkit[:1]

    def _suits_the_build(self, line: Line) -> bool:
        """Whether the chosen build could depend on this very pin."""
        if not self._is_of_its_kind(line) or self.context.torch_source is Source.INSTALLED:
            return False
        if library_kind(line.name) != "cuda":
            return not self._is_absent(line)
        toolkit = () if line.name == "cuda-pathfinder" else toolkit_of(line) or (_cuda_major(line),)
        return self._takes_libraries and toolkit == self._toolkit[: len(toolkit)]

    def _is_of_its_kind(self, line: Line) -> bool:
        backend = self.context.backend
        return backend is not None and backend.kind == library_kind(line.name)

    @property
    def _takes_libraries(self) -> bool:
        """Whether the chosen CUDA build gets its libraries from PyPI; the others carry their own."""
        worker = self.context.worker
        if worker.os != "linux" or self.context.torch_source is Source.INSTALLED:
            return False
        return worker.arch == "x86_64" or self._series >= FIRST.libraries_on_arm


def _cuda_major(line: Line) -> int:
    """The CUDA major of a library. Up to 12 the name tells; most of CUDA 13's have no suffix."""
    if suffix := re.search(r"-cu(\d{1,3})$", line.name or ""):
        return int(suffix[1])
    version = line.pin if line.name in ("cuda-bindings", "cuda-toolkit") else None
    return version.major if version else 13
