"""The program that installs packages: what we need of one, and pip and uv as the command line runs them."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Mapping, Protocol, Sequence

import attrs

from agent_torch.environment.distributions import installed_packages
from agent_torch.environment.interpreter import inspect_interpreter
from agent_torch.environment.uv import uv_program
from agent_torch.model.credentials import safe_output
from agent_torch.model.errors import InstallError
from agent_torch.model.files import store_text
from agent_torch.model.line import Line, is_hash_locked
from agent_torch.net.trust import pip_settings

# pip 20.3 brought the backtracking resolver, and tags such as manylinux_2_28 and macosx_11_0.
MODERN_PIP = (20, 3)
_STDERR = 2
_PIP_LISTS = ("extra-index-url", "find-links", "constraint", "trusted-host", "use-deprecated")


class Installer(Protocol):
    """Changes the packages of one environment. Both methods raise InstallError when the installer fails."""

    @property
    def python(self) -> str:
        """The environment's interpreter."""

    @property
    def legacy(self) -> bool:
        """Whether it is pip with its legacy resolver."""

    @property
    def is_uv(self) -> bool:
        """uv sees none of the packages that a virtual environment inherits, and none of pip's settings."""

    @property
    def flags(self) -> Sequence[str]:
        """Its command line's flags, after those that pip's configuration stands for."""

    @property
    def folder(self) -> Path:
        """Where it runs, and so where the relative paths in its flags start."""

    @property
    def command(self) -> Sequence[str]:
        """The program and the arguments with which it installs, for a caller that adds its own."""

    def heeds(self, line: Line) -> bool:
        """Whether a line of options counts."""

    def with_credentials(self, line: Line) -> Line:
        """The line as ``command`` must get it to reach a private repository."""

    def install(self, lines: Sequence[Line], scratch: Path) -> None:
        """Install exactly these lines. Files that may hold credentials go to ``scratch``."""

    def uninstall(self, names: Sequence[str]) -> None:
        """Remove installed packages."""


@attrs.frozen(kw_only=True)
class Pip:
    """The environment's own pip."""

    python: str
    legacy: bool
    flags: Sequence[str] = ()
    folder = Path()
    is_uv = False

    @property
    def command(self) -> list[str]:
        return [self.python, "-m", "pip", "install"]

    def heeds(self, line: Line) -> bool:
        return True

    def with_credentials(self, line: Line) -> Line:
        return line

    def install(self, lines: Sequence[Line], scratch: Path) -> None:
        # A pip that we had to upgrade keeps its resolver. One that is too old ignores the variable.
        resolver = {"PIP_USE_DEPRECATED": "legacy-resolver"} if self.legacy else {}
        _install("pip", self.command, lines, scratch, resolver)

    def uninstall(self, names: Sequence[str]) -> None:
        run_program("pip", [self.python, "-m", "pip", "uninstall", "--yes", *names], {})


@attrs.frozen(kw_only=True)
class Uv:
    """A uv program, pointed at the environment."""

    python: str
    program: str
    legacy = False
    flags: Sequence[str] = ()
    folder = Path()
    is_uv = True

    @property
    def command(self) -> list[str]:
        return [self.program, "pip", "install", "--python", self.python]

    def heeds(self, line: Line) -> bool:
        return True

    def with_credentials(self, line: Line) -> Line:
        return line

    def install(self, lines: Sequence[Line], scratch: Path) -> None:
        # One hash makes pip demand them all. uv has to be told.
        hashes = ["--require-hashes"] if is_hash_locked(lines) else []
        _install("uv", [*self.command, *hashes], lines, scratch, {})

    def uninstall(self, names: Sequence[str]) -> None:
        run_program("uv", [self.program, "pip", "uninstall", "--python", self.python, *names], {})


def render(lines: Sequence[Line], scratch: Path) -> str:
    """The text of a requirements file, without comments. Its constraints are written to ``scratch``."""
    codes = [line.code for line in lines if not line.constraint]
    if constraints := "".join(f"{line.code}\n" for line in lines if line.constraint):
        codes.insert(0, f"-c {store_text(scratch, _marked(constraints), '.txt')}")
    return "".join(f"{code}\n" for code in codes)


def requirements_file(lines: Sequence[Line], scratch: Path) -> str:
    """Write the lines to a new file in ``scratch``, and return its path."""
    path = Path(tempfile.mkdtemp(dir=scratch), "requirements.txt")
    path.write_text(_marked(render(lines, scratch)), encoding="utf-8", errors="replace")
    return str(path)


def installer_for(python: str) -> Installer:
    """The interpreter's own pip where it has one, else the user's uv, else ours."""
    interpreter = inspect_interpreter(python)
    python = interpreter.executable
    if pip := installed_packages(python).get("pip"):
        flags = pip_flags(interpreter.prefix)
        legacy = pip.version.release < MODERN_PIP or "--use-deprecated=legacy-resolver" in flags
        return Pip(python=python, legacy=legacy, flags=flags)
    return Uv(python=python, program=shutil.which("uv") or uv_program())


def pip_flags(prefix: str) -> list[str]:
    """The flags that stand for the files and variables of an environment's pip."""
    flags = []
    for name, value in pip_settings(os.environ, prefix).items():
        if name == "config-file":
            continue  # It is no flag of pip's, and what the file says is among the settings.
        if value.lower() in ("1", "true", "t", "yes", "y", "on"):
            flags.append(f"--{name}")
        elif value.lower() not in ("0", "false", "f", "no", "n", "off"):
            flags += [f"--{name}={each}" for each in (value.split() if name in _PIP_LISTS else [value])]
    return flags


def _marked(text: str) -> str:
    """The text with a byte-order mark where it needs one: without, pip decodes by the locale."""
    return text if text.isascii() else f"\ufeff{text}"


def _install(
    name: str, command: Sequence[str], lines: Sequence[Line], scratch: Path, variables: dict[str, str]
) -> None:
    path = requirements_file(lines, scratch)
    is_plain = all(safe_output(line.code) == line.code for line in lines)
    run_program(name, [*command, "-r", path], {**variables, "TMPDIR": str(scratch)}, is_plain=is_plain)


def program_environ(variables: Mapping[str, str]) -> dict[str, str]:
    return {**os.environ, "PYTHONUNBUFFERED": "1", **variables}


def run_program(
    name: str,
    command: Sequence[str],
    variables: Mapping[str, str],
    *,
    folder: Path | None = None,
    is_plain: bool = True,
) -> None:
    """Run an installer, and show its output. Raises InstallError.

    is_plain: whether it may echo its input, which has no secret or control character.
    """
    # Its progress bars need the terminal itself.
    is_terminal = os.isatty(_STDERR) and sys.stderr is sys.__stderr__
    output = _STDERR if is_terminal and is_plain else subprocess.PIPE
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            cwd=folder,
            env=program_environ(variables),
            text=True,
            errors="replace",
            # It shares the claim on the environment.
            close_fds=False,
        )
    except OSError as error:
        raise InstallError(f"cannot run {command[0]}: {error.strerror}") from None
    with process:
        try:
            for line in process.stdout or ():
                # A log that is full or closed must not stop an install halfway.
                with contextlib.suppress(OSError):
                    print(safe_output(line), end="", file=sys.stderr, flush=True)
            process.wait()
        except BaseException:
            # Nothing of its own clean-up is lost: its temporary files lie in ours, and we remove the rest.
            process.kill()
            process.wait()
            raise
    if process.returncode:
        raise installer_failure(name, process.returncode)


def installer_failure(name: str, status: int) -> InstallError:
    if status < 0:
        return InstallError(
            f"{name} was ended by signal {-status}", "if memory ran out, free some and run again"
        )
    return InstallError(f"{name} failed with exit status {status}; its output is above")
