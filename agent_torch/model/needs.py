"""What the chosen torch build depends on."""

from __future__ import annotations

from typing import Mapping

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version


@attrs.frozen(kw_only=True)
class Pin:
    """A line for a hash-locked file. Without a ``url``, the installer finds the file on its own index."""

    name: str
    version: Version
    hashes: tuple[str, ...]
    extras: tuple[str, ...] = ()
    url: str | None = None


@attrs.frozen(kw_only=True)
class Needs:
    """The packages that come with one build, on one worker.

    ranges: by project, whether torch needs it directly or not.
    pins: for a hash-locked file, those that its lines do not satisfy.
    inferred: whether the facts were put together from neighbouring builds.
    """

    ranges: Mapping[str, SpecifierSet]
    pins: Mapping[str, Pin] = attrs.field(factory=dict)
    inferred: bool = False
