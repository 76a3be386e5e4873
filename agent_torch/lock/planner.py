"""Planning one list again and again, as more becomes known of what its packages need."""

from __future__ import annotations

import contextlib
import re
from datetime import date
from typing import Sequence

import attrs
from packaging.version import Version

from agent_torch import pipeline
from agent_torch.choice.builds import running_releases
from agent_torch.choice.search import installed_torch
from agent_torch.environment.site import Packages
from agent_torch.facts.dates import granted_on
from agent_torch.facts.dependencies import build_requires
from agent_torch.facts.releases import releases
from agent_torch.facts.stack import COMPANIONS, FAMILY, NEEDING_TORCH, in_stack
from agent_torch.index.catalog import Catalog
from agent_torch.inputs.line_syntax import parse_line
from agent_torch.inputs.locations import is_elsewhere, on_pytorch_host, path_at
from agent_torch.lock.includes import with_constraints
from agent_torch.model.choice import Candidate, Request, Source
from agent_torch.model.errors import NoBuildError
from agent_torch.model.findings import Code, enumerated
from agent_torch.model.line import Document, Line
from agent_torch.model.requires import Dependency, metadata_in, parse_requires, read_dependencies
from agent_torch.model.settings import DEFAULT_INDEX_URL, Settings
from agent_torch.model.wheel import Wheel, is_same_url
from agent_torch.model.worker import Worker
from agent_torch.net.hosts import host_of
from agent_torch.plan import Plan


@attrs.define(kw_only=True)
class Planner:
    """``keep`` and ``neighbours`` are as for ``pipeline.plan_for``.

    installed: what the environment holds; None for a worker that is not this machine.
    given: those of its packages that are there on purpose, and must go on working.
    oldest_pin: the day of the oldest release that the list pins, once a resolver has told it.
    """

    document: Document
    worker: Worker
    settings: Settings
    installed: Packages | None = None
    given: Packages = attrs.field(factory=dict)
    keep: Packages = attrs.field(factory=dict)
    neighbours: Sequence[str] = ()
    oldest_pin: date = date.max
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
            self._plans[key] = self._reachable(plan, settings)
        return self._plans[key]

    def constrain(self, limit: Line) -> None:
        self.revise(with_constraints(self.document, [limit]))

    def revise(self, document: Document) -> None:
        self.document = document
        self._plans.clear()

    @property
    def is_fully_pinned(self) -> bool:
        """Whether each line names one release or one file, as in a list that a program has recorded."""
        lines = [line for line in self.document.flattened() if line.installs]
        return not self.document.is_closed and all(map(_is_pinned, lines))

    @property
    def granted(self) -> list[Line]:
        """What an environment had without asking on the record's day, or on that of its oldest pin."""
        return list(map(parse_line, granted_on(min(self.settings.day or date.max, self.oldest_pin))))

    def set_day(self, day: date, origin: str) -> None:
        if day != self.settings.day:
            self.settings = self.settings.dated(day, origin)
            self._plans.clear()

    def torches(self, plan: Plan) -> list[Version]:
        """List the versions of torch that a resolver may choose from, newest first."""
        requirement, candidate = plan.request.torch, plan.choice and plan.choice.torch
        chosen = [candidate.version] if candidate and candidate.version else []
        is_nightly = plan.choice is not None and plan.choice.is_nightly
        if requirement.pin or is_nightly or plan.request.hash_locked:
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
        present = (self.installed or {}).get(wheel.name)
        if present and present.url and is_same_url(present.url, wheel.url) and not wheel.is_local:
            return present.requires
        from agent_torch.downloads.store import stored_file

        path = path_at(wheel.url) or stored_file(wheel, self.settings)
        return parse_requires(metadata_in(path)) if path else self.catalog.requires(wheel)

    def likely_requires(self, candidate: Candidate | None) -> list[str]:
        """Tell by the facts what torch needs of the projects that the list names too."""
        plan = next((plan for plan in self._plans.values() if plan.candidates[:1] == (candidate,)), None)
        known = plan and plan.build and build_requires(plan.build, self.worker)
        if not (plan and known) or known.inferred:
            return []
        listed = plan.request.projects
        return [
            text
            for text in known.lines
            if any(dependency.name in listed for dependency in read_dependencies([text]))
        ]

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
        if others := [
            dependency
            for dependency in dependencies
            if dependency.name in NEEDING_TORCH and dependency.name not in FAMILY
        ]:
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
        if plan.choice is None or plan.choice.torch.source is Source.INSTALLED:
            return []
        own = {name: package for name, package in self.given.items() if not package.inherited}
        leaving = [name for name in COMPANIONS if name in own and not plan.choice.candidate(name)]
        users = [package for package in own.values() if not in_stack(package.name)] if leaving else []
        dependencies = [
            dependency
            for package in users
            for dependency in read_dependencies(package.requires, package.name)
        ]
        needed = [
            dependency
            for dependency in dependencies
            if dependency.name in leaving and dependency.applies_to(self.worker)
        ]
        return [Dependency(dependency.name, owner=dependency.owner) for dependency in needed]

    def _reachable(self, plan: Plan, settings: Settings) -> Plan:
        """Take PyPI's own builds on a machine that reaches PyPI, but not PyTorch's hosts."""
        cause = self._outage(plan)
        if cause is None:
            return plan
        try:
            from_pypi = self._plan(plan.request.dependencies, settings, from_pypi=True)
        except NoBuildError as refusal:
            # The installer may have a proxy of its own.
            message = f"{cause}; the installer will try too, as PyPI is no way out: {refusal.message}"
            return plan.with_findings(Code.INDEX_FALLBACK.warning(message))
        return from_pypi.with_findings(Code.INDEX_FALLBACK.warning(f"{cause}; using PyPI's own build"))

    def _outage(self, plan: Plan) -> str | None:
        """Tell why the plan's wheels on PyTorch's own hosts cannot be had. A host is asked once."""
        if self.installed is None or self.settings.offline or self.settings.index_url != (DEFAULT_INDEX_URL,):
            return None
        for candidate in plan.candidates:
            wheel, present = candidate.wheel, self.installed.get(candidate.name)
            if candidate.source is not Source.WHEEL or not (wheel and on_pytorch_host(wheel.url)):
                continue
            from agent_torch.downloads.download import why_unavailable
            from agent_torch.downloads.store import stored_file

            if (present and present.is_from(wheel)) or stored_file(wheel, self.settings):
                continue
            if host_of(wheel.url) not in self._outages:
                self._outages[host_of(wheel.url)] = why_unavailable(wheel, self.settings)
            return self._outages[host_of(wheel.url)]
        return None


def _is_pinned(line: Line) -> bool:
    """A folder or a branch is not: its code may be of any day. A path on another machine is a freeze's."""
    if line.url is None:
        return line.pin is not None
    return bool(line.wheel or is_elsewhere(line) or re.search(r"@[0-9a-f]{40}\b", line.url))
