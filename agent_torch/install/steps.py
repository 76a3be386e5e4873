"""One install: lock the list, fetch all that is missing, and only then change the environment.

The command and the plugin differ only in the ``Installer`` that they pass, and in whose environment it is.
"""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING, Collection, Iterator, Mapping, Sequence

import attrs

from agent_torch.environment.installer import Installer
from agent_torch.environment.site import Environment, Packages
from agent_torch.facts.stack import XLA, in_stack
from agent_torch.install.changes import given_packages, keepable, namesakes
from agent_torch.install.checks import Checker, broken_pins, touched, unfit_torch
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

# What a download or a source build tells may change the lock. Real lists take two rounds at most.
_ROUNDS = 8


class Install(contextlib.ExitStack):
    """Installs one list: call ``lock``, and then ``apply``. It holds the environment until it is closed.

    is_reused: whether the environment's own packages are what earlier tasks have left, and nobody's choice.
    own: the projects there that this task's earlier lists have asked for.
    environ: the task's variables, for its source builds and its checks.
    before: what the environment held at the start.
    scratch: a private folder, for stand-ins and for files that may hold credentials.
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
        document = download_old_nightlies(document, self._worker, self._settings, self.scratch, self._report)
        environment = self.environment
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
        self._locker = Locker(planner, self._installer, self.scratch, self._why_not_ours())
        for _ in range(_ROUNDS):
            lock = self._lock()
            unknown = [package for package in lock.packages if package.is_assumed and not package.is_late]
            if lock.plan.choice or not unknown:
                return lock
            with self._forgetting():
                if not self._applying(lock).fetch(lock, only_assumed=True):
                    return lock
        raise _endless()

    def apply(self, lock: Lock) -> Plan:
        """Make the environment hold the lock, and check it. Returns the plan with all that was found."""
        shown = summary(lock.plan)
        if self._is_reused:
            self.environment.find_damage(
                [package.name for package in lock.packages if not in_stack(package.name)], counts_edits=True
            )
        for _ in range(_ROUNDS):
            with self._forgetting():
                applier = self._applying(lock)
                has_learned = applier.fetch(lock) or applier.apply(lock)
            if not has_learned:
                break
            lock = self._lock()
            if news := [line for line in summary(lock.plan) if line not in shown]:
                self._show("\n".join(["with what has come to light:", *news]))
                shown += news
        else:
            raise _endless()
        self._locker.remember()
        self.clear_damage()
        self._finish(lock.plan)
        return lock.plan.with_findings(*self._findings)

    def leave(self, lock: Lock) -> None:
        """Leave a list that needs no torch to the agent, without what its pip would wrongly keep."""
        self._locker.remember()
        if self._is_reused:
            self.environment.find_damage([package.name for package in lock.packages], counts_edits=True)
            self.environment.damaged |= namesakes(lock, self.environment.installed)
        self.clear_damage()

    def clear_damage(self) -> None:
        """Remove the damaged packages of an environment that holds only what earlier tasks have left."""
        if self._is_reused and self.environment.damaged:
            self._claim.is_whole = False
            self.environment.remove(set(self.environment.damaged))
            self._claim.is_whole = True

    def _lock(self) -> Lock:
        lock = self._locker.lock()
        if lock.plan.choice is None:
            plan = lock.plan.with_findings(*unfit_torch(self._given_torch, self._worker))
            lock = attrs.evolve(lock, plan=plan)
        self._settings.enforce(lock.plan.findings)
        return lock

    def _applying(self, lock: Lock) -> Applier:
        # A list that is left to the agent need not load the downloader.
        from agent_torch.install.apply import Applier

        if self._applier is None:
            applier = Applier(
                self.environment, self._claim, self._locker, self._settings, self._environ, self._report, lock
            )
            self._applier = self.enter_context(applier)
        return self._applier

    @contextlib.contextmanager
    def _forgetting(self) -> Iterator[None]:
        """After a failure, have the next install ask the network."""
        try:
            yield
        except InstallError:
            self._locker.forget()
            raise

    def _finish(self, plan: Plan) -> None:
        environment = self.environment
        for finding in broken_pins(plan, environment.installed):
            self._report(finding)
        new = touched(plan, self.before, environment.installed)
        for project in map(project_named, new):
            if done := project.after_install(environment.interpreter):
                self._show(done)
        verify = self._settings.verify
        if verify or XLA.name in new:
            # A runtime that nobody asked for must not cost the task its run.
            is_asked = any(
                candidate.name in XLA.names and not candidate.optional for candidate in plan.candidates
            )
            checker = Checker(environment, self._worker, self._settings, self._environ, self._report)
            checker.check(must_pass=verify or is_asked, computes=verify)
            if verify:
                checker.check_imports(plan.lines)

    def _why_not_ours(self) -> str | None:
        """Tell why only the installer may change this environment, if that is so."""
        interpreter = self.environment.interpreter
        if not os.access(interpreter.target, os.W_OK):
            return f"we may not write in {interpreter.target}"
        is_managed = any(
            os.path.exists(os.path.join(folder, "EXTERNALLY-MANAGED")) for folder in interpreter.path
        )
        may_break = "--break-system-packages" in self._installer.flags
        if is_managed and not (interpreter.is_virtual or may_break):
            return "this Python belongs to the system's package manager"
        return None

    def _report(self, news: str | Finding) -> None:
        if isinstance(news, Finding):
            self._settings.enforce([news])
            self._findings.append(news)
        self._show(news)

    def _open(self) -> None:
        self.environment, self._claim = self.enter_context(
            Environment.claimed(self._installer.python, self._show)
        )
        environment, self.scratch = self.environment, self._claim.scratch
        self.callback(self._clean_up)
        self.enter_context(sharing_trust(environment.interpreter.prefix, self.scratch, self._installer.flags))
        # Of what earlier tasks have left, the others are examined once it is known that they would stay.
        stack = list(filter(in_stack, environment.installed))
        environment.find_damage(stack if self._is_reused else None, counts_edits=self._is_reused)
        if environment.damaged:
            self._show(
                f"installed twice, changed, or with files missing: {', '.join(sorted(environment.damaged))}"
            )
        self.before = environment.installed

    def _clean_up(self) -> None:
        if self._claim.is_whole:
            return
        self.environment.repair(self._claim.since, self._show)
        self._claim.is_whole = True
        if "torch" in self.before and "torch" not in self.environment.installed:
            self._show("the environment has no torch now; run the install again")


def _endless() -> InstallError:
    return InstallError("the source builds keep asking for another torch, or for more builds", "pin them")
