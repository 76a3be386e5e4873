"""A repository's uv or Poetry project. Its tool installs it, but for a locked torch that does not suit."""

from __future__ import annotations

import subprocess
from typing import Any

import attrs
from packaging.version import Version

from agent_torch.compat.hardware import why_unfit
from agent_torch.environment.distributions import kernels_of
from agent_torch.environment.installer import installer_for
from agent_torch.environment.site import interpreter_at
from agent_torch.facts.dependencies import build_requires
from agent_torch.facts.releases import nearest_release
from agent_torch.facts.stack import PROJECTS, XLA, library_kind
from agent_torch.install.steps import Install
from agent_torch.lock.includes import with_constraints
from agent_torch.model.choice import Build, Request, Source
from agent_torch.model.entry import Action, Entry, Step
from agent_torch.model.errors import InputError, NoBuildError
from agent_torch.model.findings import Code
from agent_torch.model.line import Document, Option, option_line
from agent_torch.model.requires import read_dependencies
from agent_torch.model.settings import Settings
from agent_torch.model.versions import Backend
from agent_torch.model.worker import Worker
from agent_torch.plan import Plan, pipeline, summary
from agent_torch.plugin import adapter
from agent_torch.plugin.lock_tools import LockTool
from agent_torch.plugin.log import Refusal, TaskError, explained, optional, say
from agent_torch.plugin.refusals import yield_to_a_better_worker
from agent_torch.plugin.task import Task, python_in_venv
from agent_torch.record.bindings import with_known_sources
from agent_torch.record.requirements import request_from

_COMPILED = {name for row in PROJECTS if row.kind in ("extension", "framework") for name in row.names}


def install_project(tool: LockTool, task: Task) -> Any:
    """Run in the place of the tool's install. Its own failures reach the agent as they are."""
    try:
        yield_to_a_better_worker(task)
        return _install(tool, task)
    except TaskError as error:
        raise Refusal(error) from None


def review_project(task: Task, tool: str) -> None:
    """Judge the torch of a project that was left to its tool."""
    say(f"{tool} installed the repository's project, so nothing is rewritten")
    task.is_left_alone = True
    problem = None
    with optional("check the locked torch"):
        # The agent has both tools keep the environment in the project's folder.
        task.project_python = python_in_venv(adapter.project_of_tool(task.agent.package_api) / ".venv")
        torch = task.installed.get("torch")
        if torch and (reason := why_unfit(torch.version, torch.backend, task.machine, kernels_of(torch))):
            problem = f"the locked torch {torch.version} does not fit this worker ({task.machine}): {reason}"
    if problem:
        hint = "lock a build for this worker, or use a queue whose workers fit"
        with explained():
            task.report(Code.IDLE_ACCELERATOR.warning(f"{problem}\nhint: {hint}"))


def _install(tool: LockTool, task: Task) -> Any:
    try:
        lock = tool.read_lock_file()
    except (InputError, subprocess.CalledProcessError) as error:
        return _left_to(tool, error)
    if not any(package.name == "torch" for package in lock.packages):
        return tool.install()

    python = tool.create_environment(lock)
    with explained():
        worker = task.worker(interpreter_at(python))
    try:
        # The tool locks again where its file was out of date.
        lock = tool.read_lock_file()
        document = _unhashed(lock.for_worker(worker), task.settings)
    except (InputError, subprocess.CalledProcessError) as error:
        return _left_to(tool, error)
    with explained():
        reason = _why_unsuitable(document, worker, task.settings)
        if reason is None:
            _refuse_what_cannot_work(document, worker, task.settings)
    if reason is None:
        return tool.install()

    say(f"the locked torch is not for this worker: {reason}")
    with explained():
        plan = _plan(document, worker, task)
    if plan is None:
        return tool.install()
    yield_to_a_better_worker(task, plan)
    ours = _names_left_to_us(plan)
    tool.install_around(
        python, worker, lock.select(worker), ours, lambda: _install_ours(plan, ours, python, task)
    )
    task.project_python, task.asked = python, [line for line in document.flattened() if line.installs]
    return None


def _install_ours(plan: Plan, ours: set[str], python: str, task: Task) -> None:
    """Install the stack beside the tool's packages, which the lock's other pins hold where they are."""
    lines = []
    for line in plan.document.flattened():
        if line.name in ours or line.is_options:
            lines.append(line)
        elif line.allowed:
            lines.append(attrs.evolve(line, constraint=True, index=""))
    document = with_constraints(
        attrs.evolve(plan.document, lines=tuple(line for line in lines if not line.constraint)),
        [line for line in lines if line.constraint],
    )
    with explained(), Install(
        installer_for(python), plan.worker, task.settings, say, environ=task.environ
    ) as install:
        lock = install.lock(document, keep={})
        say("\n".join(summary(lock.plan)))
        task.findings += install.apply(lock).findings


def _left_to(tool: LockTool, error: Exception) -> Any:
    """Let the tool install a lock that we cannot read. Its torch is judged afterwards."""
    say(Code.LINE_UNCHECKED.note(f"the project's torch is left to {tool.name}: {error}"))
    return tool.install()


def _unhashed(document: Document, settings: Settings) -> Document:
    """Drop the hashes, which the tool checks, and add the agent's extra indexes."""
    indexes = [option_line(Option("--extra-index-url", url)) for url in settings.extra_index_url]
    return attrs.evolve(document, lines=(*indexes, *(line.without_hashes() for line in document.lines)))


def _why_unsuitable(document: Document, worker: Worker, settings: Settings) -> str | None:
    """Tell why the locked torch must be replaced. None if it suits, or is one of the user's own."""
    request, _ = request_from(with_known_sources(document, settings).flattened(), settings)
    requirement = request.torch
    if requirement.own or requirement.version is None:
        return None
    backend = requirement.backend or nearest_release(requirement.version).pypi_backend(worker.os, worker.arch)
    if backend is None:
        return None
    if settings.backend:
        return None if backend == settings.backend else f"the back end is set to {settings.backend}"
    if backend.kind != worker.backend_kind:
        return f"it is the {backend} build"
    needs_runtime = worker.accelerator == "tpu" if settings.xla == "auto" else settings.xla == "on"
    if needs_runtime and request.projects.isdisjoint(XLA.names):
        return "it comes without an XLA runtime"
    # Poetry may lock by the metadata of another platform's wheel, as it does for torch 2.0.1.
    if requirement.backend is None and not _lists_libraries(request, requirement.version, backend, worker):
        return "it is locked without the CUDA libraries that it loads"
    return why_unfit(requirement.version, backend, worker)


def _lists_libraries(request: Request, version: Version, backend: Backend, worker: Worker) -> bool:
    """Tell whether a lock has libraries for PyPI's build, or that needs none."""
    requires = build_requires(Build(version=version, backend=backend, source=Source.PYPI), worker)
    dependencies = [
        dependency
        for dependency in read_dependencies(requires.lines if requires else ())
        if dependency.applies_to(worker)
    ]
    libraries = {dependency.name for dependency in dependencies if library_kind(dependency.name)}
    return not libraries or not libraries.isdisjoint(request.projects)


def _refuse_what_cannot_work(document: Document, worker: Worker, settings: Settings) -> None:
    """Refuse a compiled package that the tool would install, and that does not work on this worker."""
    if not any(line.name in _COMPILED for line in document.lines):
        return
    try:
        pipeline.predict(document, worker, attrs.evolve(settings, strict=False, fail_on=()))
    except NoBuildError as refusal:
        # The locked torch runs here, whatever our indexes have.
        if refusal.causes == ("line",):
            raise


def _plan(document: Document, worker: Worker, task: Task) -> Plan | None:
    """Plan the replacement. None if there is no better build, and the locked one serves this CPU."""
    try:
        return pipeline.predict(document, worker, task.settings)
    except NoBuildError as refusal:
        any_build_serves = task.machine.accelerator == "cpu" and not task.settings.backend
        if not any_build_serves or refusal.causes == ("line",):
            raise
        task.report(Code.INDEX_FALLBACK.note(f"keeping the locked build: {refusal.message}"))
        return None


def _names_left_to_us(plan: Plan) -> set[str]:
    def is_untouched(entry: Entry) -> bool:
        return entry.action is Action.KEPT and entry.stage is Step.LIST

    return {entry.name for entry in plan.entries if entry.name and not is_untouched(entry)}
