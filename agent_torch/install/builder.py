"""Building a package against the environment's torch.

uv builds it in isolation, with the tools that it declares, and the environment behind those on its path.
"""

from __future__ import annotations

import functools
import hashlib
import json
import os
import time
from pathlib import Path
from typing import Mapping

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.environment.distributions import text_if_any
from agent_torch.environment.installer import requirements_file, run_program
from agent_torch.environment.site import Environment, is_met
from agent_torch.environment.trees import Tree, read_tree
from agent_torch.environment.uv import run_uv, uv_program
from agent_torch.facts.releases import granted_on, releases
from agent_torch.facts.source_builds import Recipe, recipes
from agent_torch.facts.stack import CHOSEN, NEEDING_TORCH
from agent_torch.install.staging import Staged, Stager
from agent_torch.install.toolchain import CompilerError, Toolchain, jobs_for
from agent_torch.lock.offers import only_releases
from agent_torch.lock.provider import folder_at
from agent_torch.lock.result import Package
from agent_torch.model.choice import Build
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
    """Whether a version is known, and in a range that the facts may lack."""
    if version is None or not versions:
        return False
    return version in SpecifierSet(versions)


def _make_of(torch: Installed) -> str:
    """Tell one torch from any other of its version. Its ``version.py`` has its commit."""
    assert torch.folder
    return _digest(str(torch.version), torch.cxx11_abi, text_if_any(torch.folder / "torch" / "version.py"))


@attrs.define(slots=False)
class SourceBuilder:
    """Builds one package from source, unless that is kept. ``environ`` has the task's variables."""

    stager: Stager
    environment: Environment
    settings: Settings
    environ: Mapping[str, str]
    report: Report
    plan: Plan
    package: Package
    _prefix: Path | None = attrs.field(default=None, init=False)

    def check_compilers(self) -> None:
        """Raise CompilerError, before torch is downloaded, for a source build that must fail."""
        is_chosen = isinstance(self._torch, Build)
        if self.package.needs_torch and is_chosen and not self.is_kept:
            self._require_compilers()

    @property
    def is_kept(self) -> bool:
        """Whether the environment or the store has it, for some make of the chosen torch."""
        return bool(self._installed_builds()) or self.stager.store.has_build(self._key)

    def build(self) -> Staged | Installed:
        """Find it in the environment or the store, or build it. Raises InstallError."""
        package, store, torch = self.package, self.stager.store, self.environment.installed.get("torch")
        if not package.needs_torch:
            return Staged(self._without_torch(), Receipt(package.source, origin=package.origin))
        if torch is None:
            raise InstallError(f"torch is needed to build {package}, and is not installed", "list torch too")
        make = _make_of(torch)
        if present := self._installed_builds().get(make):
            self.report(f"built for this torch already: {present.name} {present.version}")
            return present
        # What lacks its GPU code is not kept.
        would_lack_it = self._loses_gpu_code and not store.has_intact_build(self._key, make)
        key = "" if would_lack_it else self._key
        tree = store.built(key, make, package, self._compile)
        if not self._prefix:
            release = f"{tree.package.name} {tree.package.version}"
            self.report(f"reusing {release}, which was built for {self._target}")
        return Staged(tree, Receipt(key, origin=package.origin, built_for=make))

    def _installed_builds(self) -> dict[str, Installed]:
        """Find the packages that were made of the same source, from any address, by their make of torch."""
        installed = self.environment.installed.values() if self._key else ()
        receipts = {package.receipt: package for package in installed if package.receipt}
        return {receipt.built_for: receipts[receipt] for receipt in receipts if receipt.source == self._key}

    def _without_torch(self) -> Tree:
        """Build what has failed in isolation, beside the list's packages. pip may have its own way."""
        if tree := self.stager.built_as_of(self.package):
            return tree
        if self.stager.installer.can_take_over:
            return self.stager.by_the_installer(self.package)
        return read_tree(self._run({}))

    @property
    def _torch(self) -> Build | Installed:
        """The plan's torch if the choice tells its back end, or else the environment's."""
        build, unknown = self.plan.build, Installed(name="torch", version=Version("0"))
        return build if build and build.backend else self.environment.installed.get("torch", unknown)

    @functools.cached_property
    def _toolchain(self) -> Toolchain:
        return Toolchain(self._torch.backend or CPU, self.plan.worker, self.environ)

    @property
    def _target(self) -> str:
        details = [str(self._toolchain.backend), *self._toolchain.targets]
        return f"torch {self._torch.version.public} ({', '.join(details)})"

    @functools.cached_property
    def _key(self) -> str:
        """A digest of all that bears on the result. Empty for a folder, which may read files elsewhere."""
        line, worker = self.package.line, self.plan.worker
        if not self.package.source:
            return ""
        source = (self.package.source, line.url.partition("#")[2], line.values("--config-settings"))
        system = (worker.os, worker.arch, worker.glibc, worker.macos, worker.python_name)
        torch = (self._torch.version.public, str(self._toolchain.backend))
        # An unknown source may or may not want a GPU compiler, so its builds with and without one are kept.
        fault = None if self._is_known else self._gpu_compiler_fault
        return _digest(source, torch, system, self._toolchain.variables(self._recipe), bool(fault))

    @property
    def _is_known(self) -> bool:
        return self.package.name in recipes()

    @property
    def _is_pure(self) -> bool:
        """Whether the facts say that this release has no compiled code."""
        facts = CHOSEN.get(self.package.name)
        return _is_within(self.package.version, facts.pure if facts else None)

    @property
    def _recipe(self) -> Recipe:
        recipe, line = recipes().get(self.package.name, Recipe()), self.package.line
        # Its variables would switch on the compiled code of another distribution of the same source.
        if self._is_pure:
            return recipe._replace(variables={})
        # Its setup.py may fetch a wheel, but a checkout would get a release's for its own code.
        if line.url or self.settings.offline or self.settings.extensions_url:
            return recipe
        if _is_within(line.pin, recipe.fetches_itself):
            return recipe._replace(variables={**recipe.variables, "any": {}})
        return recipe

    @functools.cached_property
    def _gpu_compiler_fault(self) -> CompilerError | None:
        try:
            self._gpu_compiler()
        except CompilerError as error:
            return error
        return None

    def _gpu_compiler(self) -> Mapping[str, str]:
        return {} if self._is_pure else self._toolchain.gpu_compiler(self.package, self._recipe)

    @property
    def _loses_gpu_code(self) -> bool:
        """Whether it is known to have GPU code, and there is no compiler for that."""
        if self._gpu_compiler_fault is None:
            return False
        folder = folder_at(self.package.line.url)
        return self._is_known or "CUDAExtension" in (text_if_any(folder / "setup.py") if folder else "")

    def _require_compilers(self) -> None:
        """Raise CompilerError for a known package that lacks a compiler which it cannot do without."""
        package, recipe = self.package, self._recipe
        if self._is_pure or not self._is_known:
            return
        if recipe.needs_gpu and not self._toolchain.vendor:
            raise CompilerError(
                f"{package} builds only against a CUDA or ROCm torch, and this worker gets {self._target}",
                "use a worker with a GPU, or take the package out of the list",
            )
        self._toolchain.check_cxx(package)
        if not recipe.gpu_code_is_optional:
            self._gpu_compiler()

    def _compile(self) -> Path:
        """Compile it, once, and return the prefix that it is installed under."""
        if self._prefix:
            return self._prefix
        self._require_compilers()
        package, recipe, fault = self.package, self._recipe, self._gpu_compiler_fault
        if self._loses_gpu_code:
            message = f"{package} may get no GPU code, or fail to build: {fault}"
            self.report(Code.IDLE_ACCELERATOR.warning(message))
            # The recipe's variables would demand the GPU code.
            recipe = recipe._replace(variables={})
        elif fault and package.source:
            self.report(Code.LINE_UNCHECKED.note(f"any GPU code of {package} is left out: {fault}"))
        variables = self._toolchain.variables(recipe, jobs_for(recipe.gb_per_job))
        variables.update({} if fault else self._gpu_compiler())
        self.report(f"building {package} for {self._target}, with MAX_JOBS={variables.get('MAX_JOBS')}")
        started = time.monotonic()
        try:
            self._prefix = self._run(variables)
        except InstallError as error:
            raise InstallError(
                f"{package} did not build for {self._target}: {error.message}",
                "pin a torch that it supports; if a compiler was killed, set MAX_JOBS lower",
            ) from None
        self.report(f"built {package} in {time.monotonic() - started:.0f} s")
        return self._prefix

    def _run(self, variables: Mapping[str, str]) -> Path:
        stager, interpreter = self.stager, self.environment.interpreter
        prefix, startup, tools = stager.new_prefix(), stager.new_prefix(), self._tools()
        sites = [str(tools), *(folder for folder in interpreter.path if folder.endswith("-packages"))]
        (startup / "sitecustomize.py").write_text(_SITE_CUSTOMIZE.format(sites), encoding="ascii")
        (startup / "setup.cfg").write_text(_FRESH_BUILD.format(startup / "build"), encoding="utf-8")
        page, limits = self._stack_for_builds(startup)
        programs = [tools / "bin", Path(interpreter.executable).parent, self.environ.get("PATH", os.defpath)]
        environ = {
            **stager.uv_environ(self.package),
            **variables,
            "PATH": os.pathsep.join(map(str, programs)),
            "PYTHONPATH": str(startup),
            "DIST_EXTRA_CONFIG": str(startup / "setup.cfg"),
        }
        # uv's cache would give a wheel that was built for any torch.
        command = [uv_program(), *stager.uv_command(self.package, prefix, limits, page), "--no-cache"]
        run_program("uv", command, environ, folder=stager.installer.folder)
        return prefix

    def _stack_for_builds(self, startup: Path) -> tuple[Line, list[Line]]:
        """Offer empty wheels to a source build that declares the stack, whichever release it asks for."""
        installed = self.environment.installed
        stack = [StandIn(name, installed[name].version) for name in NEEDING_TORCH if name in installed]
        # A setup.py that asks for torch's version by its metadata must find the real one first.
        for stand_in in stack:
            stand_in.unpack(startup)
        torches = {*releases(), *(public_version(torch.version) for torch in stack if torch.name == "torch")}
        offers = [StandIn.outranking("torch", release) for release in sorted(torches)]
        others = [stand_in.line(self.stager.scratch) for stand_in in stack if stand_in.name != "torch"]
        choice = self.plan.choice
        caps = [requirement_line(cap.name, str(cap.range)) for cap in choice.caps] if choice else []
        # It gets one attempt, so an old pin elsewhere in the list must not limit it.
        if self.package.needs_torch and self.stager.day:
            caps += map(parse_line, granted_on(self.stager.day))
        limit = attrs.evolve(only_releases(torches, ()), constraint=False)
        return page_of(offers, self.stager.scratch), [limit, *others, *caps]

    def _tools(self) -> Path:
        """Install what a known package needs and does not declare, where it moves no pin."""
        stager, folder = self.stager, self.stager.new_prefix()
        # Without ninja, torch compiles one file at a time.
        ninja = ["ninja"] if self._is_known and not self._toolchain.which("ninja") else []
        tools = read_dependencies([*self._recipe.tools, *ninja])
        if lacking := [tool for tool in tools if not is_met(tool, self.environment.installed)]:
            lines = [requirement_line(tool.name, str(tool.versions)) for tool in lacking]
            command = ["pip", "install", f"--python={stager.installer.python}", f"--target={folder}"]
            command += [*stager.indexes.switches, f"--cache-dir={stager.cache}"]
            command += ["-r", requirements_file([*stager.indexes.options(), *lines], stager.scratch)]
            run_uv(command, stager.indexes.environ(), folder=stager.installer.folder)
        return folder
