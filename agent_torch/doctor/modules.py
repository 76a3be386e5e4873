"""Which modules an environment's distributions have, read from their files."""

from __future__ import annotations

import collections
import functools
import os
import re
from pathlib import Path
from typing import Mapping

from agent_torch.environment.damage import recorded_files
from agent_torch.environment.distributions import Distribution, text_if_any

_MODULE_FILE = re.compile(
    r"(?P<folders>(?:[^\W\d]\w*/)*)(?P<stem>[^\W\d]\w*)(?:\.py|(?:\.[\w-]+)?\.(?:so|pyd))"
)
# Careless wheels have these at the top, and importing them may run anything.
_NOT_FOR_IMPORT = re.compile(
    r"_.*|tests?|testing|docs?|examples?|demos?|scripts?|setup|benchmarks?|tools|build"
)


class Modules:
    """The top-level modules of each distribution. One in a namespace counts with its whole name."""

    def __init__(self, distributions: Mapping[str, Distribution]) -> None:
        self._distributions = distributions

    def main_of(self, project: str) -> str | None:
        """Find the module that stands for a project: the one that is named like it, or else its largest."""
        sizes = _modules_of(self._distributions[project])
        named = _letters(project)

        def preference(module: str) -> tuple[bool, bool, int]:
            letters = _letters(module)
            return letters == named, letters in named or named in letters, sizes[module]

        modules = [module for module in sizes if not _NOT_FOR_IMPORT.fullmatch(module.partition(".")[0])]
        return max(modules, key=preference, default=None)

    def owner_of(self, module: str) -> str:
        """Find the project that has a module, or the package that it would lie in. Empty if none has."""
        while module and module not in self._owners:
            module = module.rpartition(".")[0]
        return self._owners.get(module, "")

    def owner_of_file(self, path: str) -> str:
        for folder in self._folders:
            if path.startswith(folder):
                return self.owner_of(re.sub(r"\..*", "", path[len(folder) :]).replace(os.sep, "."))
        return ""

    @functools.cached_property
    def _owners(self) -> dict[str, str]:
        """The first on the path wins, as for imports."""
        last_first = reversed(list(self._distributions.items()))
        return {module: name for name, distribution in last_first for module in _modules_of(distribution)}

    @functools.cached_property
    def _folders(self) -> list[str]:
        folders = {os.path.join(distribution.folder, "") for distribution in self._distributions.values()}
        return sorted(folders, key=len, reverse=True)


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _modules_of(distribution: Distribution) -> Mapping[str, int]:
    """Count the files of each module. An egg or an editable project names its modules apart."""
    start = len(os.path.join(os.path.normpath(distribution.folder), ""))
    paths = [Path(path[start:]).as_posix() for path in recorded_files(distribution.info, distribution.folder)]
    files = [found for found in map(_MODULE_FILE.fullmatch, paths) if found]
    packages = {file["folders"].rstrip("/") for file in files if file["stem"] == "__init__"}
    sizes = collections.Counter(
        _outermost(file["folders"] + file["stem"], packages) for file in files if "__editable" not in file[0]
    )
    return sizes or dict.fromkeys(text_if_any(distribution.info / "top_level.txt").split(), 1)


def _outermost(path: str, packages: set[str]) -> str:
    """Name the first package on a module's path. Importing a namespace above it would prove nothing."""
    parts = path.split("/")
    depth = next((depth for depth in range(1, len(parts)) if "/".join(parts[:depth]) in packages), len(parts))
    return ".".join(parts[:depth])
