"""What a freeze tells of its runtime libraries: the build that they came with, and what else needs them."""

from __future__ import annotations

import collections
import re
from typing import Collection, Mapping, Sequence

from agent_torch.facts.stack import FAMILY, is_torchs_library, library_kind
from agent_torch.model.labels import label_in, label_of
from agent_torch.model.line import Line
from agent_torch.model.versions import Backend

# These are numbered like the toolkit itself.
_LIKE_THE_TOOLKIT = re.compile(
    r"cuda-toolkit|nvidia-(cuda-(runtime|nvrtc|cupti)|nvtx)(-cu\d+)?|nvidia-cublas-cu12"
)
_OTHER_CUBLAS = {(11, 10): (11, 7), (11, 11): (11, 8), (13, 0): (13, 0), (13, 1): (13, 0), (13, 4): (13, 2)}
_ONLY_WITH_XPU = ("intel-sycl-rt", "intel-pti", "pytorch-triton-xpu", "triton-xpu")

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


def may_use_torchs_libraries(name: str) -> bool:
    """Whether a project is known to need one of them without an extra."""
    return any(re.fullmatch(user, name) for user, _ in (*_KNOWN_USERS, *_KNOWN_USERS_OF_TRITON))


def backend_of_runtime_pins(lines: Sequence[Line]) -> Backend | None:
    """The commonest answer wins: another framework may have brought libraries of its own."""
    votes = collections.Counter(filter(None, map(toolkit_of, lines)))
    if votes:
        return Backend("cuda", votes.most_common(1)[0][0])
    return Backend("xpu") if any(line.name in _ONLY_WITH_XPU for line in lines) else None


def backend_of_other_lines(lines: Sequence[Line]) -> Backend | None:
    """The CUDA that a compiled package's suffix, wheel or page names."""
    for line in (line for line in lines if not is_torchs_library(line.name) and line.name not in FAMILY):
        labels = [label_in(page) for page in line.values("--find-links")]
        labels = [label for label in labels if label.torch]
        if wheel := line.wheel:
            labels.append(label_of(wheel))
        elif "+" in line.versions:
            labels.append(label_in(line.versions.partition("+")[2]))
        if cuda := next((label.cuda for label in labels if label.cuda), None):
            return cuda
    return None


def toolkit_of(line: Line) -> tuple[int, int] | None:
    """The CUDA toolkit that a pinned library belongs to, if its version tells."""
    if not line.name or library_kind(line.name) != "cuda" or not (version := line.pin):
        return None
    if _LIKE_THE_TOOLKIT.fullmatch(line.name):
        return version.major, version.minor
    is_cublas = line.name in ("nvidia-cublas", "nvidia-cublas-cu11")
    return _OTHER_CUBLAS.get((version.major, version.minor)) if is_cublas else None


class Users:
    """Told by the ``# via`` comments, and by the tables above."""

    def __init__(self, requirements: Mapping[str, Line], *, gone: Collection[str], locked: bool) -> None:
        """``gone``: listed projects that will not be installed as they are listed."""
        self._gone = gone
        self._requirements = requirements
        spellings = [
            spelling
            for name, line in requirements.items()
            if name not in gone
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
        users = (user for user in via if not user.startswith("-") and user not in self._gone)
        return next((user for user in users if not _comes_with_torch(user)), None)


def _comes_with_torch(name: str) -> bool:
    return name in FAMILY or is_torchs_library(name)
