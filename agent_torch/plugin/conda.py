"""Conda knows nothing of the GPU's generation, so the torch family goes to pip inside its environment."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable, Mapping

from clearml_agent.helper.package.base import PackageManager

from agent_torch import pipeline
from agent_torch.install.installer import interpreter_at
from agent_torch.model.names import FAMILY
from agent_torch.plugin import lines
from agent_torch.plugin.failures import explained
from agent_torch.plugin.log import say
from agent_torch.plugin.task import Task


class CondaDetour:
    """Holds the family back while conda installs, and hands it to the pip step that follows."""

    def __init__(self, task: Task, base: Path) -> None:
        self._task = task
        self._base = base
        self._family = ""

    def load(self, conda: Any, section: Mapping[str, Any], stock: Callable[[Mapping[str, Any]], Any]) -> Any:
        if (
            conda.env_read_only
            or section.get("conda_env_json")
            or lines.as_text(section.get("conda")).strip()
        ):
            say("the task brings its own conda packages, so nothing is rewritten")
            self._task.is_left_alone = True
            return stock(section)
        self._family, rest = self.split(lines.as_text(section.get("pip")))
        self._task.asked += map(lines.single_line, rest.splitlines())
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
        if not lines.may_name_torch(text, self._base):
            return "", text
        with explained():
            text = lines.without_missing_includes(text, self._base)
            worker = self._task.worker(interpreter_at(self._task.python))
            plan = pipeline.rewrite(text, worker, self._task.settings, origin=lines.ORIGIN, base=self._base)
            listed = lines.flattened(text, self._base)
            untouched = {line.code for line in lines.flattened(plan.text, self._base)}
        chosen = {*FAMILY, *(pick.name for pick in plan.choice.picks)} if plan.choice else set()
        rest = [line for line in listed if line.code in untouched and line.name not in chosen]
        if plan.hash_locked:
            rest = []
        return lines.joined(line for line in listed if line not in rest), lines.joined(rest)
