"""The program that installs packages: what we need of one, and pip and uv as the command line runs them."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Protocol, Sequence

import attrs

from agent_torch.environment.distributions import installed_packages
from agent_torch.environment.interpreter import Interpreter, inspect_interpreter
from agent_torch.model.credentials import hide_credentials
from agent_torch.model.errors import InputError, InstallError

# pip 20.3 brought the backtracking resolver, and tags such as manylinux_2_28 and macosx_11_0.
MODERN_PIP = (20, 3)
_STDERR = 2


class Installer(Protocol):
    """Changes the packages of one environment. Both methods raise when the installer fails."""

    @property
    def python(self) -> str:
        """The environment's interpreter."""

    @property
    def kind(self) -> str:
        """``pip`` or ``uv``."""

    @property
    def legacy(self) -> bool:
        """Whether pip uses its legacy resolver."""

    def install(self, text: str) -> None:
        """Install a requirements file, given as its text, exactly as it is written."""

    def uninstall(self, names: Sequence[str]) -> None:
        """Remove installed packages."""


@attrs.frozen(kw_only=True)
class Pip:
    """The environment's own pip."""

    python: str
    legacy: bool
    kind = "pip"

    def install(self, text: str) -> None:
        # A pip that we had to upgrade keeps its resolver. One that is too old ignores the variable.
        resolver = {"PIP_USE_DEPRECATED": "legacy-resolver"} if self.legacy else {}
        _install(self.kind, [self.python, "-m", "pip", "install"], text, resolver)

    def uninstall(self, names: Sequence[str]) -> None:
        _run(self.kind, [self.python, "-m", "pip", "uninstall", "--yes", *names], {})


@attrs.frozen(kw_only=True)
class Uv:
    """A uv program, pointed at the environment."""

    python: str
    program: str
    kind = "uv"
    legacy = False

    def install(self, text: str) -> None:
        # One hash makes pip demand them all. uv has to be told.
        hashes = ["--require-hashes"] if demands_hashes(text) else []
        _install(self.kind, [self.program, "pip", "install", "--python", self.python, *hashes], text, {})

    def uninstall(self, names: Sequence[str]) -> None:
        _run(self.kind, [self.program, "pip", "uninstall", "--python", self.python, *names], {})


def installer_for(python: str) -> Installer:
    """The interpreter's own pip where it has one, else uv."""
    python = inspect_interpreter(python).executable
    pip = installed_packages(python).get("pip")
    if pip:
        return Pip(python=python, legacy=pip.version.release < MODERN_PIP or _prefers_legacy_resolver(python))
    program = shutil.which("uv") or shutil.which("uv", path=os.path.dirname(sys.executable))
    if not program:
        raise InputError(
            f"{python} has no pip, and uv is not on the PATH", f"run `{python} -m ensurepip`, or install uv"
        )
    return Uv(python=python, program=program)


def interpreter_at(python: str) -> Interpreter:
    """Without PYTHONPATH: the agent's pip runs without it, and no installer can change what lies on it."""
    environ = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return inspect_interpreter(python, environ)


def demands_hashes(text: str) -> bool:
    code = (line.partition(" #")[0] for line in text.splitlines() if not line.lstrip().startswith("#"))
    return any(word.startswith(("--hash", "--require-hashes")) for line in code for word in line.split())


def _prefers_legacy_resolver(python: str) -> bool:
    # The list covers pip's variables as well as its files.
    options = subprocess.run([python, "-m", "pip", "config", "list"], capture_output=True).stdout
    return b"legacy-resolver" in options


def _install(name: str, command: Sequence[str], text: str, variables: dict[str, str]) -> None:
    # The text may hold credentials. Only its owner can enter this folder.
    with tempfile.TemporaryDirectory(prefix="agent-torch-") as folder:
        path = Path(folder, "requirements.txt")
        # Without the mark, pip decodes by the locale.
        path.write_text(text, encoding="utf-8" if text.isascii() else "utf-8-sig")
        _run(name, [*command, "-r", str(path)], variables, has_secrets=hide_credentials(text) != text)


def _run(name: str, command: Sequence[str], variables: dict[str, str], has_secrets: bool = False) -> None:
    # pip echoes URLs with their passwords. Its progress bars, though, need the terminal itself.
    output = _STDERR if os.isatty(_STDERR) and not has_secrets else subprocess.PIPE
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **variables},
            text=True,
            errors="replace",
        )
    except OSError as error:
        raise InstallError(f"cannot run {command[0]}: {error.strerror}") from None
    with process:
        for line in process.stdout or ():
            print(hide_credentials(line), end="", file=sys.stderr, flush=True)
    if process.returncode:
        raise InstallError(f"{name} failed with exit status {process.returncode}; its output is above")
