"""What else, besides torch, needs one of torch's runtime packages."""

from __future__ import annotations

import re
from typing import Mapping

from agent_torch.inputs.line import Line
from agent_torch.model.names import FAMILY, TRITONS, runtime_kind

_FOR_JAX = "nvidia-(cublas|cuda-(cupti|nvrtc|runtime)|cudnn|cufft|cusolver|cusparse|nccl|nvjitlink|nvshmem)"
_FOR_TENSORFLOW = (
    "nvidia-(cublas|cuda-(cupti|nvrtc|runtime)|cudnn|cufft|curand|cusolver|cusparse|nccl|nvjitlink)"
)
_FOR_RAPIDS = "cuda-toolkit|nvidia-(cublas|cuda-nvrtc|cufft|curand|cusolver|cusparse|nccl|nvjitlink)"
# A project, with the extra that it must be listed with; and the packages that it then needs.
_KNOWN_USERS = (
    (r"jax-cuda12-plugin|jax\[(cuda|cuda12|cuda12.pip)\]", rf"{_FOR_JAX}-cu12"),
    (r"jax-cuda13-plugin|jax\[cuda13\]", rf"{_FOR_JAX}(-cu13)?"),
    (r"jax\[cuda11.pip\]", rf"{_FOR_JAX}-cu11"),
    (r"(tensorflow|tf-nightly)\[and.cuda\]", rf"{_FOR_TENSORFLOW}-cu1[12]"),
    (r"onnxruntime-gpu\[(cuda|cudnn)\]", r"nvidia-(cuda-nvrtc|cuda-runtime|cufft|curand|cudnn|cublas)-cu12"),
    (r"xgboost", r"nvidia-nccl-cu12"),
    (r"cuda-python|cuda-core|numba-cuda", r"cuda-(bindings|pathfinder)"),
    (r"cupy-cuda1\dx", r"cuda-pathfinder"),
    (r"(cudf|cuml|cugraph|libraft)-cu12", rf"{_FOR_RAPIDS}-cu12"),
    (r"(cudf|cuml|cugraph|libraft)-cu13", rf"{_FOR_RAPIDS}(-cu13)?"),
)
# Any triton serves these. An installer finds one by itself, except for a locked file.
_KNOWN_USERS_OF_TRITON = (
    (r"openai-whisper|xgrammar|liger-kernel|unsloth(-zoo)?|cut-cross-entropy|mamba-ssm", r"triton"),
)


class Users:
    """Told by the ``# via`` comments, and by the tables above."""

    def __init__(self, requirements: Mapping[str, Line], *, locked: bool) -> None:
        self._requirements = requirements
        spellings = [
            spelling
            for name, line in requirements.items()
            for spelling in (name, *(f"{name}[{extra}]" for extra in line.extras))
        ]
        self._found: dict[str, str | None] = {}
        self._known = [
            (spelling, re.compile(packages))
            for user, packages in (*_KNOWN_USERS, *(_KNOWN_USERS_OF_TRITON if locked else ()))
            if (spelling := next(filter(re.compile(user).fullmatch, spellings), None))
        ]

    def of(self, name: str) -> str | None:
        """One project that needs the package directly, and is no part of torch's own runtime."""
        if name not in self._found:
            self._found[name] = self._find(name)
        return self._found[name]

    def _find(self, name: str) -> str | None:
        if known := next((user for user, packages in self._known if packages.fullmatch(name)), None):
            return known
        via = self._requirements[name].via if name in self._requirements else ()
        # Beside a project, `-r requirements.in` may only mean that the input was a freeze.
        if via and all(user.startswith("-") for user in via):
            return "the file's author"
        return next((user for user in via if not (user.startswith("-") or _comes_with_torch(user))), None)


def _comes_with_torch(name: str) -> bool:
    return name in FAMILY or name in TRITONS or runtime_kind(name) is not None
