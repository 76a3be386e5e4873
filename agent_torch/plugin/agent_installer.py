"""The agent's package manager as an installer, and which lines must go around the agent's own parser.

That parser drops the name, extras and hash of ``name @ URL``, drops find-links pages, and takes a
constraints file or a hash for a local folder. It has its uses too: git credentials, priority packages.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, Sequence

from agent_torch.environment.distributions import distributions
from agent_torch.environment.site import interpreter_at
from agent_torch.environment.uv import uv_program
from agent_torch.facts.stack import COMPANIONS, XLA, in_stack
from agent_torch.inputs.formats import read_document
from agent_torch.inputs.line_syntax import parse_line
from agent_torch.inputs.wants import project_of
from agent_torch.install.installer import MODERN_PIP, installer_failure, pip_flags, requirements_file
from agent_torch.model.line import Document, Line

_LEGACY_FLAG = "legacy-resolver"


def as_text(section: str | Iterable[str] | None) -> str:
    """The agent holds requirements as text or as a list of lines."""
    return section if isinstance(section, str) else "\n".join(section or ())


def read_section(text: str, folder: Path | None) -> Document:
    # The agent skips a file that is not there, so tasks with such a line have always run.
    return read_document(text, folder=folder, skip_missing=True, skip_steering=True)


def loose_lines(text: str) -> list[Line]:
    """Each line by itself, for a list that may not be readable as a whole."""
    return [parse_line(physical.lstrip("\ufeff"), Line(text=physical)) for physical in text.splitlines()]


def may_name_torch(lines: Iterable[Line]) -> bool:
    """Whether a line is one of the stack's, or an include that was not read and may have one."""
    names = ("torch", *COMPANIONS, *XLA.names)
    return any(project_of(line) in names or line.values("--requirement") for line in lines)


def is_ignored(line: Line) -> bool:
    """Whether it is an option of the task's that the agent has never heeded. It heeds no other main index."""
    if line.constraint or not line.is_options:
        return False
    names = {option.name for option in line.options}
    return bool(names & {"--index-url", "--no-index"}) or ("--find-links" in names and bool(line.text))


def split(lines: Iterable[Line]) -> tuple[list[Line], list[Line]]:
    """The lines for the installer itself, and those for the agent. What it would ignore is in neither."""
    ours, theirs = [], []
    for line in lines:
        is_our_source = not line.text and (line.url or line.is_options)
        is_ours = line.constraint or line.values("--constraint") or in_stack(line.name) or is_our_source
        if is_ours and not (line.is_checkout or is_ignored(line)):
            ours.append(line)
        elif not is_ignored(line):
            theirs.append(line)
    return ours, theirs


def python_of(manager: Any) -> str:
    """The interpreter that it installs for. With uv, agent 2.0 has ``bin`` name the one that runs uv."""
    return str((_is_uv(manager) and manager.lock_config.get_venv_binary()) or manager.bin)


def _is_uv(manager: Any) -> bool:
    return type(manager).__name__ == "UvAPI"


class AgentInstaller:
    def __init__(self, manager: Any) -> None:
        self.python = python_of(manager)
        self.is_uv = _is_uv(manager)
        if self.is_uv:
            # Agent 3.0 leaves this unset in a venv that it reuses; uv would change the agent's own packages.
            manager.lock_config.set_venv_binary(self.python)
        self._manager = manager
        self.interpreter = interpreter_at(self.python)
        self._was_old = self._pip_release() < MODERN_PIP

    @property
    def legacy(self) -> bool:
        flags = self._manager.install_flags()
        return not self.is_uv and (self._was_old or any(_LEGACY_FLAG in flag for flag in flags))

    @property
    def flags(self) -> list[str]:
        return [*([] if self.is_uv else pip_flags(self.interpreter.prefix)), *self._manager.install_flags()]

    @property
    def folder(self) -> Path:
        return Path(str(self._manager.cwd or ""))

    @property
    def command(self) -> list[str]:
        """The agent's own method takes no variables, and prints every failure."""
        flags = list(map(str, self._manager.install_flags()))
        if not self.is_uv:
            return [self.python, "-m", "pip", "--disable-pip-version-check", "install", *flags]
        config = self._manager.session.config
        is_set = "UV_INDEX_STRATEGY" in os.environ or any("--index-strategy" in flag for flag in flags)
        if config.get("agent.package_manager.uv_unsafe_best_match", False) and not is_set:
            flags.append("--index-strategy=unsafe-best-match")
        return [uv_program(), "pip", "install", "--python", self.python, *flags]

    def heeds(self, line: Line) -> bool:
        return not is_ignored(line)

    def with_credentials(self, line: Line) -> Line:
        """The agent gives its git credentials to the checkouts that its parser can read."""
        if not (line.url and line.url.startswith(("git+https://", "git+ssh://", "git+git://"))):
            return line
        from clearml_agent.helper.package.external_req import ExternalRequirements
        from clearml_agent.helper.package.requirements import MarkerRequirement, Requirement

        checkout = MarkerRequirement(Requirement.parse(line.url))
        url = ExternalRequirements._add_vcs_credentials(checkout, self._manager.session)
        return line.with_part(line.url, url, url=url)

    def install(self, lines: Sequence[Line], scratch: Path) -> None:
        """Install without the task's own index lines, as the agent does."""
        path = requirements_file(list(filter(self.heeds, lines)), scratch)
        with self._failing_clearly():
            self._manager.install_from_file(path)
        self._keep_resolver()

    @contextlib.contextmanager
    def alongside(self, lines: Sequence[Line], scratch: Path) -> Iterator[None]:
        """Add these lines to every install that the agent runs meanwhile."""
        flags = [f"--requirement={requirements_file(lines, scratch)}"]
        self._manager.add_extra_install_flags(flags)
        try:
            yield
        finally:
            self._manager.remove_extra_install_flags(flags)

    def divert(self, install: Callable[[str], None]) -> None:
        """Have ``install`` take the next requirements file that the agent would install."""

        def once(path: str) -> None:
            self.stop_diverting()
            install(path)

        self._manager.install_from_file = once

    def stop_diverting(self) -> None:
        vars(self._manager).pop("install_from_file", None)

    def install_file(self, scratch: Path, path: str, more: Sequence[Line]) -> None:
        """Install a file that the agent has written. Raises CalledProcessError, as the agent expects."""
        with self.alongside(more, scratch) if more else contextlib.nullcontext():
            self._manager.install_from_file(path)

    def uninstall(self, names: Sequence[str]) -> None:
        confirmation = [] if self.is_uv else ["--yes"]
        with self._failing_clearly():
            self._manager.run_with_env(("uninstall", *confirmation, *names))

    @contextlib.contextmanager
    def _failing_clearly(self) -> Iterator[None]:
        try:
            yield
        except subprocess.CalledProcessError as error:
            raise installer_failure("uv" if self.is_uv else "pip", error.returncode) from None

    def _keep_resolver(self) -> None:
        """A pip that had to be upgraded must go on tolerating the conflicts that the old one did."""
        if self._was_old and self._pip_release() >= MODERN_PIP:
            self._manager.add_extra_install_flags([f"--use-deprecated={_LEGACY_FLAG}"])

    def _pip_release(self) -> tuple[int, ...]:
        pip = None if self.is_uv else distributions(self.interpreter).get("pip")
        return pip.installed.version.release if pip else MODERN_PIP
