"""One task as the plugin sees it: its settings, its date, its worker, and the environment that it gets."""

from __future__ import annotations

import functools
import os
import re
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, Callable, Mapping

import attrs

from agent_torch.compat.hardware import why_unfit
from agent_torch.environment.distributions import kernels_of
from agent_torch.environment.interpreter import Interpreter
from agent_torch.environment.programs import run
from agent_torch.environment.site import Environment, interpreter_at
from agent_torch.facts.stack import NEEDING_TORCH, XLA
from agent_torch.fleet.verdicts import degrades
from agent_torch.model.findings import Code, Finding
from agent_torch.model.line import Line
from agent_torch.model.settings import Settings
from agent_torch.model.wheel import Installed
from agent_torch.model.worker import Worker
from agent_torch.plugin import adapter
from agent_torch.plugin.install_manager import as_text, read_section
from agent_torch.plugin.log import explained, optional, say
from agent_torch.plugin.outcome import publish_build, tasks_of
from agent_torch.projects.xla.variables import variables_for
from agent_torch.record.format_table import LOCK_FILES
from agent_torch.record.python_pin import nearest_file
from agent_torch.server.lineage import Dated, Dates
from agent_torch.server.tasks import is_on
from agent_torch.settings import AgentKeyError, is_enabled, load_settings
from agent_torch.worker import agents_worker

_GIT_SECONDS = 30
_LISTS = r"(requirements|constraints).*\.(txt|in)|(pyproject|pylock.*)\.toml|\.lock|environment\.ya?ml"
_CHANGED_LIST = re.compile(rf"^\+\+\+ .*({_LISTS})\b", re.MULTILINE)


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
    task.date_own_list()
    return task


def machine_for(agent: Any, settings: Settings, environ: Mapping[str, str]) -> Worker:
    """Describe the worker with the devices that the agent was given, and the agent's own Python."""
    return agents_worker(settings, environ, cpu_only=bool(adapter.agent_key(agent, "cpu_only")))


def project_file_in(root: Path, working_dir: str = ".") -> Path | None:
    """Find the nearest project above the task's folder. A lock file goes before its project."""
    return nearest_file(root, working_dir, (*LOCK_FILES, "pyproject.toml"))


def python_in_venv(venv: Path) -> str:
    return str(venv / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))


class Task:
    """What the install learns, for the steps that follow it.

    asked: the requirement lines that the task came with.
    findings: all that it has been told of.
    was_built, was_restored: whether the agent installed them, or took a venv from its cache.
    may_be_cached: false where the next task with this list may get other packages.
    is_our_install: whether we have installed its list, now or for the cached venv.
    has_leftover_torch: whether the venv has an earlier task's torch, and this task listed none.
    given_torch: the torch of its image or shared interpreter, if it runs on that one.
    is_left_alone: whether a lock file or its own conda packages decide what it gets.
    project_python: the interpreter of the environment that a lock file made, if one did.
    runtime: its runtime properties when it began, in which a daemon says that it has routed it.
    freeze: what it records, once the agent has taken that.
    """

    def __init__(self, agent: Any, record: Any, settings: Settings, environ: Mapping[str, str]) -> None:
        self.agent = agent
        self.settings = settings
        self.environ = environ
        self.asked: list[Line] = []
        self.id = str(record.id)
        self.findings: list[Finding] = []
        self.was_built = self.was_restored = False
        self._is_concluded = False
        self.may_be_cached = True
        self.is_our_install = False
        self.has_leftover_torch = False
        self.is_left_alone = False
        self.given_torch: Installed | None = None
        self.project_python: str | None = None
        self.record = record
        self.runtime: Mapping[str, Any] = {}
        self.freeze: Mapping[str, Any] = {}

    def config(self, key: str) -> Any:
        return adapter.agent_key(self.agent, key)

    @functools.cached_property
    def machine(self) -> Worker:
        return machine_for(self.agent, self.settings, self.environ)

    def report(self, news: str | Finding) -> None:
        """Write to the task's log. Raises CheckError for a finding that the settings forbid."""
        if isinstance(news, Finding):
            self.settings.enforce([news])
            self.findings.append(news)
        say(news)

    def worker(self, interpreter: Interpreter) -> Worker:
        return attrs.evolve(self.machine, python=interpreter.version, free_threaded=interpreter.free_threaded)

    def date_own_list(self) -> None:
        """Date a task that records its list. That must precede the look into the venv cache."""
        if self._has_own_list():
            self._date(None)

    def date_repositorys_list(self, root: Path | None) -> None:
        """Date any other task, once its code is there: by its commit, unless it changes a list."""
        if not self._has_own_list():
            diff = str(getattr(self.record.script, "diff", None) or "")
            self._date(None if _CHANGED_LIST.search(diff) else root)

    def _has_own_list(self) -> bool:
        if is_on(self.config("package_manager.force_repo_requirements_txt")):
            return False
        return any(self.sections.get(key) for key in ("pip", "conda"))

    def _date(self, checkout: Path | None) -> None:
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
        if not (self.was_built or self.was_restored):
            self.judge_image()
            reconsider(self)
            if self.torch:
                self.verify()
        elif self._has_agents_install():
            self.verify(with_torch=False)
        # Only now: the agent swallows a refusal the first time that it asks, and must get it again.
        self._is_concluded = True
        self.publish()

    def _has_agents_install(self) -> bool:
        """Tell whether the agent has installed a plain list just now, which then has no torch."""
        return self.was_built and not (self.is_our_install or self.is_left_alone)

    def publish(self) -> None:
        with optional("record the build in the task"):
            torch = self.installed.get("torch")
            worker = str(self.worker(interpreter_at(self.python))) if torch else ""
            codes = [finding.code.value for finding in self.findings]
            backend = torch.backend if torch else None
            mode, as_of = self.settings.mode, self.settings.day_with_origin
            is_degraded = any(map(degrades, self.findings))
            publish_build(
                self.agent, self.id, mode, worker, self.stack, backend, codes, as_of, is_degraded=is_degraded
            )

    def judge_image(self) -> None:
        torch = self.given_torch = self.torch
        if torch is None:
            return
        say(f"the agent installs nothing, so the task runs on the torch {torch.version} that is there")
        with explained():
            if reason := why_unfit(torch.version, torch.backend, self.machine, kernels_of(torch)):
                problem = f"torch {torch.version} does not fit this worker ({self.machine}): {reason}"
                hint = "hint: use an image with a build for this worker, or a queue whose workers fit"
                self.report(Code.IDLE_ACCELERATOR.warning(f"{problem}\n{hint}"))

    @functools.cached_property
    def torch(self) -> Installed | None:
        with optional("read the environment"):
            return self.installed.get("torch")
        return None

    def verify(self, *, with_torch: bool = True) -> None:
        if self.settings.verify:
            from agent_torch.install.checks import Checker

            with explained():
                environment = Environment(self.python)
                worker = self.worker(environment.interpreter)
                checker = Checker(environment, worker, self.settings, self.environ, self.report)
                if with_torch:
                    checker.check(must_pass=True, computes=True)
                checker.check_imports(self.lines())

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

    @property
    def python(self) -> str:
        return self.project_python or adapter.python_of(self.agent.package_api)

    def lines(self) -> list[Line]:
        """Return the lines that it came with. On a cache hit the agent has not shown us any."""
        if self.was_built:
            return self.asked
        return read_section(as_text(self.sections.get("pip")), None).flattened()

    @property
    def sections(self) -> Mapping[str, Any]:
        """The lists that the server holds for it."""
        return getattr(self.record.script, "requirements", None) or {}

    @property
    def conda_list(self) -> str:
        """The one that goes with the pip list that the agent takes."""
        if not self._has_own_list():
            return ""
        takes_original = is_on(self.config("package_manager.force_original_requirements"))
        original = self.sections.get("org_conda") if takes_original else None
        return as_text(original or self.sections.get("conda"))

    @functools.cached_property
    def installed(self) -> Mapping[str, Installed]:
        """What the finished environment holds."""
        return Environment(self.python).installed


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
