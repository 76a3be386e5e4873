"""One install: lock the list, fetch all that is missing, and only then change the environment.

The command and the plugin differ only in the ``Installer`` that they pass, and in whose environment it is.
"""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING, Collection, Mapping, Sequence

import attrs

from agent_torch.environment.installer import Installer
from agent_torch.environment.site import Environment, Packages
from agent_torch.facts.stack import CHOSEN, XLA, in_stack
from agent_torch.install.changes import given_packages, keepable, namesakes
from agent_torch.install.checks import Checker, broken_pins, unfit_torch
from agent_torch.install.old_nightlies import download_old_nightlies
from agent_torch.lock.locker import Locker
from agent_torch.lock.planner import Planner
from agent_torch.lock.result import Lock
from agent_torch.model.errors import InstallError
from agent_torch.model.findings import Finding, Report
from agent_torch.model.line import Document
from agent_torch.model.settings import Settings
from agent_torch.model.worker import Worker
from agent_torch.net.trust import sharing_trust
from agent_torch.plan import Plan, summary
from agent_torch.projects import project_named

if TYPE_CHECKING:
    from agent_torch.install.apply import Applier

# What a download or a source build tells may change the lock. Real lists take a few.
_MAX_LOCKS = 16


class Install(contextlib.ExitStack):
    """Installs one list: call ``lock``, and then ``apply``. It holds the environment until it is closed.

    is_reused: whether the environment's own packages are what earlier tasks have left, and nobody's choice.
    own: the projects there that this task's earlier lists have asked for.
    environ: the task's variables, for its source builds and its checks.
    before: what the environment held at the start.
    """

    def __init__(
        self,
        installer: Installer,
        worker: Worker,
        settings: Settings,
        show: Report,
        *,
        is_reused: bool = False,
        own: Collection[str] = (),
        environ: Mapping[str, str] = os.environ,
    ) -> None:
        super().__init__()
        self._installer, self._worker, self._settings, self._show = installer, worker, settings, show
        self._is_reused, self._own, self._environ = is_reused, own, environ
        self._findings: list[Finding] = []
        self._applier: Applier | None = None
        self._lock_count = 0
        try:
            self._open()
        except BaseException:
            self.close()
            raise

    def lock(
        self, document: Document, *, keep: Packages | None = None, neighbours: Sequence[str] = ()
    ) -> Lock:
        """Resolve the whole list. A refusal ends here, and nothing has changed.

        Two kinds of file are downloaded for that, as nothing else tells what they are: an old nightly,
        and, while no torch is known to be needed, a package whose metadata is not to be had.
        """
        environment, scratch = self.environment, self.environment.claim.scratch
        document = download_old_nightlies(document, self._worker, self._settings, scratch, self._report)
        given = given_packages(environment, self._own, is_reused=self._is_reused)
        planner = Planner(
            document=document,
            worker=self._worker,
            settings=self._settings,
            installed=environment.installed,
            given=given,
            keep=keepable(environment, given, document.flattened(), self._settings) if keep is None else keep,
            neighbours=neighbours,
        )
        self._given_torch = given.get("torch")
        self._locker = Locker(planner, self._installer, scratch, self._why_not_ours())
        lock = self._lock()
        while lock.plan.choice is None:
            unknown = [package for package in lock.packages if package.is_assumed and not package.is_late]
            if not (unknown and self._carry_out(lock, only_assumed=True)):
                break
            lock = self._lock()
        return lock

    def apply(self, lock: Lock) -> Plan:
        """Make the environment hold the lock, and check it. Returns the plan with all that was found."""
        shown = summary(lock.plan)
        if self._is_reused:
            names = [package.name for package in lock.packages if not in_stack(package.name)]
            self.environment.find_damage(names, counts_edits=True)
        while self._carry_out(lock):
            lock = self._lock()
            if news := [line for line in summary(lock.plan) if line not in shown]:
                self._show("\n".join(["with what has come to light:", *news]))
                shown += news
        self._locker.remember()
        if self._is_reused:
            self.environment.remove(self.environment.damaged)
        self._finish(lock.plan)
        return lock.plan.with_findings(*self._findings)

    def leave(self, lock: Lock) -> None:
        """Leave a list that needs no torch to the agent, without what its pip would wrongly keep."""
        self._locker.remember()
        if self._is_reused:
            environment = self.environment
            environment.find_damage([package.name for package in lock.packages], counts_edits=True)
            environment.remove(environment.damaged | namesakes(lock, environment.installed))

    def _open(self) -> None:
        self.environment = self.enter_context(Environment.claimed(self._installer.python, self._show))
        environment, flags = self.environment, self._installer.flags
        self.callback(self._clean_up)
        self.enter_context(sharing_trust(environment.interpreter.prefix, environment.claim.scratch, flags))
        # Of what earlier tasks have left, the others are examined once it is known that they would stay.
        stack = list(filter(in_stack, environment.installed))
        environment.find_damage(stack if self._is_reused else None, counts_edits=self._is_reused)
        if damaged := ", ".join(sorted(environment.damaged)):
            self._show(f"installed twice, changed, or with files missing: {damaged}")
        self.before = environment.installed

    def _why_not_ours(self) -> str | None:
        """Tell why only the installer may change this environment, if that is so."""
        interpreter = self.environment.interpreter
        if not os.access(interpreter.target, os.W_OK):
            return f"we may not write in {interpreter.target}"
        if interpreter.is_externally_managed and "--break-system-packages" not in self._installer.flags:
            return "this Python belongs to the system's package manager"
        return None

    def _lock(self) -> Lock:
        self._lock_count += 1
        if self._lock_count > _MAX_LOCKS:
            message = "the source builds keep asking for another torch, or for more builds"
            raise InstallError(message, "pin them")
        lock = self._locker.lock()
        if lock.plan.choice is None:
            plan = lock.plan.with_findings(*unfit_torch(self._given_torch, self._worker))
            lock = attrs.evolve(lock, plan=plan)
        self._settings.enforce(lock.plan.findings)
        return lock

    def _carry_out(self, lock: Lock, *, only_assumed: bool = False) -> bool:
        """Fetch and apply a lock, or only fetch what it has guessed at. True if that calls for another."""
        # A list that is left to the agent need not load the downloader.
        from agent_torch.install.apply import Applier

        if self._applier is None:
            self._applier = self.enter_context(
                Applier(lock, self._locker, self.environment, self._settings, self._environ, self._report)
            )
        try:
            return self._applier.fetch(lock, only_assumed=True) if only_assumed else self._applier.apply(lock)
        except InstallError:
            self._locker.forget()
            raise

    def _finish(self, plan: Plan) -> None:
        """Let each project that was chosen or has changed complete its install, and check the result."""
        environment, installed = self.environment, self.environment.installed
        for finding in broken_pins(plan, installed):
            self._report(finding)
        touched = {name for name, package in installed.items() if package != self.before.get(name)}
        touched.update(candidate.name for candidate in plan.candidates if candidate.name in installed)
        projects = dict.fromkeys(CHOSEN[name].name for name in CHOSEN if name in touched)
        for project in map(project_named, projects):
            if done := project.after_install(environment.interpreter):
                self._show(done)

        checker = Checker(environment, self._worker, self._settings, self._environ, self._report)
        if self._settings.verify:
            checker.check(must_pass=True, computes=True)
            checker.check_imports(plan.lines)
        elif XLA.name in projects:
            # A runtime that nobody asked for must not cost the task its run.
            asked = [candidate.name for candidate in plan.candidates if not candidate.optional]
            checker.check(must_pass=any(name in XLA.names for name in asked), computes=False)

    def _report(self, news: str | Finding) -> None:
        if isinstance(news, Finding):
            self._settings.enforce([news])
            self._findings.append(news)
        self._show(news)

    def _clean_up(self) -> None:
        claim = self.environment.claim
        if claim.is_whole:
            return
        self.environment.repair(claim.since, self._show)
        if "torch" in self.before and "torch" not in self.environment.installed:
            self._show("the environment has no torch now; run the install again")
