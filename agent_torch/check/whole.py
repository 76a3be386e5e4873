"""A plan that is known to install: torch's release is settled, and every line that can be is resolved."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from pathlib import Path
from typing import Sequence

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.check.culprits import Outcome, Search
from agent_torch.check.resolver import Resolver
from agent_torch.environment.uv import UvError
from agent_torch.facts.stack import EXTENSIONS, FAMILY, NEEDING_TORCH, in_stack
from agent_torch.index.catalog import Catalog
from agent_torch.inputs.locations import is_elsewhere, on_index, path_at
from agent_torch.install.installer import pip_flags
from agent_torch.install.planner import Planner
from agent_torch.install.settle import FirstPass, list_lines, relocated
from agent_torch.model.choice import Source
from agent_torch.model.credentials import without_user_info
from agent_torch.model.entry import Stage
from agent_torch.model.errors import InputError, InstallError, NoBuildError, uninstallable
from agent_torch.model.findings import Code, spelled
from agent_torch.model.line import SOURCE_OPTIONS, Line, Option, option_line, requirement_line
from agent_torch.model.requires import Need
from agent_torch.model.settings import Settings
from agent_torch.model.versions import NEWEST
from agent_torch.net.trust import sharing_trust
from agent_torch.plan import Plan

_HINT = "change or remove each; if it is on an index of your own, name that in pip's or uv's settings"


class WholeCheck(contextlib.ExitStack):
    """Checks plans, and shares what it has fetched between them."""

    def __init__(self, catalog: Catalog) -> None:
        super().__init__()
        self._catalog = catalog

    def __enter__(self) -> WholeCheck:
        self._scratch = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="agent-torch-check-")))
        self.enter_context(sharing_trust(sys.prefix, self._scratch, pip_flags(sys.prefix), with_uv=True))
        return self

    def checked(self, plan: Plan, settings: Settings) -> Plan:
        """Resolve the plan's whole list, and add what is found.

        Raises NoBuildError for lines that cannot install, and InstallError if the indexes fail.
        """
        if settings.offline:
            raise InputError(
                "--check asks the installer's indexes, so it cannot run offline", "drop one of the two"
            )
        if plan.worker.free_threaded:
            return plan.with_findings(
                Code.LINE_UNCHECKED.note("not checked: the worker's Python is free-threaded")
            )
        try:
            plan = _Check(plan, settings, self._catalog, self._scratch).run()
        except UvError as error:
            raise InstallError(
                f"the list cannot be checked: {error.message}", "try again, or drop --check"
            ) from None
        settings.enforce(plan.findings)
        return plan


class _Check:
    def __init__(self, plan: Plan, settings: Settings, catalog: Catalog, scratch: Path) -> None:
        self._plan, self._settings, self._scratch = plan, settings, scratch
        self._resolver = Resolver(plan.worker, settings, scratch)
        self._planner = Planner(
            document=plan.document, worker=plan.worker, settings=settings, installed={}, catalog=catalog
        )

    def run(self) -> Plan:
        plan = self._plan
        is_fixed = plan.request.torch.pin or plan.request.torch.own or plan.request.hash_locked
        plan, outcome = (plan, self._resolve(plan)) if is_fixed else self._settled(plan)

        of_stack = _left_to_the_installer(plan)
        lines = list(dict.fromkeys([*_applying(plan), *of_stack]))
        unavailable = {**outcome.unavailable, **self._absent(plan, of_stack)}
        elsewhere = [line for line in unavailable if self._may_be_elsewhere(line, lines)]
        reasons = {**_unreadable(lines), **unavailable}
        if refused := [f"{line.cited}: {reasons[line]}" for line in reasons if line not in elsewhere]:
            raise uninstallable(plan.worker, refused, _HINT)

        unread = [line.name or line.requirement for line in lines if _is_unread(line)]
        unchecked = {
            "their own sources are not asked": [*unread, *(line.requirement for line in elsewhere)],
            "they have only an sdist for this worker": sorted(outcome.sdists),
            "they are built from source": [pick.name for pick in plan.picks if pick.source is Source.BUILD],
        }
        findings = [
            Code.LINE_UNCHECKED.note(f"not checked, as {cause}: {', '.join(names)}")
            for cause, names in unchecked.items()
            if names
        ]
        findings += [
            Code.CONFLICT.warning(f"uv and pip's current resolver refuse this list. uv says: {conflict}")
            for conflict in outcome.conflicts
        ]
        return attrs.evolve(plan, is_resolved=not any(unchecked.values())).with_findings(*findings)

    def _absent(self, plan: Plan, lines: Sequence[Line]) -> dict[Line, str]:
        """Those of the stack's lines that the indexes lack, or of which they lack a dependency."""
        readable = [line for line in lines if _is_readable(line)]
        lack = "the installer's indexes have no file of it for this worker"
        absent = {line: lack for line in readable if not self._resolver.has_any_file(_bare(line))}
        # What the family needs is known, and an extension's needs may take a build to tell.
        deep = {
            _bare(line): line
            for line in readable
            if line not in absent and line.name not in (*FAMILY, *EXTENSIONS)
        }
        if deep:
            settled = {"torch", *(each.name for each in plan.entries if each.name and in_stack(each.name))}
            search = Search(self._resolver, [], settled.difference(line.name for line in deep))
            absent.update({deep[line]: why for line, why in search.run(list(deep), []).unavailable.items()})
        return absent

    def _settled(self, plan: Plan) -> tuple[Plan, Outcome]:
        """Let the packages choose among the releases that run. Our own choice stays if they can have it."""
        torches = self._planner.torches(plan, legacy=False)
        outcome = self._resolve(plan, torches)
        stack = [pin for pin in outcome.pins if pin.name in NEEDING_TORCH and pin.pin]
        if not stack or outcome.unavailable:
            return plan, outcome

        needs = [Need(pin.name or "", owner=_user_of(pin)) for pin in stack]
        with contextlib.suppress(NoBuildError):
            preferred = self._planner.with_needs(needs)
            again = self._resolve(preferred)
            if not again.unavailable and len(again.conflicts) <= len(outcome.conflicts):
                return preferred, again
        torch = next(pin for pin in stack if pin.name == "torch")
        assert torch.pin
        settled = self._planner.with_needs(
            [*needs, Need("torch", SpecifierSet(f"=={torch.pin.public}"), owner=_user_of(torch))]
        )
        return settled, self._resolve(settled)

    def _resolve(self, plan: Plan, torches: Sequence[Version] = ()) -> Outcome:
        """Resolve the list beside stand-ins for the stack: for these torches, or else for the chosen one."""
        # A resolver checks no hash, and a locked list gets no stand-in for what it does not name.
        plan = attrs.evolve(plan, request=attrs.evolve(plan.request, hash_locked=False))
        chosen = [pick.version for pick in plan.picks[:1] if pick.version]
        own_needs = [] if torches else self._planner.torch_needs(plan)
        first = FirstPass(plan, torches or chosen or [NEWEST], own_needs, legacy=False)
        listed = set(list_lines(plan))
        stand_ins = [line for line in first.lines(self._scratch, {}) if line not in listed]

        lines = _applying(plan)
        limits = [_bare(line) for line in lines if line.constraint and _is_readable(line)]
        folders = [option_line(option) for line in lines for option in line.options if _is_folder(option)]
        unread = {line.name for line in lines if line.name and line.installs and not _is_readable(line)}
        asked = [_bare(line) for line in lines if line.installs and _is_readable(line)]
        fixed = [line for line in stand_ins if line.url and line.installs] if plan.request.torch.pin else []
        return Search(self._resolver, [*stand_ins, *limits, *folders], unread).run(asked, fixed)

    def _may_be_elsewhere(self, line: Line, lines: Sequence[Line]) -> bool:
        """Whether a source that only the file names may have it."""
        asked = {without_user_info(url).rstrip("/") for url in self._resolver.indexes.urls}
        sources = [url for each in lines if each.is_options for url in each.values(*SOURCE_OPTIONS)]
        others = [
            url for url in sources if without_user_info(url).rstrip("/") not in asked and not _is_here(url)
        ]
        has_suffix = bool(line.pin and line.pin.local)
        return any(has_suffix or not on_index(url, self._settings) for url in others)


def _applying(plan: Plan) -> list[Line]:
    """The lines outside the stack that count on the worker."""
    return [
        relocated(each.line)
        for each in plan.entries
        if each.line and each.applies and each.stage is Stage.LIST
    ]


def _left_to_the_installer(plan: Plan) -> list[Line]:
    """The stack's lines for which we have no file. Stand-ins hide them from the resolver."""
    return [
        attrs.evolve(relocated(each.line), location=(each.original or each.line).location)
        for each in plan.entries
        if each.line and each.pick and each.pick.source in (Source.PYPI, Source.BUILD, Source.OWN)
    ]


def _is_readable(line: Line) -> bool:
    return bool(line.name and line.allowed)


def _is_unread(line: Line) -> bool:
    """Whether it has a source of its own, or leads to a file that was not read."""
    return bool(line.url or (line.installs and "${" in line.code) or line.values("--requirement"))


def _unreadable(lines: Sequence[Line]) -> dict[Line, str]:
    """The lines that no installer would get as far as to look up."""
    reasons = {}
    for line in (line for line in lines if line.installs):
        path = path_at(line.url or "")
        is_anchored = path is not None and (path.is_absolute() or line.folder is not None)
        if not (_is_unread(line) or _is_readable(line)):
            reasons[line] = "it is not a valid requirement"
        elif is_anchored and is_elsewhere(line):
            reasons[line] = "there is no such path"
    return reasons


def _bare(line: Line) -> Line:
    """The line in a spelling that uv reads, without its marker and its options."""
    bare = requirement_line(
        line.name or "", spelled("", line.need.versions), extras=line.extras, constraint=line.constraint
    )
    return attrs.evolve(bare, location=line.location)


def _is_folder(option: Option) -> bool:
    return option.name == "--find-links" and _is_here(option.value)


def _is_here(place: str) -> bool:
    path = path_at(place)
    return path is not None and path.is_absolute() and os.path.isdir(path)


def _user_of(pin: Line) -> str:
    return next((user for user in pin.via if not (user.startswith("-") or in_stack(user))), "a package")
