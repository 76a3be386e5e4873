"""Getting each package into its installed form, outside the environment."""

from __future__ import annotations

import contextlib
import tempfile
from pathlib import Path
from typing import Mapping, NamedTuple, Sequence

import attrs

from agent_torch.downloads.store import Store, Stored
from agent_torch.environment.installer import requirements_file
from agent_torch.environment.site import Environment
from agent_torch.environment.trees import Tree, read_tree
from agent_torch.environment.uv import BuildFailure, UvError, run_uv
from agent_torch.facts.releases import python_supported
from agent_torch.lock.dating import end_of
from agent_torch.lock.indexes import expanded
from agent_torch.lock.locker import Locker
from agent_torch.lock.provider import folder_at
from agent_torch.lock.resolver import NO_TORCH
from agent_torch.lock.result import Lock, Package
from agent_torch.model.credentials import is_signed, user_info_in
from agent_torch.model.errors import InstallError
from agent_torch.model.findings import Code, Report
from agent_torch.model.line import Line, Option, hash_options, option_line, requirement_line
from agent_torch.model.settings import Settings
from agent_torch.model.wheel import Receipt

_NOT_FOR_ONE_PACKAGE = ("--no-deps", "--resolution")


class Staged(NamedTuple):
    """A package that is ready to be placed in an environment."""

    tree: Tree
    receipt: Receipt


class Stager(contextlib.ExitStack):
    """Stages packages: a wheel from the store, the rest by uv, and what uv cannot by the task's installer.

    cache: uv's own, which keeps what it builds of an sdist or a checkout.
    day: whose tools build a source package.
    """

    def __init__(
        self, lock: Lock, locker: Locker, environment: Environment, settings: Settings, report: Report
    ) -> None:
        super().__init__()
        self.indexes, self.installer = locker.indexes, locker.indexes.installer
        self.cache, self.scratch, self._report = locker.cache.folder, environment.claim.scratch, report
        self.day = max(locker.day, python_supported(lock.plan.worker)) if locker.day else None
        # A server's credentials are found in the addresses that the settings name.
        named = [expanded(url) for line in lock.plan.lines for url in (line.url, line.index)]
        urls = (*settings.extra_index_url, *self.indexes.urls, *filter(user_info_in, named))
        settings = attrs.evolve(settings, extra_index_url=urls)
        self.store = self.enter_context(Store(settings, report, environment.interpreter))
        self._options = [line for line in lock.holding if line.is_options]
        self._build_limits = locker.granted
        self._failed_as_of: set[Line] = set()
        self._staged: dict[tuple[Line, str], Staged] = {}

    def stage_all(self, packages: Sequence[Package]) -> list[Staged]:
        """Stage packages, and download the wheels among them together. Raises InstallError."""
        new = [package for package in packages if (package.line, package.source) not in self._staged]
        wheels = {package.wheel: package for package in filter(is_storable, new) if package.wheel}
        for wheel, stored in self.store.fetch(wheels).items():
            package = wheels[wheel]
            self._staged[package.line, package.source] = self._from_store(package, stored)
        return list(map(self.stage, packages))

    def stage(self, package: Package) -> Staged:
        """Stage a package once, without the store. Raises InstallError, or BuildFailure in isolation."""
        key = (package.line, package.source)
        if key not in self._staged:
            receipt = Receipt(package.source, origin=package.origin)
            self._staged[key] = Staged(self._installed_aside(package), receipt)
        return self._staged[key]

    def built_as_of(self, package: Package) -> Tree | None:
        """Build a source package with the tools of the record's day. None if today's have to try."""
        if package.wheel or package.line in self._failed_as_of:
            return None
        cutoff = []
        if self.day and not self.indexes.cutoff:
            cutoff = [f"--exclude-newer={end_of(self.day)}", f"--exclude-newer-package={package.name}=false"]
        elif not self._build_limits:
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
        command = ["pip", "install", "--no-deps", f"--python={self.installer.python}"]
        command += [flag for flag in self.indexes.switches if not flag.startswith(_NOT_FOR_ONE_PACKAGE)]
        command += [f"--config-setting={value}" for value in package.line.values("--config-settings")]
        command += [f"--build-constraints={requirements_file(limits, self.scratch)}", f"--prefix={prefix}"]
        return [*command, "-r", requirements_file(lines, self.scratch)]

    def uv_environ(self, package: Package) -> Mapping[str, str]:
        environ = {name: value for name, value in self.indexes.environ().items() if name != "UV_LINK_MODE"}
        # A uv that is killed leaves what it has unpacked, and the next install removes only our own folder.
        environ["TMPDIR"] = str(self.scratch)
        if package.line.index:
            # The first index that has a project supplies it, and the hash holds it to the locked file.
            environ["UV_INDEX"] = self.indexes.authorized(package.line.index)
        return environ

    def by_the_installer(self, package: Package) -> Tree:
        prefix, index = self.new_prefix(), package.line.index
        own = [option_line(Option("--index-url", self.indexes.authorized(index)))] if index else self._options
        self.installer.install_aside([*own, _locked_line(package)], prefix, self.scratch)
        return read_tree(prefix)

    def _from_store(self, package: Package, stored: Stored) -> Staged:
        found, allowed = f"sha256:{stored.sha256}", package.line.values("--hash")
        if allowed and found not in map(str.lower, allowed):
            raise InstallError(f"{stored.path.name} has the hash {found}, which the list lacks")
        local = attrs.evolve(package, line=requirement_line(package.name, url=stored.path.as_uri()))
        return Staged(stored.tree or self._by_uv(local), self.store.receipt_for(stored, package.origin))

    def _installed_aside(self, package: Package) -> Tree:
        try:
            return self.built_as_of(package) or self._by_uv(package)
        except BuildFailure:
            raise
        except UvError as failure:
            if not self.installer.can_take_over:
                raise InstallError(f"cannot get {package}: {failure.message}") from None
            self._report(Code.INDEX_FALLBACK.note(f"pip will try to get {package}: {failure.message}"))
            return self.by_the_installer(package)

    def _by_uv(self, package: Package, *flags: str) -> Tree:
        url, prefix = package.line.url, self.new_prefix()
        # A folder's wheel is never kept, and nor is a URL's query. Wheels are the store's business.
        is_kept = not (package.wheel or folder_at(url) or is_signed(url))
        cache = [f"--cache-dir={self.cache}", "--link-mode=copy"] if is_kept else ["--no-cache"]
        command = [*self.uv_command(package, prefix, [NO_TORCH, *self._build_limits]), *cache, *flags]
        run_uv(command, self.uv_environ(package), folder=self.installer.folder)
        return read_tree(prefix)


def is_storable(package: Package) -> bool:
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
