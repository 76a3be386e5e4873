"""A task's list under conda, which gets all but the torch family."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, Mapping

from agent_torch.environment.site import interpreter_at
from agent_torch.facts.stack import FAMILY
from agent_torch.model.entry import Action
from agent_torch.model.errors import InputError
from agent_torch.model.files import local_path
from agent_torch.model.line import Document, Line, Option, option_line
from agent_torch.plan import Plan, pipeline
from agent_torch.plugin import adapter
from agent_torch.plugin.install_manager import as_text, loose_lines, may_name_torch, read_section
from agent_torch.plugin.log import explained, say
from agent_torch.plugin.task import Task
from agent_torch.record.locations import is_elsewhere


class CondaDetour:
    """Holds the family back while conda installs, and hands it to the pip step that follows."""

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

    def split(self, text: str) -> tuple[str, str]:
        """Part the lines that a rewrite has a say in from the rest. A refusal precedes conda's downloads."""
        with explained():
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
            plan = pipeline.rewrite(
                document, self._task.worker(interpreter_at(self._task.python)), self._task.settings
            )
        family, rest = _parted(plan, gone)
        # pip reads the constraints where they lie.
        family += [option_line(Option("-c", path.as_uri())) for path in _constraint_files(document)]
        return _joined(family), _joined(rest)


def _parted(plan: Plan, gone: set[Line]) -> tuple[list[Line], list[Line]]:
    """Sort the lines of a plan, less its constraints, into those for pip and those for conda."""
    for_pip, for_conda = [], []
    for entry in plan.entries:
        line = entry.original
        if line is None or line.constraint:
            continue
        is_ours = entry.candidate or entry.name in FAMILY or line in gone
        if is_ours or entry.action is not Action.KEPT or plan.request.hash_locked:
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


def _joined(lines: Iterable[Line]) -> str:
    """Write the lines for the agent, without comments: it takes a semicolon in one for a marker."""
    return "".join(f"{line.code}\n" for line in lines)
