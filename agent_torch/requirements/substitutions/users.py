"""What else, besides torch, needs one of torch's runtime packages."""

from __future__ import annotations

import re
from typing import Sequence

from agent_torch.model.names import FAMILY, TRITONS, runtime_kind
from agent_torch.requirements.line import Line

_LIBRARIES_12 = r"nvidia-.+-cu12"
_LIBRARIES_13 = r"nvidia-(.+-cu13|(?!.*-cu\d+$).+)"
# A project, with the extra that it must be listed with; and the packages that it then needs.
_KNOWN_USERS = (
    (r"jax-cuda12-plugin(\[.*\])?|jax\[(cuda|cuda12|cuda12.pip)\]", _LIBRARIES_12),
    (r"jax-cuda13-plugin(\[.*\])?|jax\[cuda13\]", _LIBRARIES_13),
    (r"jax\[cuda11.pip\]", r"nvidia-.+-cu11"),
    (r"(tensorflow|tf-nightly)\[and.cuda\]", r"nvidia-.+-cu1[12]"),
    (r"onnxruntime-gpu\[(cuda|cudnn)\]", r"nvidia-(cuda-nvrtc|cuda-runtime|cufft|curand|cudnn|cublas)-cu12"),
    (r"xgboost", r"nvidia-nccl-cu12"),
    (r"cuda-python|cuda-core|numba-cuda", r"cuda-(bindings|pathfinder)"),
    (r"cupy-cuda1\dx", r"cuda-pathfinder"),
    (r"(cudf|cuml|cugraph|libraft)-cu1\d", r"cuda-toolkit"),
)
_ANY_USER = re.compile("|".join(f"(?:{user})" for user, _ in _KNOWN_USERS))


class Users:
    def __init__(self, lines: Sequence[Line]) -> None:
        self._lines = {line.name: line for line in lines if line.name and not line.constraint}
        spellings = [
            spelling
            for name, line in self._lines.items()
            for spelling in (name, *(f"{name}[{extra}]" for extra in line.extras))
        ]
        self._known = [spelling for spelling in spellings if _ANY_USER.fullmatch(spelling)]

    def other_than_torch(self, name: str, asking: frozenset[str] = frozenset()) -> str | None:
        """One project that needs the package, if there is any."""
        for user, packages in _KNOWN_USERS:
            if re.fullmatch(packages, name):
                found = next((spelling for spelling in self._known if re.fullmatch(user, spelling)), None)
                if found:
                    return found
        via = self._lines[name].via if name in self._lines else ()
        projects = [user for user in via if not user.startswith("-")]
        if via and not projects:
            return "the file's author"
        for user in projects:
            if runtime_kind(user) or user in TRITONS:
                # Such a user counts only if it stays itself.
                if (
                    user not in asking
                    and len(asking) < 4
                    and (found := self.other_than_torch(user, asking | {name}))
                ):
                    return found
            elif user not in FAMILY:
                return user
        return None
