"""Carrying a lock out: fetch everything, change the environment, compile, and run the task's installer."""

from __future__ import annotations

import contextlib
import shutil
import time
from pathlib import Path
from typing import Mapping, Sequence

import attrs

from agent_torch.downloads.progress import size_text
from agent_torch.downloads.store import Store
from agent_torch.downloads.unpacked import compile_later
from agent_torch.environment.claim import Claim
from agent_torch.environment.distributions import Distribution
from agent_torch.environment.removal import linked_folder, room_freed_by
from agent_torch.environment.site import Environment
from agent_torch.environment.trees import place, room_for
from agent_torch.environment.uv import BuildFailure
from agent_torch.facts.releases import python_supported
from agent_torch.facts.stack import NEEDING_TORCH, in_stack
from agent_torch.install.builder import SourceBuilder
from agent_torch.install.changes import diff
from agent_torch.install.staging import Staged, Stager
from agent_torch.lock.indexes import expanded
from agent_torch.lock.locker import Locker
from agent_torch.lock.nearest import with_nearest_wheel
from agent_torch.lock.planner import chosen_names
from agent_torch.lock.result import Lock, Package
from agent_torch.model.choice import Source
from agent_torch.model.credentials import user_info_in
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
        environment: Environment,
        claim: Claim,
        locker: Locker,
        settings: Settings,
        environ: Mapping[str, str],
        report: Report,
        lock: Lock,
    ) -> None:
        super().__init__()
        self._environment, self._claim, self._locker = environment, claim, locker
        self._settings, self._environ, self._report = settings, environ, report
        self._installer = locker.indexes.installer
        # A server's credentials are found in the addresses that the settings name.
        named = [expanded(line.url or line.index) for line in lock.plan.lines]
        urls = [*locker.indexes.urls, *filter(user_info_in, named)]
        settings = attrs.evolve(settings, extra_index_url=(*settings.extra_index_url, *urls))
        store = self.enter_context(Store(settings, report, environment.interpreter))
        options = [line for line in lock.holding if line.is_options]
        day = max(locker.day, python_supported(lock.plan.worker)) if locker.day else None
        self._stager = Stager(
            store, locker.indexes, options, locker.cache.folder, claim.scratch, report, day, locker.granted
        )
        self._staged: dict[Package, Staged] = {}
        # What has no identity is installed afresh, but once.
        self._done: set[object] = set()
        self._has_begun = False

    def fetch(self, lock: Lock, *, only_assumed: bool = False) -> bool:
        """Stage all that the environment lacks, but for the late source builds. Nothing changes there."""
        for package in lock.builds:
            self._builder(package, lock).check_compilers()
        lacking = [package for package in self._lacking(lock) if package.is_assumed or not only_assumed]
        provider, has_learned = self._locker.provider, False
        # What was built against torch before would only fail in isolation again.
        for package in (package for package in lacking if not package.wheel):
            if lock.plan.choice and self._builder(package, lock).is_kept:
                provider.learn_late(package, needs_torch=True)
                return True
        for package, result in self._stager.fetch(lacking).items():
            if isinstance(result, BuildFailure):
                self._learn_from_failure(package, result)
                return True
            self._staged[package] = result
            has_learned |= provider.learn_metadata(package, result.tree.package)
        return has_learned

    def apply(self, lock: Lock) -> bool:
        """Change the environment to what has been fetched."""
        environment = self._environment
        changes, lacking = diff(lock, environment.installed), self._lacking(lock)
        if not self._has_begun:
            self._tell_what_stays(lock, lacking)
        self._has_begun = True
        leaving = changes.remove.union(package.name for package in lacking)
        if outdated := sorted(filter(self._is_own_stack, leaving)):
            old = ", ".join(f"{name} {environment.installed[name].version}" for name in outdated)
            self._report(f"replacing or removing {old}")
        self._replace(changes.remove, [self._staged[package] for package in lacking])
        self._done.update(package.line for package in lacking)

        # What a source build needs in its turn may change torch, and so comes before the installer's lines.
        lessons = [self._build_from_source(package, lock) for package in changes.builds]
        if any(lessons):
            return True
        if not lock.unresolved:
            return False
        self._claim.is_whole = False
        self._installer.install([*lock.holding, *lock.unresolved], self._claim.scratch)
        self._claim.is_whole = True
        before = environment.installed
        environment.read()
        brought = [name for name, package in environment.installed.items() if package != before.get(name)]
        return self._locker.learn_dependencies(self._unmet_dependencies(lock, brought))

    def _lacking(self, lock: Lock) -> list[Package]:
        install = diff(lock, self._environment.installed).install
        return [package for package in install if package.source or package.line not in self._done]

    def _is_own_stack(self, name: str) -> bool:
        present = self._environment.installed.get(name)
        return in_stack(name) and present is not None and not present.inherited

    def _tell_what_stays(self, lock: Lock, lacking: Sequence[Package]) -> None:
        coming = {package.name for package in (*lacking, *lock.builds)}
        locked = {package.name for package in lock.packages} - coming
        chosen = [candidate for candidate in lock.plan.candidates if candidate.source is not Source.INSTALLED]
        if present := [str(candidate) for candidate in chosen if candidate.name in locked]:
            self._report(f"installed already: {', '.join(present)}")

    def _learn_from_failure(self, package: Package, failure: BuildFailure) -> None:
        if not failure.needs_torch and self._locker.pass_over_sdists(package.name):
            self._report(f"{package}, of the record's day, does not build here, so another release is taken")
            return
        self._locker.provider.learn_late(package, needs_torch=failure.needs_torch)
        if failure.needs_torch:
            self._report(f"the build of {package} needs torch, so it comes after torch")
        else:
            self._report(f"{package} does not build in isolation, so it comes after the other packages")

    def _replace(self, remove: frozenset[str], staged: Sequence[Staged]) -> None:
        """Take packages out and put others in. The next install removes the halves that a failure leaves."""
        environment, started = self._environment, time.monotonic()
        coming = [tree.package.name for tree, _ in staged]
        leaving = environment.own({*remove, *coming})
        if not (leaving or staged):
            return
        foreign = [found for found in leaving if _needs_its_installer(found.info)]
        self._check_the_way([found for found in leaving if found not in foreign], staged)

        self._claim.is_whole = False
        if foreign:
            self._installer.uninstall([found.installed.name for found in foreign])
            environment.read()
        environment.remove({*remove, *coming})
        with environment.changing():
            for tree, receipt in staged:
                place(tree, environment.interpreter, receipt)
        self._claim.is_whole = True
        environment.read()
        if coming:
            self._report(f"installed {abridged(coming)} in {time.monotonic() - started:.1f} s")
        try:
            compile_later([tree for tree, _ in staged], environment.interpreter)
        except OSError as error:
            self._report(Code.CACHE_UNUSABLE.note(f"the store gets no bytecode: {error.strerror}"))

    def _check_the_way(self, leaving: Sequence[Distribution], staged: Sequence[Staged]) -> None:
        """Raise InstallError, while the old packages are whole, for a change that would stop halfway."""
        for found in leaving:
            if link := linked_folder(found.info):
                name = found.installed.name
                raise InstallError(f"{link} is a link, so {name} is not replaced", "remove it, and run again")
        site = self._environment.interpreter.target
        shortage = sum(room_for(tree, site) for tree, _ in staged) - shutil.disk_usage(site).free
        if shortage > 0:
            shortage -= sum(room_freed_by(found.info) for found in leaving)
        if shortage > 0:
            raise InstallError(
                f"the disk of {site} lacks {size_text(shortage)} for the new packages",
                "free it, and run again",
            )

    def _build_from_source(self, package: Package, lock: Lock) -> bool:
        """Install one late package. True if its metadata calls for another lock."""
        torch = self._environment.installed.get("torch")
        if (package.line, torch) in self._done:
            return False
        try:
            result = self._builder(package, lock).staged()
        except InstallError as failure:
            raise with_nearest_wheel(failure, package, self._locker.provider.resolver) from None
        self._done.add((package.line, torch))
        if isinstance(result, Staged):
            self._replace(frozenset(), [result])
        built = result.tree.package if isinstance(result, Staged) else result
        return self._locker.provider.learn_metadata(package, built)

    def _builder(self, package: Package, lock: Lock) -> SourceBuilder:
        return SourceBuilder(
            package=package,
            plan=lock.plan,
            settings=self._settings,
            environ=self._environ,
            environment=self._environment,
            stager=self._stager,
            report=self._report,
        )

    def _unmet_dependencies(self, lock: Lock, brought: Sequence[str]) -> list[Dependency]:
        """Find what the installer's packages need of the stack, and the plan has not chosen."""
        plan = lock.plan
        others = {
            name: package for name, package in self._environment.installed.items() if not in_stack(name)
        }
        roots = [*(line.dependency for line in lock.unresolved if line.name), *map(Dependency, brought)]
        dependencies = installed_dependencies(
            [root for root in roots if not in_stack(root.name)], others, plan.worker
        )
        unchosen = set(NEEDING_TORCH) - chosen_names(plan)
        return [dependency for dependency in dependencies if dependency.name in unchosen]


def _needs_its_installer(info: Path) -> bool:
    """Whether it is an egg, or a seed that virtualenv has linked in. We do not know how to remove those."""
    return info.suffix != ".dist-info" or (info.is_symlink() and info.with_suffix(".virtualenv").exists())
