"""uv as a resolver for another machine. It builds nothing, and asks only the installer's own indexes."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Collection, Iterable, Sequence

import attrs

from agent_torch.environment.uv import NoSolution, uv_program
from agent_torch.inputs.requirements_txt import read_requirements_txt
from agent_torch.install.indexes import Indexes, indexes_of
from agent_torch.install.installer import Pip, Uv, pip_flags, requirements_file
from agent_torch.model.line import Line, requirement_line
from agent_torch.model.settings import Settings
from agent_torch.model.versions import numbers
from agent_torch.model.worker import Worker

# uv names these, and every one from 2.31 to 2.40.
_OLD_GLIBCS = (17, 28)
_NEWEST_GLIBC = 40


class Resolver:
    """Runs uv for one worker. Raises NoSolution for lines that cannot be met, and UvError if uv fails."""

    def __init__(self, worker: Worker, settings: Settings, scratch: Path) -> None:
        self._scratch = scratch
        self.indexes = _installers_indexes(worker, settings)
        self._flags = [
            "--no-header",
            f"--python-version={worker.python_version}",
            f"--python-platform={_platform(worker)}",
            # In a project's folder, uv would take the indexes that the project names.
            f"--directory={scratch}",
            f"--cache-dir={os.path.abspath(os.environ.get('UV_CACHE_DIR') or scratch / 'uv')}",
        ]

    def resolve(
        self, lines: Sequence[Line], *, excluded: Collection[str], overrides: Sequence[Line] = ()
    ) -> list[Line]:
        """Pin the lines and all that they need, from wheels. ``overrides`` overrule what packages ask for."""
        flags = [*self._flags, "--no-build", f"--excludes={self._file(map(requirement_line, excluded))}"]
        if overrides:
            # Unlike pip, uv may refuse a pre-release that only a package asks for.
            flags += [f"--overrides={self._file(overrides)}", "--prerelease=allow"]
        return read_requirements_txt(self.indexes.compile(lines, flags, self._scratch), "uv").flattened()

    def has_only_an_sdist(self, line: Line) -> bool:
        return not self._finds(line, "--no-build") and self._finds(line)

    def has_any_file(self, line: Line) -> bool:
        return self._finds(line)

    def _finds(self, line: Line, *flags: str) -> bool:
        """Whether an index has a file for the line. Without dependencies, uv builds no sdist."""
        try:
            self.indexes.compile([line], [*self._flags, "--no-deps", *flags], self._scratch)
        except NoSolution:
            return False
        return True

    def _file(self, lines: Iterable[Line]) -> str:
        return requirements_file(list(lines), self._scratch)


def _installers_indexes(worker: Worker, settings: Settings) -> Indexes:
    """pip's sources and the agent's. Where those name no main index, uv's own settings count too."""
    flags = [*pip_flags(sys.prefix), *(f"--extra-index-url={url}" for url in settings.extra_index_url)]
    indexes = indexes_of(Pip(python=sys.executable, legacy=False, flags=flags), ())
    if not (indexes.main or "--no-index" in flags):
        indexes = attrs.evolve(indexes, installer=Uv(python=sys.executable, program=uv_program()))
    macos = {"MACOSX_DEPLOYMENT_TARGET": ".".join(f"{worker.macos}.0".split(".")[:2])} if worker.macos else {}
    return attrs.evolve(indexes, variables={**indexes.variables, **macos})


def _platform(worker: Worker) -> str:
    if worker.os != "linux":
        return f"{worker.arch}-{'apple-darwin' if worker.os == 'macos' else 'pc-windows-msvc'}"
    if not worker.glibc:
        return f"{worker.arch}-unknown-linux-musl"
    minor = min((*numbers(worker.glibc), 0)[1], _NEWEST_GLIBC)
    if minor < 31:
        minor = max((each for each in _OLD_GLIBCS if each <= minor), default=_OLD_GLIBCS[0])
    return f"{worker.arch}-manylinux_2_{minor}"
