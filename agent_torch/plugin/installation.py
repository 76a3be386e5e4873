"""A task's install. The agent hands each list to ``replace``, which installs it and leaves nothing to do."""

from __future__ import annotations

import contextlib
import functools
import os
from pathlib import Path
from typing import Any, Callable, Sequence

from agent_torch.environment.distributions import text_if_any
from agent_torch.environment.interpreter import python_in_venv
from agent_torch.environment.site import Environment, interpreter_at
from agent_torch.facts.stack import in_stack
from agent_torch.install.checks import misfit_of, unfit_torch
from agent_torch.install.steps import Install
from agent_torch.lock.resolver import SourceDown
from agent_torch.lock.result import Lock
from agent_torch.model.errors import DriverError, InputError, NoBuildError, foreseen, not_for_this_worker
from agent_torch.model.findings import Code
from agent_torch.model.line import Document, Line
from agent_torch.model.wheel import Installed
from agent_torch.model.worker import Worker
from agent_torch.plan import Plan, summary
from agent_torch.plugin import adapter
from agent_torch.plugin.install_manager import (
    CondaDetour,
    agent_can_install,
    agent_would_lose,
    for_the_agent,
    installer_of,
    loose_lines,
    may_change,
    may_name_torch,
)
from agent_torch.plugin.install_record import with_logins
from agent_torch.plugin.log import Refusal, TaskError, described, explained, hiding_credentials, optional, say
from agent_torch.plugin.refusals import yield_to_a_better_worker
from agent_torch.plugin.task import Task, as_text, on_python, project_file_in, read_section
from agent_torch.record.formats import read_file
from agent_torch.worker import worker_for

Rewrite = Callable[[str], str]

# What the agent adds by itself to a task that lists nothing.
_AGENTS_OWN = ("clearml", "nbconvert", "ipython")


class Installation:
    """The lists of one task, in turn.

    has_installed: true from our install of a list until the agent has finished with that list.
    has_changed_the_venv: whether the freeze that the agent took at the start is out of date.
    """

    def __init__(self, task: Task, folder: Path) -> None:
        self.task = task
        self._folder = folder.absolute()
        self._project: Document | None = None
        self._locked: set[str] = set()
        self._broken_driver: DriverError | None = None
        self._has_begun = False
        self.has_installed = self.has_changed_the_venv = False
        self.conda = CondaDetour(task, self._folder)

    def run(self, install: Callable[[], Any], working_dir: str | None) -> Any:
        """Run the agent's install. ``working_dir`` is the task's folder in its repository, if it has one."""
        self.task.was_installed, self.task.was_restored = True, False
        with hiding_credentials():
            try:
                self._remove_half_installed()
                result = install()
                tool = adapter.lock_tool_of(self.task.agent.package_api)
                if tool is None:
                    self._complete(working_dir)
                elif not self.task.project_python:
                    _review_project(self.task, tool)
                yield_to_a_better_worker(self.task)
            except Refusal as refusal:
                raise refusal.args[0] from None
        return result

    def _complete(self, working_dir: str | None) -> None:
        if self.task.is_left_alone:
            return
        if not self._has_begun:
            self._remove_damaged_stack()
        if working_dir:
            self._project = _requirements_of_project(self.task, self._folder, working_dir)
        if self._project:
            # The agent takes only text, and hands it back to us to be planned.
            self.task.agent.package_api.load_requirements({"pip": for_the_agent(self._project.flattened())})
        elif not self._has_begun:
            self._judge_inherited_torch()

    def _judge_inherited_torch(self) -> None:
        """Judge the image's torch, on which a task without any list runs."""
        task, findings = self.task, []
        if torch := task.inherited_torch:
            task.given_torch = torch
            with optional("judge the image's torch"):
                findings = list(unfit_torch(torch, task.machine))
        for finding in findings:
            task.report(finding)

    def replace(self, manager: Any, section: str | Sequence[str] | None, stock: Rewrite) -> str:
        """Install a list, and return what is left for the agent. ``stock`` is its own rewrite."""
        text = as_text(section)
        if self.task.is_left_alone:
            return stock(text)
        with adapter.without_stock_torch(manager):
            if adapter.is_conda(adapter.selected_manager()):
                # A repository's file: the agent hands it on to conda, where we meet it again.
                family, rest = self.conda.split(text)
                return family + stock(rest)
            text = self.conda.take_family() + text
            self.has_installed = self._install(text, functools.partial(_install_as_the_agent, manager, stock))
            return "" if self.has_installed else stock(text)

    def _install(self, text: str, stock: Callable[[str], None]) -> bool:
        """Install a list. False for one that needs no torch, which is left to the agent as it is."""
        task, lines = self.task, loose_lines(text)
        with contextlib.ExitStack() as stack:
            try:
                with explained():
                    document = self._project or self._read(text)
                    lines = document.flattened()
                    install = stack.enter_context(self._begin(lines, stock))
                    lock = self._lock(install, document)
            except TaskError as failure:
                self._leave_to_the_agent(failure, lines)
                return False
            finally:
                task.asked += lines
            return self._carry_out(install, lock, lines)

    def _read(self, text: str) -> Document:
        document = read_section(self._with_logins(text), self._folder)
        if not self.task.conda_list:
            return document
        from agent_torch.record.conda_env import with_condas_pins

        return with_condas_pins(document, self.task.conda_list)

    def _with_logins(self, text: str) -> str:
        """Give a recorded list's sources the logins that they have in the list that it was made from."""
        if not self.task.section():
            return text
        first = self.task.section("org_pip") or text_if_any(self._folder / "requirements.txt")
        return with_logins(text, loose_lines(first))

    def _lock(self, install: Install, document: Document) -> Lock:
        try:
            return install.lock(document)
        except NoBuildError as refusal:
            # With a broken driver, the refusal was only for the CPU.
            raise self._broken_driver or refusal from None

    def _leave_to_the_agent(self, failure: TaskError, lines: Sequence[Line]) -> None:
        """Leave a list that could not be locked to the agent, or raise the failure if that is not safe."""
        error = failure.error
        # Any other error of ours is about torch, or would meet the agent too.
        is_avoidable = isinstance(error, (InputError, SourceDown)) or not foreseen(error)
        if not is_avoidable:
            raise failure
        if may_name_torch(lines) or agent_would_lose(lines, self.task.settings):
            raise failure
        message = f"a torch that a package pulls in will be PyPI's own: {described(error)}"
        self.task.report(Code.CHECK_FAILED.warning(message))
        self.task.may_be_cached = False

    @explained()
    def _carry_out(self, install: Install, lock: Lock, lines: Sequence[Line]) -> bool:
        task, plan, environment = self.task, lock.plan, install.environment
        self._require_the_driver(plan)
        say("\n".join(summary(plan)))
        # The torch of an image or a shared interpreter is given, and never one that a task has left.
        is_leftover = _has_own_torch(environment) and self._is_the_agents_venv(environment.python)
        task.given_torch = None if is_leftover else environment.installed.get("torch")
        yield_to_a_better_worker(task, plan)
        is_ours = self._project is not None or not agent_can_install(lock, lines, task.settings)
        if is_ours:
            plan = install.apply(lock)
            self._require_the_driver(plan)
            task.is_our_install = True
            # On a cache hit nothing is installed again.
            task.may_be_cached &= not any(map(may_change, lines))
        else:
            install.leave(lock)
        self.has_changed_the_venv |= is_ours or environment.has_lost_packages
        self._locked.update(package.name for package in lock.packages)
        self._locked.update(line.name for line in plan.lines if line.installs)

        task.findings += plan.findings
        task.has_leftover_torch = _has_own_torch(environment) and "torch" not in self._locked
        is_idle = any(finding.code is Code.IDLE_ACCELERATOR for finding in plan.findings)
        if is_idle and plan.worker.accelerator == "tpu":
            say("this venv will not be cached, so the next task looks for a TPU runtime again")
            task.may_be_cached = False
        return is_ours

    def _begin(self, lines: Sequence[Line], stock: Callable[[str], None]) -> Install:
        task, self._has_begun = self.task, True
        installer = installer_of(task, stock)
        return Install(
            installer,
            self._worker(installer.python, lines),
            task.settings,
            say,
            is_reused=self._is_the_agents_venv(installer.python),
            own=self._locked,
            environ=task.environ,
        )

    def _worker(self, python: str, lines: Sequence[Line]) -> Worker:
        """Describe the worker. With a broken driver it is its CPU, until the list turns out to need torch."""
        task = self.task
        try:
            machine = task.machine
        except DriverError as error:
            if may_name_torch(lines):
                raise
            task.report(Code.CHECK_FAILED.warning(str(error)))
            self._broken_driver = error
            machine = worker_for(task.settings, None, task.environ, cpu_only=True)
        return on_python(machine, python)

    def _require_the_driver(self, plan: Plan) -> None:
        if self._broken_driver and plan.choice:
            raise self._broken_driver

    def _is_the_agents_venv(self, python: str) -> bool:
        """Tell whether the agent has made it, and was not told to use it as it is, as with an image's."""
        interpreter = interpreter_at(python)
        venvs = os.path.expanduser(os.path.expandvars(str(self.task.config("venvs_dir"))))
        is_in_its_folder = Path(venvs).resolve() in Path(interpreter.prefix, "bin").resolve().parents
        return interpreter.is_virtual and is_in_its_folder

    @optional("check the venv")
    def _remove_half_installed(self) -> None:
        """Clean up after a killed task. The agent runs pip before any list, and pip fails on a half."""
        if os.path.exists(self.task.python):
            with Environment.claimed(self.task.python, say):
                pass

    def _remove_damaged_stack(self) -> None:
        """Remove what an earlier task has broken. A task without any list would have that cached."""
        with optional("check the venv"), Environment.claimed(self.task.python, say) as environment:
            if self._is_the_agents_venv(self.task.python):
                environment.find_damage(list(filter(in_stack, environment.installed)), counts_edits=True)
                environment.remove(set(environment.damaged))


def _review_project(task: Task, tool: str) -> None:
    """Judge the torch of a project that was left to uv or Poetry."""
    say(f"{tool} installed the repository's project, so nothing is rewritten")
    task.is_left_alone = True
    misfit = ""
    with optional("check the locked torch"):
        # The agent has both tools keep the environment in the project's folder.
        task.project_python = python_in_venv(adapter.project_of_tool(task.agent.package_api) / ".venv")
        misfit = misfit_of(task.torch, task.machine) if task.torch else ""
    if misfit:
        hint = "lock a build for this worker, or use a queue whose workers fit"
        task.report(Code.IDLE_ACCELERATOR.warning(f"the locked {misfit}\nhint: {hint}"))


def _has_own_torch(environment: Environment) -> bool:
    torch = environment.installed.get("torch")
    return torch is not None and not torch.inherited


def _install_as_the_agent(manager: Any, stock: Rewrite, text: str) -> None:
    packages = adapter.selected_manager()
    with packages.temp_file("agent-torch", stock(text)) as path:
        packages.install_from_file(path)
    manager.post_install(packages.session, package_manager=packages)


@explained()
def _requirements_of_project(task: Task, root: Path, working_dir: str) -> Document | None:
    """Read a project that the agent would pass over, if it names torch and the task lists nothing."""
    if any(line.installs and line.name not in _AGENTS_OWN for line in task.asked):
        return None
    path = project_file_in(root, working_dir)
    if path is None:
        return None
    environment = Environment(task.python)
    torch = environment.installed.get("torch")
    is_in_the_venv = environment.interpreter.is_virtual and _has_own_torch(environment)
    if torch and not is_in_the_venv:
        say(f"the agent does not install {path.name}, so the task runs on the system's torch {torch.version}")
        return None

    try:
        document = read_file(path).for_worker(task.worker)
    except InputError as error:
        _warn_of_leftover(task, torch, str(error))
        return None
    if document.exclusion and (document.hides_torch or document.exclusion.cause == "python"):
        raise not_for_this_worker(document.exclusion)
    if not may_name_torch(document.flattened()):
        _warn_of_leftover(task, torch, f"the agent does not install {path.name}, which names no torch")
        return None
    say(f"the task lists no requirements, so it gets those of {path.name}")
    return document


def _warn_of_leftover(task: Task, torch: Installed | None, cause: str) -> None:
    if torch:
        message = f"the venv has an earlier task's torch {torch.version}: {cause}"
        task.report(Code.LINE_UNCHECKED.warning(message))
