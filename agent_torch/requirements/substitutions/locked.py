"""In a hash-locked file, what the chosen build depends on. The installer takes nothing that is not listed."""

from __future__ import annotations

from typing import Iterator, Mapping

from agent_torch.inputs.line import Line
from agent_torch.model.names import TRITONS, runtime_kind
from agent_torch.model.needs import Pin
from agent_torch.requirements.edit import (
    Edit,
    Substitution,
    add,
    drop,
    keep,
    replace,
    requirement,
    with_hashes,
)


class LockedNeeds(Substitution):
    def match(self, line: Line) -> bool:
        context = self.context
        if not (context.request.hash_locked and line.name):
            return False
        if context.needs:
            return line.name in context.needs.ranges
        # The file was locked for this very build, or it had been refused: it knows better than we do.
        is_runtime = line.name in TRITONS or runtime_kind(line.name) is not None
        return is_runtime and context.choice.torch.source in ("wheel", "pypi")

    def replace(self, line: Line) -> Edit:
        context = self.context
        pin = self._pins.get(line.name or "")
        if pin is None:
            return keep()
        if line is not context.requirements.get(pin.name):
            return drop(f"{context.torch} needs {pin.name} {pin.version}")
        if runtime_kind(pin.name) or pin.name in TRITONS:
            warning = context.torch_wins(line, context.users.of(pin.name))
        else:
            warning = f"{line.requirement} does not go with {context.torch}; using {pin.version}"
        return replace(self._code(pin, line.marker), self._reason, warning or self._doubt)

    def additions(self) -> Iterator[Edit]:
        for name, pin in self._pins.items():
            if name not in self.context.requirements:
                yield add(name, self._code(pin, ""), self._reason, self._doubt)

    @property
    def _pins(self) -> Mapping[str, Pin]:
        return self.context.needs.pins if self.context.needs else {}

    @property
    def _reason(self) -> str:
        return f"{self.context.torch} needs it"

    @property
    def _doubt(self) -> str | None:
        if not (self.context.needs and self.context.needs.inferred):
            return None
        return f"the pins for {self.context.torch} are inferred from other builds; the installer checks them"

    def _code(self, pin: Pin, marker: str) -> str:
        source = f" @ {self.context.authorized(pin.url)}" if pin.url else f"=={pin.version}"
        # Older pips take a project with extras for another, unpinned one.
        return with_hashes(requirement(pin.name, pin.extras, source, marker), pin.hashes)
