"""Carrying a lock out: fetch everything, change the environment, compile, and run the task's installer."""

from __future__ import annotations

import contextlib
import functools
import shutil
import time
from typing import Collection, Mapping, Sequence

from agent_torch.downloads.progress import size_text
from agent_torch.downloads.unpacked import compile_later
from agent_torch.environment.damage import linked_folder, room_freed_by
from agent_torch.environment.distributions import Distribution
from agent_torch.environment.site import Environment
from agent_torch.environment.trees import Tree, place, room_for
from agent_torch.environment.uv import BuildFailure
from agent_torch.facts.stack import NEEDING_TORCH, in_stack
from agent_torch.install.builder import SourceBuilder
from agent_torch.install.changes import diff, own_packages
from agent_torch.install.staging import Staged, Stager, is_storable
from agent_torch.lock.locker import Locker
from agent_torch.lock.nearest import with_nearest_wheel
from agent_torch.lock.result import Lock, Package
from agent_torch.model.choice import Source
from agent_torch.model.errors import InstallError
from agent_torch.model.findings import Code, Report, abridged
from agent_torch.model.requires import Dependency, installed_dependencies
from agent_torch.model.settings import Settings


class Applier(contextlib.ExitStack):
    """Makes an environment hold a lock.

    ``fetch`` and ``apply`` return True where they have learned something that calls for another lock.
    """

    def __init__(
        self,
        lock: Lock,
        locker: Locker,
        environment: Environment,
        settings: Settings,
        environ: Mapping[str, str],
        report: Report,
    ) -> None:
        super().__init__()
        self._locker, self._environment, self._report = locker, environment, report
        self._stager = self.enter_context(Stager(lock, locker, environment, settings, report))
        self._builder = functools.partial(SourceBuilder, self._stager, environment, settings, environ, report)
        # What has no identity is installed afresh, but once.
        self._done: set[object] = set()
        self._has_begun = False

    def fetch(self, lock: Lock, *, only_assumed: bool = False) -> bool:
        """Stage all that the environment lacks, but for the late source builds. Nothing changes there."""
        for package in lock.builds:
            self._builder(lock.plan, package).check_compilers()
        provider, lacking = self._locker.provider, self._lacking(lock)
        if only_assumed:
            lacking = [package for package in lacking if package.is_assumed]
        # Sources first: they are small, and may change the lock.
        sources = [package for package in lacking if package.wheel is None]
        for package in sources:
            # What was built against torch before would only fail in isolation again.
            if lock.plan.choice and self._builder(lock.plan, package).is_kept:
                provider.learn_late(package, needs_torch=True)
                return True
        for package in (package for package in lacking if not is_storable(package)):
            try:
                self._stager.stage(package)
            except BuildFailure as failure:
                self._learn_from_failure(package, failure)
                return True
        staged = zip(lacking, self._stager.stage_all(lacking))
        news = [provider.learn_metadata(package, tree.package) for package, (tree, _) in staged]
        return any(news)

    def apply(self, lock: Lock) -> bool:
        """Fetch what the environment lacks, and then change it."""
        if self.fetch(lock):
            return True
        changes, lacking = diff(lock, self._environment.installed), self._lacking(lock)
        if not self._has_begun:
            self._tell_what_stays(lock, lacking)
        self._has_begun = True
        own = own_packages(self._environment.installed)
        leaving = changes.remove.union(package.name for package in lacking).intersection(own)
        if outdated := [f"{name} {own[name].version}" for name in sorted(leaving) if in_stack(name)]:
            self._report(f"replacing or removing {', '.join(outdated)}")
        self._replace(list(map(self._stager.stage, lacking)), changes.remove)
        self._done.update(package.line for package in lacking)

        # What a source build needs in its turn may change torch, and so comes before the installer's lines.
        news = [self._build_from_source(package, lock) for package in changes.builds]
        if any(news):
            return True
        return self._run_the_installer(lock) if lock.unresolved else False

    def _lacking(self, lock: Lock) -> list[Package]:
        install = diff(lock, self._environment.installed).install
        return [package for package in install if package.source or package.line not in self._done]

    def _tell_what_stays(self, lock: Lock, lacking: Sequence[Package]) -> None:
        coming = {package.name for package in (*lacking, *lock.builds)}
        locked = {package.name for package in lock.packages} - coming
        chosen = [candidate for candidate in lock.plan.candidates if candidate.source is not Source.INSTALLED]
        if present := [str(candidate) for candidate in chosen if candidate.name in locked]:
            self._report(f"installed already: {', '.join(present)}")

    def _learn_from_failure(self, package: Package, failure: BuildFailure) -> None:
        if failure.needs_torch:
            self._report(f"the build of {package} needs torch, so it comes after torch")
        elif self._locker.pass_over_sdists(package.name):
            self._report(f"{package}, of the record's day, does not build here, so another release is taken")
            return
        else:
            self._report(f"{package} does not build in isolation, so it comes after the other packages")
        self._locker.provider.learn_late(package, needs_torch=failure.needs_torch)

    def _replace(self, staged: Sequence[Staged], remove: Collection[str] = ()) -> None:
        """Take packages out and put others in. The next install removes the halves that a failure leaves."""
        environment, started = self._environment, time.monotonic()
        trees = [tree for tree, _ in staged]
        coming = [tree.package.name for tree in trees]
        if not (names := {*remove, *coming}):
            return
        leaving = environment.own(names)
        _check_the_way([dist for dist in leaving if not dist.needs_its_installer], trees, environment)
        with environment.changing():
            if foreign := [dist.installed.name for dist in leaving if dist.needs_its_installer]:
                self._stager.installer.uninstall(foreign)
                environment.read()
            environment.remove(names)
            for tree, receipt in staged:
                place(tree, environment.interpreter, receipt)
        environment.read()
        if coming:
            self._report(f"installed {abridged(coming)} in {time.monotonic() - started:.1f} s")
        try:
            compile_later(trees, environment.interpreter)
        except OSError as error:
            self._report(Code.CACHE_UNUSABLE.note(f"the store gets no bytecode: {error.strerror}"))

    def _build_from_source(self, package: Package, lock: Lock) -> bool:
        """Install one late package. True if its metadata calls for another lock."""
        provider, torch = self._locker.provider, self._environment.installed.get("torch")
        if (package.line, torch) in self._done:
            return False
        self._done.add((package.line, torch))
        try:
            built = self._builder(lock.plan, package).build()
        except InstallError as failure:
            raise with_nearest_wheel(failure, package, provider.resolver) from None
        if isinstance(built, Staged):
            self._replace([built])
            built = built.tree.package
        return provider.learn_metadata(package, built)

    def _run_the_installer(self, lock: Lock) -> bool:
        """Have it install the unresolved lines. True if they need more of the stack than is chosen."""
        environment, before = self._environment, self._environment.installed
        environment.claim.is_whole = False
        self._stager.installer.install([*lock.holding, *lock.unresolved], environment.claim.scratch)
        environment.claim.is_whole = True
        environment.read()

        others = {name: package for name, package in environment.installed.items() if not in_stack(name)}
        roots = [line.dependency for line in lock.unresolved if not in_stack(line.name)]
        roots += [Dependency(name) for name in others if others[name] != before.get(name)]
        dependencies = installed_dependencies(roots, others, lock.plan.worker)
        unchosen = set(NEEDING_TORCH) - lock.plan.chosen_names
        return self._locker.learn_dependencies([needed for needed in dependencies if needed.name in unchosen])


def _check_the_way(leaving: Sequence[Distribution], coming: Sequence[Tree], environment: Environment) -> None:
    """Raise InstallError, while the old packages are whole, for a change that would stop halfway."""
    for dist in leaving:
        if link := linked_folder(dist.info):
            name = dist.installed.name
            raise InstallError(f"{link} is a link, so {name} is not replaced", "remove it, and run again")
    site = environment.interpreter.target
    shortage = sum(room_for(tree, site) for tree in coming) - shutil.disk_usage(site).free
    if shortage > 0:
        shortage -= sum(room_freed_by(dist.info) for dist in leaving)
    if shortage > 0:
        message = f"the disk of {site} lacks {size_text(shortage)} for the new packages"
        raise InstallError(message, "free it, and run again")
