"""``agent-torch install``."""

from __future__ import annotations

import argparse
import os
import shlex

from agent_torch.cli.options import add_choice_options, add_lookup_options, add_worker_options
from agent_torch.cli.output import emit_json, report
from agent_torch.cli.resolve import add_explain_option, explain, explaining_a_refusal
from agent_torch.cli.subjects import Subject, add_subject_arguments
from agent_torch.environment.installer import installer_for
from agent_torch.install.steps import Install
from agent_torch.lock.result import Lock
from agent_torch.model.settings import Settings
from agent_torch.plan import summary
from agent_torch.projects.xla.variables import claimants, variables_for
from agent_torch.worker import worker_for


def configure(parser: argparse.ArgumentParser) -> None:
    add_subject_arguments(parser)
    add_install_options(parser)
    add_choice_options(parser)
    add_explain_option(parser)


def add_install_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--python", metavar="PATH", required=True, help="the interpreter of the environment to install into"
    )
    add_worker_options(parser)
    add_lookup_options(parser)
    parser.add_argument("--json", action="store_true", help="print the plan and the variables as JSON")


def run(args: argparse.Namespace) -> int:
    subject = Subject(args)
    installer = installer_for(args.python)
    machine = worker_for(subject.settings, installer.python)
    record, worker, settings = subject.for_worker(machine, skip_steering=True, has_its_python=True)
    with Install(installer, worker, settings, report) as install, explaining_a_refusal(args):
        # The environment is the user's own, so its other frameworks are there on purpose.
        lock = install.lock(record.for_worker(worker), neighbours=claimants(install.before))
        explain(args, lock.plan.choice)
        carry_out(install, lock, settings, as_json=args.json)
    return 0


def carry_out(install: Install, lock: Lock, settings: Settings, *, as_json: bool) -> None:
    if as_of := lock.as_of or settings.day_with_origin:
        report(f"as of {as_of}")
    report("\n".join(summary(lock.plan)))
    plan = install.apply(lock)
    variables = variables_for(install.environment.installed, plan.worker, settings, os.environ)
    if variables:
        exports = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
        report(f"before you run a program there: export {exports}")
    if as_json:
        emit_json({**plan.to_json(), "variables": variables})
