"""The compute back end that a wheel was built for."""

from __future__ import annotations

import functools
import re

import attrs

# A name may go on after the back end: cu121_full, cpu-cxx11-abi, rocm7.2.1.lw.gitff65f5bc.
_NAME = re.compile(r"(?:(cpu|xpu)|cu(\d{1,2})(\d)|rocm(\d{1,2}(?:\.\d{1,2}){1,2}))(?![a-z\d])")


@attrs.frozen(order=True)
class Backend:
    """``kind`` is cpu, cuda, rocm or xpu. ``toolkit`` orders numerically, which PEP 440 suffixes do not."""

    kind: str
    toolkit: tuple[int, ...] = ()

    def __str__(self) -> str:
        if self.kind == "cuda":
            return "cu" + "".join(map(str, self.toolkit))
        return self.kind + ".".join(map(str, self.toolkit))


CPU = Backend("cpu")


@functools.lru_cache(maxsize=256)
def backend_named(text: str) -> Backend | None:
    """The back end that a folder name or a version suffix starts with, if any."""
    match = _NAME.match(text.lower())
    if not match:
        return None
    plain, cuda_major, cuda_minor, rocm = match.groups()
    if plain:
        return Backend(plain)
    if rocm:
        return Backend("rocm", numbers(rocm))
    return Backend("cuda", (int(cuda_major), int(cuda_minor)))


def numbers(dotted: str) -> tuple[int, ...]:
    """A driver, toolkit or glibc version in comparable form."""
    return tuple(int(part) for part in dotted.split("."))


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
