"""A package of the store in its installed form: made once, sealed, and compiled once for each Python."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Callable, Iterable, NamedTuple

import attrs

from agent_torch.environment.interpreter import Interpreter
from agent_torch.environment.trees import Tree, read_tree
from agent_torch.model.errors import InstallError
from agent_torch.model.files import write_atomically
from agent_torch.model.versions import numbers

# The layout's version is in the folder's name.
PREFIX = "unpacked-2"
SEAL_FILE = "seal.json"
_FILES_FOLDER = "files"
_FIRST_WITH_HASHED_BYTECODE = (3, 7)
_COMPILER = Path(__file__).parents[1] / "environment" / "scripts" / "compile_trees.py"


class Seal(NamedTuple):
    """The state of the files when they were made, and the room that they take. Empty without a seal."""

    fingerprint: str = ""
    size: int = 0


def seal_of(folder: Path) -> Seal:
    try:
        row = json.loads((folder / SEAL_FILE).read_bytes())
        return Seal(row["fingerprint"], int(row["size"]))
    except (OSError, ValueError, TypeError, KeyError):
        return Seal()


@attrs.frozen
class Unpacked:
    """One such folder, as an environment's Python uses it. Hold its entry's lock to make it."""

    folder: Path
    interpreter: Interpreter

    def intact(self) -> Tree | None:
        """Read the tree, if every file is as it was made. A write to a shared binary is a write here too."""
        try:
            tree = self._read()
        except (OSError, InstallError):
            return None
        if tree.fingerprint != seal_of(self.folder).fingerprint:
            return None
        # It counts as a use. On a read-only disk nothing is evicted either.
        with contextlib.suppress(OSError):
            os.utime(self.folder / SEAL_FILE)
        return tree

    def make(self, fill: Callable[[Path], object]) -> Tree:
        """Have ``fill`` install the package under a prefix, and seal that. The folder must be absent."""
        self.folder.mkdir(parents=True)
        try:
            fill(self.folder / _FILES_FOLDER)
            tree = self._read()
            # Windows removes no read-only file.
            for file in (file for file in tree.files if file.is_shared and os.name != "nt"):
                os.chmod(tree.site / file.path, file.mode & ~0o222)
            tree = self._read()
            seal = Seal(tree.fingerprint, sum(file.size for file in tree.files))
            write_atomically(self.folder / SEAL_FILE, json.dumps(seal._asdict()).encode())
        except (OSError, InstallError):
            self.remove()
            raise
        return tree

    def remove(self) -> None:
        (self.folder / SEAL_FILE).unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _read(self) -> Tree:
        python = f"{self.interpreter.implementation}-{self.interpreter.version.rpartition('.')[0]}"
        return attrs.evolve(read_tree(self.folder / _FILES_FOLDER), bytecode=self.folder / f"{python}.zip")


def compile_later(trees: Iterable[Tree], interpreter: Interpreter) -> None:
    """Start compiling the trees that lack their bytecode, for the next install. Raises OSError.

    A program imports a quarter of what it installs, so the first task is quicker if it does not wait.
    """
    lacking = [tree for tree in trees if tree.bytecode and not tree.bytecode.exists()]
    if not lacking or numbers(interpreter.version) < _FIRST_WITH_HASHED_BYTECODE:
        return
    # The environment may be gone before this has ended, and its start-up files must not run.
    command = [os.path.realpath(interpreter.executable), "-I", "-S", "-B", str(_COMPILER)]
    command += [str(path) for tree in lacking for path in (tree.site, tree.bytecode)]
    nowhere = subprocess.DEVNULL
    process = subprocess.Popen(command, stdin=nowhere, stdout=nowhere, stderr=nowhere, cwd=os.sep)
    if sys.platform != "win32":
        process.wait()
