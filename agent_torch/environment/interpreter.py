"""The Python that an environment is built for."""

from __future__ import annotations

import ast
import functools
import os
from pathlib import Path
from typing import Any, Mapping

import attrs

from agent_torch.environment.scripts import interpreter_facts
from agent_torch.model.errors import InputError

_TIME_LIMIT = 60.0


@attrs.frozen(kw_only=True)
class Interpreter:
    """What a Python says of itself.

    version: three numbers, such as ``3.11.7``.
    platform: its ``sys.platform``.
    machine: its architecture, as the system spells it.
    site_packages: where it installs packages; ``platform_packages`` is the same for compiled ones.
    libdir: sysconfig's ``LIBDIR``, where a shared libpython would be.
    path: its ``sys.path``.
    """

    executable: str
    implementation: str
    version: str
    free_threaded: bool
    platform: str
    machine: str
    glibc: str | None
    macos: str | None
    prefix: str
    base_prefix: str
    site_packages: str
    platform_packages: str
    libdir: str | None
    path: tuple[str, ...]

    @property
    def is_virtual(self) -> bool:
        return self.prefix != self.base_prefix

    @property
    def is_externally_managed(self) -> bool:
        """Whether its packages belong to the system's package manager (PEP 668)."""
        markers = (os.path.join(folder, "EXTERNALLY-MANAGED") for folder in self.path)
        return not self.is_virtual and any(map(os.path.exists, markers))

    @property
    def target(self) -> Path:
        """Where an installer writes: pip takes the user's own folder if the system's is read-only."""
        folders = [self.site_packages, *(folder for folder in self.path if folder.endswith("site-packages"))]
        return Path(next((folder for folder in folders if os.access(folder, os.W_OK)), self.site_packages))


def inspect_interpreter(python: str | None = None, environ: Mapping[str, str] | None = None) -> Interpreter:
    """Ask an interpreter, given as a path or a command name; None is the running one."""
    if python is None:
        return _interpreter(interpreter_facts.facts())
    python, environ = os.fspath(python), os.environ if environ is None else environ
    # The steps of an install all ask, and starting Python takes longer than the rest of any of them.
    if state := _virtual_environment_state(python):
        return _ask_once(python, frozenset(environ.items()), state)
    return _ask(python, environ)


def _virtual_environment_state(python: str) -> tuple[object, ...] | None:
    """Read the files that decide what a virtual environment's Python says; None for any other Python."""
    prefix = Path(python).parent.parent
    if not prefix.is_absolute():
        return None
    site = "Lib/site-packages" if os.name == "nt" else "lib/*/site-packages"
    try:
        paths = [prefix / "pyvenv.cfg", *sorted(prefix.glob(f"{site}/*.pth"))]
        texts = [(path, path.read_bytes()) for path in paths]
        program = os.stat(python)
    except (OSError, ValueError):
        return None
    return program.st_ino, program.st_mtime_ns, *texts


@functools.lru_cache(maxsize=8)
def _ask_once(python: str, environ: frozenset[tuple[str, str]], state: object) -> Interpreter:
    return _ask(python, dict(environ))


def _ask(python: str, environ: Mapping[str, str]) -> Interpreter:
    from agent_torch.environment.programs import run

    hint = "name a Python 3.6 or later, such as .venv/bin/python"
    if os.path.isdir(python):
        raise InputError(f"{python} is a folder, not a Python interpreter", hint)
    try:
        outcome = run([os.path.expanduser(python), interpreter_facts.__file__], environ, _TIME_LIMIT)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot run {python}: {getattr(error, 'strerror', None) or error}", hint) from None
    answer = outcome.stdout.partition(interpreter_facts.MARK)[2].partition("\n")[0]
    try:
        return _interpreter(ast.literal_eval(answer.strip()))
    except (SyntaxError, ValueError):
        message = f"{python} did not describe itself as a Python: it {outcome.failure}"
        raise InputError(message, hint) from None


def _interpreter(facts: Mapping[str, Any]) -> Interpreter:
    # Where lib64 is a link to lib, the path has one folder twice.
    folders = {os.path.realpath(folder): folder for folder in facts["path"]}
    if (site := os.path.realpath(facts["site_packages"])) in folders:
        folders[site] = facts["site_packages"]
    return Interpreter(**{**facts, "path": tuple(folders.values())})


def python_in_venv(venv: Path) -> str:
    return str(venv / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))
