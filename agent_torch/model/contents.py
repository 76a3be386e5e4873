"""What a build of torch says of itself: its back end in ``version.py``, and its kernels in a library."""

from __future__ import annotations

import itertools
import re
from typing import Any, Iterable, NamedTuple

from agent_torch.model.versions import CPU, Backend, backend_named, numbers

VERSION_FILE = "torch/version.py"
# They hold the value of torch.cuda.get_arch_list(), as one C string.
KERNEL_FILES = ("torch/lib/libtorch_python.so", "torch/lib/torch_python.dll")

_ASSIGNMENT = r"""(?m)^(\w+)[ \t]*(?::[^=\n]+)?=[ \t]*['"]([^'"\n]+)['"]"""
_TARGET = rb"(?:(?:sm|compute)_[0-9]{2,3}[af]?|gfx[0-9a-f]{3,4}(?::[a-z]{1,8}[+-]){0,2})"
_FURTHER = rb"(?:[ ;,]" + _TARGET + rb"){0,63} ?"
# A pattern that starts with a literal is found many times faster.
_LISTS = {
    "cuda": (rb"sm_[0-9]{2,3}[af]?" + _FURTHER, rb"compute_[0-9]{2,3}[af]?" + _FURTHER),
    "rocm": (rb"gfx[0-9a-f]{3,4}(?::[a-z]{1,8}[+-]){0,2}" + _FURTHER,),
}
_LONGEST_LIST = 2048
_MATCHES_PER_CHUNK = 1000
_STORED_TARGET = r"[0-9]{1,2}\.[0-9][af]?|gfx[0-9a-f]{3,4}"


class Kernels(NamedTuple):
    """The compute capabilities or gfx targets that a build has machine code for, and those of its PTX."""

    code: tuple[str, ...]
    ptx: tuple[str, ...] = ()


class Contents(NamedTuple):
    """What was read from a wheel. Each part is None where the wheel does not tell it.

    requires: its Requires-Dist lines.
    trouble: why it could not be read, in a few words.
    """

    backend: Backend | None = None
    kernels: Kernels | None = None
    requires: tuple[str, ...] | None = None
    trouble: str | None = None

    def kernels_for(self, backend: Backend | None) -> Kernels | None:
        """Return its kernels, unless they are for another vendor than the wheel's name says."""
        if backend is None or self.backend is None:
            return None
        return self.kernels if self.backend.kind == backend.kind else None

    def to_json(self) -> dict[str, Any]:
        backend = str(self.backend) if self.backend else None
        kernels = self.kernels._asdict() if self.kernels else None
        return {**self._asdict(), "backend": backend, "kernels": kernels}


def contents_from(row: Any) -> Contents:
    """The reverse of ``to_json``. Raises ValueError."""
    try:
        stored, requires = row.get("kernels"), row.get("requires")
        kernels = Kernels(tuple(stored["code"]), tuple(stored["ptx"])) if stored else None
        targets = (*kernels.code, *kernels.ptx) if kernels else ()
        if not all(re.fullmatch(_STORED_TARGET, target) for target in targets):
            raise ValueError(targets)
        backend = backend_named(row.get("backend") or "")
        is_rocm = backend is not None and backend.kind == "rocm"
        if any(target.startswith("gfx") != is_rocm for target in targets):
            raise ValueError(targets)
        return Contents(
            backend,
            kernels,
            None if requires is None else tuple(map(str.strip, requires)),
            row.get("trouble"),
        )
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(error) from None


def parse_backend(version_py: str) -> Backend | None:
    """The back end in ``torch/version.py``, which PyPI's builds name nowhere else::

    __version__ = '2.8.0+cu128'
    cuda: Optional[str] = '12.8'
    hip: Optional[str] = None
    """
    values = dict(re.findall(_ASSIGNMENT, version_py))
    if named := backend_named(values.get("__version__", "").partition("+")[2]):
        return named
    for key, kind in (("cuda", "cuda"), ("rocm", "rocm"), ("hip", "rocm")):
        if toolkit := re.match(r"[0-9]{1,2}\.[0-9]{1,2}", values.get(key, "")):
            return Backend(kind, numbers(toolkit[0]))
    if "xpu" in values:
        return Backend("xpu")
    return CPU if re.search(r"^cuda\b", version_py, re.MULTILINE) else None


def kernels_in(chunks: Iterable[bytes], backend: Backend | None) -> Kernels | None:
    """Find the list of targets in a library, such as ``sm_80 sm_90 compute_90``, and read no further."""
    patterns = _LISTS.get(backend.kind) if backend else None
    if not patterns:
        return None
    lone: set[bytes] = set()
    data = b""
    for chunk in chunks:
        data = data[-_LONGEST_LIST:] + chunk
        matches = (itertools.islice(re.finditer(pattern, data), _MATCHES_PER_CHUNK) for pattern in patterns)
        strings = [found[0] for found in itertools.chain(*matches) if data.startswith(b"\0", found.end())]
        targets = max((re.findall(_TARGET, string) for string in strings), key=len, default=[])
        if len(targets) > 1:
            return _kernels(targets, is_rocm=patterns is _LISTS["rocm"])
        lone.update(target for string in strings for target in re.findall(_TARGET, string))
    # A build for one GPU has a list of one, which is told only if the code names no other target.
    return _kernels(lone, is_rocm=patterns is _LISTS["rocm"]) if len(lone) == 1 else None


def _kernels(targets: Iterable[bytes], *, is_rocm: bool) -> Kernels | None:
    text = b" ".join(targets).decode()

    def capabilities(kind: str) -> tuple[str, ...]:
        return tuple(f"{major}.{minor}" for major, minor in re.findall(rf"{kind}_(\d+)(\d[af]?)", text))

    if is_rocm:
        return Kernels(tuple(dict.fromkeys(re.findall(r"gfx\w+", text))))
    kernels = Kernels(capabilities("sm"), capabilities("compute"))
    return kernels if any(kernels) else None
