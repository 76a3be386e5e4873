"""Building a package against the environment's torch.

uv builds it in isolation, with the tools that it declares, and the environment behind those on its path.
"""

from __future__ import annotations

import functools
import hashlib
import json
import os
import shutil
import time
from pathlib import Path
from typing import Mapping

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.environment.distributions import text_if_any
from agent_torch.environment.installer import requirements_file, run_program
from agent_torch.environment.site import Environment, is_met
from agent_torch.environment.trees import read_tree
from agent_torch.environment.uv import run_uv, uv_program
from agent_torch.facts.releases import granted_on, releases
from agent_torch.facts.source_builds import Recipe, recipes
from agent_torch.facts.stack import CHOSEN, NEEDING_TORCH
from agent_torch.install.staging import Staged, Stager
from agent_torch.install.toolchain import CompilerError, Toolchain, jobs_for
from agent_torch.lock.offers import only_releases
from agent_torch.lock.provider import folder_at
from agent_torch.lock.result import Package
from agent_torch.model.errors import InstallError
from agent_torch.model.findings import Code, Report
from agent_torch.model.line import Line, requirement_line
from agent_torch.model.requires import read_dependencies
from agent_torch.model.settings import Settings
from agent_torch.model.stand_in import StandIn, page_of
from agent_torch.model.versions import CPU, public_version
from agent_torch.model.wheel import Installed, Receipt
from agent_torch.plan import Plan
from agent_torch.record.line_syntax import parse_line

# In a folder that was built before, setuptools would take the objects of another torch for current.
_FRESH_BUILD = "[build]\nbuild_base = {}\n[build_ext]\nforce = 1\n"
_SITE_CUSTOMIZE = "import site\nfor folder in {!a}:\n    site.addsitedir(folder)\n"
_BUILD_FORMAT = 2


def _digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps([_BUILD_FORMAT, *facts], sort_keys=True).encode()).hexdigest()[:32]


def _is_within(version: Version | None, versions: str | None) -> bool:
    """Whether a version is known, and in a range of the facts. An empty range has none."""
    if version is None or not versions:
        return False
    return version in SpecifierSet(versions)


def make_of(torch: Installed) -> str:
    """Tell one torch from any other of its version. Its ``version.py`` has its commit."""
    description = text_if_any(Path(torch.folder or "", "torch", "version.py"))
    return _digest(str(torch.version), torch.cxx11_abi, description)


@attrs.define(kw_only=True, slots=False)
class SourceBuilder:
    """Builds one package from source, unless that is kept. ``environ`` has the task's variables."""

    package: Package
    plan: Plan
    settings: Settings
    environ: Mapping[str, str]
    environment: Environment
    stager: Stager
    report: Report
    _prefix: Path | None = attrs.field(default=None, init=False)

    def check_compilers(self) -> None:
        """Raise CompilerError, before torch is downloaded, for a source build that must fail."""
        if self.package.needs_torch and self._chosen_torch and not self.is_kept:
            self._compilers()

    @property
    def is_kept(self) -> bool:
        """Whether the environment or the store has it, for some make of the chosen torch."""
        if not self._key:
            return False
        present = self.environment.installed.get(self.package.name)
        if present and present.receipt and present.receipt.source == self._key:
            return True
        return self.stager.store.has_build(self._key)

    def staged(self) -> Staged | Installed:
        """Find it in the environment or the store, or build it. Raises InstallError."""
        package, torch = self.package, self.environment.installed.get("torch")
        if not package.needs_torch:
            return self._without_torch()
        if torch is None:
            raise InstallError(f"torch is needed to build {package}, and is not installed", "list torch too")
        receipt = Receipt(source=self._key, origin=package.origin, built_for=make_of(torch))
        if present := self._installed_with(receipt):
            self.report(f"built for this torch already: {present.name} {present.version}")
            return present
        is_stored = self.stager.store.has_build(self._key, receipt.built_for)
        is_complete = is_stored or not isinstance(self._compilers(), CompilerError)
        if not (self._key and is_complete):
            return Staged(read_tree(self._compile()), receipt._replace(source=""))
        tree = self.stager.store.built(self._key, receipt.built_for, package, self._compile)
        if tree and not self._prefix:
            self.report(
                f"reusing {tree.package.name} {tree.package.version}, which was built for {self._target}"
            )
        return Staged(tree or read_tree(self._compile()), receipt)

    def _installed_with(self, receipt: Receipt) -> Installed | None:
        """Find the package that was made of the same source for the same torch, from any address."""
        for present in self.environment.installed.values() if self._key else ():
            if present.receipt and present.receipt._replace(origin=receipt.origin) == receipt:
                return present
        return None

    def _without_torch(self) -> Staged:
        """Build what has failed in isolation, beside the list's packages. pip may have its own way."""
        package = self.package
        receipt = Receipt(source=package.source, origin=package.origin)
        if tree := self.stager.built_as_of(package):
            return Staged(tree, receipt)
        if self.stager.indexes.installer.can_take_over:
            return Staged(self.stager.by_the_installer(package), receipt)
        return Staged(read_tree(self._run({})), receipt)

    @functools.cached_property
    def _toolchain(self) -> Toolchain:
        return Toolchain(self._torch.backend or CPU, self.plan.worker, self.environ)

    @property
    def _chosen_torch(self) -> Installed | None:
        """The plan's torch, if the choice tells its back end."""
        build = self.plan.build
        if build is None or build.backend is None:
            return None
        return Installed(name="torch", version=build.version, backend=build.backend)

    @property
    def _torch(self) -> Installed:
        unknown = Installed(name="torch", version=Version("0"))
        return self._chosen_torch or self.environment.installed.get("torch", unknown)

    @functools.cached_property
    def _key(self) -> str:
        """A digest of all that bears on the result. Empty for a folder, which may read files elsewhere."""
        line, worker = self.package.line, self.plan.worker
        if not self.package.source:
            return ""
        source = (self.package.source, line.url.partition("#")[2], line.values("--config-settings"))
        system = (worker.os, worker.arch, worker.glibc, worker.macos, worker.python_name)
        torch = (self._torch.version.public, str(self._toolchain.backend))
        return _digest(
            source, torch, system, self._toolchain.variables(self._recipe), bool(self._lacking_compiler)
        )

    @functools.cached_property
    def _lacking_compiler(self) -> CompilerError | None:
        """The lack of a GPU compiler, for a source that may or may not want one."""
        if self.package.name in recipes() or not (self.package.source and self._toolchain.vendor):
            return None
        try:
            self._toolchain.gpu_compiler(self.package, self._recipe)
        except CompilerError as error:
            return error
        return None

    @property
    def _target(self) -> str:
        details = [str(self._toolchain.backend), *self._toolchain.targets]
        return f"torch {self._torch.version.public} ({', '.join(details)})"

    @property
    def _is_pure(self) -> bool:
        """Whether the facts say that this release has no compiled code."""
        facts = CHOSEN.get(self.package.name)
        return facts is not None and _is_within(self.package.version, facts.pure)

    @property
    def _recipe(self) -> Recipe:
        recipe = recipes().get(self.package.name, Recipe())
        # Its variables would switch on the compiled code of another distribution of the same source.
        if self._is_pure:
            return recipe._replace(variables={})
        if self._may_fetch_itself(recipe):
            return recipe._replace(variables={**recipe.variables, "any": {}})
        return recipe

    def _may_fetch_itself(self, recipe: Recipe) -> bool:
        """Whether its setup.py may fetch a wheel. A checkout would get a release's for its own code."""
        line, is_firewalled = self.package.line, self.settings.offline or self.settings.extensions_url
        if line.url or is_firewalled:
            return False
        return _is_within(line.pin, recipe.fetches_itself)

    def _compilers(self) -> Mapping[str, str] | CompilerError:
        """Find the compilers, as variables. Raises CompilerError, or returns one that is no bar."""
        package, toolchain, recipe = self.package, self._toolchain, self._recipe
        is_known = package.name in recipes()
        if self._is_pure:
            return {}
        if recipe.needs_gpu and not toolchain.vendor:
            raise CompilerError(
                f"{package} builds only against a CUDA or ROCm torch, and this worker gets {self._target}",
                "use a worker with a GPU, or take the package out of the list",
            )
        if is_known:
            toolchain.check_cxx(package)
        if not toolchain.vendor:
            return {}
        try:
            return toolchain.gpu_compiler(package, recipe)
        except CompilerError as error:
            if is_known and not recipe.gpu_code_is_optional:
                raise
            folder = folder_at(package.line.url)
            has_gpu_code = is_known or (folder and "CUDAExtension" in text_if_any(folder / "setup.py"))
            return error if has_gpu_code else {}

    def _compile(self) -> Path:
        """Compile it, once, and return the prefix that it is installed under."""
        if self._prefix:
            return self._prefix
        compilers, recipe, started = self._compilers(), self._recipe, time.monotonic()
        if isinstance(compilers, CompilerError):
            message = f"{self.package} may get no GPU code, or fail to build: {compilers}"
            self.report(Code.IDLE_ACCELERATOR.warning(message))
            # The recipe's variables would demand the GPU code.
            compilers, recipe = {}, recipe._replace(variables={})
        elif self._lacking_compiler:
            message = f"any GPU code of {self.package} is left out: {self._lacking_compiler}"
            self.report(Code.LINE_UNCHECKED.note(message))
        variables = {**self._toolchain.variables(recipe, jobs_for(recipe.gb_per_job)), **compilers}
        self.report(f"building {self.package} for {self._target}, with MAX_JOBS={variables.get('MAX_JOBS')}")
        try:
            self._prefix = self._run(variables)
        except InstallError as error:
            raise InstallError(
                f"{self.package} did not build for {self._target}: {error.message}",
                "pin a torch that it supports; if a compiler was killed, set MAX_JOBS lower",
            ) from None
        self.report(f"built {self.package} in {time.monotonic() - started:.0f} s")
        return self._prefix

    def _run(self, variables: Mapping[str, str]) -> Path:
        stager, interpreter = self.stager, self.environment.interpreter
        prefix, startup, tools = stager.new_prefix(), stager.new_prefix(), self._tools()
        sites = [str(tools), *(folder for folder in interpreter.path if folder.endswith("-packages"))]
        (startup / "sitecustomize.py").write_text(_SITE_CUSTOMIZE.format(sites), encoding="ascii")
        (startup / "setup.cfg").write_text(_FRESH_BUILD.format(startup / "build"), encoding="utf-8")
        page, limits = self._stack_for_builds(startup)
        programs = [tools / "bin", Path(interpreter.executable).parent, self._path]
        environ = {
            **stager.uv_environ(self.package),
            **variables,
            "PATH": os.pathsep.join(map(str, programs)),
            "PYTHONPATH": str(startup),
            "TMPDIR": str(stager.scratch),
            "DIST_EXTRA_CONFIG": str(startup / "setup.cfg"),
        }
        # uv's cache would give a wheel that was built for any torch.
        command = [uv_program(), *stager.uv_command(self.package, prefix, limits, page), "--no-cache"]
        run_program("uv", command, environ, folder=stager.indexes.installer.folder)
        return prefix

    def _stack_for_builds(self, startup: Path) -> tuple[Line, list[Line]]:
        """Offer empty wheels to a source build that declares the stack, whichever release it asks for."""
        installed = self.environment.installed
        stack = [StandIn(name, installed[name].version) for name in NEEDING_TORCH if name in installed]
        # A setup.py that asks for torch's version by its metadata must find the real one first.
        for stand_in in stack:
            stand_in.unpack(startup)
        torches = {*releases(), *(public_version(found.version) for found in stack if found.name == "torch")}
        offers = [StandIn.outranking("torch", release) for release in sorted(torches)]
        others = [stand_in.line(self.stager.scratch) for stand_in in stack if stand_in.name != "torch"]
        caps = [
            requirement_line(cap.name, str(cap.range))
            for cap in (self.plan.choice.caps if self.plan.choice else ())
        ]
        # It gets one attempt, so an old pin elsewhere in the list must not limit it.
        if self.package.needs_torch and self.stager.day:
            caps += map(parse_line, granted_on(self.stager.day))
        limit = attrs.evolve(only_releases(torches, ()), constraint=False)
        return page_of(offers, self.stager.scratch), [limit, *others, *caps]

    @property
    def _path(self) -> str:
        return self.environ.get("PATH", os.defpath)

    def _tools(self) -> Path:
        """Install what a known package needs and does not declare, where it moves no pin."""
        folder, installed = self.stager.new_prefix(), self.environment.installed
        dependencies = read_dependencies(self._recipe.tools)
        # Without ninja, torch compiles one file at a time.
        if self.package.name in recipes() and not shutil.which("ninja", path=self._path):
            dependencies += read_dependencies(["ninja"])
        lacking = [dependency for dependency in dependencies if not is_met(dependency, installed)]
        if lacking:
            indexes = self.stager.indexes
            lines = [requirement_line(dependency.name, str(dependency.versions)) for dependency in lacking]
            path = requirements_file([*indexes.options(), *lines], self.stager.scratch)
            command = ["pip", "install", f"--python={indexes.installer.python}", f"--target={folder}"]
            command += [*indexes.switches, f"--cache-dir={self.stager.cache}", "-r", path]
            run_uv(command, indexes.environ(), folder=indexes.installer.folder)
        return folder
