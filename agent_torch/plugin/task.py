"""One task as the plugin sees it: its settings, its worker, and what it keeps of the environment."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any, Callable, Mapping

import attrs
from packaging.utils import canonicalize_name

from agent_torch.compat.hardware import why_unfit
from agent_torch.environment.distributions import kernels_of
from agent_torch.environment.interpreter import Interpreter
from agent_torch.environment.site import Environment, interpreter_at
from agent_torch.facts.stack import FAMILY, NEEDING_TORCH, XLA
from agent_torch.fleet.verdicts import degrades
from agent_torch.model.errors import AgentTorchError
from agent_torch.model.findings import Code, Finding
from agent_torch.model.line import Line
from agent_torch.model.settings import Settings
from agent_torch.model.wheel import Installed
from agent_torch.model.worker import Worker
from agent_torch.plugin import cache_key, record
from agent_torch.plugin.agent_installer import as_text, python_of, read_section
from agent_torch.plugin.deviations import as_asked
from agent_torch.plugin.kept_findings import keep_findings, kept_findings
from agent_torch.plugin.log import explained, optional, say
from agent_torch.plugin.outcome import publish_build
from agent_torch.projects.xla.variables import variables_for
from agent_torch.settings import AgentKeyError, is_enabled, load_settings
from agent_torch.worker import agents_worker


def begin(agent: Any, record: Any) -> Task | None:
    """None where the task is left to the stock agent. ``record`` is the task as the server holds it."""
    config = agent._session.config
    # The task's Environment parameters, if the operator allows them. The agent applies them after the build.
    environ = {**os.environ, **(agent._get_task_os_env(config, record) or {})}
    with explained():
        if not is_enabled(config, environ):
            return None
        try:
            settings = load_settings(agent_config=config, environ=environ)
        except AgentKeyError as error:
            say(f"warning: not active, so torch is left to the agent: {error}")
            return None
    return Task(agent, record, attrs.evolve(settings, for_web_ui=True), environ)


def machine_for(agent: Any, settings: Settings, environ: Mapping[str, str]) -> Worker:
    """The worker with the devices that the agent was given, and the agent's own Python."""
    return agents_worker(settings, environ, cpu_only=bool(agent._session.config.get("agent.cpu_only", None)))


class Task:
    """What the build learns, for the steps that follow it.

    asked: the requirement lines that the task came with.
    findings: all that it has been told of.
    was_built, was_restored: whether the agent installed them, or took a venv from its cache.
    may_be_cached: false where the next task with this list may get other packages.
    is_our_build: whether we have installed its list, now or for the cached venv.
    has_leftover_torch: whether the venv has an earlier task's torch, and this task listed none.
    given_torch: the torch of its image or shared interpreter, if it runs on that one.
    is_left_alone: whether a lock file or its own conda packages decide what it gets.
    project_python: the interpreter of the environment that a lock file made, if one did.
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
        self.is_our_build = False
        self.has_leftover_torch = False
        self.is_left_alone = False
        self.given_torch: Installed | None = None
        self.project_python: str | None = None
        self.record = record
        self._freeze: Mapping[str, Any] = {}

    def config(self, key: str) -> Any:
        return self.agent._session.config.get(f"agent.{key}", None)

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

    def note_our_install(self, *, is_repeatable: bool) -> None:
        """On a cache hit nothing is installed again, so a source that may change rules the cache out."""
        self.is_our_build = True
        self.may_be_cached &= is_repeatable

    def cache_keys(self, sections: Any, stock: Callable[[Any], list[str]]) -> list[str]:
        """No keys, and so no cache, where we could not choose or install. The build says why."""
        if self.has_leftover_torch and isinstance(sections, list):
            # The freeze pins that torch, and under its key the venv would pass for our choice.
            sections = [section for section in sections if section is not self._freeze]
        try:
            return cache_key.salted(stock(sections), self.machine, self.settings, self._image)
        except AgentTorchError:
            return []

    def keep_findings(self) -> None:
        with optional("keep the findings with the venv"):
            keep_findings(Path(self.python).parent.parent, self.asked, self.findings)

    def review_cached_venv(self) -> None:
        """Say what a cached venv holds, and repeat what was said of it. Its devices may not work today."""
        with optional("read the environment"):
            if packages := self._stack:
                say(f"worker: {self.worker(interpreter_at(self.python))}")
                say(f"reusing {', '.join(f'{package.name} {package.version}' for package in packages)}")
            for finding in kept_findings(Path(self.python).parent.parent, self._asked()):
                self.findings.append(finding)
                say(finding)
        if self._torch and self._torch.inherited:
            self.given_torch = self._torch
        self._verify()

    def conclude(self, reconsider: Callable[[Task], None]) -> None:
        """Judge a torch that the agent has not installed, and tell the server what the task runs on.

        ``reconsider`` may hand the task back, once that torch is judged.
        """
        if self._is_concluded:
            return
        if not (self.was_built or self.was_restored):
            self.judge_image()
            reconsider(self)
            self._verify_image()
        elif self.was_built and not (self.is_our_build or self.is_left_alone):
            self._verify(with_torch=False)
        # Only now: the agent swallows a refusal the first time that it asks, and must get it again.
        self._is_concluded = True
        self.publish()

    def publish(self) -> None:
        with optional("record the build in the task"):
            torch = self.installed.get("torch")
            worker = str(self.worker(interpreter_at(self.python))) if torch else ""
            codes = [finding.code.value for finding in self.findings]
            backend = torch.backend if torch else None
            mode, as_of = self.settings.mode, self.settings.day_with_origin
            is_degraded = any(map(degrades, self.findings))
            publish_build(
                self.agent, self.id, mode, worker, self._stack, backend, codes, as_of, is_degraded=is_degraded
            )

    def judge_image(self) -> None:
        torch = self.given_torch = self._torch
        if torch is None:
            return
        say(f"the agent installs nothing, so the task runs on the torch {torch.version} that is there")
        with explained():
            if reason := why_unfit(torch.version, torch.backend, self.machine, kernels_of(torch)):
                problem = f"torch {torch.version} does not fit this worker ({self.machine}): {reason}"
                hint = "hint: use an image with a build for this worker, or a queue whose workers fit"
                self.report(Code.IDLE_ACCELERATOR.warning(f"{problem}\n{hint}"))

    def _verify_image(self) -> None:
        if self._torch:
            self._verify()

    @functools.cached_property
    def _torch(self) -> Installed | None:
        with optional("read the environment"):
            return self.installed.get("torch")
        return None

    def _verify(self, *, with_torch: bool = True) -> None:
        if self.settings.verify:
            from agent_torch.install.checks import Checker

            with explained():
                environment = Environment(self.python)
                worker = self.worker(environment.interpreter)
                checker = Checker(environment, worker, self.settings, self.environ, self.report)
                if with_torch:
                    checker.check(must_pass=True, computes=True)
                checker.check_imports(self._asked())

    @property
    def _stack(self) -> list[Installed]:
        return [self.installed[name] for name in NEEDING_TORCH if name in self.installed]

    def portable(self, freeze: Mapping[str, Any]) -> Mapping[str, Any]:
        self._freeze = freeze
        if not self.is_left_alone and freeze and freeze.get("pip"):
            with optional("record portable pins"):
                # Poetry's freeze is its lock, with this mark in the place of a version that is not installed.
                frozen = [line for line in freeze["pip"] if "==(!)" not in line or self._has(line)]
                pins = record.portable(frozen, self._asked(), self.installed, self.settings)
                if "torch" in self.installed:
                    pins = as_asked(
                        pins, self._asked(), self.installed, self.worker(interpreter_at(self.python))
                    )
                sources = record.sources(self._asked(), self.settings, self._folder)
                self._freeze = {**freeze, "pip": [*sources, *pins]}
        return self._freeze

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
        return self.project_python or python_of(self.agent.package_api)

    @property
    def _folder(self) -> Path:
        """Where the agent's installer runs: the root of the repository."""
        # Poetry's manager has no such folder, and neither has uv's in older agents.
        return Path(str(getattr(self.agent.package_api, "cwd", None) or ""))

    def _has(self, frozen: str) -> bool:
        return canonicalize_name(frozen.partition("==")[0]) in self.installed

    def _asked(self) -> list[Line]:
        if self.was_built:
            return self.asked
        return read_section(as_text(self.sections.get("pip")), None).flattened()

    @property
    def diff(self) -> str:
        """Its uncommitted changes."""
        return str(getattr(self.record.script, "diff", None) or "")

    @property
    def sections(self) -> Mapping[str, Any]:
        """The lists that the server holds for it."""
        return getattr(self.record.script, "requirements", None) or {}

    @functools.cached_property
    def installed(self) -> Mapping[str, Installed]:
        """What the finished environment holds."""
        return Environment(self.python).installed

    @functools.cached_property
    def _image(self) -> list[Installed]:
        """The system's torch family, if the venv will see it. An image keeps its name when it is updated."""
        if not self.config("package_manager.system_site_packages") or self.agent.is_conda:
            return []
        installed = Environment(str(self.agent.package_api.python)).installed
        return [installed[name] for name in FAMILY if name in installed]
