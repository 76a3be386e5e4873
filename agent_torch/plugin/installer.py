"""The agent's package manager as an installer, so that its indexes, flags and resolver apply."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, Sequence

from agent_torch.runtime.installer import MODERN_PIP
from agent_torch.worker.distributions import distributions
from agent_torch.worker.interpreter import inspect_interpreter

_LEGACY_FLAG = "legacy-resolver"


class AgentInstaller:
    def __init__(self, manager: Any) -> None:
        self.python = str(manager.bin)
        self.kind = "uv" if type(manager).__name__ == "UvAPI" else "pip"
        self._manager = manager
        self.interpreter = inspect_interpreter(self.python)
        self._was_old = self._pip_release() < MODERN_PIP

    @property
    def legacy(self) -> bool:
        flags = self._manager.install_flags()
        return self.kind == "pip" and (self._was_old or any(_LEGACY_FLAG in flag for flag in flags))

    def install(self, text: str) -> None:
        with self._manager.temp_file("agent-torch", text) as path:
            self._manager.install_from_file(path)
        self._keep_resolver()

    def uninstall(self, names: Sequence[str]) -> None:
        confirmation = ["--yes"] if self.kind == "pip" else []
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

    def _keep_resolver(self) -> None:
        """A pip that had to be upgraded must go on tolerating the conflicts that the old one did."""
        if self._was_old and self._pip_release() >= MODERN_PIP:
            self._manager.add_extra_install_flags([f"--use-deprecated={_LEGACY_FLAG}"])

    def _pip_release(self) -> tuple[int, ...]:
        pip = distributions(self.interpreter).get("pip") if self.kind == "pip" else None
        return pip.installed.version.release if pip else MODERN_PIP
