"""A task's install. The agent hands each list to ``replace``, which installs it and leaves nothing to do."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence

from clearml_agent.helper.package.base import PackageManager
from clearml_agent.helper.package.conda_api import CondaAPI
from clearml_agent.helper.package.pytorch import PytorchRequirement

from agent_torch.environment.site import Environment, interpreter_at
from agent_torch.facts.stack import in_stack
from agent_torch.install.steps import Install
from agent_torch.lock.result import Lock
from agent_torch.model.entry import Action
from agent_torch.model.errors import NoBuildError, StrictError
from agent_torch.model.findings import Code
from agent_torch.model.line import Document, Line
from agent_torch.plan import summary
from agent_torch.plugin.agent_installer import (
    as_text,
    installer_of,
    loose_lines,
    may_name_torch,
    names_a_source,
    read_section,
)
from agent_torch.plugin.log import Refusal, described, explained, hiding_credentials, optional, say
from agent_torch.plugin.managers import CondaDetour, review_lock_file
from agent_torch.plugin.project_file import requirements_of_project
from agent_torch.plugin.task import Task

Rewrite = Callable[[str], str]


class Installation:
    """``has_installed`` is true from our install of a list until the agent has finished with that list."""

    def __init__(self, task: Task, cwd: str | None) -> None:
        self._task = task
        self._folder = Path(cwd or ".").absolute()
        self._project: Document | None = None
        self._has_begun = False
        self.has_installed = self.has_changed_the_venv = False
        self.conda = CondaDetour(task, self._folder)

    def run(self, install: Callable[[], Any], working_dir: str | None) -> Any:
        """``working_dir`` is the task's folder in its repository; None for a task without one."""
        self._task.was_built = True
        with hiding_credentials():
            try:
                result = install()
                if not review_lock_file(self._task):
                    self._complete(working_dir)
            except Refusal as refusal:
                raise refusal.args[0] from None
        return result

    def _complete(self, working_dir: str | None) -> None:
        if self._task.is_left_alone:
            return
        if not self._has_begun:
            self._recover()
        with explained():
            if working_dir:
                self._project = requirements_of_project(self._task, self._folder, working_dir)
        if self._project:
            # The agent takes only text, and hands it back to us to be planned.
            text = "".join(f"{line.code}\n" for line in self._project.flattened())
            self._task.agent.package_api.load_requirements({"pip": text})

    def replace(self, manager: Any, section: str | Sequence[str], stock: Rewrite) -> str:
        """The text for the installer. ``stock`` is the rewrite of ``manager``, the agent's own."""
        text = as_text(section)
        if self._task.is_left_alone:
            return stock(text)
        with _without_stock_torch(manager):
            if isinstance(PackageManager._selected_manager, CondaAPI):
                # A repository's file: the agent hands it on to conda, where we meet it again.
                family, rest = self.conda.split(text)
                return family + stock(rest)
            text = self.conda.take_family() + text
            with explained():
                self.has_installed = self._install(
                    text, lambda text: _install_as_the_agent(manager, stock, text)
                )
            return "" if self.has_installed else stock(text)

    def _install(self, text: str, stock: Callable[[str], None]) -> bool:
        """Install a list. False for one that needs no torch, which is left to the agent as it is."""
        task, lines = self._task, None
        with contextlib.ExitStack() as stack:
            try:
                document = self._project or read_section(text, self._folder)
                lines = document.flattened()
                install = stack.enter_context(self._begin(stock))
                lock = install.lock(document)
            except Exception as error:
                lines = loose_lines(text) if lines is None else lines
                is_ours = may_name_torch(lines) or any(map(names_a_source, lines))
                if is_ours or isinstance(error, (NoBuildError, StrictError)):
                    raise
                message = f"a torch that a package pulls in will be PyPI's own: {described(error)}"
                task.report(Code.CHECK_FAILED.warning(message))
                task.is_degraded = True
                return False
            finally:
                task.asked += lines or ()

            say("\n".join(summary(lock.plan)))
            is_ours = self._project is not None or _is_ours(lock, lines)
            self.has_changed_the_venv |= (
                is_ours or install.environment.was_repaired or bool(install.environment.damaged)
            )
            if is_ours:
                plan = install.apply(lock)
            else:
                plan = lock.plan
                install.leave(lock)
            task.findings += plan.findings
            torch = install.environment.installed.get("torch")
            task.has_leftover_torch = torch is not None and not (torch.inherited or plan.choice)
            if any(
                finding.code is Code.IDLE_ACCELERATOR and "no TPU runtime" in finding.message
                for finding in plan.findings
            ):
                say("this venv will not be cached, so the next task tries again")
                task.is_degraded = True
        return is_ours

    def _begin(self, stock: Callable[[str], None]) -> Install:
        task = self._task
        installer = installer_of(PackageManager._selected_manager, task.settings, stock)
        # What a task's second list finds there is its first one's.
        is_reused, self._has_begun = self._is_the_agents_venv(installer.python) and not self._has_begun, True
        worker = task.worker(interpreter_at(installer.python))
        return Install(installer, worker, task.settings, say, is_reused=is_reused, environ=task.environ)

    def _is_the_agents_venv(self, python: str) -> bool:
        """False for an interpreter that the agent was told to use as it is, such as an image's."""
        interpreter = interpreter_at(python)
        venvs = os.path.realpath(os.path.expanduser(str(self._task.config("venvs_dir"))))
        is_in_its_folder = Path(venvs) in Path(os.path.realpath(interpreter.prefix), "bin").parents
        return interpreter.is_virtual and is_in_its_folder

    def _recover(self) -> None:
        """A task without requirements may get the venv of a killed one, and would have it cached."""
        with optional("check the venv"), Environment.claimed(self._task.python, say) as (environment, _):
            if self._is_the_agents_venv(self._task.python):
                environment.find_damage(list(filter(in_stack, environment.installed)), counts_edits=True)
                environment.remove(set(environment.damaged))


def _is_ours(lock: Lock, lines: Sequence[Line]) -> bool:
    """Whether the agent would not install this list as it was locked."""
    plan = lock.plan
    is_changed = any(entry.action is not Action.KEPT for entry in plan.entries)
    # Its parser drops a URL's hash, and takes a constraints file or a hash for a folder.
    loses = any(
        names_a_source(line) or line.constraint or line.hashes or "#sha256=" in line.code for line in lines
    )
    is_unknown = bool(lock.unresolved) and not lock.packages
    return (
        plan.choice is not None
        or is_changed
        or loses
        or is_unknown
        or any(each.is_assumed for each in lock.builds)
    )


def _install_as_the_agent(manager: Any, stock: Rewrite, text: str) -> None:
    packages = PackageManager._selected_manager
    with packages.temp_file("agent-torch", stock(text)) as path:
        packages.install_from_file(path)
    manager.post_install(packages.session, package_manager=packages)


@contextlib.contextmanager
def _without_stock_torch(manager: Any) -> Iterator[None]:
    handlers = manager.handlers
    manager.handlers = [handler for handler in handlers if not isinstance(handler, PytorchRequirement)]
    try:
        yield
    finally:
        manager.handlers = handlers
