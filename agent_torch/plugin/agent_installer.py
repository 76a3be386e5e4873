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

import attrs
from packaging.utils import canonicalize_name

from agent_torch.environment.distributions import distributions
from agent_torch.environment.site import interpreter_at
from agent_torch.environment.uv import uv_program
from agent_torch.facts.stack import COMPANIONS, XLA, in_stack
from agent_torch.inputs.formats import read_document
from agent_torch.inputs.line_syntax import parse_line
from agent_torch.inputs.locations import on_index
from agent_torch.inputs.wants import project_of
from agent_torch.installer import (
    MODERN_PIP,
    Installer,
    installer_failure,
    pip_flags,
    render,
    requirements_file,
)
from agent_torch.model.line import Document, Line, is_hash_locked
from agent_torch.model.settings import Settings

_SOURCE_OPTIONS = ("--index-url", "--find-links", "--no-index")
_LEGACY_FLAG = "legacy-resolver"


def as_text(section: str | Iterable[str] | None) -> str:
    """The agent holds requirements as text or as a list of lines."""
    return section if isinstance(section, str) else "\n".join(section or ())


def read_section(text: str, folder: Path | None) -> Document:
    # The agent skips a file that is not there, so tasks with such a line have always run.
    return read_document(text, folder=folder, of_task=True, skip_steering=True)


def loose_lines(text: str) -> list[Line]:
    """Each line by itself, for a list that may not be readable as a whole."""
    return [parse_line(physical.lstrip("\ufeff"), Line(text=physical)) for physical in text.splitlines()]


def may_name_torch(lines: Iterable[Line]) -> bool:
    """Whether a line is one of the stack's, or an include that was not read and may have one."""
    names = ("torch", *COMPANIONS, *XLA.names)
    return any(project_of(line) in names or line.values("--requirement") for line in lines)


def names_a_source(line: Line) -> bool:
    """Whether it says where packages are in a way that the agent's parser drops."""
    return bool(line.index) or (
        line.is_options and any(each.name in _SOURCE_OPTIONS for each in line.options)
    )


def split(lines: Iterable[Line]) -> tuple[list[Line], list[Line]]:
    """Tell the lines that must go around the agent's parser from those that it gets."""
    ours: list[Line] = []
    theirs: list[Line] = []
    for line in lines:
        is_ours = line.constraint or line.is_options or in_stack(line.name) or (line.url and not line.text)
        (ours if is_ours and not line.is_checkout else theirs).append(line)
    return ours, theirs


def python_of(manager: Any) -> str:
    """The interpreter that it installs for. With uv, agent 2.0 has ``bin`` name the one that runs uv."""
    return str((_is_uv(manager) and manager.lock_config.get_venv_binary()) or manager.bin)


def _is_uv(manager: Any) -> bool:
    return type(manager).__name__ == "UvAPI"


@attrs.frozen(kw_only=True)
class AgentInstaller(Installer):
    """``stock`` installs a text as the agent does: through its parser, its installer and its post packages.

    late: the projects that the operator has the agent install in a step of their own.
    """

    manager: Any
    settings: Settings
    stock: Callable[[str], None]
    late: frozenset[str]

    def heeds(self, line: Line) -> bool:
        """The agent has always ignored PyTorch's index as the main one, so lists have relied on that."""
        return not any(on_index(url, self.settings) for url in line.values("--index-url"))

    def has_own_rule_for(self, line: Line) -> bool:
        # The agent sets its flags by the pip that a task pins.
        return line.name == "pip" and not (self.uv or line.hashes)

    def builds_itself(self, line: Line) -> bool:
        return line.name in self.late and not line.hashes

    def respelled(self, line: Line) -> Line:
        """The agent gives its git credentials to the checkouts that its parser can read."""
        if not (line.url and line.url.startswith(("git+https://", "git+ssh://", "git+git://"))):
            return line
        from clearml_agent.helper.package.external_req import ExternalRequirements
        from clearml_agent.helper.package.requirements import MarkerRequirement, Requirement

        checkout = MarkerRequirement(Requirement.parse(line.url))
        url = ExternalRequirements._add_vcs_credentials(checkout, self.manager.session)
        return line.with_part(line.url, url, url=url)

    def install(self, lines: Sequence[Line], scratch: Path) -> None:
        if is_hash_locked(lines):
            super().install(lines, scratch)
            return
        ours, theirs = split(filter(self.heeds, lines))
        try:
            with self._alongside(ours, scratch):
                self.stock(render(theirs, scratch))
        except subprocess.CalledProcessError as error:
            raise installer_failure(self.name, error.returncode) from None

    @contextlib.contextmanager
    def _alongside(self, lines: Sequence[Line], scratch: Path) -> Iterator[None]:
        """Add these lines to every install that the agent runs meanwhile."""
        flags = [f"--requirement={requirements_file(lines, scratch)}"]
        self.manager.add_extra_install_flags(flags)
        try:
            yield
        finally:
            self.manager.remove_extra_install_flags(flags)


def installer_of(manager: Any, settings: Settings, stock: Callable[[str], None]) -> AgentInstaller:
    """Describe the agent's package manager."""
    python, config = python_of(manager), manager.session.config
    arguments = list(map(str, manager.install_flags()))
    keys = ("post_packages", "post_optional_packages", "priority_optional_packages")
    late = [name for key in keys for name in config.get(f"agent.package_manager.{key}", None) or ()]
    installer = AgentInstaller(
        python=python,
        arguments=arguments,
        folder=Path(str(manager.cwd or "")),
        manager=manager,
        settings=settings,
        stock=stock,
        late=frozenset(map(canonicalize_name, [*late, "horovod"])),
    )
    if not _is_uv(manager):
        interpreter = interpreter_at(python)
        pip = distributions(interpreter).get("pip")
        is_old = pip is not None and pip.installed.version.release < MODERN_PIP
        configured = pip_flags(interpreter.prefix)
        is_legacy = is_old or any(_LEGACY_FLAG in flag for flag in (*configured, *arguments))
        return attrs.evolve(installer, legacy=is_legacy, configured=configured)

    # Agent 3.0 leaves this unset in a venv that it reuses; uv would change the agent's own packages.
    manager.lock_config.set_venv_binary(python)
    is_set = "UV_INDEX_STRATEGY" in os.environ or any("--index-strategy" in flag for flag in arguments)
    if config.get("agent.package_manager.uv_unsafe_best_match", False) and not is_set:
        arguments.append("--index-strategy=unsafe-best-match")
    return attrs.evolve(installer, uv=uv_program(), arguments=arguments)
