"""The task's own installer, pip or uv: its settings, and running it for what our uv cannot do."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Mapping, Sequence

import attrs

from agent_torch.environment.distributions import installed_packages
from agent_torch.environment.interpreter import inspect_interpreter
from agent_torch.environment.uv import uv_program
from agent_torch.model.credentials import safe_output
from agent_torch.model.errors import InstallError
from agent_torch.model.files import store_text
from agent_torch.model.line import Line, is_hash_locked
from agent_torch.model.wheel import Installed
from agent_torch.net.trust import pip_settings

# pip 20.3 brought the backtracking resolver.
_MODERN_PIP = (20, 3)
_PIP_LISTS = ("extra-index-url", "find-links", "constraint", "trusted-host", "use-deprecated")


@attrs.frozen(kw_only=True)
class Installer:
    """An environment's installer, as the command line runs it. The agent's is a subclass.

    uv: its program, if it is uv and not pip.
    legacy: whether it is pip with its legacy resolver, which tolerates conflicts.
    configured: the flags that pip's files and variables stand for.
    arguments: the flags on its command line.
    folder: where it runs, and so where relative paths start.
    """

    python: str
    uv: str | None = None
    legacy: bool = False
    configured: Sequence[str] = ()
    arguments: Sequence[str] = ()
    folder: Path = Path()

    @property
    def name(self) -> str:
        return "uv" if self.uv else "pip"

    @property
    def can_take_over(self) -> bool:
        """Whether it may succeed where our uv has failed. Another uv would fail alike."""
        return self.uv is None

    @property
    def flags(self) -> list[str]:
        return [*self.configured, *self.arguments]

    def heeds(self, line: Line) -> bool:
        """Whether a line of options counts."""
        return True

    def has_own_rule_for(self, line: Line) -> bool:
        """Whether it must get this line itself, even if uv could install it."""
        return False

    def builds_itself(self, line: Line) -> bool:
        """Whether it must get this line itself, unless there is a wheel."""
        return False

    def respelled(self, line: Line) -> Line:
        """Spell a line with a URL or a path as this installer takes it, such as with its login."""
        return line

    def install(self, lines: Sequence[Line], scratch: Path) -> None:
        """Install the lines and what they need. Raises InstallError."""
        # A locked file lists all that it installs, and we have installed the rest of that.
        self._run(lines, scratch, ["--no-deps"] if is_hash_locked(lines) else [])

    def install_aside(self, lines: Sequence[Line], prefix: Path, scratch: Path) -> None:
        """Install one package under a prefix, and leave the environment as it is. Raises InstallError."""
        afresh = [] if self.uv else ["--ignore-installed", "--no-warn-script-location"]
        self._run(lines, scratch, ["--no-deps", f"--prefix={prefix}", *afresh])

    def uninstall(self, names: Sequence[str]) -> None:
        run_program(self.name, [*self._command("uninstall"), *([] if self.uv else ["--yes"]), *names], {})

    def _command(self, action: str) -> list[str]:
        if self.uv:
            return [self.uv, "pip", action, "--python", self.python]
        return [self.python, "-m", "pip", "--disable-pip-version-check", action]

    def _run(self, lines: Sequence[Line], scratch: Path, flags: Sequence[str]) -> None:
        lines = [self.respelled(line) for line in lines if self.heeds(line)]
        # One hash makes pip demand them all. uv has to be told.
        hashes = ["--require-hashes"] if is_hash_locked(lines) else []
        # uv takes no flag twice.
        more = [flag for flag in (*flags, *hashes) if flag not in self.arguments]
        command = [*self._command("install"), *self.arguments, *more, "-r", requirements_file(lines, scratch)]
        run_program(self.name, command, {"PYTHONPATH": "", "TMPDIR": str(scratch)}, folder=self.folder)


def installer_for(python: str) -> Installer:
    """Find the interpreter's own pip where it has one, else the user's uv, else ours."""
    interpreter = inspect_interpreter(python)
    python = interpreter.executable
    if pip := installed_packages(python).get("pip"):
        flags = pip_flags(interpreter.prefix)
        return Installer(python=python, legacy=has_legacy_resolver(pip, flags), configured=flags)
    return Installer(python=python, uv=shutil.which("uv") or uv_program())


def has_legacy_resolver(pip: Installed | None, flags: Sequence[str]) -> bool:
    """Whether a pip is so old, or so set, that it tolerates conflicts."""
    is_old = pip is not None and pip.version.release < _MODERN_PIP
    return is_old or any("legacy-resolver" in flag for flag in flags)


def pip_flags(prefix: str) -> list[str]:
    """Spell the files and variables of an environment's pip as flags."""
    flags = []
    for name, value in pip_settings(os.environ, prefix).items():
        if name == "config-file":
            continue  # It is no flag of pip's, and what the file says is among the settings.
        is_true = value.lower() in ("1", "true", "t", "yes", "y", "on")
        is_false = value.lower() in ("0", "false", "f", "no", "n", "off")
        if name == "retries" or not (is_true or is_false):
            flags += [f"--{name}={word}" for word in (value.split() if name in _PIP_LISTS else [value])]
        elif is_true:
            flags.append(f"--{name}")
    return flags


def render(lines: Sequence[Line], scratch: Path) -> str:
    """Write the text of a requirements file, without comments. Its constraints go to ``scratch``."""
    codes = [line.code for line in lines if not line.constraint]
    if constraints := "".join(f"{line.code}\n" for line in lines if line.constraint):
        codes.insert(0, f"-c {store_text(scratch, _marked(constraints), '.txt')}")
    return "".join(f"{code}\n" for code in codes)


def requirements_file(lines: Sequence[Line], scratch: Path) -> str:
    """Write the lines to a new file in ``scratch``, and return its path."""
    path = Path(tempfile.mkdtemp(dir=scratch), "requirements.txt")
    path.write_text(_marked(render(lines, scratch)), encoding="utf-8", errors="replace")
    return str(path)


def _marked(text: str) -> str:
    """Add a byte-order mark where the text needs one: without, pip decodes by the locale."""
    return text if text.isascii() else f"\ufeff{text}"


def run_program(
    name: str, command: Sequence[str], variables: Mapping[str, str], *, folder: Path | None = None
) -> None:
    """Run an installer, and show its output without secrets. Raises InstallError."""
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=folder,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **variables},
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
        hint = "if memory ran out, free some and run again"
        return InstallError(f"{name} was ended by signal {-status}", hint)
    return InstallError(f"{name} failed with exit status {status}; its output is above")
