"""How well a build suits the hardware, short of being ruled out."""

from __future__ import annotations

import attrs


@attrs.frozen(kw_only=True)
class Fit:
    """The default is a build that is known to run.

    assumption: what was taken for granted because the facts are silent.
    doubtful: whether the build would not run if the nearest known facts held for it.
    limited: whether it runs only by CUDA's minor-version compatibility.
    compiles: whether the driver has to compile its kernels from PTX.
    """

    assumption: str | None = None
    doubtful: bool = False
    limited: bool = False
    compiles: bool = False


def assumed(stand_in: str, objection: str | None) -> Fit:
    """The fit of a build that the facts lack, by the nearest one that they have."""
    verdict = f"has {objection}" if objection else "would run"
    assumption = f"its kernels are unknown; assuming those of {stand_in}, which {verdict}"
    return Fit(assumption=assumption, doubtful=objection is not None)
