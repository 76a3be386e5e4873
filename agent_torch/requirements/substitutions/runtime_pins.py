"""Pins of the libraries that the recorded torch build depended on."""

from __future__ import annotations

import functools
import re

from agent_torch.model.backend import Backend
from agent_torch.model.names import runtime_kind
from agent_torch.requirements.edit import Edit, Substitution, drop, keep
from agent_torch.requirements.line import Line
from agent_torch.requirements.recorded import toolkit_of
from agent_torch.requirements.substitutions.users import Users
from agent_torch.requirements.versions import pinned_version

# Packages with a life outside torch, and the first release whose builds depend on each.
_GENERAL_CUDA = {"cuda-bindings": (2, 10), "cuda-pathfinder": (2, 10), "cuda-toolkit": (2, 11)}
_GENERAL_INTEL = re.compile(r"mkl|tbb|tcmlib|umf|onemkl-license|intel-(openmp|cmplr-.+)|impi-rt")
_FIRST_WITH_LIBRARIES_ON_ARM = (2, 9)


class RuntimePins(Substitution):
    def match(self, line: Line) -> bool:
        return bool(line.name and runtime_kind(line.name)) and self._is_torchs(line)

    def replace(self, line: Line) -> Edit:
        context = self.context
        own = context.choice.torch.source == "own"
        if self._suits_the_build(line) and (context.as_recorded or own):
            return keep()
        user = self._users.other_than_torch(line.name or "")
        if user and not self._conflicts(line):
            return keep()
        warning = f"{line.requirement} is needed by {user}, but {context.torch} pins another; torch wins"
        return drop(self._reason(line), warning if user else None)

    @functools.cached_property
    def _users(self) -> Users:
        return Users(self.context.lines)

    @property
    def _series(self) -> tuple[int, ...]:
        version = self.context.choice.torch.version
        return version.release[:2] if version else ()

    def _is_torchs(self, line: Line) -> bool:
        context, name = self.context, line.name or ""
        if context.backend is None and context.choice.torch.source == "own":
            return False
        # Without a version it was asked for, not frozen.
        if not (line.versions or line.url):
            return False
        if name in _GENERAL_CUDA:
            recorded = context.request.torch.version
            return max(self._series, recorded.release[:2] if recorded else ()) >= _GENERAL_CUDA[name]
        if _GENERAL_INTEL.fullmatch(name):
            return Backend("xpu") in (context.request.recorded, context.backend)
        return True

    def _suits_the_build(self, line: Line) -> bool:
        """Whether the chosen build could depend on this very pin."""
        backend = self.context.backend
        if backend is None or backend.kind != runtime_kind(line.name or ""):
            return False
        if backend.kind != "cuda":
            return self.context.choice.torch.source != "installed"
        if line.name == "cuda-pathfinder":
            return self._takes_libraries
        toolkit = toolkit_of(line) or (_cuda_major(line),)
        return self._takes_libraries and toolkit == backend.toolkit[: len(toolkit)]

    def _conflicts(self, line: Line) -> bool:
        """Whether the chosen build depends on another version of this project."""
        backend, name = self.context.backend, line.name or ""
        if backend is None or backend.kind != runtime_kind(name) or self.context.choice.torch.source == "own":
            return False
        if backend.kind != "cuda":
            return True
        if (
            not self._takes_libraries
            or self._series < _GENERAL_CUDA.get(name, ())
            or name == "cuda-pathfinder"
        ):
            return False
        if name in _GENERAL_CUDA:
            return not self._suits_the_build(line)
        # The libraries of another CUDA major have other names.
        return _cuda_major(line) == backend.toolkit[0]

    @property
    def _takes_libraries(self) -> bool:
        """Whether the chosen CUDA build gets its libraries from PyPI; the others carry their own."""
        worker = self.context.worker
        if worker.os != "linux" or self.context.choice.torch.source == "installed":
            return False
        return worker.arch == "x86_64" or self._series >= _FIRST_WITH_LIBRARIES_ON_ARM

    def _reason(self, line: Line) -> str:
        backend = self.context.backend
        if backend and backend.kind == runtime_kind(line.name or ""):
            return f"{self.context.torch} brings its own runtime"
        return f"{self.context.torch} does not use it"


def _cuda_major(line: Line) -> int:
    """Up to CUDA 12 the name tells; most of CUDA 13's libraries have no suffix."""
    if suffix := re.search(r"-cu(\d{1,3})$", line.name or ""):
        return int(suffix[1])
    version = pinned_version(line) if line.name in ("cuda-bindings", "cuda-toolkit") else None
    return version.major if version else 13
