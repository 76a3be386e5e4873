"""Planning one list again and again, as more becomes known of what its packages need."""

from __future__ import annotations

import contextlib
from datetime import date
from pathlib import Path
from typing import NamedTuple, Sequence

import attrs
from packaging.version import Version

from agent_torch.environment.site import Packages
from agent_torch.facts.releases import releases
from agent_torch.facts.stack import COMPANIONS, FAMILY, NEEDING_TORCH, in_stack
from agent_torch.index.catalog import Catalog
from agent_torch.model.choice import Candidate, Request
from agent_torch.model.entry import Step
from agent_torch.model.errors import NoBuildError
from agent_torch.model.findings import Code, enumerated
from agent_torch.model.line import Document, Line
from agent_torch.model.requires import Dependency, metadata_in, parse_requires, read_dependencies
from agent_torch.model.settings import DEFAULT_INDEX_URL, Settings
from agent_torch.model.wheel import Installed, Wheel, is_same_url
from agent_torch.model.worker import Worker
from agent_torch.net.hosts import host_of
from agent_torch.plan import Plan, pipeline
from agent_torch.plan.choice.builds import running_releases
from agent_torch.plan.choice.search import installed_torch
from agent_torch.record.locations import on_pytorch_host, path_at, relocated


@attrs.define(kw_only=True)
class Planner:
    """Chooses the stack for one list on one worker, and keeps each plan. It downloads no wheel.

    keep, neighbours: as for ``pipeline.plan_for``.
    installed: what the environment holds; None for a worker that is not this machine.
    given: those of its packages that are there on purpose, and must go on working.
    """

    document: Document
    worker: Worker
    settings: Settings
    installed: Packages | None = None
    given: Packages = attrs.field(factory=dict)
    keep: Packages = attrs.field(factory=dict)
    neighbours: Sequence[str] = ()
    catalog: Catalog = attrs.Factory(lambda self: Catalog(self.settings), takes_self=True)
    _outages: dict[str, str | None] = attrs.field(factory=dict, init=False)
    _requires: dict[Wheel, Sequence[str] | None] = attrs.field(factory=dict, init=False)
    _plans: dict[object, Plan] = attrs.field(factory=dict, init=False)

    def plan(self, dependencies: Sequence[Dependency] = (), *, with_runtime: bool = True) -> Plan:
        """Plan the list with what its packages need. Raises NoBuildError.

        with_runtime: whether it may get an XLA runtime that nothing asks for.
        """
        key = (tuple(dependencies), with_runtime)
        if key not in self._plans:
            settings = self.settings if with_runtime else attrs.evolve(self.settings, xla="off")
            plan = self._best(dependencies, settings)
            if stranded := self._stranded(plan):
                plan = self._best([*dependencies, *stranded], settings)
            self._plans[key] = self._around_outage(plan, settings)
        return self._plans[key]

    def probe_host(self, plan: Plan) -> bool:
        """Ask PyTorch's host, once, whether it serves the plan's wheels. True if that changes the plans."""
        wheel = self._wheel_to_download(plan)
        if wheel is None or host_of(wheel.url) in self._outages:
            return False
        from agent_torch.downloads.download import why_unavailable

        outage = self._outages[host_of(wheel.url)] = why_unavailable(wheel, self.settings)
        if outage:
            self._plans.clear()
        return outage is not None

    def revise(self, document: Document) -> None:
        self.document = document
        self._plans.clear()

    def set_day(self, day: date, origin: str) -> None:
        if day != self.settings.day:
            self.settings = self.settings.dated(day, origin)
            self._plans.clear()

    def torch_versions(self, plan: Plan) -> list[Version]:
        """List the versions of torch that a resolver may choose from, newest first."""
        requirement, choice = plan.request.torch, plan.choice
        chosen = [choice.torch.version] if choice and choice.torch.version else []
        if is_torch_fixed(plan) or (choice and choice.is_nightly):
            return chosen or list(filter(None, [requirement.version]))
        query = pipeline.query_for(
            Request(requirements={"torch": requirement}), self.worker, self.settings, self.catalog
        )
        running = [build.wheel.version if build.wheel else build.version for build in running_releases(query)]
        if installed_torch(attrs.evolve(query, keep=self.keep), []):
            running += [self.keep["torch"].version, *self.keep["torch"].stands_for[1:]]
        # If none runs, any will do: a list that needs torch is then refused with the reason.
        return sorted({*chosen, *running} or releases(), reverse=True)

    def requires(self, wheel: Wheel) -> Sequence[str] | None:
        """Find a wheel's Requires-Dist lines, if they can be had without downloading it."""
        if wheel not in self._requires:
            self._requires[wheel] = self._read_requires(wheel)
        return self._requires[wheel]

    def _read_requires(self, wheel: Wheel) -> Sequence[str] | None:
        # A file on this machine may have changed since it was installed.
        present = None if wheel.is_local else self._installed(wheel.name)
        if present and is_same_url(present.url, wheel.url):
            return present.requires
        path = path_at(wheel.url) or self._stored_file(wheel)
        return parse_requires(metadata_in(path)) if path else self.catalog.requires(wheel)

    def _plan(
        self, dependencies: Sequence[Dependency], settings: Settings, *, from_pypi: bool = False
    ) -> Plan:
        return pipeline.plan_for(
            self.document,
            self.worker,
            settings,
            self.catalog,
            dependencies=dependencies,
            keep=self.keep,
            neighbours=self.neighbours,
            given=None if self.installed is None else self.given,
            from_pypi=from_pypi,
        )

    def _best(self, dependencies: Sequence[Dependency], settings: Settings) -> Plan:
        """Take the index's build, or PyPI's own, or else leave what torch can do without to the resolver."""
        try:
            return self._plan(dependencies, settings)
        except NoBuildError as error:
            if not any(dependency.name in NEEDING_TORCH for dependency in dependencies):
                raise
            refusal = error
        with contextlib.suppress(NoBuildError):
            message = "no build on the index meets what the packages need; using PyPI's own build"
            return self._plan(dependencies, settings, from_pypi=True).with_findings(
                Code.INDEX_FALLBACK.warning(message)
            )
        optional = set(NEEDING_TORCH).difference(FAMILY)
        if others := [dependency for dependency in dependencies if dependency.name in optional]:
            dependencies = [
                Dependency("torch", owner=dependency.owner) if dependency in others else dependency
                for dependency in dependencies
            ]
            message = f"{enumerated(others)}, of which no build is known to work here; the resolver chooses"
            with contextlib.suppress(NoBuildError):
                return self._plan(dependencies, settings).with_findings(Code.FOREIGN_BUILD.warning(message))
        raise refusal

    def _stranded(self, plan: Plan) -> list[Dependency]:
        """Find the companions that other installed packages need, and that would go with the old torch."""
        if plan.choice is None or "torch" in plan.kept:
            return []
        own = {name: package for name, package in self.given.items() if not package.inherited}
        leaving = set(own).intersection(COMPANIONS) - plan.chosen_names
        if not leaving:
            return []
        return [
            Dependency(dependency.name, owner=dependency.owner)
            for package in own.values()
            if not in_stack(package.name)
            for dependency in read_dependencies(package.requires, package.name)
            if dependency.name in leaving and dependency.applies_to(self.worker)
        ]

    def _around_outage(self, plan: Plan, settings: Settings) -> Plan:
        """Take PyPI's own builds where ``probe_host`` has found PyTorch's host out of reach."""
        wheel = self._wheel_to_download(plan) if any(self._outages.values()) else None
        cause = self._outages.get(host_of(wheel.url)) if wheel else None
        if cause is None:
            return plan
        try:
            from_pypi = self._plan(plan.request.dependencies, settings, from_pypi=True)
        except NoBuildError as refusal:
            # The installer may have a proxy of its own.
            message = f"{cause}; the installer will try too, as PyPI is no way out: {refusal.message}"
            return plan.with_findings(Code.INDEX_FALLBACK.warning(message))
        return from_pypi.with_findings(Code.INDEX_FALLBACK.warning(f"{cause}; using PyPI's own build"))

    def _wheel_to_download(self, plan: Plan) -> Wheel | None:
        """Find the first of the plan's wheels that an install would have to get from PyTorch's own hosts."""
        if self.installed is None or self.settings.offline:
            return None
        if self.settings.index_url != (DEFAULT_INDEX_URL,):
            return None
        wheels = filter(None, (candidate.download for candidate in plan.candidates))
        return next((wheel for wheel in wheels if on_pytorch_host(wheel.url) and self._lacks(wheel)), None)

    def _lacks(self, wheel: Wheel) -> bool:
        present = self._installed(wheel.name)
        if present and present.is_from(wheel):
            return False
        return self._stored_file(wheel) is None

    def _installed(self, name: str) -> Installed | None:
        return self.installed.get(name) if self.installed else None

    def _stored_file(self, wheel: Wheel) -> Path | None:
        from agent_torch.downloads.store import stored_file

        return stored_file(wheel, self.settings)


class Leeway(NamedTuple):
    """What a lock may do with its list.

    steers_stack: whether what the packages need may choose torch's release, or add to the stack.
    adds_packages: whether it may add what nothing asks for, for the task's own good.
    """

    steers_stack: bool
    adds_packages: bool
    tolerates_conflicts: bool = False
    demands_hashes: bool = False

    @classmethod
    def of(cls, plan: Plan) -> Leeway:
        is_open = not plan.document.is_closed
        if plan.request.hash_locked:
            # A list with hashes names all that it installs, and may have been locked with overrides.
            return cls(
                steers_stack=False, adds_packages=False, tolerates_conflicts=True, demands_hashes=is_open
            )
        return cls(steers_stack=True, adds_packages=is_open)


def lines_to_install(plan: Plan) -> dict[Line, Candidate | None]:
    """List what the plan installs, the stack first. A line has the place of its original."""
    entries = [entry for entry in plan.entries if entry.applies and entry.stage is not Step.SPARE]
    lines: dict[Line, Candidate | None] = {}
    for entry in sorted(entries, key=lambda entry: entry.candidate is None):
        if entry.line and entry.line.installs:
            location = (entry.original or entry.line).location
            lines.setdefault(attrs.evolve(relocated(entry.line), location=location), entry.candidate)
    return lines


def is_torch_fixed(plan: Plan) -> bool:
    """Whether the list decides torch's release, by a pin or by its hashes."""
    return plan.request.torch.pin is not None or not Leeway.of(plan).steers_stack
