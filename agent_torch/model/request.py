"""What a requirements file asks of the torch family."""

from __future__ import annotations

from typing import Mapping

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.model.backend import Backend
from agent_torch.model.wheel import Wheel


@attrs.frozen(kw_only=True)
class Want:
    """All that the lines say of one project.

    asked: those lines and their places, for messages.
    pin: the exact version, with its suffix. Without one, ``range`` applies.
    backend: what the suffix or the URL says it was built for.
    own: whether the line names a source of the user's; ``wheel`` is that source if it is a wheel.
    listed: false where only a constraint names the project, or nothing does.
    inexact: whether ``pin`` is our reading of a version that no index has.
    """

    name: str
    asked: str = ""
    pin: Version | None = None
    range: SpecifierSet = attrs.field(factory=SpecifierSet)
    backend: Backend | None = None
    own: bool = False
    wheel: Wheel | None = None
    listed: bool = True
    inexact: bool = False

    @property
    def version(self) -> Version | None:
        """The pin without its suffix."""
        return Version(self.pin.public) if self.pin and self.pin.local else self.pin

    def allows(self, version: Version) -> bool:
        """Whether a version without a suffix satisfies the lines, be it a pre-release or not."""
        return version == self.version if self.pin else self.range.contains(version, prereleases=True)

    def relaxed(self) -> Want:
        return attrs.evolve(self, pin=None, range=SpecifierSet(), own=False, wheel=None)


@attrs.frozen(kw_only=True)
class Request:
    """The wants of one file, for one worker.

    wants: by name. torch is always there.
    projects: every project that the file installs.
    recorded: the back end that the file was recorded with, if it tells.
    nightly: whether the file asks for pre-releases from the nightly channel.
    hash_locked: whether the installer will demand a hash for every package.
    """

    wants: Mapping[str, Want]
    projects: frozenset[str] = frozenset()
    recorded: Backend | None = None
    nightly: bool = False
    hash_locked: bool = False

    @property
    def torch(self) -> Want:
        return self.wants["torch"]

    def listed(self, name: str) -> Want | None:
        want = self.wants.get(name)
        return want if want and want.listed else None

    def replacing(self, *wants: Want) -> Request:
        return attrs.evolve(self, wants={**self.wants, **{want.name: want for want in wants}})
