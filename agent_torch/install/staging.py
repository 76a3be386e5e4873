"""Getting each package into its installed form, outside the environment."""

from __future__ import annotations

import tempfile
from datetime import date
from pathlib import Path
from typing import Mapping, NamedTuple, Sequence

import attrs

from agent_torch.downloads.store import Store, Stored
from agent_torch.environment.installer import requirements_file
from agent_torch.environment.trees import Tree, read_tree
from agent_torch.environment.uv import BuildFailure, UvError, run_uv
from agent_torch.lock.dating import end_of
from agent_torch.lock.indexes import Indexes
from agent_torch.lock.provider import folder_at
from agent_torch.lock.resolver import NO_TORCH
from agent_torch.lock.result import Package
from agent_torch.model.credentials import has_secrets, without_user_info
from agent_torch.model.errors import InstallError
from agent_torch.model.findings import Code, Report
from agent_torch.model.line import Line, Option, hash_options, option_line, requirement_line
from agent_torch.model.wheel import Receipt

_NOT_FOR_ONE_PACKAGE = ("--no-deps", "--resolution")


class Staged(NamedTuple):
    """A package that is ready to be placed in an environment."""

    tree: Tree
    receipt: Receipt


@attrs.define
class Stager:
    """Stages packages: a wheel from the store, the rest by uv, and what uv cannot by the task's installer.

    cache: uv's own, which keeps what it builds of an sdist or a checkout.
    options: the list's lines that tell the task's installer where packages are.
    day: whose tools build a source package.
    build_limits: constraints that keep what the source builds of the list's time took for granted.
    """

    store: Store
    indexes: Indexes
    options: Sequence[Line]
    cache: Path
    scratch: Path
    report: Report
    day: date | None = None
    build_limits: Sequence[Line] = ()
    _failed_as_of: set[Line] = attrs.field(factory=set, init=False)
    _staged: dict[tuple[Line, str], Staged] = attrs.field(factory=dict, init=False)

    def fetch(self, packages: Sequence[Package]) -> dict[Package, Staged | BuildFailure]:
        """Stage the packages, or tell why one does not build in isolation. Raises InstallError."""
        results: dict[Package, Staged | BuildFailure] = {}
        # Sources first: a failure there may change the lock, and they are small.
        for package in (package for package in packages if not _is_storable(package)):
            try:
                results[package] = self._staged_once(package, None)
            except BuildFailure as failure:
                return {package: failure}
        wheels = {package: package.wheel for package in packages if package.wheel and package not in results}
        new = [package for package in wheels if (package.line, package.source) not in self._staged]
        stored = self.store.fetch(wheels[package] for package in new)
        for package, wheel in wheels.items():
            results[package] = self._staged_once(package, stored.get(wheel))
        return results

    def built_as_of(self, package: Package) -> Tree | None:
        """Build a source package with the tools of the record's day. None if today's have to try."""
        if package.wheel or package.line in self._failed_as_of:
            return None
        cutoff = []
        if self.day and not self.indexes.cutoff:
            cutoff = [f"--exclude-newer={end_of(self.day)}", f"--exclude-newer-package={package.name}=false"]
        if not (cutoff or self.build_limits):
            return None
        try:
            return self._by_uv(package, *cutoff)
        except UvError:
            self._failed_as_of.add(package.line)
            return None

    def new_prefix(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def uv_command(self, package: Package, prefix: Path, limits: Sequence[Line], *more: Line) -> list[str]:
        """Make the arguments with which uv installs one package. ``limits`` hold for its build."""
        lines = [*self.indexes.options(), *more, _locked_line(package)]
        command = ["pip", "install", "--no-deps", f"--python={self.indexes.installer.python}"]
        command += [flag for flag in self.indexes.switches if not flag.startswith(_NOT_FOR_ONE_PACKAGE)]
        command += [f"--config-setting={value}" for value in package.line.values("--config-settings")]
        command += [f"--build-constraints={requirements_file(limits, self.scratch)}", f"--prefix={prefix}"]
        return [*command, "-r", requirements_file(lines, self.scratch)]

    def uv_environ(self, package: Package) -> Mapping[str, str]:
        environ = {name: value for name, value in self.indexes.environ().items() if name != "UV_LINK_MODE"}
        if package.line.index:
            # The first index that has a project supplies it, and the hash holds it to the locked file.
            environ["UV_INDEX"] = self.indexes.authorized(package.line.index)
        return environ

    def by_the_installer(self, package: Package) -> Tree:
        prefix, index = self.new_prefix(), package.line.index
        own = [option_line(Option("--index-url", self.indexes.authorized(index)))] if index else self.options
        self.indexes.installer.install_aside([*own, _locked_line(package)], prefix, self.scratch)
        return read_tree(prefix)

    def _staged_once(self, package: Package, stored: Stored | None) -> Staged:
        key = (package.line, package.source)
        if key not in self._staged:
            self._staged[key] = self._from_store(package, stored) if stored else self._from_elsewhere(package)
        return self._staged[key]

    def _from_store(self, package: Package, stored: Stored) -> Staged:
        allowed = [digest.lower() for digest in package.line.values("--hash")]
        if allowed and f"sha256:{stored.sha256}" not in allowed:
            raise InstallError(
                f"{stored.path.name} has the hash sha256:{stored.sha256}, which the list lacks"
            )
        receipt = self.store.receipt_for(stored, package.origin)
        if stored.tree:
            return Staged(stored.tree, receipt)
        local = attrs.evolve(package, line=requirement_line(package.name, url=stored.path.as_uri()))
        return Staged(self._by_uv(local), receipt)

    def _from_elsewhere(self, package: Package) -> Staged:
        try:
            tree = self.built_as_of(package) or self._by_uv(package)
        except BuildFailure:
            raise
        except UvError as failure:
            if not self.indexes.installer.can_take_over:
                raise InstallError(f"cannot get {package}: {failure.message}") from None
            self.report(Code.INDEX_FALLBACK.note(f"pip will try to get {package}: {failure.message}"))
            tree = self.by_the_installer(package)
        return Staged(tree, Receipt(source=package.source, origin=package.origin))

    def _by_uv(self, package: Package, *flags: str) -> Tree:
        url, prefix = package.line.url, self.new_prefix()
        # A folder's wheel is never kept, and nor is a URL's query. Wheels are the store's business.
        is_kept = not (package.wheel or folder_at(url) or has_secrets(without_user_info(url)))
        cache = [f"--cache-dir={self.cache}", "--link-mode=copy"] if is_kept else ["--no-cache"]
        command = [*self.uv_command(package, prefix, [NO_TORCH, *self.build_limits]), *cache, *flags]
        run_uv(command, self.uv_environ(package), folder=self.indexes.installer.folder)
        return read_tree(prefix)


def _is_storable(package: Package) -> bool:
    """Whether it is a wheel that we can verify."""
    if package.wheel is None or package.wheel.is_sdist:
        return False
    return all(digest.startswith("sha256:") for digest in package.line.values("--hash"))


def _locked_line(package: Package) -> Line:
    """Hold a release to the file that was locked."""
    line = package.line
    if line.url:
        return requirement_line(package.name, url=line.url, options=line.hashes) if package.wheel else line
    hashes = line.hashes or hash_options(filter(None, [package.source]))
    return requirement_line(package.name, line.versions, options=hashes)
