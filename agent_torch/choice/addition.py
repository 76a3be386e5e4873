"""What one part of a request adds to a choice."""

from __future__ import annotations

import attrs
from packaging.version import Version

from agent_torch.model.plan import Cap, Pick
from agent_torch.model.request import Want
from agent_torch.model.wheel import Wheel


@attrs.frozen
class Addition:
    """``stranded``: it could not follow the build as it was asked for, so another build may be better."""

    picks: tuple[Pick, ...] = ()
    warnings: tuple[str, ...] = ()
    caps: tuple[Cap, ...] = ()
    stranded: bool = False

    def warned(self, *warnings: str) -> Addition:
        return attrs.evolve(self, warnings=(*self.warnings, *warnings))


def left_alone(want: Want) -> Addition:
    return Addition((Pick(name=want.name, version=want.pin, source="own", wheel=want.wheel),))


def pinned(name: str, version: Version) -> Addition:
    return Addition((Pick(name=name, version=version, source="pypi"),))


def wheel_pick(wheel: Wheel, *, added: bool = False) -> Pick:
    return Pick(name=wheel.name, version=wheel.version, source="wheel", wheel=wheel, added=added)
