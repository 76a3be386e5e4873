"""Planning for an environment: with what it holds, what its packages need, and what this machine reaches."""

from __future__ import annotations

import contextlib
from typing import Sequence

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch import pipeline
from agent_torch.choice.builds import running_releases
from agent_torch.choice.search import installed_torch
from agent_torch.environment.site import Packages
from agent_torch.facts.dependencies import Requires, build_requires
from agent_torch.facts.releases import releases
from agent_torch.facts.stack import FAMILY, NEEDING_TORCH, library_kind
from agent_torch.index.catalog import Catalog
from agent_torch.inputs.locations import on_pytorch_host
from agent_torch.install.reconcile import is_pick
from agent_torch.install.settle import listed_needs
from agent_torch.model.choice import Build, Request, Source
from agent_torch.model.errors import NoBuildError
from agent_torch.model.findings import Code, enumerated
from agent_torch.model.line import Document
from agent_torch.model.requires import Need, read_needs
from agent_torch.model.settings import DEFAULT_INDEX_URL, Settings
from agent_torch.model.versions import NEWEST, overlap
from agent_torch.model.worker import Worker
from agent_torch.net.hosts import host_of
from agent_torch.pipeline import query_for
from agent_torch.plan import Plan

# Most lists need no torch at all, so the index gets little time to tell which releases there are.
_PATIENCE_SECONDS = 1.5


@attrs.define(kw_only=True)
class Planner:
    """``neighbours`` is as for ``pipeline.plan_for``."""

    document: Document
    worker: Worker
    settings: Settings
    installed: Packages
    neighbours: Sequence[str] = ()
    catalog: Catalog = attrs.Factory(lambda self: Catalog(self.settings), takes_self=True)
    _outages: dict[str, str | None] = attrs.field(factory=dict, init=False)

    def plan(self, keep: Packages) -> Plan:
        """Plan the list by its lines alone."""
        return self._reachable(self._plan((), keep), (), keep)

    def with_needs(self, needs: Sequence[Need]) -> Plan:
        """Plan the list for a fresh environment on another machine, with what its packages need."""
        return self._plan(needs, {})

    def settled(self, needs: Sequence[Need], keep: Packages, *, legacy: bool) -> Plan:
        """Plan the list with what its packages need."""
        try:
            plan = self._plan(needs, keep)
        except NoBuildError as refusal:
            plan, needs = self._second_best(needs, keep, refusal)
        # The legacy resolver takes the newest torch, whatever its own dependencies say.
        if not legacy:
            plan, needs = self._without_conflict(plan, needs, keep)
        plan = self._reachable(plan, needs, keep)
        conflicts = [
            Code.CONFLICT.note(f"{ours}, but {theirs}") for ours, theirs in self.conflicts(plan, needs)
        ]
        return plan.with_findings(*conflicts)

    def torches(self, plan: Plan, *, legacy: bool) -> list[Version]:
        """The versions of torch that an installer may choose from, newest first."""
        want, pick = plan.request.torch, plan.choice and plan.choice.torch
        chosen = [pick.version] if pick and pick.version else []
        if pick and pick.kept:
            chosen += pick.kept.stands_for[1:]
        is_nightly = plan.choice is not None and plan.choice.is_nightly
        if legacy or want.pin or is_nightly or plan.request.hash_locked:
            return chosen or list(filter(None, [want.version]))
        catalog = self.catalog
        if not (pick and pick.wheel):
            catalog = Catalog(
                attrs.evolve(self.settings, timeout=min(self.settings.timeout, _PATIENCE_SECONDS))
            )
        query = query_for(Request(wants={"torch": want}), self.worker, self.settings, catalog)
        running = [build.wheel.version if build.wheel else build.version for build in running_releases(query)]
        if installed_torch(attrs.evolve(query, keep=self.installed), []):
            running += [self.installed["torch"].version, *self.installed["torch"].stands_for[1:]]
        # If none runs, any will do: a list that needs torch is then refused with the reason.
        return sorted({*chosen, *running} or releases(), reverse=True)

    def torch_needs(self, plan: Plan) -> list[Need]:
        """What the chosen torch depends on. Without its metadata, only what the list names too."""
        build = plan.build
        if build is None or build.source is Source.OWN:
            return []
        metadata = self._torch_metadata(plan, build)
        known = self.torch_requires(plan)
        needs = read_needs(known.lines if known else (), f"torch {build.version}")
        needs = [need for need in needs if need.applies_to(self.worker) and not need.url]
        return [need for need in needs if metadata is not None or need.name in plan.request.projects]

    def torch_requires(self, plan: Plan) -> Requires | None:
        """The chosen torch's Requires-Dist lines, by its metadata or else by the facts."""
        if plan.build is None:
            return None
        metadata = self._torch_metadata(plan, plan.build)
        return build_requires(plan.build, self.worker) if metadata is None else Requires(metadata)

    def _torch_metadata(self, plan: Plan, build: Build) -> Sequence[str] | None:
        if kept := plan.picks[0].kept:
            # An image's dependencies are the image's business.
            return () if kept.inherited or build.foreign else kept.requires
        return self.catalog.requires(build.wheel) if build.wheel else None

    def conflicts(self, plan: Plan, needs: Sequence[Need]) -> list[tuple[Need, Need]]:
        """Each need of torch's that the list, or an upper limit of one of its packages, rules out."""
        limits = [need for need in needs if need.owner and not need.admits(NEWEST)]
        # A package that shares a library with torch has a release for each, and the installer finds it.
        firm = [need for need in (*listed_needs(plan, {}), *limits) if not library_kind(need.name)]
        return [
            (ours, theirs)
            for ours in self.torch_needs(plan)
            for theirs in firm
            if ours.name == theirs.name and not overlap(ours.versions, theirs.versions)
        ]

    def _plan(self, needs: Sequence[Need], keep: Packages, *, from_pypi: bool = False) -> Plan:
        given = (self.document, self.worker, self.settings, self.catalog)
        return pipeline.plan_for(
            *given, needs=needs, keep=keep, neighbours=self.neighbours, from_pypi=from_pypi
        )

    def _second_best(
        self, needs: Sequence[Need], keep: Packages, refusal: NoBuildError
    ) -> tuple[Plan, Sequence[Need]]:
        """Take PyPI's own build, or else leave the packages that torch can do without to the installer."""
        with contextlib.suppress(NoBuildError):
            message = "no build on the index meets what the packages need; using PyPI's own build"
            return self._plan(needs, keep, from_pypi=True).with_findings(
                Code.INDEX_FALLBACK.warning(message)
            ), needs
        others = [need for need in needs if need.name in NEEDING_TORCH and need.name not in FAMILY]
        if others:
            needs = [Need("torch", owner=need.owner) if need in others else need for need in needs]
            message = f"{enumerated(others)}, of which no build is known to work here; the installer chooses"
            with contextlib.suppress(NoBuildError):
                return self._plan(needs, keep).with_findings(Code.FOREIGN_BUILD.warning(message)), needs
        raise refusal

    def _without_conflict(
        self, plan: Plan, needs: Sequence[Need], keep: Packages
    ) -> tuple[Plan, Sequence[Need]]:
        """Step back to the newest torch whose own dependencies agree with the rest, if there is one."""
        older, narrowed = plan, list(needs)
        while not plan.request.torch.pin and (conflicts := self.conflicts(older, needs)):
            assert older.choice and older.choice.build
            other = SpecifierSet(f"!={older.choice.build.version}")
            narrowed.append(Need("torch", other, owner=conflicts[0][1].owner or conflicts[0][1].requirement))
            try:
                older = self._plan(narrowed, keep)
            except NoBuildError:
                return plan, needs
            # `nearest` would lead back to a release that is ruled out.
            if (
                older.choice
                and older.choice.build
                and not older.request.torch.allows(older.choice.build.version)
            ):
                return plan, needs
        return older, narrowed

    def _reachable(self, plan: Plan, needs: Sequence[Need], keep: Packages) -> Plan:
        """The plan, or one with PyPI's own builds for a machine that reaches PyPI but not PyTorch's hosts."""
        cause = self._outage(plan)
        if cause is None:
            return plan
        try:
            from_pypi = self._plan(needs, keep, from_pypi=True)
        except NoBuildError as refusal:
            # The installer may have a proxy of its own.
            message = f"{cause}; the installer will try too, as PyPI is no way out: {refusal.message}"
            return plan.with_findings(Code.INDEX_FALLBACK.warning(message))
        return from_pypi.with_findings(Code.INDEX_FALLBACK.warning(f"{cause}; using PyPI's own build"))

    def _outage(self, plan: Plan) -> str | None:
        """Why the wheels that the plan needs from PyTorch's own hosts cannot be had. A host is asked once."""
        if self.settings.offline or self.settings.index_url != (DEFAULT_INDEX_URL,):
            return None
        for pick in plan.picks:
            wheel, present = pick.wheel, self.installed.get(pick.name)
            if pick.source is not Source.WHEEL or not (wheel and on_pytorch_host(wheel.url)):
                continue
            from agent_torch.downloads.download import why_unavailable
            from agent_torch.downloads.store import is_stored

            if (present and is_pick(present, pick)) or is_stored(wheel, self.settings):
                continue
            if host_of(wheel.url) not in self._outages:
                self._outages[host_of(wheel.url)] = why_unavailable(wheel, self.settings)
            return self._outages[host_of(wheel.url)]
        return None
