"""The agent's package manager as an installer, and the lines that its own parser would spoil.

That parser drops the name, extras and hash of ``name @ URL``, the URL of ``git+file:``, and a list's
sources, and takes a constraints file or a hash for a folder. It alone knows priority and post packages.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence

import attrs
from packaging.utils import canonicalize_name

from agent_torch.environment.distributions import distributions
from agent_torch.environment.installer import (
    MODERN_PIP,
    Installer,
    installer_failure,
    pip_flags,
    render,
    requirements_file,
)
from agent_torch.environment.site import interpreter_at
from agent_torch.environment.uv import default_index, uv_program
from agent_torch.facts.stack import COMPANIONS, XLA, in_stack
from agent_torch.lock.result import Lock
from agent_torch.model.entry import Action
from agent_torch.model.line import Document, Line, Option, is_hash_locked
from agent_torch.model.settings import Settings
from agent_torch.plugin import adapter
from agent_torch.record.formats import read_document
from agent_torch.record.line_syntax import parse_line
from agent_torch.record.locations import is_elsewhere, on_index, path_at
from agent_torch.record.requirements import project_of

_LEGACY_FLAG = "legacy-resolver"
_DROPPED_OPTIONS = ("--index-url", "--find-links", "--no-index")


def as_text(section: str | Iterable[str] | None) -> str:
    """Join a list, which the agent holds as text or as lines."""
    return section if isinstance(section, str) else "\n".join(section or ())


def read_section(text: str, folder: Path | None) -> Document:
    # The agent skips a file that is not there, so tasks with such a line have always run.
    return read_document(text, folder=folder, of_task=True, skip_steering=True)


def loose_lines(text: str) -> list[Line]:
    """Parse each line by itself, for a list that may not be readable as a whole."""
    return [parse_line(physical.lstrip("\ufeff"), Line(text=physical)) for physical in text.splitlines()]


def may_name_torch(lines: Iterable[Line]) -> bool:
    """Tell whether a line is one of the stack's, or an include that was not read and may have one."""
    names = ("torch", *COMPANIONS, *XLA.names)
    return any(project_of(line) in names or line.values("--requirement") for line in lines)


def agent_can_install(lock: Lock, lines: Sequence[Line], settings: Settings) -> bool:
    """Tell whether a list needs no torch, and the agent would install what it names."""
    if lock.plan.choice or lock.is_dated:
        return False
    if _may_need_torch(lock):
        return False
    if any(entry.action is not Action.KEPT for entry in lock.plan.entries):
        return False
    # Its pip may record a checkout as a plain pin, or keep an installed namesake in its place.
    if any(map(is_remote_checkout, lines)):
        return False
    return not agent_would_lose(lines, settings)


def _may_need_torch(lock: Lock) -> bool:
    """Tell whether only the install will show what the list needs."""
    if any(package.is_assumed for package in lock.builds):
        return True
    return bool(lock.unresolved) and not lock.packages


def agent_would_lose(lines: Iterable[Line], settings: Settings) -> bool:
    """Tell whether its parser would drop a source or a hash, or take a constraints file for a folder."""
    for line in lines:
        has_hash = line.hashes or "#sha256=" in line.code
        if has_hash or line.index or line.constraint:
            return True
        heeded = {option.name for option in line.options if is_heeded(option, settings)}
        if line.is_options and heeded.intersection(_DROPPED_OPTIONS):
            return True
    return False


def is_heeded(option: Option, settings: Settings) -> bool:
    """False for PyPI or PyTorch's index as the main one. The worker's own index stands in for those."""
    if option.name != "--index-url":
        return True
    return not (on_index(option.value, settings) or option.value.rstrip("/") == default_index())


def is_remote_checkout(line: Line) -> bool:
    if not line.url:
        return False
    return line.is_checkout and not path_at(line.url)


def may_change(line: Line) -> bool:
    """Tell whether the same line may bring other code tomorrow: a checkout, an archive, or a path."""
    if not line.url or is_elsewhere(line):
        return False
    return line.wheel is None or path_at(line.url) is not None


class Parts(NamedTuple):
    """The lines that go around the agent's parser, those that it gets, and those that are built last."""

    around: list[Line]
    through: list[Line]
    last: list[Line]


def split(lines: Iterable[Line]) -> Parts:
    parts = Parts([], [], [])
    for line in lines:
        if line.constraint or line.wheel:
            parts.around.append(line)
        elif line.url:
            parts.last.append(line)
        elif line.is_options or in_stack(line.name):
            parts.around.append(line)
        else:
            parts.through.append(line)
    return parts


@attrs.frozen(kw_only=True)
class AgentInstaller(Installer):
    """``stock`` installs a text as the agent does: through its parser, its installer and its post packages.

    post: the projects that the operator has the agent install after the others.
    optional: those whose install may fail.
    """

    manager: Any
    settings: Settings
    stock: Callable[[str], None]
    post: frozenset[str]
    optional: frozenset[str]
    _logins: dict[str, str] = attrs.field(factory=dict, init=False, repr=False)

    def heeds(self, line: Line) -> bool:
        return all(is_heeded(option, self.settings) for option in line.options)

    def has_own_rule_for(self, line: Line) -> bool:
        if line.hashes or line.url:
            return False
        if line.name in self.optional:
            return True
        # The agent sets its flags by the pip that a task pins.
        return line.name == "pip" and not self.uv

    def builds_itself(self, line: Line) -> bool:
        return line.name in self.post and not line.hashes

    def respelled(self, line: Line) -> Line:
        """Give a checkout the agent's git login. Nothing is editable, as the next task gets the venv."""
        for editable in [option for option in line.options if option.name == "--editable"]:
            options = tuple(option for option in line.options if option is not editable)
            line = line.with_part(editable.text, editable.value, options=options)
        if not (line.url and line.url.startswith("git+")):
            return line
        if line.url not in self._logins:
            self._logins[line.url] = adapter.with_git_login(self.manager, line.url)
        return line.with_part(line.url, self._logins[line.url], url=self._logins[line.url])

    def install(self, lines: Sequence[Line], scratch: Path) -> None:
        if is_hash_locked(lines):
            super().install(lines, scratch)
            return
        parts = split(filter(self.heeds, lines))
        try:
            with self._alongside(parts.around, scratch):
                self.stock(render(parts.through, scratch))
        except subprocess.CalledProcessError as error:
            raise installer_failure(self.name, error.returncode) from None
        if parts.last:
            holding = [line for line in parts.around if not line.installs]
            # Without the flag, the legacy resolver keeps an installed namesake.
            self._run([*holding, *parts.last], scratch, ["--upgrade"] if self.legacy else [])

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
    python, config = adapter.python_of(manager), manager.session.config
    arguments = list(map(str, manager.install_flags()))

    def projects(key: str) -> frozenset[str]:
        return frozenset(map(canonicalize_name, config.get(f"agent.package_manager.{key}", None) or ()))

    installer = AgentInstaller(
        python=python,
        arguments=arguments,
        folder=adapter.folder_of(manager),
        manager=manager,
        settings=settings,
        stock=stock,
        post=projects("post_packages") or frozenset(["horovod"]),
        optional=projects("post_optional_packages") | projects("priority_optional_packages"),
    )
    if not adapter.is_uv(manager):
        interpreter = interpreter_at(python)
        pip = distributions(interpreter).get("pip")
        is_old = pip is not None and pip.installed.version.release < MODERN_PIP
        configured = pip_flags(interpreter.prefix)
        is_legacy = is_old or any(_LEGACY_FLAG in flag for flag in (*configured, *arguments))
        return attrs.evolve(installer, legacy=is_legacy, configured=configured)

    # Agent 3.0 leaves this unset in a venv that it reuses; uv would change the agent's own packages.
    adapter.point_uv_at(manager, python)
    is_set = "UV_INDEX_STRATEGY" in os.environ or any("--index-strategy" in flag for flag in arguments)
    if config.get("agent.package_manager.uv_unsafe_best_match", False) and not is_set:
        arguments.append("--index-strategy=unsafe-best-match")
    return attrs.evolve(installer, uv=uv_program(), arguments=arguments)
