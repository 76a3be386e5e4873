"""What decides whether a recorded pin of a vendor's runtime library may stay beside another build."""

from __future__ import annotations

import re

from packaging.version import Version

from agent_torch.facts import read_facts
from agent_torch.model.versions import numbers


def has_trait(library: str, trait: str) -> bool:
    """Whether a library is among those of a key of ``traits`` in ``library_traits.json``."""
    return re.fullmatch(read_facts("library_traits")["traits"][trait], library) is not None


def is_absent_on(library: str, system: str) -> bool:
    """Whether PyPI has no wheel of a library for an operating system."""
    return any(re.fullmatch(names, library) for names in read_facts("library_traits")["absent_on"][system])


def first_series_with(library: str) -> tuple[int, ...]:
    """Tell since when torch depends on a CUDA library that has a life outside it. Empty for any other."""
    first = read_facts("library_traits")["first_series"].get(library)
    return numbers(first) if first else ()


def cuda_major_of(library: str, version: Version | None) -> int:
    """Tell a library's CUDA major by its name, or else by its version."""
    if suffix := re.search(r"-cu(\d{1,3})$", library):
        return int(suffix[1])
    if version and has_trait(library, "numbered_by_cuda_major"):
        return version.major
    return int(read_facts("library_traits")["cuda_major_without_suffix"])
