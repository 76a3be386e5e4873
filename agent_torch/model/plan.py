"""The result of a rewrite. The text, the JSON and the agent's log are views of it."""

from __future__ import annotations

from typing import Any, Mapping

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.model.backend import Backend
from agent_torch.model.credentials import hide_credentials
from agent_torch.model.wheel import Wheel
from agent_torch.model.worker import Worker

PLAN_FORMAT = 1


@attrs.frozen(kw_only=True)
class Pick:
    """One package of the joint choice.

    source: ``wheel`` (a URL), ``pypi`` (an exact pin), ``page`` (the installer finds it on ``page``),
        ``own`` (the user's line stays) or ``installed``.
    version: None where an own line does not tell it, or only torch's metadata would.
    added: whether the requirements did not list it, so that it is there for this worker alone.
    broken_extras: extras that would not resolve, or would bring what this worker must not have.
    """

    name: str
    version: Version | None
    source: str
    wheel: Wheel | None = None
    page: str | None = None
    added: bool = False
    broken_extras: frozenset[str] = frozenset()

    def __str__(self) -> str:
        return f"{self.name} {self.version}" if self.version else self.name


@attrs.frozen
class Rejection:
    """A build that lost. ``cause`` is one word for programs, ``reason`` a clause for people."""

    build: str
    cause: str
    reason: str


@attrs.frozen
class Cap:
    """A range of another project that the choice needs and does not declare."""

    name: str
    range: SpecifierSet
    reason: str


@attrs.frozen(kw_only=True)
class Choice:
    """One torch, one back end, and all that goes with them.

    picks: torch first.
    backend: None where the user's own torch does not tell it.
    xla_device: tpu, cuda or cpu, if an XLA runtime is among the picks.
    recorded: the back end that the requirements were recorded with; PyPI's own if they do not tell.
    as_pinned: whether torch was pinned, and that very version was chosen.
    triton: the range of PyPI's triton that this torch depends on, if it does and the facts know it.
    """

    picks: tuple[Pick, ...]
    backend: Backend | None
    xla_device: str | None = None
    recorded: Backend | None = None
    as_pinned: bool = False
    triton: SpecifierSet | None = None
    caps: tuple[Cap, ...] = ()
    rejected: tuple[Rejection, ...] = ()
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def torch(self) -> Pick:
        return self.picks[0]

    def pick(self, name: str) -> Pick | None:
        return next((pick for pick in self.picks if pick.name == name), None)


@attrs.frozen(kw_only=True)
class Change:
    """What happened to one line, and why.

    action: replaced, dropped or added.
    name: the project that the line is about; None for an option.
    location: ``file:line`` of the old line; None for an added one, as is ``before``.
    """

    action: str
    name: str | None
    location: str | None
    before: str | None
    after: str | None
    reason: str


@attrs.frozen(kw_only=True)
class Plan:
    """The rewritten requirements, and the reasons behind them.

    choice: None where the requirements name nothing of the torch family.
    warnings: where the result differs from the record, or is uncertain.
    notes: things worth knowing that ``strict`` lets pass.
    hash_locked: whether the installer will demand a hash for every package.
    """

    worker: Worker
    text: str = attrs.field(repr=False)
    choice: Choice | None = None
    changes: tuple[Change, ...] = ()
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    hash_locked: bool = False

    def to_json(self) -> Mapping[str, Any]:
        choice = self.choice
        return {
            "format": PLAN_FORMAT,
            "worker": self.worker.to_json(),
            "backend": str(choice.backend) if choice and choice.backend else None,
            "xla_device": choice.xla_device if choice else None,
            "packages": [_pick_json(pick) for pick in choice.picks] if choice else [],
            "changes": [attrs.asdict(change) for change in self.changes],
            "rejected": [attrs.asdict(rejection) for rejection in choice.rejected] if choice else [],
            "warnings": list(self.warnings),
            "notes": list(self.notes),
            "requirements": hide_credentials(self.text),
        }


def _pick_json(pick: Pick) -> Mapping[str, Any]:
    return {
        "name": pick.name,
        "version": str(pick.version) if pick.version else None,
        "source": pick.source,
        "url": pick.wheel.url if pick.wheel else None,
        "sha256": pick.wheel.sha256 if pick.wheel else None,
        "added": pick.added,
    }
