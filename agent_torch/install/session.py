"""One install, in the order of its steps: plan, settle, fetch, swap and finish.

The command and the plugin differ in the ``Installer`` that they pass, and in who runs the first pass.
"""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING, Callable, Collection, Iterable, Mapping, Sequence

import attrs
from packaging.version import Version

from agent_torch.environment.site import Environment, Packages
from agent_torch.facts.stack import NEEDING_TORCH, XLA
from agent_torch.install.building.build_stage import Builds
from agent_torch.install.checks import Checker, broken_pins, touched
from agent_torch.install.installer import Installer
from agent_torch.install.old_nightlies import with_installable_nightlies
from agent_torch.install.old_pip import upgrade_pip_for
from agent_torch.install.planner import Planner
from agent_torch.install.reconcile import irreplaceable, paired
from agent_torch.install.settle import (
    FirstPass,
    is_the_users,
    list_lines,
    needs_after,
    reasons_among,
    relocated,
)
from agent_torch.install.swap import Swap, holding_lines, limiting_constraints
from agent_torch.model.entry import Action, Stage
from agent_torch.model.errors import InstallError
from agent_torch.model.findings import Code, Finding, Report, abridged, enumerated
from agent_torch.model.line import Document, Line
from agent_torch.model.requires import Need
from agent_torch.model.settings import Settings
from agent_torch.model.stand_in import StandIn
from agent_torch.model.versions import NEWEST
from agent_torch.model.worker import Worker
from agent_torch.net.trust import sharing_trust
from agent_torch.plan import Plan, summary
from agent_torch.projects import project_named

if TYPE_CHECKING:
    from agent_torch.install.fetch import Fetch

# A built package may ask for another torch, and is then built again for that.
_BUILD_ROUNDS = 4


class InstallSession(contextlib.ExitStack):
    """Call ``make_plan``, then ``install``; or install ``first_pass`` yourself, and then call ``finish``.

    It has the environment to itself. Closing it removes what is half done, and brings the old stack back if
    the new one did not arrive.

    keeps_edits: whether a package from the store stays although someone has changed its files.
    environ: the task's variables, for its source builds and its checks.
    before: what the environment held at the start.
    scratch: a private folder, for files that may hold credentials.
    is_degraded: whether a part is missing or damaged, which the next install should try again.
    """

    plan: Plan

    def __init__(
        self,
        installer: Installer,
        worker: Worker,
        settings: Settings,
        show: Report,
        *,
        keeps_edits: bool = True,
        environ: Mapping[str, str] = os.environ,
    ) -> None:
        super().__init__()
        self._installer, self._worker, self._settings, self._show = installer, worker, settings, show
        self._environ = environ
        self.is_degraded = False
        self._may_link = True
        self._findings: list[Finding] = []
        self._given: Collection[Line] = ()
        self._replaced: set[str] = set()
        self._torches: Sequence[Version] = ()
        try:
            self._open(keeps_edits)
        except BaseException:
            self.close()
            raise
        self.callback(self._clean_up)
        self.builds = Builds(installer, self.environment, settings, environ, self.scratch, self._report)

    def make_plan(
        self, document: Document, *, keep: Packages | None = None, neighbours: Sequence[str] = ()
    ) -> Plan:
        """Plan the list by its lines. A refusal ends here, and nothing has changed."""
        document = with_installable_nightlies(
            document, self._worker, self._settings, self.scratch, self._report
        )
        self._planner = Planner(
            document=document,
            worker=self._worker,
            settings=self._settings,
            installed=self.before,
            neighbours=neighbours,
        )
        self._keep = irreplaceable(self.environment, document.flattened()) if keep is None else keep
        self.plan = self._planner.plan(self._keep)
        self._settings.enforce(self.plan.findings)
        return self.plan

    def install(self) -> Plan:
        self._run(self.first_pass)
        return self.finish()

    def first_pass(self) -> list[Line]:
        """Put stand-ins in the stack's place, and return the lines that install the rest of the list."""
        self._claim.is_whole = False
        self.builds.find_evident(self.plan)
        plan = self.plan = self.builds.staged(self.plan)
        if plan.request.torch.pin:
            self.builds.check(plan)
        if not any(map(is_the_users, plan.entries)):
            return []
        self._given = set(list_lines(plan))
        # The legacy resolver would take any installed package for the checkout that the list names.
        outdated = Swap(plan, Stage.STACK, self.environment, self._installer).outdated
        self._replaced = outdated & {line.name for line in self._given if line.installs}
        return self._beside_stand_ins(list_lines(plan))

    def attempt(
        self,
        lines: Sequence[Line],
        install: Callable[[Sequence[Line]], object],
        failure: type[Exception] = InstallError,
    ) -> bool:
        """Run ``install``, which installs a pass's ``lines`` and the few more that it is given.

        False where a build has turned out to need torch. The pass must then be asked for and run again.
        """
        if self.builds.attempt(self.plan, lines, install, failure):
            return True
        self.environment.restore()
        self.plan = self.builds.staged(self.plan)
        return False

    def hand_over(self, placeholders: Iterable[Mapping[str, str]] = ()) -> None:
        """Leave the first pass to a tool that installs the unchanged lines from its own lock file.

        ``placeholders`` are the files of stand-ins, for a tool that cannot be told to leave a package out.
        """
        self._claim.is_whole = False
        unchanged = (entry for entry in self.plan.entries if entry.action is Action.KEPT)
        self._given = {relocated(entry.line) for entry in unchanged if entry.line}
        for files in placeholders:
            self.environment.place(files)

    def _run(self, lines_of_pass: Callable[[], Sequence[Line]]) -> None:
        while lines := lines_of_pass():
            if self.attempt(lines, lambda more: self._installer.install([*lines, *more], self.scratch)):
                return

    def _beside_stand_ins(self, listed: Sequence[Line]) -> list[Line]:
        plan = self.plan
        if plan.choice and plan.choice.build is None:
            self.environment.park(self._replaced)
            return [*self.builds.hold_back(plan), *listed]
        self._torches = self._planner.torches(plan, legacy=self._installer.legacy)
        torch_needs = self._planner.torch_needs(plan) if plan.request.torch.pin else []
        return self._with_stand_ins(self._torches, torch_needs, listed)

    def _with_stand_ins(
        self, torches: Sequence[Version], torch_needs: Sequence[Need], listed: Sequence[Line]
    ) -> list[Line]:
        environment = self.environment
        first = FirstPass(self.plan, torches, torch_needs, legacy=self._installer.legacy)
        lines = first.lines(self.scratch, environment.installed, [*self.builds.hold_back(self.plan), *listed])
        environment.park({*first.names, *self._replaced})
        # A build that asks for torch's version, or a resolver that prefers what is there, finds the same.
        for name in first.names.intersection(environment.installed):
            environment.place(StandIn(name, environment.installed[name].version).files)
        return lines

    def install_stack_now(self) -> None:
        """Install the plan's stack ahead of the list, for packages that need the real torch to build."""
        self._claim.is_whole = False
        self._swap(Stage.STACK, [line for line in list_lines(self.plan) if not line.installs])

    def finish(self, *, is_last: bool = True) -> Plan:
        """Settle the releases, install the stack, and check the result.

        Returns the plan that was carried out, with all that was found on the way.
        """
        self._settle(self.environment.restore(self._replaced))
        self.builds.check(self.plan)
        self._swap(Stage.STACK, self._holding())
        if is_last:
            self._build()
        if any(pick.optional for pick in self.plan.picks):
            self._add_optional()
        self._claim.is_whole = True
        # Nothing has needed them, so nothing has brought them again.
        self.is_degraded |= bool(self.environment.damaged)
        if is_last:
            for finding in broken_pins(self.plan, self.environment.installed):
                self._report(finding)
        new = touched(self.plan, self.before, self.environment.installed)
        for project in map(project_named, new):
            if done := project.after_install(self.environment.interpreter):
                self._show(done)
        verify = self._settings.verify and is_last
        if verify or XLA.name in new:
            # A runtime that nobody asked for must not cost the task its run.
            is_asked = any(pick.name in XLA.names and not pick.optional for pick in self.plan.picks)
            checker = Checker(self.environment, self._worker, self._settings, self._environ, self._report)
            checker.check(must_pass=verify or is_asked, computes=verify)

        return self.plan.with_findings(*self._findings)

    def _build(self) -> None:
        """Install the source builds. What they depend on is a first pass again, and may add to the stack."""
        self._replaced = set()
        for _ in range(_BUILD_ROUNDS):
            if not (self.builds.install(self.plan) and self.builds.lack_dependencies(self.plan)):
                return
            self._run(
                lambda: self._beside_stand_ins([self.builds.dependencies_line(self.plan), *self._holding()])
            )
            self._settle(self.environment.restore())
            self._swap(Stage.STACK, self._holding())
        raise InstallError("the source builds keep asking for another torch, or more builds", "pin them")

    def _settle(self, stood_in: Collection[str]) -> None:
        """Plan the whole list again, with what its packages have turned out to need."""
        first, installed = self.plan, self.environment.installed
        self._torches = ()
        of_builds = self.builds.stack_needs(first)
        if not (self._given or of_builds):
            return
        needs = [*needs_after(first, self.before, installed, stood_in), *of_builds]
        is_fixed = first.request.hash_locked or (first.choice is not None and first.choice.build is None)
        if is_fixed or not (first.choice or any(need.name in NEEDING_TORCH for need in needs)):
            self.plan = attrs.evolve(first, request=attrs.evolve(first.request, needs=needs))
            return
        # A torch that no line asks for stays, as it would with any installer, if it runs here.
        keep = self._keep = self._keep if first.choice else paired(self.before)
        keep = {name: each for name, each in keep.items() if each.inherited or each == installed.get(name)}
        self._planner.installed = installed
        self.plan = self.builds.staged(self._planner.settled(needs, keep, legacy=self._installer.legacy))
        self._settings.enforce(self.plan.findings)
        shown = summary(first)
        if news := [line for line in summary(self.plan) if line not in shown]:
            self._show("\n".join([f"{reasons_among(needs)}:", *news]))
        torch = self.plan.picks[0].version if self.plan.picks else None
        if torch and not self._installer.legacy and self._planner.conflicts(self.plan, needs):
            # Unless its flags allow the conflict, the installer refuses it now, before torch is downloaded.
            lines = self._with_stand_ins([torch], self._planner.torch_needs(self.plan), list_lines(self.plan))
            self._installer.install(lines, self.scratch)
            self.environment.restore()

    def _holding(self) -> list[Line]:
        installed = self.environment.installed
        if self._installer.is_uv:
            installed = {name: package for name, package in installed.items() if not package.inherited}
        return holding_lines(self.plan, self._given, self.before, installed)

    def _swap(self, stage: Stage, rest: Sequence[Line]) -> None:
        """Fetch what a stage lacks, and install it beside ``rest``. The old files go only after that."""
        environment = self.environment
        swap = Swap(self.plan, stage, environment, self._installer)
        fetch = self._fetch(swap, rest)
        if present := [str(pick) for pick in swap.present if pick.optional == (stage is Stage.OPTIONAL)]:
            self._show(f"installed already: {', '.join(present)}")
        needs_installer = swap.needs_installer(rest)
        if not (needs_installer or swap.outdated or swap.linked):
            return
        upgrade_pip_for(swap.unlinked, rest, self._installer, environment.installed, self.scratch, self._show)
        self._set_aside(swap)
        if needs_installer:
            self._install_beside_stand_ins(swap, rest)
        # The links come last, as they cannot fail for a typo or a server.
        is_linked = self._link(fetch, swap) if fetch and swap.linked else True
        if is_linked:
            environment.restore(swap.outdated)
        if swap.loses_extras or not is_linked:
            self._swap(stage, rest)

    def _fetch(self, swap: Swap, rest: Sequence[Line]) -> Fetch | None:
        if not (self._settings.wheel_cache_gb and (swap.missing or swap.lacking({}))):
            return None
        # A list without torch never gets here, and need not load the downloader.
        from agent_torch.install.fetch import Fetch
        from agent_torch.install.indexes import indexes_of

        fetch = Fetch(
            plan=self.plan,
            planner=self._planner,
            indexes=indexes_of(self._installer, [*rest, *swap.options]),
            interpreter=self.environment.interpreter if self._may_link else None,
            scratch=self.scratch,
            report=self._report,
        )
        fetch.run(swap, rest)
        return fetch

    def _set_aside(self, swap: Swap) -> None:
        environment = self.environment
        if swap.outdated:
            old = ", ".join(f"{name} {environment.installed[name].version}" for name in sorted(swap.outdated))
            self._show(f"replacing or removing what does not go with {self.plan.picks[0]}: {old}")
        # Only its installer knows the files of a package that has no RECORD.
        leaving = {*swap.outdated, *swap.linked}
        own = environment.own(leaving)
        if unrecorded := {each.installed.name for each in own if not (each.info / "RECORD").exists()}:
            self._installer.uninstall(sorted(unrecorded))
            environment.restore()
        environment.park(leaving, back_up=True)

    def _install_beside_stand_ins(self, swap: Swap, rest: Sequence[Line]) -> None:
        environment = self.environment
        environment.park(swap.kept)
        # pip takes the system's package for the chosen one if their versions agree, and cannot remove it.
        hidden = [StandIn(pick.name, NEWEST) for pick in swap.unlinked if pick.name in environment.inherited]
        for stand_in in (*hidden, *swap.stand_ins):
            environment.place(stand_in.files)
        builds = self.builds.hold_back(self.plan)
        self._installer.install([*swap.lines(self.scratch), *builds, *rest], self.scratch)

    def _link(self, fetch: Fetch, swap: Swap) -> bool:
        """False where that has failed and was taken back, so that the installer must do it."""
        from agent_torch.downloads.store import CannotLink

        self.environment.remove_stand_ins()
        try:
            fetch.link(swap.linked)
        except CannotLink as error:
            self._report(Code.CACHE_UNUSABLE.note(f"{error.message}; the installer will install the stack"))
            self.environment.recover(self._claim.since, self._show)
            self._may_link = False
        return self._may_link

    def _add_optional(self) -> None:
        """Install a runtime that nobody asked for. It displaces nothing, and its failure costs a warning."""
        optional = [pick for pick in self.plan.picks if pick.optional]
        self._given = set(list_lines(self.plan))
        rest = self._holding()
        try:
            self._swap(Stage.OPTIONAL, [*rest, *limiting_constraints(self.plan.request.needs, rest)])
        except InstallError as error:
            self.environment.recover(self._claim.since, self._show)
            # An earlier task may have left the other half.
            self.environment.park({pick.name for pick in optional})
            self.environment.restore({pick.name for pick in optional})
            cause = f"{enumerated(optional)} could not be installed: {error.message}"
            hint = "hint: set xla: off to stop trying, or xla: on to make this an error"
            message = f"torch gets no TPU runtime and will use the CPU: {cause}\n{hint}"
            self._report(Code.IDLE_ACCELERATOR.warning(message))
            self.is_degraded = True

    def _report(self, news: str | Finding) -> None:
        if isinstance(news, Finding):
            self._settings.enforce([news])
            self._findings.append(news)
        self._show(news)

    def _open(self, keeps_edits: bool) -> None:
        self.environment, self._claim = self.enter_context(
            Environment.claimed(self._installer.python, self._show)
        )
        self.scratch = self._claim.scratch
        prefix = self.environment.interpreter.prefix
        self.enter_context(
            sharing_trust(prefix, self.scratch, self._installer.flags, with_uv=self._installer.is_uv)
        )
        if not keeps_edits:
            self.environment.remove_edited(self._show)
        if damaged := sorted(self.environment.damaged):
            self._show(f"installed twice, or with files missing: {', '.join(damaged)}")
        self.before = self.environment.installed

    def _clean_up(self) -> None:
        if not self._claim.is_whole:
            self.environment.recover(self._claim.since, self._show)
            self._claim.is_whole = True
            if "torch" in self.before and "torch" not in self.environment.installed:
                self._show("the environment has no torch now; run the install again")
        if self._torches and not (self._installer.legacy or self.plan.request.torch.pin):
            shown = abridged(list(map(str, self._torches)), 8)
            self._show(f"for the installer, torch was limited to the builds that run here: {shown}")
