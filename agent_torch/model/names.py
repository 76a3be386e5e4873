"""The projects that go with torch, by normalised name."""

from __future__ import annotations

import re
from typing import Iterable

# Compiled against one torch and one back end.
COMPANIONS = ("torchvision", "torchaudio", "torchtext")
FAMILY = ("torch", *COMPANIONS)
# Compiled too, but the index has them for only some builds; PyPI serves the rest.
FOLLOWERS = ("xformers", "torchcodec", "torchao", "torchdata", "torchcsprng")
TRITONS = (
    "triton",
    "pytorch-triton",
    "pytorch-triton-rocm",
    "pytorch-triton-xpu",
    "triton-rocm",
    "triton-xpu",
)
LIBTPU = ("libtpu", "libtpu-nightly")
# What connects torch to XLA.
XLA_BRIDGES = ("torch-xla", "torch-tpu")
XLA_RUNTIME = ("torch-xla", "torch-xla-cuda-plugin", "torch-tpu", *LIBTPU)
NEEDING_TORCH = (*FAMILY, *FOLLOWERS, *XLA_BRIDGES)
# Frameworks that bring their own XLA runtime.
_XLA_USERS = re.compile(
    r"jax|jaxlib|(tensorflow|tf-nightly)(-(cpu|gpu|tpu))?|(torch-)?neuronx?(-.+)?|libneuronxla"
)

_NVIDIA_LIBRARIES = (
    "cublas|cuda-cupti|cuda-nvrtc|cuda-runtime|cudnn|cufft|cufile|curand|cusolver|cusparse|cusparselt"
    "|nccl|nvjitlink|nvshmem|nvtx"
)
_RUNTIMES = {
    "cuda": re.compile(rf"nvidia-({_NVIDIA_LIBRARIES})(-cu\d+)?|cuda-(toolkit|bindings|pathfinder)"),
    "rocm": re.compile(r"rocm|rocm-sdk-(core|(libraries|device)(-.+)?)"),
    "xpu": re.compile(
        r"intel-(cmplr-(lib-rt|lib-ur|lic-rt)|sycl-rt|opencl-rt|pti|openmp)|dpcpp-cpp-rt|impi-rt"
        r"|oneccl(-devel)?|onemkl-(sycl-.+|license)|mkl|tbb|tcmlib|umf|pyzes"
    ),
}


def runtime_kind(name: str) -> str | None:
    """The kind of back end (cuda, rocm or xpu) whose torch builds depend on this project, if any."""
    return next((kind for kind, names in _RUNTIMES.items() if names.fullmatch(name)), None)


def brings_own_xla(names: Iterable[str]) -> bool:
    return any(_XLA_USERS.fullmatch(name) for name in names)
