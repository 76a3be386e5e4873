"""The package managers that install no plain list: conda, and uv or poetry with a lock file."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, Mapping

from clearml_agent.helper.package.base import PackageManager

from agent_torch import pipeline
from agent_torch.compat.hardware import why_unfit
from agent_torch.environment.distributions import kernels_of
from agent_torch.environment.site import interpreter_at
from agent_torch.facts.stack import FAMILY
from agent_torch.inputs.locations import is_elsewhere
from agent_torch.model.entry import Action
from agent_torch.model.errors import InputError
from agent_torch.model.files import local_path
from agent_torch.model.findings import Code
from agent_torch.model.line import Document, Line, Option, option_line
from agent_torch.plugin.agent_installer import as_text, loose_lines, may_name_torch, read_section
from agent_torch.plugin.log import explained, optional, say
from agent_torch.plugin.task import Task

_TOOLS = {"PoetryAPI": "poetry", "UvAPI": "uv"}


class CondaDetour:
    """Holds the family back while conda installs, and hands it to the pip step that follows."""

    def __init__(self, task: Task, folder: Path) -> None:
        self._task = task
        self._folder = folder
        self._family = ""

    def load(self, conda: Any, section: Mapping[str, Any], stock: Callable[[Mapping[str, Any]], Any]) -> Any:
        if conda.env_read_only or section.get("conda_env_json") or as_text(section.get("conda")).strip():
            say("the task brings its own conda packages, so nothing is rewritten")
            self._task.is_left_alone = True
            return stock(section)
        self._family, rest = self.split(as_text(section.get("pip")))
        self._task.asked += loose_lines(rest)
        result = stock({**section, "pip": rest})
        if self._family:
            # Conda had every other package, so the agent left its pip step out.
            PackageManager._selected_manager = conda.pip
            try:
                conda.pip.load_requirements({"pip": self.take_family()})
            finally:
                PackageManager._selected_manager = conda
        return result

    def take_family(self) -> str:
        family, self._family = self._family, ""
        return family

    def split(self, text: str) -> tuple[str, str]:
        """The lines that a rewrite has a say in, and the rest. A refusal comes before conda downloads."""
        with explained():
            try:
                document = read_section(text, self._folder)
            except InputError:
                if may_name_torch(loose_lines(text)):
                    raise
                return "", text
            lines = document.flattened()
            # For a path that is gone, the agent would take whatever has that name.
            gone = set(filter(is_elsewhere, (line for line in lines if local_path(line.url or ""))))
            if not (gone or may_name_torch(lines)):
                return "", text
            plan = pipeline.rewrite(
                document, self._task.worker(interpreter_at(self._task.python)), self._task.settings
            )
        family, rest = [], []
        for entry in plan.entries:
            is_ours = entry.candidate or entry.name in FAMILY or entry.original in gone
            is_untouched = entry.action is Action.KEPT and not is_ours
            if (
                entry.original
                and is_untouched
                and not (plan.request.hash_locked or entry.original.constraint)
            ):
                rest.append(entry.original)
            elif entry.original and not entry.original.constraint:
                family.append(entry.original)
        # pip reads the constraints where they lie.
        family += [option_line(Option("-c", path.as_uri())) for path in _constraint_files(document)]
        return _joined(family), _joined(rest)


def _constraint_files(document: Document) -> Iterator[Path]:
    for line, included in document.includes.items():
        if line.values("--requirement"):
            yield from _constraint_files(included)
        elif included.path:
            yield included.path


def _joined(lines: Iterable[Line]) -> str:
    """The agent's text for the lines, without comments: it takes a semicolon in one for a marker."""
    return "".join(f"{line.code}\n" for line in lines)


def review_lock_file(task: Task) -> bool:
    """Tell whether uv or poetry has installed a project, and judge a torch that was left to it."""
    manager = task.agent.package_api
    tool = _TOOLS.get(type(manager).__name__)
    # From agent 2.0, the same class also installs plain lists with uv.
    if not tool or not getattr(manager, "is_installed", True):
        return False
    if task.project_python:
        return True
    say(f"{tool} installed the repository's project, so nothing is rewritten")
    task.is_left_alone = True
    problem = None
    with optional("check the locked torch"):
        task.project_python = _python_of(manager)
        torch = task.installed.get("torch")
        reason = torch and why_unfit(torch.version, torch.backend, task.machine, kernels_of(torch))
        if torch and reason:
            problem = f"the locked torch {torch.version} does not fit this worker ({task.machine}): {reason}"
    if problem:
        hint = "lock a build for this worker, or use a queue whose workers fit"
        with explained():
            task.report(Code.IDLE_ACCELERATOR.warning(f"{problem}\nhint: {hint}"))
    return True


def _python_of(manager: Any) -> str:
    """The agent has both tools keep the environment in the project's folder."""
    project = Path(getattr(manager, "lockfile_path", None) or manager.path)
    return str(project / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))
