"""Pins of the libraries that the recorded torch build depended on."""

from __future__ import annotations

import collections
import functools
import re
from typing import Mapping

from agent_torch.inputs.line import Line
from agent_torch.inputs.recorded import toolkit_of
from agent_torch.model.backend import Backend
from agent_torch.model.names import runtime_kind
from agent_torch.model.versions import conflicts, pinned_version
from agent_torch.requirements.edit import Edit, Substitution, drop, keep

# Packages with a life outside torch, and the first release whose builds depend on each.
_GENERAL_CUDA = {"cuda-bindings": (2, 10), "cuda-pathfinder": (2, 10), "cuda-toolkit": (2, 11)}
_GENERAL_INTEL = re.compile(r"mkl|tbb|tcmlib|umf|onemkl-license|intel-(openmp|cmplr-.+)|impi-rt|oneccl.*")
# What PyPI has no wheel of, for each system.
_ABSENT = {
    "macos": re.compile(r"nvidia-.+|cuda-(bindings|toolkit)"),
    "windows": re.compile(r"nvidia-(nccl|nvshmem|cufile).*|oneccl.*"),
}
_FIRST_WITH_LIBRARIES_ON_ARM = (2, 9)


class RuntimePins(Substitution):
    def match(self, line: Line) -> bool:
        return bool(line.name and runtime_kind(line.name)) and self._is_torchs(line)

    def replace(self, line: Line) -> Edit:
        context = self.context
        user = self._users.get(line.name or "")
        unchanged = self._suits_the_build(line) and (
            context.as_recorded or context.choice.torch.source == "own"
        )
        if unchanged and not self._is_known_to_conflict(line):
            return keep()
        if unchanged:
            return drop(self._reason(line), context.torch_wins(line, user or "the file's author"))
        if user and self._can_stay(line):
            return keep()
        return drop(self._reason(line), context.torch_wins(line, user) if self._conflicts(line) else None)

    @functools.cached_property
    def _users(self) -> Mapping[str, str]:
        """For each pin that something else needs, that project. A pin that stays needs its own in turn."""
        lines = {name: line for name, line in self.context.requirements.items() if runtime_kind(name)}
        needed_by = collections.defaultdict(list)
        for name, line in lines.items():
            for parent in line.via:
                needed_by[parent].append(name)
        users = {name: user for name in lines if (user := self.context.users.of(name))}
        users.update({name: name for name, line in lines.items() if not self._is_torchs(line)})
        unvisited = list(users)
        while unvisited:
            parent = unvisited.pop()
            if not self._is_torchs(lines[parent]) or self._can_stay(lines[parent]):
                further = [name for name in needed_by[parent] if name not in users]
                users.update(dict.fromkeys(further, users[parent]))
                unvisited += further
        return users

    def _is_torchs(self, line: Line) -> bool:
        context, name = self.context, line.name or ""
        if context.backend is None and context.choice.torch.source == "own":
            return False
        # Without a version it was asked for, not frozen.
        if not (line.versions or line.url) or line.values("--editable"):
            return False
        if name in _GENERAL_CUDA:
            recorded = context.request.torch.version
            return max(self._series, recorded.release[:2] if recorded else ()) >= _GENERAL_CUDA[name]
        if _GENERAL_INTEL.fullmatch(name):
            return Backend("xpu") in (context.request.recorded, context.backend)
        return True

    def _can_stay(self, line: Line) -> bool:
        absent = _ABSENT.get(self.context.worker.os)
        return not self._conflicts(line) and not (absent and absent.fullmatch(line.name or ""))

    def _is_known_to_conflict(self, line: Line) -> bool:
        needs = self.context.needs
        needed = needs.ranges.get(line.name or "") if needs and not needs.inferred else None
        return needed is not None and conflicts(line, needed)

    def _conflicts(self, line: Line) -> bool:
        """Whether the build depends on another version. Where its pins are not known, it is likely to."""
        context, name = self.context, line.name or ""
        if context.needs:
            return name in context.needs.ranges and conflicts(line, context.needs.ranges[name])
        if not self._is_of_its_kind(line) or context.choice.torch.source == "own":
            return False
        if runtime_kind(name) != "cuda":
            return True
        if name in _GENERAL_CUDA:
            return self._takes_libraries and not self._suits_the_build(line)
        # The libraries of another CUDA major have other names.
        return self._takes_libraries and (_cuda_major(line),) == self._toolkit[:1]

    def _suits_the_build(self, line: Line) -> bool:
        """Whether the chosen build could depend on this very pin."""
        if not self._is_of_its_kind(line) or self.context.choice.torch.source == "installed":
            return False
        if runtime_kind(line.name or "") != "cuda":
            absent = _ABSENT.get(self.context.worker.os)
            return not (absent and absent.fullmatch(line.name or ""))
        toolkit = () if line.name == "cuda-pathfinder" else toolkit_of(line) or (_cuda_major(line),)
        return self._takes_libraries and toolkit == self._toolkit[: len(toolkit)]

    def _is_of_its_kind(self, line: Line) -> bool:
        backend = self.context.backend
        return backend is not None and backend.kind == runtime_kind(line.name or "")

    @property
    def _takes_libraries(self) -> bool:
        """Whether the chosen CUDA build gets its libraries from PyPI; the others carry their own."""
        worker = self.context.worker
        if worker.os != "linux" or self.context.choice.torch.source == "installed":
            return False
        return worker.arch == "x86_64" or self._series >= _FIRST_WITH_LIBRARIES_ON_ARM

    @property
    def _toolkit(self) -> tuple[int, ...]:
        return self.context.backend.toolkit if self.context.backend else ()

    @property
    def _series(self) -> tuple[int, ...]:
        version = self.context.choice.torch.version
        return version.release[:2] if version else ()

    def _reason(self, line: Line) -> str:
        verdict = "brings its own runtime" if self._is_of_its_kind(line) else "does not use it"
        return f"{self.context.torch} {verdict}"


def _cuda_major(line: Line) -> int:
    """Up to CUDA 12 the name tells; most of CUDA 13's libraries have no suffix."""
    if suffix := re.search(r"-cu(\d{1,3})$", line.name or ""):
        return int(suffix[1])
    version = pinned_version(line) if line.name in ("cuda-bindings", "cuda-toolkit") else None
    return version.major if version else 13
