"""How the packages that are known by name build from source."""

from __future__ import annotations

import functools
import re
from typing import Mapping, NamedTuple, Sequence

from agent_torch.facts import read_facts

# For each kind of back end, the variable that names the GPUs for which torch compiles an extension.
TARGET_VARIABLES = {"cuda": "TORCH_CUDA_ARCH_LIST", "rocm": "PYTORCH_ROCM_ARCH"}

# The host and the first two folders, in any spelling: https://HOST/A/B.git@v1, git@HOST:A/B, an archive.
_REPOSITORY = re.compile(r"[/@]([\w-]+\.[\w.-]+)[/:]([\w.-]+)/([\w.-]+?)(?:\.git)?(?:[/@#?]|$)")


class Recipe(NamedTuple):
    """What a build needs beyond what its source declares. The default is for a package that is not known.

    repositories: as ``HOST/OWNER/NAME``, in lower case.
    tools: requirements for the build.
    gb_per_job: the memory that one compiler may take.
    needs_gpu: whether it builds only against a CUDA or ROCm torch.
    gpu_code_is_optional: whether it works on a GPU even if it was built without that GPU's compiler.
    same_minor: whether nvcc must have the minor version of torch's CUDA too.
    prefixes: how the names of its own variables start. Their values tell one build from another.
    fetches_itself: the releases that our table may lack, and whose setup.py looks for its authors' wheel
        before it compiles, unless the variables for ``any`` back end forbid that.
    variables: for ``any`` back end, and then for ``cuda`` or ``rocm``. A value may hold ``{jobs}``,
        ``{toolkit}``, ``{targets}`` (``8.6;9.0``), ``{comma_targets}`` or ``{families}`` (``80;90``).
    """

    repositories: Sequence[str] = ()
    tools: Sequence[str] = ()
    gb_per_job: float = 3
    needs_gpu: bool = False
    gpu_code_is_optional: bool = False
    same_minor: bool = False
    prefixes: Sequence[str] = ()
    fetches_itself: str | None = None
    variables: Mapping[str, Mapping[str, str]] = {}


@functools.lru_cache(maxsize=None)
def recipes() -> Mapping[str, Recipe]:
    """By normalised name."""
    return {name: Recipe(**row) for name, row in read_facts("source_builds")["packages"].items()}


def project_in_repository(url: str) -> str | None:
    """The known package of which this is a checkout or an archive. A subdirectory holds another one."""
    found = _REPOSITORY.search(url.lower())
    if not found or "subdirectory=" in url:
        return None
    address = "/".join(found.groups())
    return next((name for name, recipe in recipes().items() if address in recipe.repositories), None)
