"""Bringing into the store all that a swap lacks of the stack: the chosen wheels, and their libraries."""

from __future__ import annotations

from pathlib import Path
from typing import Iterable, Sequence

import attrs

from agent_torch.downloads.store import Store, Stored, is_stored
from agent_torch.environment.interpreter import Interpreter
from agent_torch.environment.links import Link
from agent_torch.environment.uv import UvError
from agent_torch.install.indexes import Indexes
from agent_torch.install.planner import Planner
from agent_torch.install.swap import Swap
from agent_torch.model.choice import Source
from agent_torch.model.credentials import without_secrets
from agent_torch.model.findings import Code, Report, abridged
from agent_torch.model.line import Line
from agent_torch.model.requires import Need
from agent_torch.model.settings import Settings
from agent_torch.model.wheel import Installed, Wheel
from agent_torch.plan import Plan

# Real chains of libraries are three deep.
_MAX_ROUNDS = 8


@attrs.define(kw_only=True)
class Fetch:
    """One swap's use of the store. ``interpreter`` is None where wheels are only to be downloaded."""

    plan: Plan
    planner: Planner
    indexes: Indexes
    interpreter: Interpreter | None
    scratch: Path
    report: Report
    _store: Store = attrs.field(init=False)
    _stored: dict[str, Stored] = attrs.field(factory=dict, init=False)
    _origins: dict[str, str] = attrs.field(factory=dict, init=False)
    _asked: set[Need] = attrs.field(factory=set, init=False)

    def run(self, swap: Swap, rest: Sequence[Line]) -> None:
        """Fetch, and tell the swap what it may link and which files it has."""
        chosen = [pick.wheel for pick in swap.missing if pick.wheel and pick.source is Source.WHEEL]
        # An sdist is a few kilobytes, and the installer's to build.
        chosen = [wheel for wheel in chosen if not wheel.is_sdist]
        self._origins = {wheel.name: without_secrets(wheel.url) for wheel in chosen}
        settings = self._settings
        self._store = Store(settings, self.report, self._where_to_link())

        # Torch's libraries need not wait for torch, if its needs are known without it.
        wheels = chosen
        if not all(is_stored(wheel, settings) for wheel in chosen) or not chosen:
            wheels = [*chosen, *self._find(swap.lacking(self._expected(swap)), rest)]
        for _ in range(_MAX_ROUNDS):
            if not wheels:
                break
            self._stored.update((wheel.name, each) for wheel, each in self._store.fetch(wheels).items())
            wheels = self._find(swap.lacking(self._linkable(swap)), rest)
        files = {wheel: self._stored[wheel.name].path for wheel in chosen if wheel.name in self._stored}
        swap.use(files, self._linkable(swap))

    def link(self, names: Iterable[str]) -> None:
        """Raises CannotLink."""
        links: list[Link] = [
            self._store.link_to(self._stored[name], self._origins.get(name)) for name in names
        ]
        self._store.link(links)

    @property
    def _settings(self) -> Settings:
        """A server's credentials are found in the addresses that the settings name."""
        settings = self.planner.settings
        return attrs.evolve(settings, extra_index_url=(*settings.extra_index_url, *self.indexes.urls))

    def _where_to_link(self) -> Interpreter | None:
        if self.interpreter and self.indexes.unusual:
            obstacle = f"the installer is set to use {self.indexes.unusual}"
        elif self.interpreter and not self.interpreter.is_virtual:
            obstacle = "this is no virtual environment"
        else:
            return self.interpreter
        self.report(Code.CACHE_UNUSABLE.note(f"nothing is linked from the store, as {obstacle}"))
        self.interpreter = None
        return None

    def _expected(self, swap: Swap) -> dict[str, Installed]:
        torch = self.plan.choice and self.plan.choice.torch
        if not (self.interpreter and torch and torch.version and torch in swap.missing):
            return {}
        requires = self.planner.torch_requires(self.plan)
        if requires is None or requires.inferred:
            return {}
        return {"torch": Installed(name="torch", version=torch.version, requires=tuple(requires.lines))}

    def _linkable(self, swap: Swap) -> dict[str, Installed]:
        """What is unpacked, and has a hash that the list allows."""
        stored = [(each.package, each.sha256) for each in self._stored.values() if each.package]
        return {package.name: package for package, sha256 in stored if swap.allows(package.name, sha256)}

    def _find(self, needs: Sequence[Need], rest: Sequence[Line]) -> list[Wheel]:
        """Ask the installer's indexes, once for each need."""
        needs = [need for need in needs if need not in self._asked]
        if not (needs and self.interpreter) or self.planner.settings.offline:
            return []
        self._asked.update(needs)
        try:
            wheels = self.indexes.find(needs, rest, self.plan.worker, self._settings, self.scratch)
            cause = "no wheel was found on the pages of its indexes"
        except UvError as error:
            wheels, cause = [], error.message
        if names := sorted({need.name for need in needs} - {wheel.name for wheel in wheels}):
            self.report(
                Code.CACHE_UNUSABLE.note(f"the installer will fetch {abridged(names)} itself: {cause}")
            )
        return wheels
