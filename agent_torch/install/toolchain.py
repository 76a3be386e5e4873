"""What compiles a torch's extensions: the compilers, their variables, and how many may run at once."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from pathlib import Path, PurePosixPath
from typing import Iterator, Mapping, Sequence

import attrs

from agent_torch.environment.distributions import text_if_any
from agent_torch.environment.programs import run
from agent_torch.facts.devices import first_toolkit_for
from agent_torch.facts.source_builds import TARGET_VARIABLES, Recipe
from agent_torch.model.errors import CheckError
from agent_torch.model.versions import Backend, dotted, numbers
from agent_torch.model.worker import Worker

_ANSWER_SECONDS = 30
_COMPILER_VARIABLES = ("CC", "CXX", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS", "FORCE_CUDA")
_COMPILER_PREFIXES = ("NVCC_", "FORCE_ONLY_")


@attrs.frozen
class Vendor:
    """How torch finds a GPU compiler.

    homes: the variables that name the toolkit's folder.
    folder: where it is installed by default; each release has ``FOLDER-VERSION`` too.
    version: what precedes the release in the compiler's ``--version``.
    """

    toolkit: str
    compiler: str
    homes: Sequence[str]
    folder: str
    version: str


VENDORS = {
    "cuda": Vendor("CUDA", "nvcc", ("CUDA_HOME", "CUDA_PATH"), "/usr/local/cuda", "release "),
    "rocm": Vendor("ROCm", "hipcc", ("ROCM_HOME", "ROCM_PATH"), "/opt/rocm", "HIP version: "),
}


class CompilerError(CheckError):
    """A compiler is missing, or does not go with torch."""


@attrs.frozen
class Toolchain:
    """Finds the compilers for one back end on one worker. The user's variables, ``environ``, always win."""

    backend: Backend
    worker: Worker
    environ: Mapping[str, str]

    @property
    def vendor(self) -> Vendor | None:
        return VENDORS.get(self.backend.kind)

    @property
    def targets(self) -> list[str]:
        """Compute capabilities or gfx names. A GPU that is newer than the toolkit gets its family's code."""
        if self.vendor is None:
            return []
        if asked := self.environ.get(TARGET_VARIABLES[self.backend.kind]):
            return re.findall(r"gfx\w+|\d+\.\d", asked)
        if self.worker.accelerator != self.backend.kind:
            return []
        if self.backend.kind == "rocm":
            return sorted(set(self.worker.devices))
        known = {
            capability if first_toolkit_for(capability) <= self.backend.toolkit else (capability[0], 0)
            for capability in map(numbers, self.worker.devices)
        }
        return list(map(dotted, sorted(known)))

    def variables(self, recipe: Recipe, jobs: int | None = None) -> dict[str, str]:
        """Make the variables of a source build. Without ``jobs``, only those that bear on its result."""
        kind = self.backend.kind
        templates = {"MAX_JOBS": "{jobs}", **({TARGET_VARIABLES[kind]: "{targets}"} if self.vendor else {})}
        templates.update({**recipe.variables.get("any", {}), **recipe.variables.get(kind, {})})
        families = dict.fromkeys(f"{target.partition('.')[0]}0" for target in self.targets)
        values = {
            "jobs": self.environ.get("MAX_JOBS") or jobs,
            "toolkit": dotted(self.backend.toolkit),
            "targets": ";".join(self.targets),
            "comma_targets": ",".join(self.targets),
            "families": ";".join(families),
        }
        variables = {name: template.format(**values) for name, template in templates.items()}
        prefixes = (*_COMPILER_PREFIXES, *recipe.prefixes)
        for name, value in self.environ.items():
            if name in (*templates, *_COMPILER_VARIABLES) or name.startswith(prefixes):
                variables[name] = value
        bearing = [name for name in variables if jobs or templates.get(name) != "{jobs}"]
        return {name: variables[name] for name in bearing if variables[name]}

    def check_cxx(self, package: object) -> None:
        """Raise CompilerError without a C++ compiler. On Windows, setuptools finds one that is on no path."""
        program = [*shlex.split(self.environ.get("CXX", "")), "c++"][0]
        if self.worker.os != "windows" and not self.which(program):
            raise CompilerError(
                f"{package} has to be compiled, but there is no C++ compiler ({program})",
                "install one, such as Debian's build-essential, or set CXX to it",
            )

    def gpu_compiler(self, package: object, recipe: Recipe) -> dict[str, str]:
        """Make the variable that names a toolkit for torch, if that needs one. Raises CompilerError."""
        vendor, faults = self.vendor, []
        if vendor is None:
            return {}
        for home in self._homes(vendor):
            fault = self._fault_of(home, vendor, recipe)
            if fault is None:
                return {vendor.homes[0]: str(home)}
            faults.append(fault)
        wanted = f"{vendor.toolkit} {dotted(self.backend.toolkit)}"
        found = "; ".join(faults) or f"there is no {vendor.compiler}"
        raise CompilerError(
            f"{package} has to be compiled for a torch with {wanted}, but {found}",
            f"install the {wanted} toolkit or use an image that has it, and point {vendor.homes[0]} at it",
            f"or list a wheel of {package} that was built for this torch",
        )

    def _homes(self, vendor: Vendor) -> list[Path]:
        if named := [self.environ[name] for name in vendor.homes if self.environ.get(name)]:
            return [Path(named[0])]
        on_path, default = self.which(vendor.compiler), Path(vendor.folder)
        homes = [Path(on_path).parent.parent] if on_path else []
        homes += [Path(f"{default}-{dotted(self.backend.toolkit)}"), default]
        homes += sorted(default.parent.glob(f"{default.name}-{self.backend.toolkit[0]}.*"), reverse=True)
        return [home for home in dict.fromkeys(homes) if home.is_dir()]

    def _fault_of(self, home: Path, vendor: Vendor, recipe: Recipe) -> str | None:
        compiler = shutil.which(vendor.compiler, path=str(home / "bin"))
        if compiler is None:
            return f"{home} has no {vendor.compiler}"
        try:
            outcome = run([compiler, "--version"], self.environ, _ANSWER_SECONDS)
        except OSError as error:
            return f"{compiler} does not start ({error.strerror})"
        found = re.search(rf"{vendor.version}(\d+\.\d+)", outcome.stdout)
        if not found:
            return f"{compiler} tells no version: it {outcome.failure}"
        release, is_cuda = numbers(found[1]), self.backend.kind == "cuda"
        length = 2 if recipe.same_minor and is_cuda else 1
        if release[:length] != self.backend.toolkit[:length]:
            return f"{compiler} is from {vendor.toolkit} {found[1]}"
        for target in self.targets if is_cuda else ():
            if first_toolkit_for(numbers(target)) > release:
                return f"{compiler} is from CUDA {found[1]}, which knows no compute capability {target}"
        return None

    def which(self, program: str) -> str | None:
        return shutil.which(program, path=self.environ.get("PATH", os.defpath))


def jobs_for(gb_per_job: float, root: Path = Path("/")) -> int:
    """Count one job for each processor, as far as the memory goes. ``root`` holds ``proc`` and ``sys``."""
    processors = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    fitting = [int(size / (gb_per_job * 1e9)) for size in _memory_limits(root)]
    return max(1, min([processors, *fitting]))


def _memory_limits(root: Path) -> Iterator[int]:
    """List what is available, and the limit of each control group that this process is in, in bytes."""
    if available := re.search(r"^MemAvailable:\s*(\d+) kB", text_if_any(root / "proc/meminfo"), re.MULTILINE):
        yield int(available[1]) * 1024
    elif hasattr(os, "sysconf"):
        yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    # A container has its own group mounted at the top, whatever the path says.
    for group in ["", *re.findall(r"^\d+:(?:memory)?:/(.*)", text_if_any(root / "proc/self/cgroup"), re.M)]:
        for folder in (group, *PurePosixPath(group).parents):
            for name in (f"{folder}/memory.max", f"memory/{folder}/memory.limit_in_bytes"):
                limit = text_if_any(root / f"sys/fs/cgroup/{name}").strip()
                if limit.isdigit():
                    yield int(limit)
