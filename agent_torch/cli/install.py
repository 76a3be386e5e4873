"""``agent-torch install``."""

from __future__ import annotations

import argparse
import contextlib
import os
import shlex
from pathlib import Path

import attrs

from agent_torch.cli.explain import add_explain_option, explain, explaining_a_refusal
from agent_torch.cli.options import add_choice_options, add_lookup_options, add_worker_options, settings_from
from agent_torch.cli.output import emit_json, report
from agent_torch.cli.resolve import read_requirements
from agent_torch.environment.distributions import installed_packages
from agent_torch.inputs.reader import read_document
from agent_torch.install.build import Build, abandon, finish, prepare
from agent_torch.install.installer import installer_for
from agent_torch.install.variables import other_xla_user, variables_for
from agent_torch.model.names import XLA_BRIDGES
from agent_torch.model.summary import summary
from agent_torch.worker import worker_for


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a requirements file, or - for standard input")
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
    settings = settings_from(args)
    text, origin, base = read_requirements(args.file)
    installer = installer_for(args.python)
    worker = worker_for(settings, installer.python)
    rival = other_xla_user(installed_packages(installer.python).values())
    if (
        rival
        and settings.xla == "auto"
        and worker.accelerator == "tpu"
        and not _lists_xla(text, origin, base)
    ):
        report(f"note: {rival} is installed here, so no XLA runtime is added")
        settings = attrs.evolve(settings, xla="off")
    with explaining_a_refusal(args):
        build = prepare(text, installer, worker, settings, report, origin=origin, base=base)
    explain(args, build.plan)
    carry_out(build, as_json=args.json)
    return 0


def carry_out(build: Build, *, as_json: bool) -> None:
    target = build.target
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(abandon, build, target.installer)
        report("\n".join(summary(build.plan)))
        if any(line.name or line.url for line in target.lines(build.text) if not line.constraint):
            target.installer.install(build.text)
        on_failure.pop_all()
    plan = build.plan
    if shortfall := finish(build, target.installer, target.worker, target.settings, report):
        plan = attrs.evolve(plan, warnings=(*plan.warnings, shortfall))
    variables = variables_for(target.installed(), target.worker, target.settings, os.environ)
    if variables:
        exports = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
        report(f"before you run a program there: export {exports}")
    if as_json:
        emit_json({**plan.to_json(), "variables": variables})


def _lists_xla(text: str, origin: str, base: Path) -> bool:
    return any(line.name in XLA_BRIDGES for line in read_document(text, origin, base).all_lines())
