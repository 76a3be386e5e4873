"""The agent's package manager as an installer, and the lines that must go around it.

Its parser drops the name, extras and hash of ``name @ URL``, the URL of ``git+file:``, and a list's
sources, and takes a constraints file or a hash for a folder. It alone knows priority and post packages.
"""

from __future__ import annotations

import os
import subprocess
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence

import attrs
from packaging.utils import canonicalize_name

from agent_torch.environment.distributions import distributions
from agent_torch.environment.installer import (
    Installer,
    has_legacy_resolver,
    installer_failure,
    pip_flags,
    render,
    requirements_file,
)
from agent_torch.environment.site import interpreter_at
from agent_torch.environment.uv import default_index, uv_program
from agent_torch.facts.stack import COMPANIONS, FAMILY, XLA, in_stack
from agent_torch.lock.result import Lock
from agent_torch.model.entry import Action
from agent_torch.model.errors import InputError
from agent_torch.model.files import local_path
from agent_torch.model.line import Document, Line, Option, is_hash_locked, option_line
from agent_torch.model.settings import Settings
from agent_torch.plan import Plan, pipeline
from agent_torch.plugin import adapter
from agent_torch.plugin.log import explained, say
from agent_torch.plugin.task import Task, as_text, read_section
from agent_torch.record.line_syntax import parse_line
from agent_torch.record.locations import is_elsewhere, on_index, path_at
from agent_torch.record.requirements import project_of

_DROPPED_OPTIONS = ("--index-url", "--find-links", "--no-index")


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
    # Only the install will show whether these need torch.
    if any(package.is_assumed for package in lock.builds):
        return False
    if lock.unresolved and not lock.packages:
        return False
    if any(entry.action is not Action.KEPT for entry in lock.plan.entries):
        return False
    # Its pip may record a checkout as a plain pin, or keep an installed namesake in its place.
    if any(map(is_remote_checkout, lines)):
        return False
    return not agent_would_lose(lines, settings)


def agent_would_lose(lines: Sequence[Line], settings: Settings) -> bool:
    """Tell whether its parser would drop a source or a hash, or take a constraints file for a folder."""
    if any(line.hashes or "#sha256=" in line.code for line in lines):
        return True
    if any(line.index or line.constraint for line in lines):
        return True
    return any(option.name in _DROPPED_OPTIONS for option in heeded_options(lines, settings))


def heeded_options(lines: Iterable[Line], settings: Settings) -> list[Option]:
    """List the options that stand on lines of their own, and that an install obeys."""
    options = [option for line in lines if line.is_options for option in line.options]
    return [option for option in options if is_heeded(option, settings)]


def is_heeded(option: Option, settings: Settings) -> bool:
    """Tell whether it counts. As the main index, the worker's own stands in for PyPI and PyTorch's."""
    if option.name != "--index-url":
        return True
    return not (on_index(option.value, settings) or option.value.rstrip("/") == default_index())


def is_remote_checkout(line: Line) -> bool:
    return line.is_checkout and not path_at(line.url)


def may_change(line: Line) -> bool:
    """Tell whether the same line may bring other code tomorrow: a checkout, an archive, or a path."""
    if not line.url or is_elsewhere(line):
        return False
    return line.wheel is None or path_at(line.url) is not None


def split(lines: Iterable[Line]) -> tuple[list[Line], list[Line], list[Line]]:
    """Sort lines into those that go around the agent's parser, those that it gets, and those built last."""
    around, through, last = [], [], []
    for line in lines:
        if line.constraint or line.wheel:
            around.append(line)
        elif line.url:
            last.append(line)
        elif line.is_options or in_stack(line.name):
            around.append(line)
        else:
            through.append(line)
    return around, through, last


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
        if not line.url.startswith("git+"):
            return line
        if line.url not in self._logins:
            self._logins[line.url] = adapter.with_git_login(self.manager, line.url)
        return line.with_part(line.url, self._logins[line.url], url=self._logins[line.url])

    def install(self, lines: Sequence[Line], scratch: Path) -> None:
        if is_hash_locked(lines):
            super().install(lines, scratch)
            return
        around, through, last = split(filter(self.heeds, lines))
        # With this flag, those lines join every install that the agent runs meanwhile.
        flags = [f"--requirement={requirements_file(around, scratch)}"]
        self.manager.add_extra_install_flags(flags)
        try:
            self.stock(render(through, scratch))
        except subprocess.CalledProcessError as error:
            raise installer_failure(self.name, error.returncode) from None
        finally:
            self.manager.remove_extra_install_flags(flags)
        if last:
            holding = [line for line in around if not line.installs]
            # Without the flag, the legacy resolver keeps an installed namesake.
            self._run([*holding, *last], scratch, ["--upgrade"] if self.legacy else [])


def installer_of(task: Task, stock: Callable[[str], None]) -> AgentInstaller:
    """Describe the package manager with which the agent installs at this moment."""
    manager = adapter.selected_manager()
    python, arguments = adapter.python_of(manager), list(map(str, manager.install_flags()))

    def projects(key: str, *default: str) -> frozenset[str]:
        return frozenset(map(canonicalize_name, task.config(f"package_manager.{key}", default)))

    installer = AgentInstaller(
        python=python,
        arguments=arguments,
        folder=adapter.folder_of(manager),
        manager=manager,
        settings=task.settings,
        stock=stock,
        post=projects("post_packages", "horovod"),
        optional=projects("post_optional_packages") | projects("priority_optional_packages"),
    )
    if not adapter.is_uv(manager):
        interpreter = interpreter_at(python)
        pip, configured = distributions(interpreter).get("pip"), pip_flags(interpreter.prefix)
        is_legacy = has_legacy_resolver(pip.installed if pip else None, [*configured, *arguments])
        return attrs.evolve(installer, legacy=is_legacy, configured=configured)

    # Agent 3.0 leaves this unset in a venv that it reuses; uv would change the agent's own packages.
    adapter.point_uv_at(manager, python)
    is_set = "UV_INDEX_STRATEGY" in os.environ or any("--index-strategy" in flag for flag in arguments)
    if task.config("package_manager.uv_unsafe_best_match") and not is_set:
        arguments.append("--index-strategy=unsafe-best-match")
    return attrs.evolve(installer, uv=uv_program(), arguments=arguments)


class CondaDetour:
    """Holds the torch family back while conda installs, and hands it to the pip step that follows."""

    def __init__(self, task: Task, folder: Path) -> None:
        self._task = task
        self._folder = folder
        self._family = ""

    def load(self, conda: Any, section: Mapping[str, Any], stock: Callable[[Mapping[str, Any]], Any]) -> Any:
        has_conda_list = section.get("conda_env_json") or as_text(section.get("conda")).strip()
        if conda.env_read_only or has_conda_list:
            say("the task brings its own conda packages, so nothing is rewritten")
            self._task.is_left_alone = True
            return stock(section)
        self._family, rest = self.split(as_text(section.get("pip")))
        self._task.asked += loose_lines(rest)
        result = stock({**section, "pip": rest})
        if self._family:
            # Conda had every other package, so the agent left its pip step out.
            adapter.install_with_condas_pip(conda, self.take_family())
        return result

    def take_family(self) -> str:
        family, self._family = self._family, ""
        return family

    @explained()
    def split(self, text: str) -> tuple[str, str]:
        """Part the lines that a rewrite has a say in from the rest. A refusal precedes conda's downloads."""
        try:
            document = read_section(text, self._folder)
        except InputError:
            if may_name_torch(loose_lines(text)):
                raise
            return "", text
        lines = document.flattened()
        # For a path that is gone, the agent would take whatever has that name.
        gone = set(filter(is_elsewhere, (line for line in lines if local_path(line.url))))
        if not (gone or may_name_torch(lines)):
            return "", text
        family, rest = _parted(pipeline.rewrite(document, self._task.worker, self._task.settings), gone)
        # pip reads the constraints where they lie.
        family += [option_line(Option("-c", path.as_uri())) for path in _constraint_files(document)]
        return for_the_agent(family), for_the_agent(rest)


def _parted(plan: Plan, gone: set[Line]) -> tuple[list[Line], list[Line]]:
    """Sort the lines of a plan, less its constraints, into those for pip and those for conda."""
    for_pip, for_conda = [], []
    for entry in plan.entries:
        line = entry.original
        if line is None or line.constraint:
            continue
        is_chosen = entry.candidate or entry.name in FAMILY
        is_changed = line in gone or entry.action is not Action.KEPT
        if is_chosen or is_changed or plan.request.hash_locked:
            for_pip.append(line)
        else:
            for_conda.append(line)
    return for_pip, for_conda


def _constraint_files(document: Document) -> Iterator[Path]:
    for line, included in document.includes.items():
        if line.values("--requirement"):
            yield from _constraint_files(included)
        elif included.path:
            yield included.path


def for_the_agent(lines: Iterable[Line]) -> str:
    """Write lines without their comments, as the agent takes a semicolon in one for a marker."""
    return "".join(f"{line.code}\n" for line in lines)
