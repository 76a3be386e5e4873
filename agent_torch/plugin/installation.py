"""A task's install. For each list, the agent calls ``replace``, installs, then calls ``post_install``."""

from __future__ import annotations

import contextlib
import functools
import subprocess
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence

from clearml_agent.helper.package.base import PackageManager
from clearml_agent.helper.package.conda_api import CondaAPI
from clearml_agent.helper.package.pytorch import PytorchRequirement
from packaging.utils import canonicalize_name

from agent_torch.environment.site import Environment
from agent_torch.facts.stack import NEEDING_TORCH
from agent_torch.install.installer import render, requirements_file
from agent_torch.install.session import InstallSession
from agent_torch.model.errors import StrictError
from agent_torch.model.findings import Code
from agent_torch.model.line import Document, Line
from agent_torch.plan import summary
from agent_torch.plugin.agent_installer import (
    AgentInstaller,
    as_text,
    loose_lines,
    may_name_torch,
    read_section,
    split,
)
from agent_torch.plugin.log import Refusal, described, explained, hiding_credentials, optional, say
from agent_torch.plugin.managers import CondaDetour, review_lock_file
from agent_torch.plugin.project_file import requirements_of_project
from agent_torch.plugin.task import Task

Rewrite = Callable[[str], str]
# The agent's default priority packages, none of which needs torch.
_BUILD_TOOLS = ("cython", "numpy", "pygobject", "setuptools", "uv")


class Installation:
    """The agent's own install is the first pass of a session, and ``post_install`` finishes it."""

    def __init__(self, task: Task, cwd: str | None) -> None:
        self._task = task
        self._folder = Path(cwd or ".").absolute()
        self._session: InstallSession | None = None
        self._project: Document | None = None
        self._has_begun = False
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
            finally:
                self._close()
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
        self._stock = _repeatable(manager, stock)
        return self._rewrite(self.conda.take_family() + text, self._stock)

    def is_whole(self, project: str) -> bool:
        return self._session is None or canonicalize_name(project) in self._session.environment.installed

    def post_install(self, manager: Any, stock: Callable[[], Any]) -> None:
        """Finish the list before the agent's checkouts and post packages, whose builds may import torch."""
        session = self._session
        has_more = any(getattr(handler, "post_install_req", None) for handler in manager.handlers)
        self._finish(is_last=not has_more)
        if not (session and has_more) or session.plan.request.hash_locked:
            stock()
            return
        # They may also be the first to need torch or a companion, so they are a first pass too.
        with explained():
            found, session = session.builds.found, self._begin(session.plan.document)
            session.builds.found += found
            lines = session.first_pass()

        def install(more: Sequence[Line]) -> None:
            with self._installer.alongside([*split(lines)[0], *more], session.scratch):
                stock()

        # The agent raises ValueError for a checkout that fails.
        while not session.attempt(lines, install, ValueError):
            lines, _ = self._without_new_builds(session)
        self._finish(is_last=True)

    def _rewrite(self, text: str, stock: Rewrite) -> str:
        with explained():
            session = self._plan_or_degrade(text)
            lines = self._first_pass(session) if session else []
        if session is None:
            return stock(text)
        rewritten = self._text(session, lines)
        self._installer.divert(functools.partial(self._install_list, session, lines))
        return rewritten

    def _install_list(self, session: InstallSession, lines: Sequence[Line], path: str) -> None:
        install = functools.partial(self._installer.install_file, session.scratch)
        while not session.attempt(lines, functools.partial(install, path), subprocess.CalledProcessError):
            lines, text = self._without_new_builds(session)
            path = requirements_file([Line(code=text)], session.scratch)

    def _without_new_builds(self, session: InstallSession) -> tuple[list[Line], str]:
        """The first pass again, and its text, after a build has turned out to need torch."""
        with explained():
            lines = session.first_pass()
        return lines, self._text(session, lines)

    def _text(self, session: InstallSession, lines: Sequence[Line]) -> str:
        ours, theirs = split(lines)
        if session.plan.request.hash_locked:
            return render([*ours, *theirs], session.scratch)
        # The agent installs its priority packages while it rewrites.
        is_early = self._has_priority_packages(theirs)
        with self._installer.alongside(ours, session.scratch) if is_early else contextlib.nullcontext():
            return render(ours, session.scratch) + self._stock(render(theirs, session.scratch))

    def _plan_or_degrade(self, text: str) -> InstallSession | None:
        """None where planning has failed for a task that may well need no torch."""
        task, lines = self._task, None
        try:
            document = self._project or read_section(text, self._folder)
            lines = document.flattened()
            session = self._begin(document)
        except Exception as error:
            lines = loose_lines(text) if lines is None else lines
            if may_name_torch(lines) or isinstance(error, StrictError):
                raise
            self._close()
            task.report(
                Code.CHECK_FAILED.warning(
                    f"a torch that a package pulls in will be PyPI's own: {described(error)}"
                )
            )
            task.is_degraded = True
            return None
        finally:
            task.asked += lines or ()
        say("\n".join(summary(session.plan)))
        return session

    def _recover(self) -> None:
        """A task without requirements may get the venv of a killed one, and would have it cached."""
        with optional("check the venv"), Environment.claimed(self._task.python, say) as (environment, _):
            environment.remove_edited(say)
            self._task.is_degraded |= bool(environment.damaged)

    def _begin(self, document: Document) -> InstallSession:
        self._close()
        installer = self._installer = AgentInstaller(PackageManager._selected_manager)
        worker = self._task.worker(installer.interpreter)
        # An edit that is there before this task's build is an earlier task's.
        keeps_edits, self._has_begun = self._has_begun, True
        self._session = InstallSession(
            installer, worker, self._task.settings, say, keeps_edits=keeps_edits, environ=self._task.environ
        )
        self._session.make_plan(document)
        return self._session

    def _first_pass(self, session: InstallSession) -> list[Line]:
        if session.plan.choice and self._has_priority_packages(session.plan.lines):
            session.install_stack_now()
        return session.first_pass()

    def _has_priority_packages(self, listed: Sequence[Line]) -> bool:
        keys = ("package_manager.priority_packages", "package_manager.priority_optional_packages")
        names = {canonicalize_name(name) for key in keys for name in self._task.config(key) or ()}
        # A task's own pin may take pip back to one that is too old for the wheels.
        return any(line.name in {"pip", *names} and line.name not in _BUILD_TOOLS for line in listed)

    def _finish(self, *, is_last: bool) -> None:
        session, task = self._session, self._task
        if session is None:
            return
        self._installer.stop_diverting()
        with explained():
            plan = session.finish(is_last=is_last)
        task.findings += plan.findings
        if session.is_degraded:
            say("this venv will not be cached, so the next task tries again")
            task.is_degraded = True
        torch = session.before.get("torch")
        is_leftover = (
            torch is not None and not torch.inherited and torch == session.environment.installed.get("torch")
        )
        task.has_leftover_torch = is_leftover and plan.request.projects.isdisjoint(NEEDING_TORCH)
        self._close()

    def _close(self) -> None:
        session, self._session = self._session, None
        if session:
            self._installer.stop_diverting()
            with optional("clean up"):
                session.close()


def _repeatable(manager: Any, stock: Rewrite) -> Rewrite:
    """The agent's rewrite sets checkouts aside for later. Each of these forgets what the last one did."""
    waiting = {each: each.post_install_req for each in manager.handlers if hasattr(each, "post_install_req")}

    def rewrite(text: str) -> str:
        for handler, requirements in waiting.items():
            handler.post_install_req = list(requirements)
        with _without_stock_torch(manager):
            return stock(text)

    return rewrite


@contextlib.contextmanager
def _without_stock_torch(manager: Any) -> Iterator[None]:
    handlers = manager.handlers
    manager.handlers = [handler for handler in handlers if not isinstance(handler, PytorchRequirement)]
    try:
        yield
    finally:
        manager.handlers = handlers
