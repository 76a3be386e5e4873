"""What a command is about: files, or the server's tasks; and the settings and the fleet that go with them."""

from __future__ import annotations

import argparse
import functools
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from agent_torch.cli.options import setting_flags, settings_from
from agent_torch.cli.output import report
from agent_torch.model.errors import InputError
from agent_torch.model.files import MAX_FILE_BYTES, decode
from agent_torch.model.line import Record
from agent_torch.model.python_choice import Pythons
from agent_torch.model.settings import Settings
from agent_torch.model.worker import Worker
from agent_torch.record.formats import read_file, read_record
from agent_torch.record.python_pin import with_pin_beside

if TYPE_CHECKING:
    from agent_torch.fleet.deployment import Deployment
    from agent_torch.fleet.members import Fleet
    from agent_torch.server.tasks import ServerTask

FILE_HELP = "requirements, a lock file, pyproject.toml or a conda environment; - for standard input"


def add_subject_arguments(parser: argparse.ArgumentParser, *, many_tasks: bool = False) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("file", metavar="FILE", nargs="?", help=FILE_HELP)
    add_task_options(source, many=many_tasks)


def add_task_options(parser: argparse._ActionsContainer, *, many: bool) -> None:
    parser.add_argument("--task", metavar="ID|URL", help="take this ClearML task instead")
    if many:
        parser.add_argument("--project", metavar="NAME", help="take the tasks of this project")
        parser.add_argument("--queue", metavar="NAME", help="take the tasks that wait in this queue")
    else:
        parser.set_defaults(project=None, queue=None)


class Subject:
    """A command that asks the server reads the agent's whole clearml.conf. Any other only ``--config``."""

    def __init__(self, args: argparse.Namespace, *, has_live_fleet: bool = False) -> None:
        self._args = args
        self.has_many_tasks = args.project is not None or args.queue is not None
        self.has_tasks = self.has_many_tasks or args.task is not None
        self._asks_server = self.has_tasks or has_live_fleet
        self.settings = self.deployment.settings if self._asks_server else settings_from(args)

    @functools.cached_property
    def deployment(self) -> Deployment:
        from agent_torch.fleet.deployment import Deployment

        return Deployment(self._args.config, setting_flags(self._args))

    def fleet(self) -> Fleet:
        from agent_torch.fleet.members import load_fleet

        return self.deployment.fleet(self._args.fleet) if self._asks_server else load_fleet(self._args.fleet)

    def tasks(self) -> list[ServerTask]:
        args = self._args
        tasks = [] if args.task is None else [self.deployment.tasks.named(args.task)]
        if args.project is not None:
            tasks += _counted(self.deployment.tasks.of_project(args.project), "latest")
        if args.queue is not None:
            tasks += _counted(self.deployment.queued_in(args.queue), "first")
        # Tasks are grouped by their demands, and a clone has the day of its original.
        return [self.deployment.dated(task) if task.demands.day else task for task in tasks]

    def for_worker(
        self, worker: Worker, *, skip_steering: bool, has_its_python: bool = False
    ) -> tuple[Record, Worker, Settings]:
        """The one list, and the worker and the settings as a task changes them."""
        if not self.has_tasks:
            return read_requirements(self._args.file, skip_steering=skip_steering), worker, self.settings
        from agent_torch.fleet.profiles import WorkerProfile
        from agent_torch.fleet.replays import document_of

        (task,) = self.tasks()
        if not (task.demands.pip or task.demands.conda):
            raise InputError(
                f"task {task.id} records no requirements that an agent would read",
                "an agent would install its repository's requirements.txt: give that file instead",
            )
        own = frozenset([("cuda_ceiling", self.settings.cuda_ceiling)])
        pythons = Pythons() if has_its_python else None
        document = document_of(task.demands, f"task {task.id}")
        replay = self.deployment.replay(task, WorkerProfile(worker, own, pythons))
        for remark in replay.remarks:
            report(f"note: {remark}")
        for finding in replay.findings:
            report(finding)
        return document, replay.worker, replay.settings(self.settings)


def _counted(tasks: list[ServerTask], which: str) -> list[ServerTask]:
    from agent_torch.server.tasks import MAX_TASKS

    if len(tasks) >= MAX_TASKS:
        report(f"warning: only the {which} {MAX_TASKS:,} tasks are read")
    return tasks


def read_requirements(file: str, *, skip_steering: bool = False) -> Record:
    if file != "-":
        return with_pin_beside(Path(file), read_file(file, skip_steering=skip_steering))
    text = decode(sys.stdin.buffer.read(MAX_FILE_BYTES + 1), "standard input")
    return read_record(text, "<stdin>", Path(), skip_steering=skip_steering)
