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
