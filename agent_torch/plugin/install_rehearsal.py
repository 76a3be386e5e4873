"""``mode: report``: the stock agent builds, and we only say what we would have done."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any, Callable

from agent_torch.environment.site import interpreter_at
from agent_torch.model.errors import AgentTorchError, CheckError, NoBuildError
from agent_torch.model.line import Record
from agent_torch.plan import pipeline, summary
from agent_torch.plugin import adapter
from agent_torch.plugin.install_manager import as_text, read_section
from agent_torch.plugin.log import TaskError, optional, say
from agent_torch.plugin.outcome import publish_build
from agent_torch.plugin.task import Task, project_file_in
from agent_torch.record.formats import read_file


class Rehearsal:
    """agent_installs: whether the agent has begun to build an environment."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._seen: set[object] = set()
        self.agent_installs = False

    def of_list(self, section: Any) -> None:
        text = as_text(section).strip()
        # On a cache hit the agent comes by with every list of the task, the superseded ones too.
        is_current = self.agent_installs or text == as_text(self._task.sections.get("pip")).strip()
        if text and is_current:
            self._report(text, lambda: read_section(text, adapter.folder_of(self._task.agent.package_api)))

    def of_image(self) -> None:
        """Judge the torch that is there, if the agent has installed nothing."""
        task = self._task
        if self._seen or self.agent_installs:
            return
        self._seen.add(task)
        with optional("tell what would be done"):
            try:
                task.judge_image()
            except TaskError as failure:
                self._report_refusal(failure.refusal or AgentTorchError(str(failure)))
            else:
                task.publish()

    def of_project(self, folder: Path) -> None:
        if path := project_file_in(folder):
            self._report(path, lambda: read_file(path))

    def _report(self, subject: object, read: Callable[[], Record]) -> None:
        """Say what we would install, once for each list or project."""
        if subject in self._seen:
            return
        self._seen.add(subject)
        task = self._task
        with optional("tell what would be done"):
            try:
                worker = task.worker(interpreter_at(self._python()))
                plan = pipeline.predict(read(), worker, task.settings)
            except (NoBuildError, CheckError) as refusal:
                self._report_refusal(refusal)
                return
            say(
                "\n".join(["report mode, so the agent builds its own way; we would install:", *summary(plan)])
            )
            codes = [finding.code.value for finding in plan.findings]
            backend = plan.build.backend if plan.build else None
            publish_build(task.agent, task.id, "report", str(worker), plan.candidates, backend, codes)

    def _report_refusal(self, refusal: AgentTorchError) -> None:
        say(f"report mode, so the agent goes on; this task would be refused: {refusal}")
        publish_build(self._task.agent, self._task.id, "report", "", [], None, ["refused", *refusal.causes])

    def _python(self) -> str:
        return self._task.python if hasattr(self._task.agent.package_api, "bin") else sys.executable
