"""The build that a freeze was taken from, as its pins of torch's runtime identify it."""

from __future__ import annotations

import collections
import re
from typing import Sequence

from agent_torch.inputs.line import Line
from agent_torch.model.backend import Backend
from agent_torch.model.names import runtime_kind
from agent_torch.model.versions import pinned_version

# These are numbered like the toolkit itself.
_LIKE_THE_TOOLKIT = re.compile(
    r"cuda-toolkit|nvidia-(cuda-(runtime|nvrtc|cupti)|nvtx)(-cu\d+)?|nvidia-cublas-cu12"
)
_OTHER_CUBLAS = {(11, 10): (11, 7), (11, 11): (11, 8), (13, 0): (13, 0), (13, 1): (13, 0), (13, 4): (13, 2)}
_ONLY_WITH_XPU = ("intel-sycl-rt", "intel-pti", "pytorch-triton-xpu", "triton-xpu")


def backend_of_runtime_pins(lines: Sequence[Line]) -> Backend | None:
    """The commonest answer wins: another framework may have brought libraries of its own."""
    votes = collections.Counter(filter(None, map(toolkit_of, lines)))
    if votes:
        return Backend("cuda", votes.most_common(1)[0][0])
    return Backend("xpu") if any(line.name in _ONLY_WITH_XPU for line in lines) else None


def toolkit_of(line: Line) -> tuple[int, int] | None:
    """The CUDA toolkit that a pinned library belongs to, if its version tells."""
    if not line.name or runtime_kind(line.name) != "cuda" or not (version := pinned_version(line)):
        return None
    if _LIKE_THE_TOOLKIT.fullmatch(line.name):
        return version.major, version.minor
    is_cublas = line.name in ("nvidia-cublas", "nvidia-cublas-cu11")
    return _OTHER_CUBLAS.get((version.major, version.minor)) if is_cublas else None
