"""The functions that programs call."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, Sequence, Union

from agent_torch.model.errors import InputError
from agent_torch.model.line import Record
from agent_torch.model.worker import Worker
from agent_torch.plan import Plan, pipeline
from agent_torch.record.formats import read_file, read_record
from agent_torch.record.python_pin import with_pin_beside
from agent_torch.settings import load_settings
from agent_torch.worker import worker_for
from agent_torch.worker.description import worker_from

if TYPE_CHECKING:
    from agent_torch.fleet.matrix import Matrix

Requirements = Union[str, Sequence[str], "os.PathLike[str]"]


class _HasId(Protocol):
    @property
    def id(self) -> str: ...


def resolve(
    requirements: Requirements,
    *,
    worker: Worker | str | os.PathLike[str] | None = None,
    **settings: object,
) -> Plan:
    """Rewrite requirements, given as text, lines or a ``Path``, to the wheels that run on a worker.

    ``worker`` is a ``Worker``, a description's file or a name such as ``h100``; by default, this machine.
    The other keywords are settings, such as ``offline=True``. They overrule ``AGENT_TORCH_*`` variables.
    """
    if worker is not None and not isinstance(worker, Worker):
        settings["worker"] = os.fspath(worker)
    loaded = load_settings(settings)
    # A Worker that a program built gets the checks and spellings of one that was read from a file.
    target = worker_from(worker.to_json(), "worker") if isinstance(worker, Worker) else worker_for(loaded)
    plan = pipeline.rewrite(_record(requirements), target, loaded)
    # Writing it can fail, and that should not wait for the caller's first look.
    _ = plan.text
    return plan


def detect(python: str | os.PathLike[str] | None = None) -> Worker:
    """This machine, with that interpreter or else the running one."""
    from agent_torch.worker import detection

    return detection.detect(None if python is None else os.fspath(python))


def matrix(
    requirements: Requirements | None = None,
    *,
    task: str | _HasId | None = None,
    fleet: str | os.PathLike[str] = "server",
    check: bool = True,
    config: str | os.PathLike[str] | None = None,
    **settings: object,
) -> Matrix:
    """Tell what each worker and queue of a fleet would make of some requirements, or of a ClearML task.

    ``task`` is an ID, the address of its page or the SDK's ``Task``. ``config`` is a clearml.conf.
    """
    from agent_torch.fleet.deployment import Deployment
    from agent_torch.fleet.matrix import build_matrix
    from agent_torch.fleet.members import load_fleet, means_the_server

    config_file, name = os.fspath(config) if config else None, os.fspath(fleet)
    if task is not None and requirements is None:
        deployment = Deployment(config_file, settings)
        return deployment.matrix(deployment.tasks.named(_id_of(task)), deployment.fleet(name), check=check)
    if task is not None or requirements is None:
        raise InputError("matrix() takes either requirements or a task", "give one of them")

    record = _record(requirements)
    if not means_the_server(name):
        return build_matrix(record, load_fleet(name), load_settings(settings, config_file), check=check)
    deployment = Deployment(config_file, settings)
    return build_matrix(record, deployment.fleet(name), deployment.settings, check=check)


def enqueue(
    task: str | _HasId,
    queues: str | Sequence[str],
    *,
    fleet: str | os.PathLike[str] = "server",
    check: bool = True,
    config: str | os.PathLike[str] | None = None,
    **settings: object,
) -> str:
    """Put a task in the first of the queues that runs it best, and return that queue's name.

    Raises NoBuildError if all would refuse it. A verdict other than ``runs`` is logged as a warning.
    """
    import logging

    from agent_torch.fleet import placement
    from agent_torch.fleet.deployment import Deployment
    from agent_torch.fleet.verdicts import Verdict

    deployment = Deployment(os.fspath(config) if config else None, settings)
    placed = placement.enqueue(deployment, _id_of(task), queues, os.fspath(fleet), check=check)
    if placed.verdict is not Verdict.RUNS:
        logging.getLogger("agent_torch").warning("%s", placed)
    return placed.queue


def _id_of(task: str | _HasId) -> str:
    return task if isinstance(task, str) else str(getattr(task, "id", task))


def _record(requirements: Requirements) -> Record:
    if isinstance(requirements, os.PathLike):
        return with_pin_beside(Path(requirements), read_file(Path(requirements)))
    if isinstance(requirements, str):
        return read_record(requirements, folder=Path())
    if not isinstance(requirements, Sequence) or not all(isinstance(line, str) for line in requirements):
        raise InputError(
            f"requirements cannot be of the type {type(requirements).__name__}",
            'give text, a list of lines or a Path, such as task.data.script.requirements["pip"]',
        )
    return read_record("\n".join(requirements), folder=Path())
