"""One package against one torch: find its wheel or compile it, and install that without its dependencies."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import Iterator, Mapping

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.environment.site import Environment
from agent_torch.environment.uv import uv_program
from agent_torch.facts.source_builds import Recipe
from agent_torch.facts.stack import in_stack
from agent_torch.install.building.build_receipts import BuildKey, built_in, digest_of, make_of, record_build
from agent_torch.install.building.capacity import jobs_for
from agent_torch.install.building.kept_wheels import KeptWheels
from agent_torch.install.building.side_installer import SideInstaller
from agent_torch.install.building.source_package import SourcePackage
from agent_torch.install.building.source_tree import SourceTree
from agent_torch.install.building.startup import first_on_path
from agent_torch.install.building.toolchain import CompilerError, Toolchain
from agent_torch.install.installer import run_program
from agent_torch.model.errors import InstallError
from agent_torch.model.files import file_sha256
from agent_torch.model.findings import Code, Report
from agent_torch.model.line import Line, hash_options, requirement_line
from agent_torch.model.requires import Need, read_needs
from agent_torch.model.stand_in import StandIn
from agent_torch.model.wheel import wheel_at
from agent_torch.plan import Plan

_EXTENSIONS = ("CppExtension", "CUDAExtension")
_SETUPTOOLS_WITH_WHEEL = Version("70.1")
# In a folder that was built before, setuptools would take the objects of another torch for current.
_FRESH_BUILD = "[build]\nbuild_base = {}\n[build_ext]\nforce = 1\n"


@attrs.define(kw_only=True, slots=False)
class Builder:
    """Builds and installs one package.

    release: the version of torch that the plan has chosen.
    reaches_publishers: whether the worker may download from the packages' own hosts.
    """

    package: SourcePackage
    release: Version
    toolchain: Toolchain
    plan: Plan
    environment: Environment
    installer: SideInstaller
    kept: KeptWheels
    reaches_publishers: bool
    report: Report

    def check(self) -> None:
        """Raise CompilerError, before torch is there, for a build that is needed and must fail."""
        if not self.package.is_editable:
            keys = built_in(self.environment).values()
            if self.kept.may_have(self._key) or any(key.build == self._key for key in keys):
                return
        if self.package.tree:
            self._compilers(self.package.tree)

    def install(self) -> str | None:
        """Install it, and return the name that it is installed under, if that can be told."""
        package, environment = self.package, self.environment
        if package.is_editable:
            return self._install_editable()
        key = BuildKey(self._key, make_of(environment.installed["torch"]))
        for built, its_key in built_in(environment).items():
            if its_key == key:
                self.report(f"built for this torch already: {built.name} {built.version}")
                # The agent clones each task's repository to a place of its own.
                if built.url != (package.origin or {}).get("url"):
                    self._record(built.name, key)
                return built.name
        with self.kept.building(key, package):
            if wheel := self.kept.find(key):
                self.report(f"reusing {wheel.name}, which was built for {self._target}")
            elif package.tree:
                wheel, is_complete = self._build(package.tree)
                if is_complete:
                    self.kept.keep(key, wheel)
                else:
                    key = key._replace(build="")
        if wheel:
            return self._install_wheel(wheel, key)
        self.report(f"the installer has a wheel of {package}, so nothing is built")
        self._put(package.line)
        return package.name

    @property
    def _recipe(self) -> Recipe:
        recipe = self.package.recipe or Recipe()
        # Its variables would switch on the compiled code of another distribution of the same source.
        if self.package.is_pure:
            return recipe._replace(variables={})
        if self._may_fetch_itself(recipe):
            return recipe._replace(variables={**recipe.variables, "any": {}})
        return recipe

    def _may_fetch_itself(self, recipe: Recipe) -> bool:
        """A checkout must not: it would get a release's wheel in the place of its own code."""
        line = self.package.line
        if line.url or not (line.pin and recipe.fetches_itself and self.reaches_publishers):
            return False
        return line.pin in SpecifierSet(recipe.fetches_itself)

    @functools.cached_property
    def _key(self) -> str:
        worker = self.toolchain.worker
        system = (worker.os, worker.arch, worker.glibc, worker.macos, worker.python_name)
        torch = (self.release.public, str(self.toolchain.backend))
        return digest_of(self.package.identity, torch, system, self.toolchain.variables(self._recipe))

    @property
    def _target(self) -> str:
        details = [str(self.toolchain.backend), *self.toolchain.targets]
        return f"torch {self.release.public} ({', '.join(details)})"

    def _compilers(self, tree: SourceTree) -> Mapping[str, str] | CompilerError:
        """Find the compilers, as variables. Raises CompilerError, or returns one that a build survives."""
        package, toolchain = self.package, self.toolchain
        if package.is_pure:
            return {}
        must_use_gpu = self._recipe.needs_gpu or tree.always_calls("CUDAExtension")
        if must_use_gpu and not toolchain.vendor:
            raise CompilerError(
                f"{package} builds only against a CUDA or ROCm torch, and this worker gets {self._target}",
                "use a worker with a GPU, or take the package out of the list",
            )
        if package.recipe or tree.always_calls(*_EXTENSIONS):
            toolchain.check_cxx(package)
        if not (toolchain.vendor and (package.recipe or tree.mentions("CUDAExtension"))):
            return {}
        try:
            return toolchain.gpu_compiler(package, self._recipe)
        except CompilerError as error:
            if must_use_gpu or (package.recipe and not package.recipe.gpu_code_is_optional):
                raise
            return error

    def _build(self, tree: SourceTree) -> tuple[Path, bool]:
        """The new wheel, and whether the build had every compiler that it could use."""
        out = Path(tempfile.mkdtemp(dir=self.installer.scratch))
        settings = [f"--config-setting={value}" for value in self.package.line.values("--config-settings")]
        command = [uv_program(), "build", "--wheel", "--no-build-isolation", "--no-config", "--no-cache"]
        command += [*settings, "--python", self.environment.python, "--out-dir", str(out), str(tree.folder)]
        with self._building(tree) as (variables, is_complete):
            run_program("uv", command, variables, is_plain=False)
        return next(out.glob("*.whl")), is_complete

    def _install_editable(self) -> str | None:
        tree, before = self.package.tree, self.environment.installed
        assert tree
        with self._building(tree) as (variables, _):
            self._put(self.package.line, "--no-build-isolation", variables=variables)
        installed = self.environment.installed
        names = [name for name, each in installed.items() if each.url == tree.folder.as_uri()]
        # An older pip records no URL for an editable.
        names += [name for name in installed if installed[name] != before.get(name)]
        name = self.package.name or next(iter(names), "")
        # No key matches it, but the receipt tells for which torch it is.
        self._record(name, BuildKey("", make_of(installed["torch"])))
        return name or None

    @contextlib.contextmanager
    def _building(self, tree: SourceTree) -> Iterator[tuple[dict[str, str], bool]]:
        """Provide the tools. Yields the variables, and whether no compiler is lacking."""
        compilers, scratch = self._compilers(tree), Path(tempfile.mkdtemp(dir=self.installer.scratch))
        recipe, jobs = self._recipe, jobs_for(self._recipe.gb_per_job)
        if isinstance(compilers, CompilerError):
            message = f"{self.package} may get no GPU code, or fail to build: {compilers}"
            self.report(Code.IDLE_ACCELERATOR.warning(message))
            # The recipe's variables would demand the GPU code.
            variables = self.toolchain.variables(recipe._replace(variables={}), jobs)
        else:
            variables = {**self.toolchain.variables(recipe, jobs), **compilers}
        self.report(f"building {self.package} for {self._target}, with MAX_JOBS={variables.get('MAX_JOBS')}")
        tools, started = scratch / "tools", time.monotonic()
        self._install_tools(tree, tools)
        (scratch / "setup.cfg").write_text(_FRESH_BUILD.format(scratch / "build"), encoding="utf-8")
        programs = [tools / "bin", Path(self.environment.python).parent, self._path]
        variables["PATH"] = os.pathsep.join(map(str, programs))
        variables.update(PYTHONPATH="", TMPDIR=str(scratch), DIST_EXTRA_CONFIG=str(scratch / "setup.cfg"))
        try:
            with first_on_path(tools, self.environment.interpreter):
                yield variables, not isinstance(compilers, CompilerError)
        except InstallError as error:
            raise InstallError(
                f"{self.package} did not build for {self._target}: {error.message}",
                "pin a torch that it supports; if a compiler was killed, set MAX_JOBS lower",
            ) from None
        self.report(f"built {self.package} in {time.monotonic() - started:.0f} s")

    @property
    def _path(self) -> str:
        return self.toolchain.environ.get("PATH", os.defpath)

    def _install_tools(self, tree: SourceTree, folder: Path) -> None:
        """Install those that the environment lacks beside it, where they move no pin and enter no freeze."""
        installed = self.environment.installed
        needs = [need for need in self._tools(tree) if need.applies_to(self.toolchain.worker)]
        needs = [need for need in needs if not in_stack(need.name)]
        lacking = {
            need.name: need
            for need in needs
            if not (need.name in installed and need.admits(installed[need.name].version))
        }
        if not lacking:
            return
        caps = self.plan.choice.caps if self.plan.choice else ()
        limits = [*needs, *(Need(cap.name, cap.range) for cap in caps)]
        # A tool may depend on torch in its turn.
        lines = [StandIn("torch", installed["torch"].version).line(self.installer.scratch, constraint=True)]
        for name, need in lacking.items():
            versions = ",".join(str(each.versions) for each in limits if each.name == name and each.versions)
            lines.append(requirement_line(name, versions, url=need.url, extras=need.extras))
        self.installer.install(lines, f"--target={folder}")

    def _tools(self, tree: SourceTree) -> list[Need]:
        needs, setuptools = tree.build_needs, self.environment.installed.get("setuptools")
        if needs is None:
            needs = [Need("setuptools")]
        is_old = setuptools is not None and setuptools.version < _SETUPTOOLS_WITH_WHEEL
        if is_old and any(need.name == "setuptools" for need in needs):
            needs.append(Need("wheel"))
        # Without ninja, torch compiles one file at a time.
        compiles = self.package.recipe or tree.mentions(*_EXTENSIONS)
        if compiles and not shutil.which("ninja", path=self._path):
            needs.append(Need("ninja"))
        return [*needs, *read_needs(self._recipe.tools)]

    def _install_wheel(self, path: Path, key: BuildKey) -> str:
        wheel, hashes = wheel_at(path.as_uri()), tuple(hash_options([file_sha256(path)]))
        assert wheel
        # With a name before the URL, the legacy resolver would keep whatever is installed.
        self._put(Line(code=f"{wheel.url} {hashes[0].text}", url=wheel.url, options=hashes))
        self._record(wheel.name, key)
        return wheel.name

    def _record(self, name: str, key: BuildKey) -> None:
        for each in self.environment.own([name]):
            record_build(each.info, key, self.package.origin)
        self.environment.restore()

    def _put(self, line: Line, *flags: str, variables: Mapping[str, str] = {}) -> None:
        self.installer.install([line], "--no-deps", "--force-reinstall", *flags, variables=variables)
        self.environment.restore()
