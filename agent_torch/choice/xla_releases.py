"""What is known of each torch_xla release."""

from __future__ import annotations

import functools
from typing import Mapping, Sequence

import attrs
from packaging.version import Version

from agent_torch.choice.facts import base, facts


@attrs.frozen(kw_only=True)
class XlaRelease:
    """A row of ``xla.json``.

    pypi, cuda: the Pythons that PyPI and the bucket's CUDA folders have wheels for.
    glibc: what its symbols need, which is more than its tag says.
    libtpu: its exact pin. ``libtpu_by_python`` has stand-ins where that has no wheel.
    extra_resolves: whether PyPI alone satisfies its ``tpu`` extra.
    undeclared: projects that it imports without depending on them.
    """

    pypi: Sequence[str]
    cuda: Sequence[str]
    cxx11_abi: bool
    libtpu: str
    libtpu_by_python: Mapping[str, str] = attrs.field(factory=dict)
    glibc: str | None = None
    libtpu_glibc: str | None = None
    extra_resolves: bool = False
    undeclared: Sequence[str] = ()
    cuda_limit: str | None = None


@functools.lru_cache(maxsize=None)
def xla_releases() -> Mapping[Version, XlaRelease]:
    return {Version(name): XlaRelease(**row) for name, row in facts("xla")["releases"].items()}


def xla_release(version: Version) -> XlaRelease:
    """A nightly goes by its release, or else by the last one."""
    known = xla_releases()
    return known.get(base(version)) or known[max(known)]


def first_to_know(chip: str) -> str | None:
    """The first series that recognises a TPU generation."""
    first: str | None = facts("xla")["first_release"].get(chip)
    return first
