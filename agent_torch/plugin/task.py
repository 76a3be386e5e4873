"""One task as the plugin sees it: its settings, its date, its worker, and the environment that it gets."""

from __future__ import annotations

import functools
import os
import re
import sys
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, Callable, Iterable, Mapping

import attrs

from agent_torch.environment.programs import run
from agent_torch.environment.site import Environment, interpreter_at
from agent_torch.facts.stack import NEEDING_TORCH, XLA
from agent_torch.fleet.verdicts import degrades
from agent_torch.install.checks import Checker, misfit_of
from agent_torch.model.errors import CheckError, NoBuildError
from agent_torch.model.findings import Code, Finding
from agent_torch.model.line import Document, Line, Record
from agent_torch.model.settings import Settings
from agent_torch.model.wheel import Installed
from agent_torch.model.worker import Worker
from agent_torch.plan import pipeline, summary
from agent_torch.plugin import adapter
from agent_torch.plugin.log import TaskError, described, explained, optional, say
from agent_torch.plugin.outcome import publish_build, tasks_of
from agent_torch.projects.xla.variables import variables_for
from agent_torch.record.format_table import LOCK_FILES
from agent_torch.record.formats import read_document, read_file
from agent_torch.record.python_pin import nearest_file
from agent_torch.server.lineage import Dated, Dates
from agent_torch.server.tasks import is_on
from agent_torch.settings import AgentKeyError, is_enabled, load_settings
from agent_torch.worker import agents_worker

_GIT_SECONDS = 30
_LISTS = r"(requirements|constraints).*\.(txt|in)|(pyproject|pylock.*)\.toml|\.lock|environment\.ya?ml"
_CHANGED_LIST = re.compile(rf"^\+\+\+ .*({_LISTS}|{'|'.join(map(re.escape, LOCK_FILES))})\b", re.MULTILINE)


def begin(agent: Any, record: Any) -> Task | None:
    """Take up a task, as the server holds it in ``record``. None where it is left to the stock agent."""
    config = adapter.config_of(agent)
    # The agent applies a task's own variables only after the install.
    environ = {**os.environ, **adapter.task_environment(agent, record)}
    with explained():
        if not is_enabled(config, environ):
            return None
        try:
            settings = load_settings(agent_config=config, environ=environ)
        except AgentKeyError as error:
            say(f"warning: not active, so torch is left to the agent: {error}")
            return None
    task = Task(agent, record, attrs.evolve(settings, for_web_ui=True), environ)
    if task.has_own_list:
        # That must precede the look into the venv cache.
        task.find_date(None)
    return task


def machine_for(agent: Any, settings: Settings, environ: Mapping[str, str]) -> Worker:
    """Describe the worker with the devices that the agent was given, and the agent's own Python."""
    return agents_worker(settings, environ, cpu_only=bool(adapter.agent_key(agent, "cpu_only")))


def on_python(machine: Worker, python: str) -> Worker:
    interpreter = interpreter_at(python)
    return attrs.evolve(machine, python=interpreter.version, free_threaded=interpreter.free_threaded)


def as_text(section: str | Iterable[str] | None) -> str:
    """Join a list, which the agent holds as text or as lines."""
    return section if isinstance(section, str) else "\n".join(section or ())


def read_section(text: str, folder: Path | None = None) -> Document:
    # The agent skips a file that is not there, so tasks with such a line have always run.
    return read_document(text, folder=folder, of_task=True, skip_steering=True)


def project_file_in(root: Path, working_dir: str = ".") -> Path | None:
    """Find the nearest project above the task's folder. A lock file goes before its project."""
    return nearest_file(root, working_dir, (*LOCK_FILES, "pyproject.toml"))


@attrs.define(eq=False, slots=False, repr=False)
class Task:
    """What the install learns, for the steps that follow it.

    asked: the requirement lines that the task came with.
    findings: all that it has been told of.
    was_installed, was_restored: whether the agent installed them, or only took a venv from its cache.
    may_be_cached: false where the next task with this list may get other packages.
    is_our_install: whether we have installed its list, now or for the cached venv.
    has_leftover_torch: whether the venv has an earlier task's torch, and this task listed none.
    given_torch: the torch of its image or shared interpreter, if it runs on that one.
    is_left_alone: whether a lock file or its own conda packages decide what it gets.
    project_python: the interpreter of the environment that a lock file made, if one did.
    runtime: its runtime properties when it began, in which a daemon says that it has routed it.
    freeze: what it records, once the agent has taken that.
    """

    agent: Any
    record: Any
    settings: Settings
    environ: Mapping[str, str]
    asked: list[Line] = attrs.Factory(list)
    findings: list[Finding] = attrs.Factory(list)
    was_installed: bool = False
    was_restored: bool = False
    may_be_cached: bool = True
    is_our_install: bool = False
    has_leftover_torch: bool = False
    is_left_alone: bool = False
    given_torch: Installed | None = None
    project_python: str | None = None
    runtime: Mapping[str, Any] = attrs.Factory(dict)
    freeze: Mapping[str, Any] = attrs.Factory(dict)
    _is_concluded: bool = False

    @property
    def id(self) -> str:
        return str(self.record.id)

    def config(self, key: str, default: Any = None) -> Any:
        return adapter.agent_key(self.agent, key, default)

    def section(self, key: str = "pip") -> str:
        """Return one of the lists that the server holds for it."""
        sections = getattr(self.record.script, "requirements", None) or {}
        return as_text(sections.get(key))

    @property
    def has_own_list(self) -> bool:
        if is_on(self.config("package_manager.force_repo_requirements_txt")):
            return False
        return any(map(self.section, ("pip", "conda")))

    @property
    def conda_list(self) -> str:
        """The one that goes with the pip list that the agent takes."""
        if not self.has_own_list:
            return ""
        takes_original = is_on(self.config("package_manager.force_original_requirements"))
        return self.section("org_conda" if takes_original else "conda") or self.section("conda")

    def lines(self) -> list[Line]:
        """Return the lines that it came with. On a cache hit the agent has not shown us any."""
        return self.asked if self.was_installed else read_section(self.section()).flattened()

    @functools.cached_property
    def machine(self) -> Worker:
        return machine_for(self.agent, self.settings, self.environ)

    @property
    def python(self) -> str:
        return self.project_python or adapter.python_of(self.agent.package_api)

    @property
    def worker(self) -> Worker:
        return on_python(self.machine, self.python)

    @functools.cached_property
    def installed(self) -> Mapping[str, Installed]:
        """What the finished environment holds."""
        return Environment(self.python).installed

    @functools.cached_property
    def torch(self) -> Installed | None:
        with optional("read the environment"):
            return self.installed.get("torch")
        return None

    @property
    def inherited_torch(self) -> Installed | None:
        return self.torch if self.torch and self.torch.inherited else None

    @property
    def stack(self) -> list[Installed]:
        return [self.installed[name] for name in NEEDING_TORCH if name in self.installed]

    @functools.cached_property
    def variables(self) -> dict[str, str]:
        with optional("set the XLA variables"):
            if XLA.name in self.installed:
                variables = variables_for(self.installed, self.machine, self.settings, self.environ)
                for name, value in variables.items():
                    say(f"set {name}={value}")
                return variables
        return {}

    @explained()
    def report(self, news: str | Finding) -> None:
        """Write to the task's log. Fails the task for a finding that the settings forbid."""
        if isinstance(news, Finding):
            self.settings.enforce([news])
            self.findings.append(news)
        say(news)

    def date_repositorys_list(self, root: Path | None) -> None:
        """Date a task without a list, once its code is there: by its commit, unless it changes a list."""
        if not self.has_own_list:
            diff = getattr(self.record.script, "diff", None) or ""
            self.find_date(None if _CHANGED_LIST.search(diff) else root)

    def find_date(self, checkout: Path | None) -> None:
        if self.settings.as_of == "auto":
            with optional("tell when the task's list was recorded"):
                if dated := _date_of_commit(checkout) or Dates(tasks_of(self.agent).client).of_task(self.id):
                    self.settings = self.settings.dated(*dated)
        if self.settings.day:
            say(f"as of {self.settings.day_with_origin}")

    def conclude(self, reconsider: Callable[[Task], None]) -> None:
        """Judge a torch that the agent has not installed, and tell the server what the task runs on.

        ``reconsider`` may hand the task back, once that torch is judged.
        """
        if self._is_concluded:
            return
        if self.was_installed:
            # A plain list that the agent has installed itself has no torch.
            if not (self.is_our_install or self.is_left_alone):
                self.verify(with_torch=False)
        elif not self.was_restored:
            self.judge_image()
            reconsider(self)
            if self.torch:
                self.verify()
        # Only now: the agent swallows a refusal the first time that it asks, and must get it again.
        self._is_concluded = True
        self.publish()

    @optional("record the build in the task")
    def publish(self) -> None:
        torch, mode = self.installed.get("torch"), self.settings.mode
        worker, backend = (self.worker, torch.backend) if torch else (None, None)
        codes = [finding.code for finding in self.findings]
        is_degraded = mode == "apply" and any(map(degrades, self.findings))
        as_of = self.settings.day_with_origin
        publish_build(self.agent, self.id, mode, codes, worker, self.stack, backend, as_of, is_degraded)

    @explained()
    def judge_image(self) -> None:
        torch = self.given_torch = self.torch
        if torch is None:
            return
        say(f"the agent installs nothing, so the task runs on the torch {torch.version} that is there")
        if misfit := misfit_of(torch, self.machine):
            hint = "use an image with a build for this worker, or a queue whose workers fit"
            self.report(Code.IDLE_ACCELERATOR.warning(f"{misfit}\nhint: {hint}"))

    @explained()
    def verify(self, *, with_torch: bool = True) -> None:
        if self.settings.verify:
            checker = Checker(Environment(self.python), self.worker, self.settings, self.environ, self.report)
            if with_torch:
                checker.check(must_pass=True, computes=True)
            checker.check_imports(self.lines())


class DryRun:
    """A task with ``mode: report``: the stock agent builds, and we only say what we would have done.

    agent_installs: whether the agent has begun to build an environment.
    """

    def __init__(self, task: Task) -> None:
        self._task = task
        self._seen: set[object] = set()
        self.agent_installs = False

    def of_list(self, section: Any) -> None:
        text = as_text(section).strip()
        # On a cache hit the agent comes by with every list of the task, the superseded ones too.
        is_current = self.agent_installs or text == self._task.section().strip()
        if text and is_current:
            self._report(text, lambda: read_section(text, adapter.folder_of(self._task.agent.package_api)))

    def of_project(self, folder: Path) -> None:
        if path := project_file_in(folder):
            self._report(path, lambda: read_file(path))

    @optional("tell what would be done")
    def of_image(self) -> None:
        """Judge the torch that is there, if the agent has installed nothing."""
        if self._seen or self.agent_installs:
            return
        self._seen.add(self._task)
        try:
            self._task.judge_image()
        except TaskError as failure:
            self._report_refusal(failure.error)
        else:
            self._task.publish()

    @optional("tell what would be done")
    def _report(self, subject: object, read: Callable[[], Record]) -> None:
        """Say what we would install, once for each list or project."""
        if subject in self._seen:
            return
        self._seen.add(subject)
        task = self._task
        python = task.python if hasattr(task.agent.package_api, "bin") else sys.executable
        try:
            worker = on_python(task.machine, python)
            plan = pipeline.predict(read(), worker, task.settings)
        except (NoBuildError, CheckError) as refusal:
            self._report_refusal(refusal)
            return
        say("\n".join(["report mode, so the agent builds its own way; we would install:", *summary(plan)]))
        codes = [finding.code for finding in plan.findings]
        backend = plan.build.backend if plan.build else None
        publish_build(task.agent, task.id, "report", codes, worker, plan.candidates, backend)

    def _report_refusal(self, refusal: Exception) -> None:
        say(f"report mode, so the agent goes on; this task would be refused: {described(refusal)}")
        codes = ["refused", *getattr(refusal, "causes", ())]
        publish_build(self._task.agent, self._task.id, "report", codes)


def _date_of_commit(checkout: Path | None) -> Dated | None:
    # Without its own .git, the answer would be for a repository around it.
    if checkout is None or not (checkout / ".git").exists():
        return None
    command = ["git", "-C", str(checkout), "log", "-1", "--no-show-signature", "--format=%ct %h"]
    words = run(command, os.environ, _GIT_SECONDS).stdout.split()
    if len(words) != 2:
        return None
    day = datetime.fromtimestamp(int(words[0]), timezone.utc).date()
    return Dated(day, f"when commit {words[1]} was made")
