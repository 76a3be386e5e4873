"""The agent's package manager as an installer, so that its indexes, flags and resolver apply."""

from __future__ import annotations

import contextlib
import subprocess
from typing import Any, Iterator, Sequence

from agent_torch.environment.distributions import distributions
from agent_torch.install.installer import MODERN_PIP, interpreter_at
from agent_torch.model.errors import InstallError
from agent_torch.model.wheel import Installed
from agent_torch.plugin.lines import replaces_indexes

_LEGACY_FLAG = "legacy-resolver"


def python_of(manager: Any) -> str:
    """The interpreter that it installs for. With uv, agent 2.0 has ``bin`` name the one that runs uv."""
    return str((_is_uv(manager) and manager.lock_config.get_venv_binary()) or manager.bin)


def installed_for(python: str) -> dict[str, Installed]:
    return {name: found.installed for name, found in distributions(interpreter_at(python)).items()}


def _is_uv(manager: Any) -> bool:
    return type(manager).__name__ == "UvAPI"


class AgentInstaller:
    def __init__(self, manager: Any) -> None:
        self.python = python_of(manager)
        self.kind = "uv" if _is_uv(manager) else "pip"
        if self.kind == "uv":
            # Agent 3.0 leaves this unset in a venv that it reuses; uv would change the agent's own packages.
            manager.lock_config.set_venv_binary(self.python)
        self._manager = manager
        self.interpreter = interpreter_at(self.python)
        self._was_old = self._pip_release() < MODERN_PIP

    @property
    def legacy(self) -> bool:
        flags = self._manager.install_flags()
        return self.kind == "pip" and (self._was_old or any(_LEGACY_FLAG in flag for flag in flags))

    def install(self, text: str) -> None:
        """Without a task's own index lines, as in the agent's installs."""
        text = "".join(line for line in text.splitlines(keepends=True) if not replaces_indexes(line))
        with self._failing_clearly(), self._manager.temp_file("agent-torch", text) as path:
            self._manager.install_from_file(path)
        self._keep_resolver()

    def uninstall(self, names: Sequence[str]) -> None:
        confirmation = ["--yes"] if self.kind == "pip" else []
        with self._failing_clearly():
            self._manager.run_with_env(("uninstall", *confirmation, *names))

    @contextlib.contextmanager
    def with_options(self, text: str) -> Iterator[None]:
        """Give these lines of a requirements file to every install that the agent runs meanwhile."""
        with self._manager.temp_file("agent-torch", text) as path:
            flags = [f"--requirement={path}"]
            self._manager.add_extra_install_flags(flags)
            try:
                yield
            finally:
                self._manager.remove_extra_install_flags(flags)

    @contextlib.contextmanager
    def _failing_clearly(self) -> Iterator[None]:
        try:
            yield
        except subprocess.CalledProcessError as error:
            message = f"{self.kind} failed with exit status {error.returncode}; its output is above"
            raise InstallError(message) from None

    def _keep_resolver(self) -> None:
        """A pip that had to be upgraded must go on tolerating the conflicts that the old one did."""
        if self._was_old and self._pip_release() >= MODERN_PIP:
            self._manager.add_extra_install_flags([f"--use-deprecated={_LEGACY_FLAG}"])

    def _pip_release(self) -> tuple[int, ...]:
        pip = distributions(self.interpreter).get("pip") if self.kind == "pip" else None
        return pip.installed.version.release if pip else MODERN_PIP
