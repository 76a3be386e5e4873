"""The task's installer, with its indexes and credentials, on errands that are no part of the list."""

from __future__ import annotations

import subprocess
import tempfile
from pathlib import Path
from typing import Mapping, Sequence

import attrs

from agent_torch.install.installer import Installer, program_environ, requirements_file, run_program
from agent_torch.model.credentials import safe_output
from agent_torch.model.errors import InstallError
from agent_torch.model.line import Line, is_hash_locked


@attrs.frozen
class SideInstaller:
    """``options`` are the list's lines that say where packages are."""

    installer: Installer
    options: Sequence[Line]
    scratch: Path

    def install(self, lines: Sequence[Line], *flags: str, variables: Mapping[str, str] = {}) -> None:
        """Raises InstallError."""
        name = "uv" if self.installer.is_uv else "pip"
        command, folder = self._command(lines, flags), self.installer.folder
        run_program(name, command, self._variables(variables), folder=folder, is_plain=False)

    def try_aside(self, lines: Sequence[Line], *flags: str, variables: Mapping[str, str] = {}) -> str | None:
        """Install into a folder that is thrown away, in silence. Returns the output of a run that fails."""
        with tempfile.TemporaryDirectory(dir=self.scratch) as target:
            command = self._command(lines, [f"--target={target}", *flags])
            try:
                done = subprocess.run(
                    command,
                    cwd=self.installer.folder,
                    env=program_environ(self._variables(variables)),
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    text=True,
                    errors="replace",
                )
            except OSError as error:
                raise InstallError(f"cannot run {command[0]}: {error.strerror}") from None
        return safe_output(done.stdout).strip() if done.returncode else None

    def _command(self, lines: Sequence[Line], flags: Sequence[str]) -> list[str]:
        lines = list(dict.fromkeys([*self.options, *lines]))
        given = [self.installer.with_credentials(line) for line in lines if self.installer.heeds(line)]
        hashes = ["--require-hashes"] if is_hash_locked(given) else []
        return [*self.installer.command, *flags, *hashes, "-r", requirements_file(given, self.scratch)]

    def _variables(self, variables: Mapping[str, str]) -> dict[str, str]:
        return {"PYTHONPATH": "", "TMPDIR": str(self.scratch), **variables}
