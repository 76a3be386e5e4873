"""A worker that runs tasks in images. Only its accelerator, driver and architecture are known beforehand."""

from __future__ import annotations

import re

import attrs

from agent_torch.model.choice import Cause
from agent_torch.model.errors import AgentTorchError, DriverError, NoBuildError
from agent_torch.model.python_choice import release_of_python
from agent_torch.model.worker import Worker

# No build of torch needs a newer one.
_RECENT_GLIBC = "2.39"
# Every torch since 1.4 has a build for one of these.
_LIKELY_PYTHONS = ("3.10", "3.13", "3.8")
# A build that lost for one of these would have suited the host.
_BEYOND_THE_HOST = {Cause.MISSING, Cause.COMPANION, Cause.XLA}
# A pre-release, a vendor's suffix or a path, as the freeze of NVIDIA's or AMD's image has.
_VENDORS_TORCH = re.compile(
    r"^\s*torch\s*(@\s*file:|==\s*[\d.]+(a|b|rc|dev|\+(?!(cpu|xpu|cu\d+|rocm[\d.]+)(\s|$))))",
    re.MULTILINE | re.IGNORECASE,
)


def images_on(host: Worker) -> list[Worker]:
    """The workers that an image could make of a host, the one with its Python first."""
    others = [python for python in _LIKELY_PYTHONS if python != release_of_python(host.python)]
    image = attrs.evolve(host, os="linux", macos=None, glibc=_RECENT_GLIBC, free_threaded=False)
    return [attrs.evolve(image, python=python) for python in (host.python, *others)]


def is_about_the_host(refusal: AgentTorchError) -> bool:
    """Whether a refusal has a cause that no image takes away."""
    if not isinstance(refusal, NoBuildError):
        return isinstance(refusal, DriverError)
    causes = {rejection.cause for rejection in refusal.rejected}
    if not causes or causes & _BEYOND_THE_HOST:
        return False
    return bool(causes & {Cause.KERNELS, Cause.DRIVER}) or causes <= {Cause.ACCELERATOR, Cause.PLATFORM}


def holds_for_any_python(refusal: AgentTorchError) -> bool:
    """Whether the host rules out the one release that the list allows."""
    rejected = refusal.rejected if isinstance(refusal, NoBuildError) else ()
    return is_about_the_host(refusal) and len({rejection.version for rejection in rejected}) <= 1


def names_a_vendors_torch(requirements: str) -> bool:
    """Whether a list has a torch that only an image can have, and whose kernels no table tells."""
    return bool(_VENDORS_TORCH.search(requirements))
