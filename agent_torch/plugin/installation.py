"""A task's install. For each list, the agent calls ``replace``, installs, then calls ``post_install``."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence

import attrs
from clearml_agent.helper.package.base import PackageManager
from clearml_agent.helper.package.conda_api import CondaAPI
from clearml_agent.helper.package.pytorch import PytorchRequirement
from packaging.utils import canonicalize_name

from agent_torch.inputs.line import Line
from agent_torch.install import build
from agent_torch.model.summary import summary
from agent_torch.model.worker import Worker
from agent_torch.plugin import lines, locked
from agent_torch.plugin.conda import CondaDetour
from agent_torch.plugin.failures import described, explained, optional
from agent_torch.plugin.installer import AgentInstaller
from agent_torch.plugin.log import hiding_credentials, say
from agent_torch.plugin.task import Task

Rewrite = Callable[[str], str]

# The agent's default priority packages, none of which needs torch.
_BUILD_TOOLS = ("cython", "numpy", "pygobject", "setuptools", "uv")


@attrs.frozen(kw_only=True)
class _Pending:
    """A list that has been prepared, and not yet finished."""

    text: str = attrs.field(repr=False)
    recorded: list[Line] = attrs.field(repr=False)
    build: build.Build
    installer: AgentInstaller
    worker: Worker


class Installation:
    def __init__(self, task: Task, cwd: str | None) -> None:
        self._task = task
        self._base = Path(cwd or ".").absolute()
        self._pending: _Pending | None = None
        self.conda = CondaDetour(task, self._base)

    def run(self, install: Callable[[], Any]) -> Any:
        self._task.was_built = True
        with hiding_credentials():
            try:
                result = install()
            finally:
                self._abandon()
            locked.review(self._task)
        return result

    def replace(self, manager: Any, section: str | Sequence[str], stock: Rewrite) -> str:
        """The text for the installer. ``stock`` is the rewrite of ``manager``, the agent's own."""
        text = lines.as_text(section)
        if self._task.is_left_alone:
            return stock(text)
        text = lines.without_missing_includes(text, self._base)
        with _without_stock_torch(manager):
            if isinstance(PackageManager._selected_manager, CondaAPI):
                # A repository's file: the agent hands it on to conda, where we meet it again.
                family, rest = self.conda.split(text)
                return family + stock(rest)
            return self._rewrite(self.conda.take_family() + text, stock)

    def post_install(self, manager: Any, stock: Callable[[], Any]) -> None:
        """The agent goes on to checkouts, local folders and post packages, whose builds may import torch."""
        has_more = any(getattr(handler, "post_install_req", None) for handler in manager.handlers)
        pending = self._finish(is_last=not has_more)
        if not (pending and has_more):
            stock()
            return
        # They may also be the first to need torch or a companion, so they are steered like a list.
        with explained():
            self._pending = self._prepare(pending.text, pending.installer, report=lambda repeated: None)
            ours, _ = self._split(self._pending)
        with pending.installer.with_options(lines.joined(line for line in ours if not line.name)):
            stock()
        self._finish()

    def _rewrite(self, text: str, stock: Rewrite) -> str:
        with explained():
            try:
                installer = AgentInstaller(PackageManager._selected_manager)
                pending = self._pending = self._prepare(text, installer)
                ours, theirs = self._split(pending)
                self._note(pending)
            except Exception as error:
                if lines.may_name_torch(text, self._base):
                    raise
                say(f"warning: a torch that a package pulls in will be PyPI's own: {described(error)}")
                pending = None
        if not pending:
            self._task.is_degraded = True
            self._task.asked += map(lines.single_line, text.splitlines())
            self._abandon()
            return stock(text)
        if pending.build.plan.hash_locked:
            return lines.joined([*ours, *theirs])
        if not self._has_priority_packages([*ours, *theirs]):
            return lines.joined(ours) + stock(lines.joined(theirs))
        # The agent installs those while it rewrites, and they must find the right torch.
        options = lines.joined(line for line in ours if not line.name)
        if any(line.name for line in ours):
            installer.install(lines.joined(ours))
        with installer.with_options(options):
            return options + stock(lines.joined(theirs))

    def _prepare(self, text: str, installer: AgentInstaller, report: Callable[[str], None] = say) -> _Pending:
        worker, settings = self._task.worker(installer.interpreter), self._task.settings
        prepared = build.prepare(
            text, installer, worker, settings, report, origin=lines.ORIGIN, base=self._base
        )
        report("\n".join(summary(prepared.plan)))
        recorded = lines.flattened(text, self._base)
        return _Pending(text=text, recorded=recorded, build=prepared, installer=installer, worker=worker)

    def _note(self, pending: _Pending) -> None:
        self._task.asked += pending.recorded
        torch = pending.build.before.get("torch")
        self._task.has_leftover_torch = bool(torch and not torch.inherited and not pending.build.plan.choice)

    def _split(self, pending: _Pending) -> tuple[list[Line], list[Line]]:
        choice = pending.build.plan.choice
        return lines.split(
            lines.flattened(pending.build.text, self._base),
            recorded=pending.recorded,
            chosen=[pick.name for pick in choice.picks] if choice else (),
        )

    def _has_priority_packages(self, listed: Sequence[Line]) -> bool:
        keys = ("package_manager.priority_packages", "package_manager.priority_optional_packages")
        names = {canonicalize_name(name) for key in keys for name in self._task.config(key) or ()}
        # A task's own pin may take pip back to one that is too old for the wheels.
        return any(line.name in {"pip", *names} and line.name not in _BUILD_TOOLS for line in listed)

    def _finish(self, is_last: bool = True) -> _Pending | None:
        pending, task = self._pending, self._task
        settings = attrs.evolve(task.settings, verify=task.settings.verify and is_last)
        if pending:
            with explained():
                shortfall = build.finish(
                    pending.build, pending.installer, pending.worker, settings, say, task.environ
                )
            if shortfall:
                say("note: this venv will not be cached, so the next task tries again")
                task.is_degraded = True
        self._pending = None
        return pending

    def _abandon(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            with optional("clean up"):
                build.abandon(pending.build, pending.installer)


@contextlib.contextmanager
def _without_stock_torch(manager: Any) -> Iterator[None]:
    handlers = manager.handlers
    manager.handlers = [handler for handler in handlers if not isinstance(handler, PytorchRequirement)]
    try:
        yield
    finally:
        manager.handlers = handlers
